"""The cells of one or more studies, set against each other. Every form of the report is drawn from this."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from r2t_lmeval.analysis.confounds import Confound
from r2t_lmeval.analysis.contrast import Contrast, RunPair, contrast_all
from r2t_lmeval.analysis.manifest import BASELINE, R2T
from r2t_lmeval.analysis.runs import TaskRun
from r2t_lmeval.analysis.scores import Score
from r2t_lmeval.analysis.studies import STATUS_TEXT, CellResult, Study, load_results, load_studies
from r2t_lmeval.method.spec import MODES

NOT_BASE = Confound("ran as Reasoning", "the model wrote traces although thinking was off, so this is not Base mode.")


@dataclass(frozen=True)
class Finding:
    """One row of a table of differences."""

    subject: CellResult  # The row is named after it.
    baseline: CellResult
    treated: CellResult
    contrast: Contrast | None

    @property
    def outcome(self) -> str:
        """The verdict, or what stands in its place."""
        if self.contrast:
            return self.contrast.outcome
        statuses = self.baseline.status, self.treated.status
        return next(STATUS_TEXT[status] for status in ("derailed", "pending", "same") if status in statuses)


@dataclass(frozen=True)
class Findings:
    studies: list[Study]
    results: list[CellResult]  # By task, then study, then mode.
    # Each list is one family for Holm's correction, so that adding a condition does not weaken the main verdicts.
    main: list[Finding]  # R2T against no primer.
    others: list[Finding]  # Controls and other conditions against no primer.
    margins: list[Finding]  # R2T against each control.

    @property
    def modes(self) -> list[str]:
        return [mode for mode in MODES if any(result.cell.mode == mode for result in self.results)]

    @property
    def study_header(self) -> list[str]:
        """Tables name the study only where there are several."""
        return ["Study"] if len(self.studies) > 1 else []

    def study_labels(self, study: Study) -> list[str]:
        return [study.label] if self.study_header else []

    @property
    def row_header(self) -> list[str]:
        return ["Task", *self.study_header]

    def row_labels(self, result: CellResult) -> list[str]:
        return [result.cell.task, *self.study_labels(result.study)]


def load_findings(folders: Sequence[Path]) -> Findings:
    studies = load_studies(folders)
    results = [result for study in studies for result in load_results(study)]
    tasks = list(dict.fromkeys(result.cell.task for result in results))
    results.sort(key=lambda each: (tasks.index(each.cell.task), studies.index(each.study), each.cell.mode))
    by_key = {(result.study, result.cell.key): result for result in results}

    def beside(result: CellResult, condition: str) -> CellResult | None:
        return by_key.get((result.study, (result.cell.task, result.cell.mode, condition)))

    main: list[Finding] = []
    others: list[Finding] = []
    margins: list[Finding] = []
    for result in results:
        if result.cell.condition != BASELINE and (baseline := beside(result, BASELINE)):
            family = main if result.cell.condition == R2T else others
            family.append(Finding(result, baseline, result, None))
        # Where R2T derailed, a row named after the control would seem to say that the control had.
        if result.cell.control and (rotated := beside(result, R2T)) and rotated.status != "derailed":
            margins.append(Finding(result, result, rotated, None))
    return Findings(studies, results, _judged(main), _judged(others), _judged(margins))


def _judged(family: list[Finding]) -> list[Finding]:
    """Give a contrast to each row that has two runs to compare."""
    pairs: dict[int, RunPair] = {}
    scores: dict[TaskRun, Score] = {}
    for index, finding in enumerate(family):
        first, second = finding.baseline, finding.treated
        if first.run and second.run and first.score and second.score and first.run is not second.run:
            pairs[index] = RunPair(first.run, second.run, first.score.metric)
            scores |= {first.run: first.score, second.run: second.score}
    judged = list(family)
    for index, contrast in zip(pairs, contrast_all(list(pairs.values()), scores), strict=True):
        finding = family[index]
        if finding.baseline.thought_in_base_mode and finding.treated.thought_in_base_mode:
            contrast = replace(contrast, confounds=[*contrast.confounds, NOT_BASE])
        judged[index] = replace(finding, contrast=contrast)
    return judged
