"""The host's side of the CUDA backend, in set-ups that the simulator plays."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import bn_ext
from bn_ext import native
from bn_ext.native import devices

from .backends import on_kernels
from .parity import assert_same_gradients, assert_same_state, check_step, twins

# Blocks share these channels on the card, and would meet at a grid barrier.
SHARED = {"sim-tiny": (4000, 3), "sim-t4": (40_000, 3), "sim-h100": (40_000, 3)}


def cooperates(card):
    check_step(card, SHARED[card.name])
    return any(launch["cooperative"] for launch in native.module.take_launches())


@pytest.mark.parametrize(
    ("mishap", "cause", "remedy"),
    [
        ("driver_too_old", "driver is too old for the CUDA 13", "580 or newer"),
        ("no_image", "not built for this GPU", "TORCH_CUDA_ARCH_LIST={architecture}"),
        ("device_busy", "do not load (device is busy or unavailable)", "torch itself"),
    ],
)
def test_the_probe_names_the_cause_and_the_remedy(card, mishap, cause, remedy):
    card.pose(mishap)
    found = native.module.cuda_obstacle(0)
    assert cause in found[0]
    assert remedy.format(architecture="9.0" if card.name == "sim-h100" else "7.5") in found[1]
    card.pose()
    assert native.module.cuda_obstacle(0) is None


@pytest.mark.parametrize("mishap", ["none", "driver_too_old"])
def test_each_device_is_probed_once(card, mishap):
    card.pose(mishap)
    host = native.module.host
    for device, is_new in [(0, True), (0, False), (1, True), (1, False), (0, False)]:
        host.calls = []
        native.module.cuda_obstacle(device)
        assert bool(host.calls) == is_new
    assert host.current_device == 0


def test_the_real_probe_survives_a_machine_without_a_gpu():
    if torch.cuda.is_available():
        pytest.skip("needs a machine without a GPU")
    cause, remedy = native.module.cuda_obstacle(0)
    assert ("built without CUDA" in cause) == (not native.module.cuda_architectures)
    assert "bn_ext" in cause and remedy


@pytest.mark.parametrize("before", [None, 0, 1])
def test_the_device_is_restored_without_a_new_context(card, before):
    host = native.module.host
    host.current_device, host.devices_with_context = before, {before} - {None}
    native.module.cuda_obstacle(2)
    assert (host.current_device, host.devices_with_context) == (before, {before, 2} - {None})
    check_step(card, (20, 5))
    assert (host.current_device, host.devices_with_context) == (before, {before, 0, 2} - {None})


@pytest.mark.parametrize("options", [{}, {"training": False}, {"ghost_batch_size": 2000}], ids=str)
def test_a_call_asks_cuda_one_thing_besides_its_launches(card, options):
    native.module.cuda_obstacle(0)
    native.module.host.calls = []
    check_step(card, SHARED[card.name], **options)
    assert native.module.host.calls == ["cuCtxGetDevice"] * 2


def test_a_process_group_rules_out_cooperation(card, tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        assert not cooperates(card)
    finally:
        torch.distributed.destroy_process_group()
    assert cooperates(card)


def test_the_environment_can_rule_out_cooperation(card, monkeypatch):
    for setting, expected in [("0", False), ("1", True), ("", True)]:
        monkeypatch.setenv("BN_EXT_COOPERATIVE", setting)
        assert cooperates(card) == expected
    monkeypatch.setenv("BN_EXT_COOPERATIVE", "no")
    with pytest.raises(RuntimeError, match="BN_EXT_COOPERATIVE must be 0, 1 or unset, not 'no'"):
        cooperates(card)


def test_a_call_that_only_reduces_does_not_cooperate(card):
    input, gradient = torch.randn(2, *SHARED[card.name])
    layer = bn_ext.BatchNorm1d(3)
    output = layer(input)
    native.module.take_launches()
    with on_kernels(1):
        output.backward(gradient)
    launches = native.module.take_launches()
    assert launches[0]["slabs"] > 1 and not any(launch["cooperative"] for launch in launches)
    torch.testing.assert_close(layer.bias.grad, gradient.double().sum(0).float(), rtol=1e-4, atol=0)


def test_no_memory_for_the_workspace_is_torchs_own_error(card):
    layer = bn_ext.BatchNorm1d(3)
    card.pose("out_of_memory")
    with pytest.raises(torch.OutOfMemoryError, match="could not allocate its workspace"):
        layer(torch.randn(SHARED[card.name]))
    assert layer.num_batches_tracked == 0


def test_a_cuda_error_becomes_an_exception(card):
    layer = bn_ext.BatchNorm1d(3)
    card.pose("launch_fails")
    with pytest.raises(RuntimeError, match="CUDA error while launching a kernel: unspecified"):
        layer(torch.randn(9, 3))
    assert layer.num_batches_tracked == 0


@pytest.mark.parametrize("required", ["", "1"])
def test_an_old_nvcc_is_left_out_unless_cuda_is_required(tmp_path, required):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 11.5, V11.5.119'\n")
    nvcc.chmod(0o755)
    script = Path(__file__).parent.parent / "csrc/cmake/cuda.cmake"
    ended = subprocess.run(
        [sys.executable, "-m", "cmake", "-P", script],
        env=os.environ | {"CUDACXX": str(nvcc), "BN_EXT_CUDA": required},
        capture_output=True,
        text=True,
    )
    said = " ".join(ended.stderr.split())
    assert "need nvcc 12 or newer" in said and "release 11.5" in said
    assert (ended.returncode == 0) == ("Building without CUDA" in said) == (not required)


@pytest.fixture
def cpu_as_a_gpu(monkeypatch):
    """Has Python ask about GPU 0 for the CPU tensors that the simulator takes."""
    asked = devices.device_obstacle.__wrapped__
    for module in (bn_ext.routing.obstacles, bn_ext.compiler.operators):
        monkeypatch.setattr(module, "device_obstacle", lambda _: asked(torch.device("cuda", 0)))
    # The native shortcut asks only about tensors that are on a GPU.
    monkeypatch.setattr(native.module, "try_layer", lambda *_: None)
    monkeypatch.setattr(native.module, "try_call", lambda *_: None)
    devices._warn_once.cache_clear()


def test_kernels_that_cannot_load_give_one_warning_and_right_results(
    card, cpu_as_a_gpu, fresh_compiler
):
    card.pose("driver_too_old")
    ours, stock = twins(torch.nn.BatchNorm1d(4), card)
    compiled = [
        torch.compile(ours, backend=each, fullgraph=True) for each in ("aot_eager", "bn_ext")
    ]
    with (
        pytest.warns(UserWarning, match="too old.*580 or newer") as caught,
        bn_ext.explain() as explanation,
    ):
        for run in (ours, ours, *compiled):
            input = torch.randn(9, 4)
            for model in (run, stock):
                model(input).sin().sum().backward()
    assert sum("580" in str(each.message) for each in caught) == 1
    assert explanation.kernel_calls == 0 and "too old" in explanation.fallbacks[0]
    assert_same_gradients(ours, stock)
    assert_same_state(ours, stock)
