"""The ways we reach into a model, each undone on leaving its block."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, cast

import numpy as np
import torch
from transformers import BatchFeature, Cache, PreTrainedModel

from r2t_lmeval.engines.protocol import Context
from r2t_lmeval.errors import R2TError


class ModelOutput(Protocol):
    logits: torch.Tensor
    hidden_states: tuple[torch.Tensor, ...]  # Of every layer, if they were asked for.


@contextmanager
def injected(model: PreTrainedModel, position: int | list[int], vectors: torch.Tensor | None) -> Iterator[None]:
    """Overwrite the embeddings from `position`, or each row's, with `vectors`, [B, k, D], in every pass long enough.

    By position, since image slots share the placeholder's id. Never rescaled: the embedding's output already is.
    """
    if vectors is None:
        yield
        return
    starts, count = position if isinstance(position, list) else [position], vectors.shape[1]
    fired = False

    def overwrite(_module: torch.nn.Module, _inputs: object, embeddings: torch.Tensor) -> torch.Tensor:
        nonlocal fired
        if embeddings.ndim == 3 and embeddings.shape[1] >= max(starts) + count:
            # A lone context may fill several rows, as in beam search.
            for row in range(len(embeddings)):
                start = starts[row % len(starts)]
                embeddings[row, start : start + count] = vectors[row % len(vectors)].to(embeddings)
            fired = True
        return embeddings

    with model.get_input_embeddings().register_forward_hook(overwrite):
        yield
    if not fired:
        raise R2TError(
            f"The primer was not injected: {type(model).__name__} did not pass the whole prompt through its input "
            "embeddings. Drop any generation argument that splits the prefill; otherwise this model cannot be primed."
        )


@contextmanager
def attention_implementation(model: PreTrainedModel, name: str) -> Iterator[None]:
    """Switch the language model's attention, and not that of its vision tower."""
    config = model.get_decoder().config
    usual, config._attn_implementation = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation = usual


def forward_with_hidden(model: PreTrainedModel, **inputs: Any) -> tuple[ModelOutput, torch.Tensor]:
    """Run the model. Return its output and its final, post-norm hidden states, keeping no other layer's."""
    captured = []
    with model.get_decoder().register_forward_hook(lambda _module, _inputs, output: captured.append(output[0])):
        output = model(**inputs)
    expected = (*inputs["input_ids"].shape, model.get_input_embeddings().embedding_dim)
    if [tuple(hidden.shape) for hidden in captured] != [expected]:
        raise R2TError(
            f"{type(model).__name__} does not give one hidden state of its embeddings' width per token, "
            "so Rotate2Think does not apply to it. Use a decoder-only model."
        )
    return output, captured[0]


def can_read_in_chunks(model: PreTrainedModel) -> bool:
    return cast(Any, model)._supports_default_dynamic_cache()


def can_share_batch(first: Context, second: Context) -> bool:
    alike = first.suffix == second.suffix and (first.primer is None) == (second.primer is None)
    return alike and not first.load_images and not second.load_images


def batch_inputs(
    model: PreTrainedModel, contexts: Sequence[Context], rows: Sequence[Sequence[int]]
) -> dict[str, torch.Tensor]:
    """Left-pad `rows`, which begin with their contexts' prompts. A context with images comes alone."""
    inputs = _padded(rows)
    width = inputs["input_ids"].shape[1]
    context = contexts[0]
    if context.load_images:
        for name, value in context.load_images().items():
            per_token = value.shape == (1, len(context.prompt))
            inputs.setdefault(name, torch.nn.functional.pad(value, (0, width - value.shape[1])) if per_token else value)
    return BatchFeature(inputs).to(model.device, model.dtype).data


def read_rows(
    model: PreTrainedModel,
    contexts: Sequence[Context],
    rows: Sequence[Sequence[int]],
    cache: Cache | None = None,
    *,
    logits: int = 1,
    all_layers: bool = False,
) -> tuple[ModelOutput, torch.Tensor]:
    """Read the columns of `rows` that `cache` lacks.

    Return the output, with the `logits` last positions' logits at its end, and those columns' final hidden states.
    """
    cached = 0 if cache is None else cache.get_seq_length()
    inputs = BatchFeature(_padded(rows)).to(model.device).data if cached else batch_inputs(model, contexts, rows)
    inputs["input_ids"] = inputs["input_ids"][:, cached:]
    if len(rows) > 1 or cached:
        inputs["position_ids"] = (inputs["attention_mask"].cumsum(dim=1) - 1).clamp(min=0)[:, cached:]
    if cast(Any, model)._supports_logits_to_keep():
        # As a plain number, this would let Gemma-4 skip the other positions' last layers.
        width = inputs["input_ids"].shape[1]
        inputs["logits_to_keep"] = torch.arange(width - logits, width, device=model.device)
    caching = {"use_cache": False} if cache is None else {"use_cache": True, "cache": cache}
    return forward_with_hidden(model, **inputs, **caching, output_hidden_states=all_layers)


def primer_vectors(model: PreTrainedModel, contexts: Sequence[Context]) -> torch.Tensor | None:
    """The vectors of contexts that share a batch, [B, k, D], on the host. None if they are unprimed."""
    primers = [context.primer.vectors for context in contexts if context.primer]
    if not primers:
        return None
    vectors = torch.from_numpy(np.stack(primers)).to(model.dtype)
    if not vectors.isfinite().all():
        raise R2TError(f"The primer overflows {model.dtype}. Load the model with dtype=bfloat16 or dtype=float32.")
    return vectors


def _padded(rows: Sequence[Sequence[int]]) -> dict[str, torch.Tensor]:
    width = max(map(len, rows))
    # Padding repeats a row's first token, so that a repetition penalty sees the same tokens in any batch.
    return {
        "input_ids": torch.tensor([[row[0]] * (width - len(row)) + list(row) for row in rows]),
        "attention_mask": torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows]),
    }
