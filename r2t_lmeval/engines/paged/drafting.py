"""Guessing the next tokens from a problem's prompt and what its samples have written, and deciding when that pays.

Guessing is tensor operations on one fixed-size hash table, so it runs on the device, inside the step's CUDA graph. A
collision or a lost write costs a wrong guess and nothing else. Costs are estimated and never timed, so that a run's
batch shapes, and with them its rounding, are repeatable.
"""

from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from r2t_lmeval.engines.cpu import Float32Linear, PackingLinear
from r2t_lmeval.engines.devices import has_tensor_cores
from r2t_lmeval.engines.sampling import GOLDEN_RATIO, scramble

ORDERS = (6, 4, 3, 2, 1)  # Lengths of the suffixes that are looked up.
HISTORY = max(ORDERS)
MAX_ENTRIES = 1 << 23  # 64 MB.
# An entry is a tag that tells suffixes apart, then a token's lead over its rivals, then that token.
TOKEN_BITS, VOTE_BITS = 20, 4
TAG_SHIFT = TOKEN_BITS + VOTE_BITS
# How often a guess is right in real traces, for each order, with a lead of 0, 1, 2 and more votes.
CHANCES = ((0, 0.6, 0.8, 0.9), (0, 0.5, 0.75, 0.85), (0, 0.4, 0.6, 0.7), (0, 0.3, 0.5, 0.6), (0, 0.16, 0.35, 0.5))

DRAFT_TOKENS = 3
RETRY_EVERY = 64  # Steps, while drafting is off on a GPU.
MARGIN = 1.1
RARE_CHANCE = 0.6  # Too few guesses are surer than this to repay looking for them.
# Costs, in units of reading the weights once. A GPU's are from Qwen3-4B's step times on an H100, and a CPU's from
# products on AMD EPYCs.
GPU_OVERHEAD = 0.7
CPU_LAYER_OVERHEAD = 6e6  # Launching a layer's operations takes as long as reading this many weights.
TENSOR_CORE_ROW_COST, GPU_ROW_COST = 0.004, 0.03
CPU_ROW_COSTS: dict[type, float] = {PackingLinear: 0.06, Float32Linear: 0.2}
PLAIN_ROW_COST = 0.5


class Drafter:
    def __init__(self, tokens: int, device: torch.device) -> None:
        """`tokens` is how many may be learnt; past the table's size, new suffixes replace old ones."""
        self._size = min(1 << (4 * len(ORDERS) * tokens).bit_length(), MAX_ENTRIES)
        self._entries = torch.zeros(self._size + 1, dtype=torch.int64, device=device)  # The last is scratch.
        factors = scramble(torch.arange(1, len(ORDERS) * HISTORY + 1)).view(len(ORDERS), HISTORY) | 1
        in_suffix = torch.arange(HISTORY, 0, -1) <= torch.tensor(ORDERS)[:, None]
        self._factors = (factors * in_suffix).to(device)
        self._chances = torch.tensor(CHANCES).to(device)

    def propose(self, recent: torch.Tensor, problems: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Guess `count` tokens to follow `recent`, [B, HISTORY]. Return them and each one's chance, [B, count]."""
        chances = []
        for _ in range(count):
            _, _, votes, tokens = self._look_up(recent[:, -HISTORY:], problems)
            longest = votes.sign().argmax(dim=-1, keepdim=True)  # The first that is known.
            recent = torch.cat([recent, tokens.gather(-1, longest)], dim=1)
            chances.append(self._chances[longest, votes.gather(-1, longest).clamp(max=len(CHANCES[0]) - 1)])
        return recent[:, HISTORY:], torch.cat(chances, dim=1).cumprod(dim=1)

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


@dataclass(frozen=True)
class Drafts:
    """What a step guesses for each sequence."""

    count: int = 0
    least_chance: float = 0.0  # A less likely guess is dropped. A CUDA graph's shapes are fixed, so only a CPU can.


class DraftPolicy:
    """Drafts whatever is likely enough to repay its row in the step's products."""

    def __init__(self, model: PreTrainedModel, count: int | None) -> None:
        """A `count` is drafted whether it pays or not."""
        self.counts = [0, DRAFT_TOKENS] if count is None else [count]  # That a step may have.
        self._on_gpu = model.device.type == "cuda"
        layers = [module for module in model.modules() if hasattr(module, "in_features")]
        weights = sum(layer.in_features * layer.out_features for layer in layers)  # type: ignore[operator,misc]
        self._weight_bytes = weights * model.dtype.itemsize
        if self._on_gpu:
            self._overhead = GPU_OVERHEAD
            self._row_cost = TENSOR_CORE_ROW_COST if has_tensor_cores(model) else GPU_ROW_COST
        else:
            self._overhead = CPU_LAYER_OVERHEAD * len(model.get_decoder().layers) / weights
            self._row_cost = min(CPU_ROW_COSTS.get(type(layer), PLAIN_ROW_COST) for layer in layers)
        self._tokens_per_step = 1.5  # What real traces give, until this run shows otherwise.
        self._idle_steps = 0

    def choose(self, sequences: int, cache_bytes: int) -> Drafts:
        """For a step of `sequences` that reads `cache_bytes`."""
        if len(self.counts) == 1:
            return Drafts(self.counts[0])
        rows = self._row_cost * sequences
        reading = 1 + self._overhead + cache_bytes / self._weight_bytes
        if not self._on_gpu:
            # A guess costs one row, and if it is right it saves one sequence's share of a whole step.
            least_chance = rows / (reading + rows)
            return Drafts(DRAFT_TOKENS, least_chance) if least_chance < RARE_CHANCE else Drafts()
        self._idle_steps += 1
        if self._tokens_per_step < MARGIN * (1 + DRAFT_TOKENS * rows / reading) and self._idle_steps < RETRY_EVERY:
            return Drafts()
        self._idle_steps = 0
        return Drafts(DRAFT_TOKENS)

    def observe(self, sequences: int, tokens: int) -> None:
        """Record what a drafted step yielded."""
        weight = sequences / (sequences + 32)
        self._tokens_per_step += weight * (tokens / sequences - self._tokens_per_step)
