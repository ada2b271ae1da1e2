import json

import pytest

from bertjax.config import Reading
from bertjax.errors import UserError
from bertjax.io.templates import parse_template
from bertjax.labelled.prompts import open_prompts
from bertjax.labelled.schemas import CLASSIFY, LM
from bertjax.labelled.user_files import read_own, read_rows

TEMPLATE = r"{instruction}\n{input}\n"
ROWS = [
    {"id": 1, "instruction": "Add them up", "input": "1 and {input}", "output": 3},
    {"id": 2, "instruction": "Say hello", "output": "hello there"},
]


@pytest.fixture
def write(tmp_path):
    def write(content, name="own.csv"):
        if isinstance(content, list):
            content, name = "\n".join(map(json.dumps, content)), "own.jsonl"
        (tmp_path / name).write_text(content, encoding="utf-8")
        return str(tmp_path / name)

    return write


def prompts(path, like=None, **flags):
    rows = open_prompts(path, Reading(**flags), like or Reading())
    return [row.item.texts[0] if row.item else row.problem for row in rows]


def pairs(dataset):
    return [item.texts for item in dataset.items]


@pytest.mark.parametrize("given", ["{a} and {b}", "{{{b}}}: {a}{b}\n", "{a}{{}}{{a}}{b}"])
def test_a_template_is_filled_as_python_would(given):
    template, values = parse_template(given), {"a": "{b}", "b": r"\n %s {0.__class__} $x"}
    assert template.fill([values[name] for name in template.names]) == given.format(**values)


def test_a_name_is_a_column_s_and_never_a_lookup(write):
    assert parse_template(r"\t{a}\n\\n\d").fill(["x"]) == "\tx\n\\n\\d"
    path = write([{"a": "x", "b.c[0]": "y"}])
    assert prompts(path, template="{b.c[0]}") == ["y"]
    for lookup in ("{a.__class__}", "{a[0]}", "{a!r}", "{a:>9999999999}"):
        with pytest.raises(UserError, match=r"has no column .*--template"):
            prompts(path, template=lookup)


@pytest.mark.parametrize("given", ["{a", "a}", "{}", "{a}{", "plain", "", "{{a}}"])
def test_a_template_without_a_whole_name_is_refused(given):
    with pytest.raises(UserError, match="--template"):
        parse_template(given)


@pytest.mark.parametrize("template", [TEMPLATE, None])
def test_generation_reads_the_prompts_that_training_did(write, template):
    rows = [row | {"output": str(row["output"])} for row in ROWS]
    train = read_own(path := write(rows), LM, Reading(template=template))
    assert prompts(path, train.read_as) == [prompt for prompt, _ in pairs(train)]
    assert pairs(read_rows(rows, "dev", LM, Reading(), train.read_as)) == pairs(train)
    bare = write([{k: x for k, x in row.items() if k != "output"} for row in rows])
    assert prompts(bare, train.read_as) == prompts(bare, template=template)


def test_a_template_takes_numbers_and_empty_cells_but_no_empty_row(write):
    train = read_own(write(ROWS), LM, Reading(template=TEMPLATE))
    assert pairs(train) == [("Add them up\n1 and {input}\n", "3"), ("Say hello\n\n", "hello there")]
    assert train.read_as.template == TEMPLATE
    _, _, empty, nested = prompts(write([*ROWS, {"id": 3}, {"input": ["a"]}]), train.read_as)
    assert "line 3, has no text in 'instruction' or 'input'" in empty and "has list" in nested


def test_text_column_names_the_completion_or_other_columns_for_the_template(write):
    path = write("word,french,german\ncat,chat,Katze\n")
    with pytest.raises(UserError, match=r"the completion.*--text-column"):
        read_own(path, LM, Reading(template="{word}="))
    train = read_own(path, LM, Reading(template="{word}=", text_column=("german",)))
    assert pairs(train) == pairs(read_own(path, LM, Reading(), train.read_as))
    assert pairs(train) == [("cat=", "Katze")]
    other = read_own(path, LM, Reading(text_column=("french", "word")), train.read_as)
    assert pairs(other) == [("chat=", "cat")]
    assert prompts(path, train.read_as, text_column=("french",)) == ["chat="]
    with pytest.raises(UserError, match="its own answer"):
        read_own(path, LM, Reading(template="{word}=", text_column=("word",)))


def test_a_file_without_the_template_s_columns(write, caplog):
    like = Reading(template=TEMPLATE)
    assert prompts(write("one\ntwo\n", "own.txt"), like) == ["one\n\n", "two\n\n"]
    assert "nothing for input" in caplog.text
    assert prompts(write("one\n", "own.txt"), like, template="none") == ["one"]
    whole = write([{"prompt": "a\nb\n", "completion": "c"}])
    assert prompts(whole, like, template="none") == ["a\nb\n"]
    assert pairs(read_own(whole, LM, Reading(template="none"), like)) == [("a\nb\n", "c")]
    with pytest.raises(UserError, match=r"(?s)no column 'instruction'.*--template none"):
        prompts(whole, like)


def test_the_flag_is_refused_where_it_would_do_nothing(write):
    with pytest.raises(UserError, match="--template does not apply to --task classify"):
        read_own(write("text,label\na,b\n"), CLASSIFY, Reading(template="{text}"))
    with pytest.raises(UserError, match=r"--template does not apply to .* plain text"):
        read_own(write("Once upon a time\n", "own.txt"), LM, Reading(template="{text}"))


def test_generated_completions_are_not_taken_for_true_ones(write):
    made = {"finish": "end", "error": None}
    with pytest.raises(UserError, match="a model's own completions"):
        read_own(write([{"prompt": "a b", "completion": "c d", **made}]), LM, Reading())
    beside = {"prompt": "a b", "completion": "c d", "predicted_completion": "e f g", **made}
    for template in (None, "{prompt}"):
        assert pairs(read_own(write([beside]), LM, Reading(template=template))) == [("a b", "c d")]


def test_the_log_counts_a_templates_empty_cells(write, caplog):
    caplog.set_level("INFO", "bertjax")
    prompts(write(ROWS), template=TEMPLATE)
    read_own(write(ROWS), LM, Reading(template=TEMPLATE))
    assert caplog.text.count("input is empty in 1 of 2 rows") == 2
