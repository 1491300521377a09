"""The engine for every model and argument: transformers' own `generate`."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import asdict
from typing import cast

import numpy as np
import torch
import transformers

from r2t_lmeval.engines import devices
from r2t_lmeval.engines.forward import batch_inputs, can_read_in_chunks, can_share_batch, injected, primer_vectors
from r2t_lmeval.engines.prefill import CHUNK
from r2t_lmeval.engines.protocol import Listener, Request
from r2t_lmeval.engines.sampling import choose_tokens
from r2t_lmeval.engines.sequence import SequenceState
from r2t_lmeval.engines.transformers_engine import LoadedModel, TransformersEngine
from r2t_lmeval.errors import R2TError

logger = logging.getLogger(__name__)

# These only adjust logits, whatever the padding. Any other argument may change how tokens are chosen, so
# transformers chooses them, for one request at a time, from a generator seeded by that request.
LOGIT_ADJUSTMENTS = {"repetition_penalty", "suppress_tokens", "begin_suppress_tokens", "min_new_tokens"}
# These count from the first token that is generated, so the rows of a batch must have written equally many.
COUNTING_ARGUMENTS = {"begin_suppress_tokens", "min_new_tokens"}


class _Batch:
    """One batch inside `generate`: chooses each row's tokens, and delivers the row as soon as it ends."""

    def __init__(self, states: dict[Request, SequenceState], listener: Listener) -> None:
        self.states = states
        self.first = next(iter(states))
        self.contexts = [request.context.followed_by(state.tokens) for request, state in states.items()]
        width = max(map(len, self.contexts))
        # Where each row's primer lies, once it is padded.
        self.primer_columns = [width - len(each.suffix) + each.primer_index for each in self.contexts]
        self._listener = listener
        self._seeds = torch.tensor([request.seed for request in states])
        self._positions = torch.tensor([len(context) for context in self.contexts])
        self._hidden: np.ndarray | None = None

    def note_reading(self, _embeddings: torch.nn.Module, _inputs: object, output: torch.Tensor) -> None:
        if output.ndim == 3 and output.shape[1] > 1:
            self._listener.read(output.shape[:2].numel())

    def keep_hidden(self, _decoder: torch.nn.Module, _inputs: object, output: Sequence[torch.Tensor]) -> None:
        self._hidden = output[0][:, -1].float().cpu().numpy()

    def choose(self, logits: torch.Tensor) -> torch.Tensor:
        """Return logits that leave only our choice."""
        seeds, positions = self._seeds.to(logits.device), self._positions.to(logits.device)
        chosen = choose_tokens(logits, seeds, positions, self.first.sampling)
        self._positions = self._positions + 1
        self._listener.advance(sum(not state.finish_reason for state in self.states.values()))
        for row, ((request, state), token) in enumerate(zip(self.states.items(), chosen.tolist(), strict=True)):
            if not state.finish_reason and state.append(token, None if self._hidden is None else self._hidden[row]):
                self._listener.finish(request, state.completion())
        return torch.full_like(logits, -torch.inf).scatter_(1, chosen.clamp(min=0)[:, None], 0.0)

    def are_finished(self, ids: torch.Tensor, _scores: object, **_: object) -> torch.Tensor:
        return torch.tensor([bool(state.finish_reason) for state in self.states.values()], device=ids.device)


