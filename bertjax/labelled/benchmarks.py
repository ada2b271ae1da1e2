"""The named benchmarks, and the reading of a split. docs/benchmarks.md sources each recipe."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from bertjax.errors import UserError
from bertjax.io import files
from bertjax.io.delimited import Dialect
from bertjax.labelled.benchmark import (
    Benchmark,
    Columns,
    Part,
    Recipe,
    Split,
    choose_file,
    find_folder,
    find_part,
    language_of,
    numbered,
    plain_name,
    splits,
)
from bertjax.labelled.benchmark_readers import (
    read_answers,
    read_intents,
    read_race,
    read_rows,
    read_tags,
    read_trees,
)
from bertjax.labelled.conll import tag_names
from bertjax.labelled.items import Dataset, Item

log = logging.getLogger(__name__)

_CSV = Dialect(",")
RECIPE = Recipe(epochs=3, batch_size=32, learning_rate=2e-5, length=128)
PAIR = ("sentence1|premise|text_a", "sentence2|hypothesis|hypo|text_b")
INFERENCE = ("entailment", "neutral", "contradiction")
_ENTAILMENT = ("entailment", "not_entailment")


def _glue(name: str, file: str, sizes: tuple[int, int, int], **facts: Any) -> Benchmark:
    """A GLUE task, whose predictions the GLUE server takes as `file`.tsv."""
    facts = {"kind": "classify", "submissions": {"": f"{file}.tsv"}, **facts}
    parts = splits(sizes, "{split}.tsv")
    return Benchmark(name, reader=read_rows, splits=parts, recipe=RECIPE, **facts)


# fmt: off
GLUE = (
    _glue("cola", "CoLA", (8_551, 1_043, 1_063), metric="mcc",
          columns=Columns(("sentence",), headless=("source", "label", "mark", "sentence")),
          **numbered("unacceptable", "acceptable"), positive="acceptable"),
    _glue("sst2", "SST-2", (67_349, 872, 1_821), columns=Columns(("sentence",)),
          **numbered("negative", "positive"), positive="positive"),
    _glue("mrpc", "MRPC", (3_668, 408, 1_725), symmetric=True,
          columns=Columns(("#1 String|sentence1", "#2 String|sentence2"), "Quality|label"),
          **numbered("not_equivalent", "equivalent"), positive="equivalent"),
    _glue("stsb", "STS-B", (5_749, 1_500, 1_379), kind="regress", metric="spearman",
          columns=Columns(PAIR, "score|label"), symmetric=True),
    _glue("qqp", "QQP", (363_846, 40_430, 390_965), metric="f1", symmetric=True,
          columns=Columns(("question1", "question2"), "is_duplicate|label", broken_rows=True),
          **numbered("not_duplicate", "duplicate"), positive="duplicate"),
    Benchmark(
        "mnli", "classify", read_rows,
        {
            "train": (Part(("train.tsv", "multinli_1.0_train.jsonl"), 392_702),),
            "dev": (
                Part(("dev_matched.tsv", "multinli_1.0_dev_matched.jsonl"), 9_815, "dev_matched"),
                Part(("dev_mismatched.tsv", "multinli_1.0_dev_mismatched.jsonl"), 9_832,
                     "dev_mismatched"),
            ),
            "test": (
                Part(("test_matched.tsv",), 9_796, "test_matched"),
                Part(("test_mismatched.tsv",), 9_847, "test_mismatched"),
                Part(("diagnostic.tsv", "../diagnostic/diagnostic.tsv"), 1_104, "diagnostic"),
            ),
        },
        RECIPE, Columns(PAIR, "gold_label|label", undecided="-"), INFERENCE,
        folders=("multinli_1.0",),
        submissions={"mismatched": "MNLI-mm.tsv", "matched": "MNLI-m.tsv", "diagnostic": "AX.tsv"},
    ),
    _glue("qnli", "QNLI", (104_743, 5_463, 5_463), columns=Columns(("question", "sentence")),
          labels=_ENTAILMENT, positive="entailment"),
    _glue("rte", "RTE", (2_490, 277, 3_000), columns=Columns(PAIR),
          labels=_ENTAILMENT, positive="entailment"),
    _glue("wnli", "WNLI", (635, 71, 146), columns=Columns(PAIR),
          **numbered("not_entailment", "entailment"), positive="entailment"),
)
# fmt: on


_SQUAD = Recipe(3, 32, 5e-5, 384, stride=128)
_SWAG = Recipe(3, 16, 2e-5, 128)
_TAGGING = Recipe(3, 32, 5e-5, 128)
_XNLI = Recipe(2, 32, 5e-5, 128)

_BARE_PAIR = ("sentence1", "sentence2", "label")
_ENDINGS = ("ending0", "ending1", "ending2", "ending3")
_ENTITIES = ("O", *(f"{p}-{kind}" for kind in ("LOC", "MISC", "ORG", "PER") for p in "BI"))
_ATIS = splits((4_478, 500, 893), "{split}", dev=("valid",))
_SNIPS = splits((13_084, 700, 700), "{split}", dev=("valid",))
_XQUAD = ("xquad.{language}.json",)

# fmt: off
_TABLE = (
    *GLUE,
    Benchmark("sst5", "classify", read_trees,
              splits((8_544, 1_101, 2_210), "{split}.txt"), RECIPE, folders=("trees",),
              **numbered("very_negative", "negative", "neutral", "positive", "very_positive")),
    Benchmark("squad", "span", read_answers,
              splits((87_599, 10_570, None), train=("train-v1.1.json",), dev=("dev-v1.1.json",)),
              _SQUAD, metric="f1"),
    Benchmark("squad2", "span", read_answers,
              splits((130_319, 11_873, None), train=("train-v2.0.json",), dev=("dev-v2.0.json",)),
              replace(_SQUAD, epochs=2, batch_size=48), metric="f1", answer_rule="squad2",
              folders=("squad",)),
    Benchmark("xquad", "span", read_answers, splits((None, 1_190, 1_190), dev=_XQUAD, test=_XQUAD),
              _SQUAD, metric="f1", multilingual=True),
    Benchmark("swag", "choice", read_rows,
              splits((73_546, 20_006, 20_005), "{split}.csv", "data/{split}.csv",
                     dev=("val.csv", "data/val.csv")), _SWAG,
              Columns(("sent1",), choices=tuple(f"sent2+{e}" for e in _ENDINGS), dialect=_CSV),
              folders=("swagaf",)),
    Benchmark("codah", "choice", read_rows, splits((1_665, 556, 555), "{split}.tsv"), _SWAG,
              Columns(("prompt",), choices=_ENDINGS,
                      headless=("category", "prompt", *_ENDINGS, "label"))),
    Benchmark("race", "choice", read_race,
              splits((87_866, 4_887, 4_934), "{split}", "RACE.{split}.tar", "RACE.tar"),
              replace(_SWAG, length=512)),
    Benchmark("storycloze", "choice", read_rows,
              splits((1_871, None, 1_871), train=("*val*2016*.csv",),
                     test=("*_test_test*2016*.csv",)),
              _SWAG,
              Columns(("+".join(f"InputSentence{n}" for n in "1234"),), "AnswerRightEnding",
                      ("RandomFifthSentenceQuiz1", "RandomFifthSentenceQuiz2"),
                      first_choice=1, dialect=_CSV),
              folders=("rocstories",)),
    Benchmark("snli", "classify", read_rows,
              splits((549_367, 9_842, 9_824), "snli_1.0_{split}.jsonl", "snli_1.0_{split}.txt",
                     "{split}.tsv", "{split}.jsonl"), RECIPE,
              Columns(PAIR, "gold_label|label", undecided="-"), INFERENCE, folders=("snli_1.0",)),
    Benchmark("scitail", "classify", read_rows,
              splits((23_596, 1_304, 2_126), "tsv_format/scitail_1.0_{split}.tsv",
                     "snli_format/scitail_1.0_{split}.txt", "scitail_1.0_{split}.tsv",
                     "scitail_1.0_{split}.txt", "{split}.jsonl"), RECIPE,
              Columns(PAIR, "gold_label|label", headless=_BARE_PAIR), ("entailment", "neutral"),
              {"entails": "entailment", "not_entailment": "neutral"}, positive="entailment",
              folders=("SciTailV1", "SciTailV1.1")),
    Benchmark("conll2003", "tag", read_tags,
              splits((14_041, 3_250, 3_453), "{split}.txt", train=("eng.train",),
                     dev=("eng.testa", "valid.txt"), test=("eng.testb",)),
              replace(_TAGGING, length=512), labels=_ENTITIES, metric="f1", document_context=True,
              folders=("conll03",)),
    Benchmark("conllu", "tag", read_tags,
              splits((None, None, None), "*-ud-{split}.conllu", "{split}.conllu"), _TAGGING,
              open_labels=True),
    Benchmark("atis", "tag", read_tags, _ATIS, _TAGGING, metric="f1", open_labels=True),
    Benchmark("atis-intent", "classify", read_intents, _ATIS, _TAGGING, open_labels=True,
              folders=("atis",)),
    Benchmark("snips", "tag", read_tags, _SNIPS, _TAGGING, metric="f1", open_labels=True),
    Benchmark("snips-intent", "classify", read_intents, _SNIPS, _TAGGING, folders=("snips",)),
    Benchmark("xnli", "classify", read_rows,
              splits((392_702, 2_490, 5_010), "{split}-{language}.tsv",
                     train=tuple(f"{folder}multinli.train.{{language}}.tsv"
                                 for folder in ("", "multinli/", "XNLI-MT-1.0/multinli/")),
                     dev=("xnli.dev.tsv", "XNLI-1.0/xnli.dev.tsv"),
                     test=("xnli.test.tsv", "XNLI-1.0/xnli.test.tsv")), _XNLI,
              Columns(PAIR, "gold_label|label", headless=_BARE_PAIR), INFERENCE,
              {"contradictory": "contradiction"}, multilingual=True),
    Benchmark("pawsx", "classify", read_rows,
              splits((49_401, 2_000, 2_000), "{split}-{language}.tsv",
                     train=("{language}/train.tsv", "{language}/translated_train.tsv"),
                     dev=("{language}/dev_2k.tsv",), test=("{language}/test_2k.tsv",)), RECIPE,
              Columns(PAIR, headless=_BARE_PAIR, broken_rows=True), symmetric=True,
              **numbered("not_paraphrase", "paraphrase"), positive="paraphrase",
              multilingual=True, folders=("x-final",)),
    Benchmark("chnsenticorp", "classify", read_rows,
              splits((9_600, 1_200, 1_200), "{split}.tsv"), replace(RECIPE, length=256),
              Columns(("text_a|text|review",)), **numbered("negative", "positive"),
              positive="positive"),
    Benchmark("lcqmc", "classify", read_rows,
              splits((238_766, 8_802, 12_500), "{split}.tsv", "{split}.txt"), RECIPE,
              Columns(PAIR, headless=_BARE_PAIR), **numbered("not_equivalent", "equivalent"),
              positive="equivalent", symmetric=True),
    Benchmark("dbqa", "classify", read_rows,
              splits((181_882, 40_995, 81_536), "{split}.tsv"), replace(RECIPE, length=512),
              Columns(PAIR), **numbered("no_answer", "answer"), positive="answer", ranked=True,
              metric="mrr", folders=("nlpcc-dbqa",)),
    Benchmark("msra", "tag", read_tags,
              splits((45_000, None, 3_442), "msra_{split}_bio", "{split}", "{split}.txt",
                     dev=("val",)),
              replace(_TAGGING, length=256), metric="f1", folders=("msra-ner",)),
)
# fmt: on

BENCHMARKS = {benchmark.name: benchmark for benchmark in _TABLE}

_ALIASES = {
    **dict.fromkeys(("squad1", "squad11", "squadv1", "squadv11"), "squad"),
    **dict.fromkeys(("squad20", "squadv2", "squadv20"), "squad2"),
    "multinli": "mnli",
    "conll03": "conll2003",
    "msraner": "msra",
    **{plain_name(name): name for name in BENCHMARKS},
}


def find_benchmark(name: str) -> Benchmark | None:
    """The benchmark of this name, whatever its case and punctuation: SST-2 is sst2."""
    return BENCHMARKS.get(_ALIASES.get(plain_name(name), ""))


def read_split(
    benchmark: Benchmark,
    path: str,
    split: Split,
    encoding: str | None = None,
    language: str | None = None,
) -> list[Dataset]:
    """Returns a data set for each official part and language; none if a folder lacks the split.

    `path` is a file, the benchmark's folder or its parent. Training is in one language.
    """
    local = files.local_path(path)
    if not local.exists():
        raise UserError(f"There is no file or folder {path}. Check the path.")
    if language and not benchmark.multilingual:
        raise UserError(f"{benchmark.name} has no languages to choose from. Leave out {language}.")
    language = language.lower() if language else None
    parts = benchmark.splits.get(split, ())
    # ATIS and RACE keep each split in a folder, which is then that split's file.
    own_folder = any(local.name in part.files for part in parts)
    if not local.is_dir() or (own_folder and not find_part(local, parts[0])):
        if language and (code := language_of(benchmark, local)) not in (None, language):
            raise UserError(
                f"By its name, {path} is in the language {code}, not {language}. Give that "
                "language's file, or leave out --language."
            )
        sizes = [part.size for part in parts if part.size]
        return _read(benchmark, local, local.name, split, sizes, encoding, language)

    home, datasets = find_folder(benchmark, local), []
    for part in parts:
        found = find_part(home, part)
        sizes = [part.size] if part.size else []
        # A file that holds every language makes those with one each needless.
        for code in [""] if "" in found else _languages(list(found), language, split, home):
            file = choose_file(found[code], part, split)
            name = (part.name or split) + (f"_{code}" if code else "")
            datasets += _read(benchmark, file, name, split, sizes, encoding, language)
    return datasets


def _languages(found: list[str], wanted: str | None, split: Split, where: Path | str) -> list[str]:
    """The languages to read: the `wanted` one, one for training, or else all, English first."""
    ordered = sorted(found, key=lambda code: (code != "en", code))
    if not ordered or (wanted is None and (split != "train" or len(ordered) == 1)):
        return ordered
    if (wanted or "en") not in ordered:
        raise UserError(
            f"{where} has no {split} set in the language {wanted or 'en'}. "
            f"Choose from: {', '.join(ordered)}."
        )
    return [wanted or "en"]


def _read(
    benchmark: Benchmark,
    file: Path,
    name: str,
    split: Split,
    sizes: list[int],
    encoding: str | None,
    language: str | None,
) -> list[Dataset]:
    items = benchmark.reader(benchmark, str(file), split, encoding)
    return checked_sets(benchmark, items, file, name, split, sizes, language)


def checked_sets(
    benchmark: Benchmark,
    items: list[Item],
    file: Path | str,
    name: str,
    split: Split,
    sizes: list[int],
    language: str | None,
) -> list[Dataset]:
    """Makes a data set for each language, with the benchmark's labels. An unofficial size warns."""
    if not items:
        raise UserError(f"{file} holds no {benchmark.name} examples. Give the original file.")
    unlabelled = [item for item in items if item.label is None]
    if unlabelled and (split == "train" or len(unlabelled) < len(items)):
        raise UserError(f"{unlabelled[0].place} has no label. Give a file that labels every row.")
    if benchmark.labels and not unlabelled:
        items = [_with_known_label(benchmark, item) for item in items]

    sets = {name: items}
    if benchmark.multilingual and items[0].part:
        codes = _languages(list({item.part for item in items}), language, split, file)
        sets = {f"{name}_{c}": [replace(i, part="") for i in items if i.part == c] for c in codes}
    for title, some in sets.items():
        if sizes and len(some) not in sizes:
            log.warning(
                "%s has %s examples, but the official %s %s set has %s. "
                "Scores will not compare with published ones.",
                *(file if len(sets) == 1 else title, f"{len(some):,}", benchmark.name, split),
                " or ".join(f"{size:,}" for size in sizes),
            )
    labels = benchmark.labels or _labels_in(benchmark, items)
    return [
        Dataset(title, benchmark.kind, some, labels, benchmark.spellings, benchmark.open_labels)
        for title, some in sets.items()
    ]


def _with_known_label(benchmark: Benchmark, item: Item) -> Item:
    if benchmark.kind == "tag":
        given = item.label
    else:
        label = item.label.lower()
        given = [benchmark.spellings.get(label, label)]
        item = replace(item, label=given[0])
    for label in given:
        if label not in benchmark.labels:
            raise UserError(
                f"{item.place}: {label!r} is not a label of {benchmark.name}. "
                f"Use one of: {', '.join([*benchmark.spellings, *benchmark.labels])}."
            )
    return item


def _labels_in(benchmark: Benchmark, items: list[Item]) -> tuple[str, ...]:
    if benchmark.kind == "tag":
        return tag_names(items)
    if benchmark.kind == "classify":
        return tuple(sorted({item.label for item in items} - {None}))
    return ()
