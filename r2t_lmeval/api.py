"""The Python calls, for people with a loaded transformers model. They leave it and its tokenizer as they were."""

import datetime
import json
import logging
import os
import random
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, TypedDict, Unpack, overload

import numpy as np
import torch
from PIL.Image import Image
from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from r2t_lmeval.digest import digest
from r2t_lmeval.engines.auto import AutoEngine, EngineOptions
from r2t_lmeval.engines.forward import batch_inputs, injected, primer_vectors
from r2t_lmeval.engines.protocol import Completion, Request
from r2t_lmeval.engines.settings import is_greedy, resolve_settings
from r2t_lmeval.errors import R2TError, check_choice, check_count
from r2t_lmeval.method.leave_out import Question
from r2t_lmeval.method.pipeline import Pipeline, lock_for
from r2t_lmeval.method.primer import Method, RotationLike
from r2t_lmeval.method.prompt import Chat, Prompt, RequestBuilder, load_processor, takes_images
from r2t_lmeval.method.rotation import Rotation
from r2t_lmeval.method.spec import MODES, HoldOut, Layout, MethodSpec, Mode, Pairs, Solver
from r2t_lmeval.problems import IMAGE_PLACEHOLDER
from r2t_lmeval.study.options import CUSTOM_TASK, DEFAULT_SEEDS, PROBLEMS_PER_TASK, TRACES, RunOptions, TaskSpec

DEFAULT_BUDGET = 32768
MAX_SAMPLES = 4096
KEPT = "_r2t_lmeval"  # The attribute of a model that holds its pipeline, so that the two are freed together.

PathLike = str | os.PathLike[str]
TokenizerLike = PreTrainedTokenizerBase | ProcessorMixin
PromptLike = str | Sequence[Mapping[str, Any]]  # One user message's text, or a conversation.


class MethodOptions(TypedDict, total=False):
    """The method arguments of `hf-r2t`."""

    enable_thinking: bool
    primer: str
    scale: float
    layout: Layout
    solver: Solver
    pairs: Pairs
    hold_out: HoldOut
    max_pairs: int
    drop_outliers: int
    think_text: str
    answer_text: str
    think_budget: int
    waits: int
    wait_text: str
    think_open: str
    think_close: str
    chat_date: datetime.date | str


class GenerationOptions(TypedDict, total=False):
    """The usual generation arguments. transformers' others are taken too."""

    max_new_tokens: int
    do_sample: bool
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    until: list[str]


class Options(MethodOptions, GenerationOptions, total=False):
    pass


@overload
def generate(
    model: PreTrainedModel,
    tokenizer: TokenizerLike,
    prompts: PromptLike,
    rotation: RotationLike,
    *,
    samples: None = None,
    images: Sequence[Image] = (),
    seed: int | None = None,
    leave_out: str | None = None,
    **options: Unpack[Options],
) -> Completion: ...
@overload
def generate(
    model: PreTrainedModel,
    tokenizer: TokenizerLike,
    prompts: PromptLike,
    rotation: RotationLike,
    *,
    samples: int,
    images: Sequence[Image] = (),
    seed: int | None = None,
    leave_out: str | None = None,
    **options: Unpack[Options],
) -> list[Completion]: ...
@overload
def generate(
    model: PreTrainedModel,
    tokenizer: TokenizerLike,
    prompts: list[str] | list[PromptLike],
    rotation: RotationLike,
    *,
    samples: int | None = None,
    seed: int | None = None,
    leave_out: str | None = None,
    **options: Unpack[Options],
) -> list[Completion]: ...
def generate(
    model: PreTrainedModel,
    tokenizer: TokenizerLike,
    prompts: Any,
    rotation: RotationLike,
    *,
    samples: int | None = None,
    images: Sequence[Image] = (),
    seed: int | None = None,
    leave_out: str | None = None,
    **options: Any,
) -> Completion | list[Completion]:
    """Answer a prompt, or a list of them. A prompt is one user message's text, or a list of chat messages.

    `rotation=None` does not prime. With `samples`, the result lists that many completions of each prompt in turn.
    `seed` is drawn from torch's generator unless given. `leave_out` is the label of a fitted task that the prompts
    come from. Generation options default to the checkpoint's.
    """
    if samples is not None:
        check_count("samples", samples, 1, MAX_SAMPLES)
    conversations = _conversations(prompts, images)
    with _pipeline(model, tokenizer) as pipeline:
        builder, requests = _requests(pipeline, conversations, rotation, samples or 1, seed, leave_out, options)
        finished = pipeline.complete(builder, requests)
    completions = [finished[request] for request in requests]
    return completions[0] if _is_one_prompt(prompts) and samples is None else completions


