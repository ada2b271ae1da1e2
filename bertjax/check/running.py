"""Runs the checks in order, in a worker process that is replaced whenever a check ends it."""

import contextlib
import os
import secrets
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax

from bertjax.check import CheckRow, devices, training
from bertjax.check.worker import REINSTALL, CallError, Outcome, Worker, worst_of
from bertjax.checkpoints.records import provenance
from bertjax.config import CheckConfig, ClusterConfig
from bertjax.config.fields import checked, flatten
from bertjax.io import files
from bertjax.kernels import candidates
from bertjax.sharding import hosts
from bertjax.sharding.hosts import START_SECONDS, find_cluster, join
from bertjax.terminal import console

T = TypeVar("T")

REMEDY_FOR_LIBRARIES = f"End any other process that holds the devices, or {REINSTALL}."
REMEDY_FOR_START = (
    "End any other process that holds the devices; from Python, check before JAX is first used. "
    f"On several hosts, start the same command on each. Or {REINSTALL}."
)
NO_SHARED_FOLDER = Outcome(
    "skipped",
    "A run on several hosts needs a folder that they share.",
    "Give --folder, on gs:// or on a file system that all the hosts have mounted.",
)


class StartError(CallError):
    """A worker could not start JAX or join the other hosts."""


class Host:
    """This host's workers and folders."""

    def __init__(self, config: CheckConfig, scratch: Path, folder: Path) -> None:
        self.config, self.seconds = config, 60 * config.timeout_minutes
        self.scratch = scratch
        """A local folder with the samples."""
        self.folder = folder
        """A folder with the samples, for the trial runs. Only host 0's is used."""
        self.several_hosts = find_cluster(config.hosts, os.environ) is not None
        self._worker: Worker | None = None

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls a function in the worker that holds the devices."""
        if not (self._worker and self._worker.alive):
            self._worker = self.new_worker()
            seconds = self.seconds + START_SECONDS * self.several_hosts
            settings = flatten(self.config)
            try:
                index, count = self._worker.call(seconds, _start, self.config.hosts, settings)
            except CallError as error:
                raise StartError(f"The checks cannot start. {error}", error.printed) from None
            self.several_hosts = count > 1
            if index:
                console.quiet = True
        return self._worker.call(self.seconds, function, *arguments)

    def new_worker(self, **environment: str) -> Worker:
        """Starts a process whose caches and temporary files all lie in the scratch folder."""
        places = ("TMPDIR", "XDG_CACHE_HOME", "MPLCONFIGDIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
        environment |= dict.fromkeys(places, str(self.scratch))
        defaults = {
            # A kernel's trial, in a further process, needs room on the GPU too.
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            # For this process alone: a resumed run must compile for itself, as a user's does.
            "JAX_COMPILATION_CACHE_DIR": tempfile.mkdtemp(dir=self.scratch),
        }
        return Worker({k: v for k, v in defaults.items() if k not in os.environ} | environment)

    def agree(self, name: str, outcome: Outcome) -> Outcome:
        """Returns the worst of all the hosts' outcomes of a check."""
        if not self.several_hosts:
            return outcome
        try:
            every = self.call(hosts.gather, [name, *outcome])
        except StartError:
            raise
        except CallError:
            # Another host's worker ended in this check. All the hosts now join again.
            every = self.call(hosts.gather, [name, *outcome])
        if any(theirs != name for theirs, *_ in every):
            raise CallError("The hosts are no longer at the same check.", "")
        return worst_of([Outcome(*rest) for _, *rest in every])

    def close(self, at_once: bool) -> None:
        if self._worker and at_once:
            self._worker.kill()
        elif self._worker:
            self._worker.close()


def _start(config: ClusterConfig, settings: dict[str, Any]) -> tuple[int, int]:
    """Starts JAX in a worker, and returns this host's index and the number of hosts."""
    join(config)
    if jax.process_count() > 1:
        # Only host 0 would fill its cache, and GPU hosts wait for each other as they compile.
        jax.config.update("jax_enable_compilation_cache", False)
    hosts.check_alike(settings)
    return jax.process_index(), jax.process_count()


class Check(NamedTuple):
    name: str
    run: Callable[[Host], Outcome]
    remedy: str
    """The advice to give after an exception, a crash or a hang."""


def rows(config: CheckConfig) -> Generator[CheckRow]:
    """Yields each check's row as it ends. All the hosts get the same statuses and reasons."""
    config = checked(config)
    with _this_host(config) as host:
        obstacle, versions = None, provenance()
        for name, run, remedy in checks(config):
            started = time.monotonic()
            try:
                outcome = obstacle or host.agree(name, _outcome(host, run, remedy))
            except CallError as error:
                outcome = _failure(error, REMEDY_FOR_START)
                obstacle = Outcome("skipped", "The checks could not start, or could not go on.")
            seconds = round(time.monotonic() - started, 1)
            yield CheckRow(
                name=name,
                status=outcome.status,
                reason=outcome.reason,
                remedy=outcome.remedy,
                seconds=seconds,
                versions=versions,
            )


