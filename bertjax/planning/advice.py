"""What to change when a step does not fit, or will be slow."""

import math

from bertjax.config import PretrainConfig
from bertjax.planning.cards import Card
from bertjax.planning.compiling import Step
from bertjax.training.memory import fewer_rows

STATE_SHARE = 1 / 4
"""Gradients and bfloat16 copies about double the state, and half a chip is for activations."""
BUSY_TOKENS = 2048
"""A rule of thumb: with fewer in a micro-batch, a chip waits for weights and gradients."""


def next_setting(config: PretrainConfig, step: Step, length: int, slices: int) -> str | None:
    """The flag to try, cheapest first: fsdp for a large state, then accumulation while it leaves a
    chip enough work, then remat, which adds a third to the arithmetic. None if nothing is left."""
    compute, wider = config.compute, _wider_mesh(config, step, slices)
    rows = fewer_rows(step.rows, step.need, step.limit)
    accumulate = f"--compute.accumulation {math.ceil(compute.accumulation * step.rows / rows)}"
    if wider and step.state_bytes > STATE_SHARE * step.limit:
        return wider
    if step.rows > 1 and (compute.remat or rows * length >= BUSY_TOKENS):
        return accumulate
    return wider if compute.remat else "--compute.remat"


def _wider_mesh(config: PretrainConfig, step: Step, slices: int) -> str | None:
    """The least fsdp that makes the state small, or else the most that there can be."""
    data, fsdp, tensor = step.mesh.values()
    room = math.gcd(data * fsdp // slices, config.model.hidden)
    # An axis that does not divide the weights has not been sharing them out.
    present = 1 if config.model.hidden % fsdp else fsdp
    sizes = [size for size in range(present + 1, room + 1) if room % size == 0]
    if not sizes:
        return None
    least = present * step.state_bytes / (STATE_SHARE * step.limit / 2)
    chosen = next((size for size in sizes if size >= least), sizes[-1])
    return f"--mesh fsdp={chosen}" + f",tensor={tensor}" * (tensor > 1)


def notes(config: PretrainConfig, step: Step, length: int) -> list[str]:
    found = []
    rows = step.rows * step.mesh["data"] * step.mesh["fsdp"] * config.compute.accumulation
    if rows > config.batch_size:
        found.append(
            f"The mesh and the accumulation make {rows:,} rows for {config.batch_size:,} examples, "
            "and the empty ones take as long as the others."
        )
    if step.rows * length < BUSY_TOKENS and math.prod(step.mesh.values()) > 1:
        found.append(
            f"At length {length}, a chip has only {step.rows * length:,} tokens at a time, so "
            "expect an MFU below the range assumed. A smaller slice would be used better."
        )
    return found


def gpu_notes(config: PretrainConfig, step: Step, card: Card) -> list[str]:
    found = [
        f"The {name} kernel needs more shared memory than this card has, so it cannot run there."
        for name, needs in step.triton.items()
        if needs["shared_bytes"] > (card.shared_kib - 1) * 2**10
    ]
    if config.compute.kernels == "auto":
        found.append("On the card itself, auto times the kernels, and may keep others than these.")
    share = step.limit / (card.memory_mib * 2**20)
    return [*found, f"JAX takes {share:.0%} of a card's memory. XLA_CLIENT_MEM_FRACTION sets that."]
