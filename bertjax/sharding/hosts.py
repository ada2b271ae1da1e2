"""Connects a job's hosts, and lets them agree. Every host must make the same calls here."""

import contextlib
import json
import os
import re
import secrets
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding

from bertjax.config import ClusterConfig
from bertjax.errors import HOST_LOST, HostLostError, UserError, disk_fault, first_line
from bertjax.io import files
from bertjax.io.outages import OutageError, outage_behind
from bertjax.kernels.hardware import PCI, has_tpu, keep_freed_memory
from bertjax.sharding.first_use import with_flags_of_script
from bertjax.sharding.lost_hosts import announce_lost_hosts
from bertjax.terminal import console

T = TypeVar("T")

START_SECONDS = 900
SECONDS_TO_SEE_A_FILE = 10.0
_OWN_SETTINGS = ("hosts.", "corpus.workers")
_ERRORS = {"mistake": UserError, "outage": OutageError, "failure": HostLostError}
_timeouts: list[int] = []
"""The timeout with which this process has joined, once it has."""
# To JAX this means the same as None. A script joins inside JAX's cached search for the backend
# None, and from 0.11 on that cache refuses a nested call with the same argument.
_DEFAULT_BACKEND = ""


def join(config: ClusterConfig) -> None:
    """Connects to the job's other hosts. A lone machine asks the network nothing.

    Call it before JAX is first used. From then on only host 0 logs and prints.
    """
    keep_freed_memory()  # JAX starts its threads below, and then it is too late.
    config = with_flags_of_script(config)
    if joined := jax.distributed.is_initialized():
        _check_joined_as(config)
    how = None if joined else find_cluster(config, os.environ)
    if how and not _started_alone(how):
        # It would swallow SIGTERM while data is prepared. The loop has its own way to stop.
        jax.config.update("jax_enable_preemption_service", False)
        _connect(how, config.timeout_seconds)
        _timeouts[:] = [config.timeout_seconds]
    if jax.process_index(_DEFAULT_BACKEND):
        console.quiet = True


def _check_joined_as(config: ClusterConfig) -> None:
    """A process joins once, so a later config cannot ask for another job. A count of 1 asks for
    none: it only turns detection off."""
    if config.count == 1:
        return
    count, index = jax.process_count(_DEFAULT_BACKEND), jax.process_index(_DEFAULT_BACKEND)
    for name, value in {"count": count, "index": index}.items():
        if getattr(config, name) not in (None, value):
            raise UserError(
                f"hosts.{name} is {getattr(config, name)}, but this process has joined with "
                f"{value} already. Leave it out, or give it before the script's name: bertjax "
                f"--hosts.{name} N SCRIPT.py."
            )
    if _timeouts and config.timeout_seconds not in (ClusterConfig().timeout_seconds, *_timeouts):
        raise UserError(
            f"hosts.timeout_seconds is {config.timeout_seconds}, but this process has joined with "
            f"{_timeouts[0]} already. Give it before the script's name: bertjax "
            f"--hosts.timeout-seconds {config.timeout_seconds} SCRIPT.py."
        )


def _connect(how: Mapping[str, Any], timeout_seconds: int) -> None:
    def give_up() -> None:
        print(
            f"Error: The other hosts have not joined within {START_SECONDS / 60:g} minutes. Start "
            "the same command on each, or give --hosts.count 1 to work alone.",
            file=sys.stderr,
            flush=True,
        )
        os._exit(HOST_LOST)

    if not (started := _jax_has_started()):
        announce_lost_hosts()
    # At its own time limit JAX aborts the process, so this one comes first.
    (timer := threading.Timer(START_SECONDS, give_up)).start()
    try:
        jax.distributed.initialize(
            **how,
            initialization_timeout=START_SECONDS + 60,
            heartbeat_timeout_seconds=timeout_seconds,
            shutdown_timeout_seconds=timeout_seconds,
        )
    except (RuntimeError, ValueError, OSError) as error:
        kind = UserError if started or isinstance(error, ValueError) else HostLostError
        raise kind(
            f"Cannot join the other hosts: {first_line(error)} Run the same command on each, "
            "before anything else uses JAX, or give --hosts.count 1 to work alone."
        ) from None
    finally:
        timer.cancel()


