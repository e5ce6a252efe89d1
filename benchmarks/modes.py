"""Each CUDA launch mode on each workload, in µs: the data for the planner's thresholds."""

from collections.abc import Iterator

from tqdm import tqdm

from bn_ext import _kernels

from .operations import check_layer, copies_of, operands_of, stock_and_ours, work_of
from .settings import Row, Settings, Workload
from .timing import Work, compete, replayed, rotated

# None leaves the choice to the planner.
_MODES = {"planned": None, "owned": "owned", "cooperative": "cooperative", "staged": "staged"}


def _in_mode(mode: str | None, work: Work) -> Work:
    def forced() -> object:
        _kernels.module.force_launch_mode(mode)
        try:
            return work()
        finally:
            _kernels.module.force_launch_mode(None)

    return forced


def _compare(workload: Workload, settings: Settings) -> Row:
    stock, ours = stock_and_ours(workload.shape, settings)
    operands = operands_of(workload, settings)
    for mode in _MODES.values():
        _in_mode(mode, lambda: check_layer(ours, stock, *operands))()
    copies = copies_of(*operands)

    row: Row = {"name": workload.name, "shape": str(workload)}
    # Replays leave out the host, which pays for each launch of the staged mode.
    for operation, replays in [("forward", True), ("step", True), ("step", False)]:
        if replays and not operands[0].is_cuda:
            continue
        works = [work_of(operation, ours, *each) for each in copies]
        contenders = {}
        for name, mode in _MODES.items():
            forced = [_in_mode(mode, work) for work in works]
            contenders[name] = replayed(*forced) if replays else rotated(*forced)
        timings = compete(contenders, settings.device, settings.seconds)
        for name in _MODES:
            title = f"{'replayed ' * replays}{operation}, {name}"
            row[title] = timings.microseconds(name)
    return row


def run(settings: Settings) -> Iterator[Row]:
    for workload in tqdm(settings.workloads, leave=False):
        yield _compare(workload, settings)
