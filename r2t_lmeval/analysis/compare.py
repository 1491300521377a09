"""Sets arms against each other and gives verdicts, for one task or pooled. `r2t compare` does so for two runs."""

import json
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import pandas as pd

from r2t_lmeval.analysis import tables
from r2t_lmeval.analysis.confounds import SUMMARIES, Confound, find_confounds, model_changes
from r2t_lmeval.analysis.manifest import BASELINE
from r2t_lmeval.analysis.runs import SHARES, Json, Run, load_run
from r2t_lmeval.analysis.samples import COSTS, FAULTS, Arm, by_problem, run_arms, without_copies
from r2t_lmeval.analysis.statistics import ALPHA, Effect, PairedScores, holm, holm_by_direction, pool_effects
from r2t_lmeval.analysis.tables import MISSING, Table, listed, number, p_value, paragraph, percent, whole
from r2t_lmeval.errors import R2TError, check_choice
from r2t_lmeval.runtime import garbage_collection_paused

BETTER, WORSE, UNCLEAR = "better", "worse", "no clear difference"
STATUS_TEXT = {"derailed": "left out: derailed", "pending": "not finished", "same": "same as baseline"}
NOT_BASE, NEVER_PRIMED = "ran as Reasoning", "never primed"
MERGED = "Repeated problems count once: {} were merged into their first listings."
NOTABLE = 0.05  # The share of samples from which an outcome is stated beside the verdict.
CEILING = 0.95
OUTCOMES = {
    "traced": "wrote a trace",
    "truncated": "ran out of budget",
    "forced": "had their trace closed by force",
    "empty": "gave an empty answer",
    "unboxed": "had no box",
}
LEGEND = (
    "Fractions are shown in per cent and their differences in points. Intervals and p-values are paired over problems, "
    "with repeats averaged within a problem. Verdicts use Holm's p, corrected across the table's rows, at 5%. "
    "Detects: the true difference that a run of this size would find about 80% of the time. "
    '"No clear difference" does not mean no difference.'
)


class Pair:
    """Two arms of one task. `intended` names the kinds of difference between them that are part of the treatment."""

    def __init__(self, baseline: Arm, treated: Arm, intended: Collection[str] = ()) -> None:
        self.baseline, self.treated = self.arms = baseline, treated
        self.absence = ""  # Why there is nothing to compare.
        self.confounds: list[Confound] = []
        self.intended: list[Confound] = []
        self.higher_is_better = self.generative = True
        if not baseline.task or not treated.task or baseline.task is treated.task:
            statuses = baseline.status, treated.status
            self.absence = next(text for status, text in STATUS_TEXT.items() if status in statuses)
            return
        first, second = (
            set(zip(arm.listings["doc_id"].tolist(), arm.listings["doc_hash"].tolist(), strict=True))
            for arm in self.arms
        )
        if first != second:
            raise R2TError(
                f"The runs scored different problems of {baseline.task.name}: {len(first)} in "
                f"{baseline.task.path.parent} and {len(second)} in {treated.task.path.parent}, with "
                f"{len(first & second)} in common. Repeat one of them with the other's data, --limit and --samples."
            )
        if not baseline.problems.index.equals(treated.problems.index):
            # Repeats among images show only to a run that logged their hashes, so the run that saw more decides.
            names = min(self.arms, key=lambda arm: len(arm.problems)).listings.set_index("doc_id")["problem"]
            renamed = [arm.samples.assign(problem=arm.samples["doc_id"].map(names)) for arm in self.arms]
            self.arms = replace(baseline, samples=renamed[0]), replace(treated, samples=renamed[1])
        for confound in find_confounds(baseline, treated):
            (self.intended if confound.kind in intended else self.confounds).append(confound)
        metric = baseline.metric.partition(",")[0]
        declared = (baseline.task.run.results.get("higher_is_better", {}).get(baseline.task.name) or {}).get(metric)
        self.higher_is_better = metric not in COSTS if declared is None else declared
        self.generative = treated.task.generative

    @property
    def obstacle(self) -> str:
        """What stands in place of a verdict, if anything does."""
        return self.absence or ", ".join(dict.fromkeys(confound.summary for confound in self.confounds))

    def caveats(self) -> Iterator[str]:
        if self.intended:
            yield f"Part of the treatment: {', '.join(confound.summary for confound in self.intended)}."
        if not self.generative:
            yield "A log-likelihood task: it is never primed, so it says nothing about R2T."
        if not self.higher_is_better:
            yield "Lower is better."
        if repeats := max(arm.counts["merged"] for arm in self.arms):
            yield MERGED.format(repeats)
        data = self.baseline.task and self.baseline.task.metadata.get("data")
        if isinstance(data, dict) and data.get("published_problems") not in (None, data.get("problems")):
            yield (
                f"The data has {data.get('problems')} problems and not the published {data['published_problems']}, "
                "so these are not the benchmark's scores."
            )
        if any(faults := [arm.counts[FAULTS] or 0 for arm in self.arms]):
            yield (
                f"Environment faults: {faults[0]} problems in the baseline and {faults[1]} in the treated run "
                "(environment_fault_ids names them). The scores may understate the model."
            )


