"""The report's charts, as inline SVG. The browser draws their text, so every script has a font."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bertjax.evaluate.markup import Markup, tag

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#7a4fb5")
"""Mostly Okabe and Ito's, which colour-blind readers can tell apart."""
BINS = 10
_SIDE, _LEFT, _TOP, _BELOW, _RIGHT = 300, 64, 12, 44, 24
_MOST_DOTS, _MOST_STEPS = 2000, 200
_MAP_SIDE = 700


class Curve(NamedTuple):
    name: str
    recall_P: np.ndarray
    precision_P: np.ndarray
    in_use: tuple[float, float] | None
    """The recall and precision of the model's decisions, if it ever gives the label."""


class _Axis(NamedTuple):
    title: str
    low: float = 0.0
    high: float = 1.0

    def at(self, value: float) -> float:
        return float(_SIDE * (value - self.low) / (self.high - self.low))

    @property
    def ticks(self) -> list[float]:
        from matplotlib.ticker import MaxNLocator

        found = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(self.low, self.high)
        return [float(x) + 0.0 for x in found if -1e-6 <= self.at(x) <= _SIDE + 1e-6]


def curve(
    name: str, is_true_N: np.ndarray, merits_N: np.ndarray, in_use: tuple[float, float] | None
) -> Curve:
    """Returns scikit-learn's curve of precision and recall, with no more points than can show."""
    from sklearn.metrics import precision_recall_curve

    precision_P, recall_P, _ = precision_recall_curve(is_true_N, merits_N)
    # Of the points with one recall, the last has the threshold that reaches it.
    firsts = np.flatnonzero(np.diff(recall_P) < 0)[::-1]
    kept = firsts[np.unique(np.linspace(0, len(firsts) - 1, _MOST_STEPS).round().astype(int))]
    kept = np.append(kept, 0)  # The lowest threshold takes every example.
    return Curve(name, recall_P[kept], precision_P[kept], in_use)


def precision_recall(curves: Sequence[Curve], chance: float | None = None) -> Markup:
    marks = [] if chance is None else [_guide(0.0, _SIDE * chance, _SIDE, _SIDE * chance)]
    for one, colour in zip(curves, COLOURS, strict=False):
        marks.append(tag("path", d=_steps(one, _SIDE, _SIDE), class_="curve", stroke=colour))
        if one.in_use:
            hint = "{}: recall {:.3f}, precision {:.3f}".format(one.name, *one.in_use)
            marks.append(_dot(_SIDE * one.in_use[0], _SIDE * one.in_use[1], 5, colour, hint))
    return _plot(_Axis("recall"), _Axis("precision"), marks)


def sparkline(one: Curve) -> Markup:
    """Draws a curve for a table's cell."""
    area = tag("path", d=_steps(one, 60, 22) + "V22H0Z", fill=COLOURS[0], opacity=0.6)
    return tag("svg", area, viewBox="0 0 60 22", class_="spark")


def calibration_bins(chances_N: ArrayLike, happened_N: ArrayLike) -> list[tuple[float, float, int]]:
    """Returns scikit-learn's calibration_curve with the counts that it lacks: the mean probability,
    the share that happened and the size of each bin that is not empty."""
    bin_N = np.searchsorted(np.linspace(0, 1, BINS + 1)[1:-1], chances_N)
    totals = (np.bincount(bin_N, x, BINS).tolist() for x in (chances_N, happened_N, None))
    return [(said / n, seen / n, n) for said, seen, n in zip(*totals, strict=True) if n]


def calibration(bins: Sequence[tuple[float, float, int]], said: str, seen: str) -> Markup:
    points = " ".join(f"{_SIDE * x:.1f},{_SIDE * (1 - y):.1f}" for x, y, _ in bins)
    marks = [_guide(0.0, 0.0, _SIDE, _SIDE)]
    marks.append(tag("polyline", points=points, class_="curve", stroke=COLOURS[0], opacity=0.4))
    most = max(n for _, _, n in bins)
    for x, y, n in bins:
        hint = f"{n:,} with a mean probability of {x:.3f}: {y:.1%}"
        marks.append(_dot(_SIDE * x, _SIDE * y, 3 + 7 * (n / most) ** 0.5, COLOURS[0], hint))
    return _plot(_Axis(said), _Axis(seen), marks)


