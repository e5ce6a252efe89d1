"""What a converted norm computes in evaluation mode, and how stock's modules say the same."""

from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from bn_ext._convert import classes, foreign, survey
from bn_ext._convert.conversion import revert
from bn_ext._module.options import WithOptions
from bn_ext._spec.activations import ACTIVATIONS
from bn_ext._spec.call import OPTIONS, Call
from bn_ext._torch.modules import has_hooks, only_runs_forward
from bn_ext.layers import STOCK_CLASSES, FusedBatchNorm

_WITH_FOLLOWERS = (foreign.NormThenActivation, foreign.FrozenNormThenActivation)
_KNOWN_FORWARDS = [each.forward for each in (FusedBatchNorm, foreign.FrozenNorm, *_WITH_FOLLOWERS)]
# These change nothing while a layer uses its running statistics.
_FOR_BATCH_STATISTICS = ("ghost_batch_size", "allow_single_element", "renorm", "frozen")


def has_known_forward(norm: nn.Module) -> bool:
    return type(norm).forward in _KNOWN_FORWARDS


def _uses_running_statistics(norm: Any) -> bool:
    return not norm.training and norm.running_mean is not None and norm.running_var is not None


def why_not_affine(norm: nn.Module) -> str | None:
    """Why a call of the norm may be more than a fixed scale and shift, or None."""
    if reason := survey.why_left_behind(norm):
        return reason
    if not has_known_forward(norm):
        return "it has a forward of its own"
    if not _uses_running_statistics(norm):
        return "it uses the statistics of each batch"
    if parametrize.is_parametrized(norm):
        return "it is parametrized"
    return None if only_runs_forward(norm) else "a hook watches it"


def channel_dim(norm: Any, input: Tensor) -> int | None:
    """The dimension that the norm scales, or None if it also broadcasts or promotes this input."""
    dim = Call(*norm._option_values).channel_dim % input.dim()
    if isinstance(norm, foreign.FrozenNorm):
        is_alike = (input.shape[dim], input.dtype) == (len(norm.weight), norm.weight.dtype)
        return dim if is_alike and input.dim() in norm._frozen_form[1] else None  # type: ignore[operator]
    return dim


def scale_and_shift(norm: Any) -> tuple[Tensor, Tensor]:
    """In float64, on the CPU, since not every device has that dtype."""

    def read(tensor: Tensor | None, default: int | None = None) -> Any:
        return default if tensor is None else tensor.detach().cpu().double()

    weight, bias = read(norm.weight, 1), read(norm.bias, 0)
    mean, var = read(norm.running_mean), read(norm.running_var)
    eps = norm._eps() if isinstance(norm, foreign.FrozenNorm) else norm.eps
    scale = weight / (var + eps) ** 0.5
    return scale, bias - mean * scale


def _activations(norm: Any) -> tuple[list[nn.Module], list[nn.Module]]:
    """The option `activation` as stock's modules: those before the norm, and those after it."""
    call = Call(*norm._option_values)
    if call.activation is None:
        return [], []
    if call.activation == "relu_first":
        return [nn.ReLU().eval()], []
    arguments = [call.negative_slope] if call.activation == "leaky_relu" else []
    return [], [ACTIVATIONS[call.activation].module(*arguments).eval()]  # type: ignore[misc]


def surroundings(norm: Any) -> tuple[list[nn.Module], list[nn.Module]]:
    """The modules that do the rest of the norm's work, before and after it normalizes."""
    before, after = _activations(norm)
    return before, after + (foreign._followers(norm) if isinstance(norm, _WITH_FOLLOWERS) else [])


def _is_plain_identity(module: nn.Module) -> bool:
    return type(module) is nn.Identity and only_runs_forward(module)


def remove(norm: nn.Module) -> None:
    """Leaves only the norm's surroundings in its place."""
    before, after = surroundings(norm)
    _become(norm, [each for each in before + after if not _is_plain_identity(each)])


def _become(module: nn.Module, steps: list[nn.Module]) -> None:
    """Changes the object itself, so that every reference to it follows."""
    new = steps[0] if len(steps) == 1 else nn.Sequential(*steps) if steps else nn.Identity()
    module.__class__, module.__dict__ = type(new), vars(new) | {"training": False}


def make_stock(model: nn.Module) -> None:
    """Reverts the model, with activations as modules and without what only training would use."""
    for name, norm in survey.norms_of(model).items():
        if isinstance(norm, WithOptions):
            if reason := _why_beyond_stock(norm):
                raise ValueError(f"cannot fold {survey.title(name)}: {reason}")
            _reset_options(norm)
    revert(model)


def _why_beyond_stock(norm: Any) -> str | None:
    is_known = has_known_forward(norm)
    if _is_users_subclass(norm) and not is_known:
        return "its class derives from a layer of bn_ext, and has a forward of its own"
    for option, value in norm.options_beyond_stock().items():
        if option == "activation" and not (is_known and not has_hooks(norm)):
            return "a hook or its own forward would no longer see its activation"
        is_idle = option in _FOR_BATCH_STATISTICS and _uses_running_statistics(norm)
        if not (is_idle or option == "activation" or (option == "dropout" and not norm.training)):
            return f"stock has no {option}={value!r}"
    return None


def _is_users_subclass(norm: nn.Module) -> bool:
    return issubclass(classes.original_class(classes.class_of(norm)), WithOptions)


def _reset_options(norm: Any) -> None:
    before, after = _activations(norm)
    norm._set_options(dict(OPTIONS))
    if _is_users_subclass(norm):
        classes.set_class(norm, next(each for each in type(norm).__mro__ if each in STOCK_CLASSES))
    if isinstance(norm, nn.SyncBatchNorm) and not norm.training:
        norm.process_group = None  # it would not pickle
    if after and isinstance(norm, _WITH_FOLLOWERS):
        norm.drop, after = nn.Sequential(*after, norm.drop).eval(), []  # type: ignore[arg-type]
    if before or after:
        inner = object.__new__(type(norm))
        inner.__dict__ = dict(vars(norm))
        _become(norm, [*before, inner, *after])
