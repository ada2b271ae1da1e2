"""Writes an export's model card, which may be published, and so names no local folder."""

import json
import math
import re
from pathlib import Path, PurePath
from typing import Any

from bertjax import __version__
from bertjax.checkpoints.records import read_body, stored_path
from bertjax.config import ModelConfig, TaskSpec
from bertjax.errors import UserError
from bertjax.families import family_of
from bertjax.families.family import HfClass
from bertjax.io.models import HUB_ID
from bertjax.prepare.building import describe
from bertjax.prepare.store import open_store
from bertjax.tasks.kinds import kind_named
from bertjax.tokenizer.tokenizer import Tokenizer
from bertjax.upgrades import Record, dotted

_EXAMPLE = """\
from transformers import AutoTokenizer, {hf_class}

name = {name}
tokenizer = AutoTokenizer.from_pretrained(name)
model = {hf_class}.from_pretrained(name{options})
inputs = tokenizer("Some text.", return_tensors="pt")
"""
_PIPELINES = {
    "Model": "feature-extraction",
    "MaskedLM": "fill-mask",
    "CausalLM": "text-generation",
    "SequenceClassification": "text-classification",
    "TokenClassification": "token-classification",
    "QuestionAnswering": "question-answering",
    "MultipleChoice": "multiple-choice",
}
_RECIPE = ("steps", "batch_size", "seed", "holdout", "model.", "objective.", "optimizer.")
_TUNING_RECIPE = (
    *("epochs", "steps", "batch_size", "seed", "limit", "language", "from_scratch", "freeze"),
    *("length", "stride", "document_context", "answer_length", "class_weights", "lm_weight"),
    *("both_orders", "dropout", "attention_dropout", "head.dropout", "optimizer."),
)


def model_card(
    hf_class: HfClass,
    model: ModelConfig,
    spec: TaskSpec | None,
    tokenizer: Tokenizer,
    parameters: int,
    origin: str,
    repo: str | None,
) -> str:
    """The card's Markdown. `origin` is a section from `run_origin` or `import_origin`."""
    casing = {
        "lower-cased" if tokenizer.lowercase else "cased": True,
        "accents stripped": tokenizer.strip_accents,
        "NFC": tokenizer.nfc,
    }
    example = _EXAMPLE.format(
        hf_class=hf_class.name,
        name=json.dumps(repo or "path/to/this/folder"),
        options=", add_pooling_layer=False" * _lacks_pooler(model, hf_class),
    )
    # An encoder's multiple-choice class wants an axis for the choices.
    choices = hf_class.task == "MultipleChoice" and model.direction == "both"
    example += "inputs = {key: value[None] for key, value in inputs.items()}\n" * choices
    notes = "".join(f"{note}\n\n" for note in usage_notes(model, hf_class, spec))
    return f"""\
---
library_name: transformers
pipeline_tag: {_PIPELINES[hf_class.task]}
tags:
- bertjax
---

# {_code(repo) if repo else hf_class.name}

Exported by bertjax {__version__}.

- Architecture: {hf_class.name} (layers: {model.layers}, hidden size: {model.hidden:,}, \
heads: {model.heads}, positions: {model.max_positions:,})
- Parameters: {parameters:,}
- Tokenizer: {tokenizer.kind}, {tokenizer.vocab_size:,} pieces, \
{", ".join(trait for trait, present in casing.items() if present)}
{_task(spec) if spec else ""}
## Use

```python
{example}outputs = model(**inputs)
```

{notes}In bertjax, give the same name as `--model` or `--init`.

{origin}
"""


def usage_notes(model: ModelConfig, hf_class: HfClass, spec: TaskSpec | None) -> list[str]:
    """What a user of transformers must do by hand to get bertjax's outputs."""
    if spec is None:
        note = "The model has no pooler. In transformers, give add_pooling_layer=False."
        return [note] if _lacks_pooler(model, hf_class) else []
    notes = {
        "The model was trained on both orders of a pair. In transformers, add the logits of the "
        "two.": spec.both_orders,
        "The model may give no answer. In transformers, give none where that outscores the best "
        f"span by more than {spec.threshold or 0:.6g}.": spec.threshold is not None,
        "The model was trained with the document around each sentence. In transformers, give the "
        "words around it too.": spec.document_context,
    }
    return [note for note, applies in notes.items() if applies]


def _lacks_pooler(model: ModelConfig, hf_class: HfClass) -> bool:
    """Whether transformers would add a pooler with random weights to the base model."""
    return not hf_class.heads and "heads/pooler/dense" in family_of(model).tensors


def _task(spec: TaskSpec) -> str:
    benchmark = f" ({_code(spec.benchmark)})" if spec.benchmark else ""
    facts = {
        "Task": kind_named(spec.kind).summary + benchmark,
        "Labels": ", ".join(map(_code, spec.labels)),
        "Length": f"{spec.length:,} tokens",
    }
    return f"\n## Task\n\n{_list(facts)}\n"


