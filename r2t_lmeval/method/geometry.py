"""The paper's geometry (section 3.2), and how well a rotation predicts rows it was not fitted on."""

from dataclasses import dataclass

import numpy as np

from r2t_lmeval.errors import R2TError
from r2t_lmeval.method.leave_out import LeaveOut, Question
from r2t_lmeval.method.rotation import Origin, Rotation

FOLDS = 5


@dataclass(frozen=True)
class Reconstruction:
    cosine: float
    mse: float


@dataclass(frozen=True)
class BenchmarkGeometry:
    label: str
    rows: int
    input_conicity: float
    thinking_conicity: float
    isa: float
    rotated: Reconstruction | None  # Held out. None where too few other rows are left to fit on.
    mean_only: Reconstruction | None  # The same rows, predicted by mu_B alone.


def cosine(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    norms = np.linalg.norm(first, axis=-1) * np.linalg.norm(second, axis=-1)
    return (first * second).sum(axis=-1) / np.maximum(norms, np.finfo(float).tiny)


def conicity(rows: np.ndarray) -> float:
    """Eq. 3."""
    return float(cosine(rows, rows.mean(axis=0)).mean())


def inter_space_alignment(first: np.ndarray, second: np.ndarray) -> float:
    return float(cosine(first.mean(axis=0), second.mean(axis=0)))


def describe(rotation: Rotation) -> list[BenchmarkGeometry]:
    """Measure each benchmark against a fit on the others, or a lone benchmark by cross-validation."""
    provenance = rotation.provenance
    labels = {source.benchmark: source.label for source in provenance.sources} if provenance else {}
    groups = rotation.benchmarks or {"all": list(range(len(rotation.inputs)))}
    described = []
    for benchmark, rows in groups.items():
        folds = [rows] if len(groups) > 1 else [rows[start::FOLDS] for start in range(min(FOLDS, len(rows)))]
        splits = [(fold, _rows_left(rotation, fold)) for fold in folds]
        inputs, thinking = rotation.inputs[rows], rotation.thinking[rows]
        rotated, mean_only = _held_out(rotation, splits)
        geometry = BenchmarkGeometry(
            label=labels.get(benchmark, benchmark),
            rows=len(rows),
            input_conicity=conicity(inputs),
            thinking_conicity=conicity(thinking),
            isa=inter_space_alignment(inputs, thinking),
            rotated=rotated,
            mean_only=mean_only,
        )
        described.append(geometry)
    return described


def _rows_left(rotation: Rotation, tested: list[int]) -> tuple[int, ...]:
    """The rows with which a run would prime the problems of the `tested` rows."""
    leave_out = LeaveOut(rotation, "benchmark" if len(rotation.benchmarks) > 1 else "problem")
    questions = []
    if provenance := rotation.provenance:
        questions = [Question(provenance.origins[row]) for row in tested]
        benchmark = questions[0].benchmark
        wordings = [each for source in provenance.sources if source.benchmark == benchmark for each in source.wordings]
        leave_out.recognise(questions + [Question(Origin(benchmark, "", wording)) for wording in wordings])
    return leave_out.rows_left(questions, rotation.inputs[tested])


def _held_out(
    rotation: Rotation, splits: list[tuple[list[int], tuple[int, ...]]]
) -> tuple[Reconstruction, Reconstruction] | tuple[None, None]:
    try:
        fits = [(tested, rotation.select(fitted)) for tested, fitted in splits]
    except R2TError:
        return None, None
    truth = np.vstack([rotation.thinking[tested] for tested, _ in fits])
    rotated = np.vstack([fit.apply(rotation.inputs[tested]) for tested, fit in fits])
    means = np.vstack([np.tile(fit.thinking_mean, (len(tested), 1)) for tested, fit in fits])
    return _reconstruction(rotated, truth), _reconstruction(means, truth)


def _reconstruction(predicted: np.ndarray, truth: np.ndarray) -> Reconstruction:
    return Reconstruction(float(cosine(predicted, truth).mean()), float(((predicted - truth) ** 2).mean()))
