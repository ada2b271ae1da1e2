"""Exact match and F1 for answers, by the rules of SQuAD's official scripts."""

import itertools
import re
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any

import regex

from bertjax.metrics.classes import share

RULES = ("squad", "squad2", "mixed")

_ASCII_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(?:a|an|the)\b")
_PUNCTUATION = regex.compile(r"\p{P}")
_HAN = regex.compile(r"\p{Han}")


def answer_scores(
    gold: Sequence[Sequence[str]], predicted: Sequence[str], rule: str = "squad"
) -> dict[str, Any]:
    """A question with no gold answers wants "".

    "squad" is the 1.1 script, or the 2.0 script if any question has no answer; "squad2" is always
    the latter. "mixed" also drops Unicode punctuation and takes each Han character as a word.
    """
    scores = _question_scores(gold, predicted, rule)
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
    """The t with the best F1, when a question is answered "" just if its margin is above t.

    `predicted` holds the best spans, and a margin is the null score less its span's.
    """
    answered = _question_scores(gold, predicted, rule)
    silent = _question_scores(gold, [""] * len(gold), rule)
    # Questions with one margin can only be decided together, and an infinite one is decided.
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
    return max(zip(totals, thresholds, strict=True), key=lambda p: (round(p[0], 9), -abs(p[1])))[1]


def _question_scores(
    gold: Sequence[Sequence[str]], predicted: Sequence[str], rule: str
) -> list[tuple[float, float]]:
    if rule not in RULES:
        raise ValueError(f"The rule {rule!r} is not one of {RULES}.")
    version_2 = rule == "squad2" or not all(gold)
    scores = []
    for texts, text in zip(gold, predicted, strict=True):
        answers, given = [_words(answer, rule) for answer in texts], _words(text, rule)
        if version_2:
            answers = [words for words in answers if words] or [[]]
        exact = float(given in answers)
        # Two empty answers match exactly, yet the 1.1 script gives them no F1.
        f1 = exact if version_2 and not given else max(_f1(words, given) for words in answers)
        scores.append((exact, f1))
    return scores


def _words(text: str, rule: str) -> list[str]:
    text = text.lower().translate(_ASCII_PUNCTUATION)
    if rule == "mixed":
        text = _PUNCTUATION.sub("", text)
    text = _ARTICLES.sub(" ", text)
    return (_HAN.sub(r" \g<0> ", text) if rule == "mixed" else text).split()


def _f1(wanted: list[str], given: list[str]) -> float:
    return share(2 * (Counter(wanted) & Counter(given)).total(), len(wanted) + len(given))


def _means(scores: Sequence[tuple[float, float]]) -> dict[str, float]:
    return {
        "exact_match": share(sum(exact for exact, _ in scores), len(scores)),
        "f1": share(sum(f1 for _, f1 in scores), len(scores)),
    }
