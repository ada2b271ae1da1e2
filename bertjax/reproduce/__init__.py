"""Reproduces a table from a paper: runs its jobs, and compares our values with the paper's."""

import dataclasses
import logging
import shlex
from pathlib import Path
from typing import TypedDict

from bertjax.checkpoints.records import provenance
from bertjax.checkpoints.steps import check_path
from bertjax.config import HostsConfig, ReproduceConfig
from bertjax.config.fields import checked, flatten
from bertjax.errors import DivergedError, UserError
from bertjax.io import files
from bertjax.io.outages import outage_behind
from bertjax.reproduce.data_sets import DataSet, read_sets
from bertjax.reproduce.download import download_missing
from bertjax.reproduce.jobs import Job, estimated_flops, jobs_for
from bertjax.reproduce.paper_tables import (
    Cell,
    PaperTable,
    chosen,
    load_table,
    sets_of,
    table_names,
)
from bertjax.reproduce.report import KIND as REPORT_KIND
from bertjax.reproduce.report import VERSION as REPORT_VERSION
from bertjax.reproduce.report import (
    Scored,
    TableReport,
    as_mean,
    with_value,
    without_value,
    write_report,
)
from bertjax.reproduce.runner import MissingError, Runner
from bertjax.reproduce.seeds import contrasts
from bertjax.sharding import hosts
from bertjax.sharding.hosts import join
from bertjax.terminal import show_log

__all__ = ["TableEntry", "TableReport", "run", "tables"]

log = logging.getLogger("bertjax.reproduce")

KIND, VERSION, RECORD = "reproduction", 1, "reproduction.json"


class TableEntry(TypedDict):
    """A table that can be reproduced, with the data sets that it needs."""

    table: str
    title: str
    sets: list[str]
    estimated_flops: float


def run(config: ReproduceConfig) -> TableReport:
    """Runs a table, and returns its report, whose `rows` are the cells. A second call resumes.

    A cell that fails has the status "failed", and the others are still run.
    """
    show_log()
    config = checked(config)
    table = load_table(config.table, config.scale == "small")
    rows = chosen(config.rows, table.rows, "row")
    columns = chosen(config.columns, table.columns, "column")
    wanted = [cell for cell in table.cells if cell.row in rows and cell.column in columns]
    if not config.data:
        raise UserError("Give --data FOLDER: where the data sets are, or where to download them.")
    root, folder = files.local_path(config.data), files.output_path(config.out, bucket=True)
    check_path(folder)
    if not (root.is_dir() or config.download):
        raise UserError(f"{root} is not a folder. Check the path, or add --download.")
    join(config.hosts)
    hosts.check_alike(flatten(config))
    sets = read_sets(table.sets)
    runner, cells = Runner(config, sets, folder), list[Scored]()
    planned = [(cell, _checked_jobs(cell, config, runner, sets)) for cell in table.cells]
    with hosts.claim_shared_folder(folder, KIND, RECORD):
        hosts.on_leader(lambda: _keep_record(folder / RECORD))
        if config.download:
            names = (
                name for cell in wanted if not cell.recipe.absent for name in sets_of(cell.recipe)
            )
            needed = [sets[name] for name in dict.fromkeys(names)]
            hosts.on_leader(lambda: download_missing(needed, root))
        stem = _stem(table, config)
        reported = hosts.on_leader(lambda: _reported(folder / f"{stem}.json"))
        unasked = _unasked(table, config, wanted, reported)
        # The wanted cells run first, since any other cell may share their results.
        ran = {
            (cell.row, cell.column): _score(cell, jobs, runner, sets, True)
            for cell, jobs in planned
            if cell in wanted and not cell.recipe.mean_of
        }
        for cell, jobs in planned:
            if cell.recipe.mean_of and not cell.recipe.absent:
                cells.append(as_mean(cell, cells))
            elif cell in unasked:
                cells.append(without_value(cell, "not run", ""))
            else:
                found = ran.get((cell.row, cell.column))
                cells.append(found or _score(cell, jobs, runner, sets, False))
        report = _report(table, config, cells)
        hosts.on_leader(lambda: write_report(report, folder, stem))
    report["markdown"] = str(folder / f"{stem}.md")
    return report


