"""A model's prediction for each example of a data set, kept for intervals, pairing and mistakes."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from bertjax import bootstrap, measures, metrics
from bertjax.labelled.items import MATCH, Item, text_key
from bertjax.measures import Measure
from bertjax.tasks import embed
from bertjax.tasks.kind import Values
from bertjax.tasks.kinds import kind_named
from bertjax.tasks.labelled import LabelledTask
from bertjax.tasks.span import gold_answers

Items = Sequence[Item]
Predictions = Sequence[Values]

OUTCOME = "outcome"
"""The key under which a report carries its Outcome, until `evaluate` returns it."""


@dataclass(frozen=True)
class Outcome:
    form: str
    """What a prediction holds: the name of a kind of task, or similarity, search, completion or
    just scores."""
    items: Items
    predictions: Predictions
    measure: Callable[[Items, Predictions], Measure]
    """Takes all of the items with their predictions, or some of them."""
    labels: tuple[str, ...] = ()
    """The classes of the predictions' probabilities, in order."""

    @property
    def groups(self) -> list[str]:
        return [text_key(item.group) for item in self.items]

    @property
    def noun(self) -> str:
        return "queries" if self.form == "search" else "examples"


def with_intervals(report: Mapping[str, Any], outcome: Outcome | None) -> dict[str, Any]:
    """Returns the report with an interval and a baseline for each of its scores."""
    if outcome is None:
        return dict(report)
    measure = outcome.measure(outcome.items, outcome.predictions)
    found = bootstrap.intervals(measure.scorer, outcome.groups)
    names = [name for name, value in report.items() if isinstance(value, float)]
    unsure = too_narrow(report)
    intervals = {name: found[name] for name in names if name in found and name not in unsure}
    baselines = {name: measure.baselines[name] for name in names if name in measure.baselines}
    return dict(report) | {
        "intervals": intervals | report.get("intervals", {}),
        "resampled": bootstrap.described(outcome.groups, outcome.noun),
        "baselines": baselines | report.get("baselines", {}),
        "baseline": measure.baseline,
    }


def too_narrow(report: Mapping[str, Any]) -> tuple[str, ...]:
    """Returns the scores whose intervals would miss too often: F1's mean over many tiny classes."""
    if not bootstrap.has_tiny_classes(report.get("per_class", {})):
        return ()
    return ("macro_f1", "f1") if "mcc" in report else ("macro_f1",)


def has_outcome(task: LabelledTask) -> bool:
    """Whether a task predicts and scores as its kind does. A user's own may do anything."""
    kind = kind_named(task.setting.spec.kind)
    methods = ("predict", "scores")
    is_usual = all(getattr(type(task), x, None) is getattr(kind.task, x) for x in methods)
    return is_usual and kind.name in _OUTCOMES


def outcome_of(
    task: LabelledTask, items: Items, predictions: Predictions, report: Values
) -> Outcome | None:
    """Returns the outcome of the predictions that gave `report`, unless the scores are a user's."""
    if not has_outcome(task):
        return None
    return _OUTCOMES[task.setting.spec.kind](task, items, predictions, report)


def of_similarities(items: Items, similarities: Sequence[float]) -> Outcome:
    """Returns the outcome of an embedder on scored pairs."""
    measure = functools.partial(_of_labels, measures.correlations)
    return Outcome("similarity", items, [{"label": float(x)} for x in similarities], measure)


def of_search(
    queries: Items,
    rankings: Sequence[Sequence[Any]],
    grades: Sequence[Mapping[Any, float]],
    passages: Mapping[Any, str],
    at: Collection[int],
    skips_itself: bool = False,
) -> Outcome:
    """Returns the outcome of a search. `passages` has each id's text. With `skips_itself`, a
    passage with its query's id is ranked only if it was judged."""
    scores = metrics.query_scores(rankings, grades, at)

    def prediction(number: int) -> Values:
        id, ranking, judged = queries[number].id, rankings[number], grades[number]
        size = len(passages) - (skips_itself and id in passages and id not in judged)
        wanted = max(judged, key=judged.__getitem__)
        ranks = (rank for rank, each in enumerate(ranking[: max(at)], 1) if judged.get(each, 0) > 0)
        return {
            "scores": {name: values[number] for name, values in scores.items()},
            "chance": measures.random_search(judged, passages, size, at),
            "relevant": passages.get(wanted, f"(no passage has the id {wanted})"),
            "found": passages[ranking[0]] if ranking else "",
            "rank": next(ranks, None),
        }

    def measure(_: Items, some: Predictions) -> Measure:
        return measures.search([each["scores"] for each in some], [each["chance"] for each in some])

    return Outcome("search", queries, list(map(prediction, range(len(queries)))), measure)


def of_scores(
    items: Items,
    scores: Mapping[str, Sequence[float]],
    baselines: Mapping[str, float],
    baseline: str,
) -> dict[str, Any]:
    """Returns the means of scores from 0 to 1 that each example has, with their OUTCOME."""

    def measure(_: Items, some: Predictions) -> Measure:
        values = {name: [each[name] for each in some] for name in scores}
        return Measure(bootstrap.means(values), dict(baselines), baseline)

    each = [dict(zip(scores, row, strict=True)) for row in zip(*scores.values(), strict=True)]
    means = {name: fmean(values) for name, values in scores.items()}
    return means | {OUTCOME: Outcome("scores", items, each, measure)}


