"""How scores and contrasts are written, the same in the terminal, the page and LaTeX."""

from collections.abc import Iterable, Sequence

from r2t_lmeval.analysis.contrast import Contrast
from r2t_lmeval.analysis.statistics import ALPHA, Effect, Estimate
from r2t_lmeval.analysis.tables import MISSING, Table

LabelledContrast = tuple[list[str], Contrast | str]

MOST_NAMED = 8
EFFECT_HEADER = ["Difference [95%]", "Won/lost", "p", "Holm p", "Detects", "Verdict"]
LEGEND = (
    "Fractions are shown in per cent and their differences in points. Intervals and p-values are paired over problems, "
    "with repeats averaged within a problem. Verdicts use Holm's p, corrected across the table's rows, at 5%. "
    "Detects: the true difference that a run of this size would find about 80% of the time. "
    '"No clear difference" does not mean no difference.'
)


def number(value: float | None, is_fraction: bool, sign: str = "") -> str:
    if value is None:
        return MISSING
    return f"{100 * value:{sign}.1f}" if is_fraction else f"{value:{sign}.5g}"


def with_unit(value: float, is_fraction: bool) -> str:
    return number(value, is_fraction) + ("%" if is_fraction else "")


def with_interval(estimate: Estimate, is_fraction: bool, sign: str = "") -> str:
    mean, low, high = (number(value, is_fraction, sign) for value in (estimate.mean, estimate.low, estimate.high))
    return f"{mean} [{low}, {high}]"


def tokens(value: float | None) -> str:
    return MISSING if value is None else f"{value:.0f}"


def p_value(p: float) -> str:
    shown = max(p, ALPHA + 0.001) if p > ALPHA else p  # Rounding must not carry it across the threshold.
    return "<0.001" if p < 0.001 else f"{shown:.3f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Iterable[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last


def grouped_notes(labelled: Iterable[tuple[str, Iterable[str]]]) -> list[str]:
    """Write each note once, after the labels of the rows that it is about, or else their number."""
    labels: dict[str, list[str]] = {}
    for label, notes in labelled:
        for note in notes:
            labels.setdefault(note, []).append(label)
    subjects = {note: list(dict.fromkeys(names)) for note, names in labels.items()}
    return [
        f"{'; '.join(names) if len(names) <= MOST_NAMED else counted(len(names), 'row')}: {note}"
        for note, names in subjects.items()
    ]


def effect_cells(effect: Effect, p_holm: float, won: int, lost: int, *, is_fraction: bool = True) -> list[str]:
    """The cells under EFFECT_HEADER, less the verdict."""
    return [
        with_interval(effect.delta, is_fraction, "+"),
        f"{won}/{lost}",
        p_value(effect.p),
        p_value(p_holm),
        "nothing" if effect.detectable is None else number(effect.detectable, is_fraction),
    ]


def contrast_table(title: str, header: list[str], rows: Sequence[LabelledContrast], label: str = "") -> Table:
    """Tabulate contrasts, each after its own cells under `header`. Text says why a row has no contrast."""
    notes = ((", ".join(labels), each.notes) for labels, each in rows if isinstance(each, Contrast))
    return effect_table(title, header, [labels + _contrast_cells(each) for labels, each in rows], notes, label)


def effect_table(
    title: str, header: list[str], rows: list[list[str]], notes: Iterable[tuple[str, Iterable[str]]], label: str
) -> Table:
    columns = header + EFFECT_HEADER
    text_columns = (*range(len(header)), len(columns) - 1)
    return Table(title, columns, rows, text_columns, grouped_notes(notes), label)


def no_effect_cells(reason: str) -> list[str]:
    return [MISSING] * (len(EFFECT_HEADER) - 1) + [reason]


def _contrast_cells(contrast: Contrast | str) -> list[str]:
    if isinstance(contrast, str):
        return no_effect_cells(contrast)
    cells = effect_cells(
        contrast.effect, contrast.p_holm, contrast.won, contrast.lost, is_fraction=contrast.is_fraction
    )
    return [*cells, contrast.outcome + ("" if contrast.pair.treated.generative else " (never primed)")]
