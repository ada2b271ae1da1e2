"""Writes the work of decoding and encoding for every side: the inputs, and a Hugging Face folder.

The weights are random, so nothing is fetched.
"""

import dataclasses
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bertjax.checkpoints.hf_classes import class_for
from bertjax.checkpoints.hf_config import model_keys, token_keys
from bertjax.checkpoints.hf_weights import write_weights
from bertjax.config import BenchConfig, CorpusConfig, ModelConfig
from bertjax.errors import UserError
from bertjax.families import family_of
from bertjax.io.sources import find_sources
from bertjax.prepare.building import learn_vocabulary
from bertjax.prepare.documents import read_stretches
from bertjax.prepare.formats import find_format
from bertjax.presets import load_config
from bertjax.tasks.task import Params, init_params
from bertjax.tokenizer.exporting import export_tokenizer
from bertjax.tokenizer.pipeline import Pipeline
from bertjax.tokenizer.tokenizer import Tokenizer

PROMPT = 16
LONGEST_TEXT = 500
"""The most characters in a text, so that it stays within BERT's context."""


def write_work(config: BenchConfig, workload: str, folder: Path) -> None:
    """Writes model/ and work.json."""
    cpu, rounds = jax.default_backend() == "cpu", config.steps or 3
    name = "bert-base" if workload == "encode" else "gpt2"
    model, tokenizer = _write_model(config, name, folder / "model")
    work: dict[str, Any]
    if workload == "encode":
        texts = _paragraphs(config, config.batch_size or (128 if cpu else 8192))
        words = f"BERT-base, {model.layers} layers, {len(texts):,} texts of mixed length"
        work = {"texts": texts, "sorted_batch": 8 if cpu else 256}
    elif workload == "cache":
        new = rounds + 2
        words = f"GPT-2, {model.layers} layers, a token at a total length of 1,024"
        prompts = _prompts(config, tokenizer, 1, model.max_positions - new)
        work = {"prompts": prompts, "new_tokens": new}
    else:
        rows = 1 if workload == "decode" else config.batch_size or (16 if cpu else 64)
        new = 64 if cpu else 256
        words = f"GPT-2, {model.layers} layers, greedy, {rows} x {new} new tokens after {PROMPT}"
        work = {"prompts": _prompts(config, tokenizer, rows, PROMPT), "new_tokens": new}
    (folder / "work.json").write_text(json.dumps(work | {"work": words, "rounds": rounds}))


def _write_model(config: BenchConfig, name: str, folder: Path) -> tuple[ModelConfig, Tokenizer]:
    preset = load_config(name)
    # A small text gives a smaller vocabulary; the work must not shrink with it.
    shape = {
        "layers": config.layers or preset.model.layers,
        "vocab_size": preset.tokenizer.vocab_size,
    }
    model = load_config(name, model=shape).model
    tokenizer = learn_vocabulary(find_sources(config.data), preset.tokenizer, CorpusConfig())
    tokenizer = _filled(tokenizer, preset.tokenizer.vocab_size)
    hf_class = class_for(model, ())
    folder.mkdir()
    export_tokenizer(tokenizer, model, folder)
    # With no token that ends a text, every side makes all the tokens that it is asked for.
    ids = {"bos_token_id": None, "eos_token_id": None}
    settings = model_keys(model, hf_class) | token_keys(model, tokenizer) | ids
    (folder / "config.json").write_text(json.dumps(settings))
    write_weights(folder, family_of(model), hf_class, _random_params(model))
    return model, tokenizer


def _filled(tokenizer: Tokenizer, size: int) -> Tokenizer:
    """Adds unused pieces, since bertjax chooses only among the tokens that its tokenizer has."""
    assert isinstance(tokenizer.engine, Pipeline)
    spec = tokenizer.engine.spec
    vocabulary = spec["model"]["vocab"] | {x["content"]: x["id"] for x in spec["added_tokens"]}
    vocabulary |= {f"[unused{at}]": at for at in range(tokenizer.vocab_size, size)}
    engine = Pipeline(spec | {"model": spec["model"] | {"vocab": vocabulary}})
    return dataclasses.replace(tokenizer, engine=engine)


def _random_params(model: ModelConfig) -> Params:
    """NumPy draws these in less time than the model's own initialiser takes to compile."""
    random = np.random.default_rng(0)

    def draw(path: Any, leaf: Any) -> np.ndarray:
        return (random.random(leaf.shape, np.float32) - 0.5) / 16 + (path[-1].key == "scale")

    shapes = jax.eval_shape(lambda: init_params(model, {}, jax.random.key(0)))
    return jax.tree.map_with_path(draw, shapes)


def _paragraphs(config: BenchConfig, count: int) -> list[str]:
    """Returns `count` evenly spaced paragraphs of --data, with repeats if there are too few."""
    found = []
    for source in find_sources(config.data):
        for stretch in read_stretches(source, find_format(source, CorpusConfig())):
            found += [
                " ".join(part.split())[:LONGEST_TEXT] for part in str(stretch.content).split("\n\n")
            ]
            if len(found) > 100_000:
                break
    if not (found := [text for text in found if text]):
        raise UserError("There is no text in --data to time the model on.")
    return [found[number * len(found) // count] for number in range(count)]


def _prompts(config: BenchConfig, tokenizer: Tokenizer, count: int, length: int) -> list[list[int]]:
    ids = tokenizer.encode(" ".join(_paragraphs(config, count * length))).ids
    return [ids[row * length : (row + 1) * length] for row in range(count)]
