# `make arm-check`: the parity and accuracy tests on aarch64.
ARM_TESTS := $(patsubst %,tests/kernels/test_%.py,parity accuracy extras properties)
ARM_OPTIONS := $(PYTEST) --targets portable $(ARM_TESTS) $(ARGS)

.PHONY: arm-check

ifneq ($(filter aarch64 arm64,$(shell uname -m)),)
arm-check: native
	$(PY) $(ARM_OPTIONS)
else
# Elsewhere it needs micromamba, and Debian's g++-aarch64-linux-gnu and qemu-user.
ARM := $(CURDIR)/build/arm
ARM_PYTHON := $(shell cat .python-version)
ARM_CPU_INFO := Features\t: fp asimd\nCPU implementer\t: 0x41\nCPU architecture: 8\nCPU variant\t: 0x4\nCPU part\t: 0xd0c\nCPU revision\t: 1\n

arm-check: $(ARM)/python $(VENV)/ready
	BN_EXT_CUDA=0 $(CONFIGURE) -S csrc -B $(ARM)/native $(IN_PLACE) -DPython_EXECUTABLE=$< \
	    -DPython_INCLUDE_DIR=$(ARM)/conda/include/python$(ARM_PYTHON) \
	    -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
	    -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
	$(BUILD) $(ARM)/native
	$< -m bn_ext
	$< $(ARM_OPTIONS)

$(ARM)/conda:
	$(CONDA_CREATE) --prefix $@ --platform linux-aarch64 --no-pyc python=$(ARM_PYTHON)

# qemu looks here first for any file. torch's import crashes on the host's description of its
# processors, so these files describe each as the Neoverse N1 that is emulated.
$(ARM)/root:
	mkdir -p $@/proc
	for cpu in /sys/devices/system/cpu/cpu[0-9]*; do \
	    mkdir -p $@$$cpu/regs/identification; \
	    echo 0x00000000414fd0c1 >$@$$cpu/regs/identification/midr_el1; \
	    printf 'processor\t: %s\n$(ARM_CPU_INFO)\n' $${cpu##*cpu}; \
	done >$@/proc/cpuinfo
	ln -s /usr/aarch64-linux-gnu/lib $@/lib

$(ARM)/packages: pyproject.toml | $(VENV)/ready
	rm -rf $@
	$(PY) -m pip install --quiet --no-compile --target $@ --only-binary :all: --group wheel \
	    --python-version $(ARM_PYTHON) --platform manylinux2014_aarch64 \
	    $(patsubst %,--platform manylinux_2_%_aarch64,$(shell seq 17 36))

# The script names itself as the interpreter, so that subprocesses are emulated too.
$(ARM)/python: | $(ARM)/conda $(ARM)/root $(ARM)/packages
	printf '#!/bin/sh\nPYTHONHOME=%s PYTHONPATH=%s exec qemu-aarch64 -cpu neoverse-n1 -L %s -0 "$$0" %s "$$@"\n' \
	    $(ARM)/conda $(ARM)/packages $(ARM)/root $(ARM)/conda/bin/python >$@
	chmod +x $@
endif
