"""Checks of training, resuming and decoding, with small models on invented text."""

import dataclasses
import os
import signal
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bertjax import pretrain
from bertjax.check.worker import REINSTALL, Outcome
from bertjax.checkpoints.steps import saved_checksums, saved_steps
from bertjax.config import ComputeConfig, PretrainConfig
from bertjax.inference.model import Model
from bertjax.inference.network import Network
from bertjax.io import files
from bertjax.kernels.backend import choose_dtype
from bertjax.models.transformer import Transformer
from bertjax.presets import load_config
from bertjax.sharding.hosts import fetch, on_leader
from bertjax.sharding.mesh import make_mesh
from bertjax.tasks.task import abstract_params
from bertjax.tokenizer.loading import load_tokenizer
from bertjax.training.log import Entry, read_entries

SPECIALS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
VOCAB_SIZE = 256
WORDS = [f"w{number}" for number in range(VOCAB_SIZE - len(SPECIALS))]
# Every kernel takes heads of 64 and rows of 128 tokens, and a tensor axis of 2 divides the heads.
MODEL = {"layers": 2, "hidden": 128, "heads": 2, "feed_forward": 256, "max_positions": 128}
VOCABULARY, TEXT = "vocab.txt", "text.txt"


STEPS = 12
SAVE_EVERY = 3
# Adam ignores the scale of a gradient, so a wrong all-reduce may show in its norm alone.
FIGURES = ("loss", "gradient_norm")
TOLERANCES = {"float32": (1e-4, 2e-3), "bfloat16": (5e-3, 5e-2)}
"""The largest relative difference of each figure from float32 on one CPU device."""
FALL = 0.9
"""The last loss must be below this share of the first."""

REMEDY_FOR_TRAINING = (
    "Mend any failure above first. If bertjax check passes with --compute.kernels reference or "
    f"--compute.dtype float32, train with that flag. Or {REINSTALL}."
)
REMEDY_FOR_RESUME = (
    "Give another --folder, to see whether the file system is at fault. If bertjax check passes "
    "with --compute.kernels reference, train with that flag."
)


PROMPT_LENGTHS, NEW_TOKENS = (2, 3, 5, 8, 11, 14, 17, 20), 32
SPREADS = {"kernel": 0.12, "tokens": 0.2, "positions": 0.8}
"""Standard deviations of the weights. With the usual 0.02, a row would repeat one token whatever
the cache held."""
LOGIT_TOLERANCES = {"float32": 1e-3, "bfloat16": 0.15}
"""How far a chosen token's logit may lie below the best, in standard deviations of the logits."""

REMEDY_FOR_DECODING = (
    "If bertjax check passes with --compute.dtype float32, generate with --dtype float32. Or "
    f"{REINSTALL}."
)


def write_samples(folder: Path) -> None:
    """Writes a vocabulary, and documents whose words follow Zipf's law, so a loss falls at once."""
    random = np.random.default_rng(0)
    weights = 1 / np.arange(1, len(WORDS) + 1) ** 1.5

    def sentence() -> str:
        return " ".join(random.choice(WORDS, random.integers(3, 12), p=weights / weights.sum()))

    documents = ("\n".join(sentence() for _ in range(random.integers(2, 14))) for _ in range(300))
    files.write_atomically(folder / TEXT, "\n\n".join(documents).encode())
    files.write_atomically(folder / VOCABULARY, "\n".join([*SPECIALS, *WORDS]).encode())


def mesh_for(devices: Sequence[Any]) -> str:
    """Returns a mesh of all the devices, with fsdp and tensor where one slice's count allows."""
    in_a_slice = len(devices) // len({getattr(device, "slice_index", 0) for device in devices})
    fsdp, tensor = (1 if in_a_slice % multiple else 2 for multiple in (2, 4))
    return f"data={len(devices) // (fsdp * tensor)},fsdp={fsdp},tensor={tensor}"


def sample_run(folder: Path, devices: Sequence[Any], compute: ComputeConfig) -> PretrainConfig:
    """Returns the config of a small BERT with dropout, on the samples in a folder. Its documents
    are short, so rows are packed. The caller sets `out` and `stop_at`."""
    return load_config(
        "bert-base",
        data=[str(folder / TEXT)],
        # So short a schedule compiles one shape of batch.
        steps=60,
        # Every device gets real rows.
        batch_size=max(16, 2 * len(devices)) * compute.accumulation,
        mesh=mesh_for(devices),
        holdout=0.0,
        model=MODEL | {"dropout": 0.1, "attention_dropout": 0.1, "init_std": 0.05},
        tokenizer={"source": str(folder / VOCABULARY)},
        corpus={"format": "sentences", "workers": 1},
        objective={"length": MODEL["max_positions"], "final_length": None},
        optimizer={"kind": "adamw", "learning_rate": 1e-3, "warmup_steps": 0},
        compute=dataclasses.asdict(compute),
        checkpoint={"minutes": None},
        log={"every": 1},
        # A worker has joined the other hosts by now, if there are any.
        hosts={"count": 1},
    )


