"""Streaming sources into shards, with a journal that lets a killed build go on.

Where batches and shards end depends on the text alone, never on workers or interruptions.
"""

import collections
import contextlib
import functools
import io
import itertools
import logging
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from bertjax.errors import LaterFormatError, UnreadableError, UserError
from bertjax.io import files
from bertjax.io.sources import Source
from bertjax.prepare import documents as readers
from bertjax.prepare import formats, spans, store
from bertjax.prepare.documents import Stretch
from bertjax.prepare.formats import Layout, is_wrapped
from bertjax.prepare.spans import Lexicon, Spans, over_tokens
from bertjax.prepare.store import Passage
from bertjax.terminal import show_progress
from bertjax.tokenizer.sentences import line_starts, sentence_starts
from bertjax.tokenizer.tokenizer import Encoding, Tokenizer

# MERGED: From stretches of text to passages of tokens: the work that is spread over processes.

# A symbol that no piece joins to what follows.
_BARRIER = "\u241e"


class Passages(NamedTuple):
    """Passages laid end to end, which is cheap to send and to save."""

    tokens: np.ndarray
    sentence_flags: np.ndarray
    word_flags: np.ndarray
    span_marks: np.ndarray
    """A column for each kind of span."""
    ends: np.ndarray
    continues: np.ndarray

    def unpack(self) -> Iterator[Passage]:
        start, kinds = 0, np.flatnonzero(self.span_marks.any(axis=0))
        for end, continues in zip(self.ends.tolist(), self.continues.tolist(), strict=True):
            part, start = slice(start, end), end
            (sentences,) = self.sentence_flags[part].nonzero()
            found = {spans.KINDS[k]: spans.as_rows(self.span_marks[part, k]) for k in kinds}
            yield Passage(self.tokens[part], sentences, self.word_flags[part], found, continues)


def tokenize(
    tokenizer: Tokenizer, lexicons: Mapping[str, Lexicon], stretches: Sequence[Stretch]
) -> Passages:
    columns = zip(*(_columns(tokenizer, stretch) for stretch in stretches), strict=True)
    tokens, sentence_flags, word_flags, annotated = columns
    marks = [_marks(lexicons, *each) for each in zip(tokens, word_flags, annotated, strict=True)]
    return Passages(
        np.concatenate(tokens),
        np.concatenate(sentence_flags),
        np.concatenate(word_flags),
        np.concatenate(marks),
        np.cumsum([len(ids) for ids in tokens]),
        np.array([stretch.continues for stretch in stretches]),
    )


def _marks(
    lexicons: Mapping[str, Lexicon], ids: np.ndarray, word_flags: np.ndarray, annotated: Spans
) -> np.ndarray:
    marks = np.zeros((len(ids), len(spans.KINDS)), np.int8)
    for column, kind in enumerate(spans.KINDS):
        found = [annotated[kind]] if kind in annotated else []
        found += [lexicons[kind].find(ids, word_flags)] if kind in lexicons else []
        if found:
            marks[:, column] = spans.as_marks(np.concatenate(found), len(ids))
    return marks


def _columns(
    tokenizer: Tokenizer, stretch: Stretch
) -> tuple[np.ndarray, np.ndarray, np.ndarray, Spans]:
    """Ids, the flags of sentences and of words, and the annotated spans over tokens."""
    if not isinstance(stretch.content, str):
        ids = stretch.content.astype(np.int32)
        word_flags = formats.word_starts(tokenizer, ids)
        word_flags[0] |= not stretch.continues
        return ids, np.zeros(len(ids), bool), word_flags, {}
    # The text before is encoded again and dropped, so this start is not taken for a document's.
    text, skip = stretch.before + stretch.content, len(stretch.before)
    encoding, offsets = _encode(tokenizer, stretch.before, stretch.content)
    if stretch.format == "sentences":
        starts = line_starts(text)
    else:
        starts = sentence_starts(text, wrapped=stretch.format != "wiki" and is_wrapped(text))
    # A sentence starts at the token that holds its first character.
    flags = np.zeros(len(offsets) + 1, bool)
    own = [start for start in starts[stretch.continues :] if start >= skip]
    flags[np.searchsorted(offsets[:, 1], own, "right")] = True
    kept = slice(np.searchsorted(offsets[:, 0], skip), len(offsets))
    ids = np.asarray(encoding.ids, np.int32)
    annotated = {
        kind: over_tokens(rows + skip, offsets[kept]) for kind, rows in stretch.spans.items()
    }
    return ids[kept], flags[kept], np.asarray(encoding.word_starts, bool)[kept], annotated


