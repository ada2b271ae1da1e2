"""Merges reproduce's reports into docs/measured.jsonl, and writes docs/tables.md from that file.

    python scripts/tables_page.py [OUT...] [--processor NAME]

OUT is a folder that was given to `bertjax reproduce --out`. With none, only the page is written.
"""

import argparse
import functools
import json
import shlex
import statistics
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bertjax.cli.commands import parse_command
from bertjax.config import ReproduceConfig
from bertjax.errors import UserError
from bertjax.io import files
from bertjax.reproduce import report, seeds
from bertjax.reproduce.data_sets import DataSet, read_sets
from bertjax.reproduce.jobs import RATES, duration, estimated_flops, jobs_for
from bertjax.reproduce.paper_tables import Cell, PaperTable, load_table, table_names

DOCS = Path(__file__).parents[1] / "docs"
TWO_CORES, H100 = 1e11, RATES["one H100"]
_ESTIMATES = ("two cores (estimate)", "an H100 (estimate)")

Place = tuple[str, str]
Entry = dict[str, Any]
"""A measured cell: its `table`, `row` and `column`, any `flags` that change the experiment, its
`job` at seed 0, each seed's `values`, the `hardware` and any `remarks`."""

INTRODUCTION = f"""\
# The papers' tables

Every cell of every table that [`bertjax reproduce`](reproducing.md) has, with the published figure
and ours. [results.md](results.md#the-papers-tables) explains where they differ. A figure of ours is
from one seed in float32, unless its remarks say otherwise.

An empty cell has the command that fills it. Add `--data DATA --out OUT`, and run it again to
resume. **Its times are estimates, not measurements.** They count 6 FLOPs a parameter for each token
that is trained on and 2 for each that is scored, from rough counts of tokens, and include any
pretraining that the cell needs. Two CPU cores are taken to do {TWO_CORES / 1e12:g} TFLOP/s, about
what they do [on BERT-base](performance.md), and an H100 {H100 / 1e12:g}, which is assumed. Expect
to be off by a factor of two, or more for two-layer models, and add the time to compile. Cells that
share a run cost it only once.

(test) marks a figure for GLUE's hidden test set, where ours is for the dev set. The two differ by
more than chance, above all on CoLA and QQP's F1.

`python scripts/tables_page.py` writes this page from [measured.jsonl](measured.jsonl), and
[merges new reports](reproducing.md#recording-a-result) into that file."""


class Setup(NamedTuple):
    """A table as some flags make it."""

    table: PaperTable
    sets: dict[str, DataSet]
    config: ReproduceConfig
    flags: str

    def cell(self, row: str, column: str) -> Cell | None:
        return next((x for x in self.table.cells if (x.row, x.column) == (row, column)), None)

    def job(self, cell: Cell | None) -> str | None:
        """Returns the name of the cell's last job, which changes whenever its recipe does."""
        jobs = jobs_for(cell.recipe, self.sets, self.config) if cell else []
        return jobs[0].name if jobs else None

    def quantity(self, cell: Cell) -> tuple[str | None, ...]:
        """Returns what a cell measures. Tables share a figure, but only with no flags, since a
        small model may stand in for several rows."""
        if self.flags:
            return self.table.name, self.flags, cell.row, cell.column
        return self.job(cell), cell.recipe.probed, cell.recipe.metric


@functools.cache
def setup_of(table: str, flags: str = "") -> Setup:
    config = parse_command(["reproduce", table, *shlex.split(flags), "--seeds", "0"])
    loaded = load_table(table, config.scale == "small")
    return Setup(loaded, read_sets(loaded.sets), config, flags)


def _quantity(entry: Entry) -> tuple[Any, ...]:
    """Returns what an entry measures. Raises if its cell now runs something else."""
    setup, place = setup_of(entry["table"], entry["flags"]), (entry["row"], entry["column"])
    if (cell := setup.cell(*place)) is None or setup.job(cell) != entry["job"]:
        raise UserError(
            f"{entry['table']} no longer runs {entry['job']} for {', '.join(place)}. Remove that "
            "line from measured.jsonl, or undo the change to the table."
        )
    return setup.quantity(cell)


