"""From a command line to a config."""

import dataclasses
import shlex

import pytest

from bertjax import load_config
from bertjax.cli.commands import parse_command
from bertjax.config import PretrainConfig
from bertjax.config.fields import given_settings
from bertjax.errors import UserError
from bertjax.presets import preset_names
from tests.support import as_flags


def parsed(line):
    return parse_command(shlex.split(line))


def test_switches_and_dotted_flags_change_the_preset():
    config = parsed(
        "pretrain --config=bert-large --deterministic --objective.nsp false --compute.scan "
        "--optimizer.learning_rate=3e-4 --data a --json true --objective.final-length None"
    )
    assert (config.deterministic, config.objective.nsp, config.compute.scan) == (True, False, True)
    assert (config.optimizer.learning_rate, config.model.layers) == (3e-4, 24)
    assert (config.data, config.objective.final_length) == (("a", "true"), None)
    preset, given = given_settings(config)
    assert (preset, len(given)) == ("bert-large", 6)


@pytest.mark.parametrize("name", preset_names())
def test_every_value_of_a_preset_can_be_given_as_a_flag(name):
    config = load_config(name)
    config = dataclasses.replace(config, tokenizer=PretrainConfig().tokenizer)
    assert parse_command(["pretrain", *as_flags(config)]) == config


@pytest.mark.parametrize(
    ("line", "field", "value"),
    [
        ("embed --layers -1 -2 0", "layers", (-1, -2, 0)),
        ("predict --threshold -1e-3", "threshold", (-0.001,)),
        ("finetune --class-weights -1=3", "class_weights", ("-1=3",)),
        ("finetune --steps 1e4", "steps", 10_000),
        ("generate --stop None", "stop", ("None",)),
        ("generate --prompt None", "prompt", "None"),
        ("generate --prompt --help", "prompt", "--help"),
        ("reproduce bert-glue --limit 3", "table", "bert-glue"),
    ],
)
def test_a_value_keeps_its_meaning(line, field, value):
    assert getattr(parsed(line), field) == value


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("finetune --steps ten", "--steps must be a whole number, not 'ten'."),
        ("finetune --profile yes", "--profile must be true or false, not 'yes'."),
        ("finetune --steps --seed 1", "--steps has no value. Give it as --steps INT."),
        ("finetune runs/bert", "runs/bert follows no flag."),
        ("generate --prompt It was", "--prompt takes one value, but was given It was."),
        ("score --input a.txt b.txt", "--input takes one file."),
        ("embed --level words", "--level cannot be 'words'. Choose from: text, word, token."),
    ],
)
def test_a_wrong_value_is_named(line, message):
    with pytest.raises(UserError) as error:
        parsed(line)
    assert str(error.value).startswith(message)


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
        parse_command(["finetune", given])
    assert str(error.value) == f"There is no flag {given.partition('=')[0]}. Did you mean {meant}?"
