"""Turns prompts into requests: prompt + opener + vectors + closer, each with its budget and random stream."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
from PIL.Image import Image
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from r2t_lmeval.digest import digest, seed_from
from r2t_lmeval.engines.delimiters import Delimiters
from r2t_lmeval.engines.identity import Weights
from r2t_lmeval.engines.protocol import Block, Context, Request, StopRules
from r2t_lmeval.engines.settings import Settings
from r2t_lmeval.errors import R2TError
from r2t_lmeval.method.chat import Chat
from r2t_lmeval.method.leave_out import Question
from r2t_lmeval.method.method import Method
from r2t_lmeval.method.primer import Primer, Priming

logger = logging.getLogger(__name__)

EmbedPrompts = Callable[[Sequence[Context]], Sequence[np.ndarray]]
ROOMY_CHARACTERS_PER_TOKEN = 8  # Twice what prose takes.


@dataclass(frozen=True)
class Prompt:
    text: str  # With the chat template applied.
    question: Question
    settings: Settings
    samples: Sequence[int] = (0,)  # Their numbers.
    images: Sequence[Image] = ()
    prefilled: bool = False  # The assistant's turn is already begun.


@dataclass(frozen=True)
class RequestBuilder:
    method: Method  # With the mode and the delimiters settled.
    chat: Chat
    priming: Priming | None
    context_length: int

    @classmethod
    def create(
        cls,
        method: Method,
        weights: Weights,
        tokenizer: PreTrainedTokenizerBase,
        context_length: int,
        template_args: dict[str, object] | None = None,
        *,
        load_processor: Callable[[], ProcessorMixin | None] | None = None,
        add_bos: bool | None = None,
    ) -> Self:
        """Settle the mode and the delimiters: what was asked for, else the rotation's, else the template's."""
        spec, rotation = method.spec, method.rotation
        if rotation:
            weights.check_fits(rotation)
        template_args = (template_args or {}) | method.template_args(tokenizer.chat_template)
        chat = Chat(tokenizer, template_args=template_args, load_processor=load_processor, add_bos=add_bos)
        fitted = rotation.provenance if rotation else None
        usual = Delimiters(fitted.think_open, fitted.think_close) if fitted else chat.family
        delimiters = usual.overridden(spec.think_open, spec.think_close)
        thinking = chat.thinks_by_default(delimiters) if spec.enable_thinking is None else spec.enable_thinking
        if not thinking and chat.always_thinks(delimiters):
            logger.warning("This model cannot turn thinking off, so the run is in Reasoning mode, and says so.")
            thinking = True
        settled = {"enable_thinking": thinking, "think_open": delimiters.opener, "think_close": delimiters.closer}
        spec = spec.model_copy(update=settled)
        priming = Priming(spec, rotation, function=method.function, mix_tokens=weights.mix_tokens) if rotation else None
        return cls(replace(method, spec=spec), chat, priming, context_length)

    @property
    def thinking(self) -> bool:
        return bool(self.method.spec.enable_thinking)

    @cached_property
    def delimiters(self) -> Delimiters:
        return Delimiters(str(self.method.spec.think_open), str(self.method.spec.think_close))

    def unprimed(self) -> Self:
        return replace(self, priming=None)

    def with_empty_block(self) -> Self:
        """The same delimiters, with no vector between them."""
        assert self.priming is not None
        return replace(
            self, priming=Priming(self.priming.spec.model_copy(update={"primer": "empty"}), self.priming.rotation)
        )

    def compose(self, prompts: Sequence[Prompt], embed_prompts: EmbedPrompts, seed: int) -> list[list[Request]]:
        """Make each prompt's requests, one per sample. Every prompt is checked before the model reads any."""
        bare = [self.bare_context(prompt) for prompt in prompts]
        primers: Sequence[Primer | None] = [None] * len(prompts)
        if self.priming and self.priming.has_vectors:
            pairs = zip(prompts, embed_prompts(bare), strict=True)
            primers = [self.priming.primer_for(prompt.question, embedding, seed) for prompt, embedding in pairs]
        return [self._requests(*each, seed) for each in zip(prompts, bare, primers, strict=True)]

    def bare_context(self, prompt: Prompt) -> Context:
        """What e_in is pooled over: the prompt without any think block."""
        benchmark = prompt.question.benchmark
        if prompt.prefilled and self.priming:
            raise R2TError(
                f"{benchmark} begins the assistant's answer (gen_prefix), which leaves no place for the primer. "
                "Use a variant of the task without gen_prefix."
            )
        text = self._without_block(prompt)
        self._refuse_far_too_long(text, benchmark)
        if prompt.images:
            load_images = partial(self.chat.encode_with_images, text, prompt.images)
            tensors = load_images()
            pixels = digest([(name, value.numpy().tobytes()) for name, value in sorted(tensors.items())])
            context = Context(
                tuple(tensors["input_ids"][0].tolist()),
                load_images=load_images,
                image_digest=pixels,
                images=prompt.images,
                unexpanded_prompt=tuple(self.chat.encode_prompt(text)),
            )
        else:
            context = Context(tuple(self.chat.encode_prompt(text)))
        if not context.prompt:
            raise R2TError(f"A prompt of {benchmark} is empty. Give the model some text to continue.")
        self._room_after(len(context), benchmark)
        return context

    def _requests(self, prompt: Prompt, bare: Context, primer: Primer | None, seed: int) -> list[Request]:
        settings = prompt.settings
        context, block = self._with_primer(bare, primer) if self.priming else self._with_template_block(bare, prompt)
        rules = StopRules(
            budget=min(settings.total_budget, self._room_after(len(context), prompt.question.benchmark)),
            end_tokens=tuple(sorted({*settings.end_tokens, self.chat.tokenizer.eos_token_id} - {None})),
            stop_strings=settings.stop_strings,
            delimiters=self.delimiters,
            thinking=self.thinking and not prompt.prefilled,
            block=block,
            answer_budget=settings.budget if settings.trace_budget else None,
            trace_budget=settings.trace_budget,
        )
        sampling = settings.sampling
        streams = [0 if sampling.greedy else seed_from(seed, context.prompt_identity, n) for n in prompt.samples]
        return [Request(context, rules, sampling, stream, settings.extras) for stream in streams]

    def _with_primer(self, bare: Context, primer: Primer | None) -> tuple[Context, Block]:
        layout = self.method.spec.layout
        opener = self.chat.encode_part(self.delimiters.opener)
        placeholders = [self.chat.tokenizer.pad_token_id or 0] * (len(primer.vectors) if primer else 0)
        closer = self.chat.encode_part(self.delimiters.closer) if layout == "closed" else []
        return replace(bare, suffix=(*opener, *placeholders, *closer), primer=primer, primer_index=len(opener)), layout

    def _with_template_block(self, bare: Context, prompt: Prompt) -> tuple[Context, Block]:
        """Put back what the template appended, tokenised with the prompt as stock `hf` does, where that splits."""
        block_text = prompt.text.removeprefix(self._without_block(prompt))
        if not block_text:
            return bare, "none"
        whole = tuple(self.chat.encode_prompt(prompt.text))
        splits = whole[: len(bare)] == bare.prompt
        suffix = whole[len(bare) :] if splits else tuple(self.chat.encode_part(block_text))
        return replace(bare, suffix=suffix), "open" if self.delimiters.ends_open(block_text) else "none"

    def _without_block(self, prompt: Prompt) -> str:
        return self.delimiters.without_block(prompt.text) if self.chat.template else prompt.text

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