def tables(config: ReproduceConfig | None = None) -> list[TableEntry]:
    """Lists every table, with its data sets and estimated FLOPs at the config's scale and limit."""
    config, listed = config or ReproduceConfig(), []
    for name in table_names():
        table = load_table(name, config.scale == "small")
        names = (n for cell in table.cells if not cell.recipe.absent for n in sets_of(cell.recipe))
        sets = list(dict.fromkeys(names))
        flops = estimated_flops(table.cells, read_sets(table.sets), config)
        listed.append(TableEntry(table=name, title=table.title, sets=sets, estimated_flops=flops))
    return listed


def _keep_record(path: Path) -> None:
    if path.exists():
        files.read_record(path, KIND, VERSION)
    else:
        files.write_record(path, KIND, VERSION, {})


def _reported(path: Path) -> list[list[str]]:
    """Returns the row and column of each cell that an earlier report has run."""
    cells = files.read_record(path, REPORT_KIND, REPORT_VERSION)["rows"] if path.exists() else []
    return [[cell["row"], cell["column"]] for cell in cells if cell["status"] != "not run"]


def _unasked(
    table: PaperTable, config: ReproduceConfig, wanted: list[Cell], reported: list[list[str]]
) -> list[Cell]:
    """Returns the cells that must not show a result which they share only through a stand-in.

    At the small scale or with --model, rows as unlike as Base and Large come to the same jobs.
    """
    if config.scale == "paper" and not config.model:
        return []
    sets, at_full_scale = read_sets(table.sets), load_table(config.table).cells
    jobs = [
        (cell, tuple(job.name for job in jobs_for(full.recipe, sets, ReproduceConfig())))
        for cell, full in zip(table.cells, at_full_scale, strict=True)
    ]
    asked = {names for cell, names in jobs if cell in wanted or [cell.row, cell.column] in reported}
    return [cell for cell, names in jobs if names and names not in asked]


def _checked_jobs(
    cell: Cell, config: ReproduceConfig, runner: Runner, sets: dict[str, DataSet]
) -> list[Job]:
    """Returns a cell's jobs, checked now rather than after the hours that earlier cells take."""
    try:
        jobs = jobs_for(cell.recipe, sets, config)
        for job in jobs:
            runner.check(job)
    except UserError as error:
        where = f"In {config.table}, row {cell.row}, column {cell.column}"
        raise UserError(f"{where}: {error}") from None
    return jobs


def _score(
    cell: Cell, jobs: list[Job], runner: Runner, sets: dict[str, DataSet], wanted: bool
) -> Scored:
    if cell.recipe.absent:
        return without_value(cell, "not built", cell.recipe.absent)
    try:
        for job in jobs if wanted else ():
            runner.run(job)
        chains = [chain for job in jobs if (chain := runner.records(job))]
        if len(chains) < len(jobs):
            return without_value(cell, "not run", "")
        return with_value(cell, chains, sets)
    except (UserError, DivergedError) as error:
        if outage_behind(error):
            raise  # The other cells would fail too, and a launcher should start again.
        if isinstance(error, MissingError):
            return without_value(cell, "missing", str(error))
        log.warning(f"{cell.row}, {cell.column} failed, and the table goes on. {error}")
        return without_value(cell, "failed", str(error))


def _report(table: PaperTable, config: ReproduceConfig, cells: list[Scored]) -> TableReport:
    words, usual = ["bertjax", "reproduce", config.table], flatten(ReproduceConfig())
    for name, value in flatten(dataclasses.replace(config, table="", hosts=HostsConfig())).items():
        if value != usual[name]:
            words += [f"--{name}", *map(str, value if isinstance(value, tuple) else [value])]
    report = TableReport(
        title=table.title,
        source=table.source,
        notes=table.notes,
        table=table.name,
        command=shlex.join(words),
        departures=config.departures,
        versions=provenance(),
        rows=cells,
    )
    if table.contrasts:
        report["contrasts"] = contrasts(table.contrasts, cells)
    layers = {c["row"]: c["ours"] for c in cells if c.get("metric") == "expected_layer"}
    if len(ranked := [row for row in table.order if row in layers]) > 1:
        report["order"] = {"paper": ranked, "ours": sorted(ranked, key=layers.__getitem__)}
    return report


def _stem(table: PaperTable, config: ReproduceConfig) -> str:
    """Names the report after its scale, so that a quick look never replaces a whole run's."""
    own = files.digest(config.model)[:6] if config.model else None
    given = {"limit": config.limit, "steps": config.steps, "model": own}
    parts = [f"{name}-{value}" for name, value in given.items() if value]
    stem = "-".join([table.name, *["small"] * (config.scale == "small"), *parts])
    return f"{stem}-table" if f"{stem.lower()}.json" == RECORD else stem
