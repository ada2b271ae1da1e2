"""Formats the commands' results for the terminal."""

import json
from collections.abc import Mapping
from typing import Any

from bertjax.cli import loss_reports
from bertjax.config import PretrainConfig
from bertjax.errors import plural
from bertjax.inference import notes
from bertjax.terminal import table

Result = Mapping[str, Any]

_LARGEST_MATRIX = 12
LONGEST_TABLE = 40
_SPLIT_HALF_NOTES = [
    "  split-half is the score to report: each half is scored with the other half's choices",
    "  the whole set chose the checkpoint, which flatters its scores and those below",
]
# Each is printed if its key has a value.
_ZERO_SHOT_NOTES = {
    "denominator": "perplexity is per {denominator}; {tokens:,} tokens and {words:,} words count",
    "bytes": "bits are over {bytes:,} bytes or {characters:,} characters",
    "unscored_tokens": "{unscored_tokens:,} more tokens have nothing before them, and no score",
    "variant": "variant: {variant}",
    "detokenizer": "detokenizer: {detokenizer}",
    "length": "context length: {length:,} tokens",
    "stride": "stride: {stride:,} tokens",
    "examples": "example pairs in each prompt: {examples}",
    "confident": "most confident answers: {confident:,}",
    "cut": "cut to fit the context: {cut:,}",
    "unfinished": "stopped at {max_new_tokens:,} new tokens: {unfinished:,}",
    "signature": "sacreBLEU: {signature}",
}


def pretrained(result: Result, config: PretrainConfig) -> str:
    """Formats the last step's losses, each beside its baseline."""
    lines = [f"{config.out}: step {result['step']:,} of {config.steps:,}"]
    if "best_step" in result:
        lines.append(
            f"  The run stands for step {result['best_step']:,}, whose held-out scores these are: "
            f"by the end, the loss had risen from {result['eval_loss']:.3f} to "
            f"{result['last_eval_loss']:.3f}."
        )
    if "loss" in result:
        lines.append(f"  training loss            {result['loss']:.3f}")
    for term, label in (("mask_loss", "held-out loss at [MASK]"), ("lm_loss", "held-out loss")):
        if f"eval_{term}" in result:
            ours, unigram = result[f"eval_{term}"], result[f"unigram_{term}"]
            lines.append(f"  {label:25}{ours:.3f} nats, against {unigram:.3f} for a unigram model")
    if "eval_bits_per_byte" in result:
        lines.append(f"  held-out bits per byte   {result['eval_bits_per_byte']:.3f}")
    if "eval_nsp_accuracy" in result:
        accuracy, share = result["eval_nsp_accuracy"], result["eval_nsp_random_share"]
        lines.append(f"  held-out NSP accuracy    {accuracy:.1%}, with {share:.1%} of pairs random")
    if "held_out_examples" in result:
        lines.append(f"  held-out examples        {result['held_out_examples']:,}")
    return "\n".join([*lines, *loss_reports.parts_and_gain(result)])


def benchmarked(result: Result) -> str:
    """Formats one workload's speeds, with a row for bertjax and for each peer."""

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
    head = [
        "{workload} on {device} in {dtype}: {work}".format(**result),
        f"  Processor: {result['processor']}, {plural(result['threads'], 'thread')}",
        *([f"  Kernels: {result['kernels']}"] if result.get("kernels") else []),
    ]
    ends = [f"  {name}: {side['path']}" for name, side in sides.items() if "path" in side]
    ends += [f"  {name} was not timed: {why}" for name, why in result["not_timed"].items()]
    if result["ratio"]:
        ends.append("  Speed: {ratio:.2f} times the fastest peer, {fastest_peer}".format(**result))
    if result["memory_ratio"]:
        ends.append("  Memory: {memory_ratio:.2f} times that of {memory_peer}".format(**result))
    return "\n".join([*head, *table([["", *columns], *body]), *ends])


