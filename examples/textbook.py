"""The textbook walk-through: what a batch norm layer learns, and what it only tracks."""

import torch
from torch import nn

import bn_ext

torch.manual_seed(0)
torch.set_printoptions(precision=3, sci_mode=False)


def show(title: str, layer: nn.Module) -> None:
    print(f"{title}\n  running_mean {layer.running_mean}\n  running_var  {layer.running_var}")


def feed(layer: nn.Module) -> None:
    for _ in range(100):
        layer(torch.randn(20, 5))


layer = bn_ext.BatchNorm1d(5, affine=False)
show("A new layer starts with mean 0 and variance 1.", layer)
new = {name: buffer.clone() for name, buffer in layer.named_buffers()}

feed(layer)
show("A hundred standard-normal batches move them only a little.", layer)
trained = {name: buffer.clone() for name, buffer in layer.named_buffers()}

feed(layer.eval())
show("A hundred more in evaluation mode leave them untouched.", layer)

print(f"Without affine, weight is {layer.weight} and bias is {layer.bias}.")

affine = bn_ext.BatchNorm1d(5, weight_init="uniform")
print("With affine, the parameters are", *dict(affine.named_parameters()))
print("and the buffers are", *dict(affine.named_buffers()))
print(f'weight_init="uniform" draws from U(0, 1):\n  weight {affine.weight.data}')
print(f"  bias   {affine.bias.data}")
