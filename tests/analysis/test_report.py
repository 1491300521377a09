import csv
import json
import re
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser
from statistics import multimode
from urllib.parse import unquote

import numpy as np
import pytest
import yaml
from compared_runs import edit_results, r2t
from scipy import stats

from benchmarks.simulated_studies import RECIPES
from benchmarks.synthetic_runs import planned_cell, sample_lines, write_cell, write_manifest, write_run
from r2t_lmeval.analysis import figures, report
from r2t_lmeval.analysis.compare import compare_runs
from r2t_lmeval.analysis.report import report_folders, write_report
from r2t_lmeval.analysis.tables import Table
from r2t_lmeval.cli import main
from r2t_lmeval.engines.settings import CURVE_BUDGETS
from r2t_lmeval.errors import R2TError
from r2t_lmeval.files import shipped_folder
from r2t_lmeval.method.probe import ProbeResult
from r2t_lmeval.method.rotation import Origin, Provenance, Rotation, Source

MARKUP = '</pre><script>alert(1)</script><img src="x"> {{ 7 * 7 }} &amp;'
LABEL = "=SUM(A1) <i>50%</i> $a_b & \\input{x}\x1b[2J"
# Problems right, of 20.
RIGHT = {
    ("base", "baseline"): 4,
    ("base", "R2T"): 14,
    ("base", "solver=svd"): 6,
    ("base", "random"): 5,
    ("reasoning", "baseline"): 16,
    ("reasoning", "R2T"): 15,
}
INPUTS, THINKING = np.random.default_rng(0).normal(1, 1, (2, 12, 6))


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.tables, self.rows = [], "", {}, []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.append((tag, attributes))
        if tag == "figure":
            self.rows = self.tables[attributes.get("id", "").removeprefix("table-")] = []
        elif tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.start = len(self.text)

    def handle_endtag(self, tag):
        if tag in ("td", "th"):
            self.rows[-1].append(self.text[self.start :])

    def handle_data(self, data):
        self.text += data

    @property
    def links(self):
        return [unquote(each["href"]) for tag, each in self.tags if tag == "a" and not each["href"].startswith("#")]


def first_right(count, **texts):
    return sample_lines(np.repeat(np.arange(20)[:, None] < count, 2, axis=1), **texts)


def cells_of(folder, task="r2t_aime25", **texts):
    return [write_cell(folder, task, *condition, first_right(count, **texts)) for condition, count in RIGHT.items()]


def build(folder, cells, **fields):
    write_manifest(folder, cells, **fields)
    return write_report(folder)


def csv_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def no_figures(monkeypatch):
    """They take most of a small report's time."""
    monkeypatch.setattr(figures, "draw_figures", lambda *_: {})


@pytest.fixture(scope="module")
def joint(tmp_path_factory):
    """The report on two studies, one of them with everything that a study can have."""
    root = tmp_path_factory.mktemp("joint")
    first, second = root / "first", root / "second"
    cells = cells_of(first) + cells_of(first, "r2t_mathvision", preamble="Look. ")
    origins = [Origin("aime25", str(row)) for row in range(12)]
    provenance = Provenance(
        "m", {}, "m", "base", "<think>", "</think>", "", [Source("aime25", "aime25", 12, 12)], origins
    )
    Rotation.fit(INPUTS, THINKING, provenance=provenance).save(first / "base.safetensors")
    paper = {"aime25": {"base_r2t": {"acc": 46.67, "tokens": 8299}}}
    write_manifest(first, cells, rotations={"base": "base.safetensors"}, paper=paper)
    hostile = [cell.model_copy(update={"task": LABEL, "command": MARKUP}) for cell in cells_of(second, answer=MARKUP)]
    probes = {"base": {"R2T": ProbeResult(False, False, None, None, None, [MARKUP])}}
    write_manifest(second, hostile, note=f"{MARKUP}\ud800\n\\end{{document}}", probes=probes)
    text = report_folders([first, second], root / "out")
    return root / "out", text


