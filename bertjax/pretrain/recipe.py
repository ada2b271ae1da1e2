"""Fits the settings that a command leaves to its preset to the run's weights, length and text."""

import logging
import math
import re
from collections.abc import Collection
from typing import Any

from bertjax.checkpoints.records import RunRecord
from bertjax.config import PretrainConfig
from bertjax.config.fields import flatten, given_settings, with_values
from bertjax.io import files, spools
from bertjax.io.sources import find_sources
from bertjax.prepare.store import is_store
from bertjax.presets import load_config, preset_names
from bertjax.training import muon

log = logging.getLogger(__name__)

_GROUP_RATES = ("embedding_rate", "head_rate", "vector_rate")
FITTED = (
    *(f"optimizer.{name}" for name in _GROUP_RATES),
    *("optimizer.kind", "optimizer.learning_rate", "optimizer.warmup_steps"),
    *("holdout", "holdout_tokens", "evaluation.early", "objective.nsp"),
    *("objective.final_after", "objective.stage_starts"),
    *("model.max_positions", "model.embedding_std"),
)
CONTINUED_RATE, AT_WIDTH = 5e-5, 768
"""AdamW's rate for trained weights of BERT-base's width. It is inversely proportional to width."""
CONTINUED_WARMUP_SHARE, LONGEST_CONTINUED_WARMUP = 0.06, 500
LARGEST_WARMUP_SHARE = 0.2
LEAST_HELD_OUT_BYTES, LARGEST_HOLDOUT = 10_000, 0.1


def with_recipe(config: PretrainConfig, unused: Collection[str] = ()) -> PretrainConfig:
    """Returns a new run's config. Whatever the user chose stays as it is, and so do the `unused`
    settings, which the user's own optimizer replaces."""
    optimizer, chosen = config.optimizer, {*_chosen(config), *unused}
    warmup = min(optimizer.warmup_steps, int(LARGEST_WARMUP_SHARE * config.steps))
    fitted: dict[str, Any]
    fitted = _continued(config, warmup) if config.init else {"optimizer.warmup_steps": warmup}
    fitted |= fitted_model(config)
    if "holdout" not in chosen and not config.eval_data and (size := _bytes_of_text(config)):
        enough = min(round(LEAST_HELD_OUT_BYTES / size, 2), LARGEST_HOLDOUT)
        fitted["holdout"] = max(config.holdout, enough)
    usual = flatten(config)
    fitted = {name: x for name, x in fitted.items() if name not in chosen and x != usual[name]}
    if fitted:
        changes = (f"{name} is {x} in place of {usual[name]}" for name, x in fitted.items())
        log.info(f"To suit this run, {', '.join(changes)}. A flag sets any other value.")
    if config.evaluation.early is None:
        fitted["evaluation.early"] = "evaluation.every" not in chosen
    if "holdout" in chosen and "holdout_tokens" not in chosen:
        fitted["holdout_tokens"] = 0
    config = with_values(config, fitted)
    config = with_values(config, {"objective": config.objective.with_boundaries(config.steps)})
    if config.optimizer.warmup_steps >= config.steps and "optimizer.warmup_steps" not in unused:
        log.warning(
            f"The run ends after {config.steps:,} steps, within the warm-up of "
            f"{config.optimizer.warmup_steps:,} that was given. Lower --optimizer.warmup-steps to "
            "reach the peak rate and decay from it."
        )
    return config


def fitted_model(config: PretrainConfig) -> dict[str, Any]:
    """Returns the settings that follow from the user's length and switches."""
    model, objective, chosen = config.model, config.objective, _chosen(config)
    fitted: dict[str, Any] = {}
    if model.positions == "rotary":  # No weight depends on the number of positions.
        longest = max(objective.length, objective.final_length or 0)
        fitted["model.max_positions"] = max(model.max_positions, longest)
    sizes_table = model.embedding_std and "model.embedding_std" not in chosen
    if model.tied_head and "model.tied_head" in chosen and sizes_table and not config.init:
        # An untied embedding's size and rate are far too large for a table that gives the logits.
        fitted["model.embedding_std"] = None
        fitted["optimizer.embedding_rate"] = config.optimizer.head_rate
    return {name: value for name, value in fitted.items() if name not in chosen}


def _continued(config: PretrainConfig, warmup: int) -> dict[str, Any]:
    """Returns the settings for trained weights: none moves faster than at AdamW's rate for them."""
    optimizer, width = config.optimizer, config.model.hidden
    speed = 1.0  # The size of a layer's update, as a share of AdamW's at the same rate.
    if optimizer.kind == "muon":
        speed = muon.scale(optimizer, width, width) / (muon.ADAMW_RMS * math.sqrt(width))
    rate = min(CONTINUED_RATE * AT_WIDTH / width / speed, optimizer.learning_rate / 2)
    share, slowed = int(CONTINUED_WARMUP_SHARE * config.steps), float(f"{speed:.2g}")
    fitted: dict[str, Any] = {
        # Without bias correction, the first updates are several times the rate.
        "optimizer.kind": "adamw" if optimizer.kind == "bert-adam" else optimizer.kind,
        "optimizer.learning_rate": float(f"{rate:.2g}"),
        "optimizer.warmup_steps": min(warmup or share, share, LONGEST_CONTINUED_WARMUP),
    }
    # A preset's multiples suit the size of its own initial weights, which these may not have had.
    fitted |= {f"optimizer.{name}": min(getattr(optimizer, name), slowed) for name in _GROUP_RATES}
    if config.objective.kind == "mlm" and config.model.token_types < 2:
        fitted["objective.nsp"] = False
    return fitted


def with_recorded_recipe(config: PretrainConfig, record: RunRecord) -> PretrainConfig:
    """Returns a resumed run's config, with each fitted value as the run recorded it."""
    chosen, now, stored = _chosen(config), flatten(config), flatten(record.config)
    if _knows_origins(config):  # To drop a flag is to ask for a change.
        chosen |= set(record.given.get(given_settings(config).preset, ()))
    if config.objective.stages != record.config.objective.stages:
        chosen.add("objective.stage_starts")
    elif not config.objective.stage_starts:
        chosen.discard("objective.stage_starts")
    return with_values(config, {k: stored[k] for k in FITTED if k not in chosen or now[k] is None})


def _bytes_of_text(config: PretrainConfig) -> int | None:
    """Returns the size of the corpus, if it is local files or texts from Python, and no store,
    data set or token ids."""
    paths = [name for name in config.data if not name.startswith(spools.PREFIX)]
    given = [spools.find_spool(name) for name in config.data if name not in paths]
    if any(re.match(r"\w\w+:", x) or is_store(files.any_path(x)) for x in paths):
        return None
    if any(spool.holds_ids for spool in given):
        return None
    sources = find_sources(paths, config.corpus.exclude) if paths else []
    return sum(source.size for source in sources) + sum(spool.size for spool in given)


def _knows_origins(config: PretrainConfig) -> bool:
    """Whether the config has the note of `with_given`, as one from flags or a file does."""
    return hasattr(config, "_given")


def _chosen(config: PretrainConfig) -> set[str]:
    """Returns the settings that the user chose. `dataclasses.replace` forgets where values came
    from, so there a group that is exactly a preset's counts as not chosen."""
    names = set(given_settings(config).names)
    if _knows_origins(config):
        return names
    presets = [load_config(name) for name in preset_names()]
    for group in ("optimizer", "evaluation"):
        if any(getattr(config, group) == getattr(preset, group) for preset in presets):
            names = {name for name in names if not name.startswith(f"{group}.")}
    return names
