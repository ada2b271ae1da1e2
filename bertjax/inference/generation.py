"""The host's side of generation: batches that rows join and leave, and the sliding window."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from jax import Array

from bertjax.batching.order import fold
from bertjax.config import Sampling
from bertjax.errors import UserError
from bertjax.inference.continuation import Continuation, Generation
from bertjax.inference.decoding import MOST_STEPS, Controls, Decoder, Rows
from bertjax.inference.inputs import Input, Tokenized, common_start, tokenized
from bertjax.inference.sampling import new_tokens
from bertjax.models.cache import Cache
from bertjax.sharding.hosts import fetch
from bertjax.sharding.mesh import row_shards
from bertjax.tokenizer.prompts import split_prompt
from bertjax.tokenizer.tokenizer import Encoding

WORTH_SHARING = 64
"""The shortest prefix, common to a batch's prompts, that is computed only once."""
# About what each costs, in steps of the whole batch: letting rows join, which copies the cache, and
# compiling the loop for fewer rows.
_JOINING_STEPS = 4
_NARROWING_STEPS = 64


def generate(
    decoder: Decoder, prompts: Iterable[Input], sampling: Sampling
) -> Iterator[Generation]:
    """Yields each sample of each prompt, in order."""
    return decoded(decoder, continuations(decoder, prompts, sampling), sampling)


def decoded(
    decoder: Decoder, rows: Iterable[Continuation], sampling: Sampling
) -> Iterator[Generation]:
    """Runs the rows to their ends, and yields their results in order."""
    network = decoder.network
    size = sampling.batch_size or (
        16 if network.platform == "cpu" else 64 * row_shards(network.mesh)
    )
    look = _steps_between_looks(decoder)
    if not sampling.stop:  # The host then looks only for places that have come free.
        look = MOST_STEPS if size == 1 else 8 * look
    started: collections.deque[Continuation] = collections.deque()

    def waiting() -> Iterator[Continuation]:
        for row in rows:
            started.append(row)
            yield row

    for _ in advance(decoder, waiting(), size, sampling, look):
        while started and started[0].finish:
            yield started.popleft().result()


def stream(decoder: Decoder, prompt: Input, sampling: Sampling) -> Iterator[str]:
    """Yields the text of one continuation as it is generated."""
    if sampling.samples != 1:
        raise UserError("A stream is one sample. Use generate for several.")
    [row] = continuations(decoder, [prompt], sampling)
    for _ in advance(decoder, iter([row]), 1, sampling, _steps_between_looks(decoder)):
        if text := row.take():
            yield text


def continuations(
    decoder: Decoder, prompts: Iterable[Input], sampling: Sampling
) -> Iterator[Continuation]:
    """Yields a row for each sample of each prompt."""
    for item in tokenized_prompts(decoder, prompts):
        yield from samples_of(decoder, item, sampling)


def tokenized_prompts(decoder: Decoder, prompts: Iterable[Input]) -> Iterator[Tokenized]:
    """Tokenizes each prompt without its last space, as fine-tuning does."""

    def encode(texts: list[str]) -> list[Encoding]:
        return decoder.network.tokenizer.encode_batch(split_prompt(text, "")[0] for text in texts)

    return tokenized(decoder.network, prompts, encode)


def samples_of(decoder: Decoder, item: Tokenized, sampling: Sampling) -> list[Continuation]:
    """Gives each sample a random key of its own, so that no sample depends on its batch."""
    network, context = decoder.network, decoder.network.config.max_positions
    number, ids, space = item.number, item.encoding.ids, ""
    if not item.from_ids:
        ids, space = [*network.frame.before, *ids], split_prompt(item.text, "")[1]
    if not (ids := ids or list(decoder.start)):
        raise UserError(f"Prompt {number} is empty, and {network.name} has no end-of-text.")
    most = new_tokens(sampling, decoder.own, number, len(ids), context)
    if len(ids) + most > context and not sampling.window:
        fewer = f"--max-new-tokens {context - len(ids)}, or " * (len(ids) < context)
        raise UserError(
            f"Prompt {number} has {len(ids):,} tokens, and with {most:,} new ones that is past "
            f"the model's context of {context:,}. Give {fewer}--window to let it slide."
        )
    return [
        Continuation(network.tokenizer, item.text, ids, sampling.stop, most, decoder.ends, space, k)
        for k in fold(sampling.seed, 0, number, np.arange(sampling.samples)).tolist()
    ]


