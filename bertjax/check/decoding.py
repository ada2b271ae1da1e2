"""The check of generation with the KV cache against a pass without one."""

from pathlib import Path

import jax
import numpy as np

from bertjax.check.outcomes import REINSTALL, Outcome
from bertjax.check.samples import MODEL, SPECIALS, VOCAB_SIZE, VOCABULARY, mesh_for
from bertjax.config import ComputeConfig
from bertjax.inference.model import Model
from bertjax.inference.network import Network
from bertjax.kernels.backend import choose_dtype
from bertjax.models.transformer import Transformer
from bertjax.presets import load_config
from bertjax.sharding.hosts import fetch
from bertjax.sharding.mesh import make_mesh
from bertjax.tasks.task import abstract_params
from bertjax.text.loading import load_tokenizer

PROMPT_LENGTHS, NEW_TOKENS = (2, 3, 5, 8, 11, 14, 17, 20), 32
SPREADS = {"kernel": 0.12, "tokens": 0.2, "positions": 0.8}
"""Standard deviations of the weights. With the usual 0.02, a row would repeat one token whatever
the cache held."""
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.15}
"""How far a chosen token's logit may lie below the best, in standard deviations of the logits."""

REMEDY = (
    "If bertjax check passes with --compute.dtype float32, generate with --dtype float32. Or "
    f"{REINSTALL}."
)


def check_decoding(samples: Path, compute: ComputeConfig) -> Outcome:
    """Generates greedily on all the devices, and reads the result again in float32 with no cache.

    Two decodes would part for good at the first near-tie. So the second pass reads the first's
    tokens, and each must be its likeliest, to within rounding.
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
    if wrong := np.count_nonzero(~(gaps_T <= TOLERANCES[dtype])):
        reason = f"Of {tokens}, {wrong} are not the likeliest without the cache."
        return Outcome("failed", reason, REMEDY)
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
    """Computed on one device, with the reference kernels."""
    params = jax.tree.map(fetch, model.params["encoder"])
    with jax.default_matmul_precision("highest"):
        output = jax.jit(Transformer(model.config).apply)({"params": params}, tokens_RL)
    return np.asarray(output.hidden_RLD) @ params["embeddings"]["tokens"].T
