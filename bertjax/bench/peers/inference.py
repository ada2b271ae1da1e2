"""The peer's side of `bertjax bench` for decoding and encoding, with random weights.

    python -m bertjax.bench.peers.inference FOLDER cpu|gpu eager|tuned [compiled]

eager decodes with `generate` as it comes, and encodes batches of 32 texts in their order, padded
to each batch's longest. tuned decodes with a static cache, which transformers compiles on a GPU,
and encodes texts sorted by length.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from bertjax.bench.peers.timing import report


def decoder(work: dict[str, Any], device: str, dtype: Any, options: list[str]) -> Callable[[], int]:
    tuned = "tuned" in options
    activation = "gelu_pytorch_tanh" if tuned else "gelu_new"
    config = transformers.GPT2Config(n_layer=work["layers"], activation_function=activation)
    model = transformers.GPT2LMHeadModel(config).to(device, dtype).eval()

    def run() -> int:
        prompts = torch.tensor(work["prompts"], device=device)
        ids = model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            do_sample=False,
            max_new_tokens=work["new_tokens"],
            pad_token_id=config.eos_token_id,
            cache_implementation="static" if tuned else None,
            disable_compile="compiled" not in options,
        )
        return ids[:, prompts.shape[1] :].cpu().numel()

    return run


def encoder(work: dict[str, Any], device: str, dtype: Any, options: list[str]) -> Callable[[], int]:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(work["folder"])
    config = transformers.BertConfig(num_hidden_layers=work["layers"])
    model = transformers.BertModel(config, add_pooling_layer=False).to(device, dtype).eval()
    forward = torch.compile(model, dynamic=True) if "compiled" in options else model
    tuned = "tuned" in options
    size = (8 if device == "cpu" else 256) if tuned else 32

    def run() -> int:
        rows = tokenizer(work["texts"], split_special_tokens=True).input_ids
        rows = sorted(rows, key=len) if tuned else rows
        vectors = []
        for start in range(0, len(rows), size):
            batch = tokenizer.pad({"input_ids": rows[start : start + size]}, return_tensors="pt")
            real = batch.to(device).attention_mask[..., None]
            vectors.append((forward(**batch).last_hidden_state * real).sum(1) / real.sum(1))
        torch.cat(vectors).cpu()
        return sum(map(len, rows))

    return run


def main(folder: Path, platform: str, options: list[str]) -> None:
    work = json.loads((folder / "work.json").read_text()) | {"folder": folder}
    device = "cuda" if platform == "gpu" else "cpu"
    bfloat16 = device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    make = decoder if "prompts" in work else encoder
    run = make(work, device, torch.bfloat16 if bfloat16 else torch.float32, options)
    tokens, seconds = [], []
    with torch.inference_mode():
        for _ in range(1 + work["rounds"]):
            started = time.perf_counter()
            tokens.append(run())
            seconds.append(time.perf_counter() - started)
    report(device, tokens=tokens, seconds=seconds, warm_up=1)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
