"""Every setting, as frozen dataclasses. Each field is also a dotted command-line flag."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from bertjax.errors import UserError

__all__ = [
    "CheckpointConfig",
    "ComputeConfig",
    "CorpusConfig",
    "EvaluationConfig",
    "ExportConfig",
    "GenerateConfig",
    "LogConfig",
    "ModelConfig",
    "ObjectiveConfig",
    "OptimizerConfig",
    "PrepareConfig",
    "PretrainConfig",
    "TokenizerConfig",
]

Direction = Literal["both", "left", "right"]
Precision = Literal["auto", "float32", "bfloat16"]
TokenizerKind = Literal["wordpiece", "byte-bpe", "word-bpe", "sentencepiece"]
CorpusFormat = Literal[
    "auto", "prose", "paragraphs", "sentences", "lines", "jsonl", "parquet", "wiki", "tokens"
]


def _within(
    config: object, prefix: str, names: str, low: float, high: float = math.inf, ends: str = "[)"
) -> None:
    """Checks that each named field, unless None, lies in an interval such as [low, high)."""
    for name in names.split():
        value = getattr(config, name)
        if value is None:
            continue
        above = value >= low if ends[0] == "[" else value > low
        below = value <= high if ends[1] == "]" else value < high
        if not (above and below):
            bounds = f"{'at least' if ends[0] == '[' else 'above'} {low}"
            if high < math.inf:
                bounds += f" and {'at most' if ends[1] == ']' else 'below'} {high}"
            raise UserError(f"{prefix}{name} is {value}, but must be {bounds}.")


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The transformer. The defaults are BERT-base."""

    layers: int = 12
    hidden: int = 768
    heads: int = 12
    feed_forward: int | None = None
    """Width of the feed-forward layer. None is four times hidden."""
    vocab_size: int | None = None
    """Rows of the token embedding. None takes the tokenizer's size."""
    max_positions: int = 512
    token_types: int = 2
    """Rows of the token-type embedding; 0 for none."""
    direction: Direction = "both"
    """Which side of itself a position attends to."""
    norm: Literal["post", "pre"] = "post"
    """Layer norm after each residual sum (BERT, GPT), or before each branch and last (GPT-2)."""
    embedding_norm: bool = True
    """Layer norm on the summed embeddings (BERT)."""
    norm_epsilon: float = 1e-12
    activation: Literal["gelu", "gelu-tanh", "relu"] = "gelu"
    dropout: float = 0.1
    """On the embeddings and on each residual branch."""
    attention_dropout: float = 0.1
    """On the attention weights. The fused attention kernels need 0."""
    init: Literal["truncated-normal", "normal"] = "truncated-normal"
    init_std: float = 0.02
    scale_residual_init: bool = False
    """Shrink the initial output weights of each branch by sqrt(2 x layers) (GPT-2)."""
    position_init: Literal["random", "sinusoid"] = "random"
    """Positions are learned either way. Sinusoids shorten a small model's first plateau."""

    def __post_init__(self) -> None:
        _within(self, "model.", "layers hidden heads feed_forward vocab_size max_positions", 1)
        _within(self, "model.", "token_types", 0)
        _within(self, "model.", "dropout attention_dropout", 0, 1)
        _within(self, "model.", "norm_epsilon init_std", 0, ends="()")
        if self.hidden % self.heads:
            raise UserError(f"model.heads ({self.heads}) must divide model.hidden ({self.hidden}).")

    @property
    def head_size(self) -> int:
        return self.hidden // self.heads

    @property
    def feed_forward_size(self) -> int:
        return self.feed_forward or 4 * self.hidden


# The fields of ModelConfig that trained weights fix. The others only say how to train.
ARCHITECTURE = (
    "layers",
    "hidden",
    "heads",
    "feed_forward",
    "vocab_size",
    "max_positions",
    "token_types",
    "direction",
    "norm",
    "embedding_norm",
    "norm_epsilon",
    "activation",
)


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
        _within(self, "tokenizer.", "vocab_size sample_megabytes", 0, ends="()")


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

    def __post_init__(self) -> None:
        _within(self, "corpus.", "workers", 1)


