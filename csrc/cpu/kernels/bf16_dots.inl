namespace {
#include "cpu/kernels/vectors.inl"
// These use it.
#include "cpu/kernels/accumulate.inl"
#include "cpu/kernels/bf16_words.inl"
}  // namespace

extern const Bf16Kernels kKernels{"dot products", 1,        INT64_MAX,
                                  panel_vectors,  to_words, accumulate};