def _encode(tokenizer: Tokenizer, before: str, content: str) -> tuple[Encoding, np.ndarray]:
    """With offsets in before + content. No token lies in both, or its end would be dropped."""
    skip = len(before)
    # With nothing before it, the content may gain a space.
    for context in (before, _BARRIER, ""):
        encoding = tokenizer.encode(context + content)
        offsets = np.fromiter(itertools.chain.from_iterable(encoding.offsets), int).reshape(-1, 2)
        offsets += skip - len(context)
        if not np.any((offsets[:, 0] < skip) & (offsets[:, 1] > skip)):
            break
    return encoding, offsets


# MERGED: An ordered, lazy map over worker processes.  `multiprocessing` either forks, which is
# MERGED: unsafe once JAX has threads, or runs the user's script again in each worker. These
# MERGED: workers are fresh interpreters that end when their pipe closes.

Job = TypeVar("Job")
Result = TypeVar("Result")

# The parent's import path comes first, since it may have been changed after start-up.
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def parallel_map(
    function: Callable[[Job], Result], jobs: Iterable[Job], workers: int
) -> Generator[Result, None, None]:
    """Like `map`, with at most two jobs in hand for each worker. One worker is this process."""
    if workers == 1:
        yield from map(function, jobs)
        return
    pickled, local = pickle.dumps(function), threading.local()
    processes: list[subprocess.Popen[bytes]] = []

    def call(job: Job) -> Result:
        message = pickle.dumps(job)
        if not hasattr(local, "process"):
            local.process, message = _start(), pickled + message
            processes.append(local.process)
        return _exchange(local.process, message)

    pool = ThreadPoolExecutor(workers)
    pending: collections.deque[Future[Result]] = collections.deque()
    try:
        for job in jobs:
            pending.append(pool.submit(call, job))
            if len(pending) >= 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        for process in processes:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()


