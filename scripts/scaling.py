"""Time and peak memory of whole commands, on some work and on ten times as much.

python -m scripts.scaling CORPUS
"""

import argparse
import contextlib
import csv
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from scripts.prepare_memory import read_paragraphs, resident_bytes, varied_documents, write_text

# A small model, so that whatever grows with the input is not hidden behind its arithmetic.
COMMANDS = {
    "corpus.jsonl": "pretrain --config gpt2-tiny --data {0} --steps 50 --out run-{0}",
    "labelled.csv": "evaluate --model classifier --data {0}",
    "prompts.txt": "generate --model run-1-corpus.jsonl --input {0} --max-new-tokens 32",
}
USUAL = {
    "corpus.jsonl": (10, "MB"),
    "labelled.csv": (5000, "rows"),
    "prompts.txt": (200, "prompts"),
}
CLASSIFIER = (
    "finetune --model run-1-corpus.jsonl --task classify --train 1-labelled.csv --steps 10 "
    "--out classifier"
)


def write(path: Path, size: int, documents: Iterator[str]) -> None:
    if path.suffix == ".jsonl":
        write_text(path, documents, size, as_jsonl=True)
        return
    openings = (text.split() for text in itertools.islice(documents, size))
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".txt":
            file.writelines(" ".join(words[:5])[:24] + "\n" for words in openings)
        else:
            rows = ([" ".join(words[:20]), ("even", "odd")[len(words) % 2]] for words in openings)
            csv.writer(file).writerows([["text", "label"], *rows])


def measure(command: str, folder: Path) -> tuple[float, int]:
    """Seconds, and the peak of resident bytes summed over the command and its workers."""
    began, peak = time.monotonic(), 0
    with (folder / "log").open("w") as log:
        arguments = [sys.executable, "-m", "bertjax", *command.split()]
        child = psutil.Popen(arguments, cwd=folder, stdout=subprocess.DEVNULL, stderr=log)
        while child.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                peak = max(peak, resident_bytes(child))
            time.sleep(0.1)
    if child.returncode:
        raise SystemExit(f"bertjax {command} failed:\n{(folder / 'log').read_text()}")
    return time.monotonic() - began, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", help="a folder of text to draw paragraphs from")
    documents = varied_documents(read_paragraphs(parser.parse_args().corpus))
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # Else only the first size would compile.
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for (name, command), times in itertools.product(COMMANDS.items(), (1, 10)):
            (usual, unit), path = USUAL[name], folder / f"{times}-{name}"
            write(path, times * usual, documents)
            if path.name == "1-labelled.csv":
                measure(CLASSIFIER, folder)
            seconds, peak = measure(command.format(path.name), folder)
            work = f"{command.split()[0]:9}{times * usual:7,} {unit:8}"
            print(f"{work}{seconds:7.1f} s{peak / 1e6:7,.0f} MB", flush=True)


if __name__ == "__main__":
    main()
