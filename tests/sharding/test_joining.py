import contextlib
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import jax
import pytest

from bertjax.config import HostsConfig
from bertjax.errors import HostLostError, UserError
from bertjax.io.outages import OutageError
from bertjax.sharding import hosts
from bertjax.sharding.hosts import find_cluster
from bertjax.sharding.mesh import across_slices
from tests.several_hosts import free_port

SRUN = {"SLURM_STEP_NODELIST": "node[1-2]", "SLURM_NTASKS": "16"}
TPU, NETWORK_CARD = "0x0063", "0x0042"
JOINING = """
import os, sys, time
from bertjax.config import HostsConfig
from bertjax.sharding import hosts
port, index, dying = sys.argv[1:]
hosts.START_SECONDS = 1 if dying == "alone" else 200
hosts.join(
    HostsConfig(coordinator=f"127.0.0.1:{port}", count=2, index=int(index), timeout_seconds=4)
)
hosts.gather(0)
if index == dying:
    time.sleep(1)
    os._exit(1)
time.sleep(200)
"""


@pytest.mark.parametrize(
    ("environment", "card", "method"),
    [
        ({}, NETWORK_CARD, None),
        (SRUN, NETWORK_CARD, "slurm"),
        (SRUN | {"SLURM_NTASKS": "1"}, NETWORK_CARD, None),
        ({"SLURM_NTASKS": "16"}, NETWORK_CARD, None),
        ({}, TPU, "gcetpu"),
        ({"JAX_PLATFORMS": "cpu"}, TPU, None),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, TPU, "gketpu"),
        ({"TPU_WORKER_HOSTNAMES": "a"}, TPU, None),
        ({"TPU_WORKER_HOSTNAMES": "a", "MEGASCALE_NUM_SLICES": "2"}, TPU, "gketpu"),
    ],
)
def test_a_cluster_is_found_from_the_machine_alone(tmp_path, environment, card, method):
    (tmp_path / "0").mkdir()
    (tmp_path / "0" / "vendor").write_text("0x1ae0\n")
    (tmp_path / "0" / "device").write_text(card + "\n")
    found = find_cluster(HostsConfig(), environment, tmp_path)
    assert found == (method and {"cluster_detection_method": method})
    assert find_cluster(HostsConfig(count=1), environment, tmp_path) is None


@pytest.mark.parametrize(
    ("method", "count", "alone"), [("gcetpu", 1, True), ("gcetpu", 4, False), ("slurm", 1, False)]
)
def test_once_jax_has_started_only_a_lone_tpu_vm_goes_on(monkeypatch, method, count, alone):
    """JAX refuses to connect by then, before it asks the network anything."""
    jax.devices()
    monkeypatch.setattr(hosts, "find_cluster", lambda *_: {"cluster_detection_method": method})
    monkeypatch.setattr(jax, "process_count", lambda: count)
    refusal = pytest.raises(UserError, match="before anything else uses JAX")
    with contextlib.nullcontext() if alone else refusal:
        hosts.join(HostsConfig())


def test_before_jax_has_started_a_tpu_vm_looks_for_its_pod(monkeypatch):
    calls = []
    monkeypatch.setattr(hosts, "announce_lost_hosts", lambda: None)
    monkeypatch.setattr(hosts, "find_cluster", lambda *_: {"cluster_detection_method": "gcetpu"})
    monkeypatch.setattr(hosts, "_jax_has_started", lambda: False)
    monkeypatch.setattr(jax.distributed, "initialize", lambda **how: calls.append(how))
    hosts.join(HostsConfig())
    assert [how["cluster_detection_method"] for how in calls] == ["gcetpu"]


def test_a_join_that_times_out_or_a_lost_host_says_so_first(tmp_path):
    # One job lacks its second host. In each of the others, a host dies once they have joined.
    jobs = {"alone": [0], "0": [0, 1], "1": [0, 1]}
    processes = {}
    for dying, indices in jobs.items():
        port = str(free_port())
        for index in indices:
            command = [sys.executable, "-c", JOINING, port, str(index), dying]
            processes[dying, index] = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    said = {key: process.communicate(timeout=300)[1] for key, process in processes.items()}
    assert processes["alone", 0].returncode == 4
    assert said["alone", 0].startswith("Error: The other hosts have not joined")
    for survivor in (("0", 1), ("1", 0)):
        before, found, _ = said[survivor].partition("Error: Another host has stopped answering")
        # From 0.12 on, JAX first warns that it will try the coordinator again.
        assert found and (not before or "Polling will resume" in before.splitlines()[0])
        assert "stack trace" not in before and "fatal" not in before
        assert processes[survivor].returncode not in (0, 2, 3)


@pytest.mark.parametrize(
    ("error", "theirs"),
    [
        (UserError("no such file"), UserError),
        (OSError("No space left on device"), UserError),
        (OutageError("Status 503"), OutageError),
        (MemoryError(), HostLostError),
    ],
)
def test_only_a_mistake_on_host_0_is_a_mistake_on_the_others(monkeypatch, error, theirs):
    sent = [{}]
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(hosts, "gather", lambda news: sent.append(news or sent[-1]) or sent[-1:])
    with pytest.raises(type(error)):
        hosts.on_leader(mock.Mock(side_effect=error))
    monkeypatch.setattr(hosts, "is_leader", lambda: False)
    with pytest.raises(theirs, match="On host 0") as raised:
        hosts.on_leader(None)
    assert raised.type is theirs


def test_explicit_flags_must_be_whole():
    with pytest.raises(UserError, match="together"):
        find_cluster(HostsConfig(count=2), {})
    with pytest.raises(UserError, match="a port too"):
        find_cluster(HostsConfig(coordinator="127.0.0.1", count=2, index=0), {})


class Chip(SimpleNamespace):
    __hash__ = object.__hash__


def chips(platform, kind):
    """Two slices of 2 x 2, with their ids mixed."""
    return [
        Chip(
            id=n,
            slice_index=n % 2,
            process_index=n % 2,
            coords=(n // 2 % 2, n // 4, 0),
            core_on_chip=0,
            platform=platform,
            device_kind=kind,
        )
        for n in range(8)
    ]


def slices_of(devices):
    return [{device.slice_index for device in part.flat} for part in devices]


def test_only_data_crosses_tpu_slices():
    devices = chips("tpu", "TPU v5 lite")
    assert slices_of(across_slices((2, 2, 2), devices)) == [{0}, {1}]
    assert slices_of(across_slices((4, 2, 1), devices)) == [{0}, {0}, {1}, {1}]
    with pytest.raises(UserError, match="must be a multiple of 2"):
        across_slices((1, 8, 1), devices)
    assert slices_of(across_slices((1, 4, 2), chips("gpu", "H100"))[0]) == [{0}, {0}, {1}, {1}]
