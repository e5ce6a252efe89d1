"""A Conformer convolution module whose valid outputs do not depend on the amount of padding."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import bn_ext


class ConvolutionModule(nn.Module):
    def __init__(self, channels: int, masked: bool) -> None:
        super().__init__()
        self.masked = masked
        self.layer_norm = nn.LayerNorm(channels)
        self.expand = nn.Linear(channels, 2 * channels)
        self.depthwise = nn.Conv1d(channels, channels, 15, padding="same", groups=channels)
        self.norm = bn_ext.BatchNorm1d(channels, activation="silu")
        self.project = nn.Linear(channels, channels)

    def forward(self, frames: Tensor, lengths: Tensor) -> Tensor:
        """`frames` is (N, L, C)."""
        padding = torch.arange(frames.shape[1]) >= lengths[:, None]
        x = F.glu(self.expand(self.layer_norm(frames))).masked_fill(padding[..., None], 0)
        x = self.norm(self.depthwise(x.mT), lengths=lengths if self.masked else None)
        return frames + self.project(x.mT)


def change_from_padding(masked: bool) -> float:
    """How far the valid outputs move when the same batch is padded to twice the length."""
    torch.manual_seed(0)
    module = ConvolutionModule(64, masked)
    lengths = torch.tensor([400, 310, 180, 110])
    frames = nn.utils.rnn.pad_sequence([torch.randn(n, 64) for n in lengths.tolist()], True)
    valid = torch.arange(400) < lengths[:, None]
    tight = module(frames, lengths)
    loose = module(F.pad(frames, (0, 0, 0, 400)), lengths)[:, :400]
    return (tight - loose)[valid].abs().max().item()


if __name__ == "__main__":
    without, with_lengths = change_from_padding(False), change_from_padding(True)
    print(f"More padding changes the valid outputs by {without:.1e} without lengths,")
    print(f"and by {with_lengths:.1e} with them.")
