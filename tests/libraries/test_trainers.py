"""The snippets of docs/trainers.md train on the kernels, in less memory, as stock does."""

import weakref
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import bn_ext
from tests.support.docs import snippets
from tests.support.targets import on_kernels

SHARED, *SNIPPETS = snippets(Path(__file__).parents[2] / "docs/trainers.md")
# Each trainer's two snippets: with `convert`, and with the backend.
TRAINERS = {"fit": SNIPPETS[:2], "train": SNIPPETS[2:]}

pytestmark = pytest.mark.usefixtures("fresh_compiler")


@pytest.fixture
def page(tmp_path, monkeypatch):
    """The page's names. Its snippets must leave no file behind."""
    monkeypatch.chdir(tmp_path)
    exec(SHARED, names := {"__name__": __name__})
    yield names
    assert not any(tmp_path.iterdir())


def run(snippet, page):
    torch.manual_seed(0)
    with on_kernels(), bn_ext.explain() as explanation:
        exec(snippet, page)
    # At least a forward and a backward for each of the two batches.
    assert explanation.kernel_calls >= 4
    return page["model"]


@pytest.mark.parametrize("function", TRAINERS)
def test_the_snippets_train_as_stock_does(function, page):
    converted, compiled = (run(each, page) for each in TRAINERS[function])
    assert type(converted.body[1]) is bn_ext.BatchNorm1d
    # So only the backend can have brought it to the kernels.
    assert type(compiled.body[1]) is nn.BatchNorm1d
    torch.manual_seed(0)
    stock = page["Net"]()
    untrained = stock.head.bias.clone()
    page[function](stock)
    assert stock.body[1].num_batches_tracked == 2 and not torch.equal(stock.head.bias, untrained)
    # Adam turns the rounding errors in a gradient that should be 0 into steps of its full rate.
    for model in (converted, compiled):
        found, expected = model.state_dict(), stock.state_dict()
        del found["body.0.bias"], expected["body.0.bias"]
        torch.testing.assert_close(found, expected)


def watch_for_kept_outputs(model):
    """A list that says, for each backward, whether the norm's output was still in memory."""
    storages, kept = [], []

    def note_input(_, inputs):
        # save_memory keeps a tensor whose storage it sees being handed out.
        with torch._C.DisableTorchFunction():
            storages.append(weakref.ref(inputs[0].untyped_storage()))

    def watch_loss(_, __, output):
        output["loss"].register_hook(lambda _: kept.append(storages[-1]() is not None))

    model.head.register_forward_pre_hook(note_input)
    model.register_forward_hook(watch_loss)
    return kept


@pytest.mark.parametrize("function", TRAINERS)
def test_the_snippets_save_memory(function, page):
    run(TRAINERS[function][0], page)
    kept = watch_for_kept_outputs(model := bn_ext.convert(page["Net"]()))
    page[function](model)
    assert kept == [False, False]


def test_a_block_around_lightnings_fit(page):
    run(TRAINERS["fit"][0], page)

    class Undecorated(page["Task"]):
        def training_step(self, batch):
            return self.model(**batch)["loss"]

    page["Task"] = Undecorated
    kept = watch_for_kept_outputs(model := bn_ext.convert(page["Net"]()))
    page["fit"](model)
    with bn_ext.save_memory():
        page["fit"](model)
    assert kept == [True, True, False, False]


def test_accelerate_refuses_the_backends_name(page):
    """Once this fails, the page can drop its way round."""
    arguments = transformers.TrainingArguments(".", torch_compile_backend="bn_ext")
    with pytest.raises(ValueError, match="'BN_EXT' is not a valid DynamoBackend"):
        transformers.Trainer(page["Net"](), arguments)
