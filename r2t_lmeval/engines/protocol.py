"""What every engine takes, does and gives back, whatever runs the model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np

from r2t_lmeval.digest import digest
from r2t_lmeval.engines.delimiters import Delimiters
from r2t_lmeval.engines.settings import Sampling

if TYPE_CHECKING:  # The commands that only read results import this module, and must not load torch.
    import torch
    from PIL.Image import Image

    from r2t_lmeval.engines.identity import ModelInfo

BROKEN = -1  # The token that is chosen where the logits are not numbers, since a device cannot raise.

Block = Literal["none", "open", "closed"]  # How a context ends. "closed" is a block of ours, and not the template's.
FinishReason = Literal["stop", "length", "pause"]  # A pause is for the pipeline, which never returns one.


@dataclass(frozen=True, eq=False)
class Primer:
    """The vectors that are injected for one problem."""

    vectors: np.ndarray  # [k, D], in float32.
    rows_used: int = 0  # Of the rotation.
    legacy_name: Callable[[], str | None] = lambda: None  # What the first release's caches call it.

    @cached_property
    def identity(self) -> str:
        """The vectors alone determine the answers, whatever files and arguments they came from."""
        return digest(self.vectors.shape, self.vectors.tobytes())


@dataclass(frozen=True)
class Context:
    """What the model reads before it writes. The samples of one problem share it."""

    prompt: tuple[int, ...]  # e_in is pooled over these.
    suffix: tuple[int, ...] = ()  # The think block or its start, and any text with which the answer begins.
    primer: Primer | None = None
    primer_index: int = 0  # The first placeholder's place in the suffix.
    # Made again on demand, since the pixels of a whole task do not fit in memory.
    load_images: Callable[[], dict[str, torch.Tensor]] | None = None
    image_digest: str = ""
    # For an engine that prepares images itself: those images, and the prompt with one placeholder for each.
    images: Sequence[Image] = field(default=(), compare=False)
    unexpanded_prompt: tuple[int, ...] = ()

    def __len__(self) -> int:
        return len(self.prompt) + len(self.suffix)

    @property
    def tokens(self) -> tuple[int, ...]:
        return self.prompt + self.suffix

    def followed_by(self, tokens: Sequence[int]) -> Context:
        return replace(self, suffix=(*self.suffix, *tokens))

    @cached_property
    def prompt_identity(self) -> str:
        return digest(self.prompt, self.image_digest)

    @cached_property
    def identity(self) -> str:
        return digest(self.prompt_identity, self.suffix, self.primer and self.primer.identity, self.primer_index)


@dataclass(frozen=True)
class StopRules:
    """Where a sequence ends, and which part of it is the answer. They never change the tokens before that end."""

    budget: int  # For the trace and the answer together.
    end_tokens: tuple[int, ...]
    stop_strings: tuple[str, ...]
    delimiters: Delimiters
    thinking: bool  # There is no answer until the model closes a trace or ends.
    block: Block
    # Bounds on each of the two, where the task's own budget leaves no room for a trace.
    answer_budget: int | None = None
    trace_budget: int | None = None
    answer_start: str = ""  # The part of the answer that is in the context already.
    # Where to pause a trace, so that text can be added to it: after so many tokens, and at its closer.
    pause_after: int | None = None
    pause_at_closer: bool = False


@dataclass(frozen=True, eq=False)
class Request:
    context: Context
    rules: StopRules
    sampling: Sampling
    seed: int = 0  # Of its random numbers: a function of the run's seed, the prompt and the sample number.
    extras: dict[str, Any] = field(default_factory=dict)  # Generation arguments that only transformers implements.
    pool: bool = False  # Whether e_th is wanted.
    written: tuple[int, ...] = ()  # Its first tokens, if it has some already. They count against the budget.


@dataclass(frozen=True, eq=False)
class Completion:
    tokens: list[int]  # All that follow the context, the trace and the end token included.
    answer: str
    trace: str
    finish_reason: FinishReason
    unclosed: bool  # A trace was left unfinished, so there is nothing to grade.
    forced: bool = False  # think_budget closed the trace.
    closer_index: int | None = None  # Of the token in which the last closer begins.
    other_delimiters: Delimiters | None = None  # Those of its trace, if they were not the request's.
    # If e_th was wanted and a trace with content was closed: the tokens that it is the mean over, and e_th. An engine
    # may leave e_th out, and it is then pooled in a second pass.
    thinking_span: range | None = None
    thinking_embedding: np.ndarray | None = None

    @property
    def traced(self) -> bool:
        """Whether the model wrote a trace, closed or not."""
        return bool(self.trace)


@dataclass(frozen=True)
class ProbeScore:
    """How the model takes a context that is followed by T given tokens."""

    nll: float  # Their mean negative log-likelihood.
    log_probs: np.ndarray  # [T, V]: the distribution that each of them was drawn against.
    # These are None where nothing is injected, or the engine cannot see them.
    norm: float | None = None  # After the second layer, the largest among the injected positions.
    token_norm: float | None = None  # An ordinary token's there.
    sink: float | None = None  # After the third, the largest cosine of an injected position with the first token.


class Listener:
    """Receives an engine's work as it is done."""

    def read(self, tokens: int) -> None:
        """Some tokens of contexts were read."""

    def advance(self, tokens: int) -> None:
        """Some tokens were generated."""

    def finish(self, request: Request, completion: Completion) -> None:
        """A request was completed."""


@dataclass
class Counters:
    steps: int = 0  # Counted once for each sequence in them.
    tokens: int = 0  # Those that the steps gave.
    preempted: int = 0
    compile_seconds: float = 0.0


@dataclass
class Activity:
    """What the engines have done during one run."""

    engines: dict[str, str] = field(default_factory=dict)  # Those that ran, and why.
    counters: Counters = field(default_factory=Counters)
    generated_tokens: int = 0

    def add(self, other: Activity) -> None:
        self.engines |= other.engines
        self.generated_tokens += other.generated_tokens
        for name, count in vars(other.counters).items():
            vars(self.counters)[name] += count


class Engine(Protocol):
    def model_info(self) -> ModelInfo:
        """Describe the model as it is now. The same object comes back for as long as the model does not change."""

    def complete(self, requests: Sequence[Request], listener: Listener, activity: Activity) -> None:
        """Give each request's completion to `listener` as soon as it is finished."""

    def embed(self, contexts: Sequence[Context], spans: Sequence[range], listener: Listener) -> list[np.ndarray]:
        """Return the mean final hidden state over a span of each context's tokens (Eq. 1 and 2), in float64."""

    def score(
        self, contexts: Sequence[Context], continuations: Sequence[Sequence[int]], listener: Listener
    ) -> list[ProbeScore]:
        """Read each context with its continuation, for the probe."""
