import itertools
import os
import signal
import subprocess
import sys

import pytest

from bertjax.errors import UserError
from bertjax.prepare.shards import parallel_map


def test_results_come_in_order_and_jobs_are_drawn_lazily():
    jobs = itertools.count()
    results = parallel_map(str, jobs, 2)
    assert list(itertools.islice(results, 20)) == [str(i) for i in range(20)]
    assert next(jobs) <= 24
    results.close()


def test_an_error_in_a_worker_reaches_the_caller():
    with pytest.raises(ValueError, match="'x'"):
        list(parallel_map(int, ["1", "x"], 2))


def test_a_dead_worker_is_reported():
    with pytest.raises(UserError, match=r"worker process ended.*--corpus.workers"):
        list(parallel_map(os._exit, [3], 2))


@pytest.mark.parametrize("ending", ["kill", "ctrl-c"])
def test_a_script_needs_no_guard_and_its_workers_end_with_it(tmp_path, ending):
    script = tmp_path / "script.py"
    script.write_text(
        "import itertools, os, time\n"
        "from bertjax.prepare.shards import parallel_map\n"
        "work = lambda seconds: time.sleep(seconds) or os.getpid()\n"
        "try:\n"
        "    for pid in parallel_map(work, itertools.repeat(0.01), 2):\n"
        "        print(pid, flush=True)\n"
        "except KeyboardInterrupt:\n"
        "    pass\n"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, script]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment, process_group=0
    ) as parent:
        workers = set()
        while len(workers) < 2:
            workers.add(int(parent.stdout.readline()))
        parent.kill() if ending == "kill" else os.killpg(parent.pid, signal.SIGINT)
        # The workers share the parent's stderr, which closes only when all have ended.
        _, errors = parent.communicate(timeout=60)
    assert parent.pid not in workers and b"Traceback" not in errors
