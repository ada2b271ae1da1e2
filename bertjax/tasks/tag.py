"""Tagging of entities, slots or parts of speech: a label for each word, read at its first token."""

import bisect
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from scipy.special import softmax

from bertjax.batching.examples import windows
from bertjax.config import TaskSpec
from bertjax.kernels.cross_entropy import cross_entropy
from bertjax.labelled import schemas
from bertjax.labelled.benchmark import Recipe
from bertjax.labelled.items import Dataset, Item
from bertjax.labelled.tag_schemes import CONTINUED, Scheme, scheme_of
from bertjax.labelled.words import IN_RUN, Part, Splitter, learn_splitter
from bertjax.measures import Span
from bertjax.metrics import entity_scores, entity_spans, tag_scores
from bertjax.tasks.classify import at_majority_class, with_classes
from bertjax.tasks.kind import InputForm, TaskKind, Values
from bertjax.tasks.labelled import Encoded, Entity, Example, Head, Prediction, Setting
from bertjax.tasks.task import Forward

_MOSTLY = 0.51
"""As a part's `joins`: it continues the word before it, unless the model says otherwise."""
_F1_IS_OVER = {
    "entities": "whole entities, each right only with all of its words and its type",
    "spans": "spans, each right only with its exact characters and its type",
    "words": "words, as the mean of each tag's F1",
}


class _Tokenized(NamedTuple):
    """A word or a part of one, which the head tags at its first token."""

    part: Part
    ids: list[int]
    word: int | None = None
    """The index of its word, if the words were given."""


class _Word(NamedTuple):
    start: int
    end: int
    tag: str
    probability: float


