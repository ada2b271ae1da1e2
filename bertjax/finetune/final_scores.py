"""Scores a finished run on examples that decided nothing, as `evaluate` would."""

import logging
from typing import Any

from bertjax import evaluate
from bertjax.checkpoints import records
from bertjax.config import ClusterConfig, EvaluateConfig, FinetuneConfig
from bertjax.config.fields import fields_of
from bertjax.config.training import KernelsConfig
from bertjax.errors import plural
from bertjax.io import files
from bertjax.io.models import RUN_KIND, RUN_RECORD
from bertjax.labelled.items import Dataset
from bertjax.labelled.splitting import fingerprint
from bertjax.sharding import hosts
from bertjax.tasks.labelled import TaskClass

log = logging.getLogger(__name__)


def evaluate_config(config: FinetuneConfig, run: str) -> EvaluateConfig:
    """Returns the settings that put a run's best checkpoint where the run was trained."""
    return EvaluateConfig(
        model=run,
        task=config.task,
        overlap=config.overlap,
        mesh=config.mesh,
        compute=KernelsConfig(kernels=config.compute.kernels),
        hosts=ClusterConfig(**fields_of(ClusterConfig, config.hosts)),
    )


def score_test(
    config: FinetuneConfig, own: TaskClass | None, run: str, sets: list[Dataset]
) -> dict[str, Any]:
    """Returns the first set's report, with any further ones as `others`. The run's results.json
    gains it as `test`."""
    log.info(f"Scoring {run} on {plural(len(sets[0].items), 'example')} from {sets[0].name}.")
    folder = files.any_path(run)
    with hosts.claim_shared_folder(folder, RUN_KIND, RUN_RECORD):
        first, *others = evaluate.score_sets(evaluate_config(config, run), sets, own)
        # The result has the starting model's source, and the same versions.
        report = {key: x for key, x in first.items() if key not in ("source", "versions")}
        report |= {"fingerprint": fingerprint(sets[0])} | ({"others": others} if others else {})

        def store() -> None:
            files.confirm_claims()
            records.write_results(folder, records.read_results(folder) | {"test": report})

        hosts.on_leader(store)
    return report
