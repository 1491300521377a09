"""The request and the completion that all engines share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np
from PIL.Image import Image

from r2t_lmeval.digest import digest
from r2t_lmeval.engines.delimiters import Delimiters
from r2t_lmeval.engines.settings import Sampling
from r2t_lmeval.method.primer import Primer

if TYPE_CHECKING:
    import torch

    from r2t_lmeval.engines.identity import Weights

Block = Literal["none", "open", "closed"]  # How a context ends. "closed" is the primer's block alone.


@dataclass(frozen=True)
class Context:
    """What the model reads before it writes. The samples of one problem share it."""

    prompt: tuple[int, ...]  # e_in is pooled over these.
    suffix: tuple[int, ...] = ()  # The think block, or its start: the template's own, or ours.
    primer: Primer | None = None
    primer_index: int = 0  # The first placeholder's place in the suffix.
    # Made again on demand, since the pixels of a whole task do not fit in memory.
    load_images: Callable[[], dict[str, "torch.Tensor"]] | None = None
    image_digest: str = ""
    # For an engine that prepares images itself: those images, and the prompt with one placeholder for each.
    images: Sequence[Image] = field(default=(), compare=False)
    unexpanded_prompt: tuple[int, ...] = ()

    def __len__(self) -> int:
        return len(self.prompt) + len(self.suffix)

    @property
    def tokens(self) -> tuple[int, ...]:
        return self.prompt + self.suffix

    def prompt_alone(self) -> "Context":
        return replace(self, suffix=(), primer=None, primer_index=0)

    @cached_property
    def prompt_identity(self) -> str:
        return digest(self.prompt, self.image_digest)

    @cached_property
    def identity(self) -> str:
        return digest(self.prompt_identity, self.suffix, self.primer and self.primer.identity, self.primer_index)


@dataclass(frozen=True)
class StopRules:
    budget: int  # For the trace and the answer together.
    end_tokens: tuple[int, ...]
    stop_strings: tuple[str, ...]
    delimiters: Delimiters
    thinking: bool  # There is no answer until the model closes a trace or ends.
    block: Block
    # Bounds on each of the two, where the task's own budget leaves no room for a trace.
    answer_budget: int | None = None
    trace_budget: int | None = None


@dataclass(frozen=True, eq=False)
class Request:
    context: Context
    rules: StopRules
    sampling: Sampling
    seed: int = 0  # Of its random numbers: a function of the run's seed, the prompt and the sample number.
    extras: dict[str, Any] = field(default_factory=dict)  # Generation arguments that only transformers implements.
    pool: bool = False  # Whether e_th is wanted.


@dataclass(frozen=True, eq=False)
class Completion:
    tokens: list[int]  # All that were generated, the trace and the end token included.
    answer: str
    trace: str
    finish_reason: Literal["stop", "length"]
    unclosed: bool  # A trace was left unfinished, so there is nothing to grade.
    thinking_embedding: np.ndarray | None = None  # Only if it was wanted, and a trace with content was closed.
    other_delimiters: Delimiters | None = None  # Those of its trace, if they were not the request's.

    @property
    def traced(self) -> bool:
        """Whether the model wrote a trace, closed or not."""
        return bool(self.trace)


class Listener:
    """Receives an engine's work as it is done."""

    def advance(self, tokens: int) -> None:
        """Some tokens were generated."""

    def finish(self, request: Request, completion: Completion) -> None:
        """A request was completed."""


@dataclass
class Counters:
    steps: int = 0  # Counted once for each sequence in them.
    tokens: int = 0
    preempted: int = 0
    compile_seconds: float = 0.0

    def add(self, other: "Counters") -> None:
        self.steps += other.steps
        self.tokens += other.tokens
        self.preempted += other.preempted
        self.compile_seconds += other.compile_seconds


@dataclass
class Activity:
    """What the engines have done during one run."""

    engines: dict[str, str] = field(default_factory=dict)  # Those that ran, and why.
    counters: Counters = field(default_factory=Counters)


@dataclass(frozen=True)
class ModelIdentity:
    """What determines a model's behaviour, under any name. Two runs are of one model if all of it agrees."""

    weights: str  # A digest, which is the same in float32 and bfloat16.
    config: dict[str, Any]  # The language model's, less what cannot change an answer.
    compute_dtype: str
    adapters: str = ""  # A digest of their settings, if it has any.
    custom_code: str = ""  # A hook or a module of the user's. If there is one, the rest does not identify the model.


@dataclass(frozen=True)
class ModelInfo:
    """The model that an engine holds, as far as callers may know it."""

    weights: "Weights"
    backend: str  # "hf" or "vllm".
    device: str  # In words, for the log.
    arithmetic: str  # The dtype that it computes in.
    # Whatever else changes its answers, for cache keys. Entries are saved under the first, and sought under each.
    cache_variants: tuple[object, ...]


@dataclass(frozen=True)
class ProbeScore:
    """How the model takes a context that is followed by given tokens."""

    surprise: float  # Their mean negative log-likelihood.
    # The residual stream's norm after the second layer: the largest among the injected positions, and an ordinary
    # token's. None where nothing is injected, or the engine cannot see it.
    norm: float | None = None
    token_norm: float | None = None


class Engine(Protocol):
    def held_model(self) -> ModelInfo:
        """Say what model it holds."""

    def complete(self, requests: Sequence[Request], listener: Listener, activity: Activity) -> None:
        """Give each request's completion to `listener` as soon as it is finished."""

    def embed_prompts(self, contexts: Sequence[Context]) -> list[np.ndarray]:
        """Return each context's e_in (Eq. 1), in float64."""

    def read(self, contexts: Sequence[Context], continuations: Sequence[Sequence[int]]) -> list[ProbeScore] | None:
        """Read each context with its continuation, for the probe. None if the engine cannot."""


class _Collector(Listener):
    def __init__(self) -> None:
        self.completions: dict[Request, Completion] = {}

    def finish(self, request: Request, completion: Completion) -> None:
        self.completions[request] = completion


def complete_all(engine: Engine, requests: Sequence[Request]) -> list[Completion]:
    """Return each request's completion, with no cache, record or progress bar."""
    collector = _Collector()
    engine.complete(requests, collector, Activity())
    return [collector.completions[request] for request in requests]
