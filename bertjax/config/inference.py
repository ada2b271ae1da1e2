"""The settings of the commands that use a trained model."""

from dataclasses import dataclass
from typing import Any, Literal

from bertjax.config.fields import as_tuples, fields_of, within
from bertjax.config.training import ClusterConfig, KernelsConfig
from bertjax.errors import UserError

UsePrecision = Literal["auto", "float32", "bfloat16", "int8"]


@dataclass(frozen=True, kw_only=True)
class UseConfig:
    """A trained model, and where it runs."""

    model: str = ""
    """A run folder (RUN or RUN@STEP), a Hugging Face folder or a Hub id."""
    mesh: str = ""
    """The device mesh, such as data=2,tensor=4. Unless named, data takes the remaining devices."""
    dtype: UsePrecision = "auto"
    """The precision. auto is bfloat16 for generating, where the device has it, and else float32.
    int8 rounds the layers' weights and their inputs, at a small loss of quality."""
    special_tokens: bool | None = None
    """Read spellings such as [SEP] in a text as those tokens. None does as in training."""
    compute: KernelsConfig = KernelsConfig()

    @property
    def placement(self) -> dict[str, Any]:
        """The keywords for `load`."""
        names = ("mesh", "dtype", "special_tokens")
        return {name: getattr(self, name) for name in names} | {"kernels": self.compute.kernels}


@dataclass(frozen=True, kw_only=True)
class TextReading:
    """How the texts of --input are read. What is not given is detected from the file."""

    text_column: tuple[str, ...] = ()
    """The column or JSON field of the texts, by name or by number from 1. Several are joined."""
    encoding: str | None = None
    """The file's encoding, such as cp1252."""
    delimiter: str | None = None
    """The character between a table's cells, or tab. none reads each whole line as a text."""
    header: bool | None = None
    """Whether a table's first row names its columns."""
    quoting: bool | None = None
    """Whether quotation marks enclose a table's cells, or are part of the text."""
    sheet: str | None = None
    """The sheet of a workbook to read, by name or by number from 1."""


def check_no_reading(config: TextReading) -> None:
    """Refuses the flags of --input, for a command that was given no file."""
    for name, value in fields_of(TextReading, config).items():
        if value != getattr(TextReading, name):
            flag = name.replace("_", "-")
            raise UserError(f"--{flag} says how to read --input. Give a file, or leave it out.")


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How text is continued. A setting that is None is the model's own, if it states one."""

    max_new_tokens: int | None = None
    """The most tokens to generate. None is the model's own or 64, within its context."""
    temperature: float | None = None
    """The softmax temperature. 0 is greedy decoding. None is the model's own, or 1."""
    top_k: int | None = None
    """Sample from only this many of the likeliest tokens. 0 is all. None is the model's own."""
    top_p: float | None = None
    """Sample from the fewest tokens whose probabilities reach this. None is the model's, or 1."""
    repetition_penalty: float | None = None
    """Above 1, tokens of the prompt or the text become less likely. None is the model's, or 1."""
    samples: int = 1
    """The number of continuations of each prompt."""
    stop: tuple[str, ...] = ()
    """End a continuation before the first of these strings. In a flag, \\n is a newline."""
    seed: int = 0
    """The seed of the random draws. They do not depend on the batch size or the mesh."""
    window: bool = False
    """Let text run past the model's context, which then slides over it."""
    cache: bool = True
    """Use the key-value cache. False is far slower, and only for checking."""
    batch_size: int | None = None
    """Continuations made at once. None is 16 on a CPU, and 64 for each accelerator."""
    generation_config: bool = True
    """Follow the model's generation_config.json. False takes only its start and end tokens."""
    template: str | None = None
    """Makes each prompt from columns, such as "{instruction}\\n{input}\\n". A lone text stands for
    the first column. None is the one that the model was trained with, and none sets that aside."""

    def __post_init__(self) -> None:
        as_tuples(self, "stop")
        within(self, "", "max_new_tokens temperature top_k", 0)
        within(self, "", "samples batch_size", 1)
        within(self, "", "top_p", 0, 1, "(]")
        within(self, "", "repetition_penalty", 0, ends="()")
        within(self, "", "seed", 0, 2**32)
        if "" in self.stop:
            raise UserError("A stop string is empty, so every text would stop at once.")


@dataclass(frozen=True, kw_only=True)
class GenerateConfig(TextReading, Sampling, UseConfig):
    """Continue text with a GPT. With no prompt and no input, it asks for prompts."""

    prompt: str | None = None
    """The text to continue, in place of --input."""
    input: str | None = None
    """A file with a prompt in each line or row: plain text, JSONL, CSV, Parquet or .xlsx."""
    out: str | None = None
    """A .csv, .tsv, .jsonl or .parquet file for the input's columns and the completions."""
    overwrite: bool = False
    """Replace the output file if it exists."""
    hosts: ClusterConfig = ClusterConfig()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.out is not None and self.input is None:
            raise UserError("--out is for the rows of an --input file. For one prompt, use --json.")
        if self.overwrite and self.out is None:
            raise UserError("--overwrite is for --out. Give that too, or leave it out.")


