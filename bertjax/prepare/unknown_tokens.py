"""Reports how much of a text the vocabulary cannot spell, and stops training on too much of it."""

import logging

from bertjax.errors import UserError

logger = logging.getLogger(__name__)

WARN_ABOVE = 0.01
STOP_ABOVE = 0.2


def check_unknown(unknown: int, total: int, name: str, remedy: str, stop: bool) -> None:
    """Logs the share of `total` tokens that are unknown. With `stop`, a large share is an error."""
    if not unknown:
        return
    share = unknown / total
    found = f"{unknown:,} of the {total:,} tokens of {name} ({share:.1%}) are unknown to the model"
    if stop and share > STOP_ABOVE:
        raise UserError(f"{found}. {remedy} To train all the same, give --allow-unknown.")
    if share > WARN_ABOVE:
        logger.warning("%s. %s", found, remedy)
    else:
        logger.info("%s.", found)
