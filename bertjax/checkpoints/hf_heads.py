"""A fine-tuned model's task, out of and into a Hugging Face config.json."""

import copy
import dataclasses
import logging
from collections.abc import Collection
from typing import Any, NamedTuple

from bertjax import upgrades
from bertjax.config import HeadConfig, Kind, ModelConfig, TaskSpec
from bertjax.config.fields import from_record
from bertjax.errors import UserError

log = logging.getLogger(__name__)

OUR_KEY = "bertjax_task"
"""Where an export's config.json has what transformers' own keys cannot say."""
KIND = "exported-task"
VERSION = upgrades.version_of(KIND)

_KINDS: dict[str, Kind] = {
    "ForSequenceClassification": "classify",
    "ForTokenClassification": "tag",
    "ForQuestionAnswering": "span",
    "ForMultipleChoice": "choice",
    "DoubleHeadsModel": "choice",
}
_TYPES: dict[str, Any] = {
    "architectures": list,
    "id2label": dict,
    "num_labels": int,
    "_num_labels": int,
    "classifier_dropout": int | float,
    "summary_first_dropout": int | float,
}
MOST_LABELS = 2**20
_PROBLEM_TYPES = {
    "classify": "single_label_classification",
    "multilabel": "multi_label_classification",
    "regress": "regression",
}


def task_spec(config: dict[str, Any], model: ModelConfig) -> TaskSpec | None:
    """None if there is no head, or none that bertjax computes. The encoder is of use even so."""
    for key, expected in _TYPES.items():
        if config.get(key) is not None and not isinstance(config[key], expected):
            raise UserError(f"{key} in the model's config.json cannot be {config[key]!r:.40}.")
    name, ours = str((config.get("architectures") or [""])[0]), _our_spec(config)
    kind = next((kind for ending, kind in _KINDS.items() if name.endswith(ending)), None)
    if kind is None:
        return ours if ours and ours.kind == "lm" and name.endswith("LMHeadModel") else None
    labels = _labels(config) if kind in ("classify", "tag") else ()
    if obstacle := _obstacle(config, name, kind, labels):
        log.warning(f"The head of this {name} is not read, since {obstacle}.")
        return None
    if kind == "classify" and config.get("problem_type") == _PROBLEM_TYPES["multilabel"]:
        kind = "multilabel"
    elif kind == "classify" and len(labels) == 1:
        kind, labels = "regress", ()
    if ours and ours.kind == kind:
        return dataclasses.replace(ours, labels=labels)
    dropout = config.get(_dropout_key(name))
    spec = TaskSpec(
        kind=kind,
        labels=labels,
        head=HeadConfig(dropout=model.dropout if dropout is None else dropout),
        length=model.max_positions,
        # An export that was trained for another task elsewhere still has its tokenizer.
        markers=ours.markers if ours else (),
    )
    if kind == "span":
        spec = dataclasses.replace(spec, length=min(384, spec.length), stride=128)
    return spec


def task_config(spec: TaskSpec, name: str) -> dict[str, Any]:
    """The keys that the class `name` reads, and OUR_KEY."""
    config: dict[str, Any] = {}
    if spec.kind in (*_PROBLEM_TYPES, "tag"):
        labels = spec.labels or ("LABEL_0",)
        config["id2label"] = dict(enumerate(labels))
        config["label2id"] = {label: index for index, label in enumerate(labels)}
    if spec.kind in _PROBLEM_TYPES:
        config["problem_type"] = _PROBLEM_TYPES[spec.kind]
    if spec.kind not in ("span", "lm"):
        config[_dropout_key(name)] = spec.head.dropout
    ours = {key: value for key, value in dataclasses.asdict(spec).items() if key != "labels"}
    return config | {OUR_KEY: {"version": VERSION, **ours}}


def _dropout_key(name: str) -> str:
    return "summary_first_dropout" if name.endswith("DoubleHeadsModel") else "classifier_dropout"


def _our_spec(config: dict[str, Any]) -> TaskSpec | None:
    if (stored := config.get(OUR_KEY)) is None:
        return None
    known = range(1, VERSION + 1)
    if not isinstance(stored, dict) or stored.get("version") not in known or "kind" not in stored:
        raise UserError(
            f"{OUR_KEY} in the model's config.json is damaged, or from a later bertjax. Upgrade "
            "bertjax, or export the model again."
        )
    spec = copy.deepcopy(stored) | {"version": int(stored["version"])}
    source = "The model's config.json"
    upgrades.upgrade(spec, KIND, VERSION, source)
    del spec["version"]
    return from_record(TaskSpec, spec, source, f"{OUR_KEY}.")


def _labels(config: dict[str, Any]) -> tuple[str, ...]:
    count = config.get("num_labels") or config.get("_num_labels") or 2
    if not 0 < count <= MOST_LABELS:
        raise UserError(f"The model's config.json has {count:,} labels. Give 1 to {MOST_LABELS:,}.")
    names = config.get("id2label") or {str(index): f"LABEL_{index}" for index in range(count)}
    return tuple(str(names[str(index)]) for index in range(len(names)) if str(index) in names)


def _obstacle(config: dict[str, Any], name: str, kind: Kind, labels: tuple[str, ...]) -> str | None:
    if name.startswith("Bert") and config.get("is_decoder") and kind in ("classify", "choice"):
        return "with is_decoder its [CLS] sees no text"
    if kind in ("classify", "tag") and len(set(labels)) < len(config.get("id2label") or ()):
        return "id2label in its config.json has a gap or a repeated name"
    if kind == "classify" and config.get("problem_type") == "regression" and len(labels) > 1:
        return f"it gives {len(labels)} numbers, where regression in bertjax gives one"
    if name.endswith("DoubleHeadsModel"):
        if config.get("summary_activation"):
            return "it has a summary_activation"
        if config.get("summary_type", "last") not in ("cls_index", "last"):
            return "its summary_type is not the last token"
    return None


