"""Every table, on tiny models and miniatures of its data."""

import json
import math
import shlex
import shutil

import jax
import pytest

import bertjax
from bertjax.cli.main import main
from bertjax.config import EvaluateConfig, ReproduceConfig
from bertjax.errors import UserError
from bertjax.reproduce.paper_tables import table_names
from tests.reproduce.miniatures import write_all
from tests.support import changed, exhaustive

pytestmark = pytest.mark.usefixtures("quick_compiles")

# A row and some columns of each. Tables share runs where they can, since each takes seconds.
SAMPLES = {
    "bert-ablation": ("LTR + RTL", "SST-2"),
    "bert-ablation-tiny": ("No pretraining", "Slots F1"),
    "bert-glue": ("Base", "MNLI-m", "MNLI-mm"),
    "bert-glue-dev": ("Flax", "STS-B Pearson"),
    "bert-masking": ("80/10/10", "MNLI"),
    "bert-ner": ("Last four, weighted", "Test F1"),
    "bert-probing": ("Entities", "F1, all layers"),
    "bert-size": ("L6 H768 A12", "MLM perplexity"),
    "bert-squad": ("Large", "2.0 F1"),
    "bert-swag": ("Base", "SWAG"),
    "ernie-chinese": ("BERT", "DBQA MRR dev"),
    "ernie-masking": ("+ entities", "ChnSentiCorp dev"),
    "gpt-ablation": ("Full", "MRPC"),
    "gpt-entailment": ("GPT", "RTE"),
    "gpt-questions": ("GPT", "RACE-h"),
    "gpt-similarity": ("GPT", "MRPC"),
    "gpt2-references": ("gpt2", "LAMBADA, last token", "WikiText, per word"),
    "gpt2-story": ("117M", "Story"),
    "gpt2-summaries": ("Lede-3", "R-AVG"),
    "gpt2-tasks": ("117M", "Winograd"),
    "gpt2-zero-shot": ("117M", "LAMBADA accuracy", "text8"),
    "mbert-ner": ("Zero-shot", "es"),
    "mbert-pawsx": ("Zero-shot", "zh"),
    "mbert-pos": ("Majority", "zh"),
    "mbert-xnli": ("Zero-shot", "zh"),
    "mbert-xquad": ("F1", "zh"),
}


