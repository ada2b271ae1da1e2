"""Tiny models and labelled files for the tests of fine-tuning."""

import csv
import functools
import json

import numpy as np

from bertjax.config import FinetuneConfig, ModelConfig, TaskSpec
from bertjax.config.fields import from_dict
from bertjax.tasks.kinds import make_task
from bertjax.tasks.labelled import Setting
from bertjax.tokenizer.frame import MARKERS
from bertjax.tokenizer.tokenizer import with_control_tokens

COLOURS = ["red", "green", "blue"]
FILLERS = ["the", "a", "cat", "dog", "sat", "ran", "on", "by", "mat", "road", "old", "new"]
WORDS = [*COLOURS, *FILLERS, "what", "colour", "?"]


marked = functools.cache(lambda tokenizer: with_control_tokens(tokenizer, MARKERS))


def task_for(tokenizer, kind, gpt=False, **spec):
    """A task with no weights behind it, to look at what it encodes and decodes."""
    model = ModelConfig(direction="left", token_types=0) if gpt else ModelConfig()
    if gpt and kind != "lm":
        tokenizer, spec["markers"] = marked(tokenizer)
    return make_task(Setting(TaskSpec(kind=kind, **spec), model, tokenizer))


def write_model(folder, family):
    """Two layers with random weights, and a vocabulary of WORDS."""
    import tokenizers
    import torch
    import transformers

    torch.manual_seed(0)
    folder.mkdir(parents=True)
    if family == "bert":
        pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
        (folder / "vocab.txt").write_text("\n".join(pieces) + "\n")
        shape = {"num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
        config = transformers.BertConfig(
            vocab_size=len(pieces), hidden_size=32, max_position_embeddings=32, **shape
        )
        transformers.BertModel(config).save_pretrained(folder)
        return folder
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    texts = [f"{word} {word}" for word in WORDS]
    tokenizer.train_from_iterator(texts, 400, 1, False, ["<|endoftext|>"])
    tokenizer.save_model(str(folder))
    shape = {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 32, "n_inner": 32}
    size, ends = tokenizer.get_vocab_size(), {"bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=size, **shape, **ends))
    model.save_pretrained(folder)
    return folder


def rows_for(kind, count, seed=0):
    """Each label follows from the one colour in a text."""
    random = np.random.default_rng(seed)
    for _ in range(count):
        words, colour = list(random.choice(FILLERS, random.integers(3, 9))), random.integers(3)
        words.insert(at := random.integers(len(words) + 1), name := COLOURS[colour])
        text, start = " ".join(words), len(" ".join([*words[:at], ""]))
        choices = [name if k == colour else random.choice(FILLERS) for k in range(3)]
        answers = {"text": [name], "answer_start": [start]}
        yield {
            "classify": {"text": text, "label": name},
            "multilabel": {"text": text, "labels": [name, *["cool"] * (name != "red")]},
            "regress": {"text": text, "score": 5000.0 + 1000 * int(colour)},
            "tag": {"tokens": words, "tags": [f"B-{w}" if w == name else "O" for w in words]},
            "span": {"question": "what colour ?", "context": text, "answers": answers},
            "choice": {"context": text, "choices": choices, "label": int(colour)},
            "lm": {"prompt": f"{text} ?", "completion": " blue sat"},
        }[kind]


def write_rows(path, rows):
    rows = list(rows)
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(path)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return str(path)


def tuning_config(model, kind, folder, **changes):
    folder.mkdir(exist_ok=True)
    settings = {
        "model": str(model),
        "task": kind,
        "out": str(folder / "run"),
        "train": write_rows(folder / "train.jsonl", rows_for(kind, 200)),
        "dev": write_rows(folder / "dev.jsonl", rows_for(kind, 30, seed=1)),
        "steps": 120,
        "batch_size": 16,
        "mesh": "data=1",
        "optimizer": {"learning_rate": 3e-3, "kind": "adamw", "warmup_share": 0.1},
        "evaluation": {"every": 60},
    }
    for name, value in changes.items():
        settings[name] = settings.get(name, {}) | value if isinstance(value, dict) else value
    return from_dict(FinetuneConfig, settings)
