"""Which rows of a rotation a problem may be primed with."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import numpy as np

from r2t_lmeval import legacy
from r2t_lmeval.digest import digest
from r2t_lmeval.errors import R2TError
from r2t_lmeval.method.rotation import Origin, Rotation
from r2t_lmeval.method.spec import HoldOut
from r2t_lmeval.problems import problem_text, statement

# All but letters, digits, a decimal point and the signs that change a sum.
PUNCTUATION = re.compile(r"[^\w+\-*/^=<>.]|_|(?<!\d)\.|\.(?!\d)")

# A row is a prompt's own if their e_in differ by less than both of these. Rounding moves e_in far less.
SHARE_OF_SPACING = 1 / 3  # Of the usual distance from a row to its nearest neighbour.
SHARE_OF_NORM = 0.1
IDENTICAL = 1e-4  # Of the norm.
SPACING_SAMPLE = 256


@dataclass(frozen=True)
class Question:
    """A problem as a rotation knows it.

    Its digests are coarser than `problems.problem_identity`: whatever is one problem there is one here, and so is a
    copy in another case or with other punctuation.
    """

    origin: Origin  # What a fit stores of it.
    text: str = ""  # Empty where only its origin is known.

    @classmethod
    def of(cls, benchmark: str, problem: str | Mapping[str, Any]) -> Self:
        """`problem` is its text, or a task's document."""
        doc = {"problem": problem} if isinstance(problem, str) else problem
        text, stated = problem_text(doc) or "", statement(doc) or ""
        plain = PUNCTUATION.sub("", unicodedata.normalize("NFKC", text).casefold())
        lists_options = not stated.startswith(text)  # Their order must then not count.
        origin = Origin(benchmark, _text_digest(stated if lists_options else text), digest(plain or text)[:16])
        return cls(origin, text)

    @property
    def text_digest(self) -> str:
        return _text_digest(self.text)

    def digests(self, *, format_1: bool) -> set[str]:
        """All that a row of this problem may have been stored under."""
        texts = [self.text, *legacy.spellings(self.text)] if format_1 else [self.text]
        return {self.origin.problem, self.origin.wording, *map(_text_digest, filter(None, texts))} - {""}

    @property
    def benchmark(self) -> str:
        return self.origin.benchmark


class LeaveOut:
    """Leaves out a problem's own row and, unless `hold_out` is "problem", those of its benchmark."""

    def __init__(self, rotation: Rotation, hold_out: HoldOut) -> None:
        self._rotation = rotation
        self._hold_out = hold_out
        self._other_names: dict[str, set[str]] = {}
        self._rows_by_digest: dict[str, list[int]] = {}
        self._wordings: dict[str, set[str]] = {}  # Of each fitted benchmark's problems, where the file lists them.
        if provenance := rotation.provenance:
            for row, origin in enumerate(provenance.origins):
                self._rows_by_digest.setdefault(origin.problem, []).append(row)
                self._rows_by_digest.setdefault(origin.wording, []).append(row)
            for source in provenance.sources:
                self._wordings.setdefault(source.benchmark, set()).update(source.wordings)

    def recognise(self, questions: Collection[Question]) -> None:
        """Given all of a task's problems, find the fitted benchmarks that are this one under another name."""
        own_rows = self.rows_of(questions)
        wordings = {question.origin.wording or question.origin.problem for question in questions}
        for fitted, rows in self._rotation.benchmarks.items():
            shared_rows = len(own_rows.intersection(rows))
            if listed := self._wordings.get(fitted):
                shared = len(wordings & listed)
                is_part = 2 * shared > len(wordings) or (shared > 1 and 10 * shared >= len(wordings))
            else:  # The rows are a small sample of their benchmark, so a part of it shares only a few.
                is_part = 2 * shared_rows > len(wordings) or shared_rows > 1
            if is_part or 2 * shared_rows > len(rows):
                # Several tasks may be variants of one benchmark, and each adds to what the others found.
                for benchmark in {question.benchmark for question in questions}:
                    self._other_names.setdefault(benchmark, set()).add(fitted)

    def rows_left(self, questions: Collection[Question], inputs: np.ndarray | None = None) -> tuple[int, ...]:
        """The rows that all of `questions` may use. Without their e_in, [n, D], rows are known by their text alone."""
        left_out = self.rows_of(questions)
        if inputs is not None:
            left_out |= _neighbourhoods(self._rotation).rows_around(inputs)
        if self._hold_out == "benchmark":
            for benchmark in {question.benchmark for question in questions}:
                for name in (benchmark, *self._other_names.get(benchmark, ())):
                    left_out.update(self._rotation.benchmarks.get(name, ()))
        return tuple(row for row in range(len(self._rotation.inputs)) if row not in left_out)

    def rows_of(self, questions: Iterable[Question]) -> set[int]:
        """The rows that were fitted on these problems, by their text."""
        format_1 = "" in self._rows_by_digest  # Its rows have no wording.
        digests = {known_as for question in questions for known_as in question.digests(format_1=format_1)}
        return {row for known_as in digests for row in self._rows_by_digest.get(known_as, ())}


def match_rows(rotation: Rotation, problems: Sequence[str | Mapping[str, Any]]) -> list[int | None]:
    """For each row of a rotation, the index in `problems` of the one that it was fitted on, or None if it is not there.

    A problem is its text, or a dict that has the text as `problem` or `question`.
    """
    if rotation.provenance is None:
        raise R2TError("This rotation was made from arrays, so its rows are in their order and name no problems.")
    questions = list(enumerate(Question.of("", each) for each in problems))[::-1]  # So that the first copy wins.
    indices = {known_as: index for index, each in questions for known_as in each.digests(format_1=True)}
    indices |= {each.origin.problem: index for index, each in questions}
    return [indices.get(origin.problem, indices.get(origin.wording)) for origin in rotation.provenance.origins]


class _Neighbourhoods:
    """The space around each row's e_in, within which a prompt counts as that row's own."""

    def __init__(self, inputs: np.ndarray) -> None:
        self._inputs = inputs
        self._norms = np.linalg.norm(inputs, axis=1)
        distances = self._distances(inputs[:: len(inputs) // SPACING_SAMPLE + 1])
        distances[distances <= IDENTICAL * self._norms] = np.inf
        spacing = np.median(distances.min(axis=1))
        self._radii = np.clip(SHARE_OF_SPACING * spacing, IDENTICAL * self._norms, SHARE_OF_NORM * self._norms)

    def rows_around(self, points: np.ndarray) -> set[int]:
        return set(np.flatnonzero((self._distances(points) <= self._radii).any(axis=0)).tolist())

    def _distances(self, points: np.ndarray) -> np.ndarray:
        """From each point to each row's e_in, [n, N]."""
        squares = (points**2).sum(axis=1)[:, None] + self._norms**2 - 2 * points @ self._inputs.T
        return np.sqrt(squares.clip(min=0))


@lru_cache(1)  # Kept between calls of `generate` and `primed`, which often come in a loop.
def _neighbourhoods(rotation: Rotation) -> _Neighbourhoods:
    return _Neighbourhoods(rotation.inputs)


def _text_digest(text: str) -> str:
    return digest("".join(text.split()))[:32]
