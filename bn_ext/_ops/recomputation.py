"""Makes the second pass of an activation checkpoint repeat the first, and update nothing twice.

A non-reentrant checkpoint always repeats its first pass. A reentrant one is an autograd function,
and its backward is known to repeat only the layers that its own forward ran.
"""

import collections
import dataclasses
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from bn_ext._spec.call import BUFFERS, Call, has_buffers_to_update, is_padded
from bn_ext._torch import autograd, checkpoints, modes

# The fields of a call that may have moved on since its first pass.
type Snapshot = dict[str, Any]

# Stands for any layer of a compiled graph, which may hand our operators copies of its buffers.
COMPILED = "compiled"


@dataclasses.dataclass
class _Log:
    """What happened in the first pass of one segment."""

    updated: set[Hashable] = dataclasses.field(default_factory=set)
    # For each layer, the running statistics at each of its calls.
    snapshots: dict[int, list[Snapshot]] = dataclasses.field(default_factory=dict)
    # How many of them each backward has taken.
    taken: collections.Counter[tuple[int, int]] = dataclasses.field(
        default_factory=collections.Counter
    )


_logs: weakref.WeakKeyDictionary[Any, _Log] = weakref.WeakKeyDictionary()


def repeats_an_update(*names_of_layer: Hashable) -> bool:
    """Whether an earlier pass has made the update that a layer is about to make."""
    for node in checkpoints.running_functions():
        _logs.setdefault(node, _Log()).updated.update(names_of_layer)
    replay = checkpoints.innermost_replay()
    if replay is None or replay.is_certain:
        return replay is not None
    return replay.segment in _logs and not _logs[replay.segment].updated.isdisjoint(names_of_layer)


def as_in_first_pass[Result](
    forward: Callable[[Call, bool], Result], input: Tensor, call: Call, *, in_operator: bool = False
) -> Result:
    """Calls `forward(call, is_repeat)`, such that a recomputation gives what its first pass gave.

    With `is_repeat`, `forward` must leave the buffers alone.
    """
    if not has_buffers_to_update(call):
        return forward(call, False)
    layer = id(call.num_batches_tracked if call.running_mean is None else call.running_mean)
    is_repeat = call.update and repeats_an_update(layer, COMPILED if in_operator else layer)
    snapshot = _exchange_snapshot(layer, call) if may_use_running_statistics(input, call) else None
    if snapshot is None:
        return forward(call, is_repeat)
    # Some checkpoints, like fairscale's, leave the update to the second pass.
    if call.update and not is_repeat:
        with torch.no_grad():
            forward(call._replace(dropout=0.0), False)
    # Each ghost batch needs the update of the one before it, so copies are updated again.
    return forward(call._replace(**_copied(snapshot)), False)


def on_kernels[Result](forward: Callable[[Call], Result]) -> Callable[[Call, bool], Result]:
    """Adapts a call of the kernels for `as_in_first_pass`."""
    return lambda call, is_repeat: forward(call._replace(update=False) if is_repeat else call)


def may_use_running_statistics(input: Tensor, call: Call) -> bool:
    """Whether the output of this training call can depend on them."""
    if call.running_mean is None or call.running_var is None:
        return False
    if call.renorm is not None or not call.allow_single_element:
        return call.renorm is not None
    if is_padded(call):
        return True
    positions = input.shape[2:] if call.channel_dim == 1 else input.shape[1:-1]
    if any(size != 1 for size in positions):
        return False
    # A synchronized batch may also be one value, with this rank holding none.
    return call.ghost_batch_size is not None or input.shape[0] <= 1


def _copied(fields: Snapshot) -> Snapshot:
    with modes.hidden_from_dispatch_modes():
        return fields | {name: fields[name].clone() for name in BUFFERS if fields[name] is not None}


def _exchange_snapshot(layer: int, call: Call) -> Snapshot | None:
    """Notes the running statistics for a later recomputation, and gives those of the first pass."""
    replay, recalled = checkpoints.innermost_replay(), None
    if replay is not None and not replay.is_compiled:
        recalled = _recall(replay.segment, layer, call)
    elif replay is None and autograd.backward_number() != -1 and autograd.saved_tensor_hooks():
        # This may be someone else's non-reentrant checkpoint.
        recalled = _recall(None, layer, call)
    if segments := [*checkpoints.running_checkpoints(), *checkpoints.running_functions()]:
        names = *BUFFERS, "renorm", "momentum", "update"
        snapshot = recalled or _copied({name: getattr(call, name) for name in names})
        for segment in segments:
            _logs.setdefault(segment, _Log()).snapshots.setdefault(layer, []).append(snapshot)
    return recalled


def _recall(segment: Any, layer: int, call: Call) -> Snapshot:
    log = _Log() if segment is None else _logs.get(segment, _Log())
    turn = autograd.backward_number(), layer
    snapshots, index = log.snapshots.get(layer, []), log.taken[turn]
    if index >= len(snapshots):
        option = "allow_single_element" if call.renorm is None else "renorm"
        raise RuntimeError(
            f"With {option}, a recomputed batch norm needs the running statistics "
            "of its first pass, and this kind of checkpointing hides that pass. Use "
            "torch.utils.checkpoint, or turn the option off."
        )
    log.taken[turn] += 1
    return snapshots[index]
