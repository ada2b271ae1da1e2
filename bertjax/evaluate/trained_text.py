"""Finds the text of a corpus that a run, or a run that it began from, was pretrained on."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from bertjax.batching.corpus import Corpus, Extent
from bertjax.batching.holdout import copies_in
from bertjax.batching.trained_text import read_trained
from bertjax.checkpoints.pretrained import changed_models
from bertjax.checkpoints.records import read_body, stored_path
from bertjax.errors import UserError, first_line
from bertjax.io import files
from bertjax.io.models import is_hub_id, locate
from bertjax.prepare.hashing import spelling_of
from bertjax.prepare.store import TokenStore, open_store
from bertjax.tokenizer.tokenizer import Tokenizer

LARGEST_FETCHED = 2**31
"""The most bytes of a store that are fetched from a bucket only to be searched."""


class Trained(NamedTuple):
    copies: list[Extent]
    """The parts of the corpus that are known to be in the model's training text."""
    searched: list[str]
    """The runs whose training text was searched."""
    unknown: list[str]
    """A sentence for each part of the model's training that could not be."""


def find_trained(models: Sequence[str], text: Corpus, tokenizer: Tokenizer) -> Trained:
    """Searches the training text of the models, and of the runs that --init leads back to."""
    corpora, searched, unknown = list[Corpus](), list[str](), list[str]()
    names = list(models)
    for name in names:  # The list grows as each run's origin is found.
        if (run := _pretraining_run(name)) is None:
            unknown.append(f"what {name} was trained on is not known")
            continue
        searched.append(name)
        corpora += _training_text(run, unknown)
        body = read_body(run)
        if (init := body["config"].get("init")) and init not in names:
            if _pretraining_run(init) and changed_models(body["models"]):
                unknown.append(f"{init} has changed since {run} began from it")
            else:
                names.append(init)
    return Trained(copies_in(text, corpora, lambda: spelling_of(tokenizer)), searched, unknown)


def _pretraining_run(name: str) -> Path | None:
    try:
        if is_hub_id(name) or not (location := locate(name, weights=False)).is_run:
            return None
    except UserError:
        return None
    return location.path if read_body(location.path)["command"] == "pretrain" else None


def _training_text(run: Path, unknown: list[str]) -> Iterator[Corpus]:
    """Yields the text of each store that the run trains on, and notes in `unknown` any doubt."""
    stores, extents = read_body(run)["stores"], read_trained(run / "data" / "index")
    entries = [entry for source in stores["train"] for entry in source]
    if extents is None:
        unknown.append(f"{run} does not say what it held out, so that counts as trained on too")
    else:  # A branch keeps the stores that it has dropped among those for evaluation.
        entries = [x for x in (*entries, *stores["evaluation"]) if x["fingerprint"] in extents]
    for fingerprint, entry in {entry["fingerprint"]: entry for entry in entries}.items():
        try:
            store = _open(stored_path(run, entry), fingerprint)
        except UserError as error:
            unknown.append(f"some text of {run} was not searched: {first_line(error).rstrip('.')}")
        else:
            yield Corpus([store], extents[fingerprint] if extents else None)


def _open(folder: Path, fingerprint: str) -> TokenStore:
    if not folder.exists():
        raise UserError(f"{folder} is gone")
    if (store := open_store(folder)).fingerprint != fingerprint:
        raise UserError(f"{folder} has changed")
    absent = [x for x in store.shards if not store.cached_shard(x).exists()]
    if files.is_remote(folder) and sum(shard.size for shard in absent) > LARGEST_FETCHED:
        raise UserError(f"{folder} is too large to fetch for that")
    return store
