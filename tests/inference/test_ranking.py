"""rank, in Python and as a command, and evaluate's retrieval, against sentence-transformers."""

import csv
import dataclasses
import json
import shutil
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator
from sklearn.metrics import ndcg_score

import bertjax
from bertjax import UserError
from bertjax.checkpoints.cross_encoder import read_cross_encoder
from bertjax.checkpoints.embedder import read_embedder
from bertjax.cli import reports
from bertjax.config import EvaluateConfig, ExportConfig, RankConfig, Ranking
from bertjax.inference import ranking, stages
from bertjax.io.models import locate
from bertjax.labelled import seen
from bertjax.labelled.items import Dataset, Item
from bertjax.labelled.schemas import EMBED
from bertjax.labelled.search_files import Entry
from bertjax.tasks import embed
from tests import oracle
from tests.checkpoints.relatives import save_relative
from tests.support import documents, exhaustive, results
from tests.tiny_models import WORDS, write_rows

pytestmark = pytest.mark.usefixtures("quick_compiles")


def sentences(count, seed, longest=9):
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(WORDS, random.integers(3, longest))) for _ in range(count)]


QUERIES, PASSAGES = sentences(5, 0), sentences(14, 1, 14)
LONG = " ".join(WORDS * 2)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def scores_of(hits):
    """The scores in the order of the passages."""
    return [hit.score for hit in sorted(hits, key=lambda hit: hit.index)]


def close(values):
    return pytest.approx(np.asarray(values).tolist(), abs=1e-4)


@pytest.fixture(scope="module")
def folders(tiny_model, tmp_path_factory):
    root, size = tmp_path_factory.mktemp("rankers"), len(WORDS) + 5
    classifier = {"architecture": "BertForSequenceClassification"}
    models = {
        "plain": oracle.random_model("bert", size).bert,
        "cross": oracle.random_model("bert", size, **classifier, num_labels=1),
        "classes": oracle.random_model("bert", size, **classifier, id2label={0: "yes", 1: "no"}),
    }
    for name, model in models.items():
        model.save_pretrained(shutil.copytree(tiny_model("bert"), root / name))
    layers = [modules.Transformer(str(root / "plain"), max_seq_length=16), modules.Pooling(24)]
    prompts = {"query": "what ", "document": "new old "}
    embedder = SentenceTransformer(modules=layers, device="cpu", prompts=prompts)
    embedder.save(str(root / "embedder"), create_model_card=False)
    return {path.name: str(path) for path in root.iterdir()}


@pytest.fixture(scope="module")
def models(folders):
    return {name: bertjax.load(folder, mesh="data=1") for name, folder in folders.items()}


@pytest.fixture(autouse=True)
def loaded_once(folders, models, monkeypatch):
    """Lets the commands name the models, which are then compiled only once."""
    monkeypatch.setattr(stages, "load", lambda name, **_: models[name])
    monkeypatch.setattr(bertjax.evaluate, "load", lambda name, **_: models[name])
    monkeypatch.setattr(bertjax.evaluate, "locate", lambda name, **_: locate(folders[name]))
    monkeypatch.setattr(bertjax.evaluate, "_made_by", lambda _: {})
    monkeypatch.setattr(bertjax.rank, "model_files", lambda _: [])


@pytest.fixture
def variant(folders, models, tmp_path, monkeypatch):
    """Copies a folder, and gives a function that has our model read the copy's settings."""

    def copy(name):
        folder, model = shutil.copytree(folders[name], tmp_path / name), models[name]

        def reread():
            own = {"cross_encoder": read_cross_encoder(folder, 32)} if name == "cross" else {}
            own = model._own._replace(embedder=read_embedder(folder, 24, 32), **own)
            monkeypatch.setattr(model, "_own", own)
            return model

        return folder, reread

    return copy


def similarity(folder, queries=QUERIES, passages=PASSAGES):
    theirs = SentenceTransformer(str(folder), device="cpu")
    return theirs.similarity(theirs.encode_query(queries), theirs.encode_document(passages)).numpy()


@pytest.fixture(scope="module")
def expected(folders):
    """The library's score of each query and passage, by the model's name."""
    pairs = [(query, passage) for query in QUERIES for passage in PASSAGES]
    crossed = CrossEncoder(folders["cross"], device="cpu").predict(pairs)
    return {"embedder": similarity(folders["embedder"]), "cross": crossed.reshape(len(QUERIES), -1)}


