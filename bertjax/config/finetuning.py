"""The settings of finetune, and the task that a fine-tuned model stores."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from bertjax.config.fields import as_tuples, within
from bertjax.config.reading import Reading
from bertjax.config.training import (
    CheckpointConfig,
    ComputeConfig,
    Decay,
    HostsConfig,
    LogConfig,
    MuonScale,
    OptimizerConfig,
    OptimizerKind,
    Schedule,
)
from bertjax.errors import UserError

Overlap = Literal["drop", "keep"]
PoolingMode = Literal["mean", "cls", "max", "lasttoken", "weightedmean", "mean_sqrt_len_tokens"]


def threshold_values(given: Any) -> tuple[float | str, ...]:
    """Returns --threshold's values, from any of the forms that Python allows: None, one value,
    several, or a dict of them by label."""
    if isinstance(given, Mapping):
        return tuple(f"{label}={value}" for label, value in given.items())
    values = given if isinstance(given, list | tuple) else [given]
    return tuple(value for value in values if value is not None)


@dataclass(frozen=True, kw_only=True)
class HeadConfig:
    """The head: the layers between the transformer's hidden states and the task's scores."""

    kind: Literal["linear", "bilstm"] = "linear"
    """linear is one output layer. bilstm puts BiLSTM layers before it."""
    layers: tuple[int, ...] = (-1,)
    """The layers whose states the head reads. 0 is the embeddings, and -1 the last layer."""
    combine: Literal["concat", "sum", "mix"] = "concat"
    """How the head combines several layers' states. mix learns a weight for each."""
    dropout: float = 0.1
    """The dropout rate in the head."""
    lstm_layers: int = 2
    """The number of BiLSTM layers."""
    lstm_hidden: int | None = None
    """The BiLSTM's width in each direction. None is half the model's."""
    partner: str | None = None
    """A right-to-left model of the same shape. As in ELMo, the head reads both models' states."""

    def __post_init__(self) -> None:
        within(self, "head.", "dropout", 0, 1)
        within(self, "head.", "lstm_layers lstm_hidden", 1)
        if self.kind != "bilstm" and (
            self.lstm_hidden or self.lstm_layers != HeadConfig.lstm_layers
        ):
            raise UserError("head.lstm_layers and head.lstm_hidden need head.kind bilstm.")
        if not self.layers:
            raise UserError("head.layers is empty. Give -1 for the last layer.")

    @property
    def is_plain(self) -> bool:
        """Whether the head is one linear layer on the last layer's states, as in the papers."""
        last_alone = self.layers == (-1,) and self.combine != "mix" and not self.partner
        return self.kind == "linear" and last_alone


@dataclass(frozen=True, kw_only=True)
class EmbedderConfig:
    """For embed: how a text becomes a vector, and how vectors are compared in the loss."""

    pooling: PoolingMode | None = None
    """How the tokens' states become one vector. None is the model's own way, or else mean."""
    widths: tuple[int, ...] = ()
    """Nested (Matryoshka) widths: also train the vector's first so many numbers to work alone."""
    scale: float = 20.0
    """The factor on each cosine in the loss, which is one over the temperature."""
    query_prompt: str | None = None
    """Text to put before each first text, such as "query: ". None is the model's own."""
    passage_prompt: str | None = None
    """Text to put before each second text and negative. None is the model's own."""

    def __post_init__(self) -> None:
        as_tuples(self, "widths")
        within(self, "embedder.", "scale", 0, 1000, "(]")


@dataclass(frozen=True, kw_only=True)
class VectorLayer:
    """A module of a sentence embedder that follows the pooling, without its weights."""

    kind: Literal["Dense", "LayerNorm", "Normalize", "Dropout"]
    width: int
    """The width of its output."""
    bias: bool = True
    activation: str = "Tanh"
    """For Dense: the name of a class in torch.nn."""
    residual: bool = False
    dropout: float = 0.0


@dataclass(frozen=True, kw_only=True)
class EmbedderSpec:
    """How a trained embedder makes its vectors, and its loss."""

    pooling: tuple[str, ...] = ("mean",)
    """The modes, whose vectors are concatenated."""
    include_prompt: bool = True
    """Whether a prompt's tokens are pooled too."""
    layers: tuple[VectorLayer, ...] = ()
    dimensions: int | None = None
    """How many of the vector's first numbers are kept. None keeps all."""
    keeps_end: bool = False
    """Whether a long text loses its start rather than its end."""
    lowercase: bool = False
    prompts: tuple[tuple[str, ...], ...] = ()
    """Each prompt's name and text."""
    default_prompt: str | None = None
    """The name of the prompt that `embed` uses unless another is asked for."""
    scored: bool = False
    """Whether it learns from scored pairs, rather than from in-batch negatives."""
    scale: float = 20.0
    widths: tuple[int, ...] = ()
    """The nested widths that are trained beside the whole vector."""

    @property
    def named_prompts(self) -> dict[str, str]:
        return {each[0]: each[1] for each in self.prompts}


