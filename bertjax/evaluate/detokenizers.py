"""Undoes the spacing of tokenized data sets, so that a model reads text like its training text.

The GPT-2 paper does not give its rules, and these are not strictly invertible.
"""

import re
from collections.abc import Callable

from bertjax.tokenizer.sentences import BRACKETS

# The order and the oddities are those of Megatron-LM and lm-evaluation-harness, since published
# figures depend on them. Brackets and quotes are tightened between the two tables.
_WIKITEXT_FIRST = {
    "s '": "s'",
    **{f" @{sign}@ ": sign for sign in "-,."},
    **{f" {sign} ": f"{sign} " for sign in ":;.!?,"},
}
_WIKITEXT_LAST = {
    **{" ".join("=" * level): "=" * level for level in (4, 3, 2)},
    " ° ": "°",
    " \n": "\n",
    "\n ": "\n",
    " N ": " 1 ",
    " 's": "'s",
}
_TREEBANK = {
    r"(?m)^ +| +$": "",
    r'" ([^"\n]*) "': r'"\1"',
    r"`` ?| ?''": '"',
    r"` ?": "'",
    r"(?i) (n't|'(?:s|d|m|ll|re|ve)?)(?!\w)": r"\1",
    r" ([.,;:!?%)\]}])(?!\w)": r"\1",
    r"([(\[{$£#]) ": r"\1",
}


def wikitext(text: str) -> str:
    text = _replaced(text, _WIKITEXT_FIRST)
    for left, right in (map(re.escape, pair) for pair in ("()", "[]", "{}", '""', "''")):
        text = re.sub(f"({left})([^{right}]*)({right})", lambda m: m[1] + m[2].strip() + m[3], text)
    return _replaced(text, _WIKITEXT_LAST)


def treebank(text: str) -> str:
    text = _replaced(text, BRACKETS)
    for pattern, replacement in _TREEBANK.items():
        text = re.sub(pattern, replacement, text)
    return text


def ptb(text: str) -> str:
    """Mikolov's Penn Treebank has N in place of every number."""
    return treebank(re.sub(r"(?<!\S)N(?!\S)", "1", text))


def _replaced(text: str, table: dict[str, str]) -> str:
    for old, new in table.items():
        text = text.replace(old, new)
    return text


DETOKENIZERS: dict[str, Callable[[str], str]] = {
    "none": str,
    "wikitext": wikitext,
    "treebank": treebank,
    "ptb": ptb,
}
