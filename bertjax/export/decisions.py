"""Folds a classifier's calibration into its head, and says what an export leaves to its user."""

import dataclasses

import numpy as np

from bertjax.config import TaskSpec
from bertjax.tasks.decisions import positive_of
from bertjax.tasks.task import Params


def folded(params: Params, spec: TaskSpec) -> tuple[Params, TaskSpec]:
    """Returns weights whose logits are calibrated, and a spec with what is left to apply: the
    thresholds, and the shifts if the head has no bias to hold them."""
    if not spec.temperatures:
        return params, spec
    temperatures, shifts = np.array(spec.temperatures), np.array(spec.shifts or 0.0)
    dense, left = dict(params["heads"]["classifier"]["dense"]), ()
    dense["kernel"] = dense["kernel"] / temperatures.astype(np.float32)
    if "bias" in dense:
        # A pair that is read in both orders has the sum of two logits.
        bias = dense["bias"] - (shifts / (1 + spec.both_orders)).astype(np.float32)
        dense["bias"] = bias / temperatures.astype(np.float32)
    elif spec.shifts:
        left = tuple((shifts / temperatures).tolist())
    heads = params["heads"] | {"classifier": {"dense": dense}}
    return params | {"heads": heads}, dataclasses.replace(spec, temperatures=(), shifts=left)


def notes(spec: TaskSpec, place: str) -> list[str]:
    """Says how to get bertjax's predictions from a folded head. `place` holds the spec's fields."""
    found = []
    if spec.shifts:
        found.append(
            "The head has no bias, so it cannot undo the class weights. For calibrated "
            f"probabilities, subtract the shifts in {place} from the logits."
        )
    if not spec.thresholds:
        return found
    if positive := positive_of(spec):
        threshold = spec.thresholds[spec.labels.index(positive)]
        rule = f"give {positive!r} where its probability is at least {threshold}"
    elif spec.kind == "multilabel":
        rule = f"give each label whose probability reaches its own of the thresholds in {place}"
    else:
        rule = f"divide the probabilities by the thresholds in {place}, and give the highest"
    return [*found, f"The weights cannot hold a threshold. To get bertjax's labels, {rule}."]
