"""`save_memory` frees a norm's output, and changes no bit of any gradient."""

import contextlib

import pytest
import torch
from torch import nn

import bn_ext
from bn_ext._memory import block, saved, value
from bn_ext._spec.activations import ACTIVATIONS
from tests.memory.support import (
    FREED,
    Model,
    check,
    residual_block,
    step,
    watch,
)
from tests.support.parity import assert_identical, randomized


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", FREED)
def test_what_is_freed(path, name, dtype):
    assert check(path, FREED[name], dtype)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        *({"activation": name} for name in ACTIVATIONS),
        {"channel_dim": -1},
        {"ghost_batch_size": 3},
        {"frozen": True},
        {"affine": False, "track_running_stats": False},
    ],
    ids=str,
)
def test_every_option(path, options, training):
    assert check(
        path, lambda m, h: m.norm(m.second(h), residual=h), options=options, training=training
    )


def test_a_single_element_and_a_weight_of_zero(path):
    def middle(m, h):
        nn.init.zeros_(m.norm.weight[:3])
        y = m.norm(h).relu()
        m.norm(torch.cat([h, h + 9]))
        return y

    assert check(path, middle, shape=(1, 6), options={"allow_single_element": True})


def twice(loss):
    loss.backward(retain_graph=True)
    loss.backward()


def test_retain_graph(path):
    assert check(path, residual_block, backward=twice)


def test_double_backward(path):
    model, input = randomized(Model(residual_block)).to(path.device), path.randn(10, 6)

    def penalty(model, x):
        return torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)[0]

    contexts = bn_ext.save_memory, contextlib.nullcontext
    assert_identical(*(step(model, input, context, penalty)[0] for context in contexts))


def test_autocast(path):
    def run(model, x):
        with torch.autocast(path.device, torch.bfloat16):
            return model(x)

    assert check(path, residual_block, run=run)


@pytest.mark.parametrize("depth", [10, 40])
def test_each_tensor_of_a_long_chain_is_made_once(path, depth):
    def chain(m, h):
        for _ in range(depth):
            h = residual_block(m, h)
        return h

    model, input = Model(chain).to(path.device), path.randn(10, 6)
    with bn_ext.save_memory():
        loss = model(input).sum()
    with bn_ext.explain() as explanation:
        loss.backward()
    recomputations = explanation.kernel_calls - depth
    assert 0.8 * depth <= recomputations <= depth
    check(path, chain, shape=(10, 6))


@pytest.mark.parametrize("end", ["nothing", "backward", "retain_graph", "exception"])
def test_everything_is_freed(path, end):
    model, storages = Model(residual_block).to(path.device), []

    def note(_, inputs, output):
        storages.append(watch(output))

    for module in (model.first, model.second, model.norm):
        module.register_forward_hook(note)
    with contextlib.suppress(ZeroDivisionError), bn_ext.save_memory():
        loss = model(path.randn(10, 6)).sum()
        if end == "exception":
            raise ZeroDivisionError
        if end != "nothing":
            loss.backward(retain_graph=end == "retain_graph")
    if end != "backward":
        del loss
    assert [each() for each in storages] == [None] * 3


def test_outputs_are_freed_while_forward_goes_on(path):
    model, outputs = Model(None).to(path.device), []
    with bn_ext.save_memory():
        h = path.randn(10, 6)
        for _ in range(4):
            h = model.norm(model.first(h))
            outputs.append(watch(h))
        assert [each() is None for each in outputs] == [True, True, False, False]


@pytest.mark.parametrize("end", ["backward", "nothing"])
def test_a_block_around_a_whole_loop_frees_each_step(path, end):
    model, inputs, logged = Model(residual_block).to(path.device), [], []
    model.norm.register_forward_pre_hook(lambda _, args: inputs.append(watch(args[0])))
    model.norm.register_forward_hook(lambda *args: logged.append(args[2].detach()))
    with bn_ext.save_memory():
        for _ in range(5):
            loss = model(path.randn(10, 6)).sum()
            if end == "backward":
                loss.backward()
                assert inputs[-1]() is None
            else:
                logged.clear()
            assert all(each() is None for each in inputs[:-2])
        assert len(block.current_recorder().ledger.open) <= (0 if end == "backward" else 8)


class Stream:
    """Stands in for a CUDA stream, and logs what is asked of it."""

    current, log = None, None

    def __init__(self, name):
        self.name = name

    def __enter__(self):
        self.before, Stream.current = Stream.current, self

    def __exit__(self, *_):
        Stream.current = self.before

    def wait_stream(self, other):
        Stream.log.append(f"{self.name} waits for {other.name}")


def test_a_reader_on_another_stream_waits_for_the_remade_tensor(monkeypatch):
    log, streams = [], {name: Stream(name) for name in ("main", "left", "right")}
    reapply = bn_ext._kernels.module.reapply

    def logged_reapply(*arguments):
        log.append(f"made on {Stream.current.name}")
        return reapply(*arguments)

    monkeypatch.setattr(Stream, "log", log)
    monkeypatch.setattr(bn_ext._kernels.module, "reapply", logged_reapply)
    monkeypatch.setattr(
        torch.Tensor, "record_stream", lambda _, s: log.append(f"held for {s.name}")
    )
    for module in (saved, value):
        monkeypatch.setattr(module, "stream_of", lambda _: Stream.current)

    model = Model(None)
    with streams["main"], bn_ext.save_memory():
        y = model.norm(model.first(torch.randn(10, 6)))
        branches = {}
        for name in ("left", "main", "right"):
            with streams[name]:
                branches[name] = y.sin()
        del y
    assert sorted(log) == ["held for left", "held for right"]
    log.clear()
    # Autograd runs each node on the stream of its forward.
    for name, each in branches.items():
        each.grad_fn.register_prehook(lambda _, name=name: streams[name].__enter__())
        each.grad_fn.register_hook(lambda *_, name=name: streams[name].__exit__())
    sum(branches.values()).sum().backward()
    assert log == [
        "made on main",
        *("right waits for main", "held for right"),
        *("left waits for main", "held for left"),
    ]
