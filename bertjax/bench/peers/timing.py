"""Times the peer's training steps, and prints the peer's figures."""

import json
import time
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from bertjax.bench.measuring import peak_resident_bytes


def step_seconds(steps: Iterable[None], device: str) -> list[float]:
    """Returns the seconds that each step takes. `steps` does a step's work before each yield."""

    def moment() -> Any:
        if device == "cpu":
            return time.perf_counter()
        # An event notes the time on the GPU without making the host wait for it.
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    moments = [moment(), *(moment() for _ in steps)]
    if device == "cuda":
        torch.cuda.synchronize()
        moments = [moments[0].elapsed_time(event) / 1000 for event in moments]
    return np.diff(moments).tolist()


def report(device: str, **timings: Any) -> None:
    peak = torch.cuda.max_memory_allocated() if device == "cuda" else peak_resident_bytes()
    print(json.dumps(timings | {"peak_bytes": peak}))
