"""Small models, compiled by the real TPU compiler. Nothing here runs on a TPU."""

import re

import pytest

from bertjax import load_config
from bertjax.cli.main import main
from bertjax.cli.tools import planned
from bertjax.plan.compiling import isolated
from bertjax.plan.programs import collectives, excess_logits, rematerialised
from tests.plan import programs
from tests.support import changed, exhaustive, results

pytestmark = pytest.mark.usefixtures("libtpu")

MODEL = {"layers": 2, "hidden": 128, "heads": 2, "vocab_size": 700, "attention_dropout": 0.0}
BERT, GPT2 = (load_config(name, batch_size=32, model=MODEL) for name in ("bert-base", "gpt2"))
SLICES = {
    "v4-32": (16, "TPU v4"),
    "v5litepod-8": (8, "TPU v5 lite"),
    "v5e-256": (256, "TPU v5 lite"),
    "v5p-128": (64, "TPU v5"),
    "v6e-1": (1, "TPU v6 lite"),
    "v6e-16": (16, "TPU v6 lite"),
}
USUAL = [
    (changed(BERT, mesh="fsdp=4,tensor=2"), "v5e-16", 1),
    (BERT, "v6e-16", 1),
    (changed(GPT2, compute={"remat": True}), "v5e-16", 1),
]
FURTHER = [
    (changed(BERT, mesh="fsdp=8"), "v5p-32", 1),
    (changed(GPT2, mesh="fsdp=2,tensor=2", compute={"accumulation": 2}), "v4-16", 2),
]


@pytest.mark.parametrize("cases", [USUAL, exhaustive(FURTHER)], ids=["usual", "further"])
def test_steps_compile_cleanly_with_splash_in_a_scan(cases):
    steps, printed = isolated(programs.steps, cases)
    assert "at your own risk" not in printed
    for (config, _, slices), step in zip(cases, steps, strict=True):
        assert step.options and not step.warnings
        assert step.need.fits(step.limit, smallest=False)
        assert rematerialised(step.text, printed) == {"partitioner": 0, "memory": 0}
        assert step.excess_logits == []
        assert ("between-slices" in collectives(step.text)) == (slices > 1)

        # Each chip's kernel has its own rows and heads, and sequence ids where rows are packed.
        name, result = re.search(r"%(splash_mha_fwd\S*) = (.*) custom-call", step.text).groups()
        assert ("segmented" in name) == (config.objective.kind == "mlm")
        assert f"bf16[{step.rows},{2 // step.mesh['tensor']},128,64]" in result
        # What the scan keeps for its two layers holds no float32 activation.
        loops = "".join(re.findall(r"= (.*) while\(", step.text))
        assert f"bf16[2,{step.rows},128,128]" in loops
        assert not re.search(rf"f32\[2,{step.rows},128,(128|256|512)\]", loops)


def test_the_command_reports_a_recipe_with_dropout(capsys, monkeypatch):
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "--xla_enable_async_all_gather=false")
    flags = "--config gpt2-tiny --topology v6e-16 --model.attention-dropout 0.1 --batch-size 20"
    (result,) = results(capsys, "plan", *flags.split(), "--model.vocab-size", 300)
    (phase,) = result["phases"]
    assert result["fits"] and result["state_bytes"] < result["peak_bytes"] < 2**27
    assert result["state_bytes"] == 12 * result["parameters"]
    assert result["mesh"] == {"data": 16, "fsdp": 1, "tensor": 1}
    assert (phase["rows_per_chip"], phase["gathers_logits"]) == (2, False)
    assert list(phase["collectives"]) == ["all-reduce"]
    assert "xla_enable_async_all_gather" not in result["compiler_options"]
    assert "xla_tpu_overlap_compute_collective_tc" in result["compiler_options"]
    # 6 FLOPs for each weight of two layers and the output, and attention over 64 positions.
    per_row = 6000 * 64 * 6 * (2 * (12 * 128**2 + 2 * 128 * 64) + 128 * 300)
    assert result["estimate"]["flops"] == pytest.approx(20 * per_row)
    assert result["estimate"]["seconds"][0] == pytest.approx(2 * per_row / 918e12 / 0.5)
    text = planned(result)
    for words in (
        "Pallas attention with hashed dropout",
        "32 rows for 20",
        "not a measurement",
        "not run",
    ):
        assert words in text


def test_a_step_that_does_not_fit_is_given_the_next_setting(capsys):
    flags = "--config gpt2 --topology v5e-1 --model.layers 1 --model.hidden 128 --model.heads 2"
    (result,) = results(capsys, "plan", *flags.split())
    # The logits alone are 512 x 1,024 x 50,304 numbers of two bytes: 49 GiB.
    assert not result["fits"] and result["peak_bytes"] > 49 * 2**30 > result["limit_bytes"]
    assert re.search(r"does not fit; try +--compute.accumulation (4|8)\n", planned(result))


@pytest.mark.exhaustive
def test_a_flag_that_kills_the_compiler_is_explained(capsys, monkeypatch):
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "--no_such_flag=true")
    assert main(["plan", "--config", "gpt2-tiny", "--topology", "v5e-1"]) == 2
    assert re.search("(?s)Check LIBTPU_INIT_ARGS.*no_such_flag", capsys.readouterr().err)


@pytest.fixture(scope="module")
def probes():
    return isolated(programs.probes, list(SLICES))


def test_each_generation_takes_its_options_and_survives_an_unknown_one(probes):
    found, printed = probes
    assert found["slices"] == {name: (*known, True) for name, known in SLICES.items()}
    assert printed.count("does not take xla_tpu_no_such_option") == len(SLICES)
    assert "at your own risk" not in printed


def test_gathered_logits_are_found(probes):
    texts = probes[0]["logits"]
    ours, over_tensor, over_all = (excess_logits(t, (2, 24, 192), 384, ()) for t in texts)
    assert not ours and (2, 24, 384) in over_tensor and (4, 24, 384) in over_all
    gathered = collectives(texts[2])["all-gather"]
    assert gathered == {"count": 1, "largest_bytes": 4 * 24 * 384 * 2}


def test_both_kinds_of_rematerialisation_are_found(probes):
    found, printed = probes
    assert rematerialised(found["resharding"], printed) == {"partitioner": 1, "memory": 0}
    assert rematerialised(found["short of memory"], "")["memory"] > 0
