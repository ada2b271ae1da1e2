"""Cross-validation: a run for each fold, the mean of their scores, and a prediction for each row.

A fold's rows are its run's test set. The run chooses by a part of the other folds' rows.
"""

import collections
import contextlib
import dataclasses
import itertools
import json
import logging
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bertjax.checkpoints import records
from bertjax.config import FinetuneConfig, Predicting, Reading
from bertjax.config.fields import with_values
from bertjax.errors import UserError, plural, some_of
from bertjax.finetune import series
from bertjax.finetune.data import Sets, Splits, divide
from bertjax.finetune.final_scores import evaluate_config, score_test
from bertjax.finetune.resuming import FOLDS, with_earlier_recipe
from bertjax.inference.model import load
from bertjax.inference.predicting import Predictor, metrics_of, with_settings
from bertjax.io import files
from bertjax.labelled.items import Dataset, Item
from bertjax.labelled.seen import Hashes, hashes_of, split_seen
from bertjax.labelled.splitting import assign_folds, fingerprint
from bertjax.labelled.writing import Row, as_row, write_rows
from bertjax.sharding import hosts
from bertjax.tasks.kinds import kind_named, make_task
from bertjax.tasks.labelled import Setting, TaskClass

log = logging.getLogger(__name__)

PREDICTIONS = "predictions.csv"
_FOLD_PREDICTIONS = "predictions.jsonl"
_USUAL_NAMES = Reading(choice_label="from-0")
_OF_THE_RUN = ("step", "last_step", "metric", "lower_is_better", "source", "learned_nothing")
Result = dict[str, Any]


def refuse_settings(config: FinetuneConfig, sets: Sets) -> None:
    """Raises for what a cross-validation cannot use."""
    subject = sets.subject
    if subject.benchmark:
        raise UserError(
            f"{subject.name} has fixed splits, and --folds is for your own files. Leave it out, "
            f"or give --task {subject.kind} and --train FILE."
        )
    if sets.dev:
        raise UserError(
            f"With --folds, each fold holds out a dev set of its own, so {sets.dev[0].name} would "
            "be ignored. Give only --train, perhaps with those rows added, or leave out --folds."
        )
    if sets.test:
        raise UserError(
            f"--folds trains several models and chooses none, so none can be scored on "
            f"{sets.test[0].name}. Leave out --folds or --test."
        )
    if config.stop_at:
        raise UserError(
            "--stop-at pauses one run, and --folds trains several. Leave it out. After Ctrl-C or a "
            "kill, the same command resumes."
        )


def run_folds(
    config: FinetuneConfig,
    own: TaskClass | None,
    sets: Sets,
    earlier: Hashes,
    train: Callable[[FinetuneConfig, Splits], Result],
) -> Result:
    """Trains and scores whatever folds are missing, and returns the means. `earlier` has the
    examples that the starting model was fine-tuned on, and `train` makes one run or sweep."""
    assert config.folds
    folder, whole = files.output_path(config.out, bucket=True), sets.train
    folds = assign_folds(whole, config.folds, sets.subject.schema, config.holdout_by == "balance")
    identity = {"name": whole.name, "n": len(folds)}
    data = {"train": identity | {"fingerprint": files.digest([fingerprint(whole), folds])}}
    hosts.check_alike(data)
    _check_labels(sets, folds, config.folds)
    written = [folder / name for name in (PREDICTIONS, records.RESULTS)]
    files.check_inputs_survive(written, filter(None, [config.train]))
    with hosts.claim_shared_folder(folder, FOLDS.kind, FOLDS.record):
        record = series.open_record(FOLDS, folder, config, own, data)
        results = record["results"]
        runs = [folder / f"fold-{fold + 1}" for fold in range(config.folds)]
        for fold, run in enumerate(runs):
            if run.name in results and hosts.on_leader((run / _FOLD_PREDICTIONS).exists):
                continue
            log.info(f"Fold {fold + 1} of {len(runs)}.")
            splits = divide(config, _sets_of(fold, folds, sets), earlier)
            series.before_run(FOLDS, folder, config, record)
            alike = _like_first_fold(config, sets, folder, results[runs[0].name] if fold else {})
            result = train(with_values(alike, {"out": str(run), "folds": None}), splits)
            results[run.name] = _score_fold(config, own, splits, result, run)
            series.write_record(FOLDS, folder, record)
        each = [{"out": str(run)} | results[run.name] for run in runs]
        result = {"out": str(folder), "task": config.task, "data": whole.name} | summarize(each)
        result |= {"predictions": str(folder / PREDICTIONS), "versions": records.provenance()}
        hosts.on_leader(lambda: _write_predictions(folder, sets, folds, runs))
        hosts.on_leader(lambda: records.write_results(folder, result))
        series.write_record(FOLDS, folder, record | {FOLDS.outcome: metrics_of(result)})
    return result


