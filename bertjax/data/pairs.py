"""Splits chunks at a sentence, and swaps the second half for another document's half the time."""

from typing import NamedTuple

import numpy as np

from bertjax.data.chunks import Chunks
from bertjax.data.examples import Picks
from bertjax.data.hashing import Salt, below, fold, uniform

CANDIDATES = 8


class Segments(NamedTuple):
    """Spans of the corpus, [N, 2]. An example with only one segment has a second of length 0."""

    starts: np.ndarray
    lengths: np.ndarray
    is_random: np.ndarray


def segments(chunks: Chunks, picks: Picks, nsp: bool) -> Segments:
    """A chunk within one sentence stays alone: calling it random would tip the labels' balance."""
    start, end = chunks.starts[picks.index], chunks.ends[picks.index]
    split = end.copy()
    if nsp:
        first, count = chunks.inner_sentences(start, end)
        paired = count > 0
        chosen = first[paired] + below(fold(picks.key[paired], Salt.SPLIT), count[paired])
        split[paired] = chunks.sentences[chosen]
    starts = np.stack([start, split], axis=1)
    lengths = np.stack([split, end], axis=1) - starts

    is_random = (split < end) & (uniform(fold(picks.key, Salt.IS_RANDOM)) < 0.5)
    if is_random.any():
        starts[is_random, 1], lengths[is_random, 1] = _partners(
            chunks, split[is_random], lengths[is_random, 1], picks.key[is_random]
        )
    return Segments(starts, lengths, is_random)


def _partners(
    chunks: Chunks, displaced: np.ndarray, length: np.ndarray, key: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Like the text that it displaces, a partner starts a sentence and has `length` tokens, so
    that its shape gives nothing away. Only if no candidate is long enough is it shorter."""
    ends = chunks.document_ends
    document = np.searchsorted(ends, displaced, side="right")
    before = np.where(document > 0, ends[document - 1], -1)
    own_first, own_count = chunks.inner_sentences(before[:, None], ends[document, None])
    keys = fold(key[:, None], Salt.PARTNER, np.arange(CANDIDATES))
    other = below(keys, len(chunks.sentences) - own_count)
    starts = chunks.sentences[other + np.where(other >= own_first, own_count, 0)]
    lengths = np.minimum(
        length[:, None], ends[np.searchsorted(ends, starts, side="right")] - starts
    )
    best = np.arange(len(key)), np.argmax(lengths, axis=1)
    return starts[best], lengths[best]
