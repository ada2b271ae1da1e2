"""Benchmarks with one example to a row, in TSV, CSV or JSON Lines."""

import csv
import itertools
import logging
import lzma
import math
import re
import tarfile
import zlib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, get_args

from bertjax.errors import UserError, first_line
from bertjax.io import limits
from bertjax.io.cells import Table, TableRow
from bertjax.io.text import json_lines, numbered_lines, read_text
from bertjax.labelled import conll, squad
from bertjax.labelled.benchmark import Benchmark, Columns, Part, Split, choose, find_part
from bertjax.labelled.items import Item
from bertjax.labelled.squad import field, parse_json

logger = logging.getLogger(__name__)

_ID = "index|idx|id|inputstoryid"
_QUOTED = re.compile(r'"(?:[^"]|"")*"')

Lines = Iterable[tuple[int, str]]
Rows = Iterator[tuple[int, dict[str, str]]]


def read_rows(benchmark: Benchmark, path: str, split: Split, encoding: str | None) -> list[Item]:
    lines = itertools.dropwhile(lambda line: not line[1].strip(), numbered_lines(path, encoding))
    if (first := next(lines, None)) is None:
        return []
    parse = _json_rows if first[1].startswith('{"') and "\t" not in first[1] else _table_rows
    rows = parse(itertools.chain([first], lines), benchmark.columns, path)
    items = items_of(benchmark, rows, path, Path(path).name, "line")
    if split != "test" and items and all(item.label is None for item in items):
        wanted = benchmark.columns.label.partition("|")[0]
        logger.warning("%s has no column %r, so it has no labels.", path, wanted)
    return items


def items_of(benchmark: Benchmark, rows: Rows, path: str, name: str, unit: str) -> list[Item]:
    items: list[Item] = []
    columns, undecided, gaps = benchmark.columns, 0, []
    parts = [part for column in columns.texts + columns.choices for part in column.split("+")]
    for number, row in rows:
        label = row.get(_find(columns.label, row))
        if label is not None and label == columns.undecided:
            undecided += 1
            continue
        texts = tuple(_text(column, row) for column in columns.texts)
        if not any(texts) and not columns.broken_rows:
            raise UserError(f"{path}, {unit} {number} has no text. Mend or remove the {unit}.")
        if not all(_text(part, row) for part in parts):
            gaps.append(number)
        items.append(
            Item(
                texts=texts,
                choices=tuple(_text(column, row) for column in columns.choices),
                label=_label(benchmark, label, f"{path}, {unit} {number}"),
                id=row.get(_find(_ID, row)) or str(len(items)),
                place=f"{name}, {unit} {number}",
                part=row.get("language", "") if benchmark.multilingual else "",
            )
        )
    if gaps:
        logger.warning(
            "%d rows of %s have an empty text or choice, and are kept. The first is %s %d.",
            *(len(gaps), path, unit, gaps[0]),
        )
    if undecided:
        logger.info("Left out %d rows of %s that have no agreed label.", undecided, path)
    return items


def label_column(benchmark: Benchmark, table: Table) -> str:
    """Also refuses a table that lacks the benchmark's texts."""
    # XNLI may have all its languages in each cell.
    first = next(table.rows(), TableRow(0, {})).values
    names = {n.lower(): n for n in table.columns if not isinstance(first.get(n), dict | list)}
    if missing := _missing(benchmark.columns, names):
        raise UserError(
            f"{table.path} lacks {benchmark.name}'s {', '.join(missing)}. Its plain columns are "
            f"{', '.join(names.values())}. Give another config, or --task {benchmark.kind}."
        )
    return names.get(_find(benchmark.columns.label, names), "")


def as_cells(record: dict[str, Any], columns: Columns, place: str) -> dict[str, str]:
    row = {key.lower(): str(value).strip() for key, value in record.items() if value is not None}
    if missing := _missing(columns, row):
        raise UserError(f"{place} lacks {', '.join(missing)}. Mend or remove it.")
    return row


def _find(column: str, names: Collection[str]) -> str:
    """The first of a column's names that is there, or else a name that no column has."""
    return next((name for name in column.lower().split("|") if name in names), "\n")


def _missing(columns: Columns, names: Collection[str]) -> list[str]:
    needed = [part for column in columns.texts + columns.choices for part in column.split("+")]
    return [c.partition("|")[0] for c in dict.fromkeys(needed) if _find(c, names) not in names]


def _text(column: str, row: dict[str, str]) -> str:
    return " ".join(row[_find(part, row)] for part in column.split("+"))


def _label(benchmark: Benchmark, cell: str | None, place: str) -> Any:
    if cell is None or benchmark.kind == "classify":
        return cell
    if benchmark.kind == "choice":
        first = benchmark.columns.first_choice
        allowed = [str(first + index) for index in range(len(benchmark.columns.choices))]
        if cell not in allowed:
            raise UserError(f"{place}: the label {cell!r} should be one of {', '.join(allowed)}.")
        return allowed.index(cell)
    try:
        if math.isfinite(value := float(cell)):
            return value
    except ValueError:
        pass
    raise UserError(f"{place}: the score {cell!r} should be a number, such as 3.8.")


