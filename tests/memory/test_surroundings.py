"""`save_memory` among checkpoints, hooks, transforms, subclasses and compilers."""

import contextlib
import functools
import itertools
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import bn_ext
from bn_ext._memory import block
from tests.memory.support import (
    FREED,
    Model,
    changed,
    check,
    step,
    watch,
)
from tests.support.checkpoints import selectively
from tests.support.parity import assert_identical, randomized


def watching(function, watched):
    """`function`, noting the storage of its first result."""

    def run(*arguments):
        result = function(*arguments)
        if not watched:
            watched.append(watch(result))
        return result

    return run


CHECKPOINTS = {
    "non-reentrant": lambda inner: functools.partial(checkpoint, inner, use_reentrant=False),
    "reentrant": lambda inner: functools.partial(checkpoint, inner, use_reentrant=True),
    "selective": lambda inner: selectively(inner, "mul"),
    "selective, of everything": lambda inner: selectively(inner, "everything"),
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_checkpointing(path, kind):
    """The norm after the checkpoint is freed, and the one that it takes as input is kept."""
    watched, alive = [], []

    def middle(m, h):
        y = watching(lambda: m.norm(h).relu(), watched)()
        return m.norm(m.second(CHECKPOINTS[kind](lambda y: m.other(y.relu()) * y)(y)))

    def backward(loss):
        alive.append(watched.pop()() is not None)
        loss.backward()

    assert check(path, middle, backward=backward)
    assert alive == [True, True]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_block_inside_a_checkpoint(path, reentrant):
    """A reentrant checkpoint's second pass builds a graph, and that one holds a recipe."""
    freed = []

    @bn_ext.save_memory()
    def forward(m, h, watched):
        return m.second(watching(m.norm, watched)(h * 2))

    def inner(m, h):
        result = forward(m, h, watched := [])
        freed.append(watched[0]() is None)
        return result

    def plain(m, h):
        return m.second(m.norm(h * 2))

    model, input, found = randomized(Model(None)).to(path.device), path.randn(10, 6), []
    for function in (inner, plain):
        model.middle = functools.partial(checkpoint, function, use_reentrant=reentrant)
        found.append(step(model, input, contextlib.nullcontext)[0])
    assert_identical(*found)
    assert freed == [True] * (1 + reentrant)


@pytest.mark.parametrize("ours_inside", [True, False])
def test_a_users_own_hooks(path, ours_inside):
    """They may give each tensor back only once, and in another layout."""
    store, keys = {}, itertools.count()

    def pack(tensor):
        store[key := next(keys)] = tensor.detach().clone()
        return key

    @contextlib.contextmanager
    def both():
        contexts = [torch.autograd.graph.saved_tensors_hooks(pack, store.pop), bn_ext.save_memory()]
        with contexts[not ours_inside], contexts[ours_inside]:
            yield

    assert check(path, FREED["two norms added"], context=both)
    # Three linear layers and two norms save two tensors each, and the ReLU and the sine one.
    assert not store and next(keys) == (10 if ours_inside else 12)


TRANSFORMS = {
    "vmap": lambda y: torch.vmap(torch.relu)(y),
    "vmap with a captured output": lambda y: torch.vmap(lambda row: (row * y).sum(0))(y),
    "jvp": lambda y: torch.func.jvp(torch.tanh, (y,), (y.detach(),))[1],
    "grad": lambda y: torch.func.grad(lambda z: (z * y).sin().sum())(y),
    "sparse": lambda y: y.flatten(1).to_sparse().relu().to_dense().view(y.shape),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(path, name):
    assert check(path, lambda m, h: m.other(TRANSFORMS[name](m.norm(h))))


class Marked(torch.Tensor):
    """A subclass with ordinary storage."""


class Doubling(torch.Tensor):
    """A subclass for which a sum is not only a read."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.Tensor.add:
            args[0].data.mul_(2)
        return super().__torch_function__(func, types, args, kwargs)


@pytest.mark.parametrize("kind", [Marked, Doubling])
@pytest.mark.parametrize("name", ["relu in place", "residual block", "two norms added", "gate"])
def test_a_subclass(path, kind, name):
    check(path, FREED[name], run=lambda m, x: m(x.as_subclass(kind)).as_subclass(torch.Tensor))


@pytest.mark.filterwarnings("ignore:bn_ext.save_memory")
@pytest.mark.parametrize("compiler", ["bn_ext", "aot_eager", "inductor"])
@pytest.mark.parametrize("name", ["residual block", "two activations", "through data"])
def test_compiled(path, fresh_compiler, kernels_at_any_size, name, compiler):
    """Only the bn_ext backend runs its norms eagerly. The others plan their own memory."""
    middle = FREED.get(name) or changed(lambda y: y.data.mul_(2))
    compiled = torch.compile(middle, backend=compiler)
    was_freed = check(path, lambda m, h: compiled(m, h))
    assert was_freed == (compiler == "bn_ext" and name in FREED)


@pytest.mark.parametrize("name", ["residual block", "two activations"])
def test_the_backend_frees_what_an_eager_call_does(path, fresh_compiler, name):
    model, input = bn_ext.revert(Model(FREED[name])).to(path.device), path.randn(10, 6)
    compiled, outputs = torch.compile(model.middle, backend="bn_ext", fullgraph=True), []
    with bn_ext.save_memory():
        output = compiled(model, model.first(input))
        outputs.append(watch(output))
        loss = model.last(output).sum()
        del output
    assert outputs.pop()() is None
    with bn_ext.explain() as explanation:
        loss.backward()
    assert explanation.kernel_calls == 2


def with_a_graph_break(m, h):
    y = m.norm(h)
    for _ in range(y.dim()):
        torch._dynamo.graph_break()
        y = y.sum(0, keepdim=True).sigmoid() * y.clone()
    return y


@pytest.mark.parametrize("where", ["outside", "inside"])
def test_compiled_code_that_falls_back_to_eager(path, fresh_compiler, where):
    model, input = randomized(Model(with_a_graph_break)).to(path.device), path.randn(10, 6)

    def inside(model, x):
        with bn_ext.save_memory():
            return model(x).clone().abs()

    def plain(model, x):
        return model(x).clone().abs()

    compiled = torch.compile(inside if where == "inside" else plain, backend="bn_ext")
    context = bn_ext.save_memory if where == "outside" else contextlib.nullcontext
    found, _ = step(model, input, context, compiled)
    assert_identical(found, step(model, input, contextlib.nullcontext, plain)[0])


@pytest.fixture
def caught():
    block._warn_once_of_no_norm.cache_clear()
    with warnings.catch_warnings(record=True) as found:
        warnings.simplefilter("always")
        yield lambda: sum("no converted norm ran" in str(each.message) for each in found)


@pytest.mark.parametrize("compiler", [None, "aot_eager"])
def test_it_warns_once_if_no_converted_norm_ran(caught, fresh_compiler, compiler):
    norm = torch.compile(bn_ext.BatchNorm1d(4), backend=compiler) if compiler else nn.BatchNorm1d(4)
    for _ in range(2):
        with bn_ext.save_memory():
            norm(torch.randn(8, 4))
    assert caught() == 1


@pytest.mark.parametrize("case", ["no_grad", "inference", "backend", "nested", "exception"])
def test_it_does_not_warn(caught, fresh_compiler, case):
    norm, input = bn_ext.BatchNorm1d(4), torch.randn(8, 4)
    with contextlib.suppress(ZeroDivisionError), bn_ext.save_memory():
        if case == "exception":
            raise ZeroDivisionError
        if case == "backend":
            torch.compile(nn.BatchNorm1d(4), backend="bn_ext")(input)
        elif case == "nested":
            with bn_ext.save_memory():
                pass
            bn_ext.save_memory()(norm)(input)
        else:
            with torch.no_grad() if case == "no_grad" else torch.inference_mode():
                norm(input)
    assert caught() == 0
