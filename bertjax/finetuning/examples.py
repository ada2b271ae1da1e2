"""From a training set to the batches of a run."""

import collections

from jax.sharding import Mesh

from bertjax.config import TrainingConfig
from bertjax.data.batches import Batches
from bertjax.data.marked import MarkedExamples
from bertjax.data.order import Order
from bertjax.datasets.items import Dataset
from bertjax.errors import UserError
from bertjax.inference.predicting import count, encoded, report_long_texts
from bertjax.inference.row_lengths import PACKED_ROW
from bertjax.sharding.mesh import local_row_shards
from bertjax.tasks.labelled import LabelledTask
from bertjax.training.layout import layout_for


def training_examples(task: LabelledTask, train: Dataset) -> MarkedExamples:
    counts: collections.Counter[str] = collections.Counter()
    setting, examples = task.setting, []
    for item, one in encoded(task, train.items):
        count(counts, one)
        examples += task.examples(item, one)
    if not examples:
        raise UserError(f"{train.name} has no text to learn from.")
    report_long_texts(counts, "training examples", setting.spec.length)
    neighbour = -1 if setting.model.direction == "right" else 1
    return MarkedExamples(examples, neighbour if setting.spec.lm_weight else 0)


def training_order(examples: int, seed: int) -> Order:
    return Order([examples], [1.0], seed)


def training_batches(
    config: TrainingConfig, examples: MarkedExamples, length: int, mesh: Mesh
) -> Batches:
    multiple = PACKED_ROW if config.compute.pack else 8
    row = min(length, -(-int(examples.lengths.max()) // multiple) * multiple)
    layout = layout_for(config, mesh, row, config.steps, config.compute.pack)
    order = training_order(len(examples), config.seed)
    return Batches([examples], order, config.batch_size, layout, local_row_shards(mesh))
