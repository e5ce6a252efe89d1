"""Norms as other people write them."""

from torch import nn


class OwnArithmetic(nn.BatchNorm1d):
    def forward(self, x):
        return nn.functional.batch_norm(x, self.running_mean, self.running_var)
