"""Changes that a later bertjax might make, applied for the length of a test."""

import dataclasses

from bertjax import presets
from bertjax.config import FinetuneConfig, ObjectiveConfig, PretrainConfig, ProbeConfig
from bertjax.finetune import recipes


def change_default(monkeypatch, kind, **values):
    for name, value in values.items():
        monkeypatch.setitem(kind.__init__.__kwdefaults__, name, value)


def change_defaults(monkeypatch):
    """Each of these would change the losses, the data or the scores of a stored run."""
    change_default(monkeypatch, PretrainConfig, seed=5)
    change_default(monkeypatch, ObjectiveConfig, mask_rate=0.5)
    change_default(monkeypatch, FinetuneConfig, holdout=0.3, dropout=0.4)
    change_default(monkeypatch, ProbeConfig, holdout=0.5, learning_rate=0.1)
    monkeypatch.setattr(recipes, "_BERT", dataclasses.replace(recipes._BERT, beta1=0.5))


def change_preset(monkeypatch, name, **values):
    def read_toml(path):
        return presets.merge(usual(path), values if path.name == f"{name}.toml" else {})

    usual = presets.read_toml
    monkeypatch.setattr(presets, "read_toml", read_toml)
