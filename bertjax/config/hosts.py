"""The settings of a job on several hosts."""

from dataclasses import dataclass

from bertjax.config.ranges import within


@dataclass(frozen=True, kw_only=True)
class ClusterConfig:
    """Cloud TPU, GKE and Slurm are detected. Anywhere else, give the first three on each host."""

    coordinator: str | None = None
    """Host 0's address, with a free port: 10.0.0.2:1234."""
    count: int | None = None
    """How many processes there are."""
    index: int | None = None
    """Which of them this is, from 0."""
    timeout_seconds: int = 100
    """Seconds without a sign of life from one host, after which all of them exit."""

    def __post_init__(self) -> None:
        within(self, "hosts.", "count timeout_seconds", 1)
        within(self, "hosts.", "index", 0, self.count or 2**31)


@dataclass(frozen=True, kw_only=True)
class HostsConfig(ClusterConfig):
    """Cloud TPU, GKE and Slurm are detected. Anywhere else, give the first three on each host."""

    stall_minutes: float | None = None
    """Exit if no training step finishes for this long. None is 60 on several hosts, else never."""

    def __post_init__(self) -> None:
        super().__post_init__()
        within(self, "hosts.", "stall_minutes", 0, ends="()")
