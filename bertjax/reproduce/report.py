"""Scores a table's cells from their jobs' records, and writes JSON, Markdown and a plot."""

import io
import math
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NotRequired, TypedDict
from urllib.parse import quote

import numpy as np

from bertjax.errors import UserError, suggestion
from bertjax.io import files
from bertjax.probe.report import draw
from bertjax.reproduce import seeds
from bertjax.reproduce.data_sets import DataSet
from bertjax.reproduce.paper_tables import Cell, CellRecipe, sets_of

HEADER = ["row", "column", "paper", "ours", "difference", "remarks"]
_ROUGH = "A scaled-down or altered run, so it does not test the paper's values"
HIDDEN_TEST = "the paper's is on test, ours on dev"

KIND, VERSION = "report", 1
PANELS_ACROSS = 4


Scored = dict[str, Any]
"""One cell of a report, as JSON."""

_PROTOCOL = ("variant", "denominator", "stride", "length", "detokenizer")


class TableReport(TypedDict):
    """A table's results. `rows` has each cell's `row`, `column`, `status`, `paper` and `ours`."""

    title: str
    source: str
    notes: list[str]
    table: str
    command: str
    departures: list[str]
    versions: dict[str, str]
    """Of the bertjax that wrote the report. Each cell has those that its jobs ran with."""
    order: NotRequired[dict[str, list[str]]]
    contrasts: NotRequired[list[seeds.Contrast]]
    """For an ablation: whether the paper's order of two rows holds here, column by column."""
    rows: list[Scored]
    markdown: NotRequired[str]


def with_value(cell: Cell, chains: Sequence[list[Any]], sets: dict[str, DataSet]) -> Scored:
    """Scores a cell. Each chain has the names and records of one seed's jobs, in order."""
    recipe, last = cell.recipe, [chain[-1][1] for chain in chains]
    path = [recipe.probed] * bool(recipe.probed) + recipe.metric.split(".")
    owners = [_follow(record["result"], path[:-1]) for record in last]
    found = [_follow(owner, path[-1:]) for owner in owners]
    if isinstance(found[0], list):
        return _base(cell, None) | {
            "status": "done",
            "prompt": owners[0].get("prompt"),
            "texts": found[0],
        }
    if None in found:
        return without_value(
            cell, "undefined", f"{recipe.metric} has no finite value for this model."
        )
    values = [_in_unit(value, recipe) for value in found]
    result = last[0]["result"]
    scored = _base(cell, statistics.fmean(values)) | {
        "status": "done",
        **seeds.summary(values),
        "metric": recipe.metric,
        "model": _model([record for _, record in chains[0]]),
        "n": owners[0].get("n", result.get("n", result.get("held_out_examples"))),
        "protocol": {key: result[key] for key in _PROTOCOL if result.get(key) is not None},
        "caveats": list(dict.fromkeys(_caveats(recipe, [record for _, record in chains[0]], sets))),
        "hardware": sorted({record["hardware"] for chain in chains for _, record in chain}),
        "source": next((r["source"] for _, r in chains[0] if r.get("source")), None),
        "versions": _distinct(record.get("versions") for chain in chains for _, record in chain),
        "runs": list(dict.fromkeys(name for chain in chains for name, _ in chain)),
    }
    return scored | ({"probe": owners[0]} if recipe.probed else {})


def _distinct(values: Iterable[Any]) -> list[Any]:
    return list({files.digest(value): value for value in values if value}.values())


def without_value(cell: Cell, status: str, reason: str) -> Scored:
    return _base(cell, None) | {"status": status, "reason": reason}


def as_mean(cell: Cell, earlier: Sequence[Scored]) -> Scored:
    """Scores a cell as the mean of earlier cells in its row."""
    parts = [x for x in earlier if x["row"] == cell.row and x["column"] in cell.recipe.mean_of]
    if lacking := [part["column"] for part in parts if part["ours"] is None]:
        return without_value(cell, "not run", f"It is a mean, and needs {', '.join(lacking)}.")
    caveats = ["a mean of cells with caveats"] if any(part["caveats"] for part in parts) else []
    values = seeds.of_mean([part["values"] for part in parts])
    done = {"status": "done", "caveats": caveats}
    return _base(cell, statistics.fmean(values)) | done | seeds.summary(values)


