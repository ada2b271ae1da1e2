"""Writes an export's model card, which may be published, and so names no local file or folder."""

import json
import math
import re
from pathlib import Path
from typing import Any

from bertjax import __version__
from bertjax.checkpoints.decisions import RECORD as DECISIONS
from bertjax.checkpoints.hf_config import OUR_KEY
from bertjax.checkpoints.optimizer_record import settings_in_effect
from bertjax.checkpoints.records import is_finished, read_body, read_results, stored_path
from bertjax.config import ModelConfig, TaskSpec
from bertjax.errors import UserError
from bertjax.export import decisions
from bertjax.families import family_of
from bertjax.families.family import HfClass
from bertjax.io import files
from bertjax.io.models import SWEEP_KIND, SWEEP_RECORD, SWEEP_VERSION, ModelSource
from bertjax.prepare.building import describe
from bertjax.prepare.store import open_store
from bertjax.tasks.kinds import kind_named
from bertjax.tokenizer.tokenizer import Tokenizer
from bertjax.training.entries import split_name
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
_PARENT = "up to step {:,}, it is another run, whose data and settings may differ"
_PUBLIC_DATA = ("hf:", "tfds:", "builtin:")
_RECIPE = ("steps", "batch_size", "seed", "holdout", "model.", "objective.", "optimizer.")
_TUNING_RECIPE = (
    *("epochs", "steps", "batch_size", "seed", "limit", "language", "from_scratch", "freeze"),
    *("length", "stride", "document_context", "answer_length", "class_weights", "lm_weight"),
    *("positive", "threshold", "calibrate"),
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
    if hf_class.task == "TokenClassification" and tokenizer.kind == "wordpiece":
        example = example.replace('"Some text."', '["Some", "words"], is_split_into_words=True')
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
        "The model tags words. In transformers, give the tokenizer a list of words, split as in "
        "training, with is_split_into_words=True, and read each word's tag from its first "
        "piece.": hf_class.task == "TokenClassification",
        "The model's score is a probability. In transformers, take the sigmoid of its logit, as "
        "CrossEncoder does by itself.": spec.logistic,
        "The model was trained on both orders of a pair. In transformers, add the logits of the "
        "two.": spec.both_orders,
        "The model may give no answer. In transformers, give none where that outscores the best "
        f"span by more than {spec.threshold}.": spec.threshold is not None,
        "The model was trained with the document around each sentence. In transformers, give the "
        "words around it too.": spec.document_context,
        f"The model was trained on prompts of the form {_code(spec.read_as.template or '')}. In "
        "transformers, fill that in and drop a last space.": spec.read_as.template,
    }
    own = decisions.notes(spec, f"config.json's {OUR_KEY}")
    return [note for note, applies in notes.items() if applies] + own


def _lacks_pooler(model: ModelConfig, hf_class: HfClass) -> bool:
    """Whether transformers would add a pooler with random weights to the base model."""
    return not hf_class.heads and "heads/pooler/dense" in family_of(model).tensors


def _task(spec: TaskSpec) -> str:
    benchmark = f" ({_code(spec.benchmark)})" if spec.benchmark else ""
    facts = {
        "Task": kind_named(spec.kind).summary + benchmark,
        "Labels": ", ".join(map(_code, spec.labels)),
        "Probabilities": "calibrated on the dev set" if spec.calibrates else "",
        "Length": f"{spec.length:,} tokens",
    }
    return f"\n## Task\n\n{_list(facts)}\n"


def import_origin(name: str, source: ModelSource) -> str:
    """The card's section on a model that was converted from another folder."""
    return f"## Origin\n\nConverted from {_model(name, source)}, whose licence applies."


def added_words(old_size: int, new_size: int) -> str:
    """The card's section on the tokens of add-words."""
    return (
        f"## Added words\n\nThe last {new_size - old_size:,} of the {new_size:,} tokens were added "
        "afterwards, and have not been trained. Each embedding is the mean of the word's old "
        "pieces. Any scores above are from before that."
    )


def run_origin(run: Path, step: int, entries: list[dict[str, Any]]) -> str:
    """The card's sections on how a run was trained. `entries` are those of its metrics.jsonl."""
    entry = next((entry for entry in entries if entry["step"] == step), {})
    # The settings are shown as they are stored, so that none of them can stop an export.
    record = read_body(run)
    config = settings_in_effect(run, dotted(record["config"]))
    if record["command"] == "finetune":
        sections = _finetuning(run, record, config, step, entry)
    else:
        sections = _pretraining(run, record, config, step, entry)
    return "\n\n".join(f"## {title}\n\n{body}" for title, body in sections.items())


