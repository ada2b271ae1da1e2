import functools
import json
import shutil

import pytest
from tokenizers.pre_tokenizers import ByteLevel

import bertjax
from tests import oracle

GPT2, UNCASED = "openai-community/gpt2", "google/bert_uncased_L-2_H-128_A-2"


@pytest.fixture(scope="session")
def small(released, tmp_path_factory):
    """small("gpt2") is a folder with a random model of 32 positions and a released vocabulary,
    transformers' model, and ours. GPT-2's embedding is padded to 50,304 rows."""

    @functools.cache
    def save(family):
        folder = tmp_path_factory.mktemp(family)
        reference = oracle.random_model(family, 30_522 if family == "bert" else 50_304)
        reference.save_pretrained(folder)
        source = (
            released(UNCASED) / "vocab.txt"
            if family == "bert"
            else released(GPT2) / "tokenizer.json"
        )
        shutil.copy(source, folder)
        return folder, reference.requires_grad_(False)

    return functools.cache(
        lambda family, mesh="data=1": (*save(family), bertjax.load(save(family)[0], mesh=mesh))
    )


@pytest.fixture(scope="session")
def byte_gpt2(tmp_path_factory):
    """The same three, for the tests that draw many samples. The vocabulary is the 256 bytes and
    end-of-text, and the embedding has 47 more rows of padding."""
    folder, reference = tmp_path_factory.mktemp("bytes"), oracle.random_model("gpt2", 257 + 47)
    reference.config.eos_token_id = reference.generation_config.eos_token_id = 256
    reference.save_pretrained(folder)
    pieces = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    (folder / "vocab.json").write_text(json.dumps({x: at for at, x in enumerate(pieces)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    return folder, reference.requires_grad_(False), bertjax.load(folder, mesh="data=1")
