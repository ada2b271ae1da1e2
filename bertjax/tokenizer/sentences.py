"""Sentence splitting for any script, by rule and in linear time."""

import functools

import regex

_TERMINALS = r"\p{Sentence_Terminal}…\u037e།"
# Keyboards give ; for the Greek question mark, and : for the Armenian and Amharic full stops.
_STAND_IN = r"(?<=\p{Greek});|(?<=\p{Armenian}):|(?<=\p{Ethiopic})(?:::|፡፡)"
# Quotes that open in one language close in another, so those count only before a space.
_CLOSERS = (
    r"(?:[\p{Pe}”’»›]|[\p{Pi}\"'*_]{1,3}(?!\S)|[ \xa0\u202f][\p{Pe}”’»›](?!\w)"
    r"|\[\d{1,3}\](?!\w))*+"
)
_STOP = rf"(?P<stop>[{_TERMINALS}]++|{_STAND_IN})(?P<closers>{_CLOSERS})"
_THAI = r"[\p{Thai}\p{Lao}]"
_LINE = regex.compile(r"\S[^\n]*")
_HAS_THAI = regex.compile(_THAI)
_ENDED = regex.compile(rf"{_STOP}[\s\"']*+$")
_WORD_BEFORE = regex.compile(r"(?r)[\w.]*$")
_NEXT_WORD = regex.compile(r"[\p{Ps}\p{Pi}\p{Pf}\"'„¿¡_*]{0,3}(\w{0,20})")
_DOTTED = regex.compile(r"(?:\p{L}{1,2}\.)+\p{L}{1,2}|[\p{LC}\p{Arabic}]")
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]")
_NUMBERING = regex.compile(r"[\d.]+|[IVX]+")

BRACKETS = {"-LRB-": "(", "-RRB-": ")", "-LSB-": "[", "-RSB-": "]", "-LCB-": "{", "-RCB-": "}"}
"""The Penn Treebank's spellings of brackets."""

_REACH = 150
"""How far from a stop the rules look, in characters."""
_THAI_SENTENCE = 60
"""Thai has no full stop, and spaces end clauses too; shorter runs stay with the next one."""


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_NEVER_LAST = _words(
    "mr mrs ms messrs dr prof rev hon capt lt sgt gov pres mt vs cf viz e.g i.e approx "
    "mme mlle mm sra srta dra dott hr hrn bzw vgl ggf z.b d.h ул им проф डॉ"
)
_SELDOM_LAST = _words(
    "st sr jr inc ltd co corp bros esq dept univ ave blvd al gen col maj sen rep ft "
    "jan feb apr jun jul aug sep sept oct nov dec usw гг др"
)
_BEFORE_NUMBER = _words("no nos nr vol vols pp fig figs eq ch chap sec art op ca mar стр рис")
_OPENERS = _words(
    "The This That These Those There It He She They We You His Her Their In But However "
    "When What If As After Then Yet So"
)
_MONTHS = _words(
    "Januar Februar März April Mai Juni Juli August September Oktober November Dezember Jahrhundert"
)


def sentence_starts(text: str, *, wrapped: bool = True) -> list[int]:
    """The index of each sentence's first character.

    A blank line always ends a sentence. A single newline does unless the text is `wrapped`.
    """
    first = len(text) - len(text.lstrip())
    if first == len(text):
        return []
    starts = [first]
    thai = not text.isascii() and _HAS_THAI.search(text) is not None
    for match in _candidates(wrapped, thai).finditer(text, first):
        if match.end() < len(text) and _ends_here(text, match, starts[-1], wrapped):
            starts.append(match.end())
    return starts


def line_starts(text: str) -> list[int]:
    """The index of each line's first character, for text with one sentence a line."""
    return [match.start() for match in _LINE.finditer(text)]


def ends_with_stop(line: str) -> bool:
    """Whether a line ends with sentence-final punctuation."""
    return _ENDED.search(line.rstrip()[-12:]) is not None


@functools.cache
def _candidates(wrapped: bool, thai: bool) -> regex.Pattern[str]:
    """Matches where a sentence may end, up to where the next would start."""
    line_end = r"(?=\n\s*?\n)" if wrapped else r"(?=\n)"
    if thai:
        return regex.compile(rf"(?:{_STOP}|{line_end}|(?<={_THAI})(?= ++{_THAI}))(?P<gap>\s*+)")
    # The lookahead lets the engine skip to the few characters that can matter.
    return regex.compile(rf"(?=[{_TERMINALS};:፡\n])(?:{_STOP}|{line_end})(?P<gap>\s*+)")


def _ends_here(text: str, match: regex.Match[str], start: int, wrapped: bool) -> bool:
    """Whether a candidate really ends the sentence that began at `start`."""
    stop, closers, gap = match.group("stop", "closers", "gap")
    at, end = match.span()
    if gap.count("\n") > wrapped:
        return True
    if stop is None:
        return at - start >= _THAI_SENTENCE and text[end] not in "ๆฯ"
    if text[end] in ",;:，、":
        return False
    if not stop.isascii() and stop[-1] != "…":
        quoted = closers and text.startswith(("と", "って"), end)
        decimal = stop == "．" and text[at - 1].isdigit() and text[end].isdigit()
        return not (quoted or decimal)
    if not gap:
        return stop[-1] in ".!?" and all(_UNSPACED.match(text[i]) for i in (at - 1, end))
    following = _NEXT_WORD.match(text, end)[1]  # type: ignore[index]
    if following[:1].islower() and not text[max(0, at - _REACH) : end + _REACH].islower():
        return False
    if text[end] == ".":
        return False
    if stop != "." or closers:
        return True
    word = _WORD_BEFORE.search(text, max(start, at - 20), at)[0]  # type: ignore[index]
    return not _is_abbreviation(word, following, opens=at - len(word) == start)


def _is_abbreviation(word: str, following: str, opens: bool) -> bool:
    """Whether the full stop after `word` leaves the sentence open."""
    lower = word.lower()
    if lower in _NEVER_LAST:
        return True
    if _NUMBERING.fullmatch(word) and (opens or (len(word) <= 2 and following in _MONTHS)):
        return True
    if lower in _SELDOM_LAST or (word != "I" and _DOTTED.fullmatch(word)):
        return following not in _OPENERS
    return lower in _BEFORE_NUMBER and following[:1].isdigit()
