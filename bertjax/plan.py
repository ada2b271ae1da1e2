"""Planning: what a pretraining run would do on TPUs or GPUs, from compiling its steps for them."""

import logging
import math
from typing import Any

from bertjax import files
from bertjax.config import PretrainConfig
from bertjax.config.fields import checked
from bertjax.errors import UserError
from bertjax.models.transformer import flops_per_token
from bertjax.planning import advice, reading
from bertjax.planning.cards import Machine, find_machine, require_cuda_plugin
from bertjax.planning.compiling import Step, compile_step
from bertjax.planning.isolation import isolated, require_libtpu
from bertjax.planning.slices import find_slice
from bertjax.planning.stand_ins import resolved
from bertjax.terminal import show_log
from bertjax.training import resolving
from bertjax.training.peak import rated_flops
from bertjax.training.phases import lengths_by_step

__all__ = ["run"]

log = logging.getLogger("bertjax.plan")

ASSUMED_MFU = (0.2, 0.5)


def run(
    config: PretrainConfig, topology: str, slices: int = 1, dump: str | None = None
) -> dict[str, Any]:
    """Compiles each phase for `slices` times a topology such as "v5e-256" or "h100-8", and writes
    the programs' text into the folder `dump`. docs/planning.md has the result's keys."""
    show_log()
    target = find_machine(topology) or find_slice(topology)
    if slices < 1:
        raise UserError(f"slices is {slices}, but must be at least 1.")
    card = target.card if isinstance(target, Machine) else None
    (require_cuda_plugin if card else require_libtpu)()
    if dump:
        with files.writing(folder := files.output_path(dump)):
            folder.mkdir(parents=True, exist_ok=True)
    config = resolved(checked(config))
    if config.init:
        log.info(f"The architecture is that of {config.init}.")
    log.info(f"The embedding has {config.model.vocab_size:,} rows (--model.vocab-size).")
    resolving.check_lengths(config)
    share = resolving.default_task(config).predicted_share

    phases: list[dict[str, Any]] = []
    notes, flops, computed = [], 0.0, 0.0
    for steps, length in filter(lambda phase: phase[0], lengths_by_step(config)):
        log.info(f"Compiling the step of length {length} for {topology}. This can take minutes.")
        step, printed = isolated(compile_step, config, length, target, slices)
        phase = {"steps": len(steps), "length": length} | _findings(step, printed, config)
        if card:
            phase |= {"bytes_moved": step.text and reading.bytes_moved(step.text)}
            phase |= {"triton_kernels": step.triton}
            notes += advice.gpu_notes(config, step, card)
        if dump and step.text:
            files.write_atomically(folder / f"{topology}-length-{length}.hlo", step.text.encode())
        change = None if phase["fits"] else advice.next_setting(config, step, length, slices)
        phases.append(phase | {"try": change})
        notes += step.warnings + advice.notes(config, step, length)
        per_row = len(steps) * length * flops_per_token(config.model, length, share)
        flops += per_row * config.batch_size
        computed += per_row * step.rows * config.compute.accumulation / step.mesh["tensor"]

    peaks = [phase["peak_bytes"] for phase in phases]
    at_peak = computed / (
        1e12 * card.teraflops if card else rated_flops(step.device_kind) or math.nan
    )
    return {
        "fits": all(phase["fits"] for phase in phases),
        "peak_bytes": None if None in peaks else max(peaks),
        "limit_bytes": step.limit,
        "state_bytes": step.state_bytes,
        "topology": topology,
        "slices": slices,
        "chips": target.chips * slices,
        "device": step.device_kind,
        "mesh": step.mesh,
        "parameters": step.parameters,
        "compiler_options": step.options,
        "phases": phases,
        "estimate": {
            "flops": flops,
            "assumed_mfu": list(ASSUMED_MFU),
            "seconds": sorted(at_peak / mfu for mfu in ASSUMED_MFU),
        },
        "notes": list(dict.fromkeys(notes)),
    }


def _findings(step: Step, printed: str, config: PretrainConfig) -> dict[str, Any]:
    """A step that the compiler had no room for leaves no program to read."""
    text = step.text
    return {
        "fits": step.need.fits(step.limit, smallest=step.rows == 1),
        "peak_bytes": step.need.peak,
        "scratch_bytes": step.need.scratch,
        "accumulation": config.compute.accumulation,
        "rows_per_chip": step.rows,
        "kernels": step.kernels,
        "collectives": text and reading.collectives(text),
        "rematerialised": text and reading.rematerialised(text, printed),
        "gathers_logits": text and bool(step.excess_logits),
        "compile_seconds": step.seconds,
    }


if __name__ == "__main__":
    import sys

    from bertjax.cli.main import main

    sys.exit(main(["plan", *sys.argv[1:]]))
