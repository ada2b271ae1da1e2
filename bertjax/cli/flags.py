"""Turns the fields of a config into command-line flags, and flags back into a config."""

import contextlib
import dataclasses
import itertools
import re
import shlex
import typing
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

from bertjax.config.fields import convert, field_texts, given_settings, with_given, with_values
from bertjax.errors import UserError, suggestion

T = TypeVar("T")
Results = Iterator[tuple[Mapping[str, Any], str]]
"""What a command yields: each result as a JSON object, and as text."""
Words = dict[str, list[str]]
"""A command line: each flag's values, by the field's dotted name. "" has those before any flag."""

SWITCHES = ("--help", "-h", "--help-all", "--json")
"""The flags that every command has. They are no fields, and take no value."""
# The word after one of these is its value, even if that word is "None" or looks like a flag.
_FREE_TEXT = ("text", "prompt", "completion", "pair", "question", "query")
_OTHER_NAMES = {"lr": "learning_rate", "text_column": "text_field"}
# The fields whose values a shell should complete as files or folders.
_PATHS = re.compile(
    r"config|model|init|branch|out|input|(eval_)?data|train|dev|table|folder|dump|glue|states|runs"
    r"|submission|words_file|peer_python|tokenizer\.source|head\.partner|corpus\.\w+_lexicon"
    r"|passages|queries|hits|vectors|judgements|reranker|other_models|report|errors"
)


class Flag(NamedTuple):
    """One setting, as help, completion and the manual's reference show it."""

    field: str
    """The dotted name in Python and TOML, such as optimizer.learning_rate."""
    hint: Any
    """The field's type annotation."""
    default: str
    """The default as it would be typed in a shell, or "" if it is empty."""
    text: str
    """The field's docstring, on one line."""
    group_text: str = ""
    """For a dotted flag, the docstring of its group's class."""

    @property
    def name(self) -> str:
        return _flag_name(self.field)

    @property
    def choices(self) -> tuple[str, ...]:
        """The values that the flag accepts, if there is a fixed set."""
        kind = _value_type(self.hint)
        return ("True", "False") if kind is bool else tuple(map(str, typing.get_args(kind)))

    @property
    def takes_several(self) -> bool:
        return typing.get_origin(self.hint) is tuple

    @property
    def is_switch(self) -> bool:
        """Whether the flag alone means True."""
        return _value_type(self.hint) is bool

    @property
    def is_path(self) -> bool:
        return bool(_PATHS.fullmatch(self.field))

    @property
    def type(self) -> str:
        """What follows the flag: INT, PATH ..., {dev,test}, or [BOOL] for a switch."""
        text = "PATH" if self.is_path else "TEXT"
        words = {bool: "[BOOL]", int: "INT", float: "FLOAT", str: text}
        one = words.get(_value_type(self.hint)) or f"{{{','.join(self.choices)}}}"
        return one + " ..." * self.takes_several


def flags_of(config: Any, prefix: str = "") -> list[Flag]:
    """Returns a flag for each field of a config, with the config's values as the defaults."""
    kind: Any = type(config)
    own, nested = [], []
    hints, texts = typing.get_type_hints(kind), field_texts(kind)
    group_text = " ".join(kind.__doc__.split()) if prefix else ""
    for name in (field.name for field in dataclasses.fields(config)):
        if dataclasses.is_dataclass(value := getattr(config, name)):
            nested += flags_of(value, f"{prefix}{name}.")
        else:
            values = value if isinstance(value, tuple) else [value] * (value != "")
            default = shlex.join(map(str, values))
            own.append(Flag(prefix + name, hints[name], default, texts.get(name, ""), group_text))
    return own + nested


