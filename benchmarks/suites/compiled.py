"""Whole models under Inductor, stock against converted."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from tqdm import tqdm

import bn_ext
from benchmarks.harness.operations import check_results
from benchmarks.harness.settings import Row, Settings
from benchmarks.harness.timing import compete
from benchmarks.harness.training import Task, Trainer, autocast, loss_gap
from benchmarks.models.catalog import MODELS
from benchmarks.models.networks import NETWORKS


def run(settings: Settings) -> Iterator[Row]:
    for name in tqdm(settings.networks or NETWORKS, leave=False):
        torch.compiler.reset()
        task = Task(*MODELS[name](), settings)
        # The twin shows how far from 1 the noise alone takes a ratio.
        eager = {"stock": task.stock(), "twin": task.stock(), "ours": bn_ext.convert(task.stock())}
        models: dict[str, Any] = {
            key: torch.compile(each, fullgraph=True) for key, each in eager.items()
        }
        steps = {key: Trainer(each, task) for key, each in models.items()}
        # Small norms are left to Inductor, so the kernels need not run.
        gap = loss_gap(steps["stock"], others=[steps["twin"], steps["ours"]])
        with bn_ext.explain() as explanation:
            steps["ours"]()
        row: Row = {"name": name, "loss gap": gap, "kernel calls": explanation.kernel_calls}
        timings = {"step": compete(steps, settings.device, 4 * settings.seconds)}

        for each in eager.values():
            each.eval().load_state_dict(eager["stock"].state_dict())
        with torch.no_grad(), autocast(settings):
            work = {key: functools.partial(each, *task.inputs) for key, each in models.items()}
            check_results([work["ours"]()], [work["stock"]()], settings.dtype)
            timings["inference"] = compete(work, settings.device, 2 * settings.seconds)
        for title, timing in timings.items():
            row[f"stock {title} µs"] = timing.microseconds("stock")
            row[f"{title} x"] = timing.ratio("stock", "ours")
            row[f"{title} twin x"] = timing.ratio("stock", "twin")
        yield row
