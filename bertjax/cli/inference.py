"""The commands that use a trained model."""

import contextlib
import dataclasses
import importlib
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from bertjax.cli.flags import Results
from bertjax.config import (
    AddWordsConfig,
    ExportConfig,
    Features,
    GenerateConfig,
    RankConfig,
    Sampling,
    TokenizerConfig,
    UseConfig,
)
from bertjax.config.fields import fields_of
from bertjax.config.inference import TextReading, check_no_reading
from bertjax.config.reading import InputReading
from bertjax.errors import UserError, some_of
from bertjax.io import files
from bertjax.io.templates import NO_TEMPLATE
from bertjax.terminal import counted, printable

if TYPE_CHECKING:
    from bertjax.inference.model import Model
    from bertjax.labelled.texts import Wanted


@dataclass(frozen=True, kw_only=True)
class TextFlags(TextReading):
    text: str | None = None
    """The text to read, in place of --input."""
    input: str | None = None
    """A file with a text on each line or in each row: plain text, JSONL, CSV, Parquet or .xlsx."""


def _texts(flags: TextFlags, wanted: "Wanted" = "text") -> Iterator[Any]:
    from bertjax.labelled.texts import read_texts

    if (flags.text is None) == (flags.input is None):
        raise UserError("Give either --text TEXT or --input FILE.")
    if flags.input is None:
        check_no_reading(flags)
        return iter([flags.text or ""])
    return read_texts(flags.input, InputReading(**fields_of(TextReading, flags)), wanted)


def _load(flags: UseConfig) -> "Model":
    from bertjax.inference.model import load

    return load(flags.model, **flags.placement)


def generate(config: GenerateConfig, as_json: bool) -> Results:
    """Continue text with a GPT."""
    import jax

    from bertjax.sharding.hosts import join

    if config.input is None:
        check_no_reading(config)
    join(config.hosts)
    alone = jax.process_count() == 1
    streams = alone and not as_json and config.samples == 1 and config.input is None
    if alone and config.prompt is None and config.input is None:
        yield from _converse(config, streams)
    elif streams:
        _print_stream(config.prompt or "", _load(config), fields_of(Sampling, config))
    else:
        from bertjax import generate as entry_point

        results = entry_point.run(config)
        if isinstance(results, list):
            line = "{out}: {rows:,} rows, {errors:,} with an error"
            if config.samples > 1:
                line = f"{{out}}: {config.samples} samples for each of {{rows:,}} prompts"
                line += ", of which {errors:,} had an error"
            yield from ((summary, line.format(**summary)) for summary in results)
        else:
            yield from _generations(results)


def _generations(generations: Iterable[Any]) -> Results:
    for number, each in enumerate(generations, 1):
        text = f"error: {each.error}" if each.error else each.prompt + each.text
        yield vars(each), f"--- {number} ---\n{text}"


def _print_stream(prompt: str, model: "Model", settings: dict[str, Any]) -> None:
    # What is printed is what the model reads, with any template.
    [prompt] = model._templated([prompt], settings["template"])
    settings = settings | {"template": NO_TEMPLATE}
    for piece in model.stream(prompt, **settings):
        # The prompt waits for the first piece, so that an error leaves nothing on stdout.
        print(printable(prompt + piece), end="", flush=True)
        prompt = ""
    print(printable(prompt), flush=True)


def _converse(config: GenerateConfig, streams: bool) -> Results:
    """Continues each line of stdin. At a terminal, an error or Ctrl-C ends only that turn."""
    model, interactive = _load(config), sys.stdin.isatty()
    if interactive:
        print("Type a prompt. Ctrl-C stops a text, and Ctrl-D leaves.", file=sys.stderr)
    for turn, prompt in enumerate(_typed_lines(interactive)):
        settings: dict[str, Any] = fields_of(Sampling, config) | {
            "seed": (config.seed + turn) % 2**32
        }
        try:
            if streams:
                _print_stream(prompt, model, settings)
            else:
                yield from _generations(model.generate([prompt], **settings))
        except (UserError, KeyboardInterrupt) as error:
            if not interactive:
                raise
            print(printable(f"\n{error}"), file=sys.stderr)


def _typed_lines(interactive: bool) -> Iterator[str]:
    if not interactive:
        yield from (line.rstrip("\r\n") for line in sys.stdin)
        return
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # Gives input() line editing and a history.
    with contextlib.suppress(EOFError):
        while True:
            yield input("> " if sys.stdout.isatty() else "")


@dataclass(frozen=True, kw_only=True)
class FillMaskFlags(TextFlags, UseConfig):
    top_k: int = 5
    """The number of candidates to show for each mask."""


def fill_mask(options: FillMaskFlags, as_json: bool) -> Results:
    """Show a BERT's likeliest tokens for each [MASK]."""
    texts = _texts(options)
    for masks in _load(options).fill_mask(texts, top_k=options.top_k):
        lines = ("  ".join(f"{c.token} {c.probability:.1%}" for c in mask) for mask in masks)
        result = {"masks": [[dataclasses.asdict(c) for c in mask] for mask in masks]}
        yield result, ("\n" if options.input is None else "  |  ").join(lines)


