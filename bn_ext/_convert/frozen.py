"""Which classes are frozen norms, and what exactly each of them computes."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bn_ext._torch import modes
from bn_ext._torch.modules import StockBatchNorm, registries

_TENSORS = ("weight", "bias", "running_mean", "running_var")
_declared: set[type] = set()


class Form(NamedTuple):
    """What the forward of a frozen norm was seen to do."""

    eps: float | None  # a constant, or None if it reads its attribute `eps`
    ranks: tuple[int, ...]  # of the inputs that it normalizes along dimension 1
    # Whether it also promotes and broadcasts as a product with a (1, C, 1, 1) tensor does.
    is_product: bool


TORCHVISIONS = Form(None, (4,), True)


def declare_frozen[Class: type[nn.Module]](kind: Class) -> Class:
    """Lets `convert` reach a frozen batch norm class of your own, and returns the class.

    Its instances must hold `weight`, `bias`, `running_mean` and `running_var`. `convert` runs each
    one's `forward` on small inputs, to learn its `eps` and to check that it is a plain norm.

    Example:
        >>> @bn_ext.declare_frozen
        ... class Frozen(nn.Module):
        ...     def __init__(self, channels):
        ...         super().__init__()
        ...         for name in ("weight", "bias", "running_mean", "running_var"):
        ...             self.register_buffer(name, torch.ones(channels))
        ...
        ...     def forward(self, x):
        ...         scale = self.weight * (self.running_var + 1e-3).rsqrt()
        ...         return (x - self.running_mean) * scale + self.bias
        >>> with bn_ext.explain() as explanation:
        ...     output = bn_ext.convert(Frozen(8))(torch.randn(32, 8))
        >>> explanation.kernel_calls
        1
    """
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise TypeError(f"declare_frozen takes a subclass of nn.Module, not {kind!r}")
    if issubclass(kind, StockBatchNorm):
        raise TypeError(f"{kind.__name__} derives from a stock norm, and needs no declaration")
    _declared.add(kind)
    return kind


def is_declared(kind: type) -> bool:
    """Whether the class is a frozen norm of torchvision or transformers, or a user says so."""
    is_in_library = kind.__module__.startswith(("torchvision.", "transformers.models."))
    return kind in _declared or (is_in_library and kind.__name__.endswith("FrozenBatchNorm2d"))


def examine(norm: nn.Module, kind: Any) -> Form | None:
    """What `kind.forward` computes for this norm, or None if that is not a frozen batch norm."""
    tensors: list[Any] = [getattr(norm, name, None) for name in _TENSORS]
    are_vectors = all(isinstance(each, Tensor) and each.dim() == 1 for each in tensors)
    if not are_vectors or any(each.requires_grad for each in tensors[2:]):
        return None
    return modes.unwatched(_Probe(norm, kind.forward).find_form)


class _Probe:
    """Runs a forward on a copy of a norm, which has tensors of its own."""

    def __init__(self, norm: Any, forward: Any) -> None:
        self.norm, self.forward, self.channels = copy.copy(norm), forward, len(norm.weight)
        self.generator = torch.Generator().manual_seed(0)
        # A shallow copy shares the dictionaries that hold its tensors.
        own = vars(self.norm)
        own.update({name: dict(value) for name, value in own.items() if type(value) is dict})

    def find_form(self) -> Form | None:
        # With small variances, the output shows the eps to many digits.
        weight, bias, mean, var = self._random(4, self.channels)
        self.values = weight, bias, mean, var / 1024
        shapes = [(2, self.channels, *[3] * (rank - 2)) for rank in (4, 3, 2, 5)]
        found = {shape: self._measure_eps(shape) for shape in shapes}
        eps = next((each for each in found.values() if each is not None), None)
        if eps is None:
            return None
        ranks = tuple(len(shape) for shape in shapes if found[shape] == eps)
        is_product = ranks == (4,) and all(
            self._is_product(shape, dtype, eps)
            for shape in ((self.channels, 3, 3), (2, 1, 3, 3), (2, 2, self.channels, 3, 3))
            for dtype in (torch.float64, torch.float16)
        )
        if "eps" in vars(self.norm):
            self.norm.eps = 0.125
            if self._measure_eps(next(each for each in shapes if len(each) in ranks)) == 0.125:
                return Form(None, ranks, is_product)
        return Form(eps, ranks, is_product)

    def _random(self, *shape: int) -> Tensor:
        return torch.rand(shape, dtype=torch.float64, generator=self.generator) + 0.5

    def _run(self, x: Tensor, training: bool = True) -> Tensor | None:
        """The output, or None if the forward raises or changes one of the tensors."""
        for name, value in zip(_TENSORS, self.values, strict=True):
            holder = next((each for each in registries(self.norm) if name in each), {})
            holder[name] = value.clone()
        self.norm.training = training
        try:
            y = self.forward(self.norm, x.clone().requires_grad_(training))
            after = [getattr(self.norm, name) for name in _TENSORS]
            is_unchanged = all(map(torch.equal, after, self.values))
        except Exception:  # someone else's code, on input that it may not expect
            return None
        return y.detach() if isinstance(y, Tensor) and is_unchanged else None

    def _measure_eps(self, shape: tuple[int, ...]) -> float | None:
        """The eps with which it is a batch norm for this shape in both modes, if there is one."""
        weight, bias, mean, var = (each.view(-1, *[1] * (len(shape) - 2)) for each in self.values)
        # Far to both sides of the mean, where any activation would show.
        x = (self._random(*shape) + 2) * self._random(*shape).sub(1).sign()
        outputs: list[Any] = [self._run(x, training) for training in (True, False)]
        if any(y is None or (y.shape, y.dtype) != (x.shape, x.dtype) for y in outputs):
            return None
        measured = ((x - mean) * weight / (outputs[0] - bias)).square().sub(var).median().item()
        eps = max(round(measured, 15), 0.0)
        eps = float(f"{eps:.9g}")
        expected = (x - mean) * weight / (var + eps).sqrt() + bias
        return eps if all(torch.allclose(y, expected, 1e-8, 1e-8) for y in outputs) else None

    def _is_product(self, shape: tuple[int, ...], dtype: torch.dtype, eps: float) -> bool:
        weight, bias, mean, var = (each.view(1, -1, 1, 1) for each in self.values)
        x = self._random(*shape).to(dtype)
        y, expected = self._run(x), (x - mean) * weight / (var + eps).sqrt() + bias
        is_alike = y is not None and (y.shape, y.dtype) == (expected.shape, expected.dtype)
        return is_alike and torch.allclose(y, expected, 1e-8, 1e-8)  # type: ignore[arg-type]
