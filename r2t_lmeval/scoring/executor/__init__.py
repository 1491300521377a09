"""BigCodeBench's official prompts, and its verdicts, which warm workers reach in a sandbox."""

import functools
import json
import threading
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Literal

from r2t_lmeval.digest import digest
from r2t_lmeval.errors import R2TError
from r2t_lmeval.files import write_atomically
from r2t_lmeval.scoring.executor.environment import Environment, build_environment, open_environment
from r2t_lmeval.scoring.executor.pool import FAIL, PASS, TIME_LIMIT, TIMEOUT, Connection, Pool, Program, TaskRow
from r2t_lmeval.scoring.executor.sandbox import check_memory, check_sandbox, default_workers, is_sandboxed

__all__ = ["Verdict", "build_environment", "check_ready", "environment_identity", "official_samples", "prompt", "score"]

FAILURE_SECONDS = 3600  # A failure may be a flake, so it is believed only this long.
# Word for word the package's default, since scores are comparable only under the same prompt.
INSTRUCTION = (
    "Please provide a self-contained Python script that solves the following problem in a markdown code block:"
)


@dataclass(frozen=True)
class Verdict:
    passed: bool
    status: str
    solution: str
    environment_fault: bool


def prompt(row: TaskRow, variant: Literal["instruct", "complete"]) -> str:
    """Return the user message for a task."""
    if variant == "instruct":
        return f"{INSTRUCTION}\n{row['instruct_prompt'].strip()}\n"
    if variant == "complete":
        return f"{INSTRUCTION}\n```\n{row['complete_prompt'].strip()}\n```\n"
    raise R2TError(f"BigCodeBench has no {variant!r} prompts. Use 'instruct' or 'complete'.")


def official_samples(task_ids: Sequence[str], verdicts: Sequence[Verdict]) -> str:
    """Return JSON Lines for the official tool, which calibrates the solutions itself."""
    return "".join(
        json.dumps({"task_id": task_id, "solution": verdict.solution}) + "\n"
        for task_id, verdict in zip(task_ids, verdicts, strict=True)
    )


def check_ready() -> None:
    """Raise unless the executor can score. Call it before generating, so that no GPU time is lost."""
    with open_environment() as environment:
        _test_once(environment, is_sandboxed())


def environment_identity() -> str:
    with open_environment() as environment:
        return environment.identity


def score(
    submissions: Sequence[tuple[TaskRow, str]], workers: int | None = None, *, time_limit: float = TIME_LIMIT
) -> list[Verdict]:
    """Return a verdict for each pair of a dataset row and an answer whose trace is already removed."""
    if workers is not None and workers < 1:
        raise R2TError(f"BigCodeBench cannot be scored by {workers} workers. Ask for one or more.")
    rows = [row for row, _ in submissions]
    answers = [(str(answer), row["entry_point"]) for row, answer in submissions]
    canonicals = [Program.canonical(row) for row in rows]

    def check(connection: Connection, program: Program) -> str:
        return connection.check(program, time_limit)

    check_sandbox()
    with open_environment() as environment:
        cache = CanonicalCache(environment, time_limit)
        with Pool(environment, workers or default_workers()) as pool:
            sanitized = pool.run(lambda connection, pair: connection.sanitize(*pair), answers, "Extracting code")
            solutions = [sanitized[answer] for answer in answers]
            programs = list(map(Program.calibrated, rows, solutions, strict=True))
            checked = pool.run(check, programs, "Running tests")
            statuses = [checked[program] for program in programs]
            in_doubt = [canonical for canonical, status in zip(canonicals, statuses, strict=True) if status != PASS]
            known = {canonical: cache.get(canonical) for canonical in in_doubt}
            unknown = [canonical for canonical, status in known.items() if status is None]
            learnt = pool.run(check, unknown, "Running canonical solutions of failed tasks")
        for canonical, status in learnt.items():  # Only now is the executor known to have stayed sound.
            cache.put(canonical, status)
    known |= learnt
    return [
        Verdict(status == PASS, status, solution, environment_fault=status != PASS and known[canonical] != PASS)
        for status, solution, canonical in zip(statuses, solutions, canonicals, strict=True)
    ]


@functools.cache
def _test_once(environment: Environment, sandboxed: bool) -> None:
    """Both arguments key the cache, and a test that raises is not cached."""
    check_sandbox()
    with closing(Connection(environment, threading.Event())) as connection:
        connection.start()


class CanonicalCache:
    """Remembers, on disk, whether a task's canonical solution passes in an environment."""

    def __init__(self, environment: Environment, time_limit: float) -> None:
        self._folder = environment.folder / "canonical"
        self._conditions = (environment.identity, is_sandboxed(), check_memory(), time_limit)

    def get(self, program: Program) -> str | None:
        path = self._path(program)
        with suppress(OSError, ValueError):
            status = path.read_text()
            if status == PASS or (status in (FAIL, TIMEOUT) and time.time() - path.stat().st_mtime < FAILURE_SECONDS):
                return status
        return None

    def put(self, program: Program, status: str) -> None:
        with suppress(R2TError):  # A full disk must not cost the verdicts.
            write_atomically(self._path(program), status)

    def _path(self, program: Program) -> Path:
        return self._folder / digest(self._conditions, astuple(program))
