"""Sentence embedding: a vector for each text, trained so that texts that belong together have a
high cosine."""

import functools
import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bertjax.batching.batches import Batch
from bertjax.config import ModelConfig
from bertjax.config.finetuning import EmbedderSpec
from bertjax.errors import UserError, plural
from bertjax.kernels.backend import Backend
from bertjax.kernels.dropout import Noise
from bertjax.labelled import schemas
from bertjax.labelled.benchmark import Recipe
from bertjax.labelled.items import MATCH, Item, text_key
from bertjax.metrics import number_scores, retrieval_scores
from bertjax.tasks import contrastive, vectors
from bertjax.tasks.classify import is_chance
from bertjax.tasks.kind import InputForm, TaskKind, Values
from bertjax.tasks.labelled import Encoded, Example, Head, Setting
from bertjax.tasks.task import Forward, Params
from bertjax.tasks.tuning import Tuning
from bertjax.tokenizer.frame import Frame, Marked, plain_frame

RANKED = 10
_COSINES_TOGETHER = 2**22


@dataclass(frozen=True)
class Embed:
    """Reads each text of an example by itself: the first as a query, and the others as passages."""

    setting: Setting
    _numbers: dict[bytes, int] = field(default_factory=dict, compare=False, repr=False)
    """A number for each distinct text that has been trained on, by its hash."""

    fields: ClassVar[dict[str, Any]] = {"cosine": float}

    @property
    def spec(self) -> EmbedderSpec:
        return self.setting.spec.embedder or EmbedderSpec()

    @property
    def head(self) -> Head:
        width = vectors.vector_width(self.spec, self.setting.model.hidden)
        return Head(vectors.HEAD, width, pooled=True, dropout=False)

    @property
    def metric(self) -> str:
        return metric_for(self.spec.scored)

    @functools.cached_property
    def _frame(self) -> Frame:
        return plain_frame(self.setting.model, self.setting.tokenizer)

    @functools.cached_property
    def skipped(self) -> dict[str, int]:
        """For each prompt, how many of a sequence's first tokens are not pooled."""
        counts = {}
        for prompt in vectors.pair_prompts(self.spec):
            size = len(self._tokenize(prompt, [""])[""]) if prompt else 0
            if size >= self._room:
                raise UserError(
                    f"The prompt fills the {self._room:,} tokens that are read. Give a shorter one."
                )
            is_pooled = self.spec.include_prompt or not prompt
            counts[prompt] = 0 if is_pooled else len(self._frame.before) + size
        return counts

    @property
    def _room(self) -> int:
        return self.setting.spec.length - self._frame.overhead(1)

    def _tokenize(self, prompt: str, texts: Iterable[str]) -> dict[str, list[int]]:
        distinct = list(dict.fromkeys(texts))
        encode = vectors.prompt_encoder(self.setting.tokenizer, prompt, self.spec.lowercase)
        return {text: one.ids for text, one in zip(distinct, encode(distinct), strict=True)}

    def encode(self, items: Sequence[Item]) -> list[Encoded]:
        """A sequence's one mark is its first pooled token."""
        query, passage = vectors.pair_prompts(self.spec)
        firsts = self._tokenize(query, (item.texts[0] for item in items))
        others = self._tokenize(passage, (text for item in items for text in _texts(item)[1:]))

        def sequence(ids: list[int], prompt: str) -> Marked:
            skipped = self.skipped[prompt]
            kept = ids[-self._room :] if self.spec.keeps_end else ids[: self._room]
            tokens = self._frame.join(kept).tokens
            # Without special tokens, a text that adds no token to its prompt has none to pool.
            tokens = np.pad(tokens, (0, max(0, skipped + 1 - len(tokens))), "edge")
            return Marked(tokens, np.array([skipped]))

        def encode(item: Item) -> Encoded:
            each = [
                (firsts[item.texts[0]], query),
                *((others[x], passage) for x in _texts(item)[1:]),
            ]
            cut = any(len(ids) > self._room for ids, _ in each)
            return Encoded([sequence(*one) for one in each], cut)

        return list(map(encode, items))

    def examples(self, item: Item, encoded: Encoded) -> list[Example]:
        """A mark's label is the pair's score or, for a match, its text's number."""
        labels = [item.label if self.spec.scored else self._number(x) for x in _texts(item)]
        pairs = zip(encoded.sequences, labels, strict=True)
        return [[one._replace(labels=np.array([label])) for one, label in pairs]]

    def _number(self, text: str) -> int:
        digest = hashlib.blake2b(text_key(text).encode(), digest_size=12).digest()
        return self._numbers.setdefault(digest, len(self._numbers))

    def losses(self, scores: Array, forward: Forward) -> Array:
        raise TypeError("An embedder's loss belongs to the whole batch: see Embedding.joint_sums.")

    def predict(self, item: Item, encoded: Encoded, outputs: list[np.ndarray]) -> dict[str, Any]:
        """An item with a label is about to be scored, so its `vectors` are kept."""
        vectors_ND = np.concatenate(outputs)
        first, second = _unit(vectors_ND[:2])
        kept = {} if item.label is None else {"vectors": vectors_ND}
        return {"cosine": float(first @ second), **kept}

    def scores(self, items: Sequence[Item], predictions: Sequence[Values]) -> dict[str, Any]:
        """Adds the main metric at each nested width, as in ndcg_at_10_width_64."""
        is_scored = items[0].label is not MATCH
        score, metric = _correlations if is_scored else _search_scores, metric_for(is_scored)

        def at(width: int | None) -> dict[str, Any]:
            return score(items, unit_vectors(predictions, width))

        return at(None) | {f"{metric}_width_{n}": at(n)[metric] for n in self.spec.widths}


