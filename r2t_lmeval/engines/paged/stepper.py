"""One decode step, and the two ways to launch it: an operation at a time, or compiled and from a CUDA graph.

A step's state lives on the device, so the next step can start before the host has seen this one.
"""

import gc
import math
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from r2t_lmeval.digest import seed_from
from r2t_lmeval.engines import sampling as plain
from r2t_lmeval.engines.forward import forward_with_hidden
from r2t_lmeval.engines.paged.attention import Pass
from r2t_lmeval.engines.paged.cache import PagedCache, upload
from r2t_lmeval.engines.paged.drafting import HISTORY, Drafter, Drafts
from r2t_lmeval.engines.protocol import Request
from r2t_lmeval.engines.settings import Sampling
from r2t_lmeval.runtime import garbage_collection_paused

CACHED, SEED, PROBLEM, RECENT = 0, 1, 2, 3  # Columns of the state. The last recent token is not cached yet.
DROPPED = -2  # Stands for a guess that was not read. No choice equals it.


def choose_tokens(
    logits: torch.Tensor, seeds: torch.Tensor, positions: torch.Tensor, sampling: Sampling
) -> torch.Tensor:
    """As in `sampling.py`, but on CUDA it never waits for the device."""
    if not logits.is_cuda or not plain.spans_vocabulary(sampling, logits.shape[-1]):
        return plain.choose_tokens(logits, seeds, positions, sampling)
    from r2t_lmeval.engines.paged.kernels import choose_from_vocabulary  # Only CUDA has Triton.

    return choose_from_vocabulary(logits, seeds, positions, sampling)


