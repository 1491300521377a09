"""Which rows of a rotation a problem may be primed with."""

import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from r2t_lmeval.digest import digest
from r2t_lmeval.method.rotation import Rotation
from r2t_lmeval.method.rotation_file import Origin
from r2t_lmeval.method.spec import HoldOut

# All but letters, digits, a decimal point and the signs that change a sum.
PUNCTUATION = re.compile(r"[^\w+\-*/^=<>.]|_|(?<!\d)\.|\.(?!\d)")
CLOSING_MARKS = " \t\r\n.?!"
# A row is a prompt's own if their e_in differ by less than both of these. Rounding moves e_in far less.
SHARE_OF_SPACING = 1 / 3  # Of the usual distance from a row to its nearest neighbour.
SHARE_OF_NORM = 0.1
IDENTICAL = 1e-4  # Of the norm.
SPACING_SAMPLE = 256


@dataclass(frozen=True)
class Question:
    """A problem that is put to the model, and the benchmark that it is put in."""

    benchmark: str
    text: str

    @cached_property
    def origin(self) -> Origin:
        plain = PUNCTUATION.sub("", unicodedata.normalize("NFKC", self.text).casefold())
        return Origin(self.benchmark, _text_digest(self.text), digest(plain or self.text)[:16])

    @cached_property
    def digests(self) -> frozenset[str]:
        """All that a row of this problem may be known by. A format 1 row has only the digest of its exact text."""
        unmarked = self.text.rstrip(CLOSING_MARKS)
        variants = [unmarked, f"{unmarked}.", f"{unmarked}?"]
        return frozenset([self.origin.problem, self.origin.wording, *map(_text_digest, variants)])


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
        own_rows = set().union(*map(self._rows_by_text, questions))
        wordings = {question.origin.wording for question in questions}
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

    def rows_for(self, question: Question, input_embedding: np.ndarray | None = None) -> tuple[int, ...]:
        """The rows that are left. Without e_in, a row is known by its text alone."""
        left_out = self._rows_by_text(question)
        if input_embedding is not None:
            left_out |= _neighbourhoods(self._rotation).rows_around(input_embedding)
        if self._hold_out == "benchmark":
            for name in (question.benchmark, *self._other_names.get(question.benchmark, ())):
                left_out.update(self._rotation.benchmarks.get(name, ()))
        return tuple(row for row in range(len(self._rotation.inputs)) if row not in left_out)

    def _rows_by_text(self, question: Question) -> set[int]:
        return {row for known_as in question.digests for row in self._rows_by_digest.get(known_as, ())}


class _Neighbourhoods:
    """The space around each row's e_in, within which a prompt counts as that row's own."""

    def __init__(self, inputs: np.ndarray) -> None:
        self._inputs = inputs
        self._norms = np.linalg.norm(inputs, axis=1)
        distances = self._distances(inputs[:: len(inputs) // SPACING_SAMPLE + 1])
        distances[distances <= IDENTICAL * self._norms] = np.inf
        spacing = np.median(distances.min(axis=1))
        self._radii = np.clip(SHARE_OF_SPACING * spacing, IDENTICAL * self._norms, SHARE_OF_NORM * self._norms)

    def rows_around(self, point: np.ndarray) -> set[int]:
        (distances,) = self._distances(point[None])
        return set(np.flatnonzero(distances <= self._radii).tolist())

    def _distances(self, points: np.ndarray) -> np.ndarray:
        """From each point to each row's e_in, [n, N]."""
        squares = (points**2).sum(axis=1)[:, None] + self._norms**2 - 2 * points @ self._inputs.T
        return np.sqrt(squares.clip(min=0))


@lru_cache(1)  # Kept between calls of `generate` and `primed`, which often come in a loop.
def _neighbourhoods(rotation: Rotation) -> _Neighbourhoods:
    return _Neighbourhoods(rotation.inputs)


def _text_digest(text: str) -> str:
    """Copies of a problem differ in their spacing, which is therefore left out."""
    return digest("".join(text.split()))[:32]
