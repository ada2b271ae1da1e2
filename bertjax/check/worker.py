"""A child process that holds the devices and runs checks, and the outcomes that it returns."""

import contextlib
import os
import pickle
import queue
import re
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection, Pipe
from typing import Any, Literal, NamedTuple, TypeVar

from bertjax.errors import UserError, first_line, some_of

T = TypeVar("T")

SECONDS_TO_EXIT = 30.0
# What XLA, libtpu and CUDA print before they abort.
_FATAL = re.compile(r"^(?:F\d{4} |LLVM ERROR|terminate called).*", re.M)


REINSTALL = (
    "reinstall the extra for this hardware, which restores versions that work together: "
    "pip install '.[cuda]', '.[cuda13]' or '.[tpu]'"
)


class CallError(Exception):
    """A call raised, crashed or hung, and its process has been ended."""

    def __init__(self, reason: str, printed: str, status: int | None = None) -> None:
        super().__init__(reason)
        self.printed = printed
        """The end of the process's output."""
        self.status = status
        """The exit status, if the process ended without being told to."""


class Worker:
    """A child process that runs calls. A CallError kills it, since a failed device call can spoil
    the next."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._connection, theirs = Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment},
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                # Its own process group, so that its children can be killed with it.
                start_new_session=True,
            )

    @property
    def alive(self) -> bool:
        return not self._connection.closed

    def call(self, seconds: float, function: Callable[..., T], *arguments: Any) -> T:
        self.send(function, *arguments)
        return self.receive(seconds)

    def send(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Starts a call. If the process has died, `receive` reports it."""
        with contextlib.suppress(ConnectionError):
            self._connection.send((function, arguments))

    def receive(self, seconds: float) -> Any:
        """Returns the result of the call that was sent."""
        try:
            answered = self._connection.poll(seconds)
            raised, result = self._connection.recv() if answered else (True, None)
        except (EOFError, ConnectionError):
            status, printed = self._wait(), self._printed()
            self.kill()
            raise CallError(_ending(status, printed), printed, status) from None
        if not raised:
            return result
        printed = self._printed()
        self.kill()
        raise CallError(result or f"It hung: there was no answer in {seconds:g} s.", printed)

    def close(self) -> None:
        """Lets the process exit in good order. Host 0's must outlast the other hosts' calls."""
        if self.alive:
            with contextlib.suppress(ConnectionError):
                self._connection.send_bytes(b"")
            self._wait()
            self.kill()

    def kill(self) -> None:
        """Ends the process and its children, and returns once its devices are free."""
        if self.alive:
            # macOS refuses to signal a group whose processes have all ended.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._wait()
            self._connection.close()
            self._output.close()

    def _wait(self) -> int | None:
        """Returns the exit status, or None on a timeout: a process stuck in a driver can outlast
        even SIGKILL."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(SECONDS_TO_EXIT)
        return self._process.returncode

    def _printed(self) -> str:
        file, most = self._output.fileno(), 2**16
        return os.pread(file, most, max(0, os.fstat(file).st_size - most)).decode(errors="replace")


class Outcome(NamedTuple):
    status: Literal["passed", "failed", "skipped"]
    reason: str
    remedy: str | None = None
    """Advice for every failure, and for a skipped check that the user could enable."""


def _ending(status: int | None, printed: str) -> str:
    if status == -signal.SIGKILL:
        return "Its process was killed, most likely for want of memory."
    how = signal.strsignal(-status) if status and status < 0 else f"exit status {status}"
    said = _FATAL.search(printed)
    return f"Its process crashed ({how})" + (f": {said[0][:300]}" if said else ".")


def _serve(connection: Connection) -> None:
    os.set_inheritable(connection.fileno(), False)
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while request := connection.recv_bytes():
                requests.put(request)
        except (EOFError, OSError):
            # The parent is gone, and an orphan would keep the devices.
            os.killpg(0, signal.SIGKILL)
        requests.put(b"")

    threading.Thread(target=listen, daemon=True).start()
    while request := requests.get():
        try:
            function, arguments = pickle.loads(request)
            connection.send((False, function(*arguments)))
        except Exception as error:
            traceback.print_exc()
            described = f"{type(error).__name__}: {first_line(error)[:500]}"
            connection.send((True, str(error) if isinstance(error, UserError) else described))


def worst_of(hosts: Sequence[Outcome]) -> Outcome:
    """Returns the worst of the hosts' outcomes. If they differ, the reason names the hosts."""
    worst = min(hosts, key=lambda each: ("failed", "skipped", "passed").index(each.status))
    if worst.status == "passed" or len(set(hosts)) == 1:
        return worst
    reasons: dict[str, list[str]] = {}
    for host, outcome in enumerate(hosts):
        if outcome.status == worst.status:
            reasons.setdefault(outcome.reason, []).append(str(host))
    # One host's crash ends the others too, so the first reason need not be the cause.
    parts = [f"On host {some_of(where, 8)}: {reason}" for reason, where in reasons.items()]
    more = f" {len(parts) - 4} more reasons are left out." * (len(parts) > 4)
    return worst._replace(reason=" ".join(parts[:4]) + more)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
