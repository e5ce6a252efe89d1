"""Runs a step inside and outside of `save_memory`, and tells what was freed."""

import contextlib
import copy
import weakref

import torch
import torch.nn.functional as F
from torch import nn

import bn_ext
from tests.support.parity import assert_identical, randomized
from tests.support.targets import on_kernels


def watch(tensor):
    """A weak reference to the tensor's storage, taken without `save_memory` seeing it."""
    with torch._C.DisableTorchFunction():
        return weakref.ref(tensor.untyped_storage())


def held_bytes(forward, context=contextlib.nullcontext):
    """What `forward` leaves allocated on the CPU while its result is alive."""
    with torch.profiler.profile(profile_memory=True) as profile, context():
        result = forward()
    assert result.requires_grad
    events = profile.profiler.kineto_results.events()
    return sum(each.nbytes() for each in events if each.name() == "[memory]")


class Model(nn.Module):
    """`middle(self, h)` stands between two layers that keep their inputs."""

    def __init__(self, middle, **options):
        super().__init__()
        self.middle, self.norm, self.other = (
            middle,
            *(bn_ext.BatchNorm1d(6, **options) for _ in "ab"),
        )
        self.first, self.second, self.last = (nn.Linear(6, 6) for _ in range(3))

    def forward(self, x):
        y = self.middle(self, self.first(x))
        if not torch.compiler.is_compiling():
            self.watched = watch(y)
        return self.last(y)


def step(model, input, context, run=None, backward=torch.Tensor.backward):
    """Returns all that a step yields, and whether the middle's output was freed before backward."""
    model, input = copy.deepcopy(model), input.clone().requires_grad_()
    torch.manual_seed(1)
    with context():
        loss = (run or nn.Module.__call__)(model, input).float().sin().sum()
    was_freed = hasattr(model, "watched") and model.watched() is None
    backward(loss)
    return [
        loss.detach(),
        input.grad,
        [each.grad for each in model.parameters()],
        model.state_dict(),
    ], was_freed


def check(path, middle, dtype=torch.float32, shape=(10, 6, 6), options=(), training=True, **how):
    model = randomized(Model(middle, **dict(options))).to(path.device, dtype).train(training)
    input = path.randn(shape, dtype=dtype)
    with on_kernels():
        found, was_freed = step(model, input, how.pop("context", bn_ext.save_memory), **how)
    assert_identical(found, step(model, input, contextlib.nullcontext, **how)[0])
    return was_freed


def residual_block(m, h):
    y = m.norm(m.second(h))
    y += h
    return y.relu_()


FREED = {
    "norm": lambda m, h: m.norm(h),
    "relu": lambda m, h: m.norm(h).relu(),
    "relu in place": lambda m, h: F.relu(m.norm(h), inplace=True),
    "relu6 in place": lambda m, h: nn.ReLU6(True)(m.norm(h)),
    "silu": lambda m, h: F.silu(m.norm(h)),
    "silu in place": lambda m, h: F.silu(m.norm(h), inplace=True),
    "leaky in place": lambda m, h: F.leaky_relu_(m.norm(h), 0.3),
    "approximate gelu": lambda m, h: F.gelu(m.norm(h), approximate="tanh"),
    "two activations": lambda m, h: F.silu(m.norm(h)).tanh_(),
    "view": lambda m, h: m.norm(h).view(-1, 6),
    "slice": lambda m, h: m.norm(h).relu()[2:],
    "activation of a view": lambda m, h: m.norm(h).flatten(0, 1).sigmoid_(),
    "transposed input": lambda m, h: m.norm(h.mT).relu(),
    "residual block": residual_block,
    "residual argument": lambda m, h: m.norm(m.second(h), residual=h),
    "two norms added": lambda m, h: (m.norm(h) + m.other(m.second(h))).relu(),
    "gate": lambda m, h: (y := m.norm(h).relu()) * F.hardsigmoid(y.mean(2, keepdim=True)),
    "scaled sum": lambda m, h: torch.add(m.norm(h), m.other(h), alpha=2),
    "norm of a norm": lambda m, h: m.other(m.norm(h).relu()),
    "lengths": lambda m, h: m.norm(h, lengths=[6, 2, 0, 5, 1] * 2).sigmoid(),
    "mask and sum": lambda m, h: m.norm(h, mask=h[:, 0] > 0) + h,
}


def changed(change, after_saving=False):
    def middle(m, h):
        y = m.norm(h)
        z = m.second(y) if after_saving else 0
        change(y)
        return y if not after_saving else z

    return middle
