# `make arm-check`: the parity and accuracy tests on aarch64.
ARM_TESTS := $(patsubst %,tests/test_%.py,parity accuracy extras properties)
ARM_OPTIONS := -m pytest -q -n auto --maxprocesses 8 --targets portable $(ARM_TESTS) $(ARGS)

.PHONY: arm-check

ifneq ($(filter aarch64 arm64,$(shell uname -m)),)
arm-check: native
	$(PY) $(ARM_OPTIONS)
else
# Elsewhere it needs Debian's g++-aarch64-linux-gnu, qemu-user and mmdebstrap.
ARM := $(CURDIR)/build/arm

arm-check: $(ARM)/python $(VENV)/ready
	BN_EXT_CUDA=0 $(CONFIGURE) -S csrc -B $(ARM)/native $(IN_PLACE) -DPython_EXECUTABLE=$< \
	    -DPython_INCLUDE_DIR=$(ARM)/root/usr/include/python3.11 \
	    -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
	    -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_CXX_FLAGS='-idirafter $(ARM)/root/usr/include'
	$(BUILD) $(ARM)/native
	$< -m bn_ext
	$< $(ARM_OPTIONS)

$(ARM)/root:
	mkdir -p $(ARM)
	mmdebstrap --quiet --variant=extract --architectures=arm64 \
	    --include=python3,libpython3-dev,libstdc++6 bookworm $@.part
	mv $@.part $@

$(ARM)/packages: tests/requirements-gpu.txt
	rm -rf $@
	$(PYTHON) -m pip install --quiet --target $@ --only-binary :all: --python-version 3.11 \
	    $(patsubst %,--platform manylinux_2_%_aarch64,$(shell seq 17 36)) \
	    --platform manylinux2014_aarch64 '$(TORCH)' numpy -r $<

# The script names itself as the interpreter, so that subprocesses are emulated too.
$(ARM)/python: | $(ARM)/root $(ARM)/packages
	printf '#!/bin/sh\nPYTHONHOME=%s PYTHONPATH=%s exec qemu-aarch64 -cpu neoverse-n1 -L %s -0 "$$0" %s "$$@"\n' \
	    $(ARM)/root/usr $(ARM)/packages $(ARM)/root $(ARM)/root/usr/bin/python3 >$@
	chmod +x $@
endif
