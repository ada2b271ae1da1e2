"""Splits a run's stores by their content, so that nothing which is evaluated is trained on.

The held-out documents are chosen by their keys. Then the hashes of the evaluated text, held out or
given, are looked up among those of the training text, and each copy is cut from it: the same
document, five sentences in a row, or one sentence unless it is short. Boilerplate, which many
documents share, is instead left out of the held-out text.
"""

import functools
import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bertjax.batching.corpus import Corpus, Extent, tail_of
from bertjax.batching.order import Salt, fold
from bertjax.errors import UserError
from bertjax.prepare import hashing, sides
from bertjax.prepare.hashing import HASH, Spelling
from bertjax.prepare.store import KEYS, TokenStore, map_array
from bertjax.terminal import show_progress

log = logging.getLogger(__name__)

_BLOCK = 2**18
_PASSAGE = 5
"""This many sentences in a row are a copy, however short or common each one is."""
_LEAST_TOKENS = 6
_STOCK_PHRASE = 10
"""A sentence that the corpus has more often than this is boilerplate."""
_LEAST_OWN = 0.05
"""Held-out text with less than this share of its own stays whole, and its copies are cut."""
_FEW_TOKENS = 200
_LEAST_LEFT = 0.2
"""A corpus of which the held-out text's copies leave less than this is one text over and over."""
_WHOLE = 2**62
_FILTER = np.uint64(2**24 - 1)


class Split(NamedTuple):
    """Extents of the stores that were split, whose shards are numbered through all of them."""

    train: list[Extent]
    held: list[Extent]
    widened: Sequence[Extent] = ()
    """If some stores hold out more than the others: `held`, with that further text."""


class _Hashes(NamedTuple):
    documents: np.ndarray
    sentences: np.ndarray
    keys: np.ndarray | None
    """Each document's key and length in characters, unless the shard is the first release's."""


_HashesOf = Callable[[Corpus, int], _Hashes]


def split_by_content(
    stores: Sequence[TokenStore],
    evaluation: Sequence[TokenStore],
    share: float,
    pairs: int,
    spelling: Callable[[], Spelling],
    wider: Sequence[float] = (),
) -> Split:
    """Returns the text to train on and, unless `evaluation` is given, `share` of it held out.

    Each store holds out at least `pairs` documents of several sentences if it can. `spelling` is
    called only for a store that has no hashes yet. `wider` has a share for each store, no less than
    `share`, that is kept from training too.
    """
    corpus = Corpus(stores)
    with tempfile.TemporaryDirectory() as scratch:
        hashes = functools.partial(_hashes, Path(scratch), spelling)
        shares = [share] * len(stores)
        chosen = Corpus(evaluation) if evaluation else _held_out(corpus, hashes, shares, pairs)
        evaluated = chosen if evaluation else _without_boilerplate(corpus, chosen, hashes)
        cuts = _copies(corpus, _Evaluated(chosen, evaluated, hashes), hashes)
        further, widened = _widened(corpus, hashes, wider, pairs) if wider else ([], [])
    taken, held = ([], []) if evaluation else (chosen.extents, evaluated.extents)
    kept = _without(corpus, [*cuts, *taken])
    # Both sides have the separator after a held-out end, so the sides do not add up to the corpus.
    left = _tokens(kept)
    copied = _tokens(_without(corpus, taken)) - left
    is_one_document = len(taken) < pairs and copied > _tokens(taken) / 2
    if held and (left < _LEAST_LEFT * (left + copied) or is_one_document):
        log.warning(
            "The corpus repeats itself so much that any held-out text would be trained on too, so "
            "there is no evaluation. Give --eval-data to evaluate on other text."
        )
        return Split(corpus.extents, [])
    if copied:
        log.info(f"Training leaves out {_spelled(copied)} that the text for evaluation has too.")
    if common := len(chosen) - len(evaluated):
        log.info(f"Evaluation leaves out {_spelled(common)} of boilerplate, which is trained on.")
    if len(evaluated) < _FEW_TOKENS:
        log.warning(
            f"The text for evaluation has only {_spelled(len(evaluated))}, so its loss says "
            f"little. Give {'more' if evaluation else 'more text, or'} --eval-data."
        )
    rest = _without(corpus, [*cuts, *taken, *further]) if widened else kept
    # A store that repeats itself would lose most of its text as copies.
    if not widened or np.any(_by_store(corpus, rest) < _by_store(corpus, kept) / 2):
        return Split(kept, held)
    log.info(
        f"Small sources hold out {_spelled(left - _tokens(rest))} more, so that each has enough "
        "for a loss of its own (see --holdout-tokens)."
    )
    return Split(rest, held, widened)


