"""Continues the prompts of a table's rows. A row that cannot be continued keeps its place."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator

from bertjax.config import Sampling
from bertjax.errors import UserError
from bertjax.inference import generation
from bertjax.inference.continuation import Continuation, Generation
from bertjax.inference.decoding import Decoder
from bertjax.inference.inputs import Tokenized
from bertjax.io.templates import Template
from bertjax.labelled.inputs import InputRow
from bertjax.labelled.outputs import ROWS_TOGETHER
from bertjax.tasks.lm import token_in_cells
from bertjax.tokenizer.compact import bounded_groups

_TOKENS_TOGETHER = 2**21
"""About the most that is held in memory at once."""


def complete(
    decoder: Decoder,
    rows: Iterable[InputRow],
    sampling: Sampling,
    template: Template | None = None,
    usual: int | None = None,
) -> Iterator[tuple[InputRow, list[Generation]]]:
    """Yields each row with its samples, or with its problem and none.

    A row's draws depend on its place, and not on which other rows are bad. `template` is the one
    that made the prompts. `usual` is the most new tokens, within the context, if `sampling` leaves
    that open.
    """
    network = decoder.network

    def start(row: InputRow, prompt: Tokenized) -> tuple[InputRow, list[Continuation]]:
        if row.item is None:
            return row, []
        own = sampling
        if usual and sampling.max_new_tokens is None:
            length = len(network.frame.before) + len(prompt.encoding.ids)
            room = max(1, network.config.max_positions - length)
            own = dataclasses.replace(sampling, max_new_tokens=min(usual, room))
        if not (problem := token_in_cells(network.tokenizer, template, prompt.text)):
            try:
                return row, generation.samples_of(decoder, prompt, own)
            except UserError as error:
                problem = str(error).removeprefix(f"Prompt {prompt.number} ")
        return row._replace(problem=f"{row.item.place}, {problem}"), []

    def size(started: tuple[InputRow, list[Continuation]]) -> int:
        row, samples = started
        characters = sum(len(str(cell)) for cell in row.values.values())
        least = _TOKENS_TOGETHER // ROWS_TOGETHER
        return characters + (sum(max(len(each.ids), least) for each in samples) or least)

    rows, ahead = itertools.tee(rows)
    texts = (row.item.texts[0] if row.item else "" for row in ahead)
    pairs = zip(rows, generation.tokenized_prompts(decoder, texts), strict=True)
    for group in bounded_groups(itertools.starmap(start, pairs), size, _TOKENS_TOGETHER):
        waiting = (each for _, samples in group for each in samples)
        made = generation.decoded(decoder, waiting, sampling)
        for row, samples in group:
            yield row, list(itertools.islice(made, len(samples)))