def finetuned(result: Result) -> str:
    """Formats the chosen step, its report for each dev set, and any sweep."""
    head = "{out}: step {step:,} is the best by {metric}, of {last_step:,} trained".format(**result)
    others = ({"task": result["task"], **each} for each in result.get("others", ()))
    lines = [head, *(line for each in (result, *others) for line in _labelled(each))]
    if "sweep" in result:
        lines = (
            [*lines, "", *_sweep(result)]
            if "split_half" in result
            else [*_sweep(result), "", *lines]
        )
    return "\n".join([*lines, *_caveats(result), *_made_by(result)])


def _caveats(result: Result) -> list[str]:
    """Says, where it is read last, why a fine-tuning run's scores are no success."""
    metric = result["metric"]
    if "too_few" in result:
        return ["", f"  With only {result['too_few']}, these scores say nothing about the model."]
    if "no_gain" in result:
        before = result["before_training"][metric]
        scores = f"its {metric} is {result[metric]:.4f}, against {before:.4f}"
        return ["", f"  The best step does not beat the model before training: {scores}."]
    return []


def report(result: Result) -> str:
    """Formats what `evaluate` gives for one data set."""
    lines = _zero_shot if "official_n" in result else _search if "passages" in result else _labelled
    lines = _masked if "masks" in result else lines
    head = [f"model: {result['model']}"] if "model" in result else []
    wrote = [f"  wrote {path}" for path in result.get("wrote", ())]
    # Each model but the first follows another's report.
    gap = [""] * ("difference" in result)
    return "\n".join([*gap, *head, *lines(result), *_difference(result), *_made_by(result), *wrote])


def _masked(result: Result) -> list[str]:
    return loss_reports.masked(result, _metrics(result))


def _search(result: Result) -> list[str]:
    """Formats the metrics of retrieval, beside those from before any reranking."""
    queries = plural(result.get("queries", result["n"]), "query", "queries")
    head = f"{result['data']}: {queries} over {plural(result['passages'], 'passage')}"
    lines = [head, *_metrics(result)]
    if "candidates" in result:
        reach = "  the {n:,} candidates for reranking have a recall of {recall:.4f}"
        lines.append(reach.format(**result["candidates"]))
    return lines + _indented(notes.on_seen(result) + notes.on_intervals(result))


def _difference(result: Result) -> list[str]:
    """Formats a model's scores less those of the first model."""
    if not (found := result.get("difference")):
        return []
    head = f"  {result['model']} minus {found['from']}, on {notes.compared(result)}"
    body = [
        [name, f"{gain:+.4f}", notes.interval(found["intervals"].get(name), "+.4f")]
        for name, gain in found["scores"].items()
    ]
    rows = table([["", "difference", "95% interval"], *body])
    return ["", head, *rows, f"  {notes.on_difference(found)}"]