def on_all_devices(folder: Path, compute: ComputeConfig) -> tuple[PretrainConfig, str]:
    """Returns the sample run's config for this machine, and the dtype that it will compute in."""
    dtype = choose_dtype(compute, jax.local_devices()[0]).name
    return sample_run(folder, jax.devices(), compute), dtype


def as_reference(config: PretrainConfig, folder: Path) -> PretrainConfig:
    """Returns the same run in plain float32 JAX on one device, on the samples in another folder."""
    plain = sample_run(folder, [None], ComputeConfig(kernels="reference", dtype="float32"))
    return dataclasses.replace(plain, batch_size=config.batch_size)


def train(config: PretrainConfig, run: Path, steps: int = STEPS) -> list[Entry]:
    """Trains or resumes up to a step, and returns the run's log."""
    pretrain.run(dataclasses.replace(config, out=str(run), stop_at=steps))
    return on_leader(lambda: read_entries(run, steps))


def compare(found: Sequence[Entry], wanted: Sequence[Entry], mesh: str, dtype: str) -> Outcome:
    """Compares the losses and gradient norms of a run on the mesh with the reference run's."""
    how, gaps = f"on {mesh} in {dtype}", []
    for name, tolerance in zip(FIGURES, TOLERANCES[dtype], strict=True):
        ours, theirs = (np.array([entry[name] for entry in log]) for log in (found, wanted))
        gap = np.abs(ours / theirs - 1)
        if not (close := gap <= tolerance).all():
            at = int(close.argmin())
            reason = (
                f"At step {at + 1}, the {name.replace('_', ' ')} is {ours[at]:.6g} {how}, but "
                f"{theirs[at]:.6g} on one CPU device. Rounding explains {tolerance:.2%} at most."
            )
            return Outcome("failed", reason, REMEDY_FOR_TRAINING)
        gaps.append(gap.max())
    first, last = found[0]["loss"], found[-1]["loss"]
    change = f"from {first:.2f} to {last:.2f} in {len(found)} steps {how}"
    if not last < FALL * first:
        return Outcome("failed", f"The loss did not fall: it went {change}.", REMEDY_FOR_TRAINING)
    reason = f"A BERT's loss fell {change}, within {gaps[0]:.0e} of one CPU device's."
    return Outcome("passed", reason)


def resumable(config: PretrainConfig) -> PretrainConfig:
    """Returns the config with deterministic kernels and frequent checkpoints."""
    checkpoint = dataclasses.replace(config.checkpoint, every=SAVE_EVERY)
    return dataclasses.replace(config, deterministic=True, checkpoint=checkpoint)


def train_until_killed(config: PretrainConfig, run: Path) -> None:
    """Sends this process SIGKILL once it has trained past a checkpoint, as it writes the next."""

    def watch() -> None:
        while _saved_and_passed(config, run) is None:
            time.sleep(0.02)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
    pretrain.run(dataclasses.replace(config, out=str(run)))


def _saved_and_passed(config: PretrainConfig, run: Path) -> int | None:
    """Returns the latest checkpoint's step, if the log has gone past any checkpoint."""
    saved = saved_steps(run)
    passed = saved and any(entry["step"] > saved[0] for entry in read_entries(run, config.steps))
    return saved[-1] if passed else None


