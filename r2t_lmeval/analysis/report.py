"""The report on studies or runs: in the terminal, as pages, as LaTeX and CSV tables, and as figures."""

import html
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import groupby, zip_longest
from pathlib import Path

import jinja2
import pandas as pd

from r2t_lmeval.analysis import manifest as files
from r2t_lmeval.analysis import records, tables
from r2t_lmeval.analysis.compare import LEGEND, MERGED, NOT_BASE, STATUS_TEXT, Contrast, Pair
from r2t_lmeval.analysis.conclusion import Findings, conclude
from r2t_lmeval.analysis.manifest import BASELINE, R2T
from r2t_lmeval.analysis.records import Geometry
from r2t_lmeval.analysis.runs import Json, arguments_text
from r2t_lmeval.analysis.samples import FAULTS, TEXTS, Arm, load_arms, short_name
from r2t_lmeval.analysis.statistics import paired_differences
from r2t_lmeval.analysis.tables import MISSING, Table, counted, number, one_line, paragraph, whole, with_interval
from r2t_lmeval.digest import digest
from r2t_lmeval.errors import R2TError
from r2t_lmeval.files import MEGABYTE, write_atomically
from r2t_lmeval.method.geometry import describe
from r2t_lmeval.runtime import garbage_collection_paused

RESPONSES_LIMIT = 4 * MEGABYTE  # For all the quoted text of the main page. Each cell's own page has the rest.
MOST_FLIPS = 50
TERMINAL_WIDTH = 120
CAPTION = (
    "Differences are in points, with 95% intervals paired over problems. Verdicts use Holm's p at 5%. "
    "Detects is the true difference that would be found with 80% power."
)
TITLES = {
    "pooled": "R2T minus the baseline, pooled",
    "groups": "Each condition minus the baseline, over all the problems of each group of tasks",
    "pooled-studies": "R2T minus the baseline, pooled within each study",
    "pooled-headline": "Base+R2T minus Reasoning, pooled",
    "pooled-controls": "R2T minus each control, pooled",
    "pooled-conditions": "Controls and other conditions minus the baseline, pooled",
    "differences": "R2T minus the baseline",
    "headline": "Base+R2T minus Reasoning",
    "controls": "R2T minus each control",
    "conditions": "Controls and other conditions minus the baseline",
}


def write_report(folder: Path) -> str:
    """Write a study's report into its own folder, on whatever is finished, and return the text for the terminal."""
    return report_folders([folder], folder)


