"""The tables of differences in a report: pooled, and row by row."""

from collections.abc import Iterator, Sequence

from r2t_lmeval.analysis import wording
from r2t_lmeval.analysis.contrast import LOST_TO_HOLM
from r2t_lmeval.analysis.findings import Finding, Findings
from r2t_lmeval.analysis.pooled import Pooled, PooledFindings
from r2t_lmeval.analysis.statistics import ALPHA
from r2t_lmeval.analysis.tables import MISSING, Table

MAIN = "Did it help? R2T minus no primer"
OTHERS = "Controls and other conditions, each minus no primer"
MARGINS = "Is it the rotation? R2T minus each control"


def pooled_tables(pooled: PooledFindings) -> list[Table]:
    return [
        _pooled_table(f"{MAIN}, pooled", ["Condition"], pooled.main, "pooled"),
        _pooled_table(f"{MAIN}, pooled within each study", ["Condition", "Study"], pooled.by_study, "pooled-studies"),
        _pooled_table(f"{MARGINS}, pooled", ["Control"], pooled.margins, "pooled-controls"),
        _pooled_table(f"{OTHERS}, pooled", ["Condition"], pooled.others, "pooled-conditions"),
    ]


def row_tables(findings: Findings) -> list[Table]:
    def table(title: str, column: str, family: list[Finding], label: str) -> Table:
        rows = [([*findings.row_labels(row.subject), row.subject.name], row.contrast or row.outcome) for row in family]
        return wording.contrast_table(title, [*findings.row_header, column], rows, label)

    return [
        table(MAIN, "Condition", findings.main, "differences"),
        table(MARGINS, "Control", findings.margins, "controls"),
        table(OTHERS, "Condition", findings.others, "conditions"),
    ]


def _pooled_table(title: str, header: list[str], family: Sequence[Pooled], label: str) -> Table:
    rows, notes = [], []
    for pooled in family:
        labels = [pooled.name, pooled.part] if pooled.part else [pooled.name]
        if effect := pooled.effect:
            cells = wording.effect_cells(effect, pooled.p_holm, effect.rose, effect.fell)
            rows.append([*labels, f"{effect.n:,}", *cells, pooled.outcome])
            notes.append((", ".join(labels), _notes(pooled, effect.p)))
        else:
            rows.append([*labels, MISSING, *wording.no_effect_cells(pooled.outcome)])
    return wording.effect_table(title, [*header, "Problems"], rows, notes, label)


def _notes(pooled: Pooled, p: float) -> Iterator[str]:
    for reason, rows in pooled.left_out.items():
        yield f"Without {len(rows)} of its {len(pooled.rows)} rows ({reason})."
    if p <= ALPHA < pooled.p_holm:
        yield LOST_TO_HOLM
