"""Streams sequences through the model in packed rows, and reads outputs at marked positions."""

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

# MERGED: Chooses the length of packed rows. Short rows waste more room, and long ones more
# MERGED: attention.

PACKED_ROW = 128
"""What the fast attention kernels want, and enough for short texts to fill a row well."""


class Packed(NamedTuple):
    """Some sequences, by their numbers, in rows of one length."""

    length: int
    numbers: np.ndarray
    rows: np.ndarray
    offsets: np.ndarray


def apart(sizes: np.ndarray, bucket: Callable[[int], int]) -> list[Packed]:
    numbers = np.arange(len(sizes))
    return [Packed(bucket(int(sizes.max())), numbers, numbers, np.zeros_like(numbers))]


def together(
    sizes: np.ndarray, bucket: Callable[[int], int], hidden: int, worth_a_shape: float
) -> list[Packed]:
    """`bucket` rounds a length up to one that may be compiled. Only `worth_a_shape` tokens or more
    get rows of any length but the one that the longest sequence needs."""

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


T = TypeVar("T")
Members = list[tuple[int, int]]
"""The numbers of a batch's requests, each with its first slot in the batch."""

# Tokens in a batch, for each shard of the rows.
BATCH_TOKENS = {"cpu": 1024, "gpu": 16_384, "tpu": 16_384}
BATCHES_PACKED_TOGETHER = 16
# The batches for which another length of row is worth compiling, where that has been measured.
WORTH_A_SHAPE = {"cpu": 2}
# Logits are made for this many marks at a time, for each shard.
MARKS = {"cpu": 256, "gpu": 2048, "tpu": 2048}


class Reader:
    """`states(params, *rows)` gives features [R, L, D]. `head(params, features, labels)` turns
    those of some marks into an array with a row for each; without one, they are the result."""

    def __init__(
        self,
        network: Network,
        states: Callable[..., Any],
        head: Callable[..., Any] | None = None,
        rows: int | None = None,
        pack: bool = True,
    ) -> None:
        """`rows` is the most that a batch fills; padding then gives each shard a power of two.
        None suits the device."""
        self._network, self._rows, self._pack = network, rows, pack
        self._states = network.jit(states)
        self._head = head and network.jit(functools.partial(_at_slots, network, head))
        platform, shards = network.mesh.devices.flat[0].platform, row_shards(network.mesh)
        self._batch_tokens = BATCH_TOKENS.get(platform, BATCH_TOKENS["gpu"]) * shards
        self._marks = MARKS.get(platform, MARKS["gpu"]) * shards
        self._worth_a_shape = WORTH_A_SHAPE.get(platform, math.inf) * self._batch_tokens

    def read(
        self, jobs: Iterable[tuple[T, int, Iterable[Marked]]], params: Any = None
    ) -> Iterator[tuple[T, Iterator[np.ndarray]]]:
        """Each job is anything, its number of requests, and those. Gives that back with a result
        for each request, to be used up before the next job is asked for. `params` replace the
        network's own."""
        ahead, behind = itertools.tee(jobs)
        every = (request for _, _, requests in ahead for request in requests)
        results = self._results(every, params or self._network.cast_params)
        for item, count, _ in behind:
            yield item, itertools.islice(results, count)

    def _results(self, requests: Iterator[Marked], params: Any) -> Iterator[np.ndarray]:
        group: list[Marked] = []
        tokens = 0
        for request in requests:
            group.append(request)
            tokens += len(request.tokens)
            if tokens >= self._batch_tokens * BATCHES_PACKED_TOGETHER:
                yield from self._run_group(group, params)
                group, tokens = [], 0
        if group:
            yield from self._run_group(group, params)

    def _batches(self, group: list[Marked]) -> Iterator[tuple[int, Members]]:
        """Each with the length of its rows."""
        network, sizes = self._network, np.array([len(request.tokens) for request in group])
        if self._pack:
            plan = together(
                sizes, network.length_bucket, network.config.hidden, self._worth_a_shape
            )
        else:
            plan = apart(sizes, network.length_bucket)
        for length, *places in plan:
            per_batch = self._rows or network.row_bucket(max(1, self._batch_tokens // length))
            batches: dict[int, Members] = {}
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
        self, group: list[Marked], members: Members, length: int, params: Any
    ) -> Callable[[], np.ndarray]:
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
    """Keeps one batch under way while the host unpacks the one before."""
    waiting = next(items)
    for item in items:
        yield waiting
        waiting = item
    yield waiting


def _labels(request: Marked) -> np.ndarray:
    return np.zeros_like(request.marks) if request.labels is None else request.labels


def _at_slots(
    network: Network, head: Callable[..., Any], params: Any, features: Any, slots: Any, labels: Any
) -> Any:
    chosen_T1D = features.reshape(-1, 1, features.shape[-1])[slots]
    return head(params, network.backend.place(chosen_T1D, "hidden"), labels[:, None])[:, 0]
