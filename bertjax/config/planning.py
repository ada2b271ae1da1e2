"""The settings of a plan."""

from dataclasses import dataclass

from bertjax.config.pretraining import PretrainConfig


@dataclass(frozen=True, kw_only=True)
class PlanConfig(PretrainConfig):
    """A pretraining run, and the devices to compile it for."""

    topology: str = ""
    """A TPU slice: v4-N, v5e-N (or v5litepod-N), v5p-N or v6e-N. Or a machine with N GPUs: h100-N,
    a100-N, l4-N or rtx4090-N."""
    slices: int = 1
    """How many such slices or machines the run spans."""
    dump: str | None = None
    """A folder to write each phase's compiled program into, as text."""
