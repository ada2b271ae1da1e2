"""From a Cloud TPU's name, such as v5e-256, to the arrangement of its chips."""

import itertools
import math
import re
from dataclasses import dataclass
from typing import Any

from jax.experimental import topologies

from bertjax.errors import UserError

FLAT = [(1, 1), (2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16)]
BELOW_A_CUBE = [(2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4)]
CUBE = 4
MOST_CUBES = {"v4": 64, "v5p": 96}


@dataclass(frozen=True)
class Slice:
    generation: str
    sides: tuple[int, ...]

    @property
    def chips(self) -> int:
        return math.prod(self.sides)

    def devices(self, slices: int = 1) -> list[Any]:
        """Devices to compile for, which can run nothing. This loads libtpu."""
        # Up to eight chips of a flat slice share one host. Any other host has four.
        one_host = len(self.sides) == 2 and self.chips <= 8
        return topologies.get_topology_desc(
            f"{self.generation.removesuffix('p')}:{'x'.join(map(str, self.sides))}",
            "tpu",
            chip_config_name="megacore" if self.generation in MOST_CUBES else "default",
            chips_per_host_bounds=(*self.sides, 1) if one_host else (2, 2, 1),
            num_slices=slices,
        ).devices


def find_slice(name: str) -> Slice:
    match = re.fullmatch(r"(v4|v5e|v5p|v6e)-([0-9]+)", name.lower().replace("v5litepod", "v5e"))
    if not match:
        raise UserError(
            f"There is no topology {name!r}. Give --topology as v4-N, v5e-N (or v5litepod-N), "
            "v5p-N or v6e-N for a TPU slice, such as v5e-256, or as h100-N, a100-N, l4-N or "
            "rtx4090-N for a machine with N GPUs."
        )
    generation, size = match[1], int(match[2])
    known = _sizes(generation)
    if size not in known:
        nearest = sorted(sorted(known, key=lambda other: abs(other - size))[:2])
        choices = " or ".join(f"{generation}-{other}" for other in nearest)
        raise UserError(f"There is no TPU slice {name}. The nearest are {choices}.")
    return Slice(generation, known[size])


def _sizes(generation: str) -> dict[int, tuple[int, ...]]:
    """By the number in the name, which counts chips in a flat slice, and otherwise cores."""
    if generation not in MOST_CUBES:
        return {math.prod(sides): sides for sides in FLAT}
    most = MOST_CUBES[generation]
    stacks = itertools.combinations_with_replacement(range(1, most + 1), 3)
    # Of the stacks of one size, the most compact comes last, and stays.
    stacks_in_order = sorted((s for s in stacks if math.prod(s) <= most), key=sum, reverse=True)
    shapes = BELOW_A_CUBE + [tuple(CUBE * side for side in stack) for stack in stacks_in_order]
    return {2 * math.prod(sides): sides for sides in shapes}
