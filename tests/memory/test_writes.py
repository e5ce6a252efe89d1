"""Whatever is written, and however, `save_memory` gives what autograd alone gives."""

import contextlib
import ctypes
import functools
import threading

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils import dlpack

import bn_ext
from tests.memory.support import (
    Model,
    changed,
    check,
)
from tests.support.parity import assert_identical, randomized


def changed_without_gradient(y):
    with torch.no_grad():
        y.add_(1)


def residual_changed_later(m, h):
    residual = h * 2
    y = m.norm(h) + residual
    residual.mul_(3)
    return y


def kept_tensor_overwritten(m, h):
    residual = h * 2
    m.unused = m.second(residual)
    residual += m.norm(h)
    return residual


CHANGES = {
    "kept tensor overwritten": kept_tensor_overwritten,
    "in place": changed(lambda y: y.mul_(2)),
    "one row": changed(lambda y: y[0].relu_()),
    "without gradient": changed(changed_without_gradient),
    "detached": changed(lambda y: y.detach().add_(1)),
    "through data": changed(lambda y: y.data.mul_(2)),
    "through data, after saving": changed(lambda y: y.data.mul_(2), after_saving=True),
    "data replaced": changed(lambda y: setattr(y, "data", y.detach().sign())),
    "dropout": changed(lambda y: F.dropout(y, inplace=True)),
    "residual changed later": residual_changed_later,
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_tensor_is_kept_as_it_is(path, name):
    assert not check(path, CHANGES[name])


def test_a_change_through_numpy(cpu):
    assert not check(cpu, changed(lambda y: y.detach().numpy().fill(3)))


@pytest.mark.parametrize("victim", ["output", "input", "weight", "other weight"])
def test_a_change_after_saving_raises(path, victim):
    norm, linear = bn_ext.BatchNorm1d(6).to(path.device), nn.Linear(6, 6).to(path.device)
    input = path.randn(9, 6, requires_grad=True) * 1
    with bn_ext.save_memory():
        output = norm(input)
        loss = linear(output).sum()
    tensors = {
        "output": output,
        "input": input,
        "weight": norm.weight,
        "other weight": linear.weight,
    }
    tensors[victim].detach().add_(1)
    del output, tensors
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_bias_that_backward_does_not_need_may_change(path):
    def middle(m, h):
        y = m.norm(h)
        m.norm.bias.detach().add_(1)
        return y

    assert check(path, middle)


def with_modes_off(m, h):
    with torch._C.DisableTorchFunction():
        y = m.norm(h)
        y.data.mul_(2)
    return y


@pytest.mark.filterwarnings("ignore:bn_ext.save_memory")
def test_a_norm_gets_no_recipe_while_writes_to_its_output_go_unseen(path):
    assert not check(path, with_modes_off)


def on_a_thread(write, y):
    thread = threading.Thread(target=write, args=(y,))
    thread.start()
    thread.join()


def unseen(write, y):
    """As a C++ extension would write."""
    with torch._C.DisableTorchFunction():
        write(y)


def zero(pointer):
    ctypes.memset(pointer, 0, 64)


# None of them gives the tensor a new version.
WRITES = {
    "dlpack": lambda y: dlpack.from_dlpack(dlpack.to_dlpack(y)).mul_(2),
    "set_": lambda y: torch.empty(0).set_(y.detach()).mul_(2),
    "apply_": lambda y: y.detach().apply_(lambda v: 2 * v),
    "map_": lambda y: y.detach().map_(y.detach(), lambda a, b: a + b),
    "unsafe_split": lambda y: y.detach().unsafe_split(2, 1)[0].mul_(2),
    "out": lambda y: torch.mul(y.detach(), 2, out=y.data),
    "another dtype": lambda y: y.data.view(torch.int32).add_(1 << 22),
    "a list": lambda y: torch._foreach_mul_([y.data], 2),
    "running mean": lambda y: F.batch_norm(
        torch.eye(6), y.detach()[0, 0], torch.ones(6), training=True
    ),
    "pointer": lambda y: zero(y.data_ptr()),
    "constant pointer": lambda y: zero(getattr(y, "const_data_ptr", y.data_ptr)()),
    "storage": lambda y: y.untyped_storage().fill_(0),
    "thread": functools.partial(on_a_thread, lambda y: y.data.mul_(2)),
    "extension": functools.partial(unseen, lambda y: zero(y.data_ptr())),
    "scatter": lambda y: dist.scatter(y.detach(), [y.detach() * 2]),
    "all_to_all_single": lambda y: dist.all_to_all_single(y.detach(), y.detach() * 2),
}


@pytest.fixture(scope="module")
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("after_saving", [False, True])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_to_the_output(cpu, one_rank, name, after_saving):
    assert not check(cpu, changed(WRITES[name], after_saving))


@pytest.mark.parametrize("victim", ["input", "residual"])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_to_an_ingredient(cpu, one_rank, name, victim):
    def middle(m, h):
        residual = m.second(h).relu()
        y = m.norm(h) + residual
        WRITES[name](h if victim == "input" else residual)
        return y

    assert not check(cpu, middle)


@pytest.mark.parametrize("victim", ["output", "input"])
@pytest.mark.parametrize(
    "write", [lambda t: t.data.clamp_(-1, 1), lambda t: setattr(t, "data", t.detach().sign())]
)
def test_a_write_after_the_block(path, victim, write):
    held = {}

    def middle(m, h):
        y = m.norm(h)
        held["victim"] = y if victim == "output" else h
        return y

    def backward(loss):
        write(held.pop("victim"))
        loss.backward()

    assert not check(path, middle, backward=backward)


class SquareReusingItsInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        ctx.save_for_backward(y)
        return y * y

    @staticmethod
    def backward(ctx, gradient):
        return ctx.saved_tensors[0].mul_(2).mul_(gradient)


def test_a_backward_that_writes_to_what_it_saved(path):
    check(path, lambda m, h: m.second((y := m.norm(h)).tanh()) + SquareReusingItsInput.apply(y))


def test_a_tensor_that_was_only_logged_may_change(path):
    def middle(m, h):
        skip = h * 2
        skip.norm().item()
        return m.second(m.norm(h) + skip) + skip.relu_()

    check(path, middle)


@pytest.mark.parametrize("when", ["inside", "after"])
def test_the_input_may_change_if_backward_stops_short_of_the_norm(path, when):
    model, input, found = randomized(Model(None)).to(path.device), path.randn(10, 6), []
    for context in (bn_ext.save_memory, contextlib.nullcontext):
        with context():
            h = model.first(input)
            loss = model.last(model.norm(h)).square().sum()
            if when == "inside":
                h.relu_()
        h.relu_()
        found.append(torch.autograd.grad(loss, model.last.weight))
    assert_identical(*found)


def test_a_stale_save_still_raises_when_its_tensor_becomes_an_ingredient(path):
    model = Model(None).to(path.device)
    with bn_ext.save_memory():
        h = model.first(path.randn(10, 6)).relu()
        h.detach().add_(1)
        loss = model.last(model.norm(h)).sum()
        del h
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("victim", ["output", "input"])
@pytest.mark.parametrize("write", [lambda t: t.mul_(2), torch.relu_])
def test_allow_mutation_on_saved_tensors(path, victim, write):
    model = randomized(Model(None, track_running_stats=False)).to(path.device)
    input, found = path.randn(10, 6), []
    for context in (bn_ext.save_memory, contextlib.nullcontext):
        with torch.autograd.graph.allow_mutation_on_saved_tensors():
            with context():
                h = model.first(input)
                y = model.norm(h)
                loss = model.last(y).square().sum()
                write(y if victim == "output" else h)
                del h, y
            found.append(torch.autograd.grad(loss, [model.first.weight, model.last.weight]))
    assert_identical(*found)


def test_a_tensor_that_has_nothing_to_do_with_a_norm_gets_no_hooks(path):
    model = Model(None).to(path.device)
    with bn_ext.save_memory():
        y = model.norm(model.first(path.randn(10, 6)))
        h = path.randn(10, 6, requires_grad=True) * 2
        related, unrelated = y.sin(), h.sin()
    assert related.grad_fn._raw_saved_self.unpack_hook is not None
    assert unrelated.grad_fn._raw_saved_self.unpack_hook is None
    assert unrelated.grad_fn._saved_self is h


def test_no_storage_stays_marked(path):
    model = Model(None).to(path.device)
    with bn_ext.save_memory():
        h = model.first(path.randn(10, 6))
        pointer, y = h.data_ptr(), model.norm(h)
        assert torch._C._is_cow_tensor(h) and torch._C._is_cow_tensor(y)
    assert not torch._C._is_cow_tensor(h) and not torch._C._is_cow_tensor(y)
    assert h.data_ptr() == pointer
