import functools
import os
import random

import huggingface_hub
import pytest

from bertjax.config import TokenizerConfig
from bertjax.tokenizer.loading import load_tokenizer
from bertjax.tokenizer.training import train_tokenizer


@pytest.fixture(scope="session")
def hub_file():
    """hub_file(model, name) fetches one file, for a model whose weights no test needs."""

    def fetch(model, name):
        try:
            return huggingface_hub.hf_hub_download(model, name)
        except Exception as error:
            give_up = pytest.fail if "BERTJAX_DATA" in os.environ else pytest.skip
            return give_up(f"needs {name} of {model}: {error}")

    return fetch


@pytest.fixture(scope="session")
def released_tokenizer(released):
    return functools.cache(lambda name: load_tokenizer(released(name)))


@pytest.fixture(scope="session")
def prose():
    """Lines of invented words, with capitals, accents, Chinese and spelled-out special tokens."""
    rng = random.Random(0)
    syllables = [c + v for c in "bcdfhklmnprstwZ" for v in "aeiouöé"]
    words = ["".join(rng.choices(syllables, k=rng.randint(1, 3))) for _ in range(400)]
    words += ["Zürich", "schön", "ガス", "東京", "[MASK]", "[SEP]", "<|endoftext|>", "(b),"] * 4
    return [" ".join(rng.choices(words, k=12)) + ".\n" for _ in range(300)]


@pytest.fixture(scope="session")
def trained(prose):
    """trained(kind, lowercase=True) is a small new tokenizer."""

    @functools.cache
    def train(kind, **settings):
        return train_tokenizer([prose], TokenizerConfig(kind=kind, vocab_size=400, **settings))

    return train
