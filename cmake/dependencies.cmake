# Finds nvcc, Python, pybind11 and CUTLASS, and enables CUDA for the chosen GPUs.

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

# toolkit.py tries each nvcc as CMake will call it, and knows CMake's options by their variables.
if(CMAKE_CUDA_COMPILER)
  set(ENV{CUDACXX} "\"${CMAKE_CUDA_COMPILER}\"")
endif()
if(CMAKE_CUDA_HOST_COMPILER)
  set(ENV{CUDAHOSTCXX} "${CMAKE_CUDA_HOST_COMPILER}")
endif()
if(CMAKE_CUDA_FLAGS)
  set(ENV{CUDAFLAGS} "${CMAKE_CUDA_FLAGS}")
endif()
execute_process(COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_LIST_DIR}/toolkit.py
                OUTPUT_VARIABLE nvcc ERROR_VARIABLE reason RESULT_VARIABLE failed)
if(failed)
  message(FATAL_ERROR "${reason}")
endif()
if("$ENV{CUDACXX}" STREQUAL "")
  set(CMAKE_CUDA_COMPILER ${nvcc})
endif()

# The wheels keep their libraries in lib, but their nvcc looks in lib64.
if(nvcc MATCHES "^(.*/nvidia/cu13)/bin/nvcc$")
  add_link_options("-L${CMAKE_MATCH_1}/lib")
  string(JOIN ":" folders "${CMAKE_MATCH_1}/lib" $ENV{LIBRARY_PATH})
  set(ENV{LIBRARY_PATH} "${folders}")  # for CMake's own trial
endif()

set(CMAKE_CUDA_ARCHITECTURES 80-real)  # for CMake's own trial
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)

execute_process(
  COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_LIST_DIR}/architectures.py ${CMAKE_CUDA_COMPILER}
          ${GMG_ALSO_NATIVE}
  OUTPUT_VARIABLE chosen ERROR_VARIABLE reason RESULT_VARIABLE failed)
if(failed OR NOT chosen MATCHES "(.*)\\|(.*)")
  message(FATAL_ERROR "${reason}")
endif()
set(GMG_NATIVE "${CMAKE_MATCH_1}")
set(GMG_PTX "${CMAKE_MATCH_2}")
list(TRANSFORM GMG_NATIVE APPEND -real OUTPUT_VARIABLE real)
list(TRANSFORM GMG_PTX APPEND -virtual OUTPUT_VARIABLE virtual)
set(CMAKE_CUDA_ARCHITECTURES ${real} ${virtual})
message(STATUS "grouped_moe_gemm: compiling for ${CMAKE_CUDA_ARCHITECTURES}")

# The folder of an installed Python package, found without importing it.
function(python_package_dir package result)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('${package}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed ERROR_QUIET)
  if(failed)
    message(FATAL_ERROR "${Python_EXECUTABLE} has no package '${package}'. "
                        "Install the requirements that pyproject.toml lists under [build-system].")
  endif()
  set(${result} ${folder} PARENT_SCOPE)
endfunction()

python_package_dir(pybind11 pybind11_package)
find_package(pybind11 CONFIG REQUIRED HINTS ${pybind11_package}/share/cmake/pybind11)

python_package_dir(cutlass_library cutlass_package)
set(CUTLASS_INCLUDE_DIR ${cutlass_package}/source/include)