def test_the_terminal_gets_the_conclusion_and_one_table(tmp_path, no_figures):
    text = build(tmp_path, cells_of(tmp_path), note="A toy model.")
    assert re.search(r"(?s)A toy model.*In Base mode, R2T helped.*In Reasoning mode, R2T made no.*\nCondition ", text)
    rows = re.findall(r"\n((?:Base|Reasoning)\S*) +(\d+\.\d) +2", text)
    names = ["Base", "Base+R2T", "Base+solver=svd", "Base+random", "Reasoning", "Reasoning+R2T"]
    assert rows == [(name, f"{5 * right:.1f}") for name, right in zip(names, RIGHT.values(), strict=True)]
    assert re.search(r"Base\+R2T +70.0 +2 +\+50.0 \[.*\] +better\n", text)
    assert text.count("\n---") == 1
    *body, last = text.splitlines()
    assert max(map(len, body)) <= 110
    assert last.endswith(str(tmp_path / "report.html"))


def test_studies_join_into_table_1_with_the_papers_figures_beside_ours(joint):
    groups, header, ours, paper, *_ = Page(joint[0] / "report.html").tables["main"]
    assert groups == ["", "Base", "Base+R2T", "Reasoning", "Reasoning+R2T"]
    assert header == ["Task", "Study", "Source", *["Acc %", "Tok"] * 4]
    scores = [re.sub(r" \[\S+, \S+\]$", "", cell) for cell in ours]
    assert scores == ["aime25", "first", "here", "20.0", "2", "70.0", "2", "80.0", "2", "75.0", "2"] != ours
    assert paper == ["", "", "paper", "-", "-", "46.67", "8299", "-", "-", "-", "-"]
    rows = csv_rows(joint[0] / "table.csv")
    assert {row["model"] for row in rows} == {"org/first", "org/second"}
    assert [float(rows[1][key]) for key in ("score", "paper_score", "traced")] == pytest.approx([0.7, 0.4667, 1])
    pooled = csv_rows(joint[0] / "pooled.csv")[0]
    assert [pooled[key] for key in ("mode", "treated", "rows", "problems", "delta")] == [
        "base",
        "R2T",
        "3",
        "40",
        "0.5",
    ]


def test_figures_are_written_and_figure_1s_numbers_reach_every_output(joint):
    for name in ("differences", "budget", "figure1-geometry", "figure3-mathvision"):
        assert (joint[0] / "figures" / f"{name}.pdf").read_bytes().startswith(b"%PDF")
        assert "<svg" in (joint[0] / "figures" / f"{name}.svg").read_text()
    assert re.findall(r">(\d\d\.\d)</text>", (joint[0] / "figures/figure3-mathvision.svg").read_text()) == [
        f"{5 * right:.1f}" for right in (4, 14, 16, 15)
    ]
    first, second = INPUTS.mean(axis=0), THINKING.mean(axis=0)
    isa = first @ second / np.linalg.norm(first) / np.linalg.norm(second)
    for name in ("table.csv", "figures/figure1-geometry.csv"):
        assert float(csv_rows(joint[0] / name)[0]["isa"]) == pytest.approx(isa)
    drawn = re.findall(r">([^<>]+)</text>", (joint[0] / "figures/figure1-geometry.svg").read_text())
    assert {f"{isa:.2f}", "org/first, Base", "aime25"} <= set(drawn)
    assert ">Control</text>" in (joint[0] / "figures/differences.svg").read_text()
    assert rf"{isa:.3f} \\" in (joint[0] / "table.tex").read_text()
    assert Page(joint[0] / "report.html").tables["geometry"][1][-1] == f"{isa:.3f}"


def test_every_cell_leads_to_all_its_samples(joint):
    links = Page(joint[0] / "report.html").links
    assert all((joint[0] / link).is_file() for link in links)
    assert len({link for link in links if link.startswith("samples/")}) == 3 * len(RIGHT)
    page = Page(joint[0] / links[0])
    assert len(re.findall(r"wrong\s+extracted: \d+", page.text)) == 2 * (20 - 4)
    assert re.search(r"19 0.0%, key 133:\s+✗134\s+✗134", page.text)
    assert all((joint[0] / "samples" / link).is_file() for link in page.links)


def test_text_stays_text_in_every_output(joint):
    folder, text = joint
    pages = [Page(path) for path in folder.rglob("*.html")]
    assert sum(MARKUP + " It is 28." in page.text for page in pages) > 1
    assert not {"script", "img", "i", "link"} & {tag for page in pages for tag, _ in page.tags}
    assert "\x1b" not in text
    last = csv_rows(folder / "table.csv")[-1]
    assert (last["task"][:5], last["delta"]) == ("'=SUM", "-0.05")
    latex = "\n".join(line for line in (folder / "table.tex").read_text().splitlines() if not line.startswith("%"))
    assert r"50\%\textless{}/i\textgreater{} \$a\_b \& \textbackslash{}input\{x\}" in latex
    assert "$-$5.0" in latex
    assert r"\end{document}" not in latex


