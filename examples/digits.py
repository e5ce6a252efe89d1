"""What batch norm is for: a deep sigmoid MLP that does not train without it.

The data is scikit-learn's copy of E. Alpaydin and C. Kaynak's handwritten digits, from the UCI
Machine Learning Repository.
"""

import argparse
from collections.abc import Callable

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import nn

import bn_ext

NORMS: dict[str, Callable[[int], nn.Module]] = {
    "no batch norm": nn.Identity,
    "nn.BatchNorm1d": nn.BatchNorm1d,
    "bn_ext.BatchNorm1d": bn_ext.BatchNorm1d,
}


def train(norm: Callable[[int], nn.Module], epochs: int = 20) -> list[float]:
    """Returns the mean loss of each epoch."""
    torch.manual_seed(0)
    digits = load_digits()
    images, labels = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)
    model = nn.Sequential()
    for _ in range(6):
        model.extend([nn.Linear(64, 64), norm(64), nn.Sigmoid()])
    model.append(nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    history = []
    for _ in range(epochs):
        losses = []
        for batch in torch.randperm(len(images)).chunk(8):
            loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        history.append(sum(losses) / len(losses))
    return history


def main() -> dict[str, list[float]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", default="digits.png")
    image = parser.parse_args().image
    curves = {name: train(norm) for name, norm in NORMS.items()}
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    for (name, losses), style in zip(curves.items(), (":", "-", "--"), strict=True):
        axes.semilogy(range(1, len(losses) + 1), losses, style, label=name)
        print(f"{name:20} final loss {losses[-1]:.3f}")
    axes.set(xlabel="epoch", ylabel="training loss", title="Six sigmoid layers, learning rate 0.5")
    axes.legend()
    figure.savefig(image)
    print(f"The plot is in {image}")
    return curves


if __name__ == "__main__":
    curves = main()
