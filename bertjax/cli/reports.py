"""Results, as text for a person."""

from typing import Any

from bertjax.config import PretrainConfig
from bertjax.terminal import table


def pretrained(result: dict[str, Any], config: PretrainConfig) -> str:
    lines = [f"{config.out}: step {result['step']:,} of {config.steps:,}"]
    if "loss" in result:
        lines.append(f"  training loss            {result['loss']:.3f}")
    for term, label in (("mask_loss", "held-out loss at [MASK]"), ("lm_loss", "held-out loss")):
        if f"eval_{term}" in result:
            ours, unigram = result[f"eval_{term}"], result[f"unigram_{term}"]
            lines.append(f"  {label:25}{ours:.3f} nats, against {unigram:.3f} for a unigram model")
    if "eval_nsp_accuracy" in result:
        accuracy, share = result["eval_nsp_accuracy"], result["eval_nsp_random_share"]
        lines.append(f"  held-out NSP accuracy    {accuracy:.1%}, with {share:.1%} of pairs random")
    if "held_out_examples" in result:
        lines.append(f"  held-out examples        {result['held_out_examples']:,}")
    return "\n".join(lines)


def benchmarked(result: dict[str, Any]) -> str:
    def mebibytes(count: int | None) -> float | None:
        return count and count / 2**20

    def cells(side: dict[str, Any]) -> dict[str, str]:
        figures = {
            "examples/s": (side.get("examples_per_second"), ",.2f"),
            "tokens/s": (side["tokens_per_second"], ",.1f"),
            "slowest": (side["slowest"], ",.1f"),
            "fastest": (side["fastest"], ",.1f"),
            "MFU": (side.get("mfu"), ".0%"),
            "peak MiB": (mebibytes(side["peak_bytes"]), ",.0f"),
            "start, s": (side["start_seconds"], ",.1f"),
            "bertjax's ratio": (side.get("ratio"), ".2f"),
        }
        return {name: "" if x is None else format(x, form) for name, (x, form) in figures.items()}

    sides = {"bertjax": result["ours"], **result["peers"]}
    rows = {name: cells(side) for name, side in sides.items()}
    columns = [name for name in rows["bertjax"] if any(row[name] for row in rows.values())]
    body = ([name, *(row[column] for column in columns)] for name, row in rows.items())
    title = "{workload} on {device} in {dtype}: {work}".format(**result)
    kernels = [f"  Kernels: {result['kernels']}"] if result.get("kernels") else []
    return "\n".join([title, *kernels, *table([["", *columns], *body])])
