"""Our changes to lm-eval 0.4.13, beside `evaluate_hooks`. `tests/harness/test_patches.py` holds each to its premise.

Importing it installs them, once. Every run of lm-eval does, so it loads little else of the package.
"""

import functools
import json
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import TracebackType
from typing import Any

from lm_eval import evaluator
from lm_eval.api.task import Task
from lm_eval.loggers.evaluation_tracker import EvaluationTracker
from lm_eval.loggers.utils import get_commit_from_path

from r2t_lmeval.errors import R2TError

Samples = list[dict[str, object]]

CLI_GEN_KWARGS = "_r2t_typed_arguments"  # On a task: what --gen_kwargs changed.
SAVE_LISTENER = "_r2t_save_listener"  # On a tracker.

_samples_actions: list[Callable[[Path, Samples], None]] = []


def _install() -> None:
    _note_cli_gen_kwargs()
    _watch_saving()
    _speak_through_lm_eval()


def cli_gen_kwargs(task: Task) -> dict[str, Any]:
    """The generation arguments that were set after the task was loaded, as by --gen_kwargs."""
    return getattr(task, CLI_GEN_KWARGS, {})


def bypass_stock_cache(stock_cache: Any) -> Path:
    """Make `--use_cache`'s own entries, which ignore the model, neither read nor written. Return its file."""

    class Bypassed(type(stock_cache)):  # type: ignore[misc]
        def __contains__(self, key: str) -> bool:
            return False

        def __setitem__(self, key: str, value: object) -> None:
            pass

    stock_cache.__class__ = Bypassed
    return Path(stock_cache.filename)


def insist_on_saving(tracker: EvaluationTracker, when_all_is_saved: Callable[[], None]) -> None:
    """lm-eval only logs a file that it could not write. Make that an error for this tracker."""
    setattr(tracker, SAVE_LISTENER, _SaveListener(when_all_is_saved))


def after_saving_samples(action: Callable[[Path, Samples], None]) -> None:
    """Call `action` with each samples file that `--log_samples` has written, and its samples."""
    _samples_actions.append(action)


def output_folder(tracker: EvaluationTracker) -> Path:
    output = Path(tracker.output_path)
    if output.suffix == ".json":
        return output.parent
    return output / str(tracker.general_config_tracker.model_name_sanitized)


@contextmanager
def environment_described_once() -> Iterator[None]:
    """lm-eval spends seconds describing the machine after every run, and a study has dozens."""
    describe_machine, describe_checkout = evaluator.add_env_info, evaluator.get_git_commit_hash
    description: dict[str, object] = {}

    def add_description(results: dict[str, object]) -> None:
        if not description:
            describe_machine(description)
        results.update(description)

    evaluator.add_env_info = add_description
    evaluator.get_git_commit_hash = functools.cache(_quiet_commit_hash)
    try:
        yield
    finally:
        evaluator.add_env_info, evaluator.get_git_commit_hash = describe_machine, describe_checkout


def _quiet_commit_hash() -> str | None:
    """lm-eval's own lets git complain on the terminal that there is no repository."""
    return get_commit_from_path(Path.cwd())


def _note_cli_gen_kwargs() -> None:
    """lm-eval merges --gen_kwargs into each task's own, after which the two cannot be told apart."""
    set_config = Task.set_config

    @functools.wraps(set_config)
    def set_and_note(task: Task, key: str, value: Any, update: bool = False) -> None:
        set_config(task, key, value, update)
        if key == "generation_kwargs":
            setattr(task, CLI_GEN_KWARGS, (cli_gen_kwargs(task) if update else {}) | dict(value or {}))

    Task.set_config = set_and_note


class _SaveListener:
    def __init__(self, when_all_is_saved: Callable[[], None]) -> None:
        self._when_all_is_saved = when_all_is_saved
        self._unsaved_tasks: set[str] = set()

    def results_saved(self, file: Path, tasks: set[str]) -> None:
        try:
            json.loads(file.read_bytes())
        except (OSError, ValueError) as error:
            raise _not_saved(file) from error
        self._await(tasks)

    def samples_saved(self, file: Path, task: str, count: int) -> None:
        try:
            with file.open("rb") as lines:
                is_whole = sum(line.endswith(b"\n") for line in lines) >= count
        except OSError as error:
            raise _not_saved(file) from error
        if not is_whole:
            raise _not_saved(file)
        self._await(self._unsaved_tasks - {task})

    def _await(self, tasks: set[str]) -> None:
        self._unsaved_tasks = tasks
        if not tasks:
            self._when_all_is_saved()


def _not_saved(file: Path) -> R2TError:
    return R2TError(
        f"Cannot write {file}; is the disk full? Make room and run the same command again. "
        "hf-r2t and vllm-r2t have kept what they generated."
    )


def _watch_saving() -> None:
    save_results, save_samples = EvaluationTracker.save_results_aggregated, EvaluationTracker.save_results_samples

    @functools.wraps(save_results)
    def save_results_and_check(tracker: EvaluationTracker, results: dict[str, Any], samples: Any = None) -> None:
        save_results(tracker, results, samples)
        if listener := getattr(tracker, SAVE_LISTENER, None):
            output = Path(tracker.output_path)
            name = f"{output.stem if output.suffix == '.json' else 'results'}_{getattr(tracker, 'date_id', '')}.json"
            listener.results_saved(output_folder(tracker) / name, set(samples or ()))

    @functools.wraps(save_samples)
    def save_samples_and_check(tracker: EvaluationTracker, task_name: str, samples: Samples) -> None:
        save_samples(tracker, task_name, samples)
        if tracker.output_path:
            file = output_folder(tracker) / f"samples_{task_name}_{getattr(tracker, 'date_id', '')}.jsonl"
            for action in _samples_actions:
                action(file, samples)
            if listener := getattr(tracker, SAVE_LISTENER, None):
                listener.samples_saved(file, task_name, len(samples))

    EvaluationTracker.save_results_aggregated = save_results_and_check
    EvaluationTracker.save_results_samples = save_samples_and_check


def _speak_through_lm_eval() -> None:
    """Send our log lines to lm-eval's handler, and end on our errors with their message alone."""
    logging.getLogger("r2t_lmeval").parent = logging.getLogger("lm_eval")
    show = sys.excepthook

    def show_message(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if isinstance(error, R2TError):
            print(f"error: {error}", file=sys.stderr)
        else:
            show(kind, error, traceback)

    sys.excepthook = show_message


_install()
