"""The invented text, the small models and the mesh that the checks try."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bertjax import files
from bertjax.config import ComputeConfig, PretrainConfig
from bertjax.presets import load_config

SPECIALS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
VOCAB_SIZE = 256
WORDS = [f"w{number}" for number in range(VOCAB_SIZE - len(SPECIALS))]
# Every kernel takes heads of 64 and rows of 128 tokens, and a tensor axis of 2 divides the heads.
MODEL = {"layers": 2, "hidden": 128, "heads": 2, "feed_forward": 256, "max_positions": 128}
VOCABULARY, TEXT = "vocab.txt", "text.txt"


def write_samples(folder: Path) -> None:
    """Writes a vocabulary, and documents whose words follow Zipf's law, so a loss falls at once."""
    random = np.random.default_rng(0)
    weights = 1 / np.arange(1, len(WORDS) + 1) ** 1.5

    def sentence() -> str:
        return " ".join(random.choice(WORDS, random.integers(3, 12), p=weights / weights.sum()))

    documents = ("\n".join(sentence() for _ in range(random.integers(2, 14))) for _ in range(300))
    files.write_atomically(folder / TEXT, "\n\n".join(documents).encode())
    files.write_atomically(folder / VOCABULARY, "\n".join([*SPECIALS, *WORDS]).encode())


def mesh_for(devices: Sequence[Any]) -> str:
    """Returns a mesh of all the devices, with fsdp and tensor where one slice's count allows."""
    in_a_slice = len(devices) // len({getattr(device, "slice_index", 0) for device in devices})
    fsdp, tensor = (1 if in_a_slice % multiple else 2 for multiple in (2, 4))
    return f"data={len(devices) // (fsdp * tensor)},fsdp={fsdp},tensor={tensor}"


def sample_run(folder: Path, devices: Sequence[Any], compute: ComputeConfig) -> PretrainConfig:
    """Returns the config of a small BERT with dropout, on the samples in a folder. Its documents
    are short, so rows are packed. The caller sets `out` and `stop_at`."""
    return load_config(
        "bert-base",
        data=[str(folder / TEXT)],
        # So short a schedule compiles one shape of batch.
        steps=60,
        # Every device gets real rows.
        batch_size=max(16, 2 * len(devices)) * compute.accumulation,
        mesh=mesh_for(devices),
        holdout=0.0,
        model=MODEL | {"dropout": 0.1, "attention_dropout": 0.1, "init_std": 0.05},
        tokenizer={"source": str(folder / VOCABULARY)},
        corpus={"format": "sentences", "workers": 1},
        objective={"length": MODEL["max_positions"], "final_length": None},
        optimizer={"kind": "adamw", "learning_rate": 1e-3, "warmup_steps": 0},
        compute=dataclasses.asdict(compute),
        checkpoint={"minutes": None},
        log={"every": 1},
        # A worker has joined the other hosts by now, if there are any.
        hosts={"count": 1},
    )
