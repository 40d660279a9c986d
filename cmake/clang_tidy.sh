#!/bin/sh
# Runs clang-tidy on all C, C++ and CUDA code. It needs the compile commands in build/, and nvcc's headers.
set -eu
cuda=$(sed -n 's/^set(CMAKE_CUDA_COMPILER_TOOLKIT_ROOT "\(.*\)")/\1/p' build/CMakeFiles/*/CMakeCUDACompiler.cmake | head -n 1)

# The analyzer's steps for each function. With its default of 225000 this takes three times as long.
steps="-Xclang -analyzer-config -Xclang max-nodes=${ANALYZER_STEPS:-4000}"

find src python tests/host tests/emulator tests/gpu examples -name '*.cpp' -o -name '*.c' |
  xargs -P "$(nproc)" -n 1 clang-tidy --quiet -p build --extra-arg=-Wno-unknown-warning-option \
    $(printf -- '--extra-arg=%s ' $steps)
clang-tidy --quiet tests/package/*.cpp -- -std=c++20 -Iinclude
# A release's files never change, so their style stays.
clang-tidy --quiet --checks=-readability-isolate-declaration tests/released/*/program.c -- -std=c99
: > build/every_emulated_instruction.cpp
clang-tidy --quiet build/every_emulated_instruction.cpp -- -std=c++20 -Itests/emulator -Isrc -Iinclude \
  $(find tests/emulator -name '*.cuh' -printf '-include %p ')

# Between them, these variants take every compile-time branch of the kernel.
# The const check is off here, because it does not see that inline PTX writes its operands.
for source in build/variants/sm90_bf16_nt_pair.cu build/variants/sm90_fp16_wgrad_single.cu \
  build/variants/sm90_bf16_nt_activation_single.cu build/variants/sm90_bf16_nn_gradient_pair.cu \
  build/variants/sm90_fp8_single.cu build/variants/sm90_fp8_tall_pair.cu \
  build/variants/sm90_fp8_tall_activation_pair.cu build/variants/sm90_w8a16_pair.cu \
  build/variants/sm90_w4a16_single.cu build/variants/portable_bf16_tall.cu \
  build/variants/portable_quantized_short.cu build/variants/sm100_bf16_wgrad_single.cu \
  build/variants/sm100_nvfp4_pair.cu build/variants/sm90_w4a16_nn_pair.cu build/variants/sm90_w8a16_nn_pair.cu \
  build/variants/sm90_fp8_streaming.cu build/variants/sm90_w8a16_streaming.cu \
  build/variants/sm90_int4_single.cu build/variants/sm90_int4fp16_nn_pair.cu build/variants/sm90_w4a8_pair.cu \
  build/variants/sm90_fp8_wgrad_pair.cu build/variants/sm100_mxfp4_activation_pair.cu \
  build/variants/sm100_wxa16_single.cu build/variants/portable_bf16_gradient_tall.cu \
  $(find src tests examples -name '*.cu'); do
  echo "$source" -- -x cuda -std=c++20 --cuda-path="$cuda" --cuda-device-only --cuda-gpu-arch=sm_90a \
    -Wno-unknown-cuda-version -isystem "$cuda/include/cccl" -Isrc -Iinclude "$steps"
done | xargs -P "$(nproc)" -L 1 clang-tidy --quiet --checks=-misc-const-correctness
