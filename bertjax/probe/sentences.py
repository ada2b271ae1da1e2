"""Reads probing targets, the labels of one span or two, from CoNLL, treebanks and edge JSONL."""

import json
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from bertjax.config import Reading
from bertjax.errors import UserError, suggestion
from bertjax.io import files
from bertjax.io.file_formats import format_of
from bertjax.io.tables import open_table
from bertjax.io.text import head_text, numbered_lines
from bertjax.labelled.conll import opens_as_conllu, read_columns, read_conll
from bertjax.labelled.items import Dataset, Item
from bertjax.labelled.user_files import SPLIT_NAMES
from bertjax.metrics import entity_spans, is_entity_scheme
from bertjax.tokenizer.sentences import BRACKETS
from bertjax.upgrades import added_to_hash

log = logging.getLogger(__name__)

Span = tuple[int, int]
"""A half-open range of word indices."""


UNKNOWN = "_"


OPENING = re.compile(r"\s*\(\s*[^\s()]*\s*(\(|[^\s()]+\))")

# A no-break space can be part of a word.
_TOKEN = re.compile(r"[()]|[^ \t()]+")
_WRAPPERS = ("", "ROOT", "TOP")
_UNSPOKEN = "-NONE-"


EXAMPLE = '{"text": "Owls hunt", "targets": [{"span1": [1, 2], "span2": [0, 1], "label": "A0"}]}'


KINDS = ("pos", "xpos", "dependencies", "entities", "constituents")


class Target(NamedTuple):
    spans: tuple[Span, ...]
    labels: tuple[str, ...]

    def hashed(self) -> list[object]:
        """Returns the target's contribution to a data set's fingerprint."""
        return [self.spans, self.labels, *sorted(added_to_hash(self).items())]


@dataclass
class _Node:
    line: int
    start: int
    texts: list[str] = field(default_factory=list)
    """The node's label, and then its word if it is a leaf."""
    has_children: bool = False


class TaskFiles(NamedTuple):
    name: str
    train: Path
    dev: Path | None


def find_sources(tasks: tuple[str, ...]) -> list[TaskFiles]:
    """Returns the training and dev files of each NAME=PATH in --tasks."""
    if not tasks:
        raise UserError("There is nothing to probe. Give --tasks NAME=PATH, such as pos=treebank/.")
    sources = [_source(task) for task in tasks]
    names = [source.name for source in sources]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise UserError(f"Two tasks are named {twice}. Add endings, as in {twice}-a and {twice}-b.")
    return sources


def read_sentences(name: str, path: Path, encoding: str | None) -> Dataset:
    """Reads a task's file. The task's name, up to any hyphen, says which targets to read."""
    return Dataset(path.name, "tag", _read(name.partition("-")[0].lower(), str(path), encoding))


def _source(task: str) -> TaskFiles:
    name, _, given = task.partition("=")
    if not name or not given:
        raise UserError(f"Cannot read the task {task}. Write NAME=PATH, such as pos=treebank/.")
    # A comma may also be part of one path's name.
    whole, *parts = map(files.local_path, [given, *given.split(",")])
    paths = parts if len(parts) == 2 and not whole.exists() else [whole]
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} does not exist. Check the path of the task {name}.")
    if len(paths) == 2:
        return TaskFiles(name, *paths)
    if not whole.is_dir():
        return TaskFiles(name, whole, None)
    # The paper's tools leave copies whose spans count another tokenizer's pieces.
    every = [p for p in sorted(whole.iterdir()) if p.is_file() and not p.name.startswith(".")]
    every = [path for path in every if ".retokenized." not in path.name]
    train, dev = (_split_file(every, split, name) for split in ("train", "dev"))
    if train:
        return TaskFiles(name, train, dev)
    if len(every) == 1:
        return TaskFiles(name, every[0], None)
    raise UserError(
        f"No file in {whole} has train in its name. Give {name}=FILE or {name}=TRAIN,DEV."
    )


def _split_file(every: list[Path], split: str, name: str) -> Path | None:
    words = set(SPLIT_NAMES[split].split("|"))
    found = [path for path in every if words & set(re.split(r"[._-]", path.name.lower()))]
    # A treebank comes with the bare text of each split.
    if any(".conllu" in path.suffixes for path in found):
        found = [path for path in found if ".txt" not in path.suffixes]
    if len(found) > 1:
        raise UserError(
            f"{found[0].parent} has several {split} files ({', '.join(p.name for p in found)}). "
            f"Name the two to use, as {name}=TRAIN,DEV."
        )
    return found[0] if found else None


