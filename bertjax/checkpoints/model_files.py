"""The files and folders that make up a model, which no command may write over."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from bertjax import files
from bertjax.checkpoints.locate import FLAX_FILES, SMALL_FILES, WEIGHT_FILES, locate
from bertjax.errors import UserError
from bertjax.text.loading import load_tokenizer
from bertjax.text.tokenizer import Tokenizer

RUN_OUTPUTS = (
    "config.json",
    "metrics.jsonl",
    "results.json",
    "curves.png",
    "checkpoints",
    "tensorboard",
    "profile",
)
"""What training writes in a run's folder, apart from its tokenizer and its token stores."""


def model_files(name: str) -> Iterator[Path]:
    """Other files in the model's folder, such as earlier predictions, are not listed."""
    path, is_run, _ = locate(name, weights=False)
    if is_run:
        yield from (path / each for each in (*RUN_OUTPUTS, "tokenizer"))
    elif files.is_remote(path) or not path.is_dir():
        yield path
    else:
        for pattern in (*SMALL_FILES, *WEIGHT_FILES, *FLAX_FILES):
            yield from path.glob(pattern)


def check_source_survives(source: str, tokenizer: Tokenizer, folder: Path) -> None:
    """Raises if saving a tokenizer in `folder` would replace the `source` that it was read from."""
    if not folder.exists():
        return
    with contextlib.suppress(UserError):
        if load_tokenizer(folder).fingerprint == tokenizer.fingerprint:
            return  # The folder is left as it is.
    path = locate(source, weights=False).path
    files.check_inputs_survive([folder], [path / "tokenizer", *model_files(source)])