def _indented(lines: list[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _labelled(result: Result) -> list[str]:
    """Formats one data set's metrics, baseline, scores by label and confusion matrix."""
    apart = notes.left_out(result)
    noun = "unseen example" if apart and "chose" not in result.keys() - apart else "example"
    lines = [f"{result['data']}: {plural(result['n'], noun)}", *_metrics(result)]
    lines += _indented(notes.on_seen(result))
    if "split_half" in result:
        lines += _SPLIT_HALF_NOTES
    elif "step" in result and _floats(result):
        lines.append("  these examples chose the checkpoint, which flatters their scores")
    lines += _indented(notes.on_task(result) + notes.on_intervals(result))
    if "baselines" not in result and (majority := result.get("majority")):
        always = json.dumps(majority["label"], ensure_ascii=False)
        lines.append(f"  always predicting {always} has an accuracy of {majority['accuracy']:.4f}")
    parts = {name: value for name, value in result.items() if _is_subset(value)}
    for rows in (parts | result.get("parts", {}), result.get("per_class", {})):
        if len(rows) > LONGEST_TABLE:
            lines.append(f"  --json has the scores of each of the {len(rows):,} labels")
        elif rows:
            body = [[name, *map(_cell, row.values())] for name, row in rows.items()]
            lines += ["", *table([["", *next(iter(rows.values()))], *body])]
    matrix = result.get("confusion") or {}
    if "counts" in matrix and len(matrix["labels"]) <= _LARGEST_MATRIX:
        pairs = zip(matrix["labels"], matrix["counts"], strict=True)
        body = [[label, *map(_cell, counts)] for label, counts in pairs]
        lines += ["", *table([["true \\ predicted", *matrix["labels"]], *body])]
    if "submission" in result:
        lines.append(f"  wrote {result['submission']}")
    return lines


def _metrics(result: Result) -> list[str]:
    """Formats the metrics with their intervals and baselines, beside any by halves, before training
    or reranking, or of examples that were seen."""

    def cells(scores: Result) -> dict[str, str]:
        return {name: notes.figure(name, value) for name, value in _floats(scores).items()}

    columns = {"split-half": cells(result["split_half"])} if "split_half" in result else {}
    before, apart = result.get("before_training", {}), notes.left_out(result)
    main = "whole set" if columns else "best step" if before else "main" if apart else "score"
    if "before_reranking" in result:
        columns["search"], main = cells(result["before_reranking"]), "reranked"
    columns[main] = cells(result)
    title = "its 95% interval" if "split_half" in result else "95% interval"
    columns[title] = {k: notes.interval(x) for k, x in result.get("intervals", {}).items()}
    columns["baseline"] = cells(result.get("baselines", {}))
    columns["before training"] = cells(before)
    columns |= {notes.SEEN[key][0]: cells(scores) for key, scores in apart.items()}
    columns = {title: each for title, each in columns.items() if each}
    names = dict.fromkeys(name for each in columns.values() for name in each)
    body = [[name, *(each.get(name, "") for each in columns.values())] for name in names]
    return table(body if columns.keys() <= {"score"} else [["", *columns], *body])


def _made_by(result: Result) -> list[str]:
    if "versions" not in result:
        return []
    line, source = "bertjax {bertjax}, JAX {jax}".format(**result["versions"]), result.get("source")
    if source and source["revision"]:
        model = "starting model" if "step" in result else "model"
        line += (
            f", {model} at {'step' if source['kind'] == 'run' else 'revision'} {source['revision']}"
        )
    return ["", f"  {line}"]


def _is_subset(value: Any) -> bool:
    """Whether a report's value is the scores of some of the examples, as has_answer is."""
    return isinstance(value, dict) and isinstance(value.get("support"), int)


def _zero_shot(result: Result) -> list[str]:
    head = "{task} {split}, {data}: {n:,} {unit}".format(**result)
    if not result["complete"]:
        head += ", not the whole official set of {official_n:,}".format(**result)
    lines = [head, *_metrics(result), *_indented(notes.on_intervals(result))]
    for key, note in _ZERO_SHOT_NOTES.items():
        if result.get(key):
            lines.append("  " + note.format(**result))
    if "prompt" in result:
        lines += [f"\n[{n}] {result['prompt']}{text}" for n, text in enumerate(result["texts"], 1)]
    elif "texts" in result:
        lines.append("  --json has the texts")
    return lines


def _sweep(result: Result) -> list[str]:
    metric, settings = result["metric"], result["sweep"]
    axes = [key for key in ("learning_rate", "batch_size", "epochs") if key in settings[0]]

    def row(setting: Result) -> list[str]:
        mean, spread = (setting.get(key, {}).get(metric) for key in ("mean", "spread"))
        figures = [
            "diverged" if mean is None else _cell(mean),
            "" if spread is None else _cell(spread),
        ]
        return [*(f"{setting[key]:g}" for key in axes), str(len(setting["runs"])), *figures]

    head = [*axes, "seeds", f"mean {metric}", "standard deviation"]
    return table([head, *map(row, settings)])


def _floats(result: Result) -> Result:
    return {name: value for name, value in result.items() if isinstance(value, float)}


def _cell(value: Any) -> str:
    return f"{value:.4f}" if isinstance(value, float) else "" if value is None else str(value)
