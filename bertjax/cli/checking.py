"""The command that checks a machine."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any, NoReturn

from bertjax.cli.flags import Results, parse
from bertjax.config import CheckConfig
from bertjax.errors import Stopped, UserError
from bertjax.terminal import console


def check(flags: list[str], as_json: bool) -> Results:
    """Check that this machine trains, resumes and decodes correctly."""
    config = parse("check", CheckConfig(), flags, check.__doc__)

    from bertjax.check.running import rows

    names: dict[str, list[str]] = {"passed": [], "skipped": [], "failed": []}
    with _sigterm_unwinds(), contextlib.closing(rows(config)) as results:
        for row in results:
            names[row["status"]].append(row["name"])
            yield row, _text(row)
    summary = ", ".join(f"{len(each)} {status}" for status, each in names.items())
    if names["failed"]:
        raise UserError(f"{summary}: {', '.join(names['failed'])}. Each one's row has its remedy.")
    console.print(f"{summary}.")


def _text(row: dict[str, Any]) -> str:
    status = "FAILED" if row["status"] == "failed" else row["status"]
    remedy = f"\n{'':9}Remedy: {row['remedy']}" if row["remedy"] else ""
    return f"{status:9}{row['name']}: {row['reason']}{remedy}"


@contextlib.contextmanager
def _sigterm_unwinds() -> Iterator[None]:
    """Turns SIGTERM into an exception, so that the trial runs' files are still removed."""

    def stop(number: int, frame: Any) -> NoReturn:
        raise Stopped(number, "Stopped.")

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            earlier = signal.signal(signal.SIGTERM, stop)
            stack.callback(signal.signal, signal.SIGTERM, earlier or signal.SIG_DFL)
        yield
