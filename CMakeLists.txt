cmake_minimum_required(VERSION 3.25)

file(STRINGS include/raggedmm/raggedmm.h version_line REGEX "define RAGGEDMM_VERSION")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(raggedmm VERSION ${version} LANGUAGES C CXX)

set(wants_cuda ON)
if("$ENV{RAGGEDMM_CUDA}" STREQUAL "OFF")
  set(wants_cuda OFF)
endif()
option(RAGGEDMM_CUDA "Build the GPU kernels, if nvcc is found" ${wants_cuda})
option(RAGGEDMM_ALL_GPUS "Compile the portable kernels for other GPUs than Hopper too" ON)
option(RAGGEDMM_TESTS "Build the C++ tests and the C examples" OFF)
option(RAGGEDMM_STRICT "Fail on a warning, and on a kernel that ptxas made slow" OFF)
option(RAGGEDMM_BOUNDED_WAITS "Make a deadlocked kernel trap instead of hang" OFF)

# For checks without a GPU: most of the tuned kernels become only unoptimised PTX. No later build may inherit that.
set(quick_kernels ${RAGGEDMM_QUICK_KERNELS})
unset(RAGGEDMM_QUICK_KERNELS CACHE)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(warnings -Wall -Wextra -Wno-missing-field-initializers -Wno-psabi $<$<BOOL:${RAGGEDMM_STRICT}>:-Werror>)

# Everything that needs no CUDA, so that the tests can reach it on any machine.
file(GLOB host_sources CONFIGURE_DEPENDS src/core/*.cpp src/validate/*.cpp src/plan/*.cpp src/backends/cpu/*.cpp)
add_library(raggedmm_host STATIC ${host_sources})
target_include_directories(raggedmm_host PUBLIC include src)
# A fused multiply-add would make the CPU's bits depend on the processor.
target_compile_options(raggedmm_host PRIVATE ${warnings} -ffp-contract=off)
find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  target_link_libraries(raggedmm_host PRIVATE OpenMP::OpenMP_CXX)
else()
  target_compile_options(raggedmm_host PRIVATE -Wno-unknown-pragmas)
  message(WARNING "raggedmm: no OpenMP, so the CPU back end will use one thread")
endif()

# What lies between the entry points and a back end.
file(GLOB api_sources CONFIGURE_DEPENDS src/api/*.cpp src/layer/*.cpp src/backends/*.cpp)
add_library(raggedmm_api OBJECT ${api_sources})
target_link_libraries(raggedmm_api PUBLIC raggedmm_host)
target_compile_options(raggedmm_api PRIVATE ${warnings})

add_library(raggedmm SHARED)
add_library(raggedmm::raggedmm ALIAS raggedmm)
target_include_directories(raggedmm PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
target_link_libraries(raggedmm PRIVATE raggedmm_api)
target_compile_options(raggedmm PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${warnings}>")
target_link_options(raggedmm PRIVATE
  "LINKER:--version-script=${PROJECT_SOURCE_DIR}/src/api/exports.map" "LINKER:--no-undefined")

include(cmake/kernels.cmake)

if(SKBUILD)
  add_subdirectory(python/binding)
else()
  # A wheel holds no links, so its copy has the plain name. The interface only grows, so the soname stays.
  set_target_properties(raggedmm PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
  include(cmake/install.cmake)
endif()

if(RAGGEDMM_TESTS)
  add_subdirectory(examples)
  add_subdirectory(tests/host)
  if(CMAKE_CUDA_COMPILER_LOADED)
    add_subdirectory(tests/emulator)
    add_subdirectory(tests/gpu)
  endif()
endif()
