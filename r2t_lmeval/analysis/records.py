"""A report's unrounded numbers, as the rows of its CSV files. Its figures are drawn from the same rows."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest

import numpy as np
import pandas as pd

from r2t_lmeval.analysis.compare import Contrast
from r2t_lmeval.analysis.conclusion import Findings
from r2t_lmeval.analysis.runs import SHARES, Json, arguments_text
from r2t_lmeval.analysis.samples import FAULTS, Arm, short_name
from r2t_lmeval.analysis.statistics import DECIMALS
from r2t_lmeval.analysis.tables import one_line
from r2t_lmeval.engines.settings import CURVE_BUDGETS
from r2t_lmeval.method.geometry import BenchmarkGeometry

COSINES = ("input_conicity", "thinking_conicity", "isa")

Geometry = list[tuple[Arm, BenchmarkGeometry]]  # Each after an arm of its study and mode.


def to_csv(records: Iterable[Json]) -> str:
    def defused(text: str) -> str:
        return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text  # A spreadsheet would run it.

    rows = [
        {name: defused(one_line(value)) if isinstance(value, str) else value for name, value in record.items()}
        for record in records
    ]
    return pd.DataFrame(rows, dtype=object).to_csv(index=False, lineterminator="\n")


def cell_records(findings: Findings, cosines: list[Json]) -> Iterator[Json]:
    """One row per cell, with its difference from the baseline and its task's part of Figure 1."""
    contrasts = {each.treated: each for each in findings.families["differences"] + findings.families["conditions"]}
    by_cell = {(each["study"], each["mode"], each["benchmark"]): each for each in cosines}
    for arm in findings.arms:
        cell, task, contrast = arm.cell, arm.task, contrasts.get(arm)
        measures = arm.means | arm.counts
        outcomes = task and task.run.record and task.run.record.tasks.get(task.name)
        yield {
            "task": cell.task,
            "condition": arm.name,
            "solver": None if cell.control else arm.arguments.get("solver"),
            "metric": arm.metric,
            "score": task and arm.estimate.mean,
            "score_low": task and arm.estimate.low,
            "score_high": task and arm.estimate.high,
            **{name: measures.get(name) for name in ("problems", "samples", "tokens", "truncated", FAULTS)},
            **_effect_record(contrast),
            **dict(zip_longest(["won", "lost"], contrast.won_and_lost if contrast and contrast.effect else ())),
            "verdict": contrast and contrast.outcome,
            "notes": contrast and " ".join(contrast.notes()),
            "folder": cell.folder,
            "study": arm.study.label,
            "model": arm.model,
            "mode": (task and task.run.mode) or cell.mode,
            "status": arm.status,
            "arguments": arguments_text(arm.arguments),
            "hold_out": arm.arguments.get("hold_out"),
            **{name: measures.get(name) for name in ("traced", "merged")},
            "paper_score": arm.paper["acc"] / 100 if "acc" in arm.paper else None,
            "paper_tokens": arm.paper.get("tokens"),
            **{name: by_cell.get((arm.study.label, cell.mode, cell.task), {}).get(name) for name in COSINES},
            **{name: measures.get(name) for name in SHARES},
            **dict(zip(["wait_rate", "reconsider_rate"], phrase_rates([arm]), strict=True)),
            "rows_used": outcomes.rows_used if outcomes else None,
        }


def pooled_records(findings: Findings) -> Iterator[Json]:
    for label in ("pooled", "pooled-studies", "pooled-conditions", "pooled-controls", "pooled-headline", "groups"):
        for each in findings.families[label]:
            sides = dict(zip(["baseline", "treated"], each.means, strict=True))
            yield {
                "study": "" if each.is_group else each.part,
                "mode": each.treated.cell.mode,
                "treated": each.treated.label,
                "baseline": each.baseline.name if label == "pooled-headline" else each.baseline.label,
                "rows": len(each.units),
                "problems": each.effect and each.effect.n,
                **_effect_record(each),
                "verdict": each.outcome,
                "group": each.part if each.is_group else "",
                **{f"{role}_{name}": sides[role].get(name) for name in ("score", "tokens") for role in sides},
            }


def _effect_record(contrast: Contrast | None) -> Json:
    names = ["delta", "delta_low", "delta_high", "p", "p_holm", "detectable"]
    if not contrast or not (effect := contrast.effect):
        return dict.fromkeys(names)
    values = effect.delta.mean, effect.delta.low, effect.delta.high, effect.p, contrast.p_holm, effect.detectable
    return dict(zip(names, values, strict=True))


