cmake_minimum_required(VERSION 3.24)
project(spcli LANGUAGES CXX)

option(SPCLI_CORE_TESTS "Build the core's own tests instead of the Python module" OFF)
set(SPCLI_SANITIZE "" CACHE STRING "Sanitizers for the core's tests, such as address,undefined")

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "spcli's core needs GCC 11 or Clang 14, or later")
endif()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)

add_library(spcli_cpu STATIC
  csrc/cpu/cells.cpp
  csrc/cpu/convolution.cpp
  csrc/cpu/copying.cpp
  csrc/cpu/device.cpp
  csrc/cpu/gradients.cpp
  csrc/cpu/int8.cpp
  csrc/cpu/kernel_map.cpp
  csrc/cpu/memory.cpp
  csrc/cpu/output_sites.cpp
  csrc/cpu/pair_search.cpp
  csrc/cpu/pointwise.cpp
  csrc/cpu/pooling.cpp
  csrc/cpu/sites.cpp
  csrc/cpu/sort.cpp
  csrc/cpu/thread_pool.cpp
  csrc/cpu/voxelize.cpp
  csrc/cpu/kernels/int8_portable.cpp
  csrc/cpu/kernels/portable.cpp)
target_include_directories(spcli_cpu PUBLIC csrc)
target_link_libraries(spcli_cpu PUBLIC Threads::Threads)
# The same bits everywhere: the compiler may neither fuse nor reorder arithmetic. That nothing traps
# lets it vectorize comparisons, and changes no value.
target_compile_options(spcli_cpu PUBLIC
  -fno-fast-math -ffp-contract=off -fno-trapping-math -Wall -Wextra -Werror=switch)

# Only these files get wider instructions, and device.cpp picks among them at run time.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  target_sources(spcli_cpu PRIVATE csrc/cpu/kernels/avx2.cpp csrc/cpu/kernels/avx512.cpp
    csrc/cpu/kernels/bf16_amx.cpp csrc/cpu/kernels/bf16_dots.cpp
    csrc/cpu/kernels/int8_avx2.cpp csrc/cpu/kernels/int8_vnni.cpp)
  set_source_files_properties(csrc/cpu/kernels/avx2.cpp
    PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mbmi")
  set_source_files_properties(csrc/cpu/kernels/avx512.cpp
    PROPERTIES COMPILE_OPTIONS "-mavx512f;-mfma;-mbmi")
  set_source_files_properties(csrc/cpu/kernels/bf16_amx.cpp
    PROPERTIES COMPILE_OPTIONS "-mavx512f;-mamx-tile;-mamx-bf16")
  set_source_files_properties(csrc/cpu/kernels/bf16_dots.cpp
    PROPERTIES COMPILE_OPTIONS "-mavx512f;-mavx512bf16")
  set_source_files_properties(csrc/cpu/kernels/int8_avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2")
  set_source_files_properties(csrc/cpu/kernels/int8_vnni.cpp
    PROPERTIES COMPILE_OPTIONS "-mavx512f;-mavx512bw;-mavx512vnni")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  target_sources(spcli_cpu PRIVATE csrc/cpu/kernels/neon.cpp csrc/cpu/kernels/int8_neon.cpp)
  set_source_files_properties(csrc/cpu/kernels/int8_neon.cpp
    PROPERTIES COMPILE_OPTIONS "-march=armv8.2-a+dotprod")
endif()

if(SPCLI_CORE_TESTS)
  enable_testing()
  add_subdirectory(tests/core)
  return()
endif()

set(PYBIND11_FINDPYTHON ON)
find_package(pybind11 CONFIG REQUIRED)
pybind11_add_module(_core NO_EXTRAS csrc/bindings/cpu.cpp)
# The bindings do no heavy work, and take longest to compile.
set_source_files_properties(csrc/bindings/cpu.cpp PROPERTIES COMPILE_OPTIONS -O1)
target_link_libraries(_core PRIVATE spcli_cpu)
target_compile_definitions(_core PRIVATE
  SPCLI_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")

# The CUDA core is a module of its own, built whenever nvcc is found. SPCLI_CUDA=OFF leaves it out,
# and ON insists on it. Otherwise pyproject.toml repeats a failed build with SPCLI_CPU_ONLY.
string(TOUPPER "$ENV{SPCLI_CUDA}" cuda_setting)
if(NOT SPCLI_CPU_ONLY AND NOT cuda_setting MATCHES "^(OFF|0|FALSE|NO)$")
  include(csrc/cuda/compiler.cmake)
  if(NOT CMAKE_CUDA_COMPILER AND DEFINED ENV{CUDACXX})
    set(CMAKE_CUDA_COMPILER $ENV{CUDACXX})
  elseif(NOT CMAKE_CUDA_COMPILER)
    choose_cuda_compiler(CMAKE_CUDA_COMPILER no_compiler)
  endif()
  if(CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_COMPILER "${CMAKE_CUDA_COMPILER}" CACHE FILEPATH "nvcc")
    set(requested "$ENV{CUDAARCHS}")
    unset(ENV{CUDAARCHS})  # Else CMake would read "all" from a list of its own, which ages.
    include(csrc/cuda/architectures.cmake)
    if(NOT CMAKE_CUDA_ARCHITECTURES)
      choose_cuda_architectures("${requested}" CMAKE_CUDA_ARCHITECTURES)
    endif()
    message(STATUS "CUDA: ${CMAKE_CUDA_COMPILER}, for ${CMAKE_CUDA_ARCHITECTURES}")
    get_filename_component(toolkit "${CMAKE_CUDA_COMPILER}/../.." ABSOLUTE)
    if(EXISTS "${toolkit}/lib/libcudart_static.a")  # PyPI's nvcc looks for it in lib64.
      set(ENV{CUDAFLAGS} "$ENV{CUDAFLAGS} -L${toolkit}/lib")
    endif()
    enable_language(CUDA)
    add_subdirectory(csrc/cuda)
  elseif(cuda_setting MATCHES "^(ON|1|TRUE|YES)$")
    message(FATAL_ERROR "SPCLI_CUDA is on, but ${no_compiler}")
  else()
    message(STATUS "Building for the CPU alone, since ${no_compiler}")
  endif()
endif()

install(TARGETS _core DESTINATION spcli)
install(DIRECTORY configs DESTINATION spcli/bundled)
install(DIRECTORY samples DESTINATION spcli/bundled PATTERN __pycache__ EXCLUDE)
