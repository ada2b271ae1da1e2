"""Builds each phase of pretraining from the token stores: its batches and its evaluation."""

import collections
import dataclasses
import functools
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh

from bertjax.batching.batches import Batch, Batches, prefetch
from bertjax.batching.corpus import Corpus
from bertjax.batching.examples import Examples
from bertjax.batching.order import Order
from bertjax.batching.trained_text import write_trained
from bertjax.checkpoints.records import Branch
from bertjax.config import PretrainConfig
from bertjax.errors import UserError
from bertjax.pretrain import mixture
from bertjax.pretrain.data import RunData
from bertjax.pretrain.held_out_bytes import bytes_per_target
from bertjax.pretrain.splitting import evaluated_parts, sides_of
from bertjax.pretrain.streams import EPOCHS, order_of, phase_streams, source_names, weights_of
from bertjax.sharding.hosts import gather, leader_first, on_leader
from bertjax.sharding.mesh import local_row_shards
from bertjax.tasks.task import Params, Task
from bertjax.tokenizer.tokenizer import Tokenizer
from bertjax.training.loop import Phase
from bertjax.training.programs import Programs, layout_for

log = logging.getLogger(__name__)

UNIGRAM_SAMPLE = 2**23
"""The number of training tokens from which the unigram baseline is estimated."""
FIRST_EARLY, EARLY_GROWTH = 4, 0.3


def build_phases(
    config: PretrainConfig,
    task: Task,
    tokenizer: Tokenizer,
    data: RunData,
    mesh: Mesh,
    cache: Path,
    branch: Branch | None = None,
) -> list[Phase]:
    """Returns one phase for each sequence length. Indices of examples are kept in `cache`."""
    corpora, held, unseen, earlier = leader_first(
        lambda: sides_of(config, task, tokenizer, data, cache, branch)
    )
    on_leader(lambda: write_trained(cache, [*corpora, *earlier]))
    log.info(
        f"Training on {sum(map(len, corpora)):,} tokens, with {len(held or ()):,} for evaluation."
    )
    weights, names = _weights(config, corpora), source_names(corpora)
    _check_spans(config, corpora)
    shards, size = local_row_shards(mesh), config.batch_size
    nats = _unigram_nats(corpora, weights, tokenizer.vocab_size)

    def examples_of(corpus: Corpus, length: int) -> Examples:
        return leader_first(lambda: task.examples(corpus, tokenizer, length, cache, config.model))

    labels = mixture.logged_names(config, data, branch)
    parts = evaluated_parts(config, data, unseen) if unseen and config.evaluation.examples else {}
    mixture.announce(config, parts, labels)
    read = mixture.inherited_epochs(branch if labels else None, corpora, examples_of)
    phases = []
    for steps, stream in phase_streams(config, branch, names):
        if not steps:
            continue
        length = stream.length
        layout = layout_for(config, mesh, length, len(steps), config.compute.pack and task.packs)
        sources = [examples_of(corpus, length) for corpus in corpora]
        for entry, name, source in zip(
            branch.sources if branch else (), names, sources, strict=False
        ):
            drawn = stream.places[name][1]
            state = f"has been read for {drawn / len(source):,.2f} epochs"
            if drawn < 0:
                state = f"has {-drawn:,} of its epoch's examples left"
            entries = ", ".join(entry["entries"])
            log.info(f"By step {steps.start:,}, {entries} {state} at the length {length}.")
        stages = [(step - steps.start) * size for step in stage_starts(config)]
        sizes = [len(source) for source in sources]
        order = order_of(stream, names, sizes, weights, stages, cache.with_name(EPOCHS))
        batches, evaluation = Batches(sources, order, size, layout, shards), None
        baselines: dict[str, float] = {}
        if held and config.evaluation.examples:
            try:
                examples = examples_of(held, length)
            except UserError as error:
                raise UserError(
                    f"The text for evaluation ({len(held):,} tokens) does not suit the objective. "
                    f"Raise --holdout, give other --eval-data, or give --holdout 0.\n({error})"
                ) from None
            limit = min(len(examples), config.evaluation.examples)
            # One seed for all runs, so that their held-out losses can be compared.
            sample = Order([len(examples)], [1.0], seed=0)
            one_shape = dataclasses.replace(layout, shape_cost=math.inf)
            held_out = Batches([examples], sample, size, one_shape, shards, limit)
            baselines = _unigram_baseline(task, held_out, nats) | {"held_out_examples": limit}
            by_part = mixture.part_examples(parts, functools.partial(examples_of, length=length))
            loaders = {}
            for name, (examples, count) in by_part.items():
                limit = min(count, mixture.part_limit(config, len(by_part)))
                sample = Order([count], [1.0], seed=0)
                loaders[name] = Batches(
                    [examples], sample, size, one_shape, shards, limit, held_out
                )
                baselines[f"held_out_examples/{name}"] = limit
            per_target = bytes_per_target(task, tokenizer, held, held_out)
            evaluation = HeldOut(task, held_out, per_target, loaders)
        epoch = min(len(x) * sum(weights) / w for x, w in zip(sources, weights, strict=True)) / size
        early = early_evaluations(config, epoch) if evaluation else []
        epochs = mixture.Epochs(labels, read, sizes, order, steps.start, size)
        from_start = bool(config.init and evaluation) and steps.start == 0
        phases.append(
            Phase(
                steps, batches, evaluation, baselines, early, from_start, epochs if labels else None
            )
        )
        read = epochs.at(steps.stop)
    return phases


