"""The host's side of the CUDA target, in set-ups that the simulator plays."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import bn_ext
from bn_ext import _kernels
from tests.support.parity import check_step
from tests.support.targets import on_kernels

# Blocks share these channels on the card, and so need counters.
SHARED = {"sim-tiny": (4000, 3), "sim-t4": (40_000, 3), "sim-h100": (40_000, 3)}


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
    found = _kernels.module.cuda_obstacle(0)
    assert cause in found[0]
    assert remedy.format(architecture="9.0" if card.name == "sim-h100" else "7.5") in found[1]
    card.pose()
    assert _kernels.module.cuda_obstacle(0) is None


@pytest.mark.parametrize("mishap", ["none", "driver_too_old"])
def test_each_device_is_probed_once(card, mishap):
    card.pose(mishap)
    host = _kernels.module.host
    for device, is_new in [(0, True), (0, False), (1, True), (1, False), (0, False)]:
        host.calls = []
        _kernels.module.cuda_obstacle(device)
        assert bool(host.calls) == is_new
    assert host.current_device == 0


def test_no_memory_at_the_probe_is_not_remembered(card):
    card.pose("out_of_memory")
    with pytest.raises(torch.OutOfMemoryError, match="loading a kernel: out of memory"):
        _kernels.module.cuda_obstacle(0)
    _kernels.module.host.mishap = _kernels.module.Mishap.none
    assert _kernels.module.cuda_obstacle(0) is None
    check_step(card, (20, 5))


def test_the_real_probe_survives_a_machine_without_a_gpu():
    if torch.cuda.is_available():
        pytest.skip("needs a machine without a GPU")
    cause, remedy = _kernels.module.cuda_obstacle(0)
    assert ("built without CUDA" in cause) == (not _kernels.module.cuda_architectures)
    assert "bn_ext" in cause and remedy


@pytest.mark.parametrize("before", [None, 0, 1])
def test_the_device_is_restored_without_a_new_context(card, before):
    host = _kernels.module.host
    host.current_device, host.devices_with_context = before, {before} - {None}
    _kernels.module.cuda_obstacle(2)
    assert (host.current_device, host.devices_with_context) == (before, {before, 2} - {None})
    check_step(card, (20, 5))
    assert (host.current_device, host.devices_with_context) == (before, {before, 0, 2} - {None})


@pytest.mark.parametrize(
    ("shape", "options", "clears_counters"),
    [
        ((20, 5), {}, False),
        ((20, 5), {"ghost_batch_size": 5}, True),
        ((40_000, 3), {}, True),
    ],
    ids=str,
)
def test_what_a_call_asks_of_cuda_besides_its_launch(card, shape, options, clears_counters):
    _kernels.module.cuda_obstacle(0)
    _kernels.module.host.calls = []
    check_step(card, shape, **options)
    calls = ["cuCtxGetDevice"] + ["cudaMemsetAsync"] * clears_counters
    assert _kernels.module.host.calls == calls * 2


def test_evaluation_asks_cuda_one_thing_besides_its_launch(card):
    _kernels.module.cuda_obstacle(0)
    _kernels.module.host.calls = []
    with torch.no_grad(), on_kernels(1):
        bn_ext.BatchNorm1d(3).eval()(torch.randn(SHARED[card.name]))
    assert _kernels.module.host.calls == ["cuCtxGetDevice"]


def test_a_launch_lets_go_of_the_gil(card):
    _kernels.module.host.held_gil = True
    check_step(card, (20, 5))
    assert not _kernels.module.host.held_gil


def test_a_call_that_only_reduces_waits_for_nothing(card):
    input, gradient = torch.randn(2, *SHARED[card.name])
    layer = bn_ext.BatchNorm1d(3)
    output = layer(input)
    _kernels.module.take_launches()
    with on_kernels(1):
        output.backward(gradient)
    (launch,) = _kernels.module.take_launches()
    assert launch["slabs"] > 1 and not launch["tickets"]
    torch.testing.assert_close(layer.bias.grad, gradient.double().sum(0).float(), rtol=1e-4, atol=0)


def test_no_memory_for_the_workspace_is_torchs_own_error(card):
    layer = bn_ext.BatchNorm1d(3)
    _kernels.module.cuda_obstacle(0)
    _kernels.module.host.mishap = _kernels.module.Mishap.out_of_memory
    with pytest.raises(torch.OutOfMemoryError, match="could not allocate its workspace"):
        layer(torch.randn(SHARED[card.name]))
    assert layer.num_batches_tracked == 0


def test_a_cuda_error_becomes_an_exception_and_spoils_no_later_call(card):
    layer = bn_ext.BatchNorm1d(3)
    card.pose("launch_fails")
    with pytest.raises(RuntimeError, match="CUDA error while launching a kernel: unspecified"):
        layer(torch.randn(SHARED[card.name]))
    assert layer.num_batches_tracked == 0
    _kernels.module.host.mishap = _kernels.module.Mishap.none
    check_step(card, SHARED[card.name])


def configure_cuda(folder, programs, **variables):
    """Runs the build's search for CUDA, with shell scripts in place of the given programs."""
    for name, script in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    found_first = {"CUDACXX": str(folder / "nvcc"), "PATH": f"{folder}:{os.environ['PATH']}"}
    return subprocess.run(
        [sys.executable, "-m", "cmake", "-P", Path(__file__).parents[2] / "csrc/cmake/cuda.cmake"],
        env=os.environ | found_first | variables,
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(
    ("cards", "asked", "built"),
    [
        ("8.6", "", "8.6+PTX"),
        ("10.0 8.6 10.0", "", "8.6 10.0+PTX"),
        ("6.1 8.6", "", "8.6+PTX"),
        ("12.0", "", "7.5 8.0 9.0 10.0+PTX"),
        ("", "", "7.5 8.0 9.0 10.0+PTX"),
        ("8.6", "all", "7.5 8.0 9.0 10.0+PTX"),
        ("8.6", "9.0", "9.0"),
    ],
)
def test_the_build_is_for_the_cards_that_are_present(tmp_path, cards, asked, built):
    programs = {
        "nvcc": r"echo release 12.8; printf 'sm_%s\n' 61 75 80 86 90 100",
        "nvidia-smi": rf"printf '%s\n' {cards}",
    }
    ended = configure_cuda(tmp_path, programs, BN_EXT_CUDA="", TORCH_CUDA_ARCH_LIST=asked)
    assert ended.stdout.strip() == f"-- Compiling the CUDA kernels for {built}"


@pytest.mark.parametrize("required", ["", "1"])
def test_an_old_nvcc_is_left_out_unless_cuda_is_required(tmp_path, required):
    nvcc = "echo 'Cuda compilation tools, release 11.5, V11.5.119'"
    ended = configure_cuda(tmp_path, {"nvcc": nvcc}, BN_EXT_CUDA=required)
    said = " ".join(ended.stderr.split())
    assert "need nvcc 12 or newer" in said and "release 11.5" in said
    assert (ended.returncode == 0) == ("Building without CUDA" in said) == (not required)
