"""The edits in docs/extending.md apply to a copy of the package, and its examples then run."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import bertjax
from tests.manual import ROOT, current
from tests.support import small_config
from tests.tiny_models import rows_for, write_rows


def apply(block, root):
    """Writes a block with a title as a new file or, if it is a diff, edits that file."""
    path = root / block.title
    if block.language == "python":
        assert not path.exists()
        path.write_text(block.code)
        return
    lines, text = block.code.splitlines(), path.read_text()
    before, after = ("".join(f"{x[1:]}\n" for x in lines if x[:1] != other) for other in "+-")
    assert text.count(before) == 1, f"{block.title} must have these lines once:\n{before}"
    path.write_text(text.replace(before, after))


def test_each_seam_takes_its_addition(tmp_path, monkeypatch, quick_compiles):
    copy, blocks = tmp_path / "copy", current("extending.md")
    for folder in ("bertjax", "configs"):
        shutil.copytree(ROOT / folder, copy / folder)
    for block in blocks:
        if block.title:
            apply(block, copy)

    # The unchanged package makes these runs, so the examples also show that old runs still open.
    monkeypatch.chdir(tmp_path)
    Path("texts").mkdir()
    for number in range(12):
        sentences = (f"{row['text'].capitalize()}." for row in rows_for("classify", 20, number))
        Path(f"texts/{number}.txt").write_text(" ".join(sentences))
    write_rows(Path("tickets.csv"), rows_for("classify", 60))
    for name in ("bert", "gpt2"):
        tiny = {"steps": 3, "model": {"layers": 1, "dropout": 0.0, "attention_dropout": 0.0}}
        bertjax.pretrain.run(small_config(f"{name}-tiny", data="texts", out=f"runs/{name}", **tiny))

    examples = [block.code for block in blocks if block.language == "python" and not block.title]
    assert len(examples) >= 4
    program = f"import bertjax\nassert bertjax.__file__.startswith({str(copy)!r})\n"
    program += "".join(f"exec({code!r}, {{'__name__': 'example'}})\n" for code in examples)
    environment = os.environ | {"PYTHONPATH": str(copy), "JAX_NUM_CPU_DEVICES": "1"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
