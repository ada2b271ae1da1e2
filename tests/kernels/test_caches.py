import os
from unittest import mock

import pytest
from jax._src.compilation_cache import compress_executable

import bertjax
from bertjax.config import FinetuneConfig
from bertjax.kernels import caches


@pytest.fixture
def folders(monkeypatch, tmp_path):
    """The folders that JAX is told to keep its programs in. The tests' own cache stays as it is."""
    chosen = []
    settings = {"jax_enable_compilation_cache": True, "jax_compilation_cache_dir": None}
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(caches, "jax", mock.Mock(process_count=lambda: 1))
    monkeypatch.setattr(caches, "compilation_cache", mock.Mock(set_cache_dir=chosen.append))
    caches.jax.config.values = settings
    return chosen


def test_half_written_programs_are_removed_at_the_next_start(folders, tmp_path):
    (folder := tmp_path / "bertjax/programs").mkdir(0o700, parents=True)
    whole = compress_executable(os.urandom(1000))
    for content in (whole[:500], b"", bytes(len(whole)), whole[:-1]):
        (folder / "jit_a-1-cache").write_bytes(whole)
        (folder / "jit_b-2-cache").write_bytes(content)
        caches._remove_broken_programs.cache_clear()
        caches.keep_compiled_programs()
        assert [path.name for path in folder.glob("*-cache")] == ["jit_a-1-cache"]
    assert folders == [str(folder)] * 4


@pytest.mark.parametrize(
    ("name", "mode", "used"),
    [
        ("bertjax/programs", 0o755, True),
        ("bertjax/programs", 0o777, False),
        ("bertjax/programs", 0o1777, False),
        ("bertjax/programs", 0o770, False),
        ("bertjax", 0o777, False),
        ("", 0o777, False),
        ("", 0o1777, True),
    ],
)
def test_a_folder_that_others_can_write_is_not_used(folders, tmp_path, caplog, name, mode, used):
    (tmp_path / "bertjax/programs").mkdir(0o700, parents=True)
    (tmp_path / name).chmod(mode)
    caches.keep_compiled_programs()
    assert bool(folders) == used
    assert (f"Other users can write to {tmp_path / name}" in caplog.text) != used


def test_several_hosts_keep_no_programs(folders):
    caches.jax.process_count = lambda: 2
    caches.keep_compiled_programs()
    assert not folders


@pytest.mark.parametrize("command", ["pretrain", "finetune"])
def test_training_keeps_its_programs(folders, tmp_path, command):
    absent, out = str(tmp_path / "absent.csv"), str(tmp_path / "run")
    configs = {
        "pretrain": bertjax.load_config("bert-tiny", data=(absent,), out=out),
        "finetune": FinetuneConfig(model=absent, task="classify", train=absent, out=out),
    }
    with pytest.raises(bertjax.UserError, match="absent"):
        getattr(bertjax, command).run(configs[command])
    assert folders == [str(tmp_path / "bertjax/programs")]
