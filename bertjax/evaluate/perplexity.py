"""The perplexity of running text per token and per word, and its bits per byte and character."""

import codecs
import itertools
import logging
import math
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from bertjax.batching.examples import Window, windows
from bertjax.errors import UserError
from bertjax.evaluate.likelihood import window_scores
from bertjax.evaluate.protocol import Report, Trial, placed_lines, read_bytes
from bertjax.labelled.benchmark import Split
from bertjax.labelled.items import Item
from bertjax.terminal import counted

log = logging.getLogger(__name__)

BLOCK = 1000
PART = 5_000_000
"""Bytes in the dev part of enwik8 or text8, and in the test part: a twentieth of the file each."""
_TITLE = re.compile(r"\s*= (?!=).*(?<!=) =\s*")


def read_lines(path: Path, split: Split, encoding: str | None) -> list[Item]:
    return [Item((line + "\n",)) for _, line in placed_lines(path, encoding)]


def read_blocks(path: Path, split: Split, encoding: str | None) -> list[Item]:
    """Reads a split of enwik8 or text8 in blocks. A file of one split's size is read whole."""
    content = read_bytes(path)
    size = PART if len(content) == PART else len(content) // 20
    end = len(content) - size * (split == "dev" and size < len(content))
    log.info(f"The {split} part of {path} is its bytes {end - size:,} to {end:,}.")
    # A cut may fall within a character, whose other bytes are then left out too.
    part = content[end - size : end].lstrip(bytes(range(0x80, 0xC0)))
    decode = codecs.getincrementaldecoder("utf-8")().decode
    try:
        return [Item((decode(part[at : at + BLOCK]),)) for at in range(0, len(part), BLOCK)]
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Give the set's original file.") from None


def _whole(lines: list[str]) -> list[str]:
    return ["".join(lines)]


def _joined_rows(lines: list[str]) -> list[str]:
    """A row of the Hugging Face data set keeps its line end, and a blank one is empty."""
    return ["\n\n".join(line if line.strip() else "" for line in lines)]


def _articles(lines: list[str]) -> list[str]:
    """The line end between two articles belongs to neither."""
    starts = [at for at, line in enumerate(lines) if _TITLE.fullmatch(line)]
    *others, last = ("".join(lines[a:b]) for a, b in itertools.pairwise([0, *starts, len(lines)]))
    return [text for text in (*(other[:-1] for other in others), last) if text.strip()]


def _words_and_lines(lines: list[str], texts: list[str]) -> int:
    """Counts words as the data sets' authors do, with one for each line's end."""
    text = "".join(lines)
    return len(text.split()) + text.count("\n")


def _fields(lines: list[str], texts: list[str]) -> int:
    """Counts words as lm-evaluation-harness does: space at an article's ends counts too."""
    return sum(len(re.split(r"\s+", text)) for text in texts)


def _sliding(count: int, length: int, stride: int) -> list[Window]:
    return windows(count, length, stride, "left")


def _last_one_full(count: int, length: int, stride: int) -> list[Window]:
    *others, last = _sliding(count, length, stride)
    return [*others, last._replace(start=max(0, count - length))]


def _targets_inside(count: int, length: int, stride: int) -> list[Window]:
    """Windows that score only their own tokens, and so never their first."""
    spans = _sliding(count + 1, length, stride)
    return [Window(a, b - 1, max(a, first - 1), last - 1) for a, b, first, last in spans]


class Variant(NamedTuple):
    """A published way to join lines into texts, count their words and lay windows over them."""

    texts: Callable[[list[str]], list[str]]
    words: Callable[[list[str], list[str]], int]
    windows: Callable[[int, int, int], list[Window]]
    overlap: bool = False
    detokenize: bool = True
    end_of_text: bool = True
    denominator: str | None = None
    """What `perplexity` is per, if that is not the data set's usual unit."""


VARIANTS = {
    "whole": Variant(_whole, _words_and_lines, _sliding, overlap=True),
    "articles": Variant(_articles, _fields, _last_one_full),
    "joined-rows": Variant(
        _joined_rows,
        _words_and_lines,
        _targets_inside,
        detokenize=False,
        end_of_text=False,
        denominator="token",
    ),
}


def score(denominator: str, trial: Trial, items: Sequence[Item]) -> Report:
    variant, length = VARIANTS[trial.variant], trial.length
    stride = trial.config.stride or (length // 2 if variant.overlap else length)
    if stride > length:
        raise UserError(f"--stride is {stride}, which would skip tokens. Give {length} at most.")
    detokenizer, detokenize = trial.detokenizer(variant.detokenize)
    lines = [item.texts[0] for item in items]
    texts = variant.texts(lines)
    encoded = [trial.encode(detokenize(text)) for text in texts]
    opening = trial.opening if variant.end_of_text else []

    def each_window() -> Iterator[tuple[list[int], list[Window]]]:
        for ids in (opening + ids for ids in encoded if len(opening) + len(ids) > 1):
            for start, end, first, last in variant.windows(len(ids) - 1, length, stride):
                if last > first:
                    yield (
                        ids[start : end + 1],
                        [Window(0, end - start, first - start, last - start)],
                    )

    nats, tokens = 0.0, 0
    for logprobs in counted(window_scores(trial, each_window()), "windows"):
        nats, tokens = nats - float(logprobs.sum()), tokens + len(logprobs)
    if not tokens or not any(map(str.strip, texts)):
        raise UserError("That is too little text to score. Give more, or a higher --limit.")
    counts = {
        "tokens": tokens,
        "words": variant.words(lines, texts),
        "bytes": sum(len(text.encode()) for text in texts),
        "characters": sum(map(len, texts)),
    }
    return {
        **perplexities(nats, counts, variant.denominator or denominator),
        "unscored_tokens": sum(map(len, encoded)) - tokens,
        "length": length,
        "stride": stride,
        "detokenizer": detokenizer,
    }


def perplexities(nats: float, counts: dict[str, int], denominator: str) -> Report:
    return {
        "perplexity": perplexity(nats, counts[f"{denominator}s"]),
        "token_perplexity": perplexity(nats, counts["tokens"]),
        "word_perplexity": perplexity(nats, counts["words"]),
        "bits_per_byte": nats / counts["bytes"] / math.log(2),
        "bits_per_character": nats / counts["characters"] / math.log(2),
        "denominator": denominator,
        **counts,
    }


def perplexity(nats: float, count: int) -> float:
    try:
        return math.exp(nats / count)
    except OverflowError:  # A "word" of text without spaces can be very long.
        return math.inf
