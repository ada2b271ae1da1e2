"""The table of commands, and the way from a command line to a command's config."""

import inspect
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bertjax import config
from bertjax.cli import compare, inference, tools, training
from bertjax.cli.flags import Flag, Results, Words, flags_of, split_words, value_of, with_flags
from bertjax.config.fields import fields_of, given_settings, with_given
from bertjax.config.pretraining import PlanConfig
from bertjax.errors import UserError, suggestion
from bertjax.presets import load_config, preset_names


class Command(NamedTuple):
    run: Callable[[Any, bool], Results]
    """Takes the config, and whether --json was given. Its docstring is the command's summary. It
    imports its work only when it is called, so that help needs no JAX."""
    settings: type
    """The dataclass whose fields are the flags."""
    example: str
    common: str
    """The fields that --help shows. --help-all shows the rest."""
    positional: str = ""
    """The field whose values may come first, without its flag."""


COMMANDS = {
    "check": Command(
        tools.check, config.CheckConfig, "bertjax check --only devices kernels", "only folder"
    ),
    "pretrain": Command(
        training.pretrain,
        config.PretrainConfig,
        "bertjax pretrain --config gpt2-tiny --data my-books/ --out runs/books\n"
        "bertjax pretrain --branch runs/books --out runs/longer --steps 9000",
        "config data out steps batch_size init branch stop_at seed mesh objective.length "
        "optimizer.learning_rate tokenizer.source compute.accumulation",
    ),
    "finetune": Command(
        training.finetune,
        config.FinetuneConfig,
        "bertjax finetune --model runs/bert --task classify --train tickets.csv --out runs/tuned\n"
        "bertjax finetune --model runs/bert --task mrpc --data glue/ --out runs/mrpc",
        "model task train dev data out text_column label_column epochs batch_size length "
        "optimizer.learning_rate seed",
    ),
    "evaluate": Command(
        training.evaluate,
        config.EvaluateConfig,
        "bertjax evaluate --model runs/tuned --data test.csv --report page.html --errors bad.csv\n"
        "bertjax evaluate --model runs/tuned runs/larger --data test.csv\n"
        "bertjax evaluate --model openai-community/gpt2 --task lambada --data lambada/\n"
        "bertjax evaluate --model runs/embedder --task retrieval --data scifact/ --at 10 100",
        "model data task split limit text_column label_column length report errors submission",
    ),
    "compare": Command(
        compare.compare,
        config.CompareConfig,
        "bertjax compare runs/small runs/large\n"
        "bertjax compare runs/sweep --against time --metrics eval_f1 --out f1.png",
        "runs against metrics names log_scale out overwrite",
        positional="runs",
    ),
    "predict": Command(
        training.predict,
        config.PredictConfig,
        "bertjax predict --model runs/tuned --input new.csv --out new.predicted.csv\n"
        'bertjax predict --model dslim/bert-base-NER --text "Ada left London."',
        "model text pair question choices input out overwrite text_column encoding",
    ),
    "generate": Command(
        inference.generate,
        config.GenerateConfig,
        'bertjax generate --model openai-community/gpt2 --prompt "The old bridge" --top-p 0.9\n'
        "bertjax generate --model runs/writer --input new.csv --temperature 0 --out written.csv\n"
        "bertjax generate --model openai-community/gpt2  # asks for prompts",
        "model prompt input out overwrite template text_column max_new_tokens temperature top_k "
        "top_p samples stop seed",
    ),
    "fill-mask": Command(
        inference.fill_mask,
        inference.FillMaskFlags,
        'bertjax fill-mask --model google-bert/bert-base-cased --text "Paris is in [MASK]."',
        "model text input text_column top_k",
    ),
    "score": Command(
        inference.score,
        inference.ScoreFlags,
        "bertjax score --model openai-community/gpt2 --input sentences.txt --json",
        "model text prompt completion input text_column stride window",
    ),
    "embed": Command(
        inference.embed,
        inference.EmbedFlags,
        "bertjax embed --model google-bert/bert-base-cased --input sentences.txt --out vectors.npy",
        "model text input text_column out overwrite layers combine level pooling window "
        "prompt prompt_name",
    ),
    "rank": Command(
        inference.rank,
        config.RankConfig,
        'bertjax rank --model runs/embedder --passages faq.csv --query "Where is my refund?"\n'
        "bertjax rank --model runs/embedder --passages faq.csv --queries asked.txt --out hits.csv\n"
        "bertjax rank --model cross-encoder/ms-marco-MiniLM-L6-v2 --hits hits.csv --top-k 3",
        "model query queries passages hits text_column top_k reranker vectors out overwrite",
    ),
    "tokenize": Command(
        inference.tokenize,
        inference.TokenizeFlags,
        'bertjax tokenize --model google-bert/bert-base-cased --text "I was billed twice."',
        "model text input text_column",
    ),
    "export": Command(
        inference.export,
        config.ExportConfig,
        "bertjax export --model runs/books --out books-gpt2\n"
        "bertjax export --model runs/tickets --format onnx --out tickets-onnx",
        "model out format dtype push public overwrite",
    ),
    "add-words": Command(
        inference.add_words,
        config.AddWordsConfig,
        "bertjax add-words --model google-bert/bert-base-uncased --words kinase --out bio-bert\n"
        "bertjax add-words --model openai-community/gpt2 --learn 500 --data papers/ --out bio-gpt2",
        "model out words words_file learn data markers overwrite",
    ),
    "prepare": Command(
        training.prepare,
        config.PrepareConfig,
        "bertjax prepare --data books/ --out stores/books --tokenizer.source openai-community/gpt2",
        "data out overwrite tokenizer.source tokenizer.kind tokenizer.vocab_size corpus.format "
        "corpus.text_field corpus.workers",
    ),
    "train-tokenizer": Command(
        training.train_tokenizer,
        config.VocabularyConfig,
        "bertjax train-tokenizer --data texts/ --out vocabulary --tokenizer.vocab-size 4096",
        "data out overwrite tokenizer.kind tokenizer.vocab_size tokenizer.lowercase",
    ),
    "reproduce": Command(
        tools.reproduce,
        config.ReproduceConfig,
        "bertjax reproduce  # lists the tables\n"
        "bertjax reproduce bert-glue --data data --out papers --download --scale small",
        "table data out download scale rows columns limit",
        positional="table",
    ),
    "probe": Command(
        tools.probe,
        config.ProbeConfig,
        "bertjax probe --model google-bert/bert-base-uncased --tasks pos=ewt/ --out runs/layers",
        "model tasks out limit dev_limit epochs",
    ),
    "plan": Command(
        tools.plan,
        PlanConfig,
        "bertjax plan --config bert-large --topology v5e-256\n"
        "bertjax plan --config gpt2 --batch-size 32 --topology h100-1",
        "config topology slices batch_size mesh compute.accumulation compute.remat",
    ),
    "bench": Command(
        tools.bench,
        config.BenchConfig,
        "bertjax bench --workloads gpt2 decode",
        "workloads glue batch_size steps layers peers",
    ),
}


