"""`r2t fit`, for a model that is already loaded."""

import json
import logging
import os
import random
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Unpack

import numpy as np
import torch
from lm_eval.models.huggingface import HFLM
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from r2t_lmeval.api.inputs import GenerationOptions, evaluating
from r2t_lmeval.errors import R2TError, check_choice, check_count
from r2t_lmeval.harness.model import R2TLM
from r2t_lmeval.method.method import Method
from r2t_lmeval.method.rotation import Rotation
from r2t_lmeval.method.spec import MODES, Mode
from r2t_lmeval.study.fitting import collect_traces, fit_rotation
from r2t_lmeval.study.options import CUSTOM_TASK, DEFAULT_SEEDS, PROBLEMS_PER_TASK, TRACES, RunOptions, TaskSpec
from r2t_lmeval.study.task_loading import load_all

PathLike = str | os.PathLike[str]


def fit(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    problems: PathLike | Iterable[PathLike] | Iterable[Mapping[str, object]],
    *,
    mode: Mode = "reasoning",
    traces: str = "correct",
    problems_per_task: int = PROBLEMS_PER_TASK,
    seed: int = DEFAULT_SEEDS[2],
    think_open: str | None = None,
    think_close: str | None = None,
    **options: Unpack[GenerationOptions],
) -> Rotation:
    """Let the model think through some problems, and fit a rotation on its traces, as `r2t fit` does.

    `problems` is a list of dicts with a `problem` and an `answer`, a file of problems, or a list of such files.
    """
    check_choice("mode", mode, MODES)
    check_choice("traces", traces, TRACES)
    check_count("problems_per_task", problems_per_task, 1)
    run_options = RunOptions(gen_kwargs=dict(options), seed=(seed,) * len(DEFAULT_SEEDS))
    delimiters = {"think_open": think_open, "think_close": think_close}
    with _own_random_state(), evaluating(model), _as_files(problems) as files:
        tasks = load_all([TaskSpec(CUSTOM_TASK, file) for file in files], run_options, groups=False)
        with _without_loading_advice():
            loaded = R2TLM(model, tokenizer=tokenizer, rotation=None, enable_thinking=True, **delimiters)
        if mode == "base" and loaded.builder.chat.always_thinks(loaded.builder.delimiters):
            raise R2TError(
                f"{model.name_or_path} cannot turn thinking off, so it has no Base mode. For a pair of checkpoints, "
                "use `r2t fit --mode base --model BASE --reasoning-model THINKING`."
            )
        kept = collect_traces(loaded, tasks, problems_per_task, traces)
        loaded.configure(Method.load(None, enable_thinking=mode == "reasoning", **delimiters))
        return fit_rotation(loaded, kept)


@contextmanager
def _as_files(problems: PathLike | Iterable[object]) -> Iterator[list[str]]:
    """Dicts go through a file too, so that they are read and checked by the same rules."""
    entries: list[object] = [problems] if isinstance(problems, str | os.PathLike) else list(problems)
    paths = [os.fspath(entry) for entry in entries if isinstance(entry, str | os.PathLike)]
    rows = [dict(entry) for entry in entries if isinstance(entry, Mapping)]
    if paths and len(paths) == len(entries):
        yield paths
        return
    if not rows or len(rows) < len(entries):
        raise R2TError("`problems` must be a list of dicts with a `problem` and an `answer`, or one or more files.")
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "problems.jsonl"
        file.write_text("".join(json.dumps(row, default=str) + "\n" for row in rows))
        yield [str(file)]


@contextmanager
def _without_loading_advice() -> Iterator[None]:
    """lm-eval warns of a `pretrained` that is a model and not a name, which is no argument of the caller's."""
    logger = logging.getLogger(HFLM.__module__)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextmanager
def _own_random_state() -> Iterator[None]:
    """Loading a task seeds the global generators, as lm-eval does. The caller's must not notice."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
