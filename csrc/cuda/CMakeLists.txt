option(SPCLI_FAIL_ON_SPILLS "Fail if a convolution kernel spills registers" OFF)

# Code for one architecture runs on the later ones of its generation, and the newest's PTX on any
# that is yet to come. CUDAARCHS=native, or a list, builds faster.
if(NOT DEFINED ENV{CUDAARCHS})
  set(architectures ${CMAKE_CUDA_ARCHITECTURES_ALL_MAJOR})
  list(FILTER architectures EXCLUDE REGEX "^[3-7][0-9](-|$)")
  list(PREPEND architectures 75-real)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64")
    list(PREPEND architectures 87-real)  # Jetson Orin takes only its own.
  endif()
  set(CMAKE_CUDA_ARCHITECTURES ${architectures})
endif()
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

pybind11_add_module(_cuda NO_EXTRAS
  ../bindings/cuda.cpp
  convolution.cu
  device.cu
  gradients.cu
  kernel_map.cu
  output_sites.cu
  pointwise.cu
  pooling.cu
  sites.cu
  sort.cu
  voxelize.cu)
target_include_directories(_cuda PRIVATE ..)
target_compile_options(_cuda PRIVATE
  # The same bits as the CPU: no contraction. Denormals and true division are nvcc's defaults.
  "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--extended-lambda;--expt-relaxed-constexpr;--threads=0;-Wno-deprecated-gpu-targets>")
target_include_directories(_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
if(SPCLI_FAIL_ON_SPILLS)
  set_source_files_properties(convolution.cu
    PROPERTIES COMPILE_OPTIONS "-Xptxas=--warn-on-spills,--warning-as-error")
endif()
install(TARGETS _cuda DESTINATION spcli)
