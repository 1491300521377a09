"""Priming and generating without lm-eval."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Unpack, overload

import torch
from PIL.Image import Image
from transformers import AutoProcessor, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from r2t_lmeval.api.inputs import ChatInput, MethodOptions, Options, PromptLike, evaluating, is_one_prompt
from r2t_lmeval.engines.auto import AutoEngine, EngineOptions
from r2t_lmeval.engines.forward import batch_inputs, injected, primer_vectors
from r2t_lmeval.engines.protocol import Completion, Request, complete_all
from r2t_lmeval.engines.settings import is_greedy, resolve_settings
from r2t_lmeval.errors import R2TError, check_choice, check_count
from r2t_lmeval.method.chat import takes_images
from r2t_lmeval.method.leave_out import Question
from r2t_lmeval.method.method import Method, RotationLike
from r2t_lmeval.method.prompt import Prompt, RequestBuilder
from r2t_lmeval.method.rotation import Rotation
from r2t_lmeval.method.spec import MethodSpec

DEFAULT_BUDGET = 32768
MAX_SAMPLES = 4096

TokenizerLike = PreTrainedTokenizerBase | ProcessorMixin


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
    is_single = is_one_prompt(prompts)
    if images and not is_single:
        raise R2TError("`images` goes with one prompt. For several, put each image in its own prompt's messages.")
    if samples is not None:
        check_count("samples", samples, 1, MAX_SAMPLES)
    chat_inputs = [ChatInput.of(prompt, images) for prompt in ([prompts] if is_single else prompts)]
    with evaluating(model):
        engine, requests = _compose(model, tokenizer, chat_inputs, rotation, samples or 1, seed, leave_out, options)
        completions = complete_all(engine, requests)
    return completions[0] if is_single and samples is None else completions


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
    chat_inputs = [ChatInput.of(messages, images)]
    with evaluating(model):
        _, (request,) = _compose(model, tokenizer, chat_inputs, rotation, 1, seed, leave_out, dict(options))
    context = request.context
    with injected(model, len(context.prompt) + context.primer_index, primer_vectors(model, [context])):
        yield batch_inputs(model, [context], [context.tokens])


def _compose(
    model: PreTrainedModel,
    tokenizer: TokenizerLike,
    chat_inputs: Sequence[ChatInput],
    rotation: RotationLike,
    samples: int,
    seed: int | None,
    leave_out: str | None,
    options: dict[str, object],
) -> tuple[AutoEngine, list[Request]]:
    method = Method.load(rotation, **{name: options.pop(name) for name in MethodSpec.model_fields if name in options})
    benchmark = _benchmark_of(leave_out, method.rotation)
    if model.generation_config.do_sample:
        options.setdefault("do_sample", True)
    settings = resolve_settings(options, model.generation_config, DEFAULT_BUDGET)
    if samples > 1 and (settings.sampling.greedy or is_greedy(options)):
        raise R2TError(f"Greedy decoding would give {samples} copies of one answer. Give a temperature above 0.")
    if any(chat_input.images for chat_input in chat_inputs) and not takes_images(model.config):
        raise R2TError(f"{model.name_or_path} cannot be given images. Choose a vision model, or drop them.")

    def load_processor() -> ProcessorMixin | None:
        if isinstance(tokenizer, ProcessorMixin):
            return tokenizer
        return AutoProcessor.from_pretrained(model.name_or_path) if takes_images(model.config) else None

    text_tokenizer = vars(tokenizer)["tokenizer"] if isinstance(tokenizer, ProcessorMixin) else tokenizer
    engine = AutoEngine(model, text_tokenizer, EngineOptions())
    context_length = getattr(model.config.get_text_config(), "max_position_embeddings", DEFAULT_BUDGET)
    weights = engine.held_model().weights
    composer = RequestBuilder.create(method, weights, text_tokenizer, context_length, load_processor=load_processor)

    made: Counter[str] = Counter()  # A prompt that is given twice gets other samples the second time.
    prompts = []
    for chat_input in chat_inputs:
        text = composer.chat.render(chat_input.messages, thinking=composer.thinking, images=len(chat_input.images))
        numbers = range(made[text], made[text] + samples)
        made[text] += samples
        prompts.append(Prompt(text, Question(benchmark, chat_input.question), settings, numbers, chat_input.images))
    if composer.priming:
        composer.priming.prepare([prompt.question for prompt in prompts])
    seed = int(torch.randint(1 << 62, ())) if seed is None else seed
    return engine, [request for group in composer.compose(prompts, engine.embed_prompts, seed) for request in group]


def _benchmark_of(label: str | None, rotation: Rotation | None) -> str:
    if label is None or rotation is None:
        return "these prompts"
    sources = rotation.provenance.sources if rotation.provenance else []
    benchmarks = {source.label: source.benchmark for source in sources}
    check_choice("leave_out", label, benchmarks)
    return benchmarks[label]
