"""Token stores read as one long stream, and the holding out of documents from it."""

import functools
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bertjax import files
from bertjax.data.hashing import Salt, fold, permute
from bertjax.data.store import Shard, TokenStore
from bertjax.errors import UserError

log = logging.getLogger(__name__)

MOST_HELD_OUT_DOCUMENTS = 10_000
# Each mapped file holds a descriptor, and 256 is the usual limit on a Mac.
OPEN_COLUMNS = 128


class Stretch(NamedTuple):
    """Consecutive tokens of one shard, separators included."""

    shard: int
    start: int
    end: int


class Structure(NamedTuple):
    """Some consecutive documents, in the stream's coordinates. Ends leave out separators."""

    document_starts: np.ndarray
    document_ends: np.ndarray
    sentence_starts: np.ndarray


@functools.lru_cache(OPEN_COLUMNS)
def _column(corpus: "Corpus", shard: int, name: str) -> np.ndarray:
    store, entry = corpus.shards[shard]
    return store.column(entry, name)


def join(corpora: Sequence["Corpus"]) -> "Corpus":
    stores: list[TokenStore] = []
    stretches: list[Stretch] = []
    for corpus in corpora:
        first = sum(len(store.shards) for store in stores)
        stretches += [stretch._replace(shard=first + stretch.shard) for stretch in corpus.stretches]
        stores += corpus.stores
    return Corpus(stores, stretches)


