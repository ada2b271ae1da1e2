"""`bertjax.load`, and the model that it returns."""

# A string is an iterable too, and an iterator a collection, so the overloads go by their order.
# mypy: disable-error-code="overload-overlap"

import dataclasses
import functools
import inspect
import logging
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, ParamSpec, TypeVar, cast, overload

import jax
import numpy as np
from numpy.typing import NDArray

from bertjax.checkpoints.cross_encoder import CrossEncoder, read_cross_encoder
from bertjax.checkpoints.embedder import Embedder, read_embedder
from bertjax.checkpoints.hf_generation import GenerationSettings, read_generation
from bertjax.checkpoints.pretrained import check_vocabulary, open_pretrained
from bertjax.checkpoints.trained_embedder import embedder_of
from bertjax.config import (
    ComputeConfig,
    Features,
    ModelConfig,
    Predicting,
    Ranking,
    Reading,
    Sampling,
    TaskSpec,
    TokenizerConfig,
    UseConfig,
)
from bertjax.config.fields import convert, from_dict
from bertjax.config.finetuning import threshold_values
from bertjax.config.inference import UsePrecision
from bertjax.config.training import Kernels
from bertjax.errors import UserError, suggestion
from bertjax.inference import features, generation, ranking, scoring, text_vectors
from bertjax.inference.attention_maps import AttentionMaps, attention_maps, attention_program
from bertjax.inference.continuation import Generation
from bertjax.inference.decoding import Decoder
from bertjax.inference.inputs import Input, Pair, is_pair
from bertjax.inference.network import Network, as_stored, lay_out
from bertjax.inference.predicting import Predictor, as_item, with_settings
from bertjax.inference.ranking import Hit
from bertjax.inference.sampling import with_own_settings
from bertjax.inference.scoring import Candidate, Score
from bertjax.io.embedders import transformer_folder
from bertjax.io.models import ModelSource, locate, source_of
from bertjax.kernels.backend import choose_dtype
from bertjax.kernels.caches import keep_compiled_programs
from bertjax.kernels.hardware import keep_freed_memory
from bertjax.labelled.in_memory import Rows, as_table, is_table
from bertjax.labelled.inputs import bad_rows_listing, table_inputs
from bertjax.labelled.prompts import report_template, table_prompts, template_for
from bertjax.labelled.search_files import queries_of
from bertjax.labelled.texts import Wanted, table_texts
from bertjax.models.transformer import Transformer
from bertjax.sharding.mesh import make_mesh
from bertjax.tasks.kinds import KINDS, kind_named, make_task
from bertjax.tasks.labelled import LabelledTask, Prediction, Setting, TaskClass
from bertjax.tasks.lm import token_in_cells
from bertjax.tasks.span import with_top_answers
from bertjax.tasks.task import Params
from bertjax.tokenizer.loading import find_tokenizer
from bertjax.tokenizer.tokenizer import Tokenizer

__all__ = [
    "AttentionMaps",
    "Candidate",
    "Generation",
    "Hit",
    "Model",
    "Prediction",
    "Score",
    "load",
]

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")
Inputs = Iterable[Input] | Rows
"""Several texts: a list, a Series, an array, or a table with one in each row."""
Threshold = float | Mapping[str, float] | None
"""One threshold, or one for each of some labels."""
Scored = Input | Pair | Mapping[str, str]
"""A text, or a prompt and its completion as a tuple or a dict."""
TaskInput = str | tuple[str, str] | Mapping[str, object]
Passages = Iterable[str | Hit] | Rows
Columns = str | Sequence[str]
Vectors = NDArray[np.float32]
Combine = Literal["concat", "sum", "mean"]
Level = Literal["text", "word", "token"]
Pooling = Literal["mean", "first", "last"]

_TRANSFORMERS_KEYWORDS = {
    "do_sample": "It samples by default, and temperature=0 is greedy.",
    "max_length": "Give max_new_tokens, which does not count the prompt.",
    "num_beams": "There is no beam search, but temperature=0 is greedy.",
    "num_return_sequences": "Did you mean samples?",
}


def _suggesting_keywords(function: Callable[P, T]) -> Callable[P, T]:
    """Answers an unknown keyword with the one that was probably meant."""
    known = [name for name in inspect.signature(function).parameters if name != "self"]
    special = _TRANSFORMERS_KEYWORDS if "temperature" in known else {}

    @functools.wraps(function)
    def checked(*arguments: P.args, **keywords: P.kwargs) -> T:
        for name in keywords:
            if name not in known:
                advice = special.get(name) or suggestion(name, known)
                raise UserError(f"{function.__name__} has no keyword {name}. {advice}")
        return function(*arguments, **keywords)

    return checked