def check_resume(config: PretrainConfig, killed: Path, whole: Path) -> Outcome | None:
    """Resumes a killed run, and compares it with an uninterrupted one. Returns None if the run
    ended before it was due to be killed."""
    if (saved := on_leader(lambda: _saved_and_passed(config, killed))) is None:
        return None
    end, before = saved + SAVE_EVERY, on_leader(lambda: read_entries(killed, saved))
    resumed, wanted = train(config, killed, end), train(config, whole, end)
    # Entries carry their time, so a step that ran again would show.
    if files.to_json(resumed[:saved]) != files.to_json(before):
        reason = f"The killed run had saved step {saved}, but it did not resume from there."
        return Outcome("failed", reason, REMEDY_FOR_RESUME)
    for ours, theirs in zip(resumed, wanted, strict=True):
        for name in FIGURES:
            if ours[name] != theirs[name]:
                reason = (
                    f"At step {ours['step']}, the {name.replace('_', ' ')} is {ours[name]!r} in a "
                    f"run that resumed from step {saved}, but {theirs[name]!r} in an unbroken run."
                )
                return Outcome("failed", reason, REMEDY_FOR_RESUME)
    if on_leader(lambda: saved_checksums(killed, end) != saved_checksums(whole, end)):
        reason = f"At step {end}, the resumed run's weights differ from an unbroken run's."
        return Outcome("failed", reason, REMEDY_FOR_RESUME)
    reason = f"A killed run resumed from step {saved}, and matched an unbroken run bit for bit."
    return Outcome("passed", reason)


def check_decoding(samples: Path, compute: ComputeConfig) -> Outcome:
    """Generates greedily on all devices, and rescores the result in float32 with no KV cache.

    Two separate decodes would diverge at the first near-tie. So the second pass is teacher-forced
    on the first's tokens, each of which must be the argmax, to within rounding.
    """
    model = _random_gpt2(samples, compute)
    random = np.random.default_rng(0)
    prompts = [random.integers(len(SPECIALS), VOCAB_SIZE, n).tolist() for n in PROMPT_LENGTHS]
    new = [each.ids for each in model.generate(prompts, temperature=0, max_new_tokens=NEW_TOKENS)]
    tokens_RL = np.zeros((len(prompts), max(PROMPT_LENGTHS) + NEW_TOKENS), np.int32)
    generated_RL = np.zeros(tokens_RL.shape, bool)
    for row, (prompt, ids) in enumerate(zip(prompts, new, strict=True)):
        tokens_RL[row, : len(prompt) + len(ids)] = prompt + ids
        generated_RL[row, len(prompt) : len(prompt) + len(ids)] = True
    logits_TV = _uncached_logits(model, tokens_RL)[:, :-1][generated_RL[:, 1:]]
    chosen_T = logits_TV[np.arange(len(logits_TV)), tokens_RL[generated_RL]]
    gaps_T = (logits_TV.max(1) - chosen_T) / logits_TV.std(1)
    dtype = choose_dtype(compute, jax.local_devices()[0]).name
    tokens = f"{len(gaps_T)} tokens that a GPT-2 decoded with the cache in {dtype}"
    if wrong := np.count_nonzero(~(gaps_T <= LOGIT_TOLERANCES[dtype])):
        reason = f"Of {tokens}, {wrong} are not the likeliest without the cache."
        return Outcome("failed", reason, REMEDY_FOR_DECODING)
    ties = f", but for {count} near-ties" if (count := np.count_nonzero(gaps_T)) else ""
    return Outcome("passed", f"The {tokens} are the likeliest without it{ties}.")


def _random_gpt2(samples: Path, compute: ComputeConfig) -> Model:
    config = load_config("gpt2", model=MODEL | {"vocab_size": VOCAB_SIZE}).model
    mesh, random = make_mesh(mesh_for(jax.devices())), np.random.default_rng(0)

    def weights(path: tuple[jax.tree_util.DictKey, ...], like: jax.ShapeDtypeStruct) -> jax.Array:
        name = path[-1].key
        values = random.normal(name == "scale", SPREADS.get(name, 0.02), like.shape)
        values = values.astype(np.float32)
        if name == "tokens":
            values[: len(SPECIALS)] = 0  # So that no row ends early, at [SEP].
        return jax.make_array_from_callback(like.shape, like.sharding, values.__getitem__)

    params = jax.tree.map_with_path(weights, abstract_params(config, {}, mesh))
    dtype = choose_dtype(compute, jax.local_devices()[0])
    tokenizer = load_tokenizer(samples / VOCABULARY)
    return Model(Network("GPT-2", config, params, tokenizer, mesh, dtype, compute.kernels), dtype)


def _uncached_logits(model: Model, tokens_RL: np.ndarray) -> np.ndarray:
    """Returns logits computed on one device, with the reference kernels."""
    params = jax.tree.map(fetch, model.params["encoder"])
    with jax.default_matmul_precision("highest"):
        output = jax.jit(Transformer(model.config).apply)({"params": params}, tokens_RL)
    return np.asarray(output.hidden_RLD) @ params["embeddings"]["tokens"].T
