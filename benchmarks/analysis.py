"""Time `r2t compare` and the report in new interpreters, or simulate the statistics' error rates and power."""

import argparse
import itertools
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import simulated_scores, simulated_studies
from benchmarks.simulated_studies import RECIPES, SIZES, paper_figures
from benchmarks.synthetic_runs import sample_lines, write_cell, write_manifest, write_run
from r2t_lmeval.analysis.manifest import BASELINE, R2T
from r2t_lmeval.files import MEGABYTE
from r2t_lmeval.method.rotation import Origin, Provenance, Rotation, Source
from r2t_lmeval.method.spec import MODES

PROBLEMS, SAMPLES, TRIALS, STUDY_TRIALS, ROUNDS = 1140, 8, 20_000, 2000, 2
CONDITIONS = [BASELINE, R2T, "solver=svd", "mean", "random", "empty"]
CHARACTERS_PER_TOKEN = 4
THOUGHT = 'So if "x" < 3 then \\frac{x}{2} ≤ 1.5, and the function should return early.\n'
CODE = "```python\ndef task_func(x):\n    return [v for v in x if v < 3]\n```\n"
ANSWER = CODE * 24  # About 400 tokens.
COMPARE = "from r2t_lmeval.analysis.compare import compare_runs; compare_runs(*paths).to_text()"
REPORT = "from r2t_lmeval.analysis.report import report_folders; report_folders(paths[1:], paths[0])"
PROGRAM = """
import pathlib, resource, sys
paths = list(map(pathlib.Path, sys.argv[1:]))
{}
usage = resource.getrusage(resource.RUSAGE_SELF)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
"""


def write_study(folder: Path, recipe: str) -> None:
    """A finished study of a recipe's size, whose responses have the lengths and accuracies that the paper gives."""
    rng, figures = np.random.default_rng(0), paper_figures(recipe)
    cells = []
    for task, size in SIZES.items():
        # A problem of about 700 characters, and for BigCodeBench 3,000 of tests.
        texts = {"preamble": f"{task}. {THOUGHT * 9}", "tests": CODE * 45 if "code" in task else ""}
        for mode, condition in itertools.product(MODES, CONDITIONS):
            paper = figures[task][mode if condition == BASELINE else f"{mode}_r2t"]
            text = THOUGHT * (int(paper["tokens"]) * CHARACTERS_PER_TOKEN // len(THOUGHT))
            response = (
                {"trace": text[len(ANSWER) :], "answer": ANSWER}
                if mode == "reasoning"
                else {"trace": "", "answer": text}
            )
            lines = sample_lines(rng.random(size) < paper["acc"] / 100, **texts, **response)
            cells.append(write_cell(folder, task, mode, condition, lines))
    origins = [Origin(task, f"{task} {row}") for task in SIZES for row in range(20)]
    sources = [Source(task.removeprefix("r2t_"), task, 30, 20) for task in SIZES]
    for mode in MODES:
        inputs, thinking = rng.normal(size=(2, 1, 4096)) + rng.normal(0, 0.3, (2, len(origins), 4096)) + 1
        provenance = Provenance(recipe, {}, recipe, mode, "<think>", "</think>", "", sources, origins)
        Rotation.fit(inputs, thinking, provenance=provenance).save(folder / f"{mode}.safetensors")
    paper_by_label = {task.removeprefix("r2t_"): figures[task] for task in SIZES}
    write_manifest(folder, cells, paper=paper_by_label, rotations={mode: f"{mode}.safetensors" for mode in MODES})


def measure(label: str, statement: str, *paths: Path) -> None:
    rounds = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        output = subprocess.check_output([sys.executable, "-c", PROGRAM.format(statement), *paths], text=True)
        rounds.append((time.perf_counter() - start, *map(float, output.split())))
    seconds, cpu_seconds, memory = min(rounds)
    size = sum(file.stat().st_size for path in paths for file in path.rglob("*.jsonl")) / MEGABYTE
    print(f"{label}: {size:.0f} MB read in {seconds:.1f} s ({cpu_seconds:.1f} s of CPU), {memory:.0f} MB of memory")


def time_commands() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, rng = Path(name), np.random.default_rng(0)
        for problems in (30, PROBLEMS):
            for condition in (BASELINE, R2T):
                lines = sample_lines(rng.random((problems, SAMPLES)) < 0.5, trace=THOUGHT * 300, answer=ANSWER)
                write_run(folder / "runs" / condition, {"r2t_bigcodebench": lines})
            measure(f"compare, {problems} x {SAMPLES}", COMPARE, *(folder / "runs").iterdir())
        shutil.rmtree(folder / "runs")
        for recipe in RECIPES:
            write_study(folder / recipe, recipe)
        measure("report, four studies", REPORT, folder / "report", *(folder / recipe for recipe in RECIPES))
        sizes = {file.name: file.stat().st_size / MEGABYTE for file in (folder / "report").rglob("*.html")}
        print(f"report.html: {sizes['report.html']:.0f} MB; all {len(sizes)} pages: {sum(sizes.values()):.0f} MB")


def measure_error_rates() -> None:
    print(f"Samples | Difficulty | {' | '.join(simulated_scores.EFFECTS)} | False better")
    for samples, difficulty in itertools.product((SAMPLES, 1), simulated_scores.DIFFICULTIES):
        runs = [simulated_scores.simulate(difficulty, effect, samples, TRIALS) for effect in simulated_scores.EFFECTS]
        cells = [f"{100 * each.coverage:.1f}" for each in runs]
        print(f"{samples} | {difficulty} | {' | '.join(cells)} | {100 * runs[0].better:.1f}")


def measure_power() -> None:
    print("Studies | Pooled: Base, Reasoning, either | Rows: mean, best, any | False better: Base, Reasoning, either")
    for recipes in [*([recipe] for recipe in RECIPES), RECIPES]:
        real = simulated_studies.simulate(recipes, STUDY_TRIALS // 2)
        null = simulated_studies.simulate(recipes, 5 * STUDY_TRIALS, effect=False)
        rows = real.rows.mean(axis=0)
        groups = [
            [*real.pooled.mean(axis=0), real.pooled.any(axis=1).mean()],
            [rows.mean(), rows.max(), real.rows.any(axis=1).mean()],
            [*null.pooled.mean(axis=0), null.pooled.any(axis=1).mean()],
        ]
        print(" | ".join([", ".join(recipes), *(", ".join(f"{100 * rate:.1f}" for rate in each) for each in groups)]))


if __name__ == "__main__":
    commands = {"speed": time_commands, "error-rates": measure_error_rates, "power": measure_power}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="?", choices=commands, default="speed")
    commands[parser.parse_args().what]()
