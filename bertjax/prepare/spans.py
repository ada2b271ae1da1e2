"""The phrases and entities that ERNIE masks whole.

A corpus's row may list them beside its text, in the form in which predict writes entities. Or a
lexicon is matched against the tokens, so that it folds case and accents as the tokenizer does.
"""

import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bertjax.errors import UserError
from bertjax.io import buckets, files, limits
from bertjax.io.sources import Source
from bertjax.io.text import detect_encoding, read_head, text_blocks
from bertjax.prepare.formats import ENCODING_FLAG
from bertjax.tokenizer.tokenizer import Tokenizer

log = logging.getLogger(__name__)

KINDS = ("phrase", "entity")
OUTSIDE, BEGINS, INSIDE = range(3)
"""A token's span tag, as in the BIO scheme."""

Spans = Mapping[str, np.ndarray]
"""For each kind of span, an array of (start, end) rows."""

# What reading takes out of a text, and so moves all that follows.
_REMOVED = re.compile("^\ufeff|\r(?=\n)")
# A Chinese segmenter's dictionary has a word, its count and its tag on each line.
_COUNTED = re.compile(r"(\S+) \d+(?: [a-z]+)?")
_WITH_NUMBER = re.compile(r".*\D[,;]\d[\d.]*")
_QUOTED = re.compile(r'"((?:[^"]|"")+)"')


def as_tags(rows: np.ndarray, length: int) -> np.ndarray:
    """Returns a span tag for each of `length` tokens. Spans that overlap become one."""
    tags = np.zeros(length, np.int8)
    for start, end in np.clip(rows, 0, length).tolist():
        if start < end:
            tags[start] = max(tags[start], BEGINS)
            tags[start + 1 : end] = INSIDE
    return tags


def as_rows(tags: np.ndarray) -> np.ndarray:
    """Returns the (start, end) rows of the spans that the tags show."""
    starts = np.flatnonzero(tags == BEGINS)
    stops = np.flatnonzero(np.append(tags, OUTSIDE) != INSIDE)
    return np.stack([starts, stops[np.searchsorted(stops, starts, side="right")]], axis=1)


def read_spans(
    place: str, text: str, values: Mapping[Any, Any], fields: Iterable[tuple[str, str]]
) -> Spans:
    """Returns the spans that a row lists, in characters of its text with LF line ends."""
    found = {}
    for kind, field in fields:
        if field not in values:
            raise UserError(f"{place} has no field {field!r}. Check --corpus.{kind}-field.")
        try:
            rows = np.array([_bounds(span, text) for span in _listed(values[field])], int)
        except (KeyError, TypeError, ValueError) as error:
            cause = f"one has no {error}" if isinstance(error, KeyError) else error
            raise UserError(
                f"{place} has no usable spans in {field!r} ({cause}). Give a list such as "
                '[{"start": 0, "end": 4}], counted in characters of the text.'
            ) from None
        removed = [match.start() for match in _REMOVED.finditer(text)]
        found[kind] = (rows - np.searchsorted(removed, rows)).reshape(-1, 2)
    return found


def _listed(value: Any) -> list[Any]:
    """Returns the spans in a field. A null has none, and a CSV cell holds them as JSON."""
    listed = limits.parse_json(value) if value and isinstance(value, str) else value or []
    if not isinstance(listed, list) or not all(isinstance(span, Mapping) for span in listed):
        raise ValueError("it is not a list of objects")
    return listed


def _bounds(span: Mapping[str, Any], text: str) -> tuple[int, int]:
    start, end = span["start"], span["end"]
    if not type(start) is type(end) is int:
        raise ValueError(f"{start!r} and {end!r} are not both whole numbers")
    if not 0 <= start < end <= len(text):
        raise ValueError(f"{start!r} to {end!r} is not within its {len(text)} characters")
    if span.get("text") not in (None, text[start:end]):
        raise ValueError(f"{span['text']!r} is not what stands from {start} to {end}")
    return start, end


def spans_between(spans: Spans, start: int, end: int) -> Spans:
    """Returns the spans in one stretch of a text, counted from the stretch's start."""
    clipped = {kind: np.clip(rows, start, end) - start for kind, rows in spans.items()}
    return {kind: rows[rows[:, 0] < rows[:, 1]] for kind, rows in clipped.items()}


def over_tokens(rows: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Converts spans over characters to spans over every token that they touch."""
    starts = np.searchsorted(offsets[:, 1], rows[:, 0], side="right")
    return np.stack([starts, np.searchsorted(offsets[:, 0], rows[:, 1])], axis=1)


@dataclass(frozen=True)
class Lexicon:
    """A list of phrases or names, as sequences of token ids."""

    entries: frozenset[tuple[int, ...]]
    lengths: dict[int, list[int]]
    """The lengths of the entries that start with each token, longest first."""

    @property
    def fingerprint(self) -> str:
        return files.digest(sorted(self.entries))

    def find(self, tokens: np.ndarray, word_starts: np.ndarray) -> np.ndarray:
        """Returns the longest matches from the left that begin and end at word boundaries."""
        ids, edges, rows, reached = tokens.tolist(), [*word_starts.tolist(), True], [], 0
        for start in np.flatnonzero(word_starts).tolist():
            for length in self.lengths.get(ids[start], ()) if start >= reached else ():
                end = start + length
                if end <= len(ids) and edges[end] and tuple(ids[start:end]) in self.entries:
                    rows.append((start, reached := end))
                    break
        return np.array(rows, int).reshape(-1, 2)


def lexicon_source(path: str) -> Source:
    return Source(str(buckets.local_copy(files.any_path(path))), 0)


def read_lexicon(path: str, encoding: str | None, tokenizer: Tokenizer) -> Lexicon:
    """Reads an entry from each line: what comes before any tab, without a spreadsheet's quotes."""
    source = lexicon_source(path)
    encoding = detect_encoding(read_head(source), encoding, path, ENCODING_FLAG)
    text = "".join(text_blocks(source, encoding, flag=ENCODING_FLAG))
    lines = [line.strip().partition("\t")[0] for line in text.split("\n") if line.strip()]
    if lines and all(map(_WITH_NUMBER.fullmatch, lines[1:] or lines)):
        raise UserError(
            f"{path} seems to have a second column, as in {lines[-1][:80]!r}. Remove it, or put a "
            "tab before it."
        )
    lines = [m[1].replace('""', '"') if (m := _QUOTED.fullmatch(line)) else line for line in lines]
    if (
        all(counted := [_COUNTED.fullmatch(line) for line in lines])
        and not "".join(lines).isascii()
    ):
        lines = [match[1] for match in counted if match]
    # Some tokenizers spell a word differently after a space.
    encodings = tokenizer.encode_batch([*lines, *(f" {line}" for line in lines)])
    spellings = {tuple(each.ids) for each in encodings}
    entries = frozenset(ids for ids in spellings if ids and tokenizer.specials.unk not in ids)
    if not entries:
        raise UserError(f"{path} has no entry that the tokenizer can spell. Give one on each line.")
    if unknown := sum(tuple(each.ids) not in entries for each in encodings[: len(lines)]):
        log.warning(
            f"{unknown:,} of the {len(lines):,} entries of {path} are left out, since the "
            "vocabulary cannot spell them."
        )
    lengths: dict[int, set[int]] = {}
    for ids in entries:
        lengths.setdefault(ids[0], set()).add(len(ids))
    return Lexicon(entries, {first: sorted(each, reverse=True) for first, each in lengths.items()})
