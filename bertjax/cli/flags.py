"""Command-line flags for the fields of a config."""

import dataclasses
import re
import typing
from collections.abc import Iterator
from typing import Any, TypeVar

from bertjax.config.fields import flatten, given_settings, with_given
from bertjax.errors import UserError, suggestion

T = TypeVar("T")
Results = Iterator[tuple[dict[str, Any], str]]
"""What a command yields: each result as a JSON object, and as text."""

TEXT_FLAGS = ("--text", "--prompt", "--pair", "--question")


def parse(command: str, default: T, flags: list[str], description: str | None = None) -> T:
    import tyro

    # These go past the parser, which would take the text "None" for no text.
    texts = {}
    for name in TEXT_FLAGS:
        if hasattr(default, field_name(name)):
            texts[field_name(name)], flags = take(name, flags)
    parsed: Any = tyro.cli(
        type(default),
        prog=f"bertjax {command}",
        description=f"{description or type(default).__doc__} --json prints results as JSON.",
        default=default,
        args=_spelt_out(default, flags),
        config=(tyro.conf.FlagConversionOff,),
    )
    preset, given = given_settings(default)
    given |= {field_name(flag) for flag in flags if flag.startswith("--")}
    return with_given(dataclasses.replace(parsed, **texts), preset, given)


def bind_text(flags: list[str]) -> list[str]:
    """Joins each of TEXT_FLAGS to its value, which is text even if it looks like a flag."""
    bound, rest = [], iter(flags)
    for flag in rest:
        value = next(rest, None) if flag in TEXT_FLAGS else None
        bound.append(flag if value is None else f"{flag}={value}")
    for name in TEXT_FLAGS:
        if sum(flag.startswith(f"{name}=") for flag in bound) > 1:
            raise UserError(f"{name} is given twice. For several, use --input FILE.")
    return bound


def field_name(flag: str) -> str:
    return flag.removeprefix("--").partition("=")[0].replace("-", "_")


def take(name: str, flags: list[str]) -> tuple[str | None, list[str]]:
    """The value of one flag, and the other flags."""
    for at, flag in enumerate(flags):
        if flag.startswith(f"{name}="):
            return flag.partition("=")[2], flags[:at] + flags[at + 1 :]
        if flag == name and at + 1 < len(flags):
            return flags[at + 1], flags[:at] + flags[at + 2 :]
    return None, flags


def _spelt_out(default: Any, flags: list[str]) -> list[str]:
    """Checks each name, and gives a switch its value: --deterministic is --deterministic True."""
    fields, spelt = flatten(default), []
    for at, flag in enumerate(flags):
        previous = flags[at - 1] if at else ""
        if not flag.startswith("--") or flag == "--help":
            if at > 1 and flags[at - 2] == "--input" and not flag.startswith("-"):
                raise UserError("--input takes one file. Join the files, or run once for each.")
            is_value = previous.startswith("--") and _is_switch(default, field_name(previous))
            spelt.append(flag.capitalize() if is_value else flag)
            continue
        name = field_name(flag)
        if name not in fields:
            given = flag.partition("=")[0]
            raise UserError(f"There is no flag {given}. {_advice(name, list(fields))}")
        if any(other.startswith("--") and field_name(other) == name for other in flags[:at]):
            raise UserError(f"{flag} is given twice. Give it once, with all its values.")
        bare = "=" not in flag and (at + 1 == len(flags) or flags[at + 1].startswith("--"))
        spelt += [flag, "True"] if bare and _is_switch(default, name) else [flag]
    return spelt


def _advice(name: str, fields: list[str]) -> str:
    """The right name may be in a group, in another group, or have its words in another order."""

    def flag(field: str) -> str:
        return f"--{field.replace('_', '-')}"

    def words(field: str) -> set[str]:
        return {word.removesuffix("s") for word in re.split("[._]", field)}

    last = "learning_rate" if name == "lr" else name.rpartition(".")[2]
    meant = [field for field in fields if words(field) == words(name)]
    meant = meant or [field for field in fields if field.rpartition(".")[2] == last]
    if meant:
        return f"Did you mean {' or '.join(map(flag, meant))}?"
    return suggestion(flag(name), map(flag, fields))


def _is_switch(config: Any, name: str) -> bool:
    *groups, field = name.split(".")
    for group in groups:
        config = getattr(config, group)
    return typing.get_type_hints(type(config)).get(field) in (bool, bool | None)
