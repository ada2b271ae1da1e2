"""Scores a search against judgements or a table of pairs, and an embedder on scored pairs."""

import logging
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bertjax.checkpoints.embedder import Embedder
from bertjax.config import EvaluateConfig, Ranking, Reading
from bertjax.config.fields import fields_of, flatten
from bertjax.config.finetuning import EmbedderSpec
from bertjax.config.inference import Retrieval, TextReading, UseConfig
from bertjax.config.reading import InputReading
from bertjax.errors import UserError, plural, some_of
from bertjax.inference.model import Model
from bertjax.inference.ranking import ByVectors, Hit
from bertjax.inference.stages import Stages, load_stages
from bertjax.io import files
from bertjax.io.catalogues import find_address
from bertjax.labelled import search_files
from bertjax.labelled.items import Dataset, Item, text_key
from bertjax.labelled.search_files import Entry, Grades
from bertjax.labelled.user_files import SPLIT_NAMES
from bertjax.metrics import number_scores, retrieval_scores
from bertjax.sharding import hosts
from bertjax.tasks.outcomes import OUTCOME, of_search, of_similarities
from bertjax.tasks.vectors import pair_prompts

log = logging.getLogger(__name__)

TASK = "retrieval"
_FILES = ("passages", "queries", "judgements")
_IN_A_FOLDER = {
    "passages": ("corpus", "passages", "collection"),
    "queries": ("queries",),
    "judgements": ("qrels", "judgements", "judgments"),
}


class _Collection(NamedTuple):
    """Texts by their ids, and the judgements that refer to them."""

    name: str
    passages: dict[str, str]
    queries: dict[str, str]
    grades: Grades
    of_pairs: bool = False
    """Whether it is from a table of pairs, where a text's id is its `text_key`."""
    rows: Mapping[str, Item] = {}
    """For a table of pairs: the first row of each query."""


def refuse_others(config: EvaluateConfig, allowed: Collection[str], what: str) -> None:
    """Raises if any setting is given but the `allowed` and those that choose the data or model."""
    usual: tuple[str, ...] = (
        "task",
        "data",
        "split",
        "limit",
        "hosts",
        *fields_of(UseConfig, config),
    )
    usual += ("other_models", "report", "errors", "overwrite")
    for name, default in vars(EvaluateConfig()).items():
        if name not in (*usual, *allowed) and getattr(config, name) != default:
            raise UserError(f"--{name.replace('_', '-')} does not apply to {what}. Leave it out.")


def refuse_settings(config: EvaluateConfig) -> None:
    """Raises if a setting of retrieval is given, for use with other tasks."""
    for name, default in vars(Retrieval()).items():
        if getattr(config, name) != default:
            raise UserError(f"--{name.replace('_', '-')} is for --task {TASK}. Give that too.")


def has_pairs(config: EvaluateConfig, in_memory: bool) -> bool:
    """Whether the data is one table of pairs. Refuses the settings that its form would ignore."""
    if not config.at or min(config.at) < 1:
        raise UserError("--at needs one or more ranks, each at least 1.")
    if not (in_memory or (config.data and not _is_folder(config.data))):
        allowed = (*vars(TextReading()), *vars(Retrieval()), "label_column")
        refuse_others(config, allowed, f"{TASK} with a file of judgements")
        return False
    refuse_others(config, (*vars(Reading()), *vars(Retrieval()), "overlap"), TASK)
    if given := [name for name in (*_FILES, "query_column", "id_column") if getattr(config, name)]:
        raise UserError(
            "The data is a table of queries and passages, whose columns --text-column names in "
            f"that order. Leave out --{given[0].replace('_', '-')}."
        )
    return True


def _is_folder(path: str) -> bool:
    return bool(path) and not find_address(path) and files.any_path(path).is_dir()


def judged_report(config: EvaluateConfig) -> dict[str, Any]:
    """Searches all the passages for each query that has a relevant one, and returns the report."""
    found = _read(config)
    asked, told = _judged_queries(found)
    stages = load_stages(config, config, max(config.at))
    report = _searched(config, stages, found, asked) | told
    return {"task": TASK, "data": found.name, "n": report.pop("queries"), **report}


