"""Generation: from a model and prompts to their continuations."""

import hashlib
import json
from collections.abc import Iterable, Iterator

import jax

from bertjax.config import GenerateConfig, Sampling
from bertjax.config.fields import checked, fields_of, flatten
from bertjax.errors import UserError
from bertjax.inference.generation import Generation
from bertjax.inference.model import load
from bertjax.io.text import read_inputs
from bertjax.sharding import hosts
from bertjax.sharding.hosts import join

__all__ = ["run"]


def run(config: GenerateConfig) -> Iterator[Generation]:
    """Each sample of each prompt, in order."""
    config = checked(config)
    if (config.prompt is None) == (config.input is None):
        raise UserError("Give either --prompt TEXT or --input FILE.")
    join(config.hosts)
    hosts.check_alike(flatten(config))
    prompts: Iterable[str] = [config.prompt or ""]
    if config.input is not None:
        prompts = read_inputs(config.input, config.encoding)
        if jax.process_count() > 1:
            content = hashlib.sha256()
            for prompt in read_inputs(config.input, config.encoding):
                content.update(json.dumps(prompt).encode())
            hosts.check_alike({"the input's hash": content.hexdigest()})
    model = load(config.model, **config.placement)
    return model.generate(iter(prompts), **fields_of(Sampling, config))
