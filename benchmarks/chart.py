"""Draws the JSON of `dropout` or `memory`: `python -m benchmarks.chart results.json chart.png`."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

_SPEED, _PEAK = "training step, times as fast as stock", "peak memory, as a share of stock's"
_BLUE, _LIGHT_BLUE, _GREY, _LIGHT_GREY = "#2a6fbb", "#8fbce6", "#777777", "#c4c4c4"
# For each suite its contenders: the label, the colour, and the columns of its speed and its peak.
_CHARTS: dict[str, list[tuple[str, str, dict[str, str]]]] = {
    "dropout": [
        ("bn_ext", _BLUE, {_SPEED: "ours x", _PEAK: "ours peak / stock"}),
        ("bn_ext with save_memory()", _LIGHT_BLUE, {_PEAK: "save_memory peak / stock"}),
        ("stock under Inductor", _LIGHT_GREY, {_SPEED: "Inductor x"}),
    ],
    "memory": [
        (label, colour, {_SPEED: f"{key} x", _PEAK: f"{key} peak / stock"})
        for label, colour, key in (
            ("bn_ext with save_memory()", _BLUE, "convert"),
            ("checkpointing", _GREY, "checkpoint"),
            ("selective checkpointing", _LIGHT_GREY, "selective"),
        )
    ],
}


def _draw_panel(axes: Axes, title: str, results: dict[str, Any]) -> None:
    rows = results["rows"]
    contenders = [each for each in _CHARTS[results["run"]["suite"]] if title in each[2]]
    height = 0.8 / len(contenders)
    for index, (label, colour, columns) in enumerate(contenders):
        places = [place - 0.4 + (index + 0.5) * height for place in range(len(rows))]
        values = [row[columns[title]] for row in rows]
        bars = axes.barh(places, values, height, color=colour, label=label)
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.6, zorder=0)
    axes.set_yticks(range(len(rows)), [row["name"] for row in rows])
    axes.set_title(title, fontsize=10)
    axes.margins(x=0.1, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)


def draw(results: dict[str, Any], path: Path) -> None:
    run = results["run"]
    figure = Figure(figsize=(8.5, 1.3 + 0.42 * len(results["rows"])), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    legend: dict[Any, Any] = {}
    for axes, title in zip(panels, (_SPEED, _PEAK), strict=True):
        _draw_panel(axes, title, results)
        legend |= {each.get_label(): each for each in axes.containers}
    panels[0].invert_yaxis()
    machine = f"{run['hardware']}, {run['threads']} threads, {run['dtype']}, torch {run['torch']}"
    figure.legend(
        handles=legend.values(),
        loc="outside lower center",
        ncols=len(legend),
        title=machine,
        frameon=False,
        fontsize=9,
        title_fontsize=8,
    )
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("image", type=Path)
    arguments = parser.parse_args()
    results = json.loads(arguments.json.read_text())
    if results["run"].get("suite") not in _CHARTS:
        parser.error(f"there are charts only for the suites {' and '.join(_CHARTS)}")
    draw(results, arguments.image)