def best(scores, count):
    return np.argsort(-scores)[:count].tolist()


@pytest.mark.parametrize("function", ["cosine", "dot", "euclidean", "manhattan"])
def test_an_embedder_scores_by_its_own_similarity_prompts_and_lengths(variant, function, caplog):
    folder, reread = variant("embedder")
    edit(folder / "config_sentence_transformers.json", similarity_fn_name=function)
    edit(folder / "sentence_bert_config.json", query_length=7, document_length=20)
    passages = [*PASSAGES, "", LONG]
    found = reread().rank(QUERIES, passages)
    for hits, scores in zip(found, similarity(folder, QUERIES, passages), strict=True):
        assert scores_of(hits) == pytest.approx(scores.tolist(), rel=1e-5, abs=1e-4)
        assert [hit.text for hit in hits] == [passages[at] for at in best(scores, None)]
    assert "1 of 16 passages were cut to 20 tokens" in caplog.text
    assert f"{sum(q.count(' ') > 3 for q in QUERIES)} of 5 queries were cut to 7" in caplog.text


def test_a_prompt_that_the_library_passes_over_is_named(variant, expected, caplog):
    folder, reread = variant("embedder")
    prompts = {"passage": "new old ", "task": "what "}
    edit(folder / "config_sentence_transformers.json", prompts=prompts, default_prompt_name="task")
    assert scores_of(reread().rank(QUERIES[0], PASSAGES)) == close(similarity(folder)[0])
    assert "--passage-prompt 'new old '" in caplog.text and "--query-prompt 'what '" in caplog.text
    hits = reread().rank(QUERIES[0], PASSAGES, query_prompt="what ", passage_prompt="new old ")
    assert scores_of(hits) == close(expected["embedder"][0])
    edit(folder / "config_sentence_transformers.json", similarity_fn_name="maxsim")
    with pytest.raises(UserError, match="similarity_fn_name maxsim"):
        reread()


@pytest.mark.parametrize("form", ["default", "old", "saved"])
def test_a_cross_encoder_scores_as_the_library_does_and_so_does_its_export(variant, form, tmp_path):
    folder, reread = variant("cross")
    if form == "old":
        edit(folder / "config.json", sbert_ce_default_activation_function="torch.nn.Identity")
    elif form == "saved":
        prompt = {"prompts": {"ask": "what "}, "default_prompt_name": "ask"}
        saved = CrossEncoder(str(folder), max_length=14, activation_fn=torch.nn.Tanh(), **prompt)
        saved.save(str(folder), create_model_card=False)
        edit(folder / "tokenizer_config.json", truncation_side="left")
    # Of two long texts, the longer keeps the odd token.
    passages = [*PASSAGES[:3], "", " ".join(WORDS[::-1]), " ".join(WORDS[1:]), LONG]
    bertjax.export.run(ExportConfig(model=str(folder), out=str(tmp_path / "export")))
    for source in (folder, tmp_path / "export"):
        theirs = CrossEncoder(str(source), device="cpu")
        for query in (QUERIES[0], " ".join(WORDS)):
            wanted, hits = theirs.rank(query, passages), reread().rank(query, passages)
            assert [hit.score for hit in hits] == close([each["score"] for each in wanted])
            assert [hit.index for hit in hits] == [each["corpus_id"] for each in wanted]


