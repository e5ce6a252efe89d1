"""Fine-tunes a pretrained ResNet-18 on handwritten digits, with stock's norms and with bn_ext.

It needs timm and scikit-learn, and downloads timm/resnet18.a1_in1k from huggingface.co. The data
is E. Alpaydin and C. Kaynak's, from the UCI Machine Learning Repository.
"""

import copy
from typing import Any

import timm
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits

import bn_ext

torch.manual_seed(0)
# In float32, rounding alone parts two runs within a few steps, even two runs of stock.
digits = load_digits()
images = torch.tensor(digits.images, dtype=torch.float64)[:, None] / 8 - 1
images = F.interpolate(images, size=48, mode="bilinear").expand(-1, 3, -1, -1)
labels = torch.tensor(digits.target)
batches = torch.randperm(len(labels))[: 30 * 32].view(30, 32)


def fine_tune(model: Any) -> list[float]:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    losses = []
    for batch in batches:
        loss = F.cross_entropy(model(images[batch]), labels[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


pretrained = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10).double()
stock = fine_tune(copy.deepcopy(pretrained))
ours = fine_tune(bn_ext.convert(pretrained, fuse_activation=True))

print("step  stock   bn_ext")
for step in range(0, len(batches), 4):
    print(f"{step:4}  {stock[step]:.4f}  {ours[step]:.4f}")
