#!/usr/bin/env bash
# Compiles all host code, and one kernel of each family, with each supported compiler but the system's.
# Warnings are errors. It needs nvcc, and micromamba to fetch the compilers from conda-forge.
set -euo pipefail
cd "$(dirname "$0")/../.."
kernels=(sm90_fp8_tall_pair sm100_bf16_nt_single portable_bf16_short)
all_gpus=ON  # with the first compiler
read -ra versions <<< "${GXX_VERSIONS:-13 14 15}"

for package in "${versions[@]/#/gxx_impl_linux-64=}" clangxx=20; do
  folder=$PWD/build/compilers/${package//=/-}
  c=x86_64-conda-linux-gnu-gcc cxx=x86_64-conda-linux-gnu-g++ extra=()
  [[ $package != clang* ]] || c=clang cxx=clang++ extra=(llvm-openmp)
  [ -x "$folder/tools/bin/$cxx" ] ||
    micromamba create --quiet --yes --prefix "$folder/tools" --channel conda-forge "$package" "${extra[@]}"
  tests=ON  # with the newest of each kind
  [[ $package != *=1[34] ]] || tests=OFF
  # These compilers have a system root of their own, and GoogleTest and Boost lie outside it.
  # The build type asks for no optimising, which would double the time.
  CC=$folder/tools/bin/$c CXX=$folder/tools/bin/$cxx CXXFLAGS="-idirafter /usr/include" \
    cmake -B "$folder/build" -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=None -DRAGGEDMM_STRICT=ON \
    -DRAGGEDMM_ALL_GPUS=$all_gpus -DRAGGEDMM_TESTS=$tests -DSKBUILD=ON -DPython_EXECUTABLE="$PWD/.venv/bin/python" \
    -Dnanobind_DIR="$(.venv/bin/python -m nanobind --cmake_dir)" > /dev/null
  objects=$(ninja -C "$folder/build" -t targets all | cut -d: -f1 |
    grep -E "\.(cpp|c)\.o$|_kernels.dir/variants/($(IFS='|' && echo "${kernels[*]}"))\.cu\.o$" |
    grep -v -E 'nanobind-static|emulated_kernels')
  # shellcheck disable=SC2086
  ninja --quiet -C "$folder/build" $objects
  echo "$package compiles $(wc -w <<< "$objects") files"
  all_gpus=OFF
done
