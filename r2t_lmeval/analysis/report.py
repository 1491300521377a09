"""The report on one or more studies: in the terminal, as pages, as LaTeX and CSV tables, and as figures."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import jinja2

from r2t_lmeval.analysis import difference_tables, records, sample_pages, score_tables, wording
from r2t_lmeval.analysis import manifest as report_files
from r2t_lmeval.analysis.conclusion import conclude
from r2t_lmeval.analysis.excerpts import shortened
from r2t_lmeval.analysis.findings import Findings, load_findings
from r2t_lmeval.analysis.flips import find_flips
from r2t_lmeval.analysis.pooled import PooledFindings
from r2t_lmeval.analysis.study_geometry import geometry_tables, measure_geometry
from r2t_lmeval.analysis.tables import Table, one_line, paragraph, printable, to_csv
from r2t_lmeval.errors import R2TError
from r2t_lmeval.files import MEGABYTE, write_atomically
from r2t_lmeval.runtime import garbage_collection_paused

RESPONSES_LIMIT = 4 * MEGABYTE  # For all the quoted text of the main page. Each cell's own page has the rest.


def write_report(folder: Path) -> str:
    """Write a study's report into its own folder, on whatever is finished, and return the text for the terminal."""
    return report_folders([folder], folder)


@garbage_collection_paused()  # Large studies load as a million small objects, and scanning them takes seconds.
def report_folders(folders: Sequence[Path], output: Path) -> str:
    """`r2t report`: write one report on these studies into `output`, and return the text for the terminal."""
    if output.exists() and not output.is_dir():
        raise R2TError(f"{output} is a file. Give --output a folder.")
    findings = load_findings(folders)
    pooled = PooledFindings.of(findings)
    conclusion = conclude(findings, pooled)
    files = _main_files(findings, pooled, conclusion)
    report_files.remove_report(output)
    for name, page in _sample_pages(findings, output):
        write_atomically(output / name, page)
    for name, content in files.items():
        write_atomically(output / name, content)
    return "\n\n".join(
        [
            "\n".join(map(paragraph, [_title(findings), *_notes(findings)])),
            *map(paragraph, conclusion),
            score_tables.interval_table(findings).to_text(),
            f"Full report: {one_line(str(output / report_files.PAGE))}",
        ]
    )


def _main_files(findings: Findings, pooled: PooledFindings, conclusion: list[str]) -> dict[str, bytes | str]:
    """By path. The page comes last, so that it exists only once all that it links to does."""
    from r2t_lmeval.analysis.figures import draw_figures

    geometry = measure_geometry(findings)
    drawings = draw_figures(findings, pooled, geometry)
    sections = {
        "scores": [score_tables.paper_table(findings), score_tables.interval_table(findings)],
        "pooled": difference_tables.pooled_tables(pooled),
        "differences": difference_tables.row_tables(findings),
        "geometry": geometry_tables(findings, geometry),
        "cells": [score_tables.cell_table(findings)],
    }
    sections = {name: [table for table in tables if table.rows] for name, tables in sections.items()}
    spreadsheets = {
        report_files.CELLS_CSV: records.cell_records(findings, geometry),
        report_files.POOLED_CSV: records.pooled_records(pooled),
        report_files.GEOMETRY_CSV: records.geometry_records(geometry),
    }
    files: dict[str, bytes | str] = {name: to_csv(rows) for name, rows in spreadsheets.items() if rows}
    for name, drawing in drawings.items():
        files |= {report_files.figure_file(name, kind): content for kind, content in drawing.files.items()}
    files[report_files.TEX] = _latex(findings, conclusion, [table for each in sections.values() for table in each])

    size_limit = RESPONSES_LIMIT // max(len(findings.main), 1)
    flipped = [
        (row, find_flips(row.contrast.pair, withheld=row.subject.withheld, size_limit=size_limit))
        for row in findings.main
        if row.contrast
    ]
    page = _TEMPLATES.get_template("report.html.j2").render(
        title=_title(findings),
        notes=_notes(findings),
        conclusion=conclusion,
        findings=findings,
        probe=score_tables.probe_table(findings),  # Not in the LaTeX, which could not set every word of a model's.
        drawings=drawings,
        flipped=flipped,
        **sections,
    )
    return files | {report_files.PAGE: printable(page)}


def _sample_pages(findings: Findings, output: Path) -> Iterator[tuple[str, bytes]]:
    """One at a time, since together they can be large."""
    template = _TEMPLATES.get_template("samples.html.j2")
    for result in findings.results:
        if result.status == "finished" and result.run and result.score:
            name = sample_pages.page_of(result)
            page = template.render(
                title=", ".join([*findings.row_labels(result), result.name]),
                result=result,
                entries=sample_pages.entries(result.run, result.score.metric, withheld=result.withheld),
                samples_file=os.path.relpath(result.run.samples_path, (output / name).parent.resolve()),
            )
            yield name, page.encode(errors="replace")


def _title(findings: Findings) -> str:
    labels = wording.listed(study.label for study in findings.studies)
    return f"Rotate2Think {'studies' if len(findings.studies) > 1 else 'study'}: {labels}"


def _notes(findings: Findings) -> list[str]:
    notes = [(study.label, study.manifest.note) for study in findings.studies if study.manifest.note]
    return [f"{label}: {note}" if len(findings.studies) > 1 else note for label, note in notes]


def _latex(findings: Findings, conclusion: list[str], tables: list[Table]) -> str:
    comments = [_title(findings), *_notes(findings), *conclusion, wording.LEGEND, r"Needs \usepackage{booktabs}."]
    header = "\n".join(f"% {one_line(comment)}" for comment in comments)
    return "\n\n".join([header, *(table.to_latex() for table in tables)]) + "\n"


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals.update(legend=wording.LEGEND, files=report_files)
_TEMPLATES.filters.update(score=wording.with_unit, shortened=shortened)
