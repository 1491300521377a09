"""From messages to requests: the chat template, then opener + vectors + closer, with a budget and a seed."""

import datetime
import json
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import jinja2
import numpy as np
import torch
import transformers
from PIL.Image import Image
from transformers import PreTrainedConfig, PreTrainedTokenizerBase, ProcessorMixin

from r2t_lmeval.digest import digest, seed_from
from r2t_lmeval.engines.delimiters import THINK_UNASKED, Delimiters, family_of
from r2t_lmeval.engines.identity import ModelInfo
from r2t_lmeval.engines.protocol import Block, Completion, Context, Request, StopRules
from r2t_lmeval.engines.settings import Settings
from r2t_lmeval.errors import R2TError
from r2t_lmeval.method.leave_out import Question
from r2t_lmeval.method.primer import Method, Priming, TokenMixer
from r2t_lmeval.method.spec import MethodSpec, Mode
from r2t_lmeval.problems import IMAGE_PLACEHOLDER

logger = logging.getLogger(__name__)

SAMPLE_QUESTION, SAMPLE_INSTRUCTION = "<question>", "<instruction>"
VECTOR_MARK = "<r2t:vector>"
ROOMY_CHARACTERS_PER_TOKEN = 8  # Twice what prose takes.
DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")

Messages = Sequence[dict[str, Any]]


@dataclass(frozen=True)
class Chat:
    """A checkpoint's chat format: messages and images in, text and token ids out."""

    tokenizer: PreTrainedTokenizerBase
    template_args: Mapping[str, object] = field(default_factory=dict)
    # Called only when needed, since text runs do without a processor and its libraries.
    processor: Callable[[], Any] = lambda: None
    add_bos: bool | None = None

    def __post_init__(self) -> None:
        if hides_its_template(self.tokenizer):
            raise R2TError(
                "This tokenizer comes from mistral-common, which has no chat template to prime. Load it with "
                "AutoTokenizer.from_pretrained(NAME, mistral_format=False)."
            )

    @cached_property
    def template(self) -> object:
        return self.tokenizer.chat_template or getattr(self.processor(), "chat_template", None)

    @property
    def family(self) -> Delimiters:
        return family_of(str(self.template))

    def render(
        self, messages: Messages, *, thinking: bool | None = None, images: int = 0, add_generation_prompt: bool = True
    ) -> str:
        """Apply the template; `thinking=None` leaves the mode to it. A model without one gets the bare text."""
        if not self.template:
            return "\n\n".join(message["content"] for message in messages)
        options = dict(self.template_args) | ({} if thinking is None else {"enable_thinking": thinking})
        renderer: Any = self.tokenizer  # Or the processor, whose method is typed otherwise.
        if images or not self.tokenizer.chat_template:
            renderer, messages = self.processor(), _with_image_parts(messages, images)
        try:
            return renderer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=not add_generation_prompt,
                **options,
            )
        except jinja2.TemplateError as error:
            raise R2TError(
                f"The model's chat template refused the conversation: {error}. If it has no system role, "
                "drop the system instruction."
            ) from error

    def check_keeps_system_message(self) -> None:
        """Refuse a template that would drop a system message without a word."""
        messages = [{"role": "system", "content": SAMPLE_INSTRUCTION}, {"role": "user", "content": SAMPLE_QUESTION}]
        if SAMPLE_INSTRUCTION not in self.render(messages):
            raise R2TError(
                "This model's chat template drops system messages, so the model would never read the system "
                "instruction. Drop it, or put its text in the problems."
            )

    def thinks_by_default(self, delimiters: Delimiters) -> bool:
        default = self._sample_prompts[None]
        # Phi-4-reasoning ignores the flag and appends nothing, but its forced system prompt names the delimiters.
        instructed = delimiters.open_marker in delimiters.without_block(default)
        if delimiters.ends_open(default) or default != self._sample_prompts[False] or instructed:
            return True
        if delimiters.without_block(default) != default:  # The template closes the block itself.
            return False
        # Nemotron-Super's template has the switch, and sets it itself.
        overrules_switch = "enable_thinking" in str(self.template) and default == self._sample_prompts[True]
        return overrules_switch or self.family in THINK_UNASKED

    def always_thinks(self, delimiters: Delimiters) -> bool:
        return self.thinks_by_default(delimiters) and self._sample_prompts[None] == self._sample_prompts[False]

    def can_think(self, delimiters: Delimiters) -> bool:
        return self.thinks_by_default(delimiters) or self._sample_prompts[True] != self._sample_prompts[False]

    def is_rendered(self, text: str) -> bool:
        """Whether `text` already ends as the template ends its prompts."""
        endings = [prompt.rpartition(SAMPLE_QUESTION)[2] for prompt in self._sample_prompts.values()]
        return any(ending.strip() and text.endswith(ending) for ending in endings)

    def encode_prompt(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=self._wants_special_tokens(text))

    def encode_part(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def encode_with_images(self, text: str, images: Sequence[Image]) -> dict[str, torch.Tensor]:
        """Return the processor's tensors for one prompt, `input_ids` among them."""
        processor = self.processor()
        encoded = processor(
            text=[text],
            images=[[image.convert("RGB") for image in images]],
            add_special_tokens=self._wants_special_tokens(text),
            return_tensors="pt",
        )
        return {name: value for name, value in encoded.items() if name != "attention_mask"}

    def _wants_special_tokens(self, text: str) -> bool:
        """As stock `hf` decides it: never a second BOS."""
        has_bos = self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token)
        return not has_bos and self.add_bos is not False

    @cached_property
    def _sample_prompts(self) -> dict[bool | None, str]:
        question = [{"role": "user", "content": SAMPLE_QUESTION}]
        return {thinking: self.render(question, thinking=thinking) for thinking in (None, True, False)}


