"""Measures how far RTE's dev accuracy moves with the seed, in bertjax and in transformers.

    python scripts/seed_spread.py DATA OUT [--model MODEL --rate RATE] [--seeds N]

The recipe is that of the table `bert-glue-dev`, by default on the released two-layer BERT. DATA has
`glue/RTE`. The same command again resumes. transformers shares only the file reader with bertjax.
"""

import argparse
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import transformers
from scipy.stats import chi2

import bertjax
from bertjax.bench.peers.finetuning import padded
from bertjax.config import FinetuneConfig, OptimizerChanges, SelectionConfig
from bertjax.finetune.data import read_sets
from bertjax.io import files

EPOCHS, BATCH_SIZE, LENGTH = 3, 32, 128
RECIPE = OptimizerChanges(
    kind="adamw", schedule="linear", warmup_share=0, weight_decay=0, epsilon=1e-8, clip_norm=1
)


def in_bertjax(config: FinetuneConfig) -> list[bool]:
    """Fine-tunes, and returns whether each dev example is predicted rightly."""
    bertjax.finetune.run(config)
    items = read_sets(config).dev[0].items
    pairs = [(item.texts[0], item.texts[1]) for item in items]
    predictions = bertjax.load(config.out).predict(pairs, length=LENGTH)
    shutil.rmtree(config.out)
    return [each["label"] == item.label for each, item in zip(predictions, items, strict=True)]


def in_bertjax_as_flax(config: FinetuneConfig) -> list[bool]:
    optimizer = replace(config.optimizer, epsilon=1e-6, clip_norm=0)
    return in_bertjax(replace(config, optimizer=optimizer))


def in_transformers(config: FinetuneConfig) -> list[bool]:
    sets = read_sets(config)
    transformers.set_seed(config.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(config.model)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(config.model)
    train, dev = (
        [
            dict(tokenizer(*item.texts, truncation=True, max_length=LENGTH))
            | {"labels": sets.train.labels.index(item.label)}
            for item in data.items
        ]
        for data in (sets.train, sets.dev[0])
    )
    batches = torch.utils.data.DataLoader(
        train, BATCH_SIZE, shuffle=True, collate_fn=lambda some: padded(tokenizer, some)
    )
    rate = config.optimizer.learning_rate
    optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=0, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 0, EPOCHS * len(batches))
    model.train()
    for batch in (batch for _ in range(EPOCHS) for batch in batches):
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    with torch.no_grad():
        batch = padded(tokenizer, dev)
        return (model.eval()(**batch).logits.argmax(-1) == batch["labels"]).tolist()


SIDES = {
    "bertjax": in_bertjax,
    "bertjax, with the Flax example's optimizer": in_bertjax_as_flax,
    "transformers": in_transformers,
}


def summary(right_SE: np.ndarray) -> str:
    """Describes some seeds' accuracies, given whether each seed has each example right."""
    accuracy_S, (seeds, examples) = 100 * right_SE.mean(1), right_SE.shape
    spread, variance_E = accuracy_S.std(ddof=1), right_SE.var(0, ddof=1)
    low, high = spread * np.sqrt((seeds - 1) / chi2.ppf([0.975, 0.025], seeds - 1))
    return (
        f"mean {accuracy_S.mean():.1f}, standard deviation {spread:.2f} (95% within {low:.1f} to "
        f"{high:.1f}). Two seeds disagree on {200 * variance_E.mean():.0f}% of the examples, which "
        f"if independent would give {100 * np.sqrt(variance_E.sum()) / examples:.2f}."
    )


def main(data: Path, out: Path, model: str, rate: float, seeds: int) -> None:
    transformers.logging.set_verbosity_error()
    out.mkdir(parents=True, exist_ok=True)
    stem = f"{model.rpartition('/')[2]}-{rate:g}"
    path = out / f"{stem}.json"
    right = files.read_json(path) if path.exists() else {}
    config = FinetuneConfig(
        model=model,
        task="rte",
        data=str(data / "glue/RTE"),
        epochs=EPOCHS,
        batch_size=BATCH_SIZE,
        length=LENGTH,
        optimizer=replace(RECIPE, learning_rate=rate),
        evaluation=SelectionConfig(every=2**30),
    )
    for side, run in SIDES.items():
        done = right.setdefault(side, [])
        for seed in range(len(done), seeds):
            done.append(run(replace(config, seed=seed, out=str(out / stem))))
            files.write_atomically(path, json.dumps(right).encode())
        print(f"{side}: {summary(np.array(done))}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("out", type=Path, metavar="OUT")
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--rate", type=float, default=3e-4)
    parser.add_argument("--seeds", type=int, default=12)
    main(**vars(parser.parse_args()))
