"""The command lines and flags that the last release documents are still accepted."""

import inspect
import tomllib
from pathlib import Path

import pytest

import bertjax
from bertjax.cli.commands import parse_command, reference
from tests.manual import commands, frozen

FLAGS = tomllib.loads(Path(__file__).with_name("documented-flags.toml").read_text())


@pytest.mark.parametrize("page", frozen())
def test_each_command_line_gives_a_valid_config(page):
    for words in (words for block in frozen()[page] for words in commands(block)):
        if words != ["--help"]:
            parse_command(words)


@pytest.mark.parametrize("command", FLAGS)
def test_each_flag_exists(command):
    [flags] = [each.flags for each in reference() if each.name == command]
    assert not set(FLAGS[command].split()) - {flag.name for flag in flags}


def test_the_toml_file_of_settings_loads(tmp_path):
    [settings] = [block.code for block in frozen()["pretraining.md"] if block.language == "toml"]
    (tmp_path / "mine.toml").write_text(settings)
    config = bertjax.load_config(tmp_path / "mine.toml")
    assert (config.model.layers, config.data_weights) == (12, (0.3, 0.7))
    assert config.objective.whole_word and config.objective.final_length is None


def test_the_calls_that_are_too_slow_to_run_take_their_arguments():
    config = bertjax.config
    inspect.signature(bertjax.plan.run).bind(bertjax.load_config("gpt2"), "v5e-256", slices=1)
    inspect.signature(bertjax.prepare.run).bind(config.PrepareConfig())
    inspect.signature(bertjax.reproduce.run).bind(config.ReproduceConfig())
    inspect.signature(bertjax.load).bind("gpt2", dtype="bfloat16", mesh="tensor=2")
    for run in (bertjax.evaluate.run, bertjax.predict.run):
        inspect.signature(run).bind(None, task=object)
