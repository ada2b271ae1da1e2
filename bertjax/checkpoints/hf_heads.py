"""The task that a fine-tuned Hugging Face model was made for."""

import dataclasses
from typing import Any

from bertjax.config import Kind, ModelConfig, TaskSpec
from bertjax.errors import UserError
from bertjax.presets import from_dict

OUR_KEY = "bertjax_task"
"""Where an export's config.json has what transformers' own keys cannot say."""

_KINDS: dict[str, Kind] = {
    "ForSequenceClassification": "classify",
    "ForTokenClassification": "tag",
    "ForQuestionAnswering": "span",
    "ForMultipleChoice": "choice",
    "DoubleHeadsModel": "choice",
}


def task_spec(config: dict[str, Any], model: ModelConfig) -> TaskSpec | None:
    name = str((config.get("architectures") or [""])[0])
    kind = next((kind for ending, kind in _KINDS.items() if name.endswith(ending)), None)
    if kind is None:
        return None
    if name.startswith("Bert") and model.direction != "both" and kind in ("classify", "choice"):
        raise UserError(f"A {name} with is_decoder is not supported: its [CLS] sees no text.")
    if kind == "choice" and config.get("summary_activation"):
        raise UserError("Models with a summary_activation are not supported.")
    labels = _labels(config) if kind in ("classify", "tag") else ()
    if kind == "classify" and config.get("problem_type") == "multi_label_classification":
        kind = "multilabel"
    elif kind == "classify" and len(labels) == 1:
        kind, labels = "regress", ()
    elif kind == "classify" and config.get("problem_type") == "regression":
        raise UserError(f"Regression to {len(labels)} numbers at once is not supported.")
    ours = from_dict(TaskSpec, config[OUR_KEY]) if OUR_KEY in config else None
    if ours and ours.kind == kind:
        return dataclasses.replace(ours, labels=labels)
    spec = TaskSpec(kind=kind, labels=labels, length=model.max_positions)
    if kind == "span":
        spec = dataclasses.replace(spec, length=min(384, spec.length), stride=128)
    return dataclasses.replace(spec, markers=ours.markers) if ours else spec


def _labels(config: dict[str, Any]) -> tuple[str, ...]:
    count = config.get("num_labels") or config.get("_num_labels") or 2
    names = config.get("id2label") or {str(index): f"LABEL_{index}" for index in range(count)}
    labels = tuple(str(names[str(index)]) for index in range(len(names)) if str(index) in names)
    if len(set(labels)) < len(names):
        raise UserError("id2label in the model's config.json has a gap or a repeated name.")
    return labels
