"""Task heads from transformers to bertjax, and from fine-tuning back to transformers."""

import dataclasses
import functools
import json
import re

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from markdown_it import MarkdownIt
from safetensors.numpy import load_file, save_file
from tokenizers.processors import TemplateProcessing
from transformers import AutoConfig, AutoTokenizer

import bertjax
from bertjax import UserError, load_config
from bertjax.checkpoints.hf_classes import class_for
from bertjax.checkpoints.hf_config import OUR_KEY, task_keys
from bertjax.checkpoints.pretrained import open_pretrained
from bertjax.config import (
    EvaluateConfig,
    ExportConfig,
    FinetuneConfig,
    HeadConfig,
    TaskSpec,
    TokenizerConfig,
)
from bertjax.config.fields import from_dict
from bertjax.families import FAMILIES
from bertjax.tokenizer.exporting import export_tokenizer
from bertjax.tokenizer.frame import MARKERS
from bertjax.tokenizer.tokenizer import RECORD, with_control_tokens
from bertjax.tokenizer.training import train_tokenizer
from tests import oracle
from tests.support import documents, read_metrics

pytestmark = pytest.mark.usefixtures("quick_compiles")

TOKENIZERS = {"bert": "wordpiece", "gpt": "word-bpe", "gpt2": "byte-bpe"}
WORDS = " ".join(documents(12, seed=3)).replace(".", "").split()
# Of unlike lengths, so that a batch needs padding.
PAIRS = [
    (" ".join(WORDS[at : at + 2]), " ".join(WORDS[9 * at :][: 3 + at % 4])) for at in range(12)
]
ODD_LABEL = "`a` <b>[é](x) #"
CLASSES = {each.name: each for family in FAMILIES.values() for each in family.classes}
TAGS = ("O", "B-PER", "I-PER")


@functools.cache
def tokenizer_of(kind):
    return train_tokenizer([documents(20)], TokenizerConfig(kind=kind, vocab_size=330))


def save_model(folder, family, architecture=None, **settings):
    """A random model as transformers saves it, with a tokenizer."""
    tokenizer = tokenizer_of(TOKENIZERS[family])
    model = oracle.random_model(family, tokenizer.vocab_size, 64, architecture, **settings)
    model.save_pretrained(folder)
    export_tokenizer(tokenizer, open_pretrained(str(folder)).model, folder)
    return model


def load(folder):
    return bertjax.load(folder, mesh="data=1")


def run_export(model, out):
    return bertjax.export.run(ExportConfig(model=str(model), out=str(out)))


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def inputs_for(spec):
    if spec.kind == "tag":
        return [{"words": f"{a} {b} ,".split()} for a, b in PAIRS]
    if spec.kind == "span":
        return [{"question": a, "context": b} for a, b in PAIRS]
    if spec.kind == "choice":
        question = {"question": "Kalo mi?"} if spec.texts == 2 else {}
        return [{"context": a, **question, "choices": b.split()[:3]} for a, b in PAIRS]
    return [{"text": a} if spec.texts == 1 else {"text": a, "pair": b} for a, b in PAIRS]


def predictions(folder):
    """In the form that `reference_prediction` gives."""
    spec = open_pretrained(str(folder)).spec
    key = {"tag": "tags", "span": "answer", "regress": "label"}.get(spec.kind, "probabilities")
    return [each[key] for each in load(folder).predict(inputs_for(spec))]


def exported_predictions(folder):
    """By transformers alone: the model card's example loads the model and the tokenizer."""
    spec, names = open_pretrained(str(folder)).spec, {}
    if spec.kind == "span" and not spec.texts:
        spec = dataclasses.replace(spec, threshold=0.0)
    code = re.search("```python\n(.*?)```", (folder / "README.md").read_text(), re.S)[1]
    exec(code.replace("path/to/this/folder", str(folder)), names)
    model, tokenizer = names["model"], names["tokenizer"]
    return [reference_prediction(model, tokenizer, spec, given) for given in inputs_for(spec)]