def early_evaluations(config: PretrainConfig, epoch: float) -> list[int]:
    """Returns steps at growing intervals, from the end of the shortest `epoch` of any source until
    the regular evaluations are as frequent. A large corpus gets none."""
    found, step = [], max(math.ceil(epoch), FIRST_EARLY)
    every = config.evaluation.every or config.steps
    while config.evaluation.early and step < config.steps and step * EARLY_GROWTH < every:
        found.append(step)
        step += math.ceil(step * EARLY_GROWTH)
    return found


def stage_starts(config: PretrainConfig) -> list[int]:
    """Returns the number of steps before each stage of masking."""
    return list(config.objective.with_boundaries(config.steps).stage_starts)


@dataclass(frozen=True)
class HeldOut:
    """The evaluation of pretraining: the mean of each of the task's terms over fixed batches."""

    task: Task
    batches: Batches
    bytes_per_target: float | None = None
    parts: Mapping[str, Batches] = field(default_factory=dict)
    """The batches of each source, or each entry of --eval-data, that has a loss of its own."""

    def __call__(self, programs: Programs, params: Params) -> dict[str, float]:
        whole = self.batches.accumulated(programs.accumulation)
        means = _means(programs, self.task, params, whole)
        if self.bytes_per_target:
            bits = means["eval_lm_loss"] / math.log(2)
            means["eval_bits_per_byte"] = bits / self.bytes_per_target
        terms = list(self.task.loss_weights) if len(self.task.loss_weights) > 1 else []
        losses = [f"eval_{term}" for term in ("loss", *terms) if term.endswith("loss")]
        for name, batches in self.parts.items():
            batches = batches.accumulated(programs.accumulation, whole)
            own = _means(programs, self.task, params, batches)
            means |= {f"{loss}/{name}": own[loss] for loss in losses if loss in own}
        return means


def _means(programs: Programs, task: Task, params: Params, batches: Batches) -> dict[str, float]:
    sums: dict[str, float] = collections.defaultdict(float)
    counts: dict[str, float] = collections.defaultdict(float)

    def load(step: int) -> Batch:
        return programs.put(batches.load(step).batch)

    for batch in prefetch(load, range(len(batches))):
        batch_sums, batch_counts = jax.device_get(programs.evaluate(params, batch))
        for name, value in batch_sums.items():
            sums[name] += float(value)
            counts[name] += float(batch_counts[name])
    means = {name: sums[name] / counts[name] for name in sums if counts[name]}
    loss = sum(weight * means.get(name, 0.0) for name, weight in task.loss_weights.items())
    return {f"eval_{name}": value for name, value in {"loss": loss, **means}.items()}


def _unigram_nats(corpora: list[Corpus], weights: list[float], vocab_size: int) -> np.ndarray:
    """Returns each token's loss under add-one frequencies from the training text."""
    probability = np.zeros(vocab_size)
    for corpus, weight in zip(corpora, weights, strict=True):
        counts = 1 + np.bincount(
            corpus.sample(UNIGRAM_SAMPLE // len(corpora)), minlength=vocab_size
        )
        probability += weight / sum(weights) * counts / counts.sum()
    return -np.log(probability)


def _unigram_baseline(task: Task, batches: Batches, nats: np.ndarray) -> dict[str, float]:
    """Returns the unigram model's loss on exactly the targets of one of the task's terms."""
    name, total, count = "", 0.0, 0
    for step in range(len(batches)):
        if (found := task.unigram_targets(batches.load(step).batch)) is None:
            return {}
        name, targets = found
        total, count = total + nats[targets].sum(), count + len(targets)
    # Hosts that share rows count them alike in both sums.
    total, count = np.sum(gather([float(total), count]), 0)
    return {f"unigram_{name}": float(total / count)} if count else {}


def _weights(config: PretrainConfig, corpora: list[Corpus]) -> list[float]:
    weights = weights_of(config, corpora)
    if config.data_exponent is None:
        return weights
    shares = (f"{e} {w / sum(weights):.1%}" for e, w in zip(config.data, weights, strict=True))
    log.info(f"Shares of the examples: {', '.join(shares)}.")
    return weights


def _check_spans(config: PretrainConfig, corpora: list[Corpus]) -> None:
    stores = [store for corpus in corpora for store in corpus.stores]
    for stage, start in zip(config.objective.stages, stage_starts(config), strict=True):
        log.info(f"From step {start + 1:,}, the stage of masking is {stage}.")
        bare = [str(s.folder) for s in stores if stage != "basic" and not s.total_spans(stage)]
        if len(bare) == len(stores):
            raise UserError(
                f"The stage {stage} needs spans, and the text has none. Prepare it with a matching "
                f"--corpus.{stage}-lexicon FILE or --corpus.{stage}-field NAME."
            )
        if bare:
            log.warning(f"No {stage} is marked in {', '.join(bare)}, so its masks stay basic.")