def entries_in(path: Path, processor: str | None) -> Iterator[Entry]:
    """Yields an entry for each score in one of reproduce's reports."""
    found = files.read_record(path, report.KIND, report.VERSION)
    given = parse_command(shlex.split(found["command"])[1:])
    if given.table not in table_names():
        print(f"{path} is left out, since its table is not a shipped one.")
        return
    flags = shlex.join(word for each in given.departures for word in each.split(" ", 1))
    setup = setup_of(given.table, flags)
    for scored in (each for each in found["rows"] if each["ours"] is not None and "runs" in each):
        cell = setup.cell(scored["row"], scored["column"])
        if not cell or any(
            job.name not in scored["runs"] for job in jobs_for(cell.recipe, setup.sets, given)
        ):
            raise UserError(f"{path} predates a change to its table. Run its command again.")
        hardware = " and ".join(scored["hardware"])
        named = processor and "CPU" in hardware
        protocol = ", ".join(f"{key} {value}" for key, value in scored["protocol"].items())
        yield {
            "table": given.table,
            "row": cell.row,
            "column": cell.column,
            "flags": flags,
            "job": setup.job(cell),
            "values": [round(value, 4) for value in scored["values"]],
            "hardware": f"{processor}, {hardware}" if named else hardware,
            "remarks": [*filter(None, [protocol]), *scored["caveats"]],
        }


def merged(stored: Iterable[Entry], new: Iterable[Entry]) -> list[Entry]:
    """Returns one entry for each quantity: the newer, unless the older has more seeds."""
    kept = {_quantity(entry): entry for entry in stored}
    for entry in new:
        old = kept.setdefault(_quantity(entry), entry)
        if len(entry["values"]) >= len(old["values"]):
            kept[_quantity(entry)] = entry
        else:
            where = f"{entry['table']}, {entry['row']}, {entry['column']}"
            print(f"{where} keeps its stored figure, which has more seeds.")
    return sorted(kept.values(), key=lambda entry: (entry["table"], entry["flags"]))


def page(entries: Sequence[Entry]) -> str:
    known = {_quantity(entry): entry for entry in entries}
    overview, sections = [], []
    for name in table_names():
        setup = setup_of(name)
        table, found = setup.table, _measured(setup, known)
        cells = [cell for cell in table.cells if not cell.recipe.absent]
        left = [cell for cell in cells if (cell.row, cell.column) not in found]
        count = f"{len(cells) - len(left)} of {len(cells)}"
        overview.append([f"[{name}](#{name})", table.title, count, *_times(left, setup)])
        sections += [f"## {name}", f"{table.title}. {table.source}.", " ".join(table.notes)]
        lines = (_line(cell, found.get((cell.row, cell.column)), setup) for cell in table.cells)
        header = ["row", "column", "published", "ours", "hardware and remarks, or command"]
        sections += [_grid([*header, *_ESTIMATES], lines), *_orders(table, found)]
        for flags in dict.fromkeys(x["flags"] for x in entries if x["table"] == name):
            sections += _altered(setup_of(name, flags), known) if flags else []
    header = ["table", "subject", "cells measured", *(f"the rest on {x}" for x in _ESTIMATES)]
    return "\n\n".join(filter(None, [INTRODUCTION, _grid(header, overview), *sections])) + "\n"


def _measured(setup: Setup, known: dict[Any, Entry]) -> dict[Place, Entry]:
    """Returns the entries of a table's cells, and of its means, by row and column."""
    found: dict[Place, Entry] = {}
    for cell in (cell for cell in setup.table.cells if not cell.recipe.absent):
        place = {"row": cell.row, "column": cell.column, "paper": cell.paper}
        if cell.recipe.mean_of:
            parts = [found.get((cell.row, column)) for column in cell.recipe.mean_of]
            if all(parts):
                values = seeds.of_mean([part["values"] for part in parts if part])
                mean = {"values": values, "hardware": "", "remarks": ["a mean of other columns"]}
                found[cell.row, cell.column] = mean | place
            continue
        if entry := known.get(setup.quantity(cell)):
            found[cell.row, cell.column] = entry | place
    return found