def write_report(report: TableReport, folder: Path, stem: str) -> None:
    probes = {cell["row"]: cell["probe"] for cell in report["rows"] if "probe" in cell}
    rows = [probe | {"task": name} for name, probe in probes.items()]
    plot = draw(rows, report["title"]) if rows else _bars(report)
    if plot:
        files.write_atomically(folder / f"{stem}.png", plot)
    blocks = _markdown(report, f"{stem}.png" if plot else None)
    files.write_atomically(folder / f"{stem}.md", ("\n\n".join(blocks) + "\n").encode())
    files.write_record(folder / f"{stem}.json", KIND, VERSION, dict(report))


def heading(report: TableReport) -> list[str]:
    """Returns the lines above the table: the title, and any departures from the paper's setup."""
    lines = [". ".join(filter(None, (report["title"], report["source"]))) + "."]
    if report["departures"]:
        lines.append(f"{_ROUGH}: {' '.join(report['departures'])}.")
    return lines


def lines_of(report: TableReport) -> tuple[list[list[str]], list[str]]:
    """Returns a table row for each cell, and numbered footnotes for the cells with no value."""
    reasons = list(dict.fromkeys(c["reason"] for c in report["rows"] if c.get("reason")))
    lines, other_model = [], any(d.startswith(("--scale", "--model")) for d in report["departures"])
    for cell in report["rows"]:
        if "texts" in cell:
            ours, remarks = f"{len(cell['texts'])} texts", ["in the Markdown report"]
        elif cell["ours"] is None:
            ours = cell["status"]
            remarks = [f"({reasons.index(cell['reason']) + 1})"] if cell["reason"] else []
        else:
            ours, remarks = f"{cell['ours']:,.2f}", list(_remarks(cell, other_model))
        paper = "" if cell["paper"] is None else f"{cell['paper']:g}"
        difference = "" if cell["difference"] is None else f"{cell['difference']:+,.2f}"
        lines.append([cell["row"], cell["column"], paper, ours, difference, "; ".join(remarks)])
    return lines, [f"({number}) {reason}" for number, reason in enumerate(reasons, 1)]


def footing(report: TableReport) -> list[str]:
    """Returns the lines below the table: the notes, the rows' order, and what ran them."""
    lines = list(report["notes"])
    if lines and report["departures"]:
        lines.insert(0, "The notes that follow are about the table at its full scale.")
    if order := report.get("order"):
        ours = " < ".join(order["ours"])
        lines.append(f"By expected layer: {ours}. In the paper: {' < '.join(order['paper'])}.")
    lines += seeds.in_words(report.get("contrasts", []))
    if hardware := sorted({name for cell in report["rows"] for name in cell.get("hardware", ())}):
        lines.append(f"Run on {' and '.join(hardware)}.")
    versions = (each for cell in report["rows"] for each in cell.get("versions", ()))
    if pairs := sorted({"bertjax {bertjax} and JAX {jax}".format(**each) for each in versions}):
        lines.append(f"Run with {'; '.join(pairs)}.")
    sources = {(c["model"], c["source"]["revision"]) for c in report["rows"] if c.get("source")}
    if revisions := sorted(f"{model} at {revision}" for model, revision in sources if revision):
        lines.append(f"Models: {', '.join(revisions)}.")
    return lines


