"""The Hugging Face families of checkpoints: one file and one record for each."""

import dataclasses

from bertjax.config import ModelConfig
from bertjax.errors import UserError, suggestion
from bertjax.families.bert import BERT
from bertjax.families.family import Family
from bertjax.families.gpt import GPT
from bertjax.families.gpt2 import GPT2

FAMILIES = {family.name: family for family in (BERT, GPT, GPT2)}


def family_of(model: ModelConfig) -> Family:
    """The family that the model names, or else the nearest of the first three.

    Runs from before `model.family` name none, so the rule for the nearest must never change.
    """
    if model.family is None:
        if model.direction == "both" or (model.embedding_norm and model.norm == "post"):
            return BERT
        return GPT2 if model.norm == "pre" else GPT
    if model.family not in FAMILIES:
        raise UserError(
            f"model.family cannot be {model.family!r}. {suggestion(model.family, FAMILIES)}"
        )
    return FAMILIES[model.family]


def with_family(model: ModelConfig) -> ModelConfig:
    """The config with its family filled in, as a run stores it."""
    return dataclasses.replace(model, family=family_of(model).name)
