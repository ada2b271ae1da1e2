"""Two and four processes against one."""

import json
import signal
from types import SimpleNamespace

import pytest

import bertjax
from bertjax.checkpoints.steps import saved_steps
from bertjax.config import EvaluateConfig, GenerateConfig
from tests.several_hosts import Job, command_of
from tests.support import (
    assert_trees_close,
    changed,
    documents,
    exhaustive,
    read_metrics,
    small_config,
    state_at,
    write_jsonl,
)
from tests.tiny_models import tuning_config

pytestmark = pytest.mark.usefixtures("quick_compiles")

SHARED = {"mlm": "fsdp=2,tensor=2", "causal": "data=4", "classify": "data=2,fsdp=2"}


@pytest.fixture(scope="module")
def runs(tiny_model, tmp_path_factory, pytestconfig):
    """Each job alone; and on four hosts to step 3, then on two of two devices to step 6. Unless
    the tests are exhaustive, none starts on four, the causal one starts on one, and the masked one
    is left out."""
    folder = tmp_path_factory.mktemp("hosts")
    texts = documents(44)
    data = [
        write_jsonl(folder / "many.jsonl", texts[:36]),
        write_jsonl(folder / "few.jsonl", texts[36:]),
    ]
    # Too little text for the run, so that it rolls into further epochs.
    common = {
        "steps": 8,
        "batch_size": 24,
        "model": {"layers": 1, "heads": 4},
        "corpus": {"workers": 1},
        "evaluation": {"every": 3, "examples": 7},
    }
    tuning = {"steps": 8, "evaluation": {"every": 3}, "log": {"every": 1}}
    configs = {
        "mlm": small_config("bert-tiny", data=data, **common),
        "causal": small_config("gpt2-tiny", data=data[:1], **common),
        "classify": tuning_config(tiny_model("bert"), "classify", folder, **tuning),
    }
    if not pytestconfig.getoption("--exhaustive"):
        del configs["mlm"]
    for kind, config in configs.items():
        entry = bertjax.finetune if kind == "classify" else bertjax.pretrain
        entry.run(changed(config, out=str(folder / f"{kind}-alone")))
        if kind != "classify":  # Training a vocabulary is not repeatable.
            source = {"source": str(folder / f"{kind}-alone")}
            tokenizer = vars(bertjax.load_config("bert-tiny", tokenizer=source).tokenizer)
            configs[kind] = changed(
                config, tokenizer=tokenizer | {"lowercase": None, "strip_accents": None}
            )

    def commands(stop_at):
        return [
            command_of(
                "finetune" if kind == "classify" else "pretrain",
                changed(config, out=str(folder / kind), mesh=SHARED[kind], stop_at=stop_at),
            )
            for kind, config in configs.items()
        ]

    (folder / "prompts.txt").write_text("Kalo mi\nRa\nZo da we\n")
    scoring = EvaluateConfig(model=str(folder / "classify-alone"), data=configs["classify"].dev)
    writing = GenerateConfig(
        model=str(folder / "causal-alone"), input=str(folder / "prompts.txt"), max_new_tokens=5
    )
    filing = command_of("generate", changed(writing, out=str(folder / "written.jsonl")))
    using = [command_of("evaluate", scoring), command_of("generate", writing), filing]

    def mistakes(index):
        config = changed(configs["causal"], mesh="", out=str(folder / "mistaken"))
        changes = ({"out": "unshared"}, {"seed": index}, {"data": ("absent.txt",)})
        return [command_of("pretrain", changed(config, **each)) for each in changes]

    if pytestconfig.getoption("--exhaustive"):
        with Job(folder, 4, lambda index: commands(3)) as four:
            assert four.statuses() == [0] * 4, four.logged(0) + four.logged(1)
        assert set(four.command_statuses(0)) == {0}, four.logged(0)
    else:
        bertjax.pretrain.run(changed(configs["causal"], out=str(folder / "causal"), stop_at=3))
    with Job(folder, 2, lambda index: mistakes(index) + commands(6) + using, devices=2) as two:
        assert two.statuses() == [0] * 2, two.logged(0) + two.logged(1)
    assert set(two.command_statuses(0)[3:]) == {0}, two.logged(0)
    return SimpleNamespace(
        folder=folder, configs=configs, two=two, scoring=scoring, writing=writing
    )


@pytest.mark.parametrize("kind", [exhaustive("mlm"), "causal", "classify"])
def test_a_run_on_a_changing_number_of_hosts_is_one_hosts_run(runs, kind):
    run, alone = runs.folder / kind, runs.folder / f"{kind}-alone"
    entry = bertjax.finetune if kind == "classify" else bertjax.pretrain
    entry.run(changed(runs.configs[kind], out=str(run)))
    found, expected = read_metrics(run), read_metrics(alone)
    assert [entry["step"] for entry in found] == list(range(1, 9))
    gaps = []
    for ours, theirs in zip(found, expected, strict=True):
        names = [name for name in theirs if name.startswith(("eval_", "unigram_", "held_", "loss"))]
        gaps += [abs(ours[name] - theirs[name]) for name in names]
        assert ours["tokens"] == theirs["tokens"]
    print(f"{kind}: losses and scores differ by {max(gaps):.1e} at most")
    assert max(gaps) < 1e-5
    if kind != "classify":
        assert_trees_close(state_at(run, 8).params, state_at(alone, 8).params, 1e-4)


def test_evaluate_and_generate_agree_with_one_host_and_only_the_first_prints(runs):
    printed = runs.two.printed(0)
    [report] = bertjax.evaluate.run(runs.scoring)
    assert report in printed and report["n"] == 30
    expected = list(bertjax.generate.run(runs.writing))
    assert [each["ids"] for each in printed if "ids" in each] == [each.ids for each in expected]
    written = map(json.loads, (runs.folder / "written.jsonl").read_bytes().splitlines())
    assert [row["completion"] for row in written] == [each.text for each in expected]
    assert all(each.keys() == {"status"} for each in runs.two.printed(1))
    assert "Compiled" in runs.two.logged(0) and "Compiled" not in runs.two.logged(1)


def test_mistakes_at_the_start_end_the_command_on_every_host(runs):
    for index in range(2):
        assert runs.two.command_statuses(index)[:3] == [2] * 3
        for cause in ("unshared on host 1 is not the folder", "seed is 0 and 1", "absent.txt"):
            assert cause in runs.two.logged(index)


def test_sigterm_to_one_host_saves_on_all_and_a_dead_host_ends_all(runs, tmp_path):
    run = tmp_path / "run"
    config = changed(
        runs.configs["causal"], out=str(run), mesh="", steps=10**6, evaluation={"every": None}
    )

    def reached(step):
        path = run / "metrics.jsonl"
        return lambda: path.exists() and path.read_text().count("\n") > step

    with Job(tmp_path, 2, lambda index: [command_of("pretrain", config)] * 2, timeout=6) as job:
        job.wait_for(reached(2))
        job.processes[1].send_signal(signal.SIGTERM)
        job.wait_for(lambda: job.printed(0) and job.printed(1))
        assert job.printed(0) == job.printed(1) == [{"status": 143}]
        [saved] = saved_steps(run)
        assert all(f"Saved step {saved}." in job.logged(index) for index in range(2))

        job.wait_for(reached(saved + 2))
        job.processes[1].kill()
        assert job.processes[0].wait(120) not in (0, 2, 3)
    said = job.logged(0)
    assert "Another host has stopped answering" in said.partition("Terminating process")[0]
    assert saved_steps(run) == [saved]