class GenerateEngine(TransformersEngine):
    def __init__(self, loaded: LoadedModel, batch_size: int) -> None:
        """Batches are smaller than `batch_size` where a GPU's memory needs that."""
        super().__init__(loaded, reuses_prefixes=False)
        self._batch_size = batch_size

    def complete(self, states: dict[Request, SequenceState], listener: Listener) -> None:
        """Finish requests that share their sampling and extras, from the tokens that they have."""
        with self._inference():
            if next(iter(states)).extras.keys() <= LOGIT_ADJUSTMENTS:
                self._run_in_batches(states, listener)
            else:
                for request, state in states.items():
                    self._run_alone(request, state, listener)

    def _run_in_batches(self, states: dict[Request, SequenceState], listener: Listener) -> None:
        pending = sorted(states, key=lambda each: (-each.rules.budget, -len(states[each].tokens), -len(each.context)))
        longest, offload = 0, False
        while pending:
            requests = self._next_batch(pending, states, longest)
            ran_out = False
            try:
                self._run_batch(_Batch({request: states[request] for request in requests}, listener), offload)
            except RuntimeError as error:
                if not devices.is_oom(error):
                    raise
                ran_out = True
            pending = [request for request in pending if not states[request].finish_reason]
            longest = max(longest, *(len(states[request].tokens) for request in requests))
            unfinished = sum(not states[request].finish_reason for request in requests)
            if ran_out and len(requests) == 1 and not offload and self._model.device.type == "cuda":
                devices.release_memory()
                logger.warning("One sequence is too long for the GPU's memory. It goes on with its cache on the host.")
                offload = True
            elif ran_out:
                self._halve(len(requests), unfinished)
            elif unfinished:
                raise R2TError(f"The generate method of {type(self._model).__name__} ignored the stop rules.")
            else:
                offload = False

    def _next_batch(self, pending: list[Request], states: dict[Request, SequenceState], longest: int) -> list[Request]:
        """Its rows have written about equally much, so that one chunk can hold all their contexts."""
        first, *others = pending
        written, slack = len(states[first].tokens), 0 if first.extras.keys() & COUNTING_ARGUMENTS else CHUNK
        alike = (other for other in others if can_share_batch(first.context, other.context))
        batch = [first, *(other for other in alike if abs(len(states[other].tokens) - written) <= slack)]
        batch = batch[: self._batch_size]
        # Every row is as long as the longest. That may be the whole budget, until some rows show otherwise.
        new_tokens = min(first.rules.budget, 2 * max(longest, written) if longest else first.rules.budget)
        fitting = self._rows_that_fit(batch, written, new_tokens)
        if fitting >= len(batch):
            return batch
        # A power of two, so that a little more or less free memory changes no batch, and so no rounding.
        size = 1 << (max(fitting, 1).bit_length() - 1)
        logger.info("The GPU's memory holds a batch of %d rows of %d new tokens.", size, new_tokens)
        return batch[:size]

    def _rows_that_fit(self, batch: list[Request], written: int, new_tokens: int) -> int:
        model = self._model
        gpus = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
        # With tensor parallelism, every process must come to the same batch.
        if not gpus or (getattr(model, "tp_size", None) or 1) > 1:
            return len(batch)
        context = max(len(request.context) for request in batch)
        cache = devices.stock_cache_bytes(model, context + new_tokens) // len(gpus)
        working = devices.activation_bytes(model, context + min(written, CHUNK), context + written)
        working += devices.logit_bytes(model, 1, batch[0].sampling)
        return min(devices.free_gpu_bytes(gpu) for gpu in gpus) // (cache + working)

    def _halve(self, size: int, unfinished: int) -> None:
        devices.release_memory()
        if size == 1:
            raise R2TError(f"The GPU ran out of memory even for one sequence at a time. {devices.OOM_HINT}")
        self._batch_size = size // 2
        message = "The GPU ran out of memory in a batch of %d. Its %d unfinished rows go on, in batches of %d."
        logger.warning(message, size, unfinished, self._batch_size)

    def _run_batch(self, batch: _Batch, offload: bool) -> None:
        model, chunk_size = self._model, None
        with ExitStack() as hooks, ExitStack() as first_pass:
            hooks.enter_context(model.get_input_embeddings().register_forward_hook(batch.note_reading))
            if any(request.pool for request in batch.states):
                hooks.enter_context(model.get_decoder().register_forward_hook(batch.keep_hidden))
            # Leaving this block raises if the primer was missed, which must come before any row is delivered.
            first_pass.enter_context(self._primed(batch))
            written = [len(state.tokens) for state in batch.states.values()]
            if min(written) > CHUNK and can_read_in_chunks(model) and not batch.first.context.load_images:
                # The first chunk holds every context, and is the only one to be primed.
                chunk_size = max(max(map(len, batch.contexts)) - min(written), CHUNK)
                hooks.enter_context(model.get_decoder().register_forward_hook(lambda *_: first_pass.close()))
            else:
                hooks.enter_context(self._primed(batch))  # A model with no cache reads its context at every step.

            def choose(_ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
                first_pass.close()
                return batch.choose(logits)

            self._generate(
                batch,
                do_sample=False,
                prefill_chunk_size=chunk_size,
                cache_implementation="offloaded" if offload else None,
                logits_processor=transformers.LogitsProcessorList([choose]),
                stopping_criteria=transformers.StoppingCriteriaList([batch.are_finished]),
            )

    def _run_alone(self, request: Request, state: SequenceState, listener: Listener) -> None:
        batch, written = _Batch({request: state}, listener), len(state.tokens)
        sampling = {} if request.sampling.greedy else asdict(request.sampling)
        gpus = [self._model.device] if self._model.device.type == "cuda" else []
        with torch.random.fork_rng(gpus), self._primed(batch):
            torch.manual_seed(request.seed)
            ids = self._generate(batch, do_sample=bool(sampling), **sampling)
        state.extend(ids[0, len(batch.contexts[0]) :].tolist())
        listener.advance(len(state.tokens) - written)
        listener.finish(request, state.completion())

    def _primed(self, batch: _Batch) -> AbstractContextManager[None]:
        return injected(self._model, batch.primer_columns, primer_vectors(self._model, batch.contexts))

    def _generate(self, batch: _Batch, **arguments: object) -> torch.Tensor:
        first, contexts = batch.first, batch.contexts
        inputs = batch_inputs(self._model, contexts, [context.tokens for context in contexts])
        arguments |= {
            "max_new_tokens": max(request.rules.budget - len(state.tokens) for request, state in batch.states.items()),
            "eos_token_id": list(first.rules.end_tokens) or None,
            "pad_token_id": contexts[0].prompt[-1],
            "return_dict_in_generate": False,
        }
        if written := len(batch.states[first].tokens):  # They would count from here.
            least = max((first.extras.get("min_new_tokens") or 0) - written, 0)
            arguments |= {"begin_suppress_tokens": None, "min_new_tokens": least or None}
        # Settings were resolved already: the checkpoint's must not come back in.
        checkpoint, self._model.generation_config = self._model.generation_config, transformers.GenerationConfig()
        try:
            return cast(Callable[..., torch.Tensor], self._model.generate)(**inputs, **first.extras | arguments)
        finally:
            self._model.generation_config = checkpoint
