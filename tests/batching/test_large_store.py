"""The last of a thousand hosts, far into a store of 2^33 tokens."""

import numpy as np

from bertjax.batching.corpus import Corpus
from scripts import large_store


def test_a_host_reads_only_its_own_rows_from_beyond_32_bits(tmp_path, monkeypatch):
    large_store.sparse_store(tmp_path, 2**33, shard=2**33, document=2**22)
    asked, read = [], Corpus.tokens
    monkeypatch.setattr(Corpus, "sample", lambda self, tokens: np.zeros(1, int))
    monkeypatch.setattr(Corpus, "tokens", lambda *given: asked.append(given) or read(*given))
    large_store.host_rows(tmp_path, "gpt2", 999)
    (corpus, starts, lengths), _ = asked[-2:]
    assert len(starts) in range(8, 13) and set(lengths) == {1024} and starts.max() > 2**32

    # Writing into the holes shows that the rows come from those very places.
    with (tmp_path / "shards/0/tokens.bin").open("r+b") as file:
        for number, start in enumerate(starts.tolist(), 1):
            for extent in corpus.extents:
                if start < extent.end - extent.start:
                    break
                start -= extent.end - extent.start
            file.seek(2 * (extent.start + start))
            file.write(np.uint16(number).tobytes())
    tokens = large_store.host_rows(tmp_path, "gpt2", 999).tokens[0]
    assert sorted(tokens[tokens > 0]) == sorted(tokens[tokens[:, 0] > 0, 0])
    assert sorted(tokens[tokens > 0]) == list(range(1, len(starts) + 1))
