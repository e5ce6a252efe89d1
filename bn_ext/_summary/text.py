"""Tables and quantities as text."""

from collections.abc import Sequence


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def duration(seconds: float) -> str:
    return _in_best_unit(seconds * 1e6, ("us", "ms", "s"))


def size(count: int) -> str:
    return _in_best_unit(count, ("B", "kB", "MB", "GB"))


def _in_best_unit(value: float, units: Sequence[str]) -> str:
    """Three digits. Each unit is a thousand times the one before."""
    if abs(value) < 999.5:
        return f"{value:.3g} {units[0]}"
    return _in_best_unit(value / 1000, units[1:]) if units[1:] else f"{value:.0f} {units[0]}"
