"""A miniature of each format that probe reads, from invented sentences in the tiny models' words.

Each sentence is "the COLOUR ANIMAL VERB PREPOSITION a PLACE", with or without the colour.
"""

import gzip
import json

import numpy as np

from tests.tiny_models import COLOURS


def sentences(count, seed=0):
    random = np.random.default_rng(seed)
    slots = [["the", "a"], [*COLOURS, "old", "new", ""], ["cat", "dog"], ["sat", "ran"]]
    slots += [["on", "by"], ["the", "a"], ["mat", "road"]]
    return [[str(w) for slot in slots if (w := random.choice(slot))] for _ in range(count)]


def conllu(texts):
    lines = []
    for number, words in enumerate(texts):
        noun, verb, place = len(words) - 4, len(words) - 3, len(words)
        rows = [("DET", "DT", noun, "det"), *[("ADJ", "JJ", noun, "amod")] * (noun - 2)]
        rows += [("NOUN", "NN", verb, "nsubj"), ("VERB", "VBD", 0, "root")]
        rows += [("ADP", "IN", place, "case"), ("DET", "DT", place, "det")]
        rows += [("NOUN", "NN", verb, "obl")]
        lines += [f"# newdoc id = {number}"] * (number % 2 == 0)
        for at, (word, (upos, xpos, head, relation)) in enumerate(zip(words, rows, strict=True), 1):
            lines.append(f"{at}\t{word}\t_\t{upos}\t{xpos}\t_\t{head}\t{relation}\t_\t_")
        lines.append("")
    return "\n".join(lines) + "\n"


def conll(texts):
    lines = []
    for number, words in enumerate(texts):
        tags = ["O", "B-PET", *["I-PET"] * (len(words) - 6), "O", "O", "O", "B-LOC"]
        lines += ["-DOCSTART- O", ""] * (number % 2 == 0)
        lines += [*(f"{word} {tag}" for word, tag in zip(words, tags, strict=True)), ""]
    return "\n".join(lines) + "\n"


def trees(texts):
    lines = []
    for first, *colour, animal, verb, preposition, second, place in texts:
        subject = f"(NP-SBJ (DT {first}) {''.join(f'(JJ {c}) ' for c in colour)}(NN {animal}))"
        phrase = f"(PP (IN {preposition}) (NP (DT {second}) (NN {place})))"
        lines.append(f"( (S {subject}\n    (VP (VBD {verb}) {phrase})))\n")
    return "".join(lines)


def edges(texts, kind):
    """`kind` is roles, coreference, spr (which has any number of labels) or relations."""
    lines = []
    for number, words in enumerate(texts):
        size = len(words)
        subject, verb, place = [0, size - 4], [size - 4, size - 3], [size - 2, size]
        traits = ["moves"] * ("ran" in words) + ["barks"] * ("dog" in words)
        targets = {
            "roles": [(verb, subject, "ARG0"), (verb, [size - 3, size], "ARGM-LOC")],
            "coreference": [(subject, place, str(int(words[0] == words[-2])))],
            "spr": [(verb, subject, traits)],
            "relations": [(subject, place, "Lies-On(e1,e2)" if "mat" in words else "Other")],
        }[kind]
        listed = [dict(zip(("span1", "span2", "label"), each, strict=True)) for each in targets]
        row = {"text": " ".join(words), "targets": listed, "info": {"document_id": number // 2}}
        lines.append(json.dumps(row) + "\n")
    return "".join(lines)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())
    return path


def write_miniatures(folder, train=40, dev=12):
    """The path of each of the paper's eight tasks, by name. The entities are one file."""
    every = list(map(list, dict.fromkeys(map(tuple, sentences(4 * (train + dev))))))
    for split, texts in (("train", every[:train]), ("dev", every[train : train + dev])):
        write(folder / "treebank" / f"xx_mini-ud-{split}.conllu.gz", conllu(texts))
        write(folder / "trees" / f"{split}.mrg", trees(texts))
        for kind in ("roles", "coreference", "spr", "relations"):
            write(folder / kind / f"{split}.json", edges(texts, kind))
    return {
        "pos": folder / "treebank",
        "constituents": folder / "trees",
        "dependencies": folder / "treebank",
        "entities": write(folder / "entities.conll", conll(every[: train + dev])),
        **{kind: folder / kind for kind in ("roles", "coreference", "spr", "relations")},
    }
