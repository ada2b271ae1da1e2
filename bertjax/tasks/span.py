"""Extractive question answering: the answer is a span of the context, read in windows."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import logsumexp

from bertjax.batching.examples import Window, windows
from bertjax.config import TaskSpec, Windowing
from bertjax.errors import UserError
from bertjax.labelled import schemas
from bertjax.labelled.benchmark import Recipe
from bertjax.labelled.items import Dataset, Item
from bertjax.metrics import answer_scores, answer_words, best_threshold
from bertjax.tasks.kind import InputForm, TaskKind, Values
from bertjax.tasks.labelled import (
    Encoded,
    Example,
    FoundAnswer,
    Head,
    LabelledTask,
    Prediction,
    Scored,
    Setting,
)
from bertjax.tasks.long_texts import partners, text_windows
from bertjax.tasks.packed import over_sequences
from bertjax.tasks.task import Forward
from bertjax.tokenizer.compact import token_ids
from bertjax.tokenizer.pipeline import trimmed

log = logging.getLogger(__name__)

_QUESTION_TOKENS = 64
_ANSWER_TOKENS = 30


class _Context(NamedTuple):
    offsets: np.ndarray
    """Each token's range of characters, [N, 2]."""
    windows: list[Window]
    """The part of the context in each sequence."""


class _Found(NamedTuple):
    score: float
    """The sum of the start's logit and the end's."""
    answer: FoundAnswer


