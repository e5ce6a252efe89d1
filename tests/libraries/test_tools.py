"""Other libraries' tools do to a converted model what they do to the stock one."""

import copy
import importlib
import pickle
import subprocess
import sys
from pathlib import Path

import lightning
import pytest
import thop
import timm
import torch
import torch_pruning
from captum.attr import DeepLift, GuidedBackprop
from fairscale.nn.checkpoint import checkpoint_wrapper
from lightning.pytorch.plugins import TorchSyncBatchNorm
from mmengine.model import efficient_conv_bn_eval, revert_sync_batchnorm
from opacus import PrivacyEngine
from opacus.validators import ModuleValidator
from opacus.validators.errors import ShouldReplaceModuleError
from timm.layers import convert_sync_batchnorm
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer
from transformers import Wav2Vec2ConformerConfig, Wav2Vec2ConformerModel

import bn_ext
from tests.support.docs import snippets
from tests.support.parity import assert_same_gradients, assert_same_state, randomized
from tests.support.targets import on_kernels


def twins(norm=None, **arguments):
    layers = nn.Conv2d(3, 8, 1, bias=False), norm or nn.BatchNorm2d(8), nn.ReLU()
    stock = randomized(nn.Sequential(*layers))
    return bn_ext.convert(copy.deepcopy(stock), fuse_activation=True, **arguments), stock


def images():
    return torch.randn(6, 3, 4, 4)


def freeze(model):
    timm.utils.freeze(model)
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("sync", [False, True])
@pytest.mark.parametrize("kind", [nn.BatchNorm2d, nn.SyncBatchNorm])
@pytest.mark.parametrize("tool", [freeze, convert_sync_batchnorm, TorchSyncBatchNorm().apply])
def test_tools_that_rebuild_the_norms(tool, kind, sync, dtype):
    ours, stock = (each.to(dtype) for each in twins(kind(8), sync=sync))
    if dtype != torch.float32:
        with pytest.raises(ValueError, match=r"float32. Call bn_ext\.revert"):
            tool(ours)
        bn_ext.revert(ours)
    ours, stock = tool(ours), tool(stock)
    assert type(ours[1]) is type(stock[1])
    input = images().to(dtype)
    output = ours(input)
    assert output.min() == 0 and torch.equal(output, stock(input))
    assert_same_state(ours, stock)


def test_freezing_our_own_sync_layer():
    model = freeze(nn.Sequential(bn_ext.SyncBatchNorm(3)))
    model(images())
    assert not model[0].running_mean.any()
    with pytest.raises(ValueError, match="for a 2d one"):
        freeze(bn_ext.convert(nn.Sequential(nn.BatchNorm1d(3)), sync=True))


@pytest.mark.parametrize("tool", [freeze, convert_sync_batchnorm, ModuleValidator.fix])
def test_no_tool_drops_an_option(tool):
    with pytest.raises(ValueError, match=r"would drop .*silu"):
        tool(twins(activation="silu")[0])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("method", [GuidedBackprop, DeepLift])
def test_captum(method):
    head = nn.Flatten(), nn.Linear(128, 2)
    input = images().requires_grad_()
    found = [
        method(nn.Sequential(each.eval(), *head)).attribute(input, target=1) for each in twins()
    ]
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("options", [{}, {"allow_single_element": True}], ids=str)
def test_fairscales_checkpoint_wrapper(options):
    ours, stock = twins(**options)
    wrapped = checkpoint_wrapper(ours)
    for _ in range(5):
        input = images().requires_grad_()
        with on_kernels():
            (wrapped(input) * wrapped(input + 1)).sum().backward()
        # Backward recomputes, and so updates, the later call first.
        (stock(input + 1) * stock(input)).sum().backward()
    assert ours[1].num_batches_tracked == 10
    assert_same_state(ours, stock)
    assert_same_gradients(ours, stock)


class Subclass(bn_ext.BatchNorm2d):
    pass


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("sync", [False, True])
@pytest.mark.parametrize("kind", [nn.BatchNorm2d, nn.SyncBatchNorm, Subclass])
def test_opacus_refuses_the_layers(kind, sync):
    ours, _ = twins(kind(8, track_running_stats=False), sync=sync)
    assert not ModuleValidator.is_valid(ours)
    with pytest.raises((ShouldReplaceModuleError, ValueError), match="BatchNorm cannot support"):
        PrivacyEngine().make_private(
            module=ours,
            optimizer=torch.optim.SGD(ours.parameters(), 0.1),
            data_loader=DataLoader(TensorDataset(images()), 2),
            noise_multiplier=1,
            max_grad_norm=1,
        )


@pytest.mark.parametrize("sync", [False, True])
def test_opacus_replaces_the_layers(sync):
    ours, stock = map(ModuleValidator.fix, twins(sync=sync))
    assert type(ours[1]) is nn.GroupNorm and ModuleValidator.is_valid(ours)
    input = images()
    assert torch.equal(ours(input), stock(input))


