import re

import pytest

from bertjax import pretrain
from bertjax.training import profile
from tests.support import changed, read_metrics, small_config

pytestmark = pytest.mark.usefixtures("quick_compiles")

PROGRAM = """HloModule jit_train_step

%inner.1 (p: bf16[8,8]) -> (f32[8], bf16[8,8]) {
  %p = bf16[8,8]{1,0:T(8,128)(2,1)} parameter(0)
  %sum = f32[8]{0} reduce(%p, %zero), metadata={op_name="jit(s)/layer_0/attention_norm/sum"}
  ROOT %both = (f32[8]{0}, bf16[8,8]{1,0}) tuple(%sum, %p)
}

ENTRY %main.2 (x: bf16[8,8]) -> f32[8] {
  %fusion.1 = (f32[8]{0}, bf16[8,8]{1,0:T(8,128)(2,1)}) fusion(%x), kind=kInput, calls=%inner.1
  %call.2 = bf16[8,8]{1,0} custom-call(%x), custom_call_target="__cublas$gemm", \
metadata={op_name="jit(s)/layer_0/feed_forward/up/dot_general"}
  %call.3 = bf16[8,8]{1,0} custom-call(%x), custom_call_target="__cublas$gemm", \
metadata={op_name="jit(s)/jvp(heads)/dot_general"}
  %copy.4 = bf16[8,8]{0,1} copy(%x)
  ROOT %while.5 = f32[8]{0} while(%x), condition=%a, body=%b
}
"""


def test_time_is_summed_by_kind_and_part_and_a_loop_is_not_counted_twice():
    seconds = {"fusion.1": 0.04, "call.2": 0.1, "call.3": 0.03, "copy.4": 0.02, "while.5": 9}
    lines = profile.report(seconds | {"memset": 0.01}, PROGRAM, steps=2).splitlines()
    rows = [tuple(re.split(r"  +", line.strip())) for line in lines]
    assert rows[2:6] == [
        ("matrix products", "65.00", "65.0%"),
        ("reductions", "20.00", "20.0%"),
        ("copies and casts", "10.00", "10.0%"),
        ("unknown", "5.00", "5.0%"),
    ]
    assert [row[:2] for row in rows[8:11]] == [
        ("feed-forward: matrix products", "50.00"),
        ("layer norm: reductions", "20.00"),
        ("heads and loss: matrix products", "15.00"),
    ]


def test_a_profile_is_written_and_changes_nothing(text, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(profile, "MOST_ROWS", 99)
    plain = small_config("gpt2-tiny", out=tmp_path / "a", data=text, steps=7, model={"layers": 1})
    profiled = changed(plain, out=str(tmp_path / "b"), profile=True)
    pretrain.run(plain)
    pretrain.run(changed(profiled, stop_at=6))
    table = (tmp_path / "b/profile/costs.txt").read_text()
    assert "3 traced steps" in table and table in caplog.text and "unknown" not in table
    for row in ("attention: matrix products", "heads and loss: matrix products", "optimizer: elem"):
        assert row in table
    assert list((tmp_path / "b/profile").rglob("*.xplane.pb"))
    assert not (tmp_path / "a/profile").exists()

    pretrain.run(profiled)  # With no steps to spare for warming up.
    assert "1 traced step:" in (tmp_path / "b/profile/costs.txt").read_text()
    first, second = ([entry["loss"] for entry in read_metrics(tmp_path / run)] for run in "ab")
    assert first == second
