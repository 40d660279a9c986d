find_package(GTest)
if(NOT TARGET GTest::gmock)
  message(WARNING "raggedmm: GoogleTest and GoogleMock were not found, so the C++ tests are not built")
  return()
endif()

add_executable(host_tests c_interface_test.cpp choice_test.cpp schedule_test.cpp tensor_map_test.cpp)
target_compile_options(host_tests PRIVATE ${warnings})
target_link_libraries(host_tests PRIVATE raggedmm raggedmm_host GTest::gmock GTest::gtest_main)
