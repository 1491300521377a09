"""Our extension of vLLM's workers: it averages final hidden states in the instance that generates.

vLLM has no public way to do that. This reaches into its model runner, which is why vLLM is pinned.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

# In a request's `extra_args`: the positions to pool, as [start, end), and the prompt's tokens that count as output.
SPAN, WRITTEN = "r2t_span", "r2t_written"


class WorkerExtension:
    """vLLM mixes this into its worker class, and `collective_rpc` calls its methods by name."""

    model_runner: GPUModelRunner

    def r2t_start(self) -> None:
        self._r2t_pooler = _Pooler(self.model_runner)

    def r2t_take_sums(self) -> dict[str, tuple[int, bytes]]:
        """For each request, the number of states seen and their sum in float64. Only the last stage sees any."""
        sums, self._r2t_pooler.sums = self._r2t_pooler.sums, {}
        return {name: (each.count, each.total.numpy().tobytes()) for name, each in sums.items() if each.count}

    def r2t_count_preempted(self) -> int:
        return self._r2t_pooler.preempted


@dataclass
class _Sum:
    position: int  # The next to be added. What is read again after a preemption counts once.
    end: int
    count: int = 0
    total: Any = 0


class _Pooler:
    def __init__(self, runner: GPUModelRunner) -> None:
        self.sums: dict[str, _Sum] = {}
        self.preempted = 0
        self._runner = runner
        self._heads = [module for module in runner.get_model().modules() if isinstance(module, LogitsProcessor)]
        self._execute_model = runner.execute_model
        runner.execute_model = self._execute_and_pool

    def _execute_and_pool(self, scheduled: SchedulerOutput, *arguments: Any, **options: Any) -> Any:
        output = self._execute_model(scheduled, *arguments, **options)
        self.preempted += len(scheduled.preempted_req_ids or ())
        for request in scheduled.scheduled_new_reqs:
            extra = request.sampling_params.extra_args or {}
            if SPAN in extra:
                self.sums.setdefault(request.req_id, _Sum(*extra[SPAN]))  # A preempted request comes back as new.
            if extra.get(WRITTEN) and self._runner.sampler:
                self._count_as_output(request.req_id, extra[WRITTEN])
        state = self._runner.execute_model_state
        if self.sums and scheduled.total_num_scheduled_tokens and state and state.hidden_states is not None:
            batch = state.input_batch
            for row, name in enumerate(batch.req_ids):
                if name in self.sums:
                    low, high = batch.query_start_loc_np[row : row + 2]
                    self._add(self.sums[name], int(batch.num_computed_tokens_np[row]), state.hidden_states[low:high])
        return output

    @torch.inference_mode()
    def _count_as_output(self, name: str, tokens: list[int]) -> None:
        """So that the presence and frequency penalties of a continued request go on where they were."""
        counts = self._runner.sampler.penalties_state.output_bin_counts[self._runner.req_states.req_id_to_index[name]]
        counts += torch.tensor(tokens).bincount(minlength=len(counts)).to(counts)

    @torch.inference_mode()
    def _add(self, pooled: _Sum, first: int, states: torch.Tensor) -> None:
        """`states` are those of the positions from `first` on."""
        start, end = max(pooled.position, first), min(pooled.end, first + len(states))
        if start < end:
            total = self._as_the_head_sees(states[start - first : end - first]).sum(dim=0, dtype=torch.float64)
            pooled.total += total.cpu()
            pooled.count += end - start
            pooled.position = end

    def _as_the_head_sees(self, states: torch.Tensor) -> torch.Tensor:
        """Some families, such as MiMo and Step, leave their final norm to `compute_logits`."""

        def intercept(_module: torch.nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
            raise _ReachedHead(options["hidden_states"] if "hidden_states" in options else arguments[1])

        with ExitStack() as hooks:
            for head in self._heads:
                hooks.enter_context(head.register_forward_pre_hook(intercept, with_kwargs=True))
            try:
                self._runner.get_model().compute_logits(states.clone())  # A norm may work in place.
            except _ReachedHead as reached:
                return reached.args[0]
        return states


class _ReachedHead(Exception):
    """Ends `compute_logits` before its matrix product, and carries that product's input."""
