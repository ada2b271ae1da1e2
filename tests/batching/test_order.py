import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from bertjax.batching.order import Order, fold, permute


@given(st.integers(1, 3000), st.integers(0, 2**32))
def test_a_shuffle_is_a_permutation(size, seed):
    assert sorted(permute(np.arange(size), size, fold(seed, 0))) == list(range(size))


def test_a_shuffle_sends_an_index_anywhere_alike():
    landed = permute(np.full(20_000, 3), 37, fold(0, np.arange(20_000)))
    assert stats.chisquare(np.bincount(landed)).pvalue > 0.001


def test_each_epoch_has_every_example_once_in_a_new_order_with_new_keys():
    [(_, _, picks)] = Order([50], [1], seed=0).picks(0, 100)
    assert sorted(picks.index[:50]) == sorted(picks.index[50:]) == list(range(50))
    assert (picks.index[:50] != picks.index[50:]).mean() > 0.8
    assert len(set(picks.key)) == 100


def test_a_far_step_of_a_huge_corpus_needs_no_earlier_one():
    order = Order([2**34], [1], seed=0)
    [(_, _, wide)], [(_, _, narrow)] = order.picks(2**40, 256), order.picks(2**40 + 100, 5)
    assert wide.index[100:105].tolist() == narrow.index.tolist()
    assert wide.index.max() > 2**33


def test_sources_mix_by_weight_in_every_batch_and_each_is_read_whole():
    order, small = Order([10_000, 90], [3, 1], seed=0), []
    for step in range(9):
        (_, many, _), (_, few, picks) = order.picks(40 * step, 40)
        assert (len(many), len(few)) == (30, 10)
        small += picks.index.tolist()
    assert sorted(small) == list(range(90))
