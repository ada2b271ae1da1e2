"""The text that a run trains on, and the text that it is evaluated on."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bertjax.batching.corpus import Corpus, Extent, hold_out, join
from bertjax.batching.holdout import Split, split_by_content, without_copies
from bertjax.checkpoints.records import Branch, SourceRecord
from bertjax.config import PretrainConfig
from bertjax.errors import UserError
from bertjax.io import files
from bertjax.prepare.hashing import spelling_of
from bertjax.prepare.store import TokenStore
from bertjax.pretrain.branch_data import by_fingerprint, fingerprints
from bertjax.pretrain.data import RunData
from bertjax.pretrain.recipe import LARGEST_HOLDOUT
from bertjax.tasks.task import Task
from bertjax.tokenizer.tokenizer import Tokenizer

_KIND, _VERSION = "split", 1


class Sides(NamedTuple):
    """A run's text, divided."""

    train: list[Corpus]
    """Of each source."""
    held: Corpus | None
    """The text of the overall held-out figures."""
    unseen: Corpus | None
    """`held`, with what small sources hold out besides for their own losses."""
    earlier: Sequence[Corpus] = ()
    """For a branch: what its first ancestor trained on."""


def split_corpora(
    config: PretrainConfig, task: Task, tokenizer: Tokenizer, data: RunData, cache: Path
) -> tuple[list[Corpus], Corpus | None]:
    """Returns the training text of each source, and the text for evaluation.

    The stores are split once, and the result is kept in `cache`.
    """
    return _split(config, task.least_documents, tokenizer, data, cache)[:2]


def sides_of(
    config: PretrainConfig,
    task: Task,
    tokenizer: Tokenizer,
    data: RunData,
    cache: Path,
    branch: Branch | None,
) -> Sides:
    """Returns the whole split, of a run or of a branch."""
    if branch:
        return _branch_split(config, branch, tokenizer, data, cache)
    return _split(config, task.least_documents, tokenizer, data, cache)


def evaluated_parts(config: PretrainConfig, data: RunData, unseen: Corpus) -> dict[str, Corpus]:
    """Returns the held-out text of each of the run's parts that has any."""
    if config.eval_data:
        return {name: Corpus(stores) for name, stores in data.parts.items()}
    owners = [store.fingerprint for store, _ in unseen.shards]
    parts = {}
    for name, stores in data.parts.items():
        own = fingerprints(stores)
        if extents := [extent for extent in unseen.extents if owners[extent.shard] in own]:
            parts[name] = Corpus(unseen.stores, extents)
    return parts


def _split(
    config: PretrainConfig, least_documents: int, tokenizer: Tokenizer, data: RunData, cache: Path
) -> Sides:
    corpora = [Corpus(stores) for stores in data.train]
    given = Corpus(data.evaluation) if data.evaluation else None
    if not (given or config.holdout) or (given and config.holdout_by == "position"):
        return Sides(corpora, given, given)
    if config.holdout_by == "position":
        splits = [hold_out(corpus, config.holdout, least_documents) for corpus in corpora]
        joined = join([held for _, held in splits])
        return Sides([kept for kept, _ in splits], joined, joined)

    every = [store for source in data.train for store in source]
    contents = [[store.fingerprint for store in group] for group in (every, data.evaluation)]
    settings, wider = (config.holdout, least_documents), _wider_shares(config, data)
    spelling = functools.partial(spelling_of, tokenizer)
    train, held, widened = _stored_split(
        cache,
        [contents, settings, *wider],
        lambda: split_by_content(every, data.evaluation, *settings, spelling, wider),
    )
    kept: list[Corpus] = []
    first = 0
    for corpus in corpora:
        own = range(first, first := first + len(corpus.shards))
        extents = [Extent(s - own.start, start, end) for s, start, end in train if s in own]
        if not extents:
            entries = [config.data[len(kept)]] if len(corpora) > 1 else config.data
            raise UserError(
                f"All the text of {', '.join(entries)} is evaluated on, so none is left to train "
                f"on. Give {'other --eval-data, or none' if given else '--holdout 0'}."
            )
        kept.append(Corpus(corpus.stores, extents))
    evaluated = given or (Corpus(every, held) if held else None)
    return Sides(kept, evaluated, Corpus(every, widened) if widened else evaluated)


def _wider_shares(config: PretrainConfig, data: RunData) -> list[float]:
    """Returns the share that each store holds out, if any source of a mixture is too small for
    --holdout. A new vocabulary learns nothing from so large a share."""
    if data.evaluation or len(data.train) < 2:
        return []
    shares = []
    for stores in data.train:
        enough = config.holdout_tokens / sum(store.total("tokens") for store in stores)
        shares += [max(config.holdout, min(enough, LARGEST_HOLDOUT))] * len(stores)
    return shares if max(shares) > config.holdout else []


def branch_corpora(
    config: PretrainConfig, branch: Branch, tokenizer: Tokenizer, data: RunData, cache: Path
) -> tuple[list[Corpus], Corpus | None]:
    """Returns what `split_corpora` does, for a branch."""
    return _branch_split(config, branch, tokenizer, data, cache)[:2]


def _branch_split(
    config: PretrainConfig, branch: Branch, tokenizer: Tokenizer, data: RunData, cache: Path
) -> Sides:
    """The stores of the first ancestor are split as they were, and any other source loses its
    copies of that held-out text."""
    stores, split = by_fingerprint(data), branch.split

    def named(fingerprints: list[str]) -> list[TokenStore]:
        return [stores[name] for name in fingerprints]

    first = RunData([*map(named, split["train"])], named(split["evaluation"]))
    corpora, held, unseen, _ = _split(config, split["least_documents"], tokenizer, first, cache)

    def corpus_of(source: SourceRecord) -> Corpus:
        if source["stores"] in split["train"]:
            return corpora[split["train"].index(source["stores"])]
        own = named(source["stores"])
        if unseen is None:
            return Corpus(own)
        cut = functools.partial(without_copies, own, unseen, lambda: spelling_of(tokenizer))
        if not (kept := _stored_split(cache, [source["stores"], unseen.fingerprint], cut).train):
            entries = ", ".join(source["entries"])
            raise UserError(f"All the text of {entries} is evaluated on. Leave it out of --data.")
        return Corpus(own, kept)

    return Sides([*map(corpus_of, branch.sources)], held, unseen, corpora)


def _stored_split(cache: Path, key: Any, make: Callable[[], Split]) -> Split:
    path = cache / f"split-{files.digest(key)[:16]}.json"
    if files.is_record(path, _KIND):
        record = files.read_record(path, _KIND, _VERSION)
        return Split(*([Extent(*row) for row in record.get(name, ())] for name in Split._fields))
    split = make()
    with files.writing(cache):
        cache.mkdir(parents=True, exist_ok=True)
    files.write_record(path, _KIND, _VERSION, split._asdict())
    return split
