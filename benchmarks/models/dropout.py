"""Models that repeat Linear, norm, activation and dropout, at the sizes that their projects use.

Embedding tables are left out: a model starts from their output.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from benchmarks.models.libraries import import_library
from benchmarks.models.networks import Example, Layers, dense, sequential


def _block(p: float) -> Callable[[int], Layers]:
    return lambda width: [nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(p)]


def _fastai() -> Example:
    """fastai's TabularModel, at AutoGluon's default widths, dropout and batch size for it."""
    hidden = dense(
        (42, 200, 100),
        lambda width: [nn.ReLU(inplace=True), nn.BatchNorm1d(width), nn.Dropout(0.1)],
    )
    return sequential([nn.BatchNorm1d(42), *hidden, nn.Linear(100, 2)], 256, 42)


def _deepfm() -> Example:
    """DeepFM's tower on Criteo: 39 fields of 16 features, and three layers of 400."""
    hidden = dense((39 * 16, 400, 400, 400), _block(0.5))
    return sequential([*hidden, nn.Linear(400, 1)], 4096, 39 * 16)


def _ogb() -> Example:
    """OGB's MLP baseline for ogbn-arxiv, which takes all the training nodes in each step."""
    return sequential([*dense((128, 256, 256), _block(0.5)), nn.Linear(256, 40)], 90_941, 128)


class _Residual(nn.Module):
    def __init__(self, layers: Layers) -> None:
        super().__init__()
        self.branch = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x)


def _pose() -> Example:
    """Martinez et al.'s baseline that lifts 16 joints to 3D, as in 3d_pose_baseline_pytorch."""
    stages = [_Residual(dense((1024,) * 3, _block(0.5))) for _ in range(2)]
    return sequential([*dense((32, 1024), _block(0.5)), *stages, nn.Linear(1024, 48)], 64, 32)


def _narrow() -> Example:
    """Five layers of 32 on the nodes of 128 molecules, as in PyG's mutag_gin.py, plus dropout."""
    return sequential([*dense((7, *(32,) * 5), _block(0.5)), nn.Linear(32, 2)], 128 * 18, 7)


def _small() -> Example:
    """The small MLP of networks.py, plus dropout. It is bound by the cost of each call."""
    return sequential([*dense((64,) * 5, _block(0.2)), nn.Linear(64, 10)], 32, 64)


def _pyg_mlp() -> Example:
    """That of PyG's correct_and_smooth.py, on a tenth of ogbn-products' training nodes."""
    models = import_library("torch_geometric.nn.models")
    model = models.MLP([100, 200, 200, 47], dropout=0.5, norm="batch_norm", act_first=True)
    return model, (torch.randn(19_661, 100),)


def _pyg_gin() -> Example:
    """PyG's GIN at the sizes of OGB's baseline for ogbg-molhiv, on a batch of 32 molecules."""
    nodes, edges = 816, 1760
    models = import_library("torch_geometric.nn.models")
    model = models.GIN(300, 300, num_layers=5, dropout=0.5, norm="batch_norm")
    return model, (torch.randn(nodes, 300), torch.randint(nodes, (2, edges)))


DROPOUT_MODELS: dict[str, Callable[[], Example]] = {
    "fastai tabular": _fastai,
    "DeepFM tower": _deepfm,
    "OGB MLP": _ogb,
    "pose lifting": _pose,
    "narrow graph MLP": _narrow,
    "small dropout MLP": _small,
    "PyG MLP": _pyg_mlp,
    "PyG GIN": _pyg_gin,
}
