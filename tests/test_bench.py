import pytest

from bertjax.bench.speed import speed
from tests.support import results


def test_a_speed_is_all_timed_tokens_over_all_timed_seconds():
    expected = {"tokens": 40, "tokens_per_second": 8, "slowest": 2.5, "fastest": 30}
    assert speed([99, 10, 30], [7, 4, 1], warm_up=1, compiling=2) == expected | {"start_seconds": 9}


@pytest.mark.parametrize(
    ("workload", "others"), [("bert-base", 2), ("decode-batch", 2), ("encode", 2), ("cache", 1)]
)
def test_every_side_works_on_the_same_tokens(capsys, text, workload, others):
    flags = ["--workloads", workload, "--layers", 1, "--batch-size", 2, "--steps", 1]
    [result] = results(capsys, "bench", "--data", text, *flags)
    peers = result["peers"].values()
    assert [peer["tokens"] for peer in peers] == [result["ours"]["tokens"]] * others
    fastest = max(peer["tokens_per_second"] for peer in peers)
    assert result["ratio"] == result["ours"]["tokens_per_second"] / fastest
