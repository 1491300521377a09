"""Continuous batching: who runs, who waits, and who is preempted when the cache is full."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from r2t_lmeval.engines.paged.cache import PAGE, WIDEST_STEP, PagedCache, pages_for
from r2t_lmeval.engines.paged.drafting import DraftPolicy
from r2t_lmeval.engines.paged.stepper import EagerRunner, PendingResult, Stepper
from r2t_lmeval.engines.prefill import PromptReader
from r2t_lmeval.engines.protocol import Context, Counters, Listener, Request
from r2t_lmeval.engines.sequence import SequenceState

RECOMPUTED_TOKENS = 1024  # Per pass, on a GPU and in a model without windows.
GROWTH_SHARE = 256  # A sequence is admitted with room to grow by this fraction of the cache.


@dataclass(eq=False)
class ScheduledSequence:
    """One request while it waits, runs or is preempted."""

    request: Request
    state: SequenceState
    budget: int  # It leaves with this many tokens: fewer than its request allows, if the cache holds no more.
    limit: int  # The most positions it can ever use, since steps may be launched past its end.
    slot: int = -1
    reserved: int = 0  # Its pages reach this far.

    @property
    def context(self) -> Context:
        return self.request.context

    @property
    def cached(self) -> int:
        """Positions in the cache, as far as the host knows."""
        return len(self.context) + max(len(self.state.tokens) - 1, 0)

    @property
    def is_done(self) -> bool:
        return bool(self.state.finish_reason) or len(self.state.tokens) >= self.budget


@dataclass(frozen=True)
class LaunchedStep:
    sequences: list[ScheduledSequence]
    drafts: int
    result: PendingResult


class Scheduler:
    def __init__(
        self,
        reader: PromptReader,
        stepper: Stepper,
        runner: EagerRunner,
        cache: PagedCache,
        policy: DraftPolicy,
        listener: Listener,
        counters: Counters,
    ) -> None:
        self._counters = counters
        self._reader = reader
        self._stepper = stepper
        self._runner = runner
        self._cache = cache
        self._policy = policy
        self._listener = listener
        self._waiting: deque[ScheduledSequence] = deque()
        self._running: list[ScheduledSequence] = []
        self._in_flight: deque[LaunchedStep] = deque()
        self._free_slots = list(range(stepper.slots))
        self._room_was_made = True

    def run(self, sequences: Sequence[ScheduledSequence]) -> None:
        """The reader must expect these sequences' contexts."""
        self._waiting.extend(sequences)
        while self._waiting or self._running:
            if self._room_was_made:
                self._room_was_made = False
                self._admit(self._take_admissible())
            if self._running:
                self._step()
        self._collect(0)

    def _step(self) -> None:
        drafts = self._policy.choose(len(self._running), self._cache.bytes_in_use())
        ahead = 1 + drafts.count + sum(1 + step.drafts for step in self._in_flight)
        if all(self._reserve(sequence, sequence.cached, sequence.cached + ahead) for sequence in self._running):
            self._cache.flush()
            sequences = list(self._running)
            pooling = any(sequence.request.pool for sequence in sequences)
            result = self._runner.launch([sequence.slot for sequence in sequences], drafts, pooling)
            self._in_flight.append(LaunchedStep(sequences, drafts.count, result))
            self._collect(self._runner.lag)
        elif self._in_flight:
            self._collect(0)  # What is in flight may finish a sequence, and must not outlive one that is preempted.
        else:
            cheapest = min(self._running, key=lambda sequence: sequence.cached)
            self._release(cheapest)
            self._waiting.appendleft(cheapest)
            self._counters.preempted += 1

    def _collect(self, keep: int) -> None:
        """Read results until `keep` steps remain in flight."""
        while len(self._in_flight) > keep:
            step = self._in_flight.popleft()
            rows, hidden = step.result()
            states = None if hidden is None else hidden.float().numpy()
            steps = tokens = 0
            for row, (sequence, (count, *chosen)) in enumerate(zip(step.sequences, rows.tolist(), strict=True)):
                if sequence.is_done:
                    continue  # It ran one step past its end.
                steps += 1
                for column, token in enumerate(chosen[:count]):
                    tokens += 1
                    if self._append(sequence, token, None if states is None else states[row, column]):
                        break
            self._counters.steps += steps
            self._counters.tokens += tokens
            self._listener.advance(tokens)
            if step.drafts and steps:
                self._policy.observe(steps, tokens)

    def _append(self, sequence: ScheduledSequence, token: int, hidden: np.ndarray | None = None) -> bool:
        if sequence.state.append(token, hidden):
            self._listener.finish(sequence.request, sequence.state.completion())
        if is_done := sequence.is_done:
            self._release(sequence)
        return is_done

    def _take_admissible(self) -> list[ScheduledSequence]:
        tables = self._cache.tables.values()
        growth = max(max(table.capacity for table in tables) // GROWTH_SHARE, 1) * PAGE
        room = {table.window: table.capacity for table in tables}
        fitting = 0
        for sequence in [*self._running, *islice(self._waiting, len(self._free_slots))]:
            for window in room:
                room[window] -= pages_for(min(sequence.cached + growth, sequence.limit), window)
            if min(room.values()) < 0:
                break
            fitting += 1
        count = fitting - len(self._running)
        # A prefill holds up every running sequence, so a large batch takes newcomers several at a time.
        if count < min(len(self._waiting), 1 + len(self._running) // 16):
            return []
        return [self._waiting.popleft() for _ in range(count)]

    def _admit(self, sequences: list[ScheduledSequence]) -> None:
        for batch in self._reader.batches(sequence.context for sequence in sequences):
            logits, keys_and_values = self._reader.prefill(batch)
            self._listener.read(sum(map(len, batch)))
            row_of = {context.identity: row for row, context in enumerate(batch)}
            rows = {
                sequence: row_of[sequence.context.identity]
                for sequence in sequences
                if sequence.context.identity in row_of
            }
            for sequence in rows:
                sequence.slot, sequence.reserved = self._free_slots.pop(), 0
                self._running.append(sequence)
                self._reserve_admitted(sequence, len(sequence.context), len(sequence.context))
            places = [(row, sequence.slot, len(sequence.context)) for sequence, row in rows.items()]
            self._cache.load(keys_and_values, places)
            requests = [sequence.request for sequence in rows]
            tokens = self._stepper.first_tokens(logits[list(rows.values())], requests)
            del logits, keys_and_values
            for sequence, token in zip(rows, tokens, strict=True):
                if sequence.state.tokens:
                    self._recompute(sequence)
                else:
                    self._listener.advance(1)
                    if self._append(sequence, token):
                        continue
                self._stepper.start(sequence.slot, sequence.request, sequence.state.tokens)
        self._running.sort(key=lambda sequence: -sequence.cached)  # Like lengths side by side pad least.

    def _recompute(self, sequence: ScheduledSequence) -> None:
        """Read the tokens of a sequence that is continued, or was preempted: swapping would need host memory."""
        known = sequence.state.tokens[:-1]
        may_be_wide = self._stepper.device.type == "cuda" and not any(self._cache.tables)
        size = min(RECOMPUTED_TOKENS, self._reader.batch_tokens) if may_be_wide else WIDEST_STEP
        for offset in range(0, len(known), size):
            start, chunk = len(sequence.context) + offset, known[offset : offset + size]
            self._reserve_admitted(sequence, start, start + len(chunk))
            self._cache.flush()
            self._stepper.feed(sequence.slot, start, chunk)
            self._listener.read(len(chunk))

    def _reserve(self, sequence: ScheduledSequence, cached: int, length: int) -> bool:
        if length > sequence.reserved:
            if not self._cache.reserve(sequence.slot, cached, length):
                return False
            sequence.reserved = math.ceil(length / PAGE) * PAGE
        return True

    def _reserve_admitted(self, sequence: ScheduledSequence, cached: int, length: int) -> None:
        if not self._reserve(sequence, cached, length):
            raise RuntimeError("A sequence was admitted without room in the cache.")

    def _release(self, sequence: ScheduledSequence) -> None:
        self._running.remove(sequence)
        self._cache.release(sequence.slot)
        self._free_slots.append(sequence.slot)
        self._room_was_made = self._room_was_made or sequence.is_done
