import gzip
import json
import tarfile
from pathlib import Path

import pytest

from bertjax.errors import UserError
from bertjax.labelled.benchmark import looked_for
from bertjax.labelled.benchmarks import BENCHMARKS, find_benchmark, read_split

# Counts that the sets' owners publish, apart from the samples.
REAL = {
    "cola train": [8551], "cola dev": [1043], "cola test": [1063], "sst2 dev": [872],
    "mrpc train": [3668], "mrpc dev": [408], "stsb train": [5749], "stsb dev": [1500],
    "qqp dev": [100], "mnli dev": [9815, 9832], "qnli dev": [5463], "rte dev": [277],
    "wnli test": [146], "sst5 test": [2210], "squad dev": [10570], "xquad dev": [1190] * 4,
    "swag train": [91], "codah dev": [556], "race test": [4934], "race train": [1534],
    "race dev": [], "snli train": [480], "snli dev": [9842], "scitail test": [2126],
    "atis test": [893], "atis-intent test": [893], "snips dev": [700], "snips-intent dev": [700],
    "xnli dev": [2490] * 2, "pawsx dev": [2000] * 2, "chnsenticorp train": [9600],
    "msra train": [3000], "msra test": [3442], "msra dev": [],
}  # fmt: skip
SAMPLES = {"qqp dev", "swag train", "race train", "snli train", "msra train"}

PAIR = ("a", "b")
SNLI = '{"gold_label": "neutral", "sentence1": "a", "sentence2": "b"}\n'
SQUAD = {"data": [{"paragraphs": [{"context": "b", "qas": [{"question": "a", "answers": []}]}]}]}
STORY = (
    "InputStoryid,InputSentence1,InputSentence2,InputSentence3,InputSentence4,"
    "RandomFifthSentenceQuiz1,RandomFifthSentenceQuiz2,AnswerRightEnding\n"
    'x,"A, a.",B.,C.,D.,e,f,2\n'
)
PAWS = "id\tsentence1\tsentence2\tlabel\n4\ta\tb\t1\n"
XNLI = "language\tgold_label\tsentence1\tsentence2\n"
XNLI += "".join(f"{code}\tneutral\t{code}\tb\n" for code in ("ar", "en", "zh"))
MULTINLI = "premise\thypo\tlabel\na\tb\tcontradictory\n"
PASSAGE = {"article": "a", "questions": ["b"], "options": [list("wxyz")], "answers": ["C"]}
# (benchmark and split, file, content, the texts and label of its one example)
OFFICIAL = [
    ("squad2 train", "train-v2.0.json", json.dumps(SQUAD), PAIR, ()),
    ("storycloze train", "cloze_test_val__spring2016 - cloze_test_ALL_val.csv", STORY,
     ("A, a. B. C. D.",), 1),
    ("storycloze test", "cloze_test_test__spring2016 - cloze_test_ALL_test.csv", STORY,
     ("A, a. B. C. D.",), 1),
    ("snli dev", "snli_1.0/snli_1.0_dev.jsonl", SNLI.replace("neutral", "-") + SNLI, PAIR,
     "neutral"),
    ("scitail dev", "SciTailV1.1/tsv_format/scitail_1.0_dev.tsv", "a\tb\tentails\n", PAIR,
     "entailment"),
    ("scitail train", "snli_format/scitail_1.0_train.txt", SNLI, PAIR, "neutral"),
    ("conll2003 dev", "eng.testa", "Ana NNP I-NP I-PER\n", ("Ana",), ("B-PER",)),
    ("conllu dev", "xx_y-ud-dev.conllu", "1\tHi\t_\tINTJ" + "\t_" * 6, ("Hi",), ("INTJ",)),
    ("xnli train", "XNLI-MT-1.0/multinli/multinli.train.en.tsv", MULTINLI, PAIR, "contradiction"),
    ("pawsx dev", "x-final/de/dev_2k.tsv", PAWS, PAIR, "paraphrase"),
    ("pawsx train", "de/translated_train.tsv", PAWS, PAIR, "paraphrase"),
    ("lcqmc dev", "LCQMC/dev.txt", "a\tb\t0\n", PAIR, "not_equivalent"),
    ("lcqmc test", "test.tsv", "text_a\ttext_b\tlabel\na\tb\t1\n", PAIR, "equivalent"),
    ("dbqa dev", "nlpcc-dbqa/dev.tsv", "qid\ttext_a\ttext_b\tlabel\n0\ta\tb\t1\n", PAIR, "answer"),
    ("mrpc test", "glue_data/MRPC/test.tsv",
     "index\t#1 ID\t#2 ID\t#1 String\t#2 String\n0\t1\t2\ta\tb\n", PAIR, None),
    ("race dev", "RACE/dev/high/1.txt", json.dumps(PASSAGE), PAIR, 2),
    ("sst5 dev", "trees/dev.txt", "(4 (2 -LRB-) (3 (2 1\\/2) (3 fun)))\n", ("( 1/2 fun",),
     "very_positive"),
]  # fmt: skip


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        content = gzip.compress(text.encode()) if name.endswith(".gz") else text.encode()
        (folder / name).write_bytes(content)
    return folder


