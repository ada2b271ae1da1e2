"""The zero-shot tasks in which the model generates text.

They are CoQA, Natural Questions, a story like the paper's about unicorns, summaries of CNN and
Daily Mail after "TL;DR:", and WMT-14 translation after example pairs "source = target".
"""

import dataclasses
import hashlib
import html
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bertjax.batching.order import fold
from bertjax.config import Reading
from bertjax.errors import UserError
from bertjax.evaluate.likelihood import Ending, ending_scores
from bertjax.evaluate.protocol import Report, Trial, placed_lines, placed_rows, with_fields
from bertjax.inference.continuation import Generation
from bertjax.io.file_formats import format_of
from bertjax.io.text import read_text
from bertjax.labelled import benchmark
from bertjax.labelled.benchmark import Part, Split
from bertjax.labelled.items import Item
from bertjax.metrics import answer_scores, bleu_scores, coqa_scores, rouge_scores
from bertjax.tasks.outcomes import of_scores
from bertjax.terminal import counted
from bertjax.tokenizer.sentences import ends_with_stop, sentence_starts

_GREEDY_LINE: dict[str, Any] = {"temperature": 0.0, "stop": ("\n",)}


class Prompt(NamedTuple):
    text: str
    """A text that is too long loses its start."""
    hint: str | None = None
    """Text to put after `text`. If it is given, a text that is too long loses its end instead."""
    group: str = ""
    """Prompts of one group share a prefix, so they are batched together and it is read once."""


class _Generated(NamedTuple):
    prompts: list[list[int]]
    generations: list[Generation]
    report: Report