@_suggesting_keywords
def load(
    model: str | os.PathLike[str],
    *,
    mesh: str = "",
    dtype: UsePrecision = "auto",
    kernels: Kernels = "auto",
    special_tokens: bool | None = None,
    task: TaskClass | None = None,
) -> "Model":
    """Loads a trained model and its tokenizer onto the devices.

    Args:
        model: A run folder (RUN, or RUN@STEP for one step), a Hugging Face folder or a Hub id.
        mesh: The device mesh, such as "data=2,tensor=4". By default, all devices share the rows.
        dtype: "auto" generates in bfloat16 where the device has it, and does all else in float32.
            "int8" rounds the layers' weights and their inputs, at a small loss of quality.
        kernels: "auto" picks the fastest, "reference" is plain JAX, and "fused" is bertjax's own.
        special_tokens: Read spellings such as [SEP] as those tokens. None does as in training.
        task: The class that the model was fine-tuned with, if that was one of your own.
    """
    name = os.fspath(model)
    int8 = from_dict(UseConfig, {"dtype": dtype}).dtype == "int8"
    compute = from_dict(ComputeConfig, {"dtype": "float32" if int8 else dtype, "kernels": kernels})
    if not name:
        raise UserError("No model was named. Give --model, with a folder or a Hub id.")
    keep_freed_memory()
    keep_compiled_programs()
    devices, location = make_mesh(mesh), locate(name)
    folder = location.path if location.is_run else transformer_folder(location.path)
    pretrained = open_pretrained(location._replace(path=folder))
    tokenizer = find_tokenizer(str(folder), TokenizerConfig())
    tokenizer = tokenizer.with_special_tokens(
        convert(bool | None, special_tokens, "special_tokens")
    )
    check_vocabulary(pretrained.model.vocab_size or 0, tokenizer)
    exact = np.dtype(np.float32) if dtype == "auto" else choose_dtype(compute, None)
    params = pretrained.load_all(devices, pretrained.objective(tokenizer, task))
    lay_out(params, devices, int8)
    network = Network(name, pretrained.model, params, tokenizer, devices, exact, kernels, int8)
    source = source_of(name, location, pretrained.step)
    shape = pretrained.model.hidden, pretrained.model.max_positions
    # A logistic head's predictions have been through the sigmoid that its export states.
    is_own_score = location.is_run or (pretrained.spec and pretrained.spec.logistic)
    own = OwnSettings(
        _result_or_error(read_embedder, location.path, *shape),
        _result_or_error(read_generation, folder),
        pretrained.unread_head,
        None if is_own_score else _result_or_error(read_cross_encoder, folder, shape[1]),
    )
    generation_dtype = choose_dtype(compute, devices.devices.flat[0])
    return Model(network, generation_dtype, pretrained.spec, task, own, source)


class OwnSettings(NamedTuple):
    """What a model's folder says about its use. An error waits until that use is asked for."""

    embedder: Embedder | UserError | None = None
    generation: GenerationSettings | UserError = GenerationSettings()
    unread_head: str | None = None
    cross_encoder: CrossEncoder | UserError | None = None


def _result_or_error(read: Callable[..., T], *arguments: Any) -> T | UserError:
    try:
        return read(*arguments)
    except UserError as error:
        return error


