#pragma once

// Marks code that the CPU and the GPU share, so that they cannot come to differ.
#ifdef __CUDACC__
#define SPCLI_ANYWHERE __host__ __device__
#else
#define SPCLI_ANYWHERE
#endif

// Marks a lambda that runs on the device of whichever core compiles it.
#ifdef __CUDACC__
#define SPCLI_ON_DEVICE __device__
#else
#define SPCLI_ON_DEVICE
#endif
