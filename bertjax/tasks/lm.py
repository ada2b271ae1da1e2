"""Causal language modelling on the user's texts, or on prompts and their completions."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from jax import Array

from bertjax.batching.examples import windows
from bertjax.config import TaskSpec, Windowing
from bertjax.errors import UserError
from bertjax.io.templates import Template, parse_template
from bertjax.labelled import schemas
from bertjax.labelled.benchmark import Recipe
from bertjax.labelled.items import Dataset, Item
from bertjax.tasks.kind import InputForm, TaskKind, Values
from bertjax.tasks.labelled import Encoded, Example, Setting
from bertjax.tasks.task import Forward
from bertjax.tokenizer.frame import Marked, plain_frame
from bertjax.tokenizer.prompts import split_prompt
from bertjax.tokenizer.spelled import MOST_UNKNOWN, lost_by
from bertjax.tokenizer.tokenizer import Tokenizer, any_of

_END_OF_TEXT = "<|endoftext|>"
_ROOM_FOR_A_TOKEN = 1000


@dataclass(frozen=True)
class LanguageModel:
    """A text is put between two end-of-text tokens. A prompt has none before it, as in `generate`,
    and is not scored. The closing token is scored, so that the model learns to stop."""

    setting: Setting

    head: ClassVar[None] = None
    metric: ClassVar[str] = "perplexity"

    @property
    def fields(self) -> dict[str, Any]:
        return {"logprob": float, "tokens": int, "targets": list}

    def encode(self, items: Sequence[Item]) -> list[Encoded]:
        setting, separator = self.setting, self.setting.tokenizer.separator
        texts = [self._texts(item) for item in items]
        known = setting.token_ids(text for prompt, each in texts for text in (prompt, *each))
        start = np.array(plain_frame(setting.model, setting.tokenizer).before, np.int32)
        end = np.array([] if separator is None else [separator], np.int32)

        def encode(prompt: str, each: list[str]) -> Encoded:
            given = np.concatenate([start, known[prompt]])
            given = given if len(given) else end
            stream = np.concatenate([given, *(ids for text in each for ids in (known[text], end))])
            length = setting.spec.length
            sequences = self._windows(stream, len(given), setting.stride(length))
            return Encoded(
                sequences, len(given) > length, len(stream) - 1 > length, (stream, len(given))
            )

        return [encode(*each) for each in texts]

    def _texts(self, item: Item) -> tuple[str, list[str]]:
        """Returns any prompt, and the texts to predict: its completion, or each document."""
        if len(item.texts) == 1:
            return "", documents(self.setting, item.texts[0])
        prompt, completion = item.texts if self.setting.cuts else split_prompt(*item.texts)
        return prompt, [completion]

    def _windows(self, stream: np.ndarray, given: int, stride: int) -> list[Marked]:
        """Cuts a stream into windows. Each token after the first `given` is a target once."""
        length, sequences = self.setting.spec.length, []
        places = np.arange(min(length, len(stream)))
        for start, end, own, last in windows(len(stream) - 1, length, stride, "left"):
            # Only views, since a stream may be a whole corpus.
            if (first := max(own, given - 1)) < last:
                marks = places[first - start : last - start]
                sequences.append(Marked(stream[start:end], marks, stream[first + 1 : last + 1]))
        return sequences

    def examples(self, item: Item, encoded: Encoded) -> list[Example]:
        if len(item.texts) == 2 or self.setting.spec.stride:
            return [[one] for one in encoded.sequences]
        # Overlap gives a score more context, but would double the cost of an epoch.
        stream, given = encoded.detail
        return [[one] for one in self._windows(stream, given, self.setting.spec.length)]

    def losses(self, scores: Array, forward: Forward) -> Array:
        # The fused loss makes its own logits, and the compiler drops the unread `scores`.
        return forward.cross_entropy(forward.read("marks"), forward.batch.tables["marks"]["label"])

    def sum_over_vocabulary(self, forward: Forward) -> Array:
        """Returns the weighted sum of `losses`, which a CPU computes without the whole logits."""
        marks, features_STD = forward.batch.tables["marks"], forward.read("marks")
        return forward.weighted_cross_entropy(features_STD, marks["label"], marks["weight"]).total

    def predict(self, item: Item, encoded: Encoded, outputs: list[np.ndarray]) -> Values:
        logprobs = np.concatenate([np.zeros(0), *outputs])
        targets = encoded.detail[0][len(encoded.detail[0]) - len(logprobs) :]
        return {"logprob": float(logprobs.sum()), "tokens": len(logprobs), "targets": targets}

    def scores(self, items: Sequence[Item], predictions: Sequence[Values]) -> dict[str, Any]:
        tokens, length = sum(p["tokens"] for p in predictions), self.setting.spec.length
        targets = np.concatenate([np.zeros(0, np.int32), *(p["targets"] for p in predictions)])
        nats = -sum(p["logprob"] for p in predictions) / max(tokens, 1)
        return {
            "perplexity": math.exp(nats) if nats < 700 else math.inf,
            "loss": nats,
            **self._per_byte(items, targets, nats * tokens),
            "tokens": tokens,
            "length": length,
            "stride": min(length, self.setting.stride(length)),
            "unigrams": {"loss": _unigram_loss(targets, self.setting.tokenizer.vocab_size)},
        }

    def _per_byte(self, items: Sequence[Item], targets: np.ndarray, nats: float) -> dict[str, Any]:
        """Returns the bits for each byte of the texts as they were given. An end-of-text token
        adds its loss and no bytes."""
        tokenizer = self.setting.tokenizer
        size, unknown = sum(map(self._scored_bytes, items)), targets == tokenizer.specials.unk
        if not size or unknown.sum() > MOST_UNKNOWN * len(targets):
            return {"unknown_tokens": int(unknown.sum())} if size else {}
        note = {"tokenizer_loses": lost} if (lost := lost_by(tokenizer)) else {}
        return {"bits_per_byte": nats / size / math.log(2), "bytes": size, **note}

    def _scored_bytes(self, item: Item) -> int:
        (prompt, texts), tokenizer = self._texts(item), self.setting.tokenizer
        size = sum(len(text.encode()) for text in texts)
        if tokenizer.separator is not None or plain_frame(self.setting.model, tokenizer).before:
            return size
        if not texts or tokenizer.encode(prompt).ids:
            return size
        # With nothing before it, the first token is not scored.
        first = tokenizer.encode(texts[0][:_ROOM_FOR_A_TOKEN]).offsets[:1]
        return size - sum(len(texts[0][:end].encode()) for _, end in first)


def documents(setting: Setting, text: str) -> list[str]:
    """Splits a text at each line that holds only the end-of-text token."""
    separator = setting.tokenizer.separator
    if setting.cuts or separator is None:
        return [text]
    spelling = any_of({_END_OF_TEXT, setting.tokenizer.piece(separator)}).pattern
    parts = re.split(rf"(?m)^[ \t]*(?:{spelling})[ \t\r]*$", text)
    return parts if len(parts) == 1 else [part.strip("\r\n") for part in parts if part.strip()]


def token_in_cells(tokenizer: Tokenizer, template: Template | None, prompt: str) -> str | None:
    """Returns a prompt's problem if a cell, rather than the template, spells a special token that
    the tokenizer would read as that token. It is worded to follow the row's place."""
    if template is None or not tokenizer.reads_special_tokens:
        return None
    spelled = any_of(tokenizer.special_spellings).findall
    if found := Counter(spelled(prompt)) - Counter(spelled("\0".join(template.texts))):
        return (
            f"has {min(found)}, which with --special-tokens would be read as that token. Only the "
            "template may spell one. Remove it, or give whole prompts and --template none."
        )
    return None


