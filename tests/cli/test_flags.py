"""What a mistaken flag is told."""

import pytest

from bertjax.cli.flags import parse
from bertjax.config import FinetuneConfig
from bertjax.errors import UserError


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("--lr", "--optimizer.learning-rate"),
        ("--learning-rate=1", "--optimizer.learning-rate"),
        ("--optimizer.epochs", "--epochs or --sweep.epochs"),
        ("--columns.label", "--label-column"),
        ("--text-columns", "--text-column"),
        ("--modle", "--model"),
    ],
)
def test_an_unknown_flag_is_pointed_to_the_right_one(given, meant):
    with pytest.raises(UserError) as error:
        parse("finetune", FinetuneConfig(), [given])
    assert str(error.value) == f"There is no flag {given.partition('=')[0]}. Did you mean {meant}?"
