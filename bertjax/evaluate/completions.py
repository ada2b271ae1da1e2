"""Scores a language model's own completions of prompts, by exact match and ROUGE."""

import functools
import json
import logging
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import regex

from bertjax.config import EvaluateConfig, Sampling
from bertjax.config.evaluation import Completing
from bertjax.errors import UserError, plural
from bertjax.inference.completing import complete
from bertjax.inference.model import Model
from bertjax.inference.sampling import USUAL_NEW_TOKENS
from bertjax.io.templates import parse_template
from bertjax.labelled.inputs import InputRow
from bertjax.labelled.items import Dataset, Item
from bertjax.metrics import ROUGE
from bertjax.tasks.outcomes import OUTCOME, with_completions
from bertjax.terminal import counted, quiet
from bertjax.tokenizer.compact import token_ids
from bertjax.tokenizer.prompts import split_prompt

log = logging.getLogger(__name__)

METRICS = ("exact_match", *ROUGE)

_SETTINGS = (*vars(Completing()), "max_new_tokens", "seed")
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(
    rf"[[{_UNSPACED}]--\p{{P}}]\p{{M}}*|[[\p{{L}}\p{{N}}]--[{_UNSPACED}]]"
    rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]*",
    regex.V1,
)


def are_scored(config: EvaluateConfig, model: Model, dataset: Dataset) -> bool:
    """Whether completions are generated for a data set. If not, refuses their settings."""
    are_pairs = dataset.kind == "lm" and all(len(item.texts) == 2 for item in dataset.items)
    # A BERT decoder only scores. If asked by name, `added` says so.
    can_write = config.completions or "mlm" not in model._network.params["heads"]
    if are_pairs and can_write and config.completions is not False:
        return True
    for name in _SETTINGS:
        if (value := getattr(config, name)) != getattr(EvaluateConfig, name) and value is not False:
            raise UserError(
                f"--{name.replace('_', '-')} is for a task that generates text, such as lm on "
                f"prompts and their completions, and none is generated for {dataset.name}. Leave "
                "it out."
            )
    return False


def added(
    config: EvaluateConfig, model: Model, dataset: Dataset, report: dict[str, Any]
) -> dict[str, Any]:
    """Returns a report of perplexity with the completions' scores before it, in its outcome too.

    A prompt that cannot be continued counts as one with an empty completion.
    """
    items, usual = dataset.items, _room_for_references(model, dataset.items)
    sampling = _sampling(config, model)
    template = parse_template(dataset.read_as.template)
    rows = (InputRow({}, item) for item in items)
    texts: list[str] = []
    problems: list[str] = []
    unfinished = 0
    with quiet("bertjax.tokenizer"):  # The perplexity's pass has reported on these texts.
        completed = complete(model._decoder, rows, sampling, template, usual)
        for row, made in counted(completed, f"of {len(items):,} completions"):
            texts.append(made[0].text if made else "")
            problems += [row.problem] if row.problem else []
            unfinished += sum(each.finish == "length" for each in made)
    if problems:
        count = plural(len(problems), "prompt")
        # evaluate has no window that slides.
        first = problems[0].replace("--window to let it slide", "a shorter prompt")
        log.warning(f"For {count}, there is no completion, which scores 0. {first}")
    each = [completion_scores(item.texts[1], text) for item, text in zip(items, texts, strict=True)]
    scores = {name: [one[name] for one in each] for name in METRICS}
    if outcome := report[OUTCOME]:
        baselines, words = _baseline(items)
        words = f"for exact_match and ROUGE {words}"
        outcome = with_completions(outcome, texts, scores, baselines, words)
    generated = {
        "temperature": sampling.temperature,
        "max_new_tokens": sampling.max_new_tokens or usual,
        "unfinished": unfinished,
        "failed": len(problems),
    }
    means = {name: fmean(values) for name, values in scores.items()}
    return means | report | {"generated": generated, OUTCOME: outcome}


def completion_scores(reference: str, completion: str) -> dict[str, float]:
    """Returns whether the texts are equal but for outer spaces, and ROUGE's F1 over their words."""
    wanted, given = (_plain(text) for text in (reference, completion))
    rouge = _rouge()(wanted, given)
    scores = {ours: float(rouge[theirs].fmeasure) for ours, theirs in ROUGE.items()}
    return {"exact_match": float(wanted == given), **scores}


def _plain(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n").strip()


@functools.cache
def _rouge() -> Callable[[str, str], Any]:
    """rouge_score's own words are runs of a to z and digits, so it would give Chinese a 0. These
    are the same for English, and are characters in a script that has no spaces."""
    from rouge_score import rouge_scorer, tokenizers

    stemmed = functools.lru_cache(2**16)(tokenizers.DefaultTokenizer(use_stemmer=True).tokenize)

    def words(text: str) -> list[str]:
        found = _WORD.findall(unicodedata.normalize("NFKC", text).casefold())
        return [stem for word in found for stem in (stemmed(word) if word.isascii() else [word])]

    tokenizer = SimpleNamespace(tokenize=words)
    return rouge_scorer.RougeScorer(list(ROUGE.values()), tokenizer=tokenizer).score


def _room_for_references(model: Model, items: Sequence[Item]) -> int:
    """Returns how many new tokens let the longest true completion end."""
    references = [split_prompt(*item.texts)[1] for item in items]
    return max(USUAL_NEW_TOKENS, *(len(ids) + 1 for ids in token_ids(model.tokenizer, references)))


def _sampling(config: EvaluateConfig, model: Model) -> Sampling:
    if unsupported := model._decoder.own.refused:
        log.warning(
            f"The generation settings of {config.model} are set aside, since bertjax does not "
            f"support {', '.join(unsupported)}."
        )
    given = Sampling(
        max_new_tokens=config.max_new_tokens,
        temperature=config.temperature,
        stop=config.stop,
        seed=config.seed,
        batch_size=config.batch_size,
        generation_config=not unsupported,
    )
    return model._sampling(given)


def _baseline(items: Sequence[Item]) -> tuple[dict[str, float], str]:
    """Returns the scores of the better of two answers that need no model, and what it is."""

    def scores(texts: Sequence[str]) -> dict[str, float]:
        each = [completion_scores(x.texts[1], text) for x, text in zip(items, texts, strict=True)]
        return {name: fmean(one[name] for one in each) for name in METRICS}

    [(commonest, _)] = Counter(_plain(item.texts[1]) for item in items).most_common(1)
    shown = json.dumps(commonest[:40] + "..." * (len(commonest) > 40), ensure_ascii=False)
    answers = {
        f"always writes {shown}": scores([commonest] * len(items)),
        "repeats the prompt": scores([item.texts[0] for item in items]),
    }
    best = max(answers, key=lambda name: answers[name]["exact_match"] + answers[name]["rouge_l"])
    return answers[best], best