def takes_images(config: PreTrainedConfig) -> bool:
    has_vision = getattr(config, "vision_config", None) is not None
    return has_vision and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def hides_its_template(tokenizer: PreTrainedTokenizerBase) -> bool:
    """With mistral-common installed, transformers loads Mistral's tokenizers through it, without their template."""
    return type(tokenizer).__name__ == "MistralCommonBackend"


def load_tokenizer(name: str, **options: Any) -> PreTrainedTokenizerBase:
    """Never through mistral-common, which would hide the chat template."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
        if not hides_its_template(tokenizer):
            return tokenizer
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, mistral_format=False, **options)
    except (OSError, ValueError) as error:
        raise R2TError(f"Cannot load the tokenizer of {name}: {error}") from error
    if not tokenizer.chat_template:
        raise R2TError(
            f"{name} has its chat format only in mistral-common, which cannot be primed. Give tokenizer=NAME, "
            "naming a copy of its tokenizer that has a chat template."
        )
    return tokenizer


def load_processor(name: str, config: PreTrainedConfig, **options: Any) -> ProcessorMixin | None:
    """None for a model that takes no images."""
    try:
        return transformers.AutoProcessor.from_pretrained(name, **options) if takes_images(config) else None
    except (OSError, ValueError, ImportError) as error:
        raise R2TError(f"Cannot load the image processor of {name}: {error}") from error


def tells_the_date(template: object) -> bool:
    return isinstance(template, str) and bool(DATE_CALL.search(template))


def with_date(template: str, date: datetime.date) -> str:
    """Return the template with `date` written in wherever it asks for today's."""
    return DATE_CALL.sub(lambda call: json.dumps(date.strftime(call[2])), template)


def _with_image_parts(messages: Messages, images: int) -> Messages:
    """Put the images at their placeholders, or ahead of the last message if the task wrote none."""
    placeholders = sum(message["content"].count(IMAGE_PLACEHOLDER) for message in messages)
    if images and placeholders not in (0, images):
        raise R2TError(
            f"A prompt has {placeholders} {IMAGE_PLACEHOLDER} placeholders but {images} images. "
            "Give each image one placeholder; few-shot examples cannot have images."
        )
    converted = []
    for message in messages:
        first, *rest = message["content"].split(IMAGE_PLACEHOLDER) if images else [message["content"]]
        parts = [{"type": "text", "text": first}]
        for text in rest:
            parts += [{"type": "image"}, {"type": "text", "text": text}]
        converted.append({**message, "content": [part for part in parts if part.get("text") != ""]})
    if not placeholders:
        converted[-1]["content"][:0] = [{"type": "image"}] * images
    return converted


@dataclass(frozen=True)
class Prompt:
    text: str  # With the chat template applied, as the baseline reads it.
    question: Question
    settings: Settings
    samples: Sequence[int] = (0,)  # Their numbers.
    images: Sequence[Image] = ()
    # If a task begins the assistant's answer: the text that the template gives without that, and the beginning.
    prefill: tuple[str, str] | None = None


