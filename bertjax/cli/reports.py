"""Results, as text for a person."""

from typing import Any

from bertjax.config import PretrainConfig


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
    def row(name: str, speed: dict[str, Any]) -> str:
        examples = speed.get("examples_per_second")
        return (
            f"  {name:32}{f'{examples:>8,.2f} examples/s,' if examples else ''}"
            f"{speed['tokens_per_second']:>12,.1f} tokens/s "
            f"({speed['slowest']:,.1f} to {speed['fastest']:,.1f}), "
            f"{speed['start_seconds']:.0f} s to compile and warm up"
        )

    lines = [
        "{workload} on {device}: {work}".format(**result),
        row("bertjax", result["ours"]),
        *(row(name, speed) for name, speed in result["peers"].items()),
    ]
    if result["ratio"] is None:
        return "\n".join([*lines, "  nothing else was timed"])
    return "\n".join([*lines, f"  {result['ratio']:.2f} times the speed of the fastest other"])
