"""A checkpoint's chat format: messages and images in, text and token ids out."""

import datetime
import json
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import jinja2
import torch
import transformers
from PIL.Image import Image
from transformers import PreTrainedConfig, PreTrainedTokenizerBase, ProcessorMixin

from r2t_lmeval.engines.delimiters import THINK_UNASKED, Delimiters, family_of
from r2t_lmeval.errors import R2TError

IMAGE_PLACEHOLDER = "<image>"
SAMPLE_QUESTION = "<question>"
DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")

Messages = Sequence[dict[str, Any]]


class Chat:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        *,
        load_processor: Callable[[], ProcessorMixin | None] | None = None,
        template_args: dict[str, object] | None = None,
        add_bos: bool | None = None,
    ) -> None:
        if hides_its_template(tokenizer):
            raise R2TError(
                "This tokenizer comes from mistral-common, which has no chat template to prime. Load it with "
                "AutoTokenizer.from_pretrained(NAME, mistral_format=False)."
            )
        self.tokenizer = tokenizer
        self._load_processor = load_processor
        self.template_args = template_args or {}
        self.add_bos = add_bos
        self.template = tokenizer.chat_template or getattr(self.processor, "chat_template", None)
        self.family = family_of(str(self.template))

    @cached_property
    def processor(self) -> Any:
        """Loaded only when needed, since text runs do without it and its libraries."""
        return self._load_processor() if self._load_processor else None

    def render(
        self, messages: Messages, *, thinking: bool | None = None, images: int = 0, add_generation_prompt: bool = True
    ) -> str:
        """Apply the template; `thinking=None` leaves the mode to it. A model without one gets the bare text."""
        if not self.template:
            return "\n\n".join(message["content"] for message in messages)
        options = self.template_args | ({} if thinking is None else {"enable_thinking": thinking})
        renderer: Any = self.tokenizer  # Or the processor, whose method is typed otherwise.
        if images or not self.tokenizer.chat_template:
            renderer, messages = self.processor, _with_image_parts(messages, images)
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
        encoded = self.processor(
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
