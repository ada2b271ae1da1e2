import contextlib
import dataclasses
import json

import numpy as np
import pytest

from bertjax.errors import UserError
from bertjax.prepare import store


def passage(tokens, sentences=(0,), words=None, **options):
    flags = np.ones(len(tokens), bool) if words is None else np.array(words, bool)
    return store.Passage(np.array(tokens, int), np.array(sentences, int), flags, **options)


def build(folder, passages, vocab_size=100, separator=99):
    shard = store.write_shard(
        folder / "shards" / "a", passages, vocab_size=vocab_size, separator=separator, unknown=1
    )
    store.write_manifest(folder, [shard], tokenizer="t", separator=separator)
    return store.open_store(folder)


def column(opened, name):
    return opened.column(opened.shards[0], name).tolist()


def test_columns_and_counts(tmp_path):
    opened = build(tmp_path, [passage([5, 1, 7], [0, 2], [1, 0, 1]), passage([]), passage([8], [])])
    assert column(opened, "tokens") == [5, 1, 7, 99, 8, 99]
    assert column(opened, "documents") == [0, 4, 6]
    assert column(opened, "sentences") == [0, 2, 4, 6]
    assert column(opened, "words") == [0b111101]
    assert [opened.total(n) for n in ("documents", "words", "tokens", "unknown")] == [2, 3, 6, 1]


@pytest.mark.parametrize(("size", "dtype"), [(65_536, "uint16"), (65_537, "uint32")])
def test_the_largest_id_survives(tmp_path, size, dtype):
    opened = build(tmp_path, [passage([size - 1])], vocab_size=size, separator=None)
    assert (opened.shards[0].dtype, column(opened, "tokens")) == (dtype, [size - 1])


def test_an_id_outside_the_vocabulary_leaves_no_shard(tmp_path):
    with pytest.raises(UserError, match="100 entries"):
        build(tmp_path, [passage([100])])
    assert not (tmp_path / "shards" / "a").exists()


def test_spans_count_from_the_start_of_the_shard(tmp_path):
    spans = {"entity": np.array([[0, 1], [1, 3]])}
    opened = build(tmp_path, [passage([2, 3]), passage([4, 5, 6], spans=spans)])
    assert column(opened, "spans.entity") == [[3, 4], [4, 6]]
    assert column(opened, "spans.absent") == []


def test_passages_that_continue_equal_the_whole_document(tmp_path):
    words = [1, 0, 0, 1, 1, 0, 1, 0, 1, 1, 0]
    whole = build(tmp_path / "whole", [passage(range(11), [0, 6], words)])
    parts = [
        passage([]),
        passage(range(3), [0], words[:3], continues=True),
        passage(range(3, 11), [3], words[3:], continues=True),
    ]
    assert build(tmp_path / "parts", parts).fingerprint == whole.fingerprint


def test_offsets_above_32_bits(tmp_path):
    far = 2**32 + 8
    with contextlib.ExitStack() as stack:
        folder = tmp_path / "shards" / "a"
        folder.mkdir(parents=True)
        writer = store._ShardWriter(folder, stack, 100, None, None)
        # Seeking leaves holes in the files, which read as that many tokens and take no disk.
        writer._open("tokens.bin").seek(2 * far)
        writer._open("words.bin").seek(far // 8)
        writer._counts["tokens"] = far
        writer.add(passage([7, 8, 9], [0, 2], spans={"entity": np.array([[1, 3]])}))
        shard = writer.finish("a")
    store.write_manifest(tmp_path, [shard], tokenizer="t", separator=None)
    opened = store.open_store(tmp_path)
    assert column(opened, "documents") == [far, far + 3]
    assert column(opened, "sentences") == [far, far + 2, far + 3]
    assert column(opened, "spans.entity") == [[far + 1, far + 3]]
    assert opened.column(shard, "tokens")[far:].tolist() == [7, 8, 9]
    assert opened.column(shard, "words")[far // 8] == 0b111


def test_a_later_version_is_refused(tmp_path):
    build(tmp_path, [passage([2])])
    manifest = tmp_path / store.MANIFEST
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 99}))
    with pytest.raises(UserError, match=r"version 99.*Upgrade"):
        store.open_store(tmp_path)


def test_a_column_of_the_wrong_size_is_refused(tmp_path):
    opened = build(tmp_path, [passage([2])])
    with pytest.raises(UserError, match="damaged"):
        opened.column(dataclasses.replace(opened.shards[0], tokens=3), "tokens")
