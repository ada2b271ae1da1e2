"""The parts that a task of your own is made of. docs/own-task.md shows how."""

from bertjax.batching.examples import Marked
from bertjax.labelled.items import Item
from bertjax.tasks.labelled import Encoded, Head, LabelledTask, Setting
from bertjax.tasks.pretraining import CausalLM, MaskedLM
from bertjax.tasks.task import Forward

__all__ = [
    "CausalLM",
    "Encoded",
    "Forward",
    "Head",
    "Item",
    "LabelledTask",
    "Marked",
    "MaskedLM",
    "Setting",
]
