"""The command that compiles for TPUs or GPUs."""

from typing import Any

from bertjax.cli.flags import Results
from bertjax.cli.training import with_preset
from bertjax.config import PretrainConfig
from bertjax.config.fields import fields_of
from bertjax.config.planning import PlanConfig
from bertjax.errors import UserError


def plan(flags: list[str], as_json: bool) -> Results:
    """Compile a pretraining step for TPUs or GPUs, with none at hand, and say whether it fits."""
    _, config = with_preset("plan", PlanConfig, flags, plan.__doc__)
    if not config.topology:
        raise UserError("plan needs --topology: a TPU slice such as v5e-256, or GPUs, as h100-8.")

    from bertjax.plan import run

    pretraining = PretrainConfig(**fields_of(PretrainConfig, config))
    result = run(pretraining, config.topology, config.slices, config.dump)
    yield result, planned(result)


def planned(result: dict[str, Any]) -> str:
    mesh = ",".join(f"{axis}={size}" for axis, size in result["mesh"].items())
    where = f"{result['slices']} x " * (result["slices"] > 1) + result["topology"]
    estimate = result["estimate"]
    (low, high), (soonest, latest) = estimate["assumed_mfu"], map(_duration, estimate["seconds"])
    lines = [
        f"{'Fits' if result['fits'] else 'Does not fit'} {where}: {result['chips']:,} x "
        f"{result['device']}, mesh {mesh}. Compiled, not run.",
        f"{result['parameters']:,} parameters. With the optimizer's moments, they take "
        f"{_size(result['state_bytes'])} of each chip.",
        *(line for phase in result["phases"] for line in _phase(phase, result["limit_bytes"])),
        "",
        f"Estimate, not a measurement: {soonest} to {latest}, for {estimate['flops']:.2g} FLOPs at "
        f"an assumed MFU of {high:.0%} to {low:.0%}.",
        *(f"Note: {note}" for note in result["notes"]),
    ]
    return "\n".join(lines)


def _phase(phase: dict[str, Any], limit: int) -> list[str]:
    peak = f"{_size(phase['peak_bytes'])} of" if phase["peak_bytes"] else "more than"
    rows = {
        "memory for each chip": f"{peak} {_size(limit)}",
        "rows for each chip": "{rows_per_chip}, with accumulation {accumulation}".format(**phase),
        "kernels": phase["kernels"],
    }
    if phase["scratch_bytes"]:
        rows["memory for each chip"] += f", with {_size(phase['scratch_bytes'])} of scratch"
    if phase.get("bytes_moved"):
        rows["bytes moved"] = f"{phase['bytes_moved'] / 1e9:,.1f} GB a step, on each chip"
    for name, needs in phase.get("triton_kernels", {}).items():
        rows[name] = (
            f"{needs['registers']} registers, {needs['spilled_bytes']} bytes spilled, "
            f"{needs['shared_bytes'] / 2**10:.0f} KiB of shared memory"
        )
    if (repeated := phase["rematerialised"]) is not None:
        for kind, found in phase["collectives"].items():
            rows[kind] = f"{found['count']}, the largest of {_size(found['largest_bytes'])}"
        causes = "{partitioner} by the partitioner, {memory} to save memory".format(**repeated)
        rows["involuntary remat"] = causes if any(repeated.values()) else "none"
        rows["full logits gathered"] = "yes" if phase["gathers_logits"] else "no"
    if not phase["fits"]:
        rows["does not fit; try"] = phase["try"] or "a chip with more memory, or tensor in --mesh"
    heading = f"{phase['steps']:,} steps of length {phase['length']}"
    return ["", heading, *(f"  {label:23}{value}" for label, value in rows.items())]


def _size(count: int) -> str:
    return f"{count / 2**30:,.2f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


def _duration(seconds: float) -> str:
    units = (("days", 86_400), ("hours", 3600), ("minutes", 60))
    unit, size = next((each for each in units if seconds >= 2 * each[1]), ("seconds", 1))
    return f"{seconds / size:,.1f} {unit}"
