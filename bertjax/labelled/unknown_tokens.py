"""Notices text that a model's vocabulary cannot spell, such as Chinese for an English model."""

from bertjax.labelled.items import Dataset
from bertjax.labelled.splitting import sample
from bertjax.prepare.unknown_tokens import report_unknown_tokens
from bertjax.tokenizer.tokenizer import Tokenizer

OTHER_MODEL = (
    "Use a model for the text's language, such as google-bert/bert-base-chinese or "
    "google-bert/bert-base-multilingual-cased."
)
_SAMPLED_ITEMS, _SAMPLED_CHARACTERS = 2000, 2000


def check_unknown_tokens(tokenizer: Tokenizer, dataset: Dataset, stop: bool = False) -> None:
    """Logs the share of [UNK] in a sample of the texts. With `stop`, too many are an error."""
    if tokenizer.specials.unk is None:
        return
    items = sample(dataset, _SAMPLED_ITEMS).items
    texts = (text[:_SAMPLED_CHARACTERS] for item in items for text in item.texts + item.choices)
    ids = [index for encoding in tokenizer.encode_batch(texts) for index in encoding.ids]
    unknown = ids.count(tokenizer.specials.unk)
    report_unknown_tokens(unknown, len(ids), dataset.name, OTHER_MODEL, stop)
