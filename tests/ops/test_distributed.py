"""SyncBatchNorm, DDP and FSDP on real gloo ranks. Each `on_rank` function runs in every rank."""

import contextlib
import copy
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    MixedPrecision,
    MixedPrecisionPolicy,
    fully_shard,
)
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import bn_ext
from bn_ext import _collectives
from bn_ext._reference import synchronized
from tests.support import oracle
from tests.support.checkpoints import gradients, selectively
from tests.support.parity import (
    DTYPES,
    assert_identical,
    assert_same_gradients,
    assert_same_state,
    in_plain_torch,
    randomized,
)
from tests.support.ranks import Ranks
from tests.support.targets import on_kernels

pytestmark = pytest.mark.xdist_group("ranks")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    groups = {size: Ranks(size, tmp_path_factory) for size in (1, 2, 4)}
    yield groups
    for group in groups.values():
        group.stop()


def is_collective(event):
    return event.name.startswith("c10d::")


def nested_collectives(event):
    """Under a dispatch mode, one call shows again inside itself."""
    return 0 if event is None else is_collective(event) + nested_collectives(event.cpu_parent)


@contextlib.contextmanager
def collectives(expected):
    """Counts them as they are issued. The profiler may miss an event on a thread of gloo."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield (count := [])
    count.append(
        sum(nested_collectives(event) == 1 and is_collective(event) for event in profile.events())
    )
    assert expected in (None, *count)


def on_rank_joined(rank, target, rows, tail, dtypes, options, members=None, diverts=False):
    dtype, parameter_dtype = DTYPES[dtypes]
    options, group = dict(options), None
    if members is not None:
        group, _ = dist.new_subgroups_by_enumeration(members)
        own = next(each for each in members if rank in each)
        torch.manual_seed(own[0])
        rank = own.index(rank)
    masked, offset = options.pop("masked", False), options.pop("offset", 1)
    channel_dim = options.get("channel_dim", 1)
    input, residual, gradient = torch.randn(3, sum(rows), *tail, dtype=dtype)
    input = input + offset
    mask = torch.rand(input.movedim(channel_dim, -1).shape[:-1]) < 0.7 if masked else None
    channels = input.shape[channel_dim]
    layer = bn_ext.SyncBatchNorm(channels, dtype=parameter_dtype, **options)
    expected = oracle.Oracle(randomized(layer))
    exact = [each.double().requires_grad_() for each in (input.clone(), residual.clone())]
    exact_output = expected(exact[0], mask, exact[1])
    exact_output.backward(gradient.double())

    def share(tensor):
        return tensor.detach().split(rows)[rank]

    layer.to(target.device).process_group = group
    ours = [share(each).to(target.device).requires_grad_() for each in (input, residual)]
    own_mask = share(mask).to(target.device) if masked else None
    # The first rank's call may go through plain torch, and the others count FLOPs.
    diverted = diverts and rank == 0
    with contextlib.nullcontext() if diverted else on_kernels(4):
        with (
            collectives(1),
            FlopCounterMode(display=False) if diverts else contextlib.nullcontext(),
        ):
            run = in_plain_torch(layer) if diverted else layer
            output = run(ours[0], mask=own_mask, residual=ours[1])
        with collectives(1):
            output.backward(share(gradient).to(target.device))
    oracle.assert_output(output, share(exact_output))
    for mine, whole in zip(ours, exact, strict=True):
        oracle.assert_within(
            mine.grad, share(whole.grad), 1e-4 * whole.grad.abs().max(), "gradient"
        )
    for mine, whole in zip(layer.parameters(), expected.layer.parameters(), strict=True):
        dist.all_reduce(mine.grad, group=group)
        oracle.assert_gradient(mine.grad, whole.grad)
    oracle.assert_buffers(layer, expected.layer)
    states = [None] * len(rows)
    dist.all_gather_object(states, layer.cpu().state_dict(), group=group)
    (torch.testing.assert_close if diverts else assert_identical)(states, states[:1] * len(rows))


@pytest.mark.parametrize("rows", [(40, 40), (1, 1), (0, 300), (7, 0, 1, 90)], ids=str)
@pytest.mark.parametrize(
    ("tail", "dtypes", "options"),
    [
        ((37,), "float64", {}),
        ((3, 150), "float32", {"offset": 1e4, "momentum": 1.0}),
        ((4, 3, 5), "bfloat16-mixed", {"momentum": None}),
        ((2, 2, 2, 2, 3), "float32", {"affine": False, "track_running_stats": False}),
        ((5, 9), "float32", {"renorm": (1.5, 0.5), "activation": "elu"}),
        ((5, 30), "float32", {"masked": True, "activation": "silu"}),
        ((30, 5), "float16-mixed", {"masked": True, "activation": "gelu", "channel_dim": -1}),
    ],
    ids=str,
)
def test_the_result_is_that_of_the_joined_batch(ranks, path, rows, tail, dtypes, options):
    for diverts in (False, True):
        ranks[len(rows)].run(on_rank_joined, path, rows, tail, dtypes, options, None, diverts)


def test_subgroups(ranks, path):
    ranks[4].run(on_rank_joined, path, (9, 4), (5,), "float32", {}, [[0, 2], [1, 3]])


def on_rank_alone(rank, target, training, options):
    local = randomized(bn_ext.BatchNorm1d(4, **options)).to(target.device).train(training)
    layer = bn_ext.convert(copy.deepcopy(local), sync=True)
    input = target.randn(9, 4) + rank
    with collectives(0), on_kernels(2):
        output = layer(input)
        output.sum().backward()
    assert_identical(output, local(input))


def test_when_no_collective_is_needed(ranks, path):
    on_rank_alone(0, path, True, {})
    ranks[1].run(on_rank_alone, path, True, {})
    ranks[2].run(on_rank_alone, path, False, {})
    ranks[2].run(on_rank_alone, path, False, {"track_running_stats": False})
    ranks[2].run(on_rank_alone, path, True, {"frozen": True})


class Checkpointed(nn.Module):
    def __init__(self, inner, reentrant):
        super().__init__()
        self.inner, self.reentrant = inner, reentrant

    def forward(self, x):
        return checkpoint(self.inner, x.requires_grad_(), use_reentrant=self.reentrant)


def sharded(model, device):
    fully_shard(model, mesh=DeviceMesh(device, [0, 1]))
    return model


WRAPPERS = {
    "ddp": lambda model, _: DistributedDataParallel(model),
    "ddp-checkpoint": lambda model, _: DistributedDataParallel(Checkpointed(model, False)),
    "ddp-reentrant": lambda model, _: DistributedDataParallel(Checkpointed(model, True)),
    "ddp-compiled": lambda model, _: torch.compile(
        DistributedDataParallel(model), backend="aot_eager"
    ),
    "ddp-backend": lambda model, _: torch.compile(DistributedDataParallel(model), backend="bn_ext"),
    "fsdp": sharded,
    "fsdp1": lambda model, device: FullyShardedDataParallel(
        model, device_id=torch.device(device, 0) if device == "cuda" else torch.device(device)
    ),
}


def on_rank_trains(rank, target, wrapper, sync):
    stock = nn.Sequential(
        nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 2)
    )
    stock = randomized(stock).to(target.device)
    model = bn_ext.convert(copy.deepcopy(stock), sync=sync)
    ours = WRAPPERS[wrapper](model, target.device)
    theirs = stock if sync else WRAPPERS[wrapper.split("-")[0]](stock, target.device)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (ours, theirs)]
    for batch in target.randn(3, 20, 4):
        own = batch.chunk(2)[rank]
        # The compiler gets a small norm as PyTorch's operators.
        with on_kernels(0 if wrapper == "ddp-compiled" and not sync else None):
            output = ours(own.clone())
            output.square().mean().backward()
        expected = theirs(batch if sync else own)
        expected.square().mean().backward()
        torch.testing.assert_close(output, expected.chunk(2)[rank] if sync else expected)
        torch.testing.assert_close(list(model.buffers()), list(stock.buffers()))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("sync", [False, True])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_training_in_parallel(ranks, path, wrapper, sync):
    if path.device == "cuda" and "fsdp" in wrapper:
        pytest.skip("sharding CUDA tensors needs NCCL, and so a GPU for each rank")
    ranks[2].run(on_rank_trains, path, wrapper, sync)


def on_rank_penalizes(rank, target):
    stock = randomized(nn.BatchNorm1d(3)).to(target.device, torch.float64)
    ours = bn_ext.convert(copy.deepcopy(stock), sync=True)
    batch = target.randn(10, 3, dtype=torch.float64)
    inputs = [batch.chunk(2)[rank].clone().requires_grad_(), batch.requires_grad_()]
    for layer, input in zip((ours, stock), inputs, strict=True):
        (slope,) = torch.autograd.grad(layer(input).sin().sum(), input, create_graph=True)
        slope.square().sum().backward()
    for parameter in ours.parameters():
        dist.all_reduce(parameter.grad)
    torch.testing.assert_close(inputs[0].grad, batch.grad.chunk(2)[rank])
    assert_same_gradients(ours, stock)
    assert_same_state(ours, stock)


def test_double_backward(ranks, path):
    ranks[2].run(on_rank_penalizes, path)


def on_rank_holds_dtensors(rank, target):
    stock = randomized(nn.BatchNorm1d(4)).to(target.device)
    mesh = DeviceMesh(target.device, [0, 1])
    ours = distribute_module(bn_ext.convert(copy.deepcopy(stock)), mesh)
    input = target.randn(10, 4)
    output = ours(distribute_tensor(input, mesh, [Replicate()]))
    torch.testing.assert_close(output.full_tensor(), stock(input))
    torch.testing.assert_close(ours.running_var.full_tensor(), stock.running_var)


@pytest.mark.skipif(torch.__version__ < "2.16", reason="stock has no sharding rule for it")
def test_dtensor(ranks, path):
    ranks[2].run(on_rank_holds_dtensors, path)


def on_rank_outlives(rank, target):
    layer = bn_ext.SyncBatchNorm(4, device=target.device)
    layer(target.randn(9, 4))
    before = copy.deepcopy(layer.state_dict())
    dist.barrier()
    if rank == 1:
        os._exit(1)
    with pytest.raises(RuntimeError, match="gloo"):
        layer(target.randn(9, 4))
    assert_identical(layer.state_dict(), before)


def test_a_dead_rank_leaves_the_statistics_as_they_were(ranks, path):
    ranks[2].run(on_rank_outlives, path, dying=[1])


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), bn_ext.BatchNorm1d(4, activation="relu")

    def forward(self, x):
        y = self.linear(x)
        return self.norm(y, residual=y)


def on_rank_mixes_precision(rank, target, version):
    model = randomized(Residual())
    exact = copy.deepcopy(model)
    if version == 2:
        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
        ours = fully_shard(model, mesh=DeviceMesh("cpu", [0, 1]), mp_policy=policy)
    else:
        ours = FullyShardedDataParallel(
            model,
            device_id=torch.device("cpu"),
            mixed_precision=MixedPrecision(param_dtype=torch.bfloat16),
            auto_wrap_policy=ModuleWrapPolicy([nn.Embedding]),
        )
    input = torch.randn(20, 4)
    with on_kernels(2):
        output = ours(input)
        output.sum().backward()
    assert output.dtype == torch.bfloat16
    torch.testing.assert_close(output.float(), exact(input), rtol=0.05, atol=0.05)
    torch.testing.assert_close(list(model.buffers()), list(exact.buffers()), rtol=0.01, atol=0.01)


@pytest.mark.parametrize("version", [1, 2])
def test_fsdp_in_mixed_precision(ranks, cpu, version):
    ranks[2].run(on_rank_mixes_precision, cpu, version)


def on_rank_checkpoints_selectively(rank, target):
    layer = randomized(bn_ext.SyncBatchNorm(8, device=target.device))
    twin, input = copy.deepcopy(layer), target.randn(2, 16, 8)[rank]
    for policy in ("mul", "everything"):
        with on_kernels():
            found = gradients(
                selectively(lambda x: (x + 0.5 * layer(x)).tanh(), policy), layer, input
            )
        assert_identical(found, gradients(lambda x: (x + 0.5 * twin(x)).tanh(), twin, input))
        assert_identical(layer.state_dict(), twin.state_dict())


def test_selective_checkpointing(ranks, path):
    ranks[2].run(on_rank_checkpoints_selectively, path)


def sharded_by_layer(model, device):
    for layer in (model[1], model[3], model):
        fully_shard(layer, mesh=DeviceMesh(device, [0, 1]))
    return model


def on_rank_saves_memory(rank, target, wrapper):
    model = randomized(
        nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 2))
    )
    model, input = bn_ext.convert(model, sync=True), torch.randn(2, 10, 4)[rank]
    wrap, found = WRAPPERS.get(wrapper, sharded_by_layer), []
    for context, calls in ((bn_ext.save_memory, 5), (contextlib.nullcontext, 4)):
        wrapped = wrap(copy.deepcopy(model), "cpu")
        with on_kernels(calls), collectives(None) as count:
            with context():
                loss = wrapped(input).sin().sum()
            loss.backward()
        gradients = [each.grad for each in wrapped.parameters()]
        local = [each.to_local() if hasattr(each, "to_local") else each for each in gradients]
        found.append([local, list(wrapped.buffers()), count])
    assert_identical(*found)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp", "fsdp1", "fsdp by layer"])
def test_save_memory(ranks, cpu, wrapper):
    ranks[2].run(on_rank_saves_memory, cpu, wrapper)


def on_rank_compiles(rank, target, compiler, compiling_ranks, options):
    torch.compiler.reset()
    layers = nn.Linear(4, 6, bias=False), bn_ext.SyncBatchNorm(6, **options), nn.ReLU()
    eager = randomized(nn.Sequential(*layers, bn_ext.SyncBatchNorm(6), nn.Tanh())).to(target.device)
    model = copy.deepcopy(eager)
    head, tail = model[:3], model[3:]

    def run(x):
        return tail(checkpoint(head, x, use_reentrant=False) if options else head(x))

    if rank in compiling_ranks:
        run = torch.compile(run, backend=compiler, fullgraph=True, dynamic=True)
    for rows in (9, 12):
        input = target.randn(2, 20, 4)[rank, : rows + rank].clone()
        with on_kernels():
            output = run(input)
            output.square().sum().backward()
        expected = eager(input)
        expected.square().sum().backward()
        torch.testing.assert_close(output, expected)
        assert_same_gradients(model, eager)
        assert_same_state(model, eager)


@pytest.mark.parametrize(
    ("compiler", "compiling_ranks", "options"),
    [
        ("aot_eager", [0, 1], {}),
        ("aot_eager", [1], {}),
        ("aot_eager", [0, 1], {"renorm": (2, 1)}),
        ("inductor", [0, 1], {}),
        ("bn_ext", [0, 1], {}),
    ],
    ids=str,
)
def test_it_stays_inside_a_compiled_graph(ranks, path, compiler, compiling_ranks, options):
    ranks[2].run(on_rank_compiles, path, compiler, compiling_ranks, options)


def on_rank_joins(rank, target, compiled):
    torch.compiler.reset()
    model = DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), bn_ext.SyncBatchNorm(4)))
    run = torch.compile(model, backend="aot_eager") if compiled else model

    def train(**options):
        with model.join(**options):
            for _ in range(2 + rank):
                run(torch.randn(9, 4)).sum().backward()

    with pytest.raises(RuntimeError, match="exhausted"):
        train(throw_on_early_termination=True)
    assert model.module[1].num_batches_tracked == 2
    with pytest.raises(RuntimeError, match=r"join\(throw_on_early_termination=True\)"):
        train()


@pytest.mark.parametrize("compiled", [False, True])
def test_join_raises_at_once_with_a_remedy_that_works(ranks, cpu, compiled):
    ranks[2].run(on_rank_joins, cpu, compiled)


def on_rank_shards_a_dtensor(rank, target):
    mesh, input, found = DeviceMesh("cpu", [0, 1]), torch.randn(10, 4, 3), []
    for prepare in (bn_ext.convert, lambda layer: layer):
        layer = distribute_module(prepare(nn.BatchNorm1d(4)), mesh)
        layer.num_batches_tracked = torch.tensor(0)
        sharded = distribute_tensor(input, mesh, [Shard(0)])
        with CommDebugMode() as communication:
            output = layer(sharded)
        results = output.full_tensor(), layer.running_var.full_tensor(), layer.num_batches_tracked
        found.append((results, communication.get_total_counts()))
    assert_identical(*found)


@pytest.mark.skipif(torch.__version__ < "2.16", reason="stock has no sharding rule for it")
def test_a_dtensor_takes_stocks_collectives(ranks, best_cpu):
    ranks[2].run(on_rank_shards_a_dtensor, best_cpu)


class Tagged(torch.Tensor):
    pass


def on_rank_passes_a_subclass(rank, target):
    input, gradient = target.randn(2, 8, 3, 4)
    stock, ours = nn.BatchNorm1d(3).to(target.device), bn_ext.SyncBatchNorm(3).to(target.device)
    expected = stock(whole := input.clone().requires_grad_())
    expected.backward(gradient)
    own = input.chunk(2)[rank].clone().requires_grad_()
    with on_kernels():
        output = ours(own.as_subclass(Tagged))
        output.backward(gradient.chunk(2)[rank])
    assert type(output) is Tagged
    torch.testing.assert_close(output.as_subclass(torch.Tensor), expected.chunk(2)[rank])
    torch.testing.assert_close(own.grad, whole.grad.chunk(2)[rank])
    assert_same_state(ours, stock)


def test_a_tensor_subclass(ranks, path):
    ranks[2].run(on_rank_passes_a_subclass, path)


def on_rank_pools(rank, target):
    stock, values = nn.BatchNorm1d(4).to(target.device), target.randn(13, 4) * 2 + 5
    model = nn.ModuleList([bn_ext.BatchNorm1d(4), bn_ext.SyncBatchNorm(4)]).to(target.device)
    gather = mock.Mock(side_effect=synchronized.gather)
    with (
        mock.patch.object(synchronized, "gather", gather),
        bn_ext.pool_statistics(model, process_group=dist.group.WORLD),
    ):
        for batch in values.split([2, 3, 6, 2])[rank::2]:
            for layer in model:
                layer(batch)
    assert gather.call_count == 1
    stock(values)
    for layer in model:
        assert_same_state(layer, stock)


def test_ranks_pool_their_statistics_in_one_collective(ranks, path):
    ranks[2].run(on_rank_pools, path)


def on_rank_drops(rank, target):
    layer = bn_ext.SyncBatchNorm(40, activation="relu", dropout=0.25, device=target.device)
    input, found = target.randn(2, 50, 40)[rank].requires_grad_(), []
    with on_kernels():
        kept = (output := layer(input)) != 0
        layer.dropout = 0
        for each in (output, layer(input) * kept / 0.75):
            found.append((each, torch.autograd.grad(each.sin().sum(), input)))
    torch.testing.assert_close(*found)
    assert 0.3 < kept.float().mean() < 0.45


def test_dropout(ranks, path):
    ranks[2].run(on_rank_drops, path)


def on_rank_shards_a_norm_by_itself(rank, target):
    mesh = DeviceMesh("cpu", [0])
    for converts in (True, False):
        torch.compiler.reset()
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU())
        fully_shard((bn_ext.convert(model) if converts else model)[1], mesh=mesh)
        run = torch.compile(lambda x, model=model: model(x.sin()), backend="bn_ext")
        with on_kernels(2) if converts else pytest.warns(UserWarning, match="before fully_shard"):
            run(torch.randn(8, 4)).sum().backward()


def test_the_backend_names_a_norm_that_fsdp2_hides(tmp_path_factory, best_cpu):
    rank = Ranks(1, tmp_path_factory)
    rank.run(on_rank_shards_a_norm_by_itself, best_cpu)
    rank.stop()


def on_rank_asks_about_gloo(rank, target):
    assert _collectives.can_run_in_graph(dist.group.WORLD, torch.device("cpu"))
    assert not _collectives.can_run_in_graph(dist.group.WORLD, torch.device("cuda", 0))
    layer, input = bn_ext.SyncBatchNorm(4), torch.randn(9, 4)
    with (
        mock.patch.object(_collectives, "can_run_in_graph", lambda *_: False),
        mock.patch.object(_collectives, "gather_in_graph", None),
    ):
        torch.compiler.reset()
        torch.testing.assert_close(torch.compile(layer, backend="aot_eager")(input), layer(input))
    torch.compiler.reset()


def test_gloo_keeps_cuda_collectives_out_of_the_graph(ranks, best_cpu):
    ranks[2].run(on_rank_asks_about_gloo, best_cpu)
