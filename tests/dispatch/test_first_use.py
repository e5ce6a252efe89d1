"""The first call on a GPU, with the simulator's tensors standing in for a GPU's."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import bn_ext
from bn_ext import __main__ as command
from bn_ext import _kernels
from bn_ext._dispatch import arguments
from bn_ext._kernels import devices, self_check
from bn_ext._ops import kernel_operators, sync_operators
from tests.support.parity import assert_same_gradients, assert_same_state, twins
from tests.support.targets import on_kernels


@pytest.fixture
def card(card, monkeypatch):
    """Has Python ask about GPU 0 for the CPU tensors that the simulator takes."""
    obstacle, largest_error = devices.device_obstacle, self_check.largest_error
    monkeypatch.setattr(devices, "device_obstacle", lambda _: obstacle(torch.device("cuda", 0)))
    monkeypatch.setattr(self_check, "largest_error", lambda _: largest_error(torch.device("cpu")))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(devices, "checked_gpus", set())
    monkeypatch.setattr(devices, "_failures", {})
    # The native shortcut asks only about tensors that are on a GPU.
    for name in ("try_layer", "try_call"):
        monkeypatch.setattr(_kernels.module, name, lambda *_: None)
    devices._warn_once.cache_clear()
    return card


def assert_falls_back(card, cause, compilers=()):
    ours, stock = twins(torch.nn.BatchNorm1d(4), card)
    compiled = [torch.compile(ours, backend=each, fullgraph=True) for each in compilers]
    with pytest.warns(UserWarning, match=cause) as caught, bn_ext.explain() as explanation:
        for run in (ours, ours, *compiled):
            input = torch.randn(9, 4)
            for model in (run, stock):
                model(input).sin().sum().backward()
    assert sum("CUDA kernels" in str(each.message) for each in caught) == 1
    assert len(explanation.fallbacks) >= 2
    assert_same_gradients(ours, stock)
    assert_same_state(ours, stock)
    assert not command.check(torch.device("cpu"))[0]
    return explanation


def test_kernels_that_cannot_load_give_one_warning_and_right_results(card, fresh_compiler):
    card.pose("driver_too_old")
    explanation = assert_falls_back(card, "too old.*580 or newer", ["aot_eager", "bn_ext"])
    assert explanation.kernel_calls == 0 and "too old" in explanation.fallbacks[0]


def test_so_do_kernels_that_are_wrong(card, monkeypatch):
    backward = _kernels.module.backward

    def slightly_off(*arguments):
        grad_input, *others = backward(*arguments)
        return grad_input * 1.01, *others

    monkeypatch.setattr(_kernels.module, "backward", slightly_off)
    assert_falls_back(card, "differ from stock")


def test_the_check_runs_once_and_leaves_no_trace(card):
    layer, input = bn_ext.BatchNorm1d(4), torch.randn(9, 4)
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        assert devices.device_obstacle(None) is None
    assert torch.equal(torch.get_rng_state(), state)
    with on_kernels(1):
        layer(input)


@pytest.mark.parametrize("hindrance", ["capture", "memory"])
def test_a_check_that_cannot_run_now_runs_later(card, hindrance):
    ours, stock = twins(torch.nn.BatchNorm1d(4), card)
    patch = {
        "capture": mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: True),
        "memory": mock.patch.object(
            self_check, "largest_error", side_effect=torch.OutOfMemoryError
        ),
    }
    input = torch.randn(9, 4)
    with patch[hindrance], bn_ext.explain() as explanation:
        torch.testing.assert_close(ours(input), stock(input))
    assert hindrance in explanation.fallbacks[0]
    with on_kernels():
        ours(input)


def test_no_cuda_graph_replays_a_decision_to_update():
    updating = kernel_operators.train_forward, kernel_operators.update
    for operator in (*updating, sync_operators._OPERATORS["merge_and_apply"]):
        assert torch.Tag.cudagraph_unsafe in operator.tags


def test_lengths_reach_a_gpu_without_blocking(monkeypatch):
    pinned = mock.Mock()
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda _: pinned)
    on_gpu = SimpleNamespace(device=torch.device("cuda", 0), is_cuda=True)
    arguments.as_lengths([3, 1], on_gpu)
    pinned.to.assert_called_once_with(on_gpu.device, non_blocking=True)
