"""The map from prompt embeddings to thinking embeddings (Eq. 4 to 6)."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, get_args

import numpy as np
from numpy.typing import ArrayLike

from r2t_lmeval import legacy
from r2t_lmeval.errors import R2TError, check_choice
from r2t_lmeval.files import write_atomically
from r2t_lmeval.method import rotation_file
from r2t_lmeval.method.rotation_file import Provenance
from r2t_lmeval.method.spec import Pairs

# Multiplies rows, [n, D] or [D], by W transposed.
OrthogonalMap = Callable[[np.ndarray], np.ndarray]


def solve_svd(source: np.ndarray, target: np.ndarray) -> OrthogonalMap:
    """Eq. 5 on centred rows, literally. Outside the span of the rows, W is whatever LAPACK returns."""
    left, _, right = np.linalg.svd(target.T @ source)
    matrix = left @ right
    return lambda rows: rows @ matrix.T


def solve_nearest(source: np.ndarray, target: np.ndarray) -> OrthogonalMap:
    """The minimiser closest to the identity, with no D x D matrix."""
    source_basis, source_rows = np.linalg.qr(source.T)
    target_basis, target_rows = np.linalg.qr(target.T)
    left, singular_values, right = np.linalg.svd(target_rows @ source_rows.T)
    rounding_noise = 1e-14 * np.linalg.norm(source) * np.linalg.norm(target)
    rank = int((singular_values > rounding_noise).sum())
    # The data fix this much: W takes each column of `start` to that of `end`. Both are [D, rank].
    start, end = source_basis @ right[:rank].T, target_basis @ left[:, :rank]
    # The rest moves least if it turns only in the plane of each pair of principal vectors of their two spans.
    from_start, cosines, from_end = np.linalg.svd(start.T @ end)
    principal = end @ from_end.T
    halfway = (principal + start @ from_start) / (1 + cosines)

    def rotate(rows: np.ndarray) -> np.ndarray:
        fixed = rows @ start
        rest = rows - fixed @ start.T
        return fixed @ end.T + rest - rest @ principal @ halfway.T

    return rotate


SOLVERS = {"nearest": solve_nearest, "svd": solve_svd}


if TYPE_CHECKING:  # Reading a rotation needs no torch.
    import torch

    from r2t_lmeval.engines.identity import ModelInfo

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

    def check_model(self, model: ModelInfo) -> None:
        """Refuse a model other than the one that it was fitted on."""
        cure = f"Fit one for this model: r2t fit --model {model.name} ..."
        if self.width != model.width:
            raise R2TError(f"The rotation has width {self.width}, but {model.name} has width {model.width}. {cure}")
        if self.provenance is None:
            return
        fitted_name, fitted, loaded = self.provenance.model, self.provenance.weights, model.fingerprint
        in_both = fitted.keys() & loaded.keys()
        layers = next((part for part in ("layers", "quantised", "stored") if part in in_both), None)
        if any(set(fitted[part]).isdisjoint(loaded[part]) for part in in_both & {"embeddings", layers}):
            raise R2TError(
                f"The rotation was fitted on a different model, {fitted_name}: the weights of {model.name} "
                f"are not the same. {cure}"
            )
        if layers is None and model.name != fitted_name:
            raise R2TError(
                f"The rotation was fitted on {fitted_name}, and quantisation hides whether {model.name} has the same "
                f"layers or is a fine-tune. Run {fitted_name} itself, with quantize=nf4 if you like. {cure}"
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
        return rotation_file.content_digest(self.inputs, self.thinking, rotation_file.as_json(self.provenance))

    @cached_property
    def legacy_digest(self) -> str:
        """A digest of the fit that is the same whichever release made it."""
        provenance = legacy.provenance_in_format_1(rotation_file.as_json(self.provenance))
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
        return (saved.legacy_digest, saved.solver, saved.pairs) == (self.legacy_digest, self.solver, self.pairs)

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
