"""Builds the model to fine-tune: its task's spec, and the weights that it starts from."""

import collections
import contextlib
import dataclasses
import logging
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax

from bertjax.checkpoints.cross_encoder import read_cross_encoder
from bertjax.checkpoints.hf_classes import class_for
from bertjax.checkpoints.pretrained import Pretrained, open_pretrained
from bertjax.config import (
    ARCHITECTURE,
    FinetuneConfig,
    HeadConfig,
    ModelConfig,
    TaskSpec,
    TokenizerConfig,
)
from bertjax.errors import UserError, suggestion
from bertjax.families import family_of
from bertjax.finetune.data import Splits
from bertjax.finetune.decisions import with_decisions
from bertjax.inference.predicting import with_windowing
from bertjax.labelled.items import Dataset, label_key, model_name
from bertjax.models.transformer import TOKEN_TABLES
from bertjax.tasks.kinds import check_setting_applies, kind_named
from bertjax.tasks.labelled import Setting
from bertjax.tasks.task import Params
from bertjax.tokenizer.loading import find_tokenizer

log = logging.getLogger(__name__)


def plan_task(
    config: FinetuneConfig,
    splits: Splits,
    model: ModelConfig,
    markers: tuple[int, ...],
    own: str | None,
) -> TaskSpec:
    """Returns the spec that the run will store, or refuses settings that do not suit the task or
    the model. `config` has been through with_recipe."""
    train, kind, benchmark = splits.train, splits.subject.kind, splits.subject.benchmark
    spec = TaskSpec(
        kind=kind,
        head=config.head,
        benchmark=benchmark.name if benchmark else None,
        own_task=own,
        texts=len(train.items[0].texts),
        read_as=train.read_as,
        markers=markers,
        both_orders=bool(config.both_orders),
        lm_weight=config.lm_weight or 0.0,
    )
    spec = kind_named(kind).plan(spec, train)
    _check(config, spec, model)
    spec = with_decisions(with_windowing(spec, config, model), config, splits)
    if benchmark:
        is_recipes = spec.length == min(benchmark.recipe.length, model.max_positions)
        return dataclasses.replace(spec, cut="benchmark" if is_recipes else "always")
    return dataclasses.replace(spec, length=config.length or _whole_length(spec, model))


def _whole_length(spec: TaskSpec, model: ModelConfig) -> int:
    """Returns the model's context, since rows are only as long as the texts need. Running text
    would fill any length, and loses nothing at the recipe's."""
    kind = kind_named(spec.kind)
    fills = spec.document_context or (not kind.has_head and spec.texts == 1)
    return min(kind.recipe.length, model.max_positions) if fills else model.max_positions


def with_fitted_limits(setting: Setting, config: FinetuneConfig, train: Dataset) -> TaskSpec:
    """Returns the spec with the limits that the tokens of a user's own training set call for."""
    spec = setting.spec
    return spec if spec.benchmark else kind_named(spec.kind).fit(setting, train, config)


def _check(config: FinetuneConfig, spec: TaskSpec, model: ModelConfig) -> None:
    kind, count = kind_named(spec.kind), model.layers
    if not kind.has_head:
        task = f"--task {spec.kind}"
        if model.direction != "left":
            reads = "bidirectional" if model.direction == "both" else "right-to-left"
            raise UserError(
                f"{task} needs a left-to-right model, but {config.model} is {reads}. To train it "
                "further on your text, use pretrain --init."
            )
        if config.freeze_encoder or spec.lm_weight or not spec.head.is_plain:
            raise UserError(
                f"{task} has no head, so leave out --head, --freeze-encoder and --lm-weight."
            )
        if config.freeze == count and model.tied_head:
            raise UserError(f"{task} has no head, so --freeze {count} leaves nothing to train.")
    has_dropout = kind.has_head_dropout or spec.head.kind != "linear" or bool(spec.own_task)
    has_dropout = has_dropout or (spec.kind == "span" and family_of(model).span_dropout)
    if not has_dropout and spec.head.dropout not in (0, HeadConfig.dropout):
        raise UserError(f"This {spec.kind} task's head has no dropout. Leave out --head.dropout.")
    if spec.head.partner and config.from_scratch:
        raise UserError("--from-scratch takes no weights, so leave out --head.partner.")
    if spec.lm_weight and model.direction == "both":
        raise UserError("--lm-weight is for a GPT: a BERT sees the tokens that it would predict.")
    if spec.head.partner and (
        model.direction != "left" or config.freeze_encoder or config.freeze is not None
    ):
        raise UserError("--head.partner is for a left-to-right model with nothing frozen.")
    if spec.both_orders:
        check_setting_applies("both_orders", spec.kind)
        if model.direction == "both" or spec.texts != 2:
            raise UserError("--both-orders is for a GPT, on pairs of texts. Leave it out.")
    if not all(-count - 1 <= layer <= count for layer in spec.head.layers):
        raise UserError(
            f"head.layers is {list(spec.head.layers)}, but the model has 0 (the embeddings) to "
            f"{count}, or -1 (the last) to {-count - 1}."
        )
    if (config.freeze or 0) > count:
        raise UserError(f"--freeze is {config.freeze}, and the model has {count} layers.")