def assert_same(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        is_text = isinstance(other[0] if isinstance(other, list) else other, str)
        assert one == (other if is_text else pytest.approx(other, rel=2e-5, abs=2e-5))


@torch.no_grad()
def reference_prediction(model, tokenizer, spec, given):
    """With the steps that docs/exchange.md leaves to a user of transformers."""
    kind = spec.kind

    def outputs(*texts):
        inputs = tokenizer(*texts, return_tensors="pt")
        if type(model).__name__.endswith("ForMultipleChoice"):
            return model(**{key: value[None] for key, value in inputs.items()})
        return model(**inputs)

    names = model.config.id2label
    if kind == "tag":
        inputs = tokenizer([f" {word}" for word in given["words"]], is_split_into_words=True)
        best = model(oracle.tensor([inputs.input_ids])).logits[0].argmax(-1).tolist()
        return [names[best[inputs.word_ids().index(at)]] for at in range(len(given["words"]))]
    if kind == "span":
        inputs, result = tokenizer(*given.values()), outputs(*given.values())
        inside = np.array(inputs.sequence_ids()) == 1
        totals = (result.start_logits.T + result.end_logits).numpy()
        best = np.where(np.triu(np.outer(inside, inside)), totals, -np.inf).argmax()
        null = -1 if spec.markers else 0
        if spec.threshold is not None and totals[null, null] - totals.flat[best] > spec.threshold:
            return ""
        first, last = (inputs.token_to_chars(at) for at in divmod(int(best), len(inside)))
        return given["context"][first.start : last.end].strip()
    if kind == "choice":
        context = " ".join(given[key] for key in ("context", "question") if key in given)
        results = [outputs(context, choice) for choice in given["choices"]]
        scores = [result.get("mc_logits", result.logits).item() for result in results]
        return torch.tensor(scores).softmax(-1).tolist()
    logits = outputs(*given.values()).logits[0]
    if spec.both_orders:
        logits += outputs(given["pair"], given["text"]).logits[0]
    if kind == "regress":
        return logits.item()
    values = logits.sigmoid() if kind == "multilabel" else logits.softmax(-1)
    return {names[index]: value for index, value in enumerate(values.tolist())}


def with_settings_of_its_own(folder, tokenizer):
    """Two separators of type 0 for a BERT. A start token, and a pad with no row, for a GPT."""
    (folder / RECORD).unlink()
    marks = [(mark, tokenizer.convert_tokens_to_ids(mark)) for mark in ("[CLS]", "[SEP]")]
    forms = "[CLS] $A [SEP]", "[CLS] $A [SEP] [SEP] $B [SEP]"
    if "token_type_ids" not in tokenizer.model_input_names:
        forms = "[CLS] $A", "[CLS] $A $B"
        tokenizer.add_special_tokens({"pad_token": "<|pad|>"})
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(*forms, marks)
    tokenizer.save_pretrained(folder)
    return AutoTokenizer.from_pretrained(folder)


NAMED = {"id2label": dict(enumerate(TAGS))}
MULTILABEL = NAMED | {"problem_type": "multi_label_classification"}


@pytest.mark.parametrize(
    ("family", "architecture", "kind", "settings"),
    [
        ("bert", "BertForSequenceClassification", "multilabel", MULTILABEL),
        ("bert", "BertForTokenClassification", "tag", NAMED | {"classifier_dropout": 0.25}),
        ("bert", "BertForQuestionAnswering", "span", {}),
        ("bert", "BertForMultipleChoice", "choice", {}),
        ("gpt2", "GPT2ForSequenceClassification", "regress", {"num_labels": 1}),
        ("gpt2", "GPT2ForTokenClassification", "tag", NAMED),
        ("gpt2", "GPT2ForQuestionAnswering", "span", {}),
        ("gpt2", "GPT2DoubleHeadsModel", "choice", {}),
        ("gpt", "OpenAIGPTForSequenceClassification", "classify", {}),
        ("gpt", "OpenAIGPTDoubleHeadsModel", "choice", {}),
    ],
)
def test_each_class_predicts_the_same_in_bertjax_and_exported_again(
    tmp_path, family, architecture, kind, settings
):
    source, out = tmp_path / "in", tmp_path / "out"
    model = save_model(source, family, architecture, **settings)
    spec, tokenizer = open_pretrained(str(source)).spec, AutoTokenizer.from_pretrained(source)
    assert spec.kind == kind
    if kind in ("multilabel", "span", "regress"):
        tokenizer = with_settings_of_its_own(source, tokenizer)
    if kind == "span":  # An imported reader may abstain.
        spec = dataclasses.replace(spec, threshold=0.0)
    expected = [reference_prediction(model, tokenizer, spec, given) for given in inputs_for(spec)]
    assert_same(predictions(source), expected)

    result = run_export(source, out)
    assert (result["architecture"], result["left_out"]) == (architecture, [])
    config = oracle.load_whole(architecture, out).config
    assert all(getattr(config, name) == value for name, value in settings.items())
    assert_same(exported_predictions(out), expected)
    assert open_pretrained(str(out)).spec == open_pretrained(str(source)).spec


@pytest.mark.parametrize(
    ("family", "architecture", "spec"),
    [
        ("gpt2", "GPT2ForTokenClassification", TaskSpec(kind="tag", labels=TAGS, length=48)),
        ("gpt", "OpenAIGPTDoubleHeadsModel", TaskSpec(kind="choice", texts=2, length=48)),
    ],
)
def test_transformers_puts_gpts_markers_where_bertjax_does(tmp_path, family, architecture, spec):
    source, out = tmp_path / "in", tmp_path / "out"
    tokenizer, markers = with_control_tokens(tokenizer_of(TOKENIZERS[family]), MARKERS)
    settings = task_keys(dataclasses.replace(spec, markers=markers), CLASSES[architecture])
    model = oracle.random_model(family, tokenizer.vocab_size, 64, architecture, **settings)
    model.save_pretrained(source)
    tokenizer.save(source)
    run_export(source, out)
    assert_same(exported_predictions(out), predictions(source))
    config, theirs = (kind.from_pretrained(out) for kind in (AutoConfig, AutoTokenizer))
    assert config.pad_token_id == theirs.pad_token_id not in (None, markers[-1])
    assert open_pretrained(str(out)).spec.markers == markers


def test_a_fine_tuned_language_model_keeps_its_class_and_its_windows(tmp_path):
    spec, name = TaskSpec(kind="lm", length=48, stride=16), "GPT2LMHeadModel"
    save_model(tmp_path / "in", "gpt2", name, **task_keys(spec, CLASSES[name]))
    assert run_export(tmp_path / "in", tmp_path / "out")["architecture"] == name
    assert open_pretrained(str(tmp_path / "out")).spec == spec
    assert AutoTokenizer.from_pretrained(tmp_path / "out").model_max_length == 64


def training_row(kind, at, a, b):
    words = b.split()
    return {
        "classify": {"text": a, "text_pair": b, "label": ["yes", ODD_LABEL][at % 2]},
        "regress": {"text": b, "label": 1900 + 7 * at},
        "span": {
            "question": a,
            "context": b,
            "answers": {"text": words[: at % 2], "answer_start": [0][: at % 2]},
        },
    }[kind]


RUNS = {
    "BertForSequenceClassification": ("bert", "regress", {"head": {"dropout": 0.2}}),
    "GPT2ForSequenceClassification": (
        "gpt2",
        "classify",
        {"both_orders": True, "sweep": {"seeds": [1]}},
    ),
    "GPT2ForQuestionAnswering": ("gpt2", "span", {}),
}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """tuned(architecture) is a fine-tuning run, its export and its result."""

    @functools.cache
    def tune(architecture):
        family, kind, settings = RUNS[architecture]
        root = tmp_path_factory.mktemp("tuned")
        save_model(root / "base", family)
        rows = [training_row(kind, at, *pair) for at, pair in enumerate(PAIRS)]
        data = write_rows(root / "rows.jsonl", rows)
        paths = {"model": root / "base", "out": root / "run", "train": data, "dev": data}
        fixed = {"task": kind, "steps": 2, "batch_size": 4, "length": 48, "mesh": "data=1"}
        fixed["overlap"] = "keep"
        result = bertjax.finetune.run(from_dict(FinetuneConfig, paths | fixed | settings))
        assert run_export(root / "run", root / "out")["architecture"] == architecture
        return root / "run", root / "out", result

    return tune


@pytest.mark.parametrize("architecture", RUNS)
def test_a_fine_tuned_model_predicts_the_same_in_transformers_and_imported(tuned, architecture):
    run, out, _ = tuned(architecture)
    oracle.load_whole(architecture, out)
    expected = predictions(run)
    assert_same(exported_predictions(out), expected)
    assert_same(predictions(out), expected)
    spec = open_pretrained(str(run)).spec
    assert open_pretrained(str(out)).spec == dataclasses.replace(
        spec, shift=0.0, scale=1.0, temperatures=()
    )
    assert AutoTokenizer.from_pretrained(out).model_max_length == 48
    assert not any(str(run.parent).encode() in path.read_bytes() for path in out.iterdir())
    if spec.kind == "span":
        assert "" in expected and any(expected)


def test_a_gpts_padded_batch_is_pooled_at_the_extract_token(tuned):
    _, out, _ = tuned("GPT2ForSequenceClassification")
    classify = transformers.pipeline("text-classification", str(out), function_to_apply="none")
    pairs = [{"text": a, "text_pair": b} for a, b in PAIRS]
    alone, together = (classify(pairs, batch_size=size) for size in (1, len(pairs)))
    assert_same(*([each["score"] for each in results] for results in (together, alone)))
    assert classify.tokenizer(*PAIRS[0]).tokens()[-1] == "<|extract|>"


def test_what_is_left_to_the_user_is_warned_of(tuned, tmp_path, caplog):
    for architecture, note in (
        ("GPT2ForSequenceClassification", "add the logits"),
        ("GPT2ForQuestionAnswering", "may give no answer"),
    ):
        caplog.clear()
        run_export(tuned(architecture)[0], tmp_path / architecture)
        assert note in caplog.text and note in (tmp_path / architecture / "README.md").read_text()


def test_the_card_tells_of_the_fine_tuning(tuned):
    run, out, result = tuned("BertForSequenceClassification")
    card = (out / "README.md").read_text()
    assert huggingface_hub.ModelCard(card).data.pipeline_tag == "text-classification"
    entry = next(entry for entry in read_metrics(run) if entry["step"] == result["step"])
    scores = f"`pearson`: {entry['eval_pearson']:.4f}"
    for fact in ("model: a local model", "Data: 12 examples", "head.dropout = 0.2", scores):
        assert fact in card
    assert AutoConfig.from_pretrained(out).classifier_dropout == 0.2

    card = (tuned("GPT2ForSequenceClassification")[1] / "README.md").read_text()
    spans = [span for block in MarkdownIt().parse(card) for span in block.children or []]
    assert ODD_LABEL in {span.content for span in spans if span.type == "code_inline"}


@pytest.mark.parametrize("kind", ["wordpiece", "byte-bpe", "word-bpe", "sentencepiece"])
def test_a_taggers_words_are_read_as_after_a_space(tmp_path, kind):
    ours, words = tokenizer_of(kind), ["Kalo", ",", "minu's", "é"]
    export_tokenizer(ours, load_config("gpt2").model, tmp_path, TaskSpec(kind="tag"), True)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    expected = [index for word in words for index in ours.encode(f" {word}").ids]
    assert theirs(words, is_split_into_words=True).input_ids == expected


@pytest.mark.parametrize(
    ("preset", "changes", "cause"),
    [
        ("bert-base", {"head": HeadConfig(kind="bilstm")}, "head.kind is bilstm"),
        ("bert-base", {"head": HeadConfig(layers=(-2, -1))}, r"head.layers is \[-2, -1\]"),
        ("gpt2", {"head": HeadConfig(combine="mix")}, "head.combine is mix"),
        ("gpt2", {"own_task": "Ranking"}, "a task of your own, Ranking"),
        ("gpt", {}, "openai-gpt, has none for a tag task"),
    ],
)
def test_a_head_that_transformers_lacks_is_named(preset, changes, cause):
    with pytest.raises(UserError, match=f"No class in transformers .*{cause}"):
        class_for(load_config(preset).model, ["tagger"], TaskSpec(kind="tag", **changes))


def evaluate(model, data, task):
    config = EvaluateConfig(model=str(model), data=str(data), task=task, mesh="data=1")
    return bertjax.evaluate.run(config)[0]


def test_labels_are_matched_by_name(tmp_path):
    names = dict(enumerate(["contradiction", "entailment", "neutral"]))
    model = save_model(tmp_path / "nli", "gpt2", "GPT2ForSequenceClassification", id2label=names)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "nli")
    guesses = [model(**tokenizer(*pair, return_tensors="pt")).logits.argmax() for pair in PAIRS]
    labels = [names[guess.item()] for guess in guesses]
    assert set(labels) == set(names.values())
    labels[labels.index("contradiction")] = "contradictory"

    def score(labels):
        rows = [(*pair, label) for pair, label in zip(PAIRS, labels, strict=True)]
        lines = map("\t".join, [("sentence1", "sentence2", "gold_label"), *rows])
        (tmp_path / "dev-en.tsv").write_text("\n".join(lines) + "\n")
        return evaluate(tmp_path / "nli", tmp_path / "dev-en.tsv", "xnli")

    # XNLI's own order is entailment, neutral, contradiction.
    assert score(labels)["accuracy"] == 1
    with pytest.raises(UserError, match=r"line 2.*unsure"):
        score(["unsure", *labels[1:]])


