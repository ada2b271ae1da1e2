"""Callbacks in whole runs, on one host and on two."""

import json
import os
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest

import bertjax
from bertjax import UserError, finetune, pretrain
from bertjax.checkpoints.steps import saved_steps
from bertjax.config import PretrainConfig
from bertjax.extend import Progress
from bertjax.training.callbacks import Callbacks
from tests.manual import current
from tests.several_hosts import free_port
from tests.support import (
    assert_trees_close,
    changed,
    documents,
    exhaustive,
    read_metrics,
    small_config,
    state_at,
)
from tests.tiny_models import rows_for, tuning_config

pytestmark = pytest.mark.usefixtures("quick_compiles")


def config_for(out, **changes):
    model = {"layers": 1, "hidden": 16, "heads": 2}
    usual = {"steps": 8, "model": model, "log": {"every": 2}, "checkpoint": {"every": None}}
    return small_config("gpt2-tiny", out=str(out), **(usual | changes))


def losses(run):
    return {entry["step"]: entry["loss"] for entry in read_metrics(run)}


@pytest.fixture(scope="module")
def plain(text, tmp_path_factory):
    """A run on a file, with no callback, which keeps step 4."""
    run = tmp_path_factory.mktemp("plain") / "run"
    pretrain.run(config_for(run, data=text, checkpoint={"milestone": 4}))
    return run


def test_a_run_on_texts_that_is_watched_stopped_and_broken_is_the_plain_run(plain, tmp_path):
    config, seen, kept = config_for(tmp_path), [], {}

    def watch(progress):
        seen.append(progress)
        if progress.step == 4:
            kept.update(params=progress.params, model=progress.model)
        progress.log({"own/half": jnp.bfloat16(0.5)}, lines=np.int64(len(progress.history)))

    def interrupt(progress):
        if progress.step == 2:
            progress.stop()
        if progress.step == 6:
            raise ZeroDivisionError("mine")

    def run(**given):
        return pretrain.run(config, callbacks=[watch, interrupt], **given)

    result = run(data=iter(documents(60)))
    assert (result["step"], result["stopped"], saved_steps(tmp_path)) == (2, True, [2])
    assert "eval_loss" in result
    with pytest.raises(UserError, match="data was"):
        run(data=documents(60)[::-1])
    with pytest.raises(ZeroDivisionError, match="Saved step 6"):
        run(data=documents(60))
    assert saved_steps(tmp_path)[-1] == 6
    assert "stopped" not in run()

    assert losses(tmp_path) == losses(plain)
    assert_trees_close(state_at(tmp_path, 8), state_at(plain, 8), 0)
    assert [(p.step, p.evaluated) for p in seen] == [(n, n == 8) for n in (1, 2, 4, 6, 8)]
    logged = [(entry["own/half"], entry["lines"]) for entry in read_metrics(tmp_path)]
    assert logged == [(0.5, n) for n in range(5)]
    assert b"own/half" in next((tmp_path / "tensorboard").iterdir()).read_bytes()
    assert_trees_close(kept["params"], state_at(plain, 4).params, 0)
    loaded = bertjax.load(f"{plain}@4", mesh="data=1")
    assert kept["model"].score("Kalo mi ra.") == loaded.score("Kalo mi ra.")
    with pytest.raises(UserError, match="gone on from step 1"):
        _ = seen[0].params


@pytest.mark.exhaustive
@pytest.mark.parametrize("mesh", ["data=1", "data=2,fsdp=2"])
def test_steps_that_share_a_call_give_each_logged_step_its_own_weights(text, tmp_path, mesh):
    settings = {"data": text, "steps": 12, "mesh": mesh, "compute": {"steps_per_call": 4}}
    config, kept = config_for(tmp_path / "watched", log={"every": 6}, **settings), {}
    pretrain.run(config, callbacks=lambda progress: kept.update({progress.step: progress.params}))
    pretrain.run(changed(config, out=str(tmp_path / "plain")))
    pretrain.run(changed(config, out=str(tmp_path / "paused"), stop_at=6))
    assert list(kept) == [1, 6, 12]
    assert_trees_close(kept[6], state_at(tmp_path / "paused", 6).params, 0)
    assert_trees_close(kept[12], state_at(tmp_path / "plain", 12).params, 0)


@pytest.mark.parametrize("seeds", [(), exhaustive((1, 2))])
def test_a_fine_tune_that_is_stopped_reports_the_model_that_the_callback_saw(
    tiny_model, tmp_path, seeds
):
    settings = {"steps": 6, "evaluation": {"every": 2}, "sweep": {"seeds": seeds}}
    config = tuning_config(tiny_model("bert"), "classify", tmp_path, **settings)
    dev, shares = list(rows_for("classify", 30, seed=1)), {}

    def stop_at_two(progress):
        if progress.step == 2:
            predicted = progress.model.predict([row["text"] for row in dev])
            right = [p["label"] == row["label"] for p, row in zip(predicted, dev, strict=True)]
            shares[progress.out] = np.mean(right)
            progress.stop()

    config = changed(config, overlap="keep")
    result = finetune.run(config, callbacks=[stop_at_two])
    assert (result["last_step"], result["stopped"], result["finished"]) == (2, True, False)
    assert result["accuracy"] == pytest.approx(shares[result["out"]])
    assert len(shares) == (len(seeds) or 1)
    again = finetune.run(config, callbacks=[stop_at_two])
    assert again["last_step"] == (2 if seeds else 6)


