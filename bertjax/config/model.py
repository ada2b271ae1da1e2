"""The settings of the transformer."""

from dataclasses import dataclass
from typing import Literal

from bertjax.config.fields import within
from bertjax.errors import UserError

Direction = Literal["both", "left", "right"]
LARGEST = {
    "layers": 1024,
    "hidden": 2**16,
    "heads": 1024,
    "feed_forward": 2**18,
    "vocab_size": 2**24,
    "max_positions": 2**20,
    "token_types": 1024,
}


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
    """On the attention weights. The cuDNN and splash kernels need 0."""
    init: Literal["truncated-normal", "normal"] = "truncated-normal"
    init_std: float = 0.02
    scale_residual_init: bool = False
    """Shrink the initial output weights of each branch by sqrt(2 x layers) (GPT-2)."""
    position_init: Literal["random", "sinusoid"] = "random"
    """Positions are learned either way. Sinusoids shorten a small model's first plateau."""

    def __post_init__(self) -> None:
        for name, most in LARGEST.items():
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
