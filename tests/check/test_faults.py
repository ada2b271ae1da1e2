"""Each check, with a fault planted in what it tries."""

import dataclasses
import os
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from bertjax import pretrain
from bertjax.check import devices, running, training
from bertjax.check.training import check_decoding, mesh_for, write_samples
from bertjax.check.worker import CallError
from bertjax.config import CheckConfig, ComputeConfig
from bertjax.inference.decoding import Decoder
from bertjax.kernels import candidates
from bertjax.training import step

pytestmark = pytest.mark.usefixtures("quick_compiles")


def assert_failed(outcome, *words):
    assert outcome.status == "failed" and outcome.remedy
    assert all(word in f"{outcome.reason} {outcome.remedy}" for word in words), outcome


@pytest.fixture
def folder(tmp_path):
    write_samples(tmp_path)
    return tmp_path


def test_hosts_with_other_versions(monkeypatch):
    monkeypatch.setattr(devices.hosts, "gather", lambda ours: [ours, ours, ours | {"jax": "0.1"}])
    assert_failed(devices.check_libraries(), "Hosts 0 and 2", f"jax {jax.__version__} and 0.1")


def test_one_device_that_multiplies_wrongly(monkeypatch):
    product = devices._product
    monkeypatch.setattr(devices, "_product", lambda x, y: product(x, y) + (x.device.id == 5))
    assert_failed(devices.check_devices(), "Device 5")


@pytest.mark.parametrize(
    ("card", "smi", "words"),
    [
        (("0x1ae0", "0x0063", "0xff0000"), "exit 9", ["TPU chip", ".[tpu]"]),
        (("0x10de", "0x2330", "0x030200"), "exit 9", ["no driver", "NVIDIA's driver"]),
        (("0x8086", "0x0001", "0x060000"), "echo 'NVIDIA L4, 550.54'", ["L4", "550.54", ".[cuda]"]),
        (("0x10de", "0x22b1", "0x060400"), "exit 9", None),  # A bridge of NVIDIA's is no GPU.
    ],
)
def test_an_accelerator_that_jax_does_not_use(card, smi, words, tmp_path, monkeypatch):
    (tmp_path / "slot").mkdir()
    for name, value in zip(("vendor", "device", "class"), card, strict=True):
        (tmp_path / "slot" / name).write_text(value + "\n")
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{smi}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    chosen = devices.check_accelerator(tmp_path)
    assert chosen.status == "skipped" and ("JAX_PLATFORMS" in chosen.reason) == bool(words)
    monkeypatch.delenv("JAX_PLATFORMS")
    if words:
        assert_failed(devices.check_accelerator(tmp_path), *words)
    else:
        assert devices.check_accelerator(tmp_path).status == "skipped"


def test_triton_that_is_missing_or_broken(tmp_path, monkeypatch):
    def on_gpu(capability):
        gpu = SimpleNamespace(platform="gpu", compute_capability=capability)
        monkeypatch.setattr(jax, "local_devices", lambda: [gpu])
        return devices.check_triton()

    versions = {"triton": candidates.TRITON, "jax-triton": candidates.JAX_TRITON}
    monkeypatch.setattr(candidates, "installed", versions.get)
    monkeypatch.setattr(candidates, "JAX_BELOW", (99,))
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "jax_triton", SimpleNamespace())
    assert on_gpu("7.5").status == "skipped" and on_gpu("12.0").status == "passed"
    del sys.modules["jax_triton"]
    (tmp_path / "jax_triton.py").write_text("import jax.a_module_that_has_gone")
    monkeypatch.syspath_prepend(tmp_path)
    assert_failed(on_gpu("9.0"), "a_module_that_has_gone")
    del versions["jax-triton"]
    missing = on_gpu("8.0")
    assert missing.status == "skipped" and "faster" in missing.reason and "cuda" in missing.remedy


@pytest.mark.parametrize(
    "name", ["all-reduce", "all-gather", "reduce-scatter", "all-to-all", "permute"]
)
def test_one_value_wrong_in_one_collective(name, monkeypatch):
    def faulty(block):
        received = exchange(block)
        error = jax.lax.axis_index(devices.AXIS) == 6
        return received | {name: received[name].at[(-1,) * received[name].ndim].add(error)}

    exchange = devices._exchange
    monkeypatch.setattr(devices, "_exchange", faulty)
    monkeypatch.setattr(devices, "VALUES", 256)
    assert_failed(devices.check_between_devices(), f"wrong: {name} on device 6.")


@pytest.mark.parametrize(
    ("count", "slices", "mesh"),
    [(1, 1, (1, 1, 1)), (3, 1, (3, 1, 1)), (6, 1, (3, 2, 1)), (8, 1, (2, 2, 2)), (8, 4, (4, 2, 1))],
)
def test_only_data_crosses_slices(count, slices, mesh):
    chips = [SimpleNamespace(slice_index=number % slices) for number in range(count)]
    assert mesh_for(chips) == "data={},fsdp={},tensor={}".format(*mesh)


