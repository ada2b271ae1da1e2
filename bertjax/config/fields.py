"""Works on the fields of any config: reads them from a dict, checks their types and ranges,
flattens them to dotted names, and remembers which of them the user gave."""

import ast
import dataclasses
import functools
import inspect
import itertools
import math
import numbers
import textwrap
import types
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from bertjax.errors import DamagedError, UserError, suggestion
from bertjax.upgrades import added_fields

T = TypeVar("T")


def from_dict(
    kind: type[T], table: Mapping[str, Any], prefix: str = "", root: type | None = None
) -> T:
    """Builds a config from a dict, checking names and types. Missing fields keep their default."""
    hints = typing.get_type_hints(kind)
    for name in table:
        if name not in hints:
            known = _dotted_names(root or kind)
            nested = [field for field in known if field.endswith(f".{name}") or field == name]
            advice = suggestion(prefix + name, nested or [prefix + field for field in hints])
            raise UserError(f"There is no setting {prefix}{name}. {advice}")
    return kind(
        **{
            name: convert(hints[name], value, prefix + name, root or kind)
            for name, value in table.items()
        }
    )


def from_record(kind: type[T], table: Any, source: object, prefix: str = "") -> T:
    """Builds a config from a stored, upgraded record. Errors name the record as `source`."""
    if not isinstance(table, Mapping):
        raise DamagedError(f"{source} is damaged: settings are missing. Restore it from a copy.")
    try:
        return from_dict(kind, with_added(kind, table), prefix)
    except UserError as error:
        cause = str(error).partition(". ")[0].rstrip(".")
        raise UserError(
            f"{source} is from a later bertjax, or is damaged. {cause}. Upgrade bertjax, or "
            "restore the file from a copy."
        ) from None


def with_added(kind: type, table: Mapping[str, Any]) -> dict[str, Any]:
    """Fills in the fields that were added after a record was stored, with the values it implies."""
    filled = added_fields(kind) | dict(table)
    for name, hint in typing.get_type_hints(kind).items():
        group = filled.get(name, {})
        if dataclasses.is_dataclass(hint) and isinstance(group, Mapping):
            inner = with_added(typing.cast(type, hint), group)
            filled |= {name: inner} if inner else {}
    return filled


def checked(config: T) -> T:
    """Checks the types of a config made in Python. A lone value becomes a tuple of one."""
    changes = {}
    for name, hint in typing.get_type_hints(type(config)).items():
        if dataclasses.is_dataclass(value := getattr(config, name)):
            if not isinstance(value, hint):
                raise UserError(f"{name} must be {hint.__name__}, not {type(value).__name__}.")
            changes[name] = checked(value)
        elif hasattr(value, "columns"):
            raise UserError(f"{name} is a table. Give it to run, as in run(config, {name}=table).")
        elif value != "None":  # Only on a command line or in TOML does this stand for no value.
            changes[name] = convert(hint, value, name, type(config))
    return with_values(config, changes)


def _dotted_names(kind: type) -> list[str]:
    return [
        f"{name}.{inner}".rstrip(".")
        for name, hint in typing.get_type_hints(kind).items()
        for inner in (
            _dotted_names(typing.cast(type, hint)) if dataclasses.is_dataclass(hint) else [""]
        )
    ]


def convert(hint: Any, value: Any, name: str, root: type | None = None) -> Any:
    """Returns the value as the annotated type, or raises an error that names the setting."""
    origin, options = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        if value is None or value == "None":  # TOML has no null, so it is spelt as in a flag.
            return None
        is_text = isinstance(value, str) and str in options
        return convert(str if is_text else options[0], value, name, root)
    if origin is tuple:
        values = value if isinstance(value, list | tuple | range) else [value]
        return tuple(convert(options[0], item, name, root) for item in values)
    if origin is Literal:
        if value not in options:
            choices = ", ".join(map(str, options))
            raise UserError(f"{name} cannot be {value!r}. Choose from: {choices}.")
        return value
    if dataclasses.is_dataclass(hint) and isinstance(value, Mapping):
        return from_dict(typing.cast(type, hint), value, f"{name}.", root)
    if isinstance(value, numbers.Real) and not isinstance(value, bool):  # NumPy's numbers too.
        value = int(value) if isinstance(value, numbers.Integral) else float(value)
    if (hint, type(value)) == (float, int) or (hint is str and isinstance(value, Path)):
        return hint(value)
    if hint is int and type(value) is float and value.is_integer():
        return int(value)
    if hint is str and _is_table(value):
        raise UserError(
            f"{name} must be a path. Give a table in memory to run itself, as in "
            f"run(config, {name}=table)."
        )
    if type(value) is not hint:
        words = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
        raise UserError(f"{name} must be {words.get(hint, 'a table')}, not {value!r:.80}.")
    return value


