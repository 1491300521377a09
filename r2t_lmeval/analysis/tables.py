"""A table of text, and the ways to write it out in which text stays text."""

import csv
import io
import json
import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from string import Template

import numpy as np
from tabulate import tabulate

from r2t_lmeval.method.geometry import BenchmarkGeometry, Reconstruction, describe
from r2t_lmeval.method.probe import ProbeResult
from r2t_lmeval.method.rotation import Rotation

WIDTH = 110
LATEX_ROWS = 40
MISSING = "-"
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
        return _FLOAT.substitute(
            columns="".join("l" if column in self.text_columns else "r" for column in range(len(self.header))),
            header=header,
            body="\n".join(body),
            caption=_latex(caption),
            label=label,
        )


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


def to_csv(records: Sequence[dict[str, object]]) -> str:
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    rows: list[Iterable[object]] = [records[0].keys(), *(record.values() for record in records)]
    writer.writerows(map(_csv_cell, row) for row in rows)
    return output.getvalue()


def _csv_cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = one_line(value)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text  # A spreadsheet would run it.


def _latex(text: str) -> str:
    return one_line(text).translate(_LATEX)


def _latex_cell(text: str) -> str:
    """In text mode a minus would be set as a hyphen."""
    return re.sub(r"(?<![\w-])-(?=\d)", "$-$", _latex(text))


GEOMETRY_HEADER = ["Benchmark", "Pairs", "Input conicity", "Thinking conicity", "ISA"]
RECONSTRUCTION_HEADER = ["Benchmark", "Rotation: cosine", "Rotation: MSE", "Mean alone: cosine", "Mean alone: MSE"]
RECONSTRUCTION_NOTE = "The rotation tells problems apart only so far as it beats the mean."


@dataclass(frozen=True)
class Norms:
    """Euclidean norms, averaged over the rotation's own pairs."""

    input: float
    thinking: float
    thinking_mean: float  # Of mu_B, which every primer shares.
    rotated: float  # Of the vector that is injected.
    problem_part: float  # Of that vector less mu_B.

    @classmethod
    def of(cls, rotation: Rotation) -> "Norms":
        rotated, mean = rotation.apply(rotation.inputs), rotation.thinking_mean
        vectors = [rotation.inputs, rotation.thinking, mean, rotated, rotated - mean]
        return cls(*(float(np.linalg.norm(each, axis=-1).mean()) for each in vectors))


def summarise(rotation: Rotation) -> str:
    norms = Norms.of(rotation)
    facts = {
        "pairs": f"{len(rotation.inputs)}, of width {rotation.width}",
        "fit": f"solver={rotation.solver}, pairs={rotation.pairs}",
        "mean norms": f"e_in {norms.input:.4g}, e_th {norms.thinking:.4g}, rotated vector {norms.rotated:.4g} "
        f"(mu_B {norms.thinking_mean:.4g}, the problem's own part {norms.problem_part:.4g})",
        "digest": rotation.digest,
    }
    if provenance := rotation.provenance:
        facts = {
            "model": provenance.model,
            "traces from": provenance.reasoning_model,
            "mode": provenance.mode,
            "delimiters": f"{provenance.think_open!r} and {provenance.think_close!r}",
            "kept": "; ".join(f"{source.label}: {source.kept} of {source.tried}" for source in provenance.sources),
            **facts,
        }
    benchmarks = describe(rotation)
    geometry = Table("Geometry", GEOMETRY_HEADER, [geometry_cells(each) for each in benchmarks])
    predictions = Table(
        title=f"Predicting held-out thinking embeddings, solver={rotation.solver}",
        header=RECONSTRUCTION_HEADER,
        rows=[reconstruction_cells(each) for each in benchmarks],
        notes=[RECONSTRUCTION_NOTE],
    )
    heading = "\n".join(one_line(f"{name:<12}{value}") for name, value in facts.items())
    return "\n\n".join([heading, geometry.to_text(), predictions.to_text()])


def summarise_as_json(rotation: Rotation) -> str:
    """What `summarise` says, unrounded. The provenance leaves out its digests of weights and problems."""
    provenance = asdict(rotation.provenance) if rotation.provenance else {}
    for source in provenance.get("sources", []):
        del source["wordings"]
    content = {
        **{name: value for name, value in provenance.items() if name not in ("weights", "origins", "settings")},
        "rows": len(rotation.inputs),
        "width": rotation.width,
        "solver": rotation.solver,
        "pairs": rotation.pairs,
        "digest": rotation.digest,
        "norms": asdict(Norms.of(rotation)),
        "benchmarks": [asdict(each) for each in describe(rotation)],
    }
    return json.dumps(content, indent=2)


def geometry_cells(benchmark: BenchmarkGeometry) -> list[str]:
    cosines = benchmark.input_conicity, benchmark.thinking_conicity, benchmark.isa
    return [benchmark.label, str(benchmark.rows), *(f"{cosine:.3f}" for cosine in cosines)]


def reconstruction_cells(benchmark: BenchmarkGeometry) -> list[str]:
    return [benchmark.label, *_cells(benchmark.rotated), *_cells(benchmark.mean_only)]


def _cells(fit: Reconstruction | None) -> list[str]:
    return [f"{fit.cosine:.3f}", f"{fit.mse:.3g}"] if fit else [MISSING] * 2


PROBE_HEADER = ["Derailed", "Thinks", "Surprise", "Norm", "A token's norm"]


def probe_cells(result: ProbeResult) -> list[str]:
    """The cells under PROBE_HEADER."""
    answers = ["yes" if value else "no" for value in (result.derailed, result.thinks)]
    measures = result.surprise, result.norm, result.token_norm
    return answers + [MISSING if value is None else f"{value:.1f}" for value in measures]
