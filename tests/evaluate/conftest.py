import functools
import shutil
from types import SimpleNamespace

import pytest
import transformers

import bertjax
from bertjax.config import EvaluateConfig
from bertjax.evaluate import protocol
from tests import oracle
from tests.evaluate.miniatures import write_all

load_once = functools.cache(protocol.load)


@pytest.fixture(scope="session")
def sets(tmp_path_factory):
    return write_all(tmp_path_factory.mktemp("sets"))


@pytest.fixture(scope="session")
def gpt(tiny_model, tmp_path_factory):
    """A model of 128 positions with large random weights: its folder, and transformers' view."""
    folder = shutil.copytree(tiny_model("gpt2"), tmp_path_factory.mktemp("model") / "gpt")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = oracle.random_model("gpt2", len(tokenizer), positions=128).requires_grad_(False)
    for weight in model.transformer.h.parameters():
        if weight.ndim == 2:
            weight *= 4  # Or it would only repeat its last token, whatever came before.
    model.save_pretrained(folder)
    return SimpleNamespace(folder=str(folder), model=model, tokenizer=tokenizer)


@pytest.fixture
def evaluate(gpt, sets, monkeypatch):
    """A task's report. The model is loaded once, and so keeps its compiled decoder."""
    monkeypatch.setattr(protocol, "load", load_once)

    def run(task, **settings):
        settings = {"model": gpt.folder, "data": str(sets[task]), "mesh": "data=1"} | settings
        [report] = bertjax.evaluate.run(EvaluateConfig(task=task, **settings))
        return report

    return run
