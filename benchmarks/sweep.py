"""Random shapes that nothing was tuned to, worst first."""

import math
import random
from collections.abc import Iterator

from tqdm import tqdm

from .layer import compare
from .operations import OPERATIONS
from .settings import LAYOUTS, Row, Settings, Workload


def _size(chance: random.Random, most: float) -> int:
    size = round(most ** chance.random())
    return chance.choice([size, size, size | 1, 2 ** size.bit_length() // 2, 1 + size % 3])


def _shape(chance: random.Random, fewest: float, most: float) -> tuple[int, ...]:
    elements = fewest * (most / fewest) ** chance.random()
    channels = _size(chance, min(elements / 8, 20_000))
    length = _size(chance, elements / channels) if chance.random() < 0.65 else None
    samples = math.ceil(elements / channels / (length or 1))
    return (samples, channels) if length is None else (samples, channels, length)


def run(settings: Settings) -> Iterator[Row]:
    chance, rows = random.Random(settings.seed), []
    for _ in tqdm(range(settings.count), leave=False):
        shape = _shape(chance, *settings.elements)
        layout = chance.choice(["contiguous", *LAYOUTS])
        gradient = chance.choice(["contiguous", "contiguous", "transposed"])
        row = compare(Workload(f"{gradient} gradient", shape, layout), settings, gradient)
        rows.append(row)
    yield from sorted(rows, key=lambda row: min(row[f"{operation} x"] for operation in OPERATIONS))