def checks(config: CheckConfig) -> list[Check]:
    """Returns the chosen checks. Later checks rely on what earlier checks test."""

    def in_worker(name: str, function: Callable[..., Outcome], remedy: str, *given: Any) -> Check:
        return Check(name, lambda host: host.call(function, *given), remedy)

    groups = {
        "devices": [
            in_worker("libraries", devices.check_libraries, REMEDY_FOR_LIBRARIES),
            in_worker("devices", devices.check_devices, REMEDY_FOR_LIBRARIES),
            in_worker("accelerator", devices.check_accelerator, REMEDY_FOR_LIBRARIES),
            in_worker("Triton", devices.check_triton, REMEDY_FOR_LIBRARIES),
        ],
        "collectives": [
            in_worker(
                "collectives between devices",
                devices.check_between_devices,
                devices.REMEDY_FOR_DEVICES,
            ),
            in_worker(
                "collectives between hosts",
                devices.check_between_hosts,
                devices.REMEDY_FOR_HOSTS,
            ),
        ],
        "kernels": [
            in_worker(each.label, devices.check_kernel, devices.REMEDY_FOR_KERNELS, each)
            for each in candidates.CANDIDATES
        ],
        "decoding": [Check("decoding", _decoding, training.REMEDY_FOR_DECODING)],
        "training": [Check("training", _training, training.REMEDY_FOR_TRAINING)],
        "resume": [Check("resume", _resume, training.REMEDY_FOR_RESUME)],
    }
    return [check for group, each in groups.items() if group in config.only for check in each]


@contextlib.contextmanager
def _this_host(config: CheckConfig) -> Iterator[Host]:
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bertjax-check-")))
        folder = scratch
        training.write_samples(scratch)
        if config.folder:
            folder = files.absolute(files.any_path(config.folder))
            folder /= f"bertjax-check-{secrets.token_hex(4)}"
            with files.writing(config.folder):
                folder.mkdir()
                stack.callback(files.remove_folder, folder)
                training.write_samples(folder)
        host = Host(config, scratch, folder)
        stack.callback(host.close, at_once=True)
        yield host
        host.close(at_once=False)


def _outcome(host: Host, run: Callable[[Host], Outcome], remedy: str) -> Outcome:
    try:
        return run(host)
    except StartError:
        raise
    except CallError as error:
        return _failure(error, remedy)


def _failure(error: CallError, remedy: str) -> Outcome:
    if lines := error.printed.strip().splitlines()[-30:]:
        # Not through the log, which only host 0 shows.
        print("The failing process last printed:", *lines, sep="\n  ", file=sys.stderr)
    return Outcome("failed", str(error), remedy)


def _decoding(host: Host) -> Outcome:
    return host.call(training.check_decoding, host.scratch, host.config.compute)


def _shared_folder(own: Path) -> Path | None:
    """Returns host 0's folder, if every host sees it."""
    folder = files.any_path(hosts.gather(str(own))[0])
    return folder if all(hosts.gather((folder / training.TEXT).exists())) else None


def _without_folder(host: Host) -> Outcome:
    if not host.config.folder:
        return NO_SHARED_FOLDER
    reason = f"{host.config.folder} is not the same folder on every host."
    return NO_SHARED_FOLDER._replace(status="failed", reason=reason)


def _training(host: Host) -> Outcome:
    """Compares training on all devices with a reference run. The reference runs at the same time on
    each host's CPU, where a faulty accelerator cannot affect it."""
    if not (folder := host.call(_shared_folder, host.folder)):
        return _without_folder(host)
    config, dtype = host.call(training.on_all_devices, folder, host.config.compute)
    # Compiling is nearly all of the reference's time.
    cpu = host.new_worker(
        JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="1", JAX_DISABLE_MOST_OPTIMIZATIONS="1"
    )
    try:
        reference = training.as_reference(config, host.scratch)
        cpu.send(training.train, reference, host.scratch / "reference")
        found = host.call(training.train, config, folder / "mesh")
        return training.compare(found, cpu.receive(host.seconds), config.mesh, dtype)
    finally:
        cpu.kill()


def _resume(host: Host) -> Outcome:
    if not (folder := host.call(_shared_folder, host.folder)):
        return _without_folder(host)
    config, _ = host.call(training.on_all_devices, folder, host.config.compute)
    config, killed = training.resumable(config), folder / "killed"
    try:
        host.call(training.train_until_killed, config, killed)
    except CallError as ending:
        # The first host to be killed can end the others in any way.
        if not host.several_hosts and ending.status != -signal.SIGKILL:
            raise
        if outcome := host.call(training.check_resume, config, killed, folder / "whole"):
            return outcome
        raise
    reason = "The run reached its end, and none of its checkpoints was ever seen."
    return Outcome("failed", reason, training.REMEDY_FOR_RESUME)
