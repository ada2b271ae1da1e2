"""Reads the tables that train an embedder: matching pairs with any hard negatives, scored pairs,
or pairs with NLI labels."""

import collections
import logging
import re
import shlex
import statistics
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from bertjax.config import Reading
from bertjax.errors import UserError
from bertjax.io import cells
from bertjax.io.column_names import (
    ANCHORS,
    IDS,
    NEGATIVE,
    POSITIVES,
    key,
    name_words,
    search_outputs,
)
from bertjax.io.tables import Table
from bertjax.labelled import labels
from bertjax.labelled.columns import (
    Columns,
    Names,
    Sample,
    as_before,
    find_group,
    given_columns,
    is_id,
    named_columns,
    sample_cells,
    unfound,
)
from bertjax.labelled.groups import check_group, group_of
from bertjax.labelled.items import MATCH, Dataset, Item, label_key, text_key
from bertjax.labelled.predicted import no_gold_labels
from bertjax.labelled.prose import other_prose, repeats, word_count
from bertjax.labelled.schemas import Schema

log = logging.getLogger(__name__)

NO_LABELS = ("none",)
"""The value of --label-column that reads every row as a match."""
_ENTAILS = ("entailment", "entails")
_CONTRADICTS = ("contradiction", "contradictory")
_NLI = (*_ENTAILS, *_CONTRADICTS, "neutral", "notentailment")
_GRADE_NAME = re.compile(
    r"label|score|grade|rating|verdict|judge?ment|relevan(t|ce)|correct(ness)?|match(es)?"
)
"""The last word of the name of a column that may say whether a pair matches."""
_VERDICT = re.compile(
    r"(not?|non|ir|in|un|dis|mis)?(relevant|correct|similar|related|match|duplicate)|"
    r"right|wrong|good|bad|positive|negative|(accept|reject)(ed)?"
)
_NAME_NUMBERS = "name the numbers in order, as with --label-names entailment neutral contradiction"


class Pairs(NamedTuple):
    dataset: Dataset
    problems: dict[int, str]
    """Why each bad row cannot be used, by its index."""
    rows: int


def read_pairs(table: Table, schema: Schema, reading: Reading, like: Reading) -> Pairs:
    """Returns a table's examples. `like` is how the training file was read, which may be of another
    form than this one."""
    sample = sample_cells(table)
    reading = _without_other_files_flags(sample, reading, like)
    columns = _find_columns(table, sample, schema, reading, like)
    found: dict[int, list[Item]] = {}
    problems, label_cells = {}, {}
    for index, row in enumerate(table.rows()):
        try:
            if row.problem:
                raise cells.BadCell(row.problem)
            found[index] = _items(row.values, columns, index, table.place(row))
            label_cells[index] = row.values.get(columns.labels[0]) if columns.labels else None
        except cells.BadCell as error:
            problems[index] = f"{table.place(row)}, {error}"
    total = len(found) + len(problems)
    roles = columns.describe(table).replace("; choices from ", "; negatives from ", 1)
    log.info("%s: %s.", table.path, "; ".join([roles, *table.notes.values()]))
    is_as_trained = columns.labels == like.label_column
    read_as = Reading(
        text_column=columns.texts if table.named else (),
        choice_column=columns.choices if table.named else (),
        label_column=NO_LABELS if reading.label_column == NO_LABELS else columns.labels,
        decimal=reading.decimal,
        label_names=reading.label_names or (like.label_names if is_as_trained else ()),
        other_texts="ignore",
        group_column=columns.group.name if columns.group else None,
    )
    if columns.labels and found:
        settings = replace(read_as, keep_labels=reading.keep_labels + like.keep_labels)
        pairs = {index: item for index, [item] in found.items()}
        rows = labels.LabelCells(pairs, {columns.labels[0]: label_cells}, settings, like.decimal)
        items, _, settled = _read_labels(table, columns, rows)
        problems |= {n: f"{pairs[n].place}, {problem}" for n, problem in rows.problems.items()}
        read_as = replace(read_as, **settled)
    else:
        items = [item for each in found.values() for item in each]
    dataset = Dataset(Path(table.path).name, schema.kind, items, read_as=read_as)
    return Pairs(dataset, problems, total)