class Corpus:
    """Some stretches of some stores, end to end. By default, all of every store."""

    def __init__(self, stores: Sequence[TokenStore], stretches: Sequence[Stretch] | None = None):
        self.stores = stores
        self.shards: list[tuple[TokenStore, Shard]] = [(s, e) for s in stores for e in s.shards]
        if stretches is None:
            stretches = [Stretch(i, 0, entry.tokens) for i, (_, entry) in enumerate(self.shards)]
        self.stretches = [stretch for stretch in stretches if stretch.end > stretch.start]
        self._edges = np.cumsum([0, *(end - start for _, start, end in self.stretches)])
        self._shard, self._start, _ = np.array(self.stretches, np.int64).reshape(-1, 3).T

    def __len__(self) -> int:
        return int(self._edges[-1])

    @property
    def fingerprint(self) -> str:
        return files.digest([[store.fingerprint for store in self.stores], self.stretches])

    def tokens(self, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """The tokens of several spans, end to end. A span that passes the end wraps round."""
        parts = [_column(self, s, "tokens")[a:b] for s, a, b in self._locate(starts, lengths)]
        return np.concatenate([np.zeros(0, np.int32), *parts], dtype=np.int32, casting="unsafe")

    def word_starts(self, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        parts = [np.zeros(0, np.uint8)]
        for shard, start, end in self._locate(starts, lengths):
            packed = _column(self, shard, "words")[start // 8 : (end + 7) // 8]
            parts.append(np.unpackbits(packed, bitorder="little")[start % 8 :][: end - start])
        return np.concatenate(parts).astype(bool)

    def _locate(self, starts: np.ndarray, lengths: np.ndarray) -> Iterator[tuple[int, int, int]]:
        starts = starts % len(self)
        stretch = np.searchsorted(self._edges, starts, side="right") - 1
        local = self._start[stretch] + starts - self._edges[stretch]
        for index, start, wanted in zip(
            stretch.tolist(), local.tolist(), lengths.tolist(), strict=True
        ):
            while wanted:
                shard, _, end = self.stretches[index]
                taken = min(wanted, end - start)
                yield shard, start, start + taken
                wanted -= taken
                if wanted:
                    index = (index + 1) % len(self.stretches)
                    start = self.stretches[index].start

    def structure(self, block: int = 50_000) -> Iterator[Structure]:
        """Every document and sentence, a block of documents at a time."""
        for (shard, start, end), edge in zip(self.stretches, self._edges, strict=False):
            documents = _column(self, shard, "documents")
            sentences = _column(self, shard, "sentences")
            gap = int(self.shards[shard][0].separator is not None)
            first = int(np.searchsorted(documents, start, side="right")) - 1
            last = int(np.searchsorted(documents, end))
            for at in range(first, last, block):
                bounds = documents[at : min(at + block, last) + 1]
                starts, ends = np.maximum(bounds[:-1], start), np.minimum(bounds[1:] - gap, end)
                low, high = np.searchsorted(sentences, [starts[0], ends[-1]])
                shift, real = edge - start, ends > starts
                if real.any():
                    yield Structure(
                        starts[real] + shift, ends[real] + shift, sentences[low:high] + shift
                    )

    def sample(self, tokens: int, span: int = 1024) -> np.ndarray:
        """All the tokens if they are few, and otherwise evenly spaced spans of them."""
        if len(self) <= tokens:
            return self.tokens(np.array([0]), np.array([len(self)]))
        starts = np.linspace(0, len(self) - span, tokens // span).astype(np.int64)
        return self.tokens(starts, np.full(len(starts), span))

    def hold_out(self, share: float, documents: int = 1) -> tuple["Corpus", "Corpus"]:
        """Splits into training and held-out text, the latter with at least `documents` documents.

        The choice depends on the corpus alone, so runs with different seeds can be compared.
        """
        documents = min(documents, self._documents)
        held = sorted(self._whole_documents(share, documents) or self._tails(share, documents))
        kept, cursor = [], 0
        for shard, start, end in self.stretches:
            while cursor < len(held) and held[cursor].shard == shard:
                kept.append(Stretch(shard, start, held[cursor].start))
                start, cursor = held[cursor].end, cursor + 1
            kept.append(Stretch(shard, start, end))
        return Corpus(self.stores, kept), Corpus(self.stores, held)

    @property
    def _documents(self) -> int:
        return sum(entry.documents for _, entry in self.shards)

    def _shuffled_documents(self) -> Iterator[Stretch]:
        edges = np.cumsum([0, *(entry.documents for _, entry in self.shards)])
        ranks = np.arange(min(edges[-1], MOST_HELD_OUT_DOCUMENTS))
        for number in permute(ranks, int(edges[-1]), fold(0, Salt.HOLDOUT)).tolist():
            shard = int(np.searchsorted(edges, number, side="right")) - 1
            bounds = _column(self, shard, "documents")[number - edges[shard] :][:2]
            yield Stretch(shard, *bounds.tolist())

    def _whole_documents(self, share: float, documents: int) -> list[Stretch]:
        """Nothing if the documents are too few or too large to give up whole."""
        target = share * len(self)
        # A small document limit keeps one book from being the whole of the held-out text.
        for largest in (target / 4, target, max(target, len(self) / 8)):
            held: list[Stretch] = []
            total = 0
            for document in self._shuffled_documents():
                if total >= target and len(held) >= documents:
                    break
                if document.end - document.start <= largest:
                    held.append(document)
                    total += document.end - document.start
            enough = total >= target or len(held) >= MOST_HELD_OUT_DOCUMENTS / 2
            if enough and documents <= len(held) <= self._documents - documents:
                return held
        return []

    def _tails(self, share: float, documents: int) -> list[Stretch]:
        held = []
        for shard, start, end in self._shuffled_documents():
            sentences = _column(self, shard, "sentences")
            cut = end - max(2, round(share * (end - start)))
            boundary = int(sentences[np.searchsorted(sentences, cut, side="right") - 1])
            cut = boundary if boundary > start and cut - boundary <= end - cut else cut
            if cut > start:
                held.append(Stretch(shard, cut, end))
        if len(held) < documents:
            raise UserError("The corpus is too small to hold any of it out. Give --holdout 0.")
        log.warning(
            f"The documents are too few to hold out whole, so the last {share:.0%} of each is held "
            "out. Give --eval-data to evaluate on unrelated text."
        )
        return held
