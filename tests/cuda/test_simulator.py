"""The simulator catches what a GPU would, and the planner reaches each of its modes on it."""

import itertools
import subprocess

import pytest
import torch

import bn_ext
from bn_ext import _kernels
from bn_ext._spec.activations import ACTIVATIONS
from tests.support.parity import LAYERS, assert_identical, check_step, randomized, step_bits
from tests.support.targets import on_kernels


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
    "blocks meet at a barrier": lambda plan: plan["slabs"] > 1 and plan["cooperative"],
    "a launch for each stage": lambda plan: plan["stages"] == 1,
    "several tiles": lambda plan: plan["slab_steps"] > 64,
    "apply only": lambda plan: not plan["reduces"],
    "lean planes": lambda plan: plan["planes"] and plan["lean"],
    "skewed planes": lambda plan: plan["skewed"],
    "short runs as columns": lambda plan: 1 < plan["channel_columns"] < 32,
    "ragged runs as lean columns": lambda plan: plan["channel_columns"] > 32 and plan["lean"],
    "lean folded rows": lambda plan: plan["fold"] > 1 and plan["lean"],
    "ragged folded rows": lambda plan: plan["fold"] > 1 and not plan["lean"],
}
SMALL_SHAPES = [(20, 40), (4000, 3), (4001, 3), (40, 6, 3), (3, 5, 131), (3, 5, 128), (9, 8, 49)]
LARGE_SHAPES = {
    "sim-tiny": [(600, 32), (3000, 32), (200, 200), (2, 1, 30_000)],
    "sim-t4": [(12_000, 32), (2, 1, 200_000), (60_000, 96)],
    "sim-h100": [(70_000, 64), (2, 1, 2_000_000), (570_000, 32)],
}
MULTIPROCESSORS = {"sim-tiny": 3, "sim-t4": 40, "sim-h100": 132}


def test_every_mode_is_reached_and_right(card):
    for shape in SMALL_SHAPES + LARGE_SHAPES[card.name]:
        check_step(card, shape)
    check_step(card, (300, 40), training=False)
    launches = _kernels.module.take_launches()
    assert [name for name, holds in MODES.items() if not any(map(holds, launches))] == []
    # The tiny card never has enough slabs for bundles.
    assert max(plan["grid_barriers"] for plan in launches) == (1 if card.name == "sim-tiny" else 2)
    for plan in launches:
        assert plan["grid_barriers"] == plan["cooperative"] * (1 + bool(plan["bundles"]))


@pytest.mark.parametrize("dtypes", ["float32", "float16-mixed", "bfloat16-mixed"])
@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_aligned_unbroken_input_takes_the_lean_loops(path, activation, dtypes):
    shapes = [(700, 24), (808, 3), (11, 16, 49), (13, 3, 72), (2, 2, 5000)]
    for shape, residual, training in itertools.product(shapes, (False, True), (True, False)):
        check_step(path, shape, dtypes, activation=activation, residual=residual, training=training)
    check_step(path, (6, 16, 5, 7), dtypes, activation=activation, layout="transposed")
    # The stride of a single channel is 1 here, and says nothing about alignment.
    check_step(path, torch.randn(5, 1, 400).as_strided((5, 1, 400), (400, 1, 1)), dtypes)
    if path.simulated:
        assert all(plan["lean"] for plan in _kernels.module.take_launches())


@pytest.mark.parametrize("dtypes", ["float32", "bfloat16-mixed"])
@pytest.mark.parametrize("mode", ["owned", "cooperative", "staged"])
def test_a_benchmark_can_force_each_launch_mode(card, mode, dtypes):
    _kernels.module.force_launch_mode(mode)
    for shape in [(9000, 16), (41, 1, 4000)]:
        check_step(card, shape, dtypes)
        for plan in _kernels.module.take_launches():
            assert (plan["slabs"] == 1) == (mode == "owned")
            assert plan["cooperative"] == (mode == "cooperative")
    with pytest.raises(ValueError, match="owned, cooperative and staged, not fast"):
        _kernels.module.force_launch_mode("fast")


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("dtypes", ["float32", "float64"])
def test_merging_slabs_keeps_an_offset_accurate(card, dtypes, masked):
    # The first slabs are empty under the mask, and so have no mean to sum the others about.
    mask = torch.arange(60_000) > 9000 if masked else None
    check_step(card, torch.randn(60_000, 8) + 1e4, dtypes, mask=mask, momentum=1.0)
    assert all(plan["slabs"] > 1 for plan in _kernels.module.take_launches())


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("momentum", [0.1, None])
def test_forward_and_backward_are_one_launch_each(card, momentum, training):
    for shape in SMALL_SHAPES:
        check_step(card, shape, training=training, momentum=momentum, activation="relu")
        assert [plan["backward"] for plan in _kernels.module.take_launches()] == [False, True]


def plan_of(input, **options):
    _kernels.module.host.runs_kernels = False
    with torch.no_grad(), on_kernels(1):
        LAYERS[input.dim()](input.shape[1], **options)(input)
    return _kernels.module.take_launches(with_sectors=True)[0]


@pytest.mark.parametrize("shape", [(200_000, 3), (1024, 256), (8, 1, 160_000), (1024, 1024, 3)])
def test_awkward_shapes_spread_over_the_card(card, shape):
    plan = plan_of(torch.empty(shape))
    # A block of a few steps is over sooner than the grid barrier that sharing them would need.
    assert plan["blocks"] >= 0.85 * MULTIPROCESSORS[card.name] or plan["slab_steps"] <= 16, plan


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(816, 300), (817, 300), (1024, 1024, 3), (128, 512, 7, 7)])
def test_awkward_shapes_use_their_sectors(card, shape, dtype):
    if card.name == "sim-tiny":
        pytest.skip("its blocks are too small to span these rows")
    assert plan_of(torch.empty(shape, dtype=dtype))["sector_share"] >= 0.85


def test_the_sector_count_sees_waste(card):
    # Each lane is a load of its own, which takes 4 bytes from a sector of the input.
    assert plan_of(torch.empty(64, 4, 8000)[..., ::8])["sector_share"] < 0.25


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("shape", [(70_000, 3), (700, 40), (3, 2, 9001), (20, 300)])
def test_no_schedule_and_no_refusal_changes_a_bit(card, shape, momentum):
    job = randomized(bn_ext.BatchNorm1d(shape[1], momentum=momentum)), *torch.randn(2, *shape) + 9
    expected = step_bits(*job)
    for seed, mishap in enumerate(["none", "cooperation_refused", "cooperation_unsupported"]):
        card.pose(mishap, seed + 2)
        assert_identical(step_bits(*job), expected)
        launches = _kernels.module.take_launches()
        assert mishap == "none" or not any(plan["cooperative"] for plan in launches)
