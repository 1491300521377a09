"""The report's figures."""

import io
from collections.abc import Collection
from itertools import cycle

import numpy as np
import pandas as pd
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.typing import LineStyleType

from r2t_lmeval.analysis import manifest as files
from r2t_lmeval.analysis.conclusion import Findings, pool
from r2t_lmeval.analysis.manifest import BASELINE, R2T
from r2t_lmeval.analysis.tables import number, one_line

WIDTH = 9.0  # Inches.
LONGEST_LABEL = 40
MOST_TASKS = 16  # That a figure shows one by one.
BLUE, PALE_BLUE, GREY = "#1f5fbf", "#79aee8", "#8a94a1"
MAIN_COLOURS = {BASELINE: "black", R2T: BLUE}
KIND_COLOURS = {"R2T": BLUE, "Control": GREY, "Other condition": PALE_BLUE}
OTHER_COLOURS = ["#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#8c564b", "#b5b520", "#7b4fb5", GREY]
STYLE = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#dde2e9",
    "legend.frameon": False,
    "text.parse_math": False,  # Labels are users' text.
    "svg.fonttype": "none",
    "svg.hashsalt": "r2t",  # With no dates, the same study then gives the same files.
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
}
NO_DATES = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}


def draw_figures(findings: Findings, cosines: pd.DataFrame, budgets: pd.DataFrame) -> dict[str, dict[str, bytes]]:
    """Each figure's files, by its name and then by extension. One that has nothing to show is left out."""
    drawings: dict[str, dict[str, bytes]] = {}
    with style.context(STYLE, after_reset=True):
        figures = {
            files.DIFFERENCES: _differences(findings),
            files.BUDGET: _budget(findings, budgets) if len(budgets) else None,
            files.GEOMETRY: _geometry(cosines) if len(cosines) else None,
            files.MATH_VISION: _math_vision(findings),
        }
        for name, figure in ((name, figure) for name, figure in figures.items() if figure):
            if layout := figure.get_layout_engine():  # Once for both formats, since it is most of the work.
                layout.execute(figure)
                figure.set_layout_engine(None)
            for extension in files.FIGURE_FORMATS:
                buffer = io.BytesIO()
                figure.savefig(buffer, format=extension, metadata=NO_DATES[extension])
                drawings.setdefault(name, {})[extension] = buffer.getvalue()
    return drawings


def _differences(findings: Findings) -> Figure | None:
    """A forest plot: every condition's pooled effect, and then its effect on each task or group."""
    families = findings.families
    points = families["pooled"] + families["pooled-conditions"]
    pairs = [pair for each in points for pair in each.pairs]
    tasks = list(dict.fromkeys(pair.treated.cell.task for each in points for pair in each.used))
    if not tasks:
        return None
    points += pool(pairs, lambda arm: [arm.cell.task]) if 1 < len(tasks) <= MOST_TASKS else families["groups"]
    conditions = list(dict.fromkeys(each.treated.label for each in points))
    # Each part has a line for its heading, and one for each condition.
    parts = dict.fromkeys(each.part for each in points if each.effect)
    lines = [(part, condition) for part in parts for condition in [None, *conditions]]
    figure = Figure(figsize=(WIDTH, 1.2 + 0.19 * len(lines)), layout="constrained")
    panels = figure.subplots(1, len(findings.modes), sharex=True, sharey=True, squeeze=False)[0]
    kinds = {}
    for point in (each for each in points if each.part in parts):
        cell = point.treated.cell
        axes, line = panels[findings.modes.index(cell.mode)], lines.index((point.part, point.treated.label))
        if point.effect is None:
            axes.annotate(point.outcome, (0, line), (4, 0), textcoords="offset points", va="center", color=GREY, size=8)
            continue
        kind = "R2T" if cell.condition == R2T else "Control" if cell.control else "Other condition"
        colour = KIND_COLOURS[kind]
        delta = point.effect.delta
        (kinds[kind],) = axes.plot([100 * delta.low, 100 * delta.high], [line, line], color=colour, linewidth=1.6)
        axes.plot(100 * delta.mean, line, "o" if point.part else "D", color=colour, markersize=5)
    for axes, mode in zip(panels, findings.modes, strict=True):
        axes.axvline(0, color=GREY, linewidth=0.8)
        axes.grid(axis="x")
        axes.set(title=mode.capitalize(), xlabel="Points gained over the baseline, with 95% intervals")
        axes.tick_params(axis="y", length=0)
    everything = "All tasks" if len(tasks) > 1 else tasks[0]
    panels[0].set_yticks(range(len(lines)), [_label(condition or part or everything) for part, condition in lines])
    panels[0].set_ylim(len(lines) - 0.3, -0.7)
    for label, (_, condition) in zip(panels[0].get_yticklabels(), lines, strict=True):
        label.set_fontweight("normal" if condition else "bold")
    if len(parts) > 1:
        kinds |= {"Pooled": _key(marker="D", linestyle=""), "One task or group": _key(marker="o", linestyle="")}
    figure.legend(kinds.values(), kinds, loc="outside lower center", ncols=len(kinds))
    return figure


