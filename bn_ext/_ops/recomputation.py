"""Makes the second pass of an activation checkpoint repeat the first, and update nothing twice."""

import collections
import dataclasses
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from bn_ext._spec.call import Call, has_buffers_to_update
from bn_ext._torch import checkpoints
from bn_ext._torch.state import backward_number, hidden_from_dispatch_modes, is_transformed

Result = TypeVar("Result")
# The fields of a call that may have moved on since its first pass.
Snapshot = dict[str, Any]

# Whether a layer's last training call without gradients updated its buffers. That is how a
# reentrant checkpoint makes its first pass, and some, like fairscale's, leave the update to the
# second. It is an attribute of a buffer's storage, which unlike one of the buffer is never pickled.
_UPDATED = "_bn_ext_updated"


def should_update(buffer: Tensor | None, update: bool, in_operator: bool) -> bool:
    """`update`, unless this call repeats one that has made the update.

    Our operators always run without gradients, and the compiler may hand them a buffer's copy. So
    `in_operator`, a buffer that is not known counts as updated.
    """
    has_storage = type(buffer) is Tensor and (in_operator or not is_transformed(buffer))
    storage = buffer.untyped_storage() if has_storage else None  # type: ignore[union-attr]
    if backward_number() == -1 or (replay := checkpoints.innermost_replay()) is None:
        if has_storage and (in_operator or not torch.is_grad_enabled()):
            setattr(storage, _UPDATED, update)
        return update
    was_updated = getattr(storage, _UPDATED, in_operator or not has_storage)
    return update and replay.is_function and not was_updated


@dataclasses.dataclass
class _Log:
    """The running statistics that each layer had at each of its calls in one segment."""

    snapshots: dict[int, list[Snapshot]] = dataclasses.field(default_factory=dict)
    # How many of them each backward has taken.
    taken: collections.Counter[tuple[int, int]] = dataclasses.field(
        default_factory=collections.Counter
    )


_logs: weakref.WeakKeyDictionary[Any, _Log] = weakref.WeakKeyDictionary()


def as_in_first_pass(
    forward: Callable[[Call], Result], input: Tensor, call: Call, *, in_operator: bool = False
) -> Result:
    """`forward(call)`, changed so that a recomputation gives what its first pass gave."""
    if not has_buffers_to_update(call):
        return forward(call)
    buffer = call.num_batches_tracked if call.running_mean is None else call.running_mean
    if should_update(buffer, call.update, in_operator) != call.update:
        call = call._replace(update=False)
    snapshot = _exchange_snapshot(call) if may_use_running_statistics(input, call) else None
    if snapshot is None:
        return forward(call)
    if call.update:
        with torch.no_grad():
            forward(call)
    return forward(call._replace(**snapshot, update=False))


def may_use_running_statistics(input: Tensor, call: Call) -> bool:
    """Whether the output of this training call can depend on them."""
    if call.running_mean is None or call.running_var is None:
        return False
    if call.renorm is not None or not call.allow_single_element:
        return call.renorm is not None
    if call.mask is not None or call.lengths is not None:
        return True
    positions = input.shape[2:] if call.channel_dim == 1 else input.shape[1:-1]
    if any(size != 1 for size in positions):
        return False
    # A synchronized batch may also be one value, with this rank holding none.
    return call.ghost_batch_size is not None or input.shape[0] <= 1


def _exchange_snapshot(call: Call) -> Snapshot | None:
    """Notes the running statistics for a later recomputation, or gives the first pass's."""
    assert call.running_mean is not None and call.running_var is not None
    layer = id(call.running_mean)
    replay = checkpoints.innermost_replay() if backward_number() != -1 else None
    recalled = (
        None if replay is None or replay.is_compiled else _recall(replay.segment, layer, call)
    )
    if segments := checkpoints.recording_segments():
        with hidden_from_dispatch_modes():
            snapshot = recalled or {
                "running_mean": call.running_mean.clone(),
                "running_var": call.running_var.clone(),
                "renorm": call.renorm,
            }
        for segment in segments:
            _logs.setdefault(segment, _Log()).snapshots.setdefault(layer, []).append(snapshot)
    return recalled


def _recall(segment: Any, layer: int, call: Call) -> Snapshot:
    log = _Log() if segment is None else _logs.get(segment, _Log())
    snapshots, index = log.snapshots.get(layer, []), log.taken[backward_number(), layer]
    if index >= len(snapshots):
        option = "allow_single_element" if call.renorm is None else "renorm"
        raise RuntimeError(
            f"With {option}, a recomputed batch norm needs the running statistics "
            "of its first pass, and this kind of checkpointing hides that pass. Use "
            "torch.utils.checkpoint, or turn the option off."
        )
    log.taken[backward_number(), layer] += 1
    return snapshots[index]
