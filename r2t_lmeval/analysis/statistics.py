"""Paired statistics in which the problem, not the sample, is the unit. docs/studies.md gives the reasons."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from scipy.special import gammaln, ndtri, stdtrit  # scipy.stats would triple the time that `r2t compare` takes.

ALPHA, POWER = 0.05, 0.8
DECIMALS = 12  # Means of the same samples in another order differ in the last bit, and must tie.
TIES_FLOOR, SKEW_SHARE = 1.1, 0.75  # Of the intervals. Chosen with `python -m benchmarks.analysis error-rates`.
NEGLIGIBLE = 1e-150  # Products of smaller probabilities are denormal numbers, which are slow.
GRID_STEPS, GRID_STEPS_PER_PROBLEM = 1 << 15, 16  # To which the exact test rounds continuous scores.
# The chance, assumed by a plan, that two samples of a problem get different grades. It is typical of a model that
# scores about half, and gets most problems nearly always right or nearly always wrong.
DISAGREEMENT = 0.2

Bounds = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Estimate:
    """A mean over problems, with its 95% interval."""

    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class Effect:
    """Treated minus baseline."""

    delta: Estimate
    p: float
    n: int
    rose: int
    fell: int
    detectable: float | None  # None where no possible difference would be found with 80% power.


@dataclass(frozen=True)
class PairedScores:
    """One model's per-problem scores on one task, without and with the treatment."""

    task: str
    problems: Sequence[Hashable]  # Equal wherever the problem is the same, under any model or task.
    baseline: np.ndarray
    treated: np.ndarray


def estimate_score(scores: np.ndarray) -> Estimate:
    spread = Spread.of(scores, _span(scores))
    return _estimate(spread, spread.interval(), (0.0, 1.0) if are_fractions(scores) else None)


def pool_effects(rows: Sequence[PairedScores], *, comparisons: int = 1) -> Effect:
    """The mean of the rows' differences, in which a problem that several rows share is one piece of evidence.

    It is one of several `comparisons` that are corrected together.
    """
    scores = np.concatenate([side for row in rows for side in (row.baseline, row.treated)])
    span = _span(scores)
    differences = [paired_differences(row.baseline, row.treated) for row in rows]
    spreads = [Spread.of(each, span) for each in differences]
    numbers: dict[Hashable, int] = {}
    problems = [numbers.setdefault(problem, len(numbers)) for row in rows for problem in row.problems]

    def by_problem(parts: list[np.ndarray]) -> np.ndarray:
        return np.bincount(problems, weights=np.concatenate(parts)) / len(rows)

    # Each problem's share of the mean, scaled up so that rounding only removes the noise of the sums.
    shares = np.round(by_problem([each / len(each) for each in differences]) * len(numbers), DECIMALS)
    spread = Spread(
        mean=shares.mean(),
        residuals=by_problem([each.residuals for each in spreads]),
        allowance=_pooled_allowance(rows, spreads),
        degrees=_degrees(rows, spreads),
    )
    p = sign_flip_p(shares)
    grain = sum(_step(each, span) / len(each) for each in differences) / len(rows) ** 2
    size = detectable(float(spread.variance), spread.degrees, len(shares), grain, ALPHA / comparisons)
    return Effect(
        delta=_estimate(spread, spread.interval_agreeing_with(p), (-1.0, 1.0) if are_fractions(scores) else None),
        p=p,
        n=len(shares),
        rose=int((shares > 0).sum()),
        fell=int((shares < 0).sum()),
        detectable=size if size <= span else None,
    )


def paired_differences(baseline: np.ndarray, treated: np.ndarray) -> np.ndarray:
    return np.round(treated - baseline, DECIMALS)


