import csv
import dataclasses
import json

import pyarrow.parquet
import pytest
import torch
import transformers

import bertjax
from bertjax import generate
from bertjax.cli.main import main
from bertjax.config import GenerateConfig, Reading, TaskSpec
from bertjax.errors import UserError
from bertjax.inference import completing
from tests.support import results
from tests.tiny_models import write_rows

pytestmark = pytest.mark.usefixtures("quick_compiles")

ROWS = [
    {"id": "007", "prompt": "ab", "completion": "mine"},
    {"id": "8", "prompt": "long " * 9, "completion": "kept"},
    {"id": "9", "prompt": "", "completion": ""},
    {"id": "10", "prompt": 'c,"\n猫', "completion": "too"},
]


@pytest.fixture
def model(byte_gpt2, monkeypatch):
    """The command uses the model that the tests share, with its compiled programs."""
    monkeypatch.setattr(generate, "load", lambda *_, **__: byte_gpt2[2])
    return byte_gpt2[2]


@pytest.fixture
def run(model, byte_gpt2, tmp_path):
    def run(rows, out="out.jsonl", **settings):
        source, target = write_rows(tmp_path / "in.csv", rows), out and str(tmp_path / out)
        given = {"model": str(byte_gpt2[0]), "input": source, "out": target, "max_new_tokens": 4}
        return list(generate.run(GenerateConfig(**given | settings)))

    return run


def lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def test_a_file_keeps_its_columns_and_bad_rows_and_gets_transformers_text(run, byte_gpt2, tmp_path):
    folder, reference, _ = byte_gpt2
    [summary] = run(ROWS, temperature=0)
    assert (summary["rows"], summary["errors"], summary["unfinished"]) == (4, 2, 2)
    first, long, empty, last = rows = lines(tmp_path / "out.jsonl")
    assert list(first) == [*ROWS[0], "predicted_completion", "finish", "error"]
    assert all(row.items() >= given.items() for row, given in zip(rows, ROWS, strict=True))
    assert "in.csv, line 3, has 44 tokens" in long["error"] and "--window" in long["error"]
    assert "line 4, has no text" in empty["error"] and empty["predicted_completion"] is None
    tokenizer = transformers.GPT2Tokenizer.from_pretrained(folder)
    for row in (first, last):
        ids = torch.tensor([tokenizer.encode(row["prompt"])])
        barred = list(range(257, 304))  # The embedding's padding.
        new = reference.generate(ids, max_new_tokens=4, do_sample=False, suppress_tokens=barred)
        assert row["predicted_completion"] == tokenizer.decode(new[0, ids.shape[1] :])
        assert (row["finish"], row["error"]) == ("length", None)


def test_a_row_s_samples_depend_on_its_place_alone(run, model, tmp_path, monkeypatch):
    expected = model.generate(["ab", "x", "y", ROWS[3]["prompt"]], samples=2, max_new_tokens=4)
    monkeypatch.setattr(completing, "_TOKENS_TOGETHER", 1)  # Each row is then a group.
    run(ROWS, "out.parquet", samples=2)
    rows = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pylist()
    assert [(r["id"], r["sample"]) for r in rows] == [(r["id"], n) for r in ROWS for n in (1, 2)]
    texts = [each.text for each in expected]
    assert [r["predicted_completion"] for r in rows] == [*texts[:2], *[None] * 4, *texts[6:]]
    printed = run(ROWS, None, samples=2)
    assert printed[:2] + printed[6:] == expected[:2] + expected[6:]
    assert [each.finish for each in printed[2:4]] == ["error"] * 2 and "line 3" in printed[2].error


def test_rows_are_read_only_as_they_are_needed(model, monkeypatch):
    monkeypatch.setattr(completing, "_TOKENS_TOGETHER", 100)
    rows = iter([completing.InputRow({"text": "abcdefghij"}, None, "bad")] * 1000)
    next(completing.complete(model._decoder, rows, bertjax.config.Sampling()))
    assert len(list(rows)) > 900


def test_no_file_is_replaced_unasked(run, tmp_path):
    (tmp_path / "out.csv").write_text("mine")
    with pytest.raises(UserError, match="--overwrite"):
        run(ROWS, "out.csv")
    with pytest.raises(UserError, match="is the input"):
        run(ROWS, "in.csv", overwrite=True)
    with pytest.raises(UserError, match="--out is for the rows of an --input"):
        GenerateConfig(prompt="a", out="out.csv")
    assert (tmp_path / "out.csv").read_text() == "mine"
    run([{"text": "ab", "id": 1}], "out.csv", overwrite=True, max_new_tokens=0)
    with (tmp_path / "out.csv").open() as file:
        assert next(csv.reader(file)) == ["text", "id", "completion", "finish", "error"]


def test_a_remembered_template_takes_texts_and_tables_but_not_ids(model, monkeypatch, capsys):
    spec = TaskSpec(kind="lm", read_as=Reading(template=r"{q}:{hint}\n"))
    monkeypatch.setattr(model, "_spec", spec)
    monkeypatch.setattr("bertjax.cli.inference._load", lambda flags: model)
    greedy = {"temperature": 0, "max_new_tokens": 4}
    whole = model.generate("ab:\n", template="none", **greedy)
    assert whole.prompt == "ab:\n" and model.generate("ab", **greedy) == whole
    assert model.generate([{"hint": None, "q": "ab"}], **greedy) == [whole]
    assert model.generate(model.tokenizer.encode("ab:\n").ids, **greedy) == whole
    assert "".join(model.stream("ab", **greedy)) == whole.text
    flags = ["--model", "any", "--prompt", "ab", "--temperature", "0", "--max-new-tokens", "4"]
    assert results(capsys, "generate", *flags) == [vars(whole)]
    assert main(["generate", *flags]) == 0 and capsys.readouterr().out.startswith("ab:\n")


def test_a_cell_never_becomes_a_special_token(model, monkeypatch):
    rows, end = [{"q": "<|endoftext|>"}], model.tokenizer.separator
    started = []
    monkeypatch.setattr(
        completing.generation, "decoded", lambda _, rows, __: started.extend(rows) or iter(())
    )
    model.generate(rows, template="{q}")
    assert end not in started[0].ids
    tokenizer = model.tokenizer.with_special_tokens(True)
    reading = type(model)(dataclasses.replace(model._network, tokenizer=tokenizer), "float32")
    reading.generate([{"q": "a"}], template="{q}<|endoftext|>")
    assert started[1].ids[-1] == end
    with pytest.raises(UserError, match=r"row 1, has <\|endoftext\|>"):
        reading.generate(rows, template="{q}<|endoftext|>")