def _pretraining(
    run: Path, record: Record, config: dict[str, Any], step: int, entry: dict[str, Any]
) -> dict[str, str]:
    init, branch = config.get("init"), record.get("branch")
    facts = {
        "Objective": _objective(record["task"], config),
        "Steps": _steps(step, config.get("steps"), config.get("batch_size")),
        "Status": _pretraining_status(run, step, config.get("steps", 0)),
        "Branch": _PARENT.format(branch["step"]) if branch else "",
        "Initial weights": _model(init, record["sources"].get("init")) if init else "random",
        "Data": _data(config.get("data", ())),
        "Corpus size": _corpus_size(run, record, config),
        "Trained with": _versions(record),
    }
    text = _data(config.get("eval_data", ())) or "text held out of the corpus"
    return {
        "Training": _list(facts),
        "Held-out scores": _scores(step, entry, f"{text}. Losses are in nats a target"),
        "Recipe": _recipe(config, _RECIPE),
    }


def _pretraining_status(run: Path, step: int, planned: int) -> str:
    from bertjax.checkpoints import steps  # Orbax takes seconds to import.

    if (latest := steps.saved_steps(run)[-1]) < planned:
        return f"unfinished: the run has reached step {latest:,}"
    if step == latest:
        return "finished"
    if step == steps.candidates(run, None)[0]:
        return (
            "finished, and this is its best step by held-out loss, since the last was clearly "
            "worse. That choice flatters the scores below a little"
        )
    return "an earlier step of a finished run"


def _finetuning(
    run: Path, record: Record, config: dict[str, Any], step: int, entry: dict[str, Any]
) -> dict[str, str]:
    benchmark = record["task"].get("benchmark")
    train, dev = (
        f"{record['data'][split]['n']:,} examples"
        + (f" of {_code(benchmark)}" if benchmark else "")
        for split in ("train", "dev")
    )
    unused = ", without its weights" if config.get("from_scratch") else ""
    results = read_results(run)
    is_best, sweep = results.get("step") == step, _sweep_won_by(run)
    if is_best and (run / DECISIONS).exists():  # The log's scores are with an earlier threshold.
        entry = {key: results.get(key.removeprefix("eval_"), x) for key, x in entry.items()}
    status = "finished, and this is its best step" if is_best else "a step of a finished run"
    facts = {
        "Base model": _model(config.get("model", ""), record["sources"].get("model")) + unused,
        "Data": train,
        "Steps": _steps(step, None, config.get("batch_size")),
        "Status": status if is_finished(run) else "unfinished: the run has not reached its end",
        "Sweep": f"the best of {len(sweep['results']):,} runs on the dev set" if sweep else "",
        "Trained with": _versions(record),
    }
    chosen = "its best step and the sweep its best run" if sweep else "its best step"
    scores = [
        _unbiased_scores((sweep or results).get("split_half") if is_best else None),
        _scores(step, entry, f"{dev}, by which the run also picks {chosen}"),
        _overlap(results.get("trained")),
    ]
    given = {name: value for name, value in config.items() if value not in (None, [])}
    return {
        "Fine-tuning": _list(facts),
        "Dev scores": "\n\n".join(filter(None, scores)),
        "Recipe": _recipe(given, _TUNING_RECIPE),
    }


def _sweep_won_by(run: Path) -> Record | None:
    """The record of the sweep whose best run this is, if any."""
    run = files.absolute(run)
    if not files.is_record(path := run.parent / SWEEP_RECORD, SWEEP_KIND):
        return None
    sweep = files.read_record(path, SWEEP_KIND, SWEEP_VERSION)
    return sweep if sweep.get("best") == run.name else None


def _unbiased_scores(split_half: dict[str, Any] | None) -> str:
    if not split_half:
        return ""
    scores = {_code(name): f"{x:.4f}" for name, x in split_half.items() if isinstance(x, float)}
    return (
        "On rows that chose nothing: each half of the dev set is scored with the choices that the "
        f"other half made.\n\n{_list(scores)}"
    )


def _overlap(trained: dict[str, Any] | None) -> str:
    if not trained or not trained["n"]:
        return ""
    fate = "left out of the scores" if trained["left_out"] else "scored too, which flatters"
    return f"Dev rows that were also trained on: {trained['n']:,}. They are {fate}."


def _versions(record: Record) -> str:
    names = {"bertjax": "bertjax", "jax": "JAX"}
    each = (
        " and ".join(f"{shown} {used[name]}" for name, shown in names.items() if name in used)
        for used in record["versions"]
    )
    return ", then ".join(dict.fromkeys(each))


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
    # A source's own loss is named after its path, which a card does not give away.
    scores = {name: x for name, x in scores.items() if not split_name(f"eval_{name}")[1]}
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


def _model(name: str, source: ModelSource | None) -> str:
    """Names a model only if it was on the Hub, since a relative path is spelt like a Hub id."""
    if source is None:
        return "a model whose source was not recorded"
    if source["kind"] == "hub":
        return f"{_code(name)} at revision {_code(str(source['revision']))}"
    return "another bertjax run" if source["kind"] == "run" else "a local model"


def _data(entries: list[str]) -> str:
    names = (_code(x) if x.startswith(_PUBLIC_DATA) else "the author's own text" for x in entries)
    return ", ".join(dict.fromkeys(names))


def _code(text: str) -> str:
    """A code span, in which Markdown and HTML are only text."""
    text = "".join(character if character.isprintable() else " " for character in text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
