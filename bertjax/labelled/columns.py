"""Finds the columns of a table that hold the texts, the choices and the labels."""

import contextlib
import itertools
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from bertjax.config import Reading
from bertjax.errors import UserError, suggestion
from bertjax.io import cells
from bertjax.io.column_names import (
    CHOICE,
    CHOICE_LISTS,
    IDS,
    LABELS,
    SPANS,
    STARTS,
    key,
)
from bertjax.io.inputs import table_text_column
from bertjax.io.tables import Table
from bertjax.io.templates import Template
from bertjax.labelled.groups import GroupColumn, check_group, needs_groups
from bertjax.labelled.predicted import no_gold_labels, predicted_columns
from bertjax.labelled.prose import other_prose, repeats, with_prose, word_count
from bertjax.labelled.schemas import Schema
from bertjax.labelled.spans import holds_spans

Names = tuple[str, ...]
Sample = dict[str, list[Any]]
"""The cells that are not empty in a table's first rows, by column."""

_ANNOTATIONS = ("annotations", "predictions", "drafts", "entities", "spans")
"""Columns in which annotation tools keep labels and excerpts."""

UNKNOWN = Reading()
"""Stands for how a model's training file was read, where that is not known."""


@dataclass(frozen=True)
class Columns:
    """The names of the columns that are read, by their role."""

    texts: Names
    """Of three or more, the last is a pair's second text, and the rest are joined as its first."""
    choices: Names = ()
    labels: Names = ()
    """For span, the answer and perhaps its start."""
    id: str | None = None
    leaves_prose: bool = False
    """Whether some column of prose is not read, because a flag or the model's training says so."""
    group: GroupColumn | None = None
    template: Template | None = None
    """Makes a prompt of all the `texts` but the last, which is the completion."""

    def describe(self, table: Table) -> str:
        """The roles and the unused columns, for the log."""
        group = (self.group.name,) if self.group else ()
        used = (*self.texts, *self.choices, *self.labels, *group, self.id)
        unused = [name for name in table.columns if name not in used]
        roles = {"text": self.texts, "choices": self.choices, "label": self.labels, "group": group}
        found = [f"{role} from {', '.join(names)}" for role, names in roles.items() if names]
        found += [f"template {self.template}"] if self.template else []
        return "; ".join([*found, f"not used: {', '.join(unused)}"] if unused else found)


