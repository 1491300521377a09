"""Agreement with the labels, and answers graded per second of processor time, on the real responses in a folder.

    python -m benchmarks.grading FOLDER

FOLDER holds JSON Lines files with `response` and `answer`, and optionally `options` and a verdict (`correct`,
`publisher_correct` or `official_correct`, which a `model_labelled_override` corrects).
The time includes the child process that does the algebra, but not its start.
"""

import argparse
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from r2t_lmeval.scoring.benchmarks import get_benchmark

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


def timed(rows: list[Row], benchmark: str = "mathvision") -> tuple[list[bool], float]:
    """Return the verdicts and the time. MATH-Vision's grader is also that of the user's own problems."""
    grade = get_benchmark(benchmark).grade
    assert grade
    started = cpu_seconds()
    problems = [{"answer": str(row["answer"]), "options": row.get("options", [])} for row in rows]
    verdicts = [grade(problem, row["response"]) for problem, row in zip(problems, rows, strict=True)]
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
    slowest = max(timed([row], benchmark)[1] for row in looping for benchmark in ("mathvision", "aime25"))
    print(f"Slowest response that loops for {LOOP_CHARACTERS:,} characters: {slowest:.2f} s")


if __name__ == "__main__":
    main()
