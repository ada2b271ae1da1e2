"""Finds the columns that make a language model's prompts, with or without a template."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from bertjax.config import Reading
from bertjax.errors import UserError, plural
from bertjax.io import cells
from bertjax.io.column_names import IDS, key
from bertjax.io.file_formats import format_of
from bertjax.io.inputs import plain_table
from bertjax.io.tables import Table, TableRow, open_table
from bertjax.io.templates import Template, parse_template, prompt_of
from bertjax.labelled.columns import (
    Columns,
    Names,
    as_before,
    find_group,
    given_columns,
    named_columns,
    sample_cells,
    unfound,
)
from bertjax.labelled.inputs import InputRow, Inputs, catalogued_table
from bertjax.labelled.items import Item
from bertjax.labelled.predicted import predicted_columns
from bertjax.labelled.texts import text_columns

log = logging.getLogger(__name__)

_COMPLETIONS = ("completion", "response output", "answer target reference continuation")


def template_for(reading: Reading, like: Reading) -> Template | None:
    """The template of the flag, or else that of the model's training."""
    return parse_template(like.template if reading.template is None else reading.template)


def templated_columns(table: Table, reading: Reading, like: Reading) -> Columns | None:
    """The columns of a template, and then the completion's. None if the table has no template.

    --text-column names the completion, perhaps after a column for each of the template's names.
    """
    if not (template := template_for(reading, like)):
        return None
    sample, group = sample_cells(table), find_group(table, reading, like)
    given = given_columns(table, reading.text_column, "--text-column")
    if len(given) not in (0, 1, len(template.names) + 1):
        raise UserError(
            f"With the template {template}, --text-column names the completion, perhaps "
            f"after {plural(len(template.names), 'column')} for the template. For whole prompts, "
            "give --template none."
        )
    prompt = given[:-1] or _columns_of(table, template, like)
    own_id = next((name for known in IDS for name in table.columns if key(name) == known), None)
    taken = (*prompt, *predicted_columns(table), own_id, group and group.name)
    free = {name: values for name, values in sample.items() if name not in taken}
    completion = (
        given[-1:]
        or as_before(free, like.text_column[1:][-1:])
        or named_columns(table, free, _COMPLETIONS, "--text-column")
        or (() if like.text_column and table.named else tuple(free))
    )
    if len(completion) != 1:
        raise unfound(table, "the completion", "--text-column")
    if completion[0] in prompt:
        raise UserError(
            f"{completion[0]} is both in the template and the completion, so each prompt would "
            "hold its own answer. With a template, --text-column names the completion."
        )
    return Columns(prompt + completion, id=own_id, group=group, template=template)


def open_prompts(path: str, reading: Reading, like: Reading, keeps_empty: bool = False) -> Inputs:
    """The rows of a file, each with its prompt as its item's one text.

    `like` is how the model's training file was read. With `keeps_empty`, an empty prompt is no
    problem, unless it goes into a template.
    """
    if table := catalogued_table(path):
        return table_prompts(table, reading, like, keeps_empty)
    form = format_of(path, reading)
    if form == "conll":
        raise UserError(f"{path} is in CoNLL's format. Give a prompt on each line, or in each row.")
    if form == "squad" and not reading.text_column:
        raise UserError(f"{path} is in SQuAD's format. Give a prompt on each line, or in each row.")
    is_text = form == "text"
    table = plain_table(path, reading.encoding) if is_text else open_table(path, reading, like)
    return table_prompts(table, reading, like, keeps_empty)


def table_prompts(
    table: Table, reading: Reading, like: Reading, keeps_empty: bool = False
) -> Inputs:
    """`open_prompts` for a table that is open."""
    template = template_for(reading, like)
    names = _prompt_columns(table, reading, like, template)
    if template:
        report_template(template, len(names))
        table = noting_empty(table, names)
    if template or len(table.columns) > 1:
        log.info(f"{table.path}: prompt from {', '.join(names)}.")

    def prompt(values: Mapping[str, Any]) -> str:
        first, is_bare = values.get(names[0]), len(names) == 1 and not template
        if keeps_empty and is_bare and isinstance(first, str) and not first.strip():
            return first
        return prompt_of(values, names, template)

    def rows() -> Iterator[InputRow]:
        for row in table.rows():
            place, item, problem = table.place(row), None, row.problem
            try:
                item = None if problem else Item((prompt(row.values),), place=place)
            except cells.BadCell as error:
                problem = str(error)
            yield InputRow(row.values, item, problem and f"{place}, {problem}")
        if table.notes:
            log.info("%s: %s.", table.path, "; ".join(table.notes.values()))

    return Inputs(table.path, table.columns, rows, table.types)


def noting_empty(table: Table, names: Names) -> Table:
    """The table, whose notes come to say how often each of a template's columns is empty."""

    def rows() -> Iterator[TableRow]:
        empty, total = Counter[str](), 0
        for row in table.rows():
            total += 1
            empty.update(x for x in names if not row.problem and cells.is_empty(row.values.get(x)))
            yield row
        for name, count in empty.items():
            table.notes[f"empty {name}"] = f"{name} is empty in {count:,} of {plural(total, 'row')}"

    return replace(table, rows=rows)


def report_template(template: Template, texts: int) -> None:
    """Logs the template, and warns if a prompt has too few `texts` to fill it."""
    if unfilled := template.names[texts:]:
        log.warning(
            f"Each text stands for {{{template.names[0]}}} in the template {template}, and "
            f"nothing for {', '.join(unfilled)}. To fill all, give a table with those columns. "
            "For a whole prompt, give --template none."
        )
    else:
        log.info(f"Prompts follow the template {template} (see --template).")


def _columns_of(table: Table, template: Template, like: Reading) -> Names:
    is_trained = template.given == like.template
    if is_trained and (found := _present(table, like.text_column[:-1])):
        return found
    try:
        return given_columns(table, template.names, "--template")
    except UserError as error:
        if not is_trained:
            raise
        raise UserError(
            f"{error}\nThe model was trained with the template {template}. Name the "
            "columns for it with --text-column, or give --template none."
        ) from None


def _prompt_columns(
    table: Table, reading: Reading, like: Reading, template: Template | None
) -> Names:
    given = given_columns(table, reading.text_column, "--text-column")
    if template and len(given) > len(template.names):
        raise UserError(
            f"--text-column names {len(given)} columns, and the template {template} has "
            f"room for {len(template.names)}. To join them instead, give --template none."
        )
    if given or len(table.columns) == 1:
        return given or table.columns
    if template:
        return _columns_of(table, template, like)
    # Several columns are joined as in training, whatever else the table holds.
    known = _present(table, like.text_column[:-1]) or _present(table, ("instruction", "input"))
    return known or tuple(text_columns(table, (), "prompt"))


def _present(table: Table, names: Names) -> Names:
    return as_before({name: [] for name in table.columns}, names)
