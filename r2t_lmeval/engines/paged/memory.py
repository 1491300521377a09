"""Dividing a device's memory between the cache, the prefill and the steps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import psutil
import torch
from transformers import PreTrainedModel

from r2t_lmeval.engines.devices import activation_bytes, free_gpu_bytes, logit_bytes
from r2t_lmeval.engines.paged.cache import PAGE, WIDEST_STEP, page_bytes, pages_for
from r2t_lmeval.engines.paged.layers import LayerShape, Unsupported
from r2t_lmeval.engines.paged.runners import padded_size
from r2t_lmeval.engines.prefill import BATCH_TOKENS
from r2t_lmeval.engines.protocol import Request
from r2t_lmeval.runtime import local_ranks

TYPICAL_LENGTH = 8192  # For dividing memory between sliding and full layers.
MARGIN = 1 << 30  # Left free where there is room, for fragmentation and for what the estimates miss.
VISION_BYTES = 1 << 29


@dataclass(frozen=True)
class MemoryPlan:
    slots: int  # Sequences that may run at once.
    prefill_tokens: int
    extra_cache: int  # In bytes, beyond what the longest request needs.


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return free_gpu_bytes(device)
    return psutil.virtual_memory().available * 3 // 4 // local_ranks()


class Planner:
    """What one job needs, by arithmetic alone."""

    def __init__(
        self,
        model: PreTrainedModel,
        layer_shapes: Sequence[LayerShape],
        requests: Sequence[Request],
        *,
        overrun: int,
        step_width: int,
        prefix_tokens: int,
    ) -> None:
        """A sequence may pass its budget by `overrun` tokens. A shared prefix of `prefix_tokens` is kept apart."""
        self._model = model
        self._sampling = requests[0].sampling
        self._has_images = any(request.context.load_images for request in requests)
        self._longest_context = max(len(request.context) for request in requests)
        self._step_width = step_width
        self._prefix_tokens = prefix_tokens
        self._page_bytes = page_bytes(layer_shapes, model.dtype)
        self._token_bytes = sum(self._page_bytes.values()) // PAGE
        self.limits = [len(request.context) + request.rules.budget + overrun for request in requests]
        self._least_pages = {window: pages_for(max(self.limits), window) for window in self._page_bytes}
        self._least_cache = self._bytes_of(self._least_pages)
        self._smallest = MemoryPlan(1, max(self._longest_context, WIDEST_STEP), 0)  # A context is read in one pass.

    def check(self, free: int) -> None:
        """Raise `Unsupported` unless the requests fit at least one at a time."""
        needed = self._least_cache + self._workspace(self._smallest)
        if needed > free:
            raise Unsupported(
                f"one request's full budget needs {needed / 2**30:.1f} GiB, and {max(free, 0) / 2**30:.1f} "
                "GiB is free (shorter prompts or a smaller max_gen_toks would fit)"
            )

    def largest(self, max_sequences: int, cache_tokens: int | None) -> MemoryPlan:
        """The most that the job could use."""
        slots = min(len(self.limits), max_sequences)
        prefill_tokens = max(self._smallest.prefill_tokens, BATCH_TOKENS)
        tokens = cache_tokens or sum(pages_for(limit, None) for limit in self.limits) * PAGE
        scratch = PAGE * self._token_bytes
        return MemoryPlan(slots, prefill_tokens, max(tokens * self._token_bytes + scratch - self._least_cache, 0))

    def fit(self, plan: MemoryPlan, free: int) -> MemoryPlan:
        """Cut `plan` down to `free` bytes, as far as it can be cut."""
        room = free - self._least_cache
        # The prefill gives way first, and early: memory for more sequences is worth more.
        while self._workspace(plan) > room // 2 and plan.prefill_tokens > self._smallest.prefill_tokens:
            plan = replace(plan, prefill_tokens=self._halved_prefill(plan))
        while self._workspace(plan) > room and plan.slots > 1:
            plan = replace(plan, slots=plan.slots // 2)
        spare = max(room - self._workspace(plan), 0)
        spare -= min(MARGIN + spare // 32, spare // 2)
        return replace(plan, extra_cache=min(plan.extra_cache, spare))

    def after_oom(self, plan: MemoryPlan) -> MemoryPlan | None:
        """A smaller plan than one that ran out of memory, if there is any."""
        if plan == self._smallest:
            return None
        extra = self._bytes_of(self.pages(plan)) - self._least_cache
        smaller = max(extra - (extra + self._least_cache) // 4, 0)
        return MemoryPlan(plan.slots if extra else max(plan.slots // 2, 1), self._halved_prefill(plan), smaller)

    def pages(self, plan: MemoryPlan) -> dict[int | None, int]:
        """Give each window its pages: enough for the longest sequence, then a share of the rest, if of any use."""
        longest, *others = sorted(self.limits, reverse=True)[: plan.slots]
        pages, spare, sizes = dict(self._least_pages), plan.extra_cache, self._page_bytes
        typical = {window: pages_for(min(longest, TYPICAL_LENGTH), window) * size for window, size in sizes.items()}
        for window in sorted(sizes, key=lambda window: window or math.inf):  # Full layers get what windows cannot use.
            share = spare * typical[window] // sum(typical.values()) // sizes[window]
            extra = min(share, sum(pages_for(length, window) for length in others))
            pages[window] += extra
            spare -= extra * sizes[window]
            del typical[window]
        return pages

    def _halved_prefill(self, plan: MemoryPlan) -> int:
        return max(plan.prefill_tokens // 2, self._smallest.prefill_tokens)

    def _bytes_of(self, pages: dict[int | None, int]) -> int:
        return sum((count + 1) * self._page_bytes[window] for window, count in pages.items())  # And a scratch page.

    def _workspace(self, plan: MemoryPlan) -> int:
        """What a prefill and a step need beside the cache. They add up, since graphs keep their memory."""
        model, longest = self._model, self._longest_context
        read = min(plan.prefill_tokens, longest * plan.slots)
        prefill = (read + self._prefix_tokens) * self._token_bytes
        prefill += activation_bytes(model, plan.prefill_tokens, longest)
        rows = padded_size(plan.slots) * self._step_width
        # Plain torch needs more to sample from the whole vocabulary than the kernel does.
        logits = logit_bytes(model, rows + plan.slots, self._sampling if model.device.type == "cpu" else None)
        vision = VISION_BYTES if self._has_images else 0
        return prefill + activation_bytes(model, rows, 0) + logits + vision
