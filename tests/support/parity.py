"""One training or evaluation step, checked against the oracle."""

import contextlib
import copy
from unittest import mock

import torch
from torch import nn

import bn_ext
from bn_ext import _kernels
from bn_ext._kernels import devices
from bn_ext._reference import stock as stock_operator
from tests.support import oracle
from tests.support.layouts import LAYOUTS
from tests.support.targets import on_kernels

DTYPES = {
    "float32": (torch.float32, torch.float32),
    "float64": (torch.float64, torch.float64),
    "float16": (torch.float16, torch.float16),
    "bfloat16": (torch.bfloat16, torch.bfloat16),
    "float16-mixed": (torch.float16, torch.float32),
    "bfloat16-mixed": (torch.bfloat16, torch.float32),
}
LAYERS = {
    2: bn_ext.BatchNorm1d,
    3: bn_ext.BatchNorm1d,
    4: bn_ext.BatchNorm2d,
    5: bn_ext.BatchNorm3d,
}


def randomized(layer):
    """Gives every norm in `layer` a state in which no mistake hides behind a 0 or a 1."""
    with torch.no_grad():
        for norm in layer.modules():
            if isinstance(norm, nn.modules.batchnorm._BatchNorm):
                for tensor in filter(torch.is_tensor, (norm.weight, norm.running_var)):
                    tensor.uniform_(0.5, 1.5)
                for tensor in filter(torch.is_tensor, (norm.bias, norm.running_mean)):
                    tensor.normal_()
    return layer


def twins(stock, target):
    """A converted copy of a stock model, and that model."""
    stock = randomized(stock).to(target.device)
    return bn_ext.convert(copy.deepcopy(stock)), stock


def assert_same_state(ours, stock):
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())


def assert_same_gradients(ours, stock):
    for mine, theirs in zip(ours.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(mine.grad, theirs.grad, rtol=1e-4, atol=1e-4)


def check_step(
    target,
    input,
    dtypes="float32",
    *,
    training=True,
    layout="contiguous",
    other_layout=None,
    mask=None,
    lengths=None,
    residual=False,
    run=None,
    kernels=True,
    **options,
):
    """`input` is a shape or values. `run` wraps the layer. Returns the layer and its output."""
    dtype, parameter_dtype = DTYPES[dtypes]
    values = (input if torch.is_tensor(input) else torch.randn(input) * 2 + 1).to(dtype)
    channel_dim = options.get("channel_dim", 1)
    layer = LAYERS[values.dim()](values.shape[channel_dim], dtype=parameter_dtype, **options)
    randomized(layer).train(training)
    expected = oracle.Oracle(layer)

    valid = mask
    if lengths is not None:
        positions = values.movedim(channel_dim, -1).shape[1:-1]
        valid = torch.arange(*positions) < lengths[:, None] if positions else lengths > 0

    def padded(tensor):
        if valid is None:
            return tensor
        return tensor.masked_fill(~valid.unsqueeze(channel_dim), float("nan"))

    def placed(tensor, name=other_layout or layout):
        return LAYOUTS[name](tensor.to(target.device)).detach()

    operands = [padded(values)] + [padded(torch.randn(values.shape).to(dtype))] * residual
    exact = [each.double().detach().requires_grad_() for each in operands]
    exact_output = expected(exact[0], valid, *exact[1:])
    # Which side of a kink a value falls on is a matter of rounding.
    gradient = torch.randn(values.shape).to(dtype).masked_fill(expected.near_kink, 0)
    exact += expected.layer.parameters()
    exact_gradients = torch.autograd.grad(exact_output, exact, gradient.double())

    ours = [placed(operands[0], layout), *map(placed, operands[1:])]
    ours = [each.requires_grad_() for each in ours]
    extras = {"residual": ours[1]} if residual else {}
    if mask is not None:
        extras["mask"] = placed(mask)
    if lengths is not None:
        extras["lengths"] = lengths.to(target.device)
    layer.to(target.device)
    with on_kernels() if kernels else contextlib.nullcontext():
        output = (run(layer) if run else layer)(ours[0], **extras)
        gradients = torch.autograd.grad(
            output, [*ours, *layer.parameters()], placed(padded(gradient))
        )

    assert output.dtype == dtype
    assert output.dim() > 3 or output.is_contiguous()
    oracle.assert_output(output, exact_output)
    for index, pair in enumerate(zip(gradients, exact_gradients, strict=True)):
        if valid is not None and index < len(ours):
            assert not pair[0].cpu().masked_select(~valid.unsqueeze(channel_dim)).any()
        oracle.assert_gradient(*pair, f"gradient {index}")
    oracle.assert_buffers(layer, expected.layer)
    return layer, output


def step_bits(layer, input, gradient, **extras):
    """Everything that one step yields, from a copy of the layer."""
    layer, input = copy.deepcopy(layer), input.detach().requires_grad_()
    output = layer(input, **extras)
    gradients = torch.autograd.grad(output, [input, *layer.parameters()], gradient)
    return [output.detach(), *gradients, *layer.buffers()]


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@contextlib.contextmanager
def without_kernels():
    """As on a device that has none."""
    with (
        mock.patch.object(devices, "device_obstacle", lambda _: "this test turned them off"),
        # The native shortcut asks nobody about the CPU.
        mock.patch.object(_kernels.module, "try_layer", lambda *_: None),
        mock.patch.object(_kernels.module, "try_call", lambda *_: None),
    ):
        yield


def in_plain_torch(layer):
    """Runs the layer on the formula, also where stock's operator would do."""

    def run(input, **extras):
        only_formula = mock.patch.object(stock_operator, "can_express", lambda _: False)
        with bn_ext.explain() as explanation, without_kernels(), only_formula:
            output = layer(input, **extras)
        assert explanation.fallbacks == ["this test turned them off"]
        return output

    return run


@contextlib.contextmanager
def fused_activations():
    """Yields a list of the activation of each forward on the kernels that records a gradient."""
    found, forward = [], _kernels.module.forward

    def spy(*arguments):
        found.append(arguments[4].activation)
        return forward(*arguments)

    with mock.patch.object(_kernels.module, "forward", spy):
        yield found


def check_repeats_beyond_the_cache(layer, piece, gradient):
    """Checks that 48 MB of repeats of `piece` each have that piece's output and gradient."""
    repeats = [(48 << 20) // piece.nbytes] + [1] * (piece.dim() - 1)
    with on_kernels(4):
        expected = step_bits(layer, piece, gradient)
        found = step_bits(layer, piece.repeat(repeats), gradient.repeat(repeats))
    for whole, own in zip(found[:2], expected[:2], strict=True):
        pieces = whole.view(-1, *piece.shape)
        assert (pieces == pieces[0]).all()
        torch.testing.assert_close(pieces[0], own)
