"""The GPU's report, with short scripts in place of its parts."""

import json
import sys

import psutil
import pytest

from bertjax.bench.measuring import speed
from bertjax.cli.commands import parse_command
from bertjax.config import BenchConfig, PretrainConfig
from scripts import gpu_report
from tests.launch.sandbox import wait_for

MACHINE = {"platform": "gpu", "device": "A card", "versions": {"jax": "1"}, "rehearse": False}
PEER = "transformers tuned and compiled"
TIMED = {"workload": "gpt2-dropout", "work": "work", "kernels": "fast ones", "ratio": 4.0}
TIMED["ours"] = speed([9, 3000, 1000], [4, 1, 1], 1, peak_bytes=2**30) | {"mfu": 0.4}
TIMED["peers"] = {PEER: speed([9, 500], [2, 1], 1) | {"ratio": 4.0}}
PROFILE = "mkdir -p $TMPDIR/run/profile; echo products >$TMPDIR/run/profile/costs.txt"


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Returns the exit status, the parts that ran, and the report."""

    def start(*named, machine=MACHINE, **changes):
        scripts = {"check": echo({"status": "passed"}), "tests": "echo 3 passed in 1s"}
        scripts |= {"bench": echo(TIMED), "profile": PROFILE} | changes
        ran = []

        def command_of(part, *_):
            ran.append(part)
            return ["bash", "-c", scripts[part.partition("-")[0]]]

        monkeypatch.setattr(gpu_report, "command_of", command_of)
        monkeypatch.setattr(gpu_report, "describe_machine", lambda _: machine)
        status = gpu_report.run(named, gpu_report.Settings(tmp_path))
        return status, ran, (tmp_path / "report.md").read_text()

    return start


def echo(row):
    return f"echo '{json.dumps(row)}'"


def test_only_what_has_not_passed_on_this_machine_runs_again(start):
    status, ran, page = start(tests="echo 1 failed, 2 passed; exit 1")
    assert (status, ran) == (1, list(gpu_report.PARTS)) and "| `tests` | failed |" in page
    status, ran, page = start()
    assert (status, ran) == (0, ["tests"])
    assert "| `gpt2-dropout` | bertjax | 2,000 (1,000 to 3,000) |  | 40% | 1,024 | 4 |" in page
    assert "|  | tuned and compiled | 500 (500 to 500) | **4.00** |  |  | 2 |" in page
    assert "Kernels: fast ones." in page and "```\nproducts\n```" in page
    status, ran, page = start("check", machine=MACHINE | {"device": "Another"})
    assert (status, ran) == (0, ["check"]) and "2,000" not in page and "not run" in page


@pytest.mark.parametrize(
    ("part", "script"),
    [
        ("check", echo({"status": "skipped"})),
        ("tests", "echo 9 skipped in 1s"),
        ("bench-gpt2", echo(TIMED | {"peers": {}})),
        ("profile-gpt2", "true"),
    ],
)
def test_a_part_that_proves_nothing_fails(start, part, script):
    status, _, page = start(part, **{part.partition("-")[0]: script})
    assert status == 1 and f"| `{part}` | failed |" in page


def test_the_time_limits_stop_a_part_with_its_children(start, monkeypatch, tmp_path):
    assert gpu_report.PART_SECONDS < 600 and gpu_report.TOTAL_SECONDS < 1500
    for name, seconds in {"PART": 0.5, "TOTAL": 0.9, "SHORTEST": 0.45}.items():
        monkeypatch.setattr(gpu_report, f"{name}_SECONDS", seconds)
    status, ran, page = start(check="sleep 600 & echo $!; wait")
    assert (status, ran) == (1, ["check"]) and "| `check` | stopped |" in page
    child = int((tmp_path / "check.log").read_text())

    def has_ended():
        try:
            return psutil.Process(child).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(has_ended)
    monkeypatch.setattr(gpu_report, "TOTAL_SECONDS", 600)
    assert start()[1] == [*gpu_report.PARTS[1:], "check"]


def test_a_cpu_is_not_reported_as_a_gpu(start):
    with pytest.raises(SystemExit, match="no GPU"):
        start(machine=MACHINE | {"platform": "cpu"})


@pytest.mark.parametrize("rehearse", [False, True])
def test_the_parts_use_flags_that_exist(tmp_path, rehearse):
    settings = gpu_report.Settings(tmp_path, rehearse, sys.executable)
    for part in gpu_report.PARTS[2:]:
        _, _, _, command, *words = gpu_report.command_of(part, settings, tmp_path)
        expected = {"bench": BenchConfig, "pretrain": PretrainConfig}[command]
        assert isinstance(parse_command([command, *words]), expected)