def _json_rows(lines: Lines, columns: Columns, path: str) -> Rows:
    for number, record in json_lines(lines, path):
        fields = record if isinstance(record, dict) else {}
        yield number, as_cells(fields, columns, f"{path}, line {number}")


def _table_rows(lines: Lines, columns: Columns, path: str) -> Rows:
    split = _csv_cells(lines, path) if columns.commas else _tab_cells(lines)
    stripped = ((number, [cell.strip() for cell in cells]) for number, cells in split)
    rows: Iterator[tuple[int, list[str]]] = (row for row in stripped if any(row[1]))
    if (first := next(rows, None)) is None:
        return
    header, between = first[1], "commas" if columns.commas else "tabs"
    if missing := _missing(columns, [name.lower() for name in header]):
        if not columns.headless:
            raise UserError(
                f"{path}, line {first[0]} should be a header with {between} between its names, "
                f"but it lacks {', '.join(missing)}. Give the benchmark's original file."
            )
        header, rows = list(columns.headless), itertools.chain([first], rows)
    names = [name.lower() for name in header]
    broken = []
    for number, cells in rows:
        if (
            names[-2:] == ["label1", "gold_label"]
            and 0 < len(cells) - len(names) <= 4
            and cells[-1]
        ):
            # Some of SNLI's training rows have five annotators' labels, under a header for one.
            del cells[len(names) - 1 : -1]
        if len(cells) == len(names) or (len(cells) > len(names) and not any(cells[len(names) :])):
            yield number, dict(zip(names, cells, strict=False))
        elif columns.broken_rows:
            broken.append(number)
        else:
            raise UserError(
                f"{path}, line {number} has {len(cells)} columns, and should have {len(names)} "
                f"with {between} between them: {', '.join(header)}. Mend or remove the line."
            )
    if broken:
        logger.warning(
            "Left out %d lines of %s that do not have %d columns. The first is line %d.",
            *(len(broken), path, len(names), broken[0]),
        )


def _tab_cells(lines: Lines) -> Iterator[tuple[int, list[str]]]:
    """Quotes are text, unless all of them show that a spreadsheet has saved the file again."""
    numbered = list(lines)
    quoted = [
        cell for _, line in numbered if '"' in line for cell in line.split("\t") if '"' in cell
    ]
    resaved = all(map(_QUOTED.fullmatch, quoted)) and (
        any('""' in cell for cell in quoted) or numbered[0][1].startswith('"')
    )
    for number, line in numbered:
        cells = line.split("\t")
        if resaved:
            cells = [cell[1:-1].replace('""', '"') if '"' in cell else cell for cell in cells]
        yield number, cells


def _csv_cells(lines: Lines, path: str) -> Iterator[tuple[int, list[str]]]:
    numbered = list(lines)
    reader = csv.reader((line + "\n" for _, line in numbered), strict=True)
    start = 0
    try:
        for cells in reader:
            yield numbered[start][0], cells
            start = reader.line_num
    except csv.Error as error:
        place = f"{path}, line {numbered[start][0]}"
        raise UserError(f"{place} is not valid CSV: {error}. Check its quotes.") from None


# MERGED: The benchmarks' smaller layouts: line-aligned files and sentiment trees.

_WORDS = Part(("seq.in", "sentences.txt"))
_TAGS = Part(("seq.out", "tags.txt"))
_INTENTS = Part(("label",))

_LEAF = re.compile(r"\(\d ([^()]+)\)")
_ESCAPES = {"-LRB-": "(", "-RRB-": ")", "\\/": "/", "\\*": "*", "\xa0": " "}


def read_answers(benchmark: Benchmark, path: str, split: Split, encoding: str | None) -> list[Item]:
    return list(squad.read_squad(path, encoding).items)


def read_tags(benchmark: Benchmark, path: str, split: Split, encoding: str | None) -> list[Item]:
    """A CoNLL file, or a file of sentences beside a file of their tags."""
    names = _WORDS.files + _TAGS.files
    if not (Path(path).is_dir() or Path(path).name.startswith(names)):
        return list(conll.read_conll(path, encoding).items)
    items = []
    for index, (place, text, label) in enumerate(_aligned(path, _TAGS, split, encoding)):
        # Not split(), which would lose a word that is itself a wide space.
        words, tags = tuple(re.findall(r"[^ \t]+", text)), tuple(label.split())
        if len(words) != len(tags):
            raise UserError(f"{place} has {len(words)} words and {len(tags)} tags. Give one each.")
        items.append(Item((" ".join(words),), tags, str(index), place, words=words))
    return conll.with_iob2(items)


def read_intents(benchmark: Benchmark, path: str, split: Split, encoding: str | None) -> list[Item]:
    """As in the published scores, two intents joined by # are one class."""
    return [
        Item((" ".join(text.split()),), label.strip(), str(index), place)
        for index, (place, text, label) in enumerate(_aligned(path, _INTENTS, split, encoding))
    ]


