"""Notices text that a model's vocabulary cannot spell, such as Chinese for an English model."""

import logging

from bertjax.errors import UserError
from bertjax.labelled.items import Dataset
from bertjax.labelled.splitting import sample
from bertjax.tokenizer.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

TOO_MANY = 0.2
"""The share of unknown tokens above which training stops."""
_SAMPLED_ITEMS, _SAMPLED_CHARACTERS = 2000, 2000


def check_unknown_tokens(tokenizer: Tokenizer, dataset: Dataset, stop: bool = False) -> None:
    """Logs the share of [UNK] in a sample of the texts. With `stop`, too many are an error."""
    if tokenizer.specials.unk is None:
        return
    items = sample(dataset, _SAMPLED_ITEMS).items
    texts = (text[:_SAMPLED_CHARACTERS] for item in items for text in item.texts + item.choices)
    ids = [index for encoding in tokenizer.encode_batch(texts) for index in encoding.ids]
    report_unknown_tokens(ids.count(tokenizer.specials.unk), len(ids), dataset.name, stop)


def report_unknown_tokens(unknown: int, tokens: int, name: str, stop: bool = False) -> None:
    """Logs that `unknown` of the `tokens` in `name` are [UNK], or raises as above."""
    if not unknown:
        return
    share = unknown / tokens
    message = f"{share:.{1 if share > 0.001 else 3}%} of the tokens in {name} are [UNK]"
    if share <= TOO_MANY:
        level = logging.WARNING if share >= 0.01 else logging.INFO
        logger.log(level, "%s, which the model's vocabulary lacks.", message)
        return
    message += (
        ", so the model cannot read much of it. Use a model for its language, such as "
        "google-bert/bert-base-chinese or google-bert/bert-base-multilingual-cased."
    )
    if stop:
        raise UserError(f"{message} To train all the same, give --allow-unknown.")
    logger.warning("%s", message)
