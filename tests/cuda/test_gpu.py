"""What only a real GPU can show."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import bn_ext
from bn_ext import _collectives, _kernels
from tests.support import oracle
from tests.support.parity import assert_identical, check_step, randomized, step_bits
from tests.support.targets import on_kernels

# One block a strip, shared strips, joined rows, planes, ragged runs, and waves.
SHAPES = [(32, 256), (4096, 400), (200_000, 3), (8, 1, 160_000), (16, 256, 418), (200_000, 64)]


def job(gpu, shape, **options):
    return randomized(bn_ext.BatchNorm1d(shape[1], device="cuda", **options)), *gpu.randn(2, *shape)


def test_the_probe_finds_no_obstacle(gpu):
    assert _kernels.module.cuda_obstacle(torch.cuda.current_device()) is None


@pytest.mark.parametrize("dtypes", ["float32", "bfloat16-mixed"])
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
@pytest.mark.parametrize("shape", [(16, 64, 56, 56), (32, 256, 14, 14), (32, 512, 7, 7)])
def test_images_with_relu_and_a_residual(gpu, shape, layout, dtypes):
    check_step(gpu, shape, dtypes, layout=layout, activation="relu", residual=True)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_step_passes_a_long_kernel(gpu, shape):
    arguments = job(gpu, shape)
    expected = step_bits(*arguments)
    other = torch.cuda.Stream()
    with torch.cuda.stream(other):
        torch.cuda._sleep(1_000_000_000)
    with on_kernels(2):
        found = step_bits(*arguments)
    torch.cuda.current_stream().synchronize()
    assert not other.query()
    assert_identical(found, expected)
    other.synchronize()


@pytest.mark.parametrize("dtypes", ["float32", "bfloat16-mixed"])
@pytest.mark.parametrize("shape", [*SHAPES, (1024, 1024, 3), (256, 8192), (450_000, 32)])
def test_full_size_shapes(gpu, shape, dtypes):
    check_step(gpu, shape, dtypes, momentum=None)


@pytest.mark.parametrize("shape", SHAPES)
def test_many_repeats_give_the_same_bits(gpu, shape):
    arguments = job(gpu, shape, momentum=None)
    first = step_bits(*arguments)
    differs = torch.zeros((), dtype=torch.bool, device="cuda")
    with on_kernels():
        for _ in range(500):
            for again, expected in zip(step_bits(*arguments), first, strict=True):
                differs |= (again != expected).any()
    assert not differs


@pytest.mark.parametrize("shape", SHAPES)
def test_the_current_stream_is_used_and_never_waited_for(gpu, shape):
    layer, input, gradient = job(gpu, shape, momentum=None)
    expected = step_bits(layer, input, gradient)
    late, stream = torch.zeros_like(input), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        # This stream's share of the allocator's cache must be there before the timing matters.
        step_bits(layer, input, gradient)
        torch.cuda.synchronize()
        torch.cuda._sleep(1_000_000_000)
        late.copy_(input)
        with on_kernels(2):
            found = step_bits(layer, late, gradient)
        assert not stream.query()
    stream.synchronize()
    assert_identical(found, expected)


@pytest.mark.parametrize("shape", SHAPES)
def test_several_streams_at_once(gpu, shape):
    arguments = job(gpu, shape, momentum=None)
    expected = step_bits(*arguments)
    torch.cuda.synchronize()
    found = []
    for stream in [torch.cuda.Stream() for _ in range(4)]:
        with torch.cuda.stream(stream), on_kernels(6):
            # The streams are held up, so that their steps start together.
            torch.cuda._sleep(100_000_000)
            found += [step_bits(*arguments) for _ in range(3)]
    torch.cuda.synchronize()
    assert_identical(found, [expected] * len(found))


@pytest.mark.parametrize("options", [{}, {"momentum": None}, {"ghost_batch_size": 4096}], ids=str)
@pytest.mark.parametrize("shape", SHAPES)
def test_graph_capture(gpu, shape, options):
    layer, input, gradient = job(gpu, shape, **options)
    eager = copy.deepcopy(layer)
    step_bits(layer, input, gradient)

    def step(own, x):
        output = own(x.requires_grad_())
        return [output.detach(), *torch.autograd.grad(output, [x, own.weight], gradient)]

    graph = torch.cuda.CUDAGraph()
    with on_kernels(2), torch.cuda.graph(graph):
        captured = step(layer, input)
    for _ in range(3):
        input.detach().normal_()
        graph.replay()
        assert_identical(captured, step(eager, input.detach()))
        assert_identical(layer.state_dict(), eager.state_dict())


@pytest.mark.parametrize("shape", [(2**25 + 64, 64), (64, 4, 2**23 + 64)])
def test_more_than_two_to_the_31_elements(gpu, shape):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GiB of free memory")
    # Copies of one piece have that piece's statistics.
    dim = shape.index(max(shape))
    piece, gradient = gpu.randn(2, *shape[:dim], 64, *shape[dim + 1 :], dtype=torch.bfloat16)
    repeats = [size // own for size, own in zip(shape, piece.shape, strict=True)]
    exact = nn.BatchNorm1d(shape[1]).double()
    expected = step_bits(exact, piece.cpu().double(), gradient.cpu().double())
    with on_kernels(2):
        layer = bn_ext.BatchNorm1d(shape[1], device="cuda")
        found = step_bits(layer, piece.repeat(repeats), gradient.repeat(repeats))
    for start in (0, shape[dim] - 64):
        oracle.assert_output(found[0].narrow(dim, start, 64), expected[0])
        oracle.assert_gradient(found[1].narrow(dim, start, 64), expected[1])


def test_the_tensors_device_rules(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    arguments = job(gpu, (4096, 400))
    expected = step_bits(*arguments)
    with on_kernels(2):
        found = step_bits(*(each.to("cuda:1") for each in arguments))
    assert torch.cuda.current_device() == 0
    torch.testing.assert_close(found, expected, check_device=False)


def test_mixed_devices_raise(gpu):
    layer = bn_ext.BatchNorm1d(4)
    with pytest.raises(RuntimeError, match="device"):
        layer(gpu.randn(9, 4))
    assert not layer.running_mean.any()


def test_one_rank_of_nccl(gpu, tmp_path):
    layer, input, gradient = job(gpu, (4096, 400))
    synchronized = bn_ext.convert(copy.deepcopy(layer), sync=True)
    dist.init_process_group("nccl", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        with (
            # A world of one would skip the collectives.
            mock.patch.object(_collectives, "active_group", return_value=dist.group.WORLD),
            torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
            on_kernels(4),
        ):
            found = step_bits(synchronized, input, gradient)
    finally:
        dist.destroy_process_group()
    assert sum(event.name.startswith("c10d::") for event in profile.events()) == 2
    torch.testing.assert_close(found, step_bits(layer, input, gradient))


@pytest.mark.parametrize("dtypes", ["float32", "float16-mixed"])
def test_small_cases_for_compute_sanitizer(gpu, dtypes):
    # Lean columns in bundles, lean ragged runs, and lean planes.
    for shape in [(140_000, 8), (9, 16, 49), (13, 3, 72)]:
        check_step(gpu, shape, dtypes, activation="relu", residual=True)
    check_step(gpu, (9000, 40), dtypes, momentum=None, ghost_batch_size=4000)
    for shape in [(20, 5), (3000, 33), (40, 6, 3), (3, 5, 1031)]:
        check_step(gpu, shape, dtypes, momentum=None)
        lengths = torch.randint(1, (*shape, 1)[2] + 1, shape[:1])
        check_step(
            gpu,
            shape,
            dtypes,
            layout="transposed",
            lengths=lengths,
            residual=True,
            activation="gelu",
        )
