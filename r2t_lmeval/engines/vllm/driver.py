"""Feeds vLLM's engine with requests, and hands back what it makes of them, step by step."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
from vllm import RequestOutput, SamplingParams
from vllm.v1.engine.exceptions import EngineDeadError
from vllm.v1.engine.llm_engine import LLMEngine

from r2t_lmeval.engines.protocol import Context
from r2t_lmeval.engines.vllm import parameters
from r2t_lmeval.engines.vllm.inputs import InputBuilder
from r2t_lmeval.errors import R2TError

# A primed prompt takes a vector per token in memory, and an image megabytes. So only this many steps' worth of
# prompts wait in vLLM's queue.
QUEUED_STEPS = 4
URGENT = -1  # vLLM takes the lowest priority first.


@dataclass(eq=False)
class Submission:
    """One request to vLLM."""

    context: Context
    parameters: SamplingParams
    receive: Callable[[RequestOutput], bool]  # Takes each output, and returns whether it has had enough.
    continuation: Sequence[int] = ()

    def __len__(self) -> int:
        return len(self.context) + len(self.continuation)


@dataclass(frozen=True)
class Pooling:
    """A request for the mean of the final hidden states at some positions."""

    context: Context
    span: range
    receive: Callable[[np.ndarray], None]
    continuation: Sequence[int] = ()


class Driver:
    def __init__(self, engine: LLMEngine) -> None:
        self.inputs = InputBuilder(engine.renderer)
        self._engine = engine
        self._queue_tokens = QUEUED_STEPS * engine.vllm_config.scheduler_config.max_num_batched_tokens
        self._numbers = count()
        self._in_flight: dict[str, Submission] = {}
        self._queued: dict[str, int] = {}  # The lengths of those that have given no output yet.
        self._pooled: dict[str, Pooling] = {}  # Read to their end, by their names in the workers.
        engine.collective_rpc("r2t_start")

    def run(self, work: Iterable[Submission | Pooling], after_step: Callable[[], None] = lambda: None) -> None:
        """Do all of `work`, and whatever is `admit`ted meanwhile."""
        pending = iter(work)
        try:
            self._fill_queue(pending)
            while self._in_flight:
                self._step()
                after_step()
                self._fill_queue(pending)
        except EngineDeadError as error:
            raise R2TError(
                "vLLM's engine died, and its log above says why. If memory ran out, lower gpu_memory_utilization or "
                "max_num_seqs. With --output_path or --use_cache, the same command resumes."
            ) from error
        finally:
            self._abort(list(self._in_flight))
            self._pooled.clear()

    def admit(self, work: Submission | Pooling, priority: int = 0) -> None:
        name = f"r2t-{next(self._numbers)}"

        def note_pooled(_output: RequestOutput) -> bool:
            assert isinstance(work, Pooling)
            self._pooled[name_in_workers] = work
            return True

        if isinstance(work, Pooling):
            submission = Submission(work.context, parameters.for_pooling(work.span), note_pooled, work.continuation)
        else:
            submission = work
        prompt = self.inputs.build(submission.context, submission.continuation)
        name_in_workers = self._engine.add_request(name, prompt, submission.parameters, priority=priority)
        self._in_flight[name], self._queued[name] = submission, len(submission)

    def count_preempted(self) -> int:
        return self._engine.collective_rpc("r2t_count_preempted")[0]

    def _fill_queue(self, pending: Iterator[Submission | Pooling]) -> None:
        queued = sum(self._queued.values())
        while queued < self._queue_tokens and (work := next(pending, None)) is not None:
            self.admit(work)
            queued += len(work.context) + len(work.continuation)

    def _step(self) -> None:
        unwanted = []
        for output in self._engine.step():
            name = output.request_id
            self._queued.pop(name, None)
            has_enough = self._in_flight[name].receive(output)
            if output.finished:
                del self._in_flight[name]
                if not has_enough:
                    raise R2TError(f"vLLM ended a request early ({output.outputs[0].finish_reason}). See its log.")
            elif has_enough:
                unwanted.append(name)
        self._abort(unwanted)
        if self._pooled:
            self._deliver_means()

    def _abort(self, names: list[str]) -> None:
        for name in names:
            del self._in_flight[name]
            self._queued.pop(name, None)
        if names:
            self._engine.abort_request(names)

    def _deliver_means(self) -> None:
        pooled, self._pooled = self._pooled, {}
        sums: dict[str, tuple[int, bytes]] = {}
        for of_worker in self._engine.collective_rpc("r2t_take_sums", args=(list(pooled),)):
            sums |= of_worker
        for name, pooling in pooled.items():
            seen, total = sums.get(name, (0, b""))
            if seen != len(pooling.span):
                raise R2TError(
                    f"vLLM showed the hidden states of {seen} of {len(pooling.span)} positions, so e_in and e_th "
                    "would be wrong. Drop the arguments that tune vLLM, or use --model hf-r2t."
                )
            mean = np.frombuffer(total, dtype=np.float64) / seen
            if not np.isfinite(mean).all():
                raise R2TError(
                    "The model's hidden states are not finite. Load it with dtype=bfloat16 or dtype=float32."
                )
            pooling.receive(mean)
