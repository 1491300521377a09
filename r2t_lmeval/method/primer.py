"""The vectors that go between the think delimiters: the paper's, a control's or the user's."""

import os
import runpy
from collections.abc import Callable, Collection
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Self

import numpy as np

from r2t_lmeval import legacy
from r2t_lmeval.digest import digest, seed_from
from r2t_lmeval.engines.protocol import Primer
from r2t_lmeval.errors import R2TError, check_count
from r2t_lmeval.method.leave_out import LeaveOut, Question
from r2t_lmeval.method.rotation import MIN_ROWS, Rotation, finite_array
from r2t_lmeval.method.spec import USER_FUNCTION, MethodSpec

RotationLike = Rotation | str | os.PathLike[str] | None
PrimerFunction = Callable[[np.ndarray, Rotation | None], object]
TokenMixer = Callable[[np.ndarray], np.ndarray]

MAX_POSITIONS = 1024
FITS_KEPT = 8


@dataclass(frozen=True)
class Method:
    """A spec together with what it names: the rotation, and any function of the user's."""

    spec: MethodSpec
    rotation: Rotation | None = None
    function: PrimerFunction | None = None

    @classmethod
    def load(cls, rotation: RotationLike, **arguments: object) -> Self:
        """Check the arguments, and open the files that they name. No weights are needed yet."""
        name = None if str(rotation).lower() == "none" else str(rotation)
        spec = MethodSpec.parse({"rotation": name, **arguments})
        if name is None:
            if spec.has_vectors and spec.needs_fit:
                asked = "drop_outliers" if USER_FUNCTION.fullmatch(spec.primer) else f"primer={spec.primer}"
                raise R2TError(f"rotation=none is the unprimed baseline. For {asked}, name a rotation.")
            return cls(spec, function=load_function(spec.primer))
        loaded = rotation if isinstance(rotation, Rotation) else Rotation.load(name)
        check_count("drop_outliers", spec.drop_outliers, 0, loaded.width - 1)
        if spec.solver or spec.pairs:  # A copy would have to be solved again.
            loaded = replace(loaded, solver=spec.solver or loaded.solver, pairs=spec.pairs or loaded.pairs)
        in_force = {
            "solver": loaded.solver,
            "pairs": loaded.pairs,
            "hold_out": spec.hold_out if loaded.benchmarks else "problem",
            "enable_thinking": _thinking(spec, loaded),
        }
        return cls(spec.model_copy(update=in_force), loaded, load_function(spec.primer))

    def but(self, **arguments: object) -> Self:
        """The same method with other values, which are not checked."""
        return replace(self, spec=self.spec.model_copy(update=arguments))


