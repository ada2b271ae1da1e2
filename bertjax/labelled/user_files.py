"""Reads a user's own labelled file, folder or table as a data set."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from bertjax.config import Reading
from bertjax.errors import UserError, some_of
from bertjax.io import files, text
from bertjax.io.catalogue_rows import labelled_rows
from bertjax.io.cells import BadCell
from bertjax.io.column_names import key
from bertjax.io.in_memory import one_split
from bertjax.io.pages import visible_text
from bertjax.io.sources import PAGES, find_sources
from bertjax.io.tables import Table, TableRow
from bertjax.io.templates import parse_template
from bertjax.labelled import inputs
from bertjax.labelled.columns import UNKNOWN, Columns, find_columns
from bertjax.labelled.conll import is_column, read_conll
from bertjax.labelled.groups import refuse_groups
from bertjax.labelled.in_memory import Examples, as_table
from bertjax.labelled.items import MATCH, Dataset, Item
from bertjax.labelled.labels import LabelCells, Labelled, checked_tags, named
from bertjax.labelled.pairs import read_pairs
from bertjax.labelled.predicted import refuse_generated
from bertjax.labelled.prompts import noting_empty, templated_columns
from bertjax.labelled.schemas import EMBED, SCHEMAS, Schema
from bertjax.labelled.squad import read_squad
from bertjax.labelled.tag_tables import by_sentence, unnested, with_annotations

log = logging.getLogger(__name__)

SPLIT_NAMES = {
    "train": "train|training",
    "dev": "validation|dev|valid|val|development",
    "test": "test",
}
"""For each split, a pattern of the names that its file may have."""

_READ_BY = {
    "choice_column": "choice",
    "choice_label": "choice",
    "decimal": "regress embed",
    "label_separator": "classify multilabel",
    "label_names": "classify multilabel tag embed",
    "span_offsets": "tag",
    "span_overlaps": "tag",
    "template": "lm",
    "keep_labels": "classify multilabel regress tag embed",
    "label_column": "classify multilabel regress tag span choice embed",
}
"""The kinds of task to which each flag applies."""
_TABLE_FLAGS = ("text_column", "delimiter", "header", "quoting", "sheet")


def read_own(path: str, schema: Schema, reading: Reading, like: Reading = UNKNOWN) -> Dataset:
    """The examples in a file or folder.

    `like` is how a model's training file was read. Its columns and settings hold here too, unless
    the file lacks them or `reading` gives others.
    """
    _check_flags(schema, reading)
    if schema.read_folder == "as texts" and files.local_path(path).is_dir():
        sources = [source for source in find_sources([path]) if source.size]
        if reading.other_texts == "ignore":
            sources = [
                s for s in sources if not (s.foreign_kind or s.among_others or s.suffix in PAGES)
            ]
        if foreign := [source.name for source in sources if source.foreign_kind]:
            raise UserError(
                f"{path} has files that cannot be read as text: {some_of(foreign, 5)}. Convert "
                "them, or give --other-texts ignore to leave out all but plain text and JSONL."
            )
        parts = [_read_path(source.name, schema, reading, like) for source in sources]
        items = [item for part in parts for item in part.items]
        numbered = [replace(item, id=str(index)) for index, item in enumerate(items)]
        template = next((part.read_as.template for part in parts), None)
        read_as = Reading(group_column=reading.group_column, template=template)
        dataset = Dataset(Path(path).name, schema.kind, numbered, read_as=read_as)
    else:
        dataset = _read_path(path, schema, reading, like)
    return _checked(dataset, schema, path)


def read_rows(
    rows: Examples, name: str, schema: Schema, reading: Reading, like: Reading = UNKNOWN
) -> Dataset:
    """`read_own` for a table or a sequence in memory, which is called `name`. Of a DatasetDict,
    it reads the validation split."""
    table = as_table(one_split(rows, "validation", name), name, schema)
    if table.class_names:
        return read_catalogued(table, schema, reading, like)
    _check_flags(schema, reading)
    return _checked(_read_table(table, schema, reading, like), schema, name)


def read_catalogued(table: Table, schema: Schema, reading: Reading, like: Reading) -> Dataset:
    """`read_own` for a split of a TFDS or Hub data set, where the label -1 means no label."""
    _check_flags(schema, reading)
    if schema.has_negatives:
        dataset = _read_table(table, schema, reading, like)
        return _checked(replace(dataset, name=table.path), schema, table.path)
    table, columns = _with_columns(table, schema, reading, like)
    if not (labelled := labelled_rows(table, columns.labels[0]) if columns.labels else table):
        raise UserError(
            f"{table.path} has no labels: {columns.labels[0]} is -1 in every row. Give another "
            "split, or use predict."
        )
    dataset = _from_table(labelled, schema, reading, like, columns)
    return _checked(replace(dataset, name=table.path), schema, table.path)


def _read_path(path: str, schema: Schema, reading: Reading, like: Reading) -> Dataset:
    form = inputs.format_of(path, schema, reading)
    is_page = text.source_of(path).suffix in PAGES if schema.read_labels is None else False
    if is_page and reading.other_texts == "read":
        _refuse_columns(reading, like, f"{path}, which is a web page")
        shown = "".join(visible_text([text.read_text(path, reading.encoding)]))
        return Dataset(Path(path).name, schema.kind, [Item((shown,), id="0", place=path)])
    if form == "squad":
        if not schema.has_answers:
            raise UserError(f"{path} is in SQuAD's format. Give --task span.")
        _refuse(reading, (*_TABLE_FLAGS, "label_column"), f"{path}, which is SQuAD JSON")
        refuse_groups(reading, like, f"{path}, which is SQuAD JSON")
        problems: dict[int, str] = {}
        dataset = read_squad(path, reading.encoding, problems)
        _stop_or_skip(path, problems, len(dataset.items) + len(problems), reading)
        return dataset
    if schema.has_words and inputs.is_conll(path, form, reading, like):
        refuse_groups(reading, like, f"{path}, which is CoNLL")
        return _from_conll(path, reading, like)
    if form == "conll":
        raise UserError(f"{path} is in CoNLL's format. Give --task tag.")
    if form in ("fasttext", "class folders"):
        refuse_groups(reading, like, f"{path}, which holds only texts and their classes")
    if form == "text" and schema.read_labels is None:
        _refuse_columns(reading, like, f"{path}, which is plain text")
        item = Item((text.read_text(path, reading.encoding),), id="0", place=path)
        return Dataset(Path(path).name, schema.kind, [item])
    return _read_table(inputs.open_table(path, form, reading, like), schema, reading, like)


def _read_table(table: Table, schema: Schema, reading: Reading, like: Reading) -> Dataset:
    if schema.has_negatives:
        dataset, problems, total = read_pairs(table, schema, reading, like)
        _stop_or_skip(table.path, problems, total, reading)
        return dataset
    table, columns = _with_columns(table, schema, reading, like)
    return _from_table(table, schema, reading, like, columns)


def _check_flags(schema: Schema, reading: Reading) -> None:
    """Refuses the flags that a built-in kind of task would ignore."""
    if schema in (*SCHEMAS.values(), EMBED):
        unread = [name for name, kinds in _READ_BY.items() if schema.kind not in kinds.split()]
        _refuse(reading, unread, f"--task {schema.kind}")


def _refuse(reading: Reading, names: Sequence[str], what: str) -> None:
    # A run from before keep_labels has "all", and may have been given any flag.
    for name in names if "all" not in reading.keep_labels else ():
        if getattr(reading, name) != getattr(UNKNOWN, name):
            raise UserError(f"--{name.replace('_', '-')} does not apply to {what}. Leave it out.")


def _refuse_columns(reading: Reading, like: Reading, what: str) -> None:
    refuse_groups(reading, like, what)
    if parse_template(reading.template):
        raise UserError(f"--template does not apply to {what}. Give a table, such as CSV or JSONL.")


def _with_columns(
    table: Table, schema: Schema, reading: Reading, like: Reading
) -> tuple[Table, Columns]:
    """The table with an example in each row, and its columns."""
    if schema.has_words:
        table = with_annotations(unnested(table))
    if "all" not in reading.keep_labels and not (schema.has_answers or schema.has_choices):
        table = _accepted(table, reading.label_column or like.label_column)
    if schema.read_labels is None and (templated := templated_columns(table, reading, like)):
        return noting_empty(table, templated.texts[:-1]), templated
    columns = find_columns(table, schema, reading, like)
    if schema.read_labels is None and not reading.text_column:
        refuse_generated(table, columns.texts)
    if schema.has_words:
        group = columns.group.name if columns.group else None
        table = by_sentence(table, columns.texts[0], columns.labels[0], group)
    return table, columns


def _accepted(table: Table, labels: Sequence[str]) -> Table:
    """Leaves out the rows that Prodigy's `answer` rejects or ignores, unless that is the label."""
    has_labels = {"label", "spans", "accept"} & set(table.columns)
    if "answer" not in table.columns or "answer" in labels or not has_labels:
        return table
    answers = Counter(str(row.values.get("answer")) for row in table.rows() if not row.problem)
    if not answers.keys() <= {"accept", "reject", "ignore", "None"}:
        return table
    if count := answers["reject"] + answers["ignore"]:
        table.notes["answer"] = f"rows left out, since their answer is reject or ignore: {count:,}"

    def rows() -> Iterator[TableRow]:
        return (row for row in table.rows() if row.values.get("answer") not in ("reject", "ignore"))

    return replace(table, rows=rows)


