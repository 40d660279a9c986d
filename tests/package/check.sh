#!/usr/bin/env bash
# Installs raggedmm in each way that users do, outside the checkout, and runs it. It tests the last commit.
#
#   check.sh quick   CPU-only builds, in environments that borrow the PyTorch of .venv
#   check.sh full    one wheel with GPU kernels, from PyPI's nvcc, under the oldest and the newest PyTorch
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
git clone --quiet "$root" clone

new_environment() {
  rm -rf env
  "$root/.venv/bin/python" -m venv env
}
install() { env/bin/pip --disable-pip-version-check install --quiet "$@"; }

# A .pth file is not followed further, so the development install of raggedmm stays out of sight.
borrow_pytorch() {
  mkdir -p borrowed
  "$root/.venv/bin/python" -c 'import sys; print(*(path for path in sys.path if path.endswith("-packages")), sep="\n")' |
    while read -r folder; do find "$folder" -mindepth 1 -maxdepth 1 ! -iname '*raggedmm*' -exec ln -sfn -t borrowed {} +; done
  echo "$work/borrowed" > "$(echo env/lib/python*/site-packages)/borrowed.pth"
}

# In either order of importing, with no compiler, and with no home to write to.
run_it() {
  local bare=(env PATH="$work/env/bin" HOME=/nonexistent)
  "${bare[@]}" python -c "import raggedmm, torch; assert raggedmm.__file__.startswith('$work/env')"
  "${bare[@]}" python -c "import torch, raggedmm; assert bool(raggedmm.variants()) == $1"
  "${bare[@]}" raggedmm check
}

new_environment
install build
env/bin/python -m build --sdist --outdir dist clone > /dev/null

case ${1-} in
  quick)
    export RAGGEDMM_CUDA=OFF
    for source in dist/*.tar.gz "git+file://$work/clone"; do
      new_environment
      borrow_pytorch
      install "$source"
      run_it False
    done
    cmake -S clone -B library -G Ninja -DCMAKE_BUILD_TYPE=Debug > /dev/null
    cmake --build library > /dev/null
    cmake --install library --prefix first > /dev/null
    rm -rf library
    mv first moved
    cmake -S clone/tests/package -B consumer -G Ninja -DCMAKE_PREFIX_PATH="$work/moved" > /dev/null
    cmake --build consumer > /dev/null
    readelf -d consumer/from_c | grep -q 'NEEDED.*libraggedmm\.so\.0'
    consumer/from_c
    consumer/from_cpp
    ;;
  full)
    CUDA_HOME=/nonexistent env -u CUDACXX env/bin/pip --disable-pip-version-check wheel --quiet --no-deps --wheel-dir dist dist/*.tar.gz
    for pytorch in 'torch==2.10.*' torch; do
      new_environment
      install "$pytorch" dist/*.whl
      run_it True
    done
    ;;
  *)
    echo "usage: check.sh quick|full" >&2
    exit 2
    ;;
esac
