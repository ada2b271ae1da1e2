"""evaluate's intervals, its comparison of models, its page and its table of mistakes."""

import csv
import json
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
import transformers
from sklearn import metrics

import bertjax
from bertjax import measures
from bertjax.cli import reports
from bertjax.cli.main import main
from bertjax.config import EvaluateConfig
from bertjax.errors import UserError
from bertjax.evaluate import paired
from bertjax.labelled.items import Dataset, Item
from bertjax.labelled.schemas import CLASSIFY
from bertjax.labelled.seen import Seen, hashes_of
from bertjax.metrics import class_scores
from bertjax.tasks.outcomes import Outcome, with_intervals
from tests.support import exhaustive
from tests.tiny_embedders import scored_pairs, triples, write_embedder
from tests.tiny_models import COLOURS, rows_for, write_rows

pytestmark = pytest.mark.usefixtures("quick_compiles")

LABELS = ["<b>no</b>", '=yes" onclick="x']
SCRIPT = "=1+1 </td><script>alert(1)</script> red cat sat the old dog ran 很好"
HEADS = {
    "classify": ("SequenceClassification", COLOURS, {}),
    "multilabel": (
        "SequenceClassification",
        [*COLOURS, "cool"],
        {"problem_type": "multi_label_classification"},
    ),
    "regress": ("SequenceClassification", ["LABEL_0"], {"problem_type": "regression"}),
    "tag": ("TokenClassification", ["O", *(f"B-{name}" for name in COLOURS)], {}),
    "span": ("QuestionAnswering", ["LABEL_0", "LABEL_1"], {}),
    "choice": ("MultipleChoice", ["LABEL_0"], {}),
}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.texts.append(data)


def with_head(bert, folder, head, labels, options, seed=1):
    torch.manual_seed(seed)
    shutil.copytree(bert, folder)
    options = {"initializer_range": 0.5, "id2label": dict(enumerate(labels)), **options}
    config = transformers.AutoConfig.from_pretrained(folder, **options)
    getattr(transformers, f"BertFor{head}")(config).save_pretrained(folder)
    return str(folder)


def run(model, data, **settings):
    return bertjax.evaluate.run(EvaluateConfig(model=model, data=data, mesh="data=1", **settings))


@pytest.fixture(scope="module")
def two(tiny_model, tmp_path_factory):
    """Two classifiers, a file, and each model's probability of the second label for each row."""
    folder, bert = tmp_path_factory.mktemp("two"), tiny_model("bert")
    models = [
        with_head(bert, folder / f"<i>{seed}", "SequenceClassification", LABELS, {}, seed)
        for seed in (1, 5)
    ]
    texts = [SCRIPT, *dict.fromkeys(row["text"] for row in rows_for("classify", 59))]
    tokenizer = transformers.AutoTokenizer.from_pretrained(models[0])
    inputs = tokenizer(texts, return_tensors="pt", padding=True, truncation=True, max_length=32)
    load = transformers.BertForSequenceClassification.from_pretrained
    chances = [load(x)(**inputs).logits.double().softmax(1)[:, 1].detach().numpy() for x in models]
    true = np.array([chances[0][0] < 0.5, *(np.arange(1, len(texts)) % 3 == 0)])
    rows = [
        {"text": text, "label": LABELS[int(label)], "customer": f"c{at // 4}"}
        for at, (text, label) in enumerate(zip(texts, true, strict=True))
    ]
    return models, write_rows(folder / "<u>new.csv", rows), texts, true, chances