def find_columns(
    table: Table,
    schema: Schema,
    reading: Reading,
    like: Reading,
    count: int = 0,
    labelled: bool = True,
) -> Columns:
    """Takes each role's columns from the first of these that gives any: the flags in `reading`,
    the columns of training in `like`, the schema's usual names, and the cells' content.

    `count` is how many texts there must be, or 0 for any number that the schema allows.
    """
    sample = sample_cells(table)
    ids = (name for known in IDS for name in table.columns if key(name) == known)
    own_id = next(ids, None)
    inner = {name: cells.inner_names(name, values) for name, values in sample.items()}
    nested: Sample = {field: [] for fields in inner.values() for field in fields}
    with_fields = replace(table, columns=(*table.columns, *nested))
    texts = given_columns(with_fields, reading.text_column, "--text-column")
    choices = (
        given_columns(table, reading.choice_column, "--choice-column") if schema.has_choices else ()
    )
    labelled = labelled and schema.read_labels is not None
    labels = given_columns(table, reading.label_column, "--label-column") if labelled else ()

    predicted = predicted_columns(table)
    # They may be asked for by name, or as every label. A tagger's `words` are then needed too.
    if {*labels} & {*predicted} or "all" in reading.keep_labels:
        predicted = ()
    unfit: Names = ()
    group = find_group(with_fields, reading, like)
    # Rows may be grouped by one of their texts, such as a query, if a flag or training names it.
    is_text = group and key(group.name) in map(key, like.text_column)
    grouping = (group.name,) if group and not is_text else ()

    def free(*also: str | None) -> Sample:
        taken = (*texts, *choices, *labels, *predicted, *unfit, *grouping, *also)
        return {name: values for name, values in sample.items() if name not in taken}

    counts = (count,) if count in schema.text_counts else schema.text_counts
    if labelled and not labels:
        labels = as_before(free(), like.label_column)
    if schema.has_words:
        if labelled and not labels:
            labels = _spans(table, free())
        if labelled and not labels and like is UNKNOWN and not _has_gold_tags(table, free()):
            # A tagger's corrected output is a usual training set, though never gold unasked.
            labels = _spans(table, sample if any(map(_is_raw_text, free().values())) else {}, False)
        unfit = _unfit_for_tagging(sample, bool(labels) and holds_spans(sample[labels[0]]))
    if not texts and min(len(like.text_column), 2) in counts:
        texts = as_before(nested | free(), like.text_column)
    as_trained = bool(texts)
    if schema.has_choices and not choices:
        # A list of choices is taken as before. A file may have more columns of them, or fewer.
        listed = like.choice_column if len(like.choice_column) == 1 else ()
        choices = as_before(free(), listed) or _choices(table, free(), like.choice_column)
    if not texts and not labelled and count == 1 and not (choices or schema.has_words):
        # One text for each row comes from the column that embed, score and prepare would read.
        with contextlib.suppress(UserError):
            texts = tuple({table_text_column(table)} - {*grouping})
    if not texts:
        entries = [e for e in schema.text_columns if ("+" in e) + 1 in counts]
        texts = named_columns(table, free(), entries, "--text-column")
    is_named = bool(texts)
    if labelled and not labels:
        # One of several 0/1 columns may well be called "quality" or "topic".
        ticks = _ticks(free(own_id)) if schema.has_tick_columns else ()
        rest = free(*ticks)
        labels = named_columns(table, rest, schema.label_columns, "--label-column") or ticks
    if labelled and not labels and predicted:
        raise no_gold_labels(table, predicted)
    if not texts and not schema.has_answers:
        # A file to predict may keep its labels, and they are no text.
        label_names = {*" ".join(schema.label_columns).split(), *map(key, like.label_column)}
        rest = free(own_id, *(n for n in table.columns if not labelled and key(n) in label_names))
        texts = _texts_by_content(table, rest, counts, labelled and not labels)
    if (min(len(texts), 2) if is_named else len(texts)) not in counts:
        if reading.text_column:
            needed = " or ".join(map(str, counts))
            raise UserError(
                f"--text-column names {len(texts)} columns, but this task reads {needed}."
            )
        wanted = "the text" if 1 in counts else "the two texts"
        wanted = "the question and the context" if schema.has_answers else wanted
        raise unfound(table, wanted, "--text-column")
    if labelled and not labels:
        labels = _labels_by_content(table, free(own_id), schema.has_numbers)
    if labelled and schema.has_answers and len(labels) == 1:
        labels += named_columns(table, free(), STARTS, "--label-column")
    if not schema.has_tick_columns and len(labels) > 1 + schema.has_answers:
        raise UserError("--label-column names several columns. Give one, or --task multilabel.")
    if both := {*texts, *choices} & {*labels}:
        raise UserError(f"{min(both)} cannot be both a text and the label. Check --label-column.")
    # Tags belong to one column, so no other could be read with them.
    if reading.other_texts == "ignore" or (schema.has_words and labelled):
        check_group(table, schema, group, texts, labels, are_chosen=True)
        return Columns(texts, choices, labels, own_id, leaves_prose=True, group=group)
    label_names = {*" ".join(schema.label_columns).split(), *map(key, like.label_column)}
    unread = (name for name in free(own_id) if key(name) not in (*label_names, *_ANNOTATIONS))
    fields = [field for name in unread for field in inner[name] or [name] if field not in texts]
    prose = other_prose(table, schema, texts, fields, labels)
    if prose and not reading.text_column and not (as_trained and like.other_texts == "ignore"):
        texts = with_prose(table, schema, texts, prose, 2 in counts, as_trained)
    check_group(table, schema, group, texts, labels, as_trained)
    return Columns(texts, choices, labels, own_id, bool({*prose} - {*texts}), group)


