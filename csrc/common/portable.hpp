#pragma once

// Marks code that the CPU and the GPU share, so that they cannot come to differ.
#ifdef __CUDACC__
#define SPCLI_ANYWHERE __host__ __device__
#else
#define SPCLI_ANYWHERE
#endif
