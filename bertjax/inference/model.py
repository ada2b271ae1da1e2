"""`bertjax.load`, and the model that it returns."""

import dataclasses
import functools
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from bertjax.checkpoints.pretrained import check_vocabulary, open_pretrained
from bertjax.config import (
    ComputeConfig,
    Features,
    Precision,
    Predicting,
    Sampling,
    TaskSpec,
    TokenizerConfig,
)
from bertjax.config.fields import from_dict
from bertjax.config.training import Kernels
from bertjax.errors import UserError
from bertjax.inference import features, generation, scoring
from bertjax.inference.attention_maps import AttentionMaps, attention_maps, attention_program
from bertjax.inference.decoding import Decoder
from bertjax.inference.inputs import Input, as_item
from bertjax.inference.network import Network
from bertjax.inference.predicting import Predictor, with_settings
from bertjax.io.models import locate
from bertjax.kernels.backend import choose_dtype
from bertjax.kernels.compiler import keep_compiled_programs
from bertjax.kernels.hardware import keep_freed_memory
from bertjax.models.transformer import Transformer
from bertjax.sharding.mesh import make_mesh
from bertjax.tasks.kinds import make_task
from bertjax.tasks.labelled import LabelledTask, Setting, TaskClass
from bertjax.tokenizer.loading import find_tokenizer

Inputs = Input | Iterable[Input]


def load(
    model: str | os.PathLike[str],
    *,
    mesh: str = "",
    dtype: Precision = "auto",
    kernels: Kernels = "auto",
    task: TaskClass | None = None,
) -> "Model":
    """Loads a run (RUN or RUN@STEP), a Hugging Face folder or a Hub id onto the devices.

    `task` is the class that the model was fine-tuned with, if that was one of your own.
    """
    name = os.fspath(model)
    compute = from_dict(ComputeConfig, {"dtype": dtype, "kernels": kernels})
    if not name:
        raise UserError("No model was named. Give --model, with a folder or a Hub id.")
    keep_freed_memory()
    keep_compiled_programs()
    devices, location = make_mesh(mesh), locate(name)
    pretrained = open_pretrained(location)
    tokenizer = find_tokenizer(str(location.path), TokenizerConfig())
    check_vocabulary(pretrained.model.vocab_size or 0, tokenizer)
    exact = np.dtype(np.float32) if dtype == "auto" else choose_dtype(compute, None)
    params = pretrained.load_all(devices, pretrained.objective(tokenizer, task))
    network = Network(name, pretrained.model, params, tokenizer, devices, exact, kernels)
    return Model(network, choose_dtype(compute, devices.devices.flat[0]), pretrained.spec, task)


