"""Measures non-padding tokens a second from the MLM+NSP input pipeline, on one core.

python scripts/input_speed.py TOKEN_STORE
"""

import os
import sys
import tempfile
import time
from pathlib import Path

from bertjax.batching.batches import Batches
from bertjax.batching.corpus import Corpus
from bertjax.batching.masked import MaskedExamples
from bertjax.batching.order import Order
from bertjax.config import ObjectiveConfig
from bertjax.prepare.store import open_store
from bertjax.presets import load_config
from bertjax.sharding.mesh import make_mesh
from bertjax.tokenizer.loading import load_tokenizer
from bertjax.training.programs import layout_for

STEPS = range(900_000, 900_300)


def main(folder: Path) -> None:
    if sys.platform == "linux":
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    corpus, tokenizer = Corpus([open_store(folder)]), load_tokenizer(folder / "tokenizer")
    config = load_config("bert-base")
    for size, length, whole_word in ((256, 128, False), (256, 128, True), (64, 512, False)):
        with tempfile.TemporaryDirectory() as cache:
            objective = ObjectiveConfig(whole_word=whole_word)
            examples = MaskedExamples(
                corpus, tokenizer, objective, length, Path(cache), config.model
            )
            # The shapes that the preset's own run would choose here.
            layout = layout_for(config, make_mesh("data=1"), length, config.steps, pack=True)
            batches = Batches([examples], Order([len(examples)], [1], 0), size, layout)
            batches.load(0)
            started, real, room, shapes = time.perf_counter(), 0, 0, set()
            for step in STEPS:
                batch, tokens = batches.load(step)
                real, room = real + tokens, room + batch.tokens.size
                shapes.add(batch.tokens.shape)
            rate = real / (time.perf_counter() - started)
        print(
            f"{size} x {length}, by {'word' if whole_word else 'piece'}: "
            f"{rate / 1e6:.1f}M tokens/s, rows {real / room:.1%} full, "
            f"row counts {sorted(shape[1] for shape in shapes)}"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
