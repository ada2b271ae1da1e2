"""Peak memory and speed of vocabulary training plus `prepare`, on 20 MB and on 200 MB of text.

python scripts/prepare_memory.py CORPUS [--format prose] [--kind byte-bpe] [--workers N]
"""

import argparse
import contextlib
import json
import multiprocessing
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from bertjax.config import CorpusConfig, TokenizerConfig
from bertjax.io.sources import find_sources
from bertjax.prepare.building import ensure_tokenizer, prepare
from bertjax.prepare.documents import read_stretches
from bertjax.prepare.formats import find_format

NEW_WORD_SHARE = 0.03


def read_paragraphs(corpus: str) -> list[list[str]]:
    return [
        words
        for source in find_sources([corpus])
        for stretch in read_stretches(source, find_format(source, CorpusConfig()))
        for paragraph in str(stretch.content).split("\n\n")
        if (words := paragraph.split())
    ]


def varied_documents(paragraphs: list[list[str]]) -> Iterator[str]:
    """Yields random documents with some invented words, so that new words never stop coming."""
    rng = random.Random(0)
    stock = sorted({word for words in paragraphs for word in words if word.isalpha()})

    def vary(words: list[str]) -> str:
        words = list(words)
        for _ in range(int(len(words) * NEW_WORD_SHARE + rng.random())):
            words[rng.randrange(len(words))] = rng.choice(stock)[:5] + rng.choice(stock)[-4:]
        return " ".join(words)

    while True:
        yield "\n\n".join(map(vary, rng.choices(paragraphs, k=rng.randint(1, 30))))


def write_text(path: Path, documents: Iterator[str], megabytes: float, as_jsonl: bool) -> None:
    with path.open("wb") as file:
        while file.tell() < megabytes * 1e6:
            text = next(documents)
            line = json.dumps({"text": text}, ensure_ascii=False) if as_jsonl else f"{text}\n"
            file.write(f"{line}\n".encode())


def build(text: Path, out: Path, vocabulary: TokenizerConfig, config: CorpusConfig) -> None:
    sources = find_sources([str(text)])
    prepare(sources, out, ensure_tokenizer(out / "tokenizer", sources, vocabulary, config), config)


def resident_bytes(root: psutil.Process) -> int:
    """Returns the resident memory of a process and its workers."""
    return sum(each.memory_info().rss for each in (root, *root.children(recursive=True)))


def measure(
    text: Path, out: Path, vocabulary: TokenizerConfig, config: CorpusConfig
) -> dict[str, tuple[float, int]]:
    """Each stage's seconds and peak resident bytes, summed over the child and its workers."""
    spawn = multiprocessing.get_context("spawn")
    child = spawn.Process(target=build, args=(text, out, vocabulary, config))
    child.start()
    root, last = psutil.Process(child.pid), time.monotonic()
    stages = {"vocabulary": (0.0, 0), "tokens": (0.0, 0)}
    while child.is_alive():
        time.sleep(0.05)
        stage = "tokens" if (out / "tokenizer").exists() else "vocabulary"
        with contextlib.suppress(psutil.NoSuchProcess):
            held = resident_bytes(root)
            (seconds, peak), now = stages[stage], time.monotonic()
            stages[stage], last = (seconds + now - last, max(peak, held)), now
    if child.exitcode:
        raise SystemExit(f"prepare ended with status {child.exitcode}.")
    return stages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", help="a folder of text to draw paragraphs from")
    parser.add_argument("--megabytes", type=float, nargs=2, default=[20, 200])
    parser.add_argument(
        "--format", choices=["jsonl", "prose"], default="jsonl", help="prose is one document"
    )
    parser.add_argument("--kind", default="wordpiece", help="the kind of vocabulary")
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    vocabulary = TokenizerConfig(kind=args.kind)
    config = CorpusConfig(format=args.format, workers=args.workers)
    paragraphs, peaks = read_paragraphs(args.corpus), []
    for megabytes in args.megabytes:
        with tempfile.TemporaryDirectory() as scratch:
            text = Path(scratch) / "text"
            write_text(text, varied_documents(paragraphs), megabytes, args.format == "jsonl")
            stages = measure(text, Path(scratch) / "store", vocabulary, config)
        peaks.append(max(peak for _, peak in stages.values()))
        for stage, (seconds, peak) in stages.items():
            print(
                f"{megabytes:6g} MB  {stage:10}  peak {peak / 1e6:5.0f} MB  {seconds:6.1f} s  "
                f"{megabytes / max(seconds, 0.05):5.1f} MB/s",
                flush=True,
            )
    print(f"Peak memory: {peaks[1] / 1e6:.0f} MB over {peaks[0] / 1e6:.0f} MB", end=", ")
    print(f"a ratio of {peaks[1] / peaks[0]:.2f}.")


if __name__ == "__main__":
    main()
