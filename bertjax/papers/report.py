"""A table's report as files: JSON, Markdown and plots."""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

import numpy as np

from bertjax import files
from bertjax.papers import wording
from bertjax.papers.wording import Report
from bertjax.probing.plot import draw

KIND, VERSION = "report", 1
PANELS_ACROSS = 4


def write_report(report: Report, folder: Path, stem: str) -> None:
    probes = {cell["row"]: cell["probe"] for cell in report["rows"] if "probe" in cell}
    rows = [probe | {"task": name} for name, probe in probes.items()]
    plot = draw(rows, report["title"]) if rows else _bars(report)
    if plot:
        files.write_atomically(folder / f"{stem}.png", plot)
    blocks = _markdown(report, f"{stem}.png" if plot else None)
    files.write_atomically(folder / f"{stem}.md", ("\n\n".join(blocks) + "\n").encode())
    files.write_record(folder / f"{stem}.json", KIND, VERSION, report)


def _markdown(report: Report, plot: str | None) -> Iterator[str]:
    lines, reasons = wording.lines_of(report)
    yield f"# {_escaped(report['table'])}"
    yield from map(_escaped, wording.heading(report))
    yield _fenced(report["command"], "sh")
    table = [[*map(_escaped, line)] for line in (wording.HEADER, *lines)]
    table.insert(1, ["---", "---", "--:", "--:", "--:", "---"])
    yield "\n".join(f"| {' | '.join(line)} |" for line in table)
    yield from map(_escaped, [*reasons, *wording.footing(report)])
    if plot:
        yield f"![A plot of the table]({quote(plot)})"
    for cell in report["rows"]:
        if "texts" in cell:
            yield f"## {_escaped(cell['row'])}: {_escaped(cell['column'])}"
            yield from ("The prompt:", _fenced(cell["prompt"])) if cell["prompt"] else ()
            for number, text in enumerate(cell["texts"], 1):
                yield from (f"Text {number}:", _fenced(text))


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|$&])", r"\\\1", " ".join(text.split()))


def _fenced(text: str, language: str = "text") -> str:
    """What a model wrote stays text, whatever marks it has."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{text}\n{fence}"


def _bars(report: Report) -> bytes | None:
    """A panel for each column that has a value of ours, since their scales differ."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    columns = dict.fromkeys(cell["column"] for cell in report["rows"] if cell["ours"] is not None)
    rows = dict.fromkeys(cell["row"] for cell in report["rows"] if cell["ours"] is not None)
    if not columns:
        return None
    across, down = min(len(columns), PANELS_ACROSS), -(-len(columns) // PANELS_ACROSS)
    with rc_context({"text.parse_math": False}):
        size = (2.5 + 2.8 * across, 0.8 + down * (0.8 + 0.5 * len(rows)))
        figure = Figure(figsize=size, layout="constrained")
        panels = figure.subplots(down, across, sharey=True, squeeze=False).ravel()
        for axes, column in zip(panels, columns, strict=False):
            cells = [c for c in report["rows"] if c["column"] == column and c["row"] in rows]
            for key, shift, colour in (("paper", -0.2, "0.7"), ("ours", 0.2, "C0")):
                values = np.array([cell[key] for cell in cells], float)
                values[~np.isfinite(values)] = np.nan
                bars = axes.barh(
                    np.arange(len(cells)) + shift, values, 0.4, color=colour, label=key
                )
                axes.bar_label(bars, fmt="%.4g", fontsize=8, padding=2)
            axes.set(title=column, yticks=range(len(rows)), yticklabels=list(rows))
            axes.margins(x=0.2)
        for axes in panels[len(columns) :]:
            axes.remove()
        panels[0].invert_yaxis()
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
        altered = " ".join(report["departures"])
        figure.suptitle(
            report["title"] + f"\nNot the paper's run: {altered}" * bool(altered),
            fontsize=10,
            parse_math=False,
        )
        figure.savefig(image := io.BytesIO(), format="png", dpi=110)
    return image.getvalue()