def embed(
    model: PreTrainedModel,
    tokenizer: TokenizerLike,
    prompts: PromptLike | Sequence[PromptLike],
    *,
    images: Sequence[Image] = (),
    enable_thinking: bool | None = None,
    chat_date: datetime.date | str | None = None,
) -> np.ndarray:
    """e_in (Eq. 1) of each prompt, as [N, D] in float64. The mode is the template's, unless it is given."""
    conversations = _conversations(prompts, images)
    with _pipeline(model, tokenizer) as pipeline:
        builder = pipeline.builder(Method.load(None, enable_thinking=enable_thinking, chat_date=chat_date))
        made = _prompts(pipeline, builder, conversations, "these prompts", 1, {})
        embeddings = pipeline.embed([builder.bare_context(prompt) for prompt in made])
    return np.array(embeddings).reshape(-1, pipeline.model.width)


@contextmanager
def primed(
    model: PreTrainedModel,
    tokenizer: TokenizerLike,
    messages: PromptLike,
    rotation: RotationLike,
    *,
    images: Sequence[Image] = (),
    seed: int | None = None,
    leave_out: str | None = None,
    **options: Unpack[MethodOptions],
) -> Iterator[dict[str, torch.Tensor]]:
    """Give the inputs for `model.generate` or for a loop of your own. The primer is injected only within the block."""
    for name in options:
        check_choice("method argument", name, MethodSpec.model_fields)
    with lock_for(model):
        with _pipeline(model, tokenizer) as pipeline:
            conversations = [_conversation(messages, images)]
            _, (request,) = _requests(pipeline, conversations, rotation, 1, seed, leave_out, dict(options))
        context, rules = request.context, request.rules
        if rules.pause_after or rules.pause_at_closer:
            raise R2TError(
                "think_budget, waits, and answer_text after a trace add text while the model writes, and `primed` only "
                "gives the inputs. Use `generate`."
            )
        with injected(model, len(context.prompt) + context.primer_index, primer_vectors(model, [context])):
            yield batch_inputs(model, [context], [context.tokens])


def fit(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    problems: PathLike | Iterable[PathLike] | Iterable[Mapping[str, object]],
    *,
    mode: Mode = "reasoning",
    traces: str = "correct",
    problems_per_task: int = PROBLEMS_PER_TASK,
    seed: int = DEFAULT_SEEDS[2],
    think_open: str | None = None,
    think_close: str | None = None,
    **options: Unpack[GenerationOptions],
) -> Rotation:
    """Let the model think through some problems, and fit a rotation on its traces, as `r2t fit` does.

    `problems` is a list of dicts with a `problem` and an `answer`, a file of problems, or a list of such files.
    """
    # These load lm-eval, which takes seconds and which the other calls do without.
    from r2t_lmeval.harness.model import R2TLM
    from r2t_lmeval.study.tasks import collect_traces, fit_rotation, load_all

    check_choice("mode", mode, MODES)
    check_choice("traces", traces, TRACES)
    check_count("problems_per_task", problems_per_task, 1)
    run_options = RunOptions(gen_kwargs=dict(options), seed=(seed,) * len(DEFAULT_SEEDS))
    delimiters = {"think_open": think_open, "think_close": think_close}
    with lock_for(model), _own_random_state(), _evaluating(model), _as_files(problems) as files:
        tasks = load_all([TaskSpec(CUSTOM_TASK, file) for file in files], run_options, groups=False)
        with _without_loading_advice():
            # A copy, since lm-eval gives the tokenizer a pad token.
            loaded = R2TLM(model, tokenizer=deepcopy(tokenizer), rotation=None, enable_thinking=True, **delimiters)
        if mode == "base" and loaded.builder.chat.always_thinks(loaded.builder.delimiters):
            raise R2TError(
                f"{model.name_or_path} cannot turn thinking off, so it has no Base mode. For a pair of checkpoints, "
                "use `r2t fit --mode base --model BASE --reasoning-model THINKING`."
            )
        kept = collect_traces(loaded, tasks, problems_per_task, traces)
        loaded.configure(Method.load(None, enable_thinking=mode == "reasoning", **delimiters))
        return fit_rotation(loaded, kept)


