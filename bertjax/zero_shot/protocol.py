"""What there is to say about a zero-shot protocol. The table of them is in table.py."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from bertjax.config import EvaluateConfig
from bertjax.datasets.items import Item
from bertjax.datasets.named.benchmark import Part, Split
from bertjax.errors import UserError
from bertjax.inference.model import Model, load
from bertjax.zero_shot.detokenizers import DETOKENIZERS

Report = dict[str, Any]


@dataclass(frozen=True)
class Protocol:
    read: Callable[[Path, Split, str | None], list[Item]]
    """Takes a file, the split and an encoding."""
    score: Callable[["Trial", Sequence[Item]], Report]
    splits: Mapping[Split, Part]
    """The paper's comes first."""
    unit: str
    """What an item is."""
    takes: tuple[str, ...] = ()
    """The settings that it has besides those of every protocol."""
    variants: tuple[str, ...] = ()
    """The usual one comes first."""
    detokenizer: str = "none"
    running_text: bool = False
    """Whether the items are one text, so that a part of them is its start."""
    own_items: tuple[Item, ...] = ()
    """What stands in if no data is given."""


@dataclass(frozen=True)
class Trial:
    """A protocol with a user's settings. The model is loaded only if it is needed."""

    protocol: Protocol
    config: EvaluateConfig

    @cached_property
    def model(self) -> Model:
        config = self.config
        model = load(config.model, **config.placement)
        if model.config.direction != "left":
            raise UserError(
                f"{config.task} needs a left-to-right model, and {config.model} is none."
            )
        return model

    @cached_property
    def length(self) -> int:
        """Tokens that the model reads at once."""
        most = self.model.config.max_positions
        if (self.config.length or most) > most:
            raise UserError(
                f"--length is {self.config.length}, and the model reads {most} at most."
            )
        return self.config.length or most

    @property
    def variant(self) -> str:
        return self.config.variant or next(iter(self.protocol.variants), "")

    def detokenizer(self, usual: bool = True) -> tuple[str, Callable[[str], str]]:
        """Its name and itself. `usual` holds unless the user says otherwise."""
        wanted = usual if self.config.detokenize is None else self.config.detokenize
        name = self.protocol.detokenizer if wanted else "none"
        return name, DETOKENIZERS[name]

    def encode(self, text: str) -> list[int]:
        return self.model.tokenizer.encode(text).ids

    @property
    def opening(self) -> list[int]:
        """End-of-text, if the model has one, to stand before a text's first token."""
        end = self.model.tokenizer.separator
        return [] if end is None else [end]
