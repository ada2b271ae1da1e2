"""The outcome of one check, and of one check on several hosts."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from bertjax.errors import some_of

REINSTALL = (
    "reinstall the extra for this hardware, which restores versions that work together: "
    "pip install '.[cuda]', '.[cuda13]' or '.[tpu]'"
)


class Outcome(NamedTuple):
    status: Literal["passed", "failed", "skipped"]
    reason: str
    remedy: str | None = None
    """Every failure has one. A skipped check has one if something would let it run."""


def worst_of(hosts: Sequence[Outcome]) -> Outcome:
    """Returns the worst of the hosts' outcomes. Unless all are alike, it names their hosts."""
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