def test_every_table_has_a_label_of_its_own_and_fits_a_page(joint):
    latex = (joint[0] / "table.tex").read_text() + Table("Long", ["a"], [["b"]] * 90, label="long").to_latex()
    labels = re.findall(r"\\label\{tab:r2t-(.+)\}", latex)
    assert len(set(labels)) == latex.count(r"\begin{table*}")
    assert {"main", "pooled", "long-3"} <= set(labels)


def test_each_table_has_a_file_that_names_the_model_and_no_folder(tmp_path, no_figures):
    reused = {"base": str(tmp_path / "fitted.safetensors")}
    models = dict.fromkeys(["base", "reasoning"], str(tmp_path / "Tiny-3B"))
    build(tmp_path, cells_of(tmp_path), models=models, reused_rotations=reused)
    together = (tmp_path / "table.tex").read_text()
    files = {path.name: path.read_text() for path in (tmp_path / "tables").iterdir()}
    assert sorted(files) == sorted(f"r2t-{label}.tex" for label in re.findall(r"\\label\{tab:r2t-(.+)\}", together))
    assert all(text.count(r"\caption") == 1 and "(Tiny-3B)" in text for text in files.values())
    assert "fitted.safetensors" in together
    assert not re.search(r"\?|/\w+/", together)
    assert r"\multicolumn{2}{c}{Base+R2T}" in files["r2t-main.tex"]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("packages", ["booktabs", "booktabs,graphicx"])
def test_the_tex_compiles(joint, tmp_path, packages):
    tables = sorted((joint[0] / "tables").iterdir())
    (tmp_path / "table.tex").write_text("\\clearpage\n".join(path.read_text() for path in tables))
    document = rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}\input{{table}}\end{{document}}"
    (tmp_path / "paper.tex").write_text(document)
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:]
    assert "Float too large" not in done.stdout


def test_the_csv_agrees_with_compare_and_controls_do_not_weaken_the_main_verdicts(tmp_path, no_figures):
    cells = cells_of(tmp_path)
    build(tmp_path, cells)
    row = csv_rows(tmp_path / "table.csv")[1]
    alone = json.loads(compare_runs(*(tmp_path / cell.folder for cell in cells[:2])).to_json())["tasks"]["r2t_aime25"]
    assert (row["condition"], row["solver"], row["verdict"]) == ("Base+R2T", "nearest", "better")
    assert [float(row[key]) for key in ("score", "delta_low", "p")] == [alone[key] for key in ("treated", "low", "p")]
    assert float(row["p_holm"]) == pytest.approx(2 * stats.binomtest(10, 10).pvalue)


def test_cells_that_were_not_run_have_rows_that_say_why(tmp_path):
    statuses = {"R2T": "derailed", "empty": "same", "soft": "pending"}
    cells = [cells_of(tmp_path)[0], cells_of(tmp_path)[3]]
    cells += [planned_cell("r2t_aime25", "base", *each) for each in statuses.items()]
    probed = ProbeResult(True, False, surprise=7.2, norm=120, token_norm=None, first_words=[", , ,"], kl=7.1, sink=0.97)
    probes = {"base": {"R2T": probed, "random": replace(probed, derailed=False, disturbed=True)}}
    text = build(tmp_path, cells, probes=probes, reused_rotations={"base": "hf://a/b/c"})
    assert re.search(r"\nBase +20.0 .*\n(.*\n)*Base\+R2T +- +- +- +left out: derailed\n", text)
    page = Page(tmp_path / "report.html")
    assert [row[-1] for row in page.tables["conditions"][2:]] == ["same as baseline", "not finished"]
    assert "controls" not in page.tables
    assert page.tables["probe"][2] == ["Base+R2T", "derailed", "no", "7.10", "0.97", "7.2", "120.0", "-", ", , ,"]
    assert page.tables["probe"][1][:2] == ["Base+random", "disturbed"]
    assert page.tables["main"][2][3] == "left out: derailed"
    assert "reused from hf://a/b/c" in page.text
    rows = csv_rows(tmp_path / "table.csv")
    assert [(row["status"], row["score"]) for row in rows[2:]] == [("derailed", ""), ("same", "0.2"), ("pending", "")]
    assert all((tmp_path / link).is_file() for link in page.links)


