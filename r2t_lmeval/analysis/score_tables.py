"""The tables of scores in a report: the paper's Table 1, and every cell."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from r2t_lmeval.analysis import wording
from r2t_lmeval.analysis.contrast import MERGED
from r2t_lmeval.analysis.findings import NOT_BASE, Findings
from r2t_lmeval.analysis.manifest import BASELINE, R2T
from r2t_lmeval.analysis.run_setup import arguments_text
from r2t_lmeval.analysis.sample_pages import page_of
from r2t_lmeval.analysis.scores import DEFAULT_METRIC, Score
from r2t_lmeval.analysis.studies import STATUS_TEXT, CellResult, Study, condition_name, main_arguments
from r2t_lmeval.analysis.tables import MISSING, PROBE_HEADER, Table, probe_cells

PAPER_NOTE = "Rows marked paper are the paper's own figures, from the SVD of its Eq. 5. They were not measured here."

GridRow = tuple[list[str], list[CellResult | None]]  # The labels, and a cell for each column.


def settings(findings: Findings, study: Study) -> str:
    manifest = study.manifest
    models = "; ".join(f"{mode.capitalize()}: {model}" for mode, model in sorted(manifest.models.items()))
    arguments = main_arguments(findings.results, study)
    reused = [
        f"The {mode.capitalize()} rotation is reused from {name}." for mode, name in manifest.reused_rotations.items()
    ]
    prefix = f"{study.label}. " if len(findings.studies) > 1 else ""
    return " ".join([f"{prefix}{models}. R2T: {arguments_text(arguments)}.", *reused])


def paper_table(findings: Findings) -> Table:
    """The paper's Table 1, with its own figures under ours."""
    grid = _grid(findings)
    has_paper = any(result.paper for result in findings.results)
    header = [*findings.row_header, "Source"] if has_paper else findings.row_header
    rows: list[list[str]] = []
    links = {}
    for labels, results in grid:
        row = [*labels, "here"] if has_paper else list(labels)
        for result in results:
            if result and result.score:
                links[len(rows), len(row)] = page_of(result)
            score = _reportable(result)
            row += _accuracy_and_tokens(score) if score else [_absence(result), MISSING]
        rows.append(row)
        if any(result and result.paper for result in results):
            blank_labels = [""] * len(labels)
            figures = [cell for result in results for cell in _paper_cells(result)]
            rows.append([*blank_labels, "paper", *figures])
    notes = [settings(findings, study) for study in findings.studies]
    return Table(
        title="Accuracy, %, and tokens per sample, as in the paper's Table 1",
        header=header + [name for column in _columns(findings) for name in (condition_name(*column), "Tok")],
        rows=rows,
        text_columns=tuple(range(len(header))),
        notes=[PAPER_NOTE, *notes] if has_paper else notes,
        label="main",
        links=links,
    )


def interval_table(findings: Findings) -> Table:
    def show(result: CellResult | None) -> str:
        score = _reportable(result)
        return wording.with_interval(score.estimate, score.is_fraction) if score else _absence(result)

    grid = _grid(findings)
    notes = [(labels[0], _score_notes([result for result in results if result])) for labels, results in grid]
    return Table(
        title="Accuracy, % [95% interval]",
        header=findings.row_header + [condition_name(*column) for column in _columns(findings)],
        rows=[labels + [show(result) for result in results] for labels, results in grid],
        text_columns=tuple(range(len(findings.row_header))),
        notes=[*wording.grouped_notes(notes), *_traced_note(findings)],
        label="intervals",
    )


def cell_table(findings: Findings) -> Table:
    def cells(result: CellResult) -> list[str]:
        remark = NOT_BASE.summary if result.thought_in_base_mode else STATUS_TEXT.get(result.status, "")
        if not (score := result.score):
            return [MISSING, MISSING, MISSING, MISSING, remark]
        shares = (wording.number(share, is_fraction=True) for share in (score.truncated, score.traced))
        return [wording.with_interval(score.estimate, score.is_fraction), wording.tokens(score.tokens), *shares, remark]

    header = [*findings.row_header, "Condition"]
    return Table(
        title="Every cell",
        header=[*header, "Score [95%]", "Tokens", "Cut off %", "Traced %", "Remark"],
        rows=[[*findings.row_labels(result), result.name, *cells(result)] for result in findings.results],
        text_columns=(*range(len(header)), len(header) + 4),
        notes=["Cut off: samples that reached their budget. Traced: samples that wrote a trace."],
        label="cells",
        links={(row, len(header)): page_of(result) for row, result in enumerate(findings.results) if result.score},
    )


def probe_table(findings: Findings) -> Table:
    rows = []
    for study in findings.studies:
        for mode, probes in sorted(study.manifest.probes.items()):
            for condition, probe in probes.items():
                labels = [*findings.study_labels(study), condition_name(mode, condition)]
                rows.append([*labels, *probe_cells(probe), " | ".join(probe.first_words)])
    label_header = [*findings.study_header, "Condition"]
    header = [*label_header, *PROBE_HEADER, "First words"]
    text_columns = (*range(len(label_header)), len(header) - 1)
    return Table("The probe", header, rows, text_columns, label="probe")


def _columns(findings: Findings) -> list[tuple[str, str]]:
    return [(mode, condition) for mode in findings.modes for condition in (BASELINE, R2T)]


def _grid(findings: Findings) -> list[GridRow]:
    rows: dict[tuple[str, ...], dict[tuple[str, str], CellResult]] = {}
    for result in findings.results:
        rows.setdefault(tuple(findings.row_labels(result)), {})[result.cell.mode, result.cell.condition] = result
    return [(list(labels), [row.get(column) for column in _columns(findings)]) for labels, row in rows.items()]


def _reportable(result: CellResult | None) -> Score | None:
    """A run that thought has no place in a Base column."""
    return result.score if result and not result.thought_in_base_mode else None


def _absence(result: CellResult | None) -> str:
    if result is None:
        return MISSING
    return NOT_BASE.summary if result.thought_in_base_mode else STATUS_TEXT[result.status]


def _accuracy_and_tokens(score: Score) -> list[str]:
    return [wording.number(score.estimate.mean, score.is_fraction), wording.tokens(score.tokens)]


def _paper_cells(result: CellResult | None) -> list[str]:
    figures = result.paper if result else {}
    return [f"{figures['acc']:.2f}" if "acc" in figures else MISSING, wording.tokens(figures.get("tokens"))]


def _score_notes(results: Sequence[CellResult]) -> Iterator[str]:
    scores = {result.name: result.score for result in results if result.score}
    for score in scores.values():
        yield f"{wording.counted(score.problems, 'problem')} x {wording.counted(score.samples, 'sample')}."
        if score.merged:
            yield MERGED.format(score.merged)
        if score.metric.name != DEFAULT_METRIC:
            yield f"The metric is {score.metric}{'' if score.is_fraction else ', not in per cent'}."
    if any(score.environment_faults for score in scores.values()):
        counts = ", ".join(f"{name} {score.environment_faults}" for name, score in scores.items())
        yield f"Problems with environment faults: {counts}."


def _traced_note(findings: Findings) -> Iterator[str]:
    shares: dict[str, list[float]] = {condition_name(*column): [] for column in _columns(findings)}
    for result in findings.results:
        if result.name in shares and result.score and result.score.traced is not None:
            shares[result.name].append(result.score.traced)
    if means := [f"{name} {fmean(values):.0%}" for name, values in shares.items() if values]:
        yield f"Samples that wrote a trace, averaged over the rows: {', '.join(means)}."
