"""Each command parses its flags, and yields its results as JSON objects and as text.

The work is imported only after parsing, so that --help is quick.
"""

import os
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from bertjax.cli import reports
from bertjax.cli.flags import field_name, parse, take
from bertjax.config import ARCHITECTURE, BenchConfig, PrepareConfig, PretrainConfig, TokenizerConfig
from bertjax.errors import UserError
from bertjax.presets import load_config, preset_names

Results = Iterator[tuple[dict[str, Any], str]]

FIXED_BY_INIT = {f"model.{name}" for name in ARCHITECTURE} | {
    "tokenizer.source",
    "tokenizer.kind",
    "tokenizer.vocab_size",
}


def pretrain(flags: list[str]) -> Results:
    """Train a BERT or a GPT on text. The same command again resumes."""
    name, flags = take("--config", flags)
    choices = f"a TOML file, or one of {', '.join(preset_names())}"
    if name is None and not {"--help", "-h"} & {*flags}:
        raise UserError(f"pretrain needs --config: {choices}.")
    description = f"{pretrain.__doc__}\n\n--config is {choices}. The flags below change it."
    config = parse("pretrain", load_config(name) if name else PretrainConfig(), flags, description)
    given = {field_name(flag) for flag in flags if flag.startswith("--")}
    if config.init and (fixed := sorted(given & FIXED_BY_INIT)):
        raise UserError(f"--init {config.init} decides {', '.join(fixed)}. Leave one of them out.")
    if config.tokenizer.source and given & {"tokenizer.kind", "tokenizer.vocab_size"}:
        raise UserError(
            f"The tokenizer is loaded from {config.tokenizer.source}, so its kind and size are "
            "fixed. To train a new one, add --tokenizer.source None."
        )

    from bertjax import pretrain as entry_point
    from bertjax.terminal import console

    result = entry_point.run(config)
    yield result, reports.pretrained(result, config)
    if result["step"] < config.steps:
        console.print("Next: run the same command without --stop-at, to go on.")
    elif name == "quickstart":
        command = shlex.quote(os.environ.get("BERTJAX_COMMAND", "bertjax"))
        console.print(
            "Next, train on your own text:\n"
            f"  {command} pretrain --config bert-tiny --data YOUR_FOLDER --out runs/mine\n"
            "or see how this run's vocabulary cuts a sentence:\n"
            f"  {command} tokenize --model {shlex.quote(config.out)} --text 'Sort the list.'"
        )


def prepare(flags: list[str]) -> Results:
    """Tokenize text once, into a token store that any number of runs can read."""
    config = parse("prepare", PrepareConfig(), flags, prepare.__doc__)

    from bertjax import prepare as entry_point
    from bertjax.data.prepare import summary

    result = entry_point.run(config)
    yield result, f"{config.out}: {summary(result)}"


def train_tokenizer(flags: list[str]) -> Results:
    """Learn a vocabulary from text."""
    config = parse("train-tokenizer", PrepareConfig(), flags, train_tokenizer.__doc__)

    from bertjax import prepare as entry_point

    result = entry_point.train_tokenizer(config)
    yield result, "{out}: a {kind} vocabulary of {vocab_size:,} pieces".format(**result)


@dataclass(frozen=True)
class TokenizeFlags:
    model: str = ""
    """A run folder, token store, tokenizer, Hugging Face folder or Hub id."""
    text: str = ""
    """One input."""
    input: str | None = None
    """A text file, with one input a line."""
    encoding: str | None = None
    """The file's encoding. None is UTF-8, or what a byte-order mark says."""


def tokenize(flags: list[str]) -> Results:
    """Show a text's pieces, ids and offsets. No special tokens are added."""
    options = parse("tokenize", TokenizeFlags(), flags, tokenize.__doc__)
    if not options.model or (take("--text", flags)[0] is None) == (options.input is None):
        raise UserError("tokenize needs --model MODEL, and either --text TEXT or --input FILE.")

    from bertjax.checkpoints.locate import find_tokenizer
    from bertjax.data.lines import read_lines

    tokenizer = find_tokenizer(options.model, TokenizerConfig())
    texts = read_lines(options.input, options.encoding) if options.input else [options.text]
    for text in texts:
        encoding = tokenizer.encode(text)
        pieces = [tokenizer.piece(index) for index in encoding.ids]
        result = {"ids": encoding.ids, "pieces": pieces, "offsets": encoding.offsets}
        yield result, "  ".join(f"{p} {i}" for p, i in zip(pieces, encoding.ids, strict=True))


def bench(flags: list[str]) -> Results:
    """Time pretraining on this machine, beside transformers if it is installed."""
    config = parse("bench", BenchConfig(), flags, bench.__doc__)

    from bertjax import bench as entry_point

    for result in entry_point.run(config):
        yield result, reports.benchmarked(result)


COMMANDS: dict[str, Callable[[list[str]], Results]] = {
    "pretrain": pretrain,
    "prepare": prepare,
    "train-tokenizer": train_tokenizer,
    "tokenize": tokenize,
    "bench": bench,
}
