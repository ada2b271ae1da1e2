"""Runs a fine-tuned model over items, and scores its predictions."""

import collections
import dataclasses
import functools
import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypedDict, cast

import numpy as np
from jax import Array

from bertjax.config import EvaluateConfig, ModelConfig, Predicting, TaskSpec, Windowing
from bertjax.errors import DivergedError, UserError, plural
from bertjax.inference.forward import Reader
from bertjax.inference.network import Network
from bertjax.inference.scoring import score_reader
from bertjax.io.models import ModelSource
from bertjax.labelled.benchmark import Benchmark
from bertjax.labelled.items import Dataset, Item, label_key, model_name
from bertjax.tasks.decisions import with_given_threshold
from bertjax.tasks.kind import InputForm
from bertjax.tasks.kinds import check_setting_applies, kind_named, objective_for
from bertjax.tasks.labelled import Encoded, LabelledTask, Prediction, Scored, Setting
from bertjax.tasks.lm import LanguageModel, documents
from bertjax.tasks.outcomes import outcome_of, with_intervals
from bertjax.tasks.task import Params
from bertjax.tokenizer.compact import bounded_groups
from bertjax.tokenizer.special_tokens import count_spellings, report_spellings
from bertjax.tokenizer.unknown_tokens import OTHER_MODEL, report_unknown_tokens

log = logging.getLogger(__name__)

MOST_PROBABILITIES = 2**25
"""With more examples x labels than this, an evaluation keeps every probability only if its caller
holds all of the outputs anyway."""
_CHARACTERS_TOGETHER = 2**18
_LEAST_CHARACTERS = _CHARACTERS_TOGETHER // 256
_SPELLING = "spelling "
_USAGE_BY_TEXTS = (
    "a text, or a tuple of two",
    "one text",
    "two texts: --text and --pair, or a tuple",
)


class Predictor:
    """Holds the compiled programs of a task's head. Tasks with the same head can share them."""

    def __init__(
        self, network: Network, task: LabelledTask, rows: int | None = None, pack: bool = True
    ) -> None:
        tuning = objective_for(task)

        def features(params: Params, *rows: Array) -> Array:
            states = network.transform(params, *rows, keep_states=True).states
            return tuning.features(params, network.backend, states, rows)

        def head(params: Params, x: Array, labels: Array) -> Array:
            return tuning.head_scores(params, network.backend, x)

        make = functools.partial(Reader, network, features, head)
        self._reader = make(rows, pack) if task.head else score_reader(network, rows, pack)

    def read(
        self, task: LabelledTask, items: Iterable[Item], params: Params | None = None
    ) -> Iterator[Scored]:
        """Yields each item with the head's scores, in order. `params` replace the network's."""
        jobs = ((pair, len(pair[1].sequences), pair[1].sequences) for pair in encoded(task, items))
        for pair, outputs in self._reader.read(jobs, params):
            scored = Scored(*pair, list(outputs))
            if not all(np.isfinite(output).all() for output in scored.outputs):
                raise DivergedError(
                    f"The model's output is not finite for {scored.item.place or 'an input'}. Its "
                    "weights are damaged, or its training diverged: try a lower learning rate."
                )
            yield scored

    def predict(self, task: LabelledTask, items: Iterable[Item]) -> Iterator[Prediction]:
        """Yields each item's prediction. It then logs the long inputs and the unknown tokens."""
        counts: collections.Counter[str] = collections.Counter()
        for scored in self.read(task, items):
            count_input(counts, task, scored.encoded)
            yield cast(Prediction, task.predict(*scored))
        report_inputs(counts, task, "the inputs")


def count_input(counts: collections.Counter[str], task: LabelledTask, encoded: Encoded) -> None:
    """Adds to `counts` what `report_inputs` logs."""
    count(counts, encoded)
    unknown = task.setting.tokenizer.specials.unk
    for tokens in (sequence.tokens for sequence in encoded.sequences):
        counts.update(tokens=len(tokens), unknown=int(np.sum(tokens == unknown)))


def report_inputs(counts: collections.Counter[str], task: LabelledTask, name: str) -> None:
    """Logs how many inputs were too long, and the share of unknown tokens."""
    report_long_texts(counts, "inputs", task.setting.spec.length)
    report_unknown_tokens(counts["unknown"], counts["tokens"], name, OTHER_MODEL, stop=False)


def encoded(task: LabelledTask, items: Iterable[Item]) -> Iterator[tuple[Item, Encoded]]:
    """Yields each item with its encoding. Only a bounded group is in memory at once."""

    def size(item: Item) -> int:
        return max(sum(map(len, item.texts + item.choices)), _LEAST_CHARACTERS)

    for group in bounded_groups(items, size, _CHARACTERS_TOGETHER):
        for item, one in zip(group, task.encode(group), strict=True):
            yield item, one._replace(spellings=_spellings(task, item))


