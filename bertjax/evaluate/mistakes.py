"""The examples that a model got wrong, worst first, as the rows of a table."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from bertjax.labelled.items import Item
from bertjax.measures import Span
from bertjax.tasks.kind import Values
from bertjax.tasks.outcomes import Outcome

Row = dict[str, Any]
_Found = Iterator[tuple[Any, Item, Row]]
"""For each mistake: how bad it is, its example, and its cells."""


class Mistakes(NamedTuple):
    order: str
    """What the rows are, and in what order."""
    texts: tuple[str, ...]
    """The columns that hold the examples' texts."""
    types: dict[str, str | None]
    """Every column, with the name of its Arrow type, or None for text."""
    rows: list[Row]


class _Form(NamedTuple):
    find: Callable[[Outcome], _Found]
    order: str
    types: dict[str, str | None]
    texts: tuple[str, ...] = ("text", "pair")


def mistakes_of(outcome: Outcome) -> Mistakes:
    form, items = _FORMS[outcome.form], outcome.items
    count = max(len(item.texts) for item in items)
    texts = form.texts[:count] if count > 1 or outcome.form != "lm" else ("text",)
    known = [
        "place",
        *["id"] * (outcome.form != "search"),
        *["group"] * any(item.group for item in items),
    ]
    rows = [
        {name: getattr(item, name) for name in known}
        | dict(zip(texts, item.texts, strict=False))
        | cells
        for _, item, cells in sorted(form.find(outcome), key=lambda one: one[0], reverse=True)
    ]
    return Mistakes(form.order, texts, dict.fromkeys([*known, *texts]) | form.types, rows)


def _pairs(outcome: Outcome) -> Iterator[tuple[Item, Values]]:
    return zip(outcome.items, outcome.predictions, strict=True)


def _probability(prediction: Values, ids: dict[str, int], label: str) -> float | None:
    """A label that the model lacks has the probability 0."""
    if (each := prediction.get("probabilities")) is None:
        return None
    return float(each[label if isinstance(each, dict) else ids[label]]) if label in ids else 0.0


def _ids(outcome: Outcome) -> dict[str, int]:
    return {label: at for at, label in enumerate(outcome.labels)}


def _classes(outcome: Outcome) -> _Found:
    ids = _ids(outcome)
    for item, one in _pairs(outcome):
        if one["label"] != item.label:
            cells = {"true": item.label, "predicted": one["label"]}
            true = _probability(one, ids, item.label)
            chances = {"confidence": one["probability"], "true_probability": true}
            yield one["probability"], item, cells | chances


def _label_sets(outcome: Outcome) -> _Found:
    ids = _ids(outcome)
    for item, one in _pairs(outcome):
        missed = [label for label in item.label if label not in one["labels"]]
        extra = [label for label in one["labels"] if label not in item.label]
        if missed or extra:
            chances = {label: _probability(one, ids, label) for label in missed + extra}
            sure = [p if x in extra else 1 - p for x, p in chances.items() if p is not None]
            cells = {"true": list(item.label), "predicted": one["labels"], "missed": missed}
            cells |= {"extra": extra, "confidence": max(sure, default=None)}
            yield (max(sure, default=0), len(chances)), item, cells


def _choices(outcome: Outcome) -> _Found:
    for item, one in _pairs(outcome):
        if one["label"] != item.label:
            cells = {"true": item.choices[item.label], "predicted": one["choice"]}
            true = one["probabilities"][item.label]
            chances = {"confidence": one["probability"], "true_probability": true}
            yield one["probability"], item, cells | chances


def _numbers(outcome: Outcome) -> _Found:
    for item, one in _pairs(outcome):
        if off := one["label"] - item.label:
            yield abs(off), item, {"true": item.label, "predicted": one["label"], "off_by": off}


def _similarities(outcome: Outcome) -> _Found:
    """A similarity has another scale than the labels, so their ranks are compared."""
    from scipy.stats import rankdata

    true_N = rankdata([item.label for item in outcome.items])
    given_N = rankdata([one["label"] for one in outcome.predictions])
    for (item, one), off in zip(_pairs(outcome), (given_N - true_N).tolist(), strict=True):
        if off:
            cells = {"true": item.label, "predicted": one["label"], "ranks_off": off}
            yield abs(off), item, cells


