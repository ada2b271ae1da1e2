"""The figures of each source and each evaluated entry, and those of step 0."""

import json
import shutil

import numpy as np
import pytest

from bertjax import compare, evaluate, pretrain
from bertjax.batching.corpus import Corpus
from bertjax.cli import reports
from bertjax.config import CompareConfig, EvaluateConfig
from bertjax.pretrain.data import prepare_data
from bertjax.pretrain.gain import gain_of
from bertjax.pretrain.naming import short_names
from bertjax.pretrain.resolving import default_task
from bertjax.pretrain.splitting import evaluated_parts, sides_of
from bertjax.training.tracker import Tracker
from tests.several_hosts import Job, command_of
from tests.support import changed, documents, exhaustive, read_metrics, small_config, write_jsonl

pytestmark = pytest.mark.usefixtures("quick_compiles")

EVERY_EXAMPLE = {"every": 2, "examples": 1000}


def figures(entry):
    return {k: x for k, x in entry.items() if k.startswith(("eval_", "epochs/", "held_out_"))}


def tiny(out, **changes):
    settings = {"steps": 4, "model": {"layers": 1}, "objective": {"nsp": False}} | changes
    return small_config(out=out, evaluation=EVERY_EXAMPLE, **settings)


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpora")
    loud = [text.upper() for text in documents(20, seed=2)]
    return write_jsonl(folder / "calm.jsonl", documents(80)), write_jsonl(
        folder / "loud.jsonl", loud
    )


@pytest.fixture(scope="module")
def mixed(corpora, tmp_path_factory):
    run = tmp_path_factory.mktemp("mixed") / "run"
    config = tiny(run, data=corpora, data_weights=(3, 1), checkpoint={"every": 2})
    return config, run, pretrain.run(config)


@pytest.fixture(scope="module")
def adapted(mixed, corpora, tmp_path_factory):
    """A run from those weights, with two entries of eval_data."""
    folder = tmp_path_factory.mktemp("adapted")
    loud = [text.upper() for text in documents(3, seed=4)]
    held = write_jsonl(folder / "a.jsonl", documents(6, 3)), write_jsonl(folder / "b.jsonl", loud)
    config = tiny(folder / "run", init=str(mixed[1]), data=corpora[:1], eval_data=held)
    return config, folder / "run", pretrain.run(config)


def test_each_source_has_its_epochs_and_its_loss(mixed):
    config, run, result = mixed
    chunks = (json.loads(x.read_text())["starts"] for x in run.glob("data/index/*/index.json"))
    *_, loud, calm = sorted(chunks)
    assert result["epochs/calm"] == pytest.approx(24 / calm)
    assert result["epochs/loud"] == pytest.approx(8 / loud)
    assert [entry["step"] for entry in read_metrics(run) if "eval_loss/loud" in entry] == [2, 4]
    assert result["eval_loss/calm"] != result["eval_loss/loud"]
    assert b"eval_loss/loud" in next(run.glob("tensorboard/*")).read_bytes()
    assert f"{result['eval_loss/loud']:.3f}" in reports.pretrained(result, config)
    assert "gain" not in result and read_metrics(run)[0]["step"] == 1


@pytest.mark.parametrize("mesh", ["data=1", exhaustive("data=2,fsdp=2")])
def test_a_resumed_run_logs_the_same(mixed, tmp_path, mesh):
    config, whole, result = mixed
    run = shutil.copytree(whole, tmp_path / "run")
    shutil.rmtree(run / "checkpoints" / "4")
    compute = {"accumulation": 1 if mesh == "data=1" else 2}
    resumed = pretrain.run(changed(config, out=str(run), mesh=mesh, compute=compute))
    assert figures(resumed) == pytest.approx(figures(result), rel=0 if mesh == "data=1" else 1e-4)


@pytest.mark.exhaustive
def test_a_branch_counts_on_and_follows_the_source_that_it_drops(mixed, corpora, tmp_path):
    _, parent, result = mixed
    new = write_jsonl(tmp_path / "new.jsonl", documents(20, seed=5))
    settings = {"data": (str(corpora[0]), str(new)), "data_weights": (3, 1)}
    branched = pretrain.run(
        pretrain.PretrainConfig(branch=f"{parent}@2", out=str(tmp_path / "b"), **settings)
    )
    assert branched["epochs/calm"] == pytest.approx(result["epochs/calm"])
    assert {"epochs/new", "eval_loss/calm", "eval_loss/loud"} <= branched.keys()
    assert not {"epochs/loud", "eval_loss/new"} & branched.keys()


