"""Upgrades the JSON records that earlier versions of bertjax stored.

A new field of a stored or hashed dataclass takes a line in ADDED. Any other change to a record
takes a function in UPGRADES. docs/formats.md has the steps.
"""

from collections.abc import Callable, Mapping
from typing import Any

from bertjax import version_1
from bertjax.errors import DamagedError

Record = dict[str, Any]

ADDED: dict[str, dict[str, Any]] = {
    "InputReading": {"bad_rows": "stop", "sheet": None},
    "Reading": {
        "keep_labels": ["all"],
        "label_names": [],
        "span_offsets": None,
        "span_overlaps": "stop",
        "other_texts": "ignore",
        "group_column": None,
        "template": None,
    },
    "Item": {"bounds": None, "group": ""},
    "CorpusConfig": {
        **dict.fromkeys(["delimiter", "header", "quoting", "sheet", "separator"]),
        "exclude": (),
    },
    "TokenizerConfig": {"min_count": 1},
    "Shard": {"hashes": None},
    "SourceFormat": {"table": None, "separator": None, "end_of_text": None},
    "ObjectiveConfig": {"final_after": None, "stage_starts": ()},
    "PretrainConfig": {
        "allow_unknown": False,
        "holdout_by": "position",
        "holdout_tokens": 0,
        "special_tokens": None,
        "branch": None,
    },
    "FinetuneConfig": {
        "allow_unknown": False,
        "allow_changed_model": False,
        "holdout_by": "links",
        "overlap": "keep",
        "embedder": {},
        "test": None,
        "folds": None,
        "positive": None,
        "threshold": (),
        "calibrate": False,
        "special_tokens": None,
    },
    "TaskSpec": {
        "cut": "always",
        "metric": None,
        "word_joins": None,
        "tagged_marks": "",
        "embedder": None,
        "logistic": False,
        "positive": None,
        "calibrates": False,
        **dict.fromkeys(["goals", "temperatures", "shifts", "thresholds"], ()),
    },
    "EvaluationConfig": {"early": False, "keep_best": False},
    "OptimizerConfig": {
        "decay_steps": None,
        "decay_share": 0.2,
        "decay": "linear",
        "layer_decay": 1.0,
        "freeze": (),
        "momentum": 0.95,
        "muon_scale": "adamw",
        **dict.fromkeys(["embedding_rate", "head_rate", "vector_rate"], 1.0),
        "decay_tables": True,
    },
    "OptimizerChanges": {
        **dict.fromkeys(["decay_steps", "decay_share", "decay", "layer_decay", "decay_tables"]),
        **dict.fromkeys(["momentum", "muon_scale", "embedding_rate", "head_rate", "vector_rate"]),
        "freeze": (),
    },
    "ProbeConfig": {"keep_seen": True},
    "KernelsConfig": {"kernels": "auto"},
    "ModelConfig": {
        "family": None,
        "positions": "learned",
        "first_position": 0,
        "rotary_base": 10_000.0,
        **dict.fromkeys(["local_rotary_base", "window", "global_every"]),
        **dict.fromkeys(["soft_cap", "embedding_std"]),
        "norm_kind": "layer",
        "pooling": "token",
        **dict.fromkeys(["norm_gain", "first_norm", "biases", "tied_head"], True),
        **dict.fromkeys(["qk_norm", "gated", "zero_outputs"], False),
        "attention_output_dropout": True,
    },
    "Tokenizer": {"reads_special_tokens": False, "template": None},
    "UseConfig": {"compute": {}, "special_tokens": None},
}
"""The fields that each dataclass has gained, with the value that a record without them means.
That value never changes, even if the field's default does."""

NOT_HASHED: dict[str, tuple[str, ...]] = {
    "ModelConfig": ("family",),
    "Tokenizer": ("template",),
    "SourceFormat": ("end_of_text",),
}
"""The fields in ADDED that change no stored number, such as a number of processes."""


def added_fields(kind: type) -> dict[str, Any]:
    """The entries of ADDED for a dataclass and its bases."""
    return {name: x for base in kind.__mro__ for name, x in ADDED.get(base.__name__, {}).items()}


def added_to_hash(value: Any) -> dict[str, Any]:
    """Returns the added fields whose values differ from those in ADDED. A hash of `value` covers
    only these, so a new field leaves old hashes alone."""
    exempt = {name for base in type(value).__mro__ for name in NOT_HASHED.get(base.__name__, ())}
    return {
        name: getattr(value, name)
        for name, old in added_fields(type(value)).items()
        if name not in exempt and getattr(value, name) != old
    }


def dotted(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flattens a nested dict, joining its keys with dots."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        name = prefix + key
        flat |= dotted(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
    return flat


def rename_setting(record: Record, old: str, new: str) -> None:
    """For upgrade functions: gives a setting of a run, a sweep or a probe another dotted name."""

    def place(name: str) -> tuple[Record, str]:
        table, (*groups, key) = record["config"], name.split(".")
        for group in groups:
            table = table.setdefault(group, {})
        return table, key

    if old in dotted(record["config"]):
        (source, old_key), (target, new_key) = place(old), place(new)
        target[new_key] = source.pop(old_key)
        for names in record["given"].values():
            names[:] = [new if name == old else name for name in names]


def _not_default(record: Record, defaults: version_1.Settings) -> list[str]:
    return [name for name, x in dotted(record["config"]).items() if x != defaults.get(name)]


def _run_1_to_2(record: Record) -> None:
    """Adds `given`. The record does not name its preset, so there is a list for each one."""
    if record["command"] == "finetune":
        recipe = version_1.recipe(record["config"], record["model"], record["task"])
        presets = {"": version_1.FINETUNE | recipe}
    else:
        presets = version_1.PRESETS
    record["given"] = {name: _not_default(record, preset) for name, preset in presets.items()}
    record.setdefault("models", {})


def _sweep_1_to_2(record: Record) -> None:
    record["given"] = {"": _not_default(record, version_1.FINETUNE)}
    record.setdefault("models", {})


def _probe_1_to_2(record: Record) -> None:
    record["given"] = {"": _not_default(record, version_1.PROBE)}


UPGRADES: dict[str, tuple[Callable[[Record], None], ...]] = {
    "run": (_run_1_to_2,),
    "sweep": (_sweep_1_to_2,),
    "probe": (_probe_1_to_2,),
}
"""For each kind of record, the function from version 1 to 2, then from 2 to 3, and so on. Each
changes the JSON in place, and uses no dataclass or default of today's."""


def version_of(kind: str) -> int:
    """The version in which this kind of record is written."""
    return 1 + len(UPGRADES.get(kind, ()))


def upgrade(record: Record, kind: str, latest: int, source: object) -> None:
    """Brings a record to the latest version, in memory. Messages name it as `source`."""
    assert latest >= version_of(kind), f"Write a {kind} in version_of({kind!r})."
    for step in UPGRADES.get(kind, ())[record["version"] - 1 :]:
        try:
            step(record)
        except (KeyError, TypeError, AttributeError):
            raise DamagedError(
                f"{source} is damaged: a part is missing or malformed. Restore it from a copy."
            ) from None
        record["version"] += 1
