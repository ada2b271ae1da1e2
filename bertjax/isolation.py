"""Calls a function in a subprocess, so that the caller survives a crash or a hang."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from bertjax.errors import UserError


class ProcessDied(Exception):
    """The process gave no result. `status` is None if it was killed for taking too long."""

    def __init__(self, status: int | None, printed: str) -> None:
        super().__init__(status, printed)
        self.status, self.printed = status, printed


def call_in_process(
    function: Callable[..., Any],
    *arguments: Any,
    environment: Mapping[str, str],
    seconds: float | None = None,
) -> tuple[Any, str]:
    """Returns the function's result and all that the process printed. Re-raises a UserError."""
    with tempfile.TemporaryDirectory(prefix="bertjax-") as folder:
        answer, output = Path(folder) / "answer", Path(folder) / "output"
        paths = {"TMPDIR": folder, "PYTHONPATH": os.pathsep.join(sys.path)}
        with output.open("wb") as file:
            try:
                status: int | None = subprocess.run(
                    # With -P, a file in the working folder cannot pass for one of Python's modules.
                    [sys.executable, "-P", "-m", __name__, str(answer)],
                    input=pickle.dumps((function, arguments)),
                    env={**environment, **paths},
                    stdout=file,
                    stderr=subprocess.STDOUT,
                    timeout=seconds,
                ).returncode
            except subprocess.TimeoutExpired:
                status = None
        printed = output.read_text(errors="replace")
        if not answer.exists():
            raise ProcessDied(status, printed)
        result = pickle.loads(answer.read_bytes())
    if isinstance(result, UserError):
        raise result
    return result, printed


def _answer(path: Path) -> None:
    function, arguments = pickle.load(sys.stdin.buffer)
    try:
        result = function(*arguments)
    except UserError as error:
        result = error
    path.write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    _answer(Path(sys.argv[1]))
