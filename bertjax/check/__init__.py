"""Checks that this machine trains, resumes and decodes correctly. running.py lists the checks."""

from typing import Any

from bertjax.config import CheckConfig

__all__ = ["run"]


def run(config: CheckConfig | None = None) -> list[dict[str, Any]]:
    """Returns a row for each check: its name, status, reason, remedy and seconds.

    A failed check raises nothing. Call this before JAX is first used, since the checks run in
    other processes, which need the devices.
    """
    # A worker process imports this package too, and needs only the check that it is sent.
    from bertjax.check.running import rows

    return list(rows(config or CheckConfig()))
