"""The paper's two figures in one image: a summary of all tasks, and each one's layers."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

Row = dict[str, Any]

GAIN, MIX = "#b07cc6", "#1f4e8c"


def draw(rows: Sequence[Row], title: str) -> bytes:
    """A PNG. The rows are those of one model."""
    heights = [0.75 + 0.5 * len(rows), 0.8 + 1.15 * len(rows)]
    # A task's name or a path is no formula, whatever dollar signs it has.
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
    # Over the sum of their sizes, since a total near zero would dwarf the other panels.
    shares = gains / (np.abs(gains).sum() or 1)
    axes.bar(layers[1:] - 0.2, shares, 0.4, color=GAIN, label="differential score Δ, as a share")
    axes.bar(layers + 0.2, weights, 0.4, color=MIX, label="mixing weight s")
    axes.axhline(0, color="black", linewidth=0.6)
    peak = f"{row['differential_kl']:.2f}" if defined else "undefined"
    axes.set_title(row["task"], loc="left", fontsize=9, fontweight="bold")
    axes.set_title(f"K(Δ) = {peak}    K(s) = {row['mixing_kl']:.2f}", loc="right", fontsize=9)
    axes.set_xticks(layers[:: 1 + len(layers) // 26])
    axes.spines[["top", "right"]].set_visible(False)