def find_group(table: Table, reading: Reading, like: Reading) -> GroupColumn | None:
    """The column of --group-column. A file that follows a training file may lack it."""
    if needs_groups(reading, like):
        [name] = given_columns(table, (reading.group_column or "",), "--group-column")
        return GroupColumn(name, is_needed=True)
    # Without a header, a column's number says nothing about another file, unless it is given again.
    if like.group_column is None or not (table.named or reading.group_column):
        return None
    found = as_before({name: [] for name in table.columns}, (like.group_column,))
    return GroupColumn(found[0], is_needed=False) if found else None


def _is_word_list(values: list[Any]) -> bool:
    lists = [cells.as_list(value) for value in values]
    return any(lists) and all(each is not None for each in lists)


def _is_raw_text(values: list[Any]) -> bool:
    return any(isinstance(v, str) and " " in v for v in values) and not _is_word_list(values)


def _has_gold_tags(table: Table, free: Sample) -> bool:
    """Whether a column with a usual name holds tags."""
    names = " ".join(LABELS["tag"]).split()
    return any(key(n) in names and any(v) and not holds_spans(v) for n, v in free.items())


def _spans(table: Table, free: Sample, or_tags: bool = True) -> Names:
    """The column of character spans. With `or_tags`, words that have tags are preferred."""
    found = {name: values for name, values in free.items() if holds_spans(values)}
    has_words = any(key(name) in ("tokens", "words") for name in free)
    if not found or (or_tags and has_words and _has_gold_tags(table, free)):
        return ()
    if len(found) == 1:
        return tuple(found)
    if named := named_columns(table, found, SPANS, "--label-column"):
        return named
    raise unfound(table, "the spans", "--label-column")


def _unfit_for_tagging(sample: Sample, by_spans: bool) -> Names:
    """The columns that cannot be the text: Prodigy's tokens, and for spans any list of words."""

    def has_objects(values: list[Any]) -> bool:
        return any(isinstance(v, list) and v and isinstance(v[0], dict) for v in values)

    return tuple(n for n, v in sample.items() if has_objects(v) or (by_spans and _is_word_list(v)))


def sample_cells(table: Table) -> Sample:
    first = list(itertools.islice(table.rows(), 1000))
    if not first:
        raise UserError(f"{table.path} has no rows of data. Check that it was saved whole.")
    if not (rows := [row.values for row in first if not row.problem]):
        raise UserError(f"{table.place(first[0])}, {first[0].problem}")
    return {
        name: [row[name] for row in rows if not cells.is_empty(row.get(name))]
        for name in table.columns
    }


def given_columns(table: Table, names: Names, flag: str) -> Names:
    """The columns that a flag gives by name or by number."""
    found = []
    for name in names:
        alike = [column for column in table.columns if key(column) == key(name)]
        if name in table.columns or len(alike) == 1:
            found.append(name if name in table.columns else alike[0])
        elif name.isdecimal() and 1 <= int(name) <= len(table.columns):
            found.append(table.columns[int(name) - 1])
        else:
            hint = suggestion(name, table.columns) if table.named else "Give a number, from 1."
            raise UserError(f"{table.path} has no column {name!r} (see {flag}). {hint}")
    return tuple(found)


def as_before(free: Sample, names: Names) -> Names:
    """The columns that a model was trained on, if they are all there."""
    by_key = {key(name): name for name in free}
    found = tuple(name if name in free else by_key.get(key(name), "") for name in names)
    return found if all(found) else ()


