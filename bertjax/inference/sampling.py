"""Fills in the sampling settings that the user left open from the model's own."""

import dataclasses
import logging
from typing import Any

from bertjax.checkpoints.hf_generation import FILE, GenerationSettings
from bertjax.config import Sampling
from bertjax.config.fields import convert, fields_of, from_dict
from bertjax.errors import UserError

log = logging.getLogger(__name__)

USUAL_NEW_TOKENS = 64
_TRANSFORMERS_TOP_K = 50
_WAY_ON = "To generate without the model's settings, give --generation-config False."


def with_own_settings(given: Sampling, own: GenerationSettings, name: str) -> Sampling:
    """Returns `given`, with the model's value for each setting that it leaves open.

    A model that asks for greedy decoding gets it, unless the user's settings only suit sampling.
    """
    if not given.generation_config:
        return given
    if own.refused:
        listed = ", ".join(f"{key} to {value!r:.40}" for key, value in own.refused.items())
        raise UserError(f"The {FILE} of {name} sets {listed}, which is not supported. {_WAY_ON}")
    stated = own.sampling
    keys = ("temperature", "top_k", "top_p", "repetition_penalty")
    taken: dict[str, Any] = {key: stated[key] for key in keys if key in stated}
    if stated.get("do_sample"):
        taken.setdefault("top_k", _TRANSFORMERS_TOP_K)
    elif "do_sample" in stated and not (given.top_k or given.top_p or given.samples > 1):
        taken["temperature"] = 0
    taken = {key: value for key, value in taken.items() if getattr(given, key) is None}
    if stated.get("stop_strings") and not given.stop:
        taken["stop"] = stated["stop_strings"]
    try:
        for key in stated.keys() & {"max_new_tokens", "max_length"}:
            Sampling(max_new_tokens=convert(int, stated[key], key))
        filled = fields_of(Sampling, from_dict(Sampling, taken))
    except UserError as error:
        raise UserError(f"In the {FILE} of {name}, {error} {_WAY_ON}") from None
    if taken:
        listed = ", ".join(f"{key} {value}" for key, value in taken.items())
        log.info(f"From the {FILE} of {name}: {listed}.")
    return dataclasses.replace(given, **{key: filled[key] for key in taken})


def new_tokens(
    sampling: Sampling, own: GenerationSettings, number: int, length: int, context: int
) -> int:
    """Returns the most tokens to add to prompt `number`, which has `length`.

    Only the user's own figure can pass the context.
    """
    if sampling.max_new_tokens is not None:
        return sampling.max_new_tokens
    stated = own.sampling if sampling.generation_config else {}
    most = int(stated.get("max_new_tokens", USUAL_NEW_TOKENS))
    if "max_length" in stated and "max_new_tokens" not in stated:
        most = int(stated["max_length"]) - length
        if most < 1:
            raise UserError(
                f"Prompt {number} has {length:,} tokens, and the model's {FILE} has a max_length "
                f"of {stated['max_length']:,}. Give --max-new-tokens."
            )
    return most if sampling.window else min(most, max(1, context - length))
