"""Turns a cell's recipe into the jobs that it needs, and estimates their cost.

Equal jobs have one name, so cells and tables share them.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from bertjax.config import PretrainConfig, ReproduceConfig
from bertjax.config.fields import flatten, given_settings, with_given
from bertjax.io import files
from bertjax.labelled.subjects import find_subject
from bertjax.presets import load_config, merge
from bertjax.reproduce.data_sets import DataSet
from bertjax.reproduce.paper_tables import Cell, CellRecipe, Settings

Command = Literal["prepare", "pretrain", "finetune", "evaluate", "probe"]
PRESET = "bert-base"
PREPARING: Settings = {"tokenizer": {"min_count": 1}}
PRETRAINING = PREPARING | {
    "holdout_by": "position",
    "holdout_tokens": 0,
    "evaluation": {"keep_best": False, "early": False},
}
"""The tables' protocol, where the defaults for a user's own text differ: a vocabulary of any
pieces, a plain sample held out, and the last step as the model."""


RATES = {"one H100": 3e14, "a laptop": 2e11}
"""FLOP/s that are assumed, not measured."""


@dataclass(frozen=True)
class Job:
    """One command with its settings.

    A job holds no path to its data or its runs, so those folders may move. A model and a config
    file are identified by their names as given.
    """

    command: Command
    label: str
    settings: Settings
    sets: dict[str, list[str]] = field(default_factory=dict)
    """For each setting that takes paths, the names of the data sets that supply them."""
    after: dict[str, "Job"] = field(default_factory=dict)
    """For each setting that takes an earlier job's folder, that job."""
    stand_in: str | None = None
    """The split to score if the data lacks the paper's."""

    @property
    def name(self) -> str:
        """The name that results are stored under. What it hashes must never change."""
        earlier = {key: job.name for key, job in self.after.items()}
        label = re.sub(r"[^\w.]+", "-", self.label)
        return f"{label}-{files.digest([self.command, self.settings, self.sets, earlier])[:8]}"

    def with_earlier(self) -> Iterator["Job"]:
        """Yields the jobs that this job depends on, in order, and then this job."""
        for job in self.after.values():
            yield from job.with_earlier()
        yield self


class _Start:
    """The model that a cell starts from: a released one, or one that it pretrains."""

    def __init__(self, recipe: CellRecipe, config: ReproduceConfig) -> None:
        is_released = not (recipe.corpus or recipe.no_model)
        self.settings = {"model": config.model or recipe.model} if is_released else {}
        self.after: dict[str, Job] = {}
        if not recipe.corpus:
            return
        lexicons = {f"corpus.{kind}_lexicon": [name] for kind, name in recipe.lexicons.items()}
        store = Job("prepare", "store", recipe.prepare, {"data": [*recipe.corpus], **lexicons})
        settings = merge(recipe.pretrain, {"steps": config.steps} if config.steps else {})
        self.after["model"] = _pretraining(settings, store)
        if recipe.partner:
            self.after["head.partner"] = _pretraining(merge(settings, recipe.partner), store)

    def then(
        self,
        command: Command,
        label: str,
        settings: Settings,
        sets: dict[str, list[str]],
        stand_in: str | None = None,
    ) -> Job:
        """Returns a job that runs a command on this model."""
        model = str(self.settings.get("model", "")).rstrip("/").rpartition("/")[2]
        label = f"{model}-{label}".strip("-.")
        return Job(command, label, self.settings | settings, sets, self.after, stand_in)


def jobs_for(recipe: CellRecipe, sets: dict[str, DataSet], config: ReproduceConfig) -> list[Job]:
    """Returns the last job for each seed. Each job's `after` holds its dependencies."""
    if recipe.absent or recipe.mean_of:
        return []
    limit, start = config.limit or recipe.limit, _Start(recipe, config)
    if recipe.probes:
        settings = merge(recipe.probe, {"limit": limit, "dev_limit": limit} if limit else {})
        tasks = {f"tasks.{task}": [name] for task, name in recipe.probes.items()}
        return [start.then("probe", "probe", settings, tasks)]
    if not (recipe.train or recipe.test):
        return list(start.after.values())[:1]
    if not recipe.train:
        settings, data = _evaluation(recipe, sets, limit)
        return [start.then("evaluate", str(recipe.test), settings, data, recipe.stand_in)]

    settings = {"task": sets[recipe.train].task, **_rates(recipe.rates)}
    if limit:
        settings |= {"limit": limit, "evaluation": {"examples": limit}}
    jobs = []
    for seed in dict.fromkeys(config.seeds or range(recipe.seeds)):
        seeded = merge(recipe.finetune, settings | {"seed": seed})
        job = start.then("finetune", f"{recipe.train}-seed{seed}", seeded, {"data": [recipe.train]})
        if recipe.test:
            scoring, data = _evaluation(recipe, sets, limit)
            job = Job("evaluate", recipe.test, scoring, data, {"model": job}, recipe.stand_in)
        jobs.append(job)
    return jobs


