"""The commands that prepare text, train and time training."""

import os
import shlex
from pathlib import Path
from typing import TypeVar

from bertjax.cli import reports
from bertjax.cli import reports as scores
from bertjax.cli.flags import Results, field_name, parse, take
from bertjax.cli.inference import printable
from bertjax.config import (
    ARCHITECTURE,
    BenchConfig,
    EvaluateConfig,
    FinetuneConfig,
    PredictConfig,
    PrepareConfig,
    PretrainConfig,
    VocabularyConfig,
)
from bertjax.config.fields import fields_of, given_settings, with_given
from bertjax.errors import UserError
from bertjax.presets import load_config, preset_names

Config = TypeVar("Config", bound=PretrainConfig)

FIXED_BY_INIT = {f"model.{name}" for name in ARCHITECTURE} | {
    "tokenizer.source",
    "tokenizer.kind",
    "tokenizer.vocab_size",
}


def pretrain(flags: list[str], as_json: bool) -> Results:
    """Train a BERT or a GPT on text. The same command again resumes."""
    name, config = with_preset("pretrain", PretrainConfig, flags, pretrain.__doc__)

    from bertjax import pretrain as entry_point
    from bertjax.terminal import console

    result = entry_point.run(config)
    yield result, reports.pretrained(result, config)
    if result["step"] < config.steps:
        console.print("Next: run the same command without --stop-at, to go on.")
        return
    if config.objective.kind == "mlm":
        text = (
            "Return the number [MASK] bytes." if name == "quickstart" else "It was one [MASK] them."
        )
        console.print(next_command("fill-mask", config.out, f"--text '{text}'"))
    elif config.model.direction == "left":
        console.print(next_command("generate", config.out, "--prompt 'It was'"))
    if name == "quickstart":
        console.print(
            f"Then: {_program()} pretrain --config bert-tiny --data YOUR_TEXT --out runs/mine"
        )


def with_preset(
    command: str, kind: type[Config], flags: list[str], purpose: str | None
) -> tuple[str | None, Config]:
    """What --config names, and its settings with the other flags' changes."""
    name, flags = take("--config", flags)
    choices = f"a TOML file, or one of {', '.join(preset_names())}"
    if name is None and not {"--help", "-h"} & {*flags}:
        raise UserError(f"{command} needs --config: {choices}.")
    description = f"{purpose}\n\n--config is {choices}. The flags below change it."
    loaded = load_config(name) if name else kind()
    default = with_given(kind(**fields_of(PretrainConfig, loaded)), *given_settings(loaded))
    config = parse(command, default, flags, description)
    given = {field_name(flag) for flag in flags if flag.startswith("--")}
    if config.init and (fixed := sorted(given & FIXED_BY_INIT)):
        raise UserError(f"--init {config.init} decides {', '.join(fixed)}. Leave one of them out.")
    _check_tokenizer_flags(config.tokenizer.source or _first_store(config.data), given)
    return name, config


def _first_store(data: tuple[str, ...]) -> str | None:
    from bertjax.prepare.store import is_store

    return next((x for x in data if os.path.isdir(x) and is_store(Path(x))), None)


def _check_tokenizer_flags(source: str | None, given: set[str]) -> None:
    if source and given & {"tokenizer.kind", "tokenizer.vocab_size"}:
        raise UserError(
            f"The tokenizer is loaded from {source}, so its kind and size are fixed. To train a "
            "new one, give text as --data, and --tokenizer.source None."
        )


def next_command(command: str, model: str, flags: str) -> str:
    return f"Next: {_program()} {command} --model {shlex.quote(model)} {flags}"


def _program() -> str:
    return shlex.quote(os.environ.get("BERTJAX_COMMAND", "bertjax"))


def prepare(flags: list[str], as_json: bool) -> Results:
    """Tokenize text once, into a token store that any number of runs can read."""
    config = parse("prepare", PrepareConfig(), flags, prepare.__doc__)
    _check_tokenizer_flags(config.tokenizer.source, {field_name(flag) for flag in flags})

    from bertjax import prepare as entry_point
    from bertjax.prepare.building import summary

    result = entry_point.run(config)
    share = f", in this part. {result['waiting']:,} more must finish." if result["waiting"] else ""
    yield result, f"{config.out}: {summary(result)}{share}"


def train_tokenizer(flags: list[str], as_json: bool) -> Results:
    """Learn a vocabulary from text."""
    config = parse("train-tokenizer", VocabularyConfig(), flags, train_tokenizer.__doc__)

    from bertjax import prepare as entry_point

    result = entry_point.train_tokenizer(config)
    yield result, "{out}: a {kind} vocabulary of {vocab_size:,} pieces".format(**result)


def bench(flags: list[str], as_json: bool) -> Results:
    """Time training, decoding and encoding here, beside transformers if it is installed."""
    config = parse("bench", BenchConfig(), flags, bench.__doc__)

    from bertjax.bench import run as entry_point

    for result in entry_point.run(config):
        yield result, reports.benchmarked(result)


# MERGED: The commands that fine-tune a model, score it and predict with it.


def finetune(flags: list[str], as_json: bool) -> Results:
    """Fine-tune on a benchmark or on your own labelled file, and keep the best checkpoint."""
    config = parse("finetune", FinetuneConfig(), flags)

    from bertjax import finetune as entry_point
    from bertjax.terminal import console

    result = entry_point.run(config)
    yield result, printable(scores.finetuned(result))
    if not result["finished"]:
        console.print("Next: run the same command without --stop-at, to go on.")
    elif result["task"] == "lm":
        console.print(next_command("generate", config.out, "--prompt TEXT"))
    else:
        console.print(next_command("predict", config.out, "--input FILE --out predictions.csv"))


def evaluate(flags: list[str], as_json: bool) -> Results:
    """Score a model on a benchmark, a zero-shot task or your own labelled file."""
    config = parse("evaluate", EvaluateConfig(), flags)

    from bertjax import evaluate as entry_point

    for report in entry_point.run(config):
        yield report, printable(scores.report(report))


def predict(flags: list[str], as_json: bool) -> Results:
    """Label a text, or every row of a file, with a fine-tuned model."""
    config = parse("predict", PredictConfig(), flags)

    from bertjax import predict as entry_point

    for result, prediction in entry_point.predictions(config):
        if config.out is None:
            yield result, printable(scores.prediction(prediction))
        else:
            yield result, "{out}: {rows:,} rows, {errors:,} with an error".format(**result)