def test_an_entry_s_loss_is_that_of_a_run_which_has_it_alone(adapted, tmp_path):
    config, _, result = adapted
    alone = pretrain.run(changed(config, out=str(tmp_path), eval_data=config.eval_data[1:]))
    assert result["eval_loss/b"] == pytest.approx(alone["eval_loss"], rel=1e-5)
    assert result["held_out_examples/b"] == alone["held_out_examples"]
    assert not any("/" in name for name in alone)


@pytest.mark.exhaustive
def test_step_0_has_the_scores_of_the_initial_weights(mixed, tmp_path):
    config, run, result = mixed
    again = changed(config, out=str(tmp_path), init=str(run), steps=1)
    start = pretrain.run(again)["before_training"]
    assert start == pytest.approx({k: x for k, x in result.items() if k.startswith("eval_")})
    # With no checkpoint left, the run begins again, and must not log step 0 twice.
    shutil.rmtree(tmp_path / "checkpoints")
    (tmp_path / ".no-checkpoint-yet").touch()
    pretrain.run(again)
    assert [entry["step"] for entry in read_metrics(tmp_path)] == [0, 1]


def test_the_result_and_compare_give_the_gain(adapted):
    config, run, result = adapted
    start = read_metrics(run)[0]
    assert (start["step"], result["gain_step"]) == (0, 4) and "loss" not in start
    for name in ("eval_loss", "eval_loss/a", "eval_mask_loss"):
        assert result["gain"][name] == start[name] - result[name]
    assert f"{result['gain']['eval_loss/a']:+.3f}" in reports.pretrained(result, config)
    assert pretrain.run(config) == result
    out = str(run.parent / "a.png")
    compared = compare.run(CompareConfig(runs=(str(run),), metrics=("eval_loss/a",), out=out))
    assert compared["runs"][0]["figures"]["eval_loss/a"] == result["eval_loss/a"]
    assert any(f"{start['eval_loss']:.4f}" in note for note in compared["notes"])


@pytest.mark.exhaustive
def test_two_hosts_give_one_host_s_figures(adapted, tmp_path):
    config, run, result = adapted
    flags = f"--config bert-tiny --init {config.init} --out {tmp_path / 'run'} --json --steps 4"
    flags += (
        " --batch-size 8 --objective.length 32 --objective.final-length None --no-objective.nsp"
    )
    data = ["--data", *config.data, "--eval-data", *config.eval_data]
    scoring = EvaluateConfig(model=str(run), task="mlm", data=config.data[0], limit=40)
    commands = [["pretrain", *flags.split(), *data], command_of("evaluate", scoring)]
    with Job(tmp_path, 2, lambda index: commands) as job:
        assert job.statuses() == [0, 0], job.logged(0) + job.logged(1)
    trained, _, scored, _ = job.printed(0)
    assert trained["before_training"] == pytest.approx(result["before_training"], rel=1e-4)
    [alone] = evaluate.run(scoring)
    assert scored["masks"] == alone["masks"]
    assert scored["trained"] == pytest.approx(alone["trained"], rel=1e-4)


@pytest.mark.exhaustive
def test_a_run_in_a_bucket_has_the_same_figures(adapted, bucket):
    config, _, result = adapted
    remote = pretrain.run(changed(config, out=f"{bucket}/run"))
    assert remote["gain"] == pytest.approx(result["gain"], abs=1e-6)
    [report] = evaluate.run(EvaluateConfig(model=f"{bucket}/run", task="mlm", data=config.data[0]))
    assert report["trained"]["n"] == report["n"]


