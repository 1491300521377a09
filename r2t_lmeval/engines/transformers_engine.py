"""What the engines that run a transformers model have in common."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import PreTrainedModel

from r2t_lmeval.engines.forward import ModelOutput, read_rows
from r2t_lmeval.engines.prefill import PromptReader
from r2t_lmeval.engines.protocol import Context, Listener, ProbeScore
from r2t_lmeval.engines.sequence import Vocabulary

# All but cuDNN, with which a step on an H100 takes up to twice as long, since the shapes keep changing.
ATTENTION_BACKENDS = [
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
    SDPBackend.OVERRIDEABLE,
]
NORM_LAYER, SINK_LAYER = 2, 3


@dataclass(frozen=True)
class LoadedModel:
    model: PreTrainedModel  # In the arithmetic that it is to run in.
    vocabulary: Vocabulary
    autocast: torch.dtype | None = None


class TransformersEngine:
    """Reads contexts, for their hidden states or for the probe."""

    def __init__(self, loaded: LoadedModel, *, reuses_prefixes: bool) -> None:
        self._loaded = loaded
        self._model = loaded.model
        self._vocabulary = loaded.vocabulary
        self._reader = PromptReader(loaded.model, reuses=reuses_prefixes)

    def embed(self, contexts: Sequence[Context], spans: Sequence[range], listener: Listener) -> list[np.ndarray]:
        with self._inference():
            return self._reader.embed(contexts, spans, listener)

    def score(
        self, contexts: Sequence[Context], continuations: Sequence[Sequence[int]], listener: Listener
    ) -> list[ProbeScore]:
        extended = [context.followed_by(tokens) for context, tokens in zip(contexts, continuations, strict=True)]
        counts = {each.identity: len(tokens) for each, tokens in zip(extended, continuations, strict=True)}
        scores = {}
        with self._inference():
            sinks = {token: self._sink_state(token) for token in {context.prompt[0] for context in contexts}}
            self._reader.expect(extended)
            for batch in self._reader.batches(extended):
                longest = max(counts[context.identity] for context in batch)
                output, _, _ = self._reader.read(batch, logits=longest + 1, all_layers=True)
                for row, context in enumerate(batch):
                    sink = sinks[context.prompt[0]]
                    scores[context.identity] = _score(context, counts[context.identity], output, row, sink)
                    listener.read(len(context))
        return [scores[context.identity] for context in extended]

    def _sink_state(self, token: int) -> torch.Tensor:
        """The state of a context's first token, which nothing after it changes."""
        output, _ = read_rows(self._model, [Context((token,))], [[token]], all_layers=True)
        return _after_layer(SINK_LAYER, output)[0, 0]

    @contextmanager
    def _inference(self) -> Iterator[None]:
        dtype = self._loaded.autocast
        autocast = torch.autocast(self._model.device.type, dtype, enabled=dtype is not None)
        with torch.no_grad(), autocast, sdpa_kernel(ATTENTION_BACKENDS):
            yield


def _score(context: Context, count: int, output: ModelOutput, row: int, sink_state: torch.Tensor) -> ProbeScore:
    """Of one row of `output`, whose last `count` tokens are the continuation."""
    log_probs = output.logits[row, -count - 1 : -1].float().log_softmax(dim=-1)
    nll = torch.nn.functional.nll_loss(log_probs, torch.tensor(context.tokens[-count:], device=log_probs.device))
    norms = _after_layer(NORM_LAYER, output)[row].norm(dim=-1)
    score = ProbeScore(float(nll), log_probs.half().cpu().numpy(), token_norm=float(norms[-count:].median()))
    if not context.primer:
        return score
    start = context.primer_index - len(context.suffix)
    injected = slice(start, start + len(context.primer.vectors))
    cosines = torch.cosine_similarity(_after_layer(SINK_LAYER, output)[row, injected], sink_state, dim=-1)
    return replace(score, norm=float(norms[injected].max()), sink=float(cosines.max()))


def _after_layer(layer: int, output: ModelOutput) -> torch.Tensor:
    """The residual stream there, or as near as the model's depth allows. The last one is normalised."""
    return output.hidden_states[min(layer, len(output.hidden_states) - 2)].float()
