"""Rows from a file of any table format."""

import re
from typing import Literal

from bertjax.config import Reading
from bertjax.data import decoding
from bertjax.datasets import text_files
from bertjax.datasets.tables import delimited, json_tables, parquet_tables
from bertjax.datasets.tables.table_rows import Table

Format = Literal["parquet", "squad", "json", "delimited", "conll", "text"]

_SUFFIXES: dict[Format, str] = {
    "json": ".json .jsonl .ndjson",
    "delimited": ".csv .tsv .tab .psv",
    "conll": ".conll .conllu .iob .iob2 .bio",
    "parquet": ".parquet .pq",
}


def format_of(path: str, reading: Reading) -> Format:
    """By content where that is sure, and else by suffix. "text" is whatever is left."""
    source = text_files.source_of(path)
    if decoding.read_head(source, 5)[:5] == b"PAR1\x15":
        return "parquet"
    head = text_files.head_text(path, reading.encoding)
    named = next((f for f, ends in _SUFFIXES.items() if source.suffix in ends.split()), None)
    if named == "json" or re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', head):
        return "squad" if re.search(r'"paragraphs"\s*:\s*\[\s*\{', head) else "json"
    flagged = reading.delimiter or reading.text_column or reading.header
    return named or ("delimited" if flagged else "text")


def open_table(path: str, reading: Reading, like: Reading | None = None) -> Table:
    """The columns that `reading` and `like` name help to find the header."""
    match format_of(path, reading):
        case "parquet":
            return parquet_tables.open_parquet(path)
        case "json" | "squad":
            return json_tables.open_json(path, reading.encoding)
        case _:
            named = (r.text_column + r.label_column + r.choice_column for r in (reading, like) if r)
            return delimited.open_delimited(path, reading, sum(named, ()))
