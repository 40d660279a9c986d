#!/usr/bin/env bash
# Runs each engine's real layer through its plug-in, on the CPU: run.sh vllm-0.36.0 sglang-1.0.1.
#
# Each release lies in a folder of its own under build/engines, over the PyTorch and Transformers of .venv.
# Where an engine is installed in full, `pytest tests/engines/test_vllm.py` needs none of this, and uses the GPU.
set -euo pipefail
cd "$(dirname "$0")/../.."
root=$PWD/build/engines
pip=(.venv/bin/python -m pip --disable-pip-version-check --quiet)
export PIP_ROOT_USER_ACTION=ignore

# The requirements go into a folder of their name, and so does the engine, if one is given.
install() {
  local folder=$root/$1 requirements=tests/engines/requirements/$1.txt
  cmp --silent "$requirements" "$folder/ready" && return
  rm -rf "$folder"
  "${pip[@]}" install --no-deps --no-compile --target "$folder" --requirement "$requirements"
  if [ $# = 2 ]; then
    "${pip[@]}" download --no-deps --only-binary :all: --dest "$folder" "$2"
    # Most of a wheel is kernels and servers, which a CPU's layer never loads.
    .venv/bin/python - "$folder"/*.whl <<'END'
import pathlib, sys, zipfile

path = pathlib.Path(sys.argv[1])
with zipfile.ZipFile(path) as wheel:
    wheel.extractall(path.parent, [each for each in wheel.infolist() if each.file_size < 2**20])
path.unlink()
END
  fi
  cp "$requirements" "$folder/ready"
}

install common
for release in "$@"; do
  install "$release" "${release/-/==}"
  # That release takes to the CPU only if its version says so.
  [ "$release" != vllm-0.26.0 ] || sed -i 's/^Version: 0.26.0$/&+cpu/' "$root/$release/$release.dist-info/METADATA"
  # shellcheck disable=SC2086
  CUDA_VISIBLE_DEVICES='' VLLM_TARGET_DEVICE=cpu OMP_NUM_THREADS=1 PYTHONPATH=$root/$release:$root/common \
    .venv/bin/python -m pytest -q "tests/engines/test_${release%-*}.py" ${PYTEST_FLAGS-}
done
