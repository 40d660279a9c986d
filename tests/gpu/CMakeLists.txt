add_cuda_program(tensor_map_test tensor_map_test.cu "${PROJECT_SOURCE_DIR}/src/backends/gpu/cuda.cpp")
target_link_libraries(tensor_map_test PRIVATE raggedmm_host)

add_c_program(context_test context_test.c)
