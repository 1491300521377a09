"""Simulated benchmarks with a known true difference, for checking the statistics."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from scipy.fft import next_fast_len
from scipy.special import expit, logit

from r2t_lmeval.analysis.statistics import ALPHA, Spread

POPULATION, PROBLEMS = 200_000, 30

# Each problem's chance of a right answer without the treatment.
DIFFICULTIES: dict[str, Callable[[Generator], np.ndarray]] = {
    "even": lambda rng: rng.random(POPULATION),
    "polarised": lambda rng: rng.beta(0.3, 0.3, POPULATION),
    "hard": lambda rng: rng.beta(0.2, 1, POPULATION),
    "70% certain": lambda rng: np.choose(rng.choice(3, POPULATION, p=[0.2, 0.5, 0.3]), [0, 1, rng.random(POPULATION)]),
}
# The chance with it.
EFFECTS: dict[str, Callable[[Generator, np.ndarray], np.ndarray]] = {
    "none": lambda rng, chance: chance,
    "+5 points": lambda rng, chance: np.minimum(chance + 0.05, 1),
    "+20 points": lambda rng, chance: np.minimum(chance + 0.2, 1),
    "odds x4.5": lambda rng, chance: expit(logit(chance) + 1.5),
    "mixed": lambda rng, chance: expit(logit(chance) + rng.normal(0.5, 1.5, POPULATION)),
    "15% solved": lambda rng, chance: np.where(rng.random(POPULATION) < 0.15, 1, chance),
}


@dataclass(frozen=True)
class Trials:
    """Many pairs of runs, each on new problems."""

    truth: float
    differences: np.ndarray  # [trials, problems]
    p: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @property
    def coverage(self) -> float:
        return float(((self.low <= self.truth) & (self.truth <= self.high)).mean())

    @property
    def better(self) -> float:
        return float(((self.p <= ALPHA) & (self.differences.sum(axis=1) > 0)).mean())


def simulate(difficulty: str, effect: str, samples: int, trials: int) -> Trials:
    rng = np.random.default_rng(0)
    before = DIFFICULTIES[difficulty](rng)
    after = EFFECTS[effect](rng, before)
    chosen = rng.integers(POPULATION, size=(trials, PROBLEMS))
    steps = rng.binomial(samples, after[chosen]) - rng.binomial(samples, before[chosen])
    p = exact_p_values(steps)
    low, high = Spread.of(steps / samples, span=1).interval_agreeing_with(p)
    return Trials(float((after - before).mean()), steps / samples, p, low, high)


def exact_p_values(steps: np.ndarray) -> np.ndarray:
    """The sign-flip test on each row of whole numbers at once, through the characteristic function of its sum."""
    sizes = np.abs(steps)
    length = next_fast_len(2 * int(sizes.sum(axis=1).max()) + 2, real=True)
    angles = 2 * np.pi * np.fft.rfftfreq(length)
    function = np.ones((len(steps), len(angles)))
    for size in range(1, sizes.max() + 1):
        counts = (sizes == size).sum(axis=1)
        function *= (np.cos(size * angles) ** np.arange(counts.max() + 1)[:, None])[counts]
    sums = np.minimum(np.arange(length), length - np.arange(length))
    tails = np.fft.irfft(function, length) * (sums >= np.abs(steps.sum(axis=1, keepdims=True)))
    return np.clip(tails.sum(axis=1), 1e-15, 1)
