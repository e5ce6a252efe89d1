"""A tabular MLP with its dropout fused into the norms, and its loss against time beside stock's.

The data is scikit-learn's copy of the Breast Cancer Wisconsin (Diagnostic) set, by W. H. Wolberg,
W. N. Street and O. L. Mangasarian, from the UCI Machine Learning Repository.
"""

import argparse
import time
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split
from torch import nn
from tqdm import trange

import bn_ext

WIDTH, DROPOUT, BATCHES = 256, 0.5, 2


class Result(NamedTuple):
    seconds: list[float]  # since the start, at the end of each epoch
    losses: list[float]  # the mean of each epoch
    accuracy: float  # on the rows that were held out


def make_model(features: int) -> nn.Sequential:
    model = nn.Sequential(nn.BatchNorm1d(features))
    for before in (features, WIDTH, WIDTH):
        model.append(nn.Linear(before, WIDTH))
        model.extend([nn.BatchNorm1d(WIDTH), nn.ReLU(), nn.Dropout(DROPOUT)])
    return model.append(nn.Linear(WIDTH, 2))


def train(fused: bool, epochs: int = 150, seed: int = 0) -> Result:
    torch.manual_seed(seed)
    rows, labels = load_breast_cancer(return_X_y=True)
    parts = train_test_split(rows.astype("float32"), labels, stratify=labels, random_state=seed)
    train_rows, test_rows, train_labels, test_labels = map(torch.from_numpy, parts)

    model = make_model(rows.shape[1])
    if fused:
        bn_ext.convert(model, fuse_activation=True, fuse_dropout=True)  # the only change

    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    seconds, losses, start = [], [], time.perf_counter()
    for _ in (progress := trange(epochs, desc="bn_ext" if fused else "stock", leave=False)):
        total = 0.0
        for batch in torch.randperm(len(train_rows)).chunk(BATCHES):
            loss = nn.functional.cross_entropy(model(train_rows[batch]), train_labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        seconds.append(time.perf_counter() - start)
        losses.append(total / BATCHES)
        progress.set_postfix(loss=losses[-1], refresh=False)

    with torch.no_grad():
        is_right = model.eval()(test_rows).argmax(1) == test_labels
    return Result(seconds, losses, is_right.float().mean().item())


def main() -> dict[str, Result]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", default="tabular.png")
    parser.add_argument("--epochs", type=int, default=150)
    arguments = parser.parse_args()
    if arguments.epochs < 1:
        parser.error("--epochs must be at least 1")

    results = {}
    for name, fused in (("stock", False), ("bn_ext", True)):
        train(fused, epochs=1)  # so that neither pays for PyTorch's first calls
        results[name] = train(fused, arguments.epochs)

    figure = Figure(layout="constrained")
    axes = figure.subplots()
    for name, (seconds, losses, accuracy) in results.items():
        line = f"{name}: {seconds[-1]:.2f} s, test accuracy {accuracy:.1%}"
        axes.semilogy(seconds, losses, label=line)
        print(line)
    title = f"{arguments.epochs} epochs of a tabular MLP with dropout"
    axes.set(xlabel="seconds", ylabel="training loss", title=title)
    axes.legend()
    figure.savefig(arguments.image)
    print(f"The plot is in {arguments.image}")
    return results


if __name__ == "__main__":
    results = main()
