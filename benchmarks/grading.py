"""Agreement with the labels, and answers graded per second of processor time, on the real responses in a folder.

    python -m benchmarks.grading FOLDER

FOLDER holds JSON Lines files with `response` and `answer`, and optionally `options`, a `task` and a verdict (`correct`,
`publisher_correct` or `official_correct`, which a `model_labelled_override` corrects).
As in a run, a response loses its trace, and then goes to its task's grader.
The time includes the child process that does the algebra, but not its start.
"""

import argparse
import json
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import psutil

from r2t_lmeval.harness.answers import final_answer
from r2t_lmeval.scoring.benchmarks import get_benchmark
from r2t_lmeval.scoring.grading import Grader

LOOP_CHARACTERS = 1_000_000
LOOPS = [
    "9",
    "{",
    "\\boxed{",
    "\\boxed{1} or ",
    "answer is ",
    "<answer>",
    "1,000",
    "(A) ",
    " ",
    "**1** in ",
    "\\boxed ",
]

Row = dict[str, Any]


def cpu_seconds() -> float:
    children = [child.cpu_times() for child in psutil.Process().children()]
    return time.process_time() + sum(times.user + times.system for times in children)


@cache
def grader_of(task: str) -> Grader:
    grader = Grader() if task == "r2t_custom" else get_benchmark(task.removeprefix("r2t_")).grade
    assert grader
    return grader


def verdict_on(row: Row) -> bool:
    problem = {"answer": str(row["answer"]), "options": row.get("options", [])}
    return grader_of(row.get("task", "r2t_custom"))(problem, final_answer(row["response"]))


def timed(rows: list[Row]) -> tuple[list[bool], float]:
    """Return the verdicts and the time."""
    started = cpu_seconds()
    verdicts = [verdict_on(row) for row in rows]
    return verdicts, cpu_seconds() - started


def label(row: Row) -> bool | None:
    if override := row.get("model_labelled_override"):
        return None if override == "ambiguous" else override == "correct"
    return next((row[name] for name in ("correct", "publisher_correct", "official_correct") if name in row), None)


def files_with_golds(folder: Path) -> Iterator[tuple[str, list[Row]]]:
    for path in sorted(folder.glob("*.jsonl")):
        rows = [json.loads(line) for line in path.read_bytes().splitlines()]
        if "answer" in rows[0]:
            yield path.name, rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    timed([{"answer": "2x", "response": "\\boxed{x+x}"}])  # Starts the child.
    answers, seconds = 0, 0.0
    for name, rows in files_with_golds(folder):
        verdicts, spent = timed(rows)
        agreed = [label(row) == verdict for row, verdict in zip(rows, verdicts, strict=True) if label(row) is not None]
        print(f"{name}: {sum(agreed)} of {len(agreed)} agree, {len(rows) / spent:,.0f} answers per second")
        answers, seconds = answers + len(rows), seconds + spent
    print(f"All: {answers} answers, {answers / seconds:,.0f} per second")
    looping = [{"answer": "70", "response": loop * (LOOP_CHARACTERS // len(loop))} for loop in LOOPS]
    slowest = max(timed([row | {"task": task}])[1] for row in looping for task in ("r2t_custom", "r2t_aime25"))
    print(f"Slowest response that loops for {LOOP_CHARACTERS:,} characters: {slowest:.2f} s")


if __name__ == "__main__":
    main()
