"""Deciding, step by step, whether drafting pays.

It estimates costs and never times them, so that a run's batch shapes, and with them its rounding, are repeatable.
"""

DRAFT_TOKENS = 3
RETRY_EVERY = 64  # Steps, while drafting is off.
# From Qwen3-4B's step times on an H100, in units of reading the weights once.
STEP_OVERHEAD = 0.7
COST_PER_DRAFT_TOKEN = 0.004
MARGIN = 1.1


class DraftPolicy:
    def __init__(self, weight_bytes: int) -> None:
        self._weight_bytes = weight_bytes
        self._tokens_per_step = 1.5  # What real traces give, until this run shows otherwise.
        self._idle_steps = 0

    def draft_tokens(self, sequences: int, cache_bytes: int) -> int:
        """How many tokens to draft for a step of `sequences` that reads `cache_bytes`."""
        plain_cost = 1 + STEP_OVERHEAD + cache_bytes / self._weight_bytes
        slowdown = 1 + COST_PER_DRAFT_TOKEN * DRAFT_TOKENS * sequences / plain_cost
        self._idle_steps += 1
        if self._tokens_per_step < MARGIN * slowdown and self._idle_steps < RETRY_EVERY:
            return 0
        self._idle_steps = 0
        return DRAFT_TOKENS

    def observe(self, sequences: int, tokens: int) -> None:
        """Record what a drafted step yielded."""
        weight = sequences / (sequences + 32)
        self._tokens_per_step += weight * (tokens / sequences - self._tokens_per_step)