def _without_other_files_flags(sample: Sample, reading: Reading, like: Reading) -> Reading:
    """Drops the column flags that named the training file's columns, if this table has others."""
    trained = like.text_column + like.choice_column
    if not trained or as_before(
        sample, trained + like.label_column * (like.label_column != NO_LABELS)
    ):
        return reading

    def kept(flag: Names, before: Names) -> Names:
        is_trainings = [*map(key, flag)] == [*map(key, before)]
        return () if is_trainings and not as_before(sample, flag) else flag

    texts = kept(reading.text_column, trained)
    if reading.label_column == NO_LABELS and as_before(sample, like.text_column):
        return replace(reading, text_column=texts)
    label = kept(reading.label_column, like.label_column)
    names = () if reading.label_names == like.label_names else reading.label_names
    return replace(reading, text_column=texts, label_column=label, label_names=names)


def _find_columns(
    table: Table, sample: Sample, schema: Schema, reading: Reading, like: Reading
) -> Columns:
    """Takes each role's columns from the flags, else as in training, else by their names, and
    else by their cells. The negatives are the `choices`."""
    own_id = next((name for known in IDS for name in table.columns if key(name) == known), None)
    unlabelled = reading.label_column == NO_LABELS
    label = () if unlabelled else given_columns(table, reading.label_column, "--label-column")
    group = find_group(table, reading, like)
    is_text = group and key(group.name) in map(key, like.text_column)
    taken = (*label, group.name) if group and not is_text else label
    free = {name: values for name, values in sample.items() if name not in taken}
    texts = given_columns(table, reading.text_column, "--text-column")
    if len(texts) == 1 or len(label) > 1 or len({*texts, *label}) < len(texts + label):
        raise UserError(
            "For --task embed, --text-column names the two texts and then any negatives, and "
            "--label-column one other column, of scores."
        )
    is_chosen = bool(texts)
    if not texts:
        negatives = tuple(name for name in free if NEGATIVE.fullmatch(key(name)))
        free = {name: values for name, values in free.items() if name not in (*negatives, own_id)}
        texts = as_before(free, like.text_column)
        if is_chosen := bool(texts):
            negatives = tuple(dict.fromkeys(as_before(sample, like.choice_column) + negatives))
            unlabelled |= like.label_column == NO_LABELS
        texts = texts or named_columns(table, free, schema.text_columns, "--text-column")
        texts = (texts or _texts_by_content(table, free)) + negatives
    if wrong := [name for name in texts[2:] if _holds_labels(sample[name])]:
        raise UserError(
            f"{wrong[0]} in {table.path} holds labels or ids, where a negative's text belongs. "
            "Name the texts with --text-column, and any scores with --label-column."
        )
    if label and texts[2:]:
        raise UserError(
            f"{table.path} has both negatives ({texts[2]}) and a --label-column, and only one can "
            "be learned from. Leave that flag out, or name just the two texts with --text-column."
        )
    rest = {name: values for name, values in free.items() if name not in (*texts, own_id)}
    if not (label or unlabelled):
        label = _label_column(table, rest, schema, texts, like)
    if not is_chosen and reading.other_texts != "ignore":
        _refuse_other_prose(table, schema, texts, [x for x in rest if x not in label], label)
    check_group(table, schema, group, texts, label, is_chosen or reading.other_texts == "ignore")
    return Columns(texts[:2], texts[2:], label, own_id, group=group)


def _refuse_other_prose(
    table: Table, schema: Schema, texts: Names, unused: list[str], label: Names
) -> None:
    """Such a column may hold negatives, further positives or a part of either text."""
    if prose := other_prose(table, schema, texts, unused, label):
        raise UserError(
            f"{table.path} also has prose in {', '.join(prose)}, which would not be read. To leave "
            f"that out, give --text-column {shlex.join(texts)}. If it is part of a text, join the "
            "columns. If it holds texts that do not match, name it after those in --text-column."
        )


