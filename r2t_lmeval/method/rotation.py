"""The map from prompt embeddings to thinking embeddings."""

from __future__ import annotations

import dataclasses
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, get_args

import numpy as np
from numpy.typing import ArrayLike

from r2t_lmeval.errors import R2TError, check_choice
from r2t_lmeval.files import write_atomically
from r2t_lmeval.method import rotation_file
from r2t_lmeval.method.procrustes import SOLVERS, OrthogonalMap
from r2t_lmeval.method.rotation_file import Origin, Provenance
from r2t_lmeval.method.spec import Pairs

if TYPE_CHECKING:  # Reading a rotation needs no torch.
    import torch

    Embeddings = ArrayLike | torch.Tensor

PAIRS = get_args(Pairs)
MIN_ROWS = 2  # One centred row is zero, and determines no rotation.


@dataclass(frozen=True, eq=False, repr=False)
class Rotation:
    """Paired embeddings, [N, D] each, and the orthogonal map fitted to them. Make one with `fit` or `load`."""

    inputs: np.ndarray
    thinking: np.ndarray
    provenance: Provenance | None = None
    solver: str = "nearest"
    pairs: str = "examples"

    def __post_init__(self) -> None:
        check_choice("solver", self.solver, SOLVERS)
        check_choice("pairs", self.pairs, PAIRS)
        if self.inputs.ndim != 2 or self.inputs.shape != self.thinking.shape or not self.width:
            raise R2TError(
                f"A rotation needs two [N, D] arrays of one shape, not {self.inputs.shape} and {self.thinking.shape}."
            )
        if self.provenance and len(self.provenance.origins) != len(self.inputs):
            raise R2TError(f"The provenance names {len(self.provenance.origins)} rows, not {len(self.inputs)}.")
        if len(self.inputs) < MIN_ROWS:
            raise R2TError(f"A rotation needs at least {MIN_ROWS} pairs, and has {len(self.inputs)}. Add more.")
        if self.pairs == "dataset_means" and len(self.benchmarks) < MIN_ROWS:
            raise R2TError(
                f"pairs=dataset_means needs rows from at least {MIN_ROWS} benchmarks besides the one evaluated, and "
                f"has {len(self.benchmarks)}. Fit on more tasks with `r2t fit`, or use pairs=examples."
            )
        _read_only(self.inputs)
        _read_only(self.thinking)

    @classmethod
    def fit(
        cls,
        inputs: Embeddings,
        thinking: Embeddings,
        *,
        solver: str = "nearest",
        pairs: str = "examples",
        provenance: Provenance | None = None,
    ) -> Rotation:
        """Fit on two [N, D] arrays or tensors: e_in and e_th of the same N problems."""
        return cls(finite_array(inputs), finite_array(thinking), provenance, solver, pairs)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Rotation:
        """Open a file, or `hf://OWNER/REPO/FILE` on the Hugging Face Hub."""
        return cls(*rotation_file.read(rotation_file.locate(os.fspath(path))))

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the file atomically. Anything but this same rotation is replaced only with `overwrite`."""
        path = Path(path).expanduser()
        if path.exists() and not overwrite and not self._is_saved_at(path):
            raise R2TError(
                f"{path} exists and is not this rotation. Choose another name, or ask to overwrite it "
                "(--overwrite, or overwrite=True in Python)."
            )
        content = rotation_file.encode(self.inputs, self.thinking, self.provenance, self.solver, self.pairs)
        write_atomically(path, content)

    def apply(self, embedding: Embeddings) -> np.ndarray:
        """Eq. 6, on [D] or [n, D]."""
        rows = finite_array(embedding)
        if rows.ndim not in (1, 2) or rows.shape[-1] != self.width:
            raise R2TError(f"This rotation takes [{self.width}] or [n, {self.width}], not {list(rows.shape)}.")
        return self._rotate(rows - self.input_mean) + self.thinking_mean

    def matrix(self) -> np.ndarray:
        """W, [D, D]."""
        return self._rotate(np.eye(self.width)).T

    def rows_unrelated_to(self, *origins: Origin) -> tuple[int, ...]:
        """The rows that share neither a benchmark nor a problem with any of `origins`."""
        if self.provenance is None:
            return tuple(range(len(self.inputs)))
        benchmarks, problems = {o.benchmark for o in origins}, {o.problem for o in origins}
        return tuple(
            row
            for row, origin in enumerate(self.provenance.origins)
            if origin.benchmark not in benchmarks and origin.problem not in problems
        )

    def select(self, rows: tuple[int, ...]) -> Rotation:
        """The rotation fitted on `rows` alone."""
        if rows == tuple(range(len(self.inputs))):
            return self  # It may be solved already.
        provenance = self.provenance and dataclasses.replace(
            self.provenance, origins=[self.provenance.origins[row] for row in rows]
        )
        return Rotation(self.inputs[list(rows)], self.thinking[list(rows)], provenance, self.solver, self.pairs)

    @property
    def width(self) -> int:
        return self.inputs.shape[1]

    @cached_property
    def benchmarks(self) -> dict[str, list[int]]:
        """The rows of each benchmark."""
        rows: dict[str, list[int]] = {}
        for row, origin in enumerate(self.provenance.origins if self.provenance else []):
            rows.setdefault(origin.benchmark, []).append(row)
        return rows

    @cached_property
    def digest(self) -> str:
        return rotation_file.content_digest(self.inputs, self.thinking, self.provenance)

    @cached_property
    def format_1_digest(self) -> str:
        """Its digest without what format 2 added, by which older files and caches know it."""
        provenance = self.provenance and self.provenance.in_format_1()
        return rotation_file.content_digest(self.inputs, self.thinking, provenance)

    @cached_property
    def input_mean(self) -> np.ndarray:
        return _read_only(self._stack(self.inputs).mean(axis=0))

    @cached_property
    def thinking_mean(self) -> np.ndarray:
        return _read_only(self._stack(self.thinking).mean(axis=0))

    @cached_property
    def _rotate(self) -> OrthogonalMap:
        source, target = self._stack(self.inputs) - self.input_mean, self._stack(self.thinking) - self.thinking_mean
        return SOLVERS[self.solver](source, target)

    def _stack(self, embeddings: np.ndarray) -> np.ndarray:
        """The rows to fit on: Algorithm 1's examples, or appendix A.2's per-dataset means."""
        if self.pairs == "examples":
            return embeddings
        return np.stack([embeddings[rows].mean(axis=0) for rows in self.benchmarks.values()])

    def _is_saved_at(self, path: Path) -> bool:
        try:
            saved = Rotation.load(path)
        except R2TError:
            return False
        is_same_fit = saved.digest in (self.digest, self.format_1_digest)
        return is_same_fit and (saved.solver, saved.pairs) == (self.solver, self.pairs)

    def __repr__(self) -> str:
        return f"Rotation({len(self.inputs)} pairs, width={self.width}, solver={self.solver}, pairs={self.pairs})"


def _read_only(array: np.ndarray) -> np.ndarray:
    """A user's function that changed one in place would change every later problem's primer."""
    array.flags.writeable = False
    return array


def finite_array(values: object) -> np.ndarray:
    if hasattr(values, "detach"):  # A torch tensor, on any device and of any dtype.
        values = values.detach().cpu().double().numpy()
    array = np.array(values, dtype=np.float64, order="C")
    if not np.isfinite(array).all():
        raise R2TError("The embeddings hold numbers that are not finite. Run the model in bfloat16 or float32.")
    return array
