"""Checks for a process that has not imported bn_ext yet."""

import contextlib
import copy
import io
import pkgutil
import sys
import types

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode


class _Without:
    """Stands in for an object that lets no attribute be deleted."""

    def __init__(self, original, hidden):
        self.original, self.hidden = original, hidden

    def __getattr__(self, name):
        if name == self.hidden:
            raise AttributeError(name)
        return getattr(self.original, name)


@contextlib.contextmanager
def removed(name):
    """Only for the block, since torch's own code would have moved on to the new name."""
    module, _, path = name.partition(":")
    *owners, last = path.split(".")
    owner = pkgutil.resolve_name(f"{module}:{'.'.join(owners)}")
    with pytest.MonkeyPatch.context() as patch:
        if type(owner) is types.ModuleType or isinstance(owner, type) or not owners:
            patch.delattr(owner, last)
        else:
            holder = pkgutil.resolve_name(f"{module}:{'.'.join(owners[:-1])}")
            patch.setattr(holder, owners[-1], _Without(owner, last))
        yield


def _import_without(missing):
    assert "bn_ext" not in sys.modules
    with pytest.warns(UserWarning) as caught, contextlib.ExitStack() as stack:
        for name in missing:
            stack.enter_context(removed(name))
        import bn_ext
    lost = [feature for feature in bn_ext._torch.names.FEATURES if feature.missing]
    assert len(caught) == len(lost) and (len(lost) == 1 or len(missing) > 1)
    assert sorted(name for feature in lost for name in feature.missing) == sorted(missing)
    return bn_ext


def _assert_same_step(run, ours, stock, around=contextlib.nullcontext):
    input, found = torch.randn(12, 4, 5), []
    for function, model in ((run, ours), (stock, stock)):
        leaf = input.clone().requires_grad_()
        with around():
            output = function(leaf)
        gradients = torch.autograd.grad(output.sin().sum(), [leaf, *model.parameters()])
        found.append([output, gradients, list(model.buffers())])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def check_layers(missing, compilers=()):
    bn_ext = _import_without(missing)
    torch.manual_seed(0)
    stock = nn.Sequential(nn.BatchNorm1d(4), nn.ReLU(), nn.Conv1d(4, 2, 1))
    ours = bn_ext.convert(copy.deepcopy(stock), fuse_activation=True)
    with bn_ext.explain() as explanation:
        _assert_same_step(ours, ours, stock)
    if bn_ext._torch.names.KERNELS.missing:
        assert explanation.kernel_calls == 0 and "lacks" in explanation.fallbacks[0]
    else:
        assert explanation.kernel_calls == 2 and not explanation.fallbacks

    for around in (bn_ext.save_memory, lambda: FlopCounterMode(display=False)):
        _assert_same_step(ours, ours, stock, around)
    for compiler in compilers:
        _assert_same_step(torch.compile(ours, backend=compiler, fullgraph=True), ours, stock)
    for is_reentrant in (False, True):
        input = torch.randn(12, 4, 5, requires_grad=True)
        checkpoint(ours, input, use_reentrant=is_reentrant).sum().backward()
        stock(input)
        torch.testing.assert_close(ours.state_dict(), stock.state_dict())

    input = torch.randn(3, 4, 5)
    padded = bn_ext.BatchNorm1d(4)(input, lengths=[5, 5, 0])
    torch.testing.assert_close(padded[:2], nn.BatchNorm1d(4)(input[:2]))
    with pytest.raises((ValueError, RuntimeError), match="lengths"):
        ours[0](input, lengths=[5, 5, 6])
    models = ours.eval(), stock.eval()
    torch.testing.assert_close(*(torch.func.jacfwd(model)(input) for model in models))
    assert "bn_ext" not in str(torch.export.export(ours, (input,)).graph)
    with contextlib.redirect_stdout(io.StringIO()):
        assert "BatchNorm1d" in str(bn_ext.summary(ours.train()))


def check_inductor(name):
    import bn_ext

    stock = nn.Sequential(nn.BatchNorm1d(4), nn.ReLU())
    ours = bn_ext.convert(copy.deepcopy(stock))
    with removed(name), pytest.warns(UserWarning, match="fuses no neighbours") as caught:
        for _ in range(2):
            bn_ext._graph.record.can_record(torch.Tensor)
    assert len(caught) == 1
    _assert_same_step(torch.compile(ours, backend="aot_eager", fullgraph=True), ours, stock)
