"""The peer's side of fine-tuning: transformers' own tokenizer, heads and losses.

    python -m bertjax.bench.peers.finetuning FOLDER cpu|gpu eager|tuned [compiled]

times the examples that bertjax trained on. Each batch is padded to its own longest sequence, and
waits on the device beforehand. tuned has fused AdamW.
"""

import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from bertjax.bench.peers.timing import report, step_seconds

Features = dict[str, Any]


def padded(tokenizer: Any, batch: Sequence[Features]) -> Features:
    if isinstance(batch[0]["input_ids"][0], list):
        return dict(transformers.DataCollatorForMultipleChoice(tokenizer)([dict(f) for f in batch]))
    per_token = isinstance(batch[0].get("labels"), list)
    collator = "DataCollatorForTokenClassification" if per_token else "DataCollatorWithPadding"
    return dict(getattr(transformers, collator)(tokenizer)([dict(f) for f in batch]))


def training_steps(
    model: Any, batches: Sequence[Features], rate: float, warmup: int, options: Sequence[str] = ()
) -> Iterator[None]:
    """AdamW with a linear schedule, as in transformers' Trainer. Yields after each step."""
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == decays], "weight_decay": decay}
        for decays, decay in ((True, 0.01), (False, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, lr=rate, eps=1e-6, fused="tuned" in options or None)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, warmup, len(batches))
    forward = torch.compile(model, dynamic=True) if "compiled" in options else model
    device = model.device.type
    bfloat16 = device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    model.train()
    for batch in batches:
        with torch.autocast(device, torch.bfloat16, enabled=bfloat16):
            loss = forward(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        yield


def main(folder: Path, platform: str, options: list[str]) -> None:
    device = "cuda" if platform == "gpu" else "cpu"
    work = json.loads((folder / "examples.json").read_text())
    tokenizer = transformers.AutoTokenizer.from_pretrained(work["model"])
    config = transformers.AutoConfig.from_pretrained(work["model"], num_labels=work["labels"])
    model = transformers.AutoModelForSequenceClassification.from_config(config).to(device)
    batches = []
    for step in work["steps"]:
        features = [
            {**tokenizer(*texts, truncation=True, max_length=work["length"]), "labels": label}
            for texts, label in step
        ]
        batches.append({k: v.to(device) for k, v in padded(tokenizer, features).items()})
    seconds = step_seconds(training_steps(model, batches, 2e-5, 0, options), device)
    tokens = [int(batch["attention_mask"].sum()) for batch in batches]
    examples = [len(step) for step in work["steps"]]
    report(device, tokens=tokens, seconds=seconds, examples=examples, warm_up=work["warm_up"])


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
