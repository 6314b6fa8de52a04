# Which GPUs to compile for. Each architecture costs as much as the first, so the default is only
# the GPUs of this machine, or else sm_80. The newest also gets PTX, which later GPUs compile when
# they load it. CUDAARCHS=all is every one that this nvcc knows, and any other list goes to CMake.
function(choose_cuda_architectures requested result)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE listed)
  string(REGEX MATCHALL "[0-9]+" known "${listed}")
  list(SORT known COMPARE NATURAL)
  list(FILTER known EXCLUDE REGEX "^([3-6].|7[0-4])$")

  if(requested STREQUAL "all")
    set(chosen ${known})
  elseif(requested STREQUAL "all-major")
    # Code runs on the later GPUs of its generation, except that Jetson Orin takes only its own.
    set(chosen ${known})
    list(FILTER chosen INCLUDE REGEX "^(75|87|.*0)$")
  elseif(requested AND NOT requested STREQUAL "native")
    set(${result} ${requested} PARENT_SCOPE)
    return()
  else()
    execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
      OUTPUT_VARIABLE answer ERROR_QUIET TIMEOUT 20)
    string(REGEX MATCHALL "[0-9]+\\.[0-9]" present "${answer}")
    set(chosen "")
    foreach(capability IN LISTS present)
      string(REPLACE "." "" capability ${capability})
      set(nearest "")  # A GPU may be newer than nvcc.
      foreach(architecture IN LISTS known)
        if(architecture LESS_EQUAL capability)
          set(nearest ${architecture})
        endif()
      endforeach()
      list(APPEND chosen ${nearest})
    endforeach()
    if(NOT chosen)
      set(chosen 80)
    endif()
  endif()

  list(REMOVE_DUPLICATES chosen)
  list(SORT chosen COMPARE NATURAL)
  list(POP_BACK chosen newest)
  list(TRANSFORM chosen APPEND -real)
  set(${result} ${chosen} ${newest} PARENT_SCOPE)
endfunction()