class Model:
    """A trained model on its devices. Make one with `bertjax.load`.

    Each method gives one result for one text, and a list for a list, a Series or an array of texts.
    For a DataFrame, an Arrow table or a list of dicts, it gives one result for each row. For an
    iterator it gives an iterator, and works in flat memory. Token ids can stand for a text.
    """

    config: ModelConfig
    """The architecture."""
    tokenizer: Tokenizer
    """The model's own tokenizer."""
    module: Transformer
    """The Flax module. Apply it to `{"params": model.params["encoder"]}`."""
    source: ModelSource | None
    """The `kind` of the model's source, and its `revision`: a Hub commit or a run's step."""

    def __init__(
        self,
        network: Network,
        generation_dtype: Any,
        spec: TaskSpec | None = None,
        own_task: TaskClass | None = None,
        own: OwnSettings | None = None,
        source: ModelSource | None = None,
    ) -> None:
        self._stored: Params | None
        self._own, self.source = own or OwnSettings(), source
        self.config, self.tokenizer = network.config, network.tokenizer
        self.module = Transformer(network.config)
        self._generation_dtype, self._spec, self._own_task = generation_dtype, spec, own_task
        self._use(network)

    def __repr__(self) -> str:
        return f"<bertjax model {self._network.name}>"

    @property
    def params(self) -> Params:
        """The weights, under "encoder" and "heads". Assign a tree of the same shapes to use it.

        In int8 they are the rounded weights, as float32.
        """
        if self._stored is None:
            self._stored = as_stored(self._network.params)
        return self._stored

    @params.setter
    def params(self, params: Params) -> None:
        if jax.tree.map(np.shape, params) != jax.tree.map(np.shape, self.params):
            raise UserError(
                "The new parameters differ from the model's in their names or shapes. Make them "
                "from model.params, as with jax.tree.map."
            )
        placed = jax.device_put(params, jax.tree.map(lambda old: old.sharding, self.params))
        lay_out(placed, self._network.mesh, self._network.int8)
        self._use(dataclasses.replace(self._network, params=placed))

    @overload
    def generate(
        self, prompts: Input, *, max_new_tokens: int | None = None,
        temperature: float | None = None, top_k: int | None = None, top_p: float | None = None,
        repetition_penalty: float | None = None, samples: Literal[1] = 1,
        stop: str | Sequence[str] = (), seed: int = 0, window: bool = False, cache: bool = True,
        batch_size: int | None = None, generation_config: bool = True, template: str | None = None,
    ) -> Generation: ...  # fmt: skip
    @overload
    def generate(
        self, prompts: Iterator[Input], *, max_new_tokens: int | None = None,
        temperature: float | None = None, top_k: int | None = None, top_p: float | None = None,
        repetition_penalty: float | None = None, samples: int = 1,
        stop: str | Sequence[str] = (), seed: int = 0, window: bool = False, cache: bool = True,
        batch_size: int | None = None, generation_config: bool = True, template: str | None = None,
    ) -> Iterator[Generation]: ...  # fmt: skip
    @overload
    def generate(
        self, prompts: Input | Inputs, *, max_new_tokens: int | None = None,
        temperature: float | None = None, top_k: int | None = None, top_p: float | None = None,
        repetition_penalty: float | None = None, samples: int = 1,
        stop: str | Sequence[str] = (), seed: int = 0, window: bool = False, cache: bool = True,
        batch_size: int | None = None, generation_config: bool = True, template: str | None = None,
        text_column: Columns = (),
    ) -> list[Generation]: ...  # fmt: skip
    @_suggesting_keywords
    def generate(
        self,
        prompts: Input | Inputs,
        *,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
        samples: int = 1,
        stop: str | Sequence[str] = (),
        seed: int = 0,
        window: bool = False,
        cache: bool = True,
        batch_size: int | None = None,
        generation_config: bool = True,
        template: str | None = None,
        text_column: Columns = (),
    ) -> Generation | list[Generation] | Iterator[Generation]:
        """Continues each prompt with a GPT. With several samples, even one prompt gives a list.

        The keywords are the fields of `bertjax.config.Sampling`. `text_column` names the column
        of a table. Texts and rows go into any template, and token ids are read as they are.
        """
        sampling = self._sampling(_settings(Sampling, locals()))
        run = functools.partial(generation.generate, self._decoder, sampling=sampling)
        if is_table(prompts):
            reading = Reading(text_column=_columns(prompts, text_column), template=template)
            return list(run(self._table_prompts(cast(Rows, prompts), reading)))

        def run_texts(each: Iterable[Input]) -> Iterator[Generation]:
            return run(self._templated(each, sampling.template))

        return _for_each(prompts, text_column, run_texts, one_each=sampling.samples == 1)

    @_suggesting_keywords
    def stream(
        self,
        prompt: Input,
        *,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
        samples: Literal[1] = 1,
        stop: str | Sequence[str] = (),
        seed: int = 0,
        window: bool = False,
        cache: bool = True,
        batch_size: int | None = None,
        generation_config: bool = True,
        template: str | None = None,
    ) -> Iterator[str]:
        """Yields one continuation in pieces of whole characters, as they are generated.

        The keywords are those of `generate`.
        """
        sampling = self._sampling(_settings(Sampling, locals()))
        [whole] = self._templated([prompt], sampling.template)
        return generation.stream(self._decoder, whole, sampling)

    @overload
    def fill_mask(self, texts: str, *, top_k: int = 5) -> list[list[Candidate]]: ...
    @overload
    def fill_mask(
        self, texts: Iterator[str], *, top_k: int = 5
    ) -> Iterator[list[list[Candidate]]]: ...
    @overload
    def fill_mask(
        self, texts: Inputs, *, top_k: int = 5, text_column: Columns = ()
    ) -> list[list[list[Candidate]]]: ...
    @_suggesting_keywords
    def fill_mask(
        self, texts: str | Inputs, *, top_k: int = 5, text_column: Columns = ()
    ) -> list[list[Candidate]] | list[list[list[Candidate]]] | Iterator[list[list[Candidate]]]:
        """Returns a BERT's `top_k` likeliest tokens for each [MASK] of a text, best first.

        Several masks are predicted at once, each without knowing the others. `text_column` names
        the column of a table.
        """
        reader = self._build(scoring.mask_reader, convert(int, top_k, "top_k"))
        run = functools.partial(scoring.fill_mask, self._network, reader)
        return _for_each(texts, text_column, run)

    @overload
    def score(self, texts: Scored, *, stride: int | None = None, window: bool = False) -> Score: ...
    @overload
    def score(
        self, texts: Iterator[Scored], *, stride: int | None = None, window: bool = False
    ) -> Iterator[Score]: ...
    @overload
    def score(
        self, texts: Iterable[Scored] | Rows, *, stride: int | None = None, window: bool = False,
        text_column: Columns = (),
    ) -> list[Score]: ...  # fmt: skip
    @_suggesting_keywords
    def score(
        self,
        texts: Scored | Iterable[Scored] | Rows,
        *,
        stride: int | None = None,
        window: bool = False,
        text_column: Columns = (),
    ) -> Score | list[Score] | Iterator[Score]:
        """Returns a text's log-probability under a GPT, or its pseudo-log-likelihood under a BERT.

        Of a tuple `(prompt, completion)`, or a dict or a table with those keys, only the completion
        is scored, given the prompt.

        Args:
            stride: Tokens between the starts of a long text's windows. None is half the context.
            window: Let a BERT score a text that is longer than its context. A GPT always does.
            text_column: The column of a table, or those of the prompt and the completion.
        """
        reader = self._build(scoring.score_reader)
        stride, window = convert(int | None, stride, "stride"), convert(bool, window, "window")

        def run(each: Iterable[Scored]) -> Iterator[Score]:
            return scoring.score(self._network, reader, map(_pair_of, each), stride, window)

        if isinstance(texts, Mapping) or (isinstance(texts, tuple) and is_pair(texts)):
            [one] = _for_each([texts], text_column, run, "pair")  # type: ignore[misc]
            return one
        return _for_each(texts, text_column, run, "pair")

    @overload
    def embed(
        self, texts: Input, *, layers: int | Sequence[int] = (), combine: Combine = "concat",
        level: Level = "text", pooling: Pooling | None = None, window: bool = False,
        prompt: str | None = None, prompt_name: str | None = None,
    ) -> Vectors: ...  # fmt: skip
    @overload
    def embed(
        self, texts: Iterator[Input], *, layers: int | Sequence[int] = (),
        combine: Combine = "concat", level: Level = "text", pooling: Pooling | None = None,
        window: bool = False, prompt: str | None = None, prompt_name: str | None = None,
    ) -> Iterator[Vectors]: ...  # fmt: skip
    @overload
    def embed(
        self, texts: Inputs, *, layers: int | Sequence[int] = (), combine: Combine = "concat",
        level: Literal["text"] = "text", pooling: Pooling | None = None, window: bool = False,
        prompt: str | None = None, prompt_name: str | None = None, text_column: Columns = (),
    ) -> Vectors: ...  # fmt: skip
    @overload
    def embed(
        self, texts: Inputs, *, layers: int | Sequence[int] = (), combine: Combine = "concat",
        level: Literal["word", "token"], pooling: Pooling | None = None, window: bool = False,
        prompt: None = None, prompt_name: None = None, text_column: Columns = (),
    ) -> list[Vectors]: ...  # fmt: skip
    @_suggesting_keywords
    def embed(
        self,
        texts: Input | Inputs,
        *,
        layers: int | Sequence[int] = (),
        combine: Combine = "concat",
        level: Level = "text",
        pooling: Pooling | None = None,
        window: bool = False,
        prompt: str | None = None,
        prompt_name: str | None = None,
        text_column: Columns = (),
    ) -> Vectors | list[Vectors] | Iterator[Vectors]:
        """Returns a vector for a text, or a matrix with a row for each of its words or tokens.

        At the level "text", several texts give one matrix. A sentence-transformers model gives that
        library's vectors, unless `layers`, `pooling` or `level` asks for others. The keywords are
        the fields of `bertjax.config.Features`. `text_column` names the column of a table.
        """
        chosen = _settings(Features, locals())
        whole = chosen.level == "text"

        def run(each: Iterable[Input]) -> Iterator[Vectors]:
            return (e.vectors[0] if whole else e.vectors for e in self._embedded(each, chosen))

        result = _for_each(texts, text_column, run)
        if whole and isinstance(result, list):
            return np.array(result, np.float32).reshape(-1, self._width(chosen))
        return result

    @overload
    def rank(
        self, queries: str, passages: Passages, *, top_k: int | None = None,
        query_prompt: str | None = None, passage_prompt: str | None = None, window: bool = False,
        relevant_label: str | None = None, text_column: Columns = (),
    ) -> list[Hit]: ...  # fmt: skip
    @overload
    def rank(
        self, queries: Iterator[str], passages: Passages, *, top_k: int | None = None,
        query_prompt: str | None = None, passage_prompt: str | None = None, window: bool = False,
        relevant_label: str | None = None, text_column: Columns = (),
    ) -> Iterator[list[Hit]]: ...  # fmt: skip
    @overload
    def rank(
        self, queries: Iterable[str] | Rows, passages: Passages | Sequence[Passages], *,
        top_k: int | None = None, query_prompt: str | None = None,
        passage_prompt: str | None = None, window: bool = False, relevant_label: str | None = None,
        text_column: Columns = (),
    ) -> list[list[Hit]]: ...  # fmt: skip
    @_suggesting_keywords
    def rank(
        self,
        queries: str | Iterable[str] | Rows,
        passages: Passages | Sequence[Passages],
        *,
        top_k: int | None = None,
        query_prompt: str | None = None,
        passage_prompt: str | None = None,
        window: bool = False,
        relevant_label: str | None = None,
        text_column: Columns = (),
    ) -> list[Hit] | list[list[Hit]] | Iterator[list[Hit]]:
        """Returns a query's `top_k` best passages, or all of them, by an embedder or cross-encoder.

        The passages are texts, a table whose column `text_column` may name, or earlier hits. With
        several queries they may also be a list of passages for each. The other keywords are the
        fields of `bertjax.config.Ranking`.
        """
        ranker = ranking.ranker_of(self, _settings(Ranking, locals()))
        count, columns = convert(int | None, top_k, "top_k"), _columns(passages, text_column)
        if is_table(queries):
            found = queries_of(as_table(cast(Rows, queries), "the table of queries"))
            queries = [each.text for each in found.entries]
        return _for_each(
            queries, (), lambda each: ranking.rank(ranker, each, passages, count, columns)
        )

    @_suggesting_keywords
    def attention(self, text: Input) -> AttentionMaps:
        """Returns the attention weights of every layer and head, for one text."""
        return attention_maps(self._network, self._build(attention_program), text)

    @overload
    def predict(
        self, inputs: TaskInput, *, length: int | None = None, stride: int | None = None,
        document_context: bool | None = None, answer_length: int | None = None,
        labels: Sequence[str] = (), threshold: Threshold = None, batch_size: int | None = None,
        pack: bool = True, top_k: int | None = None,
    ) -> Prediction: ...  # fmt: skip
    @overload
    def predict(
        self, inputs: Iterator[TaskInput], *, length: int | None = None, stride: int | None = None,
        document_context: bool | None = None, answer_length: int | None = None,
        labels: Sequence[str] = (), threshold: Threshold = None, batch_size: int | None = None,
        pack: bool = True, top_k: int | None = None,
    ) -> Iterator[Prediction]: ...  # fmt: skip
    @overload
    def predict(
        self, inputs: Iterable[TaskInput] | Rows, *, length: int | None = None,
        stride: int | None = None, document_context: bool | None = None,
        answer_length: int | None = None, labels: Sequence[str] = (),
        threshold: Threshold = None, batch_size: int | None = None, pack: bool = True,
        top_k: int | None = None, text_column: Columns = (),
    ) -> list[Prediction]: ...  # fmt: skip
    @_suggesting_keywords
    def predict(
        self,
        inputs: TaskInput | Iterable[TaskInput] | Rows,
        *,
        length: int | None = None,
        stride: int | None = None,
        document_context: bool | None = None,
        answer_length: int | None = None,
        labels: Sequence[str] = (),
        threshold: Threshold = None,
        batch_size: int | None = None,
        pack: bool = True,
        top_k: int | None = None,
        text_column: Columns = (),
    ) -> Prediction | list[Prediction] | Iterator[Prediction]:
        """Returns a fine-tuned model's prediction for each input, as a dict.

        An input is a text, a tuple of two, or a dict with the keys text, pair, question, choices
        or words. A table's columns are found as a file's are, unless `text_column` names them, and
        a row that cannot be read gives `{"error": ...}`. The other keywords are the fields of
        `bertjax.config.Predicting`.
        """
        given = locals() | {"threshold": threshold_values(threshold)}
        task, predictor = self._predicting(_settings(Predicting, given))
        spec, columns = task.setting.spec, _columns(inputs, text_column)
        if is_table(inputs) and (columns or not _has_only_input_keys(inputs)):
            schema, reading = kind_named(spec.kind).schema, Reading(text_column=columns)
            rows = list(table_inputs(cast(Rows, inputs), schema, reading, spec.texts, spec.read_as))
            made = iter(list(predictor.predict(task, (row.item for row in rows if row.item))))
            if problems := [row.problem for row in rows if row.problem]:
                log.warning(bad_rows_listing("The table", problems, len(rows), 3))
            return [{"error": row.problem} if row.problem else next(made) for row in rows]

        def run(each: Iterable[object]) -> Iterator[Prediction]:
            items = (as_item(given, spec, number) for number, given in enumerate(each, 1))
            return predictor.predict(task, items)

        if isinstance(inputs, Iterator):
            return run(inputs)
        if _is_one(inputs) or isinstance(inputs, tuple):
            [prediction] = run([inputs])
            return prediction
        return list(run(_listed(inputs)))

    def _use(self, network: Network) -> None:
        """Drops the compiled programs, which hold the weights of the network before."""
        self._network = network
        self._stored = None
        if self._spec and self._spec.embedder:  # A run's layers are among its parameters.
            embedder = embedder_of(self._spec, network.config, network.params)
            self._own = self._own._replace(embedder=embedder)
        self._predictors: dict[tuple[int | None, bool], Predictor] = {}
        self._build = functools.cache(lambda make, *options: make(network, *options))
        vars(self).pop("_decoder", None)

    def _task_spec(self) -> TaskSpec:
        if self._own.unread_head:
            raise UserError(f"{self._own.unread_head} Train a new head with bertjax finetune.")
        if self._spec is None:
            raise UserError(
                f"{self._network.name} has no task head: no classifier, score or qa_outputs "
                "tensors of a fine-tuned class. Train one with bertjax finetune."
            )
        return self._spec

    def _predicting(self, settings: Predicting) -> tuple[LabelledTask, Predictor]:
        spec = with_settings(self._task_spec(), settings, self.config)
        if not kind_named(spec.kind).has_head:
            raise UserError(f"{self._network.name} is a language model. Use generate or score.")
        task = make_task(Setting(spec, self.config, self.tokenizer), self._own_task)
        if settings.top_k:
            task = with_top_answers(task, settings.top_k)
        if (key := (settings.batch_size, settings.pack)) not in self._predictors:
            self._predictors[key] = Predictor(self._network, task, *key)
        return task, self._predictors[key]

    def _embedded(self, texts: Iterable[Input], chosen: Features) -> Iterator[features.Embedded]:
        reader = self._build(features.feature_reader, chosen.layers, chosen.combine)
        if chosen.level != "text":
            return features.embed(self._network, reader, texts, chosen)
        embedder = self._embedder(chosen)
        named = self._own.embedder if isinstance(self._own.embedder, Embedder) else None
        prompt = text_vectors.chosen_prompt(self._network.name, named, chosen)
        return text_vectors.embed(self._network, reader, texts, chosen, embedder, prompt)

    def _embedder(self, chosen: Features) -> Embedder | None:
        if chosen.plain:
            return None
        if isinstance(found := self._own.embedder, UserError):
            raise UserError(f"{found} For the transformer's own states, give --pooling mean.")
        return found

    def _width(self, chosen: Features) -> int:
        embedder = self._embedder(chosen)
        return embedder.width if embedder else features.state_width(self._network, chosen)

    @functools.cached_property
    def _decoder(self) -> Decoder:
        if self.config.direction != "left":
            kind = "a BERT" if self.config.direction == "both" else "a right-to-left model"
            raise UserError(f"{self._network.name} is {kind}, and only a GPT can continue a text.")
        if "mlm" in self._network.params["heads"]:
            raise UserError(f"{self._network.name} is a BERT decoder, which can only score a text.")
        if isinstance(own := self._own.generation, UserError):
            raise own
        return Decoder(dataclasses.replace(self._network, dtype=self._generation_dtype), own)

    def _sampling(self, given: Sampling) -> Sampling:
        return with_own_settings(given, self._decoder.own, self._network.name)

    @property
    def _read_as(self) -> Reading:
        """How a language model's training file was read. Another task's columns hold no prompts."""
        is_own = self._spec and not kind_named(self._spec.kind).has_head
        return self._spec.read_as if self._spec and is_own else Reading()

    def _templated(self, prompts: Iterable[T], given: str | None) -> Iterator[T | str]:
        """Puts each text in the template that is `given`, or else in the model's own."""
        template, is_logged = template_for(Reading(template=given), self._read_as), False
        for number, prompt in enumerate(prompts, 1):
            if template is None or not isinstance(prompt, str):
                yield prompt
                continue
            if not is_logged:
                report_template(template, 1)
                is_logged = True
            whole = template.fill([prompt])
            if problem := token_in_cells(self.tokenizer, template, whole):
                raise UserError(f"Prompt {number} {problem}")
            yield whole

    def _table_prompts(self, rows: Rows, reading: Reading) -> list[str]:
        table, template = as_table(rows, "the table"), template_for(reading, self._read_as)
        prompts = []
        for row in table_prompts(table, reading, self._read_as) if table.columns else ():
            if row.item is None:
                raise UserError(f"In {row.problem}")
            if problem := token_in_cells(self.tokenizer, template, row.item.texts[0]):
                raise UserError(f"In {row.item.place}, {problem}")
            prompts.append(row.item.texts[0])
        return prompts


