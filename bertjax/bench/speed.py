"""One way to turn timings into a speed, for both sides."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike


def speed(
    tokens: ArrayLike, seconds: ArrayLike, warm_up: int, compiling: float = 0.0
) -> dict[str, Any]:
    """Real tokens over the seconds of all the rounds after the first `warm_up`."""
    counts, times = np.asarray(tokens)[warm_up:], np.asarray(seconds)[warm_up:]
    return {
        "tokens": int(counts.sum()),
        "tokens_per_second": float(counts.sum() / times.sum()),
        "slowest": float((counts / times).min()),
        "fastest": float((counts / times).max()),
        "start_seconds": float(compiling + np.asarray(seconds)[:warm_up].sum()),
    }
