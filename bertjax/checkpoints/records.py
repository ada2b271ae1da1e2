"""A run's config.json, results.json and kernels.json, and what may change when it resumes."""

import dataclasses
import importlib.metadata
import itertools
import logging
import os
import platform
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict, TypeVar

from bertjax import __version__, upgrades
from bertjax.checkpoints.optimizer_record import read_optimizer_record
from bertjax.config import FinetuneConfig, ModelConfig, PretrainConfig, TaskSpec
from bertjax.config.fields import Given, flatten, from_record, is_among, with_given, with_values
from bertjax.errors import UserError
from bertjax.io import files
from bertjax.io.models import RUN_KIND, RUN_RECORD, ModelSource

log = logging.getLogger(__name__)

T = TypeVar("T")
VERSION = upgrades.version_of(RUN_KIND)
RESULTS = "results.json"
KERNELS_RECORD, KERNELS_KIND, KERNELS_VERSION = "kernels.json", "kernels", 1
LIBRARIES = ("jax", "jaxlib", "flax", "optax", "tokenizers")

# The settings that may change on resuming. Apart from skip, they change weights only by rounding.
MAY_CHANGE = (
    "out",
    "stop_at",
    "mesh",
    "deterministic",
    "profile",
    "corpus.workers",
    "compute",
    "evaluation",
    "checkpoint",
    "log",
    "hosts",
    "skip",
    "allow_unknown",
)
# A fine-tune's examples are compared by content, so its files may move or be read another way.
# Evaluation picks its result, so that is fixed.
FINETUNE_MAY_CHANGE = (
    *(name for name in MAY_CHANGE if name != "evaluation"),
    *("data", "train", "dev", "test", "bad_rows", "keep_labels", "decimal"),
    *("encoding", "quoting", "delimiter", "header", "allow_changed_model"),
)
_FIXED_IN_BRANCH = (
    *("model", "init", "tokenizer", "special_tokens", "objective.kind", "objective.nsp"),
    *("holdout", "holdout_tokens", "holdout_by", "eval_data", "branch", "task"),
)


class SourceRecord(TypedDict):
    """Some entries of --data that are shuffled together, and their stores' fingerprints."""

    entries: list[str]
    stores: list[str]


class SplitRecord(TypedDict):
    """What decided a run's held-out text: its stores' fingerprints, and its task's minimum."""

    train: list[list[str]]
    evaluation: list[str]
    least_documents: int


@dataclass(frozen=True)
class Stream:
    """How far the examples of one length have been read."""

    length: int
    short_share: float
    position: int
    """The examples drawn from all the sources, which says whose turn is next."""
    places: Mapping[str, Sequence[int]]
    """The `order.Place` of each source, by a hash of its text."""

    @property
    def cut(self) -> tuple[int, float]:
        """The settings that decide how text is cut into examples."""
        return self.length, self.short_share


@dataclass(frozen=True)
class Branch:
    """Where a branch came from, and what it needs to go on in the data."""

    parent: str
    step: int
    fingerprint: str
    """Of the parent's weights at that step."""
    replaced: dict[str, Any]
    """The parent's value of each setting that the branch changed."""
    sources: list[SourceRecord]
    split: SplitRecord
    """Of the first ancestor, whose held-out text every branch keeps."""
    streams: list[Stream]
    """As they were after that step, in the order in which they were first planned."""


@dataclass(frozen=True)
class RunRecord:
    """A pretraining run's config.json."""

    config: PretrainConfig
    task: str | None
    """The class of the user's own task, if there is one."""
    stores: dict[str, Any]
    """The token stores that the run reads, with their fingerprints."""
    models: dict[str, str]
    """The fingerprint of the model that it began from, if any."""
    given: dict[str, list[str]]
    """The settings that the latest command gave, under the name of its preset."""
    sources: dict[str, ModelSource] = field(default_factory=dict)
    """What "init" named when the run began. Runs of the first release do not say."""
    inherited_heads: list[str] = field(default_factory=list)
    """The heads that came with "init". Those that the task does not train are kept unchanged."""
    versions: list[dict[str, str]] = field(default_factory=list)
    """The `provenance` of each installation that has run it, in order. Writing adds this one."""
    task_settings: dict[str, str] | None = None
    """The settings of the user's own task. Runs of the first release do not say."""
    branch: Branch | None = None


