"""Every setting, as frozen dataclasses. Each field is also a dotted command-line flag."""

from bertjax.config.commands import BenchConfig as BenchConfig
from bertjax.config.commands import CheckConfig, ProbeConfig, ReproduceConfig
from bertjax.config.finetuning import (
    EvaluateConfig,
    FinetuneConfig,
    HeadConfig,
    OptimizerChanges,
    PredictConfig,
    SelectionConfig,
    SweepConfig,
)
from bertjax.config.finetuning import Predicting as Predicting
from bertjax.config.finetuning import TaskSpec as TaskSpec
from bertjax.config.finetuning import Windowing as Windowing
from bertjax.config.inference import ExportConfig, GenerateConfig
from bertjax.config.inference import Features as Features
from bertjax.config.inference import Sampling as Sampling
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
from bertjax.config.reading import Kind as Kind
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

__all__ = [
    "CheckConfig",
    "CheckpointConfig",
    "ClusterConfig",
    "ComputeConfig",
    "CorpusConfig",
    "EvaluateConfig",
    "EvaluationConfig",
    "ExportConfig",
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
    "PrepareConfig",
    "PretrainConfig",
    "ProbeConfig",
    "ReproduceConfig",
    "SelectionConfig",
    "SweepConfig",
    "TokenizerConfig",
    "VocabularyConfig",
]
