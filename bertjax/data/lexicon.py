"""Finds a list's phrases or names among tokens, so that they match as the tokenizer folds them."""

import logging
import re
from dataclasses import dataclass

import numpy as np

from bertjax import files, remote
from bertjax.data import decoding
from bertjax.data.sources import Source
from bertjax.errors import UserError
from bertjax.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

# A Chinese segmenter's dictionary has a word, its count and its tag on each line.
_COUNTED = re.compile(r"(\S+) \d+(?: [a-z]+)?")
_WITH_NUMBER = re.compile(r".*\D[,;]\d[\d.]*")
_QUOTED = re.compile(r'"((?:[^"]|"")+)"')


@dataclass(frozen=True)
class Lexicon:
    entries: frozenset[tuple[int, ...]]
    lengths: dict[int, list[int]]
    """By an entry's first token, longest first."""

    @property
    def fingerprint(self) -> str:
        return files.digest(sorted(self.entries))

    def find(self, tokens: np.ndarray, word_starts: np.ndarray) -> np.ndarray:
        """The longest matches from the left that begin and end with a word."""
        ids, edges, rows, reached = tokens.tolist(), [*word_starts.tolist(), True], [], 0
        for start in np.flatnonzero(word_starts).tolist():
            for length in self.lengths.get(ids[start], ()) if start >= reached else ():
                end = start + length
                if end <= len(ids) and edges[end] and tuple(ids[start:end]) in self.entries:
                    rows.append((start, reached := end))
                    break
        return np.array(rows, int).reshape(-1, 2)


def lexicon_source(path: str) -> Source:
    return Source(str(remote.local_copy(files.any_path(path))), 0)


def read_lexicon(path: str, encoding: str | None, tokenizer: Tokenizer) -> Lexicon:
    """An entry is a line, or what comes before its first tab, without a spreadsheet's quotes."""
    source = lexicon_source(path)
    encoding = decoding.choose_encoding(decoding.read_head(source, decoding.BLOCK), encoding)
    text = "".join(decoding.text_blocks(source, encoding, lambda done: None))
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