def _texts_by_content(table: Table, free: Sample) -> Names:
    """The columns of texts, in order unless a name gives one its side. Only without a header is a
    third taken for the negatives."""

    def holds_texts(name: str, values: list[Any]) -> bool:
        if not values or is_id(name, values) or _holds_labels(values):
            return False
        is_class = repeats(values) and statistics.fmean(map(word_count, values)) <= 1.2
        return not (is_class and len(free) > 2)

    found = tuple(name for name, values in free.items() if holds_texts(name, values))
    if len(found) < 2 or (len(found) > 2 and table.named):
        raise unfound(table, "the two texts, and any negatives", "--text-column")
    sides = dict.fromkeys(ANCHORS, -1) | dict.fromkeys((*POSITIVES, "answer"), 1)
    return tuple(sorted(found, key=lambda name: sides.get(key(name), 0)))


def is_label(value: Any) -> bool:
    """Whether a cell is a number, a yes or no, or one of NLI's classes, rather than a text."""
    return cells.is_number(value) or cells.is_tick(value) or label_key(str(value)) in _NLI


def _holds_labels(values: list[Any]) -> bool:
    return sum(map(is_label, values)) > len(values) / 2


def _label_column(table: Table, rest: Sample, schema: Schema, texts: Names, like: Reading) -> Names:
    """The column of scores, if any. To overlook one would train unlike texts as matches, so any
    doubt is an error."""
    searched = search_outputs(table.columns)
    rest = {name: values for name, values in rest.items() if values and name not in searched}
    if not texts[2:] and (trained := as_before(rest, like.label_column)):
        return trained
    named = named_columns(table, rest, schema.label_columns, "--label-column")
    found = [*named, *(x for x in rest if x not in named and _may_grade(x, rest[x]))]
    # A table that calls its texts positives or negatives has said already which of them match.
    if not (texts[2:] or key(texts[1]) in POSITIVES):
        if named and found[1:] and key(named[0]) != "goldlabel":
            options = " or ".join(f"--label-column {shlex.quote(name)}" for name in found)
            raise UserError(
                f"{table.path} has several columns that may say how alike the texts are. Give "
                f"{options}."
            )
        if named:
            return named
        if not table.named and len(rest) == 1:
            [values] = rest.values()
            if is_id("", values):
                return ()
            if len(values) < 10 or repeats(values) or not all(str(x).isdecimal() for x in values):
                return tuple(rest)  # Whole numbers that seldom repeat may be ids.
    if searched and not found:
        raise no_gold_labels(table, searched)
    if doubtful := found or [name for name, values in rest.items() if _has_few_classes(values)]:
        raise _may_be_scores(table, doubtful[0], rest[doubtful[0]], texts)
    return ()


def _may_grade(name: str, values: list[Any]) -> bool:
    """Whether a column's name or its cells are those of scores or verdicts."""
    last = (name_words(name) or [""])[-1]
    if last in IDS or is_id(name, values):
        return False
    verdicts = sum(bool(_VERDICT.fullmatch(key(str(value)))) for value in values)
    return bool(_GRADE_NAME.fullmatch(last)) or _holds_labels(values) or verdicts > len(values) / 4


def _has_few_classes(values: list[Any]) -> bool:
    """Verdicts in any words or language are two or three short values that repeat."""
    classes = {*map(str, values)}
    return repeats(values) and len(classes) <= 3 and max(map(word_count, classes)) <= 3


def _may_be_scores(table: Table, name: str, values: list[Any], texts: Names) -> UserError:
    flags = f"--label-column {shlex.quote(name)}"
    flags += f" --text-column {shlex.join(texts[:2])}" * bool(texts[2:])
    numbers = "write it as numbers, such as 1 for alike and 0 for unlike, and "
    return UserError(
        f"{table.path} has the column {name}, which may say how alike the texts are. If so, "
        f"{numbers * (not _holds_labels(values))}give {flags}. If {texts[0]} and {texts[1]} match "
        "in every row, give --label-column none."
    )


def _items(values: Mapping[str, Any], columns: Columns, index: int, place: str) -> list[Item]:
    """Returns a row's examples: one for each of its positives, which may be a list."""
    first, second = columns.texts
    anchor = cells.as_text(values.get(first), first).strip()
    positives = [] if columns.labels else _texts_in(values.get(second), second)
    positives = positives or [cells.as_text(values.get(second) or None, second).strip()]
    negatives = tuple(
        text for name in columns.choices for text in _texts_in(values.get(name), name)
    )
    own_id = values.get(columns.id) if columns.id else None
    name = str(index if cells.is_empty(own_id) else own_id).strip()
    group = group_of(values, columns.group)
    return [Item((anchor, each), MATCH, name, place, negatives, group=group) for each in positives]