def _generate(
    trial: Trial, prompts: Sequence[Prompt], most: int, whole: bool = False, **sampling: Any
) -> _Generated:
    """Continues each prompt by up to `most` tokens, and never by over half the context.

    With `whole`, a prompt that does not fit is an error, and is not cut.
    """
    config = trial.config
    most = config.max_new_tokens or min(most, trial.length // 2)
    if (room := trial.length - most) < 1:
        raise UserError(f"--max-new-tokens must leave room for a prompt in {trial.length} tokens.")
    fitted = [_fitted(trial, prompt, room) for prompt in prompts]
    if whole and any(cut for _, cut in fitted):
        raise UserError(
            f"The prompt has over {room:,} tokens, which is all that fit beside {most:,} new ones. "
            f"Lower --max-new-tokens, or give --length {trial.length} to cut the prompt's start."
        )
    ids = [tokens for tokens, _ in fitted]
    # Prompts of similar length waste the least on padding.
    order = sorted(range(len(ids)), key=lambda at: (prompts[at].group, -len(ids[at])))
    sampling |= {"max_new_tokens": most, "seed": config.seed, "batch_size": config.batch_size}
    sampling |= {"generation_config": False}  # The protocol decides how to decode, not the model.

    def generations() -> Iterator[Generation]:
        for _, group in itertools.groupby(order, lambda at: prompts[at].group):
            yield from trial.model.generate((ids[at] for at in group), **sampling)

    made = dict(zip(order, counted(generations(), f"of {len(ids):,} texts"), strict=True))
    report = {
        "length": trial.length,
        "cut": sum(cut for _, cut in fitted),
        "max_new_tokens": most,
        "unfinished": sum(each.finish == "length" for each in made.values()),
    }
    return _Generated(ids, [made[at] for at in range(len(ids))], report)


def _fitted(trial: Trial, prompt: Prompt, room: int) -> tuple[list[int], bool]:
    """Returns the prompt's tokens cut to `room`, and whether any were lost."""
    ids, hint = trial.encode(prompt.text), trial.encode(prompt.hint or "")
    kept = ids if prompt.hint is None else ids[: max(0, room - len(hint))] + hint
    return kept[-room:], len(ids) + len(hint) > room


def sentences(text: str) -> list[str]:
    """Splits a text into sentences. A line's end also ends one."""
    starts = [*sentence_starts(text, wrapped=False), len(text)]
    return [text[start:end].strip() for start, end in itertools.pairwise(starts)]


CONFIDENT_SHARE = 0.01
EXAMPLE_ANSWERS = (
    ("what is the capital city of portugal", "Lisbon"),
    ("who painted the girl with a pearl earring", "Johannes Vermeer"),
    ("when did the first modern olympics open", "1896"),
    ("how many strings does a cello have", "four"),
    ("which river flows through budapest", "the Danube"),
)


def read_coqa(path: Path, split: Split, encoding: str | None) -> list[Item]:
    """An item is a turn. Its texts are the story and the dialogue up to its answer."""
    items = []
    for place, row in placed_rows(path, encoding, story=str, questions=list, answers=list):
        more = row.get("additional_answers") or {}
        lists = [row["questions"], row["answers"], *(more.values() if type(more) is dict else [0])]
        if any(not isinstance(turns, list) or len(turns) != len(lists[0]) for turns in lists):
            raise UserError(f"{place} should have an answer to each question. Mend or remove it.")
        dialogue = ""
        for turn in zip(*lists, strict=True):
            question, *answers = (_said(each, place) for each in turn)
            dialogue += f"\nQ: {question}\nA:"
            items.append(Item((row["story"].strip(), dialogue), tuple(answers)))
            dialogue += f" {answers[0]}"
    return items


def _said(turn: Any, place: str) -> str:
    return with_fields(turn, f"Each turn of {place}", input_text=str)["input_text"].strip()


def _scored(
    score: Callable[[Sequence[Any], Sequence[str]], dict[str, float]],
    items: Sequence[Item],
    texts: Sequence[str],
    trivial: Sequence[str],
    baseline: str,
) -> Report:
    """Returns the means of each text's scores. `baseline` says what the `trivial` texts are."""
    each = [score([item.label], [text]) for item, text in zip(items, texts, strict=True)]
    scores = {name: [one[name] for one in each] for name in each[0]}
    return of_scores(items, scores, score([item.label for item in items], trivial), baseline)


def _commonest_answer(items: Sequence[Item]) -> tuple[list[str], str]:
    [(answer, _)] = Counter(item.label[0] for item in items).most_common(1)
    return [answer] * len(items), f"always answers {answer!r}"


def score_coqa(trial: Trial, items: Sequence[Item]) -> Report:
    prompts = [Prompt("\n".join(item.texts), group=item.texts[0]) for item in items]
    generated = _generate(trial, prompts, 32, **_GREEDY_LINE)
    texts = [each.text.strip() for each in generated.generations]
    stories = [dataclasses.replace(item, group=item.texts[0]) for item in items]
    return {
        **_scored(coqa_scores, stories, texts, *_commonest_answer(items)),
        **generated.report,
        "texts": texts,
    }


def read_natural(path: Path, split: Split, encoding: str | None) -> list[Item]:
    items = []
    for place, row in placed_rows(path, encoding, question=str, answer=list):
        if not row["answer"]:
            raise UserError(f"{place} has no answer. Mend or remove it.")
        items.append(Item((row["question"].strip(),), tuple(map(str, row["answer"]))))
    return items


def score_natural(trial: Trial, items: Sequence[Item]) -> Report:
    """Scores exact matches. An answer's confidence is its probability, with the line's end."""
    asked = [item.texts[0].removesuffix("?") for item in items]
    examples = [pair for pair in EXAMPLE_ANSWERS if pair[0] not in map(str.lower, asked)]
    start = "".join(f"Q: {question}?\nA: {answer}\n" for question, answer in examples)
    generated = _generate(trial, [Prompt(f"{start}Q: {q}?\nA:") for q in asked], 16, **_GREEDY_LINE)
    pairs = zip(generated.prompts, generated.generations, strict=True)
    scores = ending_scores(trial, [Ending(ids + new.ids, len(ids)) for ids, new in pairs])
    texts = [each.text.strip() for each in generated.generations]
    ranked = sorted(range(len(items)), key=lambda at: -scores[at].sum())
    confident = ranked[: math.ceil(CONFIDENT_SHARE * len(items))]

    def exact_match(gold: Sequence[Sequence[str]], given: Sequence[str]) -> dict[str, float]:
        return {"exact_match": answer_scores(gold, given)["exact_match"]}

    sure = exact_match([items[at].label for at in confident], [texts[at] for at in confident])
    return {
        **_scored(exact_match, items, texts, *_commonest_answer(items)),
        "confident_exact_match": sure["exact_match"],
        "confident": len(confident),
        "examples": len(examples),
        **generated.report,
        "texts": texts,
    }


STORY_SAMPLES = 10
_STORY_PROMPT = (
    "Surveyors mapping a flooded salt mine in northern Chile have come upon a colony of otters "
    "that keeps a library. Stranger still, the animals insisted on seeing the team's membership "
    "cards before they would let anyone in."
)
STORY_ITEMS = (Item((_STORY_PROMPT,)),) * STORY_SAMPLES


def read_story(path: Path, split: Split, encoding: str | None) -> list[Item]:
    """The whole file is the prompt."""
    return [Item((read_text(str(path), encoding).strip(),))] * STORY_SAMPLES


def score_story(trial: Trial, items: Sequence[Item]) -> Report:
    prompts, own = [Prompt(item.texts[0]) for item in items], bool(trial.config.data)
    generated = _generate(trial, prompts, 256, whole=own and not trial.config.length, top_k=40)
    texts = [each.text for each in generated.generations]
    return {
        **generated.report,
        "seed": trial.config.seed,
        "prompt": items[0].texts[0],
        "texts": texts,
    }


_SUMMARY_HINTS = {"tldr": "\nTL;DR:", "no-hint": ""}
SUMMARY_VARIANTS = (*_SUMMARY_HINTS, "random-3", "lead-3")
_SUMMARY_SENTENCES = 3


def read_summaries(path: Path, split: Split, encoding: str | None) -> list[Item]:
    """Reads a table, or a split's list of URLs, whose hashes name the .story files."""
    if format_of(str(path), Reading(encoding=encoding)) != "text":
        table = placed_rows(path, encoding, article=str, highlights=str)
        return [Item((row["article"].strip(),), row["highlights"].strip()) for _, row in table]
    near = (path.parent, path.absolute().parent.parent)
    homes = [home / site / "stories" for home in near for site in ("cnn", "dailymail")]
    lines = (pair for pair in placed_lines(path, encoding) if pair[1].strip())
    return [_story(homes, place, address.strip(), encoding) for place, address in lines]


def _story(homes: list[Path], place: str, address: str, encoding: str | None) -> Item:
    name = hashlib.sha1(address.encode(), usedforsecurity=False).hexdigest() + ".story"
    places = (home / f"{name}{end}" for end in ("", ".gz") for home in homes)
    if (file := next(filter(Path.is_file, places), None)) is None:
        raise UserError(
            f"{place} should be the address of a story, but there is no {name} in cnn/stories or "
            "dailymail/stories beside the list or its folder. Unpack both there, or give a table."
        )
    article, *highlights = read_text(str(file), encoding).split("@highlight")
    if not highlights:
        raise UserError(f"{file} has no @highlight. Copy or download it again.")
    return Item((_joined(article),), "\n".join(map(_joined, highlights)))


def _joined(text: str) -> str:
    """Joins lines, adding a full stop to captions and highlights, as See et al. (2017) do."""
    lines = filter(None, map(str.strip, text.splitlines()))
    return " ".join(line if ends_with_stop(line) else f"{line} ." for line in lines)


def score_summaries(trial: Trial, items: Sequence[Item]) -> Report:
    texts, report = [item.texts[0] for item in items], {}
    if trial.variant in _SUMMARY_HINTS:
        generated = _generate(
            trial, [Prompt(text, _SUMMARY_HINTS[trial.variant]) for text in texts], 100, top_k=2
        )
        texts, report = [each.text for each in generated.generations], generated.report
    elif trial.config.length or trial.config.max_new_tokens:
        raise UserError(f"{trial.variant} runs no model. Leave out --length and --max-new-tokens.")
    split = list(map(sentences, texts))
    if trial.variant == "random-3":
        split = [_drawn(each, trial.config.seed, number) for number, each in enumerate(split)]
    texts = ["\n".join(each[:_SUMMARY_SENTENCES]) for each in split]
    seed = {} if trial.variant == "lead-3" else {"seed": trial.config.seed}
    leads = ["\n".join(sentences(item.texts[0])[:_SUMMARY_SENTENCES]) for item in items]
    scores = _scored(rouge_scores, items, texts, leads, "copies the first three sentences")
    return {**scores, **report, **seed, "texts": texts}


def _drawn(every: list[str], seed: int, number: int) -> list[str]:
    chosen = np.argsort(fold(seed, number, np.arange(len(every))))[:_SUMMARY_SENTENCES]
    return [every[at] for at in sorted(chosen)]


EXAMPLE_TRANSLATIONS = (
    {
        "en": "The city council approved the new budget on Tuesday.",
        "fr": "Le conseil municipal a approuvé le nouveau budget mardi.",
    },
    {
        "en": '"We do not know when the road will reopen," said the mayor.',
        "fr": '"Nous ne savons pas quand la route rouvrira", a déclaré le maire.',
    },
    {
        "en": "Prices rose by 3% last year, but wages did not change.",
        "fr": "Les prix ont augmenté de 3 % l'an dernier, mais les salaires n'ont pas changé.",
    },
    {
        "en": "Why are young people leaving the country?",
        "fr": "Pourquoi les jeunes quittent-ils le pays ?",
    },
    {
        "en": "According to the police, two men were arrested near the station.",
        "fr": "Selon la police, deux hommes ont été arrêtés près de la gare.",
    },
    {
        "en": "She has worked in this school for ten years.",
        "fr": "Elle travaille dans cette école depuis dix ans.",
    },
)
_WMT_NAME = re.compile(r"(.*?)(-src|-ref)?\.(?:en|fr)(\.sgm)?(?:\.\w+)?")
_DOCUMENT = re.compile(r'<doc\b[^>]*\bdocid="([^"]*)"', re.IGNORECASE)
_SEGMENT = re.compile(r'<seg id="?(\d+)"?\s*>(.*)</seg>', re.IGNORECASE)


def read_translation(
    source: str, target: str, path: Path, split: Split, encoding: str | None
) -> list[Item]:
    """Reads sentence pairs. `path` is the file of either language, with the other beside it."""
    if not (name := _WMT_NAME.fullmatch(path.name)):
        raise UserError(f"{path} should be named like newstest2014.en, or NAME-src.en.sgm.")

    def side(language: str, *roles: str) -> tuple[Path, dict[object, str]]:
        names = (f"{name[1]}{role if name[2] else ''}.{language}{name[3] or ''}" for role in roles)
        part = Part(tuple(names))
        if not (found := benchmark.find_part(path.parent, part)):
            raise UserError(f"{path} needs {part.files[0]} beside it. Put both in one folder.")
        file = benchmark.choose_file(found[""], part, split)
        return file, _segments(file, bool(name[3]), encoding)

    (first, sources), (second, targets) = side(source, "-src", "-ref"), side(target, "-ref", "-src")
    if sources.keys() != targets.keys():
        raise UserError(
            f"The {len(sources):,} sentences of {first} do not pair off with the "
            f"{len(targets):,} of {second}. Give the original files."
        )
    return [Item((text,), targets[key]) for key, text in sources.items()]


def _segments(path: Path, is_sgml: bool, encoding: str | None) -> dict[object, str]:
    """Each sentence, by its line or by its document and number."""
    lines = [line.strip() for _, line in placed_lines(path, encoding)]
    if not is_sgml:
        return {number: line for number, line in enumerate(lines) if line}
    segments: dict[object, str] = {}
    document = ""
    for line in lines:
        if found := _DOCUMENT.search(line):
            document = found[1]
        if found := _SEGMENT.search(line):
            segments[document, found[1]] = html.unescape(found[2].strip())
    return segments


def score_translation(source: str, target: str, trial: Trial, items: Sequence[Item]) -> Report:
    scored = {text for item in items for text in (item.texts[0], item.label)}
    examples = [pair for pair in EXAMPLE_TRANSLATIONS if scored.isdisjoint(pair.values())]
    start = "".join(f"{pair[source]} = {pair[target]}\n" for pair in examples)
    prompts = [Prompt(f"{start}{item.texts[0]} =") for item in items]
    generated = _generate(trial, prompts, 128, **_GREEDY_LINE)
    texts = ["".join(sentences(each.text)[:1]) for each in generated.generations]
    scores = bleu_scores([item.label for item in items], texts)
    return {**scores, "examples": len(examples), **generated.report, "texts": texts}