# MERGED: Which class of transformers computes what a model does.


class Architecture(NamedTuple):
    """A class of transformers."""

    name: str
    family: str
    heads: tuple[str, ...]
    pipeline: str


# The first whose heads are all there is taken.
_ENCODERS = (
    Architecture("BertForPreTraining", "bert", ("mlm", "pooler", "nsp"), "fill-mask"),
    Architecture("BertForMaskedLM", "bert", ("mlm",), "fill-mask"),
    Architecture("BertForNextSentencePrediction", "bert", ("pooler", "nsp"), "feature-extraction"),
    Architecture("BertModel", "bert", ("pooler",), "feature-extraction"),
    Architecture("BertModel", "bert", (), "feature-extraction"),
)
_BERT_DECODER = Architecture("BertLMHeadModel", "bert", ("mlm",), "text-generation")
_GPT = Architecture("OpenAIGPTLMHeadModel", "openai-gpt", (), "text-generation")
_GPT2 = Architecture("GPT2LMHeadModel", "gpt2", (), "text-generation")

_PIPELINES = {
    "classify": "text-classification",
    "multilabel": "text-classification",
    "regress": "text-classification",
    "tag": "token-classification",
    "span": "question-answering",
    "choice": "multiple-choice",
}
_FINE_TUNED = tuple(
    Architecture(name, family, heads, _PIPELINES[kind])
    for name, family, heads, kind in (
        ("BertForSequenceClassification", "bert", ("pooler", "classifier"), "classify"),
        ("BertForTokenClassification", "bert", ("tagger",), "tag"),
        ("BertForQuestionAnswering", "bert", ("span",), "span"),
        ("BertForMultipleChoice", "bert", ("pooler", "choice"), "choice"),
        ("GPT2ForSequenceClassification", "gpt2", ("classifier",), "classify"),
        ("GPT2ForTokenClassification", "gpt2", ("tagger",), "tag"),
        ("GPT2ForQuestionAnswering", "gpt2", ("span",), "span"),
        ("GPT2DoubleHeadsModel", "gpt2", ("choice",), "choice"),
        ("OpenAIGPTForSequenceClassification", "openai-gpt", ("classifier",), "classify"),
        ("OpenAIGPTDoubleHeadsModel", "openai-gpt", ("choice",), "choice"),
    )
)


def architecture_for(
    model: ModelConfig, heads: Collection[str], spec: TaskSpec | None = None
) -> Architecture:
    """The class that computes what this model does, or an error that names what stops it."""
    if spec and spec.own_task:
        raise _no_class(f"It was fine-tuned on a task of your own, {spec.own_task}.")
    gpt = _GPT2 if model.norm == "pre" else _GPT
    if spec and spec.kind != "lm":
        is_bert = model.direction == "both" or (model.embedding_norm and model.norm == "post")
        chosen = _fine_tuned("bert" if is_bert else gpt.family, spec)
    elif model.direction == "both":
        chosen = next(one for one in _ENCODERS if set(one.heads) <= set(heads))
    else:
        chosen = _BERT_DECODER if "mlm" in heads else gpt
    actual = vars(model) | {"feed_forward": model.feed_forward_size}
    wrong = [
        f"model.{name} is {actual[name]}, where it needs {' or '.join(map(str, allowed))}"
        for name, allowed in _needs(chosen, model).items()
        if actual[name] not in allowed
    ]
    if wrong := wrong + _head_faults(spec.head if spec else HeadConfig()):
        raise _no_class(
            f"The nearest is {chosen.name}, but {'; '.join(wrong)}.",
            ", or train one with those settings",
        )
    return chosen


def _fine_tuned(family: str, spec: TaskSpec) -> Architecture:
    for one in _FINE_TUNED:
        if (one.family, one.pipeline) == (family, _PIPELINES[spec.kind]):
            return one
    raise _no_class(
        f"The original GPT (model.norm post) has none for a {spec.kind} task.",
        ", or fine-tune a GPT-2",
    )


def _needs(chosen: Architecture, model: ModelConfig) -> dict[str, tuple[Any, ...]]:
    needs: dict[str, tuple[Any, ...]]
    if chosen.family == "bert":
        # The pooler reads the first token, which in a decoder sees no text.
        directions = ("both",) if "pooler" in chosen.heads else ("both", "left")
        return {"direction": directions, "norm": ("post",), "embedding_norm": (True,)}
    needs = {"direction": ("left",), "embedding_norm": (False,), "token_types": (0,)}
    if chosen.family == "openai-gpt":
        needs |= {"activation": ("gelu-tanh", "relu"), "feed_forward": (4 * model.hidden,)}
    return needs


def _head_faults(head: HeadConfig) -> list[str]:
    faults = {
        f"head.kind is {head.kind}, where it needs linear": head.kind != "linear",
        f"head.layers is {list(head.layers)}, where it needs [-1]": head.layers != (-1,),
        "head.combine is mix, where it needs concat or sum": head.combine == "mix",
        "its head reads a partner too": bool(head.partner),
    }
    return [fault for fault, present in faults.items() if present]


def _no_class(cause: str, remedy: str = "") -> UserError:
    return UserError(
        f"No class in transformers computes this model. {cause} Use the model with bertjax{remedy}."
    )
