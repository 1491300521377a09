"""The paged engine: sizes a cache for the job, and runs the scheduler over it."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from r2t_lmeval.engines.devices import OOM_HINT, is_oom, release_memory
from r2t_lmeval.engines.paged.cache import PagedCache
from r2t_lmeval.engines.paged.draft_policy import DRAFT_TOKENS, DraftPolicy
from r2t_lmeval.engines.paged.drafting import Drafter
from r2t_lmeval.engines.paged.kernel_check import check_kernels
from r2t_lmeval.engines.paged.layers import Unsupported, read_layer_shapes
from r2t_lmeval.engines.paged.memory import MemoryPlan, Planner, free_bytes
from r2t_lmeval.engines.paged.runners import CaptureFailed, EagerRunner, GraphRunner
from r2t_lmeval.engines.paged.scheduler import ScheduledSequence, Scheduler
from r2t_lmeval.engines.paged.selfcheck import check_against_stock
from r2t_lmeval.engines.paged.stepper import Stepper
from r2t_lmeval.engines.protocol import Activity, Counters, Listener, Request
from r2t_lmeval.engines.sequence import SequenceState
from r2t_lmeval.engines.settings import Sampling
from r2t_lmeval.engines.transformers_engine import LoadedModel, TransformersEngine
from r2t_lmeval.errors import R2TError

logger = logging.getLogger(__name__)

MAX_DRAFT_TOKENS = 15
MAX_SEQUENCES = {"cuda": 256, "cpu": 128}
STEPS_WORTH_COMPILING = 1000  # Compiling takes about as long as this many uncompiled steps.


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
        self._most_drafts = DRAFT_TOKENS if draft_tokens is None else draft_tokens
        self._cache_tokens = cache_tokens
        self._faults: dict[tuple[type[EagerRunner], Sampling], str] = {}  # What each trial found, if anything.

    def complete(self, requests: Sequence[Request], listener: Listener, activity: Activity) -> None:
        """Complete requests that share their sampling. `Unsupported` is raised before any work, or not at all."""
        try:
            with self._inference():
                self._complete(requests, listener, activity.counters)
        finally:
            self._reader.forget()

    def _complete(self, requests: Sequence[Request], listener: Listener, counters: Counters) -> None:
        if requests[0].extras:
            raise Unsupported(f"it lacks the generation arguments {', '.join(requests[0].extras)}")
        self._planner(requests).check(free_bytes(self._model.device))
        transcripts = {request: SequenceState(request, self._vocabulary) for request in requests}
        if self._model.device.type != "cuda":
            with torch.inference_mode():
                self._run(transcripts, listener, counters, EagerRunner)
            return
        with torch.cuda.device(self._model.device):
            try:
                self._run_on_gpu(transcripts, listener, counters)
            finally:
                torch.cuda.empty_cache()  # Log-likelihood requests may need the memory next.

    def _run_on_gpu(self, transcripts: dict[Request, SequenceState], listener: Listener, counters: Counters) -> None:
        """Run with the fastest runner that passes its trial on this GPU."""
        sampling = next(iter(transcripts)).sampling
        budgets = [request.rules.budget for request in transcripts]
        is_long = max(*budgets, sum(budgets) // self._max_sequences) >= STEPS_WORTH_COMPILING
        is_compiled = self._faults.get((GraphRunner, sampling)) == ""
        if is_long or is_compiled:
            fault = self._trial_fault(GraphRunner, sampling, counters)
            if not fault:
                try:
                    self._run(transcripts, listener, counters, GraphRunner)
                    return
                except CaptureFailed as failure:
                    fault = self._faults[GraphRunner, sampling] = str(failure)
            logger.warning("The paged engine cannot use CUDA graphs, so it will be several times slower: %s.", fault)
            release_memory()
        if fault := self._trial_fault(EagerRunner, sampling, counters):
            if any(transcript.tokens for transcript in transcripts.values()):
                raise R2TError(f"The paged engine cannot go on, as {fault}. Run again with engine=generate.")
            raise Unsupported(fault)
        self._run(transcripts, listener, counters, EagerRunner)

    def _trial_fault(self, runner_type: type[EagerRunner], sampling: Sampling, counters: Counters) -> str:
        """What is wrong with this runner here, if anything."""
        if (runner_type, sampling) not in self._faults:
            trial = partial(self._run, listener=Listener(), counters=Counters(), runner_type=runner_type)
            fault = ""
            with _timed_as_compiling(counters):
                try:
                    check_kernels(self._model, self._layer_shapes, self._most_drafts, sampling)
                    check_against_stock(trial, self._model, self._vocabulary, sampling)
                except Unsupported as refusal:
                    fault = str(refusal)
                except Exception as error:  # Triton, the compiler and CUDA each have their own.
                    fault = f"its trial run failed with {type(error).__name__}: {str(error)[:300].rstrip('.')}"
            self._faults[runner_type, sampling] = fault
        return self._faults[runner_type, sampling]

    def _planner(self, requests: Sequence[Request]) -> Planner:
        self._reader.expect(request.context for request in requests)
        return Planner(
            self._model,
            self._layer_shapes,
            requests,
            overrun=(1 + GraphRunner.lag) * (1 + self._most_drafts),  # Steps may be launched past a sequence's end.
            step_width=1 + self._most_drafts,
            prefix_tokens=self._reader.longest_prefix,
        )

    def _run(
        self,
        transcripts: dict[Request, SequenceState],
        listener: Listener,
        counters: Counters,
        runner_type: type[EagerRunner],
    ) -> None:
        """Finish the transcripts. They are on the host, so a shortage loses only what can be recomputed from them."""
        planner = self._planner(list(transcripts))
        plan = planner.largest(self._max_sequences, self._cache_tokens)
        while sequences := _unfinished(transcripts, planner.limits):
            plan = planner.fit(plan, free_bytes(self._model.device))
            try:
                self._schedule(sequences, plan, planner.pages(plan), listener, counters, runner_type)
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

    def _schedule(
        self,
        sequences: list[ScheduledSequence],
        plan: MemoryPlan,
        pages: dict[int | None, int],
        listener: Listener,
        counters: Counters,
        runner_type: type[EagerRunner],
    ) -> None:
        model, slots = self._model, min(plan.slots, len(sequences))
        limits = [sequence.limit for sequence in sequences]
        self._reader.batch_tokens = plan.prefill_tokens
        cache = PagedCache(self._layer_shapes, pages, slots, max(limits), model)
        drafter = Drafter(sum(limits), model.device) if self._most_drafts else None
        stepper = Stepper(model, cache, slots, sequences[0].request.sampling, drafter)
        runner = runner_type(stepper)
        with _timed_as_compiling(counters):
            runner.prepare([0, DRAFT_TOKENS] if self._draft_tokens is None else [self._draft_tokens])
        drafts = DraftPolicy(model.get_memory_footprint()) if self._draft_tokens is None else self._draft_tokens
        Scheduler(self._reader, stepper, runner, cache, drafts, listener, counters).run(sequences)


def _unfinished(transcripts: dict[Request, SequenceState], limits: Sequence[int]) -> list[ScheduledSequence]:
    sequences = [
        ScheduledSequence(request, transcripts[request], limit)
        for request, limit in zip(transcripts, limits, strict=True)
    ]
    return [sequence for sequence in sequences if not sequence.transcript.finish_reason]


@contextmanager
def _timed_as_compiling(counters: Counters) -> Iterator[None]:
    began = time.perf_counter()
    yield
    counters.compile_seconds += time.perf_counter() - began
