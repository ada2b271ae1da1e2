"""The manual's journeys and notebook, as written but with fewer steps, and its links and flags."""

import csv
import dataclasses
import json
import re
import shlex
from pathlib import Path

import pytest

import bertjax
from bertjax.cli.main import main
from bertjax.io import models
from tests.support import changed, read_metrics
from tests.tiny_models import COLOURS, rows_for, write_rows

pytestmark = pytest.mark.usefixtures("quick_compiles")

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
QUICK = {
    "pretrain": "--stop-at 3 --mesh data=1 --evaluation.examples 8",
    "finetune": "--mesh data=1",
}


@pytest.fixture
def home(tmp_path, monkeypatch, tiny_model):
    """Tiny models stand in for the Hub's."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        models, "_download", lambda name, _: tiny_model("gpt2" if "gpt" in name else "bert")
    )
    (tmp_path / "texts").mkdir()
    for number in range(12):
        sentences = (f"{row['text'].capitalize()}." for row in rows_for("classify", 20, number))
        (tmp_path / "texts" / f"{number}.txt").write_text(" ".join(sentences))
    return tmp_path


@pytest.fixture
def shortened(monkeypatch):
    """For pages that call the entry points from Python."""
    pretrain, finetune = bertjax.pretrain.run, bertjax.finetune.run

    def short(config, task=None):
        return pretrain(changed(config, stop_at=3, mesh="data=1", evaluation={"examples": 8}), task)

    def hasty(config, task=None):
        optimizer = dataclasses.replace(config.optimizer, learning_rate=3e-3, kind="adamw")
        return finetune(changed(config, mesh="data=1", optimizer=optimizer), task)

    monkeypatch.setattr(bertjax.pretrain, "run", short)
    monkeypatch.setattr(bertjax.finetune, "run", hasty)


def follow(page, capsys, *replacements):
    """Gives each command's results, and the names that the page's Python leaves."""
    text, printed, names = (ROOT / "docs" / page).read_text().replace("\\\n", ""), [], {}
    for old, new in replacements:
        assert old in text
        text = text.replace(old, new)
    for language, block in re.findall(r"```(sh|python)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(block, names)
            continue
        for _, *words in map(shlex.split, block.splitlines()):
            assert main([*words, *QUICK.get(words[0], "").split(), "--json"]) == 0
            printed.append(json.loads(capsys.readouterr().out.splitlines()[-1]))
    return printed, names


def test_from_text_to_a_classifier(home, capsys):
    write_rows(home / "tickets.csv", rows_for("classify", 300))
    new = list(rows_for("classify", 20, seed=1))
    write_rows(home / "new.csv", ({"text": row["text"]} for row in new))
    printed, names = follow("own-bert.md", capsys)
    with (home / "new.predicted.csv").open() as file:
        assert [row["label"] for row in csv.DictReader(file)] == [row["label"] for row in new]
    ours = printed[5]
    assert names["answer"] == {
        "label": ours["label"],
        "score": pytest.approx(ours["probability"], abs=1e-4),
    }


def test_gpt2_on_one_s_own_text(home, capsys):
    (home / "texts" / "0.txt").rename(home / "held-out.txt")
    brief = ("--steps 200", "--steps 40 --optimizer.learning-rate 3e-3")
    (before, after, sample), _ = follow("own-gpt2.md", capsys, brief, ("256", "32"))
    assert after["perplexity"] < before["perplexity"] / 2
    assert sample["prompt"] == "It was" and sample["ids"]


def test_tasks_of_one_s_own(home, shortened, capsys):
    rows = rows_for("classify", 1500)
    write_rows(
        home / "reviews.csv", (r | {"label": 1 + 2 * COLOURS.index(r["label"])} for r in rows)
    )
    _, names = follow("own-task.md", capsys)
    assert names["result"]["accuracy"] > 0.9 and names["prediction"]["label"] in range(1, 6)
    last = read_metrics(home / "runs" / "modest")[-1]
    assert last["entropy"] == pytest.approx(last["lm_loss"], rel=0.1), "both are near log(pieces)"
    assert last["loss"] == pytest.approx(last["lm_loss"] - 0.1 * last["entropy"], rel=1e-6)


def test_the_notebook_runs(home, shortened):
    names = {}
    for cell in json.loads((ROOT / "docs" / "colab.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    assert len(names["guesses"]) == 5 and names["story"].ids
    assert names["prediction"]["label"] in ("billing", "fault")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / (path or page.name)
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_have_the_flags_that_they_are_shown_with(page):
    promised = (ROOT / "tests" / "compatibility" / "public.txt").read_text().splitlines()
    text = page.read_text().replace("\\\n", "")
    for command, rest in re.findall(
        r"(?:^|`)bertjax ([a-z][a-z-]+) ([^`#\n]*)", text, re.MULTILINE
    ):
        for flag in set(re.findall(r"(?<!\S)--[\w.-]+", rest)) - {"--config", "--help", "--json"}:
            assert f"bertjax {command} {flag}" in promised
