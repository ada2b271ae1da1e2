"""Held-out parts, folds, halves, samples and fingerprints of a data set. None depends on a seed."""

import bisect
import hashlib
import json
import logging
import math
import re
import statistics
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from bertjax.errors import UserError
from bertjax.io.column_names import QUERIES, is_title_name, name_words
from bertjax.labelled.items import MATCH, Dataset, Item, text_key
from bertjax.labelled.schemas import SCHEMAS, Schema

log = logging.getLogger(__name__)

_ENOUGH_PASSAGES = 100
_MOST_SKEW = 0.4
"""By how much `_skew` may rise for the sake of keeping shared texts in one fold."""

_Keys = Callable[[Item], Iterable[Hashable]]
"""Items that have a key in common are all held out, or none is."""


def hold_out(
    dataset: Dataset, share: float, schema: Schema | None = None, balanced: bool = False
) -> tuple[Dataset, Dataset]:
    """The part to train on, and a stratified part that shares no text or group with it.

    `schema` may be left out for a built-in kind of task. Unless `balanced`, a text that many
    pairs share links them even if that skews the part.
    """
    schema = schema or SCHEMAS[dataset.kind]
    if not 0 < share < 1:
        raise UserError(f"A share of {share} cannot be held out. Give one between 0 and 1.")
    items = dataset.items
    train, held = _cut_texts(items, share) if _may_cut(items, schema) else ([], [])
    if not held:
        wanted = max(1, round(share * len(items)))
        choose = _choose_matches if items[0].label is MATCH else _choose_pairs
        chosen = choose(dataset, schema, wanted) if balanced else None
        chosen = chosen or _choose(dataset, schema, wanted)
        train = [item for n, item in enumerate(items) if n not in chosen]
        held = [items[n] for n in sorted(chosen)]
    name = f"{dataset.name} (held out)"
    return replace(dataset, items=train), replace(dataset, items=held, name=name)


