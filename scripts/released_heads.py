"""Compares bertjax's predictions with transformers', on two released fine-tuned models.

    python scripts/released_heads.py DATA

DATA holds ner-wikigold/wikigold.conll.txt.gz and squad/dev-v1.1.json.gz. Every prediction that
differs is printed, with transformers' scores for both. This needs seqeval.
"""

import itertools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import seqeval.metrics
import torch
import transformers

import bertjax
from bertjax.labelled.conll import read_conll
from bertjax.labelled.items import Item
from bertjax.labelled.squad import read_squad
from bertjax.metrics import answer_scores, tag_scores
from bertjax.tasks.span import gold_answers

TAGGER = "dslim/bert-base-NER"
READER = "google-bert/bert-large-uncased-whole-word-masking-finetuned-squad"
QUESTIONS = 100
# The defaults of transformers' run_qa.py, whose "stride" is the overlap of two windows.
LENGTH, OVERLAP, N_BEST, ANSWER_LENGTH = 384, 128, 20, 30


class Candidate(NamedTuple):
    score: float
    start: int
    end: int


def word_logits(sentences: Sequence[list[str]]) -> tuple[list[np.ndarray], dict[int, str]]:
    """transformers' logits at each word's first piece, and the labels' names."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(TAGGER)
    model = transformers.AutoModelForTokenClassification.from_pretrained(TAGGER).eval()
    results = {}
    by_length = sorted(range(len(sentences)), key=lambda at: len("".join(sentences[at])))
    for start in range(0, len(sentences), 16):
        group = by_length[start : start + 16]
        batch = [sentences[at] for at in group]
        inputs = tokenizer(batch, is_split_into_words=True, padding=True, return_tensors="pt")
        logits = model(**inputs).logits.numpy()
        for row, at in enumerate(group):
            owners = inputs.word_ids(row)
            results[at] = logits[row, [owners.index(word) for word in range(len(batch[row]))]]
    return [results[at] for at in range(len(sentences))], model.config.id2label


def compare_tags(path: Path) -> None:
    items = read_conll(str(path)).items
    sentences, gold = [list(i.words or ()) for i in items], [list(i.label) for i in items]
    predictions = bertjax.load(TAGGER).predict([{"words": words} for words in sentences])
    ours = [prediction["tags"] for prediction in predictions]
    logits, names = word_logits(sentences)
    theirs = [[names[index] for index in each.argmax(-1)] for each in logits]
    different = 0
    for item, words, our, their, scores in zip(items, sentences, ours, theirs, logits, strict=True):
        for at in np.flatnonzero(np.array(our) != np.array(their)):
            second, best = np.sort(scores[at])[-2:]
            different += 1
            print(
                f"{item.place}, {words[at]!r}: bertjax {our[at]}, transformers {their[at]}, "
                f"whose best logit leads by {best - second:.2g}"
            )
    print(
        f"{TAGGER}: {different} of {sum(map(len, sentences)):,} tags differ, in "
        f"{len(sentences):,} sentences. Entity F1: bertjax {tag_scores(gold, ours)['f1']:.6f}, "
        f"transformers with seqeval {seqeval.metrics.f1_score(gold, theirs):.6f}",
        flush=True,
    )


def n_best(tokenizer: Any, model: Any, item: Item) -> tuple[list[Candidate], int]:
    """Returns the spans that run_qa.py considers, best first, and the number of windows."""
    inputs = tokenizer(
        item.texts[0].lstrip(),
        item.texts[1],
        truncation="only_second",
        max_length=LENGTH,
        stride=OVERLAP,
        return_overflowing_tokens=True,
        return_offsets_mapping=True,
        padding=True,
        return_tensors="pt",
    )
    outputs = model(**{name: inputs[name] for name in tokenizer.model_input_names})
    candidates = []
    for window, offsets in enumerate(inputs.offset_mapping.tolist()):
        starts, ends = outputs.start_logits[window].numpy(), outputs.end_logits[window].numpy()
        parts = inputs.sequence_ids(window)
        candidates += [
            Candidate(float(starts[first] + ends[last]), offsets[first][0], offsets[last][1])
            for first, last in itertools.product(*(np.argsort(-x)[:N_BEST] for x in (starts, ends)))
            if parts[first] == parts[last] == 1 and 0 <= last - first < ANSWER_LENGTH
        ]
    return sorted(candidates, reverse=True), len(inputs.offset_mapping)


def compare_answers(path: Path) -> None:
    every = read_squad(str(path)).items
    items = [every[at * len(every) // QUESTIONS] for at in range(QUESTIONS)]
    ours = bertjax.load(READER).predict([(item.texts[0], item.texts[1]) for item in items])
    tokenizer = transformers.AutoTokenizer.from_pretrained(READER)
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(READER).eval()
    theirs, different, windowed = [], 0, 0
    for item, our in zip(items, ours, strict=True):
        candidates, windows = n_best(tokenizer, model, item)
        best, span = candidates[0], (our["start"], our["end"])
        theirs.append(item.texts[1][best.start : best.end])
        windowed += windows > 1
        if (best.start, best.end) != span:
            different += 1
            score = next((f"{one.score:.4f}" for one in candidates if one[1:] == span), "nothing")
            print(
                f"{item.place}, in {windows} windows: bertjax {our['answer']!r} at {span[0]}, "
                f"transformers {theirs[-1]!r} at {best.start}. It scores them {score} and "
                f"{best.score:.4f}."
            )
    print(f"{READER}: {different} of {len(items)} spans differ; {windowed} needed several windows.")
    for side, answers in (("bertjax", [our["answer"] for our in ours]), ("transformers", theirs)):
        scores = answer_scores(gold_answers(items), answers)
        print(f"  {side}: exact match {scores['exact_match']:.4f}, F1 {scores['f1']:.4f}")


def main(data: Path) -> None:
    with torch.inference_mode():
        compare_tags(data / "ner-wikigold" / "wikigold.conll.txt.gz")
        compare_answers(data / "squad" / "dev-v1.1.json.gz")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
