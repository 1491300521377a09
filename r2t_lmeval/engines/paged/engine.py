"""The paged engine: divides a device's memory between the cache, the prefill and the steps, and runs a job in it."""

import logging
import math
import time
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import psutil
import torch
from transformers import PreTrainedModel

from r2t_lmeval.engines.devices import OOM_HINT, activation_bytes, free_gpu_bytes, is_oom, logit_bytes, release_memory
from r2t_lmeval.engines.paged.cache import (
    PAGE,
    WIDEST_STEP,
    LayerShape,
    PagedCache,
    Unsupported,
    page_bytes,
    pages_for,
    read_layer_shapes,
)
from r2t_lmeval.engines.paged.drafting import DRAFT_TOKENS, Drafter, DraftPolicy
from r2t_lmeval.engines.paged.scheduler import ScheduledSequence, Scheduler
from r2t_lmeval.engines.paged.selfcheck import check_against_stock, check_kernels
from r2t_lmeval.engines.paged.stepper import CaptureFailed, EagerRunner, GraphRunner, Stepper, padded_size
from r2t_lmeval.engines.prefill import BATCH_TOKENS
from r2t_lmeval.engines.protocol import Counters, Listener, Request
from r2t_lmeval.engines.sequence import SequenceState
from r2t_lmeval.engines.settings import Sampling
from r2t_lmeval.engines.transformers_engine import LoadedModel, TransformersEngine
from r2t_lmeval.errors import R2TError
from r2t_lmeval.runtime import local_ranks

logger = logging.getLogger(__name__)

States = dict[Request, SequenceState]

TYPICAL_LENGTH = 8192  # For dividing memory between sliding and full layers.
MARGIN = 1 << 30  # Left free where there is room, for fragmentation and for what the estimates miss.
VISION_BYTES = 1 << 29
LEAST_TOKENS = 1024  # A cache that cannot take a sequence this far past the longest context is of no use.
TIGHT_SLOTS = 16  # Memory for so many sequences' steps is kept back, where the cache cannot hold a whole budget.
MAX_DRAFT_TOKENS = 15
MAX_SEQUENCES = {"cuda": 256, "cpu": 128}
STEPS_WORTH_COMPILING = 1000  # Compiling takes about as long as this many uncompiled steps.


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
        free: int,
        *,
        drafts: int = 0,
        prefix_tokens: int = 0,
    ) -> None:
        """Raises `Unsupported` if `free` bytes are too few. A shared prefix of `prefix_tokens` is kept apart."""
        self._model = model
        self._sampling = requests[0].sampling
        self._has_images = any(request.context.load_images for request in requests)
        self._longest_context = max(len(request.context) for request in requests)
        self._step_width = 1 + drafts
        self._overrun = (1 + GraphRunner.lag) * self._step_width  # Steps may be launched past a sequence's end.
        self._prefix_tokens = prefix_tokens
        self._page_bytes = page_bytes(layer_shapes, model.dtype)
        self._token_bytes = sum(self._page_bytes.values()) // PAGE
        self._smallest = MemoryPlan(1, max(self._longest_context, WIDEST_STEP), 0)  # A context is read in one pass.
        lengths = [len(request.context) + request.rules.budget for request in requests]
        reach = self._reach(max(lengths), free)
        self.budgets = [min(request.rules.budget, reach - len(request.context)) for request in requests]
        self.limits = [min(length, reach) + self._overrun for length in lengths]
        self._least_pages = self._pages_alone(reach)
        self._least_cache = self._bytes_of(self._least_pages)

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

    def _reach(self, longest: int, free: int) -> int:
        """How long one sequence may grow: as long as the longest request, or else as long as memory allows."""

        def needed(length: int, slots: int = 1) -> int:
            return self._bytes_of(self._pages_alone(length)) + self._workspace(replace(self._smallest, slots=slots))

        if needed(longest) <= free:
            return longest
        least = min(longest, self._longest_context + LEAST_TOKENS)
        if needed(least) > free:
            raise Unsupported(
                f"one sequence of {least:,} tokens needs {needed(least) / 2**30:.1f} GiB, and "
                f"{max(free, 0) / 2**30:.1f} GiB is free (shorter prompts or a smaller model would fit)"
            )
        return max(bisect_right(range(longest), free, key=partial(needed, slots=TIGHT_SLOTS)) - 1, least)

    def _pages_alone(self, length: int) -> dict[int | None, int]:
        return {window: pages_for(length + self._overrun, window) for window in self._page_bytes}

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


