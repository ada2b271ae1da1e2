"""How Hugging Face's BERT, GPT and GPT-2 describe and name what bertjax holds."""

import dataclasses
import re
from typing import Any, NamedTuple

from bertjax.config import ModelConfig
from bertjax.config.fields import from_dict
from bertjax.errors import UserError

ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu-tanh",
    "gelu_pytorch_tanh": "gelu-tanh",
    "gelu_fast": "gelu-tanh",
    "relu": "relu",
}
# Switches that would change the outputs, with the one value that bertjax computes.
REQUIRED = {
    "position_embedding_type": "absolute",
    "add_cross_attention": False,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}

_BERT = {
    "encoder/embeddings/tokens": "embeddings.word_embeddings",
    "encoder/embeddings/positions": "embeddings.position_embeddings",
    "encoder/embeddings/types": "embeddings.token_type_embeddings",
    "encoder/embeddings/norm": "embeddings.LayerNorm",
    "encoder/layer_N/attention/query": "encoder.layer.N.attention.self.query",
    "encoder/layer_N/attention/key": "encoder.layer.N.attention.self.key",
    "encoder/layer_N/attention/value": "encoder.layer.N.attention.self.value",
    "encoder/layer_N/attention/output": "encoder.layer.N.attention.output.dense",
    "encoder/layer_N/attention_norm": "encoder.layer.N.attention.output.LayerNorm",
    "encoder/layer_N/feed_forward/up": "encoder.layer.N.intermediate.dense",
    "encoder/layer_N/feed_forward/down": "encoder.layer.N.output.dense",
    "encoder/layer_N/feed_forward_norm": "encoder.layer.N.output.LayerNorm",
    "heads/pooler/dense": "pooler.dense",
    "heads/mlm": "cls.predictions",
    "heads/mlm/dense": "cls.predictions.transform.dense",
    "heads/mlm/norm": "cls.predictions.transform.LayerNorm",
    "heads/nsp/dense": "cls.seq_relationship",
    "heads/classifier/dense": "classifier",
    "heads/tagger/dense": "classifier",
    "heads/choice/dense": "classifier",
    "heads/span/dense": "qa_outputs",
}
_GPT_LAYERS = {
    "encoder/layer_N/attention/query": "h.N.attn.c_attn",
    "encoder/layer_N/attention/key": "h.N.attn.c_attn",
    "encoder/layer_N/attention/value": "h.N.attn.c_attn",
    "encoder/layer_N/attention/output": "h.N.attn.c_proj",
    "encoder/layer_N/attention_norm": "h.N.ln_1",
    "encoder/layer_N/feed_forward/up": "h.N.mlp.c_fc",
    "encoder/layer_N/feed_forward/down": "h.N.mlp.c_proj",
    "encoder/layer_N/feed_forward_norm": "h.N.ln_2",
    "heads/classifier/dense": "score",
    "heads/choice/dense": "multiple_choice_head.summary",
}
MODULES = {
    "bert": _BERT,
    "openai-gpt": {
        "encoder/embeddings/tokens": "tokens_embed",
        "encoder/embeddings/positions": "positions_embed",
        **_GPT_LAYERS,
    },
    "gpt2": {
        "encoder/embeddings/tokens": "wte",
        "encoder/embeddings/positions": "wpe",
        "encoder/final_norm": "ln_f",
        "heads/tagger/dense": "classifier",
        "heads/span/dense": "qa_outputs",
        **_GPT_LAYERS,
    },
}
# The tensors of a class with a head that do not take the prefix "bert." or "transformer.".
OUTSIDE_BODY = ("cls.", "classifier.", "score.", "qa_outputs.", "multiple_choice_head.")

# Second names for a tensor that the output layer shares.
TIED = {
    "bert": {
        "cls.predictions.decoder.weight": "embeddings.word_embeddings.weight",
        "cls.predictions.decoder.bias": "cls.predictions.bias",
    },
    "openai-gpt": {"lm_head.weight": "tokens_embed.weight"},
    "gpt2": {"lm_head.weight": "wte.weight"},
}
# Constant buffers and optimizer slots: nothing that a model's outputs depend on.
HARMLESS = re.compile(
    r"embeddings\.token_type_ids$|position_ids$|\.attn\.(masked_)?bias$|^global_step$"
    r"|[./](adam_[mv]|AdamWeightDecayOptimizer(_1)?)$"
)


class Tensor(NamedTuple):
    """Where one parameter lies in a Hugging Face file."""

    name: str
    shape: tuple[int, ...]
    transposed: bool
    """BERT and all heads keep kernels as [out, in]; GPT's layers, like bertjax, as [in, out]."""
    third: int | None
    """GPT keeps query, key and value side by side in one tensor."""


