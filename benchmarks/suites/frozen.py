"""Fine-tuning a detector's backbone: the contenders of `models`, and their memory."""

from collections.abc import Iterator

from tqdm import tqdm

import bn_ext
from benchmarks.harness.footprint import footprint_of
from benchmarks.harness.settings import Row, Settings
from benchmarks.harness.training import Task
from benchmarks.models.catalog import MODELS
from benchmarks.models.frozen import FROZEN_MODELS
from benchmarks.suites.models import compare


def run(settings: Settings) -> Iterator[Row]:
    for name in tqdm(settings.networks or FROZEN_MODELS, leave=False):
        task = Task(*MODELS[name](), settings)
        # A frozen class is only a product and a sum to the backend, until it is converted.
        row, trainers = compare(name, task, for_backend=bn_ext.convert(task.stock()))
        stock = footprint_of(trainers.pop("stock"))
        row["stock peak MB"] = stock.peak / 1e6
        for key, trainer in trainers.items():
            row[f"{key} peak / stock"] = footprint_of(trainer).peak / stock.peak
        yield row
