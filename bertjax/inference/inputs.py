"""From a user's texts or ids to checked tokens."""

import itertools
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bertjax.config import TaskSpec
from bertjax.errors import UserError
from bertjax.inference.network import Network
from bertjax.labelled.items import Item
from bertjax.tokenizer.tokenizer import Encoding, Tokenizer

Input = str | Sequence[int]
TOKENIZED_TOGETHER = 64


class Tokenized(NamedTuple):
    number: int
    """The input's place, from 1."""
    text: str
    encoding: Encoding
    from_ids: bool = False
    """Then the encoding's words and offsets are placeholders."""


def tokenized(network: Network, inputs: Iterable[Input]) -> Iterator[Tokenized]:
    numbered = enumerate(inputs, 1)
    while group := list(itertools.islice(numbered, TOKENIZED_TOGETHER)):
        texts = [given for _, given in group if isinstance(given, str)]
        encodings = iter(network.tokenizer.encode_batch(texts))
        for number, given in group:
            if isinstance(given, str):
                yield Tokenized(number, given, next(encodings))
            else:
                yield _from_ids(network, number, given)


def _from_ids(network: Network, number: int, given: Sequence[int]) -> Tokenized:
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, bytes) else None
    if listed is None or not all(isinstance(index, numbers.Integral) for index in listed):
        raise UserError(f"Input {number} is {given!r:.40}. Give text, or a list of token ids.")
    ids = [int(index) for index in listed]
    text = network.tokenizer.decode(ids)  # This refuses an id that is out of range.
    return Tokenized(number, text, Encoding(ids, [(0, 0)] * len(ids), [True] * len(ids)), True)


def common_start(texts: Sequence[list[int]]) -> int:
    """How many tokens all the texts begin with."""
    low, high = min(texts), max(texts)
    return next((at for at, token in enumerate(low) if token != high[at]), len(low))


def frame(network: Network) -> tuple[list[int], list[int]]:
    """The tokens that go before and after a text: [CLS] and [SEP] for BERT, and none for GPT."""
    specials = network.tokenizer.specials
    if network.config.direction != "both" or specials.cls is None or specials.sep is None:
        return [], []
    return [specials.cls], [specials.sep]


def room(network: Network) -> int:
    return network.config.max_positions - sum(map(len, frame(network)))


def framed(network: Network, ids: Sequence[int]) -> tuple[np.ndarray, int]:
    """A sequence for the model to read, and where the text starts in it."""
    before, after = frame(network)
    return np.array([*before, *ids, *after], np.int32), len(before)


def check_fits(network: Network, item: Tokenized, remedy: str) -> None:
    if (count := len(item.encoding.ids)) > room(network):
        extra = sum(map(len, frame(network)))
        counting = " with [CLS] and [SEP]" if extra else ""
        raise UserError(
            f"Input {item.number} has {count + extra:,} tokens{counting}, and {network.name} reads "
            f"{network.config.max_positions:,} at most. {remedy}"
        )


def shown(tokenizer: Tokenizer, index: int) -> str:
    """A token as a person reads it: " cat" rather than "Ġcat"."""
    text = tokenizer.decode([index])
    readable = tokenizer.kind in ("byte-bpe", "sentencepiece") and text and "\ufffd" not in text
    return text if readable else tokenizer.piece(index)


# MERGED: From what a program or a command line gives `predict` to items.

_FORMS = {
    "tag": 'a text (--text), or {"words": [...]}',
    "span": "a question and its context: --question and --text, or a tuple (question, context)",
    "choice": 'a text and its choices: --text and --choices, or {"text": ..., "choices": [...]}',
}
_BY_TEXTS = ("a text, or a tuple of two", "one text", "two texts: --text and --pair, or a tuple")
_KEYS = {
    "tag": ("text", "words"),
    "span": ("question", "text"),
    "choice": ("text", "question", "choices"),
}


def as_item(given: Any, spec: TaskSpec, number: int) -> Item:
    """A text, a tuple of two, or a dict with text (or context), pair, question, choices, words."""
    keys = _KEYS.get(spec.kind, ("text", "pair"))
    if isinstance(given, str):
        given = {"text": given}
    elif isinstance(given, tuple) and len(given) == 2 and spec.kind != "tag":
        given = dict(zip((keys[0], keys[-1]), given, strict=True))
    if isinstance(given, Mapping):
        parts = {"text" if key == "context" else key: value for key, value in given.items()}
        all_read = len(parts) == len(given) and parts.keys() <= set(keys)
        if all_read and (item := _item(parts, keys, spec)):
            if spec.kind != "tag" and not all(text.strip() for text in item.texts + item.choices):
                raise UserError(f"Input {number} has an empty text. Fill it in, or leave it out.")
            return item
    form = _FORMS.get(spec.kind) or _BY_TEXTS[spec.texts]
    raise UserError(f"Input {number} does not suit this model, which reads {form}.")


def _item(parts: dict[str, Any], keys: Sequence[str], spec: TaskSpec) -> Item | None:
    lists = {key: parts.pop(key) for key in ("choices", "words") if key in parts}
    if not all(isinstance(values, list | tuple) for values in lists.values()):
        return None
    texts = tuple(parts[key] for key in keys if key in parts)
    choices, words = tuple(lists.get("choices", ())), tuple(lists.get("words", ()))
    if not all(isinstance(text, str) for text in texts + choices + words):
        return None
    if "words" in lists:
        return None if texts else Item((" ".join(words),), words=words)
    if not texts or (spec.kind == "choice" and len(choices) < 2):
        return None
    wanted = {"span": 2, "choice": 0}.get(spec.kind, spec.texts)
    return Item(texts, choices=choices) if wanted in (0, len(texts)) else None