def import_origin(name: str) -> str:
    """The card's section on a model that was converted from another folder."""
    return f"## Origin\n\nConverted from {_name(name)}. See it for the training and the licence."


def run_origin(run: Path, step: int, entries: list[dict[str, Any]]) -> str:
    """The card's sections on how a run was trained. `entries` are those of its metrics.jsonl."""
    entry = next((entry for entry in entries if entry["step"] == step), {})
    # The settings are shown as they are stored, so that none of them can stop an export.
    record = read_body(run)
    config = dotted(record["config"])
    if record["command"] == "finetune":
        sections = _finetuning(record, config, step, entry)
    else:
        sections = _pretraining(run, record, config, step, entry)
    return "\n\n".join(f"## {title}\n\n{body}" for title, body in sections.items())


def _pretraining(
    run: Path, record: Record, config: dict[str, Any], step: int, entry: dict[str, Any]
) -> dict[str, str]:
    facts = {
        "Objective": _objective(record["task"], config),
        "Steps": _steps(step, config.get("steps"), config.get("batch_size")),
        "Initial weights": _name(config["init"]) if config.get("init") else "random",
        "Data": ", ".join(map(_name, config.get("data", ()))),
        "Corpus size": _corpus_size(run, record, config),
    }
    text = ", ".join(map(_name, config.get("eval_data", ()))) or "text held out of the corpus"
    return {
        "Training": _list(facts),
        "Held-out scores": _scores(step, entry, f"{text}. Losses are in nats a target"),
        "Recipe": _recipe(config, _RECIPE),
    }


def _finetuning(
    record: Record, config: dict[str, Any], step: int, entry: dict[str, Any]
) -> dict[str, str]:
    train, dev = (
        f"{record['data'][split]['n']:,} examples from {_code(record['data'][split]['name'])}"
        for split in ("train", "dev")
    )
    unused = ", without its weights" if config.get("from_scratch") else ""
    facts = {
        "Base model": _name(config["model"]) + unused if "model" in config else "",
        "Data": train,
        "Steps": _steps(step, None, config.get("batch_size")),
    }
    given = {name: value for name, value in config.items() if value not in (None, [])}
    return {
        "Fine-tuning": _list(facts),
        "Dev scores": _scores(step, entry, f"{dev}, by which the run also picks its best step"),
        "Recipe": _recipe(given, _TUNING_RECIPE),
    }


def _steps(step: int, steps: int | None, batch_size: int | None) -> str:
    done = f"{step:,} of {steps:,}" if steps else f"{step:,}"
    return f"{done}, with {batch_size:,} examples in each" if batch_size else done


def _objective(task: str | None, config: dict[str, Any]) -> str:
    if task:
        return f"the task {_code(task)}"
    nsp = " and next-sentence prediction" if config.get("objective.nsp") else ""
    kinds = {"causal": "causal language modelling", "mlm": f"masked language modelling{nsp}"}
    return kinds.get(config.get("objective.kind", ""), "")


def _corpus_size(run: Path, record: Record, config: dict[str, Any]) -> str:
    paths = [stored_path(run, store) for source in record["stores"]["train"] for store in source]
    try:
        stores = [describe(open_store(path)) for path in paths]
    except UserError:
        return "unknown, since the run's token stores are gone"
    tokens, documents = (sum(store[name] for store in stores) for name in ("tokens", "documents"))
    held_out = config.get("holdout", 0) > 0 and not config.get("eval_data")
    return (
        f"{tokens:,} tokens in {documents:,} documents" + ", the held-out ones included" * held_out
    )


def _scores(step: int, entry: dict[str, Any], data: str) -> str:
    scores = {k.removeprefix("eval_"): v for k, v in entry.items() if k.startswith("eval_")}
    if not scores:
        return f"The run did not evaluate step {step:,}."
    if scores.get("lm_loss", math.inf) < 100:
        scores["perplexity"] = math.exp(scores["lm_loss"])
    scores |= {name: value for name, value in entry.items() if name.startswith("unigram_")}
    lines = _list({_code(name): f"{value:.4f}" for name, value in scores.items()})
    return f"At step {step:,}, on {data}.\n\n{lines}"


def _recipe(settings: dict[str, Any], wanted: tuple[str, ...]) -> str:
    lines = [
        f"{name} = {json.dumps('None' if value is None else value)}"
        for name, value in settings.items()
        if name.startswith(wanted)
    ]
    return "\n".join(["```toml", *lines, "```"])


def _list(facts: dict[str, str]) -> str:
    return "\n".join(f"- {name}: {value}" for name, value in facts.items() if value)


def _name(source: str) -> str:
    """A Hub id whole, and of a path only the last part. runs/best is spelt like a Hub id."""
    on_hub = HUB_ID.fullmatch(source) and not Path(PurePath(source).parts[0]).exists()
    return _code(source if on_hub else PurePath(source).name or ".")


def _code(text: str) -> str:
    """A code span, in which Markdown and HTML are only text."""
    text = "".join(character if character.isprintable() else " " for character in text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