@dataclass(frozen=True, kw_only=True)
class Windowing:
    """How texts become sequences. None leaves each to the recipe, or to the trained model."""

    length: int | None = None
    """The most tokens in a sequence. A longer text is then cut, but tag, span and lm read it in
    windows. None reads every text whole."""
    stride: int | None = None
    """Tokens from the start of one window to the start of the next."""
    document_context: bool | None = None
    """For tag: fill each sequence with the words around the sentence."""
    answer_length: int | None = None
    """For span: the most tokens in an answer."""

    def __post_init__(self) -> None:
        within(self, "", "length", 8, 2**16)
        within(self, "", "stride answer_length", 1)


@dataclass(frozen=True, kw_only=True)
class TaskSpec:
    """What a model was fine-tuned for, and how it reads its inputs. Runs and exports store it."""

    kind: str
    """The name of a kind of task in tasks/kinds.py."""
    labels: tuple[str, ...] = ()
    """The name of each of the head's outputs."""
    head: HeadConfig = HeadConfig()
    benchmark: str | None = None
    """The benchmark that the model was trained on, if any."""
    own_task: str | None = None
    """The class of the user's own task, if there is one."""
    texts: int = 0
    """How many texts an example has, or 0 if that is not known."""
    read_as: Reading = Reading()
    """How the training file was read. Another file with those columns is read alike."""
    length: int = 512
    cut: Literal["never", "benchmark", "always"] = "never"
    """When a text over the length is cut: never, only in a named benchmark's data, or always."""
    stride: int | None = None
    """Tokens between the starts of two windows. None is half a window."""
    document_context: bool = False
    answer_length: int | None = None
    """The most tokens in an answer. None goes by the script of each context."""
    markers: tuple[int, ...] = ()
    """The ids of GPT's start, delimiter and extract tokens."""
    both_orders: bool = False
    """Whether a pair is read in both orders."""
    threshold: float | None = None
    """For span: the model abstains if a prediction's margin is above this. None always answers."""
    shift: float = 0.0
    scale: float = 1.0
    """For regress: a label is shift + scale x the head's output."""
    logistic: bool = False
    """For regress: a label is the sigmoid of the head's output instead, and the loss is binary
    cross-entropy, as a released reranker's is."""
    class_weights: tuple[float, ...] = ()
    """The loss weight of each label, if they differ."""
    lm_weight: float = 0.0
    """The weight of GPT's auxiliary language-model loss."""
    metric: str | None = None
    """The score that picks the best checkpoint, where the class weights or the dev set decide."""
    word_joins: tuple[str, ...] | None = None
    """For tag: where the training data's words run on past punctuation or a character, in the form
    of labelled/words.py. None means that this is not known, as for a model from elsewhere."""
    tagged_marks: str = ""
    """For tag: the punctuation marks that were given a tag of their own in training."""
    embedder: EmbedderSpec | None = None
    """For embed: how a text becomes a vector."""
    positive: str | None = None
    """Of two classes, the one that is looked for. Older runs and imported models do not say."""
    calibrates: bool = False
    """Whether each evaluation in training fits `temperatures` and `shifts` to the dev set."""
    goals: tuple[str, ...] = ()
    """The values of finetune's --threshold, from which each evaluation sets `thresholds`."""
    temperatures: tuple[float, ...] = ()
    """What the logits are divided by: one number for classify, and one a label for multilabel."""
    shifts: tuple[float, ...] = ()
    """What class weights added to each label's logit. It is subtracted before that division."""
    thresholds: tuple[float, ...] = ()
    """For each label, a probability. multilabel gives every label that reaches its own. classify
    gives the class with the highest ratio to its own, and there they add up to 1."""