def _tags(outcome: Outcome) -> _Found:
    def shown(text: str, spans: Iterable[Span]) -> list[str]:
        return [f"{text[a:b]} [{kind}]" for kind, a, b in sorted(spans, key=lambda x: x[1:])]

    for item, one in _pairs(outcome):
        missed, extra = {*one["true"]} - {*one["found"]}, {*one["found"]} - {*one["true"]}
        if missed or extra:
            wrong = (e for e in one["entities"] if (e["label"], e["start"], e["end"]) in extra)
            sure = max((entity["probability"] for entity in wrong), default=None)
            cells: Row = {"missed": shown(item.texts[0], missed)}
            cells |= {"extra": shown(item.texts[0], extra), "confidence": sure}
            yield (len(missed) + len(extra), sure or 0), item, cells


def _answers(outcome: Outcome) -> _Found:
    for item, one in _pairs(outcome):
        if not one["exact_match"]:
            true = list(dict.fromkeys(answer.text for answer in item.label))
            cells = {"true": true, "predicted": one["answer"], "f1": one["f1"]}
            yield (-one["f1"], one["probability"]), item, cells | {"confidence": one["probability"]}


def _searches(outcome: Outcome) -> _Found:
    for item, one in _pairs(outcome):
        if (rank := one["rank"]) != 1:
            cells = {"relevant": one["relevant"], "found_first": one["found"], "rank": rank}
            yield rank or np.inf, item, cells


def _texts(outcome: Outcome) -> _Found:
    for item, one in _pairs(outcome):
        if one["tokens"]:
            loss = -one["logprob"] / one["tokens"]
            yield loss, item, {"loss": loss, "tokens": one["tokens"]}


def _completions(outcome: Outcome) -> _Found:
    for item, one in _pairs(outcome):
        if not one["scores"].get("exact_match"):
            *_, score = one["scores"].values()
            yield -score, item, {"generated": one["text"], "score": score}


def _types(texts: str, floats: str = "", whole: Sequence[str] = ()) -> dict[str, str | None]:
    numbers = dict.fromkeys(floats.split(), "float64") | dict.fromkeys(whole, "int64")
    return {**dict.fromkeys(texts.split()), **numbers}


_CONFIDENT = "the most confident first"
_ONE_OF_SEVERAL = _types("true predicted", "confidence true_probability")
_FORMS = {
    "classify": _Form(_classes, f"examples with a wrong class, {_CONFIDENT}", _ONE_OF_SEVERAL),
    "multilabel": _Form(
        _label_sets,
        f"examples with a missed or an extra label, {_CONFIDENT}",
        _types("true predicted missed extra", "confidence"),
    ),
    "choice": _Form(
        _choices,
        f"examples with a wrong choice, {_CONFIDENT}",
        _ONE_OF_SEVERAL,
        ("context", "question"),
    ),
    "regress": _Form(
        _numbers, "examples, the largest error first", _types("", "true predicted off_by")
    ),
    "similarity": _Form(
        _similarities,
        "pairs, by how far the rank of their similarity is from that of their score",
        _types("", "true predicted ranks_off"),
    ),
    "tag": _Form(
        _tags,
        "texts with a missed or an extra tag, those with the most first",
        _types("missed extra", "confidence"),
    ),
    "span": _Form(
        _answers,
        f"questions without an exact match, by their F1 and then {_CONFIDENT}",
        _types("true predicted", "f1 confidence"),
        ("question", "context"),
    ),
    "search": _Form(
        _searches,
        "queries whose first passage is not relevant, by the rank of the first that is (empty if "
        "none of those found is)",
        _types("relevant found_first", whole=["rank"]),
        ("query",),
    ),
    "completion": _Form(
        _completions,
        "completions without an exact match, the lowest ROUGE first",
        _types("generated", "score"),
        ("prompt", "completion"),
    ),
    "lm": _Form(
        _texts,
        "texts, the highest loss per token first",
        _types("", "loss", ["tokens"]),
        ("prompt", "completion"),
    ),
}
