"""A training step of relu(norm(x) + residual), fused, against stock's three operators."""

import copy
import functools
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from tqdm import tqdm

from benchmarks.harness.operations import check, copies_of, operands_of, step, stock_and_ours
from benchmarks.harness.settings import WORKLOADS, Row, Settings, Workload
from benchmarks.harness.timing import compete, replayed, rotated


def _by_hand(stock: nn.Module, input: Tensor, residual: Tensor) -> Tensor:
    return torch.relu(stock(input) + residual)


def _fused(ours: nn.Module, input: Tensor, residual: Tensor) -> Tensor:
    return ours(input, residual=residual)


def _compare(workload: Workload, settings: Settings) -> Row:
    stock, unfused = stock_and_ours(workload.shape, settings)
    ours = type(unfused)(workload.shape[1], activation="relu", **settings.parameter_options)
    input, gradient = operands_of(workload, settings)
    residual = torch.randn_like(gradient).requires_grad_()
    exact = copy.deepcopy(stock).double()
    wide = [each.detach().double().requires_grad_() for each in (input, residual)]
    check(lambda: [_fused(ours, input, residual)], lambda: [_by_hand(exact, *wide)], settings.dtype)

    copies = copies_of(input, residual, gradient)
    contenders = {}
    for name, function, layer in [("stock", _by_hand, stock), ("ours", _fused, ours)]:
        forward = functools.partial(function, layer)
        works = [step(forward, layer, each[:2], each[2]) for each in copies]
        contenders[name] = rotated(*works)
        if input.is_cuda:
            contenders[f"replayed {name}"] = replayed(*works)
    timings = compete(contenders, settings.device, settings.seconds)
    row: Row = {"name": workload.name, "shape": str(workload)}
    row["step µs"] = timings.microseconds("ours")
    row["step x"] = timings.ratio("stock", "ours")
    if input.is_cuda:
        row["step x replayed"] = timings.ratio("replayed stock", "replayed ours")
    return row


def run(settings: Settings) -> Iterator[Row]:
    for workload in tqdm(settings.workloads or WORKLOADS, leave=False):
        yield _compare(workload, settings)
