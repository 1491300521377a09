"""Measure the BigCodeBench executor: its agreement with published results, and its speed against the official tool."""

import argparse
import gzip
import json
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path

from r2t_lmeval.scoring.executor import extraction, score
from r2t_lmeval.scoring.executor.environment import Environment, open_environment
from r2t_lmeval.scoring.executor.pool import PASS, Program, TaskRow
from r2t_lmeval.scoring.executor.sandbox import default_workers, launch

# One check in a new interpreter, with the same sandbox, bytecode and font list as a warm worker.
COLD_CHECK = """
import json, os, shutil, sys
job, replies = json.loads(sys.stdin.readline()), os.dup(1)
os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
del sys.argv[1:]
shutil.copytree(sys.prefix + "/matplotlib", os.environ["MPLCONFIGDIR"])
if "answer" in job:
    from bigcodebench.sanitize import sanitize
    job["code"] += sanitize(job["answer"], job["entry_point"])
from bigcodebench.eval import untrusted_check
status, _ = untrusted_check(job["code"], job["test"], job["entry_point"], 30 * 1024, 30 * 1024, 10)
os.write(replies, status.encode() + b"\\n")
os._exit(0)
"""

# `sanitize` with the official search for the code or with ours, and the CPU time that it takes.
TIMED_SANITIZE = """
import json, sys, time, extraction
from bigcodebench import sanitize as official
job = json.loads(sys.stdin.readline())
if not job["official"]:
    official.code_extract = extraction.longest_code
start = time.process_time()
solutions = [official.sanitize(answer, "task_func") for answer in job["answers"]]
print(json.dumps([solutions, time.process_time() - start]))
"""
PROSE_LINES = (200, 400, 800, 20_000)
MAX_OFFICIAL_PROSE_LINES = 800


def read_rows(path: Path) -> list[TaskRow]:
    with gzip.open(path, "rt") if path.suffix == ".gz" else path.open() as file:
        return [json.loads(line) for line in file]


def measure_agreement(pairs: list[tuple[TaskRow, TaskRow]], workers: int) -> None:
    verdicts = score([(task, f"{task['complete_prompt']}\n{task['canonical_solution']}") for task, _ in pairs], workers)
    failed = {task["task_id"]: v.status for (task, _), v in zip(pairs, verdicts, strict=True) if not v.passed}
    print(f"Canonical solutions that pass: {len(pairs) - len(failed)} of {len(pairs)}. The others: {failed}")

    verdicts = score([(task, sample["raw_solution"]) for task, sample in pairs], workers)
    replayed = [(sample, verdict) for (_, sample), verdict in zip(pairs, verdicts, strict=True)]
    differing = {
        sample["task_id"]: f"{verdict.status}{' (environment)' if verdict.environment_fault else ''}"
        for sample, verdict in replayed
        if verdict.passed != (sample["status"] == PASS)
    }
    print(f"Verdicts as published: {len(pairs) - len(differing)} of {len(pairs)}. The others, here: {differing}")
    print(f"Sanitised code as published: {sum(sample['solution'] == v.solution for sample, v in replayed)}")
    print(f"Passed: {sum(v.passed for v in verdicts)} here, {sum(s['status'] == PASS for _, s in pairs)} published")


def run_script(environment: Environment, script: Path, job: object) -> str:
    """Give a job to a new interpreter in the sandbox, and return the line that it prints."""
    with launch(environment.folder, script, sys.stderr.buffer) as process:
        assert process.stdin and process.stdout
        process.stdin.write(json.dumps(job).encode() + b"\n")
        process.stdin.flush()
        return process.stdout.readline().decode().strip()


def measure_extraction(samples: list[TaskRow]) -> None:
    workloads = {f"{len(samples)} completions": [(sample["raw_solution"], sample["solution"]) for sample in samples]}
    too_long = set()
    for count in PROSE_LINES:
        prose = "".join(f"Step {number}: let us think about this once more.\n" for number in range(count))
        name = f"The first, after {count} lines of prose"
        workloads[name] = [(prose + samples[0]["raw_solution"], samples[0]["solution"])]
        if count > MAX_OFFICIAL_PROSE_LINES:
            too_long.add(name)

    with open_environment() as environment, tempfile.TemporaryDirectory() as folder:
        shutil.copy(extraction.__file__, folder)
        script = Path(folder, "timed_sanitize.py")
        script.write_text(TIMED_SANITIZE)
        for name, workload in workloads.items():
            answers, published = zip(*workload, strict=True)
            for official in [False] if name in too_long else [False, True]:
                job = {"answers": answers, "official": official}
                solutions, seconds = json.loads(run_script(environment, script, job))
                same = sum(ours == theirs for ours, theirs in zip(solutions, published, strict=True))
                print(f"{name}, {'official' if official else 'here'}: {seconds:.3f} s of CPU, {same} as published")


def measure_speed(pairs: list[tuple[TaskRow, TaskRow]], workers: int, rounds: int) -> None:
    submissions = [(task, sample["raw_solution"]) for task, sample in pairs]
    verdicts = score(submissions, workers)  # Untimed: it caches the canonical solutions, which cold checks do not run.
    raw = [asdict(Program.calibrated(task, "")) | {"answer": answer} for task, answer in submissions]
    sanitised = [asdict(Program.calibrated(task, v.solution)) for (task, _), v in zip(pairs, verdicts, strict=True)]

    with open_environment() as environment, tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "cold_check.py")
        script.write_text(COLD_CHECK)

        def cold(jobs: list[dict[str, str]]) -> list[str]:
            with ThreadPoolExecutor(workers) as threads:
                return list(threads.map(partial(run_script, environment, script), jobs))

        ways: dict[str, Callable[[], list[str]]] = {
            "warm sanitize and check": lambda: [verdict.status for verdict in score(submissions, workers)],
            "cold sanitize and check": partial(cold, raw),
            "cold check alone": partial(cold, sanitised),
        }
        for _ in range(rounds):  # Interleaved, so that other load on the machine falls on all ways alike.
            seconds: list[float] = []
            for name, way in ways.items():
                start = time.perf_counter()
                passed = way().count(PASS)
                seconds.append(time.perf_counter() - start)
                print(f"{name}: {seconds[-1]:.1f} s ({seconds[-1] / seconds[0]:.2f}x), {passed} of {len(pairs)} pass")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["agreement", "extraction", "speed"])
    parser.add_argument("tasks", type=Path, help="the dataset, as JSON Lines")
    parser.add_argument("samples", type=Path, help="published samples: task_id, raw_solution, solution and status")
    parser.add_argument("--limit", type=int, help="take a seeded random sample of this many tasks")
    parser.add_argument("--workers", type=int, default=default_workers())
    parser.add_argument("--rounds", type=int, default=2, help="repeats of the speed measurement")
    arguments = parser.parse_args()

    tasks = {task["task_id"]: task for task in read_rows(arguments.tasks)}
    pairs = [(tasks[sample["task_id"]], sample) for sample in read_rows(arguments.samples)]
    if arguments.limit:
        pairs = random.Random(0).sample(pairs, arguments.limit)
    if arguments.measure == "agreement":
        measure_agreement(pairs, arguments.workers)
    elif arguments.measure == "extraction":
        measure_extraction([sample for _, sample in pairs])
    else:
        measure_speed(pairs, arguments.workers, arguments.rounds)


if __name__ == "__main__":
    main()