def _start() -> subprocess.Popen[bytes]:
    single_threaded = {"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.Popen(
        [sys.executable, "-c", _START, *map(str, sys.path)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | single_threaded,
        start_new_session=True,  # Ctrl-C is the parent's to handle.
    )


def _exchange(process: subprocess.Popen[bytes], message: bytes) -> Any:
    assert process.stdin and process.stdout
    try:
        process.stdin.write(message)
        process.stdin.flush()
        result = pickle.load(process.stdout)
    except (OSError, EOFError, pickle.UnpicklingError):
        raise UserError(
            f"A worker process ended with status {process.wait()}. If memory ran out, lower "
            "--corpus.workers. The same command goes on from where this one stopped."
        ) from None
    if isinstance(result, Exception):
        raise result
    return result


def serve() -> None:
    """A worker's life: read the function, then answer jobs until the parent is gone."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A stray print must not land among the answers.
    with contextlib.suppress(EOFError, BrokenPipeError, pickle.UnpicklingError), answers:
        function = pickle.load(sys.stdin.buffer)
        while True:
            job = pickle.load(sys.stdin.buffer)
            try:
                result = function(job)
            except Exception as error:
                result = error
            pickle.dump(result, answers)
            answers.flush()


logger = logging.getLogger(__name__)

JOURNAL = "journal.json"
SHARD_SIZE = 2**25
"""A shard ends with the document that takes it past this many characters (or ids)."""
BATCH_SIZE = 2**17


class Place(NamedTuple):
    """A place in the corpus: the next stretch to read, and how many documents came before."""

    source: int = 0
    stretch: int = 0
    documents: int = 0


@dataclass(frozen=True)
class _Batch:
    stretches: list[readers.Stretch]
    shard: int
    end: Place
    saved_as: str | None
    """Set where one long document holds a shard open, so that a kill does not lose that work."""


def shard_folder(folder: Path, index: int) -> Path:
    return folder / "shards" / f"{index:05d}"


def journal_ends(folder: Path, key: str) -> list[Place] | None:
    """Where the journal says that each shard ends, or None if it is not of work with this key."""
    if not files.is_record(folder / JOURNAL, "journal"):
        return None
    journal = files.read_record(folder / JOURNAL, "journal", 1)
    return [Place(*end) for end in journal["ends"]] if journal["key"] == key else None


def finished_shards(folder: Path, key: str) -> list[Place] | None:
    """Where each finished shard ends, or None if the folder holds no work with this key."""
    if (ends := journal_ends(folder, key)) is None:
        return None
    whole = (_is_whole(shard_folder(folder, index)) for index in range(len(ends)))
    return ends[: sum(itertools.takewhile(bool, whole))]


def _is_whole(shard: Path) -> bool:
    """One in a bucket is checked when it is fetched."""
    if files.is_remote(shard) or not shard.exists():
        return shard.exists()
    try:
        store.check_shard(shard, store.read_shard(shard))
    except (LaterFormatError, UnreadableError):
        raise
    except UserError:
        logger.warning("%s is damaged, and is built again with those after it.", shard)
        return False
    return True


def start_afresh(folder: Path, key: str) -> None:
    (folder / JOURNAL).unlink(missing_ok=True)
    files.remove_folder(folder / "shards")
    _write_journal(folder, key, [])


def build_shards(
    folder: Path,
    key: str,
    corpus: Sequence[tuple[Source, Layout]],
    tokenizer: Tokenizer,
    lexicons: Mapping[str, Lexicon],
    finished: Sequence[Place],
    worker_count: int,
) -> list[Place]:
    """Writes the shards that follow the finished ones, and returns where every shard ends."""
    ends = list(finished)
    reached = ends[-1] if ends else Place()

    def unpack(results: Iterator[tuple[int, Place, Passages]]) -> Iterator[store.Passage]:
        nonlocal reached
        for _, end, result in results:
            reached = end
            yield from result.unpack()

    with show_progress("Tokenizing", sum(source.size for source, _ in corpus)) as progress:
        stretches = _stretches(corpus, tokenizer, reached, progress)
        batches = _batches(stretches, folder, len(ends), len(corpus))
        results = parallel_map(functools.partial(_work, tokenizer, lexicons), batches, worker_count)
        with contextlib.closing(results):
            for index, group in itertools.groupby(results, key=lambda result: result[0]):
                store.write_shard(
                    shard_folder(folder, index),
                    unpack(group),
                    vocab_size=tokenizer.vocab_size,
                    separator=tokenizer.separator,
                    unknown=tokenizer.specials.unk,
                )
                files.remove_folder(_saved_batches(folder, index))
                ends.append(reached)
                _write_journal(folder, key, ends)
    return ends


def _write_journal(folder: Path, key: str, ends: Sequence[Place]) -> None:
    files.write_record(folder / JOURNAL, "journal", 1, {"key": key, "ends": ends})


def _saved_batches(folder: Path, shard: int) -> Path:
    return folder / "shards" / f".{shard:05d}.batches"


def _stretches(
    corpus: Sequence[tuple[Source, Layout]],
    tokenizer: Tokenizer,
    start: Place,
    progress: Callable[[int], None],
) -> Iterator[tuple[readers.Stretch, Place]]:
    """Every stretch from `start` on, with the place after it."""
    documents = start.documents
    done = sum(source.size for source, _ in corpus[: start.source])

    def report(position: int) -> None:
        progress(done + position)

    for index, (source, layout) in enumerate(corpus[start.source :], start.source):
        if layout.format == "tokens":
            runs = formats.read_ids(source, tokenizer, report)
            stream = (readers.Stretch(ids, "tokens", continues) for ids, continues in runs)
        else:
            stream = (stretch for stretch in readers.read_text(source, layout, report))
        has_text = False
        for count, stretch in enumerate(stream, 1):
            has_text = has_text or len(stretch.content) > 0
            if index > start.source or count > start.stretch:
                documents += not stretch.continues
                yield stretch, Place(index, count, documents)
        if not has_text:
            logger.warning("%s holds no text.", source.name)
        done += source.size


def _batches(
    stretches: Iterator[tuple[readers.Stretch, Place]], folder: Path, shard: int, sources: int
) -> Iterator[_Batch]:
    held: list[readers.Stretch] = []
    end, batch_start, size = Place(), 0, 0

    def batch(end: Place) -> _Batch:
        saved_as = _saved_batches(folder, shard) / f"{batch_start}.npz"
        return _Batch(held, shard, end, str(saved_as) if batch_start >= SHARD_SIZE else None)

    for stretch, after in stretches:
        shard_is_full = size >= SHARD_SIZE and not stretch.continues
        if shard_is_full or size - batch_start >= BATCH_SIZE:
            yield batch(end)
            if shard_is_full:
                shard, size = shard + 1, 0
            held, batch_start = [], size
        held.append(stretch)
        # Even an empty document takes up some room.
        end, size = after, size + len(stretch.content) + 16
    if held:
        yield batch(Place(sources, 0, end.documents))


def _work(
    tokenizer: Tokenizer, lexicons: Mapping[str, Lexicon], batch: _Batch
) -> tuple[int, Place, Passages]:
    path = files.any_path(batch.saved_as) if batch.saved_as else None
    if path and path.exists():
        with np.load(io.BytesIO(path.read_bytes())) as saved:
            return batch.shard, batch.end, Passages(**saved)
    result = tokenize(tokenizer, lexicons, batch.stretches)
    if path:
        np.savez(content := io.BytesIO(), **result._asdict())
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_atomically(path, content.getvalue())
    return batch.shard, batch.end, result