@dataclass(frozen=True, kw_only=True)
class ObjectiveConfig:
    """What the model learns to predict. The defaults are BERT's."""

    kind: Literal["mlm", "causal"] = "mlm"
    length: int = 128
    """Tokens in an example, at most."""
    final_length: int | None = None
    """The length for the last steps of the run, if it differs."""
    final_share: float = 0.1
    """The share of steps that use final_length."""
    nsp: bool = True
    """With mlm: also predict whether the second segment follows the first."""
    mask_rate: float = 0.15
    """The share of pieces that become targets."""
    random_share: float = 0.1
    """The share of targets shown as a random piece."""
    keep_share: float = 0.1
    """The share of targets shown unchanged. All other targets are shown as [MASK]."""
    whole_word: bool = False
    """Choose all the pieces of a word together."""
    short_share: float = 0.1
    """With mlm: the share of examples cut to a random shorter length."""

    def __post_init__(self) -> None:
        _within(self, "objective.", "length final_length", 5 if self.kind == "mlm" else 1, 2**16)
        _within(self, "objective.", "mask_rate final_share", 0, 1, "(]")
        _within(self, "objective.", "random_share keep_share short_share", 0, 1, "[]")
        if self.random_share + self.keep_share > 1 + 1e-9:
            raise UserError("objective.random_share and objective.keep_share add up to over 1.")


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    """The optimizer and its schedule. The defaults are BERT's."""

    kind: Literal["bert-adam", "adamw", "lamb"] = "bert-adam"
    """bert-adam is AdamW without bias correction, as in the BERT paper's code."""
    learning_rate: float = 1e-4
    """The peak rate."""
    schedule: Literal["bert", "linear", "cosine"] = "bert"
    """After warm-up. bert is a line drawn from the peak at step 0, so it steps down there."""
    warmup_steps: int = 10_000
    final_ratio: float = 0.0
    """The last rate, as a share of the peak."""
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-6
    weight_decay: float = 0.01
    """Decoupled, on kernels and embeddings only."""
    clip_norm: float | None = 1.0
    """The largest global gradient norm. None does not clip."""

    def __post_init__(self) -> None:
        _within(self, "optimizer.", "learning_rate warmup_steps weight_decay", 0)
        _within(self, "optimizer.", "beta1 beta2", 0, 1)
        _within(self, "optimizer.", "final_ratio", 0, 1, "[]")
        _within(self, "optimizer.", "epsilon clip_norm", 0, ends="()")


@dataclass(frozen=True, kw_only=True)
class ComputeConfig:
    """How a step is computed. These change speed, memory and rounding, and nothing else."""

    accumulation: int = 1
    """Micro-batches that each step's batch is split into."""
    remat: bool = False
    """Recompute each layer in the backward pass, to save memory."""
    scan: bool | None = None
    """Compile one layer and loop over it. None scans on TPU and unrolls elsewhere."""
    pack: bool = True
    """Let short sequences share a row."""
    attention: Literal["auto", "xla", "cudnn", "splash"] = "auto"
    dtype: Precision = "auto"
    """For activations; state is always float32. auto is bfloat16 where the device has it."""

    def __post_init__(self) -> None:
        _within(self, "compute.", "accumulation", 1)


@dataclass(frozen=True, kw_only=True)
class EvaluationConfig:
    """Evaluation on held-out text, during the run and at its end."""

    every: int | None = 1000
    """Steps between evaluations. None evaluates only at the end."""
    examples: int = 2048
    """Examples in an evaluation, at most: always the same ones. 0 turns evaluation off."""

    def __post_init__(self) -> None:
        _within(self, "evaluation.", "every", 1)
        _within(self, "evaluation.", "examples", 0)


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    """When to save, and what to keep. A run also saves when it ends or is stopped."""

    every: int | None = None
    """Steps between checkpoints."""
    minutes: float | None = 15.0
    """Minutes between checkpoints."""
    keep: int = 3
    """How many of the latest checkpoints stay."""
    milestone: int | None = None
    """Multiples of this step are saved, and stay for good."""

    def __post_init__(self) -> None:
        _within(self, "checkpoint.", "every keep milestone", 1)
        _within(self, "checkpoint.", "minutes", 0, ends="()")


@dataclass(frozen=True, kw_only=True)
class LogConfig:
    """What is written to metrics.jsonl and TensorBoard."""

    every: int = 10
    """Steps between entries."""

    def __post_init__(self) -> None:
        _within(self, "log.", "every", 1)


@dataclass(frozen=True, kw_only=True)
class PrepareConfig:
    """Text, and how it becomes tokens."""

    out: str = ""
    """The folder to write."""
    data: tuple[str, ...] = ()
    """Text files, folders, globs or token shards."""
    tokenizer: TokenizerConfig = TokenizerConfig()
    corpus: CorpusConfig = CorpusConfig()


