"""Multiple choice by likelihood: the Children's Book Test, Winograd schemas and HellaSwag."""

import itertools
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from bertjax.errors import UserError
from bertjax.evaluate.likelihood import Ending, ending, ending_scores, is_cut
from bertjax.evaluate.protocol import Report, Trial, placed_lines, placed_rows, read_bytes
from bertjax.labelled.benchmark import Split
from bertjax.labelled.items import Item
from bertjax.tasks.outcomes import of_scores

log = logging.getLogger(__name__)

BLANK = "XXXXX"
WSC_SIZE = 273
_POSSESSIVE = ("my", "his", "her", "its", "our", "their")
_DETERMINERS = ("a", "an", "the", *_POSSESSIVE)


def read_cbt(path: Path, split: Split, encoding: str | None) -> list[Item]:
    """Reads questions of numbered sentences. The last has a blank, its answer and candidates."""
    items: list[Item] = []
    sentences: list[str] = []
    for place, line in (pair for pair in placed_lines(path, encoding) if pair[1].strip()):
        number, _, rest = line.partition(" ")
        if number != str(len(sentences) + 1):
            raise UserError(f"{place} should start with {len(sentences) + 1}. Give CBT's own file.")
        sentence, *fields = re.split(r"\t+", rest.strip())
        sentences.append(sentence)
        if not fields:
            continue
        choices = tuple(filter(None, fields[-1].split("|")))
        if BLANK not in sentence or len(fields) != 2 or fields[0] not in choices:
            raise UserError(
                f"{place} should have a sentence with {BLANK}, its answer, and candidates that "
                "include it, with tabs between the three. Mend the line."
            )
        items.append(Item((" ".join(sentences),), choices.index(fields[0]), choices=choices))
        sentences = []
    if sentences:
        raise UserError(f"{path} ends within a question. Copy or download it again.")
    return items


def score_cbt(trial: Trial, items: Sequence[Item]) -> Report:
    detokenizer, detokenize = trial.detokenizer()

    def endings(item: Item) -> list[Ending]:
        before, _, after = detokenize(item.texts[0]).rpartition(BLANK)
        context = before.rstrip()
        return [ending(trial, context, before[len(context) :] + c + after) for c in item.choices]

    scores, report = _scores(trial, list(map(endings, items)))
    totals = [[choice.sum() for choice in each] for each in scores]
    return {**_accuracies(items, accuracy=totals), **report, "detokenizer": detokenizer}


def read_winograd(path: Path, split: Split, encoding: str | None) -> list[Item]:
    """An item's two texts stand before and after the pronoun, which each choice replaces."""
    try:
        schemas = ElementTree.fromstring(read_bytes(path)).findall("schema")
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UserError(f"{path} is not valid XML ({error}). Give WSCollection.xml.") from None
    if len(schemas) > WSC_SIZE:
        log.info(f"The standard set is the first {WSC_SIZE} of the {len(schemas)} in {path}.")
    items = []
    for number, schema in enumerate(schemas[:WSC_SIZE], 1):
        names = ("text/txt1", "text/pron", "text/txt2", "correctAnswer")
        before, pronoun, after, right = (" ".join(schema.findtext(n, "").split()) for n in names)
        answers = [" ".join((answer.text or "").split()) for answer in schema.iter("answer")]
        if not (pronoun and len(answers) == 2 and all(answers) and right.strip(".") in ("A", "B")):
            raise UserError(
                f"{path}, schema {number} should have a pronoun, two answers, and A or B as the "
                "correct one. Mend or remove it."
            )
        choices = tuple(_in_place_of(pronoun, answer) for answer in answers)
        after = " " * (after[:1] not in ".,;:!?") + after
        items.append(Item((before, after), "AB".index(right[0]), choices=choices))
    return items


def _in_place_of(pronoun: str, answer: str) -> str:
    if pronoun[0].isupper():
        answer = answer[0].upper() + answer[1:]
    elif answer.split()[0].lower() in _DETERMINERS:
        answer = answer[0].lower() + answer[1:]
    return answer + "'s" * (pronoun.lower() in _POSSESSIVE)


def score_winograd(trial: Trial, items: Sequence[Item]) -> Report:
    """One forward pass gives both scores: of the whole sentence, and of what follows the choice."""
    parts = [
        [ending(trial, f"{item.texts[0]} {c}".lstrip(), item.texts[1]) for c in item.choices]
        for item in items
    ]
    wholes = [[Ending(trial.opening + part.ids, 1) for part in each] for each in parts]
    scores, report = _scores(trial, wholes)
    full = [[choice.sum() for choice in each] for each in scores]
    partial = [
        [
            choice[part.first + len(trial.opening) - 1 :].sum()
            for choice, part in zip(*pair, strict=True)
        ]
        for pair in zip(scores, parts, strict=True)
    ]
    return _accuracies(items, accuracy=partial, full_accuracy=full) | report


def read_hellaswag(path: Path, split: Split, encoding: str | None) -> list[Item]:
    """Builds each context as lm-evaluation-harness does."""
    items = []
    for place, row in placed_rows(
        path, encoding, activity_label=str, ctx_a=str, ctx_b=str, endings=list
    ):
        choices = tuple(_without_markup(str(text)) for text in row["endings"])
        if str(row.get("label")) not in map(str, range(len(choices))):
            raise UserError(
                f"{place} has the label {row.get('label')!r}, which is not a whole number from 0 "
                f"to {len(choices) - 1}. Give the original validation set."
            )
        context = f"{row['activity_label']}: {row['ctx_a']} {row['ctx_b'].capitalize()}"
        items.append(Item((_without_markup(context),), int(row["label"]), choices=choices))
    return items


def _without_markup(text: str) -> str:
    """wikiHow's passages have tags such as [title] and [step]."""
    return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")


def score_hellaswag(trial: Trial, items: Sequence[Item]) -> Report:
    def endings(item: Item) -> list[Ending]:
        context = item.texts[0].rstrip()
        return [
            ending(trial, context, f"{item.texts[0][len(context) :]} {c}") for c in item.choices
        ]

    scores, report = _scores(trial, list(map(endings, items)))
    totals = [[choice.sum() for choice in each] for each in scores]
    means = [
        [total / max(1, len(text)) for total, text in zip(each, item.choices, strict=True)]
        for each, item in zip(totals, items, strict=True)
    ]
    return _accuracies(items, accuracy=totals, normalized_accuracy=means) | report


def _scores(trial: Trial, endings: list[list[Ending]]) -> tuple[list[list[np.ndarray]], Report]:
    """The log-probabilities of the tokens of each choice of each item."""
    flat = iter(ending_scores(trial, list(itertools.chain.from_iterable(endings))))
    cut = sum(any(is_cut(trial, choice) for choice in each) for each in endings)
    return [[next(flat) for _ in each] for each in endings], {"length": trial.length, "cut": cut}


def _accuracies(items: Sequence[Item], **scores: Sequence[Sequence[float]]) -> Report:
    chance = float(np.mean([1 / len(item.choices) for item in items]))
    right = {name: _right(items, each) for name, each in scores.items()}
    return of_scores(items, right, dict.fromkeys(scores, chance), "picks at random")


def _right(items: Sequence[Item], scores: Sequence[Sequence[float]]) -> list[bool]:
    return [np.argmax(each) == item.label for item, each in zip(items, scores, strict=True)]
