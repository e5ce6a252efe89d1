"""What autograd keeps for backward."""

import torch


def saved_bytes(forward):
    """The bytes of the storages that `forward()` saves, without those of one value a channel."""
    storages = {}

    def pack(tensor):
        if sum(size > 1 for size in tensor.shape) > 1:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        forward()
    return sum(each.nbytes() for each in storages.values())
