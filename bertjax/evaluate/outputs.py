"""The files of --report and --errors: claimed before a model is run, and written at the end."""

import contextlib
import itertools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from bertjax.config import EvaluateConfig
from bertjax.errors import UserError
from bertjax.evaluate import page
from bertjax.evaluate.mistakes import Mistakes, mistakes_of
from bertjax.evaluate.paired import Judged
from bertjax.io import files, table_writers
from bertjax.io.models import model_files
from bertjax.sharding import hosts

log = logging.getLogger(__name__)

Write = Callable[[Sequence[Judged]], list[dict[str, Any]]]
"""Writes the files, and returns the reports."""


def flag_for_outcome(config: EvaluateConfig) -> str | None:
    """Returns any flag that was given and needs each example's prediction."""
    names = ("report", "errors", "other_models")
    return next((f"--{name.replace('_', '-')}" for name in names if getattr(config, name)), None)


@contextlib.contextmanager
def opened(config: EvaluateConfig) -> Iterator[Write]:
    """The files appear only if the block raises no error. Of several hosts, the first writes."""
    paths = {name: x for name in ("report", "errors") if (x := getattr(config, name)) is not None}
    if not paths:
        if config.overwrite:
            raise UserError("--overwrite is for --report and --errors. Give one, or leave it out.")
        yield lambda results: [each.report for each in results]
        return
    hosts.join(config.hosts)
    with contextlib.ExitStack() as stack:
        drafts: dict[str, BinaryIO] = {}

        def claim() -> None:
            for name, target in {name: _target(config, name) for name in paths}.items():
                drafts[name] = stack.enter_context(files.output_file(target, config.overwrite))

        def write(results: Sequence[Judged]) -> list[dict[str, Any]]:
            hosts.on_leader(lambda: _write(config, drafts, results))
            *others, last = (each.report for each in results)
            return [*others, last | {"wrote": list(paths.values())}]

        hosts.on_leader(claim)
        yield write


def _target(config: EvaluateConfig, name: str) -> Path:
    path = getattr(config, name)
    models = filter(None, (config.model, *config.other_models, config.reranker))
    data = filter(None, (config.data, config.passages, config.queries, config.judgements))
    inputs = list(map(str, itertools.chain(data, *map(model_files, models))))
    try:
        if name == "errors":
            return table_writers.table_target(path, inputs, config.overwrite)[0]
        if (target := files.local_path(path)).suffix.lower() not in (".html", ".htm"):
            raise UserError(f"--report is {path!r}. Give a name that ends in .html.")
        files.check_output_file(target, config.overwrite, inputs)
        return target
    except UserError as error:
        raise UserError(str(error).replace("another --out", f"another --{name}")) from None


def _write(config: EvaluateConfig, drafts: dict[str, BinaryIO], results: Sequence[Judged]) -> None:
    found = [mistakes_of(each.outcome) if each.outcome else None for each in results]
    if "report" in drafts:
        text = page.page(config.model, results, found)
        drafts["report"].write(text.encode(errors="backslashreplace"))
    if "errors" in drafts:
        _write_table(config, drafts["errors"], results, found)


def _write_table(
    config: EvaluateConfig,
    file: BinaryIO,
    results: Sequence[Judged],
    found: Sequence[Mistakes | None],
) -> None:
    _, form, zipped = table_writers.table_target(str(config.errors), (), config.overwrite)
    varying = [x for x in ("model", "data") if len({each.report.get(x) for each in results}) > 1]
    types: dict[str, Any] = dict.fromkeys([*varying, "place"])
    for mistakes in filter(None, found):
        types |= mistakes.types
    is_file = os.path.isfile(os.path.expanduser(config.data))
    marked = is_file and table_writers.is_marked(config.data)
    with table_writers.open_writer(file, form, zipped, types, marked) as write:
        for (report, _), own in zip(results, found, strict=True):
            if own is None:
                log.warning(f"No example of {report['data']} counts, so no mistake is listed.")
            for row in own.rows if own else ():
                write({name: report[name] for name in varying} | row)