def _from_conll(path: str, reading: Reading, like: Reading) -> Dataset:
    column = next(iter(reading.label_column), None)
    # If training read a table, the names of its columns mean nothing here.
    if not column and not like.text_column:
        column = next(filter(is_column, like.label_column), None)
        if column:
            log.info("%s: tags from column %s, as in training (see --label-column).", path, column)
    problems: dict[int, str] = {}
    dataset = read_conll(path, reading.encoding, column, problems)
    total, items = len(dataset.items) + len(problems), []
    names = reading.label_names or like.label_names
    settings = Reading(label_names=names, keep_labels=_kept(reading, like))
    for item in dataset.items:
        try:
            tags = item.label and tuple(named(tag, settings) for tag in item.label)
            items.append(replace(item, label=tags))
        except BadCell as error:
            problems[int(item.id)] = f"{item.place}, {error}"
    _stop_or_skip(path, problems, total, reading)
    read_as = Reading(label_column=(column,) if column else (), label_names=names)
    if not names and not all(tag.removeprefix("-").isdecimal() for tag in dataset.labels):
        return replace(dataset, read_as=read_as)
    items, labels, settled = checked_tags(items, "", settings)
    return replace(dataset, items=items, labels=labels, read_as=replace(read_as, **settled))


def _kept(reading: Reading, like: Reading) -> tuple[str, ...]:
    # A model from before keep_labels has "all", which says nothing about this file.
    return (*reading.keep_labels, *(name for name in like.keep_labels if name != "all"))


