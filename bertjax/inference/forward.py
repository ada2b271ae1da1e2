"""Runs a stream of sequences through the model in packed rows, in flat memory."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from bertjax.batching.examples import Marked
from bertjax.batching.packing import best_fit
from bertjax.inference.network import Network, power_of_two
from bertjax.sharding.hosts import fetch
from bertjax.sharding.mesh import row_shards

T = TypeVar("T")
_Members = list[tuple[int, int]]
"""A batch's sequences: each one's index in its group, and its offset in the flattened batch."""

PACKED_ROW = 128
"""The shortest packed row: long enough for the fast attention kernels, and to be filled well."""
# Tokens in a batch, for each data shard.
_BATCH_TOKENS = {"cpu": 1024, "gpu": 16_384, "tpu": 16_384}
_BATCHES_PACKED_TOGETHER = 16
# How many batches must use another row length to repay its compilation. Measured on a CPU only.
_BATCHES_WORTH_A_SHAPE = {"cpu": 2}
# The head runs on this many positions at a time, for each data shard, to bound the logits' memory.
_HEAD_POSITIONS = {"cpu": 256, "gpu": 2048, "tpu": 2048}


class Reader:
    """Returns the model's outputs at each sequence's marks, the positions that a head reads.

    `states(params, *rows)` gives features [rows, length, width]. `head(params, features, labels)`
    maps the features at the marks to one output row each. Without a head, the features are the
    outputs.
    """

    def __init__(
        self,
        network: Network,
        states: Callable[..., Any],
        head: Callable[..., Any] | None = None,
        rows: int | None = None,
        pack: bool = True,
    ) -> None:
        """`rows` caps the rows in a batch, before padding. None chooses by the device."""
        self._network, self._rows, self._pack = network, rows, pack
        self._states = network.jit(states, "the model")
        self._head = head and network.jit(functools.partial(_head_at, network, head), "the head")
        platform, shards = network.platform, row_shards(network.mesh)
        self._batch_tokens = _BATCH_TOKENS.get(platform, _BATCH_TOKENS["gpu"]) * shards
        self._marks = _HEAD_POSITIONS.get(platform, _HEAD_POSITIONS["gpu"]) * shards
        self._worth_a_shape = _BATCHES_WORTH_A_SHAPE.get(platform, math.inf) * self._batch_tokens

    def read(
        self, jobs: Iterable[tuple[T, int, Iterable[Marked]]], params: Any = None
    ) -> Iterator[tuple[T, Iterator[np.ndarray]]]:
        """Runs the model over each job's sequences, and yields `(key, outputs)` in order.

        A job is `(key, number of sequences, sequences)`. Consume each job's outputs before you take
        the next job. `params` replace the network's own.
        """
        ahead, behind = itertools.tee(jobs)
        every = (sequence for _, _, sequences in ahead for sequence in sequences)
        results = self._results(every, params or self._network.cast_params)
        for key, count, _ in behind:
            yield key, itertools.islice(results, count)

    def _results(self, sequences: Iterator[Marked], params: Any) -> Iterator[np.ndarray]:
        group: list[Marked] = []
        tokens = 0
        for sequence in sequences:
            group.append(sequence)
            tokens += len(sequence.tokens)
            if tokens >= self._batch_tokens * _BATCHES_PACKED_TOGETHER:
                yield from self._run_group(group, params)
                group, tokens = [], 0
        if group:
            yield from self._run_group(group, params)

    def _batches(self, group: list[Marked]) -> Iterator[tuple[int, _Members]]:
        """Yields each batch's row length and members."""
        network, sizes = self._network, np.array([len(sequence.tokens) for sequence in group])
        if self._pack:
            plan = pack_rows(
                sizes, network.length_bucket, network.config.hidden, self._worth_a_shape
            )
        else:
            plan = _one_row_each(sizes, network.length_bucket)
        for length, *places in plan:
            per_batch = self._rows or network.row_bucket(max(1, self._batch_tokens // length))
            batches: dict[int, _Members] = {}
            for number, row, offset in zip(*places, strict=True):
                slot = row % per_batch * length + offset
                batches.setdefault(row // per_batch, []).append((int(number), int(slot)))
            yield from ((length, members) for members in batches.values())

    def _run_group(self, group: list[Marked], params: Any) -> list[np.ndarray]:
        batches = list(self._batches(group))
        results: list[Any] = [None] * len(group)
        launched = (self._launch(group, members, length, params) for length, members in batches)
        for (_, members), collect in zip(batches, _one_ahead(launched), strict=True):
            ends = np.cumsum([len(group[number].marks) for number, _ in members])
            for (number, _), part in zip(members, np.split(collect(), ends[:-1]), strict=True):
                results[number] = part
        return results

    def _launch(
        self, group: list[Marked], members: _Members, length: int, params: Any
    ) -> Callable[[], np.ndarray]:
        """Starts a batch on the devices, and returns a function that waits for its outputs."""
        network = self._network
        count = network.row_bucket(max(slot for _, slot in members) // length + 1)
        tokens, positions, types, ids = arrays = np.zeros((4, count * length), np.int32)
        for identity, (number, slot) in enumerate(members, 1):
            size = len(group[number].tokens)
            span = slice(slot, slot + size)
            tokens[span], positions[span], ids[span] = (
                group[number].tokens,
                np.arange(size),
                identity,
            )
            if (second := group[number].second) is not None:
                types[slot + second : slot + size] = 1
        features = self._states(params, *network.put(list(arrays.reshape(4, count, length))))
        slots = np.concatenate([slot + group[number].marks for number, slot in members])
        if self._head is None:
            return lambda: fetch(features).reshape(count * length, -1)[slots]

        labels = np.concatenate([_labels(group[number]) for number, _ in members])
        size = network.row_bucket(min(self._marks, max(16, power_of_two(len(slots)))))
        table = np.pad(np.stack([slots, labels]), ((0, 0), (0, -len(slots) % size))).astype(
            np.int32
        )
        chunks = np.split(table, table.shape[1] // size, axis=1)
        parts = [self._head(params, features, *network.put(list(chunk))) for chunk in chunks]
        return lambda: np.concatenate([fetch(part) for part in parts])[: len(slots)]


def _one_ahead(items: Iterator[T]) -> Iterator[T]:
    """Takes each item early, so that a batch runs while the host unpacks the one before."""
    waiting = next(items)
    for item in items:
        yield waiting
        waiting = item
    yield waiting


def _labels(sequence: Marked) -> np.ndarray:
    return np.zeros_like(sequence.marks) if sequence.labels is None else sequence.labels


def _head_at(
    network: Network, head: Callable[..., Any], params: Any, features: Any, slots: Any, labels: Any
) -> Any:
    chosen_T1D = features.reshape(-1, 1, features.shape[-1])[slots]
    return head(params, network.backend.place(chosen_T1D, "hidden"), labels[:, None])[:, 0]


class Packed(NamedTuple):
    """Sequences in rows of one length: their indices, and each one's row and offset in it."""

    length: int
    numbers: np.ndarray
    rows: np.ndarray
    offsets: np.ndarray


def _one_row_each(sizes: np.ndarray, bucket: Callable[[int], int]) -> list[Packed]:
    numbers = np.arange(len(sizes))
    return [Packed(bucket(int(sizes.max())), numbers, numbers, np.zeros_like(numbers))]


def pack_rows(
    sizes: np.ndarray, bucket: Callable[[int], int], hidden: int, worth_a_shape: float
) -> list[Packed]:
    """Packs sequences into rows of the one or two lengths that cost least.

    Short rows waste more on padding, and long rows more on attention. `bucket` rounds a length up
    to a shape bucket. A length other than the longest sequence's is used only for `worth_a_shape`
    tokens or more, since it has to be compiled.
    """

    def packed(length: int, numbers: np.ndarray) -> Packed:
        return Packed(length, numbers, *np.array(best_fit(sizes[numbers], length)))

    def cost(plan: list[Packed]) -> int:
        # On a CPU, attention over about twice the hidden size costs as much as all the rest.
        return sum((p.rows.max() + 1) * p.length * (p.length + 2 * hidden) for p in plan)

    length = bucket(int(max(sizes.max(), min(sizes.sum(), PACKED_ROW))))
    whole = packed(length, np.arange(len(sizes)))
    plans = [[whole]]
    if sizes.sum() >= worth_a_shape:
        plans.append([packed(bucket(2 * length), whole.numbers)])
    for shorter in (PACKED_ROW, 2 * PACKED_ROW):
        free = ~np.isin(whole.rows, whole.rows[sizes > shorter])
        if sizes[free].sum() >= worth_a_shape and not free.all():
            stay, move = whole.numbers[~free], whole.numbers[free]
            plans.append([packed(length, stay), packed(shorter, move)])
    return min(plans, key=cost)