class _Conversation(NamedTuple):
    messages: list[dict[str, Any]]  # Their content is text, with a placeholder where each image goes.
    images: list[Image]


@dataclass(frozen=True)
class _Kept:
    """A model's pipeline, which holds its packed weights and the result of its self-check between calls."""

    tokenizer: TokenizerLike
    pipeline: Pipeline

    def __reduce__(self) -> tuple[type[tuple[()]], tuple[()]]:
        """A copy or a pickle of the model gets none of it."""
        return tuple, ()


@contextmanager
def _pipeline(model: PreTrainedModel, tokenizer: TokenizerLike) -> Iterator[Pipeline]:
    with lock_for(model), _evaluating(model):
        kept = vars(model).get(KEPT)
        context_length = getattr(model.config.get_text_config(), "max_position_embeddings", DEFAULT_BUDGET)
        if kept and kept.tokenizer is tokenizer and kept.pipeline.context_length == context_length:
            kept.pipeline.refresh()
        else:
            if isinstance(tokenizer, ProcessorMixin):
                chat = Chat(vars(tokenizer)["tokenizer"], processor=lambda: tokenizer)
            else:
                chat = Chat(tokenizer, processor=cache(partial(load_processor, str(model.name_or_path), model.config)))
            pipeline = Pipeline(AutoEngine(model, chat.tokenizer, EngineOptions()), chat, context_length)
            pipeline.quiet = True
            kept = vars(model)[KEPT] = _Kept(tokenizer, pipeline)
        yield kept.pipeline


def _requests(
    pipeline: Pipeline,
    conversations: Sequence[_Conversation],
    rotation: RotationLike,
    samples: int,
    seed: int | None,
    leave_out: str | None,
    options: dict[str, object],
) -> tuple[RequestBuilder, list[Request]]:
    method = Method.load(rotation, **{name: options.pop(name) for name in MethodSpec.model_fields if name in options})
    builder = pipeline.builder(method)
    prompts = _prompts(pipeline, builder, conversations, _benchmark_of(leave_out, method.rotation), samples, options)
    seed = int(torch.randint(1 << 62, ())) if seed is None else seed
    return builder, [request for group in pipeline.requests(builder, prompts, seed) for request in group]


def _prompts(
    pipeline: Pipeline,
    builder: RequestBuilder,
    conversations: Sequence[_Conversation],
    benchmark: str,
    samples: int,
    options: dict[str, object],
) -> list[Prompt]:
    model = pipeline.model.model
    if model.generation_config.do_sample:
        options.setdefault("do_sample", True)
    settings = resolve_settings(options, model.generation_config, DEFAULT_BUDGET)
    if samples > 1 and (settings.sampling.greedy or is_greedy(options)):
        raise R2TError(f"Greedy decoding would give {samples} copies of one answer. Give a temperature above 0.")
    if any(each.images for each in conversations) and not takes_images(model.config):
        raise R2TError(f"{model.name_or_path} cannot be given images. Choose a vision model, or drop them.")
    if any(each.messages[0]["role"] == "system" for each in conversations):
        builder.chat.check_keeps_system_message()

    made: Counter[str] = Counter()  # A prompt that is given twice gets other samples the second time.
    prompts = []
    for messages, images in conversations:
        text = builder.chat.render(messages, thinking=builder.thinking, images=len(images))
        question = Question.of(benchmark, messages[-1]["content"].replace(IMAGE_PLACEHOLDER, ""))
        key = digest(text, [(image.size, image.convert("RGB").tobytes()) for image in images])
        prompts.append(Prompt(text, question, settings, range(made[key], made[key] + samples), images))
        made[key] += samples
    return prompts


