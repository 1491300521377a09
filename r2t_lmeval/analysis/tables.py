"""How numbers, tables and rotations are written: for the terminal, as LaTeX and as CSV. Text stays text in each."""

import json
import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from decimal import ROUND_HALF_UP, Decimal
from itertools import accumulate
from string import Template

import numpy as np
from tabulate import tabulate

from r2t_lmeval.analysis.statistics import ALPHA, Estimate
from r2t_lmeval.method.geometry import BenchmarkGeometry, describe
from r2t_lmeval.method.probe import ProbeResult
from r2t_lmeval.method.rotation import Rotation

WIDTH = 110
LATEX_ROWS = 40
MOST_NAMED = 8
MISSING = "-"
TEXT_COLUMNS = {"Task", "Study", "Group", "Metric", "Condition", "Control", "Rotation", "Benchmark"}
TEXT_COLUMNS |= {"Verdict", "Remark", "First words"}
SHARE_HEADER = {"truncated": "Cut off %", "traced": "Traced %", "forced": "Forced %"}
SHARE_HEADER |= {"empty": "Empty %", "unboxed": "No box %"}
PROBE_HEADER = ["Finding", "Thinks", "KL", "Sink", "Surprise", "Norm", "A token's norm"]
# Control codes, the marks that reverse text, and the lone surrogates that no encoding accepts.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_LATEX = str.maketrans(
    {character: "\\" + character for character in "#$%&_{}"}
    | {character: "{" + character + "}" for character in "[]*"}  # After \\ they would be read as its arguments.
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "\ufffd": "?"}
)
# A table that is too wide for the text is shrunk if the document loads graphicx, and centred over the margins if not.
_FLOAT = Template(r"""\begin{table*}
\footnotesize\setlength{\tabcolsep}{3pt}
\sbox0{\begin{tabular}{$columns}
\toprule
$header
\midrule
$body
\bottomrule
\end{tabular}}
\ifdefined\resizebox\ifdim\wd0>\linewidth\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi
\makebox[\linewidth]{\usebox0}
\caption{$caption}
\label{tab:r2t-$label}
\end{table*}""")


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    text_columns: tuple[int, ...] = (0,)  # Aligned left. The others hold numbers.
    notes: list[str] = field(default_factory=list)
    label: str = ""  # For \ref{tab:r2t-LABEL}, and the page's anchor.
    links: dict[tuple[int, int], str] = field(default_factory=dict)  # On the page, by row and column.
    groups: list[tuple[str, int]] = field(default_factory=list)  # A line above the header: names, and their widths.
    remarks: list[str] = field(default_factory=list)  # Notes for the page alone, which would clutter a caption.

    @classmethod
    def of(cls, title: str, rows: Sequence[dict[str, str]], label: str = "", notes: Iterable[str] = ()) -> Table:
        """From rows that all have the same columns."""
        header = list(rows[0]) if rows else []
        text_columns = tuple(index for index, name in enumerate(header) if name in TEXT_COLUMNS)
        return cls(title, header, [list(row.values()) for row in rows], text_columns, list(notes), label)

    def to_text(self) -> str:
        body = tabulate(
            [[one_line(cell) for cell in row] for row in self.rows],
            headers=[one_line(name) for name in self.header],
            colalign=["left" if column in self.text_columns else "right" for column in range(len(self.header))],
            disable_numparse=True,
        )
        return "\n".join([paragraph(self.title), body, *(paragraph(note, bullet="* ") for note in self.notes)])

    def to_latex(self) -> str:
        """As floats of at most a page each."""
        parts = [self.rows[start : start + LATEX_ROWS] for start in range(0, len(self.rows), LATEX_ROWS)]
        floats = [self._float(parts[0], " ".join([f"{self.title}.", *self.notes]), self.label)]
        for number, rows in enumerate(parts[1:], start=2):
            floats.append(self._float(rows, f"{self.title} (continued).", f"{self.label}-{number}"))
        return "\n\n".join(floats)

    def _float(self, rows: list[list[str]], caption: str, label: str) -> str:
        header, *body = (" & ".join(map(_latex_cell, row)) + r" \\" for row in [self.header, *rows])
        if self.groups:
            names = (rf"\multicolumn{{{width}}}{{c}}{{{_latex(name)}}}" for name, width in self.groups)
            ends = zip(accumulate(width for _, width in self.groups), self.groups, strict=True)
            rules = (rf"\cmidrule(lr){{{end - width + 1}-{end}}}" for end, (name, width) in ends if name)
            header = "\n".join([" & ".join(names) + r" \\", "".join(rules), header])
        return _FLOAT.substitute(
            columns="".join("l" if column in self.text_columns else "r" for column in range(len(self.header))),
            header=header,
            body="\n".join(body),
            caption=_latex(caption),
            label=label,
        )


def number(value: float | None, is_fraction: bool = True, sign: str = "") -> str:
    """A fraction is shown in per cent. Halves round away from zero, whatever their last binary digit."""
    if value is None:
        return MISSING
    if not is_fraction:
        return f"{value:{sign}.5g}"
    return f"{Decimal(f'{100 * value:.9f}').quantize(Decimal('0.1'), ROUND_HALF_UP):{sign}z.1f}"


def percent(share: float | None) -> str:
    return "an unknown share" if share is None else f"{number(share)}%"


def whole(value: float | None) -> str:
    return MISSING if value is None else str(int(value + 0.5))


def with_interval(estimate: Estimate, is_fraction: bool, sign: str = "") -> str:
    mean, low, high = (number(value, is_fraction, sign) for value in (estimate.mean, estimate.low, estimate.high))
    return f"{mean} [{low}, {high}]"


