"""What the tasks that give one result for a text or a pair have in common."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from bertjax.datasets.items import Item
from bertjax.tasks.framing import cut_pair
from bertjax.tasks.labelled import Encoded, Example, Setting
from bertjax.tasks.task import Forward


def encode_texts(setting: Setting, items: Sequence[Item]) -> list[Encoded]:
    encodings = setting.tokenize(text for item in items for text in item.texts)

    def encode(item: Item) -> Encoded:
        ids = [encodings[text].ids for text in item.texts]
        room = setting.room(len(ids))
        cut = sum(map(len, ids)) > room
        if len(ids) == 1:
            return Encoded([setting.frame.join(ids[0][:room])], cut)
        first, second = cut_pair(ids[0], ids[1], room)
        orders = [(first, second), (second, first)][: 1 + setting.spec.both_orders]
        return Encoded([setting.frame.join(*order) for order in orders], cut)

    return [encode(item) for item in items]


def one_example(encoded: Encoded, labels: np.ndarray, weight: float = 1.0) -> list[Example]:
    """The orders of a pair share its weight."""
    weights = np.array([weight / len(encoded.sequences)])
    return [[one._replace(labels=labels, weights=weights) for one in encoded.sequences]]


def same_example(forward: Forward) -> Array:
    """For each mark, which marks belong to its example: [S, T, S, T]."""
    example_ST = forward.batch.tables["marks"]["example"]
    return example_ST[:, :, None, None] == example_ST


def over_orders(setting: Setting, scores_STC: Array, forward: Forward) -> Array:
    """GPT's head has no bias, so adding the two orders' scores is adding their states."""
    if not setting.spec.both_orders:
        return scores_STC
    return jnp.where(same_example(forward)[..., None], scores_STC, 0).sum((2, 3))


def summed(outputs: list[np.ndarray]) -> np.ndarray:
    return np.concatenate(outputs).sum(0, np.float64)