def test_a_classifier_gets_its_scores_a_page_and_its_mistakes(two, tmp_path):
    (model, _), data, texts, true, (chances, _) = two
    page, errors = tmp_path / "new" / "page.html", tmp_path / "errors.csv"
    [report] = run(model, data, report=page, errors=errors, group_column="customer", length=32)
    assert report["positive"] == LABELS[1] and report["wrote"] == [str(page), str(errors)]
    assert report["f1"] == pytest.approx(metrics.f1_score(true, chances > 0.5))
    assert report["roc_auc"] == pytest.approx(metrics.roc_auc_score(true, chances), abs=0.005)
    assert report["resampled"] == {"n": 15, "unit": "groups"}
    low, high = report["intervals"]["f1"]
    assert f"{low:.4f} to {high:.4f}" in reports.report(report)

    wrong, sure = np.flatnonzero((chances > 0.5) != true), np.maximum(chances, 1 - chances)
    rows = list(csv.DictReader(errors.open()))
    found = [int(row["place"].rpartition(" ")[2]) - 2 for row in rows]
    assert sorted(found) == wrong.tolist()
    confidences = [float(row["confidence"]) for row in rows]
    assert confidences == sorted(confidences, reverse=True) == pytest.approx(sure[found], abs=1e-4)
    assert [row["text"] for row in rows] == ["'" * (at == 0) + texts[at] for at in found]

    shown = Page(page)
    assert {SCRIPT, *LABELS, model, "<u>new.csv", f"{low:.4f} to {high:.4f}"} <= {*shown.texts}
    assert "svg" in shown.tags and not shown.tags & {"script", "i", "u", "link", "img"}
    assert not shown.attributes & {"onclick", "src", "href"}


def test_models_are_compared_on_the_rows_that_neither_has_seen(two, tmp_path, monkeypatch, capsys):
    models, data, texts, true, chances = two
    seen = dict(zip(models, (texts[:5], texts[3:12]), strict=True))

    def seen_by(location):
        items = [Item((text,)) for text in seen[str(location.path)]]
        return Seen(trained=hashes_of(Dataset("", "classify", items), CLASSIFY))

    monkeypatch.setattr(bertjax.evaluate, "seen_by", seen_by)
    flags = ["--data", data, "--mesh", "data=1", "--errors", str(tmp_path / "errors.jsonl")]
    flags += ["--report", str(tmp_path / "page.html")]
    assert main(["evaluate", "--model", *models, *flags, "--json"]) == 0
    first, second = map(json.loads, capsys.readouterr().out.splitlines())
    right = [((each > 0.5) == true)[12:] for each in chances]
    found = second["difference"]
    assert (first["model"], found["from"], second["model"]) == (models[0], *models)
    assert first["n"] == second["n"] == found["n"] == len(texts) - 12
    gain, (low, high) = found["scores"]["accuracy"], found["intervals"]["accuracy"]
    assert low < gain < high and gain == pytest.approx(right[1].mean() - right[0].mean())
    assert f"{low:+.4f} to {high:+.4f}" in reports.report(second)
    assert f"{low:+.4f} to {high:+.4f}" in Page(tmp_path / "page.html").texts
    lines = (tmp_path / "errors.jsonl").read_text().splitlines()
    wanted = [name for name, each in zip(models, right, strict=True) for x in each if not x]
    assert [json.loads(line)["model"] for line in lines] == wanted


def test_files_and_flags_are_refused_before_a_model_is_loaded(two, tmp_path, monkeypatch):
    (model, _), data, *_ = two
    monkeypatch.setattr(bertjax.evaluate, "load", None)
    (old := tmp_path / "old.html").write_text("mine")
    (link := tmp_path / "link.html").symlink_to(data)
    for settings, message in [
        ({"report": old}, "exists. Give another name, or --overwrite"),
        ({"errors": data, "overwrite": True}, "is the input .* another --errors"),
        ({"report": link, "overwrite": True}, "is the input .* another --report"),
        ({"report": tmp_path / "a.pdf"}, "ends in .html"),
        ({"report": tmp_path / "a.html", "errors": tmp_path / "a.txt"}, "what format"),
        ({"report": tmp_path / "a.html", "task": "lambada"}, "--report means nothing for lambada"),
        ({"overwrite": True}, "is for --report and --errors"),
        ({"other_models": model}, "named twice"),
        ({"other_models": str(tmp_path / "none")}, "none"),
    ]:
        with pytest.raises(UserError, match=message):
            run(model, data, **settings)
    assert old.read_text() == "mine" and {*tmp_path.iterdir()} == {old, link}


