"""Turns a model into the config.json and tensors that transformers expects."""

import dataclasses
from typing import Any

import jax
import numpy as np

from bertjax.checkpoints.hf_heads import Architecture, task_config
from bertjax.checkpoints.hf_layout import OUTSIDE_BODY, tensor_for
from bertjax.config import ModelConfig, TaskSpec
from bertjax.sharding.rules import path_name
from bertjax.tasks.task import Params
from bertjax.tokenizer.exporting import pad_id
from bertjax.tokenizer.tokenizer import Tokenizer

_ACTIVATIONS = {"gelu": "gelu", "gelu-tanh": "gelu_new", "relu": "relu"}


def token_ids(
    architecture: Architecture, tokenizer: Tokenizer, spec: TaskSpec | None
) -> dict[str, int | None]:
    """Every role is given, since transformers' defaults are those of the released vocabularies."""
    # The separator ends one document and begins the next.
    end = tokenizer.separator if architecture.pipeline == "text-generation" else None
    return {"bos_token_id": end, "eos_token_id": end, "pad_token_id": pad_id(tokenizer, spec)}


def hf_config(
    architecture: Architecture, model: ModelConfig, tokenizer: Tokenizer, spec: TaskSpec | None
) -> dict[str, Any]:
    return {
        "architectures": [architecture.name],
        "model_type": architecture.family,
        "vocab_size": model.vocab_size,
        **(_bert_config(model) if architecture.family == "bert" else _gpt_config(model)),
        "initializer_range": model.init_std,
        "tie_word_embeddings": True,
        "dtype": "float32",
        **token_ids(architecture, tokenizer, spec),
        **(task_config(spec, architecture.name) if spec else {}),
    }


def _bert_config(model: ModelConfig) -> dict[str, Any]:
    return {
        "num_hidden_layers": model.layers,
        "hidden_size": model.hidden,
        "num_attention_heads": model.heads,
        "intermediate_size": model.feed_forward_size,
        "max_position_embeddings": model.max_positions,
        "type_vocab_size": max(model.token_types, 1),
        "is_decoder": model.direction == "left",
        "layer_norm_eps": model.norm_epsilon,
        "hidden_act": _ACTIVATIONS[model.activation],
        "hidden_dropout_prob": model.dropout,
        "attention_probs_dropout_prob": model.attention_dropout,
    }


def _gpt_config(model: ModelConfig) -> dict[str, Any]:
    config = {
        "n_layer": model.layers,
        "n_embd": model.hidden,
        "n_head": model.heads,
        "n_positions": model.max_positions,
        "layer_norm_epsilon": model.norm_epsilon,
        "embd_pdrop": model.dropout,
        "resid_pdrop": model.dropout,
        "attn_pdrop": model.attention_dropout,
    }
    if model.norm == "post":
        # In the original GPT's config, "gelu" means the tanh form.
        return config | {"afn": model.activation.removesuffix("-tanh")}
    activation = _ACTIVATIONS[model.activation]
    return config | {"n_inner": model.feed_forward, "activation_function": activation}


def in_label_units(params: Params, spec: TaskSpec) -> tuple[Params, TaskSpec]:
    """Moves a regression's shift and scale into its head, since transformers applies none."""
    if spec.kind != "regress":
        return params, spec
    params = jax.tree.map(np.array, params)
    encoder, dense = params["encoder"], params["heads"]["classifier"]["dense"]
    for values in dense.values():
        values *= spec.scale
    if "bias" in dense:
        dense["bias"] += spec.shift
    elif spec.shift:
        # A GPT's head has no bias, so the last norm's is moved along the head's direction.
        layers = sum(name.startswith("layer_") for name in encoder)
        norm = encoder.get("final_norm") or encoder[f"layer_{layers - 1}"]["feed_forward_norm"]
        direction = dense["kernel"][:, 0]
        norm["bias"] += direction / (direction @ direction) * spec.shift / (1 + spec.both_orders)
    return params, dataclasses.replace(spec, shift=0.0, scale=1.0)


def hf_tensors(architecture: Architecture, params: Params) -> dict[str, np.ndarray]:
    """Named as save_pretrained names them, with each tied tensor once."""
    family, tensors = architecture.family, {}
    for path, leaf in jax.tree.leaves_with_path(params):
        tensor = tensor_for(family, path_name(path), leaf.shape)
        assert tensor, f"{family} has no place for {path_name(path)}"
        if tensor.name not in tensors:
            tensors[tensor.name] = np.empty(tensor.shape, np.float32)
        place = tensors[tensor.name].T if tensor.transposed else tensors[tensor.name]
        if tensor.third is not None:
            place = np.split(place, 3, axis=-1)[tensor.third]
        place[...] = np.asarray(leaf).reshape(place.shape)
    if family == "bert":
        # transformers always adds a type embedding, so a model without one gets a row of zeros.
        zeros = np.zeros_like(tensors["embeddings.word_embeddings.weight"][:1])
        tensors.setdefault("embeddings.token_type_embeddings.weight", zeros)
    if architecture.name == "BertModel":
        return tensors
    prefix = "bert." if family == "bert" else "transformer."
    return {(k if k.startswith(OUTSIDE_BODY) else prefix + k): v for k, v in tensors.items()}
