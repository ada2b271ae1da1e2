"""The settings of pretraining, and of the tokenizers and corpora that it needs."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from bertjax.config.fields import as_tuples, within
from bertjax.config.training import TrainingConfig
from bertjax.errors import UserError

TokenizerKind = Literal["wordpiece", "byte-bpe", "word-bpe", "sentencepiece"]
CorpusFormat = Literal[
    "auto",
    "prose",
    "paragraphs",
    "sentences",
    "lines",
    "jsonl",
    "table",
    "parquet",
    "html",
    "wiki",
    "tokens",
]

_LARGEST_VOCABULARY = 4_000_000


@dataclass(frozen=True, kw_only=True)
class TokenizerConfig:
    """The tokenizer to load, or the vocabulary to train."""

    source: str | None = None
    """A tokenizer folder or file, a run folder or a Hub id. None trains a new vocabulary."""
    kind: TokenizerKind = "wordpiece"
    """The algorithm of a new vocabulary. word-bpe is GPT's BPE with </w>; byte-bpe is GPT-2's."""
    vocab_size: int = 30522
    """The size of a new vocabulary, special tokens included."""
    lowercase: bool | None = None
    """Lower-case the text. None keeps case in a new vocabulary, and follows a loaded one."""
    strip_accents: bool | None = None
    """Remove accents. None keeps them in a new vocabulary, and follows a loaded one."""
    nfc: bool | None = None
    """Compose Unicode (NFC) first. None is off in a new vocabulary, and follows a loaded one."""
    sample_megabytes: float = 16.0
    """A new vocabulary is learned from at most this much text, drawn from every source."""
    min_count: int = 5
    """A new piece of several characters must occur this often, with repeated text counted once."""

    def __post_init__(self) -> None:
        within(self, "tokenizer.", "vocab_size", 0, _LARGEST_VOCABULARY, "(]")
        within(self, "tokenizer.", "sample_megabytes", 0, ends="()")
        within(self, "tokenizer.", "min_count", 1, 2**31)


@dataclass(frozen=True, kw_only=True)
class CorpusConfig:
    """How text files are read."""

    format: CorpusFormat = "auto"
    """What makes a document. prose: a file. paragraphs: the lines up to a blank one. sentences: the
    same, with a sentence on each line. lines: a line. jsonl, table, parquet: a row. html: a page.
    wiki: an article. tokens: the ids between separators, in nanoGPT's or llm.c's files."""
    separator: str | None = None
    """A line that holds only this ends a document. None takes <|endoftext|> and the tokenizer's
    own end-of-text token, and off takes nothing."""
    exclude: tuple[str, ...] = ()
    """Files to leave out of a folder or a glob, as patterns such as '*.pdf' or 'drafts/*'."""
    text_field: str | None = None
    """The column or JSON field that holds the text, or several, as in title,body. None reads every
    one that holds prose."""
    encoding: str | None = None
    """The encoding of the files that are not UTF-8, such as cp1252. None detects it."""
    delimiter: str | None = None
    """The character between a table's cells, or tab. None detects it."""
    header: bool | None = None
    """Whether a table's first row names its columns. None detects it."""
    quoting: bool | None = None
    """Whether quotation marks enclose a table's cells, or are part of the text. None detects it."""
    sheet: str | None = None
    """The sheet of a workbook to read, by name or by number from 1."""
    workers: int | None = None
    """The number of processes that tokenize. None uses every core."""
    phrase_lexicon: str | None = None
    """For masking in stages: a file with a phrase on each line."""
    entity_lexicon: str | None = None
    """For masking in stages: a file with an entity's name on each line."""
    phrase_field: str | None = None
    """The column or JSON field that lists each text's phrases, each with a start and an end."""
    entity_field: str | None = None
    """The column or JSON field that lists each text's entities, as predict writes them."""

    def __post_init__(self) -> None:
        as_tuples(self, "exclude")
        within(self, "corpus.", "workers", 1)
        if self.separator is not None and not 0 < len(self.separator.strip()) <= 100:
            raise UserError(
                "corpus.separator must have 1 to 100 characters. For blank lines, give "
                "--corpus.format paragraphs."
            )


