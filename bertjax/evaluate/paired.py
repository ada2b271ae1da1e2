"""Scores several models in turn, and gives each one's difference from the first."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from bertjax import bootstrap
from bertjax.checkpoints.pretrained import open_pretrained
from bertjax.config import EvaluateConfig, Reading
from bertjax.errors import UserError, plural, some_of
from bertjax.inference.predicting import metrics_of
from bertjax.io.models import locate
from bertjax.labelled.items import Item, label_key, text_key
from bertjax.tasks.outcomes import OUTCOME, Outcome, too_narrow, with_intervals
from bertjax.terminal import quiet

log = logging.getLogger(__name__)


class Judged(NamedTuple):
    """One model on one data set."""

    report: dict[str, Any]
    outcome: Outcome | None


def finished(report: dict[str, Any]) -> Judged:
    """Takes the outcome out of a report, and adds the intervals and baselines that it gives."""
    outcome = report.pop(OUTCOME, None)
    return Judged(with_intervals(report, outcome), outcome)


def each_model(
    config: EvaluateConfig, score: Callable[[EvaluateConfig], list[dict[str, Any]]]
) -> list[Judged]:
    """Returns every model's results in turn. `score` gives the reports of a config's `model`."""
    if not config.other_models:
        return list(map(finished, score(config)))
    names = [config.model, *config.other_models]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise UserError(f"The model {twice[0]} is named twice. Give each one once.")
    for name in names:
        locate(name, weights=False)  # A wrong name shows before any model is run.
    firsts = [finished({"model": config.model} | each) for each in score(config)]
    results = list(firsts)
    # The first model's task stands for all, so a model of another kind is refused.
    config = dataclasses.replace(config, task=config.task or firsts[0].report["task"])
    for name in config.other_models:
        others = tuple(other for other in names if other != name)
        reports = score(dataclasses.replace(config, model=name, other_models=others))
        for first, report in zip(firsts, reports, strict=True):
            second = finished({"model": name} | report)
            second.report.update(_difference(first, second))
            results.append(second)
    return results


def reading_of_others(config: EvaluateConfig, kind: str) -> Reading:
    """Returns the template and columns of the first other model that was fine-tuned for this kind
    of task. A model that was not gets the same prompts, or the difference would be theirs."""
    for name in config.other_models:
        with quiet("bertjax"):  # The model's own turn logs all that.
            spec = open_pretrained(name).spec
        if spec and spec.kind == kind:
            return spec.read_as
    return Reading()


def _difference(first: Judged, second: Judged) -> dict[str, Any]:
    """Returns the key of a report that compares two models on the examples that both have."""
    names = "{} and {}".format(*(each.report["model"] for each in (first, second)))
    before, after = first.outcome, second.outcome
    places = [_places(each.items) if each else {} for each in (before, after)]
    if not (before and after and (shared := [key for key in places[0] if key in places[1]])):
        log.warning(f"{names} were scored on no example in common, so there is no difference.")
        return {}
    if len(shared) < max(map(len, places)):
        log.warning(
            f"{names} read {first.report['data']} differently, so their difference is over only "
            f"the {plural(len(shared), 'example')} that both were scored on."
        )
    items, measures = [], []
    for outcome, own in zip((before, after), places, strict=True):
        items.append([outcome.items[own[key]] for key in shared])
        measures.append(outcome.measure(items[-1], [outcome.predictions[own[k]] for k in shared]))
    if not _same_labels(*items):
        raise UserError(
            f"{names} read different labels from {first.report['data']}. Name one column for both "
            "with --label-column."
        )
    if count := sum(a.texts != b.texts for a, b in zip(*items, strict=True)):
        log.warning(
            f"{names} made different texts of {plural(count, 'row')}, and their difference "
            "includes that. For the same texts, give --text-column or --template."
        )
    groups = [text_key(a.group or b.group) for a, b in zip(*items, strict=True)]
    gains, intervals = bootstrap.differences(measures[0].scorer, measures[1].scorer, groups)
    both = [x for x in metrics_of(second.report) if x in gains and x in first.report]
    alike = [x for x in both if measures[0].basis.get(x) == measures[1].basis.get(x)]
    if unlike := [name for name in both if name not in alike]:
        log.warning(
            f"{names} differ in their positive class, tags or tokens, so these scores are not "
            f"compared: {some_of(unlike)}."
        )
    unsure = too_narrow(second.report)
    return {
        "difference": {
            "from": first.report["model"],
            "n": len(shared),
            "scores": {name: gains[name] for name in alike},
            "intervals": {x: intervals[x] for x in alike if x in intervals and x not in unsure},
        }
    }


def _places(items: Sequence[Item]) -> dict[Hashable, int]:
    """Returns each item's index, by a key that does not depend on the columns that were read."""
    earlier: Counter[Hashable] = Counter()
    places: dict[Hashable, int] = {}
    for at, item in enumerate(items):
        key = item.place, item.id
        places[key, earlier[key]] = at
        earlier[key] += 1
    return places


def _same_labels(first: Sequence[Item], second: Sequence[Item]) -> bool:
    """Two models may have different names for a class, but must put the same examples in it."""

    def key(item: Item) -> Hashable:
        return frozenset(map(label_key, item.label_names)) or item.label

    pairs = {(key(a), key(b)) for a, b in zip(first, second, strict=True)}
    if not any(item.label_names for item in first):
        return all(a == b for a, b in pairs)
    return len(pairs) == len({a for a, _ in pairs}) == len({b for _, b in pairs})
