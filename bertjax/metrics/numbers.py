"""Scores for a number for each example."""

import logging
from collections.abc import Sequence

import numpy as np

logger = logging.getLogger(__name__)


def number_scores(gold: Sequence[float], predicted: Sequence[float]) -> dict[str, float]:
    from scipy import stats

    wanted, given = np.asarray(gold, np.float64), np.asarray(predicted, np.float64)
    if wanted.shape != given.shape or not np.isfinite([wanted, given]).all():
        raise ValueError("There must be one finite prediction for each finite label.")
    pearson = spearman = 0.0
    if len(wanted) > 1 and np.ptp(wanted) and np.ptp(given):
        pearson = float(stats.pearsonr(wanted, given).statistic)
        spearman = float(stats.spearmanr(wanted, given).statistic)
    else:
        logger.warning("Correlations are given as 0: the labels or the predictions are all equal.")
    errors, count = np.abs(wanted - given), max(len(wanted), 1)
    return {
        "pearson": pearson,
        "spearman": spearman,
        "mse": float(np.square(errors).sum() / count),
        "mae": float(errors.sum() / count),
    }