def holm(p_values: Sequence[float] | np.ndarray) -> list[float]:
    """Holm's step-down adjusted p-values, in the order given."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1).tolist()


def holm_by_direction(p_values: Sequence[float], gains: Sequence[bool]) -> list[float]:
    """Holm's correction, in which a significant loss does not lower the bar for a gain, nor a gain for a loss.

    With no true effect, the chance of finding any gain is then at most half of the level.
    """
    return np.where(gains, holm(np.where(gains, p_values, 1)), holm(np.where(gains, 1, p_values))).tolist()


def are_fractions(scores: np.ndarray) -> bool:
    return bool(scores.min() >= 0 and scores.max() <= 1)


def _span(scores: np.ndarray) -> float:
    """The width of the range that the scores could take, which includes zero."""
    return 1.0 if are_fractions(scores) else max(float(scores.max()), 0.0) - min(float(scores.min()), 0.0)


def _step(differences: np.ndarray, span: float) -> float:
    """1 for single samples, and 1/K for K."""
    gaps = np.diff(np.unique(differences))
    return float(gaps.min()) if len(gaps) else span


def _pooled_allowance(rows: Sequence[PairedScores], spreads: Sequence[Spread]) -> np.ndarray:
    """A kind of problem that the sample missed belongs to one task, but could change in every model at once."""
    errors: dict[str, float] = {}
    for row, spread in zip(rows, spreads, strict=True):
        errors[row.task] = errors.get(row.task, 0) + math.sqrt(spread.allowance)
    return np.array(max(errors.values()) / len(rows)) ** 2


def _degrees(rows: Sequence[PairedScores], spreads: Sequence[Spread]) -> float:
    """More models on a task add to its variance, and not to its problems."""
    variances: dict[str, float] = {}
    degrees: dict[str, float] = {}
    for row, spread in zip(rows, spreads, strict=True):
        variances[row.task] = variances.get(row.task, 0) + float(spread.variance)
        degrees[row.task] = max(degrees.get(row.task, 0), spread.degrees)
    return pooled_degrees(list(variances.values()), list(degrees.values()))


def _estimate(spread: Spread, bounds: Bounds, limits: tuple[float, float] | None) -> Estimate:
    lowest, highest = limits or (-math.inf, math.inf)
    mean = round(float(spread.mean), DECIMALS - 1) + 0.0  # Adding zero turns -0.0 into 0.0.
    return Estimate(mean, max(float(bounds[0]), lowest), min(float(bounds[1]), highest))


@dataclass(frozen=True)
class Spread:
    """A mean, and what is known of its error."""

    mean: np.ndarray
    residuals: np.ndarray  # One for each problem, scaled so that their squares sum to the mean's variance.
    allowance: np.ndarray  # Variance for the kinds of problem that the sample may have missed.
    degrees: float  # Of freedom.

    @classmethod
    def of(cls, values: np.ndarray, span: float) -> Spread:
        """`span` is the width of the scores' range."""
        count = values.shape[-1]
        degrees = max(count - 1, 1)
        mean = values.mean(axis=-1)
        deviations = values - mean[..., None]
        allowance = _allowance(values, (deviations**2).sum(axis=-1), span)
        return cls(mean, deviations / np.sqrt(count * degrees), allowance / (count * degrees), degrees)

    @property
    def variance(self) -> np.ndarray:
        return (self.residuals**2).sum(axis=-1) + self.allowance

    def interval(self) -> Bounds:
        """Student's t, lengthened on the side of a long tail by a share of Johnson's correction for skew."""
        t = stdtrit(self.degrees, 1 - ALPHA / 2)
        margin = t * np.sqrt(self.variance)
        skew = (self.residuals**3).sum(axis=-1) / np.maximum(self.variance, np.finfo(float).tiny)
        shift = SKEW_SHARE * skew * (2 * t**2 + 1) / 6
        return self.mean - margin + np.minimum(shift, 0), self.mean + margin + np.maximum(shift, 0)

    def interval_agreeing_with(self, p: np.ndarray | float) -> Bounds:
        """Exclude zero exactly when the exact test does.

        Where the two disagree, the end nearer zero is put where a normal estimate with this p-value would have it.
        """
        low, high = self.interval()
        disagree = ((low > 0) | (high < 0)) != (p <= ALPHA)
        z = np.maximum(-ndtri(p / 2), np.finfo(float).eps)
        end = self.mean * (1 - ndtri(1 - ALPHA / 2) / z)
        return np.where(disagree & (self.mean > 0), end, low), np.where(disagree & (self.mean < 0), end, high)


def _allowance(values: np.ndarray, squares: np.ndarray, span: float) -> np.ndarray:
    """What to add to the sum of squared deviations when many values are equal.

    Without it, 30 ties would claim a difference of exactly zero. With it, they give about the exact binomial bound.
    With fewer ties the sum has a floor instead, since a rare problem that changes wholly may still be missing.
    """
    count, ties = values.shape[-1], _most_equal(values)
    return np.maximum((2 * span * 0.5 ** (count - ties)) ** 2, TIES_FLOOR * (span * ties / count) ** 2 - squares)


def _most_equal(values: np.ndarray) -> np.ndarray:
    """How often the commonest value occurs."""
    positions = np.arange(values.shape[-1])
    starts_run = np.diff(np.sort(values), prepend=-np.inf) != 0
    run_starts = np.maximum.accumulate(np.where(starts_run, positions, 0), axis=-1)
    return (positions - run_starts).max(axis=-1) + 1


