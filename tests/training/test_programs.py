import numpy as np
import pytest

from bertjax.pretrain.resolving import default_task
from bertjax.training.programs import load_calls
from tests.support import batches_of, small_config


@pytest.mark.parametrize(
    ("steps", "pauses", "expected"),
    [
        (range(7), [], [[0, 1, 2], [3, 4, 5], [6]]),
        (range(2, 6), [], [[2], [3, 4, 5]]),
        (range(9), [4], [[0, 1, 2], [3], [4], [5], [6, 7, 8]]),
        ([0, 1, 4, 6, 7, 8], [], [[0, 1, 4], [6, 7, 8]]),
    ],
)
def test_a_call_is_whole_or_one_step_and_never_passes_a_pause(
    prepared, tmp_path, steps, pauses, expected
):
    config = small_config()
    batches = batches_of(
        default_task(config).examples(*prepared, 32, tmp_path, config.model), 4, 32
    )
    found = list(load_calls(batches, 0, steps, 3, pauses.__contains__, lambda batch: batch))
    assert [call.steps for call in found] == expected
    for call in found:
        alone = [batches.load(step) for step in call.steps]
        assert call.tokens == [loaded.tokens for loaded in alone]
        rows = np.concatenate([loaded.batch.tokens for loaded in alone])
        np.testing.assert_array_equal(call.batch.tokens.reshape(rows.shape), rows)