def assign_folds(dataset: Dataset, count: int, schema: Schema, balanced: bool = True) -> list[int]:
    """Each item's fold, from 0. The folds have about one size and mix of labels.

    A group always stays in one fold. So do examples that share a text, as in `hold_out`, unless
    that would skew the folds.
    """
    items = dataset.items
    size = max(1, len(items) // count)
    strata = _strata(items, schema, size)
    tried = []
    for keys, caveat in _fold_groupings(dataset, schema, size, balanced):
        if len(groups := _groups(items, keys)) >= count:
            folds = _deal(groups, strata, count)
            tried.append((_skew(folds, strata, count), folds, caveat))
            if tried[-1][0] <= _MOST_SKEW:
                break
    if not tried:
        what = "groups" if _has_groups(items) else "different examples"
        raise UserError(
            f"{count} folds need at least {count} {what}, and {dataset.name} has {len(groups)}. "
            "Give fewer --folds, or more examples."
        )
    least = min(skew for skew, _, _ in tried)
    _, folds, caveat = next(each for each in tried if each[0] <= least + _MOST_SKEW)
    if caveat:
        log.warning("%s: %s.", dataset.name, caveat)
    return folds


def halves(dataset: Dataset, schema: Schema) -> list[Dataset]:
    """Two parts of about one size and mix of labels, which follow from the content alone.

    Examples that share a text or a group stay together. The list is empty if all of them do, and
    for matching pairs, since a search among half of the passages would score too well.
    """
    items = dataset.items
    if items[0].label is MATCH:
        return []
    for keys, _ in _groupings(items, schema.grouped_by_text):
        groups = sorted(_groups(items, keys), key=len, reverse=True)
        if len(groups[0]) <= 0.75 * len(items):
            break
    parts: list[list[Item]] = [[], []]
    if len(groups) > 1:
        counts: list[Counter[Hashable]] = [Counter(), Counter()]
        for group in groups:
            labels = (items[n].label for n in group)
            strata = Counter(x if isinstance(x, str) else bool(x) for x in labels)
            alike = [sum(each[stratum] for stratum in strata) for each in counts]
            half = min((0, 1), key=lambda at: (alike[at], len(parts[at])))
            counts[half].update(strata)
            parts[half] += (items[n] for n in group)
    elif _may_cut(items, schema):
        parts = list(_cut_texts(items[:1], 0.5))
    return [replace(dataset, items=part) for part in parts] if all(parts) else []


def sample(dataset: Dataset, count: int) -> Dataset:
    """`count` of the items, in file order. A smaller sample is part of a larger one."""
    if count >= len(dataset.items):
        return dataset
    order = sorted(range(len(dataset.items)), key=lambda n: _hash(["sample", n]))
    return replace(dataset, items=[dataset.items[n] for n in sorted(order[:count])])


def shared_texts(train: Dataset, dev: Dataset) -> int:
    """How many of dev's items are also in train, whatever their labels."""
    known = set(map(_content, train.items))
    return sum(_content(item) in known for item in dev.items)


def fingerprint(dataset: Dataset) -> str:
    """A hash of the texts and labels in order, by which a run knows its data again."""
    digest, last = hashlib.sha256(), None
    for item in dataset.items:
        digest.update(json.dumps(item.hashed()).encode())
        if item.document:  # Once for all its sentences, since a document may be a whole file.
            new = None if item.document is last or item.document == last else item.document
            digest.update(json.dumps([item.offset, new]).encode())
            last = item.document
    return digest.hexdigest()


def _hash(value: object) -> bytes:
    return hashlib.blake2b(json.dumps(value).encode(), digest_size=8).digest()


def _content(item: Item) -> tuple[str, ...]:
    return tuple(map(text_key, (*item.texts, *item.choices)))


def _has_groups(items: Sequence[Item]) -> bool:
    return any(item.group for item in items)


def _may_cut(items: Sequence[Item], schema: Schema) -> bool:
    """Whether a text may be cut in two, to have a part on each side."""
    return schema.read_labels is None and not _has_groups(items)


def _choose(dataset: Dataset, schema: Schema, wanted: int) -> set[int]:
    """The indices to hold out, by the strictest grouping that yields enough of them."""
    items = dataset.items
    best: tuple[set[int], str] = (set(), "")
    for keys, caveat in _groupings(items, schema.grouped_by_text) if len(items) > 1 else ():
        chosen = _stratified(items, schema, _groups(items, keys), wanted)
        if len(chosen) > len(best[0]):
            best = chosen, caveat
        if len(chosen) >= wanted / 2:
            break
    if not best[0]:
        what = "groups" if _has_groups(items) else "different examples"
        raise UserError(
            f"{dataset.name} has too few {what} to hold some out and still train on every label. "
            "Add examples, or give a file to evaluate on with --dev."
        )
    if best[1]:
        log.warning("%s: %s. Give --dev for a stricter test.", dataset.name, best[1])
    return best[0]


def _are_pairs(items: Sequence[Item], schema: Schema) -> bool:
    """Whether each item has two texts, either of which may link it to others."""
    return schema.grouped_by_text is None and {len(item.texts) for item in items} == {2}


def _query_sides(dataset: Dataset) -> list[int]:
    """The sides of a pair that hold a query or a premise, by their columns' names."""
    columns = dataset.read_as.text_column
    names = [name_words(name) for name in columns[:1] + columns[-1:]]
    return [side for side, words in enumerate(names) if {*QUERIES, "premise"} & {*words}]


class _SharedSide:
    """The side of some pairs that has fewer different texts. `wanted` is a held-out part's size."""

    def __init__(self, dataset: Dataset, wanted: int) -> None:
        both = [Counter(text_key(item.texts[side]) for item in dataset.items) for side in (0, 1)]
        self.side = min((0, 1), key=lambda side: len(both[side]))
        self.counts, self.few = both[self.side], max(4, wanted // 10)
        columns = dataset.read_as.text_column
        name = columns[-self.side] if columns else ""
        is_short = statistics.fmean(len(text.split()) for text in self.counts) <= 3
        self.is_stock = is_title_name(name) or "aspect" in name_words(name)
        self.is_stock |= is_short and max(self.counts.values()) > wanted

    def linking(self, most: int) -> _Keys:
        """Links pairs by their other text, and by this one if at most `most` pairs have it."""

        def keys(item: Item) -> list[str]:
            shared, own = (text_key(item.texts[side]) for side in (self.side, 1 - self.side))
            is_link = shared and self.counts[shared] <= most
            return [own or shared, *[shared] * bool(is_link)]

        return keys


def _choose_pairs(dataset: Dataset, schema: Schema, wanted: int) -> set[int] | None:
    """The indices to hold out where pairs are best not linked by both of their texts, else None.

    A query always stays on one side. A stock subject or an aspect is more like a class: new
    examples have it too, and holding out all its rows would skew the part.
    """
    items = dataset.items
    if not _are_pairs(items, schema):
        return None

    def by(keys: _Keys) -> set[int]:
        return _stratified(items, schema, _groups(items, keys), wanted)

    asked, shared = _query_sides(dataset), _SharedSide(dataset, wanted)
    stock, is_stock = shared.side, shared.is_stock
    if not asked and max(shared.counts.values()) <= shared.few:
        return None
    if len(linked := by(_content)) >= wanted / 2 and asked:
        return linked
    if asked:
        chosen = by(lambda item: [text_key(item.texts[asked[0]])])
        if len(chosen) < wanted / 2:
            return None
        log.warning(
            f"{dataset.name}: shared texts link nearly all examples, so held-out ones are new only "
            f"in their {('first', 'second')[asked[0]]} text. Give --dev for a stricter test."
        )
        return chosen
    strata = _strata(items, schema, wanted)
    # A longer text may be a query under another name, which only a skew of the labels overrules.
    if not is_stock and (len(linked) < wanted / 2 or _has_same_mix(strata, linked)):
        return None
    for most in (shared.few, 0):
        chosen = by(shared.linking(most))
        if wanted / 2 <= len(chosen) <= 1.5 * wanted and _has_same_mix(strata, chosen):
            log.log(
                logging.INFO if is_stock else logging.WARNING,
                f"{dataset.name}: many examples share their {('first', 'second')[stock]} text, so "
                f"held-out ones are new only in their {('second', 'first')[stock]} text. Give "
                "--dev for a stricter test.",
            )
            return chosen
    return None


def _choose_matches(dataset: Dataset, schema: Schema, wanted: int) -> set[int] | None:
    """The indices of matching pairs to hold out: with both texts new, if that leaves enough
    passages to search among, and else with a new anchor. Hard negatives link nothing."""
    items = dataset.items

    def by(keys: _Keys) -> set[int]:
        return _stratified(items, schema, _groups(items, keys), wanted)

    def passages(chosen: set[int]) -> int:
        return len({text_key(items[n].texts[1]) for n in chosen})

    anchors = {text_key(item.texts[0]) for item in items}
    strict = by(lambda item: map(text_key, item.texts))
    loose = by(lambda item: anchors.intersection(map(text_key, item.texts)))
    if len(strict) >= wanted / 2 and passages(strict) >= min(passages(loose) / 2, _ENOUGH_PASSAGES):
        return strict
    if len(loose) < wanted / 2:
        return None
    log.warning(
        f"{dataset.name}: many pairs share their second text, so held-out ones are new only in "
        "their first. Give --dev for a stricter test."
    )
    return loose


def _has_same_mix(strata: Sequence[str], chosen: set[int]) -> bool:
    """Whether a part has about the whole's mix of labels, and each that it has room for."""
    held = Counter(strata[n] for n in chosen)
    due = {name: size * len(chosen) / len(strata) for name, size in Counter(strata).items()}
    lacking = sum(max(0, count - held[name] - 1) for name, count in due.items())
    return lacking <= 0.15 * len(chosen) and all(held[name] or due[name] < 2 for name in due)


def _groupings(items: Sequence[Item], side: int | None) -> Iterator[tuple[_Keys, str]]:
    """Ways to group items, from the strictest, each with a warning of what it lets through."""
    if len({id(item.document) for item in items if item.document}) >= 10:
        yield lambda item: (id(item.document or item), *_content(item)), ""
    yield lambda item: map(text_key, item.texts if side is None else [item.texts[side]]), ""
    linked = "shared texts link nearly all examples, so held-out ones are new only"
    if side is None and all(len(item.texts) == 2 for item in items):
        varied = max((0, 1), key=lambda n: len({item.texts[n] for item in items}))
        which = ("first", "second")[varied]
        yield lambda item: [text_key(item.texts[varied])], f"{linked} in their {which} text"
    yield lambda item: [_content(item)], f"{linked} as a whole"
    if _has_groups(items):
        yield lambda item: (), "copies of a text link too many groups, so only groups stay together"


def _fold_groupings(
    dataset: Dataset, schema: Schema, size: int, balanced: bool
) -> Iterator[tuple[_Keys, str]]:
    """`_groupings`, after any that suit a query or a stock text better, as in `_choose_pairs`."""
    items = dataset.items
    if balanced and _are_pairs(items, schema):
        asked = [0] if items[0].label is MATCH else _query_sides(dataset)
        new_only = "many examples share a text, so held-out ones are new only in their {} text"
        if asked:
            yield lambda item: map(text_key, item.texts), ""
            caveat = new_only.format(("first", "second")[asked[0]])
            yield lambda item: [text_key(item.texts[asked[0]])], caveat
        elif (shared := _SharedSide(dataset, size)).is_stock:
            is_common = max(shared.counts.values()) > shared.few
            caveat = new_only.format(("second", "first")[shared.side])
            yield shared.linking(shared.few), caveat * is_common
    yield from _groupings(items, schema.grouped_by_text)


def _deal(groups: list[list[int]], strata: Sequence[str], count: int) -> list[int]:
    """Gives each group, the largest first, to the fold that has the least of its strata so far.

    scikit-learn's StratifiedGroupKFold is alike, but takes time and memory for groups x classes.
    Nor may a run's folds change with a library's version, since it must resume.
    """
    totals, folds = Counter(strata), [0] * len(strata)
    shares = {name: np.zeros(count) for name in totals}
    sizes = np.zeros(count)
    for group in sorted(groups, key=len, reverse=True):
        own = {s: n / totals[s] for s, n in sorted(Counter(strata[n] for n in group).items())}
        size = len(group) / len(strata)
        # The rise in the sum of the squared shares, which is least when all the folds are alike.
        fold = int(sum((shares[s] * share for s, share in own.items()), sizes * size).argmin())
        sizes[fold] += size
        for name, share in own.items():
            shares[name][fold] += share
        for n in group:
            folds[n] = fold
    return folds


def _skew(folds: Sequence[int], strata: Sequence[str], count: int) -> float:
    """The most by which a fold's size and its strata's miss their due, as a share of a fold."""
    due = {name: total / count for name, total in Counter(strata).items()}
    size, sizes, excess = len(strata) / count, Counter(folds), [0.0] * count
    for (fold, name), held in Counter(zip(folds, strata, strict=True)).items():
        excess[fold] += max(0, held - math.ceil(due[name]))
    return max(abs(sizes[fold] - size) + excess[fold] for fold in range(count)) / size


def _groups(items: Sequence[Item], keys: _Keys) -> list[list[int]]:
    """The groups of indices that shared keys or --group-column connect, in the order of their
    content's hash."""
    parent = list(range(len(items)))

    def root(n: int) -> int:
        while parent[n] != n:
            parent[n] = parent[parent[n]]
            n = parent[n]
        return n

    first: dict[bytes, int] = {}
    for n, item in enumerate(items):
        own = [{"group": text_key(item.group)}] if item.group else []
        for key in map(_hash, [*keys(item), *own]):
            parent[root(n)] = root(first.setdefault(key, n))
    groups: dict[int, list[int]] = {}
    for n in range(len(items)):
        groups.setdefault(root(n), []).append(n)
    return sorted(groups.values(), key=lambda group: _hash(min(_content(items[n]) for n in group)))


def _stratified(
    items: Sequence[Item], schema: Schema, groups: list[list[int]], wanted: int
) -> set[int]:
    """Whole groups that fill each stratum's quota, and leave every class a training example."""
    classes = [set(item.label_names) for item in items]
    left = Counter(name for names in classes for name in names)
    strata = _strata(items, schema, wanted)
    room = _quotas(Counter(strata), wanted)
    chosen: set[int] = set()

    def take(group: list[int]) -> bool:
        taken = Counter(name for n in group for name in classes[n])
        too_many = len(chosen) + len(group) > min(max(2 * wanted, len(items) / 2), len(items) - 1)
        if too_many or any(left[name] <= count for name, count in taken.items()):
            return False
        left.subtract(taken)
        chosen.update(group)
        return True

    for group in groups:
        counts = Counter(strata[n] for n in group)
        nearer = sum(abs(room[s]) - abs(room[s] - count) for s, count in counts.items()) > 0
        if nearer and take(group):
            room.subtract(counts)
    for group in sorted(groups, key=len):  # When every group overshoots its quota.
        if len(chosen) < wanted / 2 and group[0] not in chosen:
            take(group)
    return chosen


def _strata(items: Sequence[Item], schema: Schema, wanted: int) -> list[str]:
    if schema.has_numbers:
        values, bins = sorted(item.label for item in items), min(10, wanted)
        return [str(bisect.bisect_left(values, i.label) * bins // len(items)) for i in items]
    if schema.has_answers:
        return [str(bool(item.label)) for item in items]
    # An item with several labels stands for its rarest.
    sizes = Counter(name for item in items for name in set(item.label_names))
    return [min(i.label_names, key=lambda n: (sizes[n], n), default="") for i in items]


def _quotas(sizes: Counter[str], wanted: int) -> Counter[str]:
    """Whole numbers that add up to `wanted`, by the largest remainders."""
    total = sizes.total()
    shares = {name: divmod(size * wanted, total) for name, size in sizes.items()}
    quotas = Counter({name: whole for name, (whole, _) in shares.items()})
    order = sorted((n for n in sizes if sizes[n] > 1), key=lambda n: (-shares[n][1], _hash(n)))
    quotas.update(order[: wanted - quotas.total()])
    return quotas


def _cut_texts(items: Sequence[Item], share: float) -> tuple[list[Item], list[Item]]:
    """With too few texts to hold out whole ones, the end of each long one is held out."""
    train, held = [], []
    for item in items if len(items) * share < 1 else ():
        text = item.texts[0]
        if len(item.texts) == 1 and (at := _cut(text, share)):
            held.append(replace(item, texts=(text[at:],)))
            item = replace(item, texts=(text[:at],))
        train.append(item)
    return train, held


def _cut(text: str, share: float) -> int | None:
    """Where the held-out end begins: after a line or, in a long text with few lines, a word."""
    size = len(text.rstrip())
    tail = share * size
    for pattern in ("\n", r"[\s。]") if size >= 1000 else ("\n",):
        ends = (match.end() for match in re.finditer(pattern, text))
        at = min(ends, key=lambda end: abs(size - end - tail), default=0)
        if tail / 3 <= size - at <= 3 * tail and text[:at].strip():
            return at
    return None
