"""Splits chunks into two segments, and swaps the second for another document's half the time."""

from typing import NamedTuple

import numpy as np

from bertjax.data.chunks import Chunks
from bertjax.data.examples import Picks
from bertjax.data.hashing import Salt, below, fold, uniform

CANDIDATES = 16


class Segments(NamedTuple):
    """Spans of the corpus, [N, 2]. An example with only one segment has a second of length 0."""

    starts: np.ndarray
    lengths: np.ndarray
    is_random: np.ndarray


def whole_chunks(chunks: Chunks, picks: Picks) -> Segments:
    start, end = (chunks.bounds[edge[picks.index]] for edge in (chunks.first, chunks.last))
    lengths = np.stack([end - start, 0 * start], axis=1)
    return Segments(np.stack([start, end], axis=1), lengths, np.zeros(len(start), bool))


def sentence_pairs(chunks: Chunks, picks: Picks) -> Segments:
    """A chunk of one unit stays alone: calling it random would tip the labels' balance."""
    bounds, first, last = chunks.bounds, chunks.first[picks.index], chunks.last[picks.index]
    split = _inner_bound(first, last, fold(picks.key, Salt.SPLIT))
    split = np.where(split == first, last, split)
    starts = np.stack([bounds[first], bounds[split]], axis=1)
    lengths = np.stack([bounds[split], bounds[last]], axis=1) - starts

    is_random = (split < last) & (uniform(fold(picks.key, Salt.IS_RANDOM)) < 0.5)
    index, key = picks.index[is_random], picks.key[is_random]
    room = chunks.budget[index] - lengths[is_random, 0]
    starts[is_random, 1], lengths[is_random, 1] = _partners(chunks, index, key, room)
    return Segments(starts, lengths, is_random)


def _inner_bound(first: np.ndarray, last: np.ndarray, key: np.ndarray) -> np.ndarray:
    """A bound strictly inside each chunk, or the chunk's start if it has none."""
    inside = last - first - 1
    return np.where(inside > 0, first + 1 + below(key, np.maximum(inside, 1)), first)


def _partners(
    chunks: Chunks, index: np.ndarray, key: np.ndarray, room: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """As many whole units as fit, just as in a true pair, so that shape gives little away."""
    bounds, document = chunks.bounds, chunks.document_end[index]
    own_start = np.searchsorted(chunks.document_end, document)[:, None]
    own_count = np.searchsorted(chunks.document_end, document, side="right")[:, None] - own_start
    keys = fold(key[:, None], Salt.PARTNER, np.arange(CANDIDATES))
    other = below(keys, len(chunks.first) - own_count)
    other += np.where(other >= own_start, own_count, 0)
    start = _inner_bound(chunks.first[other], chunks.last[other], fold(keys, Salt.PARTNER_START))

    fits = bounds[start + 1] - bounds[start] <= room[:, None]
    choice = np.arange(len(index)), np.argmax(fits, axis=1)
    start, end = bounds[start[choice]], chunks.document_end[other[choice]]
    reach = bounds[np.minimum(np.searchsorted(bounds, start + room, side="right") - 1, end)]
    return start, np.where(fits[choice], reach - start, room)
