"""Stored hashes keep the release's values, and a new field cannot slip into or past them."""

import dataclasses
import json
import pkgutil
import typing
from pathlib import Path

import pytest

from bertjax import upgrades
from bertjax.config import CorpusConfig, TokenizerConfig
from bertjax.labelled.items import Item
from bertjax.prepare.building import hashed_settings
from bertjax.prepare.formats import SourceFormat, hashed_reading
from tests.compatibility.hashes import hashes

HERE = Path(__file__).parent
# The fields of each stored or hashed class in version 1. A line changes only with a field's name.
FIRST_FIELDS = {
    pkgutil.resolve_name(f"bertjax.{name}"): fields.split()
    for name, fields in (line.split(":") for line in (HERE / "fields.txt").read_text().splitlines())
}


def with_new_field(kind):
    new = ("new", str, dataclasses.field(default="today's default", kw_only=True))
    return dataclasses.make_dataclass(kind.__name__, [new], bases=(kind,), frozen=True)


def undecided(kind, first):
    """The fields that are in only one of the class and what its records are known to mean."""
    return set(typing.get_type_hints(kind)) ^ {*first, *upgrades.added_fields(kind)}


def test_every_hash_is_the_releases(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    now = hashes()
    for name, value in json.loads((HERE / "hashes.json").read_text()).items():
        assert now[name] == value, name


def test_every_field_has_a_meaning_in_old_records():
    for kind, first in FIRST_FIELDS.items():
        assert not undecided(kind, first), (
            f"{kind.__name__} is stored or hashed. In bertjax/upgrades.py, put a new field in "
            "ADDED, and in NOT_HASHED too if it changes nothing that is stored. A field that is "
            "renamed or removed needs an upgrade function, and then an edit of fields.txt."
        )
        groups = filter(dataclasses.is_dataclass, typing.get_type_hints(kind).values())
        assert set(groups) <= set(FIRST_FIELDS), "List the fields of a new group in fields.txt."
    assert undecided(with_new_field(CorpusConfig), FIRST_FIELDS[CorpusConfig]) == {"new"}
    names = {base.__name__ for kind in FIRST_FIELDS for base in kind.__mro__}
    assert set(upgrades.ADDED) <= names
    for name, fields in upgrades.NOT_HASHED.items():
        assert set(fields) <= set(upgrades.ADDED[name])


@pytest.mark.parametrize(
    ("kind", "required", "hashed"),
    [
        (SourceFormat, ["lines"], SourceFormat.as_record),
        (CorpusConfig, [], hashed_reading),
        (TokenizerConfig, [], hashed_settings),
        (Item, [("text",)], Item.hashed),
    ],
)
def test_a_new_field_is_hashed_only_where_it_means_something_new(
    monkeypatch, kind, required, hashed
):
    before, later = hashed(kind(*required)), with_new_field(kind)
    added = upgrades.ADDED.get(kind.__name__, {}) | {"new": "as before"}
    monkeypatch.setitem(upgrades.ADDED, kind.__name__, added)
    assert hashed(later(*required, new="as before")) == before
    assert before != hashed(later(*required)) != hashed(later(*required, new="a third value"))
    monkeypatch.setitem(upgrades.NOT_HASHED, kind.__name__, ("new",))
    assert hashed(later(*required)) == before
