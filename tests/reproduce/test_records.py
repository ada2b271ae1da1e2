"""What a table runs, reuses and says of its jobs, with the entry points stubbed."""

import json
import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import bertjax
from bertjax.checkpoints import pretrained
from bertjax.cli.commands import COMMANDS
from bertjax.cli.main import main
from bertjax.config import ComputeConfig, ReproduceConfig
from bertjax.errors import UserError
from bertjax.io import files
from bertjax.reproduce import report, runner
from tests.compatibility.later import change_preset
from tests.probe.miniatures import write

ROWS = "text,label\nred cat,a\nblue dog,b\n"
SETS = """
sets.corpus.paths = ["corpus"]
sets.own = { task = "classify", paths = ["own"] }
sets.file = { task = "classify", paths = ["own/train.csv"] }
sets.tags.paths = ["tags"]
"""
TUNED = 'model = "model", train = "own"'
PROBED = 'model = "model", probes.pos = "tags", probed = "pos"'


@pytest.fixture
def table(tmp_path, monkeypatch):
    """table(*rows) runs them and gives their cells. table.ran has the configs by command."""
    monkeypatch.chdir(tmp_path)
    for name in ("data/own/train.csv", "data/own/dev.csv", "data/tags/train.conllu"):
        write(tmp_path / name, ROWS)
    write(tmp_path / "data/corpus/a.txt", "One.")
    write(tmp_path / "model/model.safetensors", "aaaa")

    def call(job, config):
        run.ran[job.command] = config
        return {"accuracy": 0.5, "perplexity": math.inf, "pos": {"accuracy": 0.5}}

    def run(*given, **settings):
        rows = ", ".join(f'{{ name = "r{n}", {row} }}' for n, row in enumerate(given))
        write(tmp_path / "reproduction.toml", f'columns = [{{name = "c"}}]\nrows = [{rows}]{SETS}')
        run.ran = {}
        config = ReproduceConfig(table="reproduction.toml", data="data", out="out", **settings)
        return bertjax.reproduce.run(config)["rows"]

    monkeypatch.setattr(runner, "_call", call)
    monkeypatch.setattr(runner, "gc", SimpleNamespace(collect=lambda: None))
    monkeypatch.setattr(runner, "_free_memory", lambda: None)
    monkeypatch.setattr(report, "_bars", lambda report: None)
    monkeypatch.setattr(report, "draw", lambda rows, title: None)
    return run


def remove_result(folder, start):
    [path] = folder.glob(f"out/results/{start}*")
    path.unlink()


def test_a_change_of_corpus_reaches_every_later_job(table, tmp_path):
    row = 'corpus = ["corpus"], train = "own", test = "own"'
    table(row)
    assert table(row)[0]["status"] == "done" and not table.ran
    write(tmp_path / "data/corpus/a.txt", "Another.")
    cause = "the data"
    for start in ("store", "pretrained", "own-seed0", "own-"):
        assert f"a change to {cause}" in table(row)[0]["reason"]
        if start != "store":
            assert table(row, "absent = 'x'", rows=("r1",))[0]["status"] == "not run"
        remove_result(tmp_path, start + "????????.json" * (start == "own-"))
        cause = f"the job {start}"
    assert table(row)[0]["status"] == "done" and list(table.ran) == ["evaluate"]


@pytest.mark.parametrize(
    ("row", "file"),
    [
        (TUNED, "model/model.safetensors"),
        ('corpus = ["corpus"], pretrain.init = "model"', "model/model.safetensors"),
        (PROBED, "data/tags/train.conllu"),
    ],
)
def test_a_change_that_keeps_a_files_size_is_seen(table, tmp_path, row, file):
    assert table(row)[0]["status"] == "done"
    (tmp_path / file).write_text((tmp_path / file).read_text().upper())
    assert "was made before a change to the" in table(row)[0]["reason"]


@pytest.mark.parametrize(
    ("row", "saved"),
    [
        (TUNED, "checkpoints/1"),
        (f"{TUNED}, rates = [1e-5, 2e-5]", "learning-rate-1e-05_seed-0/checkpoints/1"),
        ('corpus = ["corpus"], pretrain.init = "model"', "checkpoints/1"),
    ],
)
def test_an_unfinished_run_is_not_credited_to_a_new_model(table, tmp_path, monkeypatch, row, saved):
    def cut_short(job, config):
        if job.command == "prepare":
            return {}
        runs.append(Path(config.out))
        raise UserError("The disk is full.")

    def reason(weights):
        write(tmp_path / "model/model.safetensors", weights)
        return table(row)[0]["reason"]

    runs = []
    monkeypatch.setattr(runner, "_call", cut_short)
    assert reason("aaaa") == reason("bbbb") == "The disk is full."
    (runs[0] / saved).mkdir(parents=True)
    assert "was begun before a change to the model model" in reason("aaaa")
    assert reason("bbbb") == "The disk is full."
    shutil.rmtree(runs[0])
    assert reason("aaaa") == "The disk is full."


@pytest.mark.parametrize(
    ("row", "advice"),
    [
        (f"{TUNED}, finetune.epoch = 2", "epochs"),
        (f'{TUNED}, test = "own", evaluate.splt = "dev"', "split"),
        (f"{PROBED}, probe.sed = 2", "seed"),
        ('corpus = ["corpus"], pretrain.step = 2', "steps"),
        ('corpus = ["corpus"], prepare.tokeniser.vocab_size = 99', "tokenizer"),
    ],
)
def test_a_misspelt_setting_is_named_before_any_cell_runs(table, tmp_path, row, advice):
    with pytest.raises(UserError, match=f"row r1, column c: .*Did you mean {advice}"):
        table(TUNED, row)
    assert not table.ran and not (tmp_path / "out").exists()


