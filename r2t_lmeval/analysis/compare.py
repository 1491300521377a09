"""`r2t compare`: two lm-eval output folders in, one verdict per task out."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from r2t_lmeval.analysis import wording
from r2t_lmeval.analysis.contrast import Contrast, RunPair, contrast_all
from r2t_lmeval.analysis.runs import Run, load_run
from r2t_lmeval.analysis.scores import NoMetricError, choose_metric
from r2t_lmeval.analysis.tables import Table, paragraph
from r2t_lmeval.errors import R2TError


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
            "runs": {role: {"results": str(run.path), "model": run.setup.describe()} for role, run in runs.items()},
            "notes": self.notes,
        }
        return json.dumps(content, indent=2, allow_nan=False)

    def to_text(self) -> str:
        runs = [
            paragraph(f"{run.path.parent} ({run.setup.describe()})", bullet=role)
            for role, run in [("Baseline: ", self.baseline), ("Treated:  ", self.treated)]
        ]
        scores = Table(
            title="Scores (baseline / treated)",
            header=["Task", "Metric", "Problems", "Samples", "Baseline", "Treated", "Tokens", "Cut off %", "Traced %"],
            rows=[[name, *_score_cells(contrast)] for name, contrast in self.tasks.items()],
            text_columns=(0, 1),
        )
        differences = wording.contrast_table(
            "Treated minus baseline", ["Task"], [([name], contrast) for name, contrast in self.tasks.items()]
        )
        paragraphs = map(paragraph, [*self.notes, wording.LEGEND])
        return "\n\n".join(["\n".join(runs), scores.to_text(), differences.to_text(), *paragraphs])


def compare_runs(baseline: Path, treated: Path, metric: str | None = None, treatment: Sequence[str] = ()) -> Comparison:
    """Compare every task that both runs hold. `metric` is lm-eval's `name` or `name,filter`."""
    first, second = load_run(baseline), load_run(treated)
    shared = [name for name in first.tasks if name in second.tasks]
    if not shared:
        raise R2TError(
            f"The runs have no task in common: the baseline has {', '.join(first.tasks)}, and the treated run has "
            f"{', '.join(second.tasks)}. Run both with the same --tasks."
        )
    pairs, skipped = {}, []
    for name in shared:
        tasks = first.tasks[name], second.tasks[name]
        try:
            pairs[name] = RunPair(*tasks, choose_metric(metric, *tasks))
        except NoMetricError as error:
            skipped.append(str(error))
    if not pairs:
        raise R2TError("\n".join(skipped))
    contrasts = dict(zip(pairs, contrast_all(list(pairs.values())), strict=True))
    return Comparison(first, second, contrasts, _notes(first, second) + [f"Left out: {why}" for why in skipped])


def _notes(baseline: Run, treated: Run) -> list[str]:
    notes = []
    if unpaired := sorted(baseline.tasks.keys() ^ treated.tasks.keys()):
        notes.append(f"Left out, as only one run has them: {', '.join(unpaired)}.")
    if not (baseline.setup.weights and treated.setup.weights):
        notes.append("A run does not record its weights, so the models are matched by name.")
    if (treated.setup.r2t.get("probe") or {}).get("derailed"):
        notes.append("The treated run's probe found that its primer derails the model. `r2t probe` shows how.")
    if not treated.setup.treatment:
        notes.append(
            "The baseline is primed and the treated run is not. Are the folders in the right order?"
            if baseline.setup.treatment
            else "Neither run is primed, so this says nothing about R2T."
        )
    return notes


def _score_cells(contrast: Contrast) -> list[str]:
    sides = contrast.baseline, contrast.treated
    return [
        str(contrast.pair.metric).removesuffix(",none"),
        str(contrast.effect.n),
        " / ".join(dict.fromkeys(str(side.samples) for side in sides)),
        *(wording.number(side.estimate.mean, contrast.is_fraction) for side in sides),
        " / ".join(wording.tokens(side.tokens) for side in sides),
        " / ".join(wording.number(side.truncated, is_fraction=True) for side in sides),
        " / ".join(wording.number(side.traced, is_fraction=True) for side in sides),
    ]


def _record(contrast: Contrast) -> dict[str, object]:
    effect = contrast.effect
    sides = {"baseline": contrast.baseline, "treated": contrast.treated}
    return {
        **{role: side.estimate.mean for role, side in sides.items()},
        "delta": effect.delta.mean,
        "low": effect.delta.low,
        "high": effect.delta.high,
        "p": effect.p,
        "n": effect.n,
        "p_holm": contrast.p_holm,
        "verdict": contrast.verdict,
        "confounds": [asdict(confound) for confound in contrast.confounds],
        "won": contrast.won,
        "lost": contrast.lost,
        "detectable": effect.detectable,
        "metric": contrast.pair.metric.name,
        "filter": contrast.pair.metric.filter,
        "higher_is_better": contrast.pair.higher_is_better,
        **{
            field: {role: getattr(side, field) for role, side in sides.items()}
            for field in ("samples", "merged", "tokens", "truncated", "traced", "environment_faults")
        },
        "notes": contrast.notes,
    }
