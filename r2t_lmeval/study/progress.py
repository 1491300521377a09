"""One progress bar for a whole study, with the time left."""

import sys
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from statistics import fmean

from tqdm import tqdm

from r2t_lmeval.engines.protocol import Completion, Listener, Request

FORMAT = "{percentage:3.0f}%|{bar:12}| {n_fmt} of about {total_fmt} tokens, {remaining} left: {desc}"
LEAST_LEFT = 0.25  # The share of a usual answer that an unfinished one is taken to need yet.


@dataclass(frozen=True)
class Stage:
    """A cell, or the fit's traces."""

    answers: int
    kind: Hashable  # Stages of one kind, such as a task in a mode, have answers of about one length.


class StudyProgress(Listener):
    """Counts tokens, since answers differ greatly in length. Each finished stage corrects the estimate for its kind."""

    def __init__(self, *, hidden: bool) -> None:
        self._waiting: dict[Hashable, Stage] = {}
        self._lengths: dict[Hashable, float] = {}
        self._waiting_tokens = 0.0
        self._running = Stage(0, None)
        self._processes = 1
        self._spent = 0  # On the running stage.
        self._finished: list[int] = []  # The lengths of its answers.
        self._hidden = hidden
        self._bar: tqdm | None = None  # Made at the first token, so that loading does not count as slow generation.
        self._title = ""

    def expect(self, key: Hashable, stage: Stage, tokens_each: float) -> None:
        """Note a stage to come, or what is left of one."""
        self._waiting[key] = stage
        self._lengths.setdefault(stage.kind, tokens_each)

    @contextmanager
    def running(self, key: Hashable, title: str, processes: int) -> Iterator[None]:
        """Only this process's share is seen, and the others are taken to keep pace."""
        self._running, self._title, self._processes = self._waiting.pop(key), title, processes
        self._spent, self._finished = 0, []
        self._waiting_tokens = sum(stage.answers * self._lengths[stage.kind] for stage in self._waiting.values())
        yield
        if self._finished:
            self._lengths[self._running.kind] = fmean(self._finished)
        self._running = replace(self._running, answers=0)

    def advance(self, tokens: int) -> None:
        tokens *= self._processes
        self._spent += tokens
        if self._bar is None:
            self._bar = tqdm(
                total=tokens + self.tokens_left(),
                desc=self._title,
                bar_format=FORMAT,
                unit_scale=True,
                smoothing=0,
                delay=0,
                miniters=1,
                mininterval=0.1 if sys.stderr.isatty() else 30,
                disable=self._hidden,
            )
        self._bar.total = self._bar.n + tokens + self.tokens_left()
        self._bar.set_description_str(self._title, refresh=False)
        self._bar.update(tokens)

    def finish(self, request: Request, completion: Completion) -> None:
        self._finished.append(len(completion.tokens))

    def tokens_left(self) -> float:
        answers, length = self._running.answers, self._lengths[self._running.kind]
        unfinished = max(answers - len(self._finished) * self._processes, 0)
        own = min(max(answers * length - self._spent, LEAST_LEFT * unfinished * length), unfinished * length)
        return own + self._waiting_tokens

    def say(self, message: str) -> None:
        if not self._hidden:
            tqdm.write(message, file=sys.stderr)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.total = self._bar.n + self.tokens_left()
            self._bar.close()
