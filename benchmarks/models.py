"""A training step of whole models, stock against converted."""

import copy
from collections.abc import Iterator

import torch
from tqdm import tqdm

import bn_ext

from .settings import Row, Settings
from .timing import Work, compete
from .training import loss_gap, stock_model, trainer


def _batch_norm_share(train: Work, on_gpu: bool) -> float:
    with torch.profiler.profile() as profile:
        for _ in range(3):
            train()
    times = {
        each.key: each.self_device_time_total if on_gpu else each.self_cpu_time_total
        for each in profile.key_averages()
        if each.device_type == torch.autograd.DeviceType.CPU
    }
    return sum(time for name, time in times.items() if "batch_norm" in name) / sum(times.values())


def run(settings: Settings) -> Iterator[Row]:
    for name in tqdm(settings.networks, leave=False):
        stock, input, target = stock_model(name, settings)
        models = {
            "stock": stock,
            "converted": bn_ext.convert(copy.deepcopy(stock)),
            "fused": bn_ext.convert(copy.deepcopy(stock), fuse_activation=True),
        }
        work = {key: trainer(each, input, target, settings) for key, each in models.items()}
        gap = loss_gap(work.values(), settings)
        timings = compete(work, settings.device, 10 * settings.seconds)
        yield {
            "name": name,
            "stock ms": timings.microseconds("stock") / 1000,
            "batch norm %": 100 * _batch_norm_share(work["stock"], input.is_cuda),
            "loss gap": gap,
            "converted x": timings.ratio("stock", "converted"),
            "fused x": timings.ratio("stock", "fused"),
        }