@dataclass(frozen=True, kw_only=True)
class OptimizerChanges:
    """The optimizer and its schedule, where they differ from the recipe's."""

    kind: OptimizerKind | None = None
    """The optimizer. bert-adam is AdamW without bias correction, as in the BERT paper's code. muon
    is Muon for the layers' matrices, and AdamW for the rest."""
    learning_rate: float | None = None
    """The peak learning rate."""
    embedding_rate: float | None = None
    """The embeddings' rate, as a multiple of the learning rate."""
    head_rate: float | None = None
    """The rate of the heads' matrices and of an untied head, as a multiple of the learning rate."""
    vector_rate: float | None = None
    """The rate of the biases and gains, as a multiple of the learning rate."""
    schedule: Schedule | None = None
    """The rate after the warm-up. wsd stays at the peak, and decays over the last steps."""
    warmup_share: float | None = None
    """The share of steps that warm up."""
    warmup_steps: int | None = None
    """The number of steps that warm up, in place of a share."""
    decay_steps: int | None = None
    """For wsd: the last steps, over which the rate decays. None leaves it to decay_share."""
    decay_share: float | None = None
    """For wsd: the share of the run over which the rate decays. None is a fifth."""
    decay: Decay | None = None
    """For wsd: the shape of the decay. sqrt is 1 - sqrt(x), and None is linear."""
    final_ratio: float | None = None
    """The last learning rate, as a share of the peak."""
    beta1: float | None = None
    """The decay rate of the gradients' running mean."""
    beta2: float | None = None
    """The decay rate of the squared gradients' running mean."""
    epsilon: float | None = None
    """Added to the denominator of the update, for stability."""
    momentum: float | None = None
    """For muon: the decay rate of the matrices' momentum. None is 0.95."""
    muon_scale: MuonScale | None = None
    """For muon: the size of an update. None is adamw, with which AdamW's rate carries over."""
    weight_decay: float | None = None
    """Decoupled weight decay, on kernels and embeddings only."""
    decay_tables: bool | None = None
    """Whether weight decay applies to the embeddings and an untied head. None is true."""
    clip_norm: float | None = None
    """The largest global gradient norm. 0 does not clip."""
    layer_decay: float | None = None
    """Each layer's learning rate, as a share of that of the layer above. The heads have the whole
    rate, and the embeddings the lowest."""
    freeze: tuple[str, ...] = ()
    """Shell patterns of the parameters that are not trained, such as embeddings or layer_[0-3]."""

    def __post_init__(self) -> None:
        as_tuples(self, "freeze")
        within(self, "optimizer.", "warmup_share", 0, 1, "[]")
        self.applied_to(OptimizerConfig())

    def applied_to(self, base: OptimizerConfig) -> OptimizerConfig:
        changes = {k: v for k, v in vars(self).items() if v is not None and k != "warmup_share"}
        return dataclasses.replace(base, **changes)


@dataclass(frozen=True, kw_only=True)
class SelectionConfig:
    """Evaluation on the dev set, which picks the checkpoint to keep."""

    every: int | None = None
    """Steps between evaluations. None is an epoch, or a fiftieth of the run if that is longer."""
    metric: str | None = None
    """The metric that picks the best checkpoint, such as accuracy or f1."""
    patience: int | None = None
    """Stop after this many evaluations in a row that bring no better score."""
    examples: int | None = None
    """Use a sample of this many dev examples."""

    def __post_init__(self) -> None:
        within(self, "evaluation.", "every patience examples", 1)


@dataclass(frozen=True, kw_only=True)
class SweepConfig:
    """Train with every combination of these, and report the mean and spread over the seeds."""

    paper: bool = False
    """Sweep the BERT paper's learning rates, batch sizes and epochs, where none are given."""
    learning_rates: tuple[float, ...] = ()
    """The peak learning rates to try."""
    batch_sizes: tuple[int, ...] = ()
    """The batch sizes to try."""
    epochs: tuple[float, ...] = ()
    """The numbers of epochs to try."""
    seeds: tuple[int, ...] = ()
    """The seeds to train each setting with."""
    keep: Literal["best", "all"] = "best"
    """Which of a sweep's runs keep their checkpoints. All keep their logs and results."""

    @property
    def is_on(self) -> bool:
        return any((self.paper, self.learning_rates, self.batch_sizes, self.epochs, self.seeds))


