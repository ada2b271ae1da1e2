"""Measures how each way to write PTB and WikiText changes GPT-2's loss, on the same passages.

    python scripts/perplexity_gaps.py DATA OUT.json [--passages N] [--sets ptb wikitext]

DATA has ptb, wikitext-2-raw and wikitext-2. The same command again resumes, and so does one with
more passages. They are a fixed random sample of each test set, and a number above the set's takes
all of it. A passage follows 512 tokens of the text before it, as at a stride of 512.
"""

import argparse
import json
import math
import random
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bertjax.batching.examples import Window
from bertjax.config import EvaluateConfig
from bertjax.evaluate.detokenizers import ptb, treebank, wikitext
from bertjax.evaluate.likelihood import window_scores
from bertjax.evaluate.protocol import Trial, open_set
from bertjax.evaluate.zero_shot import PROTOCOLS
from bertjax.io import files

MODEL = "openai-community/gpt2"
WORDS = 300


class Way(NamedTuple):
    """One way to write a set: the folder of its text, and what is done to that text."""

    folder: str
    rewrite: Callable[[str], str]
    context: int = 512


def _as_sentences(text: str) -> str:
    return re.sub(r"(?m)^(.)(.*)\n", lambda line: f" {line[1].upper()}{line[2]}.", ptb(text))


# The first way of each set is bertjax's, and the others are compared with it.
WAYS = {
    "ptb": {
        "as bertjax does": Way("ptb", ptb),
        "all the context that fits": Way("ptb", ptb, context=1024),
        "no detokenizer": Way("ptb", str),
        "N left as it is": Way("ptb", treebank),
        "<unk> as one token": Way("ptb", lambda text: ptb(text).replace("<unk>", "UN")),
        "a space before each line": Way("ptb", lambda text: re.sub(r"(?m)^(?=.)", " ", ptb(text))),
        "capitals and full stops for line ends": Way("ptb", _as_sentences),
        "those, and all the context that fits": Way("ptb", _as_sentences, context=1024),
    },
    "wikitext": {
        "the raw text": Way("wikitext-2-raw", wikitext),
        "the text with <unk>": Way("wikitext-2", wikitext),
    },
}
TASKS = {"ptb": "ptb", "wikitext": "wikitext2"}
PASSAGES = {"ptb": 6, "wikitext": 10}


def words_in(lines: list[str]) -> int:
    return sum(len(line.split()) + 1 for line in lines)


def passages_of(lines: list[str]) -> list[slice]:
    """Cuts the lines into runs of at least WORDS words, and returns those in a fixed shuffle."""
    found, start = [], 0
    for end in range(1, len(lines) + 1):
        if words_in(lines[start:end]) >= WORDS or end == len(lines):
            found.append(slice(start, end))
            start = end
    random.Random(0).shuffle(found)
    return found


def nats_of(trial: Trial, way: Way, lines: list[str], passage: slice) -> float:
    before, own = lines[max(0, passage.start - 100) : passage.start], lines[passage]
    target = trial.encode(way.rewrite("".join(own)))
    room = min(way.context, trial.length + 1 - len(target))
    ids = (trial.opening + trial.encode(way.rewrite("".join(before))))[-room:] + target
    count = len(ids) - 1
    [scores] = window_scores(trial, [(ids, [Window(0, count, count - len(target), count)])])
    return -float(scores.sum())


def per_word(nats: np.ndarray, words: np.ndarray) -> tuple[float, float]:
    """Returns nats a word, and that ratio's standard error over the passages."""
    ratio, count = nats.sum() / words.sum(), len(words)
    return ratio, (nats - ratio * words).std(ddof=1) / math.sqrt(count) / words.mean()


def main(data: Path, out: Path, count: int | None, sets: list[str]) -> None:
    done = files.read_json(out) if out.exists() else {}
    trial = Trial(PROTOCOLS["ptb"], EvaluateConfig(model=MODEL, task="ptb"))
    for name in sets:
        task, ways, texts = TASKS[name], WAYS[name], {}
        for folder in {way.folder for way in ways.values()}:
            opened = open_set(PROTOCOLS[task], EvaluateConfig(task=task, data=str(data / folder)))
            texts[folder] = [item.texts[0] for item in opened.items]
        first = texts[next(iter(ways.values())).folder]
        passages = passages_of(first)[: count or PASSAGES[name]]
        for number, passage in enumerate(passages):
            for label, way in ways.items():
                if len(scored := done.setdefault(f"{name}: {label}", [])) == number:
                    scored.append(nats_of(trial, way, texts[way.folder], passage))
                    files.write_atomically(out, json.dumps(done).encode())
        words = np.array([words_in(first[passage]) for passage in passages])
        nats = np.array([done[f"{name}: {label}"][: len(passages)] for label in ways])
        print(f"{name}: {len(passages)} passages, {words.sum():,} of {words_in(first):,} words")
        for folder, lines in texts.items():
            sample = sum(line.count("<unk>") for passage in passages for line in lines[passage])
            whole = "".join(lines).count("<unk>") / words_in(lines)
            print(f"  <unk> in {folder}: {sample / words.sum():.1%} of those, {whole:.1%} of all")
        for label, own in zip(ways, nats, strict=True):
            change, error = per_word(own - nats[0], words)
            perplexity = math.exp(own.sum() / words.sum())
            print(f"  {label}: {perplexity:.2f}, {change:+.3f} nats a word (error {error:.3f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--passages", type=int, help="by default, 6 of PTB and 10 of WikiText")
    parser.add_argument("--sets", nargs="+", choices=list(WAYS), default=list(WAYS))
    given = parser.parse_args()
    main(given.data, given.out, given.passages, given.sets)
