"""The stop rules: one sequence's tokens, where its trace ends, and what its answer is."""

import re
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from r2t_lmeval.engines.delimiters import FAMILIES, OPENER_STARTS, OPENER_TOKENS, Delimiters, opened_by
from r2t_lmeval.engines.protocol import BROKEN, Completion, FinishReason, Request
from r2t_lmeval.errors import R2TError

if TYPE_CHECKING:  # A task may be loaded for a model that needs no torch.
    from transformers import PreTrainedTokenizerBase

PARTIAL_CHARACTER = "\ufffd"


class Vocabulary:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self.piece = cache(lambda token: self.decode([token]))

    def decode(self, tokens: Sequence[int]) -> str:
        """Decode with special tokens, which some families' delimiters are."""
        return str(self.tokenizer.decode(list(tokens), skip_special_tokens=False))

    def decode_plain(self, tokens: Sequence[int]) -> str:
        """Decode as users read it."""
        return str(self.tokenizer.decode(list(tokens), skip_special_tokens=True))

    def start_of(self, text: str, tokens: list[int]) -> int | None:
        """If the last token completes `text`, return the index of the token in which it begins."""
        piece = self.piece(tokens[-1])
        # Some tokenizers drop a token's leading space when it is decoded alone.
        if text[-1] not in piece and text[-1] != " " and PARTIAL_CHARACTER not in piece:
            return None
        earliest = max(len(tokens) - len(text.encode()) - 1, 0)
        if self.decode(tokens[earliest:]).count(text) <= self.decode(tokens[earliest:-1]).count(text):
            return None
        return next(start for start in range(len(tokens) - 1, earliest - 1, -1) if text in self.decode(tokens[start:]))


class ThinkingPool:
    """A running mean of hidden states that can take back its last few tokens.

    Which tokens were the closing delimiter, or the blank space before it, is known only once it is complete.
    """

    def __init__(self, longest_marker: int) -> None:
        self._total: np.ndarray | float = 0.0
        self._count = 0
        self._has_gaps = False
        self._ends: deque[tuple[int, np.ndarray | None, int]] = deque(maxlen=longest_marker + 2)

    def add(self, index: int, hidden: np.ndarray | None, blank: bool) -> None:
        """Without all of the hidden states it finds only which tokens count."""
        if blank and not self._count:
            return
        total = None
        self._has_gaps |= hidden is None
        if hidden is not None and not self._has_gaps:
            self._total = total = np.add(self._total, hidden, dtype=np.float64)
        self._count += 1
        if not blank:
            self._ends.append((index, total, self._count))

    def before(self, end: int) -> tuple[range | None, np.ndarray | None]:
        """The tokens up to the last before `end` that is not blank, and their mean. None if there are none."""
        for index, total, count in reversed(self._ends):
            if index < end:
                return range(index + 1 - count, index + 1), None if total is None else total / count
        return None, None


BLANK_START = re.compile(r"\A(?:\s*\n)?(?: (?=\S))?")  # Not indentation, which the baseline keeps.


