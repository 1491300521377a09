"""A context as vLLM takes it: tokens, images and the primer's vectors."""

from collections.abc import Iterable, Sequence

import torch
from vllm.inputs import EngineInput, MultiModalInput
from vllm.multimodal.inputs import MultiModalFieldElem, MultiModalKwargsItem, MultiModalSharedField, PlaceholderRange
from vllm.platforms import current_platform
from vllm.renderers import BaseRenderer

from r2t_lmeval.engines.protocol import Context
from r2t_lmeval.errors import R2TError

VECTORS = "prompt_embeds"  # The modality that vLLM splices in without an encoder.
PLACEHOLDER = 0  # The token that vLLM puts under a vector.


class InputBuilder:
    def __init__(self, renderer: BaseRenderer) -> None:
        self._renderer = renderer
        self._config = renderer.model_config
        self._checked: set[str] = set()

    def check(self, contexts: Iterable[Context]) -> None:
        """Refuse now what `build` would refuse in the midst of a job."""
        for context in contexts:
            if context.primer:
                self._vectors(context)
            if context.load_images and context.prompt_identity not in self._checked:
                self._prompt_with_images(context)

    def build(self, context: Context, continuation: Sequence[int] = ()) -> EngineInput:
        tokens = [*context.tokens, *continuation]
        start = len(context.prompt) + context.primer_index
        if context.load_images:  # A prompt with `prompt_embeds` would lose its images without a word.
            built = self._prompt_with_images(context)
            built["prompt_token_ids"] = tokens
            if context.primer:
                _add_vectors(built, start, self._vectors(context), context.primer.identity)
            return built
        prompt: dict[str, object] = {"prompt_token_ids": tokens}
        if context.primer:
            vectors = self._vectors(context)
            rows = vectors.new_zeros(len(tokens), vectors.shape[1])
            rows[start : start + len(vectors)] = vectors
            is_token = [True] * len(tokens)
            is_token[start : start + len(vectors)] = [False] * len(vectors)
            prompt |= {"prompt_embeds": rows, "prompt_is_token_ids": is_token}
        return self._renderer.render_cmpl([prompt])[0]

    def _vectors(self, context: Context) -> torch.Tensor:
        assert context.primer is not None
        vectors = torch.tensor(context.primer.vectors).to(self._config.dtype)
        if not vectors.isfinite().all():
            raise R2TError(f"The primer is too large for {self._config.dtype}. Use dtype=bfloat16, or a smaller scale.")
        return vectors

    def _prompt_with_images(self, context: Context) -> MultiModalInput:
        if self._config.is_mm_prefix_lm and current_platform.is_cpu():
            raise R2TError(
                f"{self._config.model} attends both ways within an image, and vLLM does not do that on a CPU. "
                "Use a GPU, or --model hf-r2t."
            )
        images = [image.convert("RGB") for image in context.images]
        prompt = {"prompt_token_ids": list(context.unexpanded_prompt), "multi_modal_data": {"image": images}}
        try:
            # The cache would take what is only checked for sent.
            (built,) = self._renderer.render_cmpl([prompt], skip_mm_cache=True)
        except Exception as error:  # Each family's processor has errors of its own.
            raise R2TError(
                f"vLLM refuses a prompt with {len(images)} image(s): {error} Check limit_mm_per_prompt, or use "
                "--model hf-r2t."
            ) from error
        if tuple(built["prompt_token_ids"]) != context.prompt:
            raise R2TError(
                f"vLLM turns a prompt with images into other tokens than the checkpoint's processor does "
                f"({len(built['prompt_token_ids'])} against {len(context.prompt)}). Drop mm_processor_kwargs, or use "
                "--model hf-r2t."
            )
        self._checked.add(context.prompt_identity)
        return built


def _add_vectors(built: MultiModalInput, start: int, vectors: torch.Tensor, identity: str) -> None:
    """As vLLM does for a chat message that has both images and embeddings."""
    built["prompt_token_ids"][start : start + len(vectors)] = [PLACEHOLDER] * len(vectors)
    item = MultiModalKwargsItem({"embedding": MultiModalFieldElem(vectors, MultiModalSharedField(batch_size=1))})
    built["mm_kwargs"][VECTORS] = [item]
    built["mm_hashes"] = {**built["mm_hashes"], VECTORS: [identity]}
    built["mm_placeholders"] = {**built["mm_placeholders"], VECTORS: [PlaceholderRange(start, len(vectors))]}
