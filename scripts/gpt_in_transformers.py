"""Fine-tunes the released GPT in transformers with its paper's recipe, and prints the dev scores.

    python scripts/gpt_in_transformers.py DATA OUT [TASK...] [--seed N] [--bfloat16]

These are the figures to hold `bertjax reproduce gpt-ablation` against, since the paper's are for
hidden test sets. DATA has GLUE's folders in `glue`. The same command again resumes. Only the file
readers are bertjax's.
"""

import argparse
import functools
import json
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from scipy.stats import pearsonr
from sklearn import metrics
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from bertjax.config import FinetuneConfig
from bertjax.finetune.data import read_sets
from bertjax.io import files
from bertjax.labelled.items import Dataset

MODEL = "openai-community/openai-gpt"
EPOCHS, BATCH_SIZE, RATE, WARMUP_SHARE, LM_WEIGHT, DROPOUT = 3, 32, 6.25e-5, 0.002, 0.5, 0.1
GROUP_TOKENS = 600
SAVE_SECONDS = 600


class Task(NamedTuple):
    folder: str
    both_orders: bool
    metric: Callable[[Any, Any], float]
    positive: str | None = None
    """The class that is numbered 1. A regression has none."""


TASKS = {
    "rte": Task("RTE", False, metrics.accuracy_score, "entailment"),
    "cola": Task("CoLA", False, metrics.matthews_corrcoef, "acceptable"),
    "mrpc": Task("MRPC", True, metrics.f1_score, "equivalent"),
    "stsb": Task("STS-B", True, lambda gold, values: pearsonr(gold, values).statistic),
}


class Example(NamedTuple):
    sequences: list[Tensor]
    label: float


def examples_of(data: Dataset, task: Task, tokenizer: Any) -> list[Example]:
    """Puts the paper's three new tokens round each text or pair. None of them needs cutting."""
    start, delimiter, extract = range(len(tokenizer), len(tokenizer) + 3)
    assert task.positive in (None, *data.labels), data.labels

    def framed(texts: Sequence[list[int]]) -> Tensor:
        rest = [token for text in texts[1:] for token in (delimiter, *text)]
        return torch.tensor([start, *texts[0], *rest, extract])

    examples = []
    for item in data.items:
        texts = tokenizer(list(item.texts), add_special_tokens=False)["input_ids"]
        orders = [texts, texts[::-1]][: 1 + task.both_orders]
        label = int(item.label == task.positive) if task.positive else item.label
        examples.append(Example([framed(order) for order in orders], label))
    return examples


def load_model(name: str, task: Task) -> Any:
    model = transformers.OpenAIGPTForSequenceClassification.from_pretrained(
        name, num_labels=2 if task.positive else 1
    )
    model.resize_token_embeddings(model.config.vocab_size + 3, mean_resizing=False)
    for block in model.transformer.h:
        block.mlp.act = torch.nn.GELU("tanh")  # The same function, in one pass over memory.
    return model


def states_of(model: Any, sequences: Sequence[Tensor]) -> list[Tensor]:
    """Returns each sequence's last states. Those of like length run together, to save padding."""
    lengths = [len(sequence) for sequence in sequences]
    count = min(len(lengths), math.ceil(sum(lengths) / GROUP_TOKENS))
    states: dict[int, Tensor] = {}
    for group in np.array_split(np.argsort(lengths), count):
        # No token attends to the padding on its right, so there is no mask.
        tokens_RL = pad_sequence([sequences[at] for at in group], batch_first=True)
        rows = model.transformer(tokens_RL).last_hidden_state.unbind()
        states |= {at: row[: lengths[at]] for at, row in zip(group, rows, strict=True)}
    return [states[at] for at in range(len(sequences))]


def scores_of(model: Any, states: Sequence[Tensor], examples: int) -> Tensor:
    """Adds the final states of each example's orders, and applies the classifier in float32."""
    last_ED = torch.stack([each[-1] for each in states]).unflatten(0, (examples, -1)).sum(1)
    with torch.autocast("cpu", enabled=False):
        return model.score(functional.dropout(last_ED.float(), DROPOUT, model.training))


