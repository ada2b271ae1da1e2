"""Puts texts between control tokens: BERT's [CLS] and [SEP], or GPT's three of its own."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bertjax.config import ModelConfig
from bertjax.data.marked import Marked
from bertjax.text.tokenizer import Tokenizer

MARKERS = ("<|start|>", "<|delimiter|>", "<|extract|>")


def reads_like_bert(model: ModelConfig, tokenizer: Tokenizer) -> bool:
    has_tokens = tokenizer.specials.cls is not None and tokenizer.specials.sep is not None
    return has_tokens and (model.direction == "both" or model.token_types > 1)


@dataclass(frozen=True)
class Frame:
    """It is empty for a GPT that was fine-tuned elsewhere, on bare text."""

    before: tuple[int, ...]
    between: tuple[int, ...]
    after: tuple[int, ...]
    typed: bool
    """Whether a second text has a token type of its own."""
    ends_last: bool
    """Whether only the last token sees the whole sequence."""
    filler: int
    """Stands for a text or a word that has no pieces."""

    def overhead(self, texts: int) -> int:
        return len(self.before) + (texts - 1) * len(self.between) + len(self.after)

    def join(self, first: Sequence[int], second: Sequence[int] | None = None) -> Marked:
        """One sequence, marked at the token that sums it up."""
        start = [*self.before, *first] if second is None else [*self.before, *first, *self.between]
        tokens = np.array([*start, *(second or ()), *self.after] or [self.filler], np.int32)
        mark = np.array([len(tokens) - 1 if self.ends_last else 0])
        return Marked(
            tokens, mark, second=len(start) if self.typed and second is not None else None
        )


def frame_for(model: ModelConfig, tokenizer: Tokenizer, markers: tuple[int, ...]) -> Frame:
    specials = tokenizer.specials
    ids = markers
    if not markers and reads_like_bert(model, tokenizer):
        ids = tuple(i for i in (specials.cls, specials.sep, specials.sep) if i is not None)
    filler = next((i for i in (specials.unk, tokenizer.separator) if i is not None), 0)
    return Frame(
        ids[:1], ids[1:2], ids[2:], model.token_types > 1, model.direction == "left", filler
    )


def cut_pair(first: list[int], second: list[int], room: int) -> tuple[list[int], list[int]]:
    """As if the longer lost its last token until both fit. On a tie, the second loses it."""
    kept = min(len(second), max(room // 2, room - len(first)))
    return first[: room - kept], second[:kept]
