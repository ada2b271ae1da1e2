"""Every setting, as frozen dataclasses. Each field is also a dotted command-line flag."""

from bertjax.config.bench import BenchConfig as BenchConfig
from bertjax.config.checking import CheckConfig
from bertjax.config.finetuning import (
    FinetuneConfig,
    OptimizerChanges,
    SelectionConfig,
    SweepConfig,
)
from bertjax.config.hosts import ClusterConfig, HostsConfig
from bertjax.config.model import ARCHITECTURE as ARCHITECTURE
from bertjax.config.model import Direction as Direction
from bertjax.config.model import ModelConfig
from bertjax.config.predicting import EvaluateConfig, PredictConfig
from bertjax.config.predicting import Predicting as Predicting
from bertjax.config.pretraining import ObjectiveConfig, PretrainConfig
from bertjax.config.probing import ProbeConfig
from bertjax.config.reading import Kind as Kind
from bertjax.config.reading import Reading as Reading
from bertjax.config.reproducing import ReproduceConfig
from bertjax.config.task_spec import HeadConfig
from bertjax.config.task_spec import TaskSpec as TaskSpec
from bertjax.config.task_spec import Windowing as Windowing
from bertjax.config.text import CorpusConfig, PrepareConfig, TokenizerConfig, VocabularyConfig
from bertjax.config.text import CorpusFormat as CorpusFormat
from bertjax.config.text import TokenizerKind as TokenizerKind
from bertjax.config.training import (
    CheckpointConfig,
    ComputeConfig,
    EvaluationConfig,
    LogConfig,
    OptimizerConfig,
)
from bertjax.config.training import Precision as Precision
from bertjax.config.training import TrainingConfig as TrainingConfig
from bertjax.config.using import ExportConfig, GenerateConfig
from bertjax.config.using import Features as Features
from bertjax.config.using import Sampling as Sampling
from bertjax.config.using import UseConfig as UseConfig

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
