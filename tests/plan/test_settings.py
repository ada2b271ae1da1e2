"""The parts of a plan that need no compiler."""

from types import SimpleNamespace

import pytest

from bertjax import load_config
from bertjax.batching.packing import Layout
from bertjax.cli.main import main
from bertjax.plan import compiling, next_setting
from bertjax.plan.topologies import find_slice
from bertjax.training.memory import Need

GIB = 2**30


@pytest.mark.parametrize(
    ("name", "sides"),
    [
        ("v4-8", (2, 2, 1)),
        ("v4-512", (4, 8, 8)),
        ("v5p-384", (4, 4, 12)),
        ("v5p-12288", (16, 16, 24)),
        ("V5litepod-32", (4, 8)),
    ],
)
def test_a_name_gives_the_slices_sides(name, sides):
    assert find_slice(name).sides == sides


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "needs --topology"),
        ("--topology v3-8", "as v4-N"),
        ("--topology v5e-200", "v5e-128 or v5e-256"),
        ("--topology v5e-8 --slices 0", "at least 1"),
        ("--topology v5e-8", "pip install '.[tpu]'"),
    ],
)
def test_a_mistake_or_a_missing_libtpu_is_explained(capsys, monkeypatch, flags, message):
    monkeypatch.setattr(compiling, "find_spec", lambda name: None)
    monkeypatch.delenv("TPU_LIBRARY_PATH", raising=False)
    assert main(["plan", "--config", "bert-base", *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_the_vocabulary_is_known_without_a_download(monkeypatch, prepared):
    def size(name, **changes):
        return compiling.resolved(load_config(name, **changes)).model.vocab_size

    store = prepared[0].stores[0].folder
    assert size("bert-base", data=store) == size("gpt2", tokenizer={"source": store}) == 150
    monkeypatch.setattr(compiling, "find_tokenizer", None)
    assert (size("gpt2-xl"), size("bert-base")) == (50_257, 30_522)


@pytest.mark.parametrize("name", ["bert-base", "bert-mlm", "gpt2"])
def test_the_synthetic_batch_is_full(name):
    batch = compiling.fullest_batch(load_config(name, batch_size=64), Layout(128, 4, 2))
    assert batch.tokens.shape == (2, 32, 128) and batch.sequence_ids.all()
    if name == "bert-base":
        assert batch.tables["mlm"]["weight"].sum() == pytest.approx(64 * 125 * 0.15, rel=0.02)


@pytest.mark.parametrize(
    ("mesh", "state", "rows", "remat", "expected"),
    [
        ((256, 1, 1), 17.4, 2, False, "--mesh fsdp=16"),
        ((128, 1, 2), 8.7, 4, False, "--mesh fsdp=8,tensor=2"),
        ((1, 256, 1), 17.4, 2, False, "--mesh fsdp=16"),
        ((1, 16, 1), 1.1, 32, False, "--compute.accumulation 2"),
        ((16, 16, 1), 1.1, 2, False, "--compute.remat"),
        ((16, 16, 1), 1.1, 2, True, "--compute.accumulation 2"),
        ((16, 16, 1), 1.1, 1, True, "--mesh fsdp=32"),
        ((1, 1, 1), 17.4, 1, True, None),
    ],
)
def test_the_next_setting_for_gpt2_xl(mesh, state, rows, remat, expected):
    step = SimpleNamespace(
        mesh=dict(zip(("data", "fsdp", "tensor"), mesh, strict=True)),
        state_bytes=state * GIB,
        limit=16 * GIB,
        rows=rows,
        need=Need(state * GIB, 20 * GIB, False),
    )
    assert next_setting(load_config("gpt2-xl", compute={"remat": remat}), step, 1024, 1) == expected
