"""The order of the examples, and the stateless random numbers that all batching uses.

Each random choice is a hash of its coordinates, such as seed, epoch and index. So any step can be
computed without the earlier ones, and a checkpoint needs no state of a data loader.
"""

import bisect
import enum
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bertjax.batching.examples import Picks

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_FIRST, _SECOND = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)

_MIXTURE_PERIOD = 2**16


class Place(NamedTuple):
    """How far a source has been read."""

    key: int
    """Seeds the source's shuffles and masks."""
    drawn: int
    """The examples that have been drawn, over all epochs. Below 0, so many are left of an epoch
    that a branch has carried over, which comes before the first."""


def first_place(seed: int, phase: int, source: int) -> Place:
    return Place(int(fold(seed, Salt.ORDER, phase, source)[0]), 0)


class Order:
    """An endless stream of examples that mixes sources by weight, reshuffling each per epoch."""

    def __init__(
        self,
        sizes: Sequence[int],
        weights: Sequence[float],
        seed: int = 0,
        phase: int = 0,
        stages: Sequence[int] = (),
        position: int = 0,
        places: Sequence[Place] = (),
        rests: Sequence[np.ndarray | None] = (),
    ) -> None:
        """`stages` has the number of examples before each masking stage. To go on from an earlier
        order, give its `position` in the mixture and each source's place, instead of a seed.
        `rests` has the spans of the examples with which each source ends a carried epoch."""
        self._rests = rests
        self._sizes, self._stages, self._position = sizes, stages, position
        self._places = places or [first_place(seed, phase, n) for n in range(len(weights))]
        shares = np.asarray(weights, float) / sum(weights)
        self._turns = np.maximum(1, np.round(shares * _MIXTURE_PERIOD)).astype(np.int64)
        # Each source's turns are spaced evenly through one period, so every batch has the mix.
        source = np.repeat(np.arange(len(weights)), self._turns)
        turn = np.concatenate([np.arange(count) for count in self._turns])
        by_time = np.argsort((turn + 0.5) / self._turns[source], kind="stable")
        self._source, self._turn = source[by_time], turn[by_time]
        self._turns_before = self._turns_within(position)

    def _turns_within(self, count: int) -> np.ndarray:
        """Returns each source's turns among the first `count` of the mixture."""
        periods, rest = divmod(count, len(self._source))
        return periods * self._turns + np.bincount(self._source[:rest], minlength=len(self._turns))

    def draws_within(self, count: int) -> np.ndarray:
        """Returns how many of the first `count` examples come from each source."""
        return self._turns_within(self._position + count) - self._turns_before

    def places_after(self, count: int) -> list[Place]:
        """Returns each source's place once `count` examples have been drawn."""
        turns = self.draws_within(count).tolist()
        return [Place(key, drawn + n) for (key, drawn), n in zip(self._places, turns, strict=True)]

    def picks(self, start: int, count: int) -> list[tuple[int, np.ndarray, Picks]]:
        """Returns (source, positions in the batch, picks) for `count` examples from `start`."""
        period, within = np.divmod(self._position + start + np.arange(count), len(self._source))
        stage = bisect.bisect(self._stages, start) - 1 if self._stages else None
        found = []
        for source in np.unique(self._source[within]).tolist():
            places = np.flatnonzero(self._source[within] == source)
            turn = period[places] * self._turns[source] + self._turn[within[places]]
            key, drawn = self._places[source]
            number = drawn + turn - self._turns_before[source]
            if left := int(np.count_nonzero(number < 0)):
                found.append((source, places[:left], self._carried(source, number[:left], stage)))
                if left == len(places):
                    continue
            places, (epoch, rank) = places[left:], np.divmod(number[left:], self._sizes[source])
            epoch_key = fold(np.uint64(key), epoch)
            index = permute(rank, self._sizes[source], epoch_key)
            picks = Picks(index, fold(epoch_key, Salt.EXAMPLE, index), epoch_key, stage)
            found.append((source, places, picks))
        return found

    def _carried(self, source: int, index: np.ndarray, stage: int | None) -> Picks:
        rest = self._rests[source]
        assert rest is not None
        epoch_key = fold(np.uint64(self._places[source].key), np.full(len(index), -1))
        return Picks(index, fold(epoch_key, Salt.EXAMPLE, index), epoch_key, stage, rest[index])


class Salt(enum.IntEnum):
    """A constant for each kind of random choice. Stored runs rely on these, so none may change."""

    ORDER = 1
    EXAMPLE = 2
    HOLDOUT = 3
    SHORT = 4
    SHORT_LENGTH = 5
    SPLIT = 6
    IS_RANDOM = 7
    PARTNER = 8
    TARGET_COUNT = 9
    TARGET = 10
    DISGUISE = 11
    REPLACEMENT = 12
    WINDOW = 13


def fold(state: ArrayLike, *coordinates: ArrayLike) -> np.ndarray:
    """Hashes coordinates into `state`: 64 bits for each element of the broadcast arguments."""
    hashed = np.atleast_1d(state).astype(np.uint64, copy=False)
    for coordinate in coordinates:
        step = _mix((np.atleast_1d(coordinate).astype(np.uint64) + np.uint64(1)) * _GOLDEN)
        hashed = _mix(hashed + step)
    return hashed


def _mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64's finalizer."""
    x = (x ^ (x >> np.uint64(30))) * _FIRST
    x = (x ^ (x >> np.uint64(27))) * _SECOND
    return x ^ (x >> np.uint64(31))


def uniform(hashed: np.ndarray) -> np.ndarray:
    """Turns hashes into floats in [0, 1)."""
    return (hashed >> np.uint64(11)) * 2.0**-53


def below(hashed: np.ndarray, limit: ArrayLike) -> np.ndarray:
    """Turns hashes into integers in [0, limit)."""
    return (hashed % np.asarray(limit).astype(np.uint64)).astype(np.int64)


def permute(index: np.ndarray, size: int, key: np.ndarray) -> np.ndarray:
    """Where `index` goes in a shuffle of range(size), at a cost that does not grow with size.

    A Feistel network shuffles the next power of four; values past `size` go round again.
    """
    half = np.uint64(max(1, ((size - 1).bit_length() + 1) // 2))
    low = np.uint64((1 << int(half)) - 1)
    value = index.astype(np.uint64)
    round_keys = np.broadcast_to(fold(key, np.arange(6)[:, None]), (6, len(value)))
    pending = np.arange(len(value))
    while len(pending):
        left, right = value[pending] >> half, value[pending] & low
        for round_key in round_keys[:, pending]:
            left, right = right, left ^ (_mix(right + round_key) & low)
        value[pending] = (left << half) | right
        pending = pending[value[pending] >= size]
    return value.astype(np.int64)
