"""Recognises the examples that a model has seen, by hashes of their texts that its run stores."""

import base64
import collections
import hashlib
import itertools
import logging
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import regex
from numpy.typing import NDArray

from bertjax.errors import DamagedError
from bertjax.io import files
from bertjax.io.column_names import is_title_name
from bertjax.io.models import RUN_RECORD, Location
from bertjax.labelled.items import Dataset, Item, text_key
from bertjax.labelled.schemas import Schema

log = logging.getLogger(__name__)

RECORD, KIND, VERSION = "seen.json", "seen", 1
Hashes = NDArray[np.uint64]
"""Sorted, and each once."""

# Stored hashes depend on these.
_IGNORED = regex.compile(r"[[\p{Cc}\p{Cf}\u0300-\u036f\ufffd]--\s]", regex.V1)
_WORD = regex.compile(r"[[\p{L}\p{M}\p{N}]--\p{Han}]+|\S", regex.V1)
_SENTENCE = regex.compile(r"[^\n.!?。]{1,2000}[\n.!?。]*|[\n.!?。]+")
_OPENING = regex.compile(r'^(?:(?:re|fwd?|aw|wg|sv|tr|rv) :(?: |$)|["“] )+')
_CLOSING = ' .!。"”'
_BODY = 20
"""The fewest characters by which a text is recognised under another title."""
_PASSAGE = 40
"""The fewest characters by which a part of a document is recognised."""


def _no_hashes() -> Hashes:
    return np.zeros(0, np.uint64)


@dataclass(frozen=True, eq=False)
class Seen:
    """The examples that a fine-tuning run has seen."""

    trained: Hashes = field(default_factory=_no_hashes)
    earlier: Hashes = field(default_factory=_no_hashes)
    """The examples that earlier fine-tunes of its starting model trained on."""
    chose: Hashes = field(default_factory=_no_hashes)
    """The dev examples, which chose its checkpoint."""

    @property
    def ever_trained(self) -> Hashes:
        return np.union1d(self.trained, self.earlier)


def write_seen(run: Path, seen: Seen) -> None:
    body = {k: base64.b64encode(x.astype("<u8").tobytes()).decode() for k, x in vars(seen).items()}
    files.write_record(run / RECORD, KIND, VERSION, body)


def read_seen(run: Path) -> Seen:
    body = files.read_record(run / RECORD, KIND, VERSION)
    try:
        lists = {k: base64.b64decode(body[k], validate=True) for k in vars(Seen())}
        return Seen(**{name: np.frombuffer(content, "<u8") for name, content in lists.items()})
    except (TypeError, ValueError):
        raise DamagedError(
            f"{run / RECORD} is damaged. Restore it, or remove it and run its finetune again."
        ) from None


def seen_by(model: Location) -> Seen:
    """Returns what a model is known to have seen. Only a fine-tuning run's folder says."""
    if not model.is_run:
        return Seen()
    if (model.path / RECORD).exists():
        return read_seen(model.path)
    if files.read_json(model.path / RUN_RECORD)["command"] == "finetune":
        log.warning(
            f"{model.path} has no {RECORD}, so the examples that it trained on are not recognised. "
            "Run its finetune command again to add that file."
        )
    return Seen()


def hashes_of(dataset: Dataset, schema: Schema) -> Hashes:
    """Returns the hashes by which `split_seen` knows these examples again, whatever the labels,
    and any other example of their groups."""
    each = (key for item in dataset.items for _, _, key in _keys(item, schema))
    groups = map(_group_key, _groups_of(dataset))
    keys = itertools.chain(each, _own_bodies(dataset, schema), groups)
    return np.unique(np.fromiter(keys, np.uint64))


def seen_groups(dataset: Dataset, known: Hashes) -> list[str]:
    """Returns the data set's groups that are among the known hashes, in file order."""
    groups = _groups_of(dataset)
    found = np.isin(np.fromiter(map(_group_key, groups), np.uint64), known)
    return list(itertools.compress(groups, found))


