import gzip

import pyarrow
import pytest

from bertjax.config import Reading
from bertjax.errors import UserError
from bertjax.io import buckets, files
from bertjax.io.sources import content_hash, find_sources
from bertjax.labelled.inputs import open_inputs
from bertjax.labelled.outputs import open_outputs
from bertjax.labelled.schemas import SCHEMAS
from bertjax.labelled.subjects import find_subject, is_one_set, open_split
from bertjax.labelled.texts import read_texts
from tests.catalogues import build_texts, parquet
from tests.io.test_tfds import FORMS, TEXTS, texts_of


def put(bucket, contents):
    for name, content in contents.items():
        files.any_path(f"{bucket}/{name}").write_bytes(content)


def test_patterns_find_what_they_would_on_a_disk(bucket, emulator, tmp_path):
    names = "b.txt a/z.txt a-b/y.txt a/c[1].txt .hidden .git/x.txt p.pdf r/.bertjax-run r/v.txt"
    put(bucket, {f"t/{name}": name.encode() for name in names.split()})
    disk, before = buckets.local_copy(files.any_path(f"{bucket}/t")), len(emulator.downloads)
    for pattern in ("", "a", "a/", "*", "**/*.txt", "a*", "?.txt", "a/c[1].txt", "p.pdf"):
        there, here = (find_sources([f"{root}/{pattern}"]) for root in (f"{bucket}/t", disk))
        assert [(s.name.replace(f"{bucket}/t", str(disk)), s.size) for s in there] == [
            (s.name, s.size) for s in here
        ]
    for pattern, message in {"b": "matches no", "*.gz": "matches no", "r": "by bertjax"}.items():
        with pytest.raises(UserError, match=message):
            find_sources([f"{bucket}/t/{pattern}"])
    (source,) = find_sources([f"{bucket}/t/b.txt"])
    first = content_hash(source)
    put(bucket, {"t/b.txt": b"B.txt"})
    assert content_hash(source) != first and len(emulator.downloads) == before


def test_a_corpus_is_streamed(bucket, tmp_path):
    contents = {
        "a.jsonl.gz": gzip.compress(b'{"text": "One."}'),
        "b.parquet": parquet([{"text": "Two."}]),
        "c.txt.zst": pyarrow.compress(b"Three.", "zstd", asbytes=True),
    }
    put(bucket, contents)
    assert texts_of(bucket) == ["One.", "Two.", "Three."] and not (tmp_path / "cache").exists()


@pytest.mark.parametrize("form", FORMS)
def test_tfds_may_keep_its_data_in_a_bucket(bucket, emulator, tmp_path, monkeypatch, form):
    build_texts(tmp_path / "built", TEXTS, form=form, shards=2, config="en")
    buckets.upload_folder(tmp_path / "built", files.any_path(bucket))
    monkeypatch.setenv("TFDS_DATA_DIR", bucket)
    emulator.downloads.clear()
    assert len({content_hash(source) for source in find_sources(["tfds:toy"])}) == 2
    assert not [name for name in emulator.downloads if "-of-" in name]
    assert texts_of("tfds:toy") == TEXTS
    assert texts_of(f"{bucket}/toy/en/1.0.0#train[-2:]") == TEXTS[-2:]


def test_labelled_files_and_inputs(bucket, tmp_path):
    rows = b"sentence\tlabel\nGood.\t1\nBad.\t0\n"
    put(bucket, {"SST-2/train.tsv": rows, "SST-2/dev.tsv": rows[:-7], "in.txt": b"A\nB\n"})
    for task, label in (("sst2", "positive"), ("classify", "1")):
        subject = find_subject(task)
        for path in (f"{bucket}/SST-2", f"{bucket}/SST-2/dev.tsv"):
            (dev,) = open_split(subject, path, "dev", Reading())
            assert [(item.texts, item.label) for item in dev.items] == [(("Good.",), label)]
            assert is_one_set(subject, path) == path.endswith(".tsv")
    inputs = open_inputs(f"{bucket}/in.txt", SCHEMAS["classify"], Reading(), 1)
    assert (
        [row.item.texts[0] for row in inputs]
        == list(read_texts(inputs.path, Reading()))
        == ["A", "B"]
    )
    (tmp_path / "out.csv").touch()
    with open_outputs(str(tmp_path / "out.csv"), inputs, {"label": str}, True) as write:
        write(next(iter(inputs)), {"label": "x"})
    assert (tmp_path / "out.csv").read_text().split() == ["text,label,error", "A,x,"]
    with pytest.raises(UserError, match="does not exist"):
        open_split(subject, f"{bucket}/none.csv", "dev", Reading())
    with pytest.raises(UserError, match="There is no file"):
        read_texts(f"{bucket}/none.txt", Reading())