def with_class_weights(spec: TaskSpec, wanted: tuple[str, ...], train: Dataset) -> TaskSpec:
    """Returns the spec with the weights that --class-weights asks for."""
    if not wanted:
        return spec
    if not spec.labels:
        raise UserError(f"--class-weights needs classes, and a {spec.kind} task has none.")
    weights = _balanced(spec, train) if wanted == ("balanced",) else _named(spec, wanted)
    shown = ", ".join(f"{label} {weight:.3g}" for label, weight in weights.items())
    log.info(f"Class weights: {shown}.")
    # Accuracy would pick the checkpoint that heeds the weights least.
    is_usual = spec.benchmark or spec.own_task
    metric = None if is_usual else kind_named(spec.kind).weighted_metric(spec)
    return dataclasses.replace(
        spec, class_weights=tuple(weights.values()), metric=spec.metric or metric
    )


def _balanced(spec: TaskSpec, train: Dataset) -> dict[str, float]:
    each = (item.label if isinstance(item.label, tuple) else [item.label] for item in train.items)
    counts = collections.Counter(label for labels in each for label in labels)

    def weight(count: int) -> float:
        if kind_named(spec.kind).independent_labels:
            return (len(train.items) - count) / count or 1.0
        return counts.total() / len(counts) / count

    return {label: weight(counts[label]) if counts[label] else 1.0 for label in spec.labels}


def _named(spec: TaskSpec, wanted: tuple[str, ...]) -> dict[str, float]:
    weights, by_key = dict.fromkeys(spec.labels, 1.0), {label_key(x): x for x in spec.labels}
    for entry in wanted:
        name, _, number = entry.rpartition("=")
        try:
            weight = float(number)
        except ValueError:
            weight = math.nan
        if not name or not 0 <= weight < math.inf:
            raise UserError(f"Cannot read the class weight {entry}. Give balanced, or LABEL=2.5.")
        if (label := name if name in weights else by_key.get(label_key(name))) is None:
            raise UserError(f"There is no label {name} to weigh. {suggestion(name, spec.labels)}")
        weights[label] = weight
    return weights


def with_earlier_head(spec: TaskSpec, earlier: TaskSpec | None, train: Dataset) -> TaskSpec | None:
    """Returns the spec with the label order and scale of the head that the model already has, or
    None if that head cannot be trained further for this task."""
    kind = kind_named(spec.kind)
    if earlier is None or not kind.has_head:
        return None
    shapes = [
        (each.kind, each.markers, each.own_task, dataclasses.replace(each.head, dropout=0))
        for each in (spec, earlier)
    ]
    ours = {model_name(label, train, earlier.labels): label for label in spec.labels}
    labels = tuple(ours.get(name, name) for name in earlier.labels)
    # A small sample may well lack one of a tagger's tags; other labels mean another task.
    unused = not kind.keeps_unused_labels and set(labels) - set(spec.labels)
    if shapes[0] != shapes[1] or unused or None in ours or len(ours) < len(spec.labels):
        other = f"The model's {earlier.kind} head is for another task, so a new head is trained."
        if _may_rerank(earlier) and (spec.kind, spec.texts, len(spec.labels)) == ("classify", 2, 2):
            other += " To keep a reranker's head, give --task regress and labels of 0 and 1."
        log.info(other)
        return None
    spec = dataclasses.replace(spec, labels=labels)
    if spec.kind == "regress" and _may_rerank(earlier) and spec.texts == 2 and not spec.benchmark:
        return _as_reranker(spec, train)
    if not _has_same_units(spec, earlier):
        log.info(
            f"The model's {earlier.kind} head is not known to give numbers of these labels' size, "
            "so a new head is trained."
        )
        return None
    log.info(f"The model's {earlier.kind} head suits this task, and is trained further.")
    return dataclasses.replace(spec, shift=earlier.shift, scale=earlier.scale)


def _may_rerank(spec: TaskSpec) -> bool:
    """Whether a head's one output is a logit, as CrossEncoder takes any imported one to be."""
    return spec.logistic or (spec.kind == "regress" and not spec.texts)


def _as_reranker(spec: TaskSpec, train: Dataset) -> TaskSpec | None:
    values = [item.label for item in train.items]
    if min(values) < 0 or max(values) > 1:
        log.warning(
            f"The labels run from {min(values):g} to {max(values):g}, so the reranker's head is "
            "replaced by a new one. To keep it, scale them to lie between 0 and 1."
        )
        return None
    log.info(
        "The reranker's head is trained further, by binary cross-entropy. A score is the sigmoid "
        "of its output."
    )
    return dataclasses.replace(spec, logistic=True, shift=0.0, scale=1.0)


