"""transformers' models, as the independent source of right answers."""

import jax
import numpy as np
import torch
import transformers

from bertjax.checkpoints.pretrained import open_pretrained
from bertjax.config import ObjectiveConfig, TrainingConfig
from bertjax.sharding.mesh import make_mesh
from bertjax.tasks.pretraining import CausalLM, MaskedLM
from bertjax.training.state import state_shapes


def random_model(family, vocab_size=150, positions=32, architecture=None, **settings):
    """Every tensor is random, biases and gains too, so that none can be mislaid unnoticed."""
    torch.manual_seed(0)
    common = {"vocab_size": vocab_size, "attn_implementation": "eager"}
    if family == "bert":
        model = transformers.BertForPreTraining(
            transformers.BertConfig(
                hidden_size=24,
                num_hidden_layers=2,
                num_attention_heads=3,
                intermediate_size=40,
                max_position_embeddings=positions,
                pad_token_id=None,
                **common,
            )
        )
    else:
        shape = {"n_embd": 24, "n_layer": 2, "n_head": 3, "n_positions": positions, **common}
        if family == "gpt":
            model = transformers.OpenAIGPTLMHeadModel(transformers.OpenAIGPTConfig(**shape))
        else:
            ends = {"bos_token_id": 0, "eos_token_id": 0}
            model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape, **ends))
    if architecture:
        model.config.update(settings)
        model = getattr(transformers, architecture)(model.config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.15 * torch.randn_like(parameter)
    return model.eval()


def load_whole(architecture, folder, **options):
    """With no missing, unexpected or misshapen tensor."""
    model, info = getattr(transformers, architecture).from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not any(info.values()), info
    return model.eval()


def load(folder, mesh="data=1"):
    """The model's config, its pretraining task and its parameters, as bertjax reads them."""
    pretrained = open_pretrained(str(folder))
    task = MaskedLM(ObjectiveConfig()) if pretrained.model.direction == "both" else CausalLM()
    like = state_shapes(TrainingConfig(model=pretrained.model), task, make_mesh(mesh)).params
    return pretrained.model, task, pretrained.load(like)


def tensor(values):
    return torch.as_tensor(np.array(values)).long()


def relative_error(ours, theirs):
    theirs = theirs.detach().numpy()
    return np.abs(jax.device_get(ours) - theirs).max() / np.abs(theirs).max()
