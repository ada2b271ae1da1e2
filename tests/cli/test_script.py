"""bertjax SCRIPT.py: its arguments, its exit statuses, and when its hosts join."""

import subprocess
import sys

import pytest
from jax._src import xla_bridge

from bertjax.cli.main import main
from bertjax.sharding import first_use
from tests.several_hosts import free_port


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a script in this process, and returns its status and what it said."""
    monkeypatch.setattr(sys, "argv", ["bertjax"])
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(xla_bridge, "backends", xla_bridge.backends)
    monkeypatch.setattr(first_use, "_waiting", [])

    def script(code, *arguments, flags=()):
        (tmp_path / "train.py").write_text(code)
        status, said = main([*flags, str(tmp_path / "train.py"), *arguments]), capsys.readouterr()
        return status, said.out + said.err

    return script


def test_a_script_is_main_and_gets_all_that_follows_its_name(run, tmp_path):
    (tmp_path / "beside_the_script.py").touch()
    words = ["--help", "--json", "--hosts.count", "9", "a b", "other.py"]
    code = "import sys, beside_the_script; print(__name__, sys.argv == [__file__, *{}])"
    assert run(code.format(words), *words, flags=["--hosts.count=1"]) == (0, "__main__ True\n")


@pytest.mark.parametrize(
    ("code", "status", "message"),
    [
        ("raise errors.UserError('No data.')", 2, "Error: No data.\n"),
        ("raise errors.DivergedError('At step 3.')", 3, "Error: At step 3.\n"),
        ("raise errors.HostLostError('Lost.')", 4, "Error: Lost.\n"),
        ("from bertjax.io.outages import OutageError as E; raise E('503')", 4, "an outage"),
        ("raise errors.Stopped(15, 'Saved.')", 143, "Saved.\n"),
        ("import sys; sys.exit('Give a rate.')", 2, "Error: Give a rate.\n"),
        ("(", 2, "line 2, is not valid Python"),
        ("undefined", 2, 'train.py", line 2, in <module>'),
        ("raise RuntimeError('A bug.')", 2, "RuntimeError: A bug."),
        ("import json; json.loads('{')", 2, "JSONDecodeError"),
        ("import pathlib; pathlib.Path(__file__ + 'x').read_text()", 2, "FileNotFoundError"),
        ("import jax; raise jax.errors.JaxRuntimeError('INTERNAL: A chip halted.')", 1, "halted"),
        ("from concurrent.futures import Future; Future().result(0)", 1, "TimeoutError"),
    ],
)
def test_only_what_a_restart_may_mend_has_a_status_that_restarts(run, code, status, message):
    found, said = run(f"from bertjax import errors\n{code}")
    assert found == status and message in said and "runpy" not in said


def test_a_wrong_flag_before_the_script_is_refused(run):
    status, said = run("print('ran')", flags=["--hosts.cuont", "2"])
    assert status == 2 and "Did you mean --hosts.count" in said and "ran" not in said


def test_a_script_s_own_settings_of_jax_and_its_own_status_hold(tmp_path):
    (tmp_path / "train.py").write_text(
        "import os, sys\n"
        "os.environ['JAX_ENABLE_X64'] = '1'\n"
        "import jax\n"
        "jax.config.update('jax_num_cpu_devices', 3)\n"
        "print(jax.numpy.ones(1).dtype, jax.device_count())\n"
        "sys.exit(7)"
    )
    command = [sys.executable, "-m", "bertjax", tmp_path / "train.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (7, "float64 3\n"), done.stderr


def test_a_script_may_join_by_itself(tmp_path):
    (tmp_path / "train.py").write_text(
        f"import jax\njax.distributed.initialize('127.0.0.1:{free_port()}', 1, 0)\n"
        "print(jax.process_count(), 'host')"
    )
    command = [sys.executable, "-m", "bertjax", tmp_path / "train.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and done.stdout.endswith("1 host\n"), done.stderr


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("code", "statuses", "message"),
    [
        ("assert jax.process_index() == 0; time.sleep(60)", [None, 2], "AssertionError"),
        ("jax.devices(); hosts.join(ClusterConfig(count=3))", [2, 2], "joined with 2 already"),
        ("jax.devices(); hosts.join(ClusterConfig(timeout_seconds=5))", [2, 2], "joined with 100"),
        ("hosts.join(ClusterConfig()); print(jax.process_count(), 'hosts')", [0, 0], "2 hosts"),
    ],
)
def test_two_hosts_join_once_and_each_keeps_its_status(tmp_path, code, statuses, message):
    (tmp_path / "train.py").write_text(
        "import time, jax\nfrom bertjax.config import ClusterConfig\n"
        f"from bertjax.sharding import hosts\n{code}"
    )
    command = [sys.executable, "-m", "bertjax", f"--hosts.coordinator=127.0.0.1:{free_port()}"]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    first, second = (
        subprocess.Popen(
            [*command, "--hosts.count=2", f"--hosts.index={n}", tmp_path / "train.py"], **output
        )
        for n in range(2)
    )
    try:
        assert message in second.communicate(timeout=120)[0] and second.returncode == statuses[1]
        assert statuses[0] is None or first.wait(120) == statuses[0]
    finally:
        first.kill()
        second.kill()
        first.communicate()