@dataclass(frozen=True)
class FinetuneRecord:
    """A fine-tuning run's config.json."""

    config: FinetuneConfig
    """With the recipe's values filled in."""
    model: ModelConfig
    task: TaskSpec
    data: dict[str, dict[str, Any]]
    """The name, size and fingerprint of the train and the dev set."""
    models: dict[str, str]
    """The fingerprints of the models that it began from."""
    given: dict[str, list[str]]
    """The settings that the latest command gave, under the name "", since it has no preset."""
    sources: dict[str, ModelSource] = field(default_factory=dict)
    """What "model" named when the run began. Runs of the first release do not say."""
    versions: list[dict[str, str]] = field(default_factory=list)
    """The `provenance` of each installation that has run it, in order. Writing adds this one."""
    task_settings: dict[str, str] | None = None
    """The settings of the user's own task. Runs of the first release do not say."""
    before_training: dict[str, float] | None = None
    """The starting model's dev metrics, if it could do the task. Older runs do not say."""


def provenance() -> dict[str, str]:
    """Returns the versions of bertjax, of Python, and of the libraries that decide a number."""
    libraries = {name: importlib.metadata.version(name) for name in LIBRARIES}
    return {"bertjax": __version__, **libraries, "python": platform.python_version()}


def with_this_version(versions: list[dict[str, str]]) -> list[dict[str, str]]:
    """Returns a record's versions, with today's last."""
    now = provenance()
    return versions if versions[-1:] == [now] else [*versions, now]


def stored_path(run: Path, store: dict[str, str]) -> Path:
    """Returns the folder of one of a record's stores."""
    path = store["path"]
    return files.any_path(path) if files.is_remote(path) or os.path.isabs(path) else run / path


def write_body(folder: Path, command: str, body: dict[str, Any]) -> None:
    body = {"bertjax": __version__, "command": command, **body}
    files.confirm_claims()
    files.write_record(folder / RUN_RECORD, RUN_KIND, VERSION, body)


def read_body(folder: Path, command: str | None = None) -> dict[str, Any]:
    """Returns config.json as plain JSON. With a `command`, any other's run is refused."""
    body = files.read_record(folder / RUN_RECORD, RUN_KIND, VERSION)
    if command not in (None, body["command"]):
        raise UserError(f"{folder} holds a {body['command']} run. Give {command} another --out.")
    return {"sources": {}, "versions": [{"bertjax": body.get("bertjax", "unknown")}]} | body


def read_model(folder: Path) -> tuple[ModelConfig, TaskSpec | None]:
    """Returns a run's architecture and any fine-tuned task. No other setting is parsed."""
    body, path = read_body(folder), folder / RUN_RECORD
    if body["command"] == "finetune":
        model = from_record(ModelConfig, body["model"], path, "model.")
        return model, from_record(TaskSpec, body["task"], path, "task.")
    return from_record(ModelConfig, body["config"].get("model"), path, "model."), None


def write_run_record(folder: Path, record: RunRecord, trains: bool = True) -> None:
    """Writes the record, with today's versions unless the run has nothing left to train."""
    versions = with_this_version(record.versions) if trains else record.versions
    write_body(folder, "pretrain", dataclasses.asdict(record) | {"versions": versions})


def read_run_record(folder: Path) -> RunRecord:
    body = read_body(folder, "pretrain")
    config = from_record(PretrainConfig, body["config"], folder / RUN_RECORD)
    # Older runs stored the boundaries of their phases only as shares.
    config = dataclasses.replace(config, objective=config.objective.with_boundaries(config.steps))
    if branch := body.get("branch"):
        streams = [Stream(**stream) for stream in branch["streams"]]
        body["branch"] = Branch(**branch | {"streams": streams})
    names = [each.name for each in dataclasses.fields(RunRecord) if each.name != "config"]
    old: dict[str, Any] = {"inherited_heads": [], "task_settings": None, "branch": None}
    return RunRecord(config, **{name: (old | body)[name] for name in names})


