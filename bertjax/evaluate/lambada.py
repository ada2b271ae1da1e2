"""LAMBADA: the last word of a passage, scored in three ways from one forward pass."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bertjax.config import Reading
from bertjax.errors import UserError
from bertjax.evaluate.likelihood import Ending, ending, ending_scores, is_cut
from bertjax.evaluate.perplexity import perplexity
from bertjax.evaluate.protocol import Report, Trial, placed_lines, placed_rows
from bertjax.inference import scoring
from bertjax.io.file_formats import format_of
from bertjax.labelled.benchmark import Split
from bertjax.labelled.items import Item
from bertjax.tasks.outcomes import of_scores
from bertjax.tokenizer.tokenizer import Tokenizer


def read(path: Path, split: Split, encoding: str | None) -> list[Item]:
    if format_of(str(path), Reading(encoding=encoding)) == "text":
        passages = [pair for pair in placed_lines(path, encoding) if pair[1].strip()]
    else:
        passages = [(place, row["text"]) for place, row in placed_rows(path, encoding, text=str)]
    return [Item((text.strip(),), place=place) for place, text in passages]


def score(trial: Trial, items: Sequence[Item]) -> Report:
    detokenizer, detokenize = trial.detokenizer(usual=False)

    def last_word(item: Item) -> Ending:
        context, space, word = detokenize(item.texts[0]).rpartition(" ")
        ids, first = found = ending(trial, context, space + word)
        if not context or first == len(ids):
            raise UserError(f"{item.place} has no last word after a space. Mend or remove it.")
        return found

    endings, config = list(map(last_word, items)), trial.config
    barred_V = stop_tokens(trial.model.tokenizer)
    reader = scoring.greedy_reader(trial.model._network, barred_V, config.batch_size, config.pack)
    words = list(ending_scores(trial, endings, reader))
    [(commonest, count)] = Counter(x.texts[0].rpartition(" ")[2] for x in items).most_common(1)
    baseline = {"accuracy": count / len(items)}, f"always predicts {commonest!r}"
    return {
        **of_scores(items, _right(words), *baseline),
        **metrics(words),
        "length": trial.length,
        "detokenizer": detokenizer,
        "cut": sum(is_cut(trial, each) for each in endings),
    }


def metrics(words: Sequence[np.ndarray]) -> Report:
    """Accuracies and perplexities of the last words.

    A word has a row for each token: its log-probability, whether it is the likeliest token, and
    whether it is the likeliest of those that are not barred.
    """
    nats, tokens = -sum(float(word[:, 0].sum()) for word in words), sum(map(len, words))
    return {
        **{name: float(np.mean(each)) for name, each in _right(words).items()},
        "perplexity": perplexity(nats, len(words)),
        "token_perplexity": perplexity(nats, tokens),
        "denominator": "word",
        "tokens": tokens,
        "words": len(words),
    }


def _right(words: Sequence[np.ndarray]) -> dict[str, list[float]]:
    return {
        "accuracy": [float(word[:, 1].all()) for word in words],
        "last_token_accuracy": [float(word[-1, 1]) for word in words],
        "filtered_accuracy": [float(word[0, 2] and word[1:, 1].all()) for word in words],
    }


def stop_tokens(tokenizer: Tokenizer) -> np.ndarray:
    """The tokens that a last word may not start with: stop words, punctuation and line ends."""
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    def is_barred(index: int) -> bool:
        text = tokenizer.decode([index])
        # A small vocabulary starts many words with a lone space, or with part of a character.
        may_start = text in ("", " ") or any(c.isalnum() or c == "\ufffd" for c in text)
        is_stop_word = text.strip() in ENGLISH_STOP_WORDS or text.strip() == "I"
        return is_stop_word or not may_start or index in tokenizer.control_ids

    return np.array([is_barred(index) for index in range(tokenizer.vocab_size)])
