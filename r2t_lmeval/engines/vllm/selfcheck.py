"""The start-up check: a vector arrives as transformers would take it, and pooling sees every position."""

from dataclasses import replace

import numpy as np
from transformers import PreTrainedTokenizerBase
from vllm.config import VllmConfig

from r2t_lmeval.engines.protocol import Context
from r2t_lmeval.engines.vllm.driver import Driver, Pooling
from r2t_lmeval.engines.vllm.inputs import PLACEHOLDER
from r2t_lmeval.engines.vllm.weights import CheckpointInfo
from r2t_lmeval.errors import R2TError
from r2t_lmeval.method.primer import Primer

TEXT = "The quick brown fox jumps over the lazy dog, and then it sleeps"
TOLERANCE = 0.1  # Rounding may move a state by this share of what another vector does.


def check_engine(
    driver: Driver, config: VllmConfig, weights: CheckpointInfo, tokenizer: PreTrainedTokenizerBase
) -> None:
    """A token's own embedding, injected, must act as the token does, and another's must not."""
    text = tokenizer.encode(TEXT, add_special_tokens=False)
    token = PLACEHOLDER if _reads_token_ids(config) else text[-1]
    # Longer than a page, so that a prefix cache which hid positions would show.
    length = min(config.cache_config.block_size + len(text), config.model_config.max_model_len - 2)
    prompt = tuple(text[index % len(text)] for index in range(length))
    plain = Context(prompt, suffix=(token,))

    def mean_state(context: Context, span: range) -> np.ndarray:
        means: list[np.ndarray] = []
        driver.run([Pooling(context, span, means.append)])  # Alone, since a batch changes the rounding.
        return means[0]

    def state_with_embedding_of(token: int) -> np.ndarray:
        primer = Primer(weights.embed([token]), rows_used=0)
        return mean_state(replace(plain, suffix=(PLACEHOLDER,), primer=primer), last)

    last = range(length, length + 1)
    expected = mean_state(plain, last)
    mean_state(plain, range(length + 1))  # The driver refuses a mean that lacks a position.
    if expected.shape != (weights.width,):
        raise R2TError(
            f"{weights.name} does not give one hidden state of its embeddings' width per token, so Rotate2Think "
            "does not apply to it."
        )
    error = np.linalg.norm(state_with_embedding_of(token) - expected)
    effect = np.linalg.norm(state_with_embedding_of(text[0]) - expected)
    if not error < TOLERANCE * effect:
        raise R2TError(
            f"vLLM does not pass a primer to {weights.name} as transformers does: a token's own embedding moved the "
            f"final hidden state by {error:.3g}, and another's by {effect:.3g}. Use --model hf-r2t."
        )


def _reads_token_ids(config: VllmConfig) -> bool:
    """Whether the token under a vector matters, as it does to Gemma's per-layer inputs."""
    model = config.model_config
    return model.requires_raw_input_tokens or bool(getattr(model.hf_text_config, "hidden_size_per_layer_input", 0))