def _altered(setup: Setup, known: dict[Any, Entry]) -> list[str]:
    found = _measured(setup, known)
    cells = [cell for cell in setup.table.cells if (cell.row, cell.column) in found]
    lines = ([cell.row, cell.column, *_ours(found[cell.row, cell.column])] for cell in cells)
    return [
        f"With `{setup.flags}`, which does not test the published figures:",
        _grid(["row", "column", "ours", "hardware and remarks"], lines),
        *_orders(setup.table, found),
    ]


def _orders(table: PaperTable, found: dict[Place, Entry]) -> list[str]:
    sentences = seeds.in_words(seeds.contrasts(table.contrasts, list(found.values())))
    return ["\n".join(f"- {sentence}" for sentence in sentences)]


def _line(cell: Cell, entry: Entry | None, setup: Setup) -> list[str]:
    split = " (test)" * cell.recipe.hidden_test
    start = [cell.row, cell.column, "" if cell.paper is None else f"{cell.paper:g}{split}"]
    if entry:
        ours, remarks = _ours(entry)
        return [*start, ours + " (dev)" * cell.recipe.hidden_test, remarks, "", ""]
    if cell.recipe.absent:
        return [*start, "not built", cell.recipe.absent, "", ""]
    columns = cell.recipe.mean_of or [cell.column]
    words = ["bertjax", "reproduce", setup.table.name, "--rows", cell.row, "--columns", *columns]
    parts = [x for x in setup.table.cells if x.row == cell.row and x.column in columns]
    return [*start, "", f"`{shlex.join(words)}`", *_times(parts, setup)]


def _ours(entry: Entry) -> list[str]:
    values, remarks = entry["values"], [entry["hardware"], *entry["remarks"]]
    if interval := seeds.summary(values)["interval"]:
        each = ", ".join(f"{round(value, 2):g}" for value in values)
        remarks.append(f"the mean of {each}, 95% within {interval[0]:.1f} to {interval[1]:.1f}")
    digits = 1 if all(value == round(value, 1) for value in values) else 2
    text = "; ".join(filter(None, remarks)).replace("<", "&lt;")
    return [f"**{statistics.fmean(values):.{digits}f}**", text]


def _times(cells: Sequence[Cell], setup: Setup) -> list[str]:
    flops = estimated_flops(cells, setup.sets, ReproduceConfig())
    return [duration(flops, rate) if cells else "" for rate in (TWO_CORES, H100)]


def _grid(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *lines])


def read_entries(docs: Path = DOCS) -> list[Entry]:
    return [json.loads(line) for line in (docs / "measured.jsonl").read_text().splitlines()]


def main(folders: Sequence[Path], processor: str | None = None, docs: Path = DOCS) -> None:
    new: list[Entry] = []
    for folder in folders:
        reports = [path for path in folder.glob("*.json") if path.with_suffix(".md").exists()]
        if not reports:
            raise UserError(f"{folder} has no report. Give the --out of bertjax reproduce.")
        new += (entry for path in sorted(reports) for entry in entries_in(path, processor))
    entries = merged(read_entries(docs), new)
    text = page(entries)
    (docs / "measured.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    (docs / "tables.md").write_text(text)
    print(f"{docs / 'tables.md'} has {len(entries)} measured figures.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", nargs="*", type=Path, metavar="OUT")
    parser.add_argument("--processor", help="the CPU's name, which a report does not hold")
    arguments = parser.parse_args()
    try:
        main(arguments.folders, arguments.processor)
    except UserError as error:
        sys.exit(str(error))
