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
from r2t_lmeval.engines.forward import batch_inputs, can_share_batch, injected, primer_vectors
from r2t_lmeval.engines.protocol import Activity, Context, Listener, Request
from r2t_lmeval.engines.sampling import choose_tokens
from r2t_lmeval.engines.sequence import SequenceState, Vocabulary
from r2t_lmeval.engines.transformers_engine import LoadedModel, TransformersEngine
from r2t_lmeval.errors import R2TError

logger = logging.getLogger(__name__)

# These only adjust logits, whatever the padding. Any other argument may change how tokens are chosen, so
# transformers chooses them, for one request at a time, from a generator seeded by that request.
LOGIT_ADJUSTMENTS = {"repetition_penalty", "suppress_tokens", "begin_suppress_tokens", "min_new_tokens"}


class _Batch:
    """One batch inside `generate`: chooses each row's tokens, and delivers the row as soon as it ends."""

    def __init__(self, batch: Sequence[Request], vocabulary: Vocabulary, listener: Listener) -> None:
        self.transcripts = {request: SequenceState(request, vocabulary) for request in batch}
        self._listener = listener
        self._sampling = batch[0].sampling
        self._streams = torch.tensor([request.seed for request in batch])
        self._positions = torch.tensor([len(request.context) + len(request.written) for request in batch])
        self._hidden: np.ndarray | None = None

    def keep_hidden(self, _decoder: torch.nn.Module, _inputs: object, output: Sequence[torch.Tensor]) -> None:
        self._hidden = output[0][:, -1].float().cpu().numpy()

    def choose(self, logits: torch.Tensor) -> torch.Tensor:
        """Return logits that leave only our choice."""
        streams, positions = self._streams.to(logits.device), self._positions.to(logits.device)
        chosen = choose_tokens(logits, streams, positions, self._sampling)
        self._positions = self._positions + 1
        self._listener.advance(sum(not transcript.finish_reason for transcript in self.transcripts.values()))
        for row, (request, token) in enumerate(zip(self.transcripts, chosen.tolist(), strict=True)):
            transcript = self.transcripts[request]
            hidden = None if self._hidden is None else self._hidden[row]
            if not transcript.finish_reason and transcript.append(token, hidden):
                self._listener.finish(request, transcript.completion())
        return torch.full_like(logits, -torch.inf).scatter_(1, chosen.clamp(min=0)[:, None], 0.0)

    def are_finished(self, ids: torch.Tensor, _scores: object, **_: object) -> torch.Tensor:
        return torch.tensor([bool(each.finish_reason) for each in self.transcripts.values()], device=ids.device)


