"""The settings for reading a user's table or labelled file."""

from dataclasses import dataclass
from typing import Literal

Decimal = Literal["point", "comma"]


@dataclass(frozen=True, kw_only=True)
class InputReading:
    """How a file's rows and columns are read. What is not given is detected from the file."""

    text_column: tuple[str, ...] = ()
    """The text's column, or two: a pair, a question and its context, a prompt and a completion.
    For embed, any further ones hold negatives."""
    label_column: tuple[str, ...] = ()
    """The label's column. For multilabel it may be several, each of 0 and 1. For embed it holds
    scores, and none reads every row as a match."""
    choice_column: tuple[str, ...] = ()
    """For choice: a column for each choice, or one that holds a list."""
    encoding: str | None = None
    """The file's encoding, such as cp1252."""
    delimiter: str | None = None
    """The character between a table's cells, or tab."""
    header: bool | None = None
    """Whether a table's first row names its columns."""
    quoting: bool | None = None
    """Whether quotation marks enclose a table's cells, or are part of the text."""
    sheet: str | None = None
    """The sheet of a workbook to read, by name or by number from 1."""
    bad_rows: Literal["stop", "skip"] = "stop"
    """skip leaves out the rows that cannot be used, and lists them in the log. predict always
    keeps such a row's place, with an error."""


@dataclass(frozen=True, kw_only=True)
class Reading(InputReading):
    """How a labelled file is read: its rows and columns, and its labels."""

    group_column: str | None = None
    """A column, such as a customer's id, whose rows stay together on one side of every split."""
    template: str | None = None
    """For lm: makes each prompt from columns, such as "{instruction}\\n{input}\\n". --text-column
    then names the completion. A run remembers it, and none sets that aside."""
    label_separator: str | None = None
    """The character between several labels in one cell. none reads each cell as one label."""
    decimal: Decimal | None = None
    """For numbers: the decimal mark. It settles whether 1.200 is about one or a thousand."""
    choice_label: Literal["from-0", "from-1", "letter", "text"] | None = None
    """For choice: how the label names the right choice."""
    keep_labels: tuple[str, ...] = ()
    """Real labels that look like missing values or totals, such as -1 or N/A. all takes every
    label as it is written."""
    label_names: tuple[str, ...] = ()
    """The names of a file's numbered classes or tags, from 0, such as O B-PER I-PER."""
    span_offsets: Literal["characters", "utf-16", "inclusive"] | None = None
    """For tag: what the offsets of spans count. utf-16 counts an emoji as two. With inclusive, an
    end is the span's last character."""
    span_overlaps: Literal["stop", "longest"] = "stop"
    """For tag: longest keeps the longer of two spans that overlap."""
    other_texts: Literal["read", "ignore"] = "read"
    """ignore reads only the column with a text's usual name, whatever prose the others hold. In
    a folder for lm, it leaves out web pages, documents, and tables beside other files."""