class PagedEngine(TransformersEngine):
    def __init__(
        self,
        loaded: LoadedModel,
        *,
        max_sequences: int | None = None,
        draft_tokens: int | None = 0,
        cache_tokens: int | None = None,
    ) -> None:
        """`draft_tokens=None` drafts while it pays. Raises `Unsupported` for a model that it cannot run."""
        self._layer_shapes = read_layer_shapes(loaded.model)
        super().__init__(loaded, reuses_prefixes=True)
        self._max_sequences = min(MAX_SEQUENCES[self._model.device.type], max_sequences or 1 << 30)
        self._draft_tokens = draft_tokens
        self._cache_tokens = cache_tokens
        self._faults: dict[tuple[type[EagerRunner], Sampling, int], str] = {}  # What each trial found, if anything.

    def complete(self, states: States, listener: Listener, counters: Counters) -> None:
        """Finish requests that share their sampling, except for those that outgrow the cache."""
        if extras := next(iter(states)).extras:
            raise Unsupported(f"it lacks the generation arguments {', '.join(extras)}")
        try:
            with self._inference():
                if self._model.device.type == "cuda":
                    with torch.cuda.device(self._model.device):
                        self._run_on_gpu(states, listener, counters)
                else:
                    with torch.inference_mode():
                        self._run(states, listener, counters, EagerRunner, self._draft_tokens)
        finally:
            self._reader.forget()
            torch.cuda.empty_cache()  # Log-likelihood requests may need the memory next.

    def _run_on_gpu(self, states: States, listener: Listener, counters: Counters) -> None:
        """Run with the fastest runner that passes its trial on this GPU."""
        self._planner(states, 0)  # It may refuse the job, and a trial takes long.
        sampling = next(iter(states)).sampling
        budgets = [request.rules.budget - len(state.tokens) for request, state in states.items()]
        is_long = max(*budgets, sum(budgets) // self._max_sequences) >= STEPS_WORTH_COMPILING
        is_compiled = self._faults.get((GraphRunner, sampling, 0)) == ""
        if is_long or is_compiled:
            fault = self._trial_fault(GraphRunner, sampling, 0, counters)
            while not fault:
                drafts = self._sound_drafts(GraphRunner, sampling, counters)
                try:
                    self._run(states, listener, counters, GraphRunner, drafts)
                    return
                except CaptureFailed as failure:
                    self._faults[GraphRunner, sampling, most_drafts(drafts)] = str(failure)
                release_memory()
                fault = self._faults[GraphRunner, sampling, 0]
            logger.warning("The paged engine cannot use CUDA graphs, so it will be several times slower: %s.", fault)
        if fault := self._trial_fault(EagerRunner, sampling, 0, counters):
            raise Unsupported(fault)
        self._run(states, listener, counters, EagerRunner, self._sound_drafts(EagerRunner, sampling, counters))

    def _sound_drafts(self, runner_type: type[EagerRunner], sampling: Sampling, counters: Counters) -> int | None:
        """The drafts that were asked for, or none if they fail their trial."""
        if fault := self._trial_fault(runner_type, sampling, most_drafts(self._draft_tokens), counters):
            logger.warning("The paged engine goes on without drafting, since with drafts %s.", fault)
            return 0
        return self._draft_tokens

    def _trial_fault(self, runner_type: type[EagerRunner], sampling: Sampling, drafts: int, counters: Counters) -> str:
        """What is wrong with this runner here, if anything."""
        if (runner_type, sampling, drafts) not in self._faults:
            trial = partial(self._run, listener=Listener(), counters=Counters(), runner_type=runner_type, drafts=drafts)
            fault = ""
            with _timed_as_compiling(counters):
                try:
                    check_kernels(self._model, self._layer_shapes, drafts, sampling)
                    check_against_stock(trial, self._model, self._vocabulary, sampling)
                except Unsupported as refusal:
                    fault = str(refusal)
                except Exception as error:  # Triton, the compiler and CUDA each have their own.
                    fault = f"its trial run failed with {type(error).__name__}: {str(error)[:300].rstrip('.')}"
            if fault:
                release_memory()
            self._faults[runner_type, sampling, drafts] = fault
        return self._faults[runner_type, sampling, drafts]

    def _planner(self, states: States, drafts: int) -> Planner:
        self._reader.expect(request.context for request in states)
        free, prefix = free_bytes(self._model.device), self._reader.longest_prefix
        return Planner(self._model, self._layer_shapes, list(states), free, drafts=drafts, prefix_tokens=prefix)

    def _run(
        self, states: States, listener: Listener, counters: Counters, runner_type: type[EagerRunner], drafts: int | None
    ) -> None:
        """The states are on the host, so running out of memory loses only what can be recomputed from them."""
        model, sampling = self._model, next(iter(states)).sampling

        def schedule(sequences: list[ScheduledSequence], plan: MemoryPlan) -> None:
            slots, limits = min(plan.slots, len(sequences)), [sequence.limit for sequence in sequences]
            self._reader.batch_tokens = plan.prefill_tokens
            cache = PagedCache(self._layer_shapes, planner.pages(plan), slots, max(limits), model)
            drafter = None if drafts == 0 else Drafter(sum(limits), model.device)
            stepper, policy = Stepper(model, cache, slots, sampling, drafter), DraftPolicy(model, drafts)
            runner = runner_type(stepper)
            with _timed_as_compiling(counters):
                runner.prepare(policy.counts)
            Scheduler(self._reader, stepper, runner, cache, policy, listener, counters).run(sequences)

        planner = self._planner(states, most_drafts(drafts))
        plan = planner.largest(self._max_sequences, self._cache_tokens)
        while sequences := _unfinished(states, planner):
            plan = planner.fit(plan, free_bytes(model.device))
            try:
                schedule(sequences, plan)
                return
            except RuntimeError as error:
                if not is_oom(error):
                    raise
            release_memory()
            smaller = planner.after_oom(plan)
            if smaller is None:
                raise R2TError(f"The GPU ran out of memory even for one sequence at a time. {OOM_HINT}")
            logger.warning("The GPU ran out of memory. Going on with a smaller cache and prefill; no tokens are lost.")
            plan = smaller


def most_drafts(drafts: int | None) -> int:
    return DRAFT_TOKENS if drafts is None else drafts


def _unfinished(states: States, planner: Planner) -> list[ScheduledSequence]:
    sequences = map(ScheduledSequence, states, states.values(), planner.budgets, planner.limits, strict=True)
    return [sequence for sequence in sequences if not sequence.is_done]


@contextmanager
def _timed_as_compiling(counters: Counters) -> Iterator[None]:
    began = time.perf_counter()
    yield
    counters.compile_seconds += time.perf_counter() - began