def _check_labels(sets: Sets, folds: Sequence[int], count: int) -> None:
    """A fold that lacks one of two classes has no F1 or MCC, and a 0 would lower the means."""
    labels, pairs = sets.train.labels, zip(sets.train.items, folds, strict=True)
    present = {(name, fold) for item, fold in pairs for name in item.label_names}
    spread = collections.Counter(name for name, _ in present)
    if not (rare := [name for name in labels if spread[name] < count]):
        return
    lack = f"Some of the {count} folds have no example of {some_of(rare)}"
    remedy = "Give fewer --folds, or more examples."
    if sets.subject.kind == "classify" and len(labels) == 2:
        raise UserError(f"{lack}, so they cannot be scored. {remedy}")
    log.warning(f"{lack}. A label's own scores are from the folds that have it. {remedy}")


def _like_first_fold(
    config: FinetuneConfig, sets: Sets, folder: Path, first: Result
) -> FinetuneConfig:
    """Fixes what each fold would otherwise settle by its own rows, so that no mean mixes two
    recipes, or the F1 of two classes."""
    if sets.subject.kind == "classify" and "positive" in first and config.positive is None:
        config = with_values(config, {"positive": first["positive"]})
    # A sweep sees to one recipe itself, and its runs differ in what it sweeps.
    return config if config.sweep.is_on else with_earlier_recipe(config, folder)


def _sets_of(fold: int, folds: Sequence[int], sets: Sets) -> Sets:
    """Returns a fold as the test set, and the other folds, less any copies of its examples, as the
    training set. Copies are in several folds if they link groups, or differ in small ways."""
    whole, schema = sets.train, sets.subject.schema

    def part(is_held: bool, name: str) -> Dataset:
        items = itertools.compress(whole.items, ((each == fold) == is_held for each in folds))
        return dataclasses.replace(whole, items=list(items), name=f"{whole.name} ({name})")

    held = part(True, f"fold {fold + 1}")
    others = part(False, f"without fold {fold + 1}")
    train, copies = split_seen(others, schema, hashes_of(held, schema))
    if not train.items:
        raise UserError(
            f"Every example of {whole.name} has a copy in fold {fold + 1}, so none is left to "
            "train on. Give more examples that differ."
        )
    if copies.items:
        count = plural(len(copies.items), "example")
        log.info(f"Left out of this fold's training, as copies of its own: {count}.")
    return sets._replace(train=train, test=[held])


def _score_fold(
    config: FinetuneConfig, own: TaskClass | None, splits: Splits, trained: Result, run: Path
) -> Result:
    """Writes the predictions of a fold's examples, and returns their report."""
    report = score_test(config, own, trained["out"], splits.test)
    rows = _predicted(config, own, trained["out"], splits)
    if hosts.is_leader():
        write_rows(run / _FOLD_PREDICTIONS, rows)
    else:
        collections.deque(rows, 0)  # Every host takes part in running the model.
    chosen = {"best": trained["out"].rpartition("/")[2]} if "sweep" in trained else {}
    result = report | chosen | {key: trained[key] for key in _OF_THE_RUN if key in trained}
    return json.loads(files.to_json(result))  # As a resumed run will read it.


