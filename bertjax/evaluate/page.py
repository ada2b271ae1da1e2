"""The page of --report: one HTML file, with no script, that loads nothing."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from bertjax import metrics
from bertjax.errors import plural
from bertjax.evaluate import charts
from bertjax.evaluate.markup import Markup, tag
from bertjax.evaluate.mistakes import Mistakes
from bertjax.evaluate.paired import Judged
from bertjax.inference import notes
from bertjax.inference.notes import Result
from bertjax.inference.predicting import metrics_of
from bertjax.tasks.outcomes import Outcome

SHOWN_MISTAKES = 50
_SHOWN_PAIRS, _SHOWN_CLASSES, _SHOWN_NAMES = 15, 200, 6
_LARGEST_TABLE = 16
"""A confusion matrix with more classes is drawn without its numbers."""
_OPEN_TEXT, _LONGEST_TEXT = 300, 5000
_PROSE = ("relevant", "found_first", "generated")

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    "<meta http-equiv=Content-Security-Policy"
    " content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)
_STYLE = Markup("""
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2127; background: #fff;
  max-width: 1100px; margin: 0 auto; padding: 24px; }
h1, h2, p, li { overflow-wrap: anywhere; }
h1 { font-size: 24px; margin: 0 0 4px; }
section + section { border-top: 3px solid #1c2127; margin-top: 48px; padding-top: 24px; }
h2 { font-size: 18px; margin: 32px 0 8px; }
p, ul { margin: 8px 0; }
ul { padding-left: 20px; }
.quiet, figcaption, footer { color: #59636e; font-size: 13px; }
footer { margin-top: 40px; }
.scroll { overflow-x: auto; }
.scroll + .scroll, ul + .scroll { margin-top: 16px; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 4px 12px; text-align: left; vertical-align: top;
  border-bottom: 1px solid #e1e5ea; }
th { font-weight: 600; vertical-align: bottom; border-bottom-color: #8b949e; }
.number { text-align: right; }
td.number { white-space: nowrap; }
.name { display: inline-block; width: max-content; max-width: 16em; overflow-wrap: anywhere; }
.prose { min-width: 16em; white-space: pre-wrap; overflow-wrap: anywhere; }
.mistakes { width: 100%; font-size: 14px; }
.mistakes .name { max-width: 11em; }
.matrix td { border: 1px solid #e1e5ea; font-size: inherit; vertical-align: middle; }
.matrix th { border: 0; }
.matrix thead th { text-align: center; }
.matrix.tall thead .name { writing-mode: vertical-lr; width: auto; height: max-content;
  max-height: 12em; text-align: right; }
summary { cursor: pointer; list-style: none; }
summary::after { content: " … more"; color: #0072b2; }
details[open] summary { font-size: 0; }
details[open] summary::after { content: "less"; font-size: 14px; }
.row { display: flex; flex-wrap: wrap; gap: 16px 40px; align-items: flex-start; }
.row > * { max-width: 100%; }
figure { margin: 0; width: 440px; }
.plot, .map { display: block; width: 100%; }
figure.wide { width: 620px; }
svg text { font-size: 12px; fill: #39424c; }
.map text { font-size: 14px; }
.frame { fill: none; stroke: #8b949e; }
.grid { stroke: #eceff2; }
.guide { stroke: #59636e; stroke-dasharray: 4 4; }
.curve { fill: none; stroke-width: 2; stroke-linejoin: round; }
.dot { stroke: #fff; stroke-width: 1.5; }
.spark { display: block; width: 60px; height: 22px; background: #eceff2; }
.key { display: inline-block; margin-right: 12px; overflow-wrap: anywhere; }
""")


def page(model: str, results: Sequence[Judged], mistakes: Sequence[Mistakes | None]) -> str:
    """Returns the page, with a section for each model and data set."""
    reports = [each.report for each in results]
    sections = [_comparison(reports)] if any("difference" in each for each in reports) else []
    for (report, outcome), own in zip(results, mistakes, strict=True):
        sections.append(_section(report.get("model", model), report, outcome, own))
    made_by = "bertjax {bertjax}, JAX {jax}".format(**reports[0]["versions"])
    head = tag(
        "head", _HEAD, tag("title", f"{model} on {reports[0]['data']}"), tag("style", _STYLE)
    )
    return "<!DOCTYPE html>\n" + tag("html", head, tag("body", sections, tag("footer", made_by)))


def _comparison(reports: Sequence[Result]) -> Markup:
    parts = [tag("h1", "Comparison")]
    for report in (each for each in reports if "difference" in each):
        found = report["difference"]
        first = next(
            x for x in reports if (x["model"], x["data"]) == (found["from"], report["data"])
        )
        ends = found["intervals"]
        rows = [
            [x, first[x], report[x], _Figure(f"{gain:+,.4f}"), _interval(ends.get(x), "+,.4f")]
            for x, gain in found["scores"].items()
        ]
        same = f"{notes.compared(report)} of {report['data']}"
        parts += [
            tag("h2", tag("bdi", report["model"]), " minus ", tag("bdi", found["from"])),
            _table(["", found["from"], report["model"], "difference", "95% interval"], rows),
            _notes([f"the difference is on {same}", notes.on_difference(found)]),
        ]
    return tag("section", parts)


def _section(
    model: str, report: Result, outcome: Outcome | None, mistakes: Mistakes | None
) -> Markup:
    are_queries = "passages" in report and "queries" not in report
    count = plural(report["n"], *(("query", "queries") if are_queries else ("example",)))
    about, source = [report["task"], count], report.get("source") or {}
    if revision := source.get("revision"):
        about.append(f"{'step' if source['kind'] == 'run' else 'revision'} {revision}")
    parts = [
        tag("h1", tag("bdi", model), " on ", tag("bdi", report["data"])),
        tag("p", " · ".join(about), class_="quiet"),
        tag("h2", "Scores"),
        *_scores(report),
    ]
    if outcome and mistakes:
        curves = _curves(report, outcome)
        figures = [*_ranking(report, outcome, curves), *_calibration(report, outcome)]
        if figures := figures + _scatter(outcome):
            parts += [tag("h2", "Charts"), tag("div", figures, class_="row")]
        last = [_by_class(report, curves), _mistakes(mistakes)]
        is_long = len(report.get("per_class", ())) > _LARGEST_TABLE  # It would bury the mistakes.
        parts += itertools.chain(_confusion(report), *(last[::-1] if is_long else last))
    return tag("section", parts)


def _scores(report: Result) -> list[Markup]:
    intervals, apart = report.get("intervals", {}), notes.left_out(report)
    columns = {
        "score": metrics_of(report),
        "95% interval": {name: _interval(ends) for name, ends in intervals.items()},
        "baseline": report.get("baselines", {}),
        "before reranking": report.get("before_reranking", {}),
        **{notes.SEEN[key][0]: metrics_of(scores) for key, scores in apart.items()},
    }
    columns = {title: each for title, each in columns.items() if each}
    names = dict.fromkeys(name for each in columns.values() for name in each)
    rows = [[name, *(each.get(name) for each in columns.values())] for name in names]
    lines = notes.on_seen(report) + notes.on_task(report) + notes.on_intervals(report)
    lines += [f"the threshold is {report['threshold']}"] if "threshold" in report else []
    lines += [f"examples that were cut to fit: {report['cut']:,}"] if report.get("cut") else []
    subsets = {name: report[name] for name in ("has_answer", "no_answer") if name in report}
    subsets |= report.get("parts", {})
    by_part = [[name, *row.values()] for name, row in subsets.items()]
    more = [_table(["", *next(iter(subsets.values()))], by_part)] if subsets else []
    return [_table(["", *columns], rows), _notes(lines), *more]


def _curves(report: Result, outcome: Outcome) -> dict[str, charts.Curve]:
    """Returns the curve of precision and recall of each label that has a row in the page."""
    if (probabilities_NC := _probabilities(outcome)) is None:
        return {}
    shown, gold = {*_shown_classes(report)}, [item.label_names for item in outcome.items]
    return {
        name: charts.curve(name, *pair, _in_use(report["per_class"][name]))
        for name, pair in metrics.true_and_merits(gold, outcome.labels, probabilities_NC)
        if name in shown
    }


def _probabilities(outcome: Outcome) -> np.ndarray | None:
    has_labels = outcome.form in ("classify", "multilabel")
    return metrics.probabilities_of(outcome.predictions) if has_labels else None


def _in_use(scores: Result) -> tuple[float, float] | None:
    return (scores["recall"], scores["precision"]) if scores["recall"] else None


def _ranking(report: Result, outcome: Outcome, curves: dict[str, charts.Curve]) -> list[Markup]:
    rows, chance = report.get("per_class", {}), None
    caption = "Precision and recall at every threshold. A dot marks the model's own decisions."
    if positive := report.get("positive"):
        curves = {name: one for name, one in curves.items() if name == positive}
        chance = rows[positive]["support"] / len(outcome.items)
        caption += " The dashed line is chance."
    if not curves:
        return []
    names = list(curves)
    if len(names) > len(charts.COLOURS):
        names.sort(key=lambda name: -rows[name]["average_precision"])
        names = [names[round(at * (len(names) - 1) / 4)] for at in range(5)]
        caption += " These are the best class, the quartiles and the worst, by average precision."
    keys = [
        tag("span", tag("b", "━ ", style=f"color: {colour}"), tag("bdi", name), class_="key")
        for name, colour in zip(names, charts.COLOURS, strict=False)
    ]
    chart = charts.precision_recall([curves[name] for name in names], chance)
    return [tag("figure", chart, tag("figcaption", tag("div", keys), caption))]


def _calibration(report: Result, outcome: Outcome) -> list[Markup]:
    pairs = list(zip(outcome.items, outcome.predictions, strict=True))
    titles, probabilities_NC = ("probability of the prediction", "share that is right"), None
    chances: Any = []
    if outcome.form == "multilabel" or "positive" in report:
        probabilities_NC = _probabilities(outcome)
    if probabilities_NC is not None:
        names = [report["positive"]] if "positive" in report else outcome.labels
        chances = probabilities_NC[:, [outcome.labels.index(name) for name in names]].ravel()
        gold = ({*item.label_names} for item in outcome.items)
        happened = [name in own for own in gold for name in names]
        whose = "the positive class" if "positive" in report else "a label"
        titles = f"probability of {whose}", "share that has it"
    elif outcome.form in ("classify", "choice", "span"):
        chances = [one["probability"] for _, one in pairs]
        happened = [one.get("exact_match", one.get("label") == item.label) for item, one in pairs]
    elif outcome.form == "tag":
        found = [(entity, one) for _, one in pairs for entity in one["entities"]]
        chances = [entity["probability"] for entity, _ in found]
        happened = [(e["label"], e["start"], e["end"]) in one["true"] for e, one in found]
    if not len(chances):
        return []
    bins = charts.calibration_bins(chances, happened)
    said, seen = float(np.mean(chances)), float(np.mean(happened))
    caption = (
        "Calibration: probabilities that mean what they say lie on the dashed line. A larger dot "
        f"holds more predictions. The mean probability is {said:.3f}, for a share of {seen:.3f}."
    )
    return [tag("figure", charts.calibration(bins, *titles), tag("figcaption", caption))]


def _scatter(outcome: Outcome) -> list[Markup]:
    if outcome.form not in ("regress", "similarity"):
        return []
    true, given = [x.label for x in outcome.items], [x["label"] for x in outcome.predictions]
    one_scale = outcome.form == "regress"
    chart = charts.scatter(true, given, "prediction" if one_scale else "similarity", one_scale)
    caption = "A dot for each example, or for an even sample of a large set."
    return [tag("figure", chart, tag("figcaption", caption))]


def _confusion(report: Result) -> list[Markup]:
    if not (matrix := report.get("confusion")):
        return []
    labels, counts, parts = matrix.get("labels", ()), matrix.get("counts", ()), []
    if 0 < len(labels) <= _LARGEST_TABLE:
        return [tag("h2", "Confusion matrix"), _matrix(labels, counts)]
    if labels:
        caption = (
            "The numbers are those of the last table. Blue is right, orange is wrong, "
            "and darker is a larger share of the true class. Point at a cell for its count."
        )
        chart = charts.heat_map(labels, counts)
        parts.append(tag("figure", chart, tag("figcaption", caption), class_="wide"))
    pairs = matrix.get("pairs") or [
        [labels[a], labels[b], counts[a][b]] for a, b in np.argwhere(counts).tolist()
    ]
    wrong = sorted((pair for pair in pairs if pair[0] != pair[1]), key=lambda pair: -pair[2])
    if wrong:
        table = _table(["true", "predicted", "count"], wrong[:_SHOWN_PAIRS], "mistakes")
        parts.append(tag("div", tag("p", "The commonest confusions", class_="quiet"), table))
    return [tag("h2", "Confusion matrix"), tag("div", parts, class_="row")]


def _matrix(labels: Sequence[str], counts: Sequence[Sequence[int]]) -> Markup:
    def cell(count: int, total: int, is_right: bool) -> Markup:
        alpha = round(24 + 120 * count / total) if count else 0
        style = f"background: {charts.COLOURS[not is_right]}{alpha:02x}"
        return tag("td", f"{count:,}", class_="number" + " quiet" * (not count), style=style)

    corner = tag("th", "true ↓ predicted →", class_="quiet")
    head = tag("thead", tag("tr", corner, [tag("th", _name(label)) for label in labels]))
    rows = [
        tag(
            "tr",
            tag("th", _name(a)),
            [cell(n, sum(row), a == b) for b, n in zip(labels, row, strict=True)],
        )
        for a, row in zip(labels, counts, strict=True)
    ]
    is_tall = sum(min(len(label.encode(errors="replace")), 30) + 4 for label in labels) > 100
    table = tag("table", head, tag("tbody", rows), class_="matrix" + " tall" * is_tall)
    return tag("div", table, class_="scroll")


def _shown_classes(report: Result) -> list[str]:
    rows = report.get("per_class", {})
    if len(rows) <= _SHOWN_CLASSES:
        return list(rows)
    return sorted(rows, key=lambda name: -rows[name]["support"])[:_SHOWN_CLASSES]


def _by_class(report: Result, curves: Mapping[str, charts.Curve]) -> list[Markup]:
    if not (names := _shown_classes(report)):
        return []
    scores = report["per_class"]
    columns = {key: [scores[name][key] for name in names] for key in scores[names[0]]}
    if thresholds := report.get("thresholds"):
        columns["threshold"] = [str(thresholds.get(name, "")) for name in names]
    if curves:
        columns["curve"] = [charts.sparkline(curves[x]) if x in curves else None for x in names]
    numbered = len(report.get("confusion", {}).get("labels", ())) > _LARGEST_TABLE
    columns = ({"#": list(range(1, len(names) + 1))} if numbered else {}) | {"": names} | columns
    parts = [tag("h2", "Each class"), _table(list(columns), zip(*columns.values(), strict=True))]
    if len(names) < len(scores):
        shown = f"The {len(names)} commonest of {len(scores):,}. --json has them all."
        parts.insert(1, tag("p", shown, class_="quiet"))
    return parts


def _mistakes(mistakes: Mistakes) -> list[Markup]:
    if not (shown := mistakes.rows[:SHOWN_MISTAKES]):
        return [tag("h2", "Mistakes"), tag("p", "There are none.")]
    about = f"{len(mistakes.rows):,} {mistakes.order}."
    if len(shown) < len(mistakes.rows):
        about += f" These are the first {len(shown)}, and --errors FILE lists all."
    columns = [name for name in mistakes.types if name != "id"]

    def cell(name: str, value: Any) -> Any:
        if name in (*mistakes.texts, *_PROSE):
            return _prose(value or "")
        if name == "place":  # The heading has the file's name.
            return tag("span", re.sub(r"^.*, (?=(line|row) \d)", "", value), class_="name quiet")
        if type(value) is not list:
            return value
        more = len(value) - _SHOWN_NAMES
        rest = [tag("div", f"and {more:,} more", class_="quiet")] * (more > 0)
        return tag("div", [tag("div", _name(each)) for each in value[:_SHOWN_NAMES]], rest)

    rows = [[cell(name, row.get(name)) for name in columns] for row in shown]
    head = [name.replace("_", " ") for name in columns]
    return [tag("h2", "Mistakes"), tag("p", about, class_="quiet"), _table(head, rows, "mistakes")]


def _prose(text: str) -> Markup:
    """A long text opens with a click."""
    if len(text) <= 1.2 * _OPEN_TEXT:
        return tag("div", text, class_="prose", dir="auto")
    more = len(text) - _LONGEST_TEXT
    rest = [tag("i", f" … and {more:,} more characters, which --errors has")] * (more > 0)
    whole = tag("details", tag("summary", text[:_OPEN_TEXT]), text[:_LONGEST_TEXT], rest)
    return tag("div", whole, class_="prose", dir="auto")


class _Figure(str):
    """Text that is aligned as a number is."""


def _interval(ends: Sequence[float] | None, form: str = ",.4f") -> _Figure:
    return _Figure(notes.interval(ends, form))


def _name(text: str) -> Markup:
    return tag("bdi", text, class_="name")


def _table(head: Sequence[str], rows: Iterable[Sequence[Any]], style: str | None = None) -> Markup:
    rows = list(rows)
    aligned = [
        "number" if any(isinstance(row[at], int | float | _Figure) for row in rows) else None
        for at in range(len(head))
    ]

    def shown(value: Any) -> str:
        if isinstance(value, int | float):
            return f"{value:,}" if isinstance(value, int) else f"{value:,.4f}"
        return _name(value) if type(value) is str else value or ""

    def line(name: str, values: Sequence[Any]) -> Markup:
        pairs = zip(values, aligned, strict=True)
        return tag("tr", [tag(name, shown(value), class_=align) for value, align in pairs])

    body = tag("tbody", [line("td", row) for row in rows])
    table = tag("table", tag("thead", line("th", head)), body, class_=style)
    return tag("div", table, class_="scroll")


def _notes(lines: Sequence[str]) -> Markup:
    return tag("ul", [tag("li", line) for line in lines], class_="quiet")
