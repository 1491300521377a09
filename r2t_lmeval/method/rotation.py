"""The map from prompt embeddings to thinking embeddings (Eq. 4 to 6), and the file that holds it."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, get_args

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import ArrayLike

from r2t_lmeval import legacy
from r2t_lmeval.digest import digest
from r2t_lmeval.errors import R2TError, check_choice, hub_error
from r2t_lmeval.files import MEGABYTE, check_size, write_atomically
from r2t_lmeval.method.spec import Pairs

if TYPE_CHECKING:  # Reading a rotation needs no torch.
    import torch

    from r2t_lmeval.engines.identity import ModelInfo

    Embeddings = ArrayLike | torch.Tensor

MIN_ROWS = 2  # One centred row is zero, and determines no rotation.
FORMAT_VERSION = 2
# Fields with these values are not stored, and so are not in the digest.
DEFAULTS = {"wording": "", "wordings": [], "traces": "correct"}
SIZE_LIMIT = 1024 * MEGABYTE
# With one slash too, which is what a `Path` makes of it.
HUB_FILE = re.compile(r"hf://?(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<file>.+)")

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


@dataclass(frozen=True)
class Origin:
    """The problem behind a pair. Both are digests, since rotation files hold no problem text."""

    benchmark: str
    problem: str  # Of the text less its white space.
    wording: str = ""  # Of the text less its case and punctuation too.


@dataclass(frozen=True)
class Source:
    """One task of a fit."""

    label: str
    benchmark: str
    tried: int
    kept: int
    wordings: list[str] = field(default_factory=list)  # Of all its problems, tried or not.


@dataclass(frozen=True)
class Provenance:
    model: str  # The checkpoint that gave e_in, and the only one that may be primed.
    weights: dict[str, list[str]]  # Its fingerprint, which survives moving or renaming it.
    reasoning_model: str
    mode: str
    think_open: str
    think_close: str
    settings: str  # A digest of the fit's arguments, by which a rerun knows its own file.
    sources: list[Source]
    origins: list[Origin]  # One per pair.
    traces: str = "correct"  # Which were kept: the "correct" ones, the "wrong" ones or "all".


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
        check_choice("pairs", self.pairs, get_args(Pairs))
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
        path = _locate(os.fspath(path))
        check_size(path, SIZE_LIMIT, "rotation file")
        try:
            with safetensors.safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
                tensors = {name: file.get_tensor(name) for name in ("input", "thinking") if name in set(file.keys())}
            if int(metadata["format_version"]) > FORMAT_VERSION:
                raise R2TError(f"The rotation file {path} has format {metadata['format_version']}. Upgrade r2t-lmeval.")
            inputs, thinking = tensors["input"], tensors["thinking"]
            provenance = _parse_provenance(metadata["provenance"])
            if not np.isfinite(inputs).all() or not np.isfinite(thinking).all():
                raise ValueError("it holds numbers that are not finite")
            if _content_digest(inputs, thinking, _as_json(provenance)) != metadata["digest"]:
                raise ValueError("its contents do not match their digest")
            return cls(inputs, thinking, provenance, metadata["solver"], metadata["pairs"])
        except (safetensors.SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise R2TError(
                f"{path} is damaged or is not a rotation file ({cause}). Copy it again, or make one with `r2t fit`."
            ) from error

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the file atomically. Anything but this same rotation is replaced only with `overwrite`."""
        path = Path(path).expanduser()
        if path.exists() and not overwrite and not self._is_saved_at(path):
            raise R2TError(
                f"{path} exists and is not this rotation. Choose another name, or ask to overwrite it "
                "(--overwrite, or overwrite=True in Python)."
            )
        if self.inputs.nbytes + self.thinking.nbytes > SIZE_LIMIT - 100 * MEGABYTE:
            raise R2TError(f"These pairs would not fit a rotation file's {SIZE_LIMIT // MEGABYTE} MB. Fit fewer.")
        metadata = {
            "format_version": str(FORMAT_VERSION),
            "digest": self.digest,
            "provenance": json.dumps(_as_json(self.provenance)),
            "solver": self.solver,
            "pairs": self.pairs,
        }
        write_atomically(path, safetensors.numpy.save({"input": self.inputs, "thinking": self.thinking}, metadata))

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
        provenance = self.provenance and replace(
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
        return _content_digest(self.inputs, self.thinking, _as_json(self.provenance))

    @cached_property
    def legacy_digest(self) -> str:
        """A digest of the fit that is the same whichever release made it."""
        return _content_digest(self.inputs, self.thinking, legacy.provenance_in_format_1(_as_json(self.provenance)))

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


def _locate(name: str) -> Path:
    """Return where a file is, having downloaded it if it is on the Hub."""
    if not name.startswith("hf:/"):
        return Path(name).expanduser()
    parts = HUB_FILE.fullmatch(name)
    if not parts:
        raise R2TError(f"{name} does not name a file on the Hub. Write hf://OWNER/REPO/FILE.")
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(parts["repo"], parts["file"], revision=parts["revision"]))
    except Exception as error:  # The library raises its HTTP client's errors too.
        raise hub_error(name, error, "download it and give its path") from error


def _content_digest(inputs: np.ndarray, thinking: np.ndarray, provenance: object) -> str:
    """`provenance` is as it is stored."""
    return digest(inputs.shape, inputs.tobytes(), thinking.tobytes(), provenance)


def _as_json(provenance: Provenance | None) -> dict[str, object] | None:
    def without_defaults(fields: list[tuple[str, object]]) -> dict[str, object]:
        return {name: value for name, value in fields if (name, value) not in DEFAULTS.items()}

    return None if provenance is None else asdict(provenance, dict_factory=without_defaults)


def _parse_provenance(text: str) -> Provenance | None:
    fields = json.loads(text)
    if fields is None:
        return None
    fields["sources"] = [Source(**source) for source in fields["sources"]]
    fields["origins"] = [Origin(**origin) for origin in fields["origins"]]
    return Provenance(**fields)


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
