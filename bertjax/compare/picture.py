"""Draws the runs' curves together, and chooses a file for them that holds no other work."""

import io
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bertjax.compare.caveats import Caveat
from bertjax.compare.finding import Found, enclosing_run
from bertjax.compare.reading import Curve, Run
from bertjax.config import CompareConfig
from bertjax.errors import UserError
from bertjax.io import files
from bertjax.terminal import printable

FORMATS = (".png", ".svg", ".pdf")
MOST_POINTS = 500
"""A longer curve is drawn as the means of this many stretches."""
_COLUMNS = 3
_START = 0.1
"""A loss's axis leaves out this first share of each run, whose values would dwarf the rest.
Step 0, which only trained weights have, stays in."""


def signature_of(config: CompareConfig, runs: Sequence[Found]) -> str:
    """Returns the text by which a picture is known for this very comparison's."""
    places = [[str(files.absolute(run.folder)), run.last_step] for run in runs]
    looks = [config.against, config.metrics, config.names, config.log_scale]
    return f"bertjax compare {files.digest([places, looks])[:16]}"


def choose_file(config: CompareConfig, signature: str) -> tuple[Path, bool]:
    """Returns the picture's path, and whether a file that is there may be replaced."""
    if config.out:
        path, replaces = files.local_path(config.out), config.overwrite
    else:
        numbered = (Path(f"comparison-{number}.png") for number in itertools.count(2))
        for path in itertools.chain([Path("comparison.png")], numbered):
            replaces = config.overwrite or _is_signed(path, signature)
            if replaces or not os.path.lexists(path):
                break
    if path.suffix.lower() not in FORMATS:
        raise UserError(f"--out is {path}. Give a name that ends in {' or '.join(FORMATS)}.")
    if run := enclosing_run(path):
        raise UserError(f"compare writes into no run, and {run} is one. Give an --out elsewhere.")
    files.check_output_file(path, replaces)
    return path, replaces


def _is_signed(path: Path, signature: str) -> bool:
    if not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return signature.encode() in file.read(1024)


def draw(
    runs: Sequence[Run], metrics: Sequence[str], caveats: Sequence[Caveat], config: CompareConfig
) -> Any:
    """Returns a matplotlib figure with a panel for each metric, and a line in it for each run."""
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    rows = -(-len(metrics) // _COLUMNS)
    columns = -(-len(metrics) // rows)
    width = max(4.8 * columns, 6.4)
    labels = [_plain(run.name) for run in runs]
    across = max(1, min(len(runs), int(width / (0.8 + 0.085 * max(map(len, labels))))))
    height = 3.8 * rows + 0.25 * -(-len(runs) // across)
    figure: Any = Figure(figsize=(width, height), layout="constrained")
    styles: list[dict[str, Any]] = [
        {"color": f"C{at % 10}", "linestyle": ("-", "--", ":", "-.")[at // 10 % 4]}
        for at in range(len(runs))
    ]
    starts = [_first_own_step(run, runs) for run in runs]
    longest = max(run.end[2] for run in runs)
    units = (("days", 86_400), ("hours", 3600), ("minutes", 60))
    unit = next((each for each in units if longest >= 3 * each[1]), ("seconds", 1))
    for number, metric in enumerate(metrics, 1):
        axes = figure.add_subplot(rows, columns, number)
        lines = []
        for run, style, start in zip(runs, styles, starts, strict=True):
            if curve := run.curves.get(metric):
                x, y = _points(curve, start, config, unit[1])
                marker = (
                    "o" if len(x) <= 30 or (metric.startswith("eval_") and len(x) <= 100) else ""
                )
                lines += axes.plot(x, y, marker=marker, markersize=3, linewidth=1.2, **style)
        title = _plain(metric)
        if reasons := [each["about"] for each in caveats if metric in each["figures"]]:
            title += f"\nnot alike in {', '.join(reasons)}"
        axes.set_title(title, parse_math=False, fontsize=11, wrap=True)
        _scale(axes, metric, lines, config, unit[0])
    legend = figure.legend(
        [Line2D([], [], **style) for style in styles],
        ["run"] * len(runs),
        loc="outside lower center",
        ncols=across,
        frameon=False,
    )
    # A legend would drop a label that starts with _, and set $ as mathematics.
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)
    return figure


def _scale(axes: Any, metric: str, lines: list[Any], config: CompareConfig, unit: str) -> None:
    from matplotlib.ticker import EngFormatter

    labels = {"tokens": "tokens trained on", "time": f"{unit} of training", "steps": "step"}
    axes.set_xlabel(labels[config.against])
    axes.grid(alpha=0.25)
    curves = [[np.asarray(each) for each in line.get_data()] for line in lines]
    if config.log_scale:
        axes.set_xscale("log")
        if all(np.all(np.isnan(y) | (y > 0)) for _, y in curves):
            axes.set_yscale("log")
        return
    axes.locator_params(axis="x", nbins=6)
    if config.against != "time":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if metric.endswith(("loss", "perplexity", "bits_per_byte")):
        later = np.concatenate(
            [[], *(y[(x >= _START * x[-1]) | (x == 0)] for x, y in curves if len(x))]
        )
        every = np.concatenate([[], *(y for _, y in curves)])
        later, every = later[np.isfinite(later)], every[np.isfinite(every)]
        if len(later) > 1 and (room := later.max() - every.min()) > 0:
            axes.set_ylim(every.min() - 0.05 * room, later.max() + 0.1 * room)


def _points(
    curve: Curve, start: int, config: CompareConfig, unit: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns a curve from its last point at or before the step `start`, in few enough points."""
    first = max(int(curve.steps.searchsorted(start, "right")) - 1, 0)
    if config.log_scale and curve.steps[first] == 0:  # A logarithmic axis has no place for it.
        first += 1
    axes = {"tokens": curve.tokens, "time": curve.seconds / unit, "steps": curve.steps}
    x, y = axes[config.against][first:], curve.values[first:]
    if len(x) <= MOST_POINTS:
        return x, y
    spacing = np.geomspace if config.log_scale else np.linspace
    edges = np.unique(spacing(1, len(x) + 1, MOST_POINTS + 1).round().astype(int)) - 1
    x, y = (np.add.reduceat(each, edges[:-1]) / np.diff(edges) for each in (x, y))
    return x, y


def _first_own_step(run: Run, runs: Sequence[Run]) -> int:
    """Returns the step up to which a branch's curves are already drawn, as another run's.

    The branch has copies of those entries, so their clock times show this wherever the runs lie.
    """
    if not run.branch_step or "time" not in run.curves:
        return 0
    steps, times, shared = run.curves["time"].steps, run.curves["time"].values, 0
    order = {id(each): (each.branch_step, at) for at, each in enumerate(runs)}
    for other in runs:
        if order[id(other)] < order[id(run)] and (theirs := other.curves.get("time")):
            count = min(len(times), len(theirs.values))
            same = steps[:count][times[:count] == theirs.values[:count]]
            shared = max(shared, int(same.max(initial=0)))
    return shared


def _plain(name: str) -> str:
    return printable(name).encode(errors="backslashreplace").decode()


def save(figure: Any, path: Path, replaces: bool, signature: str) -> None:
    image = io.BytesIO()
    figure.savefig(image, format=path.suffix[1:].lower(), dpi=120, metadata={"Creator": signature})
    with files.output_file(path, replaces) as file:
        file.write(image.getvalue())
