"""The settings of the commands that use a trained model."""

from dataclasses import dataclass
from typing import Any, Literal

from bertjax.config.fields import as_tuples, within
from bertjax.config.model import ModelConfig
from bertjax.config.training import ClusterConfig, KernelsConfig, Precision
from bertjax.errors import UserError


@dataclass(frozen=True, kw_only=True)
class UseConfig:
    """A trained model, and where it runs."""

    model: str = ""
    """A run folder (RUN or RUN@STEP), a Hugging Face folder or a Hub id."""
    mesh: str = ""
    """The device mesh, such as data=2,tensor=4. Unless named, data takes the remaining devices."""
    dtype: Precision = "auto"
    """The precision. auto is bfloat16 for generating, where the device has it, and else float32."""
    compute: KernelsConfig = KernelsConfig()

    @property
    def placement(self) -> dict[str, Any]:
        """The keywords for `load`."""
        return {"mesh": self.mesh, "dtype": self.dtype, "kernels": self.compute.kernels}


@dataclass(frozen=True, kw_only=True)
class TextReading:
    """How the texts of --input are read. What is not given is detected from the file."""

    text_column: tuple[str, ...] = ()
    """The column or JSON field that holds the texts, by name or by number from 1."""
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


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How text is continued."""

    max_new_tokens: int | None = None
    """The most tokens to generate. None is 64, or as many as the model's context has room for."""
    temperature: float = 1.0
    """The softmax temperature. 0 is greedy decoding."""
    top_k: int | None = None
    """Sample from only this many of the likeliest tokens."""
    top_p: float = 1.0
    """Sample from only the fewest tokens whose probabilities add up to this (nucleus sampling)."""
    repetition_penalty: float = 1.0
    """Above 1, tokens in the prompt or the text so far become less likely."""
    samples: int = 1
    """The number of continuations of each prompt."""
    stop: tuple[str, ...] = ()
    """End a continuation before the first of these strings."""
    seed: int = 0
    """The seed of the random draws. The same seed gives the same text."""
    window: bool = False
    """Let text run past the model's context, which then slides over it."""
    cache: bool = True
    """Use the key-value cache. False is far slower, and only for checking."""
    batch_size: int | None = None
    """Continuations made at once. None is 16 on a CPU, and 64 for each accelerator."""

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
    hosts: ClusterConfig = ClusterConfig()


@dataclass(frozen=True, kw_only=True)
class Features:
    """Which hidden states become features."""

    layers: tuple[int, ...] = (-1,)
    """The layers to read. 0 is the embeddings, and -1 the last layer."""
    combine: Literal["concat", "sum", "mean"] = "concat"
    """How several layers become one vector."""
    level: Literal["text", "word", "token"] = "text"
    """Whether each text, word or token gets a vector."""
    pooling: Literal["mean", "first", "last"] = "mean"
    """How a word's or a text's tokens become one vector. For a text, BERT's first is [CLS]."""
    window: bool = False
    """Read a text that is longer than the model's context in overlapping windows."""

    def width(self, model: ModelConfig) -> int:
        return model.hidden * (len(self.layers) if self.combine == "concat" else 1)


@dataclass(frozen=True, kw_only=True)
class ExportConfig:
    """Write a model as a Hugging Face folder."""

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