@pytest.mark.parametrize(
    "family", ["roberta", *map(exhaustive, ["xlm-roberta", "distilbert", "modernbert"])]
)
def test_each_family_as_an_embedder_and_as_a_cross_encoder(family, tmp_path):
    texts = [*(text[:30] for text in documents(3)), " Naïve  café ", "", documents(1)[0] * 3]
    save_relative(tmp_path / "cross", family, "SequenceClassification", num_labels=1)
    edit(tmp_path / "cross/tokenizer_config.json", model_max_length=64)
    save_relative(tmp_path / "body", family, "Model")
    layers = [
        modules.Transformer(str(tmp_path / "body"), max_seq_length=40),
        modules.Pooling(24, ["cls", "mean", "weightedmean"], include_prompt=False),
        modules.Dense(72, 8),
        modules.Normalize(),
    ]
    prompts = {"query": "query: ", "document": "a text "}
    embedder = SentenceTransformer(modules=layers, device="cpu", prompts=prompts)
    embedder.save(str(tmp_path / "embedder"), create_model_card=False)

    def crossed(folder):
        return CrossEncoder(str(folder), device="cpu").predict([(texts[0], x) for x in texts])

    scorers = {"embedder": lambda x: similarity(x, texts[:1], texts)[0], "cross": crossed}
    for name, theirs in scorers.items():
        ours = scores_of(bertjax.load(tmp_path / name, mesh="data=1").rank(texts[0], texts))
        copy = tmp_path / f"{name}-export"
        bertjax.export.run(ExportConfig(model=str(tmp_path / name), out=str(copy)))
        assert ours == close(theirs(tmp_path / name)) and ours == close(theirs(copy))


def test_a_cut_pair_is_counted_and_windows_read_it_as_predict_does(models, caplog):
    models["cross"].rank("red", ["blue", LONG])
    assert "1 of 2 pairs were cut to 32 tokens" in caplog.text
    caplog.clear()
    [hit] = models["cross"].rank("red", [LONG], window=True)
    logit = models["cross"].predict(("red", LONG))["label"]
    assert hit.score == pytest.approx(1 / (1 + np.exp(-logit))) and "cut" not in caplog.text


def test_a_classifier_scores_by_its_relevant_label(folders, models):
    pairs = [(QUERIES[0], passage) for passage in PASSAGES]
    yes, no = CrossEncoder(folders["classes"], device="cpu").predict(pairs, apply_softmax=True).T
    model = models["classes"]
    assert scores_of(model.rank(QUERIES[0], PASSAGES)) == close(yes)
    assert scores_of(model.rank(QUERIES[0], PASSAGES, relevant_label="no")) == close(no)


def test_the_form_of_the_result_follows_the_input(models, expected):
    model, scores = models["embedder"], expected["embedder"]
    table = pd.DataFrame({"doc_id": range(100, 114), "body": PASSAGES, "year": 2020})
    lazy = model.rank(iter(QUERIES), table, top_k=2)
    listed = model.rank(pd.DataFrame({"question": QUERIES}), pd.Series(PASSAGES), top_k=2)
    for row, hits in zip(scores, listed, strict=True):
        assert [hit.index for hit in hits] == best(row, 2)
        first, at = next(lazy)[0], best(row, 1)[0]
        assert (first.id, first.text, first.row["year"]) == (str(100 + at), PASSAGES[at], 2020)
    [hit] = model.rank("red", [{"text": " "}, {"title": "red", "text": "a cat"}])
    assert (hit.index, hit.text) == (1, "red\na cat")
    assert model.rank("red", []) == [] == model.rank([], PASSAGES)
    assert models["cross"].rank(["red", "blue"], []) == [[], []]


@pytest.mark.parametrize("order", [("embedder", "cross"), ("cross", "embedder")])
def test_reranked_hits_keep_their_places(models, expected, order):
    found = models[order[0]].rank(QUERIES, PASSAGES, top_k=5)
    again = models[order[1]].rank(QUERIES, found, top_k=3)
    for hits, first, second in zip(again, *map(expected.get, order), strict=True):
        wanted = sorted(best(first, 5), key=lambda at, second=second: -second[at])[:3]
        assert [hit.index for hit in hits] == wanted
        assert [hit.score for hit in hits] == close(second[wanted])
    alone = models[order[1]].rank(QUERIES[0], found[0], top_k=3)
    assert [hit.index for hit in alone] == [hit.index for hit in again[0]]


def test_passages_are_embedded_once_in_little_memory_and_ties_keep_their_order(models):
    ranker, count, embedded = ranking.ranker_of(models["embedder"], Ranking()), 3000, []

    def vectors(texts, what):
        embedded.append(what)
        return (np.eye(24, dtype=np.float32)[int(text) % 24] for text in texts)

    ranker._vectors = vectors
    passages = [Entry(at, str(at)) for at in range(count)]
    tracemalloc.start()
    for at, hits in enumerate(ranker.search(map(str, range(count)), passages, 2)):
        assert [hit.index for hit in hits] == [at % 24, at % 24 + 24]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert embedded == ["passages", "queries"] and peak < count * count * 4 / 10


