"""Metrics, as fractions of one. Each is computed once over all of a data set's predictions."""

import itertools
import logging
import math
import re
import string
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import regex

log = logging.getLogger(__name__)

_ANSWER_RULES = ("squad", "squad2", "mixed")
_ASCII_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(?:a|an|the)\b")
_PUNCTUATION = regex.compile(r"\p{P}")
_HAN = regex.compile(r"\p{Han}")

# IOB and IOBES, with BILOU's and BMES's letters. Only B and I may go without a type.
_ENTITY_TAG = re.compile(r"[BIESLUM]-.+|[BI]")
_CONTINUES = "IMEL"
_CLOSES = "ELSU"
_UNTYPED = "entity"

_LARGEST_MATRIX = 200
"""With more classes than this, only the cells of a confusion matrix that are not 0 are kept."""

ROUGE = {"rouge_1": "rouge1", "rouge_2": "rouge2", "rouge_l": "rougeLsum"}


def class_scores(
    gold: Sequence[str],
    predicted: Sequence[str],
    labels: Sequence[str],
    positive: str | None = None,
    probabilities: np.ndarray | None = None,
) -> dict[str, Any]:
    """Scores one class for each example. `f1` is that of `positive`, or else the macro average.

    A gold label that is not among `labels` counts as a mistake. `probabilities` has a row for each
    example and a column for each of `labels`, and adds ROC AUC and average precision.
    """
    pairs = Counter(zip(gold, predicted, strict=True))
    wanted, given = Counter(gold), Counter(predicted)
    names = _all_names(labels, wanted, given)
    right = Counter({name: pairs[name, name] for name in names})
    per_class = _scores_by_class(names, right, wanted, given)
    macro = _macro_f1(per_class, wanted + given)
    if probabilities is not None:
        _add_ranking_scores(per_class, labels, [(name,) for name in gold], probabilities)
    confusion: dict[str, Any] = {"pairs": [[*pair, count] for pair, count in pairs.most_common()]}
    if len(names) <= _LARGEST_MATRIX:
        confusion = {"labels": names, "counts": [[pairs[a, b] for b in names] for a in names]}
    return {
        "accuracy": _share(right.total(), len(gold)),
        "f1": macro if positive is None else per_class.get(positive, {"f1": 0.0})["f1"],
        "macro_f1": macro,
        "mcc": _mcc(right.total(), wanted, given),
        **({} if positive is None else _positive_scores(per_class, positive)),
        "majority": _majority(gold),
        "per_class": per_class,
        "confusion": confusion,
    }


def multilabel_scores(
    gold: Sequence[Collection[str]],
    predicted: Sequence[Collection[str]],
    labels: Sequence[str],
    probabilities: np.ndarray | None = None,
) -> dict[str, Any]:
    """Scores a set of labels for each example. `f1` is the micro average, and `accuracy` the share
    of sets that are wholly right. `average_precision` is the mean over the labels in `gold`."""
    pairs = [(set(a), set(b)) for a, b in zip(gold, predicted, strict=True)]
    wanted = Counter(name for a, _ in pairs for name in a)
    given = Counter(name for _, b in pairs for name in b)
    right = Counter(name for a, b in pairs for name in a & b)
    per_class = _scores_by_class(_all_names(labels, wanted, given), right, wanted, given)
    ranking = {}
    if probabilities is not None:
        _add_ranking_scores(per_class, labels, gold, probabilities)
        each = [per_class[name]["average_precision"] or 0.0 for name in wanted]
        ranking = {"average_precision": fmean(each or [0.0])}
    baseline = _majority([tuple(sorted(a)) for a, _ in pairs])
    return {
        "f1": _match_scores(right.total(), wanted.total(), given.total())["f1"],
        "macro_f1": _macro_f1(per_class, wanted + given),
        "accuracy": _share(sum(a == b for a, b in pairs), len(pairs)),
        **ranking,
        "majority": {**baseline, "label": list(baseline["label"])},
        "per_class": per_class,
    }


def probabilities_of(predictions: Sequence[Mapping[str, Any]]) -> np.ndarray | None:
    """Returns the predictions' probabilities as a matrix, or None if they were not kept."""
    if not predictions or "probabilities" not in predictions[0]:
        return None
    rows = (each["probabilities"] for each in predictions)
    return np.array([list(row.values()) if isinstance(row, dict) else row for row in rows])