@pytest.mark.parametrize(
    ("architecture", "removed", "named"),
    [
        (None, "nothing", "has no task head: no classifier, score or qa_outputs"),
        ("BertForSequenceClassification", "classifier.", "classifier.bias, classifier.weight"),
        ("BertForSequenceClassification", "pooler.dense.bias", "tensors pooler.dense.bias"),
    ],
)
def test_a_missing_head_is_an_error(tmp_path, architecture, removed, named):
    save_model(tmp_path, "bert", architecture)
    path = tmp_path / "model.safetensors"
    save_file({name: x for name, x in load_file(path).items() if removed not in name}, path)
    data = write_rows(tmp_path / "dev.jsonl", [{"text": "Kalo.", "label": n} for n in (0, 1)])
    with pytest.raises(UserError, match=named):
        evaluate(tmp_path, data, "classify")
    with pytest.raises(UserError, match=named):
        load(tmp_path).predict("Kalo.")


@pytest.mark.parametrize(
    ("architecture", "settings", "cause"),
    [
        ("BertForSequenceClassification", {"is_decoder": True}, "is_decoder"),
        ("BertForSequenceClassification", {"problem_type": "regression"}, "gives 2 numbers"),
        ("GPT2DoubleHeadsModel", {"summary_activation": "tanh"}, "summary_activation"),
        ("GPT2DoubleHeadsModel", {"summary_type": "mean"}, "summary_type"),
    ],
)
def test_a_head_that_would_give_other_outputs_is_not_read(
    tmp_path, caplog, architecture, settings, cause
):
    save_model(tmp_path, architecture[:4].lower(), architecture, **settings)
    model = load(tmp_path)
    assert cause in caplog.text
    with pytest.raises(UserError, match=cause):
        model.predict("Kalo.")