def geometry_records(geometry: Geometry) -> Iterator[Json]:
    """The numbers of Figure 1."""
    for arm, each in geometry:
        place = {"study": arm.study.label, "mode": arm.cell.mode, "benchmark": each.label, "pairs": each.rows}
        yield place | {name: getattr(each, name) for name in COSINES} | {"model": short_name(arm.model)}


def phrase_rates(arms: Sequence[Arm]) -> list[float | None]:
    """How often the samples say "Wait" and "let me reconsider", per thousand tokens."""
    totals = [
        sum(arm.samples[name].sum() for arm in arms if "tokens" in arm.means)
        for name in ("tokens", "waits", "reconsiders")
    ]
    return [float(1000 * count / totals[0]) if totals[0] else None for count in totals[1:]]


def budget_records(findings: Findings) -> Iterator[Json]:
    """Accuracy against tokens, for the cells whose samples were each counted and graded."""
    for arm in (arm for arm in findings.arms if arm.task and "tokens" in arm.means and arm.is_fraction):
        if arm.counts["samples"] == 1 or arm.samples["acc"].notna().all():
            points = [(arm.label, budget, score, exact, 1) for budget, score, exact in _budget_curve(arm)]
            points += [(f"{arm.label} maj@{k}", tokens, score, True, k) for k, tokens, score in _majority_votes(arm)]
            for point in points:
                values = dict(zip(["condition", "budget", "score", "exact", "votes"], point, strict=True))
                yield {"task": arm.cell.task, "mode": arm.cell.mode} | values | {"study": arm.study.label}


def _budget_curve(arm: Arm) -> Iterator[tuple[float, float, bool]]:
    """Each budget up to the run's own, the score at it, and whether that is exact and not a lower bound."""
    columns = ["tokens", "score", "truncated", "right_when_cut"]
    tokens, scores, truncated, logged = (arm.samples[name].to_numpy() for name in columns)
    weights = _weights(arm)
    record = arm.task and arm.task.run.record
    settings = record.sampling.get(arm.cell.lm_eval_task, {}) if record else {}
    limit = max(settings.get("max_gen_toks", 0) + settings.get("max_trace_toks", 0), int(tokens.max()))
    right_anyway: dict[int, float] = defaultdict(float)  # The weight of the samples that are right when cut there.
    for weight, length, budgets in zip(weights.tolist(), tokens.tolist(), logged, strict=True):
        for budget in budgets or ():
            right_anyway[budget] += weight * (length > budget)
    is_unknown = pd.isna(logged)
    for budget in [*(budget for budget in CURVE_BUDGETS if budget < limit), limit]:
        cut = tokens > budget
        score = weights[~cut] @ scores[~cut] + right_anyway[budget]
        # A stock task's own limit on the answer can end a sample that a run with this budget would continue.
        might_differ = cut | ((truncated == 1) & (budget < limit))
        yield budget, round(float(score), DECIMALS), not is_unknown[might_differ].any()


def _majority_votes(arm: Arm) -> Iterator[tuple[int, float, float]]:
    """Each number of voters k, their total tokens, and maj@k averaged over disjoint sets of k samples."""
    repeats = arm.counts["samples"] if arm.samples["vote"].notna().any() else 1
    votes, scores = (arm.samples[name].to_numpy() for name in ("vote", "score"))
    weights = _weights(arm)
    for k in sorted({repeats, *(2**power for power in range(repeats.bit_length()))} - {1}):
        voting = arm.samples["sample"].to_numpy() < repeats // k * k
        polls, right = votes[voting].reshape(-1, k), scores[voting].reshape(-1, k)
        support = np.array([(poll[:, None] == poll).sum(axis=1) for poll in polls]) * pd.notna(polls)
        leading = (support == support.max(axis=1, keepdims=True)) & (support > 0)
        # A tie scores what a random choice among the leaders would.
        results = (right * leading).sum(axis=1) / leading.sum(axis=1).clip(min=1)
        score = np.average(results, weights=weights[voting][::k])
        yield k, k * arm.means["tokens"], round(float(score), DECIMALS)


def _weights(arm: Arm) -> np.ndarray:
    """Each sample's share in the score, in which every problem weighs the same."""
    problem = pd.factorize(arm.samples["problem"])[0]
    return 1 / np.bincount(problem)[problem] / len(arm.problems)
