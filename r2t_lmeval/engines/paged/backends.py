"""Which code attends and samples on which device. Triton is imported only for CUDA."""

from typing import Protocol

import torch

from r2t_lmeval.engines import sampling as plain
from r2t_lmeval.engines.paged.cache import PageTable
from r2t_lmeval.engines.paged.torch_attention import TorchAttention
from r2t_lmeval.engines.settings import Sampling


class StepAttention(Protocol):
    """One step's attention for the layers of one window."""

    def store(self, pool: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> None:
        """Write the step's keys and values, [B * T, key heads, head size], to their pages."""

    def attend(self, pool: torch.Tensor, queries: torch.Tensor, scale: float) -> torch.Tensor:
        """`queries` and the result are [B * T, heads, head size]."""


def step_attention(table: PageTable, slots: torch.Tensor, positions: torch.Tensor) -> StepAttention:
    """For a step that continues the sequences in `slots` at `positions`, [B, T]."""
    if not slots.is_cuda:
        return TorchAttention(table, slots, positions)
    from r2t_lmeval.engines.paged.triton_attention import TritonAttention

    return TritonAttention(table, slots, positions)


def choose_tokens(
    logits: torch.Tensor, streams: torch.Tensor, positions: torch.Tensor, sampling: Sampling
) -> torch.Tensor:
    """As in `decode/sampling.py`, but on CUDA it never waits for the device."""
    if not logits.is_cuda or not plain.spans_vocabulary(sampling, logits.shape[-1]):
        return plain.choose_tokens(logits, streams, positions, sampling)
    from r2t_lmeval.engines.paged.triton_sampling import choose_from_vocabulary

    return choose_from_vocabulary(logits, streams, positions, sampling)
