"""What a tokenizer makes of a text, and how its pieces relate to the text's words."""

from collections.abc import Sequence
from dataclasses import dataclass

import regex

SPACE_MARKER = "▁"

_UNSPACED = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
)
_MARKS = regex.compile(r"\p{M}*")


@dataclass(frozen=True)
class Encoding:
    """One entry for each piece, in each list."""

    ids: list[int]
    offsets: list[tuple[int, int]]
    """Half-open spans in code points of the original text. Parts of a character share its span."""
    word_starts: list[bool]


def with_marks(text: str, end: int) -> int:
    """Moves a span's end past combining marks, which accent stripping leaves out of offsets."""
    marks = _MARKS.match(text, end)
    return marks.end() if marks else end


def trimmed(text: str, start: int, end: int) -> tuple[int, int]:
    """A span of pieces as a reader would mark it: with its accents, and without outer spaces."""
    span = text[start : with_marks(text, end)]
    start += len(span) - len(span.lstrip())
    return start, start + len(span.strip())


def marked_word_starts(
    text: str, pieces: Sequence[str], offsets: Sequence[tuple[int, int]]
) -> list[bool]:
    """Word starts for SentencePiece, which has no word index.

    A word starts at white space. In a script without spaces every piece is a word, or else
    whole-word masking would hide whole sentences.
    """
    starts = []
    previous, reached = "", 0
    for piece, (start, end) in zip(pieces, offsets, strict=True):
        if not previous or piece.startswith(SPACE_MARKER):
            starts.append(True)
        elif previous.endswith(SPACE_MARKER) or start < reached:
            starts.append(False)
        else:
            around = text[max(start - 1, 0) : start + 1]
            spaced = around[:1].isspace() or around[1:].isspace()
            starts.append(
                spaced or (bool(_UNSPACED.search(around)) and with_marks(text, start) == start)
            )
        previous, reached = piece, end
    return starts
