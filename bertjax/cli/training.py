"""The commands that prepare text, train a model, and evaluate or apply a fine-tuned one."""

import dataclasses
import os
import shlex

from bertjax.checkpoints.records import read_run_record
from bertjax.cli import reports, splits
from bertjax.cli.flags import Results
from bertjax.config import (
    EvaluateConfig,
    FinetuneConfig,
    PredictConfig,
    PrepareConfig,
    PretrainConfig,
    VocabularyConfig,
)
from bertjax.config.fields import given_settings
from bertjax.io import files
from bertjax.io.models import HELD_OUT
from bertjax.terminal import console

_GO_ON = "Next: run the same command without --stop-at, to go on."


def pretrain(config: PretrainConfig, as_json: bool) -> Results:
    """Train a BERT or a GPT on text. The same command again resumes."""
    from bertjax import pretrain as entry_point

    result = entry_point.run(config)
    if config.branch:  # Its flags are only the changes to its parent's settings.
        whole = read_run_record(files.any_path(config.out)).config
        config = dataclasses.replace(whole, out=config.out)
    yield result, reports.pretrained(result, config)
    if result["step"] < config.steps:
        console.print(_GO_ON)
        return
    quickstart = given_settings(config).preset == "quickstart"
    if config.objective.kind == "mlm":
        text = "Return the number [MASK] bytes." if quickstart else "It was one [MASK] them."
        console.print(_next_command("fill-mask", config.out, f"--text '{text}'"))
    elif config.model.direction == "left":
        console.print(_next_command("generate", config.out, "--prompt 'It was'"))
    if quickstart:
        console.print(
            f"Then: {_program()} pretrain --config modernbert-tiny --data YOUR_TEXT --out runs/mine"
        )


def prepare(config: PrepareConfig, as_json: bool) -> Results:
    """Tokenize text once, into a token store that any number of runs can read."""
    from bertjax import prepare as entry_point
    from bertjax.prepare.building import summary

    result = entry_point.run(config)
    share = f", in this part. {result['waiting']:,} more must finish." if result["waiting"] else ""
    yield result, f"{config.out}: {summary(result)}{share}"


def train_tokenizer(config: VocabularyConfig, as_json: bool) -> Results:
    """Train a tokenizer on text."""
    from bertjax import prepare as entry_point

    result = entry_point.train_tokenizer(config)
    yield result, "{out}: a {kind} vocabulary of {vocab_size:,} pieces".format(**result)


def finetune(config: FinetuneConfig, as_json: bool) -> Results:
    """Fine-tune on a benchmark or your own labelled file, and keep the best checkpoint."""
    from bertjax import finetune as entry_point
    from bertjax.labelled.subjects import find_subject
    from bertjax.tasks.kinds import KINDS, SCHEMAS

    result = entry_point.run(config)
    if config.folds:
        yield result, splits.cross_validated(result)
        console.print(
            "Next: for one model of all the rows, run it without --folds, to a new --out."
        )
        return
    tested = [splits.tested(result["test"])] if "test" in result else []
    yield result, "\n\n".join([reports.finetuned(result), *tested])
    if result["finished"] and (held := files.any_path(result["out"]) / HELD_OUT).exists():
        kind = find_subject(result["task"], SCHEMAS).kind
        flags = f"--task {kind} " * (kind != result["task"]) + f"--data {shlex.quote(str(held))}"
        console.print(f"To look at the held-out rows, give evaluate {flags}")
    if not result["finished"]:
        console.print(_GO_ON)
    elif "learned_nothing" in result or ("no_gain" in result and "too_few" not in result):
        return  # The log has said so, with what to try.
    elif result["task"] in KINDS and KINDS[result["task"]].makes_vectors:
        console.print(_next_command("rank", config.out, "--passages FILE --query TEXT"))
    elif result["task"] in KINDS and not KINDS[result["task"]].has_head:
        console.print(_next_command("generate", config.out, "--prompt TEXT"))
    else:
        console.print(_next_command("predict", config.out, "--input FILE --out predictions.csv"))


def evaluate(config: EvaluateConfig, as_json: bool) -> Results:
    """Score a model on a benchmark, a zero-shot task or your own labelled file."""
    from bertjax import evaluate as entry_point

    for report in entry_point.run(config):
        yield report, reports.report(report)


def predict(config: PredictConfig, as_json: bool) -> Results:
    """Label a text, or every row of a file, with a fine-tuned model."""
    from bertjax import predict as entry_point

    yield from entry_point.predictions(config)


def _next_command(command: str, model: str, flags: str) -> str:
    return f"Next: {_program()} {command} --model {shlex.quote(model)} {flags}"


def _program() -> str:
    """How the user starts bertjax. The launchers set this to their own path."""
    return shlex.quote(os.environ.get("BERTJAX_COMMAND", "bertjax"))