def _widened(
    corpus: Corpus, hashes: _HashesOf, shares: Sequence[float], pairs: int
) -> tuple[list[Extent], list[Extent]]:
    """Returns what training loses if each store holds out its share, and the evaluated text."""
    chosen = _held_out(corpus, hashes, shares, pairs)
    evaluated = _without_boilerplate(corpus, chosen, hashes)
    cuts = _copies(corpus, _Evaluated(chosen, evaluated, hashes), hashes)
    return [*cuts, *chosen.extents], evaluated.extents


def _by_store(corpus: Corpus, extents: Iterable[Extent]) -> np.ndarray:
    """Returns how many tokens of the extents lie in each store."""
    owner = [number for number, store in enumerate(corpus.stores) for _ in store.shards]
    tokens = np.zeros(len(corpus.stores), np.int64)
    for shard, start, end in extents:
        tokens[owner[shard]] += end - start
    return tokens


def without_copies(
    stores: Sequence[TokenStore], evaluated: Corpus, spelling: Callable[[], Spelling]
) -> Split:
    """Returns the text to train on, of stores that join a run whose held-out text is chosen."""
    corpus = Corpus(stores)
    with tempfile.TemporaryDirectory() as scratch:
        hashes = functools.partial(_hashes, Path(scratch), spelling)
        kept = _without(corpus, _copies(corpus, _Evaluated(evaluated, evaluated, hashes), hashes))
    if copied := len(corpus) - _tokens(kept):
        log.info(f"Training leaves out {_spelled(copied)} that the text for evaluation has too.")
    return Split(kept, [])


def copies_in(
    text: Corpus, others: Iterable[Corpus], spelling: Callable[[], Spelling]
) -> list[Extent]:
    """Returns the parts of `text`, which is whole stores, that the others have too, in order.

    Only the hashes of `text` are held in memory, so the others may be of any size.
    """
    with tempfile.TemporaryDirectory() as scratch:
        hashes = functools.partial(_hashes, Path(scratch), spelling)
        own = _Evaluated(text, text, hashes)
        sets = {name: getattr(own, name) for name in ("documents", "sentences", "passages")}
        is_shared = {name: np.zeros(len(each.hashes), bool) for name, each in sets.items()}
        for other in others:
            for name, block in _hash_blocks(other, hashes):
                is_shared[name][sets[name].find(block)[1]] = True
        for name, each in sets.items():
            setattr(own, name, _Set([each.hashes[is_shared[name]]]))
        return _united(_copies(text, own, hashes))


def _hash_blocks(corpus: Corpus, hashes: _HashesOf) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the hashes of the corpus's whole documents, its sentences and its passages."""
    hashes_of = functools.lru_cache(1)(functools.partial(hashes, corpus))
    for shard, start, end in corpus.extents:
        bounds = corpus.column(shard, "documents")
        first, last = np.searchsorted(bounds, [start, end + 1])
        found = hashes_of(shard).documents[first : max(first, last - 1)]
        yield from (("documents", found[at : at + _BLOCK]) for at in range(0, len(found), _BLOCK))
    for *_, found in _sentences(corpus, hashes):
        for at in range(0, len(found), _BLOCK):
            yield "sentences", found[at : at + _BLOCK]
            yield "passages", hashing.in_a_row(found[at : at + _BLOCK + _PASSAGE - 1], _PASSAGE)


def document_hashes(corpus: Corpus, spelling: Callable[[], Spelling]) -> np.ndarray:
    """Returns the hash of every document in the corpus's shards."""
    with tempfile.TemporaryDirectory() as scratch:
        each = (_hashes(Path(scratch), spelling, corpus, n) for n in range(len(corpus.shards)))
        return np.concatenate([np.array(found.documents) for found in each])


def _spelled(tokens: int) -> str:
    return f"{tokens:,} token" + "s" * (tokens != 1)


def _tokens(extents: Iterable[Extent]) -> int:
    return sum(end - start for _, start, end in extents)


def _hashes(scratch: Path, spelling: Callable[[], Spelling], corpus: Corpus, shard: int) -> _Hashes:
    """Maps a shard's hashes. If it has none, they are first written into `scratch`."""
    store, entry = corpus.shards[shard]
    folder, keys = store.local_shard(entry) if entry.hashes else scratch / entry.sha256, None
    if entry.hashes:
        keys = map_array(folder / KEYS, HASH, 2 * entry.documents).reshape(-1, 2)
    elif not folder.exists():
        folder.mkdir()
        hashing.write_hashes(folder, functools.partial(corpus.column, shard), spelling())
    documents = map_array(folder / hashing.DOCUMENTS, HASH, entry.documents)
    return _Hashes(documents, map_array(folder / hashing.SENTENCES, HASH, entry.sentences), keys)