def pretraining_config(settings: Settings) -> PretrainConfig:
    """Returns a job's config. Its warm-up counts as given, so it is not fitted to the steps."""
    changes = merge(PRETRAINING, settings)
    config = load_config(changes.pop("config", PRESET), **changes)
    preset, given = given_settings(config)
    return with_given(config, preset, {*given, "optimizer.warmup_steps"})


def nested(key: str, value: object) -> Settings:
    """Returns the nested dict that gives one dotted name a value."""
    first, _, rest = key.partition(".")
    return {first: nested(rest, value) if rest else value}


def _pretraining(settings: Settings, store: Job) -> Job:
    """Keeps only the settings that differ from the preset, so that tables share a baseline."""
    kept = {"config": settings.get("config", PRESET)}
    usual = flatten(pretraining_config(kept))
    for key, value in flatten(pretraining_config(settings)).items():
        if value != usual[key]:
            kept = merge(kept, nested(key, value))
    return Job("pretrain", "pretrained", kept, after={"data": store})


def _rates(rates: tuple[float, ...]) -> Settings:
    if len(rates) > 1:
        return {"sweep": {"learning_rates": list(rates)}}
    return {"optimizer": {"learning_rate": rates[0]}} if rates else {}


def _evaluation(
    recipe: CellRecipe, sets: dict[str, DataSet], limit: int | None
) -> tuple[Settings, dict[str, list[str]]]:
    assert recipe.test
    settings = {"task": sets[recipe.test].task} | recipe.evaluate
    return settings | ({"limit": limit} if limit else {}), {"data": [recipe.test]}


def estimated_flops(
    cells: Iterable[Cell], sets: dict[str, DataSet], config: ReproduceConfig
) -> float:
    """Estimates the FLOPs of the cells' jobs from rough counts of tokens, to within a factor of
    two. A job that several cells share counts once."""
    costs = {}
    for cell in cells:
        size = cell.recipe.size
        for job in (
            each for last in jobs_for(cell.recipe, sets, config) for each in last.with_earlier()
        ):
            if job.command == "pretrain":
                run = pretraining_config(job.settings)
                size = run.model.layers * 12 * run.model.hidden**2
            costs[job.name] = _flops(job, size, cell.recipe.lm_size, sets)
    return sum(costs.values())


def _flops(job: Job, size: float, lm_size: float, sets: dict[str, DataSet]) -> float:
    used, limit = (
        {sets[name].name: sets[name] for names in job.sets.values() for name in names},
        job.settings.get("limit"),
    )

    def tokens(count: float) -> float:
        return min(count, 100 * limit) if limit else count

    if job.command == "pretrain":
        run = pretraining_config(job.settings)
        objective = run.objective
        late = objective.final_share * (
            (objective.final_length or objective.length) - objective.length
        )
        share = objective.mask_rate if objective.kind == "mlm" else 1
        size += share * run.model.hidden * run.tokenizer.vocab_size
        return 6 * size * run.steps * run.batch_size * (objective.length + late)
    if job.command == "finetune":
        benchmark = find_subject(job.settings["task"]).benchmark
        epochs = job.settings.get("epochs", benchmark.recipe.epochs if benchmark else 3)
        if lm_size:  # A GPT has the auxiliary loss, and reads a symmetric pair in both orders.
            size += lm_size * bool(job.settings.get("lm_weight", True))
            size *= 2 if benchmark and benchmark.symmetric else 1
        rates = len(job.settings.get("sweep", {}).get("learning_rates", [None]))
        return 6 * size * epochs * rates * sum(tokens(each.train_tokens) for each in used.values())
    if job.command == "probe":
        return (
            2 * size * sum(tokens(each.train_tokens + each.test_tokens) for each in used.values())
        )
    return (
        2
        * size
        * sum(tokens(each.test_tokens) for each in used.values() if job.command == "evaluate")
    )


def duration(flops: float, rate: float) -> str:
    minutes = max(1.0, flops / rate / 60)
    for name, size in (("years", 525_600), ("days", 1440), ("hours", 60)):
        if minutes >= 2 * size:
            return f"{minutes / size:,.0f} {name}"
    return f"{minutes:.0f} min"