def named_columns(table: Table, free: Sample, entries: Sequence[str], flag: str) -> Names:
    """The columns that have the most preferred of the usual names."""
    for entry in entries:
        found = [
            names
            for option in entry.split()
            for names in itertools.product(
                *([name for name in free if key(name) == part] for part in option.split("+"))
            )
        ]
        if len(found) > 1:
            options = " or ".join(f"{flag} {' '.join(names)}" for names in found)
            raise UserError(f"{table.path} has several columns that would fit. Give {options}.")
        if found:
            return found[0]
    return ()


def _choices(table: Table, free: Sample, before: Names) -> Names:
    if listed := named_columns(table, free, CHOICE_LISTS, "--choice-column"):
        return listed
    families: dict[str, list[tuple[str, str]]] = {}
    for name in free:
        if match := CHOICE.fullmatch(key(name)):
            families.setdefault(match[1], []).append((match[2].zfill(2), name))
    found = [family for family in families.values() if len(family) > 1]
    same = as_before(free, before)
    if same and not any({*same} < {name for _, name in family} for family in found):
        return same
    if len(found) != 1:
        raise unfound(table, "the choices", "--choice-column")
    return tuple(name for _, name in sorted(found[0]))


def _texts_by_content(
    table: Table, free: Sample, counts: tuple[int, ...], with_label: bool
) -> Names:
    """The columns of prose, or none if the cells leave doubt."""
    worded = {
        name: values
        for name, values in free.items()
        if values
        and all(isinstance(value, str | list) for value in values)
        and any(char.isalpha() for value in values for char in str(value))
    }
    lengths = {name: statistics.mean(map(word_count, values)) for name, values in worded.items()}
    if len(worded) == min(counts):
        classes = any(lengths[name] <= 1.2 and repeats(worded[name]) for name in worded)
        return () if classes and len(table.columns) > min(counts) else tuple(worded)
    longest = max(lengths.values(), default=0)
    prose = [name for name in worded if lengths[name] > max(1.2, longest / 10)]
    if len(prose) > min(counts):  # Labels may have a few words too, but they repeat.
        prose = [name for name in prose if lengths[name] > 4 or not repeats(worded[name])]
    if with_label and len(prose) == len(free) == 2:
        return tuple(name for name in prose if lengths[name] > 2 * min(lengths.values()))
    # Two named texts may be a pair, or a text and a remark on it.
    return () if len(prose) > min(counts) and table.named else tuple(prose)


def _labels_by_content(table: Table, free: Sample, numeric: bool) -> Names:
    """The one column that is left, or whose values are numbers or repeat."""
    names = [name for name, values in free.items() if values and not is_id(name, values)]
    if len(free) == 1 and not table.named:
        return tuple(free)
    if numeric and (len(names) > 1 or len(names) < len(free)):
        names = [n for n in names if sum(map(cells.is_number, free[n])) >= 0.9 * len(free[n])]
    elif len(names) > 1:
        names = [name for name in names if repeats(free[name])]
    if len(names) != 1:
        raise unfound(table, "the label", "--label-column")
    return (names[0],)


def _ticks(free: Sample) -> Names:
    """The columns of mostly 0 and 1. A few other values are reported later, as bad rows."""
    names = tuple(n for n, v in free.items() if sum(map(cells.is_tick, v)) > len(v) / 2)
    return names if len(names) > 1 else ()


def is_id(name: str, values: list[Any]) -> bool:
    """Whether a column holds ids, by its name or because it counts the rows."""
    numbers = [int(text) for text in map(str, values) if re.fullmatch("[0-9]{1,18}", text)]
    counts = len(numbers) == len(values) > 3 and all(
        b == a + 1 for a, b in itertools.pairwise(numbers)
    )
    named = re.search(r"(?i:[\W_]id)$|[a-z]I[dD]$", name) and not repeats(values)
    return counts or bool(named)


def unfound(table: Table, what: str, flag: str) -> UserError:
    remedy = f"Give {flag}"
    if len(table.columns) == 1:
        remedy = "If its rows should split into more, give --delimiter"
    return UserError(
        f"{table.path} does not show where to find {what}. Its columns are: "
        f"{', '.join(table.columns)}. {remedy}."
    )
