"""What each released format stored must open, and go on as it did then."""

import json

import pytest

from tests.compatibility.later import change_defaults
from tests.compatibility.make import TEXT, copy_of, observe
from tests.support import exhaustive, results


@pytest.mark.parametrize(
    ("version", "other_defaults"),
    [("version-1", True), exhaustive("version-1", False), exhaustive("version-2", True)],
)
def test_everything_opens_and_resumes(
    tmp_path, monkeypatch, capsys, caplog, quick_compiles, version, other_defaults
):
    folder = copy_of(version, tmp_path / "moved")
    if other_defaults:
        change_defaults(monkeypatch)
    monkeypatch.chdir(folder)
    expected = json.loads((folder / "expected.json").read_text())
    for name in ("tokenizer", "store"):
        [row] = results(capsys, "tokenize", "--model", name, "--text", TEXT)
        assert row["ids"] == expected["ids"]
    finished = [*folder.glob("reproduction/results/*"), folder / "states" / "states.bin"]
    before = [path.stat().st_mtime_ns for path in finished]
    for name, value in observe().items():
        assert value == pytest.approx(expected.pop(name), abs=1e-4), name
    assert not expected
    assert "has changed" not in caplog.text, "the models have kept their fingerprints"
    assert len(list(folder.glob("reproduction/results/*"))) == 1, "the job has kept its name"
    assert [path.stat().st_mtime_ns for path in finished] == before, "nothing was done again"
