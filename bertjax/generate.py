"""The generate command: the continuations of a prompt, or of each row of a file."""

import collections
import contextlib
import hashlib
import json
import logging
from collections.abc import Iterator
from typing import TypedDict

import jax

from bertjax.config import GenerateConfig, Reading, Sampling
from bertjax.config.fields import checked, fields_of, flatten
from bertjax.config.inference import TextReading, check_no_reading
from bertjax.errors import UserError
from bertjax.inference.completing import complete
from bertjax.inference.continuation import Generation
from bertjax.inference.model import load
from bertjax.io.models import check_model_survives
from bertjax.labelled.inputs import InputRow, Inputs
from bertjax.labelled.outputs import file_version, open_outputs, report_bad_rows, unchanging
from bertjax.labelled.prompts import open_prompts, template_for
from bertjax.sharding import hosts
from bertjax.sharding.hosts import join
from bertjax.terminal import counted, show_log

__all__ = ["Written", "run"]

log = logging.getLogger("bertjax.generate")

Completed = Iterator[tuple[InputRow, list[Generation]]]


class Written(TypedDict):
    """The summary of a file of completions."""

    out: str
    rows: int
    """The input's rows. With several samples, each has a row in the file for each."""
    errors: int
    """The rows with an error in place of a completion."""
    unfinished: int
    """The completions that were cut at max_new_tokens."""


def run(config: GenerateConfig) -> Iterator[Generation] | list[Written]:
    """Returns a stream of each prompt's continuations, in the order of the prompts. A file's bad
    row keeps its places, with the reason in `error`.

    With config.out, the rows are written to that file at once, and the one result is a summary.
    """
    show_log()
    config = checked(config)
    if (config.prompt is None) == (config.input is None):
        raise UserError("Give either --prompt TEXT or --input FILE.")
    if config.input is None:
        check_no_reading(config)
    join(config.hosts)
    hosts.check_alike(flatten(config))
    model = load(config.model, **config.placement)
    settings = fields_of(Sampling, config)
    if config.input is None:
        return model.generate(iter([config.prompt or ""]), **settings)
    sampling = model._sampling(Sampling(**settings))
    reading = Reading(**fields_of(TextReading, config), template=config.template)
    version = file_version(config.input)
    inputs = open_prompts(config.input, reading, model._read_as, keeps_empty=config.out is None)
    inputs = unchanging(inputs, version)
    if jax.process_count() > 1:
        content = hashlib.sha256()
        for row in inputs:
            content.update(json.dumps(row.item and row.item.texts).encode())
        hosts.check_alike({"the input's hash": content.hexdigest()})
    completed = complete(model._decoder, inputs, sampling, template_for(reading, model._read_as))
    if config.out is None:
        return _generations(completed, config.samples)
    return [_write(config, config.out, inputs, completed)]


def _generations(completed: Completed, samples: int) -> Iterator[Generation]:
    counts: collections.Counter[str] = collections.Counter()
    for row, made in completed:
        counts.update(rows=1, bad=not made)
        prompt = row.item.texts[0] if row.item else ""
        yield from made or (
            Generation(prompt, "", [], "error", row.problem) for _ in range(samples)
        )
    report_bad_rows(counts["bad"], counts["rows"])


def _write(config: GenerateConfig, out: str, inputs: Inputs, completed: Completed) -> Written:
    """Every host generates, and the first one writes."""
    fields: dict[str, type] = {"completion": str, "finish": str}
    fields = {"sample": int} | fields if config.samples > 1 else fields
    summary = Written(out=out, rows=0, errors=0, unfinished=0)
    writers = []
    with contextlib.ExitStack() as stack:

        def begin() -> None:
            check_model_survives(out, config.model)
            writers.append(stack.enter_context(open_outputs(out, inputs, fields, config.overwrite)))

        hosts.on_leader(begin)
        for row, made in counted(completed, "rows"):
            summary["rows"] += 1
            summary["errors"] += not made
            summary["unfinished"] += sum(each.finish == "length" for each in made)
            results = [{"completion": each.text, "finish": each.finish} for each in made]
            for write in writers:
                for number, result in enumerate(results or [{}] * config.samples, 1):
                    write(row, {"sample": number, **result})
        hosts.on_leader(stack.close)
    report_bad_rows(summary["errors"], summary["rows"])
    if summary["unfinished"]:
        log.warning(
            f"Completions that were cut, and have the finish length: {summary['unfinished']:,}. "
            "To let them end, raise --max-new-tokens or give --stop."
        )
    return summary