@dataclass(frozen=True, kw_only=True)
class Features:
    """How texts become vectors. A sentence-transformers model's own modules make them, unless
    `layers`, `pooling` or another `level` asks for the hidden states."""

    layers: tuple[int, ...] = ()
    """The layers to read. 0 is the embeddings, and -1, the default, is the last layer."""
    combine: Literal["concat", "sum", "mean"] = "concat"
    """How several layers become one vector."""
    level: Literal["text", "word", "token"] = "text"
    """Whether each text, word or token gets a vector."""
    pooling: Literal["mean", "first", "last"] | None = None
    """How tokens become one vector. None is the model's own way, or mean. BERT's first is [CLS]."""
    window: bool = False
    """Read all of a text that is longer than the model reads, in overlapping windows."""
    prompt: str | None = None
    """Text to put before each text, such as "query: ". None is the model's default prompt."""
    prompt_name: str | None = None
    """The name of one of the model's own prompts, such as query, in place of --prompt."""

    def __post_init__(self) -> None:
        if self.prompt is not None and self.prompt_name is not None:
            raise UserError("Both --prompt and --prompt-name are given. Give one.")
        if self.level != "text" and (self.prompt or self.prompt_name):
            raise UserError("A prompt is for a text's vector. Leave out the prompt, or --level.")
        if self.level == "token" and self.pooling:
            raise UserError("--level token pools nothing. Leave out --pooling.")

    @property
    def plain(self) -> bool:
        """Whether hidden states are asked for, whatever modules the model has."""
        return bool(self.layers or self.pooling or self.level != "text")


@dataclass(frozen=True, kw_only=True)
class Ranking:
    """How a query and a passage are scored. The defaults give sentence-transformers' scores."""

    query_prompt: str | None = None
    """Text to put before each query, such as "query: ". None is the model's own."""
    passage_prompt: str | None = None
    """Text to put before each passage, such as "passage: ". None is the model's own."""
    window: bool = False
    """Read all of a passage or query that the model would cut, in overlapping windows."""
    relevant_label: str | None = None
    """For a classifier of pairs: the label whose probability is the score. None is a usual one,
    such as 1, yes or relevant."""


@dataclass(frozen=True, kw_only=True)
class Searching(Ranking):
    """The files of a search, and its second stage."""

    passages: str | None = None
    """A file with a passage on each line or in each row. --text-column names its column."""
    queries: str | None = None
    """A file with a query on each line or in each row."""
    query_column: str | None = None
    """The column of the queries, by name or by number from 1."""
    id_column: str | None = None
    """The column of the passages' ids. None is one with a usual name, such as id or doc_id."""
    reranker: str | None = None
    """A second model, usually a cross-encoder, that orders each query's best passages again."""
    candidates: int | None = None
    """How many of each query's best passages the reranker gets. None is 100."""


@dataclass(frozen=True, kw_only=True)
class Retrieval(Searching):
    """For evaluate's task retrieval."""

    judgements: str | None = None
    """For retrieval: which passages answer which queries, as a table of ids or as TREC qrels.
    --label-column names the column of grades."""
    at: tuple[int, ...] = (10,)
    """For retrieval: the ranks at which nDCG, recall, MRR and MAP are computed."""


@dataclass(frozen=True, kw_only=True)
class RankConfig(Searching, TextReading, UseConfig):
    """Find the passages that best answer each query, with an embedder or a cross-encoder."""

    query: str | None = None
    """The text to search for, in place of --queries."""
    hits: str | None = None
    """Earlier results to order again, in place of queries and passages: a table with a query and
    a passage in each row, such as --out writes."""
    vectors: str | None = None
    """The .npy file that embed wrote for --passages, so that they are not embedded again."""
    top_k: int = 10
    """How many passages to give for each query. 0 is all."""
    out: str | None = None
    """A .csv, .tsv, .jsonl or .parquet file, with a row for each query and passage."""
    overwrite: bool = False
    """Replace the output file if it exists."""

    def __post_init__(self) -> None:
        within(self, "", "top_k", 0)


@dataclass(frozen=True, kw_only=True)
class ExportConfig:
    """Write a model as a Hugging Face folder, or for serving."""

    model: str = ""
    """A run folder (RUN or RUN@STEP), a Hugging Face folder or a Hub id."""
    out: str = ""
    """The folder to write."""
    push: str | None = None
    """Also upload the export to this Hub repository, such as me/my-bert."""
    public: bool = False
    """Make a new repository public. It is private otherwise."""
    overwrite: bool = False
    """Replace an export of another model in the output folder."""
    format: Literal["transformers", "onnx", "stablehlo"] = "transformers"
    """transformers is a Hugging Face folder. onnx, for encoders, and stablehlo hold the model with
    its head or pooling, for any batch and length."""
    dtype: Literal["float32", "int8"] = "float32"
    """For onnx: int8 quantizes the dense layers, for a CPU, and reports the error."""
