import functools
import shutil

import pytest
import transformers

import bertjax
from tests import oracle

GPT2, UNCASED = "openai-community/gpt2", "google/bert_uncased_L-2_H-128_A-2"


@pytest.fixture(scope="session")
def small(released, tmp_path_factory):
    """small("gpt2") is a folder with a random model of 32 positions and a released vocabulary,
    transformers' model, and ours. GPT-2's embedding is padded to 50,304 rows."""

    @functools.cache
    def make(family, mesh="data=1"):
        folder = tmp_path_factory.mktemp(family)
        reference = oracle.random_model(family, 30_522 if family == "bert" else 50_304)
        reference.save_pretrained(folder)
        source = (
            released(UNCASED) / "vocab.txt"
            if family == "bert"
            else released(GPT2) / "tokenizer.json"
        )
        shutil.copy(source, folder)
        return folder, reference.requires_grad_(False), bertjax.load(folder, mesh=mesh)

    return make


@pytest.fixture(scope="module")
def with_reference(released):
    """A released model as ours, as transformers' and as transformers' tokenizer."""

    def load(name):
        folder = released(name)
        reference = transformers.AutoModelForPreTraining.from_pretrained(
            folder, attn_implementation="eager"
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        return (
            bertjax.load(folder, mesh="data=1"),
            reference.eval().requires_grad_(False),
            tokenizer,
        )

    return functools.cache(load)