def test_a_cache_that_loses_a_token(folder, monkeypatch):
    def forgetful(decoder, *arguments):
        cache = prefill(decoder, *arguments)
        return cache._replace(sequence_ids_RM=cache.sequence_ids_RM.at[:, cache.filled - 1].set(0))

    prefill = Decoder.prefill
    monkeypatch.setattr(Decoder, "prefill", forgetful)
    # The looser of the two tolerances.
    outcome = check_decoding(folder, ComputeConfig(dtype="bfloat16"))
    assert_failed(outcome, "not the likeliest")


@pytest.mark.exhaustive
def test_near_ties_in_bfloat16_pass(folder):
    assert check_decoding(folder, ComputeConfig(dtype="bfloat16")).status == "passed"


def log_of(losses, norm=2.0):
    return [
        {"step": number, "loss": loss, "gradient_norm": norm, "time": 0}
        for number, loss in enumerate(losses, 1)
    ]


def test_training_is_judged_by_loss_gradient_and_progress():
    def compare(log, dtype="float32", wanted=(6.0, 5.0, 4.0)):
        return training.compare(log, log_of(wanted), "data=2", dtype)

    assert compare(log_of([6.0, 5.0001, 4.0])).status == "passed"
    assert_failed(compare(log_of([6.0, 5.01, 4.0])), "step 2", "5.01")
    assert compare(log_of([6.0, 5.01, 4.0]), "bfloat16").status == "passed"
    assert_failed(compare(log_of([6.0, 5.0, 4.1]), "bfloat16"), "step 3")
    assert_failed(compare(log_of([6.0, np.nan, 4.0])), "step 2")
    assert_failed(compare(log_of([6.0, 5.0, 4.0], norm=4.0), "bfloat16"), "gradient norm")
    assert_failed(compare(log_of([6.0, 6.0, 5.9]), wanted=[6.0, 6.0, 5.9]), "did not fall")


@pytest.mark.parametrize(
    ("fault", "words"),
    [("restart", "did not resume"), ("loss", "At step 5, the loss"), ("weights", "weights differ")],
)
def test_a_resume_is_judged_by_its_start_its_losses_and_its_weights(fault, words, monkeypatch):
    logs = {name: log_of([6.0, 5.0, 4.0, 3.0, 2.0, 1.0]) for name in ("killed", "whole")}
    logs["killed"][0]["time"] += fault == "restart"
    logs["killed"][4]["loss"] += 2**-22 * (fault == "loss")
    monkeypatch.setattr(training, "saved_steps", lambda run: [3])
    monkeypatch.setattr(training, "read_entries", lambda run, last: logs["whole"][:4][:last])
    monkeypatch.setattr(training, "train", lambda config, run, end: logs[run])
    monkeypatch.setattr(training, "saved_checksums", lambda run, end: fault == "weights" and run)
    assert_failed(training.check_resume(SimpleNamespace(steps=60), "killed", "whole"), words)


@pytest.mark.parametrize("status", [-11, -9])
def test_a_run_that_dies_before_its_checkpoint_is_no_planned_kill(status, folder):
    def call(function, *arguments):
        if function is training.train_until_killed:
            raise CallError("It died.", "", status)
        return function(*arguments)

    machine = SimpleNamespace(call=call, folder=folder, config=CheckConfig(), several_hosts=False)
    with pytest.raises(CallError, match="It died"):
        running._resume(machine)


@pytest.mark.parametrize(("given", "status"), [(None, "skipped"), ("/mnt/runs", "failed")])
def test_hosts_that_share_no_folder(given, status, folder, monkeypatch):
    def with_a_blind_host(value):
        return [value, value if isinstance(value, str) else False]

    monkeypatch.setattr(running.hosts, "gather", with_a_blind_host)
    config = CheckConfig(folder=given)
    machine = SimpleNamespace(call=lambda f, *rest: f(*rest), folder=folder, config=config)
    for outcome in (running._training(machine), running._resume(machine)):
        assert outcome.status == status and "--folder" in outcome.remedy


@pytest.mark.exhaustive
def test_gradients_that_are_summed_twice(folder, monkeypatch):
    def doubled(*arguments):
        terms, gradients = usual(*arguments)
        return terms, jax.tree.map(lambda x: 2 * x, gradients)

    config, dtype = training.on_all_devices(folder, ComputeConfig())
    wanted = training.train(training.as_reference(config, folder), folder / "reference")
    usual = step.loss_and_gradients
    monkeypatch.setattr(step, "loss_and_gradients", doubled)
    found = training.train(config, folder / "mesh")
    assert_failed(training.compare(found, wanted, config.mesh, dtype), "gradient norm")


@pytest.mark.exhaustive
def test_a_resume_that_loses_the_optimizer_s_state(folder, monkeypatch):
    def without_moments(*arguments):
        start, state = latest(*arguments)
        zeros = jax.tree.map(lambda x: x * 0, state.optimizer)
        return start, dataclasses.replace(state, optimizer=zeros)

    config = training.resumable(training.on_all_devices(folder, ComputeConfig())[0])
    config = dataclasses.replace(config, mesh="data=1")
    training.train(config, folder / "killed", 4)
    latest = pretrain.latest_state
    monkeypatch.setattr(pretrain, "latest_state", without_moments)
    assert_failed(training.check_resume(config, folder / "killed", folder / "whole"), "At step 6")
