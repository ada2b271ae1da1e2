"""Formats a fine-tuning run's test scores, and a cross-validation, for the terminal."""

from collections.abc import Mapping
from typing import Any

from bertjax.cli import reports
from bertjax.errors import plural
from bertjax.inference.notes import SEEN, figure
from bertjax.terminal import table

Result = Mapping[str, Any]

# Each is printed if the result has its key.
_NOTES = {"positive": "the positive class is {positive}", "baseline": "the baseline {baseline}"}


def tested(test: Result) -> str:
    """Formats the report of each part of the test set."""
    parts = (reports.report(each) for each in (test, *test.get("others", ())))
    is_fresh = all(test[key]["left_out"] for key in SEEN if key in test)
    return f"The test set{', which chose nothing' * is_fresh}:\n" + "\n\n".join(parts)


def cross_validated(result: Result) -> str:
    """Formats each metric's mean and spread, the folds, and the classes."""
    folds, metric = result["folds"], result["metric"]
    examples = plural(result["n"], "example")
    lines = [f"{result['out']}: {len(folds)} folds of {result['data']}, {examples}"]
    figures = {"mean": result, "standard deviation": result["spread"]}
    figures |= {"baseline": result["baselines"]} if "baselines" in result else {}
    rows = [[name, *(_cell(x.get(name)) for x in figures.values())] for name in result["spread"]]
    lines += table([["", *figures], *rows])
    lines += [f"  {note.format_map(result)}" for key, note in _NOTES.items() if key in result]
    lines.append("  each fold is scored by a model that it neither trained nor helped to choose")
    if apart := sum(fold["trained"]["n"] for fold in folds if "trained" in fold):
        lines.append(f"  the starting model was already trained on {plural(apart, 'example')}")
    columns = {"n": "examples", "best": "best run", "step": "best step"}
    columns |= {metric: metric, "threshold": "threshold"}
    columns = {key: title for key, title in columns.items() if key in folds[0]}
    rows = [[str(n), *(_cell(x.get(key), key) for key in columns)] for n, x in enumerate(folds, 1)]
    lines += ["", *table([["fold", *columns.values()], *rows])]
    if len(classes := result.get("per_class", {})) > reports.LONGEST_TABLE:
        lines.append(f"  --json has the scores of each of the {len(classes):,} labels")
    elif classes:
        names = list(max(classes.values(), key=len))
        rows = [[label, *(_cell(x.get(name)) for name in names)] for label, x in classes.items()]
        lines += ["", *table([["mean", *names], *rows])]
    return "\n".join([*lines, "", f"  {result['predictions']} has a prediction for every example"])


def _cell(value: Any, name: str = "") -> str:
    return figure(name, value) if isinstance(value, float) else "-" if value is None else str(value)