def _benchmark_of(label: str | None, rotation: Rotation | None) -> str:
    if label is None or rotation is None:
        return "these prompts"
    sources = rotation.provenance.sources if rotation.provenance else []
    benchmarks = {source.label: source.benchmark for source in sources}
    check_choice("leave_out", label, benchmarks)
    return benchmarks[label]


def _conversations(prompts: Any, images: Sequence[Image]) -> list[_Conversation]:
    if _is_one_prompt(prompts):
        return [_conversation(prompts, images)]
    if images:
        raise R2TError("`images` goes with one prompt. For several, put each image in its own prompt's messages.")
    return [_conversation(prompt, ()) for prompt in prompts]


def _conversation(prompt: PromptLike, images: Sequence[Image]) -> _Conversation:
    given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(given, Sequence) or not given or not all(map(_is_message, given)):
        raise R2TError(
            "A prompt must be the text of one user message, or a list of messages that each have a `role` and a "
            "`content`. The chat template is applied for you."
        )
    if given[-1]["role"] == "assistant":
        raise R2TError("The last message is the assistant's, which leaves nothing to answer. Use answer_text.")
    found = list(images)
    messages = [{**message, "content": _as_text(message["content"], found)} for message in given]
    if not all(isinstance(image, Image) for image in found):
        raise R2TError("Each image must be a PIL image. Open files with PIL.Image.open.")
    return _Conversation(messages, found)


def _is_one_prompt(prompts: object) -> bool:
    return isinstance(prompts, str) or (
        isinstance(prompts, Sequence) and any(isinstance(each, Mapping) for each in prompts)
    )


def _is_message(message: object) -> bool:
    return isinstance(message, Mapping) and "role" in message and isinstance(message.get("content"), str | list)


def _as_text(content: str | list[Mapping[str, Any]], images: list[Any]) -> str:
    """Join a message's parts, and add the images among them to `images`."""
    if isinstance(content, str):
        return content
    texts = []
    for part in content:
        if part.get("type") == "text":
            texts.append(part["text"])
        elif part.get("type") == "image":
            texts.append(IMAGE_PLACEHOLDER)
            if part.keys() != {"type"}:  # A bare part stands for one of those in `images=`.
                images.append(part.get("image"))
        else:
            raise R2TError(f"A message has a part of type {part.get('type')!r}. Only `text` and `image` are taken.")
    return "".join(texts)


@contextmanager
def _evaluating(model: PreTrainedModel) -> Iterator[None]:
    """Turn dropout off, and leave a model that is being trained as it was."""
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True


@contextmanager
def _as_files(problems: PathLike | Iterable[object]) -> Iterator[list[str]]:
    """Dicts go through a file too, so that they are read and checked by the same rules."""
    entries: list[object] = [problems] if isinstance(problems, str | os.PathLike) else list(problems)
    paths = [os.fspath(entry) for entry in entries if isinstance(entry, str | os.PathLike)]
    rows = [dict(entry) for entry in entries if isinstance(entry, Mapping)]
    if paths and len(paths) == len(entries):
        yield paths
        return
    if not rows or len(rows) < len(entries):
        raise R2TError("`problems` must be a list of dicts with a `problem` and an `answer`, or one or more files.")
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "problems.jsonl"
        file.write_text("".join(json.dumps(row, default=str) + "\n" for row in rows))
        yield [str(file)]


@contextmanager
def _without_loading_advice() -> Iterator[None]:
    """lm-eval warns of a `pretrained` that is a model and not a name, which is no argument of the caller's."""
    logger = logging.getLogger("lm_eval.models.huggingface")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextmanager
def _own_random_state() -> Iterator[None]:
    """Loading a task seeds the global generators, as lm-eval does. The caller's must not notice."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
