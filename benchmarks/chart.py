"""Draws the JSON of `layer` or `memory`: `python -m benchmarks.chart results.json chart.png`."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from .operations import OPERATIONS

_TITLES = {"forward": "training forward", "step": "training step", "evaluation": "evaluation"}


def draw(results: dict[str, Any], path: Path) -> None:
    (_draw_memory if "stock held MB" in results["rows"][0] else _draw_speed)(results, path)


def _draw_memory(results: dict[str, Any], path: Path) -> None:
    rows = results["rows"]
    figure = Figure(figsize=(7.5, 0.9 + 0.22 * len(rows)), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    titles = {"held": "held between forward and backward", "peak": "peak of a step"}
    for axes, (measure, title) in zip(panels, titles.items(), strict=True):
        names, shares = zip(
            *((row["name"], row[f"ours {measure} / stock"]) for row in rows), strict=True
        )
        axes.barh(names, 1, color="#e6e6e6")
        axes.bar_label(axes.barh(names, shares, color="#7fb2e5"), fmt="%.2f", padding=3, fontsize=8)
        axes.set(xlim=(0, 1.05), xlabel="share of stock's")
        axes.set_title(title, fontsize=10)
        axes.margins(y=0.02)
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=100)


def _draw_speed(results: dict[str, Any], path: Path) -> None:
    rows, run = results["rows"], results["run"]
    figure = Figure(figsize=(11, 1.6 + 0.27 * len(rows)), layout="constrained")
    labels = [f"{row['name']}  {row['shape'].split()[0]}" for row in rows]
    panels = figure.subplots(1, len(OPERATIONS), sharex=True, sharey=True)
    for axes, operation in zip(panels, OPERATIONS, strict=True):
        gains = [row[f"{operation} x"] for row in rows]
        limits = [row[f"{operation} x"] * row[f"{operation} / limit"] for row in rows]
        axes.barh(labels, [gain - 1 for gain in gains], left=1, color="#7fb2e5", label="bn_ext")
        figures = axes.secondary_yaxis("right")
        figures.set_ticks(range(len(rows)), [f"{gain:.1f}x" for gain in gains])
        figures.tick_params(length=0)
        axes.plot(limits, labels, "|", color="#c0392b", markersize=11, label="memory limit")
        axes.set(title=_TITLES[operation], xscale="log", xlabel="times as fast as nn.BatchNorm1d")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.margins(x=0.05, y=0.02)
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="lower left", fontsize=8)
    figure.suptitle(
        f"{run['dtype']}, {run['threads']} threads, {run['hardware']}, torch {run['torch']}"
    )
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("image", type=Path)
    arguments = parser.parse_args()
    draw(json.loads(arguments.json.read_text()), arguments.image)