def tensor_for(family: str, path: str, shape: tuple[int, ...]) -> Tensor | None:
    """None for a parameter that this family does not have."""
    module, _, leaf = path.rpartition("/")
    if module == "encoder/embeddings":
        module, leaf = path, "table"
    layer = re.search(r"layer_(\d+)", module)
    name = MODULES[family].get(re.sub(r"layer_\d+", "layer_N", module))
    if name is None:
        return None
    name = name.replace(".N.", f".{layer[1]}.") if layer else name

    projection = module.rpartition("/")[2]
    if projection in ("query", "key", "value"):
        shape = (*shape[:-2], shape[-2] * shape[-1])
    elif len(shape) == 3:
        shape = (shape[0] * shape[1], shape[2])
    third = ("query", "key", "value").index(projection) if name.endswith("c_attn") else None
    if third is not None:
        shape = (*shape[:-1], 3 * shape[-1])
    transposed = leaf == "kernel" and (family == "bert" or path.startswith("heads/"))
    name += ".bias" if leaf == "bias" else ".weight"
    return Tensor(name, shape[::-1] if transposed else shape, transposed, third)


def plain_name(name: str) -> str:
    """A stored tensor's name without its model's prefix, and with today's names for layer norm."""
    name = re.sub(r"^(bert|transformer)\.", "", name)
    return re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", name))


def family_of(config: dict[str, Any]) -> str:
    # The first released BERT configs have no model_type.
    family = config.get("model_type", "bert" if "type_vocab_size" in config else None)
    if str(family) not in MODULES:
        raise UserError(
            f"In config.json, the model_type {family!r} is not supported: only "
            f"{', '.join(MODULES)}."
        )
    return str(family)


def model_config(config: dict[str, Any]) -> ModelConfig:
    family = family_of(config)
    for name, value in REQUIRED.items():
        if config.get(name, value) != value:
            raise UserError(f"Models with {name} = {config[name]!r} are not supported.")
    try:
        return _bert_config(config) if family == "bert" else _gpt_config(config, family)
    except KeyError as error:
        raise UserError(f"The model's config.json lacks {error}.") from None


def _typed(**fields: Any) -> ModelConfig:
    try:
        return from_dict(ModelConfig, fields, "model.")
    except UserError as error:
        raise UserError(f"By the model's config.json, {error}") from None


def _activation(name: str) -> Any:
    if str(name) not in ACTIVATIONS:
        raise UserError(f"The activation {name!r} is not supported: only {', '.join(ACTIVATIONS)}.")
    return ACTIVATIONS[name]


def _bert_config(config: dict[str, Any]) -> ModelConfig:
    return _typed(
        layers=config["num_hidden_layers"],
        hidden=config["hidden_size"],
        heads=config["num_attention_heads"],
        feed_forward=config["intermediate_size"],
        vocab_size=config["vocab_size"] or 0,
        max_positions=config["max_position_embeddings"],
        token_types=config["type_vocab_size"],
        direction="left" if config.get("is_decoder") else "both",
        norm_epsilon=config.get("layer_norm_eps", 1e-12),
        activation=_activation(config.get("hidden_act", "gelu")),
        dropout=config.get("hidden_dropout_prob", 0.1),
        attention_dropout=config.get("attention_probs_dropout_prob", 0.1),
        init_std=config.get("initializer_range") or 0.02,
    )


def _gpt_config(config: dict[str, Any], family: str) -> ModelConfig:
    model = _typed(
        layers=config["n_layer"],
        hidden=config["n_embd"],
        heads=config["n_head"],
        feed_forward=config.get("n_inner"),
        vocab_size=config["vocab_size"] or 0,
        max_positions=config["n_positions"],
        token_types=0,
        direction="left",
        embedding_norm=False,
        norm_epsilon=config.get("layer_norm_epsilon", 1e-5),
        dropout=config.get("resid_pdrop", 0.1),
        attention_dropout=config.get("attn_pdrop", 0.1),
        init="normal",
        init_std=config.get("initializer_range") or 0.02,
    )
    if family == "openai-gpt":
        # In the original GPT's config, "gelu" means the tanh form.
        name = config.get("afn", "gelu")
        return dataclasses.replace(
            model, activation=_activation("gelu_new" if name == "gelu" else name)
        )
    activation = _activation(config.get("activation_function", "gelu_new"))
    return dataclasses.replace(model, norm="pre", activation=activation, scale_residual_init=True)
