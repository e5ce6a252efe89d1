"""`save_memory` frees a norm's output, and changes no bit of any gradient."""

import contextlib
import copy
import gc
import itertools
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import bn_ext
from bn_ext._spec.activations import ACTIVATIONS
from tests.support.checkpoints import selectively
from tests.support.parity import assert_identical, randomized
from tests.support.targets import on_kernels


@pytest.fixture(autouse=True)
def without_the_cycle_collector():
    gc.disable()
    yield
    gc.enable()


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
            with torch._C.DisableTorchFunction():
                self.watched = weakref.ref(y.untyped_storage())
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


def changed(change, after_saving=False):
    def middle(m, h):
        y = m.norm(h)
        z = m.second(y) if after_saving else 0
        change(y)
        return y if not after_saving else z

    return middle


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


@pytest.mark.parametrize(
    "middle",
    [
        lambda m, h: checkpoint(m.other, m.norm(h).relu(), use_reentrant=False),
        lambda m, h: checkpoint(m.other, m.norm(h).relu(), use_reentrant=True),
        lambda m, h: selectively(lambda y: m.other(y.relu()) * y, "mul")(m.norm(h)),
        lambda m, h: checkpoint(bn_ext.save_memory()(residual_block), m, h, use_reentrant=False),
        lambda m, h: checkpoint(bn_ext.save_memory()(residual_block), m, h, use_reentrant=True),
    ],
)
def test_checkpointing(path, middle):
    check(path, middle)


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
        with torch._C.DisableTorchFunction():
            storages.append(weakref.ref(output.untyped_storage()))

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


@pytest.mark.parametrize("compiler", ["bn_ext", "aot_eager", "inductor"])
@pytest.mark.parametrize("name", ["residual block", "two activations", "through data"])
def test_compiled(path, fresh_compiler, name, compiler):
    def run(model, x):
        return torch.compile(model, backend=compiler)(x)

    check(path, (FREED | CHANGES)[name], run=run)


@pytest.mark.parametrize("name", ["residual block", "two activations"])
def test_the_backend_frees_what_an_eager_call_does(path, fresh_compiler, name):
    model, input = bn_ext.revert(Model(FREED[name])).to(path.device), path.randn(10, 6)
    compiled, outputs = torch.compile(model.middle, backend="bn_ext", fullgraph=True), []
    with bn_ext.save_memory():
        output = compiled(model, model.first(input))
        with torch._C.DisableTorchFunction():
            outputs.append(weakref.ref(output.untyped_storage()))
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


def with_modes_off(m, h):
    with torch._C.DisableTorchFunction():
        y = m.norm(h)
        y.data.mul_(2)
    return y


def test_a_norm_gets_no_recipe_while_writes_to_its_output_go_unseen(path):
    check(path, with_modes_off)
