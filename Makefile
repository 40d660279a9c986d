# Everything is set up in .venv, and compiled in build/.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
TOOL ?= memcheck
TESTED_TORCH := torch==2.11.*
SOURCES = $(shell find include src python tests examples -name '*.[ch]' -o -name '*.[ch]pp' -o -name '*.cu' -o -name '*.cuh')
export PATH := $(BIN):$(PATH)
# Ninja cannot reach the job server that these name.
unexport MAKEFLAGS

.PHONY: demo test library build newest-transformers oldest-peft torchao liger soak producers engines oldest-vllm torchtitan megatron compilers emulate quick-emulate inspect memcheck sanitize quick-packages packages lint format clean

demo: library
	$(BIN)/raggedmm bench --quick

test: build
	build/examples/experts_example
	build/examples/layer_example
	@if [ -x build/tests/host/host_tests ]; then for tests in build/tests/host/*_tests; do CUDA_VISIBLE_DEVICES= $$tests --gtest_brief=1 || exit; done; \
	else echo "The C++ tests were skipped: install GoogleTest and GoogleMock (libgmock-dev) to run them."; fi
	$(BIN)/python -m pytest -q $(PYTEST_FLAGS)

# CMAKE_ARGS reaches CMake, for example CMAKE_ARGS=-DRAGGEDMM_BOUNDED_WAITS=ON.
# `library` is the Python package alone. `build` adds the C++ tests and the examples, and reuses its objects.
library: .venv/.torch
build: .venv/.ready
library build:
	$(PIP) install --verbose --no-build-isolation --no-deps --editable . --config-settings=build-dir=build \
		--config-settings=cmake.define.RAGGEDMM_TESTS=$(if $(filter build,$@),ON,OFF)
	@$(BIN)/python -c 'import raggedmm; count = len(raggedmm.variants()); \
		print(f"Built with {count} GPU kernels." if count else "Built without nvcc: this build is CPU-only.")'

# The kernels' own source on the CPU, for each GPU at once. It needs Boost.Context.
emulate: build
	cmake --build build --target emulator
	printf '%s\n' sm90 sm100 | xargs -P 2 -I {} env EMULATED_GPU={} RAGGEDMM_SM100=1 OMP_NUM_THREADS=1 CUDA_VISIBLE_DEVICES= \
		LD_PRELOAD=$(CURDIR)/build/tests/emulator/libraggedmm.so $(BIN)/python -m pytest -q tests/emulator $(PYTEST_FLAGS)

quick-emulate: PYTEST_FLAGS += -m 'not slow'
quick-emulate: emulate

inspect: build .venv/.linters
	$(BIN)/python -m pytest -q tests/machine_code $(PYTEST_FLAGS)

# Without its caching allocator, PyTorch gives every tensor an allocation that memcheck can watch.
# Graphs, and so the benchmarks, need that allocator. No tool follows xdist's workers.
# docs/testing.md gives the reasons for each tool's settings.
SANITIZER = $(if $(filter initcheck,$(TOOL)),RAGGEDMM_BACKEND=portable compute-sanitizer,compute-sanitizer --kernel-name kns=raggedmm)
memcheck: build
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 $(SANITIZER) --tool $(TOOL) --error-exitcode 1 \
		--target-processes application-only --launch-timeout 60 --show-backtrace no \
		$(BIN)/python -m pytest -q -p no:xdist -m 'gpu and not slow' -k 'not graph' \
		--ignore tests/python/test_streams.py --ignore tests/python/test_bench.py $(PYTEST_FLAGS)

# The C++ tests without CUDA. ThreadSanitizer cannot see OpenMP's own locks, so its build has none.
# It skips the tests of the schedule, which take it minutes and start no thread.
sanitize: .venv/.ready
	for kinds in address,undefined thread; do \
		folder=build/sanitize-$${kinds%,*}; \
		cmake -B $$folder -G Ninja --log-level=ERROR -DRAGGEDMM_CUDA=OFF -DRAGGEDMM_TESTS=ON -DCMAKE_BUILD_TYPE=Debug \
			-DCMAKE_DISABLE_FIND_PACKAGE_OpenMP=$$([ $$kinds = thread ] && echo ON || echo OFF) \
			-DCMAKE_CXX_FLAGS="-O1 -g1 -Wno-unknown-pragmas -fsanitize=$$kinds -fno-sanitize-recover=all" && \
		cmake --build $$folder --target host_tests && $$folder/tests/host/host_tests --gtest_brief=1 \
			--gtest_filter=$$([ $$kinds = thread ] && echo '-Schedule*' || echo '*') || exit; \
	done

# The newest release lies in a folder of its own, with the packages whose versions it dictates.
newest-transformers: build
	rm -rf build/newest-transformers
	$(PIP) install --quiet --no-warn-conflicts --target build/newest-transformers transformers
	PYTHONPATH=build/newest-transformers $(BIN)/python -m pytest -q tests/python/test_transformers*.py $(PYTEST_FLAGS)

oldest-peft: build
	$(PIP) install --quiet --no-deps --upgrade --target build/oldest-peft 'peft==0.20.0'
	PYTHONPATH=build/oldest-peft $(BIN)/python -m pytest -q tests/python/test_peft.py $(PYTEST_FLAGS)

torchao: build
	$(PIP) install --quiet --no-deps --upgrade --target build/torchao 'torchao==0.18.*'
	PYTHONPATH=build/torchao $(BIN)/python -c 'import torchao'
	PYTHONPATH=build/torchao $(BIN)/python -m pytest -q tests/python/test_transforms.py -k torchao $(PYTEST_FLAGS)

# Triton's interpreter runs its kernels on the CPU, and fails with NumPy 2.4.
liger: build
	$(PIP) install --quiet --no-deps --upgrade --target build/liger 'liger-kernel==0.8.*' 'numpy<2.4'
	PYTHONPATH=build/liger $(BIN)/python -c 'import liger_kernel'
	PYTHONPATH=build/liger $(BIN)/python -m pytest -q tests/python/test_bench_peers.py $(PYTEST_FLAGS)

soak: build
	SOAK_CALLS=1000000 $(BIN)/python -m pytest -q tests/python/test_soak.py -m gpu --timeout 3000 $(PYTEST_FLAGS)

# Checkpoints that each producer's own package writes, and a quantized one of every family of models.
producers: build
	$(PIP) install --quiet --no-deps --upgrade --target build/producers --requirement tests/producers/requirements.txt
	PYTHONPATH=build/producers $(BIN)/python -m pytest -q tests/producers $(PYTEST_FLAGS)

# The real layer of each engine, through its plug-in.
engines: build
	PYTEST_FLAGS='$(PYTEST_FLAGS)' tests/engines/run.sh vllm-0.36.0 sglang-1.0.1

oldest-vllm: build
	PYTEST_FLAGS='$(PYTEST_FLAGS)' tests/engines/run.sh vllm-0.26.0

# Each installs every release that its integration knows. micromamba fetches the Python for the newest.
torchtitan megatron: build
	PYTEST_FLAGS='$(PYTEST_FLAGS)' tests/trainers/run.sh $@

# It fetches each compiler from conda-forge, with micromamba.
compilers: .venv/.builders
	tests/package/compilers.sh

quick-packages: .venv/.ready
	tests/package/check.sh quick

packages: quick-packages
	tests/package/check.sh full

lint: build .venv/.linters
	@clang-format --dry-run --Werror $(SOURCES)
	ruff format --check
	ruff check
	mypy
	sh cmake/clang_tidy.sh

format: .venv/.linters
	@clang-format -i $(SOURCES)
	ruff check --fix-only
	ruff format

clean:
	rm -rf build .venv

# If this Python has PyTorch, .venv sees its packages: nothing is then downloaded twice, or at all when offline.
$(BIN)/python:
	if packages=$$($(PYTHON) -c 'import pip, sys, torch; print(*(path for path in sys.path if path.endswith("-packages")), sep="\n")' 2>/dev/null); then \
		$(PYTHON) -m venv --without-pip .venv && echo "$$packages" > "$$(echo .venv/lib/python*/site-packages)/inherited.pth"; \
	else $(PYTHON) -m venv .venv; fi

.venv/.builders: requirements-build.txt | $(BIN)/python
	$(PIP) install --quiet --requirement requirements-build.txt
	touch $@

.venv/.torch: .venv/.builders
	$(BIN)/python -c 'import torch; assert torch.__version__ >= "2.10"' 2>/dev/null || $(PIP) install '$(TESTED_TORCH)'
	touch $@

.venv/.ready: requirements-dev.txt .venv/.torch
	$(PIP) install --quiet --requirement requirements-dev.txt
	touch $@

.venv/.linters: requirements-lint.txt | $(BIN)/python
	$(PIP) install --quiet --requirement requirements-lint.txt
	touch $@