@dataclass(frozen=True, kw_only=True)
class VocabularyConfig:
    """Text, and the vocabulary to learn from it."""

    out: str = ""
    """The folder to write."""
    data: tuple[str, ...] = ()
    """Text files, folders, globs, token shards, tfds:NAME or hf:OWNER/NAME."""
    tokenizer: TokenizerConfig = TokenizerConfig()
    corpus: CorpusConfig = CorpusConfig()
    holdout: float = 0.1
    """A new vocabulary does not learn from what pretrain holds out, up to this share."""
    special_tokens: bool | None = None
    """Read spellings such as [SEP] as those tokens. None follows the tokenizer."""
    overwrite: bool = False
    """Replace what the output folder holds, once the new result is complete."""

    def __post_init__(self) -> None:
        within(self, "", "holdout", 0, 0.5, "[]")


@dataclass(frozen=True, kw_only=True)
class PrepareConfig(VocabularyConfig):
    """Text, and how it becomes tokens."""

    parts: int = 1
    """Share the files among this many machines, each with the same command."""
    part: int | None = None
    """This machine's index among the parts, from 0. None asks Slurm or Kubernetes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        within(self, "", "parts", 1)
        within(self, "", "part", 0, self.parts)


@dataclass(frozen=True, kw_only=True)
class ObjectiveConfig:
    """What the model learns to predict. The defaults are BERT's."""

    kind: Literal["mlm", "causal"] = "mlm"
    """mlm predicts masked tokens, as BERT does. causal predicts the next token, as GPT does."""
    length: int = 128
    """The most tokens in an example."""
    final_length: int | None = None
    """The length for the last steps of the run, if it differs."""
    final_share: float = 0.1
    """The share of steps that use final_length."""
    final_after: int | None = None
    """The number of steps before final_length. None takes it from final_share."""
    nsp: bool = True
    """With mlm: also predict whether the second segment follows the first."""
    mask_rate: float = 0.15
    """The share of tokens that become prediction targets."""
    random_share: float = 0.1
    """The share of targets replaced by a random token."""
    keep_share: float = 0.1
    """The share of targets shown unchanged. All other targets are shown as [MASK]."""
    whole_word: bool = False
    """Mask all the tokens of a word together (whole-word masking)."""
    stages: tuple[Literal["basic", "phrase", "entity"], ...] = ()
    """ERNIE's masking: what is masked whole in each stage of the run, as in basic phrase entity."""
    stage_shares: tuple[float, ...] = ()
    """The stages' lengths, in proportion. They are equal by default."""
    stage_starts: tuple[int, ...] = ()
    """The number of steps before each stage, from 0. By default, stage_shares decides."""
    span_share: float = 0.5
    """The share of targets that a stage's phrases or entities get before any other text."""
    short_share: float = 0.1
    """With mlm: the share of examples cut to a random shorter length."""

    def __post_init__(self) -> None:
        within(self, "objective.", "length final_length", 5 if self.kind == "mlm" else 1, 2**16)
        as_tuples(self, "stages")
        within(self, "objective.", "mask_rate final_share", 0, 1, "(]")
        within(self, "objective.", "random_share keep_share short_share span_share", 0, 1, "[]")
        if self.random_share + self.keep_share > 1 + 1e-9:
            raise UserError("objective.random_share and objective.keep_share add up to over 1.")
        if self.stages and self.kind != "mlm":
            raise UserError("objective.stages are stages of masking, so they need the kind mlm.")
        shares, starts = self.stage_shares, list(self.stage_starts)
        count = len(self.stages) or len(shares or starts)  # A branch may inherit its stages.
        if len(shares) not in (0, count) or not all(0 < x < math.inf for x in shares):
            raise UserError("Give one of objective.stage_shares, above 0, for each of the stages.")
        within(self, "objective.", "final_after", 0)
        if starts and (len(starts) != count or starts[0] or starts != sorted(starts)):
            raise UserError("Give one of objective.stage_starts for each stage, ascending from 0.")

    def with_boundaries(self, steps: int) -> "ObjectiveConfig":
        """Returns a copy with final_after and stage_starts, in a run of this many steps."""
        after, starts = self.final_after, self.stage_starts
        if after is None and self.final_length not in (None, self.length):
            after = round(steps * (1 - self.final_share))
        shares = self.stage_shares or [1.0] * len(self.stages)
        by_share = (round(steps * sum(shares[:n]) / sum(shares)) for n in range(len(shares)))
        return replace(self, final_after=after, stage_starts=starts or tuple(by_share))