def loss_of(model: Any, batch: Sequence[Example]) -> Tensor:
    sequences = [sequence for example in batch for sequence in example.sequences]
    states, labels = states_of(model, sequences), torch.tensor([each.label for each in batch])
    scores_EC = scores_of(model, states, len(batch))
    if labels.is_floating_point():
        task_loss = functional.mse_loss(scores_EC[:, 0], labels)
    else:
        task_loss = functional.cross_entropy(scores_EC, labels)
    table_VD = model.transformer.tokens_embed.weight
    logits_NV = functional.linear(torch.cat([each[:-1] for each in states]), table_VD)
    nats_N = functional.cross_entropy(
        logits_NV, torch.cat([each[1:] for each in sequences]), reduction="none"
    )
    means = [each.mean() for each in nats_N.split([len(each) - 1 for each in sequences])]
    return task_loss + LM_WEIGHT * torch.stack(means).mean()


def train(model: Any, examples: Sequence[Example], seed: int, saved: Path, precision: Any) -> None:
    generator = np.random.default_rng(seed)
    order = np.concatenate([generator.permutation(len(examples)) for _ in range(EPOCHS)])
    steps = len(order) // BATCH_SIZE
    warmup = int(steps * WARMUP_SHARE)
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == decays], "weight_decay": decay}
        for decays, decay in ((True, 0.01), (False, 0.0))
    ]
    optimizer, first = torch.optim.AdamW(groups, eps=1e-8, fused=True), 0
    if saved.exists():
        first, weights, moments, random = torch.load(saved)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
        torch.set_rng_state(random)
    model.train()
    last_saved = time.monotonic()
    for step in range(first, steps):
        for group in optimizer.param_groups:
            group["lr"] = RATE * (step / warmup if step < warmup else 1 - step / steps)
        with precision():
            loss = loss_of(model, [examples[at] for at in order[step * BATCH_SIZE :][:BATCH_SIZE]])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            print(f"{time.strftime('%X')}  step {step + 1}/{steps}  loss {loss:.3f}", flush=True)
        if time.monotonic() - last_saved > SAVE_SECONDS:
            state = step + 1, model.state_dict(), optimizer.state_dict(), torch.get_rng_state()
            torch.save(state, partial := saved.with_suffix(".partial"))
            partial.replace(saved)
            last_saved = time.monotonic()


def dev_score(model: Any, task: Task, examples: Sequence[Example], precision: Any) -> float:
    sequences = [sequence for example in examples for sequence in example.sequences]
    with torch.no_grad(), precision():
        scores_EC = scores_of(model.eval(), states_of(model, sequences), len(examples))
    predicted = scores_EC.argmax(-1) if task.positive else scores_EC[:, 0]
    return float(task.metric([example.label for example in examples], predicted.numpy()))


def main(data: Path, out: Path, names: Sequence[str], seed: int, bfloat16: bool) -> None:
    transformers.logging.set_verbosity_error()
    out.mkdir(parents=True, exist_ok=True)
    precision = functools.partial(torch.autocast, "cpu", torch.bfloat16, enabled=bfloat16)
    for name in names or TASKS:
        task, stem = TASKS[name], f"{name}-seed{seed}-{'bfloat16' if bfloat16 else 'float32'}"
        result, saved = out / f"{stem}.json", out / f"{stem}.pt"
        if not result.exists():
            sets = read_sets(FinetuneConfig(task=name, data=str(data / "glue" / task.folder)))
            tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
            torch.manual_seed(seed)
            model = load_model(MODEL, task)
            train(model, examples_of(sets.train, task, tokenizer), seed, saved, precision)
            score = dev_score(model, task, examples_of(sets.dev[0], task, tokenizer), precision)
            files.write_atomically(result, json.dumps({"score": score}).encode())
            saved.unlink(missing_ok=True)
        print(f"{stem}: {100 * files.read_json(result)['score']:.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("out", type=Path, metavar="OUT")
    parser.add_argument("names", nargs="*", metavar="TASK", help=f"of {', '.join(TASKS)}")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--bfloat16", action="store_true", help="faster on a CPU that has it")
    main(**vars(parser.parse_args()))
