"""What a reader must know to read a report's scores, for the terminal and for the page alike."""

from collections.abc import Mapping, Sequence
from typing import Any

from bertjax.errors import plural

Result = Mapping[str, Any]

# The title of each part's column, and what is said of its examples.
SEEN = {
    "trained": ("trained on", "were trained on"),
    "chose": ("dev set", "chose the checkpoint"),
}


def left_out(result: Result) -> Result:
    """Returns the scores of each kind of seen examples that the main scores lack."""
    return {key: result[key] for key in SEEN if result.get(key, {}).get("left_out")}


def on_seen(result: Result) -> list[str]:
    lines, apart = [], left_out(result)
    for key in (key for key in SEEN if key in result):
        fate = "are left out of the main scores" if key in apart else "flatter these scores"
        did, is_one = SEEN[key][1], result[key]["n"] == 1
        if "model" in result:
            did += f" {'by' if key == 'trained' else 'of'} one of the models"
            fate = fate.replace("these", "its")
        if is_one:
            did = did.replace("were", "was")
            fate = fate.replace("are", "is").replace("flatter", "flatters")
        if "groups" in result[key]:
            verb = "was" if key == "trained" else "did"
            did += f", or {'shares' if is_one else 'share'} a group with one that {verb}"
        lines.append(f"{plural(result[key]['n'], 'example')} {did}, and {fate}")
    return lines


def on_task(result: Result) -> list[str]:
    """Says what the scores count."""
    from bertjax.labelled.subjects import find_subject
    from bertjax.tasks.kinds import KINDS, SCHEMAS  # --help must not wait for JAX.

    if "similarity" in result:
        return [f"a pair's prediction is the {result['similarity']} similarity of its vectors"]
    if not any(isinstance(value, float) for value in result.values()):
        return []  # An unlabelled test set has no scores.
    if result["task"] == "retrieval":
        return []
    lines = KINDS[find_subject(result["task"], SCHEMAS).kind].notes(result)
    if "positive" in result:
        own = [
            name for name in ("f1", "precision", "recall", "average_precision") if name in result
        ]
        names = f"{', '.join(own[:-1])} and {own[-1]}"
        lines = [f'the positive class is "{result["positive"]}": {names} are its own', *lines]
    if result["task"] in ("classify", "multilabel") and (rows := result.get("per_class")):
        lost = "roc_auc" not in next(iter(rows.values()))
        lines += ["examples x labels is too large for roc_auc: a --limit would give it"] * lost
    return lines


def on_intervals(result: Result) -> list[str]:
    from bertjax.bootstrap import FEW, FEWEST_UNITS, has_tiny_classes  # --help needs no NumPy.

    if "resampled" not in result:
        return []
    count, unit = result["resampled"]["n"], result["resampled"]["unit"]
    lines = [f"the baseline {result['baseline']}"] if result["baselines"] else []
    if count < FEWEST_UNITS:
        return [*lines, f"an interval needs at least {FEWEST_UNITS} {unit}"]
    if has_tiny_classes(result.get("per_class", {})):
        lines.append(f"most classes have under {FEW} examples, so macro F1 has no interval")
    return lines + [f"the intervals resample {count:,} whole groups"] * (unit == "groups")


def compared(result: Result) -> str:
    """Says what a model's difference from the first is over."""
    nouns = ("query", "queries") if "passages" in result else ("example",)
    return f"the same {plural(result['difference']['n'], *nouns)}"


def on_difference(difference: Result) -> str:
    unclear = [name for name, (low, high) in difference["intervals"].items() if low <= 0 <= high]
    if not difference["intervals"]:
        return "there are too few examples to tell the models apart"
    if not any(difference["scores"].values()):
        return "the scores are equal, and an interval shows what this many examples leave open"
    if not unclear:
        return "no interval holds 0, so luck does not explain these differences"
    names = "every score" if len(unclear) == len(difference["intervals"]) else ", ".join(unclear)
    return f"the interval holds 0, so luck may explain the difference, for {names}"


def figure(name: str, value: float) -> str:
    """A threshold keeps all its digits, since a rounded one would give other labels."""
    return str(value) if name == "threshold" else f"{value:.4f}"


def interval(ends: Sequence[float] | None, form: str = ".4f") -> str:
    return f"{ends[0]:{form}} to {ends[1]:{form}}" if ends else ""
