"""With libtpu or the CUDA plug-in installed, and with or without their devices."""

import functools
import os
import subprocess
import sys
from importlib import metadata
from types import SimpleNamespace

import pytest

from bertjax.kernels import compiler, hardware

ASK = "import {module}, jax; print(jax.default_backend()); jax.devices('tpu')"


@pytest.mark.skipif(hardware.has_tpu(), reason="needs a machine without a TPU")
@pytest.mark.parametrize(("module", "opened"), [("bertjax.sharding.rules", False), ("os", True)])
def test_libtpu_is_not_opened_on_a_machine_without_a_chip(tmp_path, module, opened):
    (library := tmp_path / "not-libtpu.so").touch()
    environment = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    environment |= {"TPU_LIBRARY_PATH": str(library), "TPU_SKIP_MDS_QUERY": "1"}
    command = [sys.executable, "-c", ASK.format(module=module)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.stdout.strip() in ("cpu", "gpu")
    assert (library.name in done.stderr) == opened
    assert opened or "has no TPU chip" in done.stderr or "Unknown backend tpu" in done.stderr
    # Nor does the CUDA plug-in complain, which tests/run.sh installs.
    assert opened or "plugin configuration error" not in done.stderr


@pytest.fixture
def platforms(monkeypatch):
    """Sets what bertjax sees of JAX_PLATFORMS, and leaves JAX's own alone."""
    values = {}
    for module in (hardware, hardware):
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
    monkeypatch.setattr(
        hardware, "register_backend_factory", lambda *given, **_: calls.append(given)
    )
    platforms(named)
    hardware.leave_libtpu_unloaded(tmp_path)
    assert len(calls) == replaced


@pytest.mark.parametrize(("chip", "own"), [(False, False), (True, False), (False, True)])
def test_the_allocator_goes_by_the_chip_and_the_user_but_not_by_libtpu(
    monkeypatch, platforms, chip, own
):
    calls = []
    for name in hardware.USERS_SETTINGS:
        monkeypatch.delenv(name, raising=False)
    if own:
        monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "1000000")
    library = SimpleNamespace(mallopt=lambda *given: calls.append(given))
    monkeypatch.setattr(hardware, "ctypes", SimpleNamespace(CDLL=lambda _: library))
    monkeypatch.setattr(hardware, "_ask_for_huge_pages", lambda: None)
    monkeypatch.setattr(hardware, "has_tpu", lambda: chip)
    monkeypatch.setattr(hardware.platform, "libc_ver", lambda: ("glibc", "2.36"))
    monkeypatch.setattr(hardware, "find_spec", lambda name: name == "libtpu")
    platforms(None)
    hardware.keep_freed_memory()
    assert bool(calls) != (chip or own)


CUDA, ROCM = "jax_plugins.xla_cuda13", "jax_plugins.xla_rocm7"


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Makes up a machine, and returns JAX's settings on it. Its PCI folder is tmp_path."""

    def make(plugins=(), device=None, card=None, backend="cpu", packages=(), **environment):
        for name in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES"):
            monkeypatch.delenv(name, raising=False)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        if device:
            (tmp_path / device).touch()
        if card:
            (tmp_path / "0").mkdir()
            for name, value in zip(("vendor", "device", "class"), card.split(), strict=True):
                (tmp_path / "0" / name).write_text(value + "\n")
        for name in packages:
            (folder := tmp_path / f"{name}-1.dist-info").mkdir()
            (folder / "METADATA").write_text(f"Name: {name}\n")
        values = {"jax_platforms": environment.get("JAX_PLATFORMS")}
        config = SimpleNamespace(values=values, update=values.__setitem__)
        fake = SimpleNamespace(config=config, default_backend=lambda: backend)
        devices = tuple(tmp_path / path.name for path in hardware.NVIDIA_DEVICES)
        found = functools.partial(metadata.distributions, path=[str(tmp_path)])
        monkeypatch.setattr(hardware, "jax", fake)
        monkeypatch.setattr(hardware, "NVIDIA_DEVICES", devices)
        monkeypatch.setattr(hardware, "WSL_DRIVER", tmp_path / "absent")
        monkeypatch.setattr(hardware, "_plugins", lambda: set(plugins))
        monkeypatch.setattr(hardware, "metadata", SimpleNamespace(distributions=found))
        hardware.leave_cuda_unstarted(tmp_path)
        return values

    return make


@pytest.mark.parametrize(
    ("described", "named"),
    [
        ({"plugins": [CUDA]}, "cpu"),
        ({"plugins": [CUDA], "device": "nvidia0", "CUDA_VISIBLE_DEVICES": ""}, "cpu"),
        ({"plugins": [CUDA], "device": "nvidia0", "CUDA_VISIBLE_DEVICES": "1"}, None),
        ({"plugins": [CUDA], "device": "nvidiactl"}, None),
        ({"plugins": [CUDA], "device": "dxg"}, None),
        ({"plugins": [CUDA], "card": "0x1ae0 0x0063 0xff0000"}, None),
        ({"plugins": [CUDA], "JAX_PLATFORMS": "cuda"}, "cuda"),
        ({"plugins": [CUDA, ROCM]}, None),
        ({}, None),
    ],
)
def test_the_cpu_is_named_only_where_that_hides_nothing(machine, described, named):
    assert machine(**described) == {"jax_platforms": named}


def test_a_gpu_is_looked_for_wherever_jax_looks():
    from jax._src.hardware_utils import _NVIDIA_GPU_DEVICES

    assert set(_NVIDIA_GPU_DEVICES) <= set(map(str, hardware.NVIDIA_DEVICES))


BOTH = ["nvidia_cudnn_cu12", "nvidia_cudnn_cu13"]


@pytest.mark.parametrize(
    ("described", "cause"),
    [
        ({"device": "nvidia0"}, "plug-in is not installed"),
        ({"device": "nvidia0", "plugins": [CUDA]}, "did not start"),
        ({"card": "0x10de 0x2330 0x030200", "plugins": [CUDA]}, "No driver"),
        ({"device": "nvidia0", "backend": "gpu", "packages": BOTH}, "both installed"),
        ({"device": "nvidia0", "backend": "gpu", "packages": BOTH[:1]}, None),
        ({"device": "nvidia0", "JAX_PLATFORMS": "cpu"}, None),
        ({"device": "nvidia0", "CUDA_VISIBLE_DEVICES": "-1"}, None),
        ({"card": "0x10de 0x22a3 0x068000"}, None),
        ({"device": "dxg"}, None),
        ({"plugins": [CUDA]}, None),
    ],
)
def test_a_gpu_that_is_unused_or_unsafe_is_named(machine, tmp_path, described, cause):
    machine(**described)
    fault = hardware.gpu_fault(tmp_path)
    assert cause in fault if cause else fault is None


def test_the_users_own_flags_win(monkeypatch):
    v5e = SimpleNamespace(platform="tpu", device_kind="TPU v5 lite")
    ours = compiler.options_for(v5e)
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "--xla_tpu_enable_async_collective_fusion=false")
    monkeypatch.setenv("XLA_FLAGS", "--noxla_enable_async_all_gather")
    left_out = ours.keys() - compiler.options_for(v5e)
    assert left_out == {"xla_tpu_enable_async_collective_fusion", "xla_enable_async_all_gather"}
    assert compiler.options_for(SimpleNamespace(platform="cpu", device_kind="cpu")) == {}
