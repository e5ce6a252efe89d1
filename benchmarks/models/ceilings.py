"""Models with a kind of layer taken out. Their speed is the most that such a layer can gain."""

from torch import nn


def norms_of(model: nn.Module) -> list[nn.Module]:
    """Batch norms of any class, frozen ones too."""
    return [each for each in model.modules() if hasattr(each, "running_var")]


def without_norms(model: nn.Module) -> nn.Module:
    """Changes `model` in place. A norm of timm's leaves its activation behind."""
    norms = set(norms_of(model))
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if child in norms:
                setattr(parent, name, getattr(child, "act", nn.Identity()))
    return model


def without_dropout(model: nn.Module) -> nn.Module:
    """Changes `model` in place."""
    for module in list(model.modules()):
        if isinstance(module, nn.Sequential):
            for index in reversed(range(len(module))):
                if isinstance(module[index], nn.Dropout):
                    del module[index]
        elif isinstance(module, nn.Dropout):
            module.p = 0.0
        elif isinstance(rates := getattr(module, "dropout", None), list):  # as in PyG's MLP
            rates[:] = [0.0] * len(rates)
    return model