@pytest.mark.parametrize("finished", [0, 1])
def test_a_study_that_has_barely_begun_has_a_report(tmp_path, finished):
    cells = [planned_cell("r2t_aime25", *condition) for condition in RIGHT]
    cells[:finished] = cells_of(tmp_path)[:finished]
    assert f"{6 - finished} of 6 cells are not finished" in build(tmp_path, cells)
    assert ("20.0 [" in Page(tmp_path / "report.html").text) == bool(finished)


def test_a_baseline_that_thought_is_not_reported_as_base(tmp_path, no_figures):
    cells, thought = cells_of(tmp_path)[:2], {"mode": "reasoning", "mode_asked": "base"}
    for cell, right in zip(cells, (4, 14), strict=True):
        write_run(tmp_path / cell.folder, {"r2t_aime25": first_right(right)}, **thought, **cell.arguments)
    text = build(tmp_path, cells)
    assert "no pooled verdict on R2T (ran as Reasoning)" in text
    assert Page(tmp_path / "report.html").tables["main"][2][1] == "ran as Reasoning"


@pytest.mark.parametrize("other", [0, 2, 3, 5])
def test_a_cell_that_is_not_what_the_manifest_says_is_refused(tmp_path, other):
    cells = cells_of(tmp_path)
    claimed, actual = (cells[5], cells[1]) if other == 5 else (cells[1], cells[other])
    with pytest.raises(R2TError, match="should hold r2t_aime25"):
        build(tmp_path, [cells[0], claimed.model_copy(update={"folder": actual.folder})])
    assert not (tmp_path / "report.html").exists()


def test_a_rotation_that_the_cells_did_not_use_is_refused(tmp_path):
    Rotation.fit(INPUTS, THINKING).save(tmp_path / "base.safetensors")
    cell = write_cell(tmp_path, "t", "base", "R2T", first_right(3), rotation_digest="another")
    with pytest.raises(R2TError, match="not the one that its cells used"):
        build(tmp_path, [cell], rotations={"base": "base.safetensors"})


def test_studies_of_one_name_are_told_apart_and_the_output_must_be_a_folder(tmp_path, no_figures):
    folders = [tmp_path / "a", tmp_path / "b"]
    for folder in folders:
        write_manifest(folder, cells_of(folder)[:2], name="demo")
    assert "studies: a and b" in report_folders(folders, tmp_path / "out")
    with pytest.raises(R2TError, match="is a file"):
        report_folders(folders, tmp_path / "out" / "table.csv")


def test_a_flip_shows_samples_that_account_for_it(tmp_path, no_figures):
    def cell(condition, marks):
        (line,) = sample_lines([marks])
        line["resps"] = [[f"answer-{condition}-{index}" for index in range(3)]]
        return write_cell(tmp_path, "r2t_aime25", "base", condition, [line])

    build(tmp_path, [cell("baseline", [1, 0, 0]), cell("R2T", [0, 1, 1])])
    assert re.findall(r"answer-\w+-\d", Page(tmp_path / "report.html").text) == ["answer-baseline-1", "answer-R2T-1"]


def test_a_stock_tasks_samples_show_what_its_filter_extracted(tmp_path):
    (line,) = sample_lines([[0]])
    line |= {"filtered_resps": ["41"], "generations": [{"trace": "", "tokens": 5, "finish_reason": "length"}]}
    build(tmp_path, [write_cell(tmp_path, "gsm8k", "base", "baseline", [line])])
    assert re.search(r"wrong\s+extracted: 41\s+5 tokens, cut off", Page(next(tmp_path.glob("samples/*"))).text)


def test_gpqa_is_withheld(tmp_path, no_figures):
    def secret(count):
        for line in first_right(count, answer="SECRET", trace="SECRET", preamble="SECRET"):
            line["target"] = line["generations"][0]["extracted"] = "SECRET"
            yield line

    study = tmp_path / "study"
    write_manifest(study, [write_cell(study, "r2t_gpqa_diamond", *key, secret(right)) for key, right in RIGHT.items()])
    text = report_folders([study], tmp_path / "out")
    assert "SECRET" not in text + "".join(path.read_text() for path in (tmp_path / "out").rglob("*.*"))
    assert all("withheld" in Page(path).text for path in (tmp_path / "out").rglob("*.html"))