def _from_table(
    table: Table, schema: Schema, reading: Reading, like: Reading, columns: Columns
) -> Dataset:
    like = _if_same_labels(like, table, schema, reading, columns)
    items, problems = {}, {}
    cells: dict[str, dict[int, Any]] = {name: {} for name in columns.labels}
    if reading.label_names:
        table = replace(table, class_names={})
    class_names = {} if schema.has_choices or schema.has_numbers else table.class_names
    for index, row in enumerate(inputs.table_rows(table, schema, columns)):
        if row.item is None:
            problems[index] = str(row.problem)
            continue
        items[index] = row.item
        for name, column in cells.items():
            column[index] = _class_name(row.values.get(name), class_names.get(name))
    total = len(items) + len(problems)
    log.info("%s: %s.", table.path, "; ".join([columns.describe(table), *table.notes.values()]))
    separator = reading.label_separator
    read_as = Reading(
        # A column's number says little about another file, unless the user chose it for labels.
        text_column=columns.texts if table.named else (),
        label_column=columns.labels if table.named or reading.label_column else (),
        choice_column=columns.choices if table.named else (),
        label_separator=like.label_separator if separator is None else separator,
        decimal=reading.decimal,
        choice_label=reading.choice_label or like.choice_label,
        label_names=reading.label_names or like.label_names,
        span_overlaps="longest"
        if "longest" in (reading.span_overlaps, like.span_overlaps)
        else "stop",
        other_texts="ignore" if columns.leaves_prose else "read",
        group_column=columns.group.name if columns.group else None,
        template=columns.template.given if columns.template else None,
    )
    labelled = Labelled(list(items.values()))
    stored_names = tuple(table.class_names.get(columns.labels[0], ()) if columns.labels else ())
    if schema.read_labels:
        keep = _kept(reading, like)
        settings = replace(read_as, keep_labels=keep, span_offsets=reading.span_offsets)
        if stored_names:
            # The file itself says that each of these is one class.
            settings = replace(settings, label_separator="none", keep_labels=keep + stored_names)
        rows = LabelCells(items, cells, settings, like.decimal)
        labelled = schema.read_labels(rows)
        problems |= {n: f"{items[n].place}, {problem}" for n, problem in rows.problems.items()}
    _stop_or_skip(table.path, problems, total, reading)
    spellings = {str(n): name for n, name in enumerate(stored_names) if name in labelled.names}
    read_as = replace(read_as, **labelled.settled)
    name = Path(table.path).name
    return Dataset(name, schema.kind, labelled.items, labelled.names, spellings, read_as=read_as)


