import itertools
import os
import subprocess
import sys

import psutil
import pytest

from bertjax.errors import UserError
from bertjax.prepare.shards import parallel_map


def test_pitfall_22_results_come_in_order_and_jobs_are_drawn_lazily():
    jobs = itertools.count()
    results = parallel_map(str, jobs, 2)
    assert list(itertools.islice(results, 20)) == [str(i) for i in range(20)]
    assert next(jobs) <= 24
    results.close()


def test_an_error_in_a_worker_reaches_the_caller():
    with pytest.raises(ValueError, match="'x'"):
        list(parallel_map(int, ["1", "x"], 2))


def test_a_dead_worker_is_reported():
    with pytest.raises(UserError, match="status 3"):
        list(parallel_map(os._exit, [3], 2))


def test_a_script_needs_no_guard_and_its_workers_end_with_it(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import itertools, time\n"
        "from bertjax.prepare.shards import parallel_map\n"
        "for _ in parallel_map(time.sleep, itertools.repeat(0.01), 2):\n"
        "    print('working', flush=True)\n"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, script]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment
    ) as parent:
        for _ in range(4):
            parent.stdout.readline()
        workers = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
        # The workers share the parent's stderr, which closes only when all have ended.
        _, errors = parent.communicate(timeout=60)
    assert (len(workers), errors) == (2, b"")
