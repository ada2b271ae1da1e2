"""Follows each source of a mixture, and each entry of --eval-data: its epochs and its examples."""

import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bertjax.batching.corpus import Corpus, join
from bertjax.batching.examples import Examples, SpanExamples
from bertjax.batching.order import Order
from bertjax.checkpoints.records import Branch
from bertjax.config import PretrainConfig
from bertjax.errors import UserError, first_line, some_of
from bertjax.pretrain.branch_data import fingerprints
from bertjax.pretrain.data import RunData
from bertjax.pretrain.naming import short_names
from bertjax.pretrain.streams import source_names

log = logging.getLogger(__name__)

LEAST_EXAMPLES = 256
"""However many parts share --evaluation.examples, each is scored on this many if it has them."""
FEW_TOKENS = 1000


def logged_names(config: PretrainConfig, data: RunData, branch: Branch | None) -> list[str]:
    """Returns the name of each source. A branch's source keeps the name of its held-out part."""
    if not branch:
        return short_names(config.data) if len(data.train) > 1 else []
    if len(branch.sources) == 1:
        return []
    parts = {} if config.eval_data else {k: fingerprints(x) for k, x in data.parts.items()}
    names = short_names([source["entries"][0] for source in branch.sources], taken=parts)
    for number, source in enumerate(branch.sources):
        if same := next((name for name in parts if parts[name] == source["stores"]), None):
            names[number] = same
            del parts[same]
    return names


@dataclass(frozen=True)
class Epochs:
    """Counts each source's epochs by a step of one phase."""

    names: Sequence[str]
    before: np.ndarray
    """The epochs before the phase's first step."""
    sizes: Sequence[int]
    order: Order
    first_step: int
    batch_size: int

    def at(self, step: int) -> np.ndarray:
        drawn = self.order.draws_within((step - self.first_step) * self.batch_size)
        return self.before + drawn / np.array(self.sizes)

    def __call__(self, step: int) -> dict[str, float]:
        pairs = zip(self.names, self.at(step).tolist(), strict=True)
        return {f"epochs/{name}": epochs for name, epochs in pairs}


def inherited_epochs(
    branch: Branch | None, corpora: Sequence[Corpus], examples_of: Callable[[Corpus, int], Examples]
) -> np.ndarray:
    """Returns the epochs for which a branch's ancestors read each of its sources."""
    epochs = np.zeros(len(corpora))
    for number, name in enumerate(source_names(corpora)):
        for stream in branch.streams if branch else ():
            if name in stream.places and (drawn := stream.places[name][1]) > 0:
                epochs[number] += drawn / len(examples_of(corpora[number], stream.length))
    return epochs


def part_examples(
    parts: Mapping[str, Corpus], examples_of: Callable[[Corpus], Examples]
) -> dict[str, tuple[Examples, int]]:
    """Returns examples for each part that suits the objective, and how many of them, from the
    first, are the part's own."""
    found: dict[str, tuple[Examples, int]] = {}
    for name, part in parts.items():
        try:
            found[name] = (examples := examples_of(part)), len(examples)
            continue
        except UserError as error:
            cause = first_line(error)
        # One document alone has no random next sentences, so the other parts lend theirs.
        with contextlib.suppress(UserError):
            examples = examples_of(join([part, *(x for x in parts.values() if x is not part)]))
            if isinstance(examples, SpanExamples):
                starts = examples.spans(np.zeros(1, np.uint64), 0)[:, 0]
                found[name] = examples, int(np.searchsorted(starts, len(part)))
        if name not in found:
            log.warning(f"{name} gets no held-out loss of its own. {cause}")
    return found


def part_limit(config: PretrainConfig, parts: int) -> int:
    """Returns the most examples of each part. A share of the overall sample would leave a small
    part with none, so each has a sample of its own."""
    examples = config.evaluation.examples
    return max(examples // parts, min(examples, LEAST_EXAMPLES))


def announce(config: PretrainConfig, parts: Mapping[str, Corpus], sources: Sequence[str]) -> None:
    """Says which sources have too little held-out text for a loss of their own, or none."""
    if few := [f"{name} ({len(x):,})" for name, x in parts.items() if len(x) < FEW_TOKENS]:
        log.warning(
            f"Few tokens are evaluated of {some_of(few)}, so a small change in that loss says "
            "little. Give more of that text."
        )
    lacking = [name for name in sources if name not in parts]
    if parts and lacking and not config.eval_data:
        log.info(f"Nothing of {some_of(lacking)} is held out, so only its epochs are logged.")
