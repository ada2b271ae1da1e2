"""A miniature of every set that the tables name, in its official layout and with invented text.

As in tests/labelled.py, a label follows from the one colour in a text.
"""

import csv
import io
import json
import random
import tomllib

from bertjax.presets import shipped_folder
from tests.evaluate import miniatures as zero_shot
from tests.probe import miniatures as probing
from tests.probe.miniatures import write
from tests.tiny_models import COLOURS

SIZES = {"train": 24, "dev": 12, "test": 12}
DOCUMENTS = 60

XNLI = ["ar", "bg", "de", "el", "en", "es", "fr", "hi", "ru", "sw", "th", "tr", "ur", "vi", "zh"]
XQUAD = ["ar", "de", "el", "en", "es", "hi", "ru", "th", "tr", "vi", "zh"]
PAWSX = ["de", "en", "es", "fr", "ja", "ko", "zh"]
INFERENCE = ["entailment", "neutral", "contradiction"]
PHRASES = ["红色", "绿色", "蓝色", "小猫", "小狗", "坐在", "跑过", "垫子", "马路"]
NAMES = {"王明": "PER", "李华": "PER", "北京": "LOC", "南京大学": "ORG"}


def write_all(root):
    """Gives each set's path: the first that sets.toml has for it."""
    known = tomllib.loads((shipped_folder("configs") / "papers/shared/sets.toml").read_text())
    paths = {
        name: root / entry["paths"][0].replace("*", ".txt")
        for name, entry in known.items()
        if "paths" in entry
    }
    zero_shot.write_all(root)
    for split in SIZES:
        for layout in (_glue, _pairs, _answers, _choices, _tags, _edges):
            for name, file, text in layout(split):
                write(paths[name] / file, text)
        for name in (name for name in paths if name.startswith("ud-")):
            stem = paths[name].name.removeprefix("ud-").replace("-", "_")
            write(paths[name] / f"{stem}-ud-{split}.conllu", probing.conllu(_words(split)))
    for name, file, text in _corpora():
        write(paths[name] / file, text)
    write(paths["zh-phrases"], "\n".join(PHRASES) + "\n")
    write(paths["zh-entities"], "\n".join(NAMES) + "\n")
    return paths


def _sentence(draw, colour):
    slots = [["the", "a"], [COLOURS[colour]], ["cat", "dog"], ["sat", "ran"], ["on", "by"]]
    return " ".join(map(draw.choice, [*slots, ["the", "a"], ["mat", "road"]]))


def _chinese(draw, colour):
    slots = [[*NAMES], ["的"], [PHRASES[colour]], PHRASES[3:5], PHRASES[5:7], PHRASES[7:]]
    return "".join(map(draw.choice, slots))


