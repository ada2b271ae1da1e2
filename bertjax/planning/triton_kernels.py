"""What the Triton kernels of a compiled step ask of a GPU's core."""

import re
import subprocess
from pathlib import Path

DUMP_VARIABLE = "JAX_TRITON_DUMP_DIR"
"""If it is set before jax-triton is imported, that folder gets each kernel's PTX."""


def resources(dump: Path) -> dict[str, dict[str, int]]:
    """For each kernel, the most that any of its variants takes: registers and spilled bytes for
    each thread, and shared memory for each block. NVIDIA's assembler gives the first two."""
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