@pytest.mark.parametrize("first", ["bn_ext", "opacus"])
def test_either_package_may_be_imported_first(first):
    script = (
        f"import {first}, bn_ext; layer = bn_ext.BatchNorm1d(3, track_running_stats=False)\n"
        "from opacus.validators import ModuleValidator\n"
        "assert not ModuleValidator.is_valid(layer)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)


def test_converting_imports_none_of_these_libraries():
    script = (
        "import sys, torch, bn_ext\n"
        "model = bn_ext.convert(torch.nn.Sequential(torch.nn.BatchNorm1d(3)), sync=True)\n"
        "bn_ext.summary(model)\n"
        "assert not {'timm', 'torchvision', 'opacus', 'thop'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)


COUNTERS = {
    "thop": lambda model, input: thop.profile(model, (input,), verbose=False),
    "torch-pruning": torch_pruning.utils.count_ops_and_params,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", COUNTERS)
def test_counters_count_the_norm(name):
    (ours, stock), input = twins(), images()
    without = nn.Sequential(copy.deepcopy(stock[0]), nn.ReLU())
    counts = [COUNTERS[name](each, input) for each in (ours, stock, without)]
    assert counts[0] == counts[1] != counts[2]


def test_pruning_channels():
    pruned, input = [], images()
    for block in twins():
        model = nn.Sequential(block, nn.Conv2d(8, 2, 1)).eval()
        nn.init.ones_(model[1].weight), nn.init.ones_(model[1].bias)
        graph = torch_pruning.DependencyGraph().build_dependency(model, input)
        graph.get_pruning_group(block[0], torch_pruning.prune_conv_out_channels, [1, 4]).prune()
        assert block[1].num_features == 6
        pruned.append(model(input))
    torch.testing.assert_close(*pruned)


class Task(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return self.model(batch).sin().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.filterwarnings("ignore")
def test_lightning_trains_it_as_it_does_stock():
    (ours, stock), batches = twins(), [images() for _ in range(3)]
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    with on_kernels(6):
        for model in (ours, stock):
            trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet)
            trainer.fit(Task(model), DataLoader(batches, None))
    assert_same_state(ours, stock)


def test_lightnings_own_synchronization_is_named_as_the_cause():
    model, _ = twins(sync=True, activation="silu")
    with pytest.raises(ValueError, match=r"synchronized already.*sync_batchnorm=False"):
        TorchSyncBatchNorm().apply(model)


def test_the_snippets_in_the_docs():
    with on_kernels():
        exec("\n".join(snippets(Path(__file__).parents[2] / "docs/libraries.md")), {})


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_recipe_for_masks_under_checkpointing(reentrant, tmp_path, monkeypatch):
    (tmp_path / "recipe.py").write_text(
        snippets(Path(__file__).parents[2] / "docs/libraries.md")[0]
    )
    monkeypatch.syspath_prepend(tmp_path)
    recipe = importlib.import_module("recipe")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = Wav2Vec2ConformerConfig(**sizes, intermediate_size=64, conv_dim=(16,) * 7, layerdrop=0)
    plain = Wav2Vec2ConformerModel(config)
    recipe.mask_the_norms(plain)
    checkpointed = copy.deepcopy(plain)
    checkpointed.encoder.layers = pickle.loads(pickle.dumps(plain.encoder.layers))
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    frames, lengths = torch.randn(2, 2, 20, 32), torch.tensor([[20, 7], [11, 20]])
    for model in (plain, checkpointed):
        torch.manual_seed(1)
        calls = zip(
            frames.clone().requires_grad_(), torch.arange(20) < lengths[..., None], strict=True
        )
        outputs = [model.encoder(x.clone(), attention_mask=mask)[0] for x, mask in calls]
        (outputs[0] * outputs[1] * frames[0]).sum().backward()
    assert_same_gradients(checkpointed.encoder, plain.encoder)
    assert plain.encoder.eval()(frames[0])[0].isfinite().all()


def folded_by_mmengine(model):
    efficient_conv_bn_eval.turn_on_efficient_conv_bn_eval_for_single_model(model)
    return model


@pytest.mark.parametrize(
    ("tool", "kind"),
    [(revert_sync_batchnorm, nn.SyncBatchNorm), (folded_by_mmengine, nn.BatchNorm2d)],
)
def test_mmengine(tool, kind):
    (ours, stock), input = twins(kind(8)), images()
    torch.testing.assert_close(tool(ours.eval())(input), stock.eval()(input))
    activated, half = (
        twins(kind(8), activation="silu")[0].eval(),
        twins(kind(8))[0].bfloat16().eval(),
    )
    for model, x, error in (
        (activated, input, "would drop .*silu"),
        (half, input.bfloat16(), r"bn_ext\.revert"),
    ):
        expected = model(x)
        with pytest.raises(ValueError, match=error):
            tool(
                copy.deepcopy(model)[1] if tool is revert_sync_batchnorm else copy.deepcopy(model)
            )(x)
        # Inside a model it catches the error, logs it, and keeps the layer.
        if tool is revert_sync_batchnorm:
            assert torch.equal(tool(model)(x), expected)


@pytest.mark.filterwarnings("ignore")
def test_lightnings_weight_averaging_may_not_wipe_a_frozen_layer():
    def fit(model):
        averaging = lightning.pytorch.callbacks.StochasticWeightAveraging(0.01, 1, 1)
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, callbacks=averaging, **quiet)
        trainer.fit(Task(model), DataLoader(batches, None))

    (ours, stock), batches = twins(), [images() for _ in range(2)]
    fit(ours), fit(stock)
    assert_same_state(ours, stock)
    with pytest.raises(ValueError, match=r"would drop .*frozen"):
        fit(bn_ext.convert(ours, frozen=True))
    assert_same_state(ours, stock)


@pytest.mark.filterwarnings("ignore")
def test_quantization_aware_training_makes_the_same_model():
    input, graphs = images(), []
    for model in twins():
        config = x86_inductor_quantizer.get_default_x86_inductor_quantization_config(is_qat=True)
        quantizer = x86_inductor_quantizer.X86InductorQuantizer().set_global(config)
        prepared = prepare_qat_pt2e(torch.export.export(model, (input,)).module(), quantizer)
        graphs.append([node.target for node in prepared.graph.nodes])
    assert graphs[0] == graphs[1]
