"""Small corpora, configs and models that several test files share."""

import dataclasses
import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

from bertjax import load_config
from bertjax.batching.batches import Batches
from bertjax.batching.order import Order
from bertjax.batching.packing import Layout
from bertjax.checkpoints.records import read_run_record
from bertjax.cli.main import main
from bertjax.config.fields import flatten
from bertjax.prepare import store
from bertjax.pretrain.resolving import default_task
from bertjax.sharding.mesh import make_mesh
from bertjax.training.state import restore_state, state_shapes

SYLLABLES = ["ka", "lo", "mi", "nu", "pe", "ra", "si", "to", "vu", "we", "zo", "da"]


def exhaustive(*values):
    """A case that runs only with --exhaustive."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def documents(count, seed=0):
    """Invented prose, in documents of 2 to 11 sentences."""
    random = np.random.default_rng(seed)

    def sentence():
        sizes = random.integers(1, 4, random.integers(2, 9))
        return " ".join("".join(random.choice(SYLLABLES, n)) for n in sizes).capitalize() + "."

    return [" ".join(sentence() for _ in range(random.integers(2, 12))) for _ in range(count)]


def write_jsonl(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def write_store(folder, *shards, separator=None, vocab_size=2**20):
    """Each shard is a list of documents, and each document a list of sentences of ids."""

    def passage(sentences):
        tokens = np.concatenate(sentences)
        starts = np.cumsum([0, *map(len, sentences[:-1])])
        return store.Passage(tokens, starts, np.ones(len(tokens), bool))

    options = {"vocab_size": vocab_size, "separator": separator, "unknown": None}
    entries = [
        store.write_shard(folder / "shards" / str(number), map(passage, shard), **options)
        for number, shard in enumerate(shards)
    ]
    store.write_manifest(folder, entries, tokenizer="test", separator=separator)
    return store.open_store(folder)


def numbered_documents(sentence_lengths, first=1000):
    """Documents whose tokens count upwards, so that an id tells where it came from."""
    result = []
    for lengths in sentence_lengths:
        ends = first + np.cumsum(lengths)
        result.append([np.arange(end - n, end) for end, n in zip(ends, lengths, strict=True)])
        first = ends[-1]
    return result


def small_config(preset="bert-tiny", **changes):
    """Two layers of five heads, with dropout on."""
    settings = {
        "steps": 10,
        "batch_size": 8,
        "mesh": "data=1",
        "holdout": 0.1,
        "holdout_tokens": 0,
        "model": {"hidden": 40, "heads": 5, "dropout": 0.1, "attention_dropout": 0.1},
        "tokenizer": {"vocab_size": 300},
        "objective": {"length": 32, "final_length": None},
        "optimizer": {"warmup_steps": 2, "learning_rate": 1e-3, "epsilon": 1e-6},
        "evaluation": {"every": None, "examples": 12},
        "log": {"every": 1},
    }
    for name, value in changes.items():
        settings[name] = settings.get(name, {}) | value if isinstance(value, dict) else value
    return load_config(preset, **settings)


def changed(config, **changes):
    """changed(config, steps=3, compute={"scan": True})"""
    nested = {
        name: dataclasses.replace(getattr(config, name), **value)
        for name, value in changes.items()
        if isinstance(value, dict)
    }
    return dataclasses.replace(config, **(changes | nested))


def batches_of(examples, size, length, seed=0, limit=None, **layout):
    order = Order([len(examples)], [1], seed)
    return Batches([examples], order, size, Layout(length, **layout), limit=limit)


def assert_trees_close(actual, expected, tolerance):
    """Relative to the largest value in the whole tree, since some leaves are rounding alone."""
    scale = max(np.abs(leaf).max() for leaf in jax.tree.leaves(jax.device_get(expected)))

    def compare(path, left, right):
        name = jax.tree_util.keystr(path)
        np.testing.assert_allclose(left, right, rtol=0, atol=tolerance * scale, err_msg=name)

    jax.tree.map_with_path(compare, jax.device_get(actual), jax.device_get(expected))


def state_at(run, step, mesh="data=1"):
    config = read_run_record(run).config
    like = state_shapes(config, default_task(config), make_mesh(mesh))
    return restore_state(run, step, like)


def read_metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def results(capsys, *arguments):
    assert main([*map(str, arguments), "--json"]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def as_flags(config):
    flags = ["--config", "bert-tiny"]
    for name, value in flatten(config).items():
        flags += [f"--{name}", *map(str, value if isinstance(value, tuple) else [value])]
    return flags


def start_bertjax(arguments, cache):
    """A real process on one device. `cache` keeps compiled steps between processes."""
    environment = os.environ | {
        "JAX_NUM_CPU_DEVICES": "1",
        "JAX_ENABLE_COMPILATION_CACHE": "true",
        "JAX_COMPILATION_CACHE_DIR": str(cache),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    with (cache.parent / "stderr.txt").open("w") as stderr:
        command = [sys.executable, "-m", "bertjax", *arguments]
        return subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=stderr)
