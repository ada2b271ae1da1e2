"""The data loader: the batch of any step, as a pure function of the step's number."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np

from bertjax.batching import packing
from bertjax.batching.examples import Draft, Examples, Marks, Sequences, positions_within
from bertjax.batching.order import Order
from bertjax.batching.packing import Layout, Plan, Shape

_SAMPLED_STEPS = 64
_COMMON_SHARE = 1 / 8
_WEIGHED_STEPS = 1024

S = TypeVar("S")
T = TypeVar("T")

_DEPTH = 2


class Batch(NamedTuple):
    """Packed rows, [A, R, L]: micro-batches, rows, positions. Inside a step, A is gone."""

    tokens: Any
    positions: Any
    types: Any
    sequence_ids: Any
    """0 for padding; otherwise the sequence's number, which is unique within the step."""
    columns: dict[str, Any]
    """Further values for each position, such as targets."""
    tables: dict[str, dict[str, Any]]
    """What heads read, [A, S, T]: T marks for each of S shards of the rows. `slot` is
    row * L + position within the shard, and `weight` is 0 for a mark that is not in use."""

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """The arrays' shapes. Each distinct value needs its own compiled step."""
        return (self.tokens.shape, *(table["slot"].shape for table in self.tables.values()))


class Loaded(NamedTuple):
    """This host's part of a step's batch."""

    batch: Batch
    tokens: int
    """The step's tokens on all hosts, without padding."""


class _Step(NamedTuple):
    drafts: list[Draft]
    ids: np.ndarray
    plan: Plan
    layout: Layout