class RequestBuilder:
    """Makes the requests of one method on one model."""

    def __init__(
        self, method: Method, model: ModelInfo, chat: Chat, context_length: int, mix_tokens: TokenMixer | None = None
    ) -> None:
        """Settle the mode and the delimiters: what was asked for, else the rotation's, else the template's."""
        spec, rotation = method.spec, method.rotation
        if rotation:
            rotation.check_model(model)
        template_args = dict(chat.template_args)  # Log-likelihood requests get these too.
        if spec.enable_thinking is not None:
            template_args["enable_thinking"] = spec.enable_thinking
        if spec.chat_date and tells_the_date(chat.tokenizer.chat_template):
            template_args["chat_template"] = with_date(str(chat.tokenizer.chat_template), spec.chat_date)
        self.chat = chat = replace(chat, template_args=template_args)

        fitted = rotation.provenance if rotation else None
        usual = Delimiters(fitted.think_open, fitted.think_close) if fitted else chat.family
        self.delimiters = delimiters = usual.overridden(spec.think_open, spec.think_close)
        self.thinking = chat.thinks_by_default(delimiters) if spec.enable_thinking is None else spec.enable_thinking
        if not self.thinking and chat.always_thinks(delimiters):
            logger.warning("This model cannot turn thinking off, so the run is in Reasoning mode, and says so.")
            self.thinking = True

        settled = {"enable_thinking": self.thinking, "think_open": delimiters.opener, "think_close": delimiters.closer}
        self.method = method.but(**settled)
        self.priming = Priming(self.method, mix_tokens)
        self.context_length = context_length

    @property
    def spec(self) -> MethodSpec:
        return self.method.spec

    @property
    def mode(self) -> Mode:
        return "reasoning" if self.thinking else "base"

    def but(self, **arguments: object) -> Self:
        """The same with other values of the treatment."""
        changed = copy(self)
        changed.method = self.method.but(**arguments)
        changed.priming = self.priming.for_spec(changed.spec)
        return changed

    def unprimed(self) -> Self:
        return self.but(**MethodSpec().model_dump(include=set(MethodSpec.treatment_fields())))

    def bare_context(self, prompt: Prompt) -> Context:
        """What e_in is pooled over: the prompt without any think block."""
        benchmark = prompt.question.benchmark
        text = self._without_block(prompt.prefill[0] if prompt.prefill and self.spec.has_block else prompt.text)
        self._refuse_far_too_long(text, benchmark)
        context = Context(tuple(self.chat.encode_prompt(text)))
        if prompt.images:
            load_images = partial(self.chat.encode_with_images, text, prompt.images)
            tensors = load_images()
            context = Context(
                tuple(tensors["input_ids"][0].tolist()),
                load_images=load_images,
                image_digest=digest([(name, value.numpy().tobytes()) for name, value in sorted(tensors.items())]),
                images=prompt.images,
                unexpanded_prompt=context.prompt,
            )
        if not context.prompt:
            raise R2TError(f"A prompt of {benchmark} is empty. Give the model some text to continue.")
        self._room_after(len(context), benchmark)
        return context

    def requests(self, prompt: Prompt, bare: Context, e_in: np.ndarray | None, seed: int) -> list[Request]:
        """One request for each of the prompt's samples. Only a primer's vectors need `e_in`."""
        spec, settings = self.spec, prompt.settings
        if spec.has_block:
            context, block = self._with_our_block(bare, prompt, e_in, seed)
        else:
            context, block = self._with_template_block(bare, prompt)

        # The answer's first words go in now, unless a trace is to come before them.
        trace_follows = block == "open" or (self.thinking and block == "none" and not prompt.prefill)
        answer_start = "" if trace_follows else spec.answer_text or ""
        if answer_start:
            context = context.followed_by(self.chat.encode_part(answer_start))
        has_begun = bool(answer_start or prompt.prefill)
        rules = StopRules(
            budget=min(settings.total_budget, self._room_after(len(context), prompt.question.benchmark)),
            end_tokens=tuple(sorted({*settings.end_tokens, self.chat.tokenizer.eos_token_id} - {None})),
            stop_strings=settings.stop_strings,
            delimiters=self.delimiters,
            thinking=self.thinking and not has_begun,
            block="none" if has_begun else block,
            answer_budget=settings.budget if settings.trace_budget else None,
            trace_budget=settings.trace_budget,
            answer_start=answer_start,
            pause_after=spec.think_budget,
            pause_at_closer=bool(spec.waits or (spec.answer_text and trace_follows)),
        )
        sampling = settings.sampling
        seeds = [0 if sampling.greedy else seed_from(seed, context.prompt_identity, n) for n in prompt.samples]
        return [Request(context, rules, sampling, each, settings.extras) for each in seeds]

    def resumed(self, request: Request, paused: Completion, waits_left: int) -> Request:
        """Budget forcing (s1, arXiv 2501.19393): the request that goes on from a trace that was paused."""
        spec, encode = self.spec, self.chat.encode_part
        delimiters = paused.other_delimiters or self.delimiters
        answer_text = "" if request.rules.answer_start else spec.answer_text or ""
        if paused.closer_index is not None and waits_left > 0:
            # The token in which the closer begins may hold the end of the trace too.
            last = str(self.chat.tokenizer.decode(paused.tokens[paused.closer_index :], skip_special_tokens=False))
            kept = last.partition(delimiters.close_marker)[0]
            written = [*paused.tokens[: paused.closer_index], *encode(kept), *encode(spec.wait_text)]
            rules = replace(request.rules, pause_at_closer=bool(waits_left > 1 or answer_text))
        else:
            closer = delimiters.closer if paused.closer_index is None else ""
            written = [*paused.tokens, *encode(closer), *encode(answer_text)]
            # The trace is over, so its own budget must not cut the closer.
            rules = replace(request.rules, pause_after=None, pause_at_closer=False, trace_budget=None)
        return replace(request, rules=rules, written=tuple(written))

    def shown(self, context: Context) -> str:
        """The context as text, with a mark for each vector."""
        decode = partial(self.chat.tokenizer.decode, skip_special_tokens=False)
        start, count = context.primer_index, len(context.primer.vectors) if context.primer else 0
        head = decode([*(context.unexpanded_prompt or context.prompt), *context.suffix[:start]])
        return f"{head}{VECTOR_MARK * count}{decode(list(context.suffix[start + count :]))}"

    def _with_our_block(
        self, bare: Context, prompt: Prompt, e_in: np.ndarray | None, seed: int
    ) -> tuple[Context, Block]:
        spec, encode = self.spec, self.chat.encode_part
        if prompt.prefill and spec.layout == "open":
            raise open_prefill_refusal(prompt.question.benchmark)
        primer, filling = None, encode(spec.think_text or "")
        if spec.has_vectors:
            assert e_in is not None
            primer = self.priming.primer_for(prompt.question, e_in, seed)
            filling = [self.chat.tokenizer.pad_token_id or 0] * len(primer.vectors)
        opener = encode(self.delimiters.opener)
        closer = encode(self.delimiters.closer) if spec.layout == "closed" else []
        prefill = encode(prompt.prefill[1]) if prompt.prefill else []
        suffix = (*opener, *filling, *closer, *prefill)
        return replace(bare, suffix=suffix, primer=primer, primer_index=len(opener)), spec.layout

    def _with_template_block(self, bare: Context, prompt: Prompt) -> tuple[Context, Block]:
        """Put back what the template appended, tokenised with the prompt as stock `hf` does, where that splits."""
        block_text = prompt.text.removeprefix(self._without_block(prompt.text))
        if not block_text:
            return bare, "none"
        whole = tuple(self.chat.encode_prompt(prompt.text))
        splits = whole[: len(bare)] == bare.prompt
        suffix = whole[len(bare) :] if splits else tuple(self.chat.encode_part(block_text))
        return replace(bare, suffix=suffix), "open" if self.delimiters.ends_open(block_text) else "none"

    def _without_block(self, text: str) -> str:
        return self.delimiters.without_block(text) if self.chat.template else text

    def _refuse_far_too_long(self, text: str, benchmark: str) -> None:
        """Tokenise ever longer beginnings, since megabytes take seconds and gigabytes."""
        characters = ROOMY_CHARACTERS_PER_TOKEN * self.context_length
        while characters < len(text):
            # A cut can change the last few tokens, but not as many as a tenth.
            self._room_after(len(self.chat.encode_part(text[:characters])) * 9 // 10, benchmark, "over ")
            characters *= 2

    def _room_after(self, length: int, benchmark: str, qualifier: str = "") -> int:
        if length >= self.context_length:
            raise R2TError(
                f"A prompt of {benchmark} has {qualifier}{length} tokens, and the model's context holds "
                f"{self.context_length}. Prompts are never cut: shorten it, use fewer few-shot examples, or raise "
                "max_length."
            )
        return self.context_length - length


def open_prefill_refusal(task: str) -> R2TError:
    return R2TError(
        f"{task} begins the assistant's answer (gen_prefix), which layout=open would put inside the trace. "
        "Use layout=closed, or a variant of the task without gen_prefix."
    )
