"""The table of zero-shot protocols, and the running of one from its settings to its report."""

import dataclasses
import difflib
import logging
from functools import partial

from bertjax.checkpoints.records import provenance
from bertjax.config import EvaluateConfig
from bertjax.config.evaluation import ZeroShot
from bertjax.config.fields import fields_of, flatten
from bertjax.errors import UserError, suggestion
from bertjax.evaluate import choices, generation, lambada, perplexity
from bertjax.evaluate.protocol import Protocol, Report, Trial, open_set
from bertjax.labelled.benchmark import Part, Split, plain_name
from bertjax.labelled.benchmarks import BENCHMARKS
from bertjax.labelled.items import Dataset
from bertjax.labelled.splitting import fingerprint, sample
from bertjax.sharding import hosts

log = logging.getLogger(__name__)

# The settings that apply to every task, to those that score texts, and to those that generate.
_FOR_ALL = (
    "model mesh dtype special_tokens compute task data split limit length batch_size variant hosts"
)
_SCORES = ("encoding", "pack")
_WRITES = ("encoding", "max_new_tokens")


def _part(size: int, *names: str, within: tuple[str, ...] = ()) -> Part:
    """`within` are the folders of the official archive that the files may lie in."""
    return Part((*names, *(f"{folder}/{name}" for folder in within for name in names)), size)


def _lines(splits: dict[Split, Part], detokenizer: str, *more_variants: str) -> Protocol:
    return Protocol(
        perplexity.read_lines,
        partial(perplexity.score, "word"),
        splits,
        "lines",
        takes=(*_SCORES, "stride", "detokenize"),
        variants=("whole", *more_variants),
        detokenizer=detokenizer,
        running_text=True,
        scores_each=False,
    )


