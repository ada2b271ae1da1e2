"""Tokenizes a user's texts, or checks their token ids, and adds the model's special tokens."""

import itertools
import numbers
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bertjax.errors import UserError
from bertjax.inference.network import Network
from bertjax.tokenizer.tokenizer import Encoding, Tokenizer
from bertjax.tokenizer.unknown_tokens import OTHER_MODEL, report_unknown_tokens

Input = str | Sequence[int]
"""A text, or its token ids."""

_TOKENIZED_TOGETHER = 64


class Tokenized(NamedTuple):
    number: int
    """The input's position, from 1."""
    text: str
    encoding: Encoding
    from_ids: bool = False
    """Whether it was given as ids. The encoding's words and offsets are then placeholders."""


def tokenized(network: Network, inputs: Iterable[Input]) -> Iterator[Tokenized]:
    """Yields each input's tokens, and at the end logs the share of unknown tokens."""

    def each() -> Iterator[Tokenized]:
        numbered = enumerate(inputs, 1)
        while group := list(itertools.islice(numbered, _TOKENIZED_TOGETHER)):
            texts = [given for _, given in group if isinstance(given, str)]
            encodings = iter(network.tokenizer.encode_batch(texts))
            for number, given in group:
                if isinstance(given, str):
                    yield Tokenized(number, given, next(encodings))
                else:
                    yield _from_ids(network, number, given)

    return counting_unknown_tokens(network, each())


def counting_unknown_tokens(network: Network, items: Iterable[Tokenized]) -> Iterator[Tokenized]:
    """Passes the items on, and at the end logs the share of their texts' tokens that is unknown."""
    unknown = tokens = 0
    for item in items:
        if not item.from_ids:
            tokens += len(item.encoding.ids)
            if (unk := network.tokenizer.specials.unk) is not None:
                unknown += item.encoding.ids.count(unk)
        yield item
    report_unknown_tokens(unknown, tokens, "the inputs", OTHER_MODEL, stop=False)


def _from_ids(network: Network, number: int, given: Sequence[int]) -> Tokenized:
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, bytes) else None
    if listed is None or not all(isinstance(index, numbers.Integral) for index in listed):
        raise UserError(f"Input {number} is {given!r:.40}. Give text, or a list of token ids.")
    ids = [int(index) for index in listed]
    text = network.tokenizer.decode(ids)  # This refuses an id that is out of range.
    return Tokenized(number, text, Encoding(ids, [(0, 0)] * len(ids), [True] * len(ids)), True)


def common_start(texts: Sequence[list[int]]) -> int:
    """Returns the length of the prefix that all the texts share."""
    low, high = min(texts), max(texts)
    return next((at for at, token in enumerate(low) if token != high[at]), len(low))


def room(network: Network) -> int:
    """Returns how many of a text's tokens fit in the context, beside the special tokens."""
    return network.config.max_positions - network.frame.overhead(1)


def framed(network: Network, ids: Sequence[int]) -> tuple[np.ndarray, int]:
    """Returns the ids with the special tokens round them, and the index where the text starts."""
    return network.frame.join(ids).tokens, len(network.frame.before)


def check_fits(network: Network, item: Tokenized, remedy: str) -> None:
    """Refuses a text that is longer than the context."""
    if (count := len(item.encoding.ids)) > room(network):
        extra = network.frame.overhead(1)
        counting = " with [CLS] and [SEP]" if extra else ""
        raise UserError(
            f"Input {item.number} has {count + extra:,} tokens{counting}, and {network.name} reads "
            f"{network.config.max_positions:,} at most. {remedy}"
        )


def shown(tokenizer: Tokenizer, index: int) -> str:
    """Returns a token in readable form: " cat" rather than "Ġcat"."""
    text = tokenizer.decode([index])
    readable = tokenizer.kind in ("byte-bpe", "sentencepiece") and text and "\ufffd" not in text
    return text if readable else tokenizer.piece(index)