def true_and_merits(
    gold: Sequence[Collection[str]], labels: Sequence[str], probabilities_NC: np.ndarray
) -> Iterator[tuple[str, tuple[np.ndarray, np.ndarray]]]:
    """Yields each of the `labels` that occurs, with where it does and its probabilities."""
    members = defaultdict(list)
    for at, names in enumerate(gold):
        for name in names:
            members[name].append(at)
    for name, merits_N in zip(labels, probabilities_NC.T, strict=True):
        if name in members:
            yield name, (np.bincount(members[name], minlength=len(gold)) > 0, merits_N)


def ranking_scores(is_true_N: np.ndarray, merits_N: np.ndarray) -> dict[str, float | None]:
    """Returns scikit-learn's ROC AUC and average precision, or None where one is not defined.

    Its own functions would take minutes over thousands of classes, or over a bootstrap's weights.
    """
    cells_N, levels = ranking_cells(is_true_N, merits_N)
    roc_auc, precision = ranking_areas(np.bincount(cells_N, minlength=3 * levels).reshape(3, -1))
    has_true, has_false = is_true_N.any(), not is_true_N.all()
    return {
        "roc_auc": float(roc_auc) if has_true and has_false else None,
        "average_precision": float(precision) if has_true else None,
    }


def ranking_cells(is_true_N: np.ndarray, merits_N: np.ndarray) -> tuple[np.ndarray, int]:
    """Returns each example's cell in a flattened table [3, L], and L.

    The L levels are the true examples' merits, falling, between an empty first and last one. The
    rows hold the false examples just above a level, those at it, and the true ones at it.
    """
    levels_L = np.concatenate([[-np.inf], np.unique(-merits_N[is_true_N]), [np.inf]])
    level_N = np.searchsorted(levels_L, -merits_N)
    row_N = (levels_L[level_N] == -merits_N).astype(np.intp) + is_true_N
    return row_N * len(levels_L) + level_N, len(levels_L)