def scatter(true: Sequence[float], given: Sequence[float], title: str, one_scale: bool) -> Markup:
    """Draws evenly spaced examples, if there are too many for all to show."""

    def axis(name: str, values: Sequence[float]) -> _Axis:
        low, high = min(values), max(values)
        margin = (high - low) / 25 or abs(high) / 25 or 1.0
        return _Axis(name, low - margin, high + margin)

    x = axis("label", [*true, *given] if one_scale else true)
    y = x._replace(title=title) if one_scale else axis(title, given)
    marks = [_guide(0.0, 0.0, _SIDE, _SIDE)] * one_scale
    for at in np.unique(np.linspace(0, len(true) - 1, _MOST_DOTS).round().astype(int)):
        place = {"cx": x.at(true[at]), "cy": _SIDE - y.at(given[at])}
        marks.append(tag("circle", **place, r=2.5, fill=COLOURS[0], opacity=0.35))
    return _plot(x, y, marks)


def heat_map(labels: Sequence[str], counts: Sequence[Sequence[int]]) -> Markup:
    """Draws a confusion matrix that is too large for numbers. Its axes count the classes from 1."""
    size, margin = _MAP_SIDE / len(labels), 48
    marks = [tag("rect", width=_MAP_SIDE, height=_MAP_SIDE, class_="frame")]
    for number in (1, *range(step := 5 if len(labels) <= 50 else 10, len(labels) + 1, step)):
        middle = (number - 0.5) * size
        marks += [
            tag("path", d=f"M0 {middle:.1f}H{_MAP_SIDE}M{middle:.1f} 0V{_MAP_SIDE}", class_="grid"),
            tag("text", number, x=-6, y=middle + 4, text_anchor="end"),
            tag("text", number, x=middle, y=-6, text_anchor="middle"),
        ]
    for row, (true, each) in enumerate(zip(labels, counts, strict=True)):
        total = sum(each)
        for column in np.flatnonzero(each).tolist():
            hint = tag("title", f"{true} → {labels[column]}: {each[column]:,} of {total:,}")
            place = {"x": column * size, "y": row * size, "width": size, "height": size}
            shade = 0.2 + 0.8 * each[column] / total
            marks.append(tag("rect", hint, **place, fill=COLOURS[row != column], opacity=shade))
    marks.append(tag("text", "predicted class", x=_MAP_SIDE / 2, y=-30, text_anchor="middle"))
    marks.append(_sideways("true class", -36, _MAP_SIDE / 2))
    box = f"{-margin} {-margin} {_MAP_SIDE + margin + 12} {_MAP_SIDE + margin + 8}"
    return tag("svg", marks, viewBox=box, class_="map", role="img", aria_label="confusion matrix")


def _steps(one: Curve, width: int, height: int) -> str:
    """Each precision holds back to the recall before it, so the area is the average precision."""
    pairs = zip(width * one.recall_P, height * (1 - one.precision_P), strict=True)
    start = height * (1 - one.precision_P[0])
    return f"M0 {start:.1f}" + "".join(f"V{y:.1f}H{x:.1f}" for x, y in pairs)


def _guide(x1: float, y1: float, x2: float, y2: float) -> Markup:
    return tag("line", x1=x1, y1=_SIDE - y1, x2=x2, y2=_SIDE - y2, class_="guide")


def _dot(x: float, y: float, radius: float, colour: str, hint: str) -> Markup:
    return tag(
        "circle", tag("title", hint), cx=x, cy=_SIDE - y, r=radius, fill=colour, class_="dot"
    )


def _sideways(text: str, x: float, y: float) -> Markup:
    return tag("text", text, transform=f"translate({x} {y}) rotate(-90)", text_anchor="middle")


def _plot(x: _Axis, y: _Axis, marks: list[Markup]) -> Markup:
    parts = [tag("rect", width=_SIDE, height=_SIDE, class_="frame")]
    for value in x.ticks:
        parts.append(tag("path", d=f"M{x.at(value):.1f} 0V{_SIDE}", class_="grid"))
        parts.append(tag("text", f"{value:g}", x=x.at(value), y=_SIDE + 18, text_anchor="middle"))
    for value in y.ticks:
        parts.append(tag("path", d=f"M0 {_SIDE - y.at(value):.1f}H{_SIDE}", class_="grid"))
        parts.append(tag("text", f"{value:g}", x=-8, y=_SIDE - y.at(value) + 4, text_anchor="end"))
    parts.append(tag("text", x.title, x=_SIDE / 2, y=_SIDE + 38, text_anchor="middle"))
    widest = max(len(f"{value:g}") for value in y.ticks)
    parts.append(_sideways(y.title, max(12 - _LEFT, -18 - 7 * widest), _SIDE / 2))
    box = f"{-_LEFT} {-_TOP} {_LEFT + _SIDE + _RIGHT} {_TOP + _SIDE + _BELOW}"
    label = f"{y.title} against {x.title}"
    return tag("svg", parts, marks, viewBox=box, class_="plot", role="img", aria_label=label)
