"""Whole models after public ones, built on stock layers. They differ in what surrounds a norm."""

import itertools
from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

Layers = list[nn.Module]


def _dense(widths: tuple[int, ...], after_linear: Callable[[int], Layers]) -> Layers:
    return [
        layer
        for before, after in itertools.pairwise(widths)
        for layer in (nn.Linear(before, after), *after_linear(after))
    ]


def _norm_and_relu(width: int) -> Layers:
    return [nn.BatchNorm1d(width), nn.ReLU()]


def _small_mlp() -> Layers:
    return [*_dense((64,) * 5, _norm_and_relu), nn.Linear(64, 10)]


def _tanh_mlp() -> Layers:
    """A character model. The kernels have no tanh."""
    hidden = _dense((30, *(100,) * 5), lambda width: [nn.BatchNorm1d(width), nn.Tanh()])
    return [*hidden, nn.Linear(100, 27)]


def _tabular_mlp() -> Layers:
    """It normalizes its input, and activates before each other norm."""
    hidden = _dense((42, 200, 100), lambda width: [nn.ReLU(), nn.BatchNorm1d(width)])
    return [nn.BatchNorm1d(42), *hidden, nn.Linear(100, 2)]


def _generator() -> Layers:
    hidden = _dense((100, 256, 512, 1024), lambda width: [nn.BatchNorm1d(width), nn.LeakyReLU(0.2)])
    return [*hidden, nn.Linear(1024, 784), nn.Tanh()]


def _recommender() -> Layers:
    """The deep half of DeepFM on Criteo: 39 fields of 16 features."""
    return [*_dense((39 * 16, 400, 400, 400), _norm_and_relu), nn.Linear(400, 1)]


def _pointnet() -> Layers:
    """The classifier without its alignment networks."""
    layers: Layers = []
    for before, after in itertools.pairwise((3, 64, 128, 1024)):
        layers += [nn.Conv1d(before, after, 1), *_norm_and_relu(after)]
    layers += [nn.AdaptiveMaxPool1d(1), nn.Flatten()]
    return [*layers, *_dense((1024, 512, 256), _norm_and_relu), nn.Linear(256, 40)]


def _conformer() -> Layers:
    """Four convolution modules."""
    layers: Layers = []
    for _ in range(4):
        layers += [
            nn.Conv1d(256, 512, 1),
            nn.GLU(1),
            nn.Conv1d(256, 256, 15, padding=7, groups=256),
        ]
        layers += [nn.BatchNorm1d(256), nn.SiLU(), nn.Conv1d(256, 256, 1)]
    return layers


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


def _convolution(before: int, after: int, size: int, stride: int = 1, groups: int = 1) -> Layers:
    convolution = nn.Conv2d(before, after, size, stride, size // 2, groups=groups, bias=False)
    return [convolution, nn.BatchNorm2d(after)]


class _ResidualBlock(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.branch = nn.Sequential(
            *_convolution(before, after, 3, stride), nn.ReLU(True), *_convolution(after, after, 3)
        )
        self.shortcut = nn.Sequential(*_convolution(before, after, 1, stride) if stride > 1 else ())

    def forward(self, x: Tensor) -> Tensor:
        y = self.branch(x)
        y += self.shortcut(x)
        return F.relu(y, inplace=True)


def _classifier(width: int) -> Layers:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)]


def _resnet() -> Layers:
    """ResNet-14 for CIFAR."""
    blocks = itertools.starmap(_ResidualBlock, itertools.pairwise((16, 16, 16, 32, 32, 64, 64)))
    return [*_convolution(3, 16, 3), nn.ReLU(True), *blocks, *_classifier(64)]


class _InvertedResidual(nn.Sequential):
    def __init__(self, width: int, activation: Callable[[], nn.Module]) -> None:
        wide = 6 * width
        super().__init__(
            *_convolution(width, wide, 1),
            activation(),
            *_convolution(wide, wide, 3, groups=wide),
            activation(),
            *_convolution(wide, width, 1),
        )

    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


def _mobilenet(activation: Callable[[], nn.Module]) -> Layers:
    """Three blocks. The kernels have V2's ReLU6, but not V3's hardswish."""
    blocks = (_InvertedResidual(32, activation) for _ in range(3))
    return [*_convolution(3, 32, 3, 2), activation(), *blocks, *_classifier(32)]


# The layers of each model, and the shape of its input.
NETWORKS: dict[str, tuple[Callable[[], Layers], tuple[int, ...]]] = {
    "small MLP": (_small_mlp, (32, 64)),
    "tanh MLP": (_tanh_mlp, (32, 30)),
    "tabular MLP": (_tabular_mlp, (256, 42)),
    "GAN generator": (_generator, (64, 100)),
    "recommender MLP": (_recommender, (4096, 39 * 16)),
    "PointNet": (_pointnet, (16, 3, 1024)),
    "Conformer convolutions": (_conformer, (16, 256, 418)),
    "TDNN": (_tdnn, (16, 80, 200)),
    "patch encoder": (_patch_encoder, (112, 42, 16)),
    "ResNet": (_resnet, (64, 3, 32, 32)),
    "MobileNetV2 blocks": (lambda: _mobilenet(nn.ReLU6), (16, 3, 56, 56)),
    "MobileNetV3 blocks": (lambda: _mobilenet(nn.Hardswish), (16, 3, 56, 56)),
}