def _held_out(corpus: Corpus, hashes: _HashesOf, shares: Sequence[float], pairs: int) -> Corpus:
    """Chooses from each store, and takes a document that several have from the first of them."""
    edges = np.cumsum([0, *(entry.documents for _, entry in corpus.shards)])

    def blocks(shards: range) -> Iterator[np.ndarray]:
        for shard in shards:
            found = hashes(corpus, shard)
            for at in range(0, len(found.documents), _BLOCK):
                bounds = corpus.column(shard, "documents")[at : at + _BLOCK + 1]
                rows = np.zeros(len(bounds) - 1, sides.DOCUMENT)
                rows["size"] = np.diff(bounds)
                if found.keys is not None:
                    rows["key"], rows["size"] = found.keys[at : at + _BLOCK].T
                by_tokens = fold(found.documents[at : at + _BLOCK], Salt.HOLDOUT)
                rows["key"] = np.where(rows["key"] == 0, by_tokens, rows["key"])
                rows["place"] = edges[shard] + at + np.arange(len(rows))
                if pairs:
                    firsts = np.searchsorted(corpus.column(shard, "sentences"), bounds)
                    rows["pairs"] = np.diff(firsts) > 1
                yield rows

    def extent(place: int) -> Extent:
        shard = int(np.searchsorted(edges, place, side="right")) - 1
        return Extent(
            shard, *corpus.column(shard, "documents")[place - edges[shard] :][:2].tolist()
        )

    whole: dict[int, Extent] = {}
    ends: dict[int, Extent] = {}
    first, most = 0, max(100, sides.MOST_DOCUMENTS // len(corpus.stores))
    share_of = [x for x, store in zip(shares, corpus.stores, strict=True) for _ in store.shards]
    for store, share in zip(corpus.stores, shares, strict=True):
        shards = range(first, first := first + len(store.shards))
        chosen = sides.choose(blocks(shards), share, pairs, most)
        for taken, rows in zip((whole, ends), chosen, strict=True):
            for key, place in rows[["key", "place"]].tolist():
                taken.setdefault(key, extent(place))
    tails = [tail_of(corpus, x, share_of[x.shard]) for key, x in ends.items() if key not in whole]
    # Unequal shares widen a choice that has been announced.
    if (tails := [tail for tail in tails if tail]) and len(set(shares)) == 1:
        log.info(
            f"Of each document that is too long to hold out whole ({len(tails)}), the last "
            f"{shares[0]:.0%} is held out. Give --eval-data to evaluate on unrelated text."
        )
    held = Corpus(corpus.stores, sorted([*whole.values(), *filter(None, tails)]))
    if not 0 < len(held) < len(corpus):
        raise UserError("The corpus is too small to hold any of it out. Give --holdout 0.")
    return held


class _Set:
    """Hashes, in which many others are quickly looked up."""

    def __init__(self, hashes: Iterable[np.ndarray]) -> None:
        every = np.concatenate([np.zeros(0, HASH), *hashes])
        self.hashes = np.unique(every[every != 0])
        self._may_hold = np.zeros(int(_FILTER) + 1, bool)
        self._may_hold[self.hashes & _FILTER] = True

    def find(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the indices of the hashes that the set holds, and their places in it."""
        likely = np.flatnonzero(self._may_hold[hashes & _FILTER])
        places = np.searchsorted(self.hashes, hashes[likely]) % max(1, len(self.hashes))
        found = self.hashes[places] == hashes[likely]
        return likely[found], places[found]


def _sentences(corpus: Corpus, hashes: _HashesOf) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yields each extent's shard, and the bounds and hashes of the sentences that start in it."""
    hashes_of = functools.lru_cache(1)(functools.partial(hashes, corpus))
    for shard, start, end in corpus.extents:
        bounds = corpus.column(shard, "sentences")
        first, last = np.searchsorted(bounds, [start, end])
        yield shard, bounds[first : last + 1], hashes_of(shard).sentences[first:last]


def _without_boilerplate(corpus: Corpus, held: Corpus, hashes: _HashesOf) -> Corpus:
    """Leaves the corpus's commonest sentences to training, unless they are nearly all of `held`."""
    own = _Set(np.array(found) for *_, found in _sentences(held, hashes))
    counts = np.zeros(len(own.hashes), np.int64)
    for *_, found in _sentences(corpus, hashes):
        for at in range(0, len(found), _BLOCK):
            np.add.at(counts, own.find(found[at : at + _BLOCK])[1], 1)
    cuts: list[Extent] = []
    for shard, bounds, found in _sentences(held, hashes):
        index, place = own.find(found)
        index = index[counts[place] > _STOCK_PHRASE]
        runs = _merged(shard, bounds[index], bounds[index + 1])
        cuts += [run for run in runs if run.end - run.start >= _LEAST_TOKENS]
    rest = Corpus(held.stores, _without(held, cuts))
    return rest if len(rest) > min(_FEW_TOKENS, _LEAST_OWN * len(held)) else held


class _Evaluated:
    """The hashes of the `chosen` documents, and of their `text` that is evaluated."""

    def __init__(self, chosen: Corpus, text: Corpus, hashes: _HashesOf) -> None:
        documents, tails = [], []
        hashes_of = functools.lru_cache(1)(functools.partial(hashes, chosen))
        for shard, start, end in chosen.extents:
            bounds, found = chosen.column(shard, "documents"), hashes_of(shard)
            first, last = np.searchsorted(bounds, [start, end])
            if bounds[first] > start:
                first -= 1
                tails.append((found.documents[first], end - start))
            documents.append(np.array(found.documents[first:last]))
        sentences = [np.array(found) for *_, found in _sentences(text, hashes)]
        self.documents, self.sentences = _Set(documents), _Set(sentences)
        self.passages = _Set(hashing.in_a_row(each, _PASSAGE) for each in sentences)
        self.lengths = np.full(len(self.documents.hashes), _WHOLE)
        """For each of the documents, how many tokens at its end are evaluated."""
        for document, length in tails:
            self.lengths[self.documents.hashes == document] = length


def _copies(corpus: Corpus, evaluated: _Evaluated, hashes: _HashesOf) -> list[Extent]:
    """Returns the extents of the corpus that repeat the evaluated text."""
    cuts: list[Extent] = []
    with show_progress("Looking for the evaluated text", len(corpus.shards)) as progress:
        for shard in range(len(corpus.shards)):
            found = hashes(corpus, shard)
            for at in range(0, len(found.documents), _BLOCK):
                bounds = corpus.column(shard, "documents")[at:]
                index, place = evaluated.documents.find(found.documents[at : at + _BLOCK])
                ends = bounds[index + 1]
                cuts += _merged(
                    shard, np.maximum(bounds[index], ends - evaluated.lengths[place]), ends
                )
            for at in range(0, len(found.sentences), _BLOCK):
                bounds = corpus.column(shard, "sentences")[at:]
                block = found.sentences[at : at + _BLOCK + _PASSAGE - 1]
                firsts = evaluated.passages.find(hashing.in_a_row(block, _PASSAGE))[0]
                cuts += _merged(shard, bounds[firsts], bounds[firsts + _PASSAGE])
                index = evaluated.sentences.find(block[:_BLOCK])[0]
                index = index[bounds[index + 1] - bounds[index] >= _LEAST_TOKENS]
                cuts += _merged(shard, bounds[index], bounds[index + 1])
            progress(shard + 1)
    return cuts


def _merged(shard: int, starts: np.ndarray, ends: np.ndarray) -> list[Extent]:
    """Returns ascending spans as extents, with those that touch made one."""
    if not len(starts):
        return []
    is_apart = starts[1:] > ends[:-1]
    starts, ends = starts[np.append(True, is_apart)], ends[np.append(is_apart, True)]
    return [Extent(shard, *span) for span in zip(starts.tolist(), ends.tolist(), strict=True)]


def _united(cuts: list[Extent]) -> list[Extent]:
    """Returns the extents in order, with those that touch or overlap made one."""
    merged: list[Extent] = []
    for cut in sorted(cuts):
        if merged and merged[-1].shard == cut.shard and cut.start <= merged[-1].end:
            merged[-1] = merged[-1]._replace(end=max(merged[-1].end, cut.end))
        else:
            merged.append(cut)
    return merged


def _without(corpus: Corpus, cuts: list[Extent]) -> list[Extent]:
    """Returns what the cuts, which lie within the corpus, leave of it. A document that loses only
    its end keeps its separator."""
    merged, kept, cursor = _united(cuts), [], 0
    for shard, start, end in corpus.extents:
        bounds, separator = corpus.column(shard, "documents"), corpus.shards[shard][0].separator
        if cursor and merged[cursor - 1].shard == shard:  # A cut may span adjacent extents.
            start = max(start, merged[cursor - 1].end)
        while cursor < len(merged) and (cut := merged[cursor])[:2] < (shard, end):
            kept.append(Extent(shard, start, cut.start))
            at = int(np.searchsorted(bounds, cut.start))
            if separator is not None and cut.start < bounds[at] <= cut.end:
                kept.append(Extent(shard, int(bounds[at]) - 1, int(bounds[at])))
            start, cursor = cut.end, cursor + 1
        kept.append(Extent(shard, start, end))
    return [extent for extent in kept if extent.end > extent.start]