def _unigram_loss(targets: np.ndarray, vocab_size: int) -> float:
    """Returns the loss of predicting each target from the counts of all the others."""
    counts = np.bincount(targets)
    counts = counts[counts > 0]
    shares = np.where(counts > 1, (counts - 1) / max(len(targets) - 1, 1), 1 / vocab_size)
    return float(-(counts * np.log(shares)).sum() / max(len(targets), 1))


def _at_unigrams(report: Values, *_: object) -> str | None:
    if report["loss"] >= report["unigrams"]["loss"] > 0:
        return "it does no better than guessing each token by how common it is"
    return None


def _check_prompts(setting: Setting, train: Dataset, given: Windowing) -> TaskSpec:
    """Refuses a prompt whose start no token of its completion could see, unless --length cuts."""
    task, length = LanguageModel(setting), setting.spec.length
    template = parse_template(train.read_as.template)
    for item in train.items if template else ():
        if problem := token_in_cells(setting.tokenizer, template, item.texts[0]):
            raise UserError(f"{item.place}, {problem}")
    # A token has at least one byte.
    pairs = (item for item in train.items if len(item.texts) == 2 and not given.length)
    suspects = (item for item in pairs if len(item.texts[0].encode()) >= length)
    if long := [item for item in suspects if task.encode([item])[0].cut]:
        raise UserError(
            f"{len(long):,} of the prompts in {train.name} are over the {length} tokens that the "
            f"model reads, so their completions cannot see their starts. The first is at "
            f"{long[0].place}. Shorten them, or give --length {length} to keep only their ends."
        )
    return setting.spec


# Each is printed if the report has its key.
_NOTES = {
    "tokens": "for each of {tokens:,} tokens, in windows of {length} that start {stride} apart",
    "tokenizer_loses": "the tokenizer loses {tokenizer_loses}, which flatters bits per byte",
    "unknown_tokens": "no bits per byte, since {unknown_tokens:,} of the tokens are unknown",
}


def _notes(report: Values) -> list[str]:
    notes = [note.format_map(report) for key, note in _NOTES.items() if key in report]
    if not (made := report.get("generated")):
        return notes
    how = f"sampled at temperature {made['temperature']:g}" if made["temperature"] else "greedy"
    counts = {
        f"cut at {made['max_new_tokens']:,} new tokens or the context": made["unfinished"],
        "not made, and so scored 0": made["failed"],
    }
    fates = "".join(f"; {fate}: {count:,}" for fate, count in counts.items() if count)
    return [*notes, f"exact_match and ROUGE are of the model's own completions, {how}{fates}"]


LM = TaskKind(
    schema=schemas.LM,
    summary="causal language modelling",
    task=LanguageModel,
    hf_task="CausalLM",
    show="{logprob:.4f}".format_map,
    recipe=Recipe(epochs=3, batch_size=8, learning_rate=5e-5, length=512),
    fit=_check_prompts,
    inputs=InputForm(texts=0),
    settings=("stride",),
    has_head=False,
    has_head_dropout=False,
    notes=_notes,
    learned_nothing=_at_unigrams,
)
