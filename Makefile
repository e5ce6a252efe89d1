# Every target sets up what it needs, in .venv/, .venv-libraries/ and build/.
PYTHON ?= python3
TORCH ?= torch>=2.11
GPU_PYTHON ?= 3.12
VENV ?= .venv
LIBRARIES ?= .venv-libraries
JOBS ?= $(shell nproc)
# The cards present, or else one architecture to keep nvcc honest.
CARDS = $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -x '[0-9.]*' | sort -u)
export TORCH_CUDA_ARCH_LIST ?= $(or $(CARDS),9.0)

PY := $(abspath $(VENV))/bin/python
CONFIGURE := $(VENV)/bin/cmake -G Ninja -DCMAKE_MAKE_PROGRAM=$(abspath $(VENV))/bin/ninja --log-level=WARNING -DPython_EXECUTABLE=$(PY)
BUILD := $(VENV)/bin/cmake --build
SANITIZED_TESTS := $(patsubst %,tests/test_%.py,parity extras properties errors)
CXX_FILES = $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: native simulator test test-core test-libraries sanitize bench bench-models lint format cuda-report gpu-wheels gpu-check clean

native: $(VENV)/ready bn_ext.egg-info/entry_points.txt
	$(CONFIGURE) -S csrc -B build/native -DCMAKE_BUILD_TYPE=Release -DCMAKE_LIBRARY_OUTPUT_DIRECTORY=$(CURDIR)/bn_ext
	$(BUILD) build/native -j $(JOBS)

$(VENV)/ready: requirements-dev.txt tests/requirements-gpu.txt
	$(PYTHON) -m venv $(VENV)
	$(PY) -m pip install --quiet '$(TORCH)' -r requirements-dev.txt
	echo '$(CURDIR)' > "$$($(PY) -c 'import site; print(site.getsitepackages()[0])')/bn_ext.pth"
	touch $@

# torch.compile finds backend="bn_ext" through this, as it would after `pip install`.
bn_ext.egg-info/entry_points.txt: pyproject.toml | $(VENV)/ready
	$(PY) -W ignore -c 'import setuptools; setuptools.setup()' --quiet egg_info
	touch $@

simulator: $(VENV)/ready
	$(CONFIGURE) -S tests/simulator -B build/simulator
	$(BUILD) build/simulator -j $(JOBS)

$(LIBRARIES)/ready: requirements-libraries.txt
	$(PYTHON) -m venv $(LIBRARIES)
	$(LIBRARIES)/bin/python -m pip install --quiet -r requirements-libraries.txt
	touch $@

test: test-core test-libraries

test-core: native simulator
	$(PY) -m pytest -q -n auto --maxprocesses 8 $(ARGS)

test-libraries: native $(LIBRARIES)/ready
	$(LIBRARIES)/bin/python -m pytest -q -n auto --maxprocesses 8 tests/libraries

# Python is not instrumented, so the runtime is preloaded, and its leaks are not ours.
sanitize: native
	$(CONFIGURE) -S tests/simulator -B build/sanitized -DBN_SANITIZER=address
	$(BUILD) build/sanitized -j $(JOBS) --target _C races
	build/sanitized/races
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 $(PY) -m pytest -q -n auto --maxprocesses 8 --capture=sys \
	    --simulator build/sanitized --backends sim-tiny,sim-t4 $(SANITIZED_TESTS)

bench: native
	$(PY) -m benchmarks $(ARGS)

bench-models: native $(LIBRARIES)/ready
	$(LIBRARIES)/bin/python -m benchmarks $(or $(ARGS),models)

lint: $(VENV)/ready
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	@$(VENV)/bin/clang-format --dry-run --Werror $(CXX_FILES)

format: $(VENV)/ready
	$(VENV)/bin/ruff check --fix-only --quiet .
	$(VENV)/bin/ruff format --quiet .
	@$(VENV)/bin/clang-format -i $(CXX_FILES)

cuda-report: native simulator
	$(PY) -m tests.cuda_report $(ARGS)

# Where there is a network, for a GPU machine that has none.
gpu-wheels:
	$(PYTHON) -m pip download --quiet --dest wheelhouse --only-binary :all: --python-version $(GPU_PYTHON) -r tests/requirements-gpu.txt

# With the torch that $(PYTHON) has already.
gpu-check:
	$(PYTHON) -m tests.gpu_check $(ARGS)

clean:
	rm -rf build bn_ext/_C*.so