def with_completions(
    outcome: Outcome,
    texts: Sequence[str],
    scores: Mapping[str, Sequence[float]],
    baselines: dict[str, float],
    baseline: str,
) -> Outcome:
    """Adds each prompt's generated text to a language model's outcome, with its `scores` from 0 to
    1. The last of those orders the mistakes."""

    def measure(items: Items, some: Predictions) -> Measure:
        values = {name: [each["scores"][name] for each in some] for name in scores}
        own = Measure(bootstrap.means(values), baselines, baseline)
        return measures.joined(outcome.measure(items, some), own)

    predictions = [
        {**each, "text": text, "scores": {name: float(x[at]) for name, x in scores.items()}}
        for at, (each, text) in enumerate(zip(outcome.predictions, texts, strict=True))
    ]
    return Outcome("completion", outcome.items, predictions, measure)


def _of_labels(
    measure: Callable[[list[Any], list[Any]], Measure], items: Items, some: Predictions
) -> Measure:
    return measure([item.label for item in items], [each["label"] for each in some])


def _plain(measure: Callable[[list[Any], list[Any]], Measure]) -> Callable[..., Outcome]:
    """For a kind whose measure takes the true labels and the predicted ones."""

    def outcome(task: LabelledTask, items: Items, predictions: Predictions, _: Values) -> Outcome:
        spec, of_some = task.setting.spec, functools.partial(_of_labels, measure)
        return Outcome(spec.kind, items, predictions, of_some, spec.labels)

    return outcome


def _classes(task: LabelledTask, items: Items, predictions: Predictions, report: Values) -> Outcome:
    setting, positive = task.setting, report.get("positive")

    def measure(items: Items, some: Predictions) -> Measure:
        merits_N = None
        if positive in setting.label_ids and (all_NC := metrics.probabilities_of(some)) is not None:
            merits_N = all_NC[:, setting.label_ids[positive]]
        gold, predicted = [(item.label,) for item in items], [(each["label"],) for each in some]
        found = measures.classes(gold, predicted, positive, merits_N)
        if not setting.ranked or merits_N is None:
            return found
        questions, right = [x.texts[0] for x in items], [x.label == positive for x in items]
        return measures.joined(found, measures.candidates(questions, right, merits_N.tolist()))

    if setting.ranked:
        items = [replace(item, group=item.texts[0]) for item in items]
    return Outcome("classify", items, predictions, measure, setting.spec.labels)


def _label_sets(task: LabelledTask, items: Items, predictions: Predictions, _: Values) -> Outcome:
    labels = task.setting.spec.labels

    def measure(items: Items, some: Predictions) -> Measure:
        gold, predicted = [item.label for item in items], [each["labels"] for each in some]
        return measures.label_sets(gold, predicted, labels, metrics.probabilities_of(some))

    return Outcome("multilabel", items, predictions, measure, labels)


def _tags(task: Any, items: Items, predictions: Predictions, report: Values) -> Outcome:
    """A prediction gains the `true` and the `found` spans of characters."""
    over = report["f1_over"]

    def measure(items: Items, some: Predictions) -> Measure:
        tags = [item.label for item in items], [each["tags"] for each in some]
        if over == "words":
            return measures.classes(*tags)
        found = measures.entities([each["true"] for each in some], [each["found"] for each in some])
        return found if over == "spans" else measures.joined(found, measures.words(*tags))

    pairs = zip(items, predictions, strict=True)
    spanned = [{**each, **task.spans(item, each, over)} for item, each in pairs]
    return Outcome("tag", items, spanned, measure)


def _answers(task: LabelledTask, items: Items, predictions: Predictions, _: Values) -> Outcome:
    """A prediction gains its `exact_match` and `f1`."""
    rule = task.setting.answer_rule
    # One question without an answer changes the rule for all, and so for any part of them.
    rule = "squad2" if rule == "squad" and not all(item.label for item in items) else rule

    def measure(items: Items, some: Predictions) -> Measure:
        given, contexts = [each["answer"] for each in some], [item.texts[1] for item in items]
        return measures.answers(gold_answers(items), given, contexts, rule)

    scores = metrics.question_scores(gold_answers(items), [x["answer"] for x in predictions], rule)
    pairs = zip(predictions, scores, strict=True)
    scored = [{**each, "exact_match": exact, "f1": f1} for each, (exact, f1) in pairs]
    return Outcome("span", items, scored, measure)


def _vectors(task: LabelledTask, items: Items, predictions: Predictions, _: Values) -> Outcome:
    if items[0].label is not MATCH:
        return of_similarities(items, [each["cosine"] for each in predictions])
    found = embed.search(items, embed.unit_vectors(predictions))
    return of_search(*found, at=(embed.RANKED,), skips_itself=True)


def _texts(task: Any, items: Items, predictions: Predictions, report: Values) -> Outcome:
    unigram_loss = report["unigrams"]["loss"]

    def measure(items: Items, some: Predictions) -> Measure:
        nats, tokens = [-each["logprob"] for each in some], [each["tokens"] for each in some]
        sizes = list(map(task._scored_bytes, items))
        return measures.likelihood(nats, tokens, sizes, unigram_loss)

    return Outcome("lm", items, predictions, measure)


_OUTCOMES: dict[str, Callable[..., Outcome]] = {
    "classify": _classes,
    "multilabel": _label_sets,
    "regress": _plain(measures.numbers),
    "choice": _plain(measures.choices),
    "tag": _tags,
    "span": _answers,
    "embed": _vectors,
    "lm": _texts,
}