@pytest.mark.parametrize(
    ("figures", "message"),
    [
        ({"loss": 1.0}, "loss, a name"),
        ({"eval_accuracy": 1.0}, "eval_accuracy, a name"),
        ({"compile_seconds": 1.0}, "compile_seconds, a name"),
        ({3: 1.0}, "named 3"),
        ({"norms": np.ones(3)}, r"norms as an array of shape \(3,\)"),
        ({"sample": "text"}, "sample as 'text'"),
        ({"root": np.complex64(1j)}, "root as"),
        (1.5, "named numbers"),
    ],
)
def test_a_bad_figure_is_refused_by_name(figures, message):
    entry = {"step": 1, "loss": 2.0}
    with pytest.raises(UserError, match=message):
        Progress(entry, [], 1, "run", {}, None).log(figures)
    assert entry == {"step": 1, "loss": 2.0}


def test_what_cannot_be_called_or_would_be_ignored_is_refused(tmp_path):
    with pytest.raises(UserError, match="callbacks holds 3"):
        pretrain.run(config_for(tmp_path), callbacks=[3])
    callbacks = Callbacks(lambda progress: {"mine": 1.0})
    verdict = callbacks.call(config_for(tmp_path), None, tmp_path, {}, {"step": 1}, [], {})
    assert "progress.log" in str(verdict.error)


@pytest.mark.exhaustive
def test_a_branch_inherits_data_from_python_or_is_given_more(plain, tmp_path):
    pretrain.run(config_for(tmp_path / "parent", stop_at=4), data=documents(60))

    def branch(name, data=None, **settings):
        out, parent = str(tmp_path / name), str(tmp_path / "parent")
        pretrain.run(PretrainConfig(out=out, branch=parent, mesh="data=1", **settings), data=data)
        return losses(tmp_path / name)[8]

    assert branch("none") == branch("same", documents(60)) == losses(plain)[8]
    more = branch("more", [documents(60), documents(60, seed=1)], data_weights=(1, 1))
    assert more != losses(plain)[8] and more == branch("more", data_weights=(1, 1))


@pytest.mark.exhaustive
def test_the_manual_s_examples(tmp_path, monkeypatch, capsys):
    load_config, names = bertjax.load_config, {}
    small = {"steps": 4, "batch_size": 8, "mesh": "data=1", "model": {"layers": 1}}
    small |= {"optimizer": {"warmup_steps": 1}, "objective": {"length": 32, "final_length": None}}
    monkeypatch.setattr(bertjax, "load_config", lambda name, **x: load_config(name, **x | small))
    monkeypatch.chdir(tmp_path)
    for block in current("from-python.md"):
        exec(block.code, names)
    assert names["result"]["embedding_std"] > 0 and capsys.readouterr().out.startswith("4 ")
    assert read_metrics(tmp_path / names["tuned"]["out"])[-1]["done"] == 1
    stalled = [{"step": step, "eval_loss": step} for step in range(4)]
    callbacks = Callbacks(names["stop_when_stalled"])
    verdicts = (
        callbacks.call(config_for(tmp_path), None, tmp_path, {}, stalled[n], stalled[:n], {})
        for n in (2, 3)
    )
    assert [verdict.stops for verdict in verdicts] == [False, True]


HOST = """
import json, sys
from bertjax import UserError, pretrain
from tests.training.test_callbacks import changed, config_for, documents
out, port, index = sys.argv[1], sys.argv[2], int(sys.argv[3])
hosts = {"coordinator": f"127.0.0.1:{port}", "count": 2, "index": index}
config, seen = changed(config_for(out, mesh="fsdp=2"), hosts=hosts), []
def on_host_one(progress):
    seen.append(progress.step)
    assert progress.params
    if progress.step == 2:
        progress.stop()
    if progress.step == 6:
        raise ValueError("mine")
for texts in (documents(60 + index), documents(60), None, None):
    try:
        seen.append(pretrain.run(config, data=texts, callbacks=[on_host_one] * index)["step"])
    except (UserError, ValueError) as error:
        seen.append(str(error).splitlines()[0])
print(json.dumps(seen))
"""


@pytest.mark.exhaustive
def test_a_stop_or_an_error_on_one_host_ends_both_at_that_step(plain, tmp_path):
    command = [sys.executable, "-c", HOST, str(tmp_path), str(free_port())]
    options = {"env": os.environ | {"JAX_NUM_CPU_DEVICES": "1"}, "stdout": subprocess.PIPE}
    hosts = [subprocess.Popen([*command, index], **options) for index in "01"]
    try:
        seen = [json.loads(host.communicate(timeout=300)[0].splitlines()[-1]) for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    differ = "Hosts 0 and 1 differ:"
    assert seen[0] == [differ, 2, "A callback on host 1 raised ValueError('mine').", 8]
    assert seen[1] == [differ, 1, 2, 2, 4, 6, "mine", 8, 8]
    assert losses(tmp_path) == pytest.approx(losses(plain), rel=1e-5)