def _is_table(value: Any) -> bool:
    rows = isinstance(value, list) and value and isinstance(value[0], Mapping)
    return bool(rows) or hasattr(value, "columns")


@functools.cache
def field_texts(kind: type) -> dict[str, str]:
    """Returns the docstring under each field of a class and its bases, on one line."""
    texts: dict[str, str] = {}
    for base in reversed(kind.__mro__):
        if base.__module__ not in ("builtins", "typing"):
            [definition] = ast.parse(textwrap.dedent(inspect.getsource(base))).body
            for pair in itertools.pairwise(typing.cast(ast.ClassDef, definition).body):
                match pair:
                    case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        texts[name] = " ".join(text.split())
    return texts


def fields_of(kind: type, config: Any) -> dict[str, Any]:
    """Returns the config's values for the fields of `kind`, which is usually one of its bases."""
    return {field.name: getattr(config, field.name) for field in dataclasses.fields(kind)}


def flatten(config: Any, prefix: str = "") -> dict[str, Any]:
    """Returns every value of a config, by its dotted name."""
    flat: dict[str, Any] = {}
    for field in dataclasses.fields(config):
        name, value = prefix + field.name, getattr(config, field.name)
        flat |= flatten(value, f"{name}.") if dataclasses.is_dataclass(value) else {name: value}
    return flat


def with_values(config: T, values: Mapping[str, Any]) -> T:
    """Returns a copy with new values for some dotted names. It keeps the note of `with_given`."""
    changes = {name: value for name, value in values.items() if "." not in name}
    for group in {name.partition(".")[0] for name in values if "." in name}:
        inner = {k.partition(".")[2]: x for k, x in values.items() if k.startswith(f"{group}.")}
        changes[group] = with_values(getattr(config, group), inner)
    changed = dataclasses.replace(typing.cast(Any, config), **changes)
    return with_given(changed, *config._given) if hasattr(config, "_given") else changed


def is_among(name: str, names: Iterable[str]) -> bool:
    """Whether a dotted name is one of `names`, or lies in a group that is."""
    return any(name == other or name.startswith(f"{other}.") for other in names)


class Given(NamedTuple):
    """Where a config's values came from. A resumed run takes all the others from its record."""

    preset: str
    """The shipped preset that it builds on, or "" for none."""
    names: frozenset[str]
    """The settings that a flag, a keyword or the user's own TOML file gave."""

    def as_record(self) -> dict[str, list[str]]:
        return {self.preset: sorted(self.names)}


def with_given(config: T, preset: str, names: Iterable[str]) -> T:
    """Notes on a new config which settings, or groups of them, the user gave.

    The note is no field, so `dataclasses.replace` drops it rather than leaving it out of date.
    """
    groups = set(names)
    given = Given(preset, frozenset(name for name in flatten(config) if is_among(name, groups)))
    object.__setattr__(config, "_given", given)
    return config


def given_settings(config: Any) -> Given:
    """Returns the note of `with_given`. Without one, each value but a default counts as given."""
    if hasattr(config, "_given"):
        return config._given
    defaults = flatten(type(config)())
    return Given("", frozenset(name for name, x in flatten(config).items() if x != defaults[name]))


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


def as_tuples(config: object, names: str) -> None:
    """Wraps a lone string or path in a tuple, so that it is not read letter by letter."""
    for name in names.split():
        if isinstance(value := getattr(config, name), str | Path):
            object.__setattr__(config, name, (str(value),))
