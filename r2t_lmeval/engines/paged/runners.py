"""Launching steps: one operation at a time, or compiled, from CUDA graphs and ahead of the host."""

import gc
import math
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from r2t_lmeval.engines.paged.cache import upload
from r2t_lmeval.engines.paged.stepper import Stepper
from r2t_lmeval.runtime import garbage_collection_paused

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

    def launch(self, slots: list[int], drafts: int, pooling: bool) -> PendingResult:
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

    def launch(self, slots: list[int], drafts: int, pooling: bool) -> PendingResult:
        count, size = len(slots), padded_size(len(slots))
        step = self._steps[size, drafts]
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
            self._stepper.step(slots, drafts)  # Compiles. On padding alone, it changes no sequence.
            capture = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
            with capture, _waiting_refused():
                tokens, hidden = self._stepper.step(slots, drafts)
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
