namespace {
#include "cpu/kernels/vectors.inl"
// The files below use the one above.
#include "cpu/kernels/accumulate.inl"
#include "cpu/kernels/bf16_words.inl"
}  // namespace

extern const Bf16Kernels kKernels{"dot products", 1,        INT64_MAX,
                                  panel_vectors,  to_words, accumulate};