def _budget(findings: Findings, points: pd.DataFrame) -> Figure:
    """A panel for each task and mode, with a curve for each condition and votes for the baseline and R2T."""
    main = {arm.label: MAIN_COLOURS[arm.cell.condition] for arm in findings.arms if arm.cell.condition in MAIN_COLOURS}
    others = cycle(OTHER_COLOURS)
    colours = {name: main.get(name) or next(others) for name in points[points["votes"] == 1]["condition"].unique()}
    keys = {_label(name): _key(color=colour) for name, colour in colours.items()}
    if not points["exact"].all():
        keys["Lower bound: cut samples count as wrong"] = _key(linestyle=":")
    if points["votes"].max() > 1:
        keys["Majority vote, at its total tokens"] = _key(marker="s", linestyle="--")
    tasks = list(points.groupby(["task", "study"], sort=False))[:MOST_TASKS]
    foot = 0.6 + 0.19 * (len(keys) // 3 + 1)
    height = foot + 2.1 * len(tasks)
    figure = Figure(figsize=(WIDTH, height))
    # Fixed margins, since laying out many panels takes seconds.
    figure.subplots_adjust(left=0.07, right=0.97, top=1 - 0.3 / height, bottom=foot / height, hspace=0.36, wspace=0.1)
    panels = figure.subplots(len(tasks), len(findings.modes), sharex="row", sharey="row", squeeze=False)
    for ((task, study), here), row in zip(tasks, panels, strict=True):
        for axes, mode in zip(row, findings.modes, strict=True):
            _plot_curves(axes, here[here["mode"] == mode], colours, main)
            axes.set_xscale("log", base=2)
            axes.xaxis.set_major_formatter("{x:,.0f}")
            axes.minorticks_off()
            axes.locator_params("y", nbins=4, steps=[1, 2, 5, 10])
            place = [task, study] if len(findings.studies) > 1 else [task]
            axes.set_title(", ".join([*map(_label, place), mode.capitalize()]), y=1.02)
            axes.grid()
            axes.xaxis.set_label_coords(0.5, -0.17)  # Or every drawing measures every tick to place them.
            axes.yaxis.set_label_coords(-0.04 * len(row), 0.5)
        row[0].set_ylabel("Accuracy, %")
        # The budgets that no answer fits in show nothing.
        row[0].set_xlim(left=max(row[0].get_xlim()[0], here[here["score"] > 0]["budget"].min() / 2))
    for axes in panels[-1]:
        axes.set_xlabel("Token budget")
    figure.legend(keys.values(), keys, loc="lower center", ncols=3)
    return figure


def _plot_curves(axes: Axes, points: pd.DataFrame, colours: dict[str, str], main: Collection[str]) -> None:
    names, budgets, scores, exact, votes = (
        points[column].to_numpy() for column in ("condition", "budget", "score", "exact", "votes")
    )
    for name, colour in colours.items():
        own, is_main = names == name, name in main
        line = "-" if exact[own].all() else ":"
        axes.plot(budgets[own], 100 * scores[own], line, color=colour, linewidth=1 + is_main, zorder=3 - is_main)
        if is_main and (polls := np.flatnonzero(names == [f"{name} maj@{k}" for k in votes])).size:
            axes.plot(budgets[polls], 100 * scores[polls], "s--", color=colour, markersize=4, linewidth=0.8)
            offset = (-5, 5) if colour == BLUE else (-5, -11)
            for poll in polls:
                point = budgets[poll], 100 * scores[poll]
                axes.annotate(f"@{votes[poll]}", point, offset, textcoords="offset points", size=7, color=colour)


def _geometry(cosines: pd.DataFrame) -> Figure:
    """The paper's Figure 1: a map of models by benchmarks for each measure."""
    is_ambiguous = cosines.duplicated(["model", "mode", "benchmark"]).any()
    names = cosines["study" if is_ambiguous else "model"] + ", " + cosines["mode"].str.capitalize()
    rows, columns = names.unique(), cosines["benchmark"].unique()
    figure = Figure(figsize=(WIDTH, 1.3 + 0.34 * len(rows)), layout="constrained")
    titles = {"input_conicity": "Input conicity", "thinking_conicity": "Thinking conicity", "isa": "ISA"}
    panels = figure.subplots(1, len(titles), sharey=True)
    for axes, (measure, title) in zip(panels, titles.items(), strict=True):
        grid = cosines.assign(name=names).pivot_table(measure, "name", "benchmark").reindex(index=rows, columns=columns)
        axes.pcolormesh(grid, cmap="Blues", vmin=0, vmax=1.2, edgecolors="white")
        for (y, x), value in np.ndenumerate(grid):
            text, colour = "" if np.isnan(value) else f"{value:.2f}", "white" if value > 0.7 else "black"
            axes.text(x + 0.5, y + 0.5, text, ha="center", va="center", color=colour)
        axes.set_xticks(np.arange(len(columns)) + 0.5, list(map(_label, columns)), rotation=30, ha="right")
        axes.set(title=title, frame_on=False)
        axes.tick_params(length=0)
    panels[0].set_yticks(np.arange(len(rows)) + 0.5, list(map(_label, rows)))
    panels[0].invert_yaxis()
    return figure


def _math_vision(findings: Findings) -> Figure | None:
    """The paper's Figure 3."""
    arms = [arm for arm in findings.arms if arm.task and arm.cell.lm_eval_task == "r2t_mathvision"]
    arms = [arm for arm in arms if arm.cell.condition in (BASELINE, R2T) and not arm.ran_as_reasoning]
    if not arms:
        return None
    figure = Figure(figsize=(WIDTH, 0.7 + 0.3 * len(arms)), layout="constrained")
    axes = figure.subplots()
    for line, arm in enumerate(arms):
        mean, low, high = arm.estimate.mean, 100 * arm.estimate.low, 100 * arm.estimate.high
        axes.barh(line, 100 * mean, color=BLUE if arm.cell.condition == R2T else GREY)
        axes.plot([low, high], [line, line], "|-", color="black", linewidth=1)
        axes.annotate(number(mean), (high, line), (5, 0), textcoords="offset points", va="center")
    names = [", ".join(map(_label, [*findings.study_label(arm.study).values(), arm.name])) for arm in arms]
    axes.set_yticks(range(len(arms)), names)
    axes.invert_yaxis()
    axes.set_xlabel("Accuracy, %")
    axes.grid(axis="x")
    return figure


def _key(color: str = "#444444", marker: str = "", linestyle: LineStyleType = "-") -> Line2D:
    """A line for a legend."""
    return Line2D([], [], color=color, marker=marker, linestyle=linestyle, markersize=4)


def _label(text: str) -> str:
    text = one_line(text)
    return text if len(text) <= LONGEST_LABEL else f"{text[: LONGEST_LABEL - 3]}..."