def read_trees(benchmark: Benchmark, path: str, split: Split, encoding: str | None) -> list[Item]:
    """Whole sentences with the label of the root, and the treebank's escapes undone."""
    items: list[Item] = []
    for number, line in numbered_lines(path, encoding):
        if not (tree := line.strip()):
            continue
        text = " ".join(_LEAF.findall(tree))
        if not (text and re.match(r"\(\d ", tree)) or tree.count("(") != tree.count(")"):
            raise UserError(f"{path}, line {number} should be a tree, as in (3 (2 It) (3 works)).")
        for escape, character in _ESCAPES.items():
            text = text.replace(escape, character)
        items.append(Item((text,), tree[1], str(len(items)), f"{Path(path).name}, line {number}"))
    return items


def _aligned(
    path: str, labels: Part, split: Split, encoding: str | None
) -> list[tuple[str, str, str]]:
    """(place, text, label), from a split's folder or any one of its files."""
    folder = Path(path) if Path(path).is_dir() else Path(path).parent
    words, other = (_file(folder, part, split) for part in (_WORDS, labels))
    texts, answers = (_lines(file, encoding) for file in (words, other))
    if len(texts) != len(answers):
        raise UserError(
            f"{words} has {len(texts):,} lines and {other} has {len(answers):,}. "
            "They should match line for line."
        )
    rows = []
    for number, (text, answer) in enumerate(zip(texts, answers, strict=True), 1):
        if bool(text.strip()) != bool(answer.strip()):
            raise UserError(f"Line {number} is blank in only one of {words} and {other}.")
        if text.strip():
            rows.append((f"{folder.name}/{words.name}, line {number}", text, answer))
    return rows


def _file(folder: Path, part: Part, split: Split) -> Path:
    if not (found := find_part(folder, part)):
        raise UserError(f"{folder} has no {' or '.join(part.files)}. Give the original folder.")
    return choose(found[""], part, split)


def _lines(file: Path, encoding: str | None) -> list[str]:
    lines = [line for _, line in numbered_lines(str(file), encoding)]
    while lines and not lines[-1].strip():
        lines.pop()
    return lines


# MERGED: RACE: a JSON file for each passage, in folders or in a tar archive that stays packed.

LEVELS = ("high", "middle")


def read_race(benchmark: Benchmark, path: str, split: Split, encoding: str | None) -> list[Item]:
    source = Path(path)
    if source.is_dir():
        found = [file for level in LEVELS for file in (source / level).glob("[!.]*.txt*")]
        passages = {PurePosixPath(file): read_text(str(file), encoding) for file in found}
    elif ".txt" in source.suffixes:
        passages = {PurePosixPath(source): read_text(path, encoding)}
    else:
        passages = _unpack(path, split, encoding)
    # By number, so that a folder and its archive give one order.
    order = sorted(passages, key=lambda name: (name.parent.name, len(name.name), name.name))
    return [item for name in order for item in _questions(passages[name], name)]


def _unpack(path: str, split: Split, encoding: str | None) -> dict[PurePosixPath, str]:
    splits: dict[str, dict[PurePosixPath, str]] = {}
    try:
        with tarfile.open(path, "r|*") as archive:
            for member in archive:
                limits.check_expansion(
                    member.offset_data + member.size, Path(path).stat().st_size, path
                )
                name = PurePosixPath(member.name)
                passage = name.suffix == ".txt" and name.parent.name in LEVELS
                if passage and member.isfile() and not name.name.startswith("."):
                    file = archive.extractfile(member)
                    assert file is not None
                    text = file.read().decode(encoding or "utf-8-sig")
                    splits.setdefault(name.parent.parent.name, {})[name] = text
    except (tarfile.TarError, OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
        raise UserError(
            f"Cannot read {path} as a tar archive of RACE: {first_line(error)}. "
            "Download it again, or give its unpacked folder."
        ) from None
    if split in splits or not splits:
        return splits.get(split, {})
    (held, passages), *others = splits.items()
    # As with any other file, one that is named for its split may be given as another.
    if others or (held in get_args(Split) and held not in Path(path).name.lower()):
        raise UserError(
            f"{path} holds no {split} set, only: {', '.join(sorted(splits))}. Give an archive or "
            "a folder that has one."
        )
    return passages


def _questions(text: str, name: PurePosixPath) -> Iterator[Item]:
    where, level = str(name), name.parent.name if name.parent.name in LEVELS else ""
    passage = parse_json(text, where)
    article = field(passage, "article", str, where)
    questions, options, answers = (
        field(passage, key, list, where) for key in ("questions", "options", "answers")
    )
    if not len(questions) == len(options) == len(answers):
        raise UserError(f"{where} should have options and an answer for each question.")
    for index, (question, choices, answer) in enumerate(
        zip(questions, options, answers, strict=True)
    ):
        place = f"{where}, question {index + 1}"
        if not isinstance(choices, list) or len(choices) != 4 or answer not in tuple("ABCD"):
            raise UserError(f"{place} should have four options, and an answer from A to D.")
        yield Item(
            texts=(article, str(question)),
            choices=tuple(map(str, choices)),
            label="ABCD".index(answer),
            id=f"{level}{name.name.partition('.')[0]}-{index}",
            place=place,
            part=level,
        )
