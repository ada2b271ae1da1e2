"""Calls the user's own functions at each log and evaluation, with that step's weights."""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, SupportsFloat

import jax
import numpy as np
from jax.sharding import Mesh

from bertjax.checkpoints.hf_generation import read_generation
from bertjax.checkpoints.records import read_model
from bertjax.config import ComputeConfig, TrainingConfig
from bertjax.errors import UserError
from bertjax.families import with_family
from bertjax.inference.model import Model, OwnSettings
from bertjax.inference.network import Network
from bertjax.kernels.backend import choose_dtype
from bertjax.sharding.hosts import gather
from bertjax.tasks.labelled import TaskClass
from bertjax.tasks.task import Params
from bertjax.tokenizer.loading import load_tokenizer
from bertjax.training.log import Entry

# Besides the names in the entry at hand: those of other entries, and of a run's result.
_OUR_PREFIXES = ("eval_", "half_", "unigram_")
_OUR_NAMES = (
    *("compile_seconds", "held_out_examples", "threshold"),
    *("best_step", "last_eval_loss", "source", "stopped", "versions"),
    *("before_training", "gain", "gain_step"),
)


class Progress:
    """What a callback is given: a run just after one of its steps."""

    step: int
    """The number of steps that are done."""
    steps: int
    """The length of the whole run."""
    out: str
    """The run folder. In a sweep, that of the present run."""
    metrics: Mapping[str, float]
    """This step's line of metrics.jsonl, read-only."""
    evaluated: bool
    """Whether this step was evaluated, so that `metrics` has the held-out figures."""

    def __init__(
        self,
        entry: Entry,
        earlier: Sequence[Entry],
        steps: int,
        out: str,
        params: Params,
        make_model: Callable[[Params], Model],
    ) -> None:
        self.step, self.steps, self.out = entry["step"], steps, out
        self.metrics = MappingProxyType(entry)
        self.evaluated = any(name.startswith("eval_") for name in entry)
        self._entry, self._earlier, self._count = entry, earlier, len(earlier)
        self._live: Params | None = params
        self._make_model, self._stops = make_model, False

    def __repr__(self) -> str:
        return f"<bertjax progress of {self.out} at step {self.step}>"

    @property
    def history(self) -> list[Mapping[str, float]]:
        """The earlier lines of metrics.jsonl, with those from before a resume. With --init, the
        first is the evaluation of step 0, which has no training loss."""
        return [MappingProxyType(entry) for entry in self._earlier[: self._count]]

    @functools.cached_property
    def params(self) -> Params:
        """This step's weights, under "encoder" and "heads", sharded as in training.

        They are copied when first read, since the next step overwrites the run's own.
        """
        self._check_open("read progress.params or progress.model")
        return jax.tree.map(_copied, self._live)

    @functools.cached_property
    def model(self) -> Model:
        """A model with this step's weights, as `bertjax.load` would return it."""
        return self._make_model(self.params)

    def log(
        self, figures: Mapping[str, SupportsFloat] | None = None, /, **named: SupportsFloat
    ) -> None:
        """Adds numbers to this step's line of metrics.jsonl, and so to TensorBoard and W&B."""
        self._check_open("call progress.log")
        if not isinstance(figures, Mapping | None):
            raise UserError("progress.log takes named numbers, as in progress.log(norm=1.5).")
        for name, value in [*(figures or {}).items(), *named.items()]:
            _check_name(name, self._entry)
            self._entry[name] = _as_number(name, value)

    def stop(self) -> None:
        """Saves this step and ends the run, on every host. The same call again goes on."""
        self._check_open("call progress.stop")
        self._stops = True

    def _check_open(self, action: str) -> None:
        if self._live is None:
            raise UserError(
                f"The run has gone on from step {self.step:,}, so it is too late to {action}. Do "
                "that before the callback returns. Weights that were read then may be kept."
            )


Callback = Callable[[Progress], object]