def test_long_responses_keep_their_ends_and_the_page_its_size(tmp_path, monkeypatch, no_figures):
    monkeypatch.setattr(report, "RESPONSES_LIMIT", 300_000)
    build(tmp_path, cells_of(tmp_path, answer="START" + "<" * 20_000))
    text = Page(tmp_path / "report.html").text
    assert re.search(r"START<+\s+\[\.\.\. [\d,]+ characters left out \.\.\.\]\s+<+ It is 28\.", text)
    assert "13 (0.0% → 100.0%)" in text
    assert (tmp_path / "report.html").stat().st_size < 330_000


def test_environment_faults_and_merged_problems_are_shown_beside_the_scores(tmp_path, no_figures):
    def cell(condition, faults):
        lines = [
            line | {"environment_faults": int(line["doc_id"] < faults), "metrics": ["acc", "environment_faults"]}
            for line in first_right(10)
        ]
        return write_cell(tmp_path, "r2t_bigcodebench", "base", condition, [*lines, lines[-1] | {"doc_id": 20}])

    build(tmp_path, [cell("baseline", 3), cell("R2T", 2)])
    text = Page(tmp_path / "report.html").text
    assert "environment faults: Base 3, Base+R2T 2" in text
    assert "20 problems x 2 samples" in text
    assert "1 were merged" in text


def test_a_cap_on_the_rows_that_was_not_reached_is_reported_as_the_rows_used(tmp_path, no_figures):
    baseline, rotated = cells_of(tmp_path)[:2]
    outcomes = {"r2t_aime25": {"tokens": 2, "truncated": 0, "traced": 1, "rows_used": 60}}
    edit_results(next((tmp_path / rotated.folder).rglob("results_*")), r2t(max_pairs=1000, tasks=outcomes))
    text = build(tmp_path, [baseline, rotated.model_copy(update={"arguments": {"max_pairs": 1000}})])
    assert "R2T (rows_used=60) helped" in text
    assert "1000" not in (tmp_path / "table.tex").read_text()
    assert csv_rows(tmp_path / "table.csv")[1]["rows_used"] == "60"


def test_the_headline_sets_base_with_r2t_against_reasoning(tmp_path, no_figures):
    def cell(mode, condition, right, tokens):
        lines = list(first_right(right, trace="four" * tokens))
        for line in lines:
            line["generations"] = [each | {"trace": "Hm." * (mode != "base")} for each in line["generations"]]
            line["arguments"]["gen_args_0"]["arg_0"] += mode
        return write_cell(tmp_path, "t", mode, condition, lines, weights=mode)

    cells = [cell("base", "baseline", 4, 90), cell("base", "R2T", 16, 100), cell("reasoning", "baseline", 6, 900)]
    text = " ".join(build(tmp_path, cells).split())
    assert "Base+R2T beat Reasoning (+50.0 points), with 100 tokens per sample against 900." in text
    assert "stopped thinking" not in Page(tmp_path / "report.html").text
    assert Page(tmp_path / "report.html").tables["headline"][1][:4] == ["t", "Base+R2T", "80.0 vs 30.0", "100 vs 900"]


def test_self_correcting_phrases_are_counted_per_thousand_tokens(tmp_path, no_figures):
    trace = "Wait, no. Waiting. Wait! Let me reconsider.".ljust(2000)
    lines = first_right(4, trace=trace, answer="But let me reconsider. Wait.")
    build(tmp_path, [cells_of(tmp_path)[0], write_cell(tmp_path, "r2t_aime25", "base", "R2T", lines)])
    assert Page(tmp_path / "report.html").tables["phrases"][1:] == [
        ["Base", "0.00", "0.00"],
        ["Base+R2T", "6.00", "4.00"],
    ]


def random_lines(rng, *, exact):
    """Problems with five samples each, of which answer 0 is right."""
    for line in sample_lines(np.zeros((15, 5))):
        for generation in line["generations"]:
            vote, tokens = rng.choice([0, 0, 1, 2, None]), int(rng.integers(1, 100))
            right_when_cut = [budget for budget in CURVE_BUDGETS if budget < tokens and rng.random() < 0.2]
            generation.update(acc=int(vote == 0), vote=vote, tokens=tokens, right_when_cut=right_when_cut)
            if not exact:
                del generation["right_when_cut"]
        yield line | {"acc": np.mean([generation["acc"] for generation in line["generations"]])}