def _spellings(task: LabelledTask, item: Item) -> tuple[str, ...]:
    texts, tokenizer = item.texts + item.choices, task.setting.tokenizer
    found = count_spellings(tokenizer, texts)
    if found and isinstance(task, LanguageModel) and len(texts) == 1:
        found = count_spellings(tokenizer, documents(task.setting, texts[0]))
    return tuple(found.elements())


def count(counts: collections.Counter[str], one: Encoded) -> None:
    """Adds an input to the counts that report_long_texts logs."""
    counts.update(n=1, cut=one.cut, windowed=one.windowed)
    counts.update(_SPELLING + spelling for spelling in one.spellings)


def _tidied(counts: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the counts with any of spellings gathered under one key."""
    spellings = {k.removeprefix(_SPELLING): n for k, n in counts.items() if k.startswith(_SPELLING)}
    others = {key: value for key, value in counts.items() if not key.startswith(_SPELLING)}
    return others | ({"spellings": spellings} if spellings else {})


def report_long_texts(counts: Mapping[str, Any], what: str, length: int) -> None:
    """Logs how many inputs were cut or read in windows, and any special tokens' spellings."""
    of, cut, long = f"of the {counts['n']:,} {what}", counts["cut"], counts["windowed"]
    of = "text" if counts["n"] == 1 else of
    if cut:
        some = plural(cut, f"{of} was", f"{of} were")
        log.warning(f"{some} cut to fit {length} tokens (--length).")
    if long:
        some = plural(long, f"{of} is", f"{of} are")
        log.info(f"{some} over {length} tokens, and read in windows.")
    report_spellings(_tidied(counts).get("spellings", {}), f"the {what}")


def as_line(prediction: Mapping[str, Any], spec: TaskSpec) -> str:
    """Formats a prediction as one line, so that line N of the output belongs to input N."""
    text = str(prediction) if spec.own_task else kind_named(spec.kind).show(prediction)
    return " ".join(text.splitlines()) or "(none)"


def as_item(given: Any, spec: TaskSpec, number: int) -> Item:
    """Converts an input of `predict`: a text, a tuple of two, or a dict of the kind's keys."""
    form = kind_named(spec.kind).inputs
    keys, by_words = form.keys, "words" in form.keys
    shown = given
    if isinstance(given, str):
        given = {"text": given}
    elif isinstance(given, tuple) and len(given) == 2 and not by_words:
        given = dict(zip((keys[0], keys[-1]), given, strict=True))
    if isinstance(given, Mapping):
        parts = {"text" if key == "context" else key: value for key, value in given.items()}
        all_read = len(parts) == len(given) and parts.keys() <= set(keys)
        if all_read and (item := _item(parts, form, spec.texts)):
            # One text of a pair may be empty, as an email's subject may.
            enough = any if form.texts is None else all
            if not by_words and not enough(text.strip() for text in item.texts + item.choices):
                raise UserError(f"Input {number} has an empty text. Fill it in, or leave it out.")
            return item
    usage = form.usage or _USAGE_BY_TEXTS[spec.texts]
    raise UserError(
        f"Input {number} does not suit this model, which reads {usage}. It is {shown!r:.80}."
    )


def _item(parts: dict[str, Any], form: InputForm, trained_texts: int) -> Item | None:
    """Returns None if the parts do not make a whole input."""
    lists = {key: parts.pop(key) for key in ("choices", "words") if key in parts}
    if not all(isinstance(values, list | tuple) for values in lists.values()):
        return None
    texts = tuple(parts[key] for key in form.keys if key in parts)
    choices, words = tuple(lists.get("choices", ())), tuple(lists.get("words", ()))
    if not all(isinstance(text, str) for text in texts + choices + words):
        return None
    if "words" in lists:
        return None if texts else Item((" ".join(words),), words=words)
    if not texts or ("choices" in form.keys and len(choices) < 2):
        return None
    wanted = trained_texts if form.texts is None else form.texts
    return Item(texts, choices=choices) if wanted in (0, len(texts)) else None


def with_windowing(spec: TaskSpec, settings: Windowing, model: ModelConfig) -> TaskSpec:
    """Returns the spec with the length and the windows that the user asked for."""
    names = (field.name for field in dataclasses.fields(Windowing))
    given = {name: value for name in names if (value := getattr(settings, name)) is not None}
    if given.get("length", 0) > model.max_positions:
        raise UserError(
            f"--length is {settings.length}, and the model reads {model.max_positions} at most."
        )
    for name, value in given.items():
        if value and name != "length":
            check_setting_applies(name, spec.kind)
    # A kind that takes a stride has a result for each token, and reads windows at any length.
    if settings.length and "stride" not in kind_named(spec.kind).settings:
        given["cut"] = "always"
    return dataclasses.replace(spec, **given)


def with_settings(spec: TaskSpec, settings: Predicting, model: ModelConfig) -> TaskSpec:
    """Returns a trained model's spec with the user's labels, threshold and windows."""
    if settings.labels and not len(settings.labels) == len({*settings.labels}) == len(spec.labels):
        raise UserError(
            f"--labels must give {len(spec.labels)} different names, one for each of the model's: "
            f"{', '.join(spec.labels) or 'its outputs are not classes'}."
        )
    own = [label_key(name) for name in spec.labels]
    for old, new in zip(spec.labels, settings.labels, strict=False):
        if label_key(new) != label_key(old) and label_key(new) in own:
            log.warning(f"--labels goes by position, so what the model calls {old} is now {new}.")
    if settings.threshold:
        check_setting_applies("threshold", spec.kind)
    if spec.threshold is None and _is_imported_reader(spec):
        spec = dataclasses.replace(spec, threshold=0.0)
    renamed = dict(zip(spec.labels, settings.labels, strict=False))
    spec = dataclasses.replace(
        spec,
        labels=settings.labels or spec.labels,
        positive=spec.positive and renamed.get(spec.positive, spec.positive),
        cut="never" if spec.cut == "benchmark" else spec.cut,
    )
    spec = with_given_threshold(spec, settings.threshold, isinstance(settings, EvaluateConfig))
    return with_windowing(spec, settings, model)


def _may_abstain(spec: TaskSpec) -> bool:
    return not spec.labels and "threshold" in kind_named(spec.kind).settings


def _is_imported_reader(spec: TaskSpec) -> bool:
    """Nothing says whether such a model learned to abstain, so its own scores decide."""
    return not spec.texts and _may_abstain(spec)


def with_benchmark_threshold(spec: TaskSpec, dataset: Dataset) -> TaskSpec:
    """Returns the spec with a benchmark's rule on giving no answer, for a model that was not tuned
    to one: it may abstain only if some of the benchmark's questions have no answer."""
    if not _may_abstain(spec):
        return spec
    if any(item.label == () for item in dataset.items):
        return dataclasses.replace(spec, threshold=spec.threshold or 0.0)
    return dataclasses.replace(spec, threshold=None) if _is_imported_reader(spec) else spec


class Report(TypedDict, total=False):
    """A model's scores on one data set. The metrics depend on the task, and are fractions of one.

    A zero-shot task, or a task of your own, adds its own keys.
    """

    task: str
    """The benchmark, or the kind of task."""
    data: str
    """The name of the file or split."""
    n: int
    """The number of examples."""
    cut: int
    """How many examples were truncated."""
    windowed: int
    """How many examples were read in several windows."""
    spellings: dict[str, int]
    """How often each special token's spelling was read as text, if any was."""
    accuracy: float
    f1: float
    macro_f1: float
    mcc: float
    mrr: float
    precision: float
    recall: float
    roc_auc: float
    average_precision: float
    exact_match: float
    rouge_1: float
    rouge_2: float
    rouge_l: float
    generated: dict[str, Any]
    """For lm's completions: their `temperature` and `max_new_tokens`, and how many were
    `unfinished` at that limit, or `failed` since the prompt did not fit."""
    pearson: float
    spearman: float
    mse: float
    mae: float
    perplexity: float
    loss: float
    threshold: float
    """The positive class's threshold, unless it is a plain half. For span: that of no answer."""
    thresholds: dict[str, float]
    """The same for each label of multilabel, or for each of more than two weighted classes."""
    calibration: dict[str, list[float]]
    """The `temperatures` and `shifts` of a calibrated classifier."""
    positive: str
    """With two classes: the one whose f1, precision, recall and average_precision are given."""
    intervals: dict[str, list[float]]
    """The two ends of each metric's 95% bootstrap interval."""
    resampled: dict[str, Any]
    """What was resampled: the `unit` (examples, groups or queries) and their number `n`."""
    baselines: dict[str, float]
    """Each metric of a trivial answer, which needs no model."""
    baseline: str
    """What that answer is, such as: always predicts "spam"."""
    model: str
    """With several models: the one that this report is of."""
    difference: dict[str, Any]
    """With several models: this one's `scores` less those of the first, which `from` names, on the
    `n` examples that both were scored on, with the differences' `intervals`."""
    wrote: list[str]
    """In the last report: the files of --report and --errors."""
    majority: dict[str, Any]
    """The commonest `label`, and the `accuracy` of always predicting it."""
    unigrams: dict[str, float]
    """For lm: the `loss` of guessing each token by how common it is in the data."""
    per_class: dict[str, dict[str, Any]]
    """Each label's precision, recall, f1 and support. For classify and multilabel, also its roc_auc
    and average_precision, which are None if no example has the label."""
    confusion: dict[str, Any]
    """The `labels`, and their `counts` with a row for each true label. With over 200 classes,
    `pairs` of a true label, a predicted one and their count."""
    f1_over: str
    """For tag: whether F1 counts whole entities, spans of characters, or words."""
    has_answer: dict[str, float]
    """For span: the scores of the questions that have an answer, if some have none."""
    no_answer: dict[str, float]
    """For span: the scores of the questions that have none."""
    parts: dict[str, dict[str, float]]
    """The scores of each part of the set, such as RACE's high and middle."""
    trained: dict[str, Any]
    """If the model was trained on some examples: their number `n`, whether they are `left_out` of
    the other scores and, from `evaluate`, then their own metrics and any shared `groups`."""
    chose: dict[str, Any]
    """The same for the examples that chose the model's checkpoint."""
    similarity: str
    """For an embedder on scored pairs: how the vectors were compared, such as cosine."""
    passages: int
    """For a search: how many were searched for each query. The metrics are ndcg_at_k, recall_at_k,
    mrr_at_k and map_at_k, for each rank k of `at`."""
    queries: int
    """For a search in a table of `n` pairs: the distinct queries. Otherwise `n` counts those."""
    unjudged_queries: int
    """For retrieval: the queries that were left out, since no passage is relevant to them."""
    unknown_queries: int
    """For retrieval: the judged ids that no query has."""
    unknown_passages: int
    """For retrieval: the relevant ids that no passage has, which count as missed."""
    before_reranking: dict[str, float]
    """For retrieval with a reranker: the metrics of the search alone."""
    candidates: dict[str, float]
    """For retrieval with a reranker: how many passages `n` it got a query, and their `recall`."""
    source: ModelSource
    """The model's kind and revision. For a fine-tuning run, the starting model's."""
    versions: dict[str, str]
    """The versions of bertjax, JAX and the other libraries."""
    submission: str
    """The file that was written for a test server."""


class Evaluation(NamedTuple):
    report: dict[str, Any]
    predictions: list[Mapping[str, Any]]


def evaluate(task: LabelledTask, dataset: Dataset, scored: Iterable[Scored]) -> Evaluation:
    """Computes a data set's scores once, from all of its predictions."""
    counts: collections.Counter[str] = collections.Counter()
    items, predictions = dataset.items, list[Mapping[str, Any]]()
    kind = kind_named(task.setting.spec.kind)
    key = kind.unscored_key if type(task) is kind.task and not task.setting.ranked else None
    labels = len(task.setting.spec.labels)
    fits = isinstance(scored, list) or labels * len(items) <= MOST_PROBABILITIES
    for each in scored:
        count(counts, each.encoded)
        prediction = task.predict(*each)
        predictions.append(_compact(prediction, key, fits) if key and labels > 2 else prediction)
    report = {"data": dataset.name, **task.scores(items, predictions), **_tidied(counts)}
    if task.setting.spec.threshold is not None:
        report["threshold"] = task.setting.spec.threshold
    for part in sorted({item.part for item in items} - {""}):
        chosen = [at for at, item in enumerate(items) if item.part == part]
        scores = task.scores([items[at] for at in chosen], [predictions[at] for at in chosen])
        report.setdefault("parts", {})[part] = metrics_of(scores) | {"n": len(chosen)}
    return Evaluation(report, predictions)


def _compact(prediction: Mapping[str, Any], key: str, keeps: bool) -> dict[str, Any]:
    """Turns the dict with a value for every label into an array, or else leaves it out."""
    others = {name: value for name, value in prediction.items() if name != key}
    return others | ({key: np.fromiter(prediction[key].values(), np.float64)} if keeps else {})


def final_report(task: LabelledTask, dataset: Dataset, evaluation: Evaluation) -> dict[str, Any]:
    """Returns the report with an interval and a baseline for each score. That takes a thousand
    resamples, so it is for a result, and not for each evaluation during training."""
    report, predictions = evaluation
    return with_intervals(report, outcome_of(task, dataset.items, predictions, report))


def metrics_of(report: Mapping[str, Any]) -> dict[str, float]:
    """Returns a report's metrics: its floats, but for a threshold, which is a setting."""
    return {k: v for k, v in report.items() if isinstance(v, float) and k != "threshold"}


def scored_as(setting: Setting, benchmark: Benchmark | None, dataset: Dataset) -> Setting:
    """Returns the setting with a benchmark's rules of reading and of scoring, in the model's names
    for labels."""
    if benchmark is None:
        return setting
    positive = benchmark.positive and model_name(benchmark.positive, dataset, setting.spec.labels)
    return dataclasses.replace(
        setting,
        spec=dataclasses.replace(setting.spec, cut="always"),
        positive=positive,
        ranked=benchmark.ranked,
        answer_rule=benchmark.answer_rule,
    )
