"""The benchmarks' smaller layouts: line-aligned files and sentiment trees."""

import re
from pathlib import Path

from bertjax.datasets import conll, squad
from bertjax.datasets.items import Item
from bertjax.datasets.named import folders
from bertjax.datasets.named.benchmark import Benchmark, Part, Split
from bertjax.datasets.text_files import numbered_lines
from bertjax.errors import UserError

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
    if not (found := folders.find_part(folder, part)):
        raise UserError(f"{folder} has no {' or '.join(part.files)}. Give the original folder.")
    return folders.choose(found[""], part, split)


def _lines(file: Path, encoding: str | None) -> list[str]:
    lines = [line for _, line in numbered_lines(str(file), encoding)]
    while lines and not lines[-1].strip():
        lines.pop()
    return lines