def split_words(arguments: Iterable[str]) -> tuple[Words, set[str]]:
    """Returns the values of each flag, and which of SWITCHES are among the arguments."""
    words: Words = {}
    name, switches, rest = "", set(), iter(arguments)
    for word in rest:
        if word in SWITCHES:
            switches.add(word)
        elif word.startswith("--") and word != "--":
            flag, equals, value = word.partition("=")
            if (name := flag.removeprefix("--").replace("-", "_")) in words:
                several = f"For several, use --{'queries' if name == 'query' else 'input'} FILE."
                remedy = several if name in _FREE_TEXT else "Give it once, with all its values."
                raise UserError(f"{flag} is given twice. {remedy}")
            words[name] = [value] if equals else list(itertools.islice(rest, name in _FREE_TEXT))
        else:
            words.setdefault(name, []).append(word)
    return words, switches


def with_flags(default: T, words: Words) -> T:
    """Returns the config with the flags' values, and a note of which settings were given."""
    flags = {flag.field: flag for flag in flags_of(default)}
    if "" in words:
        raise UserError(f"{words[''][0]} follows no flag. Give each value after its flag.")
    words = _without_negations(words, flags)
    for name in words:
        if name not in flags:
            raise UserError(f"There is no flag {_flag_name(name)}. {_advice(name, list(flags))}")
    config = with_values(default, {name: value_of(flags[name], words[name]) for name in words})
    preset, given = given_settings(default)
    return with_given(config, preset, given | words.keys())


def _without_negations(words: Words, flags: dict[str, Flag]) -> Words:
    """Reads --no-NAME as --NAME False, for a switch."""
    words = dict(words)
    for name, flag in flags.items():
        if flag.is_switch and (negated := f"no_{name}") in words and negated not in flags:
            if words.pop(negated) or name in words:
                raise UserError(f"Give {_flag_name(negated)} with no value, or give {flag.name}.")
            words[name] = ["False"]
    return words


def value_of(flag: Flag, words: list[str]) -> Any:
    """Converts the words that follow a flag to the field's type."""
    if flag.is_switch and not words:
        return True
    if not flag.takes_several and not words:
        raise UserError(f"{flag.name} has no value. Give it as {flag.name} {flag.type}.")
    if not flag.takes_several and len(words) > 1:
        if flag.field == "input":
            raise UserError("--input takes one file. Join the files, or run once for each.")
        raise UserError(
            f"{flag.name} takes one value, but was given {shlex.join(words)}. Put quotation marks "
            "round a value with spaces."
        )
    if flag.field in _FREE_TEXT:
        return words[0]
    words = list(map(_unescaped, words)) if flag.field == "stop" else words
    values = [_typed(word, _value_type(flag.hint)) for word in words]
    return convert(flag.hint, values[0] if len(values) == 1 else values, flag.name)


def _unescaped(stop: str) -> str:
    """A shell passes on a backslash and an n, where the user means a newline."""
    return re.sub(r"\\([nt\\])", lambda found: {"n": "\n", "t": "\t"}.get(found[1], "\\"), stop)


def _typed(word: str, kind: Any) -> Any:
    """A word that is not of the type stays text, which `convert` then refuses by name."""
    if kind is bool:
        return {"true": True, "false": False, "none": None}.get(word.lower(), word)
    for number in {int: (int, float), float: (float,)}.get(kind, ()):
        with contextlib.suppress(ValueError):
            return number(word)
    return word


def _value_type(hint: Any) -> Any:
    """The type of one value: int for `int | None`, and for `tuple[int, ...]`."""
    is_plain = typing.get_origin(hint) in (None, Literal)
    return hint if is_plain else _value_type(typing.get_args(hint)[0])


def _flag_name(field: str) -> str:
    return f"--{field.replace('_', '-')}"


def _advice(name: str, fields: list[str]) -> str:
    """The right name may be in a group, in another group, or have its words in another order."""

    def words(field: str) -> set[str]:
        return {word.removesuffix("s") for word in re.split("[._]", field)}

    if name == "do_sample" and "temperature" in fields:
        return "It samples by default, and --temperature 0 is greedy."
    last = _OTHER_NAMES.get(name, name.rpartition(".")[2])
    meant = [field for field in fields if words(field) == words(name)]
    meant = meant or [field for field in fields if field.rpartition(".")[2] == last]
    if meant:
        return f"Did you mean {' or '.join(map(_flag_name, meant))}?"
    return suggestion(_flag_name(name), map(_flag_name, fields))
