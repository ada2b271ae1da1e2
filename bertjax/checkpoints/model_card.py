"""An export's README.md. It is made to be published, so it names no folder of this machine."""

import json
import math
import re
from pathlib import Path, PurePath
from typing import Any

from bertjax import __version__
from bertjax.checkpoints.hf_export import Architecture
from bertjax.checkpoints.locate import HUB_ID
from bertjax.checkpoints.run_record import RunRecord, read_run_record
from bertjax.config import ModelConfig, PretrainConfig
from bertjax.data.prepare import describe
from bertjax.data.store import open_store
from bertjax.errors import UserError
from bertjax.presets import flatten
from bertjax.text.tokenizer import Tokenizer

_RECIPE = ("steps", "batch_size", "seed", "holdout", "model.", "objective.", "optimizer.")


def model_card(
    architecture: Architecture,
    model: ModelConfig,
    tokenizer: Tokenizer,
    parameters: int,
    origin: str,
    repo: str | None,
) -> str:
    """`origin` is a section from `run_origin` or `import_origin`."""
    casing = {
        "lower-cased" if tokenizer.lowercase else "cased": True,
        "accents stripped": tokenizer.strip_accents,
        "NFC": tokenizer.nfc,
    }
    name = json.dumps(repo or "path/to/this/folder")
    no_pooler = architecture.name == "BertModel" and not architecture.heads
    return f"""\
---
library_name: transformers
pipeline_tag: {architecture.pipeline}
tags:
- bertjax
---

# {_code(repo) if repo else architecture.name}

Exported by bertjax {__version__}.

- Architecture: {architecture.name} (layers: {model.layers}, hidden size: {model.hidden:,}, \
heads: {model.heads}, positions: {model.max_positions:,})
- Parameters: {parameters:,}
- Tokenizer: {tokenizer.kind}, {tokenizer.vocab_size:,} pieces, \
{", ".join(trait for trait, present in casing.items() if present)}

## Use

```python
from transformers import AutoTokenizer, {architecture.name}

name = {name}
tokenizer = AutoTokenizer.from_pretrained(name)
model = {architecture.name}.from_pretrained(name{", add_pooling_layer=False" * no_pooler})
```

In bertjax, give the same name as `--model` or `--init`.

{origin}
"""


def import_origin(name: str) -> str:
    return f"## Origin\n\nConverted from {_name(name)}. See it for the training and the licence."


def run_origin(run: Path, step: int, entries: list[dict[str, Any]]) -> str:
    """`entries` are those of metrics.jsonl, up to the step."""
    record = read_run_record(run)
    config = record.config
    facts = {
        "Objective": _objective(record),
        "Steps": f"{step:,} of {config.steps:,}, with {config.batch_size:,} examples in each",
        "Initial weights": _name(config.init) if config.init else "random",
        "Data": ", ".join(map(_name, config.data)),
        "Corpus size": _corpus_size(run, record),
    }
    sections = {
        "Training": "\n".join(f"- {name}: {value}" for name, value in facts.items()),
        "Held-out scores": _scores(config, step, entries),
        "Recipe": f"```toml\n{_recipe(config)}\n```",
    }
    return "\n\n".join(f"## {title}\n\n{body}" for title, body in sections.items())


def _objective(record: RunRecord) -> str:
    objective = record.config.objective
    if record.task:
        return f"the task {_code(record.task)}"
    if objective.kind == "causal":
        return "causal language modelling"
    return "masked language modelling" + " and next-sentence prediction" * objective.nsp


def _corpus_size(run: Path, record: RunRecord) -> str:
    paths = [run / store["path"] for source in record.stores["train"] for store in source]
    try:
        stores = [describe(open_store(path)) for path in paths]
    except UserError:
        return "unknown, since the run's token stores are gone"
    tokens, documents = (sum(store[name] for store in stores) for name in ("tokens", "documents"))
    held_out = record.config.holdout > 0 and not record.config.eval_data
    return (
        f"{tokens:,} tokens in {documents:,} documents" + ", the held-out ones included" * held_out
    )


def _scores(config: PretrainConfig, step: int, entries: list[dict[str, Any]]) -> str:
    entry = next((entry for entry in entries if entry["step"] == step), {})
    scores = {k.removeprefix("eval_"): v for k, v in entry.items() if k.startswith("eval_")}
    if not scores:
        return f"The run did not evaluate step {step:,}."
    if scores.get("lm_loss", math.inf) < 100:
        scores["perplexity"] = math.exp(scores["lm_loss"])
    scores |= {name: value for name, value in entry.items() if name.startswith("unigram_")}
    text = ", ".join(map(_name, config.eval_data)) or "text held out of the corpus"
    lines = [f"- {_code(name)}: {value:.4f}" for name, value in scores.items()]
    return "\n".join([f"At step {step:,}, on {text}. Losses are in nats a target.", "", *lines])


def _recipe(config: PretrainConfig) -> str:
    return "\n".join(
        f"{name} = {json.dumps('None' if value is None else value)}"
        for name, value in flatten(config).items()
        if name.startswith(_RECIPE)
    )


def _name(source: str) -> str:
    """A Hub id whole, and of a path only the last part."""
    return _code(source if HUB_ID.fullmatch(source) else PurePath(source).name or ".")


def _code(text: str) -> str:
    """A code span, in which Markdown and HTML are only text."""
    text = "".join(character if character.isprintable() else " " for character in text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
