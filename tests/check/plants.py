"""Stand-ins for checks. A worker imports this file, which needs no JAX and so starts quickly."""

import os
import signal
import subprocess
import sys
import time

from bertjax.check.worker import Outcome


def start(*arguments):
    return 0, 1


def passes():
    return Outcome("passed", str(os.getpid()))


def raises(*arguments):
    raise RuntimeError("no such stream\nand a second line")


def crashes():
    print("F0101 00:00:00 driver.cc:7] illegal address", flush=True)
    os.kill(os.getpid(), signal.SIGTERM)


def hangs():
    time.sleep(600)


def start_child():
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    return [os.getpid(), child.pid]
