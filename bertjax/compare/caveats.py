"""Works out which figures of some runs cannot be compared, and why."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any, TypedDict

from bertjax.checkpoints.records import FinetuneRecord, RunRecord, read_results, stored_path
from bertjax.compare.reading import Run
from bertjax.errors import UserError, some_of
from bertjax.io import files
from bertjax.io.models import folds_around
from bertjax.prepare.store import open_store
from bertjax.tokenizer.loading import load_tokenizer
from bertjax.tokenizer.spelled import lost_by
from bertjax.tokenizer.tokenizer import RECORD as TOKENIZER_RECORD
from bertjax.training.entries import split_name

BITS_PER_BYTE = "eval_bits_per_byte"
# For each thing that a figure depends on: what it means if that differs.
_MEANINGS = {
    "objective": "The objectives differ, so these measure different things.",
    "vocabulary": "The vocabularies differ, so figures for each token do not compare.",
    "held-out text": "The held-out data differ. To compare, evaluate the models on one file.",
    "test set": "The test data differ, as those of two folds do.",
    "length": "The lengths differ, and more context alone lowers a loss.",
    "sample": "These are of different samples of the held-out text, so a small gap may be chance. "
    "A higher --evaluation.examples takes all of it.",
    "training text": "The training data differ, and so does how hard they are to predict.",
    "lost text": "A tokenizer that loses text has less to predict, which flatters bits per byte.",
}
_MASKING = ("nsp", "mask_rate", "random_share", "keep_share", "whole_word", "short_share")


class Caveat(TypedDict):
    """A reason why some figures do not mean the same for all the runs."""

    about: str
    """objective, vocabulary, held-out text, test set, length, sample, training text or lost
    text."""
    figures: list[str]
    groups: list[list[str]]
    """The names of the runs that have those figures. Within a group, this reason does not apply."""
    text: str


def find_caveats(runs: Sequence[Run], figures: Sequence[str]) -> list[Caveat]:
    texts = _texts_of_stores(runs)
    facts = {run.name: _facts(run, texts) for run in runs}
    scored = [run for run in runs if BITS_PER_BYTE in run.curves]
    if len({vocabulary_of(run) for run in scored}) > 1:
        for run in scored:
            facts[run.name]["lost text"] = lost_by(load_tokenizer(run.folder / "tokenizer"))

    caveats: list[Caveat] = []
    for about, meaning in _MEANINGS.items():
        affected: list[str] = []
        values: dict[str, Any] = {}
        for figure in figures:
            found = {
                run.name: facts[run.name][about]
                for run in runs
                if about in facts[run.name] and _depends(run, figure, about)
            }
            if len({files.digest(value) for value in found.values()}) > 1:
                affected.append(figure)
                values |= found
        groups: dict[str, list[str]] = {}
        for name in (run.name for run in runs if run.name in values):
            groups.setdefault(files.digest(values[name]), []).append(name)
        if about == "vocabulary" and BITS_PER_BYTE in figures:
            meaning += f" Use {BITS_PER_BYTE}."
        if about == "lost text":
            meaning += "".join(f" That of {name} loses {x}." for name, x in values.items() if x)
        if affected:
            caveats.append(
                Caveat(about=about, figures=affected, groups=[*groups.values()], text=meaning)
            )
    return caveats


def _depends(run: Run, figure: str, about: str) -> bool:
    """Whether the run has this figure, and its meaning depends on that thing."""
    if figure not in run.curves and figure not in run.figures:
        return False
    figure = split_name(figure)[0]
    is_held_out = figure.startswith(("eval_", "half_", "split_half_", "unigram_"))
    is_tested = figure.startswith("test_")
    is_per_byte = figure.endswith("bits_per_byte")
    is_loss = figure.endswith(("loss", "perplexity", "lm_accuracy"))
    if isinstance(run.record, RunRecord):
        is_of_tokens = is_loss and "nsp" not in figure
    else:
        task = run.record.task
        is_mixed = bool(task.lm_weight) and figure in ("loss", "lm_loss")
        is_of_tokens = is_mixed or (is_loss and task.kind == "lm")
    return {
        "objective": is_loss,
        "vocabulary": is_of_tokens,
        "held-out text": is_held_out,
        "test set": is_tested,
        "length": is_of_tokens or is_per_byte,
        "sample": is_held_out,
        "training text": is_loss and not (is_held_out or is_tested),
        "lost text": is_per_byte,
    }[about]


def vocabulary_of(run: Run) -> str:
    """Returns the fingerprint of a run's tokenizer or, if that is gone, a value of its own."""
    path = run.folder / "tokenizer" / TOKENIZER_RECORD
    return files.read_json(path)["fingerprint"] if path.exists() else str(path)


def _facts(run: Run, texts: dict[str, Any]) -> dict[str, Any]:
    facts = {"vocabulary": vocabulary_of(run)}
    if isinstance(run.record, FinetuneRecord):
        return facts | _finetuning_facts(run.record) | {"test set": run.test_set}
    return facts | _pretraining_facts(run, run.record, texts)