class SequenceState:
    """A request's tokens so far, beginning with those that it has `written`."""

    def __init__(self, request: Request, vocabulary: Vocabulary) -> None:
        self.tokens: list[int] = []
        self.finish_reason: FinishReason | None = None
        self._rules = rules = request.rules
        self._vocabulary = vocabulary
        self._open_marker, self._close_marker = rules.delimiters.open_marker, rules.delimiters.close_marker
        self._opened = rules.block == "open"  # An opener awaits its closer.
        self._may_open_otherwise = not self._opened
        self._other_delimiters: Delimiters | None = None
        self._trace_start = 0
        self._last_closer: int | None = None  # The token in which it begins.
        self._answer_start = 0  # The token after it.
        self._pool = self._new_pool() if request.pool else None
        self._thinking_span: range | None = None
        self._thinking_embedding: np.ndarray | None = None
        self._opened_itself = False
        self.extend(request.written)

    @property
    def _in_trace(self) -> bool:
        """A primed model often thinks on after the injected closer, so only its own closer ends the trace."""
        return self._last_closer is None and (self._opened or self._rules.thinking)

    @property
    def may_have_answer(self) -> bool:
        """Whether a cut here could leave one."""
        return not (self._in_trace and self._rules.thinking)

    def append(self, token: int, hidden: np.ndarray | None = None) -> bool:
        """Add a token, with the hidden state that it was chosen from. Return whether the sequence is finished."""
        if token == BROKEN:
            raise R2TError("The model's logits are not finite. Load it with dtype=bfloat16 or dtype=float32.")
        tokens = self.tokens
        if self._pool and len(tokens) > self._trace_start:
            self._pool.add(len(tokens) - 1, hidden, self._vocabulary.piece(tokens[-1]).isspace())
        tokens.append(token)
        was_in_trace = self._in_trace
        self._track_delimiters()
        if self._may_open_otherwise:
            self._notice_other_opener()
        if token in self._rules.end_tokens or self._reached_stop_string():
            self.finish_reason = "stop"
        elif self._reached_pause(was_in_trace):
            self.finish_reason = "pause"
        elif self._is_out_of_budget():
            self.finish_reason = "length"
        return self.finish_reason is not None

    def extend(self, tokens: Sequence[int]) -> None:
        """Add as many of `tokens` as the rules allow."""
        for token in tokens:
            if self.finish_reason:
                return
            self.append(token)

    def completion(self) -> Completion:
        """The sequence as it stands. One that is not finished counts as cut off here."""
        rules, finish_reason = self._rules, self.finish_reason or "length"
        cut_short = self._in_trace and finish_reason != "stop"
        unclosed = cut_short or (self._opened and self._must_close())
        answer = trace = ""
        if not (cut_short and rules.thinking):
            # A model that never closes a trace shows only at its end that all of its text was the answer.
            end = self._answer_start + (rules.answer_budget or len(self.tokens))
            answer = self._answer_in(self._vocabulary.decode_plain, end)
            if end < len(self.tokens) and not unclosed and not any(stop in answer for stop in rules.stop_strings):
                finish_reason = "length"
        if self._last_closer is not None and not (rules.thinking or self._opened_itself or answer.strip()):
            answer = self._text_before_stray_closer()
        elif self._last_closer is not None or unclosed:
            trace = self._vocabulary.decode_plain(self.tokens[self._trace_start : self._last_closer]).strip()
        for stop in rules.stop_strings:
            answer = answer.partition(stop)[0]
        return Completion(
            tokens=self.tokens,
            answer=answer if trace else rules.answer_start + answer,
            trace=trace,
            finish_reason=finish_reason,
            unclosed=unclosed,
            closer_index=self._last_closer,
            other_delimiters=self._other_delimiters,
            thinking_span=self._thinking_span,
            thinking_embedding=self._thinking_embedding,
        )

    def _text_before_stray_closer(self) -> str:
        """With thinking off, a model that has seen our delimiters may put a closer after its answer."""
        parts = self._vocabulary.decode_plain(self.tokens).split(self._close_marker)
        return self._without_blank_start(next((part for part in reversed(parts) if part.strip()), ""))

    def _reached_pause(self, was_in_trace: bool) -> bool:
        rules = self._rules
        if not self._in_trace:
            return was_in_trace and rules.pause_at_closer
        return rules.pause_after is not None and len(self.tokens) >= rules.pause_after

    def _must_close(self) -> bool:
        """A base model need not close a block that we opened, and the closer of an unlisted family is a guess."""
        if self._other_delimiters:
            return self._other_delimiters in FAMILIES
        return self._rules.thinking or self._rules.block != "open"

    def _is_out_of_budget(self) -> bool:
        rules, length = self._rules, len(self.tokens)
        if length >= rules.budget:
            return True
        own_budget = rules.trace_budget if self._in_trace else rules.answer_budget
        return own_budget is not None and length - self._answer_start >= own_budget

    def _track_delimiters(self) -> None:
        closer = self._vocabulary.start_of(self._close_marker, self.tokens)
        if closer is not None:
            if self._pool:
                self._thinking_span, self._thinking_embedding = self._pool.before(closer)
                self._pool = None
            self._opened = self._may_open_otherwise = False
            self._last_closer, self._answer_start = closer, len(self.tokens)
        elif self._last_closer is None and not self._opened:
            opener = self._vocabulary.start_of(self._open_marker, self.tokens)
            if opener is None:
                return
            # With thinking off, an opener in the midst of an answer is a quotation.
            if self._rules.thinking or not self._vocabulary.decode_plain(self.tokens[:opener]).strip():
                self._open()

    def _notice_other_opener(self) -> None:
        """Follow a model that begins with a trace in delimiters other than those expected of it."""
        text = self._vocabulary.decode(self.tokens).lstrip()
        if delimiters := opened_by(text):
            self._other_delimiters, self._close_marker = delimiters, delimiters.close_marker
            self._open()
        elif len(self.tokens) >= OPENER_TOKENS or text[:1] not in OPENER_STARTS:
            self._may_open_otherwise = False

    def _open(self) -> None:
        self._opened = self._opened_itself = True
        self._may_open_otherwise = False
        self._trace_start = len(self.tokens)
        self._pool = self._pool and self._new_pool()

    def _reached_stop_string(self) -> bool:
        return not self._in_trace and any(
            self._vocabulary.start_of(stop, self.tokens) is not None
            and stop in self._answer_in(self._vocabulary.decode, len(self.tokens))
            for stop in self._rules.stop_strings
        )

    def _answer_in(self, decode: Callable[[Sequence[int]], str], end: int) -> str:
        """The text after the last closer."""
        text = decode(self.tokens[self._last_closer : end])
        if self._last_closer is not None:
            closer = decode(self.tokens[self._last_closer : self._answer_start])
            # Decoding drops a closer's special tokens, and may leave the words between them.
            is_whole = self._close_marker in closer
            text = text.rpartition(self._close_marker)[2] if is_whole else text.removeprefix(closer)
        if self._last_closer is not None or self._rules.thinking:
            return text.lstrip()  # As stock does with think_end_token.
        return self._without_blank_start(text)

    def _without_blank_start(self, text: str) -> str:
        return BLANK_START.sub("", text) if self._rules.block == "closed" else text

    def _new_pool(self) -> ThinkingPool:
        return ThinkingPool(len(self._close_marker.encode()))