@dataclass(eq=False)
class Contrast:
    """One row of a table of differences: one pair, or several pooled. `judge` gives it its effect."""

    pairs: list[Pair]
    pooled: bool = False
    part: str = ""  # The study, task or group that a pool is confined to.
    is_group: bool = False  # In one of lm-eval's groups, each problem weighs the same, and not each task.
    effect: Effect | None = None  # None if no pair could be used.
    p_holm: float = 1.0

    @property
    def baseline(self) -> Arm:
        return self.pairs[0].baseline

    @property
    def treated(self) -> Arm:
        return self.pairs[0].treated

    def why_unused(self, pair: Pair) -> str:
        """A pool takes only pairs that have a verdict of their own, and only on one scale."""
        if not self.pooled or pair.obstacle:
            return pair.obstacle if self.pooled else pair.absence
        if not (pair.higher_is_better and all(arm.is_fraction for arm in pair.arms)):
            return "not an accuracy"
        return "" if pair.generative or self.is_group else NEVER_PRIMED

    @cached_property
    def used(self) -> list[Pair]:
        return [pair for pair in self.pairs if not self.why_unused(pair)]

    @property
    def left_out(self) -> dict[str, list[Pair]]:
        reasons = dict.fromkeys(filter(None, map(self.why_unused, self.pairs)))
        return {reason: [pair for pair in self.pairs if self.why_unused(pair) == reason] for reason in reasons}

    @cached_property
    def models(self) -> dict[Pair, Run]:
        """For each pair in use, the first run of its model, under whatever name."""
        runs = {pair: pair.treated.task.run for pair in self.used if pair.treated.task}
        firsts: dict[Run, Run] = {}
        for run in dict.fromkeys(runs.values()):
            firsts[run] = next((first for first in firsts.values() if not model_changes(first, run)), run)
        return {pair: firsts[run] for pair, run in runs.items()}

    @cached_property
    def units(self) -> list[tuple[str, pd.DataFrame, pd.DataFrame]]:
        """For each model and task, however many studies ran it, the task and both sides' problems."""
        labels: dict[frozenset[str], str] = {}
        units: dict[tuple[str, Run], list[Pair]] = {}
        for pair in self.used:
            task = labels.setdefault(frozenset(pair.baseline.problems.index.tolist()), pair.treated.cell.task)
            units.setdefault((task, self.models[pair]), []).append(pair)
        sides = [[_merged([pair.arms[side] for pair in pairs]) for pairs in units.values()] for side in (0, 1)]
        if self.is_group and units:
            return [(self.part, pd.concat(sides[0]), pd.concat(sides[1]))]
        return list(zip([task for task, _ in units], *sides, strict=True))

    @cached_property
    def means(self) -> list[dict[str, float]]:
        """The baseline's and the treated side's score, tokens and shares, with the units weighing the same."""
        if not self.pooled:
            return [arm.means for arm in self.pairs[0].arms]
        sides = [first.mean() for _, first, _ in self.units], [second.mean() for _, _, second in self.units]
        return [pd.DataFrame(side).mean().dropna().to_dict() for side in sides]

    @property
    def is_fraction(self) -> bool:
        return all(arm.is_fraction for pair in self.used for arm in pair.arms)

    @property
    def won_and_lost(self) -> tuple[int, int]:
        assert self.effect is not None
        rose, fell = self.effect.rose, self.effect.fell
        return (rose, fell) if self.used[0].higher_is_better else (fell, rose)

    @property
    def verdict(self) -> str | None:
        """None where something other than the treatment could explain the difference."""
        if self.effect is None or self.used[0].obstacle:
            return None
        if self.p_holm > ALPHA:
            return UNCLEAR
        return BETTER if (self.effect.delta.mean > 0) == self.used[0].higher_is_better else WORSE

    @property
    def outcome(self) -> str:
        """The verdict, or what stands in its place."""
        return self.verdict or (", ".join(self.left_out) if self.pooled else self.pairs[0].obstacle)

    def notes(self) -> list[str]:
        return [*self.caveats(), *self.remarks()]

    def caveats(self) -> Iterator[str]:
        """What the row's figures cover."""
        if self.effect and self.pooled:
            for reason, pairs in self.left_out.items():
                yield f"Without {len(pairs)} of its {len(self.pairs)} rows ({reason})."
        elif self.effect:
            yield from self.pairs[0].caveats()

    def remarks(self) -> Iterator[str]:
        """What must be read with the verdict: why it is missing or unclear, and what else became of the samples."""
        if self.effect is None:
            return
        yield from (f"No verdict, as {each.summary}: {each.detail}" for each in self.used[0].confounds)
        before, after = self.means
        on_baseline = self.baseline.cell.key[1:] == (self.treated.cell.mode, BASELINE)
        if self.verdict == UNCLEAR and self.effect.p <= ALPHA:
            yield "The interval excludes zero, but Holm's correction for the other rows leaves it without a verdict."
        if not any(self.won_and_lost):
            yield "No problem's score changed."
        if on_baseline and self.is_fraction and self.used[0].higher_is_better and before["score"] >= CEILING:
            yield f"The baseline is at its ceiling ({percent(before['score'])}), which leaves little room for a gain."
        shares = {name: (before.get(name), after.get(name)) for name in OUTCOMES}
        change = after.get("traced", math.nan) - before.get("traced", math.nan)
        if not abs(change) >= NOTABLE:  # Thinking is notable only where it is known to have changed.
            del shares["traced"]
        elif on_baseline and before["traced"] >= 0.5 and after["traced"] < before["traced"] / 2:
            yield "The model largely stopped thinking."
        elif on_baseline and before["traced"] < after["traced"] / 2:
            yield "The model started thinking."
        notable = [
            f"{percent(second)} {OUTCOMES[name]} (against {percent(first)})"
            for name, (first, second) in shares.items()
            if max(first or 0, second or 0) >= NOTABLE
        ]
        if notable:
            yield f"Of the treated samples, {listed(notable)}."

    def cells(self) -> dict[str, str]:
        """Its part of a row of a table."""
        header = ["Difference [95%]", "Won/lost", "p", "Holm p", "Detects"]
        if not (effect := self.effect):
            return dict.fromkeys(header, MISSING) | {"Verdict": self.outcome}
        cells = [
            tables.with_interval(effect.delta, self.is_fraction, "+"),
            "/".join(map(str, self.won_and_lost)),
            p_value(effect.p),
            p_value(self.p_holm),
            "nothing" if effect.detectable is None else number(effect.detectable, self.is_fraction),
        ]
        remark = "" if any(pair.generative for pair in self.used) else f" ({NEVER_PRIMED})"
        return dict(zip(header, cells, strict=True)) | {"Verdict": self.outcome + remark}