def p_value(p: float) -> str:
    shown = max(p, ALPHA + 0.001) if p > ALPHA else p  # Rounding must not carry it across the threshold.
    return "<0.001" if p < 0.001 else f"{shown:.3f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Iterable[str], most: int = MOST_NAMED) -> str:
    names = list(names)
    *others, last = names if len(names) <= most + 1 else [*names[:most], f"{len(names) - most} others"]
    return f"{', '.join(others)} and {last}" if others else last


def grouped_notes(labelled: Iterable[tuple[str, Iterable[str]]]) -> list[str]:
    """Write each note once, after the labels of the rows that it is about, or else their number."""
    labels: dict[str, dict[str, None]] = {}
    for label, notes in labelled:
        for note in notes:
            labels.setdefault(note, {})[label] = None
    return [
        f"{'; '.join(names) if len(names) <= MOST_NAMED else counted(len(names), 'row')}: {note}"
        for note, names in labels.items()
    ]


def printable(text: str) -> str:
    return _UNPRINTABLE.sub("\ufffd", text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    return re.sub(r"[\n\t]", " ", printable(text))


def paragraph(text: str, bullet: str = "") -> str:
    return textwrap.fill(
        one_line(text),
        WIDTH,
        initial_indent=bullet,
        subsequent_indent=" " * len(bullet),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _latex(text: str) -> str:
    return one_line(text).translate(_LATEX)


def _latex_cell(text: str) -> str:
    """In text mode a minus would be set as a hyphen."""
    return re.sub(r"(?<![\w-])-(?=\d)", "$-$", _latex(text))


def probe_cells(result: ProbeResult) -> list[str]:
    """The cells under PROBE_HEADER."""
    finding = "derailed" if result.derailed else "disturbed" if result.disturbed else "fluent"
    measures = [(result.kl, 2), (result.sink, 2), (result.surprise, 1), (result.norm, 1), (result.token_norm, 1)]
    cells = [MISSING if value is None else f"{value:z.{decimals}f}" for value, decimals in measures]
    return [finding, "yes" if result.thinks else "no", *cells]


def geometry_tables(benchmarks: Sequence[tuple[dict[str, str], BenchmarkGeometry]]) -> list[Table]:
    """Figure 1's numbers, and how well rotations predict. Each benchmark comes after the labels of its row."""
    cosines, predictions = [], []
    for labels, each in benchmarks:
        row = labels | {"Benchmark": each.label}
        measures = {"Input conicity": each.input_conicity, "Thinking conicity": each.thinking_conicity, "ISA": each.isa}
        cosines.append(row | {"Pairs": str(each.rows)} | {name: f"{value:.3f}" for name, value in measures.items()})
        for name, fit in [("Rotation", each.rotated), ("Mean alone", each.mean_only)]:
            row[f"{name}: cosine"] = f"{fit.cosine:.3f}" if fit else MISSING
            row[f"{name}: MSE"] = f"{fit.mse:.3g}" if fit else MISSING
        predictions.append(row)
    note = "The rotation tells problems apart only so far as it beats the mean."
    return [
        Table.of("Geometry of the fitted pairs", cosines, "geometry"),
        Table.of("Predicting held-out thinking embeddings", predictions, "prediction", [note]),
    ]


def summarise(rotation: Rotation) -> str:
    """A rotation in words and numbers, for `r2t inspect` and `r2t fit`."""
    norms = (
        "e_in {input:.4g}, e_th {thinking:.4g}, rotated vector {rotated:.4g} "
        "(mu_B {thinking_mean:.4g}, the problem's own part {problem_part:.4g})"
    )
    facts = {
        "pairs": f"{len(rotation.inputs)}, of width {rotation.width}",
        "fit": f"solver={rotation.solver}, pairs={rotation.pairs}",
        "mean norms": norms.format(**_mean_norms(rotation)),
        "digest": rotation.digest,
    }
    if provenance := rotation.provenance:
        facts = {
            "model": provenance.model,
            "traces": f"{provenance.traces}, from {provenance.reasoning_model}",
            "mode": provenance.mode,
            "delimiters": f"{provenance.think_open!r} and {provenance.think_close!r}",
            "kept": "; ".join(f"{source.label}: {source.kept} of {source.tried}" for source in provenance.sources),
            **facts,
        }
    heading = "\n".join(one_line(f"{name:<12}{value}") for name, value in facts.items())
    geometry = geometry_tables([({}, each) for each in describe(rotation)])
    return "\n\n".join([heading, *(table.to_text() for table in geometry)])


def summarise_as_json(rotation: Rotation) -> str:
    """What `summarise` says, unrounded. The provenance leaves out its digests of weights and problems."""
    provenance = asdict(rotation.provenance) if rotation.provenance else {}
    for source in provenance.get("sources", []):
        del source["wordings"]
    content = {
        **{name: value for name, value in provenance.items() if name not in ("weights", "origins", "settings")},
        "rows": len(rotation.inputs),
        **{name: getattr(rotation, name) for name in ("width", "solver", "pairs", "digest")},
        "norms": _mean_norms(rotation),
        "benchmarks": [asdict(each) for each in describe(rotation)],
    }
    return json.dumps(content, indent=2)


def _mean_norms(rotation: Rotation) -> dict[str, float]:
    """Over the rotation's own pairs. Every primer shares mu_B, and the rest of it is the problem's part."""
    rotated, mean = rotation.apply(rotation.inputs), rotation.thinking_mean
    vectors = {"input": rotation.inputs, "thinking": rotation.thinking, "thinking_mean": mean}
    vectors |= {"rotated": rotated, "problem_part": rotated - mean}
    return {name: float(np.linalg.norm(rows, axis=-1).mean()) for name, rows in vectors.items()}
