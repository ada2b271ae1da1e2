import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bertjax.batching import packing
from bertjax.batching.batches import Batches
from bertjax.batching.examples import Draft, Marks, Sequences
from bertjax.batching.order import Order
from bertjax.batching.packing import Layout
from tests.support import batches_of


class Labelled:
    """Example i has the given sequences, all made of the token first + i, marked at their ends."""

    def __init__(self, lengths, first=1):
        self.lengths, self.first = lengths, first

    def __len__(self):
        return len(self.lengths)

    def draft(self, picks):
        owner = np.repeat(np.arange(len(picks.index)), [len(self.lengths[i]) for i in picks.index])
        lengths = np.concatenate([self.lengths[i] for i in picks.index])

        def fill(chosen):
            label = self.first + picks.index[owner[chosen]]
            marks = Marks(np.arange(len(chosen)), lengths[chosen] - 1, {"label": label})
            return Sequences(np.repeat(label, lengths[chosen]), tables={"ends": marks})

        return Draft(lengths, fill, {"ends": np.ones_like(lengths)}, owner)


def sequences_in(batch):
    """{id: (token, length, micro-batch)}, having checked that each lies whole and is marked."""
    found = {}
    for number in np.unique(batch.sequence_ids[batch.sequence_ids > 0]):
        where = batch.sequence_ids == number
        micro, row, column = np.nonzero(where)
        assert len({*zip(micro, row, batch.tokens[where], strict=True)}) == 1
        assert batch.positions[where].tolist() == (column - column[0]).tolist()
        found[number] = (batch.tokens[where][0], len(column), micro[0])
    table = batch.tables["ends"]
    used = table["weight"] > 0

    def marked(values):
        return np.take_along_axis(values.reshape(*used.shape[:2], -1), table["slot"], 2)[used]

    assert sorted(marked(batch.sequence_ids)) == sorted(found)
    assert (marked(batch.tokens) == table["label"][used]).all()
    return found


@given(
    st.lists(st.lists(st.integers(1, 16), min_size=1, max_size=3), min_size=1, max_size=20),
    st.sampled_from([1, 2, 8]),
    st.sampled_from([1, 3]),
    st.booleans(),
)
def test_every_sequence_is_laid_out_whole_with_its_example(lengths, shards, accumulation, pack):
    examples, size = Labelled(lengths), len(lengths)
    layout = {"shards": shards, "accumulation": accumulation, "pack": pack}
    batch, tokens = batches_of(examples, size, 16, limit=size, **layout).load(0)
    found = sequences_in(batch)
    expected = [(i + 1, n) for i, each in enumerate(lengths) for n in each]
    assert sorted(entry[:2] for entry in found.values()) == sorted(expected)
    assert len({(token, micro) for token, _, micro in found.values()}) == size
    assert tokens == sum(n for _, n in expected)
    plain = sequences_in(batches_of(examples, size, 16, limit=size).load(0).batch)
    assert {k: v[:2] for k, v in found.items()} == {k: v[:2] for k, v in plain.items()}


def test_a_host_fills_only_its_own_rows_and_sources_mix():
    lengths = np.random.default_rng(0).integers(1, 17, (40, 1))
    sources = [Labelled(lengths), Labelled(lengths, first=100)]
    arguments = (sources, Order([40, 40], [1, 1], 0), 20, Layout(16, shards=4, accumulation=2))
    whole = Batches(*arguments).load(7).batch
    part = Batches(*arguments, shards=[2, 3]).load(7).batch
    assert sum(token >= 100 for token, _, _ in sequences_in(whole).values()) == 10
    np.testing.assert_array_equal(part.tokens, np.split(whole.tokens, 2, axis=1)[1])
    np.testing.assert_array_equal(part.tables["ends"]["slot"], whole.tables["ends"]["slot"][:, 2:])


def test_a_short_last_batch_keeps_the_shape_and_repeats_nothing():
    batches = batches_of(Labelled([[16]] * 10), 4, 16, limit=10)
    loaded = [batches.load(step).batch for step in range(len(batches))]
    assert {batch.tokens.shape for batch in loaded} == {(1, 4, 16)}
    tokens = [entry[0] for batch in loaded for entry in sequences_in(batch).values()]
    assert sorted(tokens) == list(range(1, 11))


def test_a_step_that_needs_more_room_gets_a_larger_bucket():
    usual = packing.Shape(16, {"mlm": 80})
    assert packing.bucket([usual], packing.Shape(9, {"mlm": 80}), 20) == usual
    larger = packing.Shape(18, {"mlm": 90})
    assert packing.bucket([usual], packing.Shape(17, {"mlm": 1}), 20) == larger
    assert packing.bucket([usual], packing.Shape(1, {"mlm": 81}), 20) == larger
    assert packing.bucket([usual], packing.Shape(17, {"mlm": 1}), 17).rows == 17


@pytest.mark.parametrize(
    ("cost", "rows"), [(math.inf, [16]), (3, [12, 16]), (0.5, [10, 12, 16]), (0, [10, 11, 12, 16])]
)
def test_a_shape_is_added_only_if_it_saves_more_rows_than_it_costs(cost, rows):
    # The mean is 11.1 and the deviation 1.47. Against 16, a shape of 12 saves 3.8 rows a step;
    # then one of 10 saves 0.9, and then one of 11 saves 0.2.
    needed = [10] * 9 + [11] * 4 + [12] * 6 + [16]
    plans = [packing.Plan(*[None] * 4, packing.Shape(count, {}), 99) for count in needed]
    shapes = packing.usual_shapes(plans, cost)
    assert [shape.rows for shape in shapes] == rows
    assert packing.bucket(shapes, packing.Shape(11, {}), 99).rows == min(r for r in rows if r >= 11)


def test_mixed_lengths_fill_their_rows():
    lengths = np.random.default_rng(0).integers(8, 100, (2000, 1))
    batch, tokens = batches_of(Labelled(lengths), 256, 128).load(0)
    assert tokens / (128 * batch.sequence_ids.any(axis=-1).sum()) > 0.96


def test_a_sequence_longer_than_a_row_is_not_cut():
    with pytest.raises(ValueError, match="do not suit rows of 16"):
        batches_of(Labelled([[17]]), 1, 16).load(0)
