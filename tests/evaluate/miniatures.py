"""A miniature of every zero-shot set, in its official layout and with invented text."""

import hashlib
import json
import zipfile

FOLDERS = {
    "wikitext2": "wikitext-2-raw",
    "wikitext103": "wikitext-103-raw",
    "ptb": "ptb",
    "1bw": "1bw",
    "enwik8": "enwik8",
    "text8": "text8",
    "lambada": "lambada",
    "cbt-cn": "cbt",
    "cbt-ne": "cbt",
    "winograd": "wsc",
    "hellaswag": "hellaswag",
    "coqa": "coqa",
    "cnn-dailymail": "cnn-dailymail",
    "wmt14-en-fr": "wmt14",
    "wmt14-fr-en": "wmt14",
    "natural-questions": "nq-open",
    "story": "story",
}

WIKITEXT = (
    ' \n = Red Road = \n \n The red road ( old name : " Mat Way " ) is 1 @,@ 200 m long . \n \n'
    " = = Cats = = \n \n A blue @-@ green cat sat on the road , by Zoë 's dog . \n \n"
    " = Old Mat = \n \n The old mat ran on . \n"
)
PTB = " the cat did n't sit on N mats \n the dog 's <unk> cost $ N \n"
PASSAGES = [
    "the dog ran by the old red cat cat",
    "a cat sat on the the",
    "the new dog sat by a qredred",
    "the cat ran on the road",
    "the old dog sat on a mat by the road " * 4 + "red red",
]
SCHEMAS = [
    ("The cat sat on the mat because", "it", "was old.", "The cat", "The mat", "B"),
    ("The dog ran by Ann.", "It", "was new.", "the dog", "the road", "A."),
    ("Ann met Sue by", "her", "red mat.", "Ann", "Sue", " A "),
    ("The dog saw a cat and ran by", "it", ".", "The dog", "The cat", "B."),
]
ARTICLES = [
    (
        ["A cat sat on a mat.", "The mat was red.", "A dog ran by.", "It rained.", "All left."],
        ["Cat sat on red mat", "Dogs run by"],
    ),
    (["A new road", "The road is blue.", "Mr. Green ran on it.", "He fell."], ["Road is blue"]),
]
TRANSLATIONS = [
    ("The cat is on the mat.", "Le chat est sur le tapis."),
    ("The dog ran by the old road.", "Le chien a couru près de la vieille route."),
    ("Red & blue are colours.", "Rouge & bleu sont des couleurs."),
]


def write_all(folder):
    """Gives each task's folder."""

    def write(task, name, text):
        path = folder / FOLDERS[task] / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")

    for split in ("valid", "test"):
        write("wikitext2", f"wiki.{split}.raw", WIKITEXT)
        write("wikitext103", f"wiki.{split}.raw", WIKITEXT)
        write("ptb", f"ptb.{split}.txt", PTB)
    held_out = "heldout-monolingual.tokenized.shuffled/news.en.heldout-00000-of-00050"
    write("1bw", held_out, '" The cat sat , " the dog said .\nIt wasn \'t a new road .\n')
    write(
        "enwik8",
        "enwik8",
        "<page>the café</page>\n" * 54 + "<page>a [[red]] naïve cat</page>\n" * 5,
    )
    (folder / "text8").mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / "text8" / "text8.zip", "w") as archive:
        archive.writestr("text8", " the old dog ran by" * 60 + " a red cat sat on it" * 3)
    write("lambada", "lambada_test.jsonl", _jsonl({"text": text} for text in PASSAGES))
    write("lambada", "lambada_development_plain_text.txt", "`` a cat , '' said the dog\n")
    for kind, choices in (("CN", ["cat", "mat", "road"]), ("NE", ["Ann", "Sue", "Tom"])):
        for split in ("valid_2000ex", "test_2500ex"):
            write("cbt-cn", f"data/cbtest_{kind}_{split}.txt", _cbt(choices))
    write("winograd", "WSCollection.xml", _winograd())
    write("hellaswag", "hellaswag_val.jsonl", _jsonl(_hellaswag()))
    write("coqa", "coqa-dev-v1.0.json", json.dumps({"version": "1.0", "data": [_coqa()]}))
    addresses = [f"story-{number}" for number in range(len(ARTICLES))]
    for split in ("val", "test"):
        write("cnn-dailymail", f"url_lists/all_{split}.txt", "\n".join(addresses) + "\n")
    for site, address, (lines, points) in zip(
        ("cnn", "dailymail"), addresses, ARTICLES, strict=True
    ):
        name = f"{site}/stories/{hashlib.sha1(address.encode()).hexdigest()}.story"
        write("cnn-dailymail", name, "\n\n@highlight\n\n".join(["\n\n".join(lines), *points]))
    for side, language in enumerate(("en", "fr")):
        for role in ("src", "ref"):
            write("wmt14-en-fr", f"newstest2014-fren-{role}.{language}.sgm", _sgml(role, side))
    asked = {"what colour is the mat": ["red"], "who sat on the mat": ["the cat", "Tom"]}
    questions = ({"question": question, "answer": answer} for question, answer in asked.items())
    write("natural-questions", "NQ-open.dev.jsonl", _jsonl(questions))
    write("story", "prompt.txt", "A blue cat sat by the road.\n")
    return {task: folder / name for task, name in FOLDERS.items()}


def _jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def _cbt(choices):
    context = "".join(f"{number} Go .\n" for number in range(1, 21))
    queries = ["`` The dog did n't see XXXXX , '' I said .", "XXXXX sat on .", "By the XXXXX !"]
    return "".join(
        f"{context}21 {query}\t{answer}\t\t{'|'.join(choices)}\n\n"
        for query, answer in zip(queries, choices, strict=True)
    )


def _winograd():
    schemas = "".join(
        f"<schema>\n<text>\n<txt1>\n{before}</txt1>\n<pron> {pronoun} </pron>\n<txt2> {after}\n"
        f"</txt2>\n</text>\n<answers>\n<answer>{a} </answer>\n<answer>{b}</answer>\n</answers>\n"
        f"<correctAnswer>{right}</correctAnswer>\n</schema>\n"
        for before, pronoun, after, a, b, right in SCHEMAS
    )
    return f'<?xml version="1.0" encoding="ISO-8859-1"?>\n<collection>\n{schemas}</collection>\n'


def _hellaswag():
    endings = ["sat.", "ran by the old road on a green mat", "[step] is a cat.", "qzqz"]
    for number, (first, second) in enumerate([("A dog ran.", "the cat"), ("Mats [title] Sit", "")]):
        yield {
            "ind": number,
            "activity_label": "Sitting",
            "ctx_a": first,
            "ctx_b": second,
            "ctx": f"{first} {second}".strip(),
            "label": 1,
            "endings": endings,
        }


def _coqa():
    def turns(*texts):
        return [{"input_text": text, "turn_id": n} for n, text in enumerate(texts, 1)]

    return {
        "source": "mctest",
        "id": "1",
        "story": "A cat sat on a red mat.",
        "questions": turns("Who sat?", "Where?"),
        "answers": turns("a cat", "on a mat"),
        "additional_answers": {"0": turns("cat", "red mat"), "1": turns("the cat", "mat")},
    }


def _sgml(role, side):
    segments = "".join(
        f'<seg id="{number}">{pair[side].replace("&", "&amp;")}</seg>\n'
        for number, pair in enumerate(TRANSLATIONS, 1)
    )
    document = f'<doc sysid="ref" docid="1" genre="news">\n<p>\n{segments}</p>\n</doc>\n'
    return f'<{role}set setid="newstest2014" srclang="any">\n{document}</{role}set>\n'
