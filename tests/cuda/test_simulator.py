"""The simulator catches what a GPU would, and the planner reaches each kind of launch on it."""

import itertools
import subprocess

import pytest
import torch

import bn_ext
from bn_ext import _kernels
from bn_ext._spec.activations import ACTIVATIONS
from bn_ext._spec.call import Call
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
        ("waits-by-block-number", "none", "deadlock"),
        ("no-release", "thread", "data race"),
    ],
)
def test_planted_faults(simulator_folder, fault, sanitizer, report):
    program = simulator_folder / f"faults_{sanitizer}"
    ended = subprocess.run(
        [program, fault], capture_output=True, text=True, env={"ASAN_OPTIONS": "detect_leaks=0"}
    )
    assert (ended.returncode == 0) == (report is None), ended.stderr
    assert (report or "") in ended.stderr


KINDS = {
    "one block owns its channels": lambda plan: plan["reduces"] and plan["slabs"] == 1,
    "blocks share channels": lambda plan: plan["tickets"] and not plan["bundles"],
    "slabs in bundles": lambda plan: plan["bundles"] > 0,
    "several waves": lambda plan: plan["wave_strips"] < plan["strips"],
    "several tiles": lambda plan: plan["slab_steps"] > 64,
    "apply only": lambda plan: not plan["reduces"],
    "lean planes": lambda plan: plan["planes"] and plan["lean"],
    "skewed planes": lambda plan: plan["skewed"],
    "short runs as columns": lambda plan: 1 < plan["channel_columns"] < 32,
    "ragged runs as lean columns": lambda plan: plan["channel_columns"] > 32 and plan["lean"],
    "lean joined rows": lambda plan: plan["join"] > 1 and plan["lean"],
    "ragged joined rows": lambda plan: plan["join"] > 1 and not plan["lean"],
}
SMALL_SHAPES = [(20, 40), (4000, 3), (4001, 3), (40, 6, 3), (3, 5, 131), (3, 5, 128), (9, 8, 49)]
LARGE_SHAPES = {
    "sim-tiny": [(600, 32), (3000, 32), (200, 200), (2, 1, 30_000)],
    "sim-t4": [(12_000, 32), (2, 1, 200_000), (60_000, 96)],
    "sim-h100": [(12_000, 8), (70_000, 64), (2, 1, 2_000_000), (570_000, 32)],
}
MULTIPROCESSORS = {"sim-tiny": 3, "sim-t4": 40, "sim-h100": 132}
# The tiny card never has enough slabs for bundles, and a T4's L2 is too small for waves.
MISSING = {"sim-tiny": ["slabs in bundles"], "sim-t4": ["several waves"], "sim-h100": []}


def test_every_kind_of_launch_is_reached_and_right(card):
    for shape in SMALL_SHAPES + LARGE_SHAPES[card.name]:
        check_step(card, shape)
    check_step(card, (300, 40), training=False)
    launches = _kernels.module.take_launches()
    missing = [name for name, holds in KINDS.items() if not any(map(holds, launches))]
    assert missing == MISSING[card.name]
    for plan in launches:
        assert plan["announcements"] == plan["tickets"] * plan["strips"]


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


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("dtypes", ["float32", "float64"])
def test_merging_slabs_keeps_an_offset_accurate(card, dtypes, masked):
    # The first slabs are empty under the mask, and so have no mean to sum the others about.
    mask = torch.arange(60_000) > 9000 if masked else None
    check_step(card, torch.randn(60_000, 8) + 1e4, dtypes, mask=mask, momentum=1.0)
    assert all(plan["slabs"] > 1 for plan in _kernels.module.take_launches())


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("ghosts", [False, True])
def test_forward_and_backward_are_one_launch_each(card, ghosts, momentum, training):
    for shape in SMALL_SHAPES:
        options = {"momentum": momentum, "ghost_batch_size": shape[0] // 3 + 1 if ghosts else None}
        check_step(card, shape, training=training, activation="relu", **options)
        assert [plan["backward"] for plan in _kernels.module.take_launches()] == [False, True]


@pytest.mark.parametrize("ghost_batch_size", [None, 9000])
def test_a_pool_gets_each_batch_once_and_the_buffers_none(card, ghost_batch_size):
    input, pool = torch.randn(20_000, 40), torch.zeros(1, 3, 40, dtype=torch.float64)
    mean, variance = torch.zeros(40), torch.ones(40)
    call = Call(training=True, update=True, ghost_batch_size=ghost_batch_size, pool=pool)
    call = call._replace(running_mean=mean, running_var=variance, momentum=None)
    _kernels.module.forward(input, None, None, None, call)
    exact = input.double()
    assert pool[0, 0].eq(len(input)).all() and not mean.any() and variance.eq(1).all()
    torch.testing.assert_close(pool[0, 1], exact.mean(0), rtol=0, atol=1e-6)
    torch.testing.assert_close(pool[0, 2], exact.var(0) * (len(input) - 1), rtol=1e-6, atol=0)


def plan_of(input, **options):
    _kernels.module.host.runs_kernels = False
    with torch.no_grad(), on_kernels(1):
        LAYERS[input.dim()](input.shape[1], **options)(input)
    return _kernels.module.take_launches(counts=True)[0]


@pytest.mark.parametrize("shape", [(200_000, 3), (1024, 256), (8, 1, 160_000), (1024, 1024, 3)])
def test_awkward_shapes_spread_over_the_card(card, shape):
    plan = plan_of(torch.empty(shape))
    # A block of a few steps is over sooner than blocks could pass each other their totals.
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


# With one resident block, waiting for a block that has not started would never end.
SCHEDULES = [(1, "random"), (2, "newest_first"), (3, "oldest_first"), (40, "newest_first")]


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize(
    ("shape", "ghost_batch_size"),
    [
        ((70_000, 3), None),
        ((700, 40), None),
        ((3, 2, 9001), None),
        ((20, 300), None),
        ((9000, 8), 4000),
    ],
)
def test_every_schedule_finishes_with_the_same_bits(card, shape, ghost_batch_size, momentum):
    layer = bn_ext.BatchNorm1d(shape[1], momentum=momentum, ghost_batch_size=ghost_batch_size)
    job = randomized(layer), *torch.randn(2, *shape) + 9
    expected = step_bits(*job)
    for seed, (resident_blocks, order) in enumerate(SCHEDULES):
        card.pose(seed=seed + 2)
        _kernels.module.set_schedule(resident_blocks, getattr(_kernels.module.Order, order))
        with on_kernels(2):
            assert_identical(step_bits(*job), expected)