@garbage_collection_paused()  # Large studies load as a million small objects, and scanning them takes seconds.
def report_folders(folders: Sequence[Path], output: Path) -> str:
    """`r2t report`: write one report on these studies or runs into `output`, and return the text for the terminal."""
    from r2t_lmeval.analysis import figures  # Importing matplotlib takes a second.

    if output.exists() and not output.is_dir():
        raise R2TError(f"{output} is a file. Give --output a folder.")
    findings = Findings.of(load_arms(folders, "quotes"))
    title = f"Rotate2Think {'studies' if len(findings.studies) > 1 else 'study'}: "
    title += tables.listed(study.label for study in findings.studies)
    notes = [
        ": ".join([*findings.study_label(study).values(), note])
        for study in findings.studies
        for note in filter(None, [study.manifest.note, *(f"Left out: {why}" for why in study.left_out)])
    ]
    conclusion, geometry = conclude(findings), _measure_geometry(findings)
    cosines, budgets = list(records.geometry_records(geometry)), list(records.budget_records(findings))
    drawings = figures.draw_figures(findings, pd.DataFrame(cosines), pd.DataFrame(budgets))
    shown = {table.label: table for table in _tables(findings, geometry) if table.rows}

    spreadsheets = {
        files.CELLS_CSV: list(records.cell_records(findings, cosines)),
        files.POOLED_CSV: list(records.pooled_records(findings)),
        files.GEOMETRY_CSV: cosines,
        files.BUDGET_CSV: budgets,
    }
    contents: dict[str, bytes | str] = {name: records.to_csv(rows) for name, rows in spreadsheets.items() if rows}
    for name, formats in drawings.items():
        contents |= {files.FIGURE.format(name, kind): content for kind, content in formats.items()}
    contents |= _latex_files(findings, shown)
    main = [each for each in findings.families["differences"] if each.effect]
    page = TEMPLATES.get_template("report.html.j2").render(
        title=title,
        notes=notes,
        conclusion=conclusion,
        findings=findings,
        tables=shown,
        drawings={name: "<svg" + formats["svg"].decode().partition("<svg")[2] for name, formats in drawings.items()},
        flipped=[(each, *_flips(each.pairs[0], RESPONSES_LIMIT // len(main))) for each in main],
    )
    contents[files.PAGE] = tables.printable(page)  # Last, so that it exists only once all that it links to does.

    files.remove_report(output)
    for arm in (arm for arm in findings.arms if arm.status == "finished"):
        write_atomically(output / _page_of(arm), _samples_page(arm, findings, output))
    for name, content in contents.items():
        write_atomically(output / name, content)
    heading, ending = "\n".join(map(paragraph, [title, *notes])), f"Full report: {one_line(str(output / files.PAGE))}"
    return "\n\n".join([heading, *map(paragraph, conclusion), _terminal_table(findings), ending])


def _latex_files(findings: Findings, shown: dict[str, Table]) -> dict[str, str]:
    """A file for each table, and one with them all. LaTeX could not set every word that a probed model writes."""
    models = tables.listed(dict.fromkeys(short_name(arm.model) for arm in findings.arms))
    latex = {}
    for label, table in ((label, table) for label, table in shown.items() if label != "probe"):
        captioned = replace(table, title=f"{table.title} ({models})", notes=[CAPTION] * (label in TITLES) + table.notes)
        latex[files.TABLE_TEX.format(label)] = captioned.to_latex()
    latex[files.TEX] = "\n\n".join(latex.values())
    preamble = r"% Needs \usepackage{booktabs}. With graphicx, wide tables shrink to fit."
    return {name: f"{preamble}\n{text}\n" for name, text in latex.items()}


def _tables(findings: Findings, geometry: Geometry) -> Iterator[Table]:
    yield _main_table(findings)
    yield from (_contrast_table(findings, label) for label in TITLES)
    yield from tables.geometry_tables(
        [(findings.study_label(arm.study) | {"Rotation": arm.cell.mode.capitalize()}, each) for arm, each in geometry]
    )
    yield _cell_table(findings)
    yield _phrase_table(findings)
    probes = [
        findings.study_label(arm.study)
        | {"Condition": arm.name}
        | dict(zip(tables.PROBE_HEADER, tables.probe_cells(probe), strict=True))
        | {"First words": " | ".join(probe.first_words)}
        for arm in {(arm.study, arm.name): arm for arm in findings.arms}.values()
        if (probe := arm.probe)
    ]
    yield Table.of("The probe", probes, "probe")


def _accuracy(arm: Arm | None) -> str:
    """With its interval, or why there is none. A baseline that thought has no place in a Base column."""
    if arm is None or arm.task is None:
        return STATUS_TEXT[arm.status] if arm else MISSING
    return NOT_BASE if arm.ran_as_reasoning else with_interval(arm.estimate, arm.is_fraction)


def _is_accuracy(arm: Arm) -> bool:
    return bool(arm.task and arm.is_fraction and not arm.ran_as_reasoning)


def _grid(findings: Findings) -> dict[tuple[str, ...], dict[str, Arm]]:
    """The arms by their row's labels, and then by name."""
    grid: dict[tuple[str, ...], dict[str, Arm]] = {}
    for arm in findings.arms:
        grid.setdefault(tuple(findings.labels(arm).values()), {})[arm.name] = arm
    return grid


def _main_table(findings: Findings) -> Table:
    """The paper's Table 1, with intervals, and with its own figures under ours."""
    arms = sorted(findings.arms, key=lambda arm: arm.cell.mode)
    columns = list(dict.fromkeys(arm.name for arm in arms if arm.cell.condition in (BASELINE, R2T)))
    has_paper = any(arm.paper for arm in arms)
    header = [*findings.labels(arms[0]), *["Source"] * has_paper]
    rows: list[list[str]] = []
    links, notes = {}, []
    for labels, by_name in _grid(findings).items():
        ours, papers = [*labels, *["here"] * has_paper], [*[""] * len(labels), "paper"]
        for arm in map(by_name.get, columns):
            if arm and arm.task:
                links[len(rows), len(ours)] = _page_of(arm)
            figures = arm.paper if arm else {}
            ours += [_accuracy(arm), whole(arm.means.get("tokens") if arm else None)]
            papers += [f"{figures['acc']:.2f}" if "acc" in figures else MISSING, whole(figures.get("tokens"))]
        rows += [ours, papers] if any(arm.paper for arm in by_name.values()) else [ours]
        notes.append((labels[0], _score_notes([by_name[name] for name in columns if name in by_name])))
    paper = "Rows marked paper are the paper's own figures, from the SVD of its Eq. 5. They were not measured here."
    return Table(
        title="Accuracy with its 95% interval, and mean tokens per sample",
        header=header + ["Acc %", "Tok"] * len(columns),
        rows=rows,
        text_columns=tuple(range(len(header))),
        notes=[*[paper] * has_paper, *_settings(findings), *tables.grouped_notes(notes)],
        label="main",
        links=links,
        groups=[("", len(header)), *((name, 2) for name in columns)],
    )


def _settings(findings: Findings) -> Iterator[str]:
    for study in findings.studies:
        manifest = study.manifest
        parts = [*findings.study_label(study).values()]
        parts += [
            "; ".join(f"{mode.capitalize()}: {short_name(name)}" for mode, name in sorted(manifest.models.items()))
        ]
        if main := [arm.arguments for arm in findings.arms if arm.study is study and arm.cell.condition == R2T]:
            parts.append(f"R2T: {arguments_text(max(main, key=len))}")
        for mode, file in manifest.reused_rotations.items():
            parts.append(f"The {mode.capitalize()} rotation is reused from {short_name(file)}")
        yield ". ".join(parts) + "."


def _score_notes(arms: Sequence[Arm]) -> Iterator[str]:
    arms = [arm for arm in arms if arm.task]
    for arm in arms:
        yield f"{counted(arm.counts['problems'], 'problem')} x {counted(arm.counts['samples'], 'sample')}."
        if arm.counts["merged"]:
            yield MERGED.format(arm.counts["merged"])
        if not arm.metric.startswith("acc,"):
            yield f"The metric is {arm.metric}{'' if arm.is_fraction else ', not in per cent'}."
    if any(arm.counts[FAULTS] for arm in arms):
        yield f"Problems with environment faults: {', '.join(f'{arm.name} {arm.counts[FAULTS]}' for arm in arms)}."


def _contrast_table(findings: Findings, label: str) -> Table:
    rows, named = [], []
    for contrast in findings.families[label]:
        part = {"Group" if contrast.is_group else "Study": contrast.part} if contrast.part else {}
        row = (part if contrast.pooled else findings.labels(contrast.treated)) | {"Condition": contrast.treated.name}
        row |= {"Control": contrast.baseline.label} if label.endswith("controls") else {}
        named.append((", ".join(row.values()), contrast))
        row |= {"Problems": f"{contrast.effect.n:,}" if contrast.effect else MISSING} if contrast.pooled else {}
        if label.endswith(("headline", "groups")):
            before, after = contrast.means
            row["Acc %"] = f"{number(after.get('score'))} vs {number(before.get('score'))}"
            row["Tok"] = f"{whole(after.get('tokens'))} vs {whole(before.get('tokens'))}"
        rows.append(row | contrast.cells())
    table = Table.of(TITLES[label], rows, label, tables.grouped_notes((name, each.caveats()) for name, each in named))
    return replace(table, remarks=tables.grouped_notes((name, each.remarks()) for name, each in named))


def _cell_table(findings: Findings) -> Table:
    rows = [
        findings.labels(arm)
        | {"Condition": arm.name, "Score [95%]": with_interval(arm.estimate, arm.is_fraction) if arm.task else MISSING}
        | {"Tokens": whole(arm.means.get("tokens"))}
        | {title: number(arm.means.get(name)) for name, title in tables.SHARE_HEADER.items()}
        | {"Remark": NOT_BASE if arm.ran_as_reasoning else STATUS_TEXT.get(arm.status, "")}
        for arm in findings.arms
    ]
    note = (
        "Shares of the samples that reached their budget, wrote a trace, had it closed by think_budget, ended with no "
        "answer, and gave no box where the prompt asks for one."
    )
    column = list(rows[0]).index("Score [95%]")
    links = {(row, column): _page_of(arm) for row, arm in enumerate(findings.arms) if arm.task}
    return replace(Table.of("Every cell", rows, "cells", [note]), links=links)


def _phrase_table(findings: Findings) -> Table:
    rows = []
    for study, name in dict.fromkeys((arm.study, arm.name) for arm in findings.arms if "tokens" in arm.means):
        rates = records.phrase_rates([arm for arm in findings.arms if (arm.study, arm.name) == (study, name)])
        cells = {phrase: f"{rate or 0:.2f}" for phrase, rate in zip(["Wait", "Let me reconsider"], rates, strict=True)}
        rows.append(findings.study_label(study) | {"Condition": name} | cells)
    note = "In traces and answers, over all tasks. The count includes any Wait that the waits argument put there."
    return Table.of("Self-correcting phrases per thousand tokens", rows, "phrases", [note])


def _terminal_table(findings: Findings) -> str:
    """A row for every condition and every group of tasks, with a column for each task if there is room."""
    families = findings.families
    by_task = {
        ", ".join(labels): {name: arm.estimate.mean for name, arm in arms.items() if _is_accuracy(arm)}
        for labels, arms in _grid(findings).items()
    }
    pools = {each.treated.name: each for each in families["pooled"] + families["pooled-conditions"]}

    # A pool's own means, since it takes each sample once and leaves out the same rows on both sides.
    pooled = {each.baseline.name: each.means[0] for each in reversed(pools.values()) if each.effect}
    pooled |= {name: each.means[1] for name, each in pools.items() if each.effect}

    def row(name: str, means: dict[str, float], contrast: Contrast | None) -> dict[str, str]:
        cells = {"Condition": name, "Acc %": number(means.get("score"))}
        cells |= {task: number(scores.get(name)) for task, scores in by_task.items()}
        effect = contrast.cells() if contrast else {}
        cells["Tok"] = whole(means.get("tokens"))
        return cells | {column: effect.get(column, "") for column in ("Difference [95%]", "Verdict")}

    rows = []
    for name in dict.fromkeys(arm.name for arm in sorted(findings.arms, key=lambda arm: arm.cell.mode)):
        own = pd.DataFrame(arm.means for arm in findings.arms if arm.name == name and _is_accuracy(arm))
        rows.append(row(name, pooled.get(name) or own.mean().to_dict(), pools.get(name)))
    rows += [row(f"{each.part}: {each.treated.name}", each.means[1], each) for each in families["groups"]]
    title = "Mean accuracy, tokens per sample, and the pooled difference from the baseline"
    text = Table.of(title, rows).to_text()
    if len(by_task) > 1 and not families["groups"] and max(map(len, text.splitlines())) <= TERMINAL_WIDTH:
        return text
    return Table.of(title, [{name: row[name] for name in row if name not in by_task} for row in rows]).to_text()


def _measure_geometry(findings: Findings) -> Geometry:
    """Of each study's rotations, with the solver that R2T used."""
    arms = {(arm.study, arm.cell.mode): arm for arm in sorted(findings.arms, key=lambda arm: arm.cell.condition == R2T)}
    measured = []
    for (study, mode), arm in arms.items():
        if rotation := study.rotations.get(mode):
            used = {name: arm.arguments[name] for name in ("solver", "pairs") if name in arm.arguments}
            measured += [(arm, each) for each in describe(replace(rotation, **used))]
    return measured


def _is_withheld(arm: Arm) -> bool:
    """GPQA's authors ask that its questions are not republished, and responses quote them."""
    dataset = arm.task.config.get("dataset_path") if arm.task else ""
    return "gpqa" in f"{arm.cell.task} {arm.cell.lm_eval_task} {dataset}".lower()


def _flips(pair: Pair, size_limit: int) -> tuple[list[Json], list[Json]]:
    """The problems whose score changed: those that are quoted within the limit, and the rest.

    The largest changes come first, wins and losses in turn, so that the limit favours neither.
    """
    listings = [arm.listings.drop_duplicates("problem") for arm in pair.arms]
    before, after = (arm.problems["score"].to_numpy() for arm in pair.arms)
    gains = paired_differences(before, after) * (1 if pair.higher_is_better else -1)
    rows = sorted(gains.nonzero()[0], key=lambda row: -abs(gains[row]))
    turns = zip_longest([row for row in rows if gains[row] > 0], [row for row in rows if gains[row] < 0])
    rows, doc_ids = [row for turn in turns for row in turn if row is not None], listings[0]["doc_id"].tolist()
    flips = [{"doc_id": doc_ids[row], "scores": (before[row], after[row]), "won": gains[row] > 0} for row in rows]
    shown: list[Json] = []
    for row, flip in zip([] if _is_withheld(pair.treated) else rows[:MOST_FLIPS], flips, strict=False):
        sides = []
        for arm, listing, is_winner in zip(pair.arms, listings, [not flip["won"], flip["won"]], strict=True):
            # Of K samples, one that accounts for the change: a right one from the winner, a wrong one from the loser.
            samples = arm.task.quote(listing["offset"].iloc[row]) if arm.task else []
            sample = next((sample for sample in samples if sample["acc"] == is_winner), samples[0])
            sides.append(sample | {"score": listing["score"].iloc[row] if len(samples) == 1 else sample["acc"]})
        size_limit -= sum(len(html.escape(side[name]).encode(errors="replace")) for side in sides for name in TEXTS)
        if size_limit < 0:
            break
        shown.append(flip | {"sides": sides})
    return shown, flips[len(shown) :]


def _page_of(arm: Arm) -> str:
    """The path of the page of an arm's samples. One that is the same as its baseline shares that one's."""
    words = [arm.study.label, arm.cell.task, arm.cell.mode, BASELINE if arm.status == "same" else arm.cell.condition]
    readable = "-".join(re.sub(r"[^\w.]+", "_", word, flags=re.ASCII).strip("._")[-40:] for word in words)
    return files.SAMPLES_PAGE.format(f"{readable}-{digest(words)[:6]}")


def _samples_page(arm: Arm, findings: Findings, output: Path) -> bytes:
    assert arm.task is not None
    samples = arm.samples[["doc_id", "score", "tokens", "truncated", "forced", "title", *TEXTS]]
    if arm.counts["samples"] > 1:  # A stock task grades a problem's samples together.
        samples = samples.assign(score=arm.samples["acc"])
    if _is_withheld(arm):  # A choice's letter gives nothing away.
        letters = {
            name: samples[name].where(samples[name].str.fullmatch(r"\(?[A-Z]\)?"), "") for name in ("gold", "extracted")
        }
        samples = samples.assign(title="", prompt="", answer="", trace="", **letters)
    scores = arm.task.values[arm.metric]
    problems = groupby(samples.itertuples(), key=lambda sample: sample.doc_id)
    page = TEMPLATES.get_template("samples.html.j2").render(
        title=", ".join([*findings.labels(arm).values(), arm.name]),
        arm=arm,
        problems=((doc_id, scores[doc_id], list(rows)) for doc_id, rows in problems),
        samples_file=os.path.relpath(arm.task.path, (output / _page_of(arm)).parent.resolve()),
    )
    return page.encode(errors="replace")


TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.globals.update(legend=LEGEND, files=files, is_withheld=_is_withheld)
TEMPLATES.filters["score"] = lru_cache(lambda value, is_fraction: number(value, is_fraction) + "%" * is_fraction)