@dataclass(frozen=True, kw_only=True)
class FinetuneConfig(Windowing, Reading):
    """Fine-tune a model and keep the best checkpoint. The same command again resumes.

    Where a default is None, the task's recipe or a look at the file decides.
    """

    model: str = ""
    """A run folder (RUN or RUN@STEP), a Hugging Face folder or a Hub id. To add words to its
    vocabulary, run bertjax add-words first."""
    task: str = ""
    """A benchmark such as mrpc or, for your own files, a kind of task: classify, multilabel,
    regress, tag, span, choice, embed or lm."""
    out: str = ""
    """The run folder."""
    data: str | None = None
    """A benchmark's folder, or a folder with your own train and dev files."""
    train: str | None = None
    """The training file."""
    dev: str | None = None
    """The file whose scores pick the best checkpoint. With none, a part of the training
    file is held out."""
    test: str | None = None
    """A file that is scored once, with the chosen checkpoint, and decides nothing."""
    folds: int | None = None
    """Cross-validate: train this many models, and predict each row with one that never saw it."""
    language: str | None = None
    """For a benchmark in several languages: the language of the training and dev sets."""
    holdout: float = 0.1
    """The share of examples held out when there is no dev file."""
    holdout_by: Literal["balance", "links"] = "balance"
    """links keeps all pairs that share a text on one side, even if a stock subject or an aspect
    then skews the held-out part."""
    overlap: Overlap | None = None
    """Whether dev examples that are also trained on count in the scores. None drops them from your
    own data, and keeps a benchmark's."""
    limit: int | None = None
    """Train on a sample of this many examples."""
    epochs: float | None = None
    """Passes over the training set."""
    steps: int | None = None
    """The length of the schedule, in place of epochs."""
    stop_at: int | None = None
    """Save and pause after this step."""
    batch_size: int | None = None
    """Examples in a step, over all devices and micro-batches."""
    seed: int = 0
    """The seed of the new weights, the order of the examples and the dropout."""
    from_scratch: bool = False
    """Take only the model's architecture and tokenizer, and start from random weights."""
    freeze: int | None = None
    """Freeze the embeddings and this many of the bottom layers."""
    freeze_encoder: bool = False
    """Train only the head, on features computed without dropout."""
    dropout: float = 0.1
    """The dropout rate in the transformer. The head has its own."""
    attention_dropout: float = 0.1
    """The dropout rate of the attention weights."""
    class_weights: tuple[str, ...] = ()
    """The classes' weights in the loss: balanced, or such as spam=3. The others have 1."""
    positive: str | None = None
    """Of two classes, the one to find. None is a benchmark's own, or a name such as 1, true or
    yes, or else the rarer class."""
    threshold: tuple[float | str, ...] = ()
    """For two classes or multilabel: the probability from which a label is given. f1, precision:0.9
    or recall:0.9 tunes it on the dev set, and LABEL=VALUE sets one label's. A finished run takes a
    new value without training."""
    calibrate: bool | None = None
    """For classify and multilabel: fit the probabilities to the dev set, by temperature. That alone
    changes no label. None does so for your own data, and not for a benchmark."""
    lm_weight: float | None = None
    """For a GPT: the weight of the auxiliary language-model loss."""
    both_orders: bool | None = None
    """For a GPT: read a pair in both orders and add the states, as suits similarity."""
    allow_unknown: bool = False
    """Train even if the model's vocabulary lacks much of the text, which it reads as [UNK]."""
    allow_changed_model: bool = False
    """Resume although --model has changed. The run goes on from its own checkpoint."""
    special_tokens: bool | None = None
    """Read a special token's spelling, such as [SEP], as that token. The run remembers this. None
    follows the model."""
    mesh: str = ""
    """The device mesh, such as data=2,fsdp=2,tensor=2. By default, data takes the spare devices."""
    deterministic: bool = False
    """Make GPU runs repeat bit for bit, at some cost in speed."""
    profile: bool = False
    """Trace a few steps into the run folder, and print the costliest operations by kind."""
    head: HeadConfig = HeadConfig()
    embedder: EmbedderConfig = EmbedderConfig()
    optimizer: OptimizerChanges = OptimizerChanges()
    evaluation: SelectionConfig = SelectionConfig()
    sweep: SweepConfig = SweepConfig()
    compute: ComputeConfig = ComputeConfig()
    checkpoint: CheckpointConfig = CheckpointConfig(keep=1)
    log: LogConfig = LogConfig()
    hosts: HostsConfig = HostsConfig()

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "threshold", threshold_values(self.threshold))
        within(self, "", "holdout", 0, 0.5, "(]")
        within(self, "", "limit stop_at", 1)
        within(self, "", "folds", 2, 100, "[]")
        within(self, "", "batch_size", 1, 2**24, "[]")
        within(self, "", "steps", 1, 2**31)
        within(self, "", "epochs", 0, ends="()")
        within(self, "", "seed", 0, 2**32)
        within(self, "", "freeze lm_weight", 0)
        within(self, "", "dropout attention_dropout", 0, 1)
        if self.steps and self.epochs:
            raise UserError("Give --steps or --epochs, not both.")
        if self.freeze is not None and self.freeze_encoder:
            raise UserError("Give --freeze N or --freeze-encoder, not both.")
