"""The readers of the named benchmarks' files: tables, tagged words, trees, and RACE's JSON."""

import logging
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, get_args

from bertjax.config import Reading
from bertjax.errors import UserError
from bertjax.io import archives, tables
from bertjax.io.catalogue_rows import labelled_rows
from bertjax.io.delimited import Dialect
from bertjax.io.file_formats import format_of
from bertjax.io.tables import Table, TableRow
from bertjax.io.text import decode, numbered_lines, read_text
from bertjax.labelled import conll, squad
from bertjax.labelled.benchmark import Benchmark, Columns, Part, Split, choose_file, find_part
from bertjax.labelled.items import Item
from bertjax.labelled.squad import field, parse_json

log = logging.getLogger(__name__)

_ID = "index|idx|id|inputstoryid"
_QUOTED = re.compile(r'"(?:[^"]|"")*"')

_WORDS = Part(("seq.in", "sentences.txt"))
_TAGS = Part(("seq.out", "tags.txt"))
_INTENTS = Part(("label",))

_LEAF = re.compile(r"\(\d ([^()]+)\)")
_ESCAPES = {"-LRB-": "(", "-RRB-": ")", "\\/": "/", "\\*": "*", "\xa0": " "}
_RACE_LEVELS = ("high", "middle")


def read_rows(benchmark: Benchmark, path: str, split: Split, encoding: str | None) -> list[Item]:
    """Reads a file with an example in each row: JSONL, or the benchmark's own TSV or CSV."""
    reading = Reading(encoding=encoding)
    if format_of(path, reading) == "json":
        table = tables.open_table(path, reading)
    else:
        table = _open_delimited(benchmark.columns, path, encoding)
    items = _items(benchmark, table, _good_rows(benchmark, table), Path(path).name)
    if split != "test" and items and all(item.label is None for item in items):
        wanted = benchmark.columns.label.partition("|")[0]
        log.warning("%s has no column %r, so it has no labels.", path, wanted)
    return items


def catalogued_items(benchmark: Benchmark, table: Table) -> list[Item]:
    """The same for a TFDS or Hub data set, whose labels are class numbers, and -1 for none."""
    # XNLI may have all its languages in each cell.
    first = next(table.rows(), TableRow(0, {})).values
    columns = {n.lower(): n for n in table.columns if not isinstance(first.get(n), dict | list)}
    if missing := _missing(benchmark.columns, columns):
        raise UserError(
            f"{table.path} lacks {benchmark.name}'s {', '.join(missing)}. Its plain columns are "
            f"{', '.join(columns.values())}. Give another config, or --task {benchmark.kind}."
        )
    label = columns.get(_find(benchmark.columns.label, columns), "")
    labelled = labelled_rows(table, label)
    names = table.class_names.get(label, ()) if benchmark.kind == "classify" else ()

    def with_name(row: TableRow) -> TableRow:
        value = row.values.get(label) if labelled else None
        if isinstance(value, int) and 0 <= value < len(names):
            value = names[value]
        return row._replace(values={**row.values, label: value})

    return _items(benchmark, table, map(with_name, (labelled or table).rows()), table.path)


def _open_delimited(columns: Columns, path: str, encoding: str | None) -> Table:
    dialect = columns.dialect
    if not dialect.quoting and _is_resaved(path, encoding, dialect):
        dialect = dialect._replace(quoting=True)
    table = tables.open_declared(path, encoding, dialect)
    if not (missing := _missing(columns, [name.lower() for name in table.columns])):
        return table
    if not columns.headless:
        between = "commas" if dialect.delimiter == "," else "tabs"
        raise UserError(
            f"{path} should start with a header with {between} between its names, but it lacks "
            f"{', '.join(missing)}. Give the benchmark's original file."
        )
    return tables.open_declared(path, encoding, dialect, columns.headless)


def _is_resaved(path: str, encoding: str | None, dialect: Dialect) -> bool:
    """Whether all of a file's quotation marks were added by a spreadsheet that saved it again."""
    needed = False
    for number, line in numbered_lines(path, encoding):
        if '"' in line:
            quoted = [cell for cell in dialect.split(line) if '"' in cell]
            if not all(map(_QUOTED.fullmatch, quoted)):
                return False
            needed |= '""' in line or (number == 1 and line.startswith('"'))
    return needed


