"""A BERT's masked loss on a corpus, with masks that depend on the tokens and the seed alone."""

import contextlib
import dataclasses
import hashlib
import logging
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bertjax import bootstrap
from bertjax.batching.corpus import Corpus, Extent
from bertjax.batching.examples import Marked, Picks
from bertjax.batching.masked import MaskedExamples
from bertjax.batching.order import Salt, fold, permute
from bertjax.batching.shared_text import overlaps
from bertjax.config import CorpusConfig, EvaluateConfig, ObjectiveConfig, VocabularyConfig
from bertjax.config.fields import flatten
from bertjax.errors import UserError, plural
from bertjax.evaluate.retrieval import refuse_others
from bertjax.evaluate.trained_text import find_trained
from bertjax.inference.model import Model, load
from bertjax.inference.scoring import greedy_reader
from bertjax.io import files
from bertjax.io.sources import find_sources
from bertjax.labelled.items import Item
from bertjax.measures import BY_FREQUENCY, Measure
from bertjax.prepare.building import describe, prepare
from bertjax.prepare.own_data import OwnData, with_own_data
from bertjax.prepare.store import TokenStore, is_store, open_store
from bertjax.sharding import hosts
from bertjax.tasks.kind import Values
from bertjax.tasks.outcomes import OUTCOME, Outcome
from bertjax.terminal import show_progress
from bertjax.tokenizer.tokenizer import Tokenizer
from bertjax.tokenizer.unknown_tokens import report_unknown_tokens

log = logging.getLogger(__name__)

TASK = "mlm"
LENGTH = 128
"""The same for every model, so that two are compared on the same sequences."""
# Every target is shown as [MASK]: a token that is shown unchanged, or replaced, tests less.
_OBJECTIVE = ObjectiveConfig(nsp=False, short_share=0.0, random_share=0.0, keep_share=0.0)
_READING = ("encoding", "delimiter", "header", "quoting", "sheet")
_SETTINGS = (*_READING, "text_column", "corpus", "length", "seed", "overlap", "batch_size", "pack")
_MASKED_TOGETHER = 1024
_LEAST_DOCUMENTS = 20
"""With fewer, the intervals resample sequences, and say nothing of other documents."""


class Scored(NamedTuple):
    """What a model made of a corpus."""

    sums_N3: np.ndarray
    """Each sequence's targets, their summed loss, and how many of them were predicted."""
    counts_V: np.ndarray
    """How often each token was a target."""
    masks: str
    """A hash of the masked sequences and their targets."""


def refuse_settings(config: EvaluateConfig) -> None:
    """Raises if a setting of this task is given, for use with the others."""
    if config.corpus != CorpusConfig():
        raise UserError(f"The --corpus flags are for --task {TASK}. Give that, or leave them out.")


def run(config: EvaluateConfig, data: OwnData = None) -> dict[str, Any]:
    """Scores the model on config.data or on `data`, which are read as `pretrain` reads them."""
    _check(config, data is not None)
    reading = _reading(config)
    hosts.join(config.hosts)
    model = load(config.model, **config.placement)
    length = _checked_length(config, model)
    with _opened(config, reading, model.tokenizer, data) as (store, scratch):
        hosts.check_alike(flatten(config) | {"the data's hash": store.fingerprint})
        name, text = config.data or "the given texts", Corpus([store])
        unknown, tokens = store.total("unknown"), describe(store)["tokens"]
        remedy = "They are easy to predict, which flatters the scores."
        report_unknown_tokens(unknown, tokens, name, remedy, stop=False)
        examples = MaskedExamples(text, model.tokenizer, _OBJECTIVE, length, scratch, model.config)
        count = min(config.limit or len(examples), len(examples))
        chosen = np.sort(permute(np.arange(count), len(examples), fold(config.seed, Salt.ORDER)))
        models = config.model, *config.other_models
        trained = hosts.on_leader(lambda: find_trained(models, text, model.tokenizer))
        copies, searched, doubts = trained
        spans = examples.spans(fold(config.seed))[chosen]
        is_seen = _is_mostly_within(spans, text, [Extent(*row) for row in copies])
        if drops := _drops_seen(config, name, is_seen):
            chosen, spans = chosen[~is_seen], spans[~is_seen]
        scored = score(model, examples, chosen, config)
        documents = examples.chunks.document_ends.searchsorted(spans[:, 0], "right")
    report = {
        "task": TASK,
        "data": name,
        "n": len(chosen),
        **_means(scored.sums_N3),
        "targets": int(scored.counts_V.sum()),
        "tokens": int(np.diff(spans).sum()),
        "corpus_tokens": tokens,
        "length": length,
        "seed": config.seed,
        "masks": scored.masks,
        "exposure": {"searched": searched, "unknown": doubts},
        OUTCOME: _outcome(scored, documents),
    }
    if drops and is_seen.any():
        return report | {"trained": {"n": int(is_seen.sum()), "left_out": True}}
    return report | _seen_apart(name, scored, is_seen)


