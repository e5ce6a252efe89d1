"""Other people's models, built by their own libraries with random weights.

A library is imported only when one of its models is asked for.
"""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.models.libraries import import_library
from benchmarks.models.networks import Example

SAMPLES, SIDE = 8, 128


def images(samples: int, side: int) -> tuple[Tensor]:
    return (torch.randn(samples, 3, side, side),)


def _torchvision(name: str) -> Callable[[int, int], Example]:
    def build(samples: int, side: int) -> Example:
        models = import_library("torchvision.models")
        return models.get_model(name), images(samples, side)

    return build


def _timm(name: str) -> Callable[[int, int], Example]:
    def build(samples: int, side: int) -> Example:
        return import_library("timm").create_model(name), images(samples, side)

    return build


class Selecting(nn.Module):
    """Makes one tensor of what a model returns."""

    def __init__(self, model: nn.Module, select: Callable[[Any], Tensor]) -> None:
        super().__init__()
        self.model, self.select = model, select

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.select(self.model(*inputs))


def _yolo(samples: int, side: int) -> Example:
    # The library would otherwise look for a network as it is imported.
    os.environ["YOLO_OFFLINE"] = "true"
    model = import_library("ultralytics.nn.tasks").DetectionModel("yolov8n.yaml", verbose=False)
    joined = Selecting(model, lambda found: torch.cat([found["boxes"], found["scores"]], 1))
    return joined, images(samples, side)


def _gin(samples: int, side: int) -> Example:
    nodes = samples * side * 20_000 // (SAMPLES * SIDE)
    models = import_library("torch_geometric.nn.models")
    model = models.GIN(64, 128, num_layers=4, out_channels=16, norm="batch_norm")
    return model, (torch.randn(nodes, 64), torch.randint(nodes, (2, 5 * nodes)))


def _transformers_resnet(samples: int, side: int) -> Example:
    library = import_library("transformers")
    model = library.ResNetModel(library.ResNetConfig(depths=[2, 2, 2, 2]))
    return Selecting(model, lambda found: found.pooler_output), images(samples, side)


def _conformer(samples: int, side: int) -> Example:
    library = import_library("transformers")
    config = library.Wav2Vec2ConformerConfig(
        hidden_size=144,
        num_hidden_layers=4,
        num_attention_heads=4,
        intermediate_size=576,
        conv_dim=[64] * 7,
        mask_time_prob=0.0,
        layerdrop=0.0,
    )
    model = Selecting(library.Wav2Vec2ConformerModel(config), lambda found: found[0])
    return model, (torch.randn(samples, 250 * side),)


# Each takes the number of samples, and the side of an image or a like measure of size.
PUBLIC_MODELS: dict[str, Callable[[int, int], Example]] = {
    **{
        name: _torchvision(name)
        for name in ("resnet18", "resnet50", "mobilenet_v2", "densenet121", "vgg11_bn")
    },
    **{name: _torchvision(name) for name in ("mobilenet_v3_large", "shufflenet_v2_x1_0")},
    **{
        name: _timm(name)
        for name in ("efficientnet_b0", "regnety_004", "ghostnet_100", "repvgg_a0")
    },
    "yolov8n": _yolo,
    "gin": _gin,
    "transformers_resnet": _transformers_resnet,
    "wav2vec2_conformer": _conformer,
}