class GenerateEngine(TransformersEngine):
    def __init__(self, loaded: LoadedModel, batch_size: int) -> None:
        """Batches are smaller than `batch_size` where a GPU's memory needs that."""
        super().__init__(loaded, reuses_prefixes=False)
        self._batch_size = batch_size

    def complete(self, requests: Sequence[Request], listener: Listener, activity: Activity) -> None:
        """Complete requests that share their sampling and extras."""
        with self._inference():
            if requests[0].extras.keys() <= LOGIT_ADJUSTMENTS:
                self._run_in_batches(requests, listener)
            else:
                for request in requests:
                    self._run_alone(request, listener)

    def _run_in_batches(self, requests: Sequence[Request], listener: Listener) -> None:
        pending = sorted(requests, key=lambda request: (-request.rules.budget, -len(request.context)))
        longest_written = 0
        while pending:
            batch = self._next_batch(pending, longest_written)
            rows = _Batch(batch, self._vocabulary, listener)
            ran_out = False
            try:
                self._run_batch(batch, rows)
            except RuntimeError as error:
                if not devices.is_oom(error):
                    raise
                ran_out = True
            finished = {request for request, transcript in rows.transcripts.items() if transcript.finish_reason}
            pending = [request for request in pending if request not in finished]
            longest_written = max(longest_written, *(len(each.tokens) for each in rows.transcripts.values()))
            if ran_out:
                self._halve(len(batch), len(batch) - len(finished))
            elif len(finished) < len(batch):
                raise R2TError(f"The generate method of {type(self._model).__name__} ignored the stop rules.")

    def _next_batch(self, pending: list[Request], longest_written: int) -> list[Request]:
        first, *others = pending
        batch = [first, *(other for other in others if can_share_batch(_context(first), _context(other)))]
        batch = batch[: self._batch_size]
        # Every row is as long as the longest. That may be the whole budget, until some rows show otherwise.
        new_tokens = min(first.rules.budget, 2 * longest_written or first.rules.budget)
        fitting = self._rows_that_fit(batch, new_tokens)
        if fitting >= len(batch):
            return batch
        # A power of two, so that a little more or less free memory changes no batch, and so no rounding.
        size = 1 << (max(fitting, 1).bit_length() - 1)
        logger.info("The GPU's memory holds a batch of %d rows of %d new tokens.", size, new_tokens)
        return batch[:size]

    def _rows_that_fit(self, batch: list[Request], new_tokens: int) -> int:
        model = self._model
        gpus = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
        # With tensor parallelism, every process must come to the same batch.
        if not gpus or (getattr(model, "tp_size", None) or 1) > 1:
            return len(batch)
        context = max(len(request.context) for request in batch)
        cache = devices.stock_cache_bytes(model, context + new_tokens) // len(gpus)
        working = devices.activation_bytes(model, context, context)
        working += devices.logit_bytes(model, 1, batch[0].sampling)
        return min(devices.free_gpu_bytes(gpu) for gpu in gpus) // (cache + working)

    def _halve(self, size: int, unfinished: int) -> None:
        devices.release_memory()
        if size == 1:
            raise R2TError(f"The GPU ran out of memory even for one sequence at a time. {devices.OOM_HINT}")
        self._batch_size = size // 2
        logger.warning(
            "The GPU ran out of memory in a batch of %d. Its %d unfinished rows start again, in batches of %d.",
            size,
            unfinished,
            self._batch_size,
        )

    def _run_batch(self, batch: list[Request], rows: _Batch) -> None:
        with ExitStack() as hooks, ExitStack() as first_pass:
            if any(request.pool for request in batch):
                hooks.enter_context(self._model.get_decoder().register_forward_hook(rows.keep_hidden))
            hooks.enter_context(self._primed(batch))
            # Leaving such a block raises if the primer was missed, which must come before any row is delivered.
            first_pass.enter_context(self._primed(batch))

            def choose(_ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
                first_pass.close()
                return rows.choose(logits)

            self._generate(
                batch,
                do_sample=False,
                logits_processor=transformers.LogitsProcessorList([choose]),
                stopping_criteria=transformers.StoppingCriteriaList([rows.are_finished]),
            )

    def _run_alone(self, request: Request, listener: Listener) -> None:
        sampling = {} if request.sampling.greedy else asdict(request.sampling)
        gpus = [self._model.device] if self._model.device.type == "cuda" else []
        with torch.random.fork_rng(gpus), self._primed([request]):
            torch.manual_seed(request.seed)
            ids = self._generate([request], do_sample=bool(sampling), **sampling)
        state = SequenceState(request, self._vocabulary)
        state.extend(ids[0, len(_context(request)) :].tolist())
        completion = state.completion()
        listener.advance(len(completion.tokens) - len(request.written))
        listener.finish(request, completion)

    def _primed(self, batch: list[Request]) -> AbstractContextManager[None]:
        contexts = [_context(request) for request in batch]
        position = max(map(len, contexts)) - len(contexts[0].suffix) + contexts[0].primer_index
        return injected(self._model, position, primer_vectors(self._model, contexts))

    def _generate(self, batch: list[Request], **arguments: object) -> torch.Tensor:
        first, contexts = batch[0], [_context(request) for request in batch]
        inputs = batch_inputs(self._model, contexts, [context.tokens for context in contexts])
        arguments |= {
            "max_new_tokens": max(request.rules.budget - len(request.written) for request in batch),
            "eos_token_id": list(first.rules.end_tokens) or None,
            "pad_token_id": contexts[0].prompt[-1],
            "return_dict_in_generate": False,
        }
        # Settings were resolved already: the checkpoint's must not come back in.
        checkpoint, self._model.generation_config = self._model.generation_config, transformers.GenerationConfig()
        try:
            return cast(Callable[..., torch.Tensor], self._model.generate)(**inputs, **first.extras | arguments)
        finally:
            self._model.generation_config = checkpoint


def _context(request: Request) -> Context:
    return request.context.followed_by(request.written)