class Verdict(NamedTuple):
    """What the callbacks of all hosts have decided at one step."""

    stops: bool = False
    error: BaseException | None = None
    """To be raised once the step is saved."""


class Callbacks:
    """A run's callbacks. Every host must make the same calls, even one that has no callback."""

    def __init__(
        self, given: Callback | Iterable[Callback] | None = (), own_task: TaskClass | None = None
    ) -> None:
        several = isinstance(given, Iterable) and not callable(given)
        listed: list[Any] = [] if given is None else [*given] if several else [given]  # type: ignore[misc]
        for each in listed:
            if not callable(each) or isinstance(each, type):
                raise UserError(
                    f"callbacks holds {each!r:.60}. Give functions, or objects with __call__, that "
                    "take one argument."
                )
        self._functions, self._own_task = listed, own_task

    def on_any_host(self) -> bool:
        return any(gather(bool(self._functions)))

    def call(
        self,
        config: TrainingConfig,
        mesh: Mesh,
        run: Path,
        params: Params,
        entry: Entry,
        earlier: Sequence[Entry],
        calibrated: Entry,
    ) -> Verdict:
        """Calls each function in turn, which may add figures to `entry`."""
        make_model = functools.partial(_model, config, mesh, run, self._own_task, entry, calibrated)
        progress = Progress(entry, earlier, config.steps, str(run), params, make_model)
        error: BaseException | None = None
        try:
            for function in self._functions:
                _check_returned(function(progress))
        except (Exception, SystemExit) as raised:
            error = raised
        progress._live = None
        votes = gather([progress._stops, None if error is None else repr(error)[:500]])
        for host, (_, failure) in enumerate(votes):
            if failure and error is None:
                error = UserError(f"A callback on host {host} raised {failure}.")
        return Verdict(error is not None or any(stops for stops, _ in votes), error)


def _copied(array: jax.Array) -> jax.Array:
    """Copies shard by shard, so that one host can do so without the others."""
    shards = [jax.device_put(s.data, s.device, may_alias=False) for s in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)


def _model(
    config: TrainingConfig,
    mesh: Mesh,
    run: Path,
    own_task: TaskClass | None,
    entry: Entry,
    calibrated: Entry,
    params: Params,
) -> Model:
    architecture, spec = read_model(run)
    spec = spec and dataclasses.replace(spec, **calibrated)
    name, tokenizer = f"{run}@{entry['step']}", load_tokenizer(run / "tokenizer")
    exact, kernels = np.dtype(np.float32), config.compute.kernels
    network = Network(name, with_family(architecture), params, tokenizer, mesh, exact, kernels)
    generation_dtype = choose_dtype(ComputeConfig(), mesh.devices.flat[0])
    return Model(network, generation_dtype, spec, own_task, OwnSettings(None, read_generation(run)))


def _check_name(name: object, entry: Entry) -> None:
    if not isinstance(name, str) or not name.strip() or not name.isprintable():
        raise UserError(f"A callback logged a figure named {name!r}. Give it a name in plain text.")
    if name in entry or name in _OUR_NAMES or name.startswith(_OUR_PREFIXES):
        raise UserError(
            f"A callback logged {name}, a name that bertjax or another call has taken. Give "
            f"another, such as my_{name}."
        )


def _as_number(name: str, value: Any) -> float:
    number = value.item() if getattr(value, "shape", None) == () else value
    if not isinstance(number, numbers.Real):
        shape = getattr(value, "shape", None)
        found = f"an array of shape {tuple(shape)}" if shape else f"{value!r:.40}"
        raise UserError(f"A callback logged {name} as {found}. Give one real number.")
    return int(number) if isinstance(number, numbers.Integral) else float(number)


def _check_returned(value: object) -> None:
    """Other libraries take these two as requests, which here would be lost."""
    if value is True or isinstance(value, Mapping):
        raise UserError(
            f"A callback returned {value!r:.60}, which has no effect. Call progress.log to add "
            "figures, and progress.stop to end the run."
        )