def judge(family: Iterable[Contrast]) -> list[Contrast]:
    """Test the rows of one table, which are corrected together."""
    family = list(family)
    tested = [contrast for contrast in family if contrast.used]
    effects = []
    for contrast in tested:
        scores = [
            PairedScores(task, first.index.tolist(), first["score"].to_numpy(), second["score"].to_numpy())
            for task, first, second in contrast.units
        ]
        effects.append(pool_effects(scores, comparisons=len(tested)))
    p_values, gains = [effect.p for effect in effects], [effect.delta.mean > 0 for effect in effects]
    corrected = holm_by_direction(p_values, gains) if tested and tested[0].pooled else holm(p_values)
    for contrast, effect, p_holm in zip(tested, effects, corrected, strict=True):
        contrast.effect, contrast.p_holm = effect, p_holm
    return family


def _merged(arms: Sequence[Arm]) -> pd.DataFrame:
    """The problems of one model on one task. Each is taken from the largest runs that have it, not from a pilot."""
    if len(arms) == 1:
        return arms[0].problems
    parts = without_copies(sorted(arms, key=lambda arm: -len(arm.problems)))
    samples = pd.concat([rows.assign(run_size=len(arm.problems)) for arm, rows in parts], ignore_index=True)
    return by_problem(samples[samples["run_size"] == samples.groupby("problem")["run_size"].transform("max")])


