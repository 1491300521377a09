"""Simulated studies of the recipes' sizes with the paper's own accuracies, for the error rate and power of verdicts."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import yaml
from scipy.special import ndtr, ndtri

from benchmarks.simulated_scores import exact_p_values
from r2t_lmeval.analysis.statistics import ALPHA, PairedScores, holm, holm_by_direction, pool_effects
from r2t_lmeval.files import shipped_folder
from r2t_lmeval.method.spec import MODES

RECIPES = ["qwen3-4b", "phi-4", "gemma-4-e4b", "gemma-4-31b"]
SIZES = {"r2t_aime25": (30, 8), "r2t_aime26": (30, 8), "r2t_gpqa_diamond": (198, 1), "r2t_bigcodebench": (1140, 1)}
GREEDY = {("phi-4", "base")}
# A problem's chance of a right answer is the normal CDF of the model's skill plus the problem's ease. With this spread
# of ease, two samples of a model that scores half get different grades 19% of the time.
EASE_SPREAD = 2.2
SHARED_EASE = 0.7  # The share of its variance that is common to all models and modes.
BATCH = 500
# Outside these z-scores the exact p-value of 1,398 problems is far from both of Holm's thresholds.
CLOSE_CALLS = (1.85, 2.35)


@dataclass(frozen=True)
class Verdicts:
    """Whether each trial's verdicts were `better`."""

    pooled: np.ndarray  # [trials, modes]
    rows: np.ndarray  # [trials, rows], or no columns if there was no effect to find.


def paper_figures(recipe: str) -> dict[str, dict[str, dict[str, float]]]:
    return yaml.safe_load((shipped_folder("rotations") / f"{recipe}.yaml").read_text())["paper"]


def simulate(recipes: Sequence[str], trials: int, *, effect: bool = True) -> Verdicts:
    """Without `effect`, R2T has the baseline's accuracy."""
    rng = np.random.default_rng(0)
    batches = [_batch(rng, recipes, min(BATCH, trials - done), effect) for done in range(0, trials, BATCH)]
    return Verdicts(np.vstack([each.pooled for each in batches]), np.vstack([each.rows for each in batches]))


def _batch(rng: np.random.Generator, recipes: Sequence[str], trials: int, effect: bool) -> Verdicts:
    figures = {recipe: paper_figures(recipe) for recipe in recipes}
    common = {task: rng.normal(size=(trials, problems)) for task, (problems, _) in SIZES.items()}
    pooled, rows = [], []
    for mode in MODES:
        scores = []
        for task, recipe in itertools.product(SIZES, recipes):
            samples = 1 if (recipe, mode) in GREEDY else SIZES[task][1]
            own = rng.normal(size=common[task].shape)
            ease = EASE_SPREAD * (SHARED_EASE**0.5 * common[task] + (1 - SHARED_EASE) ** 0.5 * own)
            before = _right_samples(rng, figures[recipe][task][mode]["acc"], ease, samples)
            after = _right_samples(rng, figures[recipe][task][f"{mode}_r2t" if effect else mode]["acc"], ease, samples)
            scores.append((task, before / samples, after / samples))
            if effect:
                rows.append((exact_p_values(after - before), (after - before).sum(axis=1)))
        pooled.append(_pooled(scores))
    return Verdicts(_better(pooled, pooled=True), _better(rows, pooled=False) if rows else np.empty((trials, 0)))


def _right_samples(rng: np.random.Generator, percent: float, ease: np.ndarray, samples: int) -> np.ndarray:
    skill = ndtri(percent / 100) * np.hypot(1, EASE_SPREAD)
    return (rng.normal(size=(samples, *ease.shape)) < skill + ease).sum(axis=0)


def _pooled(scores: list[tuple[str, np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """Each trial's p-value and effect. The exact test is slow, so it is run only where it could decide the verdict."""
    by_task = [sum(after - before for name, before, after in scores if name == task) for task in SIZES]
    shares = np.hstack([np.divide(each, problems) for each, (problems, _) in zip(by_task, SIZES.values(), strict=True)])
    z = np.abs(shares.sum(axis=1)) / np.linalg.norm(shares, axis=1)
    p = 2 * ndtr(-z)
    for trial in np.flatnonzero((CLOSE_CALLS[0] < z) & (z < CLOSE_CALLS[1])):
        rows = [
            PairedScores(task, [(task, row) for row in range(SIZES[task][0])], before[trial], after[trial])
            for task, before, after in scores
        ]
        p[trial] = pool_effects(rows).p
    return p, shares.sum(axis=1)


def _better(family: list[tuple[np.ndarray, np.ndarray]], *, pooled: bool) -> np.ndarray:
    p, effects = np.transpose(family, (1, 2, 0))
    corrected = map(holm_by_direction, p, effects > 0, strict=True) if pooled else map(holm, p)
    return (np.array(list(corrected)) <= ALPHA) & (effects > 0)