def test_a_task_from_a_later_bertjax_is_refused(tmp_path):
    later = {OUR_KEY: {"version": 2, "kind": "lm"}}
    oracle.random_model("gpt2", architecture="GPT2LMHeadModel", **later).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="from a later bertjax"):
        open_pretrained(str(tmp_path))


@pytest.mark.parametrize(
    ("name", "auto", "kind", "inputs"),
    [
        (
            "dslim/bert-base-NER",
            transformers.AutoModelForTokenClassification,
            "tag",
            [
                {"words": text.split()}
                for text in (
                    "Wangari Maathai left Nairobi for the United Nations in 2004 .",
                    "The Zürich-born O'Neill sang in Japanese .",
                )
            ],
        ),
        (
            "cross-encoder/ms-marco-MiniLM-L6-v2",
            transformers.AutoModelForSequenceClassification,
            "regress",
            [
                {"text": "When does the ferry leave?", "pair": pair}
                for pair in ("The ferry leaves at noon.", "Owls hunt at night, in silence.")
            ],
        ),
    ],
    ids=["tagger", "ranker"],
)
def test_released_heads_match_transformers(released, name, auto, kind, inputs):
    folder = released(name)
    model = auto.from_pretrained(folder).eval()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    spec = TaskSpec(kind=kind)
    expected = [reference_prediction(model, tokenizer, spec, given) for given in inputs]
    ours = load(folder).predict(inputs, length=32)
    assert_same([each["tags" if kind == "tag" else "label"] for each in ours], expected)
