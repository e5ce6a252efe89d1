"""Norms as other people write them."""

import torch
from torch import nn

import bn_ext


class OwnArithmetic(nn.BatchNorm1d):
    def forward(self, x):
        return nn.functional.batch_norm(x, self.running_mean, self.running_var)


class Delegating(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x * 2) + 1


@bn_ext.declare_frozen
class Frozen(nn.Module):
    """For (N, C) input, with its eps as a literal."""

    def __init__(self, channels):
        super().__init__()
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.rand(channels) + 0.5)

    def forward(self, x):
        scale = self.weight * (self.running_var + 1e-3).rsqrt()
        return x * scale + (self.bias - self.running_mean * scale)
