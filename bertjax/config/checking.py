"""The settings of `bertjax check`."""

from dataclasses import dataclass
from typing import Literal, get_args

from bertjax.config.hosts import ClusterConfig
from bertjax.config.ranges import as_tuples, within
from bertjax.config.training import ComputeConfig
from bertjax.errors import UserError

Group = Literal["devices", "collectives", "kernels", "decoding", "training", "resume"]


@dataclass(frozen=True, kw_only=True)
class CheckConfig:
    """What `bertjax check` tries on this machine."""

    only: tuple[Group, ...] = get_args(Group)
    """The groups of checks to run."""
    folder: str | None = None
    """Where the trial runs are written, and then removed. Several hosts need one that they share:
    gs:// or a network file system. None is the system's temporary folder."""
    timeout_minutes: float = 15.0
    """A check fails if its process gives no answer for this long."""
    compute: ComputeConfig = ComputeConfig()
    """For the trial runs. Decoding takes only the dtype and the kernels."""
    hosts: ClusterConfig = ClusterConfig()

    def __post_init__(self) -> None:
        as_tuples(self, "only")
        within(self, "", "timeout_minutes", 0, ends="()")
        if not self.only:
            raise UserError(f"--only names no check. Choose from: {', '.join(get_args(Group))}.")