def _if_same_labels(
    like: Reading, table: Table, schema: Schema, reading: Reading, columns: Columns
) -> Reading:
    """How training was read, unless its labels came from other columns than these."""
    if not like.label_column or list(map(key, columns.labels)) == list(map(key, like.label_column)):
        return like
    if not reading.label_column:
        # Classes of the wrong column would not match the model's, but any numbers give a score.
        is_usual = not table.named or key(columns.labels[0]) in ("label", "labels", "score")
        if schema.has_numbers and not is_usual and "all" not in reading.keep_labels:
            raise UserError(
                f"The model was trained on the labels in {like.label_column[0]}, which "
                f"{table.path} lacks. If {columns.labels[0]} holds the same measure, name it with "
                "--label-column."
            )
        log.warning(
            "The model was trained on the labels in %s, which %s lacks, so %s stands in. If that "
            "is wrong, give --label-column.",
            *(", ".join(like.label_column), table.path, ", ".join(columns.labels)),
        )
    return UNKNOWN


def _class_name(value: Any, names: Sequence[str] | None) -> Any:
    """A class number's name, if the file has names. Hugging Face's -1 is a missing label."""
    if names and isinstance(value, list):
        return [_class_name(part, names) for part in value]
    if names and isinstance(value, int):
        return names[value] if 0 <= value < len(names) else None
    return value


def _stop_or_skip(path: str, problems: Mapping[int, str], total: int, reading: Reading) -> None:
    """Raises if any row has a problem, unless --bad-rows skip has them listed and left out."""
    if not (listed := [problems[index] for index in sorted(problems)]):
        return
    first_few = inputs.bad_rows_listing(path, listed, total, 3)
    if len(listed) == total:
        raise UserError(first_few)
    if reading.bad_rows != "skip":
        raise UserError(f"{first_few}\nTo leave out such rows, give --bad-rows skip.")
    listing = inputs.bad_rows_listing(path, listed, total, len(listed))
    log.warning("%s\nThese are left out (--bad-rows skip).", listing)


def _checked(dataset: Dataset, schema: Schema, path: str) -> Dataset:
    if not dataset.items:
        raise UserError(f"{path} has no examples. Check the path.")
    if schema.read_labels and (bare := next((i for i in dataset.items if i.label is None), None)):
        raise UserError(f"{bare.place}, has no label. Give a labelled file, or use predict.")
    log.info("%s: %s.", path, _summary(dataset, schema))
    return replace(dataset, kind=schema.kind)


def _summary(dataset: Dataset, schema: Schema) -> str:
    labels = [item.label for item in dataset.items]
    parts = [f"{len(labels):,} {'example' if len(labels) == 1 else 'examples'}"]
    if counts := Counter(name for item in dataset.items for name in item.label_names):
        shown = [f"{name} {count:,}" for name, count in counts.most_common()]
        parts.append(f"labels: {some_of(shown)}")
    if labels[0] is MATCH:
        negatives = sum(len(item.choices) for item in dataset.items)
        parts.append(f"each is a pair that matches; hard negatives: {negatives:,}")
    elif schema.has_numbers:
        parts.append(f"labels from {min(labels):g} to {max(labels):g}")
    if bare := labels.count(()):
        parts.append(f"{bare:,} with no {'answer' if schema.has_answers else 'label'}")
    return "; ".join(parts)
