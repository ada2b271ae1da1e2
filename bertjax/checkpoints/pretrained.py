"""Trained weights behind one interface, whether from a run or from Hugging Face."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bertjax.checkpoints import steps
from bertjax.checkpoints.hf_weights import HfWeights
from bertjax.checkpoints.locate import locate
from bertjax.checkpoints.run_record import read_run_record
from bertjax.config import ModelConfig


@dataclass(frozen=True)
class Pretrained:
    model: ModelConfig
    heads: Callable[[Any], list[str]]
    """Given a tree of shapes, the names of the heads that there are weights for."""
    load: Callable[[Any], Any]
    """Fills a tree of shapes, or raises an error that names what is missing."""


def open_pretrained(name: str) -> Pretrained:
    path, is_run, wanted = locate(name)
    if not is_run:
        weights = HfWeights(path)
        return Pretrained(weights.model, weights.heads, weights.load)
    step = steps.pick_step(path, wanted)
    return Pretrained(
        read_run_record(path).config.model,
        lambda like: steps.saved_heads(path, step),
        lambda like: steps.restore(path, step, "params", like),
    )