def test_what_cannot_be_ranked_is_refused(models, monkeypatch):
    embedder, classes = models["embedder"], models["classes"]
    for model, arguments, settings, message in [
        (models["plain"], ("a", ["b"]), {}, "cannot rank passages.*--task embed"),
        (embedder, ("a", "passages.txt"), {}, "The passages are a str"),
        (embedder, (" ", ["b"]), {}, "Query 1 is ' '"),
        (embedder, ("a", ["b", None]), {}, "Passage 2 is None"),
        (embedder, ("a", [["b"], ["a"]]), {}, "2 lists, for 1 query"),
        (embedder, ("a", ["b"]), {"top_k": -1}, "top_k is -1"),
        (embedder, ("a", ["b"]), {"relevant_label": "yes"}, "no labels"),
        (classes, ("a", ["b"]), {"relevant_label": "yess"}, "Did you mean yes"),
    ]:
        with pytest.raises(UserError, match=message):
            model.rank(*arguments, **settings)
    for changes, message in [
        ({"labels": ("NEGATIVE", "POSITIVE")}, "name it with --relevant-label"),
        ({"texts": 1}, "classify task on single texts"),
    ]:
        monkeypatch.setattr(classes, "_spec", dataclasses.replace(classes._spec, **changes))
        with pytest.raises(UserError, match=message):
            classes.rank("a", ["b"])


def test_the_command_keeps_columns_and_reranks_its_own_table(expected, tmp_path, capsys):
    rows = [{"id": f"00{at}", "text": x, "score": "=1+1"} for at, x in enumerate(PASSAGES)]
    asked = [{"qid": at, "query": query, "user": "ada"} for at, query in enumerate(QUERIES)]
    flags = ["--passages", write_rows(tmp_path / "p.csv", rows), "--model", "embedder"]
    flags += ["--queries", write_rows(tmp_path / "q.jsonl", asked)]
    [summary] = results(capsys, "rank", *flags, "--top-k", 5, "--out", tmp_path / "hits.csv")
    assert (summary["queries"], summary["rows"]) == (5, 25)
    with open(tmp_path / "hits.csv") as file:
        first = next(csv.DictReader(file))
    at = expected["embedder"][0].argmax()
    assert float(first.pop("score")) == pytest.approx(expected["embedder"][0, at], abs=1e-4)
    cells = {"id": f"00{at}", "text": PASSAGES[at], "passage_score": "'=1+1"}
    assert first == {"query": QUERIES[0], "query_id": "0", "query_user": "ada", "rank": "1"} | cells

    wanted = [
        (query, f"00{at}", pytest.approx(second[at], abs=1e-4))
        for query, first, second in zip(QUERIES, *expected.values(), strict=True)
        for at in sorted(best(first, 5), key=lambda at, second=second: -second[at])[:2]
    ]
    later = ["--model", "cross", "--hits", tmp_path / "hits.csv"]
    for words in ([*flags, "--reranker", "cross", "--candidates", 5], later):
        found = results(capsys, "rank", *words, "--top-k", 2)
        assert [(row["query"], row["id"], row["score"]) for row in found] == wanted
    assert {"earlier_rank", "earlier_score", "query_user"} < found[0].keys()


def test_lines_keep_their_numbers_and_stored_vectors_are_checked(models, expected, tmp_path):
    lines = ["", *PASSAGES]
    (tmp_path / "p.txt").write_text("\n".join(lines))
    np.save(tmp_path / "right.npy", models["embedder"].embed(lines, prompt_name="document"))
    np.save(tmp_path / "bare.npy", models["embedder"].embed(lines))
    config = RankConfig(model="embedder", passages=str(tmp_path / "p.txt"), query=QUERIES[0])
    for vectors in (None, str(tmp_path / "right.npy")):
        found = list(bertjax.rank.results(dataclasses.replace(config, vectors=vectors)))
        assert [row["row"] - 2 for row, _ in found] == best(expected["embedder"][0], 10)
    row, line = found[0]
    assert line == f"  1  {row['score']:8.4f}  [{row['row']}]  {row['text']}"
    for changes, message in [
        ({"vectors": str(tmp_path / "bare.npy")}, "does not hold the vectors"),
        ({"vectors": config.passages}, "Give a .npy file"),
        ({"query": None}, "either --query TEXT or --queries"),
        ({"hits": "hits.csv"}, "Leave out --query"),
        ({"candidates": 3}, "is for --reranker"),
        ({"candidates": 3, "reranker": "cross"}, "10 passages are needed"),
    ]:
        with pytest.raises(UserError, match=message):
            list(bertjax.rank.run(dataclasses.replace(config, **changes)))