@pytest.mark.parametrize("exact", [True, False])
def test_the_budget_curve_and_the_votes_are_those_of_the_samples(tmp_path, exact):
    lines = list(random_lines(np.random.default_rng(exact), exact=exact))
    build(tmp_path, [write_cell(tmp_path, "t", "base", "baseline", lines)])
    samples = [generation for line in lines for generation in line["generations"]]
    rows = csv_rows(tmp_path / "figures/budget.csv")
    curve = [row for row in rows if (row["task"], row["mode"], row["condition"]) == ("t", "base", "baseline")]
    longest = max(each["tokens"] for each in samples)
    assert [int(row["budget"]) for row in curve] == [budget for budget in CURVE_BUDGETS if budget <= 32768]
    for row in curve:
        budget = int(row["budget"])
        right = [
            each["acc"] if each["tokens"] <= budget else budget in each.get("right_when_cut", []) for each in samples
        ]
        assert (float(row["score"]), row["exact"]) == (pytest.approx(np.mean(right)), str(exact or budget >= longest))
    assert ("Lower bound" in (tmp_path / "figures/budget.svg").read_text()) != exact

    def majority(voters):
        leading = multimode(each["vote"] for each in voters if each["vote"] is not None)
        return (0 in leading) / max(len(leading), 1)

    votes = {row["condition"]: (float(row["budget"]), float(row["score"])) for row in rows if row not in curve}
    assert list(votes) == ["baseline maj@2", "baseline maj@4", "baseline maj@5"]
    for k, point in zip((2, 4, 5), votes.values(), strict=True):
        polls = [line["generations"][start : start + k] for line in lines for start in range(0, 6 - k, k)]
        assert point == pytest.approx(
            (k * np.mean([each["tokens"] for each in samples]), np.mean(list(map(majority, polls))))
        )


def test_plain_outputs_are_reported_with_a_row_for_each_group(tmp_path, capsys, no_figures):
    def run(name, small, large, **method):
        tasks = {"small": sample_lines(np.arange(10)[:, None] < small), "large": first_right(large, preamble="Large. ")}
        groups = {"all": ["inner", "large"], "inner": ["small"], "small": []}
        return edit_results(
            write_run(tmp_path / name, tasks, **method), lambda each: each.update(group_subtasks=groups)
        )

    run("plain", 2, 4)
    run("primed", 10, 14, primer="rotated", drop_outliers=8)
    run("noise", 2, 4, primer="random")
    run("forced", 2, 5, think_budget=64)
    folders = [str(tmp_path / name) for name in ("plain", "primed", "noise", "forced", "plain")]
    assert main(["report", *folders, "--output", str(tmp_path / "out")]) == 0
    text = capsys.readouterr().out
    assert "In Base mode, R2T (drop_outliers=8) helped: +65.0 points" in text
    assert re.search(r"all: Base\+forced +23.3 ", text)
    tables = Page(tmp_path / "out/report.html").tables
    assert [row[:4] for row in tables["groups"] if "R2T" in row[1]] == [
        ["all", "Base+R2T (drop_outliers=8)", "30", "80.0 vs 20.0"],
        ["inner", "Base+R2T (drop_outliers=8)", "10", "100.0 vs 20.0"],
    ]
    assert tables["pooled-controls"][1][1] == "random"
    assert len(csv_rows(tmp_path / "out/table.csv")) == 8


def test_plain_outputs_in_both_modes_make_table_1(tmp_path, no_figures):
    folders = [tmp_path / cell.folder for cell in cells_of(tmp_path) if cell.condition in ("baseline", "R2T")]
    report_folders(folders, tmp_path / "out")
    assert Page(tmp_path / "out/report.html").tables["main"][0][1:] == [
        "Base",
        "Base+R2T",
        "Reasoning",
        "Reasoning+R2T",
    ]
    assert "(modes differ)" in report_folders([folders[0], folders[3]], tmp_path / "out")
    assert "Base+baseline (primer=rotated)" in report_folders([folders[1], folders[0]], tmp_path / "out")
    assert "Base+R2T " in report_folders(folders[1:2], tmp_path / "out")
    assert "R2T was not run" in report_folders(folders[:1], tmp_path / "out")
    with pytest.raises(R2TError, match="no run finished there"):
        report_folders([tmp_path / "out"], tmp_path / "other")


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_papers_recipes_say_whose_the_budget_is(recipe):
    assert "32,768 here is ours" in yaml.safe_load((shipped_folder("rotations") / f"{recipe}.yaml").read_text())["note"]