def _settings(kind: type[T], arguments: Mapping[str, Any]) -> T:
    """Builds a config from those of a method's arguments that are its fields."""
    return from_dict(kind, {name: arguments[name] for name in vars(kind())})


def _for_each(
    given: Any,
    text_column: Columns,
    run: Callable[[Any], Iterator[T]],
    wanted: Wanted = "text",
    one_each: bool = True,
) -> T | list[T] | Iterator[T]:
    """Runs a method over its inputs, and returns the results in the form that the inputs had."""
    columns = _columns(given, text_column)
    if is_table(given):
        return list(run(table_texts(given, columns, wanted)))
    if isinstance(given, Iterator):
        return run(given)
    each = [given] if _is_one(given) else _listed(given)
    if each and all(isinstance(item, numbers.Integral) for item in each):
        each = [each]  # One text, as token ids.
    elif not isinstance(given, str):
        one_each = False
    results = list(run(each))
    return results[0] if one_each else results


def _pair_of(given: Any) -> Any:
    """Makes a tuple of a dict with a prompt and a completion."""
    has_both = isinstance(given, Mapping) and given.keys() >= {"prompt", "completion"}
    return (given["prompt"], given["completion"]) if has_both else given


def _columns(given: object, text_column: Columns) -> tuple[str, ...]:
    if text_column and not is_table(given):
        raise UserError(
            "text_column is for a DataFrame, an Arrow table or a list of dicts, but the input is "
            f"of type {type(given).__name__}. Leave it out."
        )
    return convert(tuple[str, ...], text_column, "text_column")


def _has_only_input_keys(table: object) -> bool:
    """Whether the table is a list of predict's own dicts, whose keys say what each value is."""
    keys = {"context", *(key for kind in KINDS.values() for key in kind.inputs.keys)}
    return isinstance(table, list) and all(row.keys() <= keys for row in table)


def _is_one(given: object) -> bool:
    return isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable)


def _listed(column: Any) -> list[Any]:
    """An Arrow column would otherwise give Arrow's own scalars."""
    return column.to_pylist() if hasattr(column, "to_pylist") else list(column)
