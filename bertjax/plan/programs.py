"""Reads a compiled program: its collectives, bytes moved, and Triton kernels' resources."""

import math
import re
import subprocess
from collections.abc import Collection, Iterator
from pathlib import Path

KINDS = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%?([\w.-]+) = (\(.*?\)|\S+) ([a-z-]+)\((.*)$", re.M)
_COMPUTATION = re.compile(r"^(?:ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}", re.M | re.S)
_NO_KERNEL = ("parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier")
_WORKSPACE = re.compile(r"[su]8\[\d+\]\{0\}")
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\w*\[([\d,]*)\]")


DUMP_VARIABLE = "JAX_TRITON_DUMP_DIR"
"""If it is set before jax-triton is imported, that folder gets each kernel's PTX."""


def collectives(text: str) -> dict[str, dict[str, int]]:
    """Returns the count of each kind of collective in the HLO, and the bytes of its largest array.
    A collective inside a loop counts once."""
    sizes: dict[str, dict[str, int]] = {}
    for computation in text.split("\n\n"):
        for name, result, operation, rest in _INSTRUCTION.findall(computation):
            if kind := _kind(operation, rest, computation):
                # A collective fused with computation appears once for each of its stages.
                chain = re.search(r"(channel_id=\d+).*chain_id=", rest)
                largest = max(math.prod(shape) * bits // 8 for bits, shape in _arrays(result))
                sizes.setdefault(kind, {})[chain[1] if chain else name] = largest
    return {
        kind: {"count": len(each), "largest_bytes": max(each.values())}
        for kind, each in sorted(sizes.items())
    }


def _kind(operation: str, rest: str, computation: str) -> str | None:
    if operation == "send" and "megascale" in rest:
        return "between-slices"
    # A TPU's reduce-scatter is a fusion of an all-reduce and a slice.
    if operation == "all-reduce" and re.match(r"\s*%?all-reduce-scatter", computation):
        return "reduce-scatter"
    return kind if (kind := operation.removesuffix("-start")) in KINDS else None


def bytes_moved(text: str) -> int:
    """The bytes that a GPU's kernels read and write in a step, if each reads its operands once and
    writes its results once. A loop's body counts once for each iteration."""
    bodies = {name: _INSTRUCTION.findall(body) for name, body in _COMPUTATION.findall(text)}

    def size(result: str) -> int:
        return sum(math.prod(shape) * bits // 8 for bits, shape in _arrays(result))

    def moved(computation: str) -> int:
        sizes, total = {name: size(result) for name, result, *_ in bodies[computation]}, 0
        for _, result, operation, rest in bodies[computation]:
            called = re.findall(r"\b(?:calls|body|to_apply)=%?([\w.-]+)", rest)
            if operation in ("while", "call"):
                turns = re.findall(r'known_trip_count":{"n":"(\d+)"', rest) or [1]
                total += int(turns[0]) * moved(called[0])
            elif operation not in _NO_KERNEL and not operation.endswith("-done"):
                written = size(_WORKSPACE.sub("", result))
                read = [sizes[name] for name in set(re.findall(r"%([\w.-]+)", rest.split(")")[0]))]
                inner = {operation} | {each[2] for name in called for each in bodies[name]}
                if "dynamic-update-slice" in inner:  # Writes only the slice, in place.
                    read = [each for each in read if each < written]
                    written = max(read, default=0)
                elif inner & {"gather", "dynamic-slice"} and not inner & {"reduce", "dot"}:
                    read = [min(each, 2 * written) for each in read]  # Reads only the slice.
                total += sum(read) + written
        return total

    return moved(re.findall(r"^ENTRY %?([\w.-]+)", text, re.M)[0])


def rematerialised(text: str, printed: str) -> dict[str, int]:
    """Counts the partitioner's full rematerialisations, where resharding gathers a whole array, and
    the instructions that XLA recomputes to save memory."""
    names = (name for name, *_ in _INSTRUCTION.findall(text))
    return {
        "partitioner": printed.count("Involuntary full rematerialization"),
        "memory": sum(bool(re.search(r"\.remat\d*(_\w+)?$", name)) for name in names),
    }


def excess_logits(
    text: str, share: tuple[int, int, int], vocabulary: int, tables: Collection[tuple[int, ...]]
) -> list[tuple[int, ...]]:
    """Returns the shapes of logits larger than one chip's share, whether gathered or duplicated.

    `vocabulary` is the full width, and `tables` the leading axes of the transposed embedding.
    """
    _, positions, width = share

    def is_excess(shape: tuple[int, ...]) -> bool:
        if len(shape) not in (2, 3) or shape[-1] not in (width, vocabulary) or shape[:-1] in tables:
            return False
        laid_out = shape[1] == positions if len(shape) == 3 else shape[0] % positions == 0
        return laid_out and math.prod(shape) > math.prod(share)

    results = {result for _, result, *_ in _INSTRUCTION.findall(text)}
    return sorted({shape for result in results for _, shape in _arrays(result) if is_excess(shape)})


def _arrays(result: str) -> Iterator[tuple[int, tuple[int, ...]]]:
    """The bits of an element, and the shape, of each array in an instruction's result."""
    for kind, sizes in _ARRAY.findall(result):
        bits = 8 if kind == "pred" else int(re.sub(r"\D", "", kind))
        yield bits, tuple(int(size) for size in sizes.split(",") if size)


def resources(dump: Path) -> dict[str, dict[str, int]]:
    """Returns each Triton kernel's registers and spilled bytes per thread, and shared memory per
    block, as the maximum over its variants. NVIDIA's ptxas reports the first two."""
    found: dict[str, dict[str, int]] = {}
    for ptx in sorted(dump.glob("*/*.ptx"), key=lambda path: path.name):
        said = _assembled(ptx) + ptx.with_suffix(".compile_info").read_text()
        patterns = {
            "registers": r"Used (\d+) registers",
            "spilled_bytes": r"(\d+) bytes spill stores",
            "shared_bytes": r"shared_mem_bytes: (\d+)",
        }
        most = found.setdefault(ptx.stem, dict.fromkeys(patterns, 0))
        for name, pattern in patterns.items():
            most[name] = max(most[name], int(re.findall(pattern, said)[0]))
    return found


def _assembled(ptx: Path) -> str:
    from triton import knobs

    target = re.findall(r"^\.target (\w+)", ptx.read_text(), re.MULTILINE)[0]
    command = [knobs.nvidia.ptxas.path, "-v", "-arch", target, ptx, "-o", ptx.with_suffix(".cubin")]
    return subprocess.run(command, capture_output=True, text=True, check=True).stderr
