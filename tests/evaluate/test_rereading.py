"""Rows that were trained on are recognised however they are read, or a warning says why not."""

import pytest

from bertjax.config import EvaluateConfig, Reading
from bertjax.evaluate.rereading import with_reworded
from bertjax.labelled.schemas import CLASSIFY, LM
from bertjax.labelled.seen import Seen, hashes_of, split_seen
from bertjax.labelled.splitting import assign_folds
from bertjax.labelled.user_files import read_rows

ROWS = [{"ask": f"say {n}", "input": f"cat {n}", "output": "ab"[n % 2]} for n in range(8)]
TEMPLATE = r"{ask}\n{input}\n"


def trained_ids(schema, first, rows, **flags):
    """Trains on the first five of ROWS, read as `first`, and reads `rows` with the flags."""
    train = read_rows(ROWS[:5], "train", schema, first)
    config, seen = EvaluateConfig(model="run", **flags), Seen(hashes_of(train, schema))

    def read(config):
        return [read_rows(rows, "test", schema, config, train.read_as)]

    seen = with_reworded(seen, sets := read(config), schema, train.read_as, config, read)
    return [int(item.id) for item in split_seen(sets[0], schema, seen.trained)[1].items]


@pytest.mark.parametrize(
    ("schema", "first", "flags"),
    [
        (LM, {"template": TEMPLATE}, {"template": "Team of {input}: "}),
        (LM, {"template": TEMPLATE}, {"template": "none", "text_column": ("input", "output")}),
        (LM, {"text_column": ("ask", "output")}, {"template": TEMPLATE}),
        (
            CLASSIFY,
            {"text_column": ("ask",), "label_column": ("output",)},
            {"text_column": ("input",)},
        ),
    ],
)
def test_another_template_or_column_hides_no_trained_row(schema, first, flags, caplog):
    assert trained_ids(schema, Reading(**first), ROWS, **flags) == [0, 1, 2, 3, 4]
    assert "unnoticed" not in caplog.text


def test_rows_that_cannot_be_read_as_in_training_get_a_warning(caplog):
    rows = [{"input": row["input"], "output": row["output"]} for row in ROWS]
    assert trained_ids(LM, Reading(template=TEMPLATE), rows, template="{input}: ") == []
    assert "rows that were trained on go unnoticed" in caplog.text


def test_groups_match_in_any_case_and_their_absence_gets_a_warning(caplog):
    first = Reading(text_column=("input",), label_column=("output",), group_column="ask")
    rows = [row | {"ask": row["ask"].upper(), "input": f"new {row['input']}"} for row in ROWS]
    assert trained_ids(CLASSIFY, first, rows) == [0, 1, 2, 3, 4] and "unnoticed" not in caplog.text
    folds = assign_folds(read_rows(ROWS + rows, "both", CLASSIFY, first), 4, CLASSIFY, False)
    assert folds[:8] == folds[8:]
    rows = [{"client": row.pop("ask"), **row} for row in rows]
    assert trained_ids(CLASSIFY, first, rows) == []
    assert "groups in ask, and 8 of the 8 examples in test have none" in caplog.text