class Priming:
    """Gives each problem a primer that was fitted without it."""

    def __init__(self, method: Method, mix_tokens: TokenMixer | None = None) -> None:
        """Only primer=soft needs `mix_tokens`."""
        self._spec, self._rotation, self._function = method.spec, method.rotation, method.function
        self._mix_tokens = mix_tokens
        self._fit = lru_cache(FITS_KEPT)(self._fit_rows)

    def for_spec(self, spec: MethodSpec) -> Priming:
        """The same rows and fits, for a spec that only makes other vectors from them."""
        changed = copy(self)
        changed._spec = spec
        return changed

    def prepare(self, questions: Collection[Question]) -> None:
        """Take note of all of a task's problems, whatever part is run. Raises if too few rows are left for them."""
        if questions and self._rotation and self._spec.has_vectors:
            self._leave_out.recognise(questions)
            self._fit(self._rows_for(next(iter(questions)), None), 0)

    def primer_for(self, question: Question, e_in: np.ndarray, seed: int) -> Primer:
        if self._rotation is None:
            return Primer((self._spec.scale * self._users_vectors(e_in, None)).astype(np.float32))
        rows = self._rows_for(question, e_in[None])
        rotation = self._fit(rows, seed)
        noise_seed = seed_from(seed, question.text_digest)
        vectors = self._spec.scale * np.atleast_2d(self._vectors(e_in, rotation, noise_seed))
        outliers = np.argsort(-np.abs(rotation.thinking_mean), kind="stable")[: self._spec.drop_outliers]
        vectors[:, outliers] = 0
        legacy_name = partial(self._legacy_name, rows, seed, noise_seed)
        return Primer(vectors.astype(np.float32), len(rotation.inputs), legacy_name)

    def _vectors(self, e_in: np.ndarray, rotation: Rotation, noise_seed: int) -> np.ndarray:
        if self._function:
            return self._users_vectors(e_in, rotation)
        if self._spec.primer == "input":
            return e_in
        if self._spec.primer == "mean":
            return rotation.thinking_mean
        rotated = rotation.apply(e_in)
        if self._spec.primer == "random":
            noise = np.random.default_rng(noise_seed).standard_normal(len(rotated))
            return noise * np.linalg.norm(rotated) / np.linalg.norm(noise)
        if self._spec.primer == "soft":
            assert self._mix_tokens is not None
            return self._mix_tokens(rotated)
        return rotated

    def _users_vectors(self, e_in: np.ndarray, rotation: Rotation | None) -> np.ndarray:
        assert self._function is not None
        try:
            returned = self._function(e_in.copy(), rotation)
        except AttributeError as error:
            if rotation is None and error.obj is None:
                raise R2TError(f"primer={self._spec.primer} uses its rotation, so it needs rotation=FILE.") from error
            raise
        wanted = f"primer={self._spec.primer} must return finite numbers, as [{len(e_in)}] or [k, {len(e_in)}]"
        try:
            vectors = np.atleast_2d(finite_array(returned))
        except (R2TError, TypeError, ValueError) as error:
            raise R2TError(f"{wanted}, not {returned!r:.60}.") from error
        if vectors.shape[1:] != e_in.shape or not 1 <= len(vectors) <= MAX_POSITIONS:
            raise R2TError(f"{wanted} with k from 1 to {MAX_POSITIONS}, not {list(vectors.shape)}.")
        return vectors

    @cached_property
    def _leave_out(self) -> LeaveOut:
        assert self._rotation is not None
        return LeaveOut(self._rotation, self._spec.hold_out)

    def _rows_for(self, question: Question, inputs: np.ndarray | None) -> tuple[int, ...]:
        assert self._rotation is not None
        rows = self._leave_out.rows_left([question], inputs)
        if len(rows) >= MIN_ROWS:
            return rows
        cure = "A problem is never primed with its own row, so fit on more problems."
        if self._spec.hold_out == "benchmark":
            cure = (
                "A benchmark is never primed with its own problems, so run `r2t fit` on other tasks as well. "
                "With hold_out=problem, only each problem's own row is left out."
            )
        raise R2TError(
            f"Too few rows are left to fit a rotation for {question.benchmark}: {len(rows)} of "
            f"{len(self._rotation.inputs)}. {cure}"
        )

    def _fit_rows(self, rows: tuple[int, ...], seed: int) -> Rotation:
        whole, spec = self._rotation, self._spec
        assert whole is not None
        if not spec.max_pairs and spec.primer != "shuffled":
            return whole.select(rows)
        # Drawn by content, so that neither the order of the rows nor those left out change the draw.
        drawn = sorted(rows, key=lambda row: digest(seed, whole.inputs[row].tobytes()))
        rotation = whole.select(tuple(drawn[: spec.max_pairs]))
        if spec.primer == "shuffled":
            return replace(rotation, thinking=np.roll(rotation.thinking, 1, axis=0))  # No pair stays together.
        return rotation

    def _legacy_name(self, rows: tuple[int, ...], seed: int, noise_seed: int) -> str | None:
        treatment, changed = self._spec.treatment(), set(self._spec.model_dump(exclude_defaults=True))
        return legacy.primer_name(treatment, changed, lambda: self._fit(rows, seed).legacy_digest, noise_seed)


def load_function(primer: str) -> PrimerFunction | None:
    """The user's function that `primer` names, if it names one."""
    named = USER_FUNCTION.fullmatch(primer)
    if not named:
        return None
    path = Path(named["file"]).expanduser()
    if not path.is_file():
        raise R2TError(f"primer={primer} names a file that does not exist. Check the path.")
    function = runpy.run_path(str(path)).get(named["name"])  # Not an import, whose bytecode can outlive an edit.
    if not callable(function):
        raise R2TError(f"{path} has no function {named['name']}. Define it as `def {named['name']}(e_in, rotation)`.")
    return function


def _thinking(spec: MethodSpec, rotation: Rotation) -> bool | None:
    if rotation.provenance is None:
        return spec.enable_thinking
    fitted_mode = rotation.provenance.mode
    thinking = fitted_mode == "reasoning"
    if spec.enable_thinking not in (None, thinking):
        raise R2TError(
            f"The rotation was fitted for {fitted_mode} mode, but enable_thinking={spec.enable_thinking}. "
            f"Drop enable_thinking, or fit again with --mode {'base' if thinking else 'reasoning'}."
        )
    return thinking
