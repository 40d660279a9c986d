find_package(GTest)
if(NOT TARGET GTest::gmock)
  message(STATUS "raggedmm: GoogleTest and GoogleMock were not found, so the C++ tests are not built")
  return()
endif()

add_executable(host_tests
  backend_test.cpp block_test.cpp c_interface_test.cpp choice_test.cpp fuzz_test.cpp layer_test.cpp memory_test.cpp older_caller_test.cpp
  quantized_test.cpp schedule_test.cpp tensor_map_test.cpp)
target_compile_options(host_tests PRIVATE ${warnings} $<$<CONFIG:Release>:-Og>)  # they take longer to optimise than to run
target_link_libraries(host_tests PRIVATE raggedmm raggedmm_host GTest::gmock GTest::gtest_main)

if(CMAKE_CUDA_COMPILER_LOADED)
  add_executable(allocation_tests allocation_test.cpp)
  target_compile_options(allocation_tests PRIVATE ${warnings})
  target_link_libraries(allocation_tests PRIVATE raggedmm_api raggedmm_gpu_steps GTest::gtest_main)
endif()
