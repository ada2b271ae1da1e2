"""The lengths of packed rows."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bertjax.inference.forward import pack_rows
from bertjax.inference.network import power_of_two


def plan(sizes, worth=2048):
    return pack_rows(np.array(sizes), lambda n: min(max(16, power_of_two(n)), 512), 768, worth)


@given(st.lists(st.integers(1, 60) | st.integers(1, 512), min_size=1, max_size=60))
def test_each_sequence_has_one_place_of_its_own(sizes):
    parts = plan(sizes, worth=100)
    assert sorted(number for part in parts for number in part.numbers) == list(range(len(sizes)))
    for length, numbers, rows, offsets in parts:
        used = np.zeros((rows.max() + 1, length), int)
        for number, row, offset in zip(numbers, rows, offsets, strict=True):
            used[row, offset : offset + sizes[number]] += 1
        assert used.max() == 1
        assert used.sum() == sum(sizes[number] for number in numbers)


@pytest.mark.parametrize(
    ("sizes", "lengths"),
    [
        ([500] + [20] * 200, [512, 128]),
        ([500] + [20] * 50, [512]),  # Too few to compile for.
        ([80] * 100, [256]),  # Three share a row, where one would fill a short row badly.
        ([200] + [80] * 100, [256]),
        ([20] * 200, [128]),
    ],
)
def test_rows_are_as_long_as_suits_the_texts(sizes, lengths):
    assert [part.length for part in plan(sizes)] == lengths
    assert [part.length for part in plan(sizes, math.inf)] == [max(128, power_of_two(max(sizes)))]