def read(which, path, **options):
    name, split = which.split()
    return read_split(BENCHMARKS[name], str(path), split, **options)


@pytest.mark.parametrize("which", REAL)
def test_real_files_have_their_known_sizes(which, data_path, caplog):
    assert [len(dataset.items) for dataset in read(which, data_path("."))] == REAL[which]
    assert ("stands in" in caplog.text) == ("will not compare" in caplog.text) == (which in SAMPLES)


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("which, file, text, texts, label", OFFICIAL, ids=[r[0] for r in OFFICIAL])
def test_official_layouts(which, file, text, texts, label, suffix, tmp_path):
    write(tmp_path, {file + suffix: text})
    for path in (tmp_path, tmp_path / (file + suffix)):
        (dataset,) = read(which, path)
        assert [(item.texts, item.label) for item in dataset.items] == [(texts, label)]


def test_every_benchmark_is_read_by_a_test_and_documented():
    assert {which.split()[0] for which in [*REAL, *(row[0] for row in OFFICIAL)]} == set(BENCHMARKS)
    page = (Path(__file__).parents[2] / "docs/benchmarks.md").read_text(encoding="utf-8")
    for name, benchmark in BENCHMARKS.items():
        assert f"`{name}`" in page
        assert {*benchmark.spellings.values(), benchmark.positive} <= {*benchmark.labels, None}


def test_names_are_found_however_they_are_spelt():
    spelt = ["SST-2", "sts-b", "MRPC", "PAWS-X", "SQuAD 2.0", "squad-v1.1", "atis_intent"]
    names = ["sst2", "stsb", "mrpc", "pawsx", "squad2", "squad", "atis-intent"]
    assert [find_benchmark(name).name for name in spelt] == names
    assert find_benchmark("classify") is None


def test_real_labels_mean_what_they_say(data_path):
    (mrpc,), (race,) = read("mrpc dev", data_path("glue")), read("race test", data_path("race"))
    assert sum(item.label == "equivalent" for item in mrpc.items) == 279
    assert sum(item.part == "middle" for item in race.items) == 1436
    swag = read("swag train", data_path("swag"))[0].items[0]
    assert swag.choices[swag.label].startswith("She walks")


def test_a_missing_split_is_empty_and_what_was_sought_is_known(tmp_path):
    write(tmp_path, {"SST-2/train.tsv": "sentence\tlabel\na\t1\n", "dev.tsv": "another set"})
    assert read("sst2 dev", tmp_path) == []
    assert looked_for(BENCHMARKS["sst2"], "dev") == "dev.tsv"
    assert "no official dev set" in looked_for(BENCHMARKS["storycloze"], "dev")
    with pytest.raises(UserError, match="no file or folder"):
        read("sst2 dev", tmp_path / "absent")


