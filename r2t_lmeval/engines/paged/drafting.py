"""Guessing the next tokens from what a problem's samples have already written.

All of it is tensor operations on one fixed-size hash table, so it runs on the device, inside the step's CUDA graph.
A collision or a lost write costs a wrong guess and nothing else.
"""

import torch

from r2t_lmeval.engines.sampling import GOLDEN_RATIO, scramble

ORDERS = (6, 4, 3, 2, 1)  # Lengths of the suffixes that are looked up.
HISTORY = max(ORDERS)
MAX_ENTRIES = 1 << 23  # 64 MB.
# An entry is a tag that tells suffixes apart, then a token's lead over its rivals, then that token.
TOKEN_BITS, VOTE_BITS = 20, 4
TAG_SHIFT = TOKEN_BITS + VOTE_BITS


class Drafter:
    def __init__(self, tokens: int, device: torch.device) -> None:
        """`tokens` is how many may be learnt; past the table's size, new suffixes replace old ones."""
        self._size = min(1 << (4 * len(ORDERS) * tokens).bit_length(), MAX_ENTRIES)
        self._entries = torch.zeros(self._size + 1, dtype=torch.int64, device=device)  # The last is scratch.
        factors = scramble(torch.arange(1, len(ORDERS) * HISTORY + 1)).view(len(ORDERS), HISTORY) | 1
        in_suffix = torch.arange(HISTORY, 0, -1) <= torch.tensor(ORDERS)[:, None]
        self._factors = (factors * in_suffix).to(device)

    def propose(self, recent: torch.Tensor, problems: torch.Tensor, count: int) -> torch.Tensor:
        """Guess `count` tokens, [B, count], to follow `recent`, [B, HISTORY]."""
        for _ in range(count):
            _, _, votes, tokens = self._look_up(recent[:, -HISTORY:], problems)
            longest = votes.sign().argmax(dim=-1, keepdim=True)  # The first that is known.
            recent = torch.cat([recent, tokens.gather(-1, longest)], dim=1)
        return recent[:, HISTORY:]

    def learn(self, history: torch.Tensor, problems: torch.Tensor, counts: torch.Tensor) -> None:
        """Learn the `counts` tokens that follow the first HISTORY of each row of `history`."""
        windows = history.unfold(1, HISTORY + 1, 1)  # [B, T, HISTORY + 1]
        places, tags, votes, leaders = self._look_up(windows[..., :-1], problems[:, None])
        seen = windows[..., -1:]
        # A streaming majority vote: the leader loses a vote to each rival, and its place with its last vote.
        agrees = leaders == seen
        tokens = torch.where(agrees | (votes > 1), leaders, seen)
        votes = torch.where(agrees, votes + 1, votes - 1).clamp(1, (1 << VOTE_BITS) - 1)
        is_real = torch.arange(windows.shape[1], device=history.device) < counts[:, None]
        places = torch.where(is_real[..., None], places, self._size)
        entries = (tags << TAG_SHIFT) | (votes << TOKEN_BITS) | tokens
        # Of two writes to one place the larger stays. A GPU would keep either, and runs would not repeat.
        self._entries.scatter_reduce_(0, places.flatten(), entries.flatten(), "amax", include_self=False)

    def _look_up(self, suffixes: torch.Tensor, problems: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Return each order's place, tag, votes (0 if unknown) and token: [..., orders] each."""
        hashes = ((suffixes[..., None, :] + 1) * self._factors).sum(dim=-1) + problems[..., None]
        hashes = (hashes ^ (hashes >> 32)) * GOLDEN_RATIO
        places, tags = (hashes >> 40) & (self._size - 1), hashes & 0xFFFFFFFF
        entries = self._entries[places]
        votes = ((entries >> TOKEN_BITS) & ((1 << VOTE_BITS) - 1)) * (entries >> TAG_SHIFT == tags)
        return places, tags, votes, entries & ((1 << TOKEN_BITS) - 1)
