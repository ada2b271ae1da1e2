"""GPT's objective: predict the next token of the concatenated documents."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from bertjax.config import ModelConfig
from bertjax.data.batches import Batch
from bertjax.data.corpus import Corpus
from bertjax.data.examples import Draft, Picks, Sequences
from bertjax.data.hashing import Salt, below, fold
from bertjax.kernels.backend import Backend
from bertjax.tasks.task import Forward
from bertjax.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Windows:
    """The stream as a ring, cut at a new place each epoch. Every token is a target once."""

    corpus: Corpus
    length: int
    backwards: bool

    def __len__(self) -> int:
        return -(-len(self.corpus) // self.length)

    def draft(self, picks: Picks) -> Draft:
        starts = picks.index * self.length
        lengths = np.minimum(self.length, len(self.corpus) - starts)
        starts = starts + below(fold(picks.epoch_key, Salt.WINDOW), self.length)

        def fill(chosen: np.ndarray) -> Sequences:
            tokens = self.corpus.tokens(starts[chosen], lengths[chosen])
            shift = -1 if self.backwards else 1
            targets = self.corpus.tokens(starts[chosen] + shift, lengths[chosen])
            return Sequences(tokens, columns={"targets": targets})

        return Draft(lengths, fill)


@dataclass(frozen=True)
class CausalLM:
    backwards: bool = False
    """Predict the previous token, for a model that attends to the right."""

    loss_weights: ClassVar[Mapping[str, float]] = MappingProxyType({"lm_loss": 1.0})
    packs: ClassVar[bool] = False
    predicted_share: ClassVar[float] = 1.0
    least_documents: ClassVar[int] = 0

    def examples(self, corpus: Corpus, tokenizer: Tokenizer, length: int, cache: Path) -> Windows:
        return Windows(corpus, length, self.backwards)

    def heads(self, model: ModelConfig, backend: Backend) -> dict[str, nn.Module]:
        return {}

    def counts(self, batch: Batch) -> dict[str, Array]:
        return dict.fromkeys(["lm_loss", "lm_accuracy"], jnp.sum(batch.sequence_ids > 0))

    def sums(self, forward: Forward) -> dict[str, Array]:
        targets_RL, real_RL = forward.batch.columns["targets"], forward.batch.sequence_ids > 0
        likeliest_RL = forward.logits(forward.hidden_RLD).argmax(-1)
        return {
            "lm_loss": jnp.sum(forward.cross_entropy(forward.hidden_RLD, targets_RL) * real_RL),
            "lm_accuracy": jnp.sum((likeliest_RL == targets_RL) * real_RL),
        }

    def unigram_targets(self, batch: Batch) -> tuple[str, Any]:
        return "lm_loss", batch.columns["targets"][batch.sequence_ids > 0]
