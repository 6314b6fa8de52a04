# Which nvcc to compile with: the machine's own, or else NVIDIA's from PyPI, which pyproject.toml
# asks for under SPCLI_CUDA=ON. A driver runs code from its own major version of CUDA and earlier
# ones. If no compiler fits, `result` is empty and `reason` says why.
set(OLDEST_CUDA 12.0)

function(choose_cuda_compiler result reason)
  execute_process(COMMAND nvidia-smi OUTPUT_VARIABLE status ERROR_QUIET TIMEOUT 20)
  string(REGEX MATCH "CUDA[A-Z ]* Version: *(([0-9]+)\\.[0-9]+)" has_driver "${status}")
  set(driver "${CMAKE_MATCH_1}")
  set(driver_major "${CMAKE_MATCH_2}")

  find_program(own NAMES nvcc HINTS ENV CUDA_PATH PATH_SUFFIXES bin NO_CACHE)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "from importlib.metadata import files
print(next(file.locate() for file in files('nvidia-cuda-nvcc') if file.name == 'nvcc'), end='')"
    OUTPUT_VARIABLE from_pypi ERROR_QUIET)

  set(${result} "" PARENT_SCOPE)
  set(${reason} "no working nvcc was found" PARENT_SCOPE)
  foreach(nvcc IN LISTS own from_pypi)
    execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE banner ERROR_QUIET)
    if(NOT banner MATCHES "release (([0-9]+)\\.[0-9]+)")
      continue()
    elseif(CMAKE_MATCH_1 VERSION_LESS OLDEST_CUDA)
      set(${reason} "${nvcc} is older than CUDA ${OLDEST_CUDA}" PARENT_SCOPE)
    elseif(has_driver AND driver VERSION_LESS OLDEST_CUDA)
      set(${reason} "the driver is older than CUDA ${OLDEST_CUDA}: update it" PARENT_SCOPE)
    elseif(has_driver AND CMAKE_MATCH_2 GREATER driver_major)
      set(${reason} "the driver supports CUDA ${driver}, and cannot run code from nvcc \
${CMAKE_MATCH_1}. Update the driver, or first install an nvcc that fits it: \
conda install -c conda-forge cuda-nvcc cuda-version=${driver}" PARENT_SCOPE)
    else()
      set(${result} ${nvcc} PARENT_SCOPE)
      return()
    endif()
  endforeach()
endfunction()