def _read(kind: str, path: str, encoding: str | None) -> list[Item]:
    if format_of(path, Reading(encoding=encoding)) == "json":
        return read_edges(path, encoding)
    if kind not in KINDS:
        raise UserError(
            f"{path} is not edge-probing JSONL, so the task's name must say what to read from it, "
            f"and {kind} does not. {suggestion(kind, KINDS)}"
        )
    head = head_text(path, encoding)
    if kind == "constituents" or (kind == "pos" and OPENING.match(head)):
        return read_trees(path, encoding, phrases=kind == "constituents")
    if kind == "pos":
        return read_tags(path, encoding)
    if kind == "entities":
        return read_entities(path, encoding)
    if not opens_as_conllu(head):
        raise UserError(f"{path} is not CoNLL-U. For {kind}, give ten columns with tabs between.")
    if kind == "xpos":
        return read_tags(path, encoding, "XPOS")
    return read_dependencies(path, encoding)


def sentence(
    words: Sequence[str], targets: Iterable[Target], place: str, document: tuple[str, ...] = ()
) -> Item:
    """Returns an item whose label is its targets. A document's sentences share one `document`."""
    text = " ".join(words)
    return Item((text,), tuple(targets), place=place, words=tuple(words), document=document)


def read_tags(path: str, encoding: str | None, column: str | None = None) -> list[Item]:
    tagged = read_conll(path, encoding, column)
    if is_entity_scheme(tagged.labels):
        raise UserError(
            f"The last column of {path} marks entities, not parts of speech. Name the task "
            "entities, or give a file that ends each line with the part of speech."
        )
    _check_known(tagged, column or "part of speech", path)

    def targets(tags: tuple[str, ...]) -> tuple[Target, ...]:
        known = ((at, tag) for at, tag in enumerate(tags) if tag != UNKNOWN)
        return tuple(Target(((at, at + 1),), (tag,)) for at, tag in known)

    return [replace(item, label=targets(item.label)) for item in tagged.items]


def read_entities(path: str, encoding: str | None) -> list[Item]:
    tagged = read_conll(path, encoding)
    if not is_entity_scheme(tagged.labels):
        odd = next((tag for tag in tagged.labels if tag != "O" and not is_entity_scheme([tag])), "")
        place = next((item.place for item in tagged.items if odd in (item.label or ())), "")
        cause = f"The sentence at {place} has the tag {odd}" if odd else f"{path} has no entities"
        raise UserError(f"{cause}. Give a file whose last column has tags such as B-PER and O.")

    def targets(tags: tuple[str, ...]) -> tuple[Target, ...]:
        return tuple(Target(((start, end),), (kind,)) for kind, start, end in entity_spans(tags))

    return [replace(item, label=targets(item.label)) for item in tagged.items]


def read_dependencies(path: str, encoding: str | None) -> list[Item]:
    """Reads CoNLL-U relations. A target's spans are a word and its head; a root heads itself."""
    numbers, heads, relations = read_columns(path, encoding, ["ID", "HEAD", "DEPREL"])
    _check_known(relations, "DEPREL", path)
    items = []
    for numbered, headed, item in zip(numbers.items, heads.items, relations.items, strict=True):
        places = {number: at for at, number in enumerate(numbered.label)}
        if len(places) < len(numbered.label):
            raise UserError(
                f"The sentence at {item.place} has an ID twice. End each with a blank line."
            )
        targets = []
        for at, relation in enumerate(item.label):
            if relation == UNKNOWN:
                continue
            head = headed.label[at] if headed.label else UNKNOWN
            if (to := at if head == "0" else places.get(head)) is None:
                raise UserError(
                    f"In the sentence at {item.place}, word {numbered.label[at]} has the HEAD "
                    f"{head}. Give the ID of one of its words, or 0 for the root."
                )
            targets.append(Target(((at, at + 1), (to, to + 1)), (relation,)))
        items.append(replace(item, label=tuple(targets)))
    return items


def _check_known(tagged: Dataset, what: str, path: str) -> None:
    if not tagged.labels:
        raise UserError(f"No word of {path} has a {what}. Give an annotated file.")
    if count := sum(item.label.count(UNKNOWN) for item in tagged.items):
        log.warning(f"{count:,} words of {path} have {UNKNOWN} for a {what}, and are no targets.")