def test_of_several_samples_none_is_guessed(tmp_path):
    text = "sentence\tlabel\na\t1\n"
    write(tmp_path, {"train.a.tsv": text, "train.b.tsv.gz": text})
    with pytest.raises(UserError, match=r"train.a.tsv, train.b.tsv.gz.*--train FILE"):
        read("sst2 train", tmp_path)
    write(tmp_path, {"train.tsv": text + "b\t0\n", "train.tsv.gz": text})
    assert len(read("sst2 train", tmp_path)[0].items) == 2


def test_languages_come_english_first_or_as_asked(tmp_path):
    files = {f"multinli/multinli.train.{code}.tsv": MULTINLI for code in ("de", "en")}
    write(tmp_path, {"xnli.dev.tsv": XNLI, **files})
    assert [d.name for d in read("xnli dev", tmp_path)] == ["dev_en", "dev_ar", "dev_zh"]
    (chinese,) = read("xnli dev", tmp_path, language="zh")
    assert [(item.texts, item.part) for item in chinese.items] == [(("zh", "b"), "")]
    assert [d.name for d in read("xnli train", tmp_path)] == ["train_en"]
    assert [d.name for d in read("xnli train", tmp_path, language="de")] == ["train_de"]
    with pytest.raises(UserError, match=r"language fr. Choose from: en, ar, zh"):
        read("xnli dev", tmp_path, language="fr")


def test_race_s_archive_gives_what_its_folder_does(tmp_path):
    names = ["train/high/1", "dev/middle/3", "dev/high/10", "dev/high/9"]
    write(tmp_path / "open", {f"RACE/{name}.txt": json.dumps(PASSAGE) for name in names})
    with tarfile.open(tmp_path / "RACE.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "open/RACE", "RACE")
    for path in (tmp_path, tmp_path / "open", tmp_path / "open/RACE/dev", tmp_path / "RACE.tar.gz"):
        assert [i.id for i in read("race dev", path)[0].items] == [
            "high9-0",
            "high10-0",
            "middle3-0",
        ]
    (tmp_path / "RACE.tar.gz").write_bytes(b"not an archive")
    with pytest.raises(UserError, match="Cannot unpack"):
        read("race dev", tmp_path)


@pytest.mark.parametrize(
    "files, message",
    [
        ({"seq.in": "a b\n", "seq.out": "O\n"}, "valid/seq.in, line 1 has 2 words and 1 tags"),
        ({"seq.in": "a\nb\n", "seq.out": "O\n\n"}, "has 2 lines and .*seq.out has 1"),
        ({"seq.in": "a\n"}, "has no seq.out"),
    ],
)
def test_aligned_files_must_align(files, message, tmp_path):
    write(tmp_path / "valid", files)
    with pytest.raises(UserError, match=message):
        read("atis dev", tmp_path)


@pytest.mark.parametrize(
    "which, file, text",
    [
        ("xnli dev", "dev-de.tsv", MULTINLI),
        ("xnli dev", "test-de.sample.tsv.gz", MULTINLI),
        ("pawsx dev", "de/dev_2k.tsv", PAWS),
    ],
)
def test_one_file_is_not_taken_for_another_language(which, file, text, tmp_path):
    write(tmp_path, {file: text, "mine.tsv": text})
    with pytest.raises(UserError, match="language de, not fr"):
        read(which, tmp_path / file, language="fr")
    assert read(which, tmp_path / file, language="DE")
    assert read(which, tmp_path / "mine.tsv", language="fr")


def test_race_s_training_set_is_not_taken_for_its_test_set(tmp_path):
    write(tmp_path / "open", {"RACE/train/high/1.txt": json.dumps(PASSAGE)})
    with tarfile.open(packed := tmp_path / "RACE.tar", "w") as archive:
        archive.add(tmp_path / "open/RACE", "RACE")
    for path in (tmp_path, packed):
        with pytest.raises(UserError, match="no test set, only: train"):
            read("race test", path)
    assert read("race train", tmp_path)
    assert read("race dev", packed.rename(tmp_path / "RACE.train.tar"))
