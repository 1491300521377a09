"""The report's figures. Importing matplotlib takes a second, so only a report that is being written does it."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from r2t_lmeval.analysis import manifest as report_files
from r2t_lmeval.analysis.findings import Findings
from r2t_lmeval.analysis.manifest import BASELINE, R2T
from r2t_lmeval.analysis.pooled import Pooled, PooledFindings, pool
from r2t_lmeval.analysis.statistics import Estimate
from r2t_lmeval.analysis.study_geometry import Geometry
from r2t_lmeval.analysis.tables import one_line

MATH_VISION = "r2t_mathvision"
WIDTH = 9.0  # Inches.
LONGEST_LABEL = 32
BLUE, PALE_BLUE, GREY = "#1f5fbf", "#79aee8", "#8a94a1"
STYLE = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#dde2e9",
    "text.parse_math": False,  # Labels are users' text.
    "svg.fonttype": "none",
    "svg.hashsalt": "r2t",  # With no dates, the same study then gives the same files.
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
}
NO_DATES = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}


@dataclass(frozen=True)
class Drawing:
    caption: str
    files: dict[str, bytes]  # By extension.

    @property
    def inline_svg(self) -> str:
        document = self.files["svg"].decode()
        return document[document.index("<svg") :]


def draw_figures(findings: Findings, pooled: PooledFindings, geometry: Sequence[Geometry]) -> dict[str, Drawing]:
    """By the names in report_files. A figure that has nothing to show is left out."""
    with style.context(STYLE, after_reset=True):
        figures = {
            report_files.DIFFERENCES: (
                "Points gained over no primer, with 95% intervals",
                _differences(findings, pooled),
            ),
            report_files.GEOMETRY: ("Figure 1: conicity and inter-space alignment", _geometry(geometry)),
            report_files.MATH_VISION: ("Figure 3: MATH-Vision, with 95% intervals", _math_vision(findings)),
        }
        return {name: Drawing(caption, _rendered(figure)) for name, (caption, figure) in figures.items() if figure}


def _rendered(figure: Figure) -> dict[str, bytes]:
    files = {}
    for extension in report_files.FIGURE_FORMATS:
        buffer = io.BytesIO()
        figure.savefig(buffer, format=extension, metadata=NO_DATES[extension])
        figure.set_layout_engine("none")  # Once is enough, and it is most of the work.
        files[extension] = buffer.getvalue()
    return files


def _differences(findings: Findings, pooled: PooledFindings) -> Figure | None:
    by_task = pool(findings.main + findings.others, lambda result: result.cell.task)
    tasks = list(dict.fromkeys(each.part for each in by_task if each.effect))
    if not tasks:
        return None
    points = pooled.main + pooled.others + (by_task if len(tasks) > 1 else [])
    parts = ["", *tasks] if len(tasks) > 1 else [""]
    conditions = list(dict.fromkeys(each.condition for each in points))
    # Each part has a line for its heading, and one for each condition.
    lines = [(part, condition) for part in parts for condition in [None, *conditions]]
    figure = Figure(figsize=(WIDTH, 0.9 + 0.19 * len(lines)), layout="constrained")
    panels = figure.subplots(1, len(findings.modes), sharex=True, sharey=True, squeeze=False)[0]
    for axes, mode in zip(panels, findings.modes, strict=True):
        for point in (each for each in points if each.mode == mode and each.part in parts):
            _plot_effect(axes, point, lines.index((point.part, point.condition)))
        axes.axvline(0, color=GREY, linewidth=0.8)
        axes.grid(axis="x")
        axes.set(title=mode.capitalize(), xlabel="Points gained over no primer")
        axes.tick_params(axis="y", length=0)
    everything = "All tasks" if len(tasks) > 1 else tasks[0]
    panels[0].set_yticks(range(len(lines)), [_label(condition or part or everything) for part, condition in lines])
    panels[0].set_ylim(len(lines) - 0.3, -0.7)
    for label, (_, condition) in zip(panels[0].get_yticklabels(), lines, strict=True):
        label.set_fontweight("normal" if condition else "bold")
    return figure


def _plot_effect(axes: Axes, point: Pooled, line: int) -> None:
    if point.effect is None:
        axes.annotate(point.outcome, (0, line), (4, 0), textcoords="offset points", va="center", color=GREY, size=8)
        return
    delta = point.effect.delta
    colour = BLUE if point.condition == R2T else GREY if point.rows[0].subject.cell.control else PALE_BLUE
    axes.plot([100 * delta.low, 100 * delta.high], [line, line], color=colour, linewidth=1.6)
    axes.plot(100 * delta.mean, line, "o" if point.part else "D", color=colour, markersize=5)


def _geometry(geometry: Sequence[Geometry]) -> Figure | None:
    if not geometry:
        return None
    columns = min(len(geometry), 2)
    rows = math.ceil(len(geometry) / columns)
    figure = Figure(figsize=(WIDTH, 0.4 + 2.1 * rows), layout="constrained")
    measures = [
        ("input_conicity", "Input conicity", GREY),
        ("thinking_conicity", "Thinking conicity", PALE_BLUE),
        ("isa", "ISA", BLUE),
    ]
    for index, each in enumerate(geometry, start=1):
        axes = figure.add_subplot(rows, columns, index)
        places = np.arange(len(each.benchmarks))
        for offset, (name, label, colour) in enumerate(measures, start=-1):
            values = [getattr(benchmark, name) for benchmark in each.benchmarks]
            axes.bar(places + 0.27 * offset, values, 0.27, label=label, color=colour)
        axes.set_xticks(places, [_label(benchmark.label) for benchmark in each.benchmarks], size=7.5)
        axes.set(title=f"{_label(each.study.label)}, {each.mode.capitalize()}", ylabel="Cosine")
        axes.set_ylim(top=1)
        axes.grid(axis="y")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(measures), frameon=False)
    return figure


def _math_vision(findings: Findings) -> Figure | None:
    bars: dict[str, tuple[Estimate, str]] = {}
    for result in findings.results:
        cell = result.cell
        is_shown = cell.lm_eval_task == MATH_VISION and cell.condition in (BASELINE, R2T)
        if is_shown and result.score and not result.thought_in_base_mode:
            name = ", ".join([*map(_label, findings.row_labels(result)[1:]), result.name])
            bars[name] = result.score.estimate, BLUE if cell.condition == R2T else GREY
    if not bars:
        return None
    figure = Figure(figsize=(WIDTH, 0.7 + 0.3 * len(bars)), layout="constrained")
    axes = figure.subplots()
    for line, (estimate, colour) in enumerate(bars.values()):
        axes.barh(line, 100 * estimate.mean, color=colour)
        axes.plot([100 * estimate.low, 100 * estimate.high], [line, line], "|-", color="black", linewidth=1)
        axes.annotate(
            f"{100 * estimate.mean:.1f}", (100 * estimate.high, line), (5, 0), textcoords="offset points", va="center"
        )
    axes.set_yticks(range(len(bars)), list(bars))
    axes.invert_yaxis()
    axes.set_xlabel("Accuracy, %")
    axes.grid(axis="x")
    return figure


def _label(text: str) -> str:
    text = one_line(text)
    return text if len(text) <= LONGEST_LABEL else f"{text[: LONGEST_LABEL - 3]}..."