def split_seen(dataset: Dataset, schema: Schema, known: Hashes) -> tuple[Dataset, Dataset]:
    """Returns the unseen examples and the seen ones. A document that is partly seen is in both."""
    if not len(known):
        return dataset, replace(dataset, items=[])

    def is_known(key: int) -> bool:
        at = int(known.searchsorted(np.uint64(key)))
        return at < len(known) and int(known[at]) == key

    unseen: list[Item] = []
    seen: list[Item] = []
    groups = set(seen_groups(dataset, known))
    for item in dataset.items:
        spans = sorted((start, end) for start, end, key in _keys(item, schema) if is_known(key))
        if item.group in groups or (len(item.texts) == 2 and is_known(_body_key(item))):
            seen.append(item)
            continue
        if not spans or not _is_document(item, schema):
            (seen if spans else unseen).append(item)
            continue
        new, old = _apart(item.texts[0], spans)
        # Different documents share stock phrases, and an excerpt has ragged ends.
        if len(old) < min(len(new) / 10, 1000):
            unseen.append(item)
        elif len(new.strip()) < min(len(old) / 4, 500):
            seen.append(item)
        else:
            unseen.append(replace(item, texts=(new,)))
            seen.append(replace(item, texts=(old,)))
    return replace(dataset, items=unseen), replace(dataset, items=seen)


def _apart(text: str, spans: list[tuple[int, int]]) -> tuple[str, str]:
    """Returns the text outside the sorted spans, and the text inside them."""
    outside, inside, done = [], [], 0
    for start, end in spans:
        outside.append(text[done:start])
        inside.append(text[max(done, start) : end])
        done = max(done, end)
    return "".join([*outside, text[done:]]), "".join(inside)


def _is_document(item: Item, schema: Schema) -> bool:
    return schema.read_labels is None and len(item.texts) == 1


def _keys(item: Item, schema: Schema) -> Iterator[tuple[int, int, int]]:
    """Yields an example's hashes. For a document, each has the characters that it stands for."""
    if _is_document(item, schema):
        yield from _passages(item.texts[0])
    elif schema.read_labels is None:
        yield 0, 0, _hash(_words("".join(item.texts)))
    else:
        # The order of a pair or of the choices does not matter. The prefix keeps labelled examples
        # apart from a language model's, since to have read a text is not to know its label.
        choices = () if schema.has_negatives else item.choices
        parts = ("\t".join(sorted(map(_core, texts))) for texts in (item.texts, choices))
        yield 0, 0, _hash("\n".join(["labelled", *parts]))


def _own_bodies(dataset: Dataset, schema: Schema) -> Iterator[int]:
    """Yields the hashes of the texts that are the same example under any title.

    A short text, or one with many titles, may be a stock phrase. A text with another query or
    aspect is a new example.
    """
    columns = dataset.read_as.text_column
    if schema.grouped_by_text is not None or len(columns) < 2 or not is_title_name(columns[0]):
        return
    titles = collections.defaultdict(set)
    for item in dataset.items:
        if len(item.texts[-1].strip()) >= _BODY:
            titles[_body_key(item)].add(_core(item.texts[0]))
    yield from (body for body, its in titles.items() if len(its) <= 2)


def _groups_of(dataset: Dataset) -> list[str]:
    return list(dict.fromkeys(item.group for item in dataset.items if item.group))


def _group_key(group: str) -> int:
    return _hash(f"group\n{text_key(group)}")


def _body_key(item: Item) -> int:
    return _hash(f"body\n{_core(item.texts[-1])}")


def _core(text: str) -> str:
    """Returns `_words` without a reply's prefix, outer quotation marks or a final stop."""
    words = _words(text)
    return _OPENING.sub("", words.rstrip(_CLOSING) or words)


def _passages(text: str) -> Iterator[tuple[int, int, int]]:
    """Yields each shortest run of lines or sentences that is long enough, and then the whole."""
    run: collections.deque[tuple[int, str]] = collections.deque()
    size, whole, joint = 0, hashlib.blake2b(digest_size=8), ""
    for sentence in _SENTENCE.finditer(text):
        if not (words := _words(sentence[0])):
            continue
        whole.update(_utf8(joint + words))
        run.append((sentence.start(), words))
        size, joint = size + len(words), " "
        while size >= _PASSAGE:
            yield run[0][0], sentence.end(), _hash(" ".join(words for _, words in run))
            size -= len(run.popleft()[1])
    yield 0, len(text), int.from_bytes(whole.digest(), "little")


def _words(text: str) -> str:
    """Returns a text without what tokenizers may ignore: case, accents, invisible characters, the
    width of letters, and the spacing round words and punctuation."""
    plain = _IGNORED.sub("", unicodedata.normalize("NFKD", text).casefold())
    return " ".join(_WORD.findall(plain))


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(_utf8(text), digest_size=8).digest(), "little")


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")  # The tokenizer refuses these, with a remedy.
