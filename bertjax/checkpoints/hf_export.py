"""Turns a model into the class, config.json and tensors that transformers expects."""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import numpy as np

from bertjax.checkpoints.hf_layout import tensor_for
from bertjax.config import ModelConfig
from bertjax.errors import UserError
from bertjax.sharding.rules import path_name
from bertjax.tasks.task import Params
from bertjax.text.tokenizer import Tokenizer


class Architecture(NamedTuple):
    """A class of transformers."""

    name: str
    family: str
    heads: tuple[str, ...]
    pipeline: str


# The first whose heads are all there is taken.
_ENCODERS = (
    Architecture("BertForPreTraining", "bert", ("mlm", "pooler", "nsp"), "fill-mask"),
    Architecture("BertForMaskedLM", "bert", ("mlm",), "fill-mask"),
    Architecture("BertForNextSentencePrediction", "bert", ("pooler", "nsp"), "feature-extraction"),
    Architecture("BertModel", "bert", ("pooler",), "feature-extraction"),
    Architecture("BertModel", "bert", (), "feature-extraction"),
)
_BERT_DECODER = Architecture("BertLMHeadModel", "bert", ("mlm",), "text-generation")
_GPT = Architecture("OpenAIGPTLMHeadModel", "openai-gpt", (), "text-generation")
_GPT2 = Architecture("GPT2LMHeadModel", "gpt2", (), "text-generation")
_ACTIVATIONS = {"gelu": "gelu", "gelu-tanh": "gelu_new", "relu": "relu"}


def architecture_for(model: ModelConfig, heads: Collection[str]) -> Architecture:
    """The class that computes what this model does, or an error that names what stops it."""
    needs: dict[str, tuple[Any, ...]]
    if model.direction == "both" or "mlm" in heads:
        chosen = next(one for one in _ENCODERS if set(one.heads) <= set(heads))
        chosen = chosen if model.direction == "both" else _BERT_DECODER
        needs = {"direction": ("both", "left"), "norm": ("post",), "embedding_norm": (True,)}
    else:
        chosen = _GPT2 if model.norm == "pre" else _GPT
        needs = {"direction": ("left",), "embedding_norm": (False,), "token_types": (0,)}
    if chosen is _GPT:
        needs |= {"activation": ("gelu-tanh", "relu"), "feed_forward": (4 * model.hidden,)}
    actual = vars(model) | {"feed_forward": model.feed_forward_size}
    wrong = [
        f"model.{name} is {actual[name]}, where it needs {' or '.join(map(str, allowed))}"
        for name, allowed in needs.items()
        if actual[name] not in allowed
    ]
    if wrong:
        raise UserError(
            f"No class in transformers computes this model. The nearest is {chosen.name}, but "
            f"{'; '.join(wrong)}. Use the model with bertjax, or train one with those settings."
        )
    return chosen


def token_ids(architecture: Architecture, tokenizer: Tokenizer) -> dict[str, int | None]:
    """Every role is given, since transformers' defaults are those of the released vocabularies."""
    # The separator ends one document and begins the next.
    end = tokenizer.separator if architecture.pipeline == "text-generation" else None
    return {"bos_token_id": end, "eos_token_id": end, "pad_token_id": tokenizer.specials.pad}


def hf_config(
    architecture: Architecture, model: ModelConfig, tokenizer: Tokenizer
) -> dict[str, Any]:
    return {
        "architectures": [architecture.name],
        "model_type": architecture.family,
        "vocab_size": model.vocab_size,
        **(_bert_config(model) if architecture.family == "bert" else _gpt_config(model)),
        "initializer_range": model.init_std,
        "tie_word_embeddings": True,
        "dtype": "float32",
        **token_ids(architecture, tokenizer),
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
    return {(k if k.startswith("cls.") else prefix + k): v for k, v in tensors.items()}
