"""Where a run stores its calibration and thresholds.

Each checkpoint has those that were fitted to its weights, and never changes. decisions.json holds
the best step's new ones, if the finished run was given other settings.
"""

import dataclasses
import logging
from pathlib import Path

from bertjax.config import TaskSpec
from bertjax.config.fields import from_record
from bertjax.io import files
from bertjax.tasks.calibration import FITTED

log = logging.getLogger(__name__)

KIND, VERSION, RECORD = "decisions", 1, "decisions.json"
_FIELDS = ("positive", "calibrates", "goals", *FITTED)


def write_decisions(run: Path, step: int, spec: TaskSpec | None) -> None:
    """Stores the spec's decisions in place of the checkpoint's. None goes back to those."""
    files.confirm_claims()
    if spec:
        task = {name: getattr(spec, name) for name in _FIELDS}
        files.write_record(run / RECORD, KIND, VERSION, {"step": step, "task": task})
    elif (run / RECORD).exists():
        (run / RECORD).unlink()


def with_stored_decisions(spec: TaskSpec, run: Path, step: int) -> TaskSpec:
    """Returns a run's spec with what was fitted to one step's weights."""
    from bertjax.checkpoints import steps  # Orbax takes seconds to import.

    fitted = steps.saved_calibration(run, step)
    if (path := run / RECORD).exists():
        record = files.read_record(path, KIND, VERSION)
        if record.get("step") == step:
            return from_record(TaskSpec, dataclasses.asdict(spec) | record.get("task", {}), path)
        log.warning(f"The latest threshold and calibration of {run} are not for step {step:,}.")
    elif (spec.goals or spec.calibrates) and not fitted:
        log.warning(
            f"Step {step:,} of {run} was not scored on the dev set, so it has no calibration and "
            "no threshold."
        )
        return dataclasses.replace(spec, calibrates=False, goals=())
    return dataclasses.replace(spec, **fitted)