class Model:
    """Each method takes one text and gives one result, or takes a list and gives a list. Given an
    iterator, it gives an iterator and works in flat memory. A list of ids can stand for a text."""

    def __init__(
        self,
        network: Network,
        generation_dtype: Any,
        spec: TaskSpec | None = None,
        own_task: TaskClass | None = None,
    ) -> None:
        self.config, self.params, self.tokenizer = network.config, network.params, network.tokenizer
        self.module = Transformer(network.config)
        """Apply it to {"params": model.params["encoder"]}."""
        self._network, self._generation_dtype = network, generation_dtype
        self._spec, self._own_task = spec, own_task
        # Each of these holds compiled programs.
        self._predictors: dict[tuple[int | None, bool], Predictor] = {}
        self._build = functools.cache(lambda make, *options: make(network, *options))

    def __repr__(self) -> str:
        return f"<bertjax model {self._network.name}>"

    def generate(self, prompts: Inputs, **settings: Any) -> Any:
        """A Generation for each sample of each prompt. The settings are Sampling's fields."""
        sampling = from_dict(Sampling, settings)
        decoder, one = self._decoder, sampling.samples == 1
        return _like(prompts, lambda each: generation.generate(decoder, each, sampling), one)

    def stream(self, prompt: Input, **settings: Any) -> Iterator[str]:
        """One continuation, in pieces of whole characters as they are made."""
        return generation.stream(self._decoder, prompt, from_dict(Sampling, settings))

    def fill_mask(self, texts: str | Iterable[str], *, top_k: int = 5) -> Any:
        """For each [MASK] of a text, its likeliest Candidates."""
        reader = self._build(scoring.mask_reader, top_k)
        return _like(texts, functools.partial(scoring.fill_mask, self._network, reader))

    def score(self, texts: Inputs, *, stride: int | None = None, window: bool = False) -> Any:
        """A Score. Windows start `stride` tokens apart; a BERT uses them only with `window`."""
        reader = self._build(scoring.score_reader)
        return _like(texts, lambda each: scoring.score(self._network, reader, each, stride, window))

    def embed(self, texts: Inputs, **settings: Any) -> Any:
        """A vector for a text, or a matrix of its words or tokens. The settings are Features'
        fields. The vectors of a list of texts come as one matrix."""
        chosen = from_dict(Features, settings)
        whole = chosen.level == "text"

        def vectors(each: Iterable[Input]) -> Iterator[np.ndarray]:
            return (e.vectors[0] if whole else e.vectors for e in self._embedded(each, chosen))

        result = _like(texts, vectors)
        if whole and isinstance(result, list):
            return np.array(result, np.float32).reshape(-1, chosen.width(self.config))
        return result

    def attention(self, text: Input) -> AttentionMaps:
        return attention_maps(self._network, self._build(attention_program), text)

    def predict(self, inputs: Any, **settings: Any) -> Any:
        """A dict for a text, for a tuple of two, or for a dict with the keys text, pair, question,
        choices or words. The settings are Predicting's fields."""
        task, predictor = self._predicting(from_dict(Predicting, settings))
        one = isinstance(inputs, str | bytes | tuple | Mapping) or not isinstance(inputs, Iterable)
        numbered = enumerate([inputs] if one else inputs, 1)
        items = (as_item(given, task.setting.spec, number) for number, given in numbered)
        results = predictor.predict(task, items)
        if isinstance(inputs, Iterator):
            return results
        every = list(results)
        return every[0] if one else every

    def _task_spec(self) -> TaskSpec:
        if self._spec is None:
            raise UserError(
                f"{self._network.name} has no task head: no classifier, score or qa_outputs "
                "tensors of a fine-tuned class. Train one with bertjax finetune."
            )
        return self._spec

    def _predicting(self, settings: Predicting) -> tuple[LabelledTask, Predictor]:
        spec = with_settings(self._task_spec(), settings, self.config)
        if spec.kind == "lm":
            raise UserError(f"{self._network.name} is a language model. Use generate or score.")
        task = make_task(Setting(spec, self.config, self.tokenizer), self._own_task)
        if (key := (settings.batch_size, settings.pack)) not in self._predictors:
            self._predictors[key] = Predictor(self._network, task, *key)
        return task, self._predictors[key]

    def _embedded(self, texts: Iterable[Input], chosen: Features) -> Iterator[features.Embedded]:
        reader = self._build(features.feature_reader, chosen.layers, chosen.combine)
        return features.embed(self._network, reader, texts, chosen)

    @functools.cached_property
    def _decoder(self) -> Decoder:
        if self.config.direction != "left":
            kind = "a BERT" if self.config.direction == "both" else "a right-to-left model"
            raise UserError(f"{self._network.name} is {kind}, and only a GPT can continue a text.")
        if "mlm" in self.params["heads"]:
            raise UserError(f"{self._network.name} is a BERT decoder, which can only score a text.")
        return Decoder(dataclasses.replace(self._network, dtype=self._generation_dtype))


def _like(given: Any, run: Callable[[Any], Iterator[Any]], one: bool = True) -> Any:
    if isinstance(given, Iterator):
        return run(given)
    each = (
        [given]
        if isinstance(given, str | bytes) or not isinstance(given, Iterable)
        else list(given)
    )
    if each and all(isinstance(item, numbers.Integral) for item in each):
        each = [each]
    elif not isinstance(given, str):
        one = False
    results = list(run(each))
    return results[0] if one else results
