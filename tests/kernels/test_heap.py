import platform
import subprocess
import sys

import pytest

from bertjax.kernels import heap

MIB = 2**20
VERSION_1 = {
    "memory/job/memory.limit_in_bytes": 500 * MIB,
    "memory/job/memory.usage_in_bytes": 400 * MIB,
    "memory/job/memory.stat": f"inactive_file 1\ntotal_inactive_file {50 * MIB}",
}
VERSION_2 = {
    "job/step/memory.max": "max",
    "job/step/memory.current": 100 * MIB,
    "job/memory.max": 600 * MIB,
    "job/memory.current": 400 * MIB,
    "job/memory.stat": f"anon {370 * MIB}\nactive_file {10 * MIB}\ninactive_file {20 * MIB}",
}
CONTAINER = {"memory.max": 300 * MIB, "memory.current": 100 * MIB, "memory.stat": "anon 1"}


@pytest.mark.parametrize(
    ("groups", "contents", "free"),
    [
        ("0::/", {}, 1000),
        ("4:memory:/job\n2:cpu,cpuacct:/\n0::/", VERSION_1, 150),
        ("0::/job/step", VERSION_2, 230),
        ("0::/outside/container", CONTAINER, 200),
    ],
)
def test_free_memory_is_the_least_of_the_machine_and_the_cgroups(
    tmp_path, monkeypatch, groups, contents, free
):
    meminfo = "MemFree:   4 kB\nMemAvailable:  1024000 kB\nHugePages_Total:  0"
    for name, content in (contents | {"meminfo": meminfo, "self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(heap, "PROC", tmp_path)
    monkeypatch.setattr(heap, "CGROUPS", tmp_path)
    assert heap.free_memory() == free * MIB
    (tmp_path / "meminfo").unlink()
    assert heap.free_memory() is None


# Each block is larger than the last, and a block that stays keeps their holes apart.
FRAGMENTING = """
import time
import numpy as np
from bertjax.kernels import hardware, heap
hardware.jax.config.update("jax_platforms", "cpu")
hardware.keep_freed_memory()
heap.release()
heap.SMALL_PROCESS, heap.SLACK, start, kept = 0, 2**20, heap.resident(), []
with heap.flat_peak():
    for size in range(40, 46):
        block = b"x" * (size << 20)
        kept.append(np.empty(100 << 20, "u1"))
        del block
    block = b"x" * (50 << 20)
    for _ in range(500):
        if heap.resident() - start > 150 << 20:
            time.sleep(0.02)
print((heap.resident() - start) >> 20)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_blocks_that_cannot_be_reused_are_given_back():
    done = subprocess.run([sys.executable, "-c", FRAGMENTING], capture_output=True, check=True)
    assert 50 <= int(done.stdout) <= 150


# As in reproduce, evaluate and generate, JAX has started by the time that a model is loaded.
JOINING_FIRST = """
import resource
import jax
from bertjax.config import ClusterConfig
from bertjax.kernels import hardware
from bertjax.sharding import hosts
jax.config.update("jax_platforms", "cpu")
hosts.join(ClusterConfig(count=1))
x = jax.numpy.ones((6000, 8)).block_until_ready()
hardware.keep_freed_memory()
step = jax.jit(lambda x: (x @ x.T).cumsum(0)[-1, 0])
for _ in range(5):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    step(x).block_until_ready()
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_once_hosts_have_joined_a_step_reuses_the_last_ones_pages():
    done = subprocess.run([sys.executable, "-c", JOINING_FIRST], capture_output=True, check=True)
    assert min(map(int, done.stdout.split())) < 50  # Its scratch has over 35,000 pages.