def _check(config: EvaluateConfig, has_texts: bool) -> None:
    refuse_others(config, _SETTINGS, "a masked loss")
    for name in ("report", "errors"):
        if getattr(config, name):
            raise UserError(f"--{name} is for labelled examples, and not a corpus. Leave it out.")
    if config.split:
        raise UserError("A corpus has no --split. Give its file, or a data set's split, as --data.")
    if has_texts and config.data:
        raise UserError("Texts were given, so config.data would be ignored. Leave it out.")
    if not (has_texts or config.data):
        raise UserError("There is nothing to score. Give --data PATH.")


def _reading(config: EvaluateConfig) -> CorpusConfig:
    """Returns config.corpus, with the settings that evaluate also has under its own names."""
    own = {name: getattr(config, name) for name in _READING}
    own["text_field"] = ",".join(config.text_column) or None
    given = {name: value for name, value in own.items() if value is not None}
    for name, value in given.items():
        if getattr(config.corpus, name) not in (None, value):
            flags = "text-column" if name == "text_field" else name, name.replace("_", "-")
            raise UserError("--{} and --corpus.{} disagree. Give one of them.".format(*flags))
    for name, value in vars(config.corpus).items():
        if value and name.startswith(("phrase", "entity")):
            flag = name.replace("_", "-")
            raise UserError(f"Single tokens are masked, so --corpus.{flag} is idle. Leave it out.")
    return dataclasses.replace(config.corpus, **given)


def _checked_length(config: EvaluateConfig, model: Model) -> int:
    """Returns the most tokens in a sequence, or raises if the model cannot fill masks."""
    if model.config.direction != "both":
        raise UserError(
            f"A masked loss needs a bidirectional model, but {config.model} reads one way. For "
            "its perplexity, give --task lm."
        )
    model._network.require_mlm_head("A masked loss")
    if model.tokenizer.specials.mask is None or not model._network.frame.before:
        raise UserError(
            f"The tokenizer of {config.model} lacks [CLS], [SEP] or [MASK]. Give a model that was "
            "trained to fill masks."
        )
    most = model.config.max_positions
    if (config.length or 0) > most:
        raise UserError(f"--length is {config.length}, but the model reads {most} at most.")
    return config.length or min(LENGTH, most)


@contextlib.contextmanager
def _opened(
    config: EvaluateConfig, reading: CorpusConfig, tokenizer: Tokenizer, data: OwnData
) -> Iterator[tuple[TokenStore, Path]]:
    """Yields the corpus as a token store, and a temporary folder."""
    with tempfile.TemporaryDirectory(prefix="bertjax-", ignore_cleanup_errors=True) as folder:
        scratch = Path(folder)
        if config.data and is_store(path := files.any_path(config.data)):
            if reading != CorpusConfig():
                raise UserError(f"{path} is tokenized already. Leave out the flags for reading it.")
            if (store := open_store(path)).tokenizer != tokenizer.fingerprint:
                raise UserError(
                    f"{path} was made with another tokenizer than that of {config.model}, or "
                    "another --special-tokens. Give its text as --data."
                )
        else:
            entries = VocabularyConfig(data=(config.data,) * bool(config.data), corpus=reading)
            with with_own_data(entries, data) as entries:
                sources = find_sources(entries.data, reading.exclude)
                store = prepare(sources, scratch / "store", tokenizer, reading)
        yield store, scratch


