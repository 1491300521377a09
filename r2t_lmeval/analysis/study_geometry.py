"""The geometry of the rotations that studies used: the numbers of the paper's Figure 1."""

from dataclasses import dataclass, replace

from r2t_lmeval.analysis import tables as inspection
from r2t_lmeval.analysis.findings import Findings
from r2t_lmeval.analysis.studies import Study, main_arguments
from r2t_lmeval.analysis.tables import Table
from r2t_lmeval.errors import R2TError
from r2t_lmeval.method.geometry import BenchmarkGeometry, describe
from r2t_lmeval.method.rotation import Rotation


@dataclass(frozen=True)
class Geometry:
    study: Study
    mode: str
    benchmarks: list[BenchmarkGeometry]


def measure_geometry(findings: Findings) -> list[Geometry]:
    measured = []
    for study in findings.studies:
        arguments = main_arguments(findings.results, study)
        for mode, path in sorted(study.manifest.rotations.items()):
            saved = Rotation.load(study.folder / path)
            results = [each for each in findings.results if (each.study, each.cell.mode) == (study, mode)]
            runs = [each.run for each in results if each.run and "rotation" not in each.cell.arguments]
            used = {digest for run in runs if (digest := run.setup.r2t.get("rotation_digest"))}
            if used and saved.digest not in used:
                raise R2TError(f"{study.folder / path} is not the rotation that the cells used. Run `r2t study` again.")
            solver, pairs = arguments.get("solver") or saved.solver, arguments.get("pairs") or saved.pairs
            measured.append(Geometry(study, mode, describe(replace(saved, solver=str(solver), pairs=str(pairs)))))
    return measured


def geometry_tables(findings: Findings, measured: list[Geometry]) -> list[Table]:
    if not measured:
        return []
    header = [*findings.study_header, "Rotation"]
    rows = [
        ([*findings.study_labels(each.study), each.mode.capitalize()], benchmark)
        for each in measured
        for benchmark in each.benchmarks
    ]
    text_columns = tuple(range(len(header) + 1))
    return [
        Table(
            title="Figure 1's numbers: the geometry of each rotation's pairs",
            header=header + inspection.GEOMETRY_HEADER,
            rows=[labels + inspection.geometry_cells(benchmark) for labels, benchmark in rows],
            text_columns=text_columns,
            label="geometry",
        ),
        Table(
            title="Predicting held-out thinking embeddings, with R2T's solver",
            header=header + inspection.RECONSTRUCTION_HEADER,
            rows=[labels + inspection.reconstruction_cells(benchmark) for labels, benchmark in rows],
            text_columns=text_columns,
            notes=[inspection.RECONSTRUCTION_NOTE],
            label="prediction",
        ),
    ]
