"""Opens trained weights, from a run or from Hugging Face, and fingerprints them."""

import dataclasses
import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from bertjax.checkpoints.decisions import with_stored_decisions
from bertjax.checkpoints.hf_weights import HfWeights
from bertjax.checkpoints.records import is_finished, read_model
from bertjax.config import ModelConfig, TaskSpec
from bertjax.errors import UserError
from bertjax.families import family_of, with_family
from bertjax.io import buckets, files
from bertjax.io.models import (
    FLAX_FILES,
    SMALL_FILES,
    WEIGHT_FILES,
    Location,
    ModelSource,
    is_hub_id,
    locate,
    source_of,
)
from bertjax.io.sources import find_sources
from bertjax.kernels.backend import Backend
from bertjax.sharding.rules import with_shardings
from bertjax.tasks.kinds import make_task, objective_for
from bertjax.tasks.labelled import Setting, TaskClass
from bertjax.tasks.pretraining import HEADS
from bertjax.tasks.task import Objective, Params, abstract_params
from bertjax.tokenizer.tokenizer import Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pretrained:
    """A trained model, whose weights are read only on request."""

    model: ModelConfig
    heads: Callable[[Any], list[str]]
    """Given a tree of shapes, the names of the heads that there are weights for."""
    load: Callable[[Any], Any]
    """Fills a tree of shapes, or raises an error that names what is missing."""
    spec: TaskSpec | None = None
    """The task that the model was fine-tuned for."""
    step: int | None = None
    """A run's checkpoint. Hosts may find different ones in a run that is still training."""
    head_shapes: Callable[[], Params] = dict
    """The shapes of a run's heads, among which may be a user's own."""
    unread_head: str | None = None
    """Why a Hugging Face folder's task head cannot be used, as a sentence."""

    def load_stored(self, like: Params, needed: Collection[str] = ()) -> Params:
        """Loads the encoder, the `needed` heads, and any other head of `like` that is stored."""
        stored = {*self.heads(like), *needed}
        return self.load(like | {"heads": {k: v for k, v in like["heads"].items() if k in stored}})

    def load_all(self, mesh: Mesh, task: Objective | None = None) -> Params:
        """Loads the encoder, the task's heads, and any other head that is stored."""
        needed = task.heads(self.model, Backend()) if task else {}
        heads = {name: head(self.model, Backend()) for name, head in HEADS.items()} | dict(needed)
        like = abstract_params(self.model, heads, mesh)
        if own := [name for name in self.heads(like) if name not in heads]:
            shapes = self.head_shapes()
            like["heads"] |= with_shardings(mesh, {name: shapes[name] for name in own})
        return self.load_stored(like, needed)

    def objective(self, tokenizer: Tokenizer, own: TaskClass | None = None) -> Objective | None:
        """The objective of the model's fine-tuning. A user's own needs its class as `own`."""
        if self.spec is None or (self.spec.own_task and own is None):
            return None
        return objective_for(make_task(Setting(self.spec, self.model, tokenizer), own))


def open_pretrained(model: str | Location) -> Pretrained:
    """Opens a run, a Hugging Face folder or a Hub id, without reading its weights."""
    path, is_run, wanted = locate(model) if isinstance(model, str) else model
    if not is_run:
        weights = HfWeights(path)
        return Pretrained(
            weights.model,
            weights.heads,
            weights.load,
            weights.spec,
            unread_head=weights.unread_head,
        )

    from bertjax.checkpoints import steps  # Orbax takes seconds to import.

    choices = steps.candidates(path, wanted)
    step = choices[0]
    architecture, spec = read_model(path)
    if spec:
        if not is_finished(path):
            log.warning(f"{path} has not finished training. Step {step:,} is used.")
        spec = with_stored_decisions(spec, path, step)

    def load(like: Params) -> Params:
        return steps.first_whole(choices, lambda n: steps.restore(path, n, "params", like))[1]

    def head_shapes() -> Params:
        return steps.first_whole(choices, lambda n: steps.saved_shapes(path, n))[1]["heads"]

    def heads(like: Params) -> list[str]:
        return steps.saved_heads(path, step)

    run = Pretrained(with_family(architecture), heads, load, spec, step, head_shapes)
    return _with_shared_transform(run) if family_of(run.model).shares_transform else run


def _with_shared_transform(run: Pretrained) -> Pretrained:
    """Lets a task's head "transform" start from the run's head "mlm", as it does in a folder."""

    def is_shared(like: Params) -> bool:
        return "transform" in like["heads"] and "mlm" in run.heads(like)

    def load(like: Params) -> Params:
        if not is_shared(like):
            return run.load(like)
        params = run.load(like | {"heads": _renamed(like["heads"], "transform", "mlm")})
        return params | {"heads": _renamed(params["heads"], "mlm", "transform")}

    def heads(like: Params) -> list[str]:
        return [*run.heads(like), *["transform"] * is_shared(like)]

    return dataclasses.replace(run, heads=heads, load=load)


def _renamed(heads: Params, old: str, new: str) -> Params:
    return {new if name == old else name: head for name, head in heads.items()}


def check_vocabulary(rows: int, tokenizer: Tokenizer) -> None:
    """Refuses a tokenizer with more tokens than the embedding has rows."""
    if tokenizer.vocab_size > rows:
        raise UserError(
            f"The tokenizer has {tokenizer.vocab_size:,} pieces, but the model's embedding has "
            f"only {rows:,} rows (model.vocab_size). They do not belong together."
        )


def fingerprint_corpus(path: str) -> str:
    """A hash of the files' names and sizes, since a corpus is too large to read at each start."""
    if Path(path).is_dir():
        every = sorted(file for file in Path(path).rglob("*") if file.is_file())
        return files.digest([(file.name, file.stat().st_size) for file in every])
    return files.digest([source.size for source in find_sources([path])])


def fingerprint_files(*paths: Path) -> str:
    return files.digest(
        [buckets.stamp(path) if files.is_remote(path) else files.file_hash(path) for path in paths]
    )


def fingerprint_model(name: str) -> str:
    """A hash of a model's weights. A Hub id is its own fingerprint, to spare a download."""
    if is_hub_id(name):
        return name
    path, is_run, wanted = locate(name, weights=False)
    if is_run:
        from bertjax.checkpoints import steps  # Orbax takes seconds to import.

        step = steps.candidates(path, wanted)[0]
        calibrated = steps.saved_calibration(path, step).values() or [None]
        return files.digest([steps.saved_checksums(path, step), *calibrated])
    patterns = (*SMALL_FILES, *WEIGHT_FILES, *FLAX_FILES)
    return fingerprint_files(
        *sorted({file for each in patterns for file in path.glob(each)}, key=str)
    )


def fingerprint_models(*names: str | None) -> dict[str, str]:
    return {name: fingerprint_model(name) for name in names if name}


def changed_models(models: dict[str, str], source: ModelSource | None = None) -> list[str]:
    """Returns the models that no longer have these fingerprints or, on the Hub, the revision in
    `source`. One that is gone is not listed."""

    def has_changed(name: str) -> bool:
        try:
            if source and source["kind"] == "hub" and is_hub_id(name):
                return source_of(name, locate(name, weights=False)) != source
            # A folder that is gone may read as a Hub id, whose fingerprint is its name.
            return fingerprint_model(name) not in (models[name], name)
        except UserError:
            return False

    return list(filter(has_changed, models))
