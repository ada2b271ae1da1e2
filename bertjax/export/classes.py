"""Chooses the class of transformers that computes exactly what a model does, or refuses."""

from collections.abc import Collection
from typing import Any

from bertjax.config import ARCHITECTURE, HeadConfig, ModelConfig, TaskSpec
from bertjax.errors import UserError
from bertjax.families import FAMILIES, family_of
from bertjax.families.family import HfClass
from bertjax.tasks.kinds import kind_named
from bertjax.upgrades import added_fields


def class_for(model: ModelConfig, heads: Collection[str], spec: TaskSpec | None = None) -> HfClass:
    """The first class of the model's family that fits. An error names whatever does not."""
    if spec and spec.own_task:
        raise _no_class(f"It was fine-tuned on a task of your own, {spec.own_task}.")
    tasks: tuple[str | None, ...]
    if spec:
        tasks, purpose = (kind_named(spec.kind).hf_task,), f"a {spec.kind} task"
    elif model.direction == "both":
        tasks, purpose = ("MaskedLM", "Model"), "a bidirectional model"
    else:
        tasks, purpose = ("CausalLM",), "a causal language model"
    family = family_of(model)
    if not (classes := [each for each in family.classes if each.task in tasks]):
        able = [name for name, f in FAMILIES.items() if any(c.task in tasks for c in f.classes)]
        raise _no_class(
            f"Its family, {family.name}, has none for {purpose}.",
            f", or train a model of the family {' or '.join(able)}" if able else "",
        )
    chosen = next((each for each in classes if set(each.heads) <= set(heads)), classes[-1])
    faults = _model_faults(model, chosen) + _head_faults(spec.head if spec else HeadConfig())
    faults = faults or [f"the model has no {h} head" for h in chosen.heads if h not in heads]
    if faults:
        raise _no_class(
            f"The nearest is {chosen.name}, but {'; '.join(faults)}.",
            ", or train one with those settings",
        )
    return chosen


def _model_faults(model: ModelConfig, hf_class: HfClass) -> list[str]:
    """Goes through every field of the architecture, so that a new switch cannot be dropped."""
    family = family_of(model)
    keys = {key.field: key for key in family.keys}
    # A switch that the family does not map must be off: as in runs from before the switch.
    only = added_fields(ModelConfig) | {"family": model.family, **family.fixed}
    if "pooler" in hf_class.heads:  # The pooler reads the first token, which must see the text.
        only["direction"] = "both"
        keys.pop("direction", None)
    faults = []
    for name in ARCHITECTURE:
        value: Any = getattr(model, name)
        if name in keys:
            mapped = keys[name].values
            allowed = list(dict.fromkeys(mapped.values())) if mapped else [value]
        else:
            allowed = [only[name]] if name in only else []
        if name == "feed_forward":
            value = model.feed_forward_size
            allowed = [each or 4 * model.hidden for each in allowed]
        if not allowed:
            faults.append(f"its family, {family.name}, does not map model.{name}")
        elif value not in allowed:
            needed = " or ".join(map(str, allowed))
            faults.append(f"model.{name} is {value}, where it needs {needed}")
    return faults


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
