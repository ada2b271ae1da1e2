"""How a file of labelled examples is read."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["classify", "multilabel", "regress", "tag", "span", "choice", "lm"]
Decimal = Literal["point", "comma"]


@dataclass(frozen=True, kw_only=True)
class InputReading:
    """What is found by looking at a file, unless it is given here."""

    text_column: tuple[str, ...] = ()
    """The text's column, or two: a pair, a question and its context, a prompt and a completion."""
    label_column: tuple[str, ...] = ()
    """The label's column. For multilabel it may be several, each of 0 and 1."""
    choice_column: tuple[str, ...] = ()
    """For choice: a column for each choice, or one that holds a list."""
    encoding: str | None = None
    """The file's encoding, such as cp1252."""
    delimiter: str | None = None
    """What separates a table's cells."""
    header: bool | None = None
    """Whether a table's first row names its columns."""
    quoting: bool | None = None
    """Whether quotation marks enclose a table's cells, or are part of the text."""
    bad_rows: Literal["stop", "skip"] = "stop"
    """skip leaves out the rows that cannot be read, and lists them in the log."""


@dataclass(frozen=True, kw_only=True)
class Reading(InputReading):
    """The same, where the labels are read too."""

    label_separator: str | None = None
    """What separates several labels in one cell, or none if nothing does."""
    decimal: Decimal | None = None
    """For regress: the decimal mark."""
    choice_label: Literal["from-0", "from-1", "letter", "text"] | None = None
    """For choice: how the label names the right choice."""
