"""docs/tables.md is current, and reproduce's reports merge into it."""

import re
import shlex

import pytest

import bertjax
from bertjax.cli.commands import parse_command
from bertjax.config import ReproduceConfig
from bertjax.errors import UserError
from bertjax.reproduce import report, runner
from bertjax.reproduce.paper_tables import chosen
from scripts import tables_page
from tests.reproduce.miniatures import write_all


def test_the_page_is_current():
    written = (tables_page.DOCS / "tables.md").read_text()
    assert written == tables_page.page(tables_page.read_entries()), "Run scripts/tables_page.py."


def test_each_command_names_cells_of_its_table():
    written = (tables_page.DOCS / "tables.md").read_text()
    commands = re.findall(r"\| `bertjax (reproduce .*?)` \|", written)
    assert commands
    for config in (parse_command(shlex.split(command)) for command in commands):
        table = tables_page.setup_of(config.table).table
        assert chosen(config.rows, table.rows, "row") == [*config.rows]
        assert chosen(config.columns, table.columns, "column") == [*config.columns]


def test_a_report_merges_into_every_table_that_shares_its_runs(tmp_path, monkeypatch):
    def call(job, config):
        return {"mcc": (0.1 if config.from_scratch else 0.4) + config.seed / 100}

    def run(**changes):
        cells = {"rows": ("Full", "No pretraining"), "columns": ("CoLA",)}
        places = {"data": str(tmp_path / "data"), "out": str(tmp_path / "out")}
        made = bertjax.reproduce.run(
            ReproduceConfig(table="gpt-ablation", **cells, **places, **changes)
        )
        tables_page.main([tmp_path / "out"], "Z80", tmp_path)
        return made, (tmp_path / "tables.md").read_text()

    monkeypatch.setattr(runner, "_call", call)
    monkeypatch.setattr(runner, "_free_memory", lambda: None)
    monkeypatch.setattr(runner, "locate", lambda model: None)
    monkeypatch.setattr(runner, "source_of", lambda model, location: None)
    monkeypatch.setattr(report, "_bars", lambda report: None)
    monkeypatch.setattr(tables_page, "table_names", lambda: ["gpt-ablation", "gpt-similarity"])
    write_all(tmp_path / "data")
    (tmp_path / "measured.jsonl").touch()

    made, page = run(seeds=(0, 1, 2))
    verdict = (
        "CoLA, Full minus No pretraining: +30.00 with a standard error of 0.82, and +26.50 in the "
        "paper. The order is confirmed."
    )
    assert verdict in page and verdict in report.footing(made)
    remarks = report.lines_of(made)[0][0][-1]
    assert "95% within 38.5 to 43.5; the paper's is on test, ours on dev" in remarks
    for row in ("Full", "GPT"):
        assert f"| {row} | CoLA | 45.4 (test) | **41.0** (dev) | Z80, " in page
    assert "cola train: 24 in place of 8,551" in page

    assert run(seeds=(0,))[1] == page, "fewer seeds replace nothing"
    _, both = run(limit=8)
    assert "With `--limit 8`" in both and both.count("**41.0**") == 2
    first, *others = tables_page.read_entries(tmp_path)
    assert len(others) == 3
    with pytest.raises(UserError, match="no longer runs another"):
        tables_page.page([first | {"job": "another"}])