def masked_sequences(examples: MaskedExamples, chosen: np.ndarray, seed: int) -> Iterator[Marked]:
    """Yields the chosen examples, marked at their targets. An example's masks are the same in any
    sample."""
    for first in range(0, len(chosen), _MASKED_TOGETHER):
        index = chosen[first : first + _MASKED_TOGETHER]
        key = fold(seed, Salt.EXAMPLE, index)
        draft = examples.draft(Picks(index, key, key))
        filled = draft.fill(np.arange(len(index)))
        marks = filled.tables["mlm"]
        cuts = np.searchsorted(marks.sequence, np.arange(1, len(index)))
        yield from map(
            Marked,
            np.split(filled.tokens, np.cumsum(draft.lengths)[:-1]),
            np.split(marks.position, cuts),
            np.split(marks.values["label"], cuts),
        )


def score(
    model: Model, examples: MaskedExamples, chosen: np.ndarray, config: EvaluateConfig
) -> Scored:
    size = model.tokenizer.vocab_size
    reader = greedy_reader(model._network, np.zeros(size, bool), config.batch_size, config.pack)
    sums_N3, counts_V, masks = np.zeros((len(chosen), 3)), np.zeros(size, int), hashlib.sha256()
    jobs = ((x, 1, [x]) for x in masked_sequences(examples, chosen, config.seed))
    with show_progress("Scoring", len(chosen), "sequences") as progress:
        for number, (sequence, [outputs]) in enumerate(reader.read(jobs)):
            logprob, right, _ = outputs.sum(axis=0, dtype=float)
            sums_N3[number] = len(outputs), -logprob, right
            np.add.at(counts_V, labels := np.asarray(sequence.labels), 1)
            masks.update(np.concatenate([sequence.tokens, labels]).astype("<i4").tobytes())
            progress(number + 1)
    return Scored(sums_N3, counts_V, masks.hexdigest()[:12])


def _means(sums_N3: np.ndarray) -> dict[str, float]:
    targets, nats, right = sums_N3.sum(axis=0).tolist()
    return {"loss": nats / targets, "accuracy": right / targets}


def _outcome(scored: Scored, documents: np.ndarray) -> Outcome:
    """Returns the sequences as examples, which two models share only if all their masks agree."""
    shares = scored.counts_V[scored.counts_V > 0] / scored.counts_V.sum()
    baselines = {"loss": float(-shares @ np.log(shares)), "accuracy": float(shares.max())}

    def measure(_: Sequence[Item], some: Sequence[Values]) -> Measure:
        targets, nats, right = np.array([each["sums"] for each in some]).T
        scorer = bootstrap.together(
            bootstrap.means({"loss": nats}, bounded=False, sizes=targets),
            bootstrap.means({"accuracy": right}, sizes=targets),
        )
        return Measure(scorer, baselines, f"sees no context, and {BY_FREQUENCY}")

    has_groups = len(np.unique(documents)) >= _LEAST_DOCUMENTS
    items = [Item((), id=scored.masks, group=str(x) * has_groups) for x in documents.tolist()]
    return Outcome(TASK, items, [{"sums": row} for row in scored.sums_N3.tolist()], measure)


def _is_mostly_within(spans: np.ndarray, text: Corpus, copies: list[Extent]) -> np.ndarray:
    """Returns, for each span of a corpus of whole stores, whether the copies hold half of it."""
    edges = np.cumsum([0, *(entry.tokens for _, entry in text.shards)])
    rows = np.array(copies, np.int64).reshape(-1, 3)
    parts, own, _ = overlaps(spans, rows[:, 1:] + edges[rows[:, :1]])
    return 2 * np.bincount(own, np.diff(parts)[:, 0], len(spans)) >= np.diff(spans)[:, 0]


def _drops_seen(config: EvaluateConfig, name: str, is_seen: np.ndarray) -> bool:
    """By default, text that any of the models trained on is left out, unless that is all of it."""
    if config.overlap == "drop" and is_seen.all():
        raise UserError(f"All of {name} was trained on. Give other text, or leave out --overlap.")
    if config.overlap:
        return config.overlap == "drop"
    return not is_seen.all()


def _seen_apart(name: str, scored: Scored, is_seen: np.ndarray) -> dict[str, Any]:
    """Returns the report's parts for the sequences that were trained on, and for the others."""
    if not (count := int(is_seen.sum())):
        return {}
    log.warning(
        f"The training text has {count:,} of the {plural(len(is_seen), 'sequence')} of {name}, "
        "which flatters the scores."
    )
    parts = {"trained": {"n": count, "left_out": False, **_means(scored.sums_N3[is_seen])}}
    if count < len(is_seen):
        parts["unseen"] = {"n": len(is_seen) - count, **_means(scored.sums_N3[~is_seen])}
    return parts
