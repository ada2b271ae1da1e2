"""Reports how much of a text the vocabulary cannot spell, and stops training on too much of it."""

import logging

from bertjax.errors import UserError

log = logging.getLogger(__name__)

WARN_ABOVE = 0.01
STOP_ABOVE = 0.2
OTHER_MODEL = (
    "Use a model for the text's language, such as google-bert/bert-base-chinese or "
    "google-bert/bert-base-multilingual-cased."
)


def report_unknown_tokens(unknown: int, tokens: int, name: str, remedy: str, stop: bool) -> None:
    """Logs that `unknown` of the `tokens` in `name` are [UNK]. With `stop`, too many raise."""
    if not unknown:
        return
    share = unknown / tokens
    found = f"{share:.{1 if share > 0.001 else 3}%} of the tokens in {name} are [UNK]"
    if stop and share > STOP_ABOVE:
        raise UserError(
            f"{found}, so the model cannot read much of it. {remedy} To train all the same, give "
            "--allow-unknown."
        )
    if share > WARN_ABOVE:
        log.warning("%s, unknown to the vocabulary. %s", found, remedy)
    else:
        log.info("%s, unknown to the vocabulary.", found)