def _finetuning_facts(record: FinetuneRecord) -> dict[str, Any]:
    task, own = record.task, [record.task.own_task, record.task_settings or {}]
    return {
        "objective": [task.kind, task.lm_weight, task.class_weights, *own],
        "held-out text": record.data["dev"]["fingerprint"],
        "length": [task.length, task.stride],
        "training text": record.data["train"]["fingerprint"],
    }


def _pretraining_facts(run: Run, record: RunRecord, texts: dict[str, Any]) -> dict[str, Any]:
    def content(fingerprints: list[str]) -> list[Any]:
        return [texts.get(name, name) for name in fingerprints]

    def named(stores: list[dict[str, str]]) -> list[str]:
        return [store["fingerprint"] for store in stores]

    config, step = record.config, run.scored_step or run.end[0]
    objective = config.objective
    is_final = objective.final_after is not None and step > objective.final_after
    length = (is_final and objective.final_length) or objective.length
    masking = [getattr(objective, name) for name in _MASKING if objective.kind == "mlm"]
    own = [record.task, record.task_settings or {}]
    train, given = [*map(named, record.stores["train"])], named(record.stores["evaluation"])
    held_from = train
    if branch := record.branch:  # It keeps the held-out text of its first ancestor.
        train = [source["stores"] for source in branch.sources]
        held_from, given = branch.split["train"], branch.split["evaluation"]
    # Places in a store are counted in tokens, so that split follows the vocabulary.
    split = [config.holdout, config.holdout_by == "position" and vocabulary_of(run)]
    facts: dict[str, Any] = {
        "objective": [objective.kind, config.model.direction, *masking, *own],
        "held-out text": content(given) or [content([*itertools.chain(*held_from)]), split],
        "length": [length, None],
        "training text": [[*map(content, train)], config.data_weights, config.data_exponent],
    }
    if counts := run.curves.get("held_out_examples"):
        is_whole = (count := int(counts.values[-1])) < config.evaluation.examples
        facts["sample"] = is_whole or [count, length, vocabulary_of(run)]
    return facts


def _texts_of_stores(runs: Sequence[Run]) -> dict[str, Any]:
    """Returns, by a store's fingerprint, what text it holds, whichever tokenizer made it. A store
    that is gone is known only by that fingerprint."""
    paths: dict[str, list[Any]] = {}
    for run in runs:
        if isinstance(run.record, RunRecord):
            for group in (*run.record.stores["train"], run.record.stores["evaluation"]):
                for store in group:
                    paths.setdefault(store["fingerprint"], []).append((run.folder, store))
    texts = {}
    for fingerprint, places in paths.items() if len(paths) > 1 else ():
        for folder, entry in places:
            with contextlib.suppress(UserError):
                store = open_store(stored_path(folder, entry))
                if store.fingerprint == fingerprint and store.sources:
                    texts[fingerprint] = sorted(map(_source_key, store.sources))
                    break
    return texts


def _source_key(source: dict[str, Any]) -> str:
    return files.digest(
        [source.get(key) for key in ("sha256", "format", "text_field", "separator")]
    )


def general_notes(runs: Sequence[Run], axis: str) -> list[str]:
    """Returns what else a reader should know of these runs and their picture."""
    notes = []
    for run in runs:
        curve = run.curves.get("eval_loss")
        if isinstance(run.record, RunRecord) and curve and "eval_loss" in run.figures:
            # A parent's losses, and those at another length, are no measure of these.
            objective = run.record.config.objective
            changes = (run.branch_step, objective.final_after or 0)
            own = curve.steps > max(step for step in changes if step < curve.steps[-1])
            steps, values = curve.steps[own], curve.values[own]
            if values[-1] > 1.01 * values.min() > 0:
                notes.append(
                    f"The held-out loss of {run.name} was lowest at step "
                    f"{steps[values.argmin()]:,}: {values.min():.4f}."
                )
            counts = run.curves.get("held_out_examples")
            if (start := curve.at(0)) is not None and counts and not run.branch_step:
                end = objective.final_after or curve.steps[-1]
                alike = curve.steps[(curve.steps <= end) & (counts.values == counts.values[0])]
                if step := int(alike[-1]):
                    notes.append(
                        f"The held-out loss of {run.name} was {start:.4f} before training, and "
                        f"{curve.at(step):.4f} at step {step:,}."
                    )
    for folder in dict.fromkeys(filter(None, (folds_around(run.folder) for run in runs))):
        if (result := read_results(folder)) and (metric := result["metric"]) in result["spread"]:
            notes.append(
                f"Over the {len(result['folds'])} folds of {folder}, test_{metric} has a mean of "
                f"{result[metric]:.4f} and a standard deviation of {result['spread'][metric]:.4f}."
            )
    if old := [run.name for run in runs if run.is_estimated]:
        notes.append(
            f"The tokens and time of {some_of(old)} are estimated from the logged steps, since an "
            "earlier bertjax logged no totals."
        )
    if axis == "tokens" and len({vocabulary_of(run) for run in runs}) > 1:
        notes.append("With different vocabularies, equal tokens are not equal text.")
    return notes
