"""Puts special tokens round texts: a family's, such as [CLS] and [SEP], or GPT's three markers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bertjax.config import ModelConfig
from bertjax.families import family_of
from bertjax.tokenizer.tokenizer import Tokenizer

MARKERS = ("<|start|>", "<|delimiter|>", "<|extract|>")
"""The tokens that fine-tuning adds to a GPT's vocabulary, to go before, between and after texts."""


class Marked(NamedTuple):
    """A sequence of tokens, with the positions that a head reads."""

    tokens: np.ndarray
    marks: np.ndarray
    """The positions to read."""
    labels: np.ndarray | None = None
    """A value, or a row of values, for each mark."""
    weights: np.ndarray | None = None
    """Each mark's weight in the loss. None is 1."""
    second: int | None = None
    """Where token type 1 begins."""


class FramedRows(NamedTuple):
    """A row for each sequence, with the special tokens in place and room left for the texts."""

    tokens_NL: np.ndarray
    text_NL: np.ndarray
    """Where the texts' tokens go."""
    second_NL: np.ndarray
    """Where the token type is 1."""
    real_NL: np.ndarray
    """False after the sequence's end."""


@dataclass(frozen=True)
class Frame:
    """The ids that go before, between and after texts. A model that reads bare text has none."""

    before: tuple[int, ...]
    between: tuple[int, ...]
    after: tuple[int, ...]
    typed: bool
    """Whether a second text has a token type of its own."""
    ends_last: bool
    """Whether only the last token sees the whole sequence."""
    filler: int
    """The id that stands for a text or a word that has no tokens."""

    def overhead(self, texts: int) -> int:
        """How many special tokens a sequence of so many texts has."""
        return len(self.before) + (texts - 1) * len(self.between) + len(self.after)

    def join(self, first: Sequence[int], second: Sequence[int] | None = None) -> Marked:
        """One sequence of a text or a pair, marked at the token that a pooled head reads."""
        start = [*self.before, *first] if second is None else [*self.before, *first, *self.between]
        tokens = np.array([*start, *(second or ()), *self.after] or [self.filler], np.int32)
        mark = np.array([len(tokens) - 1 if self.ends_last else 0])
        return Marked(
            tokens, mark, second=len(start) if self.typed and second is not None else None
        )

    def rows(self, lengths_N2: np.ndarray, width: int) -> FramedRows:
        """What `join` does, for many pairs at once. A second length of 0 is a lone text."""
        first_N, second_N = lengths_N2.T
        paired_N = second_N > 0
        sizes = (len(self.before), first_N, len(self.between) * paired_N, second_N, len(self.after))
        ends_N5 = np.cumsum(np.stack(np.broadcast_arrays(*sizes), axis=1), axis=1)
        # Each mask is true up to the end of its part.
        before_NL, first_NL, between_NL, second_NL, real_NL = (
            np.arange(width) < end_N[:, None] for end_N in ends_N5.T
        )
        tokens_NL = np.zeros(real_NL.shape, np.int32)
        tokens_NL[:, : len(self.before)] = self.before
        tokens_NL[between_NL & ~first_NL] = np.tile(self.between, paired_N.sum())
        tokens_NL[real_NL & ~second_NL] = np.tile(self.after, len(lengths_N2))
        text_NL = first_NL & ~before_NL | second_NL & ~between_NL
        return FramedRows(tokens_NL, text_NL, ~between_NL & paired_N[:, None], real_NL)


def plain_frame(model: ModelConfig, tokenizer: Tokenizer) -> Frame:
    """The frame of pretraining, embedding and scoring, in which a causal model reads bare text."""
    parts = _template_ids(model, tokenizer) if model.direction == "both" else None
    return _frame(model, tokenizer, parts)


def task_frame(model: ModelConfig, tokenizer: Tokenizer, markers: Sequence[int]) -> Frame:
    """The frame of a labelled task. `markers` has the ids of MARKERS, if fine-tuning added them."""
    parts: list[tuple[int, ...]] = [(index,) for index in markers]
    return _frame(model, tokenizer, parts or _template_ids(model, tokenizer))


def needs_markers(model: ModelConfig, tokenizer: Tokenizer) -> bool:
    """Whether the model has no special tokens of its own to frame a task's texts."""
    return _template_ids(model, tokenizer) is None


def _template_ids(model: ModelConfig, tokenizer: Tokenizer) -> list[tuple[int, ...]] | None:
    if model.direction != "both" and model.token_types < 2:
        return None
    template, specials = family_of(model).template, tokenizer.specials
    parts = [tuple(getattr(specials, role) for role in roles) for roles in template]
    return None if any(None in part for part in parts) else parts


def _frame(model: ModelConfig, tokenizer: Tokenizer, parts: list[tuple[int, ...]] | None) -> Frame:
    before, between, after = parts or [(), (), ()]
    filler = next((i for i in (tokenizer.specials.unk, tokenizer.separator) if i is not None), 0)
    return Frame(before, between, after, model.token_types > 1, model.direction == "left", filler)
