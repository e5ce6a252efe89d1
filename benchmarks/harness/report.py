"""Results as a Markdown table, and the machine that they came from."""

import os
import platform
import statistics
from typing import Any

import torch

import bn_ext
from benchmarks.harness.settings import Row, Settings
from bn_ext import _kernels

_VARIABLES = ("THP_MEM_ALLOC_ENABLE", "ATEN_CPU_CAPABILITY", "BN_EXT_CPU", "BN_EXT_HUGE_PAGES")


def describe(settings: Settings) -> dict[str, Any]:
    if settings.device == "cpu":
        name = torch.cpu.get_capabilities()["cpu_name"].strip() or platform.machine()
        hardware = f"{name} ({_kernels.module.instruction_set()})"
    else:
        hardware = torch.cuda.get_device_name(settings.device)
    return {
        "hardware": hardware,
        "threads": torch.get_num_threads(),
        "dtype": str(settings.dtype).removeprefix("torch."),
        "torch": str(torch.__version__),
        "bn_ext": bn_ext.__version__,
        **{name: os.environ[name] for name in _VARIABLES if name in os.environ},
    }


def summarize(rows: list[Row]) -> list[Row]:
    """Speed-ups have an "x" in their title, and costs, where less is better, a "/"."""
    worst = {title: min for title in rows[0] if "x" in title.split()}
    worst |= {title: max for title in rows[0] if "/" in title.split()}
    if len(rows) < 2 or not worst:
        return []
    columns = {title: [row[title] for row in rows if row.get(title)] for title in worst}
    columns = {title: values for title, values in columns.items() if values}
    means = {title: statistics.geometric_mean(values) for title, values in columns.items()}
    return [
        {"name": "geometric mean", **means},
        {"name": "worst", **{title: worst[title](values) for title, values in columns.items()}},
    ]


def table(rows: list[Row]) -> str:
    def text(value: Any) -> str:
        if not isinstance(value, float):
            return str(value)
        return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"

    titles = [title for title in rows[0] if title not in ("details", "failure")]
    lines = [titles, *([text(row.get(title, "")) for title in titles] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