GRADES = np.random.default_rng(2).choice(4, (5, 14), p=[0.6, 0.2, 0.1, 0.1])
JUDGED = [(f"q{q}", str(p), int(GRADES[q, p])) for q, p in np.ndindex(GRADES.shape) if (q + p) % 5]
GRADES[np.add.outer(range(5), range(14)) % 5 == 0] = 0


@pytest.fixture
def beir(tmp_path):
    titled = (passage.split(" ", 1) for passage in PASSAGES)
    rows = [{"_id": str(at), "title": a, "text": b} for at, (a, b) in enumerate(titled)]
    write_rows(tmp_path / "corpus.jsonl", rows)
    asked = [{"_id": f"q{at}", "text": query} for at, query in enumerate([*QUERIES, "red"])]
    write_rows(tmp_path / "queries.jsonl", asked)
    (tmp_path / "qrels").mkdir()
    lines = ["query-id\tcorpus-id\tscore", *("{}\t{}\t{}".format(*each) for each in JUDGED)]
    (tmp_path / "qrels/test.tsv").write_text("\n".join(lines))
    return tmp_path


def retrieved(data="", model="embedder", **settings):
    config = EvaluateConfig(model=model, task="retrieval", data=str(data), **settings)
    [report] = bertjax.evaluate.run(config)
    return report


def test_retrieval_equals_the_library_s_evaluator(folders, beir, caplog):
    pairs = [(q, p) for q, p, grade in JUDGED if grade] + [("q0", "lost"), ("q9", "1")]
    rows = ({"qid": q, "doc_id": p} for q, p in [*pairs, pairs[0]])
    report = retrieved(beir, judgements=write_rows(beir / "binary.csv", rows), at=(3, 10))
    names = ("mrr_at_k", "ndcg_at_k", "precision_recall_at_k", "map_at_k")
    evaluator = InformationRetrievalEvaluator(
        {f"q{at}": query for at, query in enumerate([*QUERIES, "red"])},
        {str(at): passage for at, passage in enumerate(PASSAGES)},
        {query: {p for q, p in pairs if q == query} for query, _ in pairs},
        **{name: [3, 10] for name in names},
    )
    theirs = evaluator(SentenceTransformer(folders["embedder"], device="cpu"))
    for name in ("ndcg", "recall", "mrr", "map"):
        for k in (3, 10):
            assert report[f"{name}_at_{k}"] == pytest.approx(theirs[f"cosine_{name}@{k}"])
    counts = ("n", "passages", "unjudged_queries", "unknown_queries", "unknown_passages")
    assert [report[name] for name in counts] == [5, 14, 1, 1, 1]
    assert all(word in caplog.text for word in ("'q5'", "'q9'", "'lost'", "repeats 1 judgement"))


@pytest.mark.parametrize(
    "form", ["{} 0 {} {}", "{}\tQ0\t{}\t{}", "{},{},{}", '{{"qid":"{}","pid":{},"grade":{}.0}}']
)
def test_graded_judgements_in_each_form_give_scikit_learn_s_ndcg(beir, expected, form):
    path = beir / ("judged.csv" if form == "{},{},{}" else "judged.txt")
    path.write_text("".join(form.format(*each) + "\r\n" for each in JUDGED))
    (beir / "p.tsv").write_text("".join(f"{at}\t{x}\n" for at, x in enumerate(PASSAGES)))
    paths = {"passages": beir / "p.tsv", "queries": beir / "queries.jsonl", "judgements": path}
    report = retrieved(**{name: str(each) for name, each in paths.items()})
    assert report["ndcg_at_10"] == pytest.approx(ndcg_score(GRADES, expected["embedder"], k=10))


