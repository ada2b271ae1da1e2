"""evaluate --threshold f1: tunes any classifier's threshold on the file that is scored."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any, cast

from bertjax.inference.predicting import evaluate
from bertjax.labelled.items import Dataset
from bertjax.tasks.decisions import shortfalls, warn_of_shortfalls
from bertjax.tasks.kinds import make_task
from bertjax.tasks.labelled import LabelledTask, Scored
from bertjax.terminal import quiet

log = logging.getLogger(__name__)


def tuned(
    task: LabelledTask, words: Sequence[float | str], dataset: Dataset, scored: list[Scored]
) -> LabelledTask:
    """Returns the task with the thresholds that --threshold asks for. Its calibration stays."""

    def changed(task: LabelledTask, **fields: Any) -> LabelledTask:
        spec = dataclasses.replace(task.setting.spec, **fields)
        return make_task(dataclasses.replace(task.setting, spec=spec))

    task = changed(task, calibrates=False, goals=tuple(map(str, words)))
    task = changed(task, **cast(Any, task).calibrate(scored))
    log.warning(
        f"The threshold is tuned on {dataset.name}, which flatters its scores. It is not stored: "
        "give it to predict as --threshold."
    )
    with quiet("bertjax.metrics"):
        report = evaluate(task, dataset, scored).report
    warn_of_shortfalls(report | shortfalls(task.setting.spec, report))
    return task
