"""The names that programs may rely on. A line of public.txt may be added, but never removed."""

import dataclasses
import importlib
import inspect
import typing
from pathlib import Path

import pytest
import tyro

import bertjax
from bertjax import extend
from bertjax.batching.batches import Batch
from bertjax.cli.main import COMMANDS
from bertjax.config import Features, Predicting, Sampling
from bertjax.config.fields import flatten
from bertjax.evaluate.zero_shot import PROTOCOLS
from bertjax.inference.model import Model
from bertjax.labelled.benchmarks import BENCHMARKS
from bertjax.presets import preset_names, shipped_folder
from bertjax.tasks.labelled import Frame
from bertjax.tokenizer.tokenizer import Tokenizer

# Of these classes, only the members that the manual uses are promised.
MEMBERS = {
    Batch: "tables sequence_ids",
    Frame: "join",
    extend.CausalLM: "backwards loss_weights heads counts sums",
    extend.Forward: "batch hidden_RLD head logits cross_entropy",
    extend.Item: "texts label id choices words",
    extend.LabelledTask: "setting head metric fields encode examples losses predict scores",
    extend.MaskedLM: "objective loss_weights heads counts sums",
    extend.Setting: "model tokenizer frame room label_ids",
}


class Parsed(Exception):
    pass


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare))


def python_names(name, value):
    if inspect.ismodule(value):
        for member in value.__all__:
            yield from python_names(f"{name}.{member}", getattr(value, member))
    elif name.startswith("bertjax.config."):
        hints = typing.get_type_hints(value)
        for field in dataclasses.fields(value):
            default = "..." if dataclasses.is_dataclass(field.default) else repr(field.default)
            yield f"{name}.{field.name} = {default}"
            for hint in (hints[field.name], *typing.get_args(hints[field.name])):
                if typing.get_origin(hint) is typing.Literal:
                    yield from (f"{name}.{field.name} takes {x}" for x in typing.get_args(hint))
    elif value not in MEMBERS and (dataclasses.is_dataclass(value) or hasattr(value, "_fields")):
        yield from (f"{name}.{field}" for field in inspect.signature(value).parameters)
    else:
        yield name + (signature(value) if inspect.isfunction(value) else "")


def flags(command):
    def stop(kind, default, **options):
        raise Parsed(default)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Parsed) as caught:
        patch.setattr(tyro, "cli", stop)
        next(COMMANDS[command](["--help"], False))
    return [f"bertjax {command} --{x.replace('_', '-')}" for x in flatten(caught.value.args[0])]


def public():
    yield from python_names("bertjax", bertjax)
    for name, method in vars(Model).items():
        if not name.startswith("_"):
            yield f"model.{name}{signature(method)}"
    for name in ("encode", "decode"):
        yield f"model.tokenizer.{name}{signature(getattr(Tokenizer, name))}"
    for kind, names in MEMBERS.items():
        present = {*dir(kind), *kind.__annotations__}
        yield from (f"{kind.__name__}.{name}" for name in names.split() if name in present)
    for method, kind in (("generate", Sampling), ("embed", Features), ("predict", Predicting)):
        yield from (f"model.{method}({field}=)" for field in flatten(kind()))
    for command in COMMANDS:
        yield from flags(command)
    yield from (f"preset {name}" for name in preset_names())
    yield from (f"task {name}" for name in (*BENCHMARKS, *PROTOCOLS))
    yield from (f"table {path.stem}" for path in shipped_folder("configs").glob("papers/*.toml"))


def test_the_public_names_are_those_that_were_promised():
    promised = set(Path(__file__).with_name("public.txt").read_text().splitlines())
    present = set(public())
    assert not promised - present, "Programs rely on these."
    assert not present - promised, "Make these private, or promise them for good in public.txt."


@pytest.mark.parametrize("name", [n for n in COMMANDS if n in bertjax.__all__ and n != "check"])
def test_an_entry_point_is_a_module_that_python_can_run(name, monkeypatch, capsys):
    module = importlib.import_module(f"bertjax.{name}")
    monkeypatch.setattr("sys.argv", [name, "--help"])
    with pytest.raises(SystemExit):
        exec(compile(inspect.getsource(module), name, "exec"), {"__name__": "__main__"})
    assert f"usage: bertjax {name}" in capsys.readouterr().out
