"""Cuts documents into chunks once, into a memory-mapped index. Every token is in one chunk.

A unit is a sentence, or a part of one that is too long. `bounds` lists each document's unit
starts and then its end, in the corpus's coordinates. A chunk is a run of units, bounds[first] to
bounds[last]: as many as fit its budget of tokens.
"""

import contextlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bertjax import files
from bertjax.data.corpus import Corpus, Structure
from bertjax.data.examples import positions_within
from bertjax.data.hashing import Salt, below, fold, uniform
from bertjax.data.store import OFFSET, map_array

VERSION = 1
COLUMNS = ("bounds", "first", "last", "budget", "document_end")
WORD_SEARCH = 8


class Chunks(NamedTuple):
    bounds: np.ndarray
    first: np.ndarray
    last: np.ndarray
    budget: np.ndarray
    document_end: np.ndarray
    """The index in bounds of the end of the chunk's document. It also names the document."""
    counts: dict[str, int]


def open_chunks(corpus: Corpus, cache: Path, budget: int, unit: int, short_share: float) -> Chunks:
    """Builds the index unless `cache` has it. No unit is longer than `unit` tokens."""
    folder = cache / files.digest([VERSION, corpus.fingerprint, budget, unit, short_share])[:16]
    if not folder.exists():
        with files.atomic_folder(folder) as draft:
            counts = _write(corpus, draft, budget, unit, short_share)
            files.write_record(draft / "index.json", "chunk-index", VERSION, {"counts": counts})
    counts = files.read_record(folder / "index.json", "chunk-index", VERSION)["counts"]
    columns = {
        name: map_array(
            folder / f"{name}.bin", OFFSET, counts[name if name == "bounds" else "chunks"]
        )
        for name in COLUMNS
    }
    return Chunks(**columns, counts=counts)


def _write(corpus: Corpus, folder: Path, budget: int, unit: int, short_share: float) -> dict:
    names = ("bounds", "chunks", "documents", "tokens", "tokens_in_one_sentence_documents")
    counts = dict.fromkeys(names, 0)
    with contextlib.ExitStack() as stack:
        out = [stack.enter_context((folder / f"{name}.bin").open("wb")) for name in COLUMNS]
        for block in corpus.structure():
            bounds, ends = _bounds(corpus, block, unit)
            first, last, budgets, end = _cut(bounds, ends, budget, short_share)
            shift = counts["bounds"]
            columns = (bounds, first + shift, last + shift, budgets, end + shift)
            for file, column in zip(out, columns, strict=True):
                file.write(column.astype(OFFSET).tobytes())
            sizes = block.document_ends - block.document_starts
            inner = np.searchsorted(block.sentence_starts, block.document_ends) - np.searchsorted(
                block.sentence_starts, block.document_starts, side="right"
            )
            totals = (len(bounds), len(first), len(sizes), sizes.sum(), sizes[inner == 0].sum())
            for name, total in zip(names, totals, strict=True):
                counts[name] += int(total)
    return counts


def _bounds(corpus: Corpus, block: Structure, unit: int) -> tuple[np.ndarray, np.ndarray]:
    """The bounds, and the index in them of each document's end."""
    starts = np.union1d(block.sentence_starts, block.document_starts)
    document = np.searchsorted(block.document_starts, starts, side="right") - 1
    ends = np.minimum(np.append(starts[1:], len(corpus)), block.document_ends[document])
    long = ends - starts > unit
    if long.any():
        starts = np.union1d(starts, _cuts(corpus, starts[long], (ends - starts)[long], unit))
    places = np.searchsorted(starts, block.document_ends)
    return np.insert(starts, places, block.document_ends), places + np.arange(len(places))


def _cuts(corpus: Corpus, starts: np.ndarray, lengths: np.ndarray, unit: int) -> np.ndarray:
    """Cuts long sentences into even parts, at the start of a word where one is near."""
    reach = min(WORD_SEARCH, unit // 4)
    parts = -(-lengths // (unit - reach))
    sentence = np.repeat(np.arange(len(starts)), parts - 1)
    number = 1 + positions_within(parts - 1)
    cuts = starts[sentence] + lengths[sentence] * number // parts[sentence]
    nearby = corpus.word_starts(cuts - reach, np.full(len(cuts), reach + 1)).reshape(-1, reach + 1)
    return cuts - np.argmax(nearby[:, ::-1], axis=1)


def _cut(
    bounds: np.ndarray, document_ends: np.ndarray, budget: int, short_share: float
) -> tuple[np.ndarray, ...]:
    here = np.arange(len(bounds))
    end = document_ends[np.searchsorted(document_ends, here)]
    short = uniform(fold(bounds, Salt.SHORT)) < short_share
    budgets = np.where(short, 1 + below(fold(bounds, Salt.SHORT_LENGTH), budget), budget)
    # Even a short chunk takes two units if they fit, so that it can be a pair.
    least = bounds[np.minimum(here + 2, end)] - bounds
    budgets = np.maximum(budgets, np.minimum(least, budget))
    reach = np.minimum(np.searchsorted(bounds, bounds + budgets, side="right") - 1, end)
    # A document's last unit would be no pair alone, so it takes one from the chunk before.
    reach -= (reach == end - 1) & (reach - here > 2)

    chosen, at, following = [], 0, np.where(here == end, here + 1, reach).tolist()
    while at < len(following):
        chosen.append(at)
        at = following[at]
    first = np.array(chosen)
    first = first[first != end[first]]
    last = reach[first]
    # A chunk that its document's end cut short must not have a longer random partner.
    budgets = np.where(last >= end[first] - 1, bounds[last] - bounds[first], budgets[first])
    return first, last, budgets, end[first]
