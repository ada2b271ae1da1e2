"""Comparisons with transformers that several test files share."""

import numpy as np

from tests import oracle


def assert_close(what, ours, theirs):
    """To 1e-4, or to that share of the largest value where it is above 1."""
    theirs = np.asarray(theirs)
    assert np.shape(ours) == theirs.shape
    error = np.abs(ours - theirs).max()
    print(f"{what}: largest error {error:.1e}, in values up to {np.abs(theirs).max():.1f}")
    assert error < 1e-4 * max(1, np.abs(theirs).max())


def pseudo_log_likelihood(reference, ids, mask, positions):
    copies, at = oracle.tensor([ids] * len(positions)), (range(len(positions)), list(positions))
    labels = copies[at].clone()
    copies[at] = mask
    return reference(copies).prediction_logits[at].log_softmax(-1)[at[0], labels]