def advance(
    decoder: Decoder, waiting: Iterator[Continuation], size: int, sampling: Sampling, look: int
) -> Iterator[None]:
    """Runs all the rows to their ends, `size` at a time. Yields after `look` new tokens at most.

    Finished rows leave the batch, and waiting ones take their places, once the steps that they have
    idled would have paid for that.
    """
    network, controls = decoder.network, Controls.of(sampling)
    # Rows join in multiples of this number, which bounds the shapes that are compiled.
    share = network.row_bucket(-(-size // 4))
    while rows := list(itertools.islice(waiting, size)):
        batch = Batch(decoder, rows, controls, sampling.cache)
        more = len(rows) == size
        while live := sum(not row.finish for row in batch.rows):
            free = (size - live) // share * share
            if more and free and batch.idle >= _JOINING_STEPS * size + batch.shared:
                joining = list(itertools.islice(waiting, free))
                more = len(joining) == free
                if joining:
                    batch.regroup(joining, batch.width, network.row_bucket(free))
            elif not more and batch.gains_by_narrowing(live):
                batch.regroup([], network.row_bucket(live), 0)
            batch.step(look)
            yield
        yield


class Batch:
    """The rows that are decoded together, with their cache and the loop's state."""

    def __init__(
        self, decoder: Decoder, rows: list[Continuation], controls: Controls, cached: bool
    ) -> None:
        self.rows, self.width = rows, decoder.network.row_bucket(len(rows))
        self.idle = 0
        """The steps that finished rows have taken since rows last left, summed."""
        self.shared = 0
        """The prefix that the last prefill computed only once, and that each one repeats."""
        self._decoder, self._controls, self._cached = decoder, controls, cached
        self._context = decoder.network.config.max_positions
        self._cache: Cache | None = None
        self._state: Rows | None = None
        self._filled = 0

    def gains_by_narrowing(self, live: int) -> bool:
        """Only on a CPU does a step of fewer rows save enough to repay its compiling."""
        network = self._decoder.network
        is_narrower = network.platform == "cpu" and network.row_bucket(live) < self.width
        return is_narrower and self.idle >= _NARROWING_STEPS * self.width

    def regroup(self, joining: list[Continuation], width: int, joining_width: int) -> None:
        """Drops the finished rows and adds `joining`. The others keep their keys and values."""
        kept = [at for at, row in enumerate(self.rows) if not row.finish]
        joining = [row for row in joining if not row.finish]
        self.rows = [self.rows[at] for at in kept] + joining
        self.width, self.idle, self._state = width, 0, None
        if self._cache is None:
            return
        parts: list[tuple[Cache, Sequence[int]]] = [(self._cache, kept)]
        if joining:
            parts.append((self._prefill(joining, joining_width, 1), range(len(joining))))
        self._filled = max(map(len, self._contexts(self.rows, width))) - 1
        capacity = self._decoder.capacity(self._filled, self._remaining())
        self._cache = self._decoder.regrouped(parts, width, capacity)

    def step(self, most: int) -> None:
        """Adds up to `most` tokens to each unfinished row."""
        decoder, contexts = self._decoder, self._contexts(self.rows, self.width)
        state = self._state or self._first_state(contexts)
        if not self._cached:
            self._deliver(decoder.uncached(contexts, state, self._controls), 1)
            return
        if self._cache is None:
            self._cache = self._prefill(self.rows, self.width, self._remaining())
            self._filled = max(map(len, contexts)) - 1
        cache, room = decoder.with_room(self._cache, self._filled)
        steps = min(most, room, self._remaining())
        self._cache, state, new_RN = decoder.decode(cache, state, self._controls, steps)
        self._deliver(new_RN, steps)
        self._state = state._replace(done_R=decoder.network.put(self._done()))
        self._filled += steps
        if self._filled == self._context:  # Some row's window may have to move.
            self._cache = self._state = None

    def _remaining(self) -> int:
        return max(row.remaining for row in self.rows)

    def _done(self) -> np.ndarray:
        done = [row.finish is not None for row in self.rows]
        return np.array(done + [True] * (self.width - len(done)))

    def _contexts(self, rows: list[Continuation], width: int) -> list[list[int]]:
        """Returns what the model sees of each row, with a stand-in for a finished or spare one."""
        texts = _texts(rows, width)
        return [text[_window_start(len(text), self._context) :] for text in texts]

    def _first_state(self, contexts: list[list[int]]) -> Rows:
        rows, spare = self.rows, self.width - len(self.rows)
        keys = np.array([divmod(row.key, 2**32) for row in rows] + [(0, 0)] * spare, np.uint32)
        made = np.array([row.made for row in rows] + [0] * spare, np.int32)
        spaced = [at for at, row in enumerate(rows) if row.space]
        texts = _texts(rows, self.width)
        return self._decoder.rows(texts, contexts, made, self._done(), spaced, keys)

    def _prefill(self, rows: list[Continuation], width: int, steps: int) -> Cache:
        contexts = self._contexts(rows, width)
        live = [text[:-1] for text, row in zip(contexts, rows, strict=False) if not row.finish]
        shared = common_start(live) if len(live) > self._decoder.network.row_bucket(1) else 0
        self.shared = shared if shared >= WORTH_SHARING else 0
        return self._decoder.prefill(contexts, steps, self.shared)

    def _deliver(self, new_RN: Array, steps: int) -> None:
        for row, tokens in zip(self.rows, fetch(new_RN), strict=False):
            before = row.made
            for token in tokens[tokens >= 0].tolist():
                row.add(token)
            self.idle += steps - (row.made - before)


def _texts(rows: list[Continuation], width: int) -> list[list[int]]:
    return [[0] if row.finish else row.ids for row in rows] + [[0]] * (width - len(rows))


def _window_start(length: int, context: int) -> int:
    """Returns where the sliding window starts. A full window drops its oldest quarter at once:
    positions are absolute, so every move needs a new prefill."""
    stride = max(1, context // 4)
    return -(-max(0, length - context) // stride) * stride


def _steps_between_looks(decoder: Decoder) -> int:
    """Returns how many tokens the device decodes at a time, when the host has to see the text."""
    return 1 if decoder.network.platform == "cpu" else 8