def ranking_areas(table_3L: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns ROC AUC and average precision from the totals of ranking_cells, [..., 3, L]."""
    above_L, tied_L, true_L = np.moveaxis(table_3L, -2, 0)
    false_L, found_L = np.cumsum(above_L + tied_L, -1), np.cumsum(true_L, -1)
    false, true, tiny = false_L[..., -1], found_L[..., -1], np.finfo(float).tiny
    in_order = false * true - np.vecdot(true_L, false_L) + np.vecdot(true_L, tied_L) / 2
    precisions = np.vecdot(true_L, found_L / (found_L + false_L + tiny))
    return np.maximum(in_order, 0) / (false * true + tiny), precisions / (true + tiny)


def _add_ranking_scores(
    per_class: dict[str, dict[str, Any]],
    labels: Sequence[str],
    gold: Sequence[Collection[str]],
    probabilities_NC: np.ndarray,
) -> None:
    columns = true_and_merits(gold, labels, probabilities_NC)
    found = {name: ranking_scores(*pair) for name, pair in columns}
    undefined = dict.fromkeys(("roc_auc", "average_precision"))
    for name, scores in per_class.items():
        scores |= {**found.get(name, undefined), "support": scores.pop("support")}


def _positive_scores(per_class: Mapping[str, Mapping[str, Any]], positive: str) -> dict[str, Any]:
    own = per_class.get(positive, {})
    scores = {name: own.get(name, 0.0) for name in ("precision", "recall")}
    scores |= {x: own[x] for x in ("roc_auc", "average_precision") if own.get(x) is not None}
    if "roc_auc" in own and "roc_auc" not in scores:
        log.warning(f"There is no ROC AUC, since all of the labels, or none, are {positive}.")
    return scores | {"positive": positive}


def answer_scores(
    gold: Sequence[Sequence[str]], predicted: Sequence[str], rule: str = "squad"
) -> dict[str, Any]:
    """Returns exact match and F1 by SQuAD's official rules. With no gold answers, "" is right.

    "squad" is the 1.1 script, or the 2.0 script if any question has no answer; "squad2" is always
    the latter. "mixed" also drops Unicode punctuation and takes each Han character as a word.
    """
    scores = question_scores(gold, predicted, rule)
    result: dict[str, Any] = _means(scores)
    if not all(gold):
        for name, answerable in (("has_answer", True), ("no_answer", False)):
            some = [s for s, texts in zip(scores, gold, strict=True) if bool(texts) == answerable]
            result[name] = {**_means(some), "support": len(some)}
    return result


def best_threshold(
    gold: Sequence[Sequence[str]],
    predicted: Sequence[str],
    margins: Sequence[float],
    rule: str = "squad",
) -> float:
    """Returns the threshold with the best F1, if a question whose margin is above it gets "".

    `predicted` holds the best spans, and a margin is the null score less its span's.
    """
    answered = question_scores(gold, predicted, rule)
    silent = question_scores(gold, [""] * len(gold), rule)
    # Questions with equal margins switch together, and no threshold changes an infinite one.
    gains: dict[float, float] = {}
    for margin, (_, yes), (_, no) in zip(map(float, margins), answered, silent, strict=True):
        if abs(margin) < float("inf"):
            gains[margin] = gains.get(margin, 0.0) + yes - no
    if not gains:
        return 0.0
    steps = sorted(gains)
    room = max(1.0, abs(steps[0]) / 1024), max(1.0, abs(steps[-1]) / 1024)
    between = [a / 2 + b / 2 for a, b in itertools.pairwise(steps)]
    # The middle of two neighbouring floats may round up to the second.
    between = [t if t < b else a for t, a, b in zip(between, steps, steps[1:], strict=False)]
    thresholds = [steps[0] - room[0], *between, steps[-1] + room[1]]
    totals = itertools.accumulate((gains[margin] for margin in steps), initial=0.0)
    # Of equally good ones, the nearest to 0 strays least from the model's own choice.
    best = max(zip(totals, thresholds, strict=True), key=lambda p: (round(p[0], 9), -abs(p[1])))[1]
    return short_decimal(best, min(abs(best - step) for step in steps))


def short_decimal(threshold: float, gap: float) -> float:
    """Rounds a threshold to the fewest digits that move it by at most a quarter of the `gap` to
    the nearest example, so that it is easy to type and gives the same labels."""
    rounded = (float(f"{threshold:.{digits}g}") for digits in range(1, 18))
    return next(each for each in rounded if abs(each - threshold) <= gap / 4)


def question_scores(
    gold: Sequence[Sequence[str]], predicted: Sequence[str], rule: str
) -> list[tuple[float, float]]:
    """Returns each question's exact match and F1."""
    if rule not in _ANSWER_RULES:
        raise ValueError(f"The rule {rule!r} is not one of {_ANSWER_RULES}.")
    version_2 = rule == "squad2" or not all(gold)
    scores = []
    for texts, text in zip(gold, predicted, strict=True):
        answers, given = (
            [answer_words(answer, rule) for answer in texts],
            answer_words(text, rule),
        )
        if version_2:
            answers = [words for words in answers if words] or [[]]
        exact = float(given in answers)
        # Two empty answers match exactly, yet the 1.1 script gives them no F1.
        f1 = (
            exact
            if version_2 and not given
            else max(_overlap_f1(words, given) for words in answers)
        )
        scores.append((exact, f1))
    return scores


def answer_words(text: str, rule: str) -> list[str]:
    """Returns the words by which answers are compared: no case, punctuation or articles."""
    text = text.lower().translate(_ASCII_PUNCTUATION)
    if rule == "mixed":
        text = _PUNCTUATION.sub("", text)
    text = _ARTICLES.sub(" ", text)
    return (_HAN.sub(r" \g<0> ", text) if rule == "mixed" else text).split()


def _overlap_f1(wanted: list[str], given: list[str]) -> float:
    return _share(2 * (Counter(wanted) & Counter(given)).total(), len(wanted) + len(given))


def _means(scores: Sequence[tuple[float, float]]) -> dict[str, float]:
    return {
        "exact_match": _share(sum(exact for exact, _ in scores), len(scores)),
        "f1": _share(sum(f1 for _, f1 in scores), len(scores)),
    }


def is_entity_scheme(labels: Iterable[str]) -> bool:
    """Whether the tags mark entities, as B-PER and I-PER do, rather than classes of words."""
    inside = set(labels) - {"O"}
    return bool(inside) and all(_ENTITY_TAG.fullmatch(label) for label in inside)


def entity_spans(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    """Returns each entity's type, first word and end. As in conlleval, an inside tag that follows
    no entity of its type begins one."""
    spans: list[tuple[str, int, int]] = []
    unfinished = None
    for index, tag in enumerate(tags):
        if not _ENTITY_TAG.fullmatch(tag):
            unfinished = None
            continue
        kind = tag[2:] or _UNTYPED
        start = spans.pop()[1] if tag[0] in _CONTINUES and kind == unfinished else index
        spans.append((kind, start, index + 1))
        unfinished = None if tag[0] in _CLOSES else kind
    return spans


def tag_scores(
    gold: Sequence[Sequence[str]],
    predicted: Sequence[Sequence[str]],
    entities: bool = True,
    standard: Callable[[str], str] = str,
) -> dict[str, Any]:
    """Scores a tag for each word: by whole `entities`, or else as classes. Accuracy is by words.

    Take `entities` from the model's labels, so that one stray tag in the data cannot switch it.
    `standard` respells a tag for entity_spans.
    """
    if [len(tags) for tags in gold] != [len(tags) for tags in predicted]:
        raise ValueError("There must be one predicted tag for each word.")
    gold_words = [tag for tags in gold for tag in tags]
    predicted_words = [tag for tags in predicted for tag in tags]
    if not entities:
        labels = sorted({*gold_words, *predicted_words})
        return class_scores(gold_words, predicted_words, labels)

    true, found = (
        [entity_spans(list(map(standard, tags))) for tags in side] for side in (gold, predicted)
    )
    scores = entity_scores(true, found)
    right_words = sum(a == b for a, b in zip(gold_words, predicted_words, strict=True))
    by_words = {"accuracy": _share(right_words, len(gold_words)), "majority": _majority(gold_words)}
    per_class = scores.pop("per_class")
    return scores | by_words | {"per_class": per_class}


def entity_scores(
    gold: Sequence[Iterable[tuple[str, int, int]]],
    predicted: Sequence[Iterable[tuple[str, int, int]]],
) -> dict[str, Any]:
    """Scores each text's entities. One is right if its type, start and end all are."""
    true, found = (
        {(*span, index) for index, spans in enumerate(side) for span in spans}
        for side in (gold, predicted)
    )
    right, wanted, given = (Counter(e[0] for e in some) for some in (true & found, true, found))
    per_class = _scores_by_class(sorted(wanted + given), right, wanted, given)
    overall = _match_scores(right.total(), len(true), len(found))
    macro = _macro_f1(per_class, per_class)
    return {"f1": overall.pop("f1"), **overall, "macro_f1": macro, "per_class": per_class}


def rouge_scores(gold: Sequence[str], predicted: Sequence[str]) -> dict[str, float]:
    """Returns ROUGE's F1 over stemmed words. Texts have a sentence a line, for ROUGE-Lsum."""
    from rouge_score import rouge_scorer, tokenizers

    stemming = tokenizers.DefaultTokenizer(use_stemmer=True)
    scorer = rouge_scorer.RougeScorer(list(ROUGE.values()), tokenizer=stemming)
    each = [scorer.score(*pair) for pair in zip(gold, predicted, strict=True)]
    means = {ours: fmean(one[theirs].fmeasure for one in each) for ours, theirs in ROUGE.items()}
    return means | {"rouge_average": fmean(means.values())}


def bleu_scores(gold: Sequence[str], predicted: Sequence[str]) -> dict[str, Any]:
    """Returns sacreBLEU's corpus score and its signature."""
    import sacrebleu

    metric = sacrebleu.BLEU()
    score = metric.corpus_score(predicted, [gold]).score
    return {"bleu": score / 100, "signature": str(metric.get_signature())}


def coqa_scores(gold: Sequence[Sequence[str]], predicted: Sequence[str]) -> dict[str, float]:
    """Returns CoQA's official scores: the best match, with each gold answer left out in turn."""
    turns = [
        [answer_scores([[answer]], [text], "squad2") for answer in answers]
        for answers, text in zip(gold, predicted, strict=True)
    ]

    def mean_best(scores: list[float]) -> float:
        return fmean(max(scores[:at] + scores[at + 1 :] or scores) for at in range(len(scores)))

    return {
        name: fmean(mean_best([each[name] for each in turn]) for turn in turns)
        for name in ("f1", "exact_match")
    }


def number_scores(gold: Sequence[float], predicted: Sequence[float]) -> dict[str, float]:
    """Returns the correlations and the mean errors of a regression."""
    from scipy import stats

    wanted, given = np.asarray(gold, np.float64), np.asarray(predicted, np.float64)
    if wanted.shape != given.shape or not np.isfinite([wanted, given]).all():
        raise ValueError("There must be one finite prediction for each finite label.")
    pearson = spearman = 0.0
    if len(wanted) > 1 and np.ptp(wanted) and np.ptp(given):
        pearson = float(stats.pearsonr(wanted, given).statistic)
        spearman = float(stats.spearmanr(wanted, given).statistic)
    else:
        log.warning("Correlations are given as 0: the labels or the predictions are all equal.")
    errors, count = np.abs(wanted - given), max(len(wanted), 1)
    return {
        "pearson": pearson,
        "spearman": spearman,
        "mse": float(np.square(errors).sum() / count),
        "mae": float(errors.sum() / count),
    }


def mean_reciprocal_rank(
    questions: Sequence[str], right: Sequence[bool], merits: Sequence[float]
) -> float:
    """Returns the MRR of each question's candidates, ranked by merit. A question with no right
    candidate counts as 0, and a tie goes to the wrong candidate."""
    candidates = defaultdict(list)
    for question, is_right, merit in zip(questions, right, merits, strict=True):
        candidates[question].append((-merit, is_right))
    return fmean(
        next((1 / rank for rank, (_, is_right) in enumerate(sorted(each), 1) if is_right), 0.0)
        for each in candidates.values()
    )


def retrieval_scores(
    rankings: Iterable[Sequence[Any]],
    grades: Iterable[Mapping[Any, float]],
    at: Collection[int] = (10,),
) -> dict[str, float]:
    """Returns the means over queries of ndcg_at_k, recall_at_k, mrr_at_k and map_at_k, for each k.

    A ranking is a query's passages, best first. Its `grades` give each judged passage's relevance,
    and one must be above 0. nDCG's gain is the grade, as in trec_eval. Average precision is divided
    by k where more than k passages are relevant, as in sentence-transformers.
    """
    return {name: fmean(each) for name, each in query_scores(rankings, grades, at).items()}


def query_scores(
    rankings: Iterable[Sequence[Any]], grades: Iterable[Mapping[Any, float]], at: Collection[int]
) -> dict[str, list[float]]:
    """Returns the values of which retrieval_scores gives the means, one for each query."""
    values = defaultdict(list)
    for ranking, judged in zip(rankings, grades, strict=True):
        if not (ideal := sorted((grade for grade in judged.values() if grade > 0), reverse=True)):
            raise ValueError("Each query needs a relevant passage.")
        for k in at:
            gains = [max(judged.get(passage, 0), 0) for passage in ranking[:k]]
            ranks = [rank for rank, gain in enumerate(gains, 1) if gain]
            precisions = sum(found / rank for found, rank in enumerate(ranks, 1))
            values[f"ndcg_at_{k}"].append(discounted(gains) / discounted(ideal[:k]))
            values[f"recall_at_{k}"].append(len(ranks) / len(ideal))
            values[f"mrr_at_{k}"].append(1 / ranks[0] if ranks else 0.0)
            values[f"map_at_{k}"].append(precisions / min(k, len(ideal)))
    return dict(values)


def discounted(gains: Iterable[float]) -> float:
    """Returns the discounted cumulative gain of a ranking."""
    return sum(gain / math.log2(rank + 1) for rank, gain in enumerate(gains, 1))


def _share(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


def _match_scores(right: int, wanted: int, given: int) -> dict[str, float]:
    return {
        "precision": _share(right, given),
        "recall": _share(right, wanted),
        "f1": _share(2 * right, wanted + given),
    }


def _scores_by_class(
    names: Iterable[str], right: Counter[str], wanted: Counter[str], given: Counter[str]
) -> dict[str, dict[str, Any]]:
    return {
        name: {**_match_scores(right[name], wanted[name], given[name]), "support": wanted[name]}
        for name in names
    }


def _macro_f1(per_class: Mapping[str, Mapping[str, float]], seen: Collection[str]) -> float:
    """Averages over the classes `seen` in the labels or the predictions. Others have no F1."""
    return fmean(per_class[name]["f1"] for name in seen) if seen else 0.0


def _majority(gold: Sequence[Any]) -> dict[str, Any]:
    """Returns the commonest label and its accuracy. A tie goes to the first by name."""
    counts = Counter(gold)
    label = max(sorted(counts), key=counts.__getitem__, default="")
    return {"label": label, "accuracy": _share(counts[label], len(gold))}


def _all_names(labels: Sequence[str], *seen: Iterable[str]) -> list[str]:
    return [*labels, *sorted(set().union(*seen) - set(labels))]


def _mcc(right: int, wanted: Counter[str], given: Counter[str]) -> float:
    """From the classes' totals alone. scikit-learn would build the whole confusion matrix."""
    if len(wanted) < 2 or len(given) < 2:
        log.warning("MCC is given as 0: the labels or the predictions are all of one class.")
        return 0.0

    def chance(one: Counter[str], other: Counter[str]) -> int:
        return sum(count * other[name] for name, count in one.items())

    n = wanted.total()
    spreads = (n * n - chance(wanted, wanted)) * (n * n - chance(given, given))
    return (right * n - chance(wanted, given)) / math.sqrt(spreads)
