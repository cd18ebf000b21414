# The extension's own objects, linked to the mock in place of CUDA.
# cmake/kept_build.py or tests/support/mock_gpu.py builds this.
pybind11_add_module(mock MODULE EXCLUDE_FROM_ALL NO_EXTRAS runtime.cpp torch.cpp ${portable_objects})
foreach(target IN LISTS targets)
  target_link_libraries(mock PRIVATE $<TARGET_OBJECTS:${target}>)
  add_dependencies(mock ${target})
endforeach()
target_link_libraries(mock PRIVATE torch)
target_include_directories(mock PRIVATE ${PROJECT_SOURCE_DIR}/csrc)
target_include_directories(mock SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(mock PRIVATE -Wall -Wextra)
target_link_options(mock PRIVATE LINKER:--no-as-needed LINKER:--exclude-libs,ALL)
foreach(name library_init_impl get_data_ptr get_device_type get_device_index create_device_guard
             get_current_cuda_stream)
  target_link_options(mock PRIVATE LINKER:--wrap=aoti_torch_${name})
endforeach()
set_target_properties(mock PROPERTIES OUTPUT_NAME _C SKIP_BUILD_RPATH ON CUDA_RUNTIME_LIBRARY None)