def _has_same_units(spec: TaskSpec, earlier: TaskSpec) -> bool:
    """Whether a head is known to give numbers like the labels. A shift of 0 and a scale of 1 are
    no labels' mean and spread: a benchmark's run, an export and an import all have those."""
    is_raw = (earlier.shift, earlier.scale) == (0, 1)
    if spec.kind == "regress" and (earlier.logistic or is_raw != bool(spec.benchmark)):
        return False
    return abs(earlier.shift - spec.shift) <= spec.scale and 0.5 <= earlier.scale / spec.scale <= 2


def warn_of_unused_reading(name: str, folder: Path, positions: int) -> None:
    """Names the settings of a cross-encoder's folder that a fine-tuning run does not take over."""
    with contextlib.suppress(UserError):  # Settings that `rank` refuses need not stop training.
        own = read_cross_encoder(folder, positions)
        unused = {
            f"put {own.prompt!r} before a query": own.prompt,
            "lower-case texts": own.lowercase,
        }
        if steps := " and ".join(step for step, applies in unused.items() if applies):
            log.warning(f"{name} has CrossEncoder {steps}. This run reads texts as they are given.")


def warn_if_no_export(model: ModelConfig, heads: Collection[str], spec: TaskSpec) -> None:
    """Says before training, rather than after it, that transformers has no class for the result."""
    if spec.own_task:  # Nobody expects one.
        return
    try:
        class_for(model, heads, None if spec.embedder else spec)
    except UserError as error:
        log.warning(f"This run will not export to transformers. {error}")


def starting_point(
    pretrained: Pretrained, model: ModelConfig, new_ids: range, keeps_head: bool, seed: int
) -> Pretrained:
    """Returns the weights to start from, with a new embedding for each of `new_ids`."""

    if new_ids:
        log.info(f"The {len(new_ids)} tokens that go round each text get new, random embeddings.")

    def heads(like: Params) -> list[str]:
        return [x for x in pretrained.heads(like) if keeps_head or x in ("pooler", "transform")]

    def grown(table_VD: Any, std: float) -> Any:
        # Around the mean, since GPT-2 would give a row near zero all of the probability.
        noise = jax.random.normal(jax.random.key(seed), (len(new_ids), model.hidden))
        rows = table_VD[: new_ids.start].mean(0) + std * noise
        return jax.numpy.concatenate([table_VD[: new_ids.start], rows, table_VD[new_ids.stop :]])

    def load(like: Params) -> Params:
        embeddings, stored = like["encoder"]["embeddings"], jax.tree.map(lambda x: x, like)
        wanted = {name: embeddings[name] for name in TOKEN_TABLES if name in embeddings}
        for name, table in wanted.items():
            stored["encoder"]["embeddings"][name] = jax.ShapeDtypeStruct(
                (pretrained.model.vocab_size, model.hidden),
                table.dtype,
                sharding=table.sharding.update(spec=jax.P()),
            )
        params = pretrained.load(stored)
        tables = params["encoder"]["embeddings"]
        for name, table in wanted.items():
            # An untied head's new rows need not differ, and the mean gives them little probability.
            std = (model.embedding_std or model.init_std) if name == "tokens" else 0.0
            grow = jax.jit(grown, static_argnums=1, out_shardings=table.sharding)
            tables[name] = grow(tables[name], std)
        return params

    return dataclasses.replace(pretrained, heads=heads, load=load if new_ids else pretrained.load)


def open_partner(name: str, model: ModelConfig, tokenizer: str) -> Pretrained:
    """Opens the right-to-left model of --head.partner. It must have the architecture of `model`,
    and the tokenizer with this fingerprint."""
    partner, wanted = open_pretrained(name), dataclasses.replace(model, direction="right")
    for field in ARCHITECTURE:
        if (found := getattr(partner.model, field)) != (needed := getattr(wanted, field)):
            raise UserError(
                f"The partner {name} has model.{field} {found}, and needs {needed}. "
                "Pretrain it as the model was, but with --model.direction right."
            )
    if find_tokenizer(name, TokenizerConfig()).fingerprint != tokenizer:
        raise UserError(
            f"The partner {name} has another tokenizer. Pretrain both on one token store."
        )
    return partner


def with_partner(initial: Pretrained, partner: Pretrained) -> Pretrained:
    """Adds the partner's encoder to the starting weights, where it is stored as a head."""

    def load(like: Params) -> Params:
        heads = dict(like["heads"])
        second = partner.load({"encoder": heads.pop("partner"), "heads": {}})["encoder"]
        params = initial.load(like | {"heads": heads})
        return params | {"heads": params["heads"] | {"partner": second}}

    return dataclasses.replace(
        initial, heads=lambda like: [*initial.heads(like), "partner"], load=load
    )