def _rows(split, language="en"):
    """(number, colour, text, another text). No text is in two splits."""
    draw, sentence = random.Random(0), _chinese if language == "zh" else _sentence
    pools = [list(dict.fromkeys(sentence(draw, c) for _ in range(60))) for c in range(3)]
    start = {"train": 0, "dev": SIZES["train"], "test": SIZES["train"] + SIZES["dev"]}[split]
    return [
        (n, n % 3, pools[n % 3][(start + n) // 3], pools[n % 3][-1 - n % 2])
        for n in range(SIZES[split])
    ]


def _words(split):
    return [text.split() for _, _, text, _ in _rows(split)]


def _tsv(header, rows):
    lines = [header.split("|")] * bool(header) + list(rows)
    return "".join("\t".join(map(str, line)) + "\n" for line in lines)


def _csv(header, rows):
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows([header.split("|"), *rows])
    return text.getvalue()


def _glue(split):
    """The test files have no labels."""
    rows, file, two = _rows(split), f"{split}.tsv", ["entailment", "not_entailment"]
    pair, sts = "sentence1|sentence2", "index|genre|filename|year|old_index|source1|source2"
    nli = "index|promptID|pairID|genre|" + "|".join(
        f"sentence{n}{end}" for end in ("_binary_parse", "_parse", "") for n in (1, 2)
    )
    votes, mrpc = 1 if split == "train" else 5, "#1 ID|#2 ID|#1 String|#2 String"
    # fmt: off
    labelled = {
        "cola": ("", lambda n, c, a, b: ("xx", c % 2, "" if c % 2 else "*", a)),
        "sst2": ("sentence|label", lambda n, c, a, b: (a, c % 2)),
        "mrpc": (f"Quality|{mrpc}", lambda n, c, a, b: (c % 2, f"{split}{n}", n, a, b)),
        "stsb": (f"{sts}|{pair}|score", lambda n, c, a, b: (n, *"xxxxxx", a, b, 2.5 * c)),
        "qqp": ("id|qid1|qid2|question1|question2|is_duplicate",
                lambda n, c, a, b: (n, n, n, a, b, c % 2)),
        "qnli": ("index|question|sentence|label", lambda n, c, a, b: (n, a, b, two[c % 2])),
        "rte": (f"index|{pair}|label", lambda n, c, a, b: (n, a, b, two[c % 2])),
        "wnli": (f"index|{pair}|label", lambda n, c, a, b: (n, a, b, c % 2)),
        "mnli": ("|".join([nli, *(f"label{k + 1}" for k in range(votes)), "gold_label"]),
                 lambda n, c, a, b: (n, n, n, *"xxxxx", a, b, *[INFERENCE[c]] * (votes + 1))),
    }
    unlabelled = {
        **dict.fromkeys(("cola", "sst2"), ("index|sentence", lambda n, c, a, b: (n, a))),
        "mrpc": (f"index|{mrpc}", lambda n, c, a, b: (n, n, n, a, b)),
        "stsb": (f"{sts}|{pair}", lambda n, c, a, b: (n, *"xxxxxx", a, b)),
        "qqp": ("id|question1|question2", lambda n, c, a, b: (n, a, b)),
        "qnli": ("index|question|sentence", lambda n, c, a, b: (n, a, b)),
        **dict.fromkeys(("rte", "wnli"), (f"index|{pair}", lambda n, c, a, b: (n, a, b))),
        "mnli": (nli, lambda n, c, a, b: (n, n, n, *"xxxxx", a, b)),
    }
    # fmt: on
    for name, (header, cells) in (unlabelled if split == "test" else labelled).items():
        halves = [f"{split}_matched.tsv", f"{split}_mismatched.tsv"]
        for each in halves if name == "mnli" and split != "train" else [file]:
            yield name, each, _tsv(header, (cells(*row) for row in rows))


def _pairs(split):
    english, chinese, file = _rows(split), _rows(split, "zh"), f"{split}.tsv"
    snli = [{"gold_label": INFERENCE[c], "sentence1": a, "sentence2": b} for _, c, a, b in english]
    snli.append(snli[0] | {"gold_label": "-"})
    yield "snli", f"snli_1.0_{split}.jsonl", "".join(json.dumps(row) + "\n" for row in snli)
    scitail = [(a, b, ["entails", "neutral"][c % 2]) for _, c, a, b in english]
    yield "scitail", f"tsv_format/scitail_1.0_{split}.tsv", _tsv("", scitail)
    keys = ("sentence1", "sentence2", "gold_label")
    lines = (json.dumps(dict(zip(keys, row, strict=True))) + "\n" for row in scitail)
    text = "".join(lines).replace("entails", "entailment")
    yield "scitail", f"snli_format/scitail_1.0_{split}.txt", text
    yield "lcqmc", file, _tsv("text_a|text_b|label", ((a, b, c % 2) for _, c, a, b in chinese))
    yield "chnsenticorp", file, _tsv("label|text_a", ((c % 2, a) for _, c, a, _ in chinese))
    candidates = [(n // 3, chinese[n // 3][3] + "吗", a, c % 2) for n, c, a, _ in chinese]
    yield "dbqa", file, _tsv("qid|text_a|text_b|label", candidates)

    for code in PAWSX:
        name = "translated_train" if code != "en" else "train"
        rows = ((n + 1, a, b, c % 2) for n, c, a, b in (chinese if code == "zh" else english))
        path = f"{code}/{name if split == 'train' else f'{split}_2k'}.tsv"
        yield "pawsx", path, _tsv("id|sentence1|sentence2|label", rows)
    if split == "train":
        for code, some in (("en", english), ("zh", chinese)):
            rows = ((a, b, [*INFERENCE[:2], "contradictory"][c]) for _, c, a, b in some)
            path = f"XNLI-MT-1.0/multinli/multinli.train.{code}.tsv"
            yield "xnli", path, _tsv("premise|hypo|label", rows)
        return
    rows = (
        (code, INFERENCE[c], a, b, n)
        for code in XNLI
        for n, c, a, b in (chinese if code == "zh" else english)
    )
    header = "language|gold_label|sentence1|sentence2|pairID"
    yield "xnli", f"XNLI-1.0/xnli.{split}.tsv", _tsv(header, rows)


def _answers(split):
    def squad(version, language="en"):
        paragraphs = []
        for n, c, text, _ in _rows(split, language):
            colour = (PHRASES if language == "zh" else COLOURS)[c]
            answers = [{"text": colour, "answer_start": text.index(colour)}]
            asked = {"id": f"{split}{n}", "question": "what colour ?", "answers": answers}
            if version == "v2.0":
                asked |= {"is_impossible": c == 2, "answers": answers * (c != 2)}
            paragraphs.append({"context": text, "qas": [asked]})
        return json.dumps({"version": version, "data": [{"title": "x", "paragraphs": paragraphs}]})

    if split == "test":
        yield from (("xquad", f"xquad.{code}.json", squad("1.1", code)) for code in XQUAD)
    else:
        yield "squad", f"{split}-v1.1.json", squad("1.1")
        yield "squad2", f"{split}-v2.0.json", squad("v2.0")


def _choices(split):
    rows, options, known = _rows(split), [*COLOURS, "old"], split != "test"
    header = (
        "|video-id|fold-ind|startphrase|sent1|sent2|gold-source|ending0|ending1|ending2|ending3"
    )
    swag = [(n, "x", n, f"{a} a", a, "a", "gold", *options, *[c] * known) for n, c, a, _ in rows]
    yield "swag", f"{split.replace('dev', 'val')}.csv", _csv(header + "|label" * known, swag)
    for n, c, text, _ in rows:
        level = ["high", "middle"][n % 2]
        passage = {"answers": ["ABCD"[c]], "options": [options], "questions": ["what colour ?"]}
        passage |= {"article": text, "id": f"{level}{n}.txt"}
        yield "race", f"{split}/{level}/{n}.txt", json.dumps(passage)
    if split != "dev":
        header = "|".join(["InputStoryid", *(f"InputSentence{k}" for k in "1234")])
        header += "|RandomFifthSentenceQuiz1|RandomFifthSentenceQuiz2|AnswerRightEnding"
        stories = [
            (n, a, "a cat", "a dog", "a mat", "red", "green", c % 2 + 1) for n, c, a, _ in rows
        ]
        name = "val" if split == "train" else "test"
        file = f"cloze_test_{name}__spring2016 - cloze_test_ALL_{name}.csv"
        yield "storycloze", file, _csv(header, stories)


def _tags(split):
    def conll(columns, kinds):
        lines = []
        for n, c, text, _ in _rows(split):
            tags = ["O", kinds[c], "O", "O", "O", "O", "I-LOC"]
            lines += [f"-DOCSTART- {columns}O", ""] * (n % 3 == 0)
            lines += [f"{w} {columns}{tag}" for w, tag in zip(text.split(), tags, strict=True)]
            lines.append("")
        return "\n".join(lines) + "\n"

    kinds = ["I-PER", "I-ORG", "I-MISC"]
    file = {"train": "eng.train", "dev": "eng.testa", "test": "eng.testb"}[split]
    yield "conll2003", file, conll("NN I-NP ", kinds)
    rows = _rows(split)
    slots = "".join(f"O B-{COLOURS[c]} O O O B-place I-place\n" for _, c, _, _ in rows)
    yield "snips", f"{split}/seq.in", "".join(f"{text}\n" for _, _, text, _ in rows)
    yield "snips", f"{split}/seq.out", slots
    yield "snips", f"{split}/label", "Sit\n" * len(rows)
    if split == "train":
        yield "wikigold", "wikigold.conll.txt", conll("", kinds)
    if split == "test":
        for code, columns in (("nl", "N "), ("es", ""), ("de", "x NN I-NC ")):
            yield f"conll-{code}", "test.txt", conll(columns, kinds)
    if split != "dev":
        lines = []
        for _, _, text, _ in _rows(split, "zh"):
            name = text.partition("的")[0]
            tags = [f"{'I' if at else 'B'}-{NAMES[name]}" for at in range(len(name))]
            lines += [*map("\t".join, zip(text, tags + ["O"] * len(text), strict=False)), ""]
        yield "msra", f"msra_{split}_bio", "\n".join(lines) + "\n"


def _edges(split):
    texts = _words(split)
    spans = [([0, 3], "NP"), ([3, 7], "VP"), ([4, 7], "PP"), ([5, 7], "NP")]
    targets = [{"span1": span, "label": label} for span, label in spans]
    trees = "".join(json.dumps({"text": " ".join(w), "targets": targets}) + "\n" for w in texts)
    ontonotes = f"{split.replace('dev', 'development')}.json"
    yield "ontonotes-constituents", ontonotes, trees
    yield "ontonotes-roles", ontonotes, probing.edges(texts, "roles")
    yield "ontonotes-coreference", ontonotes, probing.edges(texts, "coreference")
    yield "spr1", f"spr1.{split}.json", probing.edges(texts, "spr")
    semeval = {"train": "train.0.85.json", "dev": "dev.json", "test": "test.json"}[split]
    yield "semeval", semeval, probing.edges(texts, "relations")


def _corpora():
    draw = random.Random(1)

    def english():
        return " ".join(_sentence(draw, draw.randrange(3)).capitalize() + "." for _ in range(4))

    def chinese():
        return "".join(_chinese(draw, draw.randrange(3)) + "。" for _ in range(4))

    for number in range(DOCUMENTS):
        yield "books", f"{number}.txt", f"{english()}\n\n{english()}\n"
    for name, paragraph, title in (("enwiki", english, "Cat"), ("zhwiki", chinese, "小猫")):
        articles = (
            f'<doc id="{n}" url="?curid={n}" title="{title}">\n{title}\n\n'
            f"{paragraph()}\n{paragraph()}\n\n</doc>\n"
            for n in range(DOCUMENTS)
        )
        yield name, "AA/wiki_00", "".join(articles)