def with_recorded(config: T, given: Given, stored: T, given_then: dict[str, list[str]]) -> T:
    """Returns `config` with the stored value of each setting that neither command gave.

    So a change to a default, a preset or a recipe does not reach a run that has begun. A setting
    that only the earlier command gave is left as it is: to drop a flag is to ask for a change.
    """
    if given.preset not in given_then:
        return config
    # A run's skipped steps add up over its commands.
    chosen, now = {*given.names, *given_then[given.preset], "skip"}, flatten(config)
    kept = {k: x for k, x in flatten(stored).items() if k not in chosen and x != now[k]}
    try:
        resumed = with_values(config, kept)
    except UserError:  # They clash with a setting that was changed, which is then refused by name.
        return config
    for name, value in kept.items():
        if now[name] is not None:  # None only leaves the value to a recipe.
            log.info(f"{name} stays {value!r}, as recorded. Its default is now {now[name]!r}.")
    return with_given(resumed, *given)


def check_resumable(stored: RunRecord, config: PretrainConfig, task: str | None) -> None:
    before = flatten(stored.config) | {"task": stored.task}
    refuse_changes(config.out, before, flatten(config) | {"task": task}, MAY_CHANGE, branches=True)


def can_change_in_branch(name: str) -> bool:
    is_dropout = name in ("model.dropout", "model.attention_dropout")
    return is_dropout or not is_among(name, _FIXED_IN_BRANCH)


def branch_command(run: str, changes: Mapping[str, Any]) -> str:
    """Returns the command that branches a run with these changes, into a folder that is free."""
    names = (f"{run.rstrip('/')}-{number}" for number in itertools.count(2))
    words = ["pretrain", "--branch", run, "--out"]
    words.append(next(name for name in names if not files.any_path(name).exists()))
    for name, value in changes.items():
        values = value if isinstance(value, tuple) else [value]
        words += [f"--{name.replace('_', '-')}", *map(str, values)]
    return shlex.join([os.environ.get("BERTJAX_COMMAND", "bertjax"), *words])


def _typed(value: Any) -> str:
    """Shows a setting of several values as its flag takes them."""
    if isinstance(value, tuple | list):
        return shlex.join(map(str, value)) or "not given"
    return repr(value)


def refuse_changes(
    out: str,
    before: dict[str, Any],
    after: dict[str, Any],
    may_change: tuple[str, ...],
    branches: bool = False,
) -> None:
    """Raises, naming each setting that differs between two flat configs and may not. A run that
    `branches` is offered the command for that."""
    changed = [
        name
        for name in before
        if not is_among(name, may_change)
        and _resolved(name, before[name]) != _resolved(name, after[name])
    ]
    if not changed:
        return
    lines = [f"  {x} was {_typed(before[x])}, and is now {_typed(after[x])}" for x in changed]
    remedy = "Give the earlier values to resume, or another --out for a new run."
    if "steps" in changed:
        further = "" if branches else "; to train further, start a new run from this one"
        remedy += f" To pause early, use --stop-at{further}."
    if branches and all(map(can_change_in_branch, changed)):
        command = branch_command(out, {name: after[name] for name in changed})
        remedy += f" To go on from its last step with the new values, branch it:\n  {command}"
        if after.get("task") or read_optimizer_record(files.any_path(out)):
            remedy += (
                "\nThis run has a task or an optimizer of your own, so do that from Python, with "
                f"them and load_config(branch={out!r}, ...)."
            )
    elif branches:
        fixed = ", ".join(name for name in changed if not can_change_in_branch(name))
        remedy += f" Not even --branch can change {fixed}."
    raise UserError("\n".join([f"{out} holds a run with other settings:", *lines, remedy]))


