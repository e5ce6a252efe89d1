"""Jagged nested tensors give what their padded form gives under a mask."""

import copy

import pytest
import torch

import bn_ext
from tests.support.parity import assert_same_gradients, assert_same_state, randomized
from tests.support.targets import on_kernels

LENGTHS = [5, 2, 0, 7, 3]


def jagged(padded, offsets=None, narrowed=False):
    lengths = torch.tensor(LENGTHS, device=padded.device)
    if narrowed:
        starts = torch.arange(len(lengths) + 1, device=padded.device) * padded.shape[1]
        return torch.nested.nested_tensor_from_jagged(padded.flatten(0, 1), starts, lengths)
    rows = torch.cat([each[:length] for each, length in zip(padded, LENGTHS, strict=True)])
    offsets = (
        torch.tensor([0, *LENGTHS], device=padded.device).cumsum(0) if offsets is None else offsets
    )
    return torch.nested.nested_tensor_from_jagged(rows, offsets)


def check(path, run=lambda layer: layer, narrowed=False, extras=(), **options):
    ours = randomized(bn_ext.BatchNorm1d(6, channel_dim=-1, device=path.device, **options))
    dense, leaves = copy.deepcopy(ours), [path.randn(5, 7, 6, requires_grad=True) for _ in "ab"]
    valid = torch.arange(7, device=path.device) < torch.tensor(LENGTHS, device=path.device)[:, None]
    given = {"residual": leaves[1], "mask": path.randn(5, 7) > -1}
    given = {name: given[name] for name in extras}
    expected = dense(leaves[0], **given | {"mask": valid & given.get("mask", True)})
    expected.sin().sum().backward()
    gradients = [each.grad for each in leaves]
    for each in leaves:
        each.grad = None

    input = jagged(leaves[0], narrowed=narrowed)
    with on_kernels():
        output = run(ours)(
            input, **{name: jagged(each, input.offsets()) for name, each in given.items()}
        )
        output.values().sin().sum().backward()
    assert output.layout == torch.jagged and output.shape == input.shape
    assert output.offsets().data_ptr() == input.offsets().data_ptr()
    torch.testing.assert_close(output.values(), jagged(expected, narrowed=narrowed).values())
    torch.testing.assert_close([each.grad for each in leaves], gradients)
    assert_same_gradients(ours, dense)
    assert_same_state(ours, dense)


@pytest.mark.parametrize("narrowed", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"activation": "gelu"}, {"ghost_batch_size": 2}, {"renorm": (2, 1)}, {"frozen": True}],
    ids=str,
)
def test_options(path, options, narrowed):
    check(path, narrowed=narrowed, **options)


@pytest.mark.parametrize("options", [{}, {"ghost_batch_size": 3}], ids=str)
def test_a_residual_and_a_mask(path, options):
    check(path, extras=["residual", "mask"], activation="relu", **options)


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor", "bn_ext"])
def test_compiled(path, fresh_compiler, kernels_at_any_size, compiler):
    check(
        path,
        lambda layer: torch.compile(layer, backend=compiler, fullgraph=True),
        extras=["residual"],
    )


def test_transposed_for_a_layer_with_channels_first(path):
    def run(layer):
        layer.channel_dim = 1
        return lambda x: layer(x.transpose(1, 2)).transpose(1, 2)

    check(path, run)


def test_nothing_is_copied(path):
    input = jagged(path.randn(5, 7, 6)).requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None), on_kernels(1):
        bn_ext.BatchNorm1d(6, channel_dim=-1, device=path.device)(input)
    dense = [each for each in saved if not each.is_nested and each.dim() == 2]
    assert {each.data_ptr() for each in dense} == {input.values().data_ptr()}


def test_errors():
    input = jagged(torch.randn(5, 7, 6))
    with pytest.raises(ValueError, match="channel_dim=-1"):
        bn_ext.BatchNorm1d(6)(input)
    layer = bn_ext.BatchNorm1d(6, channel_dim=-1)
    with pytest.raises(ValueError, match="lengths of its own"):
        layer(input, lengths=LENGTHS)
    for residual in (torch.randn(5, 7, 6), jagged(torch.randn(5, 7, 6))):
        with pytest.raises(ValueError, match="residual must be jagged, with the input's own"):
            layer(input, residual=residual)
