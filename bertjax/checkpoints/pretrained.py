"""Trained weights behind one interface, whether from a run or from Hugging Face."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jax.sharding import Mesh

from bertjax.checkpoints.hf_weights import HfWeights
from bertjax.checkpoints.locate import Location, locate
from bertjax.checkpoints.run_record import read_run_record
from bertjax.config import ModelConfig
from bertjax.errors import UserError
from bertjax.kernels.backend import Backend
from bertjax.tasks.masked_lm import HEADS
from bertjax.tasks.task import Params, abstract_params
from bertjax.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Pretrained:
    model: ModelConfig
    heads: Callable[[Any], list[str]]
    """Given a tree of shapes, the names of the heads that there are weights for."""
    load: Callable[[Any], Any]
    """Fills a tree of shapes, or raises an error that names what is missing."""

    def load_stored(self, like: Params) -> Params:
        """The encoder, and those of `like`'s heads that there are weights for."""
        stored = self.heads(like)
        return self.load(like | {"heads": {k: v for k, v in like["heads"].items() if k in stored}})

    def load_all(self, mesh: Mesh) -> Params:
        """The encoder, and every stored head that bertjax knows."""
        heads = {name: head(self.model, Backend()) for name, head in HEADS.items()}
        return self.load_stored(abstract_params(self.model, heads, mesh))


def open_pretrained(model: str | Location) -> Pretrained:
    path, is_run, wanted = locate(model) if isinstance(model, str) else model
    if not is_run:
        weights = HfWeights(path)
        return Pretrained(weights.model, weights.heads, weights.load)

    from bertjax.checkpoints import steps  # Orbax takes seconds to import.

    step = steps.pick_step(path, wanted)
    return Pretrained(
        read_run_record(path).config.model,
        lambda like: steps.saved_heads(path, step),
        lambda like: steps.restore(path, step, "params", like),
    )


def check_vocabulary(rows: int, tokenizer: Tokenizer) -> None:
    if tokenizer.vocab_size > rows:
        raise UserError(
            f"The tokenizer has {tokenizer.vocab_size:,} pieces, but the model's embedding has "
            f"only {rows:,} rows (model.vocab_size). They do not belong together."
        )
