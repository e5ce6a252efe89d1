"""Small models of kinds that no library ships. They differ in what surrounds a norm."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn

type Layers = list[nn.Module]
# A model, and the arguments of one call. Its output is a tensor.
type Example = tuple[nn.Module, tuple[Tensor, ...]]


def sequential(layers: Layers, *input_shape: int) -> Example:
    return nn.Sequential(*layers), (torch.randn(input_shape),)


def dense(widths: tuple[int, ...], after_linear: Callable[[int], Layers]) -> Layers:
    return [
        layer
        for before, after in itertools.pairwise(widths)
        for layer in (nn.Linear(before, after), *after_linear(after))
    ]


def _norm_and_relu(width: int) -> Layers:
    return [nn.BatchNorm1d(width), nn.ReLU()]


def _small_mlp() -> Layers:
    return [*dense((64,) * 5, _norm_and_relu), nn.Linear(64, 10)]


def _tanh_mlp() -> Layers:
    """A character model. The kernels have no tanh."""
    hidden = dense((30, *(100,) * 5), lambda width: [nn.BatchNorm1d(width), nn.Tanh()])
    return [*hidden, nn.Linear(100, 27)]


def _tabular_mlp() -> Layers:
    """It normalizes its input, and activates before each other norm."""
    hidden = dense((42, 200, 100), lambda width: [nn.ReLU(), nn.BatchNorm1d(width)])
    return [nn.BatchNorm1d(42), *hidden, nn.Linear(100, 2)]


def _generator() -> Layers:
    hidden = dense((100, 256, 512, 1024), lambda width: [nn.BatchNorm1d(width), nn.LeakyReLU(0.2)])
    return [*hidden, nn.Linear(1024, 784), nn.Tanh()]


def _recommender() -> Layers:
    """The deep half of DeepFM on Criteo: 39 fields of 16 features."""
    return [*dense((39 * 16, 400, 400, 400), _norm_and_relu), nn.Linear(400, 1)]


def _deep_mlp() -> Layers:
    return [*dense((256,) * 7, _norm_and_relu), nn.Linear(256, 10)]


def _pointnet() -> Layers:
    """The classifier without its alignment networks."""
    layers: Layers = []
    for before, after in itertools.pairwise((3, 64, 128, 1024)):
        layers += [nn.Conv1d(before, after, 1), *_norm_and_relu(after)]
    layers += [nn.AdaptiveMaxPool1d(1), nn.Flatten()]
    return [*layers, *dense((1024, 512, 256), _norm_and_relu), nn.Linear(256, 40)]


def _tdnn() -> Layers:
    """The frame layers of a speaker network, which activate before the norm."""
    layers: Layers = []
    for before, size, dilation in ((80, 5, 1), (256, 3, 2), (256, 3, 3), (256, 1, 1)):
        layers += [nn.Conv1d(before, 256, size, dilation=dilation), nn.ReLU(), nn.BatchNorm1d(256)]
    return layers


class _TokenBlock(nn.Module):
    """The feed-forward half of a PatchTST layer: a sum, and then a norm between transposes."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix = nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )
        self.norm = nn.BatchNorm1d(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm((x + self.mix(x)).mT).mT


def _patch_encoder() -> Layers:
    return [nn.Linear(16, 128), *(_TokenBlock(128) for _ in range(3))]


NETWORKS: dict[str, Callable[[], Example]] = {
    "small MLP": lambda: sequential(_small_mlp(), 32, 64),
    "tanh MLP": lambda: sequential(_tanh_mlp(), 32, 30),
    "tabular MLP": lambda: sequential(_tabular_mlp(), 256, 42),
    "GAN generator": lambda: sequential(_generator(), 64, 100),
    "recommender MLP": lambda: sequential(_recommender(), 4096, 39 * 16),
    "deep MLP": lambda: sequential(_deep_mlp(), 4096, 256),
    "PointNet": lambda: sequential(_pointnet(), 16, 3, 1024),
    "TDNN": lambda: sequential(_tdnn(), 16, 80, 200),
    "patch encoder": lambda: sequential(_patch_encoder(), 112, 42, 16),
}