def _predicted(
    config: FinetuneConfig, own: TaskClass | None, run: str, splits: Splits
) -> Iterator[Row]:
    """Yields the cells that `predict` would add to each example of the fold, and `seen`."""
    [held], seen = splits.test, splits.seen
    known = np.union1d(seen.ever_trained, seen.chose)
    unseen = set(map(id, split_seen(held, splits.subject.schema, known)[0].items))
    model = load(run, **evaluate_config(config, run).placement, task=own)
    spec = with_settings(model._task_spec(), Predicting(), model.config)
    task = make_task(Setting(spec, model.config, model.tokenizer), own)
    fields = dict(task.fields)
    if not kind_named(spec.kind).has_head:
        fields.pop("targets", None)  # The ids of the text's own tokens.
    for scored in Predictor(model._network, task).read(task, held.items):
        prediction, row = task.predict(*scored), Row()
        for name, kind in fields.items():
            if isinstance(kind, tuple):
                stem = "probability" if name == "probabilities" else name
                row |= {f"{stem}_{label}": prediction.get(name, {}).get(label) for label in kind}
            else:
                row[name] = prediction.get(name)
        yield row | {"seen": id(scored.item) not in unseen}


def _write_predictions(folder: Path, sets: Sets, folds: Sequence[int], runs: list[Path]) -> None:
    """Merges the folds' predictions with their examples, in the order of the training file."""
    items, schema = sets.train.items, sets.subject.schema

    def cells(item: Item, fold: int) -> Row:
        origin = {"place": item.place, "id": item.id, "fold": fold + 1}
        return origin | as_row(item, schema, _USUAL_NAMES)

    own = dict.fromkeys(name for item in items for name in cells(item, 0))
    taken = {*own, "answer"}  # Beside the true answers, a plain "answer" would be ambiguous.

    def predicted(lines: Iterator[bytes]) -> Iterator[Row]:
        for row in map(json.loads, lines):
            yield {f"predicted_{k}" if k in taken else k: x for k, x in row.items()}

    with contextlib.ExitStack() as stack:
        opened = (stack.enter_context((run / _FOLD_PREDICTIONS).open("rb")) for run in runs)
        streams = [predicted(iter(file)) for file in opened]
        firsts = [next(stream) for stream in streams]
        columns = own | dict.fromkeys(name for row in firsts for name in row if name != "seen")
        streams = [itertools.chain([a], b) for a, b in zip(firsts, streams, strict=True)]
        rows = (cells(x, fold) | next(streams[fold]) for x, fold in zip(items, folds, strict=True))
        marked = not all(text.isascii() for x in items for text in x.texts + x.label_names)
        write_rows(folder / PREDICTIONS, rows, [*columns, "seen"], marked)


def summarize(folds: Sequence[Result]) -> Result:
    """Returns the folds' reports under `folds`, with each metric's mean under its own key and its
    sample standard deviation in `spread`. A metric that some fold lacks has neither."""
    scores = _by_metric(folds)
    result: Result = {key: folds[0][key] for key in ("metric", "lower_is_better", "source")}
    result |= {"n": sum(fold["n"] for fold in folds), "finished": True} | _means(scores)
    result["spread"] = {name: statistics.stdev(values) for name, values in scores.items()}
    if baselines := _means(_by_metric([fold.get("baselines", {}) for fold in folds])):
        result["baselines"] = baselines
    for key in ("positive", "baseline"):
        if key in folds[0] and all(fold.get(key) == folds[0][key] for fold in folds):
            result[key] = folds[0][key]
    if per_class := _per_class([fold.get("per_class", {}) for fold in folds]):
        result["per_class"] = per_class
    if all("learned_nothing" in fold for fold in folds):
        result["learned_nothing"] = folds[0]["learned_nothing"]
    return result | {"folds": list(folds)}


def _by_metric(reports: Sequence[Mapping[str, Any]]) -> dict[str, list[float]]:
    each = [metrics_of(report) for report in reports]
    scores = {name: [one.get(name, math.nan) for one in each] for name in each[0]}
    return {name: values for name, values in scores.items() if all(map(math.isfinite, values))}


def _means(scores: Mapping[str, list[float]]) -> dict[str, float]:
    return {name: statistics.fmean(values) for name, values in scores.items()}


def _per_class(tables: Sequence[Mapping[str, Result]]) -> dict[str, Result]:
    """Returns each class's mean scores over the folds that have it, and its whole support."""
    rows = collections.defaultdict(list)
    for label, row in (pair for table in tables for pair in table.items()):
        if row.get("support"):
            rows[label].append(row)
    return {
        label: _means(_by_metric(some)) | {"support": sum(row["support"] for row in some)}
        for label, some in rows.items()
    }
