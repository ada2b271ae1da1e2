"""The settings of the transformer."""

from dataclasses import dataclass, field, fields
from typing import Literal

from bertjax.config.fields import within
from bertjax.errors import UserError

Direction = Literal["both", "left", "right"]
_LARGEST = {
    "layers": 1024,
    "hidden": 2**16,
    "heads": 1024,
    "feed_forward": 2**18,
    "vocab_size": 2**24,
    "max_positions": 2**20,
    "token_types": 1024,
}
FIXED = {"fixed_by_weights": True}
"""Marks a field of the architecture: trained weights work only with the value that they had."""
FREE = {"fixed_by_weights": False}
"""Marks a field that only says how to train."""


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The transformer. The defaults are BERT-base."""

    layers: int = field(default=12, metadata=FIXED)
    """Number of transformer layers."""
    hidden: int = field(default=768, metadata=FIXED)
    """Width of the hidden states."""
    heads: int = field(default=12, metadata=FIXED)
    """Attention heads in each layer."""
    feed_forward: int | None = field(default=None, metadata=FIXED)
    """Width of the feed-forward layer. None is four times hidden."""
    vocab_size: int | None = field(default=None, metadata=FIXED)
    """Rows of the token embedding. None takes the tokenizer's size."""
    max_positions: int = field(default=512, metadata=FIXED)
    """Rows of the position embedding: the longest sequence that the model reads."""
    token_types: int = field(default=2, metadata=FIXED)
    """Rows of the token-type embedding; 0 for none."""
    direction: Direction = field(default="both", metadata=FIXED)
    """The side that a token attends to: both (BERT), left (GPT) or right."""
    norm: Literal["post", "pre"] = field(default="post", metadata=FIXED)
    """Layer norm after each residual sum (BERT, GPT), or before each branch and last (GPT-2)."""
    embedding_norm: bool = field(default=True, metadata=FIXED)
    """Layer norm on the summed embeddings (BERT)."""
    norm_epsilon: float = field(default=1e-12, metadata=FIXED)
    """Added to the variance in layer norm."""
    activation: Literal["gelu", "gelu-tanh", "relu"] = field(default="gelu", metadata=FIXED)
    """The feed-forward layer's activation. gelu-tanh is GELU's tanh approximation."""
    family: str | None = field(default=None, metadata=FIXED)
    """The Hugging Face model_type, which decides the special tokens, the pooler and the export.
    None takes the nearest of bert, openai-gpt and gpt2."""
    dropout: float = field(default=0.1, metadata=FREE)
    """Dropout on the embeddings and on each residual branch."""
    attention_dropout: float = field(default=0.1, metadata=FREE)
    """Dropout on the attention weights. The cuDNN and splash kernels need 0."""
    init: Literal["truncated-normal", "normal"] = field(default="truncated-normal", metadata=FREE)
    """The distribution of the initial weights."""
    init_std: float = field(default=0.02, metadata=FREE)
    """The standard deviation of the initial weights."""
    scale_residual_init: bool = field(default=False, metadata=FREE)
    """Shrink the initial output weights of each branch by sqrt(2 x layers) (GPT-2)."""
    position_init: Literal["random", "sinusoid"] = field(default="random", metadata=FREE)
    """How the learned positions start. Sinusoids shorten a small model's first plateau."""

    def __post_init__(self) -> None:
        for name, most in _LARGEST.items():
            within(self, "model.", name, 0 if name == "token_types" else 1, most, "[]")
        within(self, "model.", "dropout attention_dropout", 0, 1)
        within(self, "model.", "norm_epsilon init_std", 0, ends="()")
        if self.hidden % self.heads:
            raise UserError(f"model.heads ({self.heads}) must divide model.hidden ({self.hidden}).")

    @property
    def head_size(self) -> int:
        return self.hidden // self.heads

    @property
    def feed_forward_size(self) -> int:
        return self.feed_forward or 4 * self.hidden


ARCHITECTURE = tuple(each.name for each in fields(ModelConfig) if each.metadata != FREE)
"""The fields that trained weights fix. A field with no mark counts too, to be safe."""