@dataclass(frozen=True, kw_only=True)
class PretrainConfig(TrainingConfig):
    """Pretrain a model. The same command again resumes."""

    data: tuple[str, ...] = ()
    """Text files, folders, globs, token shards, token stores, tfds:NAME or hf:OWNER/NAME."""
    data_weights: tuple[float, ...] = ()
    """One weight for each entry of data: its share of the examples. By default, size decides."""
    data_exponent: float | None = None
    """Weigh each entry of data by its tokens to this power. Multilingual BERT's is 0.7."""
    eval_data: tuple[str, ...] = ()
    """Text to evaluate on, in place of held-out documents. It is never trained on. Each of several
    entries gets a loss of its own too."""
    holdout: float = 0.02
    """The share of the documents that is held out for evaluation, unless eval_data is set."""
    holdout_tokens: int = 8192
    """In a mixture, a source holds out more than that share if it would have fewer tokens than this
    for its own loss, but at most a tenth. It is 0 if only holdout is given."""
    holdout_by: Literal["content", "position"] = "content"
    """content also takes every copy of the evaluated text out of training. position, the split of
    the first release, goes by the documents' places alone, so it trains on such copies."""
    special_tokens: bool | None = None
    """Read spellings such as [SEP] as those tokens. None follows the tokenizer."""
    allow_unknown: bool = False
    """Train even if over a fifth of the tokens are unknown to the vocabulary."""
    init: str | None = None
    """Start from these weights: a run folder (RUN or RUN@STEP), Hugging Face folder or Hub id. To
    add your domain's words to its vocabulary, run bertjax add-words first."""
    branch: str | None = None
    """Go on from a run (RUN or RUN@STEP) with its weights, optimizer state, place in the data and
    settings, which the other flags change."""
    tokenizer: TokenizerConfig = TokenizerConfig()
    corpus: CorpusConfig = CorpusConfig()
    objective: ObjectiveConfig = ObjectiveConfig()

    def __post_init__(self) -> None:
        super().__post_init__()
        as_tuples(self, "data")
        within(self, "", "holdout", 0, 0.5, "[]")
        within(self, "", "holdout_tokens", 0)
        within(self, "", "data_exponent", 0, 1, "[]")
        if self.data_weights and self.data_exponent is not None:
            raise UserError("Give data_weights or data_exponent, not both.")
        if self.data and self.data_weights and len(self.data_weights) != len(self.data):
            raise UserError(
                f"There are {len(self.data_weights)} data_weights for {len(self.data)} entries of "
                "data. Give one for each, and quote a glob so that it counts as one."
            )
        objective = self.objective
        is_divided = objective.stage_shares or objective.stage_starts
        if is_divided and not (objective.stages or self.branch):
            raise UserError("objective.stage_shares and stage_starts need objective.stages.")
        if not all(0 < weight < math.inf for weight in self.data_weights):
            raise UserError("Every one of data_weights must be above 0.")


@dataclass(frozen=True, kw_only=True)
class PlanConfig(PretrainConfig):
    """A pretraining run, and the devices to compile it for."""

    topology: str = ""
    """A TPU slice: v4-N, v5e-N (or v5litepod-N), v5p-N or v6e-N. Or a machine with N GPUs: h100-N,
    a100-N, l4-N or rtx4090-N."""
    slices: int = 1
    """How many such slices or machines the run spans."""
    dump: str | None = None
    """A folder to write each phase's compiled program into, as text."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.branch:
            raise UserError("plan takes no --branch. Give --config and the branch's settings.")
