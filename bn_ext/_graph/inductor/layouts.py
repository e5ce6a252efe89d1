"""Steers how Inductor lays out the tensors around the kernels."""

from operator import getitem
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.virtualized import V
from torch.fx import Node


def in_memory(tensor: Any) -> Any:
    tensor = ir.ExternKernel.realize_input(tensor)
    ir.as_storage_and_layout(tensor, freeze=True)
    return tensor


def lay_out_like(tensor: Any, model: Any) -> None:
    """Decides the layout of a tensor, unless that is decided."""
    # This comes first, since the two may be one buffer.
    order = ir.get_stride_order(in_memory(model).get_stride(), V.graph.sizevars.shape_env)
    tensor.realize()
    if ir.is_storage_and_layout(tensor) and isinstance(tensor.get_layout(), ir.FlexibleLayout):
        ir.as_storage_and_layout(tensor, freeze=True, stride_order=order)


def keep_channels_last(node: Node) -> None:
    """Inductor would transpose what an activation saves of a channels-last output."""
    preferring = V.graph.nodes_prefer_channels_last
    if node not in preferring:
        return
    reached, waiting = set(), [node]
    while waiting:
        for user in waiting.pop().users:
            is_elementwise = torch.Tag.pointwise in getattr(user.target, "tags", ())
            if (is_elementwise or user.target is getitem) and user not in reached:
                reached.add(user)
                waiting.append(user)
                preferring.add(user)
