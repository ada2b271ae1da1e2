"""The settings of the benchmark."""

from dataclasses import dataclass
from typing import Literal, get_args

from bertjax.config.ranges import within
from bertjax.config.training import ComputeConfig

Workload = Literal[
    "gpt2",
    "gpt2-dropout",
    "bert-base",
    "bert-base-512",
    "mrpc",
    "sst2",
    "decode",
    "decode-batch",
    "encode",
    "cache",
]


@dataclass(frozen=True, kw_only=True)
class BenchConfig:
    """What `bertjax bench` times."""

    workloads: tuple[Workload, ...] = get_args(Workload)
    data: tuple[str, ...] = ("builtin:python-docs",)
    """The text to work on."""
    glue: str | None = None
    """The folder with GLUE's MRPC and SST-2, which the fine-tuning workloads need."""
    model: str = "google-bert/bert-base-uncased"
    """The BERT to fine-tune: a Hugging Face folder or a Hub id."""
    batch_size: int | None = None
    """Examples in a step, rows to decode or texts to encode. None suits the device."""
    steps: int | None = None
    """Timed steps or rounds. None suits the device."""
    peers: bool = True
    """Time transformers too, if it is installed."""
    peer_python: str | None = None
    """A Python with PyTorch and transformers. None takes launch/local.sh's, or else bertjax's."""
    compile_peer: bool | None = None
    """Use torch.compile in the tuned peer. None does on a GPU; on a CPU it takes many minutes."""
    layers: int | None = None
    """Fewer layers than the real models have, for a quick look. To fine-tune, give model."""
    deterministic: bool = False
    """Train as --deterministic does, to see its cost on a GPU."""
    compute: ComputeConfig = ComputeConfig()
    """For bertjax's side alone. Decoding and encoding take only the dtype and the kernels."""

    def __post_init__(self) -> None:
        within(self, "", "batch_size steps layers", 1)