def _good_rows(benchmark: Benchmark, table: Table) -> Iterator[TableRow]:
    """Stops at a bad row, unless the benchmark's official files have such rows."""
    broken = []
    for row in table.rows():
        if row.problem and table.columns[-2:] == ("label1", "gold_label"):
            # Some of SNLI's training rows have five annotators' labels, under a header for one.
            *others, gold = row.values.get("gold_label", "").split("\t")
            if 0 < len(others) <= 4 and gold.strip():
                row = TableRow(row.number, {**row.values, "gold_label": gold})
        if not row.problem:
            yield row
        elif benchmark.columns.broken_rows:
            broken.append(row.number)
        else:
            cause = row.problem.rpartition(". ")[0]  # The remedy names flags for users' own files.
            raise UserError(f"{table.place(row)}, {cause}. Mend it, or give the original file.")
    if broken:
        log.warning(
            "Left out %d lines of %s that do not have %d columns. The first is line %d.",
            *(len(broken), table.path, len(table.columns), broken[0]),
        )
    for note in table.notes.values():
        log.info("%s: %s.", table.path, note)


def _items(benchmark: Benchmark, table: Table, rows: Iterable[TableRow], name: str) -> list[Item]:
    path, unit = table.path, table.unit
    items: list[Item] = []
    columns, undecided, gaps = benchmark.columns, 0, []
    parts = [part for column in columns.texts + columns.choices for part in column.split("+")]
    for number, values, _ in rows:
        row = _as_text(values, columns, f"{path}, {unit} {number}")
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
        log.warning(
            "%d rows of %s have an empty text or choice, and are kept. The first is %s %d.",
            *(len(gaps), path, unit, gaps[0]),
        )
    if undecided:
        log.info("Left out %d rows of %s that have no agreed label.", undecided, path)
    return items


def _as_text(values: Mapping[str, Any], columns: Columns, place: str) -> dict[str, str]:
    """A row's cells as stripped text, by their names in lower case."""
    row = {key.lower(): str(value).strip() for key, value in values.items() if value is not None}
    if missing := _missing(columns, row):
        raise UserError(f"{place} lacks {', '.join(missing)}. Mend or remove it.")
    return row


def _find(column: str, names: Collection[str]) -> str:
    """The first alternative in "a|b" that is among `names`, or else a name that no column has."""
    return next((name for name in column.lower().split("|") if name in names), "\n")


def _missing(columns: Columns, names: Collection[str]) -> list[str]:
    """The benchmark's text and choice columns that are not among `names`."""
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


def read_answers(benchmark: Benchmark, path: str, split: Split, encoding: str | None) -> list[Item]:
    """Reads SQuAD's JSON."""
    return list(squad.read_squad(path, encoding).items)


def read_tags(benchmark: Benchmark, path: str, split: Split, encoding: str | None) -> list[Item]:
    """Reads a CoNLL file, or a file of sentences beside a file of their tags."""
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
    """Reads sentences and their intents. Two joined by # are one class, as in published scores."""
    return [
        Item((" ".join(text.split()),), label.strip(), str(index), place)
        for index, (place, text, label) in enumerate(_aligned(path, _INTENTS, split, encoding))
    ]


def read_trees(benchmark: Benchmark, path: str, split: Split, encoding: str | None) -> list[Item]:
    """Reads each sentiment tree as a sentence with its root's label, and undoes the escapes."""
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
    """Pairs the lines of two files as (place, text, label). `path` is either, or their folder."""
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
    return choose_file(found[""], part, split)


def _lines(file: Path, encoding: str | None) -> list[str]:
    lines = [line for _, line in numbered_lines(str(file), encoding)]
    while lines and not lines[-1].strip():
        lines.pop()
    return lines


def read_race(benchmark: Benchmark, path: str, split: Split, encoding: str | None) -> list[Item]:
    """Reads RACE, which has a JSON file for each passage, from folders or a tar archive."""
    source = Path(path)
    if source.is_dir():
        found = [file for level in _RACE_LEVELS for file in (source / level).glob("[!.]*.txt*")]
        passages = {PurePosixPath(file): read_text(str(file), encoding) for file in found}
    elif ".txt" in source.suffixes:
        passages = {PurePosixPath(source): read_text(path, encoding)}
    else:
        passages = _unpack(path, split, encoding)
    # By number, so that a folder and its archive give one order.
    order = sorted(passages, key=lambda name: (name.parent.name, len(name.name), name.name))
    return [item for name in order for item in _questions(passages[name], name)]


def _unpack(path: str, split: Split, encoding: str | None) -> dict[PurePosixPath, str]:
    """The text of each passage of one split in an archive."""
    splits: dict[str, dict[PurePosixPath, str]] = {}
    for name, content in archives.read_members(Path(path), _is_passage):
        text = decode(content, encoding, f"{name} in {path}")
        splits.setdefault(name.parent.parent.name, {})[name] = text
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


def _is_passage(name: PurePosixPath) -> bool:
    return name.suffix == ".txt" and name.parent.name in _RACE_LEVELS and name.name[0] != "."


def _questions(text: str, name: PurePosixPath) -> Iterator[Item]:
    where, level = str(name), name.parent.name if name.parent.name in _RACE_LEVELS else ""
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