def _remarks(cell: dict[str, Any], other_model: bool) -> Iterator[str]:
    if "metric" in cell:
        yield cell["metric"].rpartition(".")[2] + f" of {cell['model']}" * other_model
    if n := cell.get("n"):
        share = cell["ours"] / 100
        counted = cell["metric"].endswith(("accuracy", "exact_match")) and 0 < share < 1
        error = (
            f", standard error {100 * math.sqrt(share * (1 - share) / n):.1f}" if counted else ""
        )
        yield f"n = {n:,}{error}"
    if cell.get("spread") is not None:
        low, high = cell["interval"]
        within = f"95% within {low:.1f} to {high:.1f}"
        yield f"{len(cell['values'])} seeds, sd {cell['spread']:.2f}, {within}"
    if cell.get("hidden_test"):
        yield HIDDEN_TEST
    if cell.get("metric") == "expected_layer" and cell["probe"]["expected_layer_low"] is not None:
        yield "95% within {expected_layer_low:.1f} to {expected_layer_high:.1f}".format(
            **cell["probe"]
        )
    if protocol := cell.get("protocol"):
        yield ", ".join(f"{key} {value}" for key, value in protocol.items())
    yield from cell["caveats"]


def _markdown(report: TableReport, plot: str | None) -> Iterator[str]:
    lines, reasons = lines_of(report)
    yield f"# {_escaped(report['table'])}"
    yield from map(_escaped, heading(report))
    yield _fenced(report["command"], "sh")
    table = [[*map(_escaped, line)] for line in (HEADER, *lines)]
    table.insert(1, ["---", "---", "--:", "--:", "--:", "---"])
    yield "\n".join(f"| {' | '.join(line)} |" for line in table)
    yield from map(_escaped, [*reasons, *footing(report)])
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
    """Returns a Markdown code block that no backticks in the text can end."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{text}\n{fence}"


def _bars(report: TableReport) -> bytes | None:
    """Returns a PNG bar chart, with a panel for each scored column, since their scales differ."""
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


def _base(cell: Cell, ours: float | None) -> Scored:
    difference = None if ours is None or cell.paper is None else ours - cell.paper
    place = {"row": cell.row, "column": cell.column}
    split = {"hidden_test": True} if cell.recipe.hidden_test and cell.paper is not None else {}
    values = {"paper": cell.paper, "ours": ours, "difference": difference}
    return place | values | split | {"caveats": []}


def _model(records: Sequence[Any]) -> str:
    """Names the model that really ran, which differs from the row's name in a scaled-down run."""
    first = next(record for record in records if record["command"] != "prepare")
    settings = first["settings"]
    return (
        f"{settings['config']}, pretrained here"
        if first["command"] == "pretrain"
        else settings.get("model", "no model")
    )


def _follow(result: Any, path: Sequence[Any]) -> Any:
    for key in path:
        known = list(map(str, range(len(result))) if isinstance(result, list) else result)
        if key not in known:
            raise UserError(f"The result has no {key}. {suggestion(key, known)}")
        result = result[int(key) if isinstance(result, list) else key]
    return result


def _in_unit(value: float, recipe: CellRecipe) -> float:
    return (
        math.exp(value)
        if recipe.unit == "exp"
        else value * (100 if recipe.unit == "percent" else 1)
    )


def _caveats(recipe: CellRecipe, records: Sequence[Any], sets: dict[str, DataSet]) -> Iterator[str]:
    for name in sets_of(recipe):
        if sets[name].substitute:
            yield f"{name} stands in for {sets[name].substitute}"
    for record in records:
        limit = record["settings"].get("limit")
        if limit and record["command"] == "probe":
            yield f"at most {limit:,} sentences of a split"
        for held in record["data"]:
            if held.get("held_out") and held.get("task") in (None, recipe.probed):
                use = "scored on" if record is records[-1] else "trained without"
                yield f"{held['set']} has no dev set: {use} a held-out part of train"
        for held in (each for each in record["data"] if "split" in each):
            if held["stands_in"]:
                yield f"scored on {held['split']}, since the paper's split is not there"
            if (
                held["split"] == "dev"
                and record["command"] == "finetune"
                and record is not records[-1]
            ):
                continue
            most = limit
            if held["split"] == "dev" and record["command"] == "finetune":
                most = record["settings"].get("evaluation", {}).get("examples")
            used, whole = min(held["n"], most or held["n"]), held["official"] or held["n"]
            if used != whole:
                yield f"{held['set']} {held['split']}: {used:,} in place of {whole:,}"