def pairs_report(config: EvaluateConfig, stages: Stages, dataset: Dataset) -> dict[str, Any]:
    """Searches for each distinct first text among all the others. A label is a pair's grade."""
    rows = {text_key(item.texts[0]): item for item in reversed(dataset.items)}
    found = _Collection(dataset.name, {}, {}, {}, of_pairs=True, rows=rows)
    for item in dataset.items:
        query, *passages = item.texts + item.choices
        found.queries.setdefault(text_key(query), query)
        found.passages.update((text_key(text), text) for text in passages)
        ids = text_key(query), text_key(passages[0])
        search_files.add_grade(found.grades, *ids, float(item.label), f"{item.place},")
    report = {"data": dataset.name, "n": len(dataset.items)}
    if all(item.label <= 0 for item in dataset.items):  # Rows that are scored apart may be so.
        log.warning(f"No passage is relevant in {plural(len(dataset.items), 'row')}: no score.")
        return report
    asked, told = _judged_queries(found)
    return report | _searched(config, stages, found, asked) | told


def _searched(
    config: EvaluateConfig, stages: Stages, found: _Collection, asked: list[str]
) -> dict[str, Any]:
    if config.limit:
        chosen = np.random.RandomState(0).permutation(len(asked))[: config.limit]
        asked = [asked[at] for at in sorted(chosen)]
    hosts.check_alike(flatten(config) | {"the data's sizes": [len(asked), len(found.passages)]})
    # Equal scores then go by id, as in sentence-transformers, and not by the file's order.
    passages = [Entry(n, text, id) for n, (id, text) in enumerate(sorted(found.passages.items()))]
    queries, grades = [found.queries[id] for id in asked], [found.grades[id] for id in asked]

    def ordered(results: Iterable[list[Hit]], count: int) -> list[list[Hit]]:
        pairs = zip(asked, results, strict=True)
        return [(_as_in_training(found, *x) if found.of_pairs else x[1])[:count] for x in pairs]

    def ids(results: list[list[Hit]]) -> list[list[str | None]]:
        return [[hit.id for hit in each] for each in results]

    # There are then enough others to replace the query's own text, and to win every tie.
    spare = 1 + max(map(len, grades)) if found.of_pairs else 0
    hits = ordered(stages.first.search(queries, passages, stages.first_k + spare), stages.first_k)
    at = sorted({*config.at})
    final = ordered(stages._replace(top_k=0).reranked(queries, hits), at[-1])
    report = {"queries": len(asked), "passages": len(passages)}
    scores: dict[str, Any] = report | retrieval_scores(ids(final), grades, at)
    items = [_query(found, id) for id in asked]
    scores[OUTCOME] = of_search(items, ids(final), grades, found.passages, at, found.of_pairs)
    if stages.second:
        reach = retrieval_scores(ids(hits), grades, [stages.first_k])[f"recall_at_{stages.first_k}"]
        scores["before_reranking"] = retrieval_scores(ids(hits), grades, at)
        scores["candidates"] = {"n": stages.first_k, "recall": reach}
    return scores


def _query(found: _Collection, id: str) -> Item:
    row = found.rows.get(id) or Item((), place=f"query {id}")
    return Item((found.queries[id],), id=id, place=row.place, group=row.group)


def _as_in_training(found: _Collection, query: str, hits: list[Hit]) -> list[Hit]:
    """Follows an embedder's dev score: a query does not find itself, and loses every tie."""
    grades = found.grades[query]
    others = (hit for hit in hits if hit.id != query or query in grades)
    return sorted(others, key=lambda hit: (-hit.score, grades.get(hit.id or "", 0)))


def _read(config: EvaluateConfig) -> _Collection:
    reading = InputReading(**fields_of(TextReading, config), label_column=config.label_column)
    paths, is_folder = {name: getattr(config, name) for name in _FILES}, _is_folder(config.data)
    if config.split and (not is_folder or config.judgements):
        raise UserError("--split chooses the judgements in a folder given as --data. Leave it out.")
    if is_folder:
        paths = {name: path or _in_folder(config, name) for name, path in paths.items()}
    if not all(paths.values()):
        raise UserError(
            "Give --passages, --queries and --judgements. Or give --data: a folder in BEIR's "
            "layout, or one table with a query and a passage in each row."
        )
    grades = search_files.read_judgements(paths["judgements"], reading)
    table = search_files.open_texts(paths["queries"], reading, config.query_column)
    queries = search_files.queries_of(table, config.query_column)
    table = search_files.open_texts(paths["passages"], reading, *config.text_column)
    passages = search_files.passages_of(table, config.text_column, config.id_column)
    return _Collection(
        paths["judgements"],
        search_files.texts_by_id(passages, "Name it with --id-column."),
        search_files.texts_by_id(queries, "Add one named id."),
        grades,
    )