def metric_for(scored: bool) -> str:
    return "spearman" if scored else f"ndcg_at_{RANKED}"


def unit_vectors(predictions: Sequence[Values], width: int | None = None) -> list[np.ndarray]:
    return [_unit(each["vectors"][:, :width]) for each in predictions]


def _texts(item: Item) -> tuple[str, ...]:
    return item.texts + item.choices


def _unit(x_ND: np.ndarray) -> np.ndarray:
    return x_ND / np.maximum(np.linalg.norm(x_ND, axis=-1, keepdims=True), 1e-12)


def _correlations(items: Sequence[Item], units: Sequence[np.ndarray]) -> dict[str, Any]:
    scores = number_scores([item.label for item in items], [x[0] @ x[1] for x in units])
    return {name: scores[name] for name in ("spearman", "pearson")}


class Search(NamedTuple):
    """Each query's best passages and its relevant ones. An id is a text's `text_key`."""

    queries: list[Item]
    rankings: list[list[str]]
    grades: list[dict[str, int]]
    passages: dict[str, str]


def _search_scores(items: Sequence[Item], units: Sequence[np.ndarray]) -> dict[str, Any]:
    found = search(items, units)
    scores = retrieval_scores(found.rankings, found.grades, at=(RANKED,))
    return {**scores, "queries": len(found.queries), "passages": len(found.passages)}


