"""One decode step. Its state lives on the device, so the next step can start before the host has seen this one."""

from collections.abc import Sequence

import torch
from transformers import PreTrainedModel

from r2t_lmeval.digest import seed_from
from r2t_lmeval.engines.forward import forward_with_hidden
from r2t_lmeval.engines.paged.attention import paged_attention
from r2t_lmeval.engines.paged.backends import choose_tokens
from r2t_lmeval.engines.paged.cache import PagedCache, upload
from r2t_lmeval.engines.paged.drafting import HISTORY, Drafter
from r2t_lmeval.engines.protocol import Request
from r2t_lmeval.engines.settings import Sampling

CACHED, STREAM, PROBLEM, RECENT = 0, 1, 2, 3  # Columns of the state. The last recent token is not cached yet.


class Stepper:
    def __init__(
        self, model: PreTrainedModel, cache: PagedCache, slots: int, sampling: Sampling, drafter: Drafter | None
    ) -> None:
        self.model = model
        self.device: torch.device = model.device
        self.slots = slots
        self.padding_slot = slots  # One past the last.
        self._cache = cache
        self._sampling = sampling
        self._drafter = drafter
        self._state = torch.zeros(slots + 1, RECENT + HISTORY, dtype=torch.int64, device=self.device)

    def first_tokens(self, logits: torch.Tensor, requests: Sequence[Request]) -> list[int]:
        streams, positions = upload([(request.seed, len(request.context)) for request in requests], self.device).T
        return choose_tokens(logits, streams, positions, self._sampling).tolist()

    def start(self, slot: int, request: Request, generated: Sequence[int]) -> None:
        """Make `slot` continue after the `generated` tokens, all but the last of which are cached."""
        tokens = [*request.context.tokens, *generated]
        problem, history = seed_from(request.context.prompt_identity), [0] * HISTORY + tokens
        self._state[slot] = upload([len(tokens) - 1, request.seed, problem, *history[-HISTORY:]], self.device)
        if self._drafter:
            problems, counts = upload([[problem], [len(tokens)]], self.device)
            self._drafter.learn(upload([history], self.device), problems, counts)

    def feed(self, slot: int, start: int, tokens: Sequence[int]) -> None:
        """Cache known tokens, for a sequence that was preempted."""
        slots, ids = upload([slot], self.device), upload([tokens], self.device)
        positions = torch.arange(start, start + len(tokens), device=self.device)[None]
        with paged_attention(self.model, self._cache, slots, positions):
            self.model.base_model(input_ids=ids, position_ids=positions, use_cache=False)

    def step(self, slots: torch.Tensor, drafts: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Advance `slots`. Return each one's count of new tokens then the tokens, [B, 1 + T], and hidden states."""
        state = self._state[slots]
        recent, problems = state[:, RECENT:], state[:, PROBLEM]
        ids = recent[:, -1:]
        if self._drafter and drafts:
            ids = torch.cat([ids, self._drafter.propose(recent, problems, drafts)], dim=1)
        positions = state[:, CACHED, None] + torch.arange(ids.shape[1], device=self.device)
        with paged_attention(self.model, self._cache, slots, positions):
            output, hidden = forward_with_hidden(
                self.model, input_ids=ids.reshape(1, -1), position_ids=positions.reshape(1, -1), use_cache=False
            )
        logits = output.logits.reshape(*ids.shape, -1)
        chosen = choose_tokens(logits, state[:, STREAM, None], positions + 1, self._sampling)
        # A draft counts only while it is the very token that plain decoding chose.
        counts = 1 + (ids[:, 1:] == chosen[:, :-1]).cumprod(dim=1).sum(dim=1)
        history = torch.cat([recent, chosen.clamp(min=0)], dim=1)
        if self._drafter:
            self._drafter.learn(history, problems, counts)
        state[:, CACHED] += counts
        state[:, RECENT:] = history.gather(1, counts[:, None] + torch.arange(HISTORY, device=self.device))
        self._state[slots] = state
        self._state[self.padding_slot].zero_()
        return torch.cat([counts[:, None], chosen], dim=1), hidden.reshape(*ids.shape, -1)
