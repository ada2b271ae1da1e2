"""Examples that are written back are read as the same examples."""

from dataclasses import replace

import pytest

from bertjax.config import Reading
from bertjax.labelled.splitting import fingerprint
from bertjax.labelled.user_files import read_own
from bertjax.labelled.writing import write_examples
from bertjax.tasks.kinds import SCHEMAS
from tests.tiny_models import rows_for, write_rows


def each(row):
    return [row(n) for n in range(12)]


def question(n, label):
    return {"question": f"Which is {n}?", "A": "red", "B": "green", "C": "blue", "answer": label}


def entity(n):
    return {"text": f"😀 Ann  Lee saw {n} cats", "spans": [[2, 10, "PER"]] * (n % 3 > 0)}


PLAIN = ["classify", "multilabel", "regress", "tag", "span", "choice", "lm"]
CASES = {kind: (kind, "a.jsonl", list(rows_for(kind, 12)), {}) for kind in PLAIN} | {
    "own columns": (
        "classify",
        "a.csv",
        each(lambda n: {"id": n // 3, "Brief": f"=A{n} 好", "note": "Seen by me", "Team": n % 2}),
        {"text_column": ("Brief",), "label_column": ("Team",), "group_column": "id"},
    ),
    "joined texts": (
        "classify",
        "a.csv",
        each(lambda n: {"a": "one" * (n % 2), "b": f"two {n}", "c": "three", "y": "pq"[n % 2]}),
        {"text_column": ("a", "b", "c")},
    ),
    "no header": ("classify", "a.tsv", "".join(each(lambda n: f"a b c {n}\t{n % 2}\n")), {}),
    "named numbers": (
        "classify",
        "a.csv",
        each(lambda n: {"text": f"text {n}", "label": n % 2}),
        {"label_names": ("no", "yes")},
    ),
    "ticks": ("multilabel", "a.csv", each(lambda n: {"text": f"t {n}", "p": n % 2, "q": 1}), {}),
    "commas": ("regress", "a.csv", each(lambda n: {"text": f"t {n}", "score": f"{n},25"}), {}),
    "conll": ("tag", "a.conll", "".join(each(lambda n: f"Ann I-PER\nsaw O\n{n} O\n\n")), {}),
    "spans": ("tag", "a.jsonl", each(entity), {}),
    "starts": (
        "span",
        "a.csv",
        each(lambda n: {"question": f"{n}?", "context": "a b a", "answer": "a", "answer_start": 4}),
        {},
    ),
    "letters": ("choice", "a.csv", each(lambda n: question(n, "ABC"[n % 3])), {}),
    "from 1": ("choice", "a.csv", each(lambda n: question(n, 1)), {"choice_label": "from-1"}),
    "documents": ("lm", "a.jsonl", each(lambda n: {"text": f" Line {n}.\nMore.\n"}), {}),
    "instructions": (
        "lm",
        "a.jsonl",
        each(lambda n: {"instruction": f"Add {n}", "input": "to 1" * (n % 2), "output": "Done"}),
        {},
    ),
    "template": (
        "lm",
        "a.csv",
        each(lambda n: {"prompt": f"{n} (a)?\nA:", "hint": "h" * (n % 2), "completion": "Done"}),
        {"template": r"Q: {prompt} ({hint})\n{prompt}1 A:"},
    ),
    "triplets": (
        "embed",
        "a.csv",
        each(lambda n: {"query": f"q {n}", "pos": f"p {n}", "neg": f"n {n}"}),
        {},
    ),
    "nli": (
        "embed",
        "a.csv",
        each(
            lambda n: {
                "premise": f"p {n // 2}",
                "hypothesis": f"h {n}",
                "label": ("entailment", "contradiction")[n % 2],
            }
        ),
        {},
    ),
    "scored": ("embed", "a.csv", each(lambda n: {"s1": f"a {n}", "s2": "b", "score": n / 4}), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_written_examples_are_read_again_with_no_flag_and_no_warning(case, tmp_path, caplog):
    kind, name, rows, flags = CASES[case]
    source, written, schema = tmp_path / name, tmp_path / "held-out.jsonl", SCHEMAS[kind]
    source.write_text(rows) if isinstance(rows, str) else write_rows(source, rows)
    whole = read_own(str(source), schema, Reading(**flags))
    part = replace(whole, items=whole.items[1:5])
    write_examples(written, part, schema)
    caplog.clear()
    again = read_own(str(written), schema, Reading(), whole.read_as)
    assert [item.hashed() for item in again.items] == [item.hashed() for item in part.items]
    assert fingerprint(again) == fingerprint(part)
    assert not [record.message for record in caplog.records if record.levelname == "WARNING"]
