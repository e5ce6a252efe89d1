"""Batch renormalization beats batch norm where batches are small and their samples alike.

Each batch here holds two digits, twice each. Batch norm learns to lean on that, and evaluation
cannot. The data is scikit-learn's copy of E. Alpaydin and C. Kaynak's handwritten digits, from the
UCI Machine Learning Repository.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn

import bn_ext

STEPS = 3000

digits = load_digits()
images, labels = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)
is_held_out = torch.arange(len(labels)) % 5 == 0
of_digit = [((labels == digit) & ~is_held_out).nonzero()[:, 0] for digit in range(10)]


def draw_batch() -> torch.Tensor:
    pools = [of_digit[digit] for digit in torch.randint(10, (2,))]
    return torch.cat([pool[torch.randint(len(pool), (2,))] for pool in pools])


def train(renormalizes: bool) -> float:
    """Returns the accuracy on the digits that were held out."""
    torch.manual_seed(0)
    norms = [bn_ext.BatchNorm1d(64, momentum=0.01, activation="relu") for _ in range(2)]
    model = nn.Sequential(
        nn.Linear(64, 64), norms[0], nn.Linear(64, 64), norms[1], nn.Linear(64, 10)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    for step in range(STEPS):
        # The limits open as the running statistics become trustworthy.
        progress = min(3 * step / STEPS, 1)
        for norm in norms if renormalizes else ():
            norm.renorm = (1 + 2 * progress, 5 * progress)  # type: ignore[assignment]
        batch = draw_batch()
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
    predicted = model.eval()(images[is_held_out]).argmax(1)
    return (predicted == labels[is_held_out]).float().mean().item()


accuracies = {"batch norm": train(False), "renormalization": train(True)}
for name, accuracy in accuracies.items():
    print(f"{name}: {accuracy:.0%}")