@pytest.fixture(scope="module")
def config_for(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("papers")
    write_all(folder / "data")
    places = {"data": str(folder / "data"), "out": str(folder / "out")}

    def config(table, **changes):
        model = str(tiny_model("gpt2" if table.startswith("gpt") else "bert"))
        settings = {"scale": "small", "steps": 3, "model": model, "mesh": "data=1", **places}
        return ReproduceConfig(table=table, **settings | changes)

    return config


# Other samples run the same kinds of job as these.
TWINS = {"bert-ablation", "bert-glue-dev", "bert-masking", "gpt-ablation", "gpt-similarity"}
TWINS |= {"bert-swag", "gpt-entailment", "mbert-ner", "mbert-pawsx", "mbert-xquad"}
TWINS |= {"bert-squad", "ernie-masking", "gpt-questions", "gpt2-references", "gpt2-story"}
TWINS |= {"mbert-xnli", "bert-size", "bert-ablation-tiny"}


@pytest.mark.parametrize("table", [exhaustive(x) if x in TWINS else x for x in table_names()])
def test_a_sample_of_every_table_runs(config_for, table):
    row, *columns = SAMPLES[table]
    report = bertjax.reproduce.run(config_for(table, rows=(row,), columns=tuple(columns)))
    cells = [cell for cell in report["rows"] if cell["row"] == row and cell["column"] in columns]
    assert [cell.get("reason") for cell in cells] == [None] * len(columns)
    for cell in cells:
        assert len(cell["texts"]) == 10 if "texts" in cell else math.isfinite(cell["ours"])


@pytest.mark.exhaustive
@pytest.mark.parametrize("table", table_names())
def test_every_cell_of_every_table_runs(config_for, table):
    cells = bertjax.reproduce.run(config_for(table))["rows"]
    fine = ("done", "not built", "undefined")
    assert [cell for cell in cells if cell["status"] not in fine] == []


OWN = """
title = "Mine"
all = { like = "gpt2", test = "lambada" }
columns = [
    { name = "a|b", metric = "token_perplexity", unit = "plain" },
    { name = "last", metric = "last_token_accuracy" },
    { name = "mean", mean_of = ["a|b", "last"] },
    { name = "gone", test = "elsewhere" },
    { name = "wrong", metric = "acuracy" },
]
rows = [{ name = "one", paper = [20, 50, nan, 1, 1] }, { name = "two", absent = "Not ours." }]

[sets.elsewhere]
task = "lambada"
paths = ["nowhere"]
origin = "from its authors"
"""


def test_a_table_of_ones_own_is_scored_reported_and_resumed(
    config_for, tmp_path, capsys, monkeypatch
):
    (tmp_path / "mine.toml").write_text(OWN)
    usual = config_for("gpt2")
    shutil.copytree(f"{usual.data}/lambada", tmp_path / "data/lambada")
    config = changed(
        usual,
        table=str(tmp_path / "mine.toml"),
        data=str(tmp_path / "data"),
        out=str(tmp_path / "out"),
        steps=None,
    )
    report = bertjax.reproduce.run(config)
    [direct] = bertjax.evaluate.run(
        EvaluateConfig(
            model=config.model, task="lambada", data=f"{config.data}/lambada", mesh="data=1"
        )
    )

    first, last, mean, gone, wrong, *others = report["rows"]
    assert (first["ours"], first["difference"]) == (
        direct["token_perplexity"],
        direct["token_perplexity"] - 20,
    )
    assert last["ours"] == 100 * direct["last_token_accuracy"]
    assert mean["ours"] == pytest.approx((first["ours"] + last["ours"]) / 2)
    assert first["caveats"] == [f"lambada test: {direct['n']} in place of 5,153"]
    assert (
        gone["status"] == "missing" and "has no nowhere. Get it from its authors." in gone["reason"]
    )
    assert wrong["status"] == "failed" and "Did you mean accuracy?" in wrong["reason"]
    assert {(cell["status"], cell["reason"]) for cell in others} == {("not built", "Not ours.")}
    [page] = (tmp_path / "out").glob("mine-small-*.md")
    assert f"| one | a\\|b | 20 | {first['ours']:,.2f} |" in page.read_text()
    assert "does not test the paper's values: --scale small" in page.read_text()
    assert f"perplexity of {config.model}" in page.read_text().replace("\\", "")
    assert f"Run with bertjax {bertjax.__version__} and JAX {jax.__version__}." in page.read_text()
    assert first["versions"] == [report["versions"]] and first["source"]["kind"] == "local"
    assert page.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    assert json.loads(page.with_suffix(".json").read_text())["rows"] == report["rows"]

    # The report's own command runs nothing again, and its status tells of the failed cell.
    monkeypatch.setattr(bertjax.evaluate, "run", None)
    assert main(shlex.split(report["command"])[1:]) == 2
    assert f"{first['ours']:,.2f}" in capsys.readouterr().out

    with (tmp_path / "data/lambada/lambada_test.jsonl").open("a") as file:
        file.write('{"text": "the cat sat"}\n')
    assert "a change to the data" in bertjax.reproduce.run(config)["rows"][0]["reason"]


def test_a_row_that_was_not_asked_for_never_shows_its_stand_in_s_result(config_for):
    def statuses(table, row, column, **changes):
        # With other steps, the report is not that of an earlier test.
        config = config_for(table, rows=(row,), columns=(column,), steps=4, **changes)
        report = bertjax.reproduce.run(config)
        return {
            (cell["row"], cell["column"]) for cell in report["rows"] if cell["ours"] is not None
        }

    # One run gives both halves of MNLI.
    base = {("Base", "MNLI-m"), ("Base", "MNLI-mm")}
    assert statuses("bert-glue", "base", "MNLI-m") == base
    assert statuses("bert-glue", "large", "MNLI-m") == base | {("Large", c) for _, c in base}
    for scale in ("small", "paper"):
        found = statuses("gpt2-zero-shot", "117M", "LAMBADA accuracy", scale=scale)
        assert {row for row, _ in found} == {"117M"}


def test_a_baseline_runs_no_model_and_the_first_report_has_its_earlier_columns(
    config_for, tmp_path
):
    config = config_for("gpt2-summaries", rows=("Lede-3",), columns=("R-AVG",))
    report = bertjax.reproduce.run(changed(config, model="nowhere", out=str(tmp_path)))
    done = [cell for cell in report["rows"] if cell["status"] == "done"]
    assert [cell["column"] for cell in done] == ["R-1", "R-2", "R-L", "R-AVG"]
    assert {(cell["row"], cell["model"]) for cell in done} == {("Lede-3", "no model")}


def test_a_further_seed_reuses_the_first_and_gives_a_spread(config_for):
    config = config_for("bert-swag", rows=("base",))
    one, two = (bertjax.reproduce.run(changed(config, seeds=s))["rows"][0] for s in ((), (0, 1)))
    assert two["runs"][0] == one["runs"][0] and two["values"][0] == one["ours"]
    assert two["ours"] == pytest.approx(sum(two["values"]) / 2)
    assert two["spread"] == pytest.approx(abs(two["values"][0] - two["values"][1]) / math.sqrt(2))


def test_nothing_is_pretrained_for_a_cell_that_lacks_its_data(config_for, tmp_path):
    config = config_for("bert-masking", out=str(tmp_path / "out"))
    shutil.copytree(f"{config.data}/corpus", tmp_path / "data/corpus")
    cells = bertjax.reproduce.run(changed(config, data=str(tmp_path / "data")))["rows"]
    assert {cell["status"] for cell in cells} == {"missing"}
    assert "--download" in cells[0]["reason"] and "agreement" in cells[1]["reason"]
    assert not (tmp_path / "out/runs").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"table": "bert-glu"}, "Did you mean bert-glue"),
        ({"rows": ("huge",)}, "It has: Base, Large"),
        ({"data": ""}, "Give --data"),
        ({"data": "no/such/folder"}, "add --download"),
        ({"out": ""}, "Give --out"),
    ],
)
def test_mistakes_are_named(config_for, changes, message):
    with pytest.raises(UserError, match=message):
        bertjax.reproduce.run(changed(config_for("bert-glue"), **changes))
