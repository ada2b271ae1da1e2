"""What several seeds say: an interval for a cell's mean, and whether two rows differ."""

import math
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypedDict


class Contrast(TypedDict):
    """Two rows' difference in one column. The paper puts `first` above `second`, or level."""

    column: str
    first: str
    second: str
    paper: float | None
    """The paper's difference, if it has both values."""
    ours: float
    standard_error: float | None
    """Welch's, over the seeds. None if a row has only one."""
    verdict: Literal["confirmed", "reversed", "not resolved", "level in the paper"]


def summary(values: Sequence[float]) -> dict[str, Any]:
    """Returns the seeds' values, their standard deviation, and Student's 95% interval of their
    mean."""
    if len(values) < 2:
        return {"values": list(values), "spread": None, "interval": None}
    from scipy.special import stdtrit

    mean, spread = statistics.fmean(values), statistics.stdev(values)
    reach = float(stdtrit(len(values) - 1, 0.975)) * spread / math.sqrt(len(values))
    return {"values": list(values), "spread": spread, "interval": [mean - reach, mean + reach]}


def of_mean(parts: Sequence[Sequence[float]]) -> list[float]:
    """Returns each seed's mean over some cells, or one mean if their numbers of seeds differ."""
    if len(set(map(len, parts))) > 1:
        return [statistics.fmean(map(statistics.fmean, parts))]
    return [statistics.fmean(seed) for seed in zip(*parts, strict=True)]


def contrasts(pairs: Iterable[Sequence[str]], cells: Sequence[Mapping[str, Any]]) -> list[Contrast]:
    """Compares each pair of rows in every column where both have a score.

    The paper's two values give the order. Where it lacks one, the first row should score higher.
    """
    scored = {(cell["row"], cell["column"]): cell for cell in cells if cell.get("values")}
    columns = dict.fromkeys(cell["column"] for cell in cells)
    return [
        _contrast(scored[first, column], scored[second, column])
        for first, second in pairs
        for column in columns
        if (first, column) in scored and (second, column) in scored
    ]


def _contrast(first: Mapping[str, Any], second: Mapping[str, Any]) -> Contrast:
    paper = None if None in (first["paper"], second["paper"]) else first["paper"] - second["paper"]
    if paper is not None and paper < 0:
        return _contrast(second, first)
    sides = first["values"], second["values"]
    ours, error = statistics.fmean(sides[0]) - statistics.fmean(sides[1]), None
    if min(map(len, sides)) > 1:
        error = math.sqrt(sum(statistics.variance(side) / len(side) for side in sides))
    found = Contrast(
        column=first["column"],
        first=first["row"],
        second=second["row"],
        paper=paper,
        ours=ours,
        standard_error=error,
        verdict="not resolved",
    )
    if paper == 0:
        found["verdict"] = "level in the paper"
    elif error is not None and abs(ours) > 2 * error:
        found["verdict"] = "confirmed" if ours > 0 else "reversed"
    return found


def in_words(found: Sequence[Contrast]) -> Iterator[str]:
    """Yields a sentence for each contrast. Those that lack seeds share one."""
    for each in found:
        if (error := each["standard_error"]) is not None:
            paper = "" if each["paper"] is None else f", and {each['paper']:+.2f} in the paper"
            yield (
                f"{each['column']}, {each['first']} minus {each['second']}: {each['ours']:+.2f} "
                f"with a standard error of {error:.2f}{paper}. The order is {each['verdict']}."
            )
    if count := sum(each["standard_error"] is None for each in found):
        yield (
            f"The order of the rows is not resolved in {count} of {len(found)} comparisons, for "
            "lack of a second seed. Give --seeds 0 1 2."
        )