class Batches:
    """Loads the batches of a run. Step s has examples s * size to (s + 1) * size of `order`.

    Without a `limit` on the number of examples, there is no last step.
    """

    def __init__(
        self,
        sources: Sequence[Examples],
        order: Order,
        size: int,
        layout: Layout,
        shards: Sequence[int] | None = None,
        limit: int | None = None,
        like: "Batches | None" = None,
    ) -> None:
        """`shards` are the data-parallel shards that this host fills: all by default. `like` is a
        loader whose shape buckets this one uses too, so that the same programs serve both."""
        self._like = like
        self.sources, self.size, self.layout, self.limit = sources, size, layout, limit
        self._order = order
        self._shards = np.arange(layout.shards) if shards is None else np.asarray(shards)

    def __len__(self) -> int:
        if self.limit is None:
            raise TypeError("Training batches have no end.")
        return -(-self.limit // self.size)

    def __bool__(self) -> bool:
        return self.limit != 0

    @property
    def shapes(self) -> list[Shape]:
        """The shape buckets of the heaviest step's layout, which is usually every step's."""
        return self._buckets(self._plan(self.heaviest_step))

    @functools.cached_property
    def _usual_shapes(self) -> dict[Layout, list[Shape]]:
        """Each common layout's buckets. They come from the first steps, so resuming keeps them."""
        if self._like is not None:
            return self._like._usual_shapes
        plans, count = collections.defaultdict(list), self._at_most(_SAMPLED_STEPS)
        for step in map(self._plan, range(count)):
            plans[step.layout].append(step.plan)
        return {
            layout: packing.usual_shapes(some, layout.shape_cost * (count / len(some)))
            for layout, some in plans.items()
            if len(some) >= _COMMON_SHARE * count
        }

    def _buckets(self, step: _Step) -> list[Shape]:
        return self._usual_shapes.get(step.layout) or [packing.rare_bucket(step.plan.needs)]

    def _at_most(self, steps: int) -> int:
        return steps if self.limit is None else min(steps, len(self))

    @functools.cached_property
    def heaviest_step(self) -> int:
        """The step whose memory stands for all: the first, unless the layout varies by step."""
        if self.layout.most_tokens == math.inf:
            return 0

        def tokens(number: int) -> int:
            step = self._plan(number)
            return step.plan.needs.rows * step.layout.length

        return max(range(self._at_most(_WEIGHED_STEPS)), key=tokens)

    @property
    def growth(self) -> float:
        """The rows of the first overflow bucket, as a multiple of the heaviest step's rows."""
        plan = self._plan(self.heaviest_step).plan
        first = packing.bucket(self.shapes, plan.needs, plan.most_rows)
        return packing.next_rung(self.shapes[-1], plan.most_rows).rows / first.rows

    def accumulated(self, accumulation: int, like: "Batches | None" = None) -> "Batches":
        """Returns a loader of the same examples, split into this many micro-batches."""
        if accumulation == self.layout.accumulation:
            return self
        cost = self.layout.shape_cost * self.layout.accumulation / accumulation
        layout = dataclasses.replace(self.layout, accumulation=accumulation, shape_cost=cost)
        shards = self._shards.tolist()
        return Batches(self.sources, self._order, self.size, layout, shards, self.limit, like)

    def load(self, step: int) -> Loaded:
        """Plans the whole step, and reads and packs the rows of this host's shards."""
        drafts, ids, plan, layout = planned = self._plan(step)
        lengths = np.concatenate([draft.lengths for draft in drafts])
        mine = np.isin(plan.shard, self._shards)
        parts, first = [], 0
        for draft in drafts:
            parts.append(draft.fill(np.flatnonzero(mine[first : first + len(draft.lengths)])))
            parts[-1] = _renumber(parts[-1], int(mine[:first].sum()))
            first += len(draft.lengths)
        local = Plan(
            plan.micro[mine],
            np.searchsorted(self._shards, plan.shard[mine]),
            plan.row[mine],
            plan.offset[mine],
            packing.bucket(self._buckets(planned), plan.needs, plan.most_rows),
            plan.most_rows,
        )
        batch = self._lay_out(_join(parts), lengths[mine], ids[mine], local, layout)
        return Loaded(batch, int(lengths.sum()))

    def _plan(self, step: int) -> _Step:
        start = step * self.size
        count = self.size if self.limit is None else min(self.size, self.limit - start)
        drafts, owners = [], []
        for source, places, picks in self._order.picks(start, count):
            drafts.append(self.sources[source].draft(picks))
            owners.append(places if drafts[-1].owner is None else places[drafts[-1].owner])
        owner = np.concatenate(owners)
        lengths = np.concatenate([draft.lengths for draft in drafts])
        slots = {name: np.concatenate([d.slots[name] for d in drafts]) for name in drafts[0].slots}
        ids = 1 + np.argsort(np.argsort(owner, kind="stable"))
        layout = self.layout.for_step(lengths, owner)
        return _Step(drafts, ids, packing.plan(lengths, owner, slots, layout), layout)

    def _lay_out(
        self, sequences: Sequences, lengths: np.ndarray, ids: np.ndarray, plan: Plan, layout: Layout
    ) -> Batch:
        """Scatters the sequences and their marks into the padded arrays of a batch."""
        micros, shards, length = layout.accumulation, len(self._shards), layout.length
        group = plan.micro * shards + plan.shard
        first_slot = plan.row * length + plan.offset
        positions = positions_within(lengths)
        where = np.repeat(group * plan.needs.rows * length + first_slot, lengths) + positions

        def rows(values: np.ndarray) -> np.ndarray:
            return _scatter(values, where, (micros, shards * plan.needs.rows, length))

        def table(marks: Marks, size: int) -> dict[str, np.ndarray]:
            groups = group[marks.sequence]
            counts = np.bincount(groups, minlength=1)
            if counts.max() > size:
                raise ValueError("A draft's slots promised fewer marks than its sequences have.")
            rank = np.empty_like(groups)
            rank[np.argsort(groups, kind="stable")] = positions_within(counts)
            slot = first_slot[marks.sequence] + marks.position
            values = {"slot": slot, "weight": np.ones(len(slot)), **marks.values}
            places, shape = groups * size + rank, (micros, shards, size)
            return {name: _scatter(column, places, shape) for name, column in values.items()}

        return Batch(
            tokens=rows(sequences.tokens),
            positions=rows(positions),
            types=rows(_types(sequences)),
            sequence_ids=rows(np.repeat(ids, lengths)),
            columns={name: rows(values) for name, values in sequences.columns.items()},
            tables={k: table(marks, plan.needs.slots[k]) for k, marks in sequences.tables.items()},
        )


def _scatter(values: np.ndarray, where: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    each = values.shape[1:]
    result = np.zeros((*shape, *each), np.float32 if values.dtype.kind == "f" else np.int32)
    result.reshape(-1, *each)[where] = values
    return result


def _types(sequences: Sequences) -> np.ndarray:
    return np.zeros_like(sequences.tokens) if sequences.types is None else sequences.types


def _renumber(part: Sequences, first: int) -> Sequences:
    tables = {k: Marks(m.sequence + first, m.position, m.values) for k, m in part.tables.items()}
    return Sequences(part.tokens, part.types, part.columns, tables)


def _join(parts: list[Sequences]) -> Sequences:
    """Concatenates the sequences of several sources."""
    if len(parts) == 1:
        return parts[0]

    def marks(each: list[Marks]) -> Marks:
        return Marks(
            np.concatenate([m.sequence for m in each]),
            np.concatenate([m.position for m in each]),
            {name: np.concatenate([m.values[name] for m in each]) for name in each[0].values},
        )

    return Sequences(
        np.concatenate([part.tokens for part in parts]),
        np.concatenate([_types(part) for part in parts]),
        {name: np.concatenate([part.columns[name] for part in parts]) for name in parts[0].columns},
        {name: marks([part.tables[name] for part in parts]) for name in parts[0].tables},
    )


def prefetch(load: Callable[[S], T], steps: Iterable[S]) -> Generator[T, None, None]:
    """Yields `load(step)` for each step, loading a few ahead on a thread."""
    with ThreadPoolExecutor(1, thread_name_prefix="prefetch") as pool:
        pending: collections.deque[Future[T]] = collections.deque()
        for step in steps:
            pending.append(pool.submit(load, step))
            if len(pending) > _DEPTH:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
