"""Computes and plots the probing measures of Tenney et al. (2019)."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy.stats import entropy

RESAMPLES = 1000


Row = dict[str, Any]

GAIN, MIX = "#b07cc6", "#1f4e8c"


def sentence_counts(
    predicted_PTC: np.ndarray, wanted_TC: np.ndarray, sentences_T: np.ndarray
) -> np.ndarray:
    """Returns F1's numerator and denominator for each sentence: [sentences, 2, probes]."""
    right_PT = (predicted_PTC & wanted_TC).sum(-1)
    counts_T2P = np.stack([2 * right_PT.T, (predicted_PTC.sum(-1) + wanted_TC.sum(-1)).T], 1)
    return np.add.reduceat(counts_T2P, np.unique(sentences_T, return_index=True)[1])


def micro_f1(counts: np.ndarray) -> np.ndarray:
    hits_P, all_P = counts.sum(0)
    return hits_P / np.maximum(all_P, 1)


def expected_layer(f1_P: np.ndarray) -> float | None:
    """Returns the mean layer, weighted by its gain in F1, or None if there is no overall gain."""
    if (gain := f1_P[-1] - f1_P[0]) <= 0:
        return None
    return float(np.arange(1, len(f1_P)) @ np.diff(f1_P) / gain)


def centre_of_gravity(weights_L: np.ndarray) -> float:
    return float(np.arange(len(weights_L)) @ weights_L)


def peakedness(amounts: np.ndarray) -> float:
    """Returns the KL divergence from uniform, in nats, of the normalised positive amounts."""
    return float(entropy(np.maximum(amounts, 0), np.ones(len(amounts))))


def expected_layer_interval(counts: np.ndarray) -> tuple[float, float] | tuple[None, None]:
    """Returns a 95% bootstrap interval over sentences, or Nones if over 2.5% show no gain."""
    random = np.random.default_rng(0)
    drawn = (counts[random.integers(len(counts), size=len(counts))] for _ in range(RESAMPLES))
    layers = [layer for each in drawn if (layer := expected_layer(micro_f1(each))) is not None]
    if len(layers) < 0.975 * RESAMPLES:
        return None, None
    low, high = np.quantile(layers, [0.025, 0.975]).tolist()
    return low, high


def measures(counts: np.ndarray, weights_L: np.ndarray) -> dict[str, Any]:
    """Returns a task's results, from `sentence_counts` and the last probe's mixing weights."""
    f1_P = micro_f1(counts)
    layer = expected_layer(f1_P)
    low, high = (None, None) if layer is None else expected_layer_interval(counts)
    return {
        "f1_layer0": float(f1_P[0]),
        "f1": float(f1_P[-1]),
        "expected_layer": layer,
        "expected_layer_low": low,
        "expected_layer_high": high,
        "centre_of_gravity": centre_of_gravity(weights_L),
        "differential_kl": None if layer is None else peakedness(np.diff(f1_P)),
        "mixing_kl": peakedness(weights_L),
        "cumulative_f1": f1_P.tolist(),
        "differential_f1": np.diff(f1_P).tolist(),
        "mixing_weights": weights_L.tolist(),
    }


def draw(rows: Sequence[Row], title: str) -> bytes:
    """Returns a PNG of the paper's two figures: a summary of all tasks, and each one's layers."""
    heights = [0.75 + 0.5 * len(rows), 0.8 + 1.15 * len(rows)]
    # Dollar signs in a task's name or a path must not be parsed as mathtext.
    with rc_context({"text.parse_math": False, "font.size": 9}):
        figure = Figure(figsize=(8, sum(heights) + 0.3), layout="constrained")
        # The title is a path, which may hold dollar signs or bytes that are not UTF-8.
        figure.suptitle(
            title.encode(errors="replace").decode(), fontweight="bold", parse_math=False
        )
        grid = figure.add_gridspec(2, 1, height_ratios=heights)
        upper, lower = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
        _summary(upper.subplots(), rows)
        panels = lower.subplots(len(rows), 1, sharex=True, sharey=True, squeeze=False)[:, 0]
        for axes, row in zip(panels, rows, strict=True):
            _layers(axes, row)
        panels[-1].set_xlabel("layer (0 is the embeddings)")
        panels[0].margins(y=0.1)
        handles, _ = panels[0].get_legend_handles_labels()
        lower.legend(handles=handles, loc="outside upper center", ncols=2, frameon=False)
        image = io.BytesIO()
        figure.savefig(image, format="png", dpi=130)
    return image.getvalue()


def _summary(axes: Axes, rows: Sequence[Row]) -> None:
    last, places = len(rows[0]["mixing_weights"]) - 1, np.arange(len(rows))
    for key, shift, colour in (("expected_layer", -0.2, GAIN), ("centre_of_gravity", 0.2, MIX)):
        # A negative gain can put an expected layer outside the model. Its label is still true.
        lengths = np.clip([row[key] or 0 for row in rows], 0, last)
        axes.barh(places + shift, lengths, 0.4, color=colour, label=key.replace("_", " "))
        for place, row, length in zip(places + shift, rows, lengths, strict=True):
            text = "undefined" if row[key] is None else f"{row[key]:.2f}"
            if key == "expected_layer" and row["expected_layer_low"] is not None:
                ends = np.clip([row["expected_layer_low"], row["expected_layer_high"]], 0, last)
                axes.plot(ends, [place, place], "k|-", linewidth=0.8, markersize=5)
                length = max(length, ends[1])
            axes.annotate(text, (length, place), (4, 0), textcoords="offset points", va="center")
    names = [f"{r['task']}\nF1 {100 * r['f1_layer0']:.1f} → {100 * r['f1']:.1f}" for r in rows]
    axes.set_yticks(places, names)
    axes.set(xlim=(0, last), ylim=(len(rows) - 0.5, -0.5), xlabel="layer")
    axes.xaxis.set_major_locator(MaxNLocator(13, integer=True))
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    axes.spines[["top", "right"]].set_visible(False)


def _layers(axes: Axes, row: Row) -> None:
    weights, gains = np.array(row["mixing_weights"]), np.array(row["differential_f1"])
    layers, defined = np.arange(len(weights)), row["expected_layer"] is not None
    # Divide by the sum of absolute gains, since a total near zero would dwarf the other panels.
    shares = gains / (np.abs(gains).sum() or 1)
    axes.bar(layers[1:] - 0.2, shares, 0.4, color=GAIN, label="differential score Δ, as a share")
    axes.bar(layers + 0.2, weights, 0.4, color=MIX, label="mixing weight s")
    axes.axhline(0, color="black", linewidth=0.6)
    peak = f"{row['differential_kl']:.2f}" if defined else "undefined"
    axes.set_title(row["task"], loc="left", fontsize=9, fontweight="bold")
    axes.set_title(f"K(Δ) = {peak}    K(s) = {row['mixing_kl']:.2f}", loc="right", fontsize=9)
    axes.set_xticks(layers[:: 1 + len(layers) // 26])
    axes.spines[["top", "right"]].set_visible(False)
