"""Times contenders in turns, so that a noisy machine treats them alike."""

import collections
import dataclasses
import itertools
import random
import resource
import statistics
import time
from collections.abc import Callable, Mapping

import torch

type Work = Callable[[], object]

_TURN_SECONDS = 0.004
# With fewer, one stall of a virtual machine can decide the median for a large input.
_FEWEST_TURNS = 15
_FEWEST_GPU_TURNS = 7
# A call this long evens out stalls by itself, and what it finds in the caches hardly matters.
_LONG_CALL_SECONDS = 0.03
_FEWEST_LONG_TURNS = 7


@dataclasses.dataclass
class Timings:
    """For each contender, the seconds and page faults of one call, in each turn."""

    seconds: dict[str, list[float]]
    faults: dict[str, list[float]]

    def microseconds(self, name: str) -> float:
        return statistics.median(self.seconds[name]) * 1e6

    def ratio(self, name: str, other: str) -> float:
        pairs = zip(self.seconds[name], self.seconds[other], strict=True)
        return statistics.median(a / b for a, b in pairs)

    def speeds_beside(self, baseline: str) -> dict[str, float]:
        """How many times as fast each other contender is, under its column's title."""
        return {
            f"{name} x": self.ratio(baseline, name) for name in self.seconds if name != baseline
        }


@dataclasses.dataclass(frozen=True)
class _Replay:
    graph: torch.cuda.CUDAGraph
    works: tuple[Work, ...]  # they keep the graph's inputs alive

    def __call__(self) -> None:
        self.graph.replay()


def _turn(work: Work, calls: int, device: str, warms_up: bool = True) -> tuple[float, float]:
    synchronize = torch.get_device_module(device).synchronize
    # The first call pays for what the previous contender left in the caches and the allocator.
    if warms_up:
        work()
    synchronize()
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    start = time.perf_counter()
    for _ in range(calls):
        work()
    synchronize()
    elapsed = time.perf_counter() - start
    return elapsed / calls, (resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults) / calls


def compete(
    contenders: Mapping[str, Work], device: str, seconds: float, fewest_turns: int | None = None
) -> Timings:
    """Spends about `seconds` on each contender. With 0 it takes one turn, to show that all run."""
    first = {name: _turn(work, 1, device)[0] for name, work in contenders.items()}
    calls = {name: 1 + int(_TURN_SECONDS / each) for name, each in first.items()}
    is_long = min(first.values()) > _LONG_CALL_SECONDS
    usual = _FEWEST_TURNS if device == "cpu" else _FEWEST_GPU_TURNS
    fewest = (fewest_turns or (_FEWEST_LONG_TURNS if is_long else usual)) if seconds else 1
    timings = Timings({name: [] for name in contenders}, {name: [] for name in contenders})
    end, turns = time.perf_counter() + seconds * len(contenders), 0
    # In a fixed order, one contender would always find the caches colder than the others.
    chance = random.Random(0)
    while turns < fewest or time.perf_counter() < end:
        turns += 1
        for name in chance.sample(list(contenders), len(contenders)):
            work = contenders[name]
            elapsed, faults = _turn(work, calls[name], device, warms_up=not is_long)
            # A replay holds several calls, and the time is that of one.
            held_calls = len(work.works) if isinstance(work, _Replay) else 1
            timings.seconds[name].append(elapsed / held_calls)
            timings.faults[name].append(faults)
    return timings


def rotated(*works: Work) -> Work:
    """Does the next of `works` on each call. Their results are kept, so outputs rotate as well."""
    if len(works) == 1:
        return works[0]
    turns = itertools.cycle(works)
    results: collections.deque[object] = collections.deque(maxlen=len(works) - 1)

    def work() -> None:
        results.append(next(turns)())

    # The allocator grows to hold the results now, and not while it is timed.
    for _ in works:
        work()
    return work


def replayed(*works: Work) -> Work:
    """All of `works` as one CUDA graph, which leaves out the host's share."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        works[0]()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream):
        # Kept until the end, so that each call writes to memory of its own.
        results = [work() for work in works]
    del results
    return _Replay(graph, works)
