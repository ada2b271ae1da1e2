"""Stores one of everything in today's formats: python -m tests.compatibility.make NEW_FOLDER

With --records, it stores only the records whose version has risen, to be laid over version-1.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import bertjax
from bertjax.cli.main import main
from tests.support import documents, read_metrics, write_jsonl

PRETRAIN = "pretrain --config mine.toml --data store --out pretrained --mesh data=1 --log.every 1"
FINETUNE = (
    "finetune --model pretrained@2 --task classify --train labelled.csv --out tuned --steps 4 "
    "--batch-size 4 --evaluation.every 2 --optimizer.learning-rate 0.01 --mesh data=1 --log.every 1"
)
FINISHED = (
    "finetune --model export --task classify --train labelled.csv --out sweep --steps 2 "
    "--batch-size 4 --mesh data=1 --sweep.seeds 1",
    "probe --model export --tasks entities=tagged.conll --out probe --states states --steps 4 "
    "--batch-size 4 --width 4 --mesh data=1",
    "reproduce table.toml --data . --out reproduction --mesh data=1",
)
TABLE = """title = "Lengths"
columns = [{ name = "Accuracy", test = "lengths" }]
rows = [{ name = "Export", model = "export" }]
sets.lengths = { task = "classify", paths = ["labelled.csv"] }
"""
SETTINGS = """steps = 4
batch_size = 4
holdout = 0.2
model = { layers = 1, hidden = 8, heads = 2, max_positions = 16 }
objective = { length = 16, final_length = "None" }
optimizer = { learning_rate = 0.01, warmup_steps = 1 }
evaluation = { examples = 4 }
"""
TEXT = "Kalo mi nupe ra."
DERIVED = shutil.ignore_patterns("*.lock", "*.png", "tensorboard", "index", "text.jsonl")


def run(command):
    assert main(command.split()) == 0


def read_json(path):
    return json.loads(Path(path).read_text())


def observe():
    """What the stored things give as they are, and then once the runs are finished."""
    seen = {
        "ids": bertjax.load("pretrained").tokenizer.encode(TEXT).ids,
        "vector": bertjax.load("pretrained").embed(TEXT).tolist(),
        "tuned": bertjax.load("tuned").predict(TEXT)["probabilities"]["long"],
        "export": bertjax.load("export").predict(TEXT)["probabilities"]["long"],
    }
    for command, folder in ((PRETRAIN, "pretrained"), (FINETUNE, "tuned")):
        run(command)
        seen[f"{folder} losses"] = [entry["loss"] for entry in read_metrics(Path(folder))]
    for command in FINISHED:
        run(command)
    seen["sweep"] = bertjax.load("sweep").predict(TEXT)["probabilities"]["long"]
    seen["probe"] = read_json("probe/results.json")["tasks"]["entities"]["row"]["mixing_weights"]
    seen["table"] = read_json("reproduction/table.json")["rows"][0]["ours"]
    return seen


def make(target):
    texts = documents(12)
    write_jsonl(Path("text.jsonl"), texts)
    Path("mine.toml").write_text(SETTINGS)
    rows = [
        f"{text},{'long' if len(text) > 30 else 'short'}\n"
        for text in " ".join(texts).split(". ")[:30]
    ]
    Path("labelled.csv").write_text("".join(["text,label\n", *rows]))
    run("train-tokenizer --data text.jsonl --out tokenizer --tokenizer.vocab-size 80")
    run("prepare --data text.jsonl --out store --tokenizer.source tokenizer")
    run(f"{PRETRAIN} --stop-at 2")
    run(f"{FINETUNE} --stop-at 2")
    run("export --model tuned --out export")
    tagged = (f"{first} B-PER\n{second} O\n\n" for first, second, *_ in map(str.split, texts))
    Path("tagged.conll").write_text("".join(tagged))
    Path("table.toml").write_text(TABLE)
    for command in FINISHED:
        run(command)
    shutil.copytree(".", target, ignore=DERIVED)
    for path in (*target.rglob("*.json"), *target.rglob("*.txt")):
        path.write_text(path.read_text().replace(str(Path.cwd()), "/elsewhere"))
    (target / "expected.json").write_text(json.dumps(observe(), indent=2) + "\n")


def copy_of(version, target):
    """A working copy of a fixture folder, with version-1's files wherever it has none."""
    for name in dict.fromkeys(["version-1", version]):
        shutil.copytree(Path(__file__).with_name(name), target, dirs_exist_ok=True)
    return target


def make_records(target):
    copy_of("version-1", Path())
    shutil.rmtree("probe")  # A finished one is not written again.
    for command in (f"{PRETRAIN} --stop-at 2", f"{FINETUNE} --stop-at 2", *FINISHED):
        run(command)
    for path in Path().rglob("*.json"):
        if "format" in (record := read_json(path)) and record["version"] > 1:
            (target / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, target / path)


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        (make_records if "--records" in sys.argv else make)(folder)
