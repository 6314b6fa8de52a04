constexpr int kLanes = sizeof(Vector) / sizeof(float);

inline Vector load(const float* from) {
  Vector value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

inline void store(float* to, Vector value) { __builtin_memcpy(to, &value, sizeof value); }

// Hides how a pointer was made. Else the compiler adds an index to each load, which slows some
// processors, or keeps many addresses in vector registers, from which they come back late.
template <class T>
[[gnu::always_inline]] inline T* opaque(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}
