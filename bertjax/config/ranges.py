"""The check that a setting lies in its range."""

import math

from bertjax.errors import UserError


def within(
    config: object, prefix: str, names: str, low: float, high: float = math.inf, ends: str = "[)"
) -> None:
    """Checks that each named field, unless None, lies in an interval such as [low, high)."""
    for name in names.split():
        value = getattr(config, name)
        if value is None:
            continue
        above = value >= low if ends[0] == "[" else value > low
        below = value <= high if ends[1] == "]" else value < high
        if not (above and below):
            bounds = f"{'at least' if ends[0] == '[' else 'above'} {low}"
            if high < math.inf:
                bounds += f" and {'at most' if ends[1] == ']' else 'below'} {high}"
            raise UserError(f"{prefix}{name} is {value}, but must be {bounds}.")