class CommandHelp(NamedTuple):
    """All that help, completion and the manual's reference say of a command."""

    name: str
    summary: str
    example: str
    """One or more command lines."""
    flags: list[Flag]
    common: list[str]
    """The names of the flags that --help shows, such as --batch-size."""


def reference() -> list[CommandHelp]:
    """Describes every command, with each flag's type, default and text."""
    return [describe(name, {}) for name in COMMANDS]


def describe(name: str, words: Words) -> CommandHelp:
    """Describes one command. If the words have --config, the defaults are that config's values."""
    command = find_command(name)
    flags = [_config_flag()] * _has_presets(command) + flags_of(_defaults(command, words))
    names = {flag.field: flag.name for flag in flags}
    common = [names[field] for field in command.common.split()]
    return CommandHelp(name, inspect.getdoc(command.run) or "", command.example, flags, common)


def find_command(name: str) -> Command:
    if name not in COMMANDS:
        raise UserError(f"There is no command {name}. {suggestion(name, COMMANDS)}")
    return COMMANDS[name]


def parse_command(arguments: Sequence[str]) -> Any:
    """Returns the config that a command line, less the word bertjax, stands for. Runs nothing."""
    name, command, (words, _) = arguments[0], find_command(arguments[0]), split_words(arguments[1:])
    if command.positional and "" in words and command.positional not in words:
        words[command.positional] = words.pop("")
    if name == "evaluate" and words.get("model", [])[1:] and "other_models" not in words:
        words["model"], words["other_models"] = words["model"][:1], words["model"][1:]
    defaults = _defaults(command, words)
    if _has_presets(command) and not words.pop("config", None) and "branch" not in words:
        other = " To go on from a run with its settings, give --branch RUN." * (name == "pretrain")
        raise UserError(f"{name} needs --config: a TOML file, or one of {_presets()}.{other}")
    settings = with_flags(defaults, words)
    _refuse_overridden_flags(settings, set(words))
    return settings


def _has_presets(command: Command) -> bool:
    return issubclass(command.settings, config.PretrainConfig)


def _presets() -> str:
    return ", ".join(preset_names())


def _config_flag() -> Flag:
    text = f"The settings that the other flags change: a TOML file, or one of {_presets()}."
    return Flag("config", str, "", text)


def _defaults(command: Command, words: Words) -> Any:
    if not _has_presets(command) or not words.get("config"):
        return command.settings()
    loaded = load_config(value_of(_config_flag(), words["config"]))
    settings = command.settings(**fields_of(config.PretrainConfig, loaded))
    return with_given(settings, *given_settings(loaded))


def _refuse_overridden_flags(settings: Any, given: set[str]) -> None:
    """Loaded weights and a loaded tokenizer fix some settings, whose flags would do nothing."""
    vocabulary, source = {"tokenizer.kind", "tokenizer.vocab_size"}, None
    if isinstance(settings, config.PretrainConfig):
        if settings.branch:  # The run itself compares them with the parent's.
            return
        shape = {f"model.{name}" for name in config.ARCHITECTURE}
        if settings.init and (fixed := sorted(given & {*shape, *vocabulary, "tokenizer.source"})):
            raise UserError(
                f"--init {settings.init} decides {', '.join(fixed)}. Leave "
                f"{'that' if len(fixed) == 1 else 'those'} out, or --init."
            )
        source = settings.tokenizer.source or _first_store(settings.data)
    elif isinstance(settings, config.PrepareConfig):
        source = settings.tokenizer.source
    if source and given & vocabulary:
        raise UserError(
            f"The tokenizer is loaded from {source}, so its kind and size are fixed. To train a "
            "new one, give text as --data, and --tokenizer.source None."
        )


def _first_store(data: tuple[str, ...]) -> str | None:
    from bertjax.prepare.store import is_store

    return next((x for x in data if os.path.isdir(x) and is_store(Path(x))), None)
