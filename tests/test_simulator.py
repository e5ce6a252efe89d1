"""The simulator catches what a GPU would, and the planner reaches each of its modes on it."""

import subprocess

import pytest
import torch

import bn_ext
from bn_ext import native

from .parity import assert_identical, check_step, randomized, step_bits


@pytest.mark.parametrize(
    ("fault", "sanitizer", "report"),
    [
        ("none", "none", None),
        ("none", "address", None),
        ("none", "thread", None),
        ("missing-barrier", "none", "wrong result"),
        ("missing-barrier", "thread", "data race"),
        ("divergent-barrier", "none", "deadlock"),
        ("read-out-of-bounds", "address", "heap-buffer-overflow"),
        ("shared-out-of-bounds", "address", "heap-buffer-overflow"),
        ("misaligned-load", "none", "misaligned vector access"),
        ("no-opt-in", "none", "invalid argument"),
        ("too-many-threads", "none", "invalid configuration"),
        ("grid-too-large", "none", "does not fit the card"),
    ],
)
def test_planted_faults(simulator_folder, fault, sanitizer, report):
    program = simulator_folder / f"faults_{sanitizer}"
    ended = subprocess.run(
        [program, fault], capture_output=True, text=True, env={"ASAN_OPTIONS": "detect_leaks=0"}
    )
    assert (ended.returncode == 0) == (report is None), ended.stderr
    assert (report or "") in ended.stderr


MODES = {
    "one block owns its channels": lambda plan: plan["reduces"] and plan["slabs"] == 1,
    "blocks share channels": lambda plan: plan["slabs"] > 1 and plan["cooperative"],
    "all on chip": lambda plan: plan["cached_steps"] == plan["slab_steps"] > 1,
    "overflow read again": lambda plan: 0 < plan["cached_steps"] < plan["slab_steps"],
    "several rounds": lambda plan: plan["cooperative"] and plan["tasks"] > plan["blocks"],
    "apply only": lambda plan: not plan["reduces"],
    "planes": lambda plan: plan["planes"] and not plan["skewed"],
    "skewed planes": lambda plan: plan["skewed"],
    "short runs as columns": lambda plan: plan["channel_columns"] > 1,
    "folded rows": lambda plan: plan["fold"] > 1,
}
SMALL_SHAPES = [(20, 40), (9000, 3), (40, 6, 3), (3, 5, 131), (3, 5, 128)]
LARGE_SHAPES = {
    "sim-tiny": [(3000, 32), (200, 200), (2, 1, 30_000)],
    "sim-t4": [(12_000, 32), (2, 1, 200_000), (6000, 96)],
    "sim-h100": [(70_000, 64), (2, 1, 2_000_000)],
}


def test_every_mode_is_reached_and_right(card):
    for shape in SMALL_SHAPES + LARGE_SHAPES[card.name]:
        check_step(card, shape)
    check_step(card, (300, 40), training=False)
    launches = native.module.take_launches()
    assert [name for name, holds in MODES.items() if not any(map(holds, launches))] == []
    assert card.name == "sim-tiny" or max(plan["shared_bytes"] for plan in launches) > 48 << 10


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("momentum", [0.1, None])
def test_forward_and_backward_are_one_launch_each(card, momentum, training):
    for shape in SMALL_SHAPES:
        check_step(card, shape, training=training, momentum=momentum, activation="relu")
        assert [plan["backward"] for plan in native.module.take_launches()] == [False, True]


@pytest.mark.parametrize("shape", [(200_000, 3), (1024, 256), (8, 1, 160_000), (1024, 1024, 3)])
def test_awkward_shapes_spread_over_the_card(card, shape):
    with torch.no_grad():
        bn_ext.BatchNorm1d(shape[1])(torch.randn(shape))
    (plan,) = native.module.take_launches()
    multiprocessors = {"sim-tiny": 3, "sim-t4": 40, "sim-h100": 132}[card.name]
    # A block of a few steps is over sooner than the grid barrier that sharing them would need.
    assert plan["blocks"] >= 0.85 * multiprocessors or plan["slab_steps"] <= 8, plan


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("shape", [(9000, 3), (2500, 40), (3, 2, 9001), (20, 300)])
def test_no_schedule_and_no_refusal_changes_a_bit(card, shape, momentum):
    job = randomized(bn_ext.BatchNorm1d(shape[1], momentum=momentum)), *torch.randn(2, *shape) + 9
    expected = step_bits(*job)
    for seed, mishap in enumerate(["none", "cooperation_refused", "cooperation_unsupported"]):
        card.pose(mishap, seed + 2)
        assert_identical(step_bits(*job), expected)
        launches = native.module.take_launches()
        assert mishap == "none" or not any(plan["cooperative"] for plan in launches)