def test_a_cross_encoder_alone_and_after_a_search(beir, expected):
    alone = retrieved(beir, "cross", at=(3,))["ndcg_at_3"]
    assert alone == pytest.approx(ndcg_score(GRADES, expected["cross"], k=3))
    report = retrieved(beir, reranker="cross", candidates=6, at=(3,))
    kept = expected["embedder"] >= np.sort(expected["embedder"])[:, [-6]]
    reranked = np.where(kept, expected["cross"], -1)
    assert report["ndcg_at_3"] == pytest.approx(ndcg_score(GRADES, reranked, k=3))
    before = ndcg_score(GRADES, expected["embedder"], k=3)
    assert report["before_reranking"]["ndcg_at_3"] == pytest.approx(before)
    recall = np.mean((kept & (GRADES > 0)).sum(1) / (GRADES > 0).sum(1))
    assert report["candidates"] == {"n": 6, "recall": pytest.approx(recall)}
    line = reports.report(report).splitlines()[2]
    assert line.split()[:3] == ["ndcg_at_3", f"{before:.4f}", f"{report['ndcg_at_3']:.4f}"]


def test_one_table_of_graded_pairs(expected, tmp_path):
    rows = (
        {"question": QUERIES[q], "answer": PASSAGES[p], "label": GRADES[q, p]}
        for q, p in np.ndindex(GRADES.shape)
    )
    report = retrieved(write_rows(tmp_path / "pairs.csv", rows))
    assert report["ndcg_at_10"] == pytest.approx(ndcg_score(GRADES, expected["embedder"], k=10))


def test_one_table_is_read_as_training_reads_it(expected, tmp_path):
    right = [[2 * q, 2 * q + 1] for q in range(5)]
    rows = [
        {"query": query, "pos": [PASSAGES[p] for p in right[q]], "neg": PASSAGES[10 : 11 + q]}
        for q, query in enumerate(QUERIES)
    ]
    grades = [[p in each for p in range(14)] for each in right]
    wanted = (10, 5, 14, pytest.approx(ndcg_score(grades, expected["embedder"], k=10)))
    printed = [{name: str(cell) for name, cell in row.items()} for row in rows]
    paths = write_rows(tmp_path / "a.jsonl", rows), write_rows(tmp_path / "b.csv", printed)
    for task, path in zip((None, "embed", "retrieval", "retrieval"), paths * 2, strict=True):
        [report] = bertjax.evaluate.run(EvaluateConfig(model="embedder", task=task, data=path))
        assert tuple(map(report.get, ("n", "queries", "passages", "ndcg_at_10"))) == wanted
    assert "5 queries over 14 passages" in reports.report(report)
    with pytest.raises(UserError, match="pairs that match, and no scores"):
        bertjax.evaluate.run(EvaluateConfig(model="embedder", task="regress", data=path))


def test_a_table_s_search_equals_the_dev_score_with_copies_and_ties(models, monkeypatch):
    def vector(text):
        return np.eye(24, dtype=np.float32)[int(text[1:]) % 2]

    # Each query is another row's negative too, and half of the passages tie for it.
    items = [
        Item((f"q{n}", f"p{n + n // 9}"), True, choices=(f"Q{n // 2}", f"n{n % size}"))
        for size in (2, 30)
        for n in range(12)
    ]
    monkeypatch.setattr(ranking.ByVectors, "_vectors", lambda _, texts, __: map(vector, texts))
    config = EvaluateConfig()
    loaded = stages.load_stages(config, config, 10, models["embedder"])
    for some in (items[:12], items):
        units = [np.stack([*map(vector, item.texts + item.choices)]) for item in some]
        wanted = embed._search_scores(some, units)
        report = bertjax.evaluate.retrieval.pairs_report(config, loaded, Dataset("", "embed", some))
        assert {name: report[name] for name in wanted} == pytest.approx(wanted)