def _resolved(name: str, value: Any) -> Any:
    """Returns a setting's value, with a model's path in the spelling that all its others share."""
    if name not in ("model", "head.partner") or not value:
        return value
    return value.rstrip("/") if files.is_remote(value) else files.absolute(files.local_path(value))


def write_finetune_record(folder: Path, record: FinetuneRecord) -> None:
    versions = with_this_version(record.versions)
    write_body(folder, "finetune", dataclasses.asdict(record) | {"versions": versions})


def read_finetune_record(folder: Path) -> FinetuneRecord:
    body, path = read_body(folder, "finetune"), folder / RUN_RECORD
    return FinetuneRecord(
        from_record(FinetuneConfig, body["config"], path),
        from_record(ModelConfig, body["model"], path, "model."),
        from_record(TaskSpec, body["task"], path, "task."),
        body["data"],
        body["models"],
        body["given"],
        body["sources"],
        body["versions"],
        body.get("task_settings"),
        body.get("before_training"),
    )


def write_results(folder: Path, results: dict[str, Any]) -> None:
    files.write_record(folder / RESULTS, "results", 1, results)


def read_results(folder: Path) -> dict[str, Any]:
    """Returns what `write_results` was given, or nothing if it has not been called."""
    if not (folder / RESULTS).exists():
        return {}
    record = files.read_record(folder / RESULTS, "results", 1)
    del record["format"], record["version"]
    return record


def is_finished(folder: Path) -> bool:
    return bool(results := read_results(folder)) and results["finished"]


def check_same_settings(
    before: FinetuneConfig,
    after: FinetuneConfig,
    own_before: str | None,
    own_after: str | None,
) -> None:
    then, now = flatten(before) | {"own task": own_before}, flatten(after) | {"own task": own_after}
    refuse_changes(after.out, then, now, FINETUNE_MAY_CHANGE)


def check_same_data(stored: dict[str, Any], data: dict[str, dict[str, Any]], out: str) -> None:
    for split, now in data.items():
        if (then := stored[split])["fingerprint"] != now["fingerprint"]:
            raise UserError(
                f"{out} holds a run on other {split} data: {then['n']:,} examples from "
                f"{then['name']}, which differ from the {now['n']:,} in {now['name']} now. Give "
                "the same files, --limit and --holdout to resume, or another --out for a new run. "
                f"If those are unchanged, this bertjax reads {now['name']} differently from the "
                "one that began the run, and only that one can finish it."
            )


def read_kernels(run: Path, length: int, conditions: dict[str, Any]) -> dict[str, str] | None:
    """Returns each operation's kernel at a row length, if chosen under the same conditions."""
    entry = _kernels_by_length(run).get(str(length))
    return entry["kernels"] if entry and entry["conditions"] == conditions else None


def write_kernels(
    run: Path, length: int, conditions: dict[str, Any], kernels: dict[str, str]
) -> None:
    _write_length(run, length, {"conditions": conditions, "kernels": kernels})


def read_accumulation(run: Path, length: int) -> int:
    """Returns the accumulation that a lack of free memory forced at a row length, or else 1."""
    return _kernels_by_length(run).get(str(length), {}).get("accumulation", 1)


def write_accumulation(run: Path, length: int, accumulation: int) -> None:
    """Adds the accumulation to the entry that `write_kernels` made for this length."""
    entry = _kernels_by_length(run)[str(length)]
    _write_length(run, length, entry | {"accumulation": accumulation})


def _write_length(run: Path, length: int, entry: dict[str, Any]) -> None:
    entries = _kernels_by_length(run) | {str(length): entry}
    files.confirm_claims()
    files.write_record(run / KERNELS_RECORD, KERNELS_KIND, KERNELS_VERSION, {"lengths": entries})


def _kernels_by_length(run: Path) -> dict[str, Any]:
    return (
        files.read_record(run / KERNELS_RECORD, KERNELS_KIND, KERNELS_VERSION)["lengths"]
        if (run / KERNELS_RECORD).exists()
        else {}
    )
