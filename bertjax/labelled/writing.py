"""Turns labelled examples back into the rows of a table, and writes those into a run's folder."""

import contextlib
import re
import string
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, cast

from bertjax.config import Reading
from bertjax.io import buckets, files, table_writers
from bertjax.io.templates import Template, parse_template
from bertjax.labelled.items import MATCH, Dataset, Item
from bertjax.labelled.schemas import Schema

Row = dict[str, Any]


def write_examples(path: Path, dataset: Dataset, schema: Schema) -> None:
    """Writes a JSONL file that is read as these examples again, with the flags and the stored
    settings that read the data set's own file."""

    def row(item: Item) -> Row:
        # Only the line, since a whole path among the columns could be taken for a text.
        origin = {"id": item.id, "place": item.place.rpartition(", ")[2]}
        return origin | as_row(item, schema, dataset.read_as)

    write_rows(path, map(row, dataset.items))


def write_rows(
    path: Path, rows: Iterable[Mapping[str, Any]], columns: Sequence[str] = (), marked: bool = False
) -> None:
    """Writes a .jsonl file, or a .csv file with these columns, whole or not at all. `marked` starts
    a CSV file with the byte-order mark that a spreadsheet needs for UTF-8."""
    form, types = path.suffix.removeprefix("."), dict.fromkeys(columns)
    with _draft(path) as file, table_writers.open_writer(file, form, False, types, marked) as write:
        for row in rows:
            write(row)


@contextlib.contextmanager
def _draft(path: Path) -> Iterator[BinaryIO]:
    if not files.is_remote(path):
        with files.atomic_file(path) as file:
            yield file
        return
    with tempfile.NamedTemporaryFile() as scratch:
        yield cast(BinaryIO, scratch)
        scratch.flush()
        files.confirm_claims()
        buckets.upload(Path(scratch.name), path)


def as_row(item: Item, schema: Schema, like: Reading) -> Row:
    """Returns an example's cells, under the names in `like` or else under the usual ones."""
    group = {like.group_column or "group": item.group} if item.group else {}
    if item.label is MATCH:  # Any columns of labels that these came from are gone.
        negatives = {"negatives": list(item.choices)} if item.choices else {}
        return group | {"anchor": item.texts[0], "positive": item.texts[1]} | negatives
    return group | _texts(item, schema, like) | _choices(item, like) | _label(item, schema, like)


def _texts(item: Item, schema: Schema, like: Reading) -> Row:
    names, texts = like.text_column, item.texts
    if item.words is not None and item.bounds is None:
        return {names[0] if names else "tokens": list(item.words)}
    if template := parse_template(like.template):
        texts = (*_filled_in(template, texts[0]), texts[1])
    elif len(names) > len(texts) == 2:  # All but the last column were joined as the first text.
        texts = (texts[0], *[""] * (len(names) - 2), texts[1])
    elif len(names) != len(texts):
        names = _usual_names(schema, len(texts))
    return dict(zip(names, texts, strict=True))


def _filled_in(template: Template, prompt: str) -> tuple[str, ...]:
    """Returns cells of which the template makes this prompt."""
    pattern = re.escape(template.texts[0])
    for at, (name, text) in enumerate(zip(template.places, template.texts[1:], strict=True)):
        is_new = name not in template.places[:at]
        pattern += "(.*?)" if is_new else f"(?:\\{template.names.index(name) + 1})"
        pattern += re.escape(text)
    match = re.fullmatch(pattern, prompt, re.DOTALL)
    assert match, "The template has made the prompt."
    return match.groups()


def _usual_names(schema: Schema, count: int) -> tuple[str, ...]:
    if schema.has_answers:
        return "question", "context"
    if schema.has_choices:
        return ("context", "question")[:count]
    if schema.read_labels is None and count == 2:
        return "prompt", "completion"
    return ("text", "text_pair")[:count]


def _choices(item: Item, like: Reading) -> Row:
    names = like.choice_column
    if len(names) > 1:
        return dict.fromkeys(names) | dict(zip(names, item.choices, strict=False))
    return {names[0] if names else "choices": list(item.choices)} if item.choices else {}


def _label(item: Item, schema: Schema, like: Reading) -> Row:
    names, label = like.label_column, item.label
    if label is None:
        return {}
    if schema.has_answers:
        texts, starts = [each.text for each in label], [each.start for each in label]
        if len(names) == 2:
            return {names[0]: texts, names[1]: starts}
        return {names[0] if names else "answers": {"text": texts, "answer_start": starts}}
    if len(names) > 1:
        return {name: int(name in label) for name in names}
    usual = "labels" if isinstance(label, tuple) else "label"
    if schema.has_choices:
        label = _right_choice(item, like.choice_label)
    elif item.bounds is not None:
        usual, label = "entities", _spans(item)
    elif schema.has_words:
        usual = "tags"
    return {names[0] if names else usual: label}


def _right_choice(item: Item, way: str | None) -> str | int:
    """Unless the way is fixed it is a letter, since a few numbers may count from 0 or from 1."""
    if way == "text":
        return item.choices[item.label]
    if way in (None, "letter") and len(item.choices) <= len(string.ascii_uppercase):
        return string.ascii_uppercase[item.label]
    return item.label + (way == "from-1")


def _spans(item: Item) -> list[Row]:
    """Each span has its text too, which shows the reader how the offsets count."""
    spans: list[Row] = []
    for tag, (start, end) in zip(item.label, item.word_bounds, strict=True):
        if tag.startswith("B-"):
            spans.append({"start": start, "end": end, "label": tag[2:]})
        elif tag.startswith("I-"):
            spans[-1]["end"] = end
    return [span | {"text": item.texts[0][span["start"] : span["end"]]} for span in spans]