@pytest.mark.parametrize(
    "form",
    [
        "tag",
        "span",
        "multilabel",
        "search",
        *map(exhaustive, ["classify", "regress", "choice", "lm", "similarity", "retrieval"]),
    ],
)
def test_every_kind_has_intervals_baselines_a_page_and_mistakes(tiny_model, tmp_path, form):
    settings = {"report": tmp_path / "page.html", "errors": tmp_path / "errors.jsonl"}
    if form in HEADS:
        model = with_head(tiny_model("bert"), tmp_path / "model", *HEADS[form])
        rows = rows_for(form, 30)
    elif form == "lm":
        model, rows, settings["task"] = str(tiny_model("gpt2")), rows_for("lm", 30), "lm"
    else:
        model = str(write_embedder(tmp_path / "model", tiny_model("bert")))
        rows = scored_pairs(30) if form == "similarity" else triples(30)
        settings |= {"task": form} if form == "retrieval" else {}
    [report] = run(model, write_rows(tmp_path / "new.jsonl", rows), **settings)
    names = {k for k, x in report.items() if isinstance(x, float) and k != "threshold"}
    assert names and names == report["intervals"].keys() == report["baselines"].keys()
    assert all(
        low <= report[k] + 1e-9 <= high + 2e-9 for k, (low, high) in report["intervals"].items()
    )
    mistakes = list(map(json.loads, settings["errors"].read_text().splitlines()))
    assert mistakes and all(
        row["place"].startswith(str(tmp_path / "new.jsonl")) for row in mistakes
    )
    right = {"span": "exact_match", "tag": None}.get(form, "accuracy")
    if right in report:
        assert len(mistakes) == round(30 * (1 - report[right]))
    text = next(
        mistakes[0][key] for key in ("text", "context", "query", "prompt") if key in mistakes[0]
    )
    assert text in Page(settings["report"]).texts
    assert report["baseline"] in reports.report(report)


def test_a_file_that_was_all_trained_on_gets_a_page_that_says_so(two, tmp_path, monkeypatch):
    (model, _), data, texts, *_ = two
    hashes = hashes_of(Dataset("", "classify", [Item((text,)) for text in texts]), CLASSIFY)
    monkeypatch.setattr(bertjax.evaluate, "seen_by", lambda _: Seen(trained=hashes))
    run(model, data, report=tmp_path / "page.html", errors=tmp_path / "errors.csv")
    assert any("were trained on" in text for text in Page(tmp_path / "page.html").texts)
    assert (tmp_path / "errors.csv").read_text() == "place\n"


@pytest.mark.exhaustive
def test_only_like_scores_of_like_models_are_compared(two, tiny_model, tmp_path, caplog):
    (model, _), data, *_ = two
    bert = tiny_model("bert")
    turned = with_head(bert, tmp_path / "turned", "SequenceClassification", LABELS[::-1], {})
    first, second = run(model, data, other_models=turned)
    assert first["positive"] != second["positive"] and "not compared: f1, precision" in caplog.text
    assert second["difference"]["scores"].keys() == {"accuracy", "macro_f1", "mcc", "roc_auc"}
    with pytest.raises(UserError, match="fine-tuned for a tag task"):
        run(model, data, other_models=with_head(bert, tmp_path / "tagger", *HEADS["tag"]))


def test_a_file_of_one_class_gets_no_ranking_scores(two, tmp_path):
    (model, _), _, texts, _, _ = two
    data = write_rows(tmp_path / "one.csv", [{"text": x, "label": LABELS[0]} for x in texts[1:]])
    [report] = run(model, data, length=32, report=tmp_path / "page.html")
    named = {*report, *report["intervals"], *report["baselines"]}
    assert "accuracy" in named and not named & {"roc_auc", "average_precision"}


@pytest.mark.parametrize(("size", "has_interval"), [(5, False), (10, True)])
def test_macro_f1_over_many_tiny_classes_gets_no_interval(size, has_interval):
    gold = [str(at % 20) for at in range(20 * size)]
    predicted = ["0"] * 30 + gold[30:]
    measure = measures.classes([(x,) for x in gold], [(x,) for x in predicted])
    outcome = Outcome("classify", [Item((x,), x) for x in gold], predicted, lambda *_: measure)
    report = class_scores(gold, predicted, gold[:20]) | {"model": "a"}
    judged = paired.Judged(with_intervals(report, outcome), outcome)
    for each in (judged.report, paired._difference(judged, judged)["difference"]):
        assert "accuracy" in (intervals := each["intervals"])
        assert ("macro_f1" in intervals) == ("f1" in intervals) == has_interval
