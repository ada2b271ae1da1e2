"""Every setting, as frozen dataclasses. Each field is also a dotted command-line flag.

`__all__` has the public classes. The other names here are for the package's own modules.
"""

from bertjax.config.commands import (
    BenchConfig,
    CheckConfig,
    CompareConfig,
    ProbeConfig,
    ReproduceConfig,
)
from bertjax.config.evaluation import EvaluateConfig, PredictConfig, Predicting
from bertjax.config.finetuning import (
    EmbedderConfig,
    FinetuneConfig,
    HeadConfig,
    OptimizerChanges,
    SelectionConfig,
    SweepConfig,
)
from bertjax.config.finetuning import TaskSpec as TaskSpec
from bertjax.config.finetuning import Windowing as Windowing
from bertjax.config.inference import (
    ExportConfig,
    Features,
    GenerateConfig,
    RankConfig,
    Ranking,
    Sampling,
)
from bertjax.config.inference import UseConfig as UseConfig
from bertjax.config.model import ARCHITECTURE as ARCHITECTURE
from bertjax.config.model import Direction as Direction
from bertjax.config.model import ModelConfig
from bertjax.config.pretraining import (
    CorpusConfig,
    ObjectiveConfig,
    PrepareConfig,
    PretrainConfig,
    TokenizerConfig,
    VocabularyConfig,
)
from bertjax.config.pretraining import CorpusFormat as CorpusFormat
from bertjax.config.pretraining import TokenizerKind as TokenizerKind
from bertjax.config.reading import Reading as Reading
from bertjax.config.training import (
    CheckpointConfig,
    ClusterConfig,
    ComputeConfig,
    EvaluationConfig,
    HostsConfig,
    LogConfig,
    OptimizerConfig,
)
from bertjax.config.training import Precision as Precision
from bertjax.config.training import TrainingConfig as TrainingConfig
from bertjax.config.words import AddWordsConfig

__all__ = [
    "AddWordsConfig",
    "BenchConfig",
    "CheckConfig",
    "CheckpointConfig",
    "ClusterConfig",
    "CompareConfig",
    "ComputeConfig",
    "CorpusConfig",
    "EmbedderConfig",
    "EvaluateConfig",
    "EvaluationConfig",
    "ExportConfig",
    "Features",
    "FinetuneConfig",
    "GenerateConfig",
    "HeadConfig",
    "HostsConfig",
    "LogConfig",
    "ModelConfig",
    "ObjectiveConfig",
    "OptimizerChanges",
    "OptimizerConfig",
    "PredictConfig",
    "Predicting",
    "PrepareConfig",
    "PretrainConfig",
    "ProbeConfig",
    "RankConfig",
    "Ranking",
    "ReproduceConfig",
    "Sampling",
    "SelectionConfig",
    "SweepConfig",
    "TokenizerConfig",
    "VocabularyConfig",
]
