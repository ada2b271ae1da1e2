"""What a probe is asked: the labels of one span of words, or of two."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from bertjax.datasets.items import Item
from bertjax.upgrades import added_to_hash

Span = tuple[int, int]
"""Half-open, in words."""


class Target(NamedTuple):
    spans: tuple[Span, ...]
    labels: tuple[str, ...]

    def hashed(self) -> list[object]:
        """Its part of a data set's fingerprint."""
        return [self.spans, self.labels, *sorted(added_to_hash(self).items())]


def sentence(
    words: Sequence[str], targets: Iterable[Target], place: str, document: tuple[str, ...] = ()
) -> Item:
    """An item whose label is its targets. Those of one document share one `document` object."""
    text = " ".join(words)
    return Item((text,), tuple(targets), place=place, words=tuple(words), document=document)
