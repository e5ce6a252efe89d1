"""The expected result: stock operators composed in float64, and the promised tolerances."""

import copy
import math

import torch
import torch.nn.functional as F

# Where an activation's derivative jumps.
KINKS = {"relu": [0], "relu6": [0, 6], "leaky_relu": [0], "hardswish": [-3, 3]}


class Oracle:
    """Does what `layer` should, from its present state on. It calls nothing of bn_ext's."""

    def __init__(self, layer):
        self.layer = copy.deepcopy(layer).cpu().double()

    def __call__(self, x, mask=None, residual=None):
        layer = self.layer
        rows = (F.relu(x) if layer.activation == "relu_first" else x).movedim(layer.channel_dim, -1)
        valid = torch.ones(rows.shape[:-1], dtype=torch.bool) if mask is None else mask
        training = layer.training and not layer.frozen
        size = layer.ghost_batch_size if training and layer.ghost_batch_size else max(len(x), 1)
        count = max(math.ceil(len(x) / size), 1)
        z = torch.cat(list(map(self._piece, rows.chunk(count), valid.chunk(count))))
        if residual is not None:
            z = z + residual.movedim(layer.channel_dim, -1)[valid]
        near_kink = torch.zeros_like(z, dtype=torch.bool)
        for kink in KINKS.get(layer.activation, ()):
            near_kink |= (z - kink).abs() < 1e-4
        self.near_kink = torch.zeros_like(rows, dtype=torch.bool).index_put((valid,), near_kink)
        self.near_kink = self.near_kink.movedim(-1, layer.channel_dim)
        if layer.activation == "leaky_relu":
            y = F.leaky_relu(z, layer.negative_slope)
        else:
            y = z if layer.activation in (None, "relu_first") else getattr(F, layer.activation)(z)
        return torch.zeros_like(rows).index_put((valid,), y).movedim(-1, layer.channel_dim)

    def _piece(self, rows, valid):
        layer, rows = self.layer, rows[valid]
        mean, var, weight, bias = layer.running_mean, layer.running_var, layer.weight, layer.bias
        training = mean is None or (layer.training and not layer.frozen)
        if mean is not None and (not training or (len(rows) == 1 and layer.allow_single_element)):
            return F.batch_norm(rows, mean.clone(), var.clone(), weight, bias, eps=layer.eps)
        factor = layer.momentum or 0.0
        if mean is not None:
            layer.num_batches_tracked += 1
            if layer.momentum is None:
                factor = 1 / layer.num_batches_tracked.item()
        if layer.renorm is not None and len(rows):
            (r_max, d_max), running_std = layer.renorm, (var + layer.eps).sqrt()
            std = (rows.detach().var(0, correction=0) + layer.eps).sqrt()
            r = (std / running_std).clamp(1 / r_max, r_max)
            d = ((rows.detach().mean(0) - mean) / running_std).clamp(-d_max, d_max)
            weight = 1 if weight is None else weight
            weight, bias = weight * r, weight * d + (0 if bias is None else bias)
        if len(rows) < 2:
            return rows * 0 * (1 if weight is None else weight) + (0 if bias is None else bias)
        return F.batch_norm(rows, mean, var, weight, bias, True, factor, layer.eps)


def assert_within(actual, expected, allowed, what):
    """Half types may also be off by their one rounding."""
    assert actual.shape == expected.shape, what
    if actual.dtype == torch.float64:
        allowed = allowed * 1e-6
    elif actual.dtype != torch.float32:
        info = torch.finfo(actual.dtype)
        allowed = allowed + info.eps / 2 * expected.abs().clamp(min=info.tiny)
    error = (actual.detach().cpu().double() - expected).abs()
    assert (error <= allowed).all(), f"{what}: {(error / allowed).max():.3g} times the tolerance"


def assert_output(actual, expected):
    assert_within(actual, expected, 2e-5 * (1 + expected.abs()), "output")


def assert_gradient(actual, expected, what="gradient"):
    largest = expected.abs().max() if expected.numel() else 0
    # The reference has rounding of its own, where the gradient is exactly zero.
    assert_within(actual, expected, 1e-4 * largest + (1e-7 if largest < 1e-12 else 0), what)


def assert_buffers(layer, expected):
    if layer.running_mean is None:
        return
    mean, var = expected.running_mean, expected.running_var
    assert_within(layer.running_mean, mean, 1e-5 * (mean.abs() + var.sqrt()), "running_mean")
    assert_within(layer.running_var, var, 1e-5 * var + 1e-12, "running_var")
    assert layer.num_batches_tracked.item() == expected.num_batches_tracked.item()
