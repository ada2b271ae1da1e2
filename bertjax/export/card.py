"""An export's README.md. It is made to be published, so it names no folder of this machine."""

import json
import math
import re
from pathlib import Path, PurePath
from typing import Any

from bertjax import __version__
from bertjax.checkpoints.hf_heads import Architecture
from bertjax.checkpoints.records import read_body, stored_path
from bertjax.config import ModelConfig, TaskSpec
from bertjax.errors import UserError
from bertjax.io.models import HUB_ID
from bertjax.prepare.building import describe
from bertjax.prepare.store import open_store
from bertjax.tasks.span import ANSWER_PIECES
from bertjax.tokenizer.tokenizer import Tokenizer
from bertjax.upgrades import Record, dotted

# MERGED: How to get bertjax's predictions from a fine-tuned export in transformers.

_WHOLE_TEXTS = """\
def logits(*texts):
    return model(**tokenizer(*texts, truncation=True, return_tensors="pt")).logits[0]


def predict({arguments}):
    scores = {scores}
    return {result}
"""
_BY_LABEL = "{{model.config.id2label[i]: p for i, p in enumerate(scores.{}.tolist())}}"
_RESULTS = {
    "classify": _BY_LABEL.format("softmax(-1)"),
    "multilabel": _BY_LABEL.format("sigmoid()"),
    "regress": "scores.item()",
}
_TAG = """\
def predict(words):
    inputs = tokenizer(words, is_split_into_words=True, return_tensors="pt")
    best = model(**inputs).logits[0].argmax(-1).tolist()
    firsts = [inputs.word_to_tokens(word).start for word in range(len(words))]
    return [model.config.id2label[best[first]] for first in firsts]
"""
_SPAN = """\
def predict(question, context):
    # This reads one window. bertjax reads a longer context in several.
    inputs = tokenizer(question, context, truncation="only_second", return_tensors="pt")
    outputs = model(**inputs)
    starts, ends = outputs.start_logits[0].tolist(), outputs.end_logits[0].tolist()
    places = [at for at, part in enumerate(inputs.sequence_ids()) if part == 1]
    spans = [(a, b) for a in places for b in places if 0 <= b - a < {longest}]
    score, first, last = max((starts[a] + ends[b], a, b) for a, b in spans)
{no_answer}\
    return context[inputs.token_to_chars(first).start : inputs.token_to_chars(last).end].strip()
"""
_NO_ANSWER = """\
    if starts[{null}] + ends[{null}] - score > {threshold!r}:
        return ""
"""
_CHOICE = """\
def score(*texts):
    inputs = tokenizer(*texts, truncation=True, return_tensors="pt")
    return {output}.item()


def predict({arguments}, choices):
    return [score({texts}) for choice in choices]  # The highest wins.
"""
_BERT_CHOICE = "model(**{key: value[None] for key, value in inputs.items()}).logits"
_GPT_CHOICE = "model(**inputs).mc_logits"


def predict_function(spec: TaskSpec, model: ModelConfig) -> str:
    """Python that goes on from `tokenizer` and `model`. A language model needs none."""
    if spec.kind == "span":
        null = -1 if spec.markers and model.direction == "left" else 0
        rule = _NO_ANSWER.format(null=null, threshold=spec.threshold) * (spec.threshold is not None)
        return _SPAN.format(longest=spec.answer_length or ANSWER_PIECES, no_answer=rule)
    if spec.kind == "choice":
        arguments, texts = "context", "context, choice"
        if spec.texts == 2:
            arguments, texts = "context, question", 'context, f"{question} {choice}"'
            texts = 'f"{context} {question}", choice' if spec.markers else texts
        output = _BERT_CHOICE if model.direction == "both" else _GPT_CHOICE
        return _CHOICE.format(arguments=arguments, texts=texts, output=output)
    if spec.kind in _RESULTS:
        arguments = ("*texts", "text", "text, pair")[spec.texts]
        scores = f"logits({arguments})" + " + logits(pair, text)" * spec.both_orders
        return _WHOLE_TEXTS.format(arguments=arguments, scores=scores, result=_RESULTS[spec.kind])
    return _TAG if spec.kind == "tag" else ""


def by_hand(spec: TaskSpec) -> list[str]:
    """What bertjax does for this model, and transformers leaves to its user."""
    notes = {
        "The model was trained on both orders of a pair. In transformers, add the logits of the "
        "two.": spec.both_orders,
        "The model may give no answer. In transformers, give none where that outscores the best "
        f"span by more than {spec.threshold or 0:.6g}.": spec.threshold is not None,
        "The model was trained with the document around each sentence. In transformers, give the "
        "words around it too.": spec.document_context,
    }
    return [note for note, applies in notes.items() if applies]


_RECIPE = ("steps", "batch_size", "seed", "holdout", "model.", "objective.", "optimizer.")
_TUNING_RECIPE = (
    *("epochs", "steps", "batch_size", "seed", "limit", "language", "from_scratch", "freeze"),
    *("length", "stride", "document_context", "answer_length", "class_weights", "lm_weight"),
    *("both_orders", "dropout", "attention_dropout", "head.dropout", "optimizer."),
)
_TASKS = {
    "classify": "one class for a text or a pair",
    "multilabel": "any number of labels for a text or a pair",
    "regress": "a number for a text or a pair",
    "tag": "a tag for each word",
    "span": "the answer to a question, as a span of its context",
    "choice": "multiple choice",
    "lm": "causal language modelling",
}


def model_card(
    architecture: Architecture,
    model: ModelConfig,
    spec: TaskSpec | None,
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
    function = predict_function(spec, model) if spec else ""
    function = function and f"\n\n{function}"
    notes = "".join(f"{note}\n\n" for note in by_hand(spec)) if spec else ""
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
{_task(spec) if spec else ""}
## Use

```python
from transformers import AutoTokenizer, {architecture.name}

name = {name}
tokenizer = AutoTokenizer.from_pretrained(name)
model = {architecture.name}.from_pretrained(name{", add_pooling_layer=False" * no_pooler})
{function}```

{notes}In bertjax, give the same name as `--model` or `--init`.

{origin}
"""


def _task(spec: TaskSpec) -> str:
    facts = {
        "Task": _TASKS[spec.kind] + (f" ({_code(spec.benchmark)})" if spec.benchmark else ""),
        "Labels": ", ".join(map(_code, spec.labels)),
        "Length": f"{spec.length:,} tokens",
    }
    return f"\n## Task\n\n{_list(facts)}\n"


def import_origin(name: str) -> str:
    return f"## Origin\n\nConverted from {_name(name)}. See it for the training and the licence."


def run_origin(run: Path, step: int, entries: list[dict[str, Any]]) -> str:
    """`entries` are those of metrics.jsonl, up to the step."""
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