def search(items: Sequence[Item], units: Sequence[np.ndarray]) -> Search:
    """Searches for each distinct anchor among all the set's positives and negatives, but for the
    anchor's own text. A tie goes to the wrong passage."""
    queries: dict[str, np.ndarray] = {}
    passages: dict[str, np.ndarray] = {}
    grades: dict[str, dict[str, int]] = {}
    asked: dict[str, Item] = {}
    texts: dict[str, str] = {}
    for item, unit_ND in zip(items, units, strict=True):
        anchor, *others = map(text_key, _texts(item))
        queries.setdefault(anchor, unit_ND[0])
        asked.setdefault(anchor, Item(item.texts[:1], None, anchor, item.place, group=item.group))
        texts.update(zip(others, _texts(item)[1:], strict=True))
        passages.update(zip(others, unit_ND[1:], strict=True))
        grades.setdefault(anchor, {})[others[0]] = 1
    keys, passages_PD = list(passages), np.stack(list(passages.values()))
    places = {key: at for at, key in enumerate(keys)}

    def ranking(anchor: str, cosines_P: np.ndarray) -> list[str]:
        is_right_P = np.zeros(len(keys), bool)
        is_right_P[[places[key] for key in grades[anchor]]] = True
        count = min(RANKED + 1, len(keys))
        near = np.flatnonzero(cosines_P >= np.partition(cosines_P, -count)[-count])
        best = (keys[at] for at in near[np.lexsort((is_right_P[near], -cosines_P[near]))[:count]])
        return [key for key in best if key != anchor or key in grades[anchor]]

    anchors, size = list(queries), max(1, _COSINES_TOGETHER // len(keys))
    rankings: list[list[str]] = []
    for some in (anchors[start : start + size] for start in range(0, len(anchors), size)):
        rankings += map(ranking, some, np.stack([queries[key] for key in some]) @ passages_PD.T)
    return Search(list(asked.values()), rankings, list(grades.values()), texts)


@dataclass(frozen=True)
class Embedding(Tuning):
    """The JointObjective that trains an Embed task."""

    @property
    def _task(self) -> Embed:
        return cast(Embed, self.task)

    def heads(self, model: ModelConfig, backend: Backend) -> dict[str, nn.Module]:
        spec = self._task.spec
        return (
            {vectors.HEAD: vectors.Projection(spec, model.hidden)}
            if vectors.has_weights(spec)
            else {}
        )

    def features(
        self,
        params: Params,
        backend: Backend,
        states: Sequence[Array],
        rows: Sequence[Array],
        noise: Noise | None = None,
    ) -> Array:
        """Returns rows that have each sequence's pooled states at its mark."""
        x_RLD, (_, positions_RL, _, ids_RL) = states[-1].astype(jnp.float32), rows

        def pooled(skipped: int) -> Array:
            pool = functools.partial(
                vectors.pool_row, modes=self._task.spec.pooling, skipped=skipped
            )
            return jax.vmap(pool)(x_RLD, positions_RL, ids_RL)

        # Prompts of two lengths fill different places of the rows.
        return functools.reduce(jnp.add, map(pooled, sorted({*self._task.skipped.values()})))

    def head_scores(
        self, params: Params, backend: Backend, x: Any, noise: Noise | None = None
    ) -> Any:
        module = vectors.Projection(self._task.spec, self.task.setting.model.hidden)
        return module.apply({"params": params["heads"].get(vectors.HEAD, {})}, x, noise)

    def vectors(self, forward: Forward) -> Array:
        batch, params, backend = forward.batch, forward.params, forward.backend
        pooled_STD = forward.read(
            "marks", self.features(params, backend, forward.states, batch[:4])
        )
        marks = batch.tables["marks"]
        return self.head_scores(
            params, backend, pooled_STD, forward.noise(marks["example"], marks["member"])
        )

    def counts(self, batch: Batch) -> dict[str, Array]:
        """CoSENT is one term for the whole batch. The other loss has one for each example."""
        examples = batch.tables["marks"]["example"].max()
        return {"task_loss": jnp.minimum(examples, 1) if self._task.spec.scored else examples}

    def sums(self, forward: Forward) -> dict[str, Array]:
        return self.joint_sums(self.vectors(forward), forward.batch, forward.backend)

    def joint_sums(self, vectors_ASTD: Array, batch: Batch, backend: Backend) -> dict[str, Array]:
        """Adds up the loss of the whole vectors and of each nested width."""
        spec, marks = self._task.spec, batch.tables["marks"]
        texts = contrastive.find_texts(
            {k: backend.place(x, "whole").ravel() for k, x in marks.items()}
        )
        vectors_ND = backend.place(vectors_ASTD, "whole").reshape(-1, vectors_ASTD.shape[-1])
        loss = contrastive.cosent_loss if spec.scored else contrastive.in_batch_loss
        units = (vectors.normalized(vectors_ND[:, :width]) for width in (None, *spec.widths))
        return {"task_loss": jnp.stack([loss(x_ND, texts, spec.scale) for x_ND in units]).sum()}


def _at_chance(report: Values, items: Sequence[Item], _: object) -> str | None:
    if "spearman" in report and is_chance(report["spearman"], len(items)):
        return "its cosines follow the scores no better than luck explains"
    return None


def _notes(report: Values) -> list[str]:
    if "passages" not in report:
        return []
    queries = plural(report["queries"], "query is", "queries are each")
    return [f"{queries} searched for among {plural(report['passages'], 'passage')}"]


EMBED = TaskKind(
    schema=schemas.EMBED,
    summary="a vector for each text, to be compared by cosine",
    task=Embed,
    objective=Embedding,
    hf_task=None,
    show="{cosine:.4f}".format_map,
    recipe=Recipe(epochs=1, batch_size=64, learning_rate=2e-5, length=128),
    inputs=InputForm(
        texts=2, usage="a pair: --text and --pair, or a tuple. For vectors, use embed"
    ),
    makes_vectors=True,
    has_head_dropout=False,
    notes=_notes,
    learned_nothing=_at_chance,
)
