"""A fine-tuning run's config.json and results.json."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bertjax import files
from bertjax.checkpoints import run_record
from bertjax.checkpoints.locate import RUN_RECORD
from bertjax.checkpoints.run_record import read_body, refuse_changes, write_body
from bertjax.config import FinetuneConfig, ModelConfig, TaskSpec
from bertjax.config.fields import flatten, from_record
from bertjax.errors import UserError

RESULTS = "results.json"
# The files may move, since their content is compared. Evaluation picks the result, so it is fixed.
MAY_CHANGE = (*(x for x in run_record.MAY_CHANGE if x != "evaluation"), "data", "train", "dev")


@dataclass(frozen=True)
class FinetuneRecord:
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


def write_finetune_record(folder: Path, record: FinetuneRecord) -> None:
    write_body(folder, "finetune", dataclasses.asdict(record))


def read_finetune_record(folder: Path) -> FinetuneRecord:
    body, path = read_body(folder, "finetune"), folder / RUN_RECORD
    return FinetuneRecord(
        from_record(FinetuneConfig, body["config"], path),
        from_record(ModelConfig, body["model"], path, "model."),
        from_record(TaskSpec, body["task"], path, "task."),
        body["data"],
        body["models"],
        body["given"],
    )


def write_results(folder: Path, results: dict[str, Any]) -> None:
    files.write_record(folder / RESULTS, "results", 1, results)


def is_finished(folder: Path) -> bool:
    path = folder / RESULTS
    return path.exists() and files.read_record(path, "results", 1)["finished"]


def check_same_settings(
    before: FinetuneConfig,
    after: FinetuneConfig,
    own_before: str | None,
    own_after: str | None,
) -> None:
    then, now = flatten(before) | {"own task": own_before}, flatten(after) | {"own task": own_after}
    refuse_changes(after.out, then, now, MAY_CHANGE)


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