def test_a_run_is_known_by_the_weights_of_its_step(tmp_path):
    def save(step, checksum):
        (folder := tmp_path / f"checkpoints/{step}/info").mkdir(parents=True, exist_ok=True)
        info = {"checksums": {"params": {"kernel": checksum}}}
        files.write_record(folder / "metadata", "checkpoint", 1, info)
        return [pretrained.fingerprint_model(f"{tmp_path}{end}") for end in ("@1", "")]

    files.write_record(tmp_path / "config.json", "run", 1, {})
    (first, _), (same, latest), (replaced, _) = save(1, 10), save(2, 20), save(1, 30)
    assert first == same and len({first, latest, replaced}) == 3


def test_a_model_in_a_bucket_is_known_by_its_content(bucket):
    found = []
    for content in (b"aaaa", b"aaaa", b"bbbb"):
        files.any_path(f"{bucket}/model/model.safetensors").write_bytes(content)
        found.append(pretrained.fingerprint_model(f"{bucket}/model"))
    assert found[0] == found[1] != found[2]


def test_an_edit_of_a_config_file_is_named_and_a_new_setting_is_no_change(table, tmp_path):
    def cell(settings):
        write(tmp_path / "mine.toml", f'extends = "bert-tiny"\n{settings}')
        return table('corpus = ["corpus"], pretrain.config = "mine.toml"')[0]

    cell("steps = 1000\nmesh = 'data=1'")
    assert table.ran["pretrain"].mesh == "data=1"
    [path] = tmp_path.glob("out/results/pretrained*")
    record = json.loads(path.read_text())
    del record["made_from"]["seed"]
    path.write_text(json.dumps(record))
    assert cell("steps = 1000\nlog.every = 7")["status"] == "done" and not table.ran
    assert "a change to steps." in cell("steps = 9000")["reason"]


def test_jobs_outlive_a_change_of_preset_but_are_not_mixed_with_new_ones(
    table, tmp_path, monkeypatch
):
    def row(seed):
        return f'corpus = ["corpus"], pretrain = {{ config = "bert-tiny", seed = {seed} }}'

    table(row(1), row(2))
    path = next(tmp_path.glob("out/results/pretrained*"))
    began_with = json.loads(path.read_text())["made_from"]
    path.unlink()
    (tmp_path / "out/runs" / path.stem / "checkpoints/1").mkdir(parents=True)
    change_preset(monkeypatch, "bert-tiny", steps=99)
    assert [cell["status"] for cell in table(row(1), row(2))] == ["done", "done"]
    assert Path(table.ran["pretrain"].out).name == path.stem, "only the unfinished one ran"
    assert json.loads(path.read_text())["made_from"] == began_with
    assert "preset bert-tiny has had a change to steps" in table(row(3))[0]["reason"]


def test_a_held_out_dev_set_is_a_caveat(table, tmp_path):
    rows = (TUNED, f'{TUNED}, test = "file"', 'model = "model", train = "file"', PROBED)
    assert [bool(cell["caveats"]) for cell in table(*rows)] == [False, False, True, True]
    (tmp_path / "data/own/dev.csv").unlink()
    shutil.rmtree(tmp_path / "out")
    assert [cell["caveats"] for cell in table(*rows)[:2]] == [
        [f"own has no dev set: {use} a held-out part of train"]
        for use in ("scored on", "trained without")
    ]


def test_the_command_overrides_only_what_it_changes(table):
    own = "compute = { accumulation = 4, dtype = 'bfloat16', scan = false }"
    row = f'corpus = ["corpus"], train = "own", pretrain.{own}, finetune.{own}'
    [cell] = table(row, compute=ComputeConfig(scan=True))
    wanted = ComputeConfig(accumulation=4, dtype="bfloat16", scan=True)
    assert table.ran["pretrain"].compute == table.ran["finetune"].compute == wanted
    assert cell["hardware"][-1].endswith(" in bfloat16")
    with pytest.raises(UserError, match=r"cannot set finetune\.seed\. Give seeds"):
        table(f"{TUNED}, finetune.seed = 7")


def test_an_infinite_score_is_stored_and_printed_as_json(table, tmp_path, capsys, monkeypatch):
    assert table(f'{TUNED}, metric = "perplexity"')[0]["status"] == "undefined"
    [path] = tmp_path.glob("out/results/*")
    assert json.loads(path.read_text())["result"]["perplexity"] is None

    result = {"perplexity": math.inf, "parts": [math.nan, "Infinity"]}
    command = COMMANDS["evaluate"]._replace(run=lambda *_: [(result, "")])
    monkeypatch.setitem(COMMANDS, "evaluate", command)
    assert main(["evaluate", "--json"]) == 0
    assert capsys.readouterr().out == '{"perplexity": null, "parts": [null, "Infinity"]}\n'


def test_a_copy_without_hidden_files_resumes(table, tmp_path):
    table(TUNED)
    for path in tmp_path.glob("out/.*"):
        path.unlink()
    assert table(TUNED)[0]["status"] == "done" and not table.ran
    files.write_record(tmp_path / "out/reproduction.json", "reproduction", 2, {})
    with pytest.raises(UserError, match="Upgrade bertjax"):
        table(TUNED)
