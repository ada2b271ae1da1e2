"""A sweep's bookkeeping, with a function in place of training. test_runs.py has a real sweep."""

from pathlib import Path

import numpy as np
import pytest

from bertjax.errors import DivergedError
from bertjax.finetune.sweep import run_sweep
from tests.tiny_models import tuning_config

# The best single run is not in the setting with the best mean.
SCORES = {(0.1, 1): 0.9, (0.1, 2): 0.1, (0.2, 1): 0.6, (0.2, 2): 0.7}


@pytest.mark.parametrize(
    ("lower", "best"), [(False, "learning-rate-0.2_seed-2"), (True, "learning-rate-0.1_seed-2")]
)
def test_the_best_seed_of_the_best_mean_is_kept(tiny_model, tmp_path, lower, best):
    trained = []

    def train(config):
        trained.append(setting := (config.optimizer.learning_rate, config.seed))
        if setting not in SCORES:
            raise DivergedError("The loss is nan.")
        (Path(config.out) / "checkpoints").mkdir(parents=True)
        return {"score": SCORES[setting], "metric": "score", "lower_is_better": lower}

    sweep = {"learning_rates": [0.1, 0.2, 9.0], "seeds": [1, 2]}
    changes = {"sweep": sweep, "optimizer": {"learning_rate": None}}
    config, folder = tuning_config(tiny_model("bert"), "tag", tmp_path, **changes), tmp_path / "run"
    result = run_sweep(config, None, {}, train)
    *finished, diverged = result["sweep"]
    for setting, scores in zip(finished, ([0.9, 0.1], [0.6, 0.7]), strict=True):
        assert setting["mean"]["score"] == pytest.approx(np.mean(scores))
        assert setting["spread"]["score"] == pytest.approx(np.std(scores, ddof=1))
    assert diverged["diverged"] and result["out"] == str(folder / best)
    assert [path.parent.name for path in folder.glob("*/checkpoints")] == [best]
    assert run_sweep(config, None, {}, train) == result and len(trained) == 6
