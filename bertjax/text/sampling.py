"""Draws a bounded sample of text from every source, in one pass."""

import heapq
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from bertjax.errors import UserError
from bertjax.text.tokenizer import utf8

# This share of the sample is split evenly among the sources. The rest goes by their size.
_RESERVED_SHARE = 0.25
_LEAST_QUOTA = 16
_LONGEST_CHUNK = 2000


@dataclass
class _Reservoir:
    """Chunks under random keys. Those with the lowest keys leave first."""

    heap: list[tuple[float, bytes]] = field(default_factory=list)
    size: int = 0

    def add(self, key: float, chunk: bytes) -> None:
        heapq.heappush(self.heap, (key, chunk))
        self.size += len(chunk)

    def pop(self) -> tuple[float, bytes]:
        key, chunk = heapq.heappop(self.heap)
        self.size -= len(chunk)
        return key, chunk

    def shrink(self, limit: int) -> None:
        while self.size > limit:
            self.pop()


def sample_text(sources: Sequence[Iterable[str]], megabytes: float) -> list[str]:
    """Short stretches from all through every source: all the text, if it fits."""
    budget = int(megabytes * 1e6)
    quota = int(budget * _RESERVED_SHARE / max(len(sources), 1))
    if quota < _LEAST_QUOTA:
        enough = len(sources) * _LEAST_QUOTA / _RESERVED_SHARE / 1e6
        raise UserError(
            f"A sample of {megabytes} MB is too small to draw on {len(sources)} sources. Raise "
            f"tokenizer.sample_megabytes above {enough:g}."
        )
    length = min(max(budget // 500, 32), _LONGEST_CHUNK)
    keys = random.Random(0)
    reserved: list[bytes] = []
    shared, room = _Reservoir(), budget
    for source in sources:
        own = _Reservoir()
        for chunk in _chunks(source, length):
            own.add(keys.random(), utf8(chunk))
            while own.size > quota and len(own.heap) > 1:
                shared.add(*own.pop())
                shared.shrink(room)
        if own.size > quota:
            # Among thousands of sources, one chunk is already more than a fair share.
            key, whole = own.pop()
            fitting = whole[:quota].decode(errors="ignore")
            head = fitting[: _break(fitting, 0, len(fitting))].encode()
            own.add(key, head)
            shared.add(key, whole[len(head) :])
        reserved += [chunk for _, chunk in own.heap]
        room -= own.size
        shared.shrink(room)
    return [chunk.decode() for chunk in (*reserved, *(chunk for _, chunk in shared.heap))]


def _chunks(texts: Iterable[str], length: int) -> Iterator[str]:
    """Cuts long texts and joins short ones, so that a chunk's cost does not depend on layout."""
    pending = ""
    for text in texts:
        if pending and len(pending) + len(text) >= length:
            yield pending
            pending = ""
        start = 0
        while len(text) - start > length:
            end = _break(text, start, start + length)
            yield text[start:end]
            start = end
        pending += ("\n" if pending and text else "") + text[start:]
    if pending:
        yield pending


def _break(text: str, start: int, limit: int) -> int:
    """Where to cut: before the last space, which belongs to the word after it."""
    last = max(text.rfind(" ", start, limit), text.rfind("\n", start, limit))
    return last if last > start else limit