def is_leader() -> bool:
    """Returns whether this is host 0, which writes the run's files."""
    return jax.process_index() == 0


def gather(value: Any) -> list[Any]:
    """All-gathers a value that JSON can hold, and returns a list with each host's."""
    if jax.process_count() == 1:
        return [value]
    content = np.frombuffer(json.dumps(value).encode(), np.uint8)
    sizes = multihost_utils.process_allgather(np.int32(len(content)))
    # Powers of two keep the number of compilations small.
    padding = (1 << max(8, int(sizes.max()).bit_length())) - len(content)
    rows = multihost_utils.process_allgather(np.pad(content, (0, padding)))
    return [json.loads(row[:size].tobytes()) for row, size in zip(rows, sizes, strict=True)]


def fetch(array: jax.Array) -> np.ndarray:
    """Returns a sharded array in full, on every host."""
    if array.is_fully_addressable:
        return np.asarray(array)
    return multihost_utils.process_allgather(array, tiled=True)


def on_leader(work: Callable[[], T]) -> T:
    """Runs `work` on host 0, and returns its result on every host.

    The work must use no device, and return what JSON can hold. The hosts poll every second, so a
    long wait never hits a collective's timeout.
    """
    if jax.process_count() == 1:
        return work()
    news: dict[str, Any] = {}
    finished = threading.Event()

    def exchange() -> dict[str, Any]:
        while True:
            ready = is_leader() and finished.wait(1)
            if outcome := gather(news if ready else {})[0]:
                return outcome

    if not is_leader():
        if "error" in (outcome := exchange()):
            raise _ERRORS[outcome["kind"]](f"On host 0: {outcome['error']}")
        return outcome["result"]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(exchange)
        try:
            news["result"] = work()
        except BaseException as error:
            news.update(error=str(error) or type(error).__name__, kind=_kind_of(error))
            raise
        finally:
            finished.set()
    return news["result"]


def _kind_of(error: BaseException) -> str:
    """Launchers take a mistake on any host as final, so host 0's other failures must not be one."""
    if outage_behind(error):
        return "outage"
    return "mistake" if isinstance(error, UserError) or disk_fault(error) else "failure"


def leader_first(work: Callable[[], T]) -> T:
    """Runs `work` on host 0, which fills any shared caches, and then on the other hosts."""
    results: list[T] = []
    on_leader(lambda: results.append(work()))
    return results[0] if results else work()


def check_alike(settings: Mapping[str, Any]) -> None:
    """Raises if the hosts' settings differ. They would hang, or add up unrelated gradients."""
    shared = {k: v for k, v in settings.items() if not k.startswith(_OWN_SETTINGS)}
    first, *others = gather(shared | {"jax": jax.__version__})
    for host, theirs in enumerate(others, 1):
        if names := [name for name in first | theirs if first.get(name) != theirs.get(name)]:
            lines = (f"  {name} is {first.get(name)!r} and {theirs.get(name)!r}" for name in names)
            raise UserError(
                "\n".join([f"Hosts 0 and {host} differ:", *lines])
                + "\nGive every host the same command, files and versions."
            )


@contextlib.contextmanager
def claim_shared_folder(folder: Path, kind: str, record: str) -> Iterator[None]:
    """Locks the folder on host 0, and checks that every other host sees the same folder."""
    marker, in_bucket = files.marker_of(folder, kind), files.is_remote(folder)
    token = secrets.token_hex(8)

    def claim() -> str:
        stack.enter_context(files.claim_folder(folder, kind, record))
        if not in_bucket:
            marker.write_text(token)
        return token

    with contextlib.ExitStack() as stack:
        written = on_leader(claim)
        seen = gather(in_bucket or _appears(marker, written))
        if blind := [str(host) for host, sees in enumerate(seen) if not sees]:
            raise UserError(
                f"{folder} on host {', '.join(blind)} is not the folder that it is on host 0. Give "
                "an --out on gs://, or on a file system that all the hosts have mounted."
            )
        yield


