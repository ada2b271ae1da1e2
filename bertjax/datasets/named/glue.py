"""The nine GLUE tasks, and the pieces that other benchmarks share with them."""

from typing import Any

from bertjax.datasets.named.benchmark import Benchmark, Columns, Part, Recipe, numbered, splits
from bertjax.datasets.named.rows import read_rows

RECIPE = Recipe(epochs=3, batch_size=32, learning_rate=2e-5, length=128)
PAIR = ("sentence1|premise|text_a", "sentence2|hypothesis|hypo|text_b")
INFERENCE = ("entailment", "neutral", "contradiction")
_ENTAILMENT = ("entailment", "not_entailment")


def _task(name: str, file: str, sizes: tuple[int, int, int], **facts: Any) -> Benchmark:
    facts = {"kind": "classify", "submissions": {"": f"{file}.tsv"}, **facts}
    parts = splits(sizes, "{split}.tsv")
    return Benchmark(name, reader=read_rows, splits=parts, recipe=RECIPE, **facts)


# fmt: off
GLUE = (
    _task("cola", "CoLA", (8_551, 1_043, 1_063), metric="mcc",
          columns=Columns(("sentence",), headless=("source", "label", "mark", "sentence")),
          **numbered("unacceptable", "acceptable"), positive="acceptable"),
    _task("sst2", "SST-2", (67_349, 872, 1_821), columns=Columns(("sentence",)),
          **numbered("negative", "positive"), positive="positive"),
    _task("mrpc", "MRPC", (3_668, 408, 1_725), symmetric=True,
          columns=Columns(("#1 String|sentence1", "#2 String|sentence2"), "Quality|label"),
          **numbered("not_equivalent", "equivalent"), positive="equivalent"),
    _task("stsb", "STS-B", (5_749, 1_500, 1_379), kind="regress", metric="spearman",
          columns=Columns(PAIR, "score|label"), symmetric=True),
    _task("qqp", "QQP", (363_846, 40_430, 390_965), metric="f1", symmetric=True,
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
    _task("qnli", "QNLI", (104_743, 5_463, 5_463), columns=Columns(("question", "sentence")),
          labels=_ENTAILMENT, positive="entailment"),
    _task("rte", "RTE", (2_490, 277, 3_000), columns=Columns(PAIR),
          labels=_ENTAILMENT, positive="entailment"),
    _task("wnli", "WNLI", (635, 71, 146), columns=Columns(PAIR),
          **numbered("not_entailment", "entailment"), positive="entailment"),
)
# fmt: on
