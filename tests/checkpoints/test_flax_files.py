import fnmatch
import json

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import serialization, traverse_util

from bertjax import UserError
from bertjax.io.models import locate
from tests import oracle
from tests.support import assert_trees_close


def flax_leaves(model):
    """What transformers 4's Flax classes hold, worked out from the types of the modules."""
    leaves = {}
    for path, module in model.named_modules():
        if path.endswith(("lm_head", "decoder")):
            continue
        for name, parameter in module.named_parameters(recurse=False):
            values = parameter.detach().float().numpy()
            if name == "weight":
                kind = type(module).__name__
                name = {"Embedding": "embedding", "LayerNorm": "scale"}.get(kind, "kernel")
            leaves[f"{path}.{name}".replace(".", "/")] = values.T if name == "kernel" else values
    return leaves


def write(path, leaves):
    path.write_bytes(serialization.to_bytes(traverse_util.unflatten_dict(leaves, sep="/")))


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_msgpack_gives_the_parameters_that_safetensors_does(tmp_path, family):
    model = oracle.random_model(family)
    model.save_pretrained(tmp_path)
    expected = jax.device_get(oracle.load(tmp_path)[2])
    (tmp_path / "model.safetensors").unlink()
    write(tmp_path / "flax_model.msgpack", flax_leaves(model))
    assert_trees_close(oracle.load(tmp_path)[2], expected, 0)


def test_sharded_chunked_bfloat16_files_load(tmp_path, monkeypatch):
    model = oracle.random_model("gpt2").to(torch.bfloat16)
    model.save_pretrained(tmp_path / "torch")
    model.config.save_pretrained(tmp_path)
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 1000)
    leaves = {name: values.astype(jnp.bfloat16) for name, values in flax_leaves(model).items()}
    shards = {name: f"flax_model-0000{1 + i % 2}-of-00002.msgpack" for i, name in enumerate(leaves)}
    for shard in set(shards.values()):
        write(tmp_path / shard, {k: v for k, v in leaves.items() if shards[k] == shard})
    assert b"chunked_array" in (tmp_path / shards["transformer/wte/embedding"]).read_bytes()
    (tmp_path / "flax_model.msgpack.index.json").write_text(json.dumps({"weight_map": shards}))
    assert_trees_close(oracle.load(tmp_path)[2], oracle.load(tmp_path / "torch")[2], 0)
    (tmp_path / "flax_model-00002-of-00002.msgpack").unlink()
    with pytest.raises(UserError, match="00002-of-00002"):
        oracle.load(tmp_path)


def test_missing_untied_and_damaged_tensors_are_named(tmp_path):
    model, path = oracle.random_model("gpt2"), tmp_path / "flax_model.msgpack"
    model.config.save_pretrained(tmp_path)
    leaves = flax_leaves(model)
    write(path, {k: v for k, v in leaves.items() if k != "transformer/h/1/mlp/c_fc/kernel"})
    with pytest.raises(UserError, match=r"lacks the tensors h\.1\.mlp\.c_fc\.weight"):
        oracle.load(tmp_path)
    write(path, leaves | {"lm_head/kernel": np.ones((24, 150), np.float32)})
    with pytest.raises(UserError, match=r"lm_head\.weight .* differs from transformer\.wte"):
        oracle.load(tmp_path)
    for content in (path.read_bytes()[:-50], b"version https://git-lfs", b"\x01", b""):
        path.write_bytes(content)
        with pytest.raises(UserError, match=r"Cannot read .* as Flax weights"):
            oracle.load(tmp_path)


@pytest.mark.parametrize(
    ("offered", "taken"),
    [
        (["model.safetensors", "flax_model.msgpack"], "model.safetensors"),
        (["model-1-of-1.safetensors", "flax_model.msgpack"], "model-1-of-1.safetensors"),
        (["pytorch_model.bin", "flax_model.msgpack"], "flax_model.msgpack"),
        (["flax_model-1-of-1.msgpack"], "flax_model-1-of-1.msgpack"),
    ],
)
def test_one_format_is_downloaded(tmp_path, monkeypatch, offered, taken):
    def download(name, allow_patterns, ignore_patterns):
        for pattern in allow_patterns:
            for file in fnmatch.filter(offered, pattern):
                (tmp_path / file).touch()
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert [path.name for path in locate("someone/model").path.iterdir()] == [taken]