@pytest.mark.exhaustive
def test_a_causal_mixture_adds_up_its_epochs_over_lengths(corpora, tmp_path):
    objective = {"length": 16, "final_length": 32, "final_after": 2}
    settings = {"steps": 4, "model": {"layers": 1}, "objective": objective, "data_exponent": 0}
    config = small_config("gpt2-tiny", out=tmp_path, data=corpora, **settings)
    result = pretrain.run(config)
    stores = json.loads((tmp_path / "data/index/trained.json").read_text())["stores"]
    tokens = min(sum(end - start for _, start, end in extents) for extents in stores.values())
    assert result["epochs/loud"] == pytest.approx(8 * (16 + 32) / tokens, rel=0.03)
    assert result["eval_loss/loud"] != result["eval_loss/calm"]


def test_a_gain_compares_like_with_like_and_a_loss_warns(tmp_path, caplog):
    rows = [(0, 3.0, 50), (2, 3.1, 50), (4, 2.0, 20), (9, 3.2, 50), (10, 1.0, 50)]
    keys = ("step", "eval_loss", "held_out_examples")
    entries = [dict(zip(keys, row, strict=True)) for row in rows]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(x) + "\n" for x in entries))
    config = small_config(init="bert", objective={"final_length": 64, "final_after": 9})
    found = gain_of(config, tmp_path, {"step": 10})
    assert (found["gain_step"], found["gain"]) == (9, {"eval_loss": pytest.approx(-0.2)})
    assert "Training did not help" in caplog.text
    assert gain_of(config, tmp_path, {"step": 10, "best_step": 4})["gain_step"] == 2


@pytest.mark.exhaustive
def test_an_entry_of_one_document_has_a_loss_under_nsp(corpora, tmp_path):
    held = [write_jsonl(tmp_path / f"{n}.jsonl", [" ".join(documents(3, n))]) for n in (6, 7)]
    result = pretrain.run(tiny(tmp_path / "run", data=corpora, eval_data=held, objective={}))
    counts = [result[f"held_out_examples/{n}"] for n in (6, 7)]
    assert sum(counts) == pytest.approx(result["held_out_examples"], abs=2) and min(counts) > 2
    assert result["eval_loss/6"] == result["eval_mlm_loss/6"] + result["eval_nsp_loss/6"]


def test_a_small_source_holds_out_more_but_only_for_its_own_loss(prepared, tmp_path):
    texts = {"large": documents(1500, seed=8), "small": documents(150, seed=9)}
    data = [write_jsonl(tmp_path / f"{name}.jsonl", each) for name, each in texts.items()]
    config = small_config(data=data, data_weights=(1, 1), holdout=0.02, holdout_tokens=1500)
    tokenizer, stores = prepared[1], prepare_data(config, prepared[1], tmp_path)

    def sides(tokens):
        own = changed(config, holdout_tokens=tokens)
        found = sides_of(own, default_task(own), tokenizer, stores, tmp_path / "index", None)
        return found, evaluated_parts(own, stores, found.unseen)

    (before, narrow), (after, wide) = sides(0), sides(1500)
    assert after.held.extents == before.held.extents
    assert wide["large"].extents == narrow["large"].extents
    assert len(narrow["small"]) < 600 and len(wide["small"]) > 1000
    uses = np.zeros(len(Corpus(stores.train[1])), int)
    for _, start, end in [*wide["small"].extents, *after.train[1].extents]:
        uses[start:end] += 1
    assert uses.max() == 1


@pytest.mark.parametrize(
    ("entries", "names"),
    [
        (["data/books/", "data/wiki/**/*.gz", "news-*.txt"], ["books", "wiki", "news"]),
        (["x/en/train.txt.gz", "x/fr/train.txt.gz", "."], ["en/train", "fr/train", "source-3"]),
        (["gs://b/维基", "hf:me/c4", "python:0a1b"], ["维基", "c4", "python-3"]),
        (["a.txt", "a.csv", "_my $x\x1b.txt"], ["a", "a-2", "my_x"]),
    ],
)
def test_entries_get_short_distinct_names(entries, names):
    assert short_names(entries) == names


def test_weights_and_biases_is_not_told_the_names(tmp_path):
    tracker, logged = Tracker(tmp_path, tmp_path, small_config()), []
    tracker._run = type("Run", (), {"log": staticmethod(logged.append)})
    tracker.add({"step": 1, "eval_loss/secret": 2.0, "eval_loss/b": 3.0, "epochs/secret": 0.5})
    assert logged == [{"step": 1, "eval_loss/1": 2.0, "eval_loss/2": 3.0, "epochs/1": 0.5}]
