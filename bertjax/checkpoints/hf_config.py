"""Reads and writes a Hugging Face config.json, by the record of the model's family."""

import copy
import dataclasses
import logging
import re
from typing import Any

from bertjax import upgrades
from bertjax.config import ARCHITECTURE, HeadConfig, ModelConfig, TaskSpec
from bertjax.config.fields import from_dict, from_record, with_added
from bertjax.errors import UserError
from bertjax.families import FAMILIES, family_of
from bertjax.families.family import REQUIRED, Family, HfClass, Key
from bertjax.families.settings import check_settings, refused
from bertjax.tasks.kinds import KINDS, kind_named
from bertjax.tokenizer.tokenizer import Tokenizer

log = logging.getLogger(__name__)

Json = dict[str, Any]

OUR_KEY = "bertjax_task"
"""The key under which an export stores the task's settings that transformers has no key for."""
_KIND = "exported-task"
_VERSION = upgrades.version_of(_KIND)

_LABELLED = ("SequenceClassification", "TokenClassification")
_MOST_LABELS = 2**20
_TYPES: Json = {"architectures": list, "id2label": dict, "num_labels": int, "_num_labels": int}


def read_model(config: Json) -> ModelConfig:
    """The architecture that a config.json describes. Raises if bertjax cannot compute it."""
    # The first released BERT configs have no model_type.
    name = config.get("model_type", "bert" if "type_vocab_size" in config else None)
    if (family := FAMILIES.get(str(name))) is None:
        raise UserError(
            f"In config.json, the model_type {name!r} is not supported: only {', '.join(FAMILIES)}."
        )
    check_settings(config, family.rules, "config.json")
    config = config | {
        key: config[alias] for alias, key in family.aliases.items() if alias in config
    }
    fields = {
        "family": family.name,
        "init_std": config.get("initializer_range") or 0.02,
        **family.fixed,
        **_read_keys(config, family),
    }
    try:
        # A switch that the family does not map is off, whatever its default is.
        return from_dict(ModelConfig, with_added(ModelConfig, fields), "model.")
    except UserError as error:
        raise UserError(f"By the model's config.json, {error}") from None


def _read_keys(config: Json, family: Family) -> Json:
    fields: Json = {}
    for key in family.keys:
        value = _read_key(config, key)
        if key.field in ARCHITECTURE and fields.get(key.field, value) != value:
            first = next(other for other in family.keys if other.field == key.field)
            raise UserError(
                f"In config.json, {first.name} means {fields[key.field]!r:.40} and {key.name} "
                f"{value!r:.40}, but bertjax has one model.{key.field} for both. Give a model in "
                "which they agree."
            )
        fields[key.field] = value
    return fields


def _read_key(config: Json, key: Key) -> Any:
    if key.read:
        try:
            return key.read(config)
        except (ArithmeticError, AttributeError, LookupError, TypeError):
            raise UserError(
                f"In the model's config.json, {key.name} or a key that goes with it is missing or "
                "malformed. Fetch the file again, or correct it."
            ) from None
    value = key.default if config.get(key.name) is None else config[key.name]
    if value is REQUIRED:
        raise UserError(f"The model's config.json lacks {key.name!r}.")
    if key.values is None:
        return value
    if value not in list(key.values):  # A list, since a damaged value may not be hashable.
        raise UserError(
            f"In config.json, the {key.name} {value!r} is not supported: only "
            f"{', '.join(map(str, key.values))}."
        )
    return key.values[value]


def read_class(config: Json, family: Family) -> HfClass | None:
    """The class that `architectures` names, by its ending, so that FlaxBertFor... counts too."""
    for key, expected in _TYPES.items():
        _check_type(config, key, expected)
    name = str((config.get("architectures") or [""])[0])
    for hf_class in family.classes:
        if name.endswith(re.sub(r"^.*?(?=For[A-Z]|LMHead|DoubleHeads)", "", hf_class.name)):
            return hf_class
    return None


def read_task(config: Json, model: ModelConfig, hf_class: HfClass | None) -> TaskSpec | None:
    """The task that the model was fine-tuned for, if any. Its head must have no `obstacle`."""
    stored = _stored_task(config)
    kinds = [kind for kind in KINDS.values() if hf_class and kind.hf_task == hf_class.task]
    if hf_class is None or not kinds:
        return None
    labels = _labels(config) if hf_class.task in _LABELLED else ()
    problem = _problem_type(config, labels) if hf_class.task == "SequenceClassification" else None
    labels = () if problem == "regression" else labels
    names = [kind.name for kind in kinds if kind.problem_type == problem]
    if stored and stored.kind in names:
        return _with_labels(stored, labels)
    if hf_class.task == "CausalLM":  # It was only pretrained.
        return None
    dropout_key = hf_class.dropout_key or ""
    _check_type(config, dropout_key, int | float)
    rates = config.get(dropout_key), hf_class.dropout, model.dropout
    spec = TaskSpec(
        kind=names[0],
        labels=labels,
        head=HeadConfig(dropout=next(rate for rate in rates if rate is not None)),
        length=model.max_positions,
        # An export that was then trained for another task elsewhere still has its markers.
        markers=stored.markers if stored else (),
    )
    if hf_class.task == "QuestionAnswering":
        spec = dataclasses.replace(spec, length=min(384, spec.length), stride=128)
    return spec