def _appears(path: Path, content: str) -> bool:
    """Returns whether the file gets this content soon. A network file system may lag."""
    deadline = time.monotonic() + SECONDS_TO_SEE_A_FILE
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if path.read_text() == content:
                return True
        time.sleep(0.2)
    return False


class Votes:
    """An all-reduce (maximum) of each host's flags, through which hosts agree to stop or save.

    On several hosts the result is read one call later, so the loop never waits for it.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._devices, self._sharding = mesh.size, NamedSharding(mesh, jax.P(mesh.axis_names))
        self._largest = jax.jit(lambda x: x.max(0), out_shardings=NamedSharding(mesh, jax.P()))
        self._pending: Any = None

    def cast(self, numbers: Sequence[int]) -> list[int]:
        if jax.process_count() == 1:
            return list(numbers)
        ballots = np.tile(np.array(numbers, np.int32), (self._devices, 1))
        placed = jax.make_array_from_callback(ballots.shape, self._sharding, ballots.__getitem__)
        earlier, self._pending = self._pending, self._largest(placed)
        return [0] * len(numbers) if earlier is None else np.asarray(earlier).tolist()


def _started_alone(how: Mapping[str, Any]) -> bool:
    """Returns whether JAX is already running on a TPU VM that is not in a pod. libtpu finds a
    pod's other hosts by itself, so a running JAX knows their number."""
    on_tpu_vm = how["cluster_detection_method"] == "gcetpu"
    one_slice = int(os.environ.get("MEGASCALE_NUM_SLICES") or 1) == 1
    return on_tpu_vm and one_slice and _jax_has_started() and jax.process_count() == 1


def _jax_has_started() -> bool:
    # Every public way to ask would start it.
    from jax._src.xla_bridge import backends_are_initialized

    return backends_are_initialized()


def find_cluster(
    config: ClusterConfig, environment: Mapping[str, str], pci: Path = PCI
) -> dict[str, Any] | None:
    """Returns the arguments for jax.distributed.initialize, or None to work alone."""
    given = (config.coordinator, config.count, config.index)
    if config.count == 1:
        return None
    if given != (None, None, None):
        return _explicit(*given)
    if "SLURM_STEP_NODELIST" in environment and int(environment.get("SLURM_NTASKS", 1)) > 1:
        return {"cluster_detection_method": "slurm"}
    if "tpu" not in (environment.get("JAX_PLATFORMS") or "tpu") or not has_tpu(pci):
        return None
    if workers := environment.get("TPU_PROCESS_ADDRESSES", environment.get("TPU_WORKER_HOSTNAMES")):
        several = "," in workers or int(environment.get("MEGASCALE_NUM_SLICES") or 1) > 1
        return {"cluster_detection_method": "gketpu"} if several else None
    # Only a TPU VM's metadata server knows whether it is part of a pod.
    return None if "TPU_SKIP_MDS_QUERY" in environment else {"cluster_detection_method": "gcetpu"}


def _explicit(coordinator: str | None, count: int | None, index: int | None) -> dict[str, Any]:
    if coordinator is None or count is None or index is None:
        raise UserError("Give --hosts.coordinator, --hosts.count and --hosts.index together.")
    if not re.fullmatch(r"\S+:\d+", coordinator):
        raise UserError(f"--hosts.coordinator is {coordinator}. Give a port too: 10.0.0.2:1234.")
    local = coordinator.startswith(("127.", "localhost:"))
    return {
        "coordinator_address": coordinator,
        "coordinator_bind_address": coordinator if local else None,
        "num_processes": count,
        "process_id": index,
        "cluster_detection_method": "deactivate",
    }