def read_trees(path: str, encoding: str | None, phrases: bool) -> list[Item]:
    """Reads bracketed trees. The targets are the phrases, or else the words' part-of-speech
    tags."""
    return list(_sentences(path, encoding, phrases))


def _sentences(path: str, encoding: str | None, phrases: bool) -> Iterator[Item]:
    opened: list[_Node] = []
    words: list[str] = []
    labels: dict[Span, set[str]] = {}
    for number, line in numbered_lines(path, encoding):
        for token in _TOKEN.findall(line):
            if token == "(":
                opened.append(_Node(number, len(words)))
            elif not opened:
                raise UserError(
                    f"{path}, line {number} has {token[:20]!r} outside any tree. Give trees such "
                    "as (S (NP (NNS Owls)) (VP (VBP hunt))), with balanced brackets."
                )
            elif token != ")":
                opened[-1].texts.append(token)
            else:
                node = opened.pop()
                label = _close(node, words, path)
                is_wrapper = not label or (not opened and label in _WRAPPERS)
                if node.has_children == phrases and node.start < len(words) and not is_wrapper:
                    labels.setdefault((node.start, len(words)), set()).add(label)
                if opened:
                    opened[-1].has_children = True
                    continue
                targets = (Target((span,), tuple(sorted(labels[span]))) for span in sorted(labels))
                yield sentence(words, targets, f"{path}, line {node.line}")
                words, labels = [], {}
    if opened:
        raise UserError(
            f"The tree at {path}, line {opened[0].line} never ends. Close its brackets."
        )


def _close(node: _Node, words: list[str], path: str) -> str:
    """Adds the node's word, if it has one, and returns the node's label."""
    if node.has_children and len(node.texts) < 2:
        # Function tags and indices, as in NP-SBJ-1 and NP=2, are no part of the category.
        return re.sub(r"(?<=.)[-=].*", "", "".join(node.texts))
    if node.has_children or len(node.texts) != 2:
        raise UserError(
            f"{path}, line {node.line} has a bracket that holds {' '.join(node.texts)[:40]!r}. "
            "Give each word a bracket of its own with its tag, as in (NN owl)."
        )
    tag, word = node.texts
    if tag != _UNSPOKEN:
        words.append(BRACKETS.get(word, word))
    return tag


def read_edges(path: str, encoding: str | None) -> list[Item]:
    """Reads edge-probing JSONL, whose rows are like EXAMPLE."""
    table, items = open_table(path, Reading(encoding=encoding)), []
    documents: dict[str, tuple[str, ...]] = {}
    for row in table.rows():
        place = table.place(row)
        if row.problem:
            raise UserError(f"{place} {row.problem}")
        text, targets, info = map(row.values.get, ("text", "targets", "info"))
        if not isinstance(text, str) or not isinstance(targets, list):
            raise UserError(f"{place} lacks a text or a list of targets. Give rows like {EXAMPLE}.")
        words, document = text.split(), info.get("document_id") if isinstance(info, dict) else None
        shared = () if document is None else documents.setdefault(str(document), (str(document),))
        items.append(
            sentence(words, (_target(t, len(words), place) for t in targets), place, shared)
        )
    return items


def _target(given: Any, words: int, place: str) -> Target:
    if not isinstance(given, dict) or "span1" not in given or "label" not in given:
        raise UserError(f"{place} has a target with no span1 or label. Give rows like {EXAMPLE}.")
    labels = given["label"] if isinstance(given["label"], list) else [given["label"]]
    if not all(type(label) in (str, int) for label in labels):
        raise UserError(
            f"{place} has the label {json.dumps(given['label'])}. Give a name, or a list of names."
        )
    names = ("span1",) if given.get("span2") is None else ("span1", "span2")
    spans = tuple(_span(given[name], words, place) for name in names)
    return Target(spans, tuple(sorted(set(map(str, labels)))))


def _span(given: Any, words: int, place: str) -> Span:
    is_pair = isinstance(given, list) and [type(bound) for bound in given] == [int, int]
    if not is_pair or not 0 <= given[0] < given[1] <= words:
        raise UserError(
            f"{place} has the span {json.dumps(given)} in a text of {words:,} words. Give "
            "[start, end], counting words from 0, with the end left out: [0, 1] is the first word."
        )
    return given[0], given[1]
