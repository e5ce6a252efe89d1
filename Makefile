# Every target sets up what it needs, in .venv*/ and build/.
PYTHON ?= python3
VENV ?= .venv
GROUP ?= dev
OLDEST_PYTHON := 3.12
WHEEL_ARCHITECTURES ?= all
# The cards present, or else one architecture to keep nvcc honest.
CARDS = $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -x '[0-9.]*' | sort -u)
export TORCH_CUDA_ARCH_LIST ?= $(or $(CARDS),9.0)

# The kernels hold nothing of Python's, so ccache shares them between the environments.
ifneq ($(shell command -v ccache),)
export CMAKE_CXX_COMPILER_LAUNCHER ?= ccache
export CMAKE_CUDA_COMPILER_LAUNCHER ?= ccache
endif

# Packages are installed without bytecode. If Python may not keep it either, each process that a test
# starts compiles torch anew.
unexport PYTHONDONTWRITEBYTECODE

PY := $(abspath $(VENV))/bin/python
PYTEST := -m pytest -q -n auto --maxprocesses 8
# .venv builds in build/, and .venv-name in build/name/.
OUT := build$(subst .venv-,/,$(filter .venv-%,$(notdir $(VENV))))
CONFIGURE := $(VENV)/bin/cmake -G Ninja -DCMAKE_MAKE_PROGRAM=$(abspath $(VENV))/bin/ninja --log-level=WARNING -DPython_EXECUTABLE=$(PY)
BUILD := $(VENV)/bin/cmake --build
IN_PLACE := -DCMAKE_BUILD_TYPE=Release -DCMAKE_LIBRARY_OUTPUT_DIRECTORY=$(CURDIR)/bn_ext
CONDA_CREATE := micromamba create --quiet --yes --override-channels --channel conda-forge
OLDEST := VENV=.venv-oldest GROUP=oldest PYTHON_VERSION=$(OLDEST_PYTHON)

SANITIZED_TESTS := $(addprefix tests/,kernels/test_parity.py kernels/test_extras.py kernels/test_properties.py layers/test_errors.py)
# Those that depend on the compiler that built the module, or on the version of Python.
WHEEL_TESTS := $(addprefix tests/,kernels/test_parity.py layers convert memory ops/test_checkpointing.py compile/test_backend.py)
# These import libraries that are not in the group `gpu`.
NEED_LIBRARIES := $(addprefix tests/,benchmarks libraries package)
CXX_FILES = $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: native environment simulator test test-oldest test-without-gpu sanitize bench lint format cuda-report gpu-wheels gpu-check wheel test-wheel clean

native: $(VENV)/ready bn_ext.egg-info/entry_points.txt
	$(CONFIGURE) -S csrc -B $(OUT)/native $(IN_PLACE)
	$(BUILD) $(OUT)/native

environment: $(VENV)/ready

# A Python that is asked for by version comes from PATH or pyenv, or else from conda-forge.
$(PY):
ifdef PYTHON_VERSION
	PYENV_VERSION=$(PYTHON_VERSION) python$(PYTHON_VERSION) -m venv $(VENV) || { \
	    $(CONDA_CREATE) --prefix $(abspath $(VENV))-python python=$(PYTHON_VERSION) && \
	    $(abspath $(VENV))-python/bin/python -m venv --clear $(VENV); }
else
	$(PYTHON) -m venv $(VENV)
endif

$(VENV)/ready: pyproject.toml | $(PY)
	$(PY) -m pip install --quiet 'pip>=25.1' # for --group
	$(PY) -m pip install --quiet --no-compile --group $(GROUP)
	echo '$(CURDIR)' > "$$($(PY) -c 'import site; print(site.getsitepackages()[0])')/bn_ext.pth"
	touch $@

# torch.compile finds backend="bn_ext" through this, as it would after `pip install`.
bn_ext.egg-info/entry_points.txt: pyproject.toml | $(VENV)/ready
	$(PY) -W ignore -c 'import setuptools; setuptools.setup()' --quiet egg_info
	touch $@

simulator: $(VENV)/ready
	$(CONFIGURE) -S tests/simulator -B $(OUT)/simulator
	$(BUILD) $(OUT)/simulator

test: native simulator
	$(PY) $(PYTEST) --simulator=$(OUT)/simulator $(ARGS)

test-oldest:
	$(MAKE) $(OLDEST) test-without-gpu

# What gpu-check runs on a GPU, with the CPU's best instruction set in its place.
test-without-gpu: native
	$(PY) -m bn_ext
	$(PY) $(PYTEST) $(addprefix --ignore=,$(NEED_LIBRARIES)) $(ARGS) \
	    --targets $$($(PY) -c 'from tests.support.targets import INSTRUCTION_SETS as s; print(s[0])')
	$(PY) -m tools.gpu_check --help >/dev/null
	$(PY) -m benchmarks layer --shape textbook --seconds 0

# Python is not instrumented, so the runtime is preloaded, and its leaks are not ours.
sanitize: native
	$(CONFIGURE) -S tests/simulator -B $(OUT)/sanitized -DBN_SANITIZER=address
	$(BUILD) $(OUT)/sanitized --target _C races
	$(OUT)/sanitized/races
	for ignored in acquire release acq_rel; do \
	    TSAN_OPTIONS=halt_on_error=1 $(OUT)/sanitized/races $$ignored 2>&1 | grep -q 'data race' || exit 1; \
	done
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 $(PY) $(PYTEST) --capture=sys \
	    --simulator=$(OUT)/sanitized --targets sim-tiny,sim-t4 $(SANITIZED_TESTS)

bench: native
	$(PY) -m benchmarks $(ARGS)

lint: $(VENV)/ready
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/lint-imports --no-logo --no-cache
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
	$(PYTHON) -m pip download --quiet --dest wheelhouse --only-binary :all: --python-version $(or $(GPU_PYTHON),$(OLDEST_PYTHON)) --group gpu

# With the torch that $(PYTHON) has already.
gpu-check:
	$(PYTHON) -m tools.gpu_check $(ARGS)

# It is built from the sdist, and without torch.
wheel: $(VENV)/ready
	rm -rf dist build/wheel
	TORCH_CUDA_ARCH_LIST='$(WHEEL_ARCHITECTURES)' $(PY) -m build --outdir build/wheel
	PATH="$(abspath $(VENV))/bin:$$PATH" auditwheel repair --strip --wheel-dir dist build/wheel/*.whl

# The wheel in dist/, away from the sources. The self-check runs without a compiler in reach.
test-wheel: $(VENV)/ready
	rm -rf build/installed
	$(PY) -m pip install --quiet --no-deps --target build/installed dist/*.whl
	cp -r tests build/installed
	cd build/installed && PATH= $(PY) -m bn_ext
	cd build/installed && $(PY) $(PYTEST) -c /dev/null --rootdir . -k 'not sim' $(WHEEL_TESTS)

clean:
	rm -rf build dist bn_ext/_C*.so

include tools/arm_check.mk
