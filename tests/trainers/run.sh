#!/usr/bin/env bash
# Tests an integration inside each release of its trainer: run.sh torchtitan, or run.sh megatron.
#
# Each release lies in a folder of its own under build/trainers. The newest need Python 3.12 and a newer PyTorch
# than .venv has, so they get an environment from micromamba, with a build of raggedmm for the CPU.
set -euo pipefail
cd "$(dirname "$0")/../.."
root=$PWD/build/trainers
trainer=$1
export PIP_ROOT_USER_ACTION=ignore

newer_python() {
  if [ ! -f "$root/newer/ready" ]; then
    micromamba create --quiet --yes --prefix "$root/newer" --channel conda-forge python=3.12 pip
    "$root/newer/bin/pip" install --quiet --requirement requirements-build.txt 'torch==2.16.*' pytest pytest-timeout
    touch "$root/newer/ready"
  fi
  PATH=$root/newer/bin:$PATH RAGGEDMM_CUDA=OFF pip install --quiet --no-build-isolation --no-deps --editable . \
    --config-settings=build-dir="$root/build"
}

# The packages follow the Python. They are laid over its own, but for PyTorch.
run() {
  local python=$1 folder=$root/${2/==/-}
  if [ ! -f "$folder/ready" ]; then
    "$python" -m venv --without-pip "$folder"
    "$python" -c 'import site; print(*(f"import site; site.addsitedir({each!r})" for each in site.getsitepackages()), sep="\n")' \
      > "$(echo "$folder"/lib/python3.*/site-packages | cut -d" " -f1)/inherited.pth"
    "$folder/bin/python" -m pip --disable-pip-version-check install --quiet "${@:2}"
    touch "$folder/ready"
  fi
  # shellcheck disable=SC2086
  "$folder/bin/python" -m pytest -q "tests/trainers/test_$trainer.py" ${PYTEST_FLAGS-}
}

case $trainer in
  torchtitan)
    run .venv/bin/python torchtitan==0.2.2
    newer_python
    run "$root/newer/bin/python" torchtitan==0.3.0
    run "$root/newer/bin/python" torchtitan==0.4.0
    ;;
  megatron)
    run .venv/bin/python megatron-core==0.16.1
    newer_python
    run "$root/newer/bin/python" megatron-core==0.21.0
    ;;
  *) echo "the trainer is '$trainer', expected torchtitan or megatron" >&2 && exit 2 ;;
esac
