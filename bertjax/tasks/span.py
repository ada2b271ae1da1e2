"""An answer as a span of the context, which is read in windows beside the question."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import logsumexp

from bertjax.batching.examples import Window, windows
from bertjax.labelled.items import Item
from bertjax.metrics import answer_scores
from bertjax.tasks.labelled import Encoded, Example, Head, Prediction, Setting
from bertjax.tasks.task import Forward
from bertjax.tokenizer.pipeline import trimmed

log = logging.getLogger(__name__)

QUESTION_PIECES = 64
ANSWER_PIECES = 30


class _Context(NamedTuple):
    offsets: np.ndarray
    """Each piece's characters, [N, 2]."""
    windows: list[Window]


@dataclass(frozen=True)
class Span:
    """A sequence's first mark stands for no answer, and the others are the context's pieces."""

    setting: Setting

    head: ClassVar[Head] = Head("span", 2, pooled=False, dropout=False)
    metric: ClassVar[str] = "f1"

    @property
    def fields(self) -> dict[str, Any]:
        return {"answer": str, "start": int, "end": int, "probability": float, "margin": float}

    def encode(self, items: Sequence[Item]) -> list[Encoded]:
        setting, frame = self.setting, self.setting.frame
        encodings = setting.tokenize(text for item in items for text in item.texts)
        contexts = {item.texts[1] for item in items}
        offsets = {c: np.array(encodings[c].offsets, np.int32).reshape(-1, 2) for c in contexts}

        def encode(item: Item) -> Encoded:
            whole, context = (encodings[text].ids for text in item.texts)
            question = whole[: min(QUESTION_PIECES, setting.room(2) // 2)]
            room, at = setting.room(2) - len(question), len(frame.before + frame.between)
            spans = windows(len(context), room, setting.stride(room), "both")
            sequences = []
            for start, end, _, _ in spans:
                one = frame.join(question, context[start:end])
                null = one.marks if frame.after else [0]
                marks = np.append(null, at + len(question) + np.arange(end - start))
                sequences.append(one._replace(marks=marks))
            detail = _Context(offsets[item.texts[1]], spans)
            return Encoded(sequences, len(question) < len(whole), len(spans) > 1, detail)

        return [encode(item) for item in items]

    def examples(self, item: Item, encoded: Encoded) -> list[Example]:
        """A window that holds only a part of the answer is taught that it has none."""
        first, last = _answer_pieces(item, encoded.detail.offsets)
        examples = []
        for one, (start, end, _, _) in zip(encoded.sequences, encoded.detail.windows, strict=True):
            at = [first - start + 1, last - start + 1] if start <= first <= last < end else [0, 0]
            examples.append([one._replace(marks=one.marks[at], labels=np.array([0, 1]))])
        return examples

    def losses(self, scores: Array, forward: Forward) -> Array:
        ids_RL = forward.batch.sequence_ids
        same_RLL1 = (ids_RL[:, :, None] == ids_RL[:, None, :])[..., None]
        totals_RL2 = jax.nn.logsumexp(jnp.where(same_RLL1, scores[:, None], -jnp.inf), 2)
        nats_ST2 = forward.read("marks", totals_RL2 - scores)
        return jnp.where(forward.batch.tables["marks"]["label"], nats_ST2[..., 1], nats_ST2[..., 0])

    def predict(self, item: Item, encoded: Encoded, outputs: list[np.ndarray]) -> Prediction:
        """`margin` is by how much no answer outscores the best span."""
        spec, (offsets, spans) = self.setting.spec, encoded.detail
        logits = [output.astype(np.float64) for output in outputs]
        null = min(logits, key=lambda each: each[0].sum())
        none = {"answer": "", "start": 0, "end": 0, "probability": _probability(null, 0, 0)}
        if not len(offsets):
            return none | {"margin": 0.0}
        context = item.texts[1]
        longest = spec.answer_length or _longest_answer(context)
        bests = [_best(*pair, longest) for pair in zip(logits, spans, strict=True)]
        number = int(np.argmax([score for score, _, _ in bests]))
        (score, first, last), base = bests[number], spans[number].start
        margin = float(null[0].sum() - score)
        if spec.threshold is not None and margin > spec.threshold:
            return none | {"margin": margin}
        start, end = trimmed(context, int(offsets[base + first, 0]), int(offsets[base + last, 1]))
        return {
            "answer": context[start:end],
            "start": start,
            "end": end,
            "probability": _probability(logits[number], first + 1, last + 1),
            "margin": margin,
        }

    def scores(self, items: Sequence[Item], predictions: Sequence[Prediction]) -> dict[str, Any]:
        predicted = [prediction["answer"] for prediction in predictions]
        return answer_scores(gold_answers(items), predicted, self.setting.answer_rule)


def gold_answers(items: Sequence[Item]) -> list[list[str]]:
    return [[answer.text for answer in item.label] for item in items]


def _longest_answer(context: str) -> int:
    """The paper's limit suits English. Other scripts are cut into far shorter pieces."""
    english = len(context.encode("ascii", "ignore")) >= 0.9 * len(context)
    return ANSWER_PIECES if english else 3 * ANSWER_PIECES


def _best(logits: np.ndarray, window: Window, longest: int) -> tuple[float, int, int]:
    """The best span that starts among the pieces that this window sees best."""
    starts, ends = logits[1:].T
    own = slice(window.first - window.start, window.last - window.start)
    longest = min(longest, len(ends))
    padded = np.pad(ends, (0, longest - 1), constant_values=-np.inf)
    totals = (starts[:, None] + np.lib.stride_tricks.sliding_window_view(padded, longest))[own]
    if not totals.size:
        return -np.inf, 0, 0
    first, extra = divmod(int(totals.argmax()), longest)
    return float(totals.max()), own.start + first, own.start + first + extra


def _probability(logits: np.ndarray, start: int, end: int) -> float:
    return float(np.exp(logits[start, 0] + logits[end, 1] - logsumexp(logits, 0).sum()))


def _answer_pieces(item: Item, offsets: np.ndarray) -> tuple[int, int]:
    """The first and last piece of the first answer, or (0, -1) if there is none."""
    if not item.label:
        return 0, -1
    context, (text, start) = item.texts[1], item.label[0]
    start, end = trimmed(context, start, start + len(text))
    covered = np.flatnonzero((offsets[:, 1] > start) & (offsets[:, 0] < end))
    if not len(covered):
        log.warning(f"{item.place}: the answer {text!r} has no pieces, so it is taught as none.")
        return 0, -1
    return int(covered[0]), int(covered[-1])
