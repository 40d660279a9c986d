# Adds the GPU back end to the raggedmm target, or its stand-in if there is no nvcc.

if(RAGGEDMM_CUDA AND NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
endif()
if(NOT RAGGEDMM_CUDA OR NOT (CMAKE_CUDA_COMPILER OR DEFINED ENV{CUDACXX}))
  message(WARNING "raggedmm: building without nvcc, so this build is CPU-only")
  target_sources(raggedmm PRIVATE src/backends/gpu/no_gpu.cpp)
  return()
endif()

# Left to itself, nvcc takes the g++ on the PATH. It gets this build's compiler, unless it refuses that one.
if(NOT CMAKE_CUDA_HOST_COMPILER AND NOT DEFINED ENV{CUDAHOSTCXX})
  set(nvcc ${CMAKE_CUDA_COMPILER} $ENV{CUDACXX})
  list(GET nvcc 0 nvcc)
  execute_process(COMMAND "${nvcc}" -ccbin "${CMAKE_CXX_COMPILER}" -std=c++20 -E -x cu /dev/null
                  RESULT_VARIABLE refused OUTPUT_QUIET ERROR_QUIET)
  if(NOT refused)
    set(CMAKE_CUDA_HOST_COMPILER "${CMAKE_CXX_COMPILER}")
  endif()
endif()
enable_language(CUDA)
# CMake before 3.25.2 does not know that nvcc has C++20.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 13.0)
  message(FATAL_ERROR "raggedmm: nvcc is version ${CMAKE_CUDA_COMPILER_VERSION}, expected 13.0 or later. "
                      "Set CUDACXX to a newer one, or pass -DRAGGEDMM_CUDA=OFF for a CPU-only build.")
endif()

# Left to itself, nvcc would fuse multiply-adds differently in each kernel, and their bits would differ.
set(nvcc_flags -fmad=false --expt-relaxed-constexpr -Xptxas=-v -Xcompiler=-fvisibility=hidden,-Wno-psabi)
set(slow_code warning)
if(RAGGEDMM_STRICT)
  set(slow_code error)
endif()
function(add_kernels family)
  set(kernel_families ${kernel_families} ${family} PARENT_SCOPE)
  set(name ${family}_kernels)
  add_library(${name} OBJECT)
  set_target_properties(${name} PROPERTIES CUDA_STANDARD 20 CUDA_ARCHITECTURES OFF)
  list(TRANSFORM ARGN PREPEND "-gencode=" OUTPUT_VARIABLE targets)
  set_property(TARGET ${name} PROPERTY CUDA_COMPILER_LAUNCHER
               sh "${PROJECT_SOURCE_DIR}/cmake/check_ptxas.sh" ${slow_code} ${CMAKE_CUDA_COMPILER_LAUNCHER})
  target_include_directories(${name} PRIVATE include src)
  target_compile_options(${name} PRIVATE ${nvcc_flags} ${targets})
  target_compile_definitions(${name} PRIVATE $<$<BOOL:${RAGGEDMM_BOUNDED_WAITS}>:RAGGEDMM_BOUNDED_WAITS>)
  target_link_libraries(raggedmm PRIVATE ${name})
endfunction()
add_kernels(sm90 arch=compute_90a,code=sm_90a)
# A quick build still assembles these, the ones that most calls take.
set(always_assembled "bf16_(wgrad|nt_activation)_pair|fp8_tall_pair|bf16_streaming|nvfp4_pair")
if(quick_kernels)
  add_kernels(quick_sm90 arch=compute_90a,code=compute_90a)
  add_kernels(quick_sm100 arch=compute_100f,code=compute_100f)
  target_compile_options(quick_sm90_kernels PRIVATE -Ofc=max)
  target_compile_options(quick_sm100_kernels PRIVATE -Ofc=max)
endif()
add_kernels(sm100 arch=compute_100f,code=sm_100f)  # the family: B200 and B300
# Code runs on the later GPUs of its major version. Others, such as Jetsons, compile the nearest PTX.
# That for sm_90 waits for the previous kernel.
set(portable_targets arch=compute_90,code=sm_90 arch=compute_90,code=compute_90)
if(RAGGEDMM_ALL_GPUS)
  list(APPEND portable_targets
       arch=compute_80,code=sm_80 arch=compute_80,code=compute_80 arch=compute_90,code=sm_100 arch=compute_90,code=sm_120)
endif()
add_kernels(portable ${portable_targets})
set_target_properties(raggedmm PROPERTIES CUDA_RUNTIME_LIBRARY Static CUDA_ARCHITECTURES OFF)

# One translation unit for each line of the table of variants.
set(table "${PROJECT_SOURCE_DIR}/src/kernels/gemm/variants.hpp")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${table}")
file(STRINGS "${table}" variants REGEX "^ +Variant{")
set(index 0)
foreach(variant IN LISTS variants)
  string(REGEX MATCH "\"(([a-z0-9]+)_.+)\"" quoted_name "${variant}")
  set(source "${PROJECT_BINARY_DIR}/variants/${CMAKE_MATCH_1}.cu")
  set(family ${CMAKE_MATCH_2})
  set(folder ${family})
  if(quoted_name MATCHES "_streaming")
    set(folder ${family}/streaming)
  endif()
  file(CONFIGURE OUTPUT "${source}"
       CONTENT "#define RAGGEDMM_VARIANT ${index}\n#include \"kernels/gemm/${folder}/instantiate.cuh\"\n")
  if(quick_kernels AND quoted_name MATCHES "sm(90|100)" AND NOT quoted_name MATCHES "${always_assembled}")
    set(family quick_${family})
  endif()
  target_sources(${family}_kernels PRIVATE "${source}")
  math(EXPR index "${index} + 1")
endforeach()

file(GLOB_RECURSE other_kernels CONFIGURE_DEPENDS src/kernels/*.cu)
target_sources(portable_kernels PRIVATE ${other_kernels})

# The host code that launches them.
# It is in two parts, so that a test can replace the one that reaches CUDA.
file(GLOB step_sources CONFIGURE_DEPENDS src/backends/gpu/gpu.cpp src/backends/gpu/*_step*.cpp)
add_library(raggedmm_gpu_steps OBJECT ${step_sources})
add_library(raggedmm_gpu OBJECT src/backends/gpu/cuda.cpp src/backends/gpu/device.cpp src/backends/gpu/launcher.cpp)
foreach(part raggedmm_gpu_steps raggedmm_gpu)
  target_include_directories(${part} SYSTEM PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_compile_options(${part} PRIVATE ${warnings})
  target_link_libraries(${part} PRIVATE raggedmm_host)
  target_link_libraries(raggedmm PRIVATE ${part})
endforeach()

# For tests and examples that have kernels of their own.
function(add_cuda_program name)
  add_executable(${name} ${ARGN})
  set_target_properties(${name} PROPERTIES CUDA_STANDARD 20 CUDA_ARCHITECTURES 90a-real CUDA_RUNTIME_LIBRARY Static)
  target_include_directories(${name} PRIVATE "${PROJECT_SOURCE_DIR}/include")
  target_include_directories(${name} SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_compile_options(${name} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wno-psabi>")
endfunction()