def _with_labels(spec: TaskSpec, labels: tuple[str, ...]) -> TaskSpec:
    """An export that was trained for other labels elsewhere still has the old ones' figures."""
    if {len(spec.shifts), len(spec.thresholds)} - {0, len(labels)}:
        log.warning(
            f"The thresholds under {OUR_KEY} in the model's config.json are not for "
            f"{len(labels):,} labels, so they are not used."
        )
        spec = dataclasses.replace(spec, shifts=(), thresholds=())
    return dataclasses.replace(spec, labels=labels)


def _check_type(config: Json, key: str, expected: Any) -> None:
    if config.get(key) is not None and not isinstance(config[key], expected):
        raise UserError(f"{key} in the model's config.json cannot be {config[key]!r:.40}.")


def _stored_task(config: Json) -> TaskSpec | None:
    if (stored := config.get(OUR_KEY)) is None:
        return None
    known = range(1, _VERSION + 1)
    if not isinstance(stored, dict) or stored.get("version") not in known or "kind" not in stored:
        raise UserError(
            f"{OUR_KEY} in the model's config.json is damaged, or from a later bertjax. Upgrade "
            "bertjax, or export the model again."
        )
    spec = copy.deepcopy(stored) | {"version": int(stored["version"])}
    source = "The model's config.json"
    upgrades.upgrade(spec, _KIND, _VERSION, source)
    del spec["version"]
    return from_record(TaskSpec, spec, source, f"{OUR_KEY}.")


def _labels(config: Json) -> tuple[str, ...]:
    count = config.get("num_labels") or config.get("_num_labels") or 2
    if not 0 < count <= _MOST_LABELS:
        raise UserError(
            f"The model's config.json has {count:,} labels. Give 1 to {_MOST_LABELS:,}."
        )
    names = config.get("id2label") or {str(index): f"LABEL_{index}" for index in range(count)}
    return tuple(str(names[str(index)]) for index in range(len(names)) if str(index) in names)


def _problem_type(config: Json, labels: tuple[str, ...]) -> str:
    if config.get("problem_type") == "multi_label_classification":
        return "multi_label_classification"
    return "regression" if len(labels) == 1 else "single_label_classification"


def obstacle(config: Json, model: ModelConfig, hf_class: HfClass) -> str | None:
    """Why bertjax's head would give other outputs than the class's, if it would."""
    labels = _labels(config) if hf_class.task in _LABELLED else ()
    if hf_class.reads_first and model.direction != "both":
        return "with is_decoder its [CLS] sees no text"
    if hf_class.task in _LABELLED and len(set(labels)) < len(config.get("id2label") or ()):
        return "id2label in its config.json has a gap or a repeated name"
    several = hf_class.task == "SequenceClassification" and len(labels) > 1
    if several and config.get("problem_type") == "regression":
        return f"it gives {len(labels)} numbers, where regression in bertjax gives one"
    for key, value in refused(config, hf_class.rules).items():
        return f"its {key} is {value!r:.40}"
    return None


def model_keys(model: ModelConfig, hf_class: HfClass) -> Json:
    """The keys of config.json that describe the architecture."""
    family = family_of(model)
    return {
        "architectures": [hf_class.name],
        "model_type": family.name,
        **{key.name: _write_key(model, key) for key in family.keys},
        "initializer_range": model.init_std,
        "tie_word_embeddings": model.tied_head or not hf_class.predicts_words,
        "dtype": "float32",
    }


def _write_key(model: ModelConfig, key: Key) -> Any:
    value = key.write(model) if key.write else getattr(model, key.field)
    if key.values is None:
        return value
    return next(theirs for theirs, ours in key.values.items() if ours == value)


def token_keys(model: ModelConfig, tokenizer: Tokenizer) -> Json:
    """The keys of config.json for the family's special tokens."""
    family, specials = family_of(model), tokenizer.specials
    ids = {key: getattr(specials, role) for key, role in family.token_ids.items()}
    if not any(key.name == "pad_token_id" for key in family.keys):
        return ids
    # Such a family counts positions from the padding's id, and gives that token no position.
    pad = model.first_position - 1
    if pad in (-1, specials.cls, specials.sep):
        needed = "1 more than the id of a padding token, which its tokenizer lacks"
        raise UserError(
            f"No class in transformers computes this model: model.first_position is {pad + 1}, "
            f"where {family.name} needs {needed if specials.pad is None else specials.pad + 1}. "
            "Use the model with bertjax, or train one with that setting."
        )
    if pad != specials.pad and pad < tokenizer.vocab_size:
        log.warning(
            f"By model.first_position, transformers takes {tokenizer.piece(pad)} for padding and "
            "gives it no position. Its outputs differ from bertjax's on a text with that token."
        )
    return ids | {"pad_token_id": pad}


def kept_keys(original: Json, model: ModelConfig) -> Json:
    """The keys that an export takes over from the config.json that its model was read from."""
    return {key: original[key] for key in family_of(model).settings if key in original}


def task_keys(spec: TaskSpec, hf_class: HfClass) -> Json:
    """The keys of config.json that describe the task: those that the class reads, and OUR_KEY."""
    config: Json = {}
    if hf_class.task in _LABELLED:
        labels = spec.labels or ("LABEL_0",)
        config["id2label"] = dict(enumerate(labels))
        config["label2id"] = {label: index for index, label in enumerate(labels)}
    if problem_type := kind_named(spec.kind).problem_type:
        config["problem_type"] = problem_type
    drops = hf_class.task in (*_LABELLED, "MultipleChoice") or hf_class.dropout is not None
    if drops and hf_class.dropout_key:
        config[hf_class.dropout_key] = spec.head.dropout
    ours = {key: value for key, value in dataclasses.asdict(spec).items() if key != "labels"}
    return config | {OUR_KEY: {"version": _VERSION, **ours}}
