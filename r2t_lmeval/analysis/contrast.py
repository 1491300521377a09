"""Two runs of one task, side by side, with a verdict. `r2t compare` and the study's report are both made of these."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from r2t_lmeval.analysis.confounds import Confound, find_confounds
from r2t_lmeval.analysis.runs import Metric, TaskRun
from r2t_lmeval.analysis.scores import COSTS, Score, merged, score
from r2t_lmeval.analysis.statistics import ALPHA, Effect, estimate_effect, holm
from r2t_lmeval.errors import R2TError

BETTER, WORSE, UNCLEAR = "better", "worse", "no clear difference"
MERGED = "Repeated problems count once: {} were merged into their first listings."
LOST_TO_HOLM = "Significant alone, but not after Holm's correction for the other rows."


@dataclass(frozen=True)
class RunPair:
    """Two runs that are known to cover the same problems."""

    baseline: TaskRun
    treated: TaskRun
    metric: Metric

    def __post_init__(self) -> None:
        first, second = self.baseline.problems, self.treated.problems
        shared = sum(first[key].identity.content == second[key].identity.content for key in first.keys() & second)
        scored_alike = self.baseline.values(self.metric).keys() == self.treated.values(self.metric).keys()
        if not shared == len(first) == len(second) or not scored_alike:
            raise R2TError(
                f"The runs scored different problems of {self.baseline.name}: {len(first)} in "
                f"{self.baseline.samples_path.parent} and {len(second)} in {self.treated.samples_path.parent}, with "
                f"{shared} in common. Repeat one of them with the other's data, --limit and --samples."
            )

    @property
    def higher_is_better(self) -> bool:
        declared = self.baseline.higher_is_better.get(self.metric.name)
        return self.metric.name not in COSTS if declared is None else declared

    @cached_property
    def listings(self) -> dict[int, int]:
        """Repeats among images show only to a run that logged their hashes, so the run that saw more decides."""
        return min(self.baseline.first_listings, self.treated.first_listings, key=lambda each: len(set(each.values())))

    @cached_property
    def scores(self) -> dict[int, tuple[float, float]]:
        """The baseline's and the treated run's score on each problem, by the doc_id of its first listing."""
        first, second = (merged(task.values(self.metric), self.listings) for task in (self.baseline, self.treated))
        return {doc_id: (first[doc_id], second[doc_id]) for doc_id in first}

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        first, second = np.array(list(self.scores.values())).T
        return first, second


@dataclass(frozen=True)
class Contrast:
    pair: RunPair
    baseline: Score
    treated: Score
    effect: Effect
    p_holm: float
    confounds: list[Confound]

    @property
    def is_fraction(self) -> bool:
        return self.baseline.is_fraction and self.treated.is_fraction

    @property
    def won(self) -> int:
        return self.effect.rose if self.pair.higher_is_better else self.effect.fell

    @property
    def lost(self) -> int:
        return self.effect.fell if self.pair.higher_is_better else self.effect.rose

    @property
    def stopped_thinking(self) -> bool:
        """Whether the baseline mostly wrote traces, and the treated run under half as often."""
        before, after = self.baseline.traced, self.treated.traced
        return before is not None and after is not None and before >= 0.5 and after < before / 2

    @property
    def verdict(self) -> str | None:
        """None where something other than the treatment could explain the difference."""
        return None if self.confounds else judge(self.effect, self.p_holm, higher_is_better=self.pair.higher_is_better)

    @property
    def outcome(self) -> str:
        """The verdict, or what stands in its place."""
        return self.verdict or ", ".join(dict.fromkeys(confound.summary for confound in self.confounds))

    @property
    def notes(self) -> list[str]:
        notes = [f"No verdict, as {confound.summary}: {confound.detail}" for confound in self.confounds]
        if not self.pair.treated.generative:
            notes.append("A log-likelihood task: it is never primed, so it says nothing about R2T.")
        if not self.pair.higher_is_better:
            notes.append("Lower is better.")
        if repeats := max(self.baseline.merged, self.treated.merged):
            notes.append(MERGED.format(repeats))
        data = self.pair.baseline.metadata.get("data")
        if isinstance(data, dict) and data.get("published_problems") not in (None, data.get("problems")):
            notes.append(
                f"The data has {data.get('problems')} problems and not the published {data['published_problems']}, "
                "so these are not the benchmark's scores."
            )
        if self.stopped_thinking:
            notes.append(
                f"The treated run largely stopped thinking: {self.treated.traced:.0%} of its samples wrote a trace, "
                f"against {self.baseline.traced:.0%} of the baseline's."
            )
        if self.baseline.environment_faults or self.treated.environment_faults:
            first, second = (side.environment_faults or 0 for side in (self.baseline, self.treated))
            notes.append(
                f"Environment faults: {first} problems in the baseline and {second} in the treated run "
                "(environment_fault_ids names them). The scores may understate the model."
            )
        if not self.confounds and self.effect.p <= ALPHA < self.p_holm:
            notes.append(LOST_TO_HOLM)
        return notes


def judge(effect: Effect, p_holm: float, *, higher_is_better: bool = True) -> str:
    if p_holm > ALPHA:
        return UNCLEAR
    return BETTER if (effect.delta.mean > 0) == higher_is_better else WORSE


def contrast_all(pairs: Sequence[RunPair], scores: Mapping[TaskRun, Score] | None = None) -> list[Contrast]:
    """Judge one table's rows, which are corrected together. `scores` holds any that are known already."""

    def side(task: TaskRun, pair: RunPair) -> Score:
        if scores and task in scores and task.first_listings == pair.listings:
            return scores[task]
        return score(task, pair.metric, pair.listings)

    effects = [estimate_effect(*pair.arrays(), comparisons=len(pairs)) for pair in pairs]
    return [
        Contrast(
            pair=pair,
            baseline=side(pair.baseline, pair),
            treated=side(pair.treated, pair),
            effect=effect,
            p_holm=p_holm,
            confounds=find_confounds(pair.baseline, pair.treated, pair.metric),
        )
        for pair, effect, p_holm in zip(pairs, effects, holm([effect.p for effect in effects]), strict=True)
    ]
