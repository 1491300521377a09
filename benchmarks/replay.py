"""Traces standing in for the sampled tokens, while the model and the sampler do all their work."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, cycle, islice
from unittest import mock

import torch

from r2t_lmeval.engines.paged import stepper
from r2t_lmeval.engines.protocol import Request
from r2t_lmeval.engines.settings import Sampling

OVERRUN = 64


@contextmanager
def replayed(
    requests: Sequence[Request], problems: list[list[list[int]]], offset: int, device: torch.device
) -> Iterator[None]:
    """`offset` moves the traces' ids clear of the benchmark tokenizer's end token and delimiters.

    A trace too short for its request is followed by those of other problems, never by itself or a sibling.
    """
    requests = sorted(requests, key=lambda request: request.seed)
    rows = []
    for index, request in enumerate(requests):
        others = islice(cycle(problems), index, index + len(problems))
        text = chain.from_iterable(traces[index // len(problems) % len(traces)] for traces in others)
        tokens = [token + offset for token in islice(text, request.rules.budget + OVERRUN)]
        if len(tokens) < request.rules.budget:
            raise SystemExit("The traces are too short for this workload.")
        rows.append(torch.tensor([*request.context.tokens, *tokens, *[offset] * OVERRUN]))
    script = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(device)
    known_seeds = torch.tensor([request.seed for request in requests], device=device)
    choose = stepper.choose_tokens

    def choose_then_replace(
        logits: torch.Tensor, seeds: torch.Tensor, positions: torch.Tensor, sampling: Sampling
    ) -> torch.Tensor:
        sampled = choose(logits, seeds, positions, sampling)
        is_known, row = (seeds[..., None] == known_seeds).max(dim=-1)  # The engine's trial run is not.
        return torch.where(is_known, script[row, positions.clamp(max=script.shape[1] - 1)], sampled)

    with mock.patch.object(stepper, "choose_tokens", choose_then_replace):
        yield
