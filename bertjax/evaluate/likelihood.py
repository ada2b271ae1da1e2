"""The log-probabilities that a model gives to the ends of texts, after their contexts."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from bertjax.batching.examples import Window, windows
from bertjax.evaluate.protocol import Trial
from bertjax.inference import scoring
from bertjax.inference.forward import Reader
from bertjax.inference.inputs import common_start
from bertjax.terminal import counted


class Ending(NamedTuple):
    """A text of which only the end is scored."""

    ids: list[int]
    first: int
    """The index of the first token that is scored. Token 0 has no context, so it is at least 1."""


def ending(trial: Trial, context: str, end: str) -> Ending:
    """Tokenizes a context and its end together. A token that spans both belongs to the end."""
    ids = trial.encode(context + end)
    if first := common_start([ids, trial.encode(context)]):
        return Ending(ids, first)
    return Ending(trial.opening + ids, 1)


def ending_scores(
    trial: Trial, endings: Sequence[Ending], reader: Reader | None = None
) -> list[np.ndarray]:
    """Returns each ending's log-probabilities by token, or else the outputs of `reader`."""
    texts = ((each.ids, _windows(each, trial.length)) for each in endings)
    return list(counted(window_scores(trial, texts, reader), f"of {len(endings):,} texts"))


def is_cut(trial: Trial, each: Ending) -> bool:
    """Whether the text is too long for the model to read at once."""
    return len(each.ids) - 1 > trial.length


def window_scores(
    trial: Trial, texts: Iterable[tuple[list[int], list[Window]]], reader: Reader | None = None
) -> Iterator[np.ndarray]:
    """Yields each text's scores from its windows. Position p reads token p and scores p + 1."""
    config = trial.config
    reader = reader or scoring.score_reader(trial.model._network, config.batch_size, config.pack)

    def job(ids: list[int], spans: list[Window]) -> tuple[None, int, Any]:
        tokens = np.array(ids, np.int32)
        return None, len(spans), scoring.in_windows(tokens[:-1], tokens[1:], spans)

    for _, parts in reader.read(job(*text) for text in texts):
        yield np.concatenate(list(parts) or [np.zeros(0)], dtype=np.float64)


def _windows(each: Ending, length: int) -> list[Window]:
    first, count = each.first - 1, len(each.ids) - 1
    if count <= first:
        return []
    if count - first <= length:
        return [Window(max(0, count - length), count, first, count)]
    spans = windows(count, length, length // 2, "left")
    return [span._replace(first=max(first, span.first)) for span in spans if span.last > first]