def _in_folder(config: EvaluateConfig, what: str) -> str:
    """Finds a file by the start of its name. BEIR has the judgements in qrels/test.tsv."""
    folder, stems = files.any_path(config.data), _IN_A_FOLDER[what]

    def named(place: Path, names: Collection[str]) -> list[Path]:
        inside = sorted(place.iterdir()) if place.is_dir() else []
        return [x for x in inside if x.name.lower().partition(".")[0] in names and not x.is_dir()]

    found, wanted = named(folder, stems), f"{stems[0]}.jsonl"
    if what == "judgements":
        splits = [config.split] if config.split else ["test", "dev"]
        in_qrels = (named(folder / "qrels", SPLIT_NAMES[split].split("|")) for split in splits)
        found = next(filter(None, in_qrels), [] if config.split else found)
        wanted = f"qrels/{splits[0]}.tsv"
    if len(found) != 1:
        has = (
            f"several ({some_of([x.name for x in found])})" if found else f"no {wanted} or the like"
        )
        raise UserError(f"For the {what}, {config.data} has {has}. Give the file with --{what}.")
    return str(found[0])


def _judged_queries(found: _Collection) -> tuple[list[str], dict[str, int]]:
    """Returns the ids of the queries that can be scored, and counts what does not fit together."""
    relevant = {
        id: [p for p, grade in each.items() if grade > 0] for id, each in found.grades.items()
    }
    asked = [id for id in found.queries if relevant.get(id)]
    wanted = dict.fromkeys(passage for id in asked for passage in relevant[id])
    odd = {
        "unjudged_queries": [id for id in found.queries if not relevant.get(id)],
        "unknown_queries": [id for id in found.grades if id not in found.queries],
        "unknown_passages": [id for id in wanted if id not in found.passages],
    }
    if len(odd["unknown_passages"]) == len(wanted):
        what, texts = ("passages", found.passages) if asked else ("queries", found.queries)
        judged = wanted if asked else found.grades
        raise UserError(
            f"{found.name} gives none of the {what} a grade above 0. It names {_some(judged)}, and "
            f"the {what} are {_some(texts)}. Check that the files belong together."
        )
    meanings = {
        "unjudged_queries": "Queries with no relevant passage, which are left out",
        "unknown_queries": "Judged ids that no query has, which are left out",
        "unknown_passages": "Relevant ids that no passage has, which count as missed",
    }
    for name, ids in odd.items():
        if ids:
            log.warning(f"{meanings[name]}: {len(ids):,} ({_some(ids)}).")
    return asked, {name: len(ids) for name, ids in odd.items()}


def _some(ids: Collection[str]) -> str:
    return some_of([f"{id!r:.40}" for id in ids], 3) or "none"


def similarity_report(model: Model, embedder: Embedder, dataset: Dataset) -> dict[str, Any]:
    """Returns the correlations of the pairs' scores with the similarities of their vectors.
    The texts get the prompts that training would give them."""
    if (count := len(dataset.items[0].texts)) != 2:
        raise UserError(
            f"An example of {dataset.name} has {plural(count, 'text')}, but an embedder is scored "
            "on pairs. Name the two columns with --text-column."
        )
    own = EmbedderSpec(prompts=(*embedder.prompts.items(),), default_prompt=embedder.default_prompt)
    query, passage = pair_prompts(own)
    if query or passage:
        log.info(f"A pair's first text follows {query!r}, and its second {passage!r}.")
    ranker = ByVectors(model, embedder, Ranking(query_prompt=query, passage_prompt=passage))
    jobs = ((item.texts[0], [Entry(0, item.texts[1])]) for item in dataset.items)
    alike = [hit.score for [hit] in ranker.rerank(jobs, None)]
    scores = number_scores([item.label for item in dataset.items], alike)
    report = {"data": dataset.name, "n": len(alike), "similarity": embedder.similarity}
    report[OUTCOME] = of_similarities(dataset.items, alike)
    return report | {name: scores[name] for name in ("spearman", "pearson")}