@dataclass(frozen=True)
class Tag:
    setting: Setting

    @property
    def head(self) -> Head:
        return Head("tagger", len(self.setting.spec.labels), pooled=False)

    @property
    def metric(self) -> str:
        scheme = self._scheme
        # A run from before word_joins goes on choosing among bare tags by accuracy.
        is_earlier = self.setting.spec.word_joins is None and (scheme.bare or scheme.fillers)
        return "f1" if scheme.has_entities and not is_earlier else "accuracy"

    @property
    def fields(self) -> dict[str, Any]:
        return {"entities": list, "words": list, "tags": list}

    @functools.cached_property
    def _scheme(self) -> Scheme:
        return scheme_of(self.setting.spec.labels)

    @functools.cached_property
    def _splitter(self) -> Splitter:
        spec, tokenizer = self.setting.spec, self.setting.tokenizer
        special = tuple(tokenizer.special_spellings) if tokenizer.reads_special_tokens else ()
        if spec.word_joins is None:
            return Splitter(special=special)
        return Splitter.stored(spec.word_joins, spec.tagged_marks, special)

    def encode(self, items: Sequence[Item]) -> list[Encoded]:
        around = [self._around(item) for item in items]
        given = (item.words or () for item in items if not _is_raw(item))
        words = self._tokenized_words(itertools.chain(*given, *itertools.chain(*around)))
        raw = self._tokenized_texts([item.texts[0] for item in items if _is_raw(item)])

        def parts(item: Item) -> list[_Tokenized]:
            if _is_raw(item):
                return raw[item.texts[0]]
            return [
                _Tokenized(Part(start + each.part.start, start + each.part.end), each.ids, index)
                for index, (start, end) in enumerate(item.word_bounds)
                for each in words[item.texts[0][start:end]]
            ]

        def ids(some: Sequence[str]) -> list[int]:
            return [index for word in some for each in words[word] for index in each.ids]

        return [
            self._encode(parts(item), ids(before), ids(after))
            for item, (before, after) in zip(items, around, strict=True)
        ]

    def _tokenized_words(self, words: Iterable[str]) -> dict[str, list[_Tokenized]]:
        """Splits given words as raw text is split, so that the model reads both alike. BERT's own
        protocol, which benchmarks and models from elsewhere follow, keeps each word whole."""
        spec, distinct = self.setting.spec, list(dict.fromkeys(words))
        whole = spec.word_joins is None or spec.benchmark
        split = [[Part(0, len(word))] if whole else self._splitter.parts(word) for word in distinct]
        return {
            word: found or [_Tokenized(Part(0, len(word)), [self.setting.frame.filler])]
            for word, found in zip(distinct, self._tokenized(distinct, split), strict=True)
        }

    def _tokenized_texts(self, texts: list[str]) -> dict[str, list[_Tokenized]]:
        def word_starts(text: str) -> set[int] | None:
            if self.setting.spec.word_joins is not None or text.isascii():
                return None
            whole = self.setting.tokenizer.encode(text)
            return {start for start, _ in itertools.compress(whole.offsets, whole.word_starts)}

        split = [self._splitter.parts(text, word_starts(text)) for text in texts]
        return dict(zip(texts, self._tokenized(texts, split), strict=True))

    def _tokenized(self, texts: list[str], split: list[list[Part]]) -> Iterator[list[_Tokenized]]:
        """Yields each text's parts that have tokens. Each is tokenized as if after a space."""
        tokenizer, pairs = self.setting.tokenizer, list(zip(texts, split, strict=True))
        distinct = list({text[p.start : p.end] for text, parts in pairs for p in parts})
        ids = dict(zip(distinct, tokenizer.encode_words(distinct), strict=True))
        by_token = 0 < self._splitter.shares.get(IN_RUN, 1) < 1
        spaced = self.setting.tokenize(f" {word}" for word in distinct if by_token)
        for text, parts in pairs:
            found = []
            for part in parts:
                word = text[part.start : part.end]
                if by_token and len(ids[word]) > 1:
                    found += _by_token(part, ids[word], spaced[f" {word}"].offsets)
                elif ids[word]:
                    found.append(_Tokenized(part, ids[word]))
            yield found

    def _around(self, item: Item) -> tuple[Sequence[str], Sequence[str]]:
        """Returns the document's words before and after a sentence: at least as many as fit."""
        if not self.setting.spec.document_context or item.words is None:
            return (), ()
        room, end = self.setting.room(1), item.offset + len(item.words)
        before = item.document[max(0, item.offset - room) : item.offset]
        return before, item.document[end : end + room]

    def _encode(self, parts: list[_Tokenized], left: list[int], right: list[int]) -> Encoded:
        setting, room = self.setting, self.setting.room(1)
        ids = [index for each in parts for index in each.ids]
        firsts = np.cumsum([0, *(len(each.ids) for each in parts)])[:-1]
        # The context is shared evenly, unless one side runs out or cannot be seen.
        spare, direction = max(0, room - len(ids)), setting.model.direction
        left, right = [] if direction == "right" else left, [] if direction == "left" else right
        kept = min(len(left), max(spare // 2, spare - len(right)))
        left, right = left[len(left) - kept :], right[: spare - kept]
        sequences = []
        for start, end, first, last in windows(len(ids), room, setting.stride(room), direction):
            own = firsts[np.searchsorted(firsts, first) : np.searchsorted(firsts, last)]
            if len(own):
                marks = own - start + len(left) + len(setting.frame.before)
                sequences.append(
                    setting.frame.join(left + ids[start:end] + right)._replace(marks=marks)
                )
        return Encoded(sequences, windowed=len(ids) > room, detail=parts)

    def examples(self, item: Item, encoded: Encoded) -> list[Example]:
        tags, last = [], None
        for index in _words_of(item, encoded.detail):
            tag = item.label[index]
            tags.append(self._scheme.continued(tag) if index == last else tag)
            last = index
        labels = np.array([self.setting.label_ids[tag] for tag in tags], np.int32)
        parts = np.split(labels, np.cumsum([len(one.marks) for one in encoded.sequences]))
        return [
            [one._replace(labels=part, weights=self.setting.weights(part))]
            for one, part in zip(encoded.sequences, parts, strict=False)
        ]

    def losses(self, scores: Array, forward: Forward) -> Array:
        return cross_entropy(forward.read("marks", scores), forward.batch.tables["marks"]["label"])

    def predict(self, item: Item, encoded: Encoded, outputs: list[np.ndarray]) -> Prediction:
        if not encoded.detail:
            return {"entities": [], "words": [], "tags": []}
        text, scheme = item.texts[0], self._scheme
        words = self._words(item, encoded.detail, np.concatenate(outputs, dtype=np.float64))
        tags = [word.tag for word in words]
        found = [(tag, at, at + 1) for at, tag in enumerate(tags)]
        if scheme.has_entities:
            found = entity_spans([scheme.standard(tag) for tag in tags])
        entities = []
        for label, first, last in found:
            start, end = words[first].start, words[last - 1].end
            mean = float(np.mean([word.probability for word in words[first:last]]))
            entities.append(
                Entity(start=start, end=end, label=label, text=text[start:end], probability=mean)
            )
        return {"entities": entities, "words": [text[w.start : w.end] for w in words], "tags": tags}

    def _words(self, item: Item, parts: list[_Tokenized], scores_PC: np.ndarray) -> list[_Word]:
        """Joins the parts into words, each with the tag of its first part."""
        labels, scheme = self.setting.spec.labels, self._scheme
        probabilities_PC = softmax(scores_PC, -1)
        best = np.where(np.isin(labels, scheme.fillers), -np.inf, scores_PC).argmax(-1)
        words: list[_Word] = []
        bounds = item.word_bounds
        for (part, _, word), index, row in zip(parts, best, probabilities_PC, strict=True):
            tag = scheme.outside if part.untaught and scheme.outside else labels[index]
            if word is not None:
                if word == len(words):
                    words.append(_Word(*bounds[word], tag, row[index]))
                continue
            touches = bool(words) and words[-1].end == part.start
            if touches and self._continues(words[-1].tag, tag, part.joins, row):
                words[-1] = words[-1]._replace(end=part.end)
            else:
                words.append(_Word(part.start, part.end, tag, row[index]))
        return words

    def _continues(self, before: str, tag: str, joins: float, probabilities_C: np.ndarray) -> bool:
        """Whether a part belongs to the word that it touches, which has the tag `before`."""
        scheme, ids = self._scheme, self.setting.label_ids
        if CONTINUED in scheme.fillers and probabilities_C.argmax() == ids[CONTINUED]:
            return True
        if tag == (continued := scheme.continued(before)):
            # O after O says nothing, so there the commoner way of training stands.
            return joins > (0.5 if tag == scheme.outside else 0)
        # The more often training joined such a part, the surer the model must be to split it off.
        return joins > 0.5 and continued in ids and probabilities_C[ids[continued]] > 1 - joins

    def scores(self, items: Sequence[Item], predictions: Sequence[Values]) -> dict[str, Any]:
        scheme = self._scheme
        if any(item.bounds is not None for item in items):
            each = [self.spans(*pair, "spans") for pair in zip(items, predictions, strict=True)]
            scores = entity_scores([x["true"] for x in each], [x["found"] for x in each])
            scores["f1_over"] = "spans"
        else:
            gold, predicted = [item.label for item in items], [p["tags"] for p in predictions]
            scores = tag_scores(gold, predicted, scheme.has_entities, scheme.standard)
            scores["f1_over"] = "entities" if scheme.has_entities else "words"
        used = self.setting.spec.document_context and any(item.document for item in items)
        return scores | {"document_context": used}

    def spans(self, item: Item, prediction: Values, over: str) -> dict[str, list[Span]]:
        """Returns the `true` and the `found` spans of characters, where F1 is `over` those."""
        if over == "spans":
            found = [(e["label"], e["start"], e["end"]) for e in prediction["entities"]]
            return {"true": _spans(item, entity_spans(item.label)), "found": found}

        def spans(tags: Sequence[str]) -> list[Span]:
            if over == "words":
                return _spans(item, [(tag, at, at + 1) for at, tag in enumerate(tags)])
            return _spans(item, entity_spans(list(map(self._scheme.standard, tags))))

        return {"true": spans(item.label), "found": spans(prediction["tags"])}


def _is_raw(item: Item) -> bool:
    """The words of a text with spans are cut at those spans, so the model must not be told them."""
    return item.words is None or item.bounds is not None


def _by_token(part: Part, ids: list[int], offsets: list[tuple[int, int]]) -> list[_Tokenized]:
    """Makes a part of each token. The offsets count a space before the word, and the bytes of one
    character stay together."""
    starts, reached = {0: part.start}, 0
    for at, (start, end) in enumerate(offsets[: len(ids)]):
        if reached > 1 and start >= reached and start < end:
            starts[at] = part.start + start - 1
        reached = max(reached, end)
    cuts = itertools.pairwise([*starts.items(), (len(ids), part.end)])
    return [
        _Tokenized(Part(start, end, _MOSTLY if first else part.joins), ids[first:last])
        for (first, start), (last, end) in cuts
    ]


def _words_of(item: Item, parts: list[_Tokenized]) -> Iterator[int]:
    """Yields the index of each part's word. A token that a span cuts goes to that span."""
    starts = [start for start, _ in item.bounds or ()]
    for part, _, word in parts:
        if word is None:
            first = max(0, bisect.bisect_right(starts, part.start) - 1)
            within = range(first, bisect.bisect_left(starts, part.end))
            word = next((index for index in within if item.label[index] != "O"), first)
        yield word


def _spans(item: Item, of_words: Iterable[Span]) -> list[Span]:
    """Converts spans of words to spans of characters."""
    bounds = item.word_bounds
    return [(kind, bounds[a][0], bounds[b - 1][1]) for kind, a, b in of_words]


def _plan(spec: TaskSpec, train: Dataset) -> TaskSpec:
    """Records how the words are split, and adds any tag that their later parts need."""
    spec = with_classes(spec, train)
    splitter = learn_splitter(train.items, by_majority=bool(spec.benchmark))
    spec = replace(spec, word_joins=splitter.joins, tagged_marks=splitter.tagged_marks or "")
    if spec.benchmark:
        return spec
    if any(item.bounds is not None for item in train.items):
        longer = set(spec.labels)
    else:
        tagged = {pair for i in train.items for pair in zip(i.words or (), i.label, strict=True)}
        longer = {tag for word, tag in tagged if len(splitter.parts(word)) > 1}
    added = set(map(scheme_of(spec.labels).continued, longer)) - set(spec.labels)
    return replace(spec, labels=(*spec.labels, *sorted(added)))


def _notes(report: Values) -> list[str]:
    over = [f"F1 is over {_F1_IS_OVER[report['f1_over']]}"] if "f1_over" in report else []
    return [*over, f"document context was {'on' if report['document_context'] else 'off'}"]


def _finds_nothing(report: Values, _: object, predictions: Sequence[Values]) -> str | None:
    if "mcc" in report:  # Plain tags are scored as classes.
        return at_majority_class(report)
    if report["f1"] or not any(each["support"] for each in report["per_class"].values()):
        return None
    found = any(each["entities"] for each in predictions)
    return "none of the entities that it finds is right" if found else "it tags every word O"


TAG = TaskKind(
    schema=schemas.TAG,
    summary="a tag for each word",
    task=Tag,
    hf_task="TokenClassification",
    show=lambda one: "  ".join("{text} [{label}]".format_map(each) for each in one["entities"]),
    recipe=Recipe(epochs=3, batch_size=32, learning_rate=5e-5, length=128),
    plan=_plan,
    inputs=InputForm(("text", "words"), texts=1, usage='a text (--text), or {"words": [...]}'),
    settings=("stride", "document_context"),
    keeps_unused_labels=True,
    notes=_notes,
    weighted_metric=lambda spec: None if scheme_of(spec.labels).has_entities else "macro_f1",
    learned_nothing=_finds_nothing,
)