def sign_flip_p(differences: np.ndarray) -> float:
    """The exact two-sided p-value, over every way of swapping the two runs' scores within problems."""
    steps = _on_grid(differences[differences != 0])
    probabilities = np.ones(1)  # Of each possible sum of the signed steps: two apart, and symmetric about zero.
    for size, count in zip(*np.unique(np.abs(steps[steps != 0]), return_counts=True), strict=True):
        heads = _fair_binomial(int(count))
        spread = np.zeros(len(probabilities) + size * (len(heads) - 1))
        for position, probability in enumerate(heads):
            spread[position * size : position * size + len(probabilities)] += probability * probabilities
        probabilities = _without_tails(spread)
    sums = 2 * np.arange(len(probabilities)) - (len(probabilities) - 1)
    return max(float(probabilities[np.abs(sums) >= abs(steps.sum())].sum() / probabilities.sum()), NEGLIGIBLE)


def _on_grid(differences: np.ndarray) -> np.ndarray:
    """Differences as whole numbers of steps: exactly, for means of K samples.

    Continuous scores are rounded to a fine grid. The test stays valid, because rounding ignores the sign.
    """
    if not len(differences):
        return differences.astype(int)
    finest = max(GRID_STEPS, GRID_STEPS_PER_PROBLEM * len(differences)) / float(np.abs(differences).sum())
    sizes = np.unique(np.abs(differences))
    # In units of the smallest, so that a weight common to all the problems costs no precision.
    scale = math.lcm(*(Fraction(size).limit_denominator(1024).denominator for size in (sizes / sizes[0]).tolist()))
    is_exact = scale <= float(finest * sizes[0]) and _are_whole(sizes / sizes[0] * scale)
    return np.rint(differences * (scale / sizes[0] if is_exact else finest)).astype(int)


def _are_whole(values: np.ndarray) -> bool:
    return np.allclose(values, np.rint(values), rtol=1e-6, atol=0)


def _fair_binomial(tosses: int) -> np.ndarray:
    log_factorials = gammaln(np.arange(tosses + 1) + 1)
    return _without_tails(np.exp(log_factorials[-1] - (log_factorials + log_factorials[::-1]) - tosses * math.log(2)))


def _without_tails(probabilities: np.ndarray) -> np.ndarray:
    cut = int(np.argmax(probabilities > NEGLIGIBLE))
    return probabilities[cut : len(probabilities) - cut]


@dataclass(frozen=True)
class Detectable:
    """As fractions, or None where no possible difference would be found."""

    tasks: dict[str, float | None]
    pooled: float | None

    def to_text(self) -> str:
        def points(size: float | None) -> str:
            return "nothing" if size is None else f"{100 * size:.1f}"

        tasks = ", ".join(f"{task} {points(size)}" for task, size in self.tasks.items())
        return (
            f"Smallest detectable effect, in points: pooled {points(self.pooled)}; {tasks} (at {POWER:.0%} power, "
            f"if two samples of a problem are graded differently {DISAGREEMENT:.0%} of the time)."
        )


def detectable_effects(sizes: Mapping[str, tuple[int, int]], *, modes: int = 1) -> Detectable:
    """What one mode of a planned study could detect, given each task's numbers of problems and of samples.

    `modes` is how many modes the study has, since the report corrects for all of them together.
    """

    def smallest(tasks: list[tuple[int, int]], comparisons: int) -> float | None:
        problems, samples = np.array(tasks).T
        grains = 1 / (problems * samples * len(tasks) ** 2)
        variances = (DISAGREEMENT * grains).tolist()
        degrees = pooled_degrees(variances, np.maximum(problems - 1, 1).tolist())
        design = degrees, int(problems.sum()), float(grains.sum()), ALPHA / comparisons
        if_even = detectable(sum(variances), *design)
        # A gain falls only on the half of the problems that have room for it, which adds to the spread.
        size = detectable(sum(variances) + if_even**2 * float((grains * samples).sum()), *design)
        return size if size <= 1 else None

    by_task = {task: smallest([size], modes * len(sizes)) for task, size in sizes.items()}
    return Detectable(by_task, smallest(list(sizes.values()), modes))


def detectable(variance: float, degrees: float, problems: int, grain: float, alpha: float) -> float:
    """For a mean of this `variance` that moves by `grain` when one sample changes. Infinite if nothing would do."""
    if 2.0 ** (1 - problems) > alpha:  # Even a win on every problem would not be significant.
        return math.inf
    errors = float(stdtrit(degrees, 1 - alpha / 2) + stdtrit(degrees, POWER))
    # An exact test needs one step more than a t-test, and an effect made of whole steps brings a spread of its own.
    return max(errors * math.sqrt(variance) + grain, errors**2 * grain)


def pooled_degrees(variances: Sequence[float], degrees: Sequence[float]) -> float:
    """The degrees of freedom of a sum of independent means (Welch and Satterthwaite)."""
    shares = np.array(variances) / sum(variances)
    return float(1 / (shares**2 / degrees).sum())
