"""What goes wrong around a run. Each fault is explained, and costs nothing that was saved."""

import contextlib
import errno
import json
import os
import re
import resource
import shutil
import socket
import subprocess
import sys

import jax
import pytest

import bertjax
from bertjax import UserError, finetune, pretrain
from bertjax.checkpoints.saving import Saver
from bertjax.checkpoints.steps import saved_steps
from bertjax.cli.main import main
from tests.support import (
    as_flags,
    assert_trees_close,
    changed,
    exhaustive,
    read_metrics,
    small_config,
    state_at,
)
from tests.tiny_models import tuning_config

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.fixture(scope="module")
def whole(text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole") / "run"
    settings = {"model": {"layers": 1}, "checkpoint": {"every": 2}, "evaluation": {"examples": 0}}
    config = small_config(out=folder, data=text, steps=4, **settings)
    pretrain.run(config)
    return config, folder


@pytest.fixture
def run(whole, tmp_path):
    return shutil.copytree(whole[1], tmp_path / "run")


def command(whole, run):
    return main(["pretrain", *as_flags(changed(whole[0], out=str(run)))])


def assert_ends_alike(whole, run):
    assert command(whole, run) == 0
    assert [e["loss"] for e in read_metrics(run)] == [e["loss"] for e in read_metrics(whole[1])]
    assert_trees_close(state_at(run, 4), state_at(whole[1], 4), 0)


def largest(folder):
    return max(filter(os.path.isfile, folder.rglob("*")), key=os.path.getsize)


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def contents(folder):
    paths = (path for path in folder.rglob("*") if path.suffix != ".lock")
    return {path: path.is_file() and path.read_bytes() for path in paths}


def respell(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


DAMAGE = {
    "a bit of a name": lambda step: respell(step / "info" / "metadata", "encoder", "encodes"),
    "a bit of a weight": lambda step: flip(largest(step / "params")),
    "moments cut short": lambda step: cut(largest(step / "optimizer")),
    "no record": lambda step: shutil.rmtree(step / "info"),
    "no weights": lambda step: shutil.rmtree(step / "params"),
}


@pytest.mark.parametrize("damage", [exhaustive(x) if x.startswith("no ") else x for x in DAMAGE])
def test_a_damaged_latest_checkpoint_is_set_aside_for_the_one_before(whole, run, caplog, damage):
    DAMAGE[damage](run / "checkpoints" / "4")
    assert_ends_alike(whole, run)
    assert f"Step 4 of {run} is damaged" in caplog.text
    assert "Step 2 is used instead" in caplog.text
    assert (run / "damaged" / "4-1" / "optimizer").is_dir()


def test_loading_falls_back_too_unless_the_step_is_named_and_writes_nothing(run, caplog, tmp_path):
    flip(largest(run / "checkpoints" / "4" / "params"))
    before = contents(run)
    encoder = state_at(run, 2).params["encoder"]
    assert_trees_close(bertjax.load(str(run)).params["encoder"], encoder, 0)
    assert "Step 2 is used instead" in caplog.text
    assert main(["export", "--model", str(run), "--out", str(tmp_path / "export")]) == 0
    assert_trees_close(bertjax.load(str(tmp_path / "export")).params["encoder"], encoder, 0)
    with pytest.raises(UserError, match=r"Step 4 .* is damaged"):
        bertjax.load(f"{run}@4")
    assert contents(run) == before


def test_with_no_whole_checkpoint_nothing_is_moved(whole, run, capsys):
    for step in ("2", "4"):
        cut(largest(run / "checkpoints" / step / "params"))
    before = contents(run / "checkpoints")
    assert command(whole, run) == 2
    assert capsys.readouterr().err.count("is damaged") == 2
    assert contents(run / "checkpoints") == before


@pytest.mark.parametrize("removed", ["checkpoints", "checkpoints/*"])
def test_a_run_whose_checkpoints_were_removed_is_refused(whole, run, capsys, removed):
    for folder in run.glob(removed):
        shutil.rmtree(folder)
    before = {k: v for k, v in contents(run).items() if k.name != ".bertjax-run"}
    assert command(whole, run) == 2
    assert "checkpoints are gone" in capsys.readouterr().err
    assert before.items() <= contents(run).items()


def test_a_new_start_writes_over_none_of_its_inputs(whole, run, text):
    shutil.rmtree(run / "checkpoints")
    (run / "metrics.jsonl").unlink()
    for data in ([run / "tokenizer" / "vocab.txt"], [run / "data" / "train-0", text]):
        with pytest.raises(UserError, match="would replace or remove the input"):
            pretrain.run(changed(whole[0], out=str(run), data=tuple(map(str, data))))


def test_no_result_takes_the_place_of_an_input(run, tmp_path, capsys):
    (tmp_path / "docs.index.jsonl").write_text('{"text": "Kalo mi."}\n')
    (tmp_path / "log.npy").symlink_to(run / "metrics.jsonl")
    (tmp_path / "probe" / "states").mkdir(parents=True)
    (tags := tmp_path / "probe" / "states" / "tags.conll").write_text("Kalo B-PER\nmi O\n\n" * 9)
    before = contents(tmp_path)
    for arguments in (
        f"embed --input {tmp_path}/docs.index.jsonl --out {tmp_path}/docs.npy --overwrite",
        f"embed --text Kalo --out {tmp_path}/log.npy --overwrite",
        f"predict --input {tmp_path}/docs.index.jsonl --out {run}/metrics.jsonl --overwrite",
        f"export --out {tmp_path} --overwrite",
        f"probe --tasks entities={tags},{tags} --keep-seen --out {tmp_path}/probe",
    ):
        assert main([*arguments.split(), "--model", str(run)]) == 2
        assert re.search("the input|belongs to the model", capsys.readouterr().err), arguments
    assert contents(tmp_path) == before


def test_an_export_of_another_step_is_replaced_only_if_asked(whole, tmp_path, capsys):
    def export(step, *flags, to=None):
        return main(["export", "--model", f"{whole[1]}@{step}", "--out", str(to or out), *flags])

    out = tmp_path / "My [2026] %20#é"
    assert export(2) == export(2) == 0
    (out / "model.safetensors").chmod(0o600)
    before = contents(out)
    assert export(4) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert contents(out) == before
    assert export(4, "--overwrite") == 0
    assert (out / "model.safetensors").stat().st_mode & 0o777 == 0o600
    assert export(4, to=whole[1] / "checkpoints" / "9") == 2
    assert "among a run's checkpoints" in capsys.readouterr().err
    encoder = state_at(whole[1], 4).params["encoder"]
    assert_trees_close(bertjax.load(str(out)).params["encoder"], encoder, 0)


def test_a_fine_tune_falls_back_and_ends_alike(tiny_model, tmp_path, caplog):
    every = {"evaluation": {"every": 2}, "checkpoint": {"every": 2, "keep": 2}}
    config = tuning_config(tiny_model("bert"), "classify", tmp_path, steps=4, **every)
    result = finetune.run(config)
    cut(largest(tmp_path / "run" / "checkpoints" / "4" / "params"))
    assert finetune.run(config) == result
    assert "Step 2 is used instead" in caplog.text
    shutil.rmtree(tmp_path / "run" / "checkpoints")
    with pytest.raises(UserError, match=r"replace its metrics\.jsonl and results\.json"):
        finetune.run(config)


@pytest.mark.parametrize(
    ("damage", "name"), [(flip, "tokens.bin"), exhaustive(cut, "sentences.bin")]
)
def test_a_damaged_token_store_is_refused_until_prepare_mends_it(
    whole, run, text, capsys, caplog, damage, name
):
    shutil.rmtree(run / "checkpoints" / "4")
    store = run / "data" / "train-0"
    damage(store / "shards" / "00000" / name)
    assert command(whole, run) == 2
    assert "00000 is damaged" in capsys.readouterr().err
    flags = ["--data", text, "--tokenizer.source", run, "--out", store]
    assert main(["prepare", *map(str, flags)]) == 0
    assert "is built again" in caplog.text
    cut(largest(run / "data" / "index"))
    assert_ends_alike(whole, run)


@pytest.mark.parametrize(
    "name", ["config.json", "data/train-0/manifest.json", "tokenizer/tokenizer.json"]
)
def test_a_damaged_record_is_named(whole, run, capsys, name):
    record = json.loads((run / name).read_text())
    cut(run / name)
    assert command(whole, run) == 2
    assert name in capsys.readouterr().err
    (run / name).write_text(
        json.dumps({k: record[k] for k in ("format", "version") if k in record})
    )
    assert command(whole, run) == 2
    assert str((run / name).parent) in capsys.readouterr().err


@contextlib.contextmanager
def files_up_to(size):
    """The system then refuses a write just as it does on a full disk, but for the error's name."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def test_a_disk_that_fills_during_a_save_keeps_the_step_before(
    whole, run, capsys, caplog, monkeypatch
):
    shutil.rmtree(run / "checkpoints" / "4")
    save = Saver.save

    def cramped(self, *arguments):
        with files_up_to(4096):
            save(self, *arguments)
            self.wait()

    with monkeypatch.context() as patch:
        patch.setattr(Saver, "save", cramped)
        assert command(whole, run) == 2
    assert "earlier steps are still whole: File too large. Free some" in capsys.readouterr().err
    assert not [record for record in caplog.records if record.exc_info]
    assert saved_steps(run) == [2]
    assert_ends_alike(whole, run)


def test_a_disk_that_fills_during_an_export_keeps_the_earlier_one(whole, tmp_path, capsys):
    arguments = ["export", "--model", str(whole[1]), "--out", str(tmp_path / "export")]
    assert main(arguments) == 0
    before = contents(tmp_path)
    with files_up_to(2**15):
        assert main(arguments) == 2
    assert "File too large. Free some space" in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_a_huge_model_is_refused_before_any_text_is_read(tmp_path, capsys):
    flags = "--config bert-base --model.layers 1024 --model.hidden 4096 --model.heads 32"
    assert main(["pretrain", "--data", "absent", "--out", str(tmp_path), *flags.split()]) == 2
    assert "alone need 2,304.00 GiB" in capsys.readouterr().err


def test_a_read_only_folder_is_named_before_any_work(whole, tmp_path, capsys, monkeypatch):
    def refuse(path, *arguments):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), path)

    monkeypatch.setattr(os, "mkdir", refuse)  # Permissions would not stop root.
    assert command(whole, tmp_path / "run") == 2
    assert f"Cannot write to {tmp_path / 'run'}: Read-only file system" in capsys.readouterr().err


@pytest.mark.parametrize(
    "phase",
    [
        exhaustive("bertjax.prepare.building.train_tokenizer"),
        "bertjax.prepare.store._ShardWriter.finish",
        exhaustive("bertjax.batching.masked._cut"),
        exhaustive("bertjax.pretrain.initial_state"),
        "bertjax.training.programs.compile_with",
    ],
)
def test_ctrl_c_before_the_first_step_costs_nothing(whole, tmp_path, capsys, monkeypatch, phase):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(phase, interrupt)
        assert command(whole, tmp_path / "run") == 130
    assert "Interrupted" in capsys.readouterr().err
    assert not list(tmp_path.rglob("*.partial"))
    assert_ends_alike(whole, tmp_path / "run")


def test_a_closed_pipe_ends_quietly(tiny_model, tmp_path):
    (tmp_path / "lines.txt").write_text("the old cat\n" * 50_000)
    flags = ["tokenize", "--model", tiny_model("bert"), "--input", tmp_path / "lines.txt"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-m", "bertjax", *flags], **pipes) as process:
        assert process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def program(command, **streams):
    """Runs the program with a stand-in for its command, which has a body of one line."""
    script = f"""
import runpy, signal, time
from bertjax.cli import main
from bertjax.terminal import console
class Finalized:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)
def command(arguments):
    {command}
main._run = command
runpy.run_module("bertjax", run_name="__main__")
"""
    return subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, **streams)


def test_ctrl_c_inside_a_finalizer_is_not_lost():
    result = program("Finalized(); [time.sleep(0.01) for _ in range(2000)]", stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (130, b"\nInterrupted.\n")


def test_work_outlives_the_reader_of_its_log():
    reader, writer = os.pipe()
    os.close(reader)
    result = program("console.print('step 1'); console.print('2'); print('saved')", stderr=writer)
    os.close(writer)
    assert (result.returncode, result.stdout) == (0, b"saved\n")


def test_with_no_network_a_cached_model_opens_and_another_is_explained(tiny_model, tmp_path):
    cached = tmp_path / "models--me--cached"
    shutil.copytree(tiny_model("bert"), cached / "snapshots" / ("a" * 40))
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("a" * 40)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        offline = {"HF_ENDPOINT": address, "HF_HUB_CACHE": str(tmp_path), "no_proxy": "*"}
        found, absent = (
            subprocess.run(
                [sys.executable, "-m", "bertjax", "tokenize", "--text", "red", "--json", model],
                env=os.environ | offline,
                capture_output=True,
                text=True,
            )
            for model in ("--model=me/cached", "--model=me/absent")
        )
    assert json.loads(found.stdout)["pieces"] == ["red"]
    assert absent.returncode == 2
    assert "Check the name and the network" in absent.stderr


def test_a_model_s_code_and_pickles_are_never_run(tiny_model, tmp_path):
    folder, trace = shutil.copytree(tiny_model("bert"), tmp_path / "model"), tmp_path / "ran"
    (folder / "modeling.py").write_text(f"open({str(trace)!r}, 'w')")
    (folder / "pytorch_model.bin").write_bytes(f"cos\nmkdir\n(V{trace}\ntR.".encode())
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"auto_map": {"AutoModel": "modeling.M"}})
    )
    with pytest.raises(UserError, match="auto_map"):
        bertjax.load(str(folder))
    (folder / "config.json").write_text(json.dumps(config))
    before = contents(tmp_path)
    assert jax.tree.leaves(bertjax.load(str(folder)).params)
    assert contents(tmp_path) == before and not trace.exists()

    (folder / "model.safetensors").rename(tmp_path / "outside.safetensors")
    with pytest.raises(UserError, match="Pickled weights are never read"):
        bertjax.load(str(folder))
    index = {"weight_map": {"any": "../outside.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(UserError, match=r"Cannot read .*model/outside"):
        bertjax.load(str(folder))
    assert not trace.exists()
