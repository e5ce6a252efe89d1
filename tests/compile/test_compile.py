"""torch.compile, with our kernels inside the graph."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import bn_ext
from bn_ext._graph import operators
from bn_ext._ops import kernel_operators
from bn_ext._spec.call import BUFFERS, Call
from tests.support.parity import assert_same_gradients, assert_same_state, check_step, twins
from tests.support.targets import on_kernels

COMPILERS = ["aot_eager", "inductor"]
pytestmark = pytest.mark.usefixtures("fresh_compiler", "kernels_at_any_size")


def block(**options):
    return nn.Sequential(nn.Linear(6, 6, bias=False), nn.BatchNorm1d(6, **options), nn.ReLU())


def assert_same_step(compiled, ours, stock, input, calls=2):
    with on_kernels(calls):
        output = compiled(input)
        output.square().mean().backward()
    expected = stock(input)
    expected.square().mean().backward()
    torch.testing.assert_close(output, expected, rtol=1e-4, atol=1e-5)
    assert_same_state(ours, stock)
    assert_same_gradients(ours, stock)


def assert_no_recompilation(counter, compiled, ours, stock, path):
    frames = set()
    for rows in (20, 33, 100):
        assert_same_step(compiled, ours, stock, path.randn(rows, 6))
        frames.add(counter.frame_count)
    assert len(frames) == 1


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("momentum", [0.1, None])
def test_one_graph_serves_every_batch_size(path, momentum, compiler):
    ours, stock = twins(block(momentum=momentum), path)
    counter = CompileCounterWithBackend(compiler)
    compiled = torch.compile(ours, backend=counter, fullgraph=True, dynamic=True)
    assert_no_recompilation(counter, compiled, ours, stock, path)
    # Plain evaluation is stock's own node.
    assert_same_step(compiled, ours.eval(), stock.eval(), path.randn(20, 6), calls=0)


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("gradients", [True, False])
def test_no_update_is_lost_or_doubled(path, gradients, compiler):
    ours, stock = twins(nn.BatchNorm1d(6), path)

    def thrice(layer, x):
        layer(x + 1)
        before = layer.running_mean.clone()
        return layer(layer(x) * 3 + 2) + before + layer.running_var

    input = path.randn(20, 6)
    with torch.set_grad_enabled(gradients):
        with on_kernels():
            output = torch.compile(thrice, backend=compiler, fullgraph=True)(ours, input)
            if gradients:
                output.square().sum().backward()
        torch.testing.assert_close(output, thrice(stock, input))
    assert_same_state(ours, stock)


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("where", ["inside", "outside"])
def test_checkpointing_updates_once(path, where, compiler):
    ours, stock = twins(block(), path)
    options = {"backend": compiler, "fullgraph": True}
    inner = torch.compile(ours, **options) if where == "outside" else ours

    def checkpointed(x):
        return checkpoint(inner, x, use_reentrant=False)

    compiled = torch.compile(checkpointed, **options) if where == "inside" else checkpointed
    for _ in range(2):
        assert_same_step(compiled, ours, stock, path.randn(20, 6) + 5, calls=None)


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((5, 7, 30), {"layout": "transposed"}),
        ((4, 6, 5, 3), {"layout": "transposed", "dtypes": "bfloat16-mixed"}),
        (
            (4, 6, 5, 3),
            {"layout": "sliced", "residual": True, "mask": torch.arange(60).view(4, 5, 3) % 7 > 0},
        ),
        ((3, 4, 1, 5, 6), {"layout": "time_major", "channel_dim": -1}),
        ((5, 7, 30), {"lengths": torch.tensor([30, 0, 9, 17, 2]), "activation": "silu"}),
        ((21, 7), {"ghost_batch_size": 8, "residual": True, "activation": "relu", "bias": False}),
        ((5, 9, 7), {"channel_dim": -1, "mask": torch.arange(45).view(5, 9) % 4 > 0}),
        ((1, 7), {"allow_single_element": True, "residual": True}),
        ((9, 7), {"frozen": True, "affine": False, "activation": "relu"}),
    ],
)
def test_layouts_and_extras(path, shape, options, compiler):
    def run(layer):
        return torch.compile(layer, backend=compiler, fullgraph=True)

    check_step(path, shape, run=run, **options)


def test_ghost_batches_with_a_dynamic_batch_size(path):
    eager = bn_ext.BatchNorm1d(6, ghost_batch_size=8, device=path.device)
    layer, counter = copy.deepcopy(eager), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    assert_no_recompilation(counter, compiled, layer, eager, path)


@pytest.mark.parametrize("compiler", ["eager", *COMPILERS])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_is_left_to_the_compiler(path, mode, compiler):
    ours, stock = twins(block().eval(), path)
    input = path.randn(20, 6)
    with mode(), bn_ext.explain() as explanation:
        output = torch.compile(ours, backend=compiler, fullgraph=True)(input)
    torch.testing.assert_close(output, stock(input))
    assert explanation.kernel_calls == 0


@pytest.mark.parametrize("compiler", COMPILERS)
def test_training_in_inference_mode(path, compiler):
    ours, stock = twins(block(), path)
    input = path.randn(20, 6)
    with torch.inference_mode(), on_kernels(1):
        output = torch.compile(ours, backend=compiler, fullgraph=True)(input)
        torch.testing.assert_close(output, stock(input))
    assert_same_state(ours, stock)


def test_a_parametrized_layer(path):
    ours, stock = twins(block(), path)
    for model in (ours, stock):
        nn.utils.parametrize.register_parametrization(model[1], "weight", nn.Softplus())
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    assert_same_step(compiled, ours, stock, path.randn(20, 6))


def test_a_layer_without_buffers_in_a_branch(path):
    ours, stock = twins(block(track_running_stats=False), path)

    def branching(x):
        return torch.cond(x.sum() > 0, ours, torch.tanh, (x,))

    compiled = torch.compile(branching, backend="aot_eager", fullgraph=True)
    assert_same_step(compiled, ours, stock, path.randn(20, 6) + 1, calls=None)


def test_compiled_autograd(path):
    ours, stock = twins(block(), path)
    input = path.randn(20, 6)
    loss = ours(input).square().sum()
    with torch._dynamo.config.patch(compiled_autograd=True), on_kernels(1):
        torch.compile(lambda: loss.backward(), backend="aot_eager")()
    stock(input).square().sum().backward()
    assert_same_gradients(ours, stock)


def test_a_transform_inside_a_compiled_function(path):
    ours, stock = twins(block().eval(), path)
    input = path.randn(3, 20, 6)

    def gradients(model):
        return torch.vmap(torch.func.grad(lambda x: model(x).square().sum()))(input)

    found = torch.compile(gradients, backend="aot_eager", fullgraph=True)(ours)
    torch.testing.assert_close(found, gradients(stock))


@pytest.mark.parametrize("shape", [(1, 6), (4, 5)])
def test_bad_input_still_raises(path, shape):
    layer = bn_ext.BatchNorm1d(6, device=path.device)
    with pytest.raises((ValueError, RuntimeError), match=r"1 value per channel|should contain 5"):
        torch.compile(layer, backend="aot_eager")(path.randn(shape))
    assert not layer.running_mean.any()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("extras", [False, True])
def test_opcheck(path, training, extras):
    input, residual = (path.randn(6, 9, 4).mT.requires_grad_() for _ in range(2))
    weight, bias = (path.randn(4, requires_grad=True) for _ in range(2))
    counter = torch.tensor(3, device=path.device)
    call = Call(training=training, update=training, num_batches_tracked=counter)
    call = call._replace(running_mean=path.randn(4), running_var=path.randn(4).exp())
    if extras:
        call = call._replace(mask=path.randn(6, 9) > -1, activation="gelu", ghost_batch_size=3)
    operands = (input, weight, bias, residual if extras else None)
    name = "train" if training else "evaluate"
    torch.library.opcheck(getattr(operators, name), (*operands, *call, *operators.ALONE))

    operands = tuple(None if each is None else each.detach() for each in operands)
    forward = getattr(kernel_operators, f"{name}_forward")
    torch.library.opcheck(forward, (*operands, *call))
    output, statistics = forward(*operands, *call)
    needed = [True, True, True, extras]
    call = call._replace(**dict.fromkeys(BUFFERS))
    arguments = (output, statistics, needed, torch.float32, None, False, *operands, *call)
    torch.library.opcheck(kernel_operators.gradients, arguments)


def test_a_later_change_of_eps_reaches_the_compiled_layer(path):
    ours, stock = twins(block(), path)
    ours = pickle.loads(pickle.dumps(ours))
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    for eps in (1e-5, 0.5):
        assert_same_step(compiled, ours, stock, path.randn(20, 6))
        ours[1].eps = stock[1].eps = eps * 2
    assert_same_step(compiled, ours, stock, path.randn(20, 6))


@pytest.mark.skipif(not hasattr(torch.compiler, "precompile"), reason="this torch has none")
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("options", [{}, {"activation": "relu"}], ids=str)
def test_precompile(tmp_path, options, training):
    ours, stock = twins(block().train(training), input := torch.randn(20, 6))
    bn_ext.convert(ours, **options)
    files = {"artifact_path": tmp_path / "model.py", "cache_path": tmp_path / "model.cache"}
    with torch.no_grad():
        with torch.compiler.precompile.capture(call, backend="eager", **files) as captured:
            torch.testing.assert_close(captured(ours, input), stock(input))
        loaded = torch.compiler.precompile.load(*files.values())
        torch.testing.assert_close(loaded(ours, input), stock(input))
    assert_same_state(ours, stock)


def call(model, input):
    return model(input)
