"""Works out, from its log, how far a run from trained weights has lowered the held-out losses."""

import logging
from pathlib import Path

from bertjax.config import PretrainConfig
from bertjax.pretrain.streams import lengths_by_step
from bertjax.training.log import Entry, read_entries

log = logging.getLogger(__name__)


def gain_of(config: PretrainConfig, run: Path, result: Entry) -> Entry:
    """Returns the result's before_training, gain and gain_step, or nothing without a step 0.

    Longer examples, or another sample, would move a loss by themselves. So the gain is that of the
    last evaluation like the first, up to the step that the run stands for.
    """
    entries = read_entries(run, result.get("best_step") or result["step"])
    if not entries or (start := entries[0])["step"]:
        return {}
    before = {name: value for name, value in start.items() if name.startswith("eval_")}
    end = next(steps.stop for steps, _ in lengths_by_step(config) if steps)
    alike = [x for x in entries[1:] if x["step"] <= end and _sample(x) == _sample(start)]
    if not alike:
        return {"before_training": before}
    after = alike[-1]
    losses = [name for name in before if name.partition("/")[0].endswith("loss")]
    gain = {name: before[name] - after[name] for name in losses if name in after}
    if gain["eval_loss"] <= 0 and result["step"] == config.steps:
        log.warning(
            f"Training did not help: the held-out loss was {before['eval_loss']:.3f} before it, "
            f"and {after['eval_loss']:.3f} at step {after['step']:,}. Keep {config.init}, or try a "
            "lower --optimizer.learning-rate or more text."
        )
    return {"before_training": before, "gain": gain, "gain_step": after["step"]}


def _sample(entry: Entry) -> Entry:
    return {name: count for name, count in entry.items() if name.startswith("held_out_examples")}