@dataclass(frozen=True, kw_only=True)
class ScoreFlags(TextFlags, UseConfig):
    prompt: str | None = None
    """Text that comes before --completion, and is not scored itself."""
    completion: str | None = None
    """The text to score, given --prompt."""
    stride: int | None = None
    """Tokens between the starts of a long text's windows. None is half the model's context."""
    window: bool = False
    """Let a BERT score a text that is longer than its context. A GPT always does."""


def score(options: ScoreFlags, as_json: bool) -> Results:
    """Give a text's log-probability in nats, or its pseudo-log-likelihood under a BERT."""
    pair = options.prompt, options.completion
    if pair == (None, None):
        texts = _texts(options, "pair")
    elif None in pair or (options.text, options.input) != (None, None):
        raise UserError("Give --prompt and --completion together, in place of --text or --input.")
    else:
        check_no_reading(options)
        texts = iter([pair])
    scores = _load(options).score(texts, stride=options.stride, window=options.window)
    for number, each in enumerate(scores, 1):
        label = "" if options.input is None else f"{number}: "
        yield vars(each), f"{label}{each.logprob:.4f} nats over {each.tokens:,} tokens"


@dataclass(frozen=True, kw_only=True)
class EmbedFlags(Features, TextFlags, UseConfig):
    out: str = ""
    """The .npy file to write."""
    overwrite: bool = False
    """Replace the output file if it exists."""


def embed(options: EmbedFlags, as_json: bool) -> Results:
    """Write a vector for each text, word or token."""
    from bertjax.checkpoints.records import provenance
    from bertjax.inference.features import feature_paths, write_features
    from bertjax.io.models import model_files

    texts = _texts(options)
    paths = feature_paths(options.out, options.overwrite, [options.input] if options.input else [])
    model, chosen = _load(options), Features(**fields_of(Features, options))
    files.check_inputs_survive(paths, model_files(options.model))
    embedded = counted(model._embedded(texts, chosen), "inputs")
    width, indexed = model._width(chosen), chosen.level != "text"
    result = write_features(paths, embedded, width, indexed, options.overwrite)
    result |= {"source": model.source, "versions": provenance()}
    text = "{out}: {shape[0]:,} x {shape[1]:,} from {inputs:,} inputs".format(**result)
    yield result, text + (f"; {result['index']} gives each one's rows" if result["index"] else "")


def rank(config: RankConfig, as_json: bool) -> Results:
    """Find the best passages for a query, with an embedder or a cross-encoder."""
    from bertjax import rank as entry_point

    yield from entry_point.results(config)


@dataclass(frozen=True, kw_only=True)
class TokenizeFlags(TextFlags):
    model: str = ""
    """A run folder, token store, tokenizer, Hugging Face folder or Hub id."""
    special_tokens: bool | None = None
    """Read spellings such as [SEP] in a text as those tokens. None does as in training."""


def tokenize(options: TokenizeFlags, as_json: bool) -> Results:
    """Show a text's pieces, ids and offsets. No special tokens are added."""
    if not options.model:
        raise UserError("No model was named. Give --model, with a folder or a Hub id.")

    from bertjax.tokenizer.counts import TextCounts
    from bertjax.tokenizer.loading import find_tokenizer

    texts, tokenizer = _texts(options), find_tokenizer(options.model, TokenizerConfig())
    tokenizer, counts = tokenizer.with_special_tokens(options.special_tokens), TextCounts()
    for text in texts:
        encoding = tokenizer.encode(text)
        counts.add(tokenizer, text, encoding.ids)
        pieces = [tokenizer.piece(index) for index in encoding.ids]
        result = {"ids": encoding.ids, "pieces": pieces, "offsets": encoding.offsets}
        pairs = zip(pieces, encoding.ids, strict=True)
        yield result, "  ".join(f"{piece} {index}" for piece, index in pairs)
    counts.report("the inputs")


def export(config: ExportConfig, as_json: bool) -> Results:
    """Write a Hugging Face folder, ONNX or StableHLO, and upload it if asked."""
    from bertjax import export as entry_point

    result = entry_point.run(config)
    text = "{out}: {architecture}, {parameters:,} parameters".format(**result)
    if "difference" in result:
        text += f", within {result['difference']:.2g} of the model's outputs on a few check texts"
        if config.dtype == "int8":
            text += f" (relative error {result['relative_error']:.1%}). Yours may differ by far "
            text += "more, so score your dev set with it"
    yield result, text + (f", uploaded to {result['url']}" if result["url"] else "")


def add_words(config: AddWordsConfig, as_json: bool) -> Results:
    """Add words to a model's vocabulary, given or learned from a corpus."""
    from bertjax import export as entry_point

    result = entry_point.add_words(config)
    words = some_of([*dict.fromkeys(token["text"].lstrip() for token in result["added"])])
    text = f"{result['out']}: {result['vocab_size']:,} tokens, {len(result['added']):,} of them new"
    yield result, text + f": {words}" * bool(words)