def _bytes(name: str, denominator: str) -> Protocol:
    part = _part(perplexity.PART // perplexity.BLOCK, name, f"{name}.zip", f"{name}.txt")
    return Protocol(
        perplexity.read_blocks,
        partial(perplexity.score, denominator),
        {"test": part, "dev": part},
        "blocks of 1,000 bytes",
        takes=("pack", "stride"),
        variants=("whole",),
        running_text=True,
        scores_each=False,
    )


def _cbt(kind: str) -> Protocol:
    within = ("data", "CBTest/data")
    splits: dict[Split, Part] = {
        "dev": _part(2000, f"cbtest_{kind}_valid_2000ex.txt", within=within),
        "test": _part(2500, f"cbtest_{kind}_test_2500ex.txt", within=within),
    }
    read, score = choices.read_cbt, choices.score_cbt
    return Protocol(
        read, score, splits, "questions", (*_SCORES, "detokenize"), detokenizer="treebank"
    )


def _news(size: int, name: str, short: str) -> Part:
    tables = (f"{name}.csv", f"{name}.jsonl", f"{name}.parquet", f"{name}-00000-of-00001.parquet")
    return _part(size, *tables, f"all_{short}.txt", f"url_lists/all_{short}.txt")


def _wmt14(source: str, target: str) -> Protocol:
    def part(size: int, stem: str, sgml_stem: str, *within: str) -> Part:
        names = (f"{stem}.{source}", f"{stem}.{target}")
        sgml = (
            f"{sgml_stem}-{role}.{code}.sgm" for role in ("src", "ref") for code in ("en", "fr")
        )
        return _part(size, *names, *sgml, within=within)

    return Protocol(
        partial(generation.read_translation, source, target),
        partial(generation.score_translation, source, target),
        {
            "test": part(3003, "newstest2014", "newstest2014-fren", "test-full"),
            "dev": part(3000, "newstest2013", "newstest2013", "dev"),
        },
        "sentences",
        _WRITES,
        scores_each=False,
    )


# WikiText-2 and WikiText-103 differ only in their training text, and in the words that are <unk>.
_WIKITEXT = _lines(
    {
        "test": _part(4358, "wiki.test.raw", "wiki.test.tokens"),
        "dev": _part(3760, "wiki.valid.raw", "wiki.valid.tokens"),
    },
    "wikitext",
    "articles",
    "joined-rows",
)
_HELD_OUT = ("heldout-monolingual.tokenized.shuffled",)

PROTOCOLS = {
    "wikitext2": _WIKITEXT,
    "wikitext103": _WIKITEXT,
    "ptb": _lines(
        {
            "test": _part(3761, "ptb.test.txt", within=("data",)),
            "dev": _part(3370, "ptb.valid.txt", within=("data",)),
        },
        "ptb",
    ),
    "1bw": _lines(
        {"test": _part(6075, "news.en.heldout-00000-of-00050", within=_HELD_OUT)}, "treebank"
    ),
    "enwik8": _bytes("enwik8", "byte"),
    "text8": _bytes("text8", "character"),
    "lambada": Protocol(
        lambada.read,
        lambada.score,
        {
            "test": _part(5153, "lambada_test.jsonl", "lambada_test_plain_text.txt"),
            "dev": _part(4869, "lambada_development_plain_text.txt"),
        },
        "passages",
        (*_SCORES, "detokenize"),
        detokenizer="treebank",
    ),
    "cbt-cn": _cbt("CN"),
    "cbt-ne": _cbt("NE"),
    "winograd": Protocol(
        choices.read_winograd,
        choices.score_winograd,
        {"test": _part(choices.WSC_SIZE, "WSCollection.xml")},
        "schemas",
        ("pack",),
    ),
    "hellaswag": Protocol(
        choices.read_hellaswag,
        choices.score_hellaswag,
        {"dev": _part(10_042, "hellaswag_val.jsonl", within=("data",))},
        "examples",
        _SCORES,
    ),
    "coqa": Protocol(
        generation.read_coqa,
        generation.score_coqa,
        {"dev": _part(7983, "coqa-dev-v1.0.json")},
        "questions",
        _WRITES,
    ),
    "cnn-dailymail": Protocol(
        generation.read_summaries,
        generation.score_summaries,
        {"test": _news(11_490, "test", "test"), "dev": _news(13_368, "validation", "val")},
        "articles",
        (*_WRITES, "seed"),
        generation.SUMMARY_VARIANTS,
    ),
    "wmt14-en-fr": _wmt14("en", "fr"),
    "wmt14-fr-en": _wmt14("fr", "en"),
    "natural-questions": Protocol(
        generation.read_natural,
        generation.score_natural,
        {"dev": _part(3610, "NQ-open.dev.jsonl")},
        "questions",
        (*_WRITES, "pack"),
    ),
    "story": Protocol(
        generation.read_story,
        generation.score_story,
        {"test": _part(generation.STORY_SAMPLES, "prompt.txt")},
        "samples",
        (*_WRITES, "seed"),
        own_items=generation.STORY_ITEMS,
        scores_each=False,
    ),
}


def find_protocol(name: str | None) -> str | None:
    """The key in PROTOCOLS of a name in any case and punctuation: WikiText-2 is wikitext2."""
    return next((key for key in PROTOCOLS if plain_name(key) == plain_name(name or "")), None)


def run(name: str, config: EvaluateConfig) -> Report:
    """Scores the model on the zero-shot task `name`."""
    protocol, config = PROTOCOLS[name], dataclasses.replace(config, task=name)
    _check(protocol, config)
    opened = open_set(protocol, config)
    whole = Dataset(opened.name, "lm", opened.items)
    hosts.check_alike(flatten(config) | {"the data's hash": fingerprint(whole)})
    count = config.limit or len(whole.items)
    items = whole.items[:count] if protocol.running_text else sample(whole, count).items
    trial = Trial(protocol, config)
    report = {
        "task": name,
        "data": opened.name,
        "split": opened.split,
        "n": len(items),
        "unit": protocol.unit,
        "official_n": opened.official,
        "complete": len(items) == len(whole.items) == opened.official,
        **({"variant": trial.variant} if protocol.variants else {}),
        **protocol.score(trial, items),
        "source": trial.model.source if trial.used_model else None,
        "versions": provenance(),
    }
    trial.counts.report(opened.name)
    if report.get("cut"):
        log.warning(
            f"{report['cut']:,} of {len(items):,} {protocol.unit} were cut to fit a context of "
            f"{trial.length:,} tokens."
        )
    return report


def _check(protocol: Protocol, config: EvaluateConfig) -> None:
    allowed, usual = {*_FOR_ALL.split(), *protocol.takes}, EvaluateConfig()
    allowed |= {"other_models"} if protocol.scores_each else set()
    for name, value in fields_of(EvaluateConfig, config).items():
        if name not in allowed and value != getattr(usual, name):
            raise UserError(f"{_flag(name)} means nothing for {config.task}. Leave it out.")
    if config.variant is not None and config.variant not in protocol.variants:
        advice = suggestion(config.variant, protocol.variants)
        raise UserError(
            f"{config.task} has no variant {config.variant}. "
            + (advice if protocol.variants else "Leave out --variant.")
        )


def refuse_settings(config: EvaluateConfig, may_generate: bool) -> None:
    """Raises if a zero-shot flag is given, for use with other tasks. One that `may_generate`
    checks the flags of generation itself."""
    for name, value in fields_of(ZeroShot, config).items():
        is_shared = may_generate and name in ("max_new_tokens", "seed")
        if value != getattr(ZeroShot(), name) and not is_shared:
            raise UserError(f"{_flag(name)} is for zero-shot tasks. Leave it out.")


def with_protocols(error: UserError, name: str) -> UserError:
    """Adds the zero-shot tasks to the choices in the error for an unknown task."""
    first, _, choices = str(error).partition("\n")
    nearest = difflib.get_close_matches(name.lower(), [*PROTOCOLS, *BENCHMARKS, "retrieval"], n=1)
    if nearest and nearest[0] not in BENCHMARKS:
        first = f"There is no task {name}. Did you mean {nearest[0]}?"
    others = f"The zero-shot tasks are {', '.join(PROTOCOLS)}. For a search, give retrieval."
    others += " For a BERT's masked loss on a corpus, give mlm."
    return UserError(f"{first}\n{choices} {others}")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