class Stepper:
    def __init__(
        self, model: PreTrainedModel, cache: PagedCache, slots: int, sampling: Sampling, drafter: Drafter | None
    ) -> None:
        self.model = model
        self.device: torch.device = model.device
        self.slots = slots
        self.padding_slot = slots  # One past the last.
        self._cache = cache
        self._sampling = sampling
        self._drafter = drafter
        self._state = torch.zeros(slots + 1, RECENT + HISTORY, dtype=torch.int64, device=self.device)

    def first_tokens(self, logits: torch.Tensor, requests: Sequence[Request]) -> list[int]:
        seeds, positions = upload([(request.seed, len(request.context)) for request in requests], self.device).T
        return choose_tokens(logits, seeds, positions, self._sampling).tolist()

    def start(self, slot: int, request: Request, generated: Sequence[int]) -> None:
        """Make `slot` continue after the `generated` tokens, all but the last of which are cached."""
        tokens = [*request.context.tokens, *generated]
        problem, history = seed_from(request.context.prompt_identity), [0] * HISTORY + tokens
        self._state[slot] = upload([len(tokens) - 1, request.seed, problem, *history[-HISTORY:]], self.device)
        if self._drafter:
            problems, counts = upload([[problem], [len(tokens)]], self.device)
            self._drafter.learn(upload([history], self.device), problems, counts)

    def feed(self, slot: int, start: int, tokens: Sequence[int]) -> None:
        """Cache known tokens, for a sequence that is continued."""
        slots, ids = upload([slot], self.device), upload([tokens], self.device)
        positions = torch.arange(start, start + len(tokens), device=self.device)[None]
        with Pass(self._cache, slots, positions).under(self.model):
            self.model.base_model(input_ids=ids, position_ids=positions, use_cache=False)

    def step(self, slots: torch.Tensor, drafts: Drafts) -> tuple[torch.Tensor, torch.Tensor]:
        """Advance `slots`. Return each one's count of new tokens then the tokens, [B, 1 + T], and hidden states."""
        state = self._state[slots]
        recent, problems = state[:, RECENT:], state[:, PROBLEM]
        ids, kept = self._drafted(recent, problems, drafts)
        positions = state[:, CACHED, None] + torch.arange(ids.shape[1], device=self.device)
        inputs = torch.stack([ids, positions, state[:, SEED, None].expand_as(ids)])
        row_ids, row_positions, seeds = inputs.flatten(1) if kept is None else inputs[:, kept]
        with Pass(self._cache, slots, positions, kept).under(self.model):
            output, hidden = forward_with_hidden(
                self.model, input_ids=row_ids[None], position_ids=row_positions[None], use_cache=False
            )
        chosen, hidden = choose_tokens(output.logits[0], seeds, row_positions + 1, self._sampling), hidden[0]
        if kept is not None:  # Each dropped guess gets the results before it, which are never counted.
            rows = kept.flatten().cumsum(dim=0) - 1
            ids, chosen, hidden = ids.masked_fill(~kept, DROPPED), chosen[rows], hidden[rows]
        chosen = chosen.view_as(ids)
        # A draft counts only while it is the very token that plain decoding chose.
        counts = 1 + (ids[:, 1:] == chosen[:, :-1]).cumprod(dim=1).sum(dim=1)
        history = torch.cat([recent, chosen.clamp(min=0)], dim=1)
        if self._drafter:
            self._drafter.learn(history, problems, counts)
        state[:, CACHED] += counts
        state[:, RECENT:] = history.gather(1, counts[:, None] + torch.arange(HISTORY, device=self.device))
        self._state[slots] = state
        self._state[self.padding_slot].zero_()
        return torch.cat([counts[:, None], chosen], dim=1), hidden.reshape(*ids.shape, -1)

    def _drafted(
        self, recent: torch.Tensor, problems: torch.Tensor, drafts: Drafts
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Each sequence's last token and guesses, [B, T], and which of them to read, unless it is all."""
        if not self._drafter or not drafts.count:
            return recent[:, -1:], None
        guesses, chances = self._drafter.propose(recent, problems, drafts.count)
        ids = torch.cat([recent[:, -1:], guesses], dim=1)
        if not drafts.least_chance:
            return ids, None
        widths = 1 + (chances >= drafts.least_chance).sum(dim=1, keepdim=True)
        kept = torch.arange(int(widths.max())) < widths
        return ids[:, : kept.shape[1]], None if kept.all() else kept


# Waits for a step. Gives its tokens, and its hidden states if they were asked for, on the host.
PendingResult = Callable[[], tuple[torch.Tensor, torch.Tensor | None]]


class CaptureFailed(RuntimeError):
    """A step could not be compiled, or held in a graph."""


class EagerRunner:
    lag = 0  # Steps that may run ahead of the host.

    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper

    def prepare(self, draft_counts: Collection[int]) -> None:
        """Get ready for steps of any batch size that draft these numbers of tokens."""

    def launch(self, slots: list[int], drafts: Drafts, pooling: bool) -> PendingResult:
        tokens, hidden = self._stepper.step(upload(slots, self._stepper.device), drafts)
        return lambda: (tokens.cpu(), hidden.cpu() if pooling else None)


@dataclass(frozen=True)
class _CapturedStep:
    graph: torch.cuda.CUDAGraph
    slots: torch.Tensor
    tokens: torch.Tensor
    hidden: torch.Tensor


class GraphRunner(EagerRunner):
    lag = 1

    def __init__(self, stepper: Stepper) -> None:
        super().__init__(stepper)
        self._steps: dict[tuple[int, int], _CapturedStep] = {}
        self._pool = torch.cuda.graph_pool_handle()  # Shared: outputs are copied out before another graph runs.
        self._stream = torch.cuda.Stream()

    def prepare(self, draft_counts: Collection[int]) -> None:
        """Capture every graph now, so that none can fail hours in. The largest leaves memory that the rest reuse."""
        sizes = {padded_size(count) for count in range(1, self._stepper.slots + 1)}
        shapes = [(size, drafts) for size in sizes for drafts in draft_counts]
        shapes.sort(key=lambda shape: shape[0] * (1 + shape[1]), reverse=True)
        # Freeing an old graph during a capture ruins that capture, and the garbage collector can do so at any time.
        gc.collect()
        with garbage_collection_paused(), compiled_layers(self._stepper.model):
            for size, drafts in shapes:
                try:
                    self._steps[size, drafts] = self._capture(size, drafts)
                except Exception as error:  # Triton, the compiler and CUDA each have their own.
                    cause = f"{type(error).__name__}: {str(error)[:300]}"
                    raise CaptureFailed(f"capturing a batch of {size} failed with {cause}") from error

    def launch(self, slots: list[int], drafts: Drafts, pooling: bool) -> PendingResult:
        count, size = len(slots), padded_size(len(slots))
        step = self._steps[size, drafts.count]
        step.slots.copy_(upload(slots + [self._stepper.padding_slot] * (size - count), self._stepper.device))
        step.graph.replay()
        tokens = step.tokens[:count].to("cpu", non_blocking=True)
        hidden = step.hidden[:count].to("cpu", non_blocking=True) if pooling else None
        copied = torch.cuda.Event()
        copied.record()

        def wait() -> tuple[torch.Tensor, torch.Tensor | None]:
            copied.synchronize()
            return tokens, hidden

        return wait

    def _capture(self, size: int, drafts: int) -> _CapturedStep:
        slots = upload([self._stepper.padding_slot] * size, self._stepper.device)
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        # The stream's own block also restores the usual stream after a capture that fails.
        with torch.cuda.stream(self._stream):
            self._stepper.step(slots, Drafts(drafts))  # Compiles. On padding alone, it changes no sequence.
            capture = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
            with capture, _waiting_refused():
                tokens, hidden = self._stepper.step(slots, Drafts(drafts))
        return _CapturedStep(graph, slots, tokens, hidden)


def padded_size(sequences: int) -> int:
    """Few sizes, since each needs a graph; never 1, which the compiler would treat as a case of its own."""
    if sequences <= 8:
        step = 4
    elif sequences <= 32:
        step = 8
    else:
        step = 32
    return math.ceil(sequences / step) * step


@contextmanager
def compiled_layers(model: PreTrainedModel) -> Iterator[None]:
    """Compile the decoder's layers for this block alone: prefill and log-likelihoods keep the stock code."""
    layers = model.get_decoder().layers
    replaced = [vars(layer).get("forward") for layer in layers]
    for layer in layers:
        layer.forward = _compile_for_any_length(layer.forward)
    try:
        with torch._dynamo.config.patch(recompile_limit=64):
            yield
    finally:
        for layer, forward in zip(layers, replaced, strict=True):
            del layer.forward
            if forward is not None:
                layer.forward = forward


def _compile_for_any_length(forward: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Left to itself, torch compiles once for the first number of tokens, and again for all the others."""
    compiled = torch.compile(forward)

    def run(*arguments: object, **options: object) -> torch.Tensor:
        for argument in (*arguments, *options.values()):
            for tensor in argument if isinstance(argument, tuple) else [argument]:
                if isinstance(tensor, torch.Tensor):
                    torch._dynamo.maybe_mark_dynamic(tensor, 1)  # Each is [1, tokens, ...].
        return compiled(*arguments, **options)

    return run


@contextmanager
def _waiting_refused() -> Iterator[None]:
    """Have torch refuse a wait for the device before CUDA does, which leaves torch 2.11's allocators unusable."""
    usual = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(usual)