def _texts_in(value: Any, column: str) -> list[str]:
    """A cell's text, or the texts of its list. "[sic]" is a text, as it has no quotes."""
    is_printed = isinstance(value, str) and value.strip().startswith(('["', "['", "[]"))
    listed = cells.as_list(value) if is_printed else None
    if listed is None:
        listed = list(value) if isinstance(value, list | tuple) else [value]
    return [cells.as_text(text, column).strip() for text in listed if not cells.is_empty(text)]


def _read_labels(table: Table, columns: Columns, rows: labels.LabelCells) -> labels.Labelled:
    """Reads the label column as NLI's classes, as yes and no, or as scores."""
    stored = Reading(label_names=tuple(table.class_names.get(rows.name, ())))
    naming = rows.reading if rows.reading.label_names else stored

    def class_of(_: int, value: Any) -> str:
        name = cells.as_name(value)
        return "-" if name == "-1" else label_key(labels.named(name, naming))

    classes = rows.parse(class_of)
    if {*classes.values()} & {*_ENTAILS}:
        return labels.Labelled(_entailed(table.path, rows, classes))
    if rows.reading.label_names:
        raise UserError(
            f"For --task embed, --label-names is for NLI's classes, and no row of {table.path} is "
            f"an entailment. Leave it out, or {_NAME_NUMBERS}."
        )
    column = rows.columns[rows.name]
    # Data sets number NLI's classes in every order, and most give entailment the lowest.
    names = {*classes.values()}
    is_like_nli = key(columns.texts[0]) == "premise" or ("2" in names and key(rows.name) == "label")
    if is_like_nli and names <= {"-", "0", "1", "2"} and "all" not in rows.reading.keep_labels:
        raise UserError(
            f"The numbers in {rows.name} of {table.path} may stand for NLI's classes. If so, "
            f"{_NAME_NUMBERS}. If a higher one is a closer match, give --keep-labels all."
        )
    scores = {
        n: int(cells.TICKS[x]) if x.isalpha() and x in cells.TICKS else column[n]
        for n, x in classes.items()
    }
    if not any(char.isdigit() for score in scores.values() for char in str(score)):
        raise UserError(
            f"{rows.name} in {table.path} holds neither scores nor NLI's classes. Give each pair a "
            "number, such as 1 for alike and 0 for unlike. If all match, give --label-column none."
        )
    read = labels.read_numbers(replace(rows, columns={rows.name: scores}))
    if len({item.label for item in read.items}) == 1 and not rows.problems:
        raise UserError(
            f"Every pair in {table.path} has the score {read.items[0].label:g}, so none is closer "
            "than another. If they all match, give --label-column none."
        )
    return read


def _entailed(path: str, rows: labels.LabelCells, classes: dict[int, str]) -> list[Item]:
    """Returns each entailment as a match, with its premise's contradictions as hard negatives."""
    negatives = collections.defaultdict(list)
    for index, name in classes.items():
        premise, hypothesis = rows.items[index].texts
        if name in _CONTRADICTS:
            negatives[text_key(premise)].append(hypothesis)
        elif name not in (*_NLI, "-"):
            value = rows.columns[rows.name][index]
            rows.problems[index] = f"has the label {value!r}, which is not one of NLI's. Repair it."
    matches = [rows.items[index] for index, name in classes.items() if name in _ENTAILS]
    used = {text_key(item.texts[0]) for item in matches} & negatives.keys()
    hard = sum(len(negatives[premise]) for premise in used)
    log.info(
        f"{path} has NLI's labels. Its {len(matches):,} entailments are the matches, and {hard:,} "
        "contradictions of the same premises are their hard negatives. The other "
        f"{len(classes) - len(matches) - hard:,} rows are not used."
    )
    return [replace(x, choices=tuple(negatives.get(text_key(x.texts[0]), ()))) for x in matches]