@dataclass(frozen=True)
class Comparison:
    baseline: Run
    treated: Run
    tasks: dict[str, Contrast]
    notes: list[str]

    def to_json(self) -> str:
        runs = {"baseline": self.baseline, "treated": self.treated}
        content = {
            "tasks": {name: _record(contrast) for name, contrast in self.tasks.items()},
            "runs": {role: {"results": str(run.path), "model": run.describe()} for role, run in runs.items()},
            "notes": self.notes,
        }
        return json.dumps(content, indent=2, allow_nan=False)

    def to_text(self) -> str:
        scores, shares = [], []
        for name, contrast in self.tasks.items():
            arms, means = contrast.pairs[0].arms, contrast.means
            scores.append(
                {
                    "Task": name,
                    "Metric": arms[0].metric.removesuffix(",none"),
                    "Problems": str(arms[0].counts["problems"]),
                    "Samples": " / ".join(dict.fromkeys(str(arm.counts["samples"]) for arm in arms)),
                    "Baseline": number(means[0]["score"], contrast.is_fraction),
                    "Treated": number(means[1]["score"], contrast.is_fraction),
                    "Tokens": " / ".join(whole(side.get("tokens")) for side in means),
                }
            )
            cells = {
                title: " / ".join(number(side.get(key)) for side in means) for key, title in tables.SHARE_HEADER.items()
            }
            shares.append({"Task": name} | cells)
        differences = [{"Task": name} | contrast.cells() for name, contrast in self.tasks.items()]
        notes = tables.grouped_notes((name, contrast.notes()) for name, contrast in self.tasks.items())
        parts = [
            Table.of("Scores (baseline / treated)", scores),
            Table.of("Shares of the samples (baseline / treated)", shares),
            Table.of("Treated minus baseline", differences, notes=notes),
        ]
        runs = [
            paragraph(f"{run.path.parent} ({run.describe()})", bullet=role)
            for role, run in [("Baseline: ", self.baseline), ("Treated:  ", self.treated)]
        ]
        paragraphs = map(paragraph, [*self.notes, LEGEND])
        return "\n\n".join(["\n".join(runs), *(table.to_text() for table in parts), *paragraphs])


@garbage_collection_paused()
def compare_runs(baseline: Path, treated: Path, metric: str | None = None, treatment: Sequence[str] = ()) -> Comparison:
    """Compare every task that both runs hold. `treatment` names the differences between them that are intended."""
    for kind in treatment:
        check_choice("--treatment", kind, SUMMARIES)
    first, second = load_run(baseline), load_run(treated)
    if not (shared := first.tasks.keys() & second.tasks):
        raise R2TError(
            f"The runs have no task in common: the baseline has {', '.join(first.tasks)}, and the treated run has "
            f"{', '.join(second.tasks)}. Run both with the same --tasks."
        )
    notes = list(_notes(first, second, treatment))
    for run in (first, second):
        run.tasks = {name: task for name, task in run.tasks.items() if name in shared}
    arms = run_arms([first, second], metric)
    treated_arms = {arm.cell.task: arm for arm in arms[len(arms) // 2 :]}
    pairs = [Pair(arm, treated_arms[arm.cell.task], treatment) for arm in arms[: len(arms) // 2]]
    contrasts = {contrast.treated.cell.task: contrast for contrast in judge(Contrast([pair]) for pair in pairs)}
    return Comparison(first, second, contrasts, notes + [f"Left out: {why}" for why in arms[0].study.left_out])


def _notes(baseline: Run, treated: Run, treatment: Sequence[str]) -> Iterator[str]:
    identities = baseline.identity, treated.identity
    if unpaired := sorted(baseline.tasks.keys() ^ treated.tasks.keys()):
        yield f"Left out, as only one run has them: {', '.join(unpaired)}."
    if not all(each["weights"] for each in identities):
        yield "A run does not record its weights, so the models are matched by name."
    elif not all("config" in each for each in identities):
        yield "A run does not record its model's config, so the models are matched by their weights alone."
    elif all(each["custom_code"] for each in identities):
        yield "Both models ran custom code, and a change within that code would not show here."
    if (probe := treated.record and treated.record.probe) and (probe.derailed or probe.disturbed):
        harm = "derails" if probe.derailed else "disturbs"
        yield f"The treated run's probe found that its primer {harm} the model. `r2t probe` shows how."
    if not treated.treatment and not treatment:
        yield (
            "The baseline is primed and the treated run is not. Are the folders in the right order?"
            if baseline.treatment
            else "Neither run is primed, so this says nothing about R2T."
        )


def _record(contrast: Contrast) -> Json:
    pair, effect = contrast.pairs[0], contrast.effect
    assert effect is not None
    sides = {role: arm.means | arm.counts for role, arm in zip(["baseline", "treated"], pair.arms, strict=True)}
    metric, _, filter_name = pair.baseline.metric.partition(",")
    return {
        "baseline": pair.arms[0].estimate.mean,
        "treated": pair.arms[1].estimate.mean,
        "delta": effect.delta.mean,
        "low": effect.delta.low,
        "high": effect.delta.high,
        "p": effect.p,
        "n": effect.n,
        "p_holm": contrast.p_holm,
        "verdict": contrast.verdict,
        "confounds": [{"summary": each.summary, "detail": each.detail} for each in pair.confounds],
        **dict(zip(["won", "lost"], contrast.won_and_lost, strict=True)),
        "detectable": effect.detectable,
        "metric": metric,
        "filter": filter_name,
        "higher_is_better": pair.higher_is_better,
        **{
            key: {role: sides[role].get(key) for role in sides}
            for key in ("samples", "merged", "tokens", *SHARES, FAULTS)
        },
        "notes": contrast.notes(),
    }
