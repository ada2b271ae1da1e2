"""Calls a function in a process of its own, set up to compile for a device that is not there.

libtpu reads its settings once, reports from C++, and ends the process over a flag that it does not
know. None of that should touch the caller, and a plan must not take a real GPU's memory.
"""

import os
import re
import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, TypeVar

from bertjax.errors import UserError
from bertjax.isolation import ProcessDied, call_in_process
from bertjax.planning.triton_kernels import DUMP_VARIABLE

T = TypeVar("T")

ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    # What libtpu would otherwise ask the metadata server. They do not limit the target.
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    # Its lock guards the chips, and none is opened, so a plan can run beside a job or another plan.
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    # Warnings go to stderr, and a program from the cache would come without them.
    "TPU_STDERR_LOG_LEVEL": "1",
    "TPU_MIN_LOG_LEVEL": "0",
    "JAX_ENABLE_COMPILATION_CACHE": "false",
}


def require_libtpu() -> None:
    if not (find_spec("libtpu") or os.environ.get("TPU_LIBRARY_PATH")):
        raise UserError(
            "Compiling for a TPU needs libtpu, which is not installed. Run pip install '.[tpu]' in "
            "bertjax's folder. It needs no TPU, but it does need Linux on x86-64: anywhere else, "
            "use a container."
        )


def isolated(function: Callable[..., T], *arguments: Any) -> tuple[T, str]:
    """The result, and all that the process printed."""
    with tempfile.TemporaryDirectory(prefix="bertjax-plan-") as folder:
        # A TPU VM's own settings describe the slice that it is part of.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("TPU_", "MEGASCALE"))}
        if library := os.environ.get("TPU_LIBRARY_PATH"):
            inherited["TPU_LIBRARY_PATH"] = library
        environment = inherited | ENVIRONMENT | {"TPU_LOG_DIR": folder, DUMP_VARIABLE: folder}
        try:
            return call_in_process(function, *arguments, environment=environment)
        except ProcessDied as death:
            raise UserError(_explained(death.status, death.printed)) from None


def _explained(status: int | None, printed: str) -> str:
    if status == -9:
        return "The compiler was killed, most likely for want of memory. Free some, and try again."
    # After a crash, the cause is followed by hundreds of lines of registers and addresses.
    crash = re.findall(r"^(?:F\d{4} |\*\*\* SIG|PC: ).*", printed, re.M)
    last = "\n".join(f"  {line[:300]}" for line in crash[:3] or printed.strip().splitlines()[-8:])
    flags = [name for name in ("LIBTPU_INIT_ARGS", "XLA_FLAGS") if os.environ.get(name)]
    remedy = f"Check {' and '.join(flags)}, and" if flags else "Check"
    return (
        f"The compiler stopped with status {status}. {remedy} that the libraries' versions are "
        f"those that pip install '.[tpu]' or '.[gpu-plan]' chooses. It said:\n{last}"
    )
