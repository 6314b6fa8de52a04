option(SPCLI_FAIL_ON_SPILLS "Fail if a kernel of ours spills registers" OFF)

set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

# The slowest come first, so that none is left to compile alone at the end.
pybind11_add_module(_cuda NO_EXTRAS
  sort.cu
  ../bindings/cuda.cpp
  convolution.cu
  small_kernels.cu
  memory.cpp
  pinned.cpp)
set_source_files_properties(../bindings/cuda.cpp PROPERTIES COMPILE_OPTIONS -O1)
target_include_directories(_cuda PRIVATE ..)
target_include_directories(_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(_cuda PRIVATE ${CMAKE_DL_LIBS})
# The same bits as the CPU: no contraction. Denormals and true division are nvcc's defaults.
set(nvcc_flags --fmad=false --extended-lambda --expt-relaxed-constexpr --threads=0
  -Wno-deprecated-gpu-targets)
target_compile_options(_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_flags}>")
if(SPCLI_FAIL_ON_SPILLS)
  set_source_files_properties(convolution.cu small_kernels.cu
    PROPERTIES COMPILE_OPTIONS "-Xptxas=--warn-on-spills,--warning-as-error")
endif()
install(TARGETS _cuda DESTINATION spcli)
