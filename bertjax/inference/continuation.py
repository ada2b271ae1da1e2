"""One row of generation on the host: its tokens as text, and what ends it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from bertjax.tokenizer.tokenizer import Tokenizer

Finish = Literal["end", "stop", "length"]


@dataclass(frozen=True)
class Generation:
    """One continuation of a prompt."""

    prompt: str
    """The prompt, decoded if it was given as ids."""
    text: str
    """What follows the prompt, without the token or the stop string that ended it."""
    ids: list[int]
    """The new tokens, with those that ended the text. A prompt's last space is in the first."""
    finish: Finish | Literal["error"]
    """Whether an end token, a stop string or max_new_tokens ended it."""
    error: str | None = None
    """Why a row of a file has no continuation."""


class Continuation:
    """Decodes a row's new tokens to text as they come, and detects when the row has ended."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: str,
        ids: Sequence[int],
        stops: Sequence[str],
        most: int,
        ends: Sequence[int],
        space: str = "",
        key: int = 0,
    ) -> None:
        self.key = key
        """The seed of the row's own random numbers."""
        self.space = space
        """The prompt's last space, which `ids` lack, until a new token has supplied it."""
        self.ids = list(ids)
        """The prompt's tokens and the new ones."""
        self.finish: Finish | None = None if most else "length"
        self._tokenizer, self._prompt, self._stops, self._ends = tokenizer, prompt, stops, ends
        self._first, self._limit = len(ids), len(ids) + most
        self._text, self._shown = "", 0
        # Tokens are decoded after those before them, which decide their spacing.
        self._context, self._decoded = len(ids) - 1, len(ids)

    @property
    def made(self) -> int:
        return len(self.ids) - self._first

    @property
    def remaining(self) -> int:
        return 0 if self.finish else self._limit - len(self.ids)

    def add(self, token: int) -> None:
        if self.finish:
            return
        if token in self._ends:
            self._decode(flush=True)
            self.ids.append(token)
            self.finish = self.finish or "end"
            return
        self.ids.append(token)
        full = len(self.ids) == self._limit
        self._decode(flush=full)
        self.finish = self.finish or ("length" if full else None)

    def take(self) -> str:
        """Returns the text since the last call, less any ending that may become a stop string."""
        end = len(self._text)
        if not self.finish:
            starts = (stop[:size] for stop in self._stops for size in range(1, len(stop)))
            end -= max((len(start) for start in starts if self._text.endswith(start)), default=0)
        new, self._shown = self._text[self._shown : end], max(end, self._shown)
        return new

    def result(self) -> Generation:
        assert self.finish
        return Generation(self._prompt, self._text, self.ids[self._first :], self.finish)

    def _decode(self, flush: bool) -> None:
        before = self._tokenizer.decode(self.ids[self._context : self._decoded])
        after = self._tokenizer.decode(self.ids[self._context :])
        if after.endswith("\ufffd") and not flush:
            return  # The rest of the character may be in the next token.
        searched = len(self._text)
        self._text += after[len(before) :].removeprefix(self.space)
        self.space = ""
        self._context, self._decoded = self._decoded, len(self.ids)
        found = [self._text.find(stop, max(0, searched - len(stop))) for stop in self._stops]
        if cuts := [at for at in found if at >= 0]:
            self._text, self.finish = self._text[: min(cuts)], "stop"
