"""With libtpu installed and no chip. A file that is no library stands in for it here."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from bertjax.kernels import allocator, chips, compiler

ASK = "import {module}, jax; print(jax.default_backend()); jax.devices('tpu')"


@pytest.mark.skipif(chips.has_tpu(), reason="needs a machine without a TPU")
@pytest.mark.parametrize(("module", "opened"), [("bertjax.sharding.rules", False), ("os", True)])
def test_libtpu_is_not_opened_on_a_machine_without_a_chip(tmp_path, module, opened):
    (library := tmp_path / "not-libtpu.so").touch()
    environment = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    environment |= {"TPU_LIBRARY_PATH": str(library), "TPU_SKIP_MDS_QUERY": "1"}
    command = [sys.executable, "-c", ASK.format(module=module)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.stdout.strip() in ("cpu", "gpu")
    assert (library.name in done.stderr) == opened
    assert ("has no TPU chip" in done.stderr) != opened


@pytest.fixture
def platforms(monkeypatch):
    """Sets what bertjax sees of JAX_PLATFORMS, and leaves JAX's own alone."""
    values = {}
    for module in (chips, allocator):
        monkeypatch.setattr(module, "jax", SimpleNamespace(config=SimpleNamespace(values=values)))
    return lambda named: values.update(jax_platforms=named)


@pytest.mark.parametrize(
    ("named", "card", "replaced"), [(None, "0x0042", 1), (None, "0x0063", 0), ("tpu", "0x0042", 0)]
)
def test_a_chip_or_a_named_platform_is_left_to_jax(
    monkeypatch, tmp_path, platforms, named, card, replaced
):
    (tmp_path / "0").mkdir()
    (tmp_path / "0" / "vendor").write_text("0x1ae0\n")
    (tmp_path / "0" / "device").write_text(card + "\n")
    calls = []
    monkeypatch.setattr(chips, "register_backend_factory", lambda *given, **_: calls.append(given))
    platforms(named)
    chips.leave_libtpu_unloaded(tmp_path)
    assert len(calls) == replaced


@pytest.mark.parametrize(("chip", "own"), [(False, False), (True, False), (False, True)])
def test_the_allocator_goes_by_the_chip_and_the_user_but_not_by_libtpu(
    monkeypatch, platforms, chip, own
):
    calls = []
    for name in allocator.USERS_SETTINGS:
        monkeypatch.delenv(name, raising=False)
    if own:
        monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "1000000")
    library = SimpleNamespace(mallopt=lambda *given: calls.append(given))
    monkeypatch.setattr(allocator, "ctypes", SimpleNamespace(CDLL=lambda _: library))
    monkeypatch.setattr(allocator, "_ask_for_huge_pages", lambda: None)
    monkeypatch.setattr(allocator, "has_tpu", lambda: chip)
    monkeypatch.setattr(allocator.platform, "libc_ver", lambda: ("glibc", "2.36"))
    monkeypatch.setattr(allocator, "find_spec", lambda name: name == "libtpu")
    platforms(None)
    allocator.keep_freed_memory()
    assert bool(calls) != (chip or own)


def test_the_users_own_flags_win(monkeypatch):
    v5e = SimpleNamespace(platform="tpu", device_kind="TPU v5 lite")
    ours = compiler.options_for(v5e)
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "--xla_tpu_enable_async_collective_fusion=false")
    monkeypatch.setenv("XLA_FLAGS", "--noxla_enable_async_all_gather")
    left_out = ours.keys() - compiler.options_for(v5e)
    assert left_out == {"xla_tpu_enable_async_collective_fusion", "xla_enable_async_all_gather"}
    assert compiler.options_for(SimpleNamespace(platform="cpu", device_kind="cpu")) == {}
