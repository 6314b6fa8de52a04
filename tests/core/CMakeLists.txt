# The core alone, without Python, so that it can run under sanitizers and on an emulated processor.
if(SPCLI_SANITIZE)
  target_compile_options(spcli_cpu PUBLIC
    -fsanitize=${SPCLI_SANITIZE} -fno-sanitize-recover=all -g1 -O1)
  target_link_options(spcli_cpu PUBLIC -fsanitize=${SPCLI_SANITIZE})
  target_compile_definitions(spcli_cpu PUBLIC SPCLI_EXACT_ALLOCATIONS)
endif()

add_library(test_support STATIC bf16_kernels.cpp wide_kernels.cpp)
target_link_libraries(test_support PUBLIC spcli_cpu)
target_compile_options(test_support PRIVATE -Wno-psabi -O0)

foreach(name layers products voxelize)
  add_executable(test_${name} test_${name}.cpp)
  target_link_libraries(test_${name} PRIVATE test_support)
  add_test(NAME ${name} COMMAND test_${name})
endforeach()