@dataclass(frozen=True, kw_only=True)
class PretrainConfig:
    """Pretrain a model. The same command again resumes."""

    out: str = ""
    """The run folder."""
    data: tuple[str, ...] = ()
    """Text files, folders, globs, token shards or token stores."""
    data_weights: tuple[float, ...] = ()
    """One weight for each entry of data: its share of the examples. By default, size decides."""
    eval_data: tuple[str, ...] = ()
    """Text to evaluate on, in place of held-out documents."""
    holdout: float = 0.02
    """The share of tokens held out for evaluation, in whole documents, unless eval_data is set."""
    init: str | None = None
    """Start from these weights: a run folder (RUN or RUN@STEP), Hugging Face folder or Hub id."""
    steps: int = 1_000_000
    """The length of the schedule."""
    stop_at: int | None = None
    """Save and pause after this step."""
    batch_size: int = 256
    """Examples in a step, over all devices and micro-batches."""
    seed: int = 0
    mesh: str = ""
    """Such as data=2,fsdp=2,tensor=2. Unless named, data takes the devices that are left."""
    deterministic: bool = False
    """Make GPU runs repeat bit for bit, at some cost in speed."""
    model: ModelConfig = ModelConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    corpus: CorpusConfig = CorpusConfig()
    objective: ObjectiveConfig = ObjectiveConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    compute: ComputeConfig = ComputeConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    log: LogConfig = LogConfig()

    def __post_init__(self) -> None:
        _within(self, "", "steps", 1, 2**31)
        _within(self, "", "stop_at batch_size", 1)
        _within(self, "", "seed", 0, 2**32)
        _within(self, "", "holdout", 0, 0.5, "[]")
        if self.data_weights and len(self.data_weights) != len(self.data):
            raise UserError(
                f"There are {len(self.data_weights)} data_weights for {len(self.data)} entries of "
                "data. Give one for each, and quote a glob so that it counts as one."
            )
        if not all(0 < weight < math.inf for weight in self.data_weights):
            raise UserError("Every one of data_weights must be above 0.")


@dataclass(frozen=True, kw_only=True)
class UseConfig:
    """A trained model, and where it runs."""

    model: str = ""
    """A run folder (RUN or RUN@STEP), a Hugging Face folder or a Hub id."""
    mesh: str = ""
    """Such as data=2,tensor=4. Unless named, data takes the devices that are left."""
    dtype: Precision = "auto"
    """auto generates in bfloat16 where the device has it, and does all else in float32."""


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How text is continued."""

    max_new_tokens: int | None = None
    """None is 64, or as many as the model's context has room for."""
    temperature: float = 1.0
    """0 is greedy."""
    top_k: int | None = None
    """Keep only this many of the likeliest tokens."""
    top_p: float = 1.0
    """Keep only the fewest tokens whose probabilities add up to this."""
    repetition_penalty: float = 1.0
    """Above 1, tokens in the prompt or the text so far become less likely."""
    samples: int = 1
    """Continuations of each prompt."""
    stop: tuple[str, ...] = ()
    """End before the first of these strings."""
    seed: int = 0
    window: bool = False
    """Let text run past the model's context, which then slides over it."""
    cache: bool = True
    """Keep keys and values between tokens. False is far slower, and only for checking."""
    batch_size: int | None = None
    """Continuations made at once. None is 16 on a CPU, and 64 for each accelerator."""

    def __post_init__(self) -> None:
        _within(self, "", "max_new_tokens temperature top_k", 0)
        _within(self, "", "samples batch_size", 1)
        _within(self, "", "top_p", 0, 1, "(]")
        _within(self, "", "repetition_penalty", 0, ends="()")
        _within(self, "", "seed", 0, 2**32)
        if "" in self.stop:
            raise UserError("A stop string is empty, so every text would stop at once.")


@dataclass(frozen=True, kw_only=True)
class GenerateConfig(Sampling, UseConfig):
    """Continue text with a GPT. With no prompt and no input, it asks for prompts."""

    prompt: str | None = None
    input: str | None = None
    """A text file with one prompt a line, or JSONL with a text or prompt field."""
    encoding: str | None = None
    """The file's encoding. None is UTF-8, or what a byte-order mark says."""


@dataclass(frozen=True, kw_only=True)
class Features:
    """Which hidden states become features."""

    layers: tuple[int, ...] = (-1,)
    """0 is the embeddings, and -1 the last layer."""
    combine: Literal["concat", "sum", "mean"] = "concat"
    """How several layers become one vector."""
    level: Literal["text", "word", "token"] = "text"
    """What gets a vector."""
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
    """Also upload it to this Hub repository, such as me/my-bert."""
    public: bool = False
    """Make a new repository public. It is private otherwise."""


Workload = Literal[
    "gpt2", "bert-base", "bert-base-512", "decode", "decode-batch", "encode", "cache"
]


@dataclass(frozen=True, kw_only=True)
class BenchConfig:
    """What `bertjax bench` times."""

    workloads: tuple[Workload, ...] = get_args(Workload)
    data: tuple[str, ...] = ("builtin:python-docs",)
    """The text to work on."""
    batch_size: int | None = None
    """Examples in a step, rows to decode or texts to encode. None suits the device."""
    steps: int | None = None
    """Timed steps or rounds. None suits the device."""
    peers: bool = True
    """Time transformers too, if it is installed."""
    compile_peer: bool | None = None
    """Use torch.compile in the tuned peer. None does on a GPU; on a CPU it takes many minutes."""
    layers: int | None = None
    """Fewer layers than the real models have, for a quick look."""

    def __post_init__(self) -> None:
        _within(self, "", "batch_size steps layers", 1)
