"""The lines of an lm-eval samples file. Only numbers, hashes and short excerpts are kept, never whole traces."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import from_json  # Twice as fast as json, and it too reads the NaN that lm-eval can write.

from r2t_lmeval.analysis.excerpts import Excerpt, excerpt
from r2t_lmeval.analysis.identity import Identity, Line, TaskConfig, identify
from r2t_lmeval.engines.delimiters import FAMILIES
from r2t_lmeval.errors import R2TError

RERUN = "Copy the folder again, or repeat the run."
READ_BUFFER = 1 << 20
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)


class Usage(NamedTuple):
    """Means over a problem's scored samples, or None for what the run did not log."""

    tokens: float | None
    truncated: float | None
    traced: float | None


class Markers(NamedTuple):
    """The think delimiters that a problem's logged text shows. They are all that a stock model leaves of its traces."""

    prompt_ends_open: bool = False
    opened: int = 0  # Responses with an opener and no closer.
    closed: int = 0  # Responses with a closer.


class LoggedProblem(NamedTuple):
    """One problem under one filter."""

    identity: Identity
    prompt_length: int  # In characters.
    metrics: dict[str, float | None]  # None where the value is not one finite number.
    samples: int  # Those that the score rests on.
    graded_by_us: bool  # By an r2t task, whichever model answered.
    filtering: tuple[int, int] | None  # On stock tasks, hashes of the responses before and after the filter.
    usage: Usage
    markers: Markers
    excerpt: Excerpt | None
    offset: int  # Of the line, in bytes.


def read_problems(
    path: Path, config: TaskConfig, *, stock_model: bool, excerpt_length: int | None
) -> dict[str, dict[int, LoggedProblem]]:
    """Return the problems by filter and then by doc_id, in order."""
    by_filter: dict[str, dict[int, LoggedProblem]] = {}
    for number, offset, raw in _numbered_lines(path):
        try:
            line = from_json(raw, cache_strings="keys")
            problems = by_filter.setdefault(line["filter"], {})
            doc_id = int(line["doc_id"])
            if doc_id in problems:
                raise R2TError(f"{path} holds problem {doc_id} twice (line {number}). {RERUN}")
            problems[doc_id] = _problem(line, offset, config, stock_model, excerpt_length)
        except MALFORMED as error:
            raise R2TError(f"{path} is damaged or cut short at line {number}. {RERUN}") from error
    return {name: dict(sorted(problems.items())) for name, problems in by_filter.items()}


def read_line(path: Path, problem: LoggedProblem) -> Line:
    with path.open("rb") as file:
        file.seek(problem.offset)
        return from_json(file.readline())


def is_generative(config: TaskConfig) -> bool:
    return config.get("output_type", "generate_until") == "generate_until"


def filter_steps(config: TaskConfig, name: str) -> list[dict[str, Any]]:
    """The steps of a stock task's filter. One that lists no filter gets lm-eval's default."""
    listed = (entry["filter"] for entry in config.get("filter_list") or [] if entry["name"] == name)
    return next(listed, [{"function": "take_first"}])


def _numbered_lines(path: Path) -> Iterator[tuple[int, int, bytes]]:
    """Each line that is not blank, after its number and its offset."""
    offset = 0
    try:
        with path.open("rb", buffering=READ_BUFFER) as file:
            for number, raw in enumerate(file, start=1):
                if not raw.isspace():
                    yield number, offset, raw
                offset += len(raw)
    except OSError as error:
        raise R2TError(f"Cannot read {path}: {error.strerror}. {RERUN}") from error


def _problem(
    line: Line, offset: int, config: TaskConfig, stock_model: bool, excerpt_length: int | None
) -> LoggedProblem:
    generations = line.get("generations") or []
    graded_by_us = any("acc" in generation for generation in generations)
    samples = len(generations) if graded_by_us else _samples_kept(config, line["filter"])
    generative = is_generative(config)
    # Several processes pad the last request with surplus responses, which are never scored.
    responses = [str(text) for texts in line["resps"] for text in texts[:samples]] if generative else []
    prompt = str(line["arguments"]["gen_args_0"]["arg_0"])
    filtering = None
    if responses and not graded_by_us:
        filtering = hash(tuple(responses)), hash(str(line["filtered_resps"]))
    return LoggedProblem(
        identity=identify(line, config, generative=generative),
        prompt_length=len(prompt),
        metrics={name: _number(line[name]) for name in line["metrics"] if line.get(name) is not None},
        samples=samples,
        graded_by_us=graded_by_us,
        filtering=filtering,
        usage=_usage(generations[:samples]),
        markers=_markers(prompt, responses) if stock_model else Markers(),
        excerpt=excerpt(line, samples, excerpt_length) if excerpt_length else None,
        offset=offset,
    )


def _samples_kept(config: TaskConfig, filter_name: str) -> int:
    """How many of a stock task's `repeats` its filter lets through to the score."""
    kept = config.get("repeats", 1)
    for step in filter_steps(config, filter_name):
        if step["function"] == "majority_vote":
            break
        if step["function"] == "take_first":
            return 1
        if step["function"] == "take_first_k":
            kept = min(kept, step["k"])
    return kept


def _usage(generations: list[dict[str, Any]]) -> Usage:
    if not generations or any("tokens" not in generation for generation in generations):
        return Usage(None, None, None)
    count = len(generations)
    return Usage(
        tokens=sum(generation["tokens"] for generation in generations) / count,
        truncated=sum(generation["finish_reason"] == "length" for generation in generations) / count,
        traced=sum(bool(generation["trace"]) for generation in generations) / count,
    )


def _markers(prompt: str, responses: list[str]) -> Markers:
    unclosed = [text for text in responses if not any(family.close_marker in text for family in FAMILIES)]
    return Markers(
        prompt_ends_open=any(family.ends_open(prompt) for family in FAMILIES),
        opened=sum(any(family.open_marker in text for family in FAMILIES) for text in unclosed),
        closed=len(responses) - len(unclosed),
    )


def _number(value: object) -> float | None:
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None
