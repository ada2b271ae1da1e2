"""Traces a few training steps, and says where their time goes."""

import logging
import re
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.stages import Compiled

from bertjax.io import files
from bertjax.sharding.hosts import is_leader
from bertjax.terminal import table

log = logging.getLogger(__name__)

WARM_UP_STEPS, TRACED_STEPS = 2, 3
MOST_ROWS = 12
# The first pattern that matches any of a fused operation's opcodes, or a library's name, decides.
KINDS = {
    "fused kernels": r"fmha|tpu_custom_call|triton_kernel_call",
    "matrix products": r"^(dot|convolution)$|cublas|matmul|gemm",
    "collectives": r"^(all-|collective-|reduce-scatter)",
    "gathers and scatters": r"^(gather|scatter)$",
    "reductions": r"^reduce(-window)?$",
    "elementwise arithmetic": r"^(add|subtract|multiply|divide|select|exponential|erf|tanh|xor)$",
    "copies and casts": r"",
}
# The first pattern that is in an operation's path through the modules and named scopes decides.
PARTS = {
    "optimizer": r"\boptimizer\b",
    "dropout": r"\bdropout\b",
    "layer norm": r"norm/",
    "attention": r"/attention/",
    "feed-forward": r"/feed_forward/",
    "embeddings": r"/embeddings/",
    "heads and loss": r"\bheads\b",
    "other": r"",
}
# Their time is that of the operations within them.
CONTAINERS = ("while", "conditional", "call")

_COMPUTATION = re.compile(r"^(?:ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"%([\w.-]+) = .*?[\]})] ([a-z][\w-]*)\((.*)")


class Profiler:
    """Traces a few steps of one shape, since programs reuse the names of their operations."""

    def __init__(self, run: Path, steps: Sequence[int], wanted: bool) -> None:
        self._folder = run / "profile"
        self._first = steps[: WARM_UP_STEPS + 1][-1] if wanted and steps and is_leader() else None
        self._program: Compiled | None = None
        self._count = 0

    def before(self, step: int, program: Compiled, state: Any) -> None:
        """Starts or ends the trace, if either is due before this step."""
        if self._count == TRACED_STEPS or program is not self._program:
            self.finish(state)
        if step == self._first:
            jax.block_until_ready(state)
            self._scratch = tempfile.TemporaryDirectory()
            jax.profiler.start_trace(self._scratch.name)
            self._program = program
        self._count += self._program is not None

    def finish(self, state: Any) -> None:
        """Ends any trace and writes its report. `state` is what the last traced step returned."""
        if self._program is None:
            return
        jax.block_until_ready(state)
        text, self._program = self._program.as_text() or "", None
        jax.profiler.stop_trace()
        with self._scratch as name:
            written = [path for path in Path(name).rglob("*") if path.is_file()]
            trace = next(path for path in written if path.name.endswith(".xplane.pb"))
            table = report(seconds_in(trace), text, self._count)
            for path in written:
                target = self._folder / path.relative_to(name).as_posix()
                target.parent.mkdir(parents=True, exist_ok=True)
                files.write_atomically(target, path.read_bytes())
        files.write_atomically(self._folder / "costs.txt", f"{table}\n".encode())
        log.info(f"{table}\nThe trace is in {self._folder}, for XProf or Perfetto.")

    def close(self) -> None:
        if self._program is not None:
            with self._scratch:
                jax.profiler.stop_trace()


def seconds_in(trace: Path) -> Counter[str]:
    """Returns the time of each operation, on the first device."""
    planes = list(jax.profiler.ProfileData.from_file(str(trace)).planes)
    devices = [plane for plane in planes if re.match(r"/device:[GT]PU:", plane.name)]
    seconds: Counter[str] = Counter()
    for line in (line for plane in devices[:1] or planes for line in plane.lines):
        for event in line.events:
            # A TPU's events are named by their instruction; the others carry it.
            name = event.name if line.name == "XLA Ops" else dict(event.stats).get("hlo_op")
            if name:
                seconds[name.removeprefix("%").split(" ")[0]] += event.duration_ns / 1e9
    return seconds


def classify(program: str) -> dict[str, tuple[str, str] | None]:
    """Returns each instruction's kind, and the part of the step that it serves."""
    bodies = {name: _INSTRUCTION.findall(body) for name, body in _COMPUTATION.findall(program)}

    def within(opcode: str, rest: str) -> list[tuple[str, str]]:
        called = re.findall(r"calls=%([\w.-]+)", rest)
        inner = [each for name in called for _, *line in bodies[name] for each in within(*line)]
        return [(opcode, rest), *reversed(inner)]

    def sort(opcode: str, rest: str) -> tuple[str, str]:
        lines = within(opcode, rest)
        words = [opcode for opcode, _ in lines] + re.findall(r'custom_call_target="(.*?)"', rest)
        paths = [path for _, text in lines for path in re.findall(r'op_name="(.*?)"', text)]
        return _first(KINDS, words), _first(PARTS, paths[:1] or [""])

    return {
        name: None if opcode in CONTAINERS else sort(opcode, rest)
        for body in bodies.values()
        for name, opcode, rest in body
    }


def report(seconds: Mapping[str, float], program: str, steps: int) -> str:
    """Returns tables of the costliest kinds of operation and parts of the step."""
    known = classify(program)
    by_kind: Counter[str] = Counter()
    by_part: Counter[str] = Counter()
    for name, time in seconds.items():
        if found := known.get(name, ("unknown", "other")):
            by_kind.update({found[0]: time})
            by_part.update({": ".join(reversed(found)): time})
    if not (total := by_kind.total()):
        return "The trace has no operations in it: this machine may not allow profiling."

    def rows(times: Counter[str]) -> list[list[str]]:
        costliest = times.most_common(MOST_ROWS)
        return [[name, f"{1000 * t / steps:,.2f}", f"{t / total:.1%}"] for name, t in costliest]

    head = ["ms a step", "share"]
    lines = table([["kind", *head], *rows(by_kind), [""] * 3, ["part", *head], *rows(by_part)])
    return "\n".join([f"The operations of {steps} traced step{'s' * (steps > 1)}:", *lines])


def _first(patterns: Mapping[str, str], words: list[str]) -> str:
    return next(k for k, pattern in patterns.items() if any(re.search(pattern, w) for w in words))
