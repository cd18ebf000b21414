cmake_minimum_required(VERSION 3.26)
project(grouped_moe_gemm LANGUAGES CXX)

option(GMG_STRICT "Fail on warnings, register spills and serialised wgmma" $ENV{GMG_STRICT})
set(GMG_ALSO_NATIVE "" CACHE STRING "Capabilities, such as 90, to compile for in any case")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
include(cmake/dependencies.cmake)

# Kernels and operators register themselves, so every source goes straight into the module: a
# static archive would drop them.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/*.cpp csrc/*.cu)
file(GLOB_RECURSE hopper_sources CONFIGURE_DEPENDS csrc/kernels/sm90/*.cu)
list(REMOVE_ITEM sources ${hopper_sources})
# Another build of these very sources lends its portable kernels, until a source changes.
if(GMG_PORTABLE_FROM)
  file(GLOB_RECURSE portable_objects ${GMG_PORTABLE_FROM}/CMakeFiles/_C.dir/*.cu.o)
  list(FILTER sources EXCLUDE REGEX "\\.cu$")
  file(GLOB_RECURSE all_files csrc/*)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${all_files})
  unset(GMG_PORTABLE_FROM CACHE)
endif()
pybind11_add_module(_C MODULE NO_EXTRAS ${sources} ${portable_objects})
set(targets _C)
if(90 IN_LIST GMG_NATIVE)
  add_library(hopper OBJECT ${hopper_sources})
  set_target_properties(hopper PROPERTIES CUDA_ARCHITECTURES 90a-real POSITION_INDEPENDENT_CODE ON)
  target_link_libraries(_C PRIVATE hopper)
  list(APPEND targets hopper)
endif()

string(REPLACE ";" "," native "${GMG_NATIVE}")
string(REPLACE ";" "," ptx "${GMG_PTX}")
set_source_files_properties(csrc/common/support.cpp PROPERTIES COMPILE_DEFINITIONS
                            "GMG_NATIVE_ARCHITECTURES=${native};GMG_PTX_ARCHITECTURES=${ptx}")

foreach(target IN LISTS targets)
  target_include_directories(${target} PRIVATE csrc)
  target_include_directories(${target} SYSTEM PRIVATE ${CUTLASS_INCLUDE_DIR}
                                                      ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_compile_options(${target} PRIVATE
    $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wno-missing-field-initializers>
    $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr -Xfatbin=-compress-all>
    $<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills>)
  if(GMG_STRICT)
    target_compile_options(${target} PRIVATE
      $<$<COMPILE_LANGUAGE:CXX>:-Werror>
      $<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-local-memory-usage,--warning-as-error>)
    set_target_properties(${target} PROPERTIES CUDA_COMPILER_LAUNCHER
                          "${Python_EXECUTABLE};${PROJECT_SOURCE_DIR}/cmake/strict_nvcc.py")
  endif()
endforeach()

# An empty libtorch.so records the dependency. At run time the loader matches that name to the
# real library, which `import torch` has loaded, and finds the stable C functions through it.
file(CONFIGURE OUTPUT torch_stub.cpp CONTENT "")
add_library(torch SHARED ${PROJECT_BINARY_DIR}/torch_stub.cpp)
set_target_properties(torch PROPERTIES LIBRARY_OUTPUT_DIRECTORY stub)
target_link_libraries(_C PRIVATE torch)
target_link_options(_C PRIVATE LINKER:--no-as-needed LINKER:--exclude-libs,ALL -s)
set_target_properties(_C PROPERTIES SKIP_BUILD_RPATH ON)

# The stamp lies beside the module and says which sources it was built from.
set(stamp ${PROJECT_BINARY_DIR}/_C.sha256)
add_custom_target(stamp ALL
  COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/cmake/source_hash.py ${stamp})
add_dependencies(stamp _C)

if(EXISTS ${PROJECT_SOURCE_DIR}/tests/mock_cuda)
  add_subdirectory(tests/mock_cuda)
endif()

install(TARGETS _C LIBRARY DESTINATION grouped_moe_gemm)
install(FILES ${stamp} DESTINATION grouped_moe_gemm)
