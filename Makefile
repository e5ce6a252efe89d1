# Every target sets up what it needs, in .venv*/ and build/.
PYTHON ?= python3
TORCH ?= torch>=2.11
GPU_PYTHON ?= 3.12
VENV ?= .venv
LIBRARIES ?= .venv-libraries
OLDEST ?= .venv-oldest
WHEEL_ARCHITECTURES ?= all
# The cards present, or else one architecture to keep nvcc honest.
CARDS = $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -x '[0-9.]*' | sort -u)
export TORCH_CUDA_ARCH_LIST ?= $(or $(CARDS),9.0)

PY := $(abspath $(VENV))/bin/python
CONFIGURE := $(VENV)/bin/cmake -G Ninja -DCMAKE_MAKE_PROGRAM=$(abspath $(VENV))/bin/ninja --log-level=WARNING -DPython_EXECUTABLE=$(PY)
BUILD := $(VENV)/bin/cmake --build
IN_PLACE := -DCMAKE_BUILD_TYPE=Release -DCMAKE_LIBRARY_OUTPUT_DIRECTORY=$(CURDIR)/bn_ext
SANITIZED_TESTS := $(patsubst %,tests/test_%.py,parity extras properties errors)
WHEEL_TESTS := $(patsubst %,tests/test_%.py,parity stored lowering backend checkpointing save_memory)
CXX_FILES = $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: native simulator test test-core test-libraries sanitize bench bench-models lint format cuda-report gpu-wheels gpu-check wheel test-wheel clean

native: $(VENV)/ready bn_ext.egg-info/entry_points.txt
	$(CONFIGURE) -S csrc -B build/native $(IN_PLACE)
	$(BUILD) build/native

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
	$(BUILD) build/simulator

$(LIBRARIES)/ready: requirements-libraries.txt
	$(PYTHON) -m venv $(LIBRARIES)
	$(LIBRARIES)/bin/python -m pip install --quiet -r requirements-libraries.txt
	touch $@

$(OLDEST)/ready: tests/requirements-gpu.txt
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install --quiet 'torch==2.11.*' numpy -r $<
	touch $@

test: test-core test-libraries

test-core: native simulator
	$(PY) -m pytest -q -n auto --maxprocesses 8 $(ARGS)

test-libraries: native $(LIBRARIES)/ready
	$(LIBRARIES)/bin/python -m pytest -q -n auto --maxprocesses 8 tests/libraries

# Python is not instrumented, so the runtime is preloaded, and its leaks are not ours.
sanitize: native
	$(CONFIGURE) -S tests/simulator -B build/sanitized -DBN_SANITIZER=address
	$(BUILD) build/sanitized --target _C races
	build/sanitized/races
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 $(PY) -m pytest -q -n auto --maxprocesses 8 --capture=sys \
	    --simulator build/sanitized --targets sim-tiny,sim-t4 $(SANITIZED_TESTS)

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
	$(PY) -m tools.cuda_report $(ARGS)

# Where there is a network, for a GPU machine that has none.
gpu-wheels:
	$(PYTHON) -m pip download --quiet --dest wheelhouse --only-binary :all: --python-version $(GPU_PYTHON) -r tests/requirements-gpu.txt

# With the torch that $(PYTHON) has already.
gpu-check:
	$(PYTHON) -m tools.gpu_check $(ARGS)

# It is built from the sdist, and without torch.
wheel: $(VENV)/ready
	rm -rf dist build/wheel
	TORCH_CUDA_ARCH_LIST='$(WHEEL_ARCHITECTURES)' $(PY) -m build --outdir build/wheel
	PATH="$(abspath $(VENV))/bin:$$PATH" auditwheel repair --strip --wheel-dir dist build/wheel/*.whl

# The wheel in dist/ on the oldest and the newest torch: the self-check without a compiler in reach,
# then the tests that depend on the compiler that built it, or on torch's private names.
test-wheel: $(OLDEST)/ready $(LIBRARIES)/ready
	rm -rf build/installed
	$(PYTHON) -m pip install --quiet --no-deps --target build/installed dist/*.whl
	cp -r tests build/installed
	cd build/installed && for python in $(abspath $(OLDEST) $(LIBRARIES)); do \
	    PATH= $$python/bin/python -m bn_ext && \
	    $$python/bin/python -m pytest -q -n auto --maxprocesses 8 -c /dev/null --rootdir . -k 'not sim' $(WHEEL_TESTS) || exit; \
	done

clean:
	rm -rf build dist bn_ext/_C*.so

include tools/arm_check.mk
