"""An ordered, lazy map over worker processes.

`multiprocessing` either forks, which is unsafe once JAX has threads, or runs the user's script
again in each worker. These workers are fresh interpreters that end when their pipe closes.
"""

import collections
import contextlib
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from bertjax.errors import UserError

Job = TypeVar("Job")
Result = TypeVar("Result")

# The parent's import path comes first, since it may have been changed after start-up.
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def parallel_map(
    function: Callable[[Job], Result], jobs: Iterable[Job], workers: int
) -> Generator[Result, None, None]:
    """Like `map`, with at most two jobs in hand for each worker. One worker is this process."""
    if workers == 1:
        yield from map(function, jobs)
        return
    pickled, local = pickle.dumps(function), threading.local()
    processes: list[subprocess.Popen[bytes]] = []

    def call(job: Job) -> Result:
        message = pickle.dumps(job)
        if not hasattr(local, "process"):
            local.process, message = _start(), pickled + message
            processes.append(local.process)
        return _exchange(local.process, message)

    pool = ThreadPoolExecutor(workers)
    pending: collections.deque[Future[Result]] = collections.deque()
    try:
        for job in jobs:
            pending.append(pool.submit(call, job))
            if len(pending) >= 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        for process in processes:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()


def _start() -> subprocess.Popen[bytes]:
    single_threaded = {"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.Popen(
        [sys.executable, "-c", _START, *map(str, sys.path)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | single_threaded,
        start_new_session=True,  # Ctrl-C is the parent's to handle.
    )


def _exchange(process: subprocess.Popen[bytes], message: bytes) -> Any:
    assert process.stdin and process.stdout
    try:
        process.stdin.write(message)
        process.stdin.flush()
        result = pickle.load(process.stdout)
    except (OSError, EOFError, pickle.UnpicklingError):
        raise UserError(
            f"A worker process ended with status {process.wait()}. If memory ran out, lower "
            "--corpus.workers. The same command goes on from where this one stopped."
        ) from None
    if isinstance(result, Exception):
        raise result
    return result


def serve() -> None:
    """A worker's life: read the function, then answer jobs until the parent is gone."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A stray print must not land among the answers.
    with contextlib.suppress(EOFError, BrokenPipeError, pickle.UnpicklingError), answers:
        function = pickle.load(sys.stdin.buffer)
        while True:
            job = pickle.load(sys.stdin.buffer)
            try:
                result = function(job)
            except Exception as error:
                result = error
            pickle.dump(result, answers)
            answers.flush()
