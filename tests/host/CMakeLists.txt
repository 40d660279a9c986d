find_package(GTest)
if(NOT TARGET GTest::gmock)
  message(STATUS "raggedmm: GoogleTest and GoogleMock were not found, so the C++ tests are not built")
  return()
endif()

add_executable(host_tests
  backend_test.cpp c_interface_test.cpp choice_test.cpp fuzz_test.cpp layer_test.cpp memory_test.cpp older_caller_test.cpp
  quantized_test.cpp schedule_test.cpp tensor_map_test.cpp)
target_compile_options(host_tests PRIVATE ${warnings})
target_link_libraries(host_tests PRIVATE raggedmm raggedmm_host GTest::gmock GTest::gtest_main)

if(CMAKE_CUDA_COMPILER_LOADED)
  file(GLOB launches "${PROJECT_SOURCE_DIR}/src/backends/gpu/gpu.cpp" "${PROJECT_SOURCE_DIR}/src/backends/gpu/*_step*.cpp")
  add_executable(allocation_tests allocation_test.cpp ${launches})
  target_include_directories(allocation_tests SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_compile_options(allocation_tests PRIVATE ${warnings})
  target_link_libraries(allocation_tests PRIVATE raggedmm_api GTest::gtest_main)
endif()
