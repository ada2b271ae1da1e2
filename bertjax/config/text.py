"""The settings of tokenizers and corpora."""

from dataclasses import dataclass
from typing import Literal

from bertjax.config.ranges import within

TokenizerKind = Literal["wordpiece", "byte-bpe", "word-bpe", "sentencepiece"]
CorpusFormat = Literal[
    "auto", "prose", "paragraphs", "sentences", "lines", "jsonl", "parquet", "wiki", "tokens"
]


@dataclass(frozen=True, kw_only=True)
class TokenizerConfig:
    """The tokenizer to load, or the vocabulary to train."""

    source: str | None = None
    """A tokenizer folder or file, a run folder or a Hub id. None trains a new vocabulary."""
    kind: TokenizerKind = "wordpiece"
    """For a new vocabulary. word-bpe is GPT's BPE with </w>; byte-bpe is GPT-2's."""
    vocab_size: int = 30522
    """For a new vocabulary, special tokens included."""
    lowercase: bool | None = None
    """None keeps case in a new vocabulary, and follows a loaded one."""
    strip_accents: bool | None = None
    """None keeps accents in a new vocabulary, and follows a loaded one."""
    nfc: bool | None = None
    """Compose Unicode (NFC) first. None is off in a new vocabulary, and follows a loaded one."""
    sample_megabytes: float = 16.0
    """A new vocabulary is learned from at most this much text, drawn from every source."""

    def __post_init__(self) -> None:
        within(self, "tokenizer.", "vocab_size sample_megabytes", 0, ends="()")


@dataclass(frozen=True, kw_only=True)
class CorpusConfig:
    """How text files are read."""

    format: CorpusFormat = "auto"
    """prose: a document a file. paragraphs: blank lines separate documents. sentences: the same,
    with one sentence a line. lines: a document a line. tokens: nanoGPT or llm.c shards."""
    text_field: str | None = None
    """The JSONL field or Parquet column with the text. None finds it."""
    encoding: str | None = None
    """The text files' encoding. None is UTF-8, or what a byte-order mark says."""
    workers: int | None = None
    """Processes that tokenize. None uses every core."""
    phrase_lexicon: str | None = None
    """For masking in stages: a file with a phrase on each line."""
    entity_lexicon: str | None = None
    """The same, with names."""
    phrase_field: str | None = None
    """The JSONL field or Parquet column that lists phrases, each with a start and an end."""
    entity_field: str | None = None
    """The same for entities, such as the entities that predict writes."""

    def __post_init__(self) -> None:
        within(self, "corpus.", "workers", 1)


@dataclass(frozen=True, kw_only=True)
class VocabularyConfig:
    """Text, and the vocabulary to learn from it."""

    out: str = ""
    """The folder to write."""
    data: tuple[str, ...] = ()
    """Text files, folders, globs, token shards, tfds:NAME or hf:OWNER/NAME."""
    tokenizer: TokenizerConfig = TokenizerConfig()
    corpus: CorpusConfig = CorpusConfig()
    overwrite: bool = False
    """Replace other work in that folder, once the new work is whole."""


@dataclass(frozen=True, kw_only=True)
class PrepareConfig(VocabularyConfig):
    """Text, and how it becomes tokens."""

    parts: int = 1
    """Share the files among this many machines, each with the same command."""
    part: int | None = None
    """Which of them this is, from 0. None asks Slurm or Kubernetes."""

    def __post_init__(self) -> None:
        within(self, "", "parts", 1)
        within(self, "", "part", 0, self.parts)
