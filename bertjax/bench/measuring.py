"""Speed and peak memory, measured alike on both sides. The peer's Python has no JAX."""

import re
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike


def speed(
    tokens: ArrayLike,
    seconds: ArrayLike,
    warm_up: int,
    compiling: float = 0.0,
    examples: ArrayLike | None = None,
    peak_bytes: int | None = None,
) -> dict[str, Any]:
    """Returns the median and range of non-padding tokens a second, after `warm_up` rounds."""
    counts, times = np.asarray(tokens)[warm_up:], np.asarray(seconds)[warm_up:]
    result = {
        "tokens": int(counts.sum()),
        "tokens_per_second": float(np.median(counts / times)),
        "slowest": float((counts / times).min()),
        "fastest": float((counts / times).max()),
        "start_seconds": float(compiling + np.asarray(seconds)[:warm_up].sum()),
        "peak_bytes": peak_bytes,
    }
    if examples is not None:
        result["examples_per_second"] = float(np.median(np.asarray(examples)[warm_up:] / times))
    return result


def peak_resident_bytes() -> int | None:
    if sys.platform == "win32":
        return None
    if sys.platform == "linux":
        # Unlike getrusage's, this figure does not start from that of the parent process.
        found = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        return int(found[1]) * 1024 if found else None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
