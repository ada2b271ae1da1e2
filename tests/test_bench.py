import pytest

from bertjax.bench.speed import speed
from tests.labelled import rows_for
from tests.support import exhaustive, results


def test_a_speed_is_all_timed_tokens_over_all_timed_seconds():
    expected = {"tokens": 40, "tokens_per_second": 8, "slowest": 2.5, "fastest": 30}
    assert speed([99, 10, 30], [7, 4, 1], warm_up=1, compiling=2) == expected | {"start_seconds": 9}


@pytest.mark.parametrize(
    ("workload", "others"),
    [exhaustive("bert-base", 2), exhaustive("decode-batch", 2), ("encode", 2), ("cache", 1)],
)
def test_every_side_works_on_the_same_tokens(capsys, text, workload, others):
    flags = ["--workloads", workload, "--layers", 1, "--batch-size", 2, "--steps", 1]
    [result] = results(capsys, "bench", "--data", text, *flags)
    peers = result["peers"].values()
    assert [peer["tokens"] for peer in peers] == [result["ours"]["tokens"]] * others
    fastest = max(peer["tokens_per_second"] for peer in peers)
    assert result["ratio"] == result["ours"]["tokens_per_second"] / fastest


def test_both_sides_fine_tune_on_the_same_examples(capsys, tiny_model, tmp_path):
    rows = "".join(f"{row['text']}\t{n % 2}\n" for n, row in enumerate(rows_for("classify", 40)))
    (tmp_path / "SST-2").mkdir()
    for name in ("train.tsv", "dev.tsv"):
        (tmp_path / "SST-2" / name).write_text("sentence\tlabel\n" + rows)
    flags = ["--workloads", "sst2", "--model", tiny_model("bert"), "--steps", 2, "--batch-size", 4]
    [result] = results(capsys, "bench", *flags, "--glue", tmp_path)
    for speed_of in (result["ours"], *result["peers"].values()):
        assert speed_of["tokens"] == result["ours"]["tokens"]
        seconds = speed_of["tokens"] / speed_of["tokens_per_second"]
        assert speed_of["examples_per_second"] == pytest.approx(8 / seconds)
    assert len(result["peers"]) == 2
