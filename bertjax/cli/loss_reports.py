"""Formats the losses of a mixture's sources, a run's gain, and a BERT's masked loss."""

from collections.abc import Mapping
from typing import Any

from bertjax.errors import plural
from bertjax.inference import notes
from bertjax.terminal import table
from bertjax.training.entries import by_part, split_name

Result = Mapping[str, Any]


def parts_and_gain(result: Result) -> list[str]:
    """Returns the last lines of pretraining's report."""
    lines, parts = [], by_part(dict(result))
    if parts:
        titles = {"epochs": "epochs", "eval_loss": "held-out loss", "held_out_examples": "examples"}
        shown = [name for name in titles if any(name in part for part in parts.values())]
        body = ([name, *(_cell(part.get(x)) for x in shown)] for name, part in parts.items())
        lines += ["", *table([["", *(titles[name] for name in shown)], *body])]
    if gain := result.get("gain"):
        before = result["before_training"]
        head = ["held-out loss", "step 0", f"step {result['gain_step']:,}", "gain"]
        rows = [
            [_title(name), *map(_cell, (before[name], before[name] - fall)), f"{fall:+.3f}"]
            for name, fall in gain.items()
            if _is_shown(name, gain)
        ]
        lines += ["", *table([head, *rows])]
        if result["gain_step"] != result.get("best_step", result["step"]):
            lines.append("  Later steps were scored on other examples, which do not compare.")
    return lines


def _is_shown(name: str, gain: Result) -> bool:
    """Leaves out a term that is the whole loss, and the terms of a part."""
    figure, part = split_name(name)
    return figure == "eval_loss" or (part is None and gain[name] != gain["eval_loss"])


def _title(name: str) -> str:
    figure, part = split_name(name)
    titles = {"eval_loss": "overall", "eval_mask_loss": "at [MASK]"}
    titles |= {"eval_mlm_loss": "MLM", "eval_nsp_loss": "NSP"}
    return part or titles.get(figure, figure.removeprefix("eval_"))


def _cell(value: float | None) -> str:
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.3f}"


def masked(result: Result, scores: list[str]) -> list[str]:
    """Formats what `evaluate --task mlm` gives, round the table of its scores."""
    sequences = f"{plural(result['n'], 'sequence')} of up to {result['length']:,} tokens"
    head = f"{result['data']}: {plural(result['targets'], 'masked token')} in {sequences}"
    lines = [f"the loss is in nats, and compares with any other on the masks {result['masks']}"]
    lines += notes.on_intervals(result)
    if result["tokens"] < result["corpus_tokens"]:
        lines.append("{tokens:,} of the corpus's {corpus_tokens:,} tokens count".format(**result))
    training = f"the training text of {' or '.join(result['exposure']['searched'])}"
    if trained := result.get("trained"):
        fate = "left out" if trained["left_out"] else "flattering these scores"
        lines.append(f"in {training}, and {fate}: {plural(trained['n'], 'sequence')}")
    elif result["exposure"]["searched"]:
        lines.append(f"no sequence was found in {training}")
    if "unseen" in result:
        other = "the other {n:,}: loss {loss:.4f}, accuracy {accuracy:.4f}"
        lines.append(other.format(**result["unseen"]))
    return [head, *scores, *(f"  {x}" for x in (*lines, *result["exposure"]["unknown"]))]
