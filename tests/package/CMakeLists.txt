# A stranger's project, which finds an installed raggedmm.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES C CXX)

find_package(raggedmm 0.1 REQUIRED)

add_executable(from_c ../../examples/layer.c)
target_link_libraries(from_c PRIVATE raggedmm::raggedmm m)

# The C++ header needs C++20, which a C user must not be made to have.
add_executable(from_cpp from_cpp.cpp)
target_compile_features(from_cpp PRIVATE cxx_std_20)
target_link_libraries(from_cpp PRIVATE raggedmm::raggedmm)