@pytest.mark.parametrize("task", [None, "regress", "retrieval"])
def test_pairs_that_were_trained_on_are_scored_apart(task, monkeypatch):
    items = [Item((QUERIES[n % 5], passage), 1 + n % 3) for n, passage in enumerate(PASSAGES)]
    known = seen.Seen(seen.hashes_of(Dataset("", "embed", items[:4]), EMBED))
    monkeypatch.setattr(bertjax.evaluate, "seen_by", lambda _: known)
    rows = [(*item.texts, item.label) for item in items]
    config = EvaluateConfig(model="embedder", task=task)
    [report] = bertjax.evaluate.run(config, data=rows)
    assert (report["n"], report["trained"]["n"]) == (10, 4)
    assert "4 examples were trained on" in reports.report(report)
    [kept] = bertjax.evaluate.run(dataclasses.replace(config, overlap="keep"), data=rows[:4])
    metric = "ndcg_at_10" if task == "retrieval" else "spearman"
    assert report["trained"][metric] == pytest.approx(kept[metric])


def test_a_table_s_doubtful_grades_and_rows_stop_the_command(tmp_path):
    path, pairs = tmp_path / "pairs.csv", zip(QUERIES[:4], PASSAGES, strict=False)
    rows = "".join(f"{query},{passage},{n % 2}\n" for n, (query, passage) in enumerate(pairs))
    path.write_text(f"question,answer,is_correct\n{rows}")
    with pytest.raises(UserError, match="--label-column is_correct"):
        retrieved(path)
    with pytest.raises(UserError, match="Leave out --query-column"):
        retrieved(path, query_column="question")
    path.write_text(f"question,answer,is_correct\n{rows}Total,,2\n")
    with pytest.raises(UserError, match="line 6, has no text in 'answer'"):
        retrieved(path, label_column=("is_correct",))
    report = retrieved(path, label_column=("is_correct",), bad_rows="skip")
    assert (report["queries"], report["unjudged_queries"], report["passages"]) == (2, 2, 4)


def test_files_that_do_not_fit_together_are_refused(beir):
    for flag, content, message in [
        ("judgements", "qid,pid,rel\nq0,1,1\nq0,1,2", "line 3.*grade 2.*earlier row gives 1"),
        ("judgements", "qid,pid,rel\nq0,1,high", "line 2.*grade 'high'"),
        ("judgements", "qid,pid,stars\nq0,1,0", "which column holds the grades.*stars"),
        ("judgements", "qid,what\nq0,1", "name them query_id, doc_id and relevance"),
        ("judgements", "qid,pid\nq0,d1", "none of the passages.*names 'd1'"),
        ("judgements", "qid,pid\n0,1", "none of the queries.*names '0'"),
        ("judgements", "q0 0 1 1\nq0 0 2", "line 2, is not in TREC's form"),
        ("passages", "id,text\n1,a cat\n1,a dog", "row 2 has the id '1' of an earlier row"),
        ("passages", "text\na cat\na dog", "no column of ids.*--id-column"),
    ]:
        (beir / "bad.csv").write_text(content)
        with pytest.raises(UserError, match=message):
            retrieved(beir, **{flag: str(beir / "bad.csv")})
    with pytest.raises(UserError, match=r"no qrels/dev\.tsv"):
        retrieved(beir, split="dev")
    with pytest.raises(UserError, match="--length does not apply to retrieval"):
        retrieved(beir, length=16)
    with pytest.raises(UserError, match="--reranker is for --task retrieval"):
        bertjax.evaluate.run(EvaluateConfig(model="embedder", data="a", reranker="cross"))


def test_an_embedder_s_spearman_on_scored_pairs(folders, tmp_path):
    firsts, gold = sentences(14, 3), np.random.default_rng(0).integers(0, 50, 14) / 10
    rows = zip(firsts, PASSAGES, gold, strict=True)
    path = write_rows(tmp_path / "s.csv", ({"s1": a, "s2": b, "score": x} for a, b, x in rows))
    theirs = SentenceTransformer(folders["embedder"], device="cpu")
    vectors = theirs.encode_query(firsts), theirs.encode_document(PASSAGES)
    cosines = theirs.similarity_pairwise(*vectors)
    for task in (None, "embed", "regress"):
        [report] = bertjax.evaluate.run(EvaluateConfig(model="embedder", task=task, data=path))
        assert report["spearman"] == pytest.approx(stats.spearmanr(gold, cosines).statistic)
    assert report["pearson"] == pytest.approx(stats.pearsonr(gold, cosines).statistic, abs=1e-4)
    assert "the cosine similarity of its vectors" in reports.report(report)
