import gzip
import io
import json
import os
import resource
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pyarrow
import pyarrow.parquet
import pytest

import bertjax
from bertjax import UserError, load_config
from bertjax.cli.main import main
from bertjax.config import Reading
from bertjax.evaluate.protocol import read_bytes
from bertjax.io import limits
from bertjax.io.text import split_lines
from bertjax.labelled.benchmarks import BENCHMARKS, read_split
from bertjax.labelled.schemas import CLASSIFY
from bertjax.labelled.squad import read_squad
from bertjax.labelled.user_files import read_own
from tests.prepare.test_readers import read_path


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on memory")
@pytest.mark.parametrize("name", ["bomb.jsonl.gz", "line.jsonl"])
def test_the_real_limits_hold_under_a_cap_on_memory(tiny_model, tmp_path, name):
    block = b"a" * 2**24
    with (path := tmp_path / name).open("wb") as file:
        # One line: of 4 GiB once it is unpacked, or of 272 MiB.
        file.writelines([gzip.compress(block)] * 256 if path.suffix == ".gz" else [block] * 17)
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "bertjax",
            "tokenize",
            "--model",
            tiny_model("bert"),
            "--input",
            path,
        ],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30)),
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    path.unlink()
    assert done.returncode == 2, done.stderr
    assert name in done.stderr and "limit" in done.stderr


def test_a_line_or_an_article_may_be_just_as_long_as_the_limit(monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "LONGEST_LINE", 20)
    blocks = ["a\nb\n" + "c" * 9, "c" * 11, "\nd"]
    assert list(split_lines(blocks, "x")) == ["a", "b", "c" * 20, "d"]
    with pytest.raises(UserError, match="x, line 3, is longer"):
        list(split_lines([*blocks[:2], "c\n"], "x"))
    (tmp_path / "wiki").write_text("<doc>\n" + "Some words.\n" * 2 + "</doc>\n")
    with pytest.raises(UserError, match=r"<doc> at .*line 1, is longer"):
        read_path(tmp_path / "wiki", format="wiki")
    (tmp_path / "a.txt").write_text("Plain text is never held whole. " * 9)
    assert len(read_path(tmp_path / "a.txt")[1][0]) > 250


def test_every_kind_of_archive_is_held_to_its_size(monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "FREE_EXPANSION", 1000)
    content, table = b"a" * 2**21, pyarrow.table({"text": ["a" * 2**21], "label": ["x"]})
    (tmp_path / "a.gz").write_bytes(gzip.compress(content))
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a", content)
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        (member := tarfile.TarInfo("RACE/dev/high/1.txt")).size = len(content)
        archive.addfile(member, io.BytesIO(content))
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", compression="zstd")
    for read in (
        lambda: read_path(tmp_path / "a.gz"),
        lambda: read_path(tmp_path / "a.parquet"),
        lambda: read_own(str(tmp_path / "a.parquet"), CLASSIFY, Reading()),
        lambda: read_bytes(tmp_path / "a.gz"),
        lambda: read_bytes(tmp_path / "a.zip"),
        lambda: read_split(BENCHMARKS["race"], str(tmp_path / "a.tar.gz"), "dev", None, None),
    ):
        with pytest.raises(UserError, match="over 200 times its size"):
            read()


@pytest.mark.parametrize("depth", [101, 10**5])
def test_deep_nesting_is_refused_wherever_it_is_read(tmp_path, depth):
    assert limits.parse_json("[" * 100 + "]" * 100)
    nested = "[" * (depth - 1) + "]" * (depth - 1)
    for name in ("a.jsonl", "a.json", "config.json"):
        (tmp_path / name).write_text(f'{{"text": "a", "label": {nested}}}\n')
    (tmp_path / "a.toml").write_text(f"data = {nested}")
    for read in (
        lambda: read_path(tmp_path / "a.jsonl"),
        lambda: read_own(str(tmp_path / "a.jsonl"), CLASSIFY, Reading()),
        lambda: read_own(str(tmp_path / "a.json"), CLASSIFY, Reading()),
        lambda: read_squad(str(tmp_path / "a.json")),
        lambda: bertjax.load(str(tmp_path)),
        lambda: load_config(tmp_path / "a.toml"),
    ):
        with pytest.raises(UserError, match="limit of 100 levels"):
            read()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 10**9}, "model.layers is 1000000000, .* at most 1024"),
        ({"vocab_size": 10**12}, "model.vocab_size"),
        ({"hidden_size": "32"}, "model.hidden must be a whole number"),
        ({"architectures": ["BertForTokenClassification"], "num_labels": 10**12}, "labels"),
    ],
)
def test_a_model_s_dimensions_are_bounded(tiny_model, tmp_path, change, message):
    config = shutil.copytree(tiny_model("bert"), tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(UserError, match=message):
        bertjax.load(str(config.parent))


def test_a_config_that_never_ends_is_not_read(tmp_path):
    (tmp_path / "config.json").symlink_to("/dev/zero")
    with pytest.raises(UserError, match="not a plain file"):
        bertjax.load(str(tmp_path))


def test_a_model_beyond_the_machine_s_memory_is_refused_before_it_is_made(text, tmp_path, capsys):
    flags = "--config gpt2-tiny --mesh data=1 --model.hidden 65536 --model.layers 8"
    assert main(["pretrain", "--data", str(text), "--out", str(tmp_path), *flags.split()]) == 2
    assert "moments alone need 4,6" in capsys.readouterr().err