@dataclass(frozen=True)
class Span:
    """A sequence's first mark stands for no answer, and the others for the context's tokens."""

    setting: Setting
    top_k: int | None = None
    """How many distinct answers a prediction lists, if any."""

    head: ClassVar[Head] = Head("span", 2, pooled=False, dropout=False)
    metric: ClassVar[str] = "f1"

    @property
    def fields(self) -> dict[str, Any]:
        best = {"answer": str, "start": int, "end": int, "probability": float, "margin": float}
        return best | ({"top_answers": list} if self.top_k else {})

    def encode(self, items: Sequence[Item]) -> list[Encoded]:
        setting, frame = self.setting, self.setting.frame
        encodings = setting.tokenize(text for item in items for text in item.texts)
        contexts = {item.texts[1] for item in items}
        offsets = {c: np.array(encodings[c].offsets, np.int32).reshape(-1, 2) for c in contexts}

        def encode(item: Item) -> Encoded:
            whole, context = (encodings[text].ids for text in item.texts)
            size = min(len(whole), self._question_room(len(context)))
            questions = [slice(size)] if setting.cuts else text_windows(len(whole), size)
            room, at = setting.room(2) - size, len(frame.before + frame.between)
            spans = windows(len(context), room, setting.stride(room), "both")
            pairs, sequences = partners(len(questions), len(spans)), []
            for a, b in pairs:
                question, (start, end, _, _) = whole[questions[a]], spans[b]
                one = frame.join(question, context[start:end])
                null = one.marks if frame.after else [0]
                marks = np.append(null, at + len(question) + np.arange(end - start))
                sequences.append(one._replace(marks=marks))
            detail = _Context(offsets[item.texts[1]], [spans[b] for _, b in pairs])
            return Encoded(sequences, setting.cuts and size < len(whole), len(pairs) > 1, detail)

        return [encode(item) for item in items]

    def _question_room(self, context: int) -> int:
        """Returns the most tokens of a question in one sequence, beside a context of so many."""
        room = self.setting.room(2)
        if self.setting.cuts:
            return min(_QUESTION_TOKENS, room // 2)
        return room - min(max(context, 1), room // 2)

    def examples(self, item: Item, encoded: Encoded) -> list[Example]:
        """Returns an example for each window. One without the whole answer is labelled as none."""
        first, last = _answer_tokens(item, encoded.detail.offsets)
        examples = []
        for one, (start, end, _, _) in zip(encoded.sequences, encoded.detail.windows, strict=True):
            at = [first - start + 1, last - start + 1] if start <= first <= last < end else [0, 0]
            examples.append([one._replace(marks=one.marks[at], labels=np.array([0, 1]))])
        return examples

    def losses(self, scores: Array, forward: Forward) -> Array:
        rows = forward.batch.positions, forward.batch.sequence_ids
        scores -= over_sequences(jax.ops.segment_max, *rows, jax.lax.stop_gradient(scores))
        totals_RL2 = jnp.log(over_sequences(jax.ops.segment_sum, *rows, jnp.exp(scores)))
        nats_ST2 = forward.read("marks", totals_RL2 - scores)
        return jnp.where(forward.batch.tables["marks"]["label"], nats_ST2[..., 1], nats_ST2[..., 0])

    def predict(self, item: Item, encoded: Encoded, outputs: list[np.ndarray]) -> Prediction:
        spec, (offsets, spans) = self.setting.spec, encoded.detail
        logits = [output.astype(np.float64) for output in outputs]
        null = min(logits, key=lambda each: each[0].sum())
        none = Prediction(answer="", start=0, end=0, probability=_probability(null, 0, 0))
        if not len(offsets):
            return none | {"margin": 0.0} | self._listed([])
        context = item.texts[1]
        cuts = self.setting.cuts
        longest = spec.answer_length or (_usual_limit(context) if cuts else spec.length)
        spans = spans if cuts else [_widened(span, longest) for span in spans]

        def answers(scores: np.ndarray, window: Window) -> Iterator[_Found]:
            own, total = offsets[window.start :], logsumexp(scores, 0).sum()
            for score, first, last in _best_spans(scores, window, longest):
                start, end = trimmed(context, int(own[first, 0]), int(own[last, 1]))
                text, probability = context[start:end], float(np.exp(score - total))
                answer = FoundAnswer(answer=text, start=start, end=end, probability=probability)
                yield _Found(score, answer)

        # An answer that is among the best few of all is among the best few of its window.
        count, pairs = self.top_k or 1, zip(logits, spans, strict=True)
        each = [found for pair in pairs for found in _distinct(answers(*pair), count)]
        best = _distinct(sorted(each, key=lambda found: -found.score), count)
        margin = float(null[0].sum() - best[0].score)
        abstains = spec.threshold is not None and margin > spec.threshold
        given = none if abstains else Prediction(**best[0].answer)
        return given | {"margin": margin} | self._listed(best)

    def _listed(self, best: list[_Found]) -> Prediction:
        return {"top_answers": [each.answer for each in best]} if self.top_k else {}

    def scores(self, items: Sequence[Item], predictions: Sequence[Values]) -> dict[str, Any]:
        predicted = [prediction["answer"] for prediction in predictions]
        return answer_scores(gold_answers(items), predicted, self.setting.answer_rule)

    def calibrate(self, dev: Sequence[Scored]) -> dict[str, float]:
        """Fits the no-answer threshold to the dev set's F1, as the BERT paper does."""
        if self.setting.spec.threshold is None:
            return {}
        spec = replace(self.setting.spec, threshold=None)
        answering = replace(self, setting=replace(self.setting, spec=spec))
        best = [answering.predict(*each) for each in dev]
        answers, margins = [each["answer"] for each in best], [each["margin"] for each in best]
        gold = gold_answers([each.item for each in dev])
        return {"threshold": best_threshold(gold, answers, margins, self.setting.answer_rule)}


def with_top_answers(task: LabelledTask, count: int) -> Span:
    """Returns the task whose predictions also list the best `count` distinct answers."""
    if not isinstance(task, Span):
        name = task.setting.spec.own_task or task.setting.spec.kind
        raise UserError(f"--top-k is for span, and this task is {name}. Leave it out.")
    return replace(task, top_k=count)


def gold_answers(items: Sequence[Item]) -> list[list[str]]:
    return [[answer.text for answer in item.label] for item in items]


def _usual_limit(context: str) -> int:
    """Returns the limit in tokens. The paper's suits English; other scripts have shorter tokens."""
    english = len(context.encode("ascii", "ignore")) >= 0.9 * len(context)
    return _ANSWER_TOKENS if english else 3 * _ANSWER_TOKENS


def _widened(window: Window, longest: int) -> Window:
    """Also gives a window the starts of the answers that would run past the previous one's end.
    That end is as far after `first` as `start` is before it."""
    first = min(window.first, 2 * window.first - window.start - longest + 1)
    return window._replace(first=max(window.start, first))


def _best_spans(
    logits: np.ndarray, window: Window, longest: int
) -> Iterator[tuple[float, int, int]]:
    """Yields the score and the ends of each span, best first. Its start must be among the tokens
    that have more context in this window than in any other."""
    starts, ends = logits[1:].T
    own = slice(window.first - window.start, window.last - window.start)
    longest = min(longest, len(ends))
    padded = np.pad(ends, (0, longest - 1), constant_values=-np.inf)
    totals = (starts[:, None] + np.lib.stride_tricks.sliding_window_view(padded, longest))[own]

    def order() -> Iterator[Any]:
        yield totals.argmax()  # Most callers want only this one, which needs no sorting.
        yield from np.argsort(-totals, axis=None, kind="stable")[1:]

    for at in order() if totals.size else ():
        first, extra = divmod(int(at), longest)
        if (score := float(totals[first, extra])) == -np.inf:
            return
        yield score, own.start + first, own.start + first + extra


def _distinct(ranked: Iterable[_Found], count: int) -> list[_Found]:
    """Returns the first `count` answers that differ by more than case, punctuation and articles."""
    kept: dict[tuple[str, ...], _Found] = {}
    for found in ranked:
        kept.setdefault(tuple(answer_words(found.answer["answer"], "mixed")), found)
        if len(kept) == count:
            break
    return list(kept.values())


def _probability(logits: np.ndarray, start: int, end: int) -> float:
    return float(np.exp(logits[start, 0] + logits[end, 1] - logsumexp(logits, 0).sum()))


def _answer_tokens(item: Item, offsets: np.ndarray) -> tuple[int, int]:
    """Returns the first and last token of the first answer, or (0, -1) if there is none."""
    if not item.label:
        return 0, -1
    context, (text, start) = item.texts[1], item.label[0]
    start, end = trimmed(context, start, start + len(text))
    covered = np.flatnonzero((offsets[:, 1] > start) & (offsets[:, 0] < end))
    if not len(covered):
        log.warning(f"{item.place}: the answer {text!r} has no tokens, so it counts as none.")
        return 0, -1
    return int(covered[0]), int(covered[-1])


def _with_abstaining(spec: TaskSpec, train: Dataset) -> TaskSpec:
    """A model may give no answer only if some training question has none."""
    return spec if all(item.label for item in train.items) else replace(spec, threshold=0.0)


def _fitted(setting: Setting, train: Dataset, given: Windowing) -> TaskSpec:
    """Fits the limit on an answer's tokens, and the windows' overlap, to the training answers."""
    answered = [item for item in train.items if item.label]

    def sizes(texts: Iterable[str]) -> list[int]:
        return [len(ids) for ids in token_ids(setting.tokenizer, list(texts))]

    answers = sizes(f" {item.label[0].text}" for item in answered)
    longest, room = max(answers, default=0), setting.room(2)
    size = room - min(max(sizes({item.texts[0] for item in train.items})), room - room // 2)
    usual = max(map(_usual_limit, {item.texts[1] for item in train.items}))
    spec = replace(
        setting.spec,
        # Later answers may well be longer than any in training.
        answer_length=given.answer_length or max(usual, 2 * longest),
        stride=given.stride or (max(size - longest, size // 8, 1) if longest > size // 2 else None),
    )
    assert spec.answer_length
    task = Span(replace(setting, spec=spec))
    # In its context, an answer may have a few more tokens than alone.
    safe = min(size - task.setting.stride(size), spec.answer_length) - 4
    suspects = (item for item, count in zip(answered, answers, strict=True) if count > safe)
    if lost := [item for item in suspects if not _is_reachable(task, item, spec.answer_length)]:
        found = f"{len(lost):,} of the answers in {train.name}, the first at {lost[0].place},"
        if not (given.length or given.stride or given.answer_length):
            raise UserError(
                f"{found} fit in no window of the {spec.length} tokens that the model reads. "
                "Shorten them, or give --answer-length N to do without answers of over N tokens."
            )
        log.warning(f"{found} cannot be given under this --length, --stride and --answer-length.")
    return spec


def _is_reachable(task: Span, item: Item, longest: int) -> bool:
    [encoded] = task.encode([item])
    first, last = _answer_tokens(item, encoded.detail.offsets)
    is_whole = any(one.start <= first and last < one.end for one in encoded.detail.windows)
    return is_whole and last - first < longest


def _never_right(
    report: Values, items: Sequence[Item], predictions: Sequence[Values]
) -> str | None:
    answers = [each["answer"] for item, each in zip(items, predictions, strict=True) if item.label]
    # A tuned threshold lets through the few answers that were right by luck.
    if sum(map(bool, answers)) < 0.1 * len(answers):
        return "it gives no answer to all or nearly all of the questions that have one"
    if answers and not report.get("has_answer", report)["f1"]:
        return "none of its answers shares a word with the right one"
    return None


def _shown(prediction: Values) -> str:
    others = prediction.get("top_answers", [])[bool(prediction["answer"]) :]
    each = (prediction, *others)
    return "  |  ".join(f"{x['answer'] or '(no answer)'}  {x['probability']:.1%}" for x in each)


SPAN = TaskKind(
    schema=schemas.SPAN,
    summary="the answer to a question, as a span of its context",
    task=Span,
    hf_task="QuestionAnswering",
    show=_shown,
    recipe=Recipe(epochs=2, batch_size=12, learning_rate=3e-5, length=384, stride=128),
    plan=_with_abstaining,
    fit=_fitted,
    inputs=InputForm(
        ("question", "text"),
        texts=2,
        usage="a question and its context: --question and --text, or a tuple (question, context)",
    ),
    settings=("stride", "answer_length", "answer_rule", "threshold"),
    has_head_dropout=False,
    learned_nothing=_never_right,
)
