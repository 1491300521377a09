"""What the engines that run a transformers model have in common."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import PreTrainedModel

from r2t_lmeval.engines.prefill import PromptReader
from r2t_lmeval.engines.protocol import Context, ModelInfo, ProbeScore
from r2t_lmeval.engines.sequence import Vocabulary

# All but cuDNN, with which a step on an H100 takes up to twice as long, since the shapes keep changing.
ATTENTION_BACKENDS = [
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
    SDPBackend.OVERRIDEABLE,
]


@dataclass(frozen=True)
class LoadedModel:
    model: PreTrainedModel  # In the arithmetic that it is to run in.
    vocabulary: Vocabulary
    description: ModelInfo
    autocast: torch.dtype | None = None


class TransformersEngine:
    """All of `Engine` but `complete`."""

    def __init__(self, loaded: LoadedModel, *, reuses_prefixes: bool) -> None:
        self._loaded = loaded
        self._model = loaded.model
        self._vocabulary = loaded.vocabulary
        self._reader = PromptReader(loaded.model, reuses=reuses_prefixes)

    def held_model(self) -> ModelInfo:
        return self._loaded.description

    def embed_prompts(self, contexts: Sequence[Context]) -> list[np.ndarray]:
        with self._inference():
            return self._reader.embed_prompts(contexts)

    def read(self, contexts: Sequence[Context], continuations: Sequence[Sequence[int]]) -> list[ProbeScore]:
        with self._inference():
            return self._reader.read(contexts, continuations)

    @contextmanager
    def _inference(self) -> Iterator[None]:
        dtype = self._loaded.autocast
        autocast = torch.autocast(self._model.device.type, dtype, enabled=dtype is not None)
        with torch.no_grad(), autocast, sdpa_kernel(ATTENTION_BACKENDS):
            yield
