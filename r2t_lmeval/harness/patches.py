"""Our changes to lm-eval 0.4.13. `tests/harness/test_patches.py` holds each to its premise.

Importing it installs them, once. Every run of lm-eval does, so it loads little else of the package. A run with none of
our models and tasks is left as it was, but for its model's identity, which `r2t compare` needs.
"""

import functools
import inspect
import json
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from types import TracebackType
from typing import Any

from lm_eval import evaluator
from lm_eval.api.model import LM, CachingLM
from lm_eval.api.task import Task
from lm_eval.evaluator_utils import _handle_back_comp
from lm_eval.loggers.evaluation_tracker import EvaluationTracker
from lm_eval.loggers.utils import get_commit_from_path
from lm_eval.utils import simple_parse_args_string

from r2t_lmeval.errors import R2TError
from r2t_lmeval.files import MEGABYTE, write_atomically

Arguments = dict[str, Any]
Results = dict[str, Any] | None  # None in every process but the first.
Evaluate = Callable[..., Results]
Samples = list[dict[str, Any]]

CLI_GEN_KWARGS = "_r2t_typed_arguments"  # On a task: what --gen_kwargs changed.
SAVE_LISTENER = "_r2t_save_listener"  # On a tracker.

samples_actions: list[Callable[[Path, Samples], None]] = []  # Each gets every samples file, once it is written.


@dataclass(frozen=True)
class Run:
    """What `simple_evaluate` was given, and does not pass on to `evaluate`."""

    model_args: Arguments = field(default_factory=dict)
    tracker: EvaluationTracker | None = None
    fewshot_seed: int | None = None
    added_config: Arguments = field(default_factory=dict)  # For the results. `evaluate` sees the model, and fills it.

    @property
    def folder(self) -> Path | None:
        return output_folder(self.tracker) if self.tracker and self.tracker.output_path else None

    def guard_output(self, model: LM, when_all_is_saved: Callable[[], None] = lambda: None) -> None:
        """Find out now that the results could not be saved, and fail later if they are not."""
        if self.folder and model.rank == 0:
            trial = self.folder / ".write-test"
            write_atomically(trial, bytes(MEGABYTE))
            trial.unlink(missing_ok=True)
            insist_on_saving(self.tracker, when_all_is_saved)


_run: ContextVar[Run] = ContextVar("run")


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
    # lm-eval's own lets git complain on the terminal that there is no repository.
    evaluator.get_git_commit_hash = functools.cache(lambda: get_commit_from_path(Path.cwd()))
    try:
        yield
    finally:
        evaluator.add_env_info, evaluator.get_git_commit_hash = describe_machine, describe_checkout


def _around_simple_evaluate(simple_evaluate: Evaluate, arguments: Arguments) -> Results:
    model_args = arguments.get("model_args") or {}
    model_args = simple_parse_args_string(model_args) if isinstance(model_args, str) else model_args
    run = Run(model_args, arguments.get("evaluation_tracker"), arguments.get("fewshot_random_seed"))
    token = _run.set(run)
    try:
        results = simple_evaluate(**arguments)
    finally:
        _run.reset(token)
    if results is not None:
        results["config"].update(run.added_config)
    return results


def _around_evaluate(evaluate: Evaluate, arguments: Arguments) -> Results:
    model = arguments["lm"].lm if isinstance(arguments["lm"], CachingLM) else arguments["lm"]
    task_dict, run = arguments["task_dict"], _run.get(Run())
    tasks = task_dict["tasks"] if "tasks" in task_dict else _handle_back_comp(task_dict)[1]
    if _is_instance(model, "primed_lm", "PrimedLM"):
        return model.evaluate(evaluate, arguments, tasks, run)
    run.added_config.update(_identify_stock_model(model))
    our_tasks = [name for name, task in tasks.items() if _is_instance(task, "task", "R2TTask")]
    if not our_tasks:
        return evaluate(**arguments)
    from r2t_lmeval.harness.answers import check_traces_stay_visible

    check_traces_stay_visible(model, bool(arguments.get("apply_chat_template")))
    run.guard_output(model)
    results = evaluate(**arguments)
    if results is None:
        return None
    for name in our_tasks:
        # Stock models give no token counts, and the Weights & Biases logger expects every metric that is listed.
        config, reported = results["configs"][name], results["results"][name]
        config["metric_list"] = [each for each in config["metric_list"] if f"{each['metric']},none" in reported]
    return results


def _identify_stock_model(model: LM) -> Arguments:
    if not hasattr(getattr(model, "model", None), "get_decoder"):
        return {}
    from r2t_lmeval.engines.identity import ModelInfo

    with suppress(AttributeError, RuntimeError, TypeError):  # Stock runs models whose weights cannot be sampled.
        return ModelInfo(model.model, compute_dtype=getattr(model, "mixed_precision_dtype", None)).identity.record()
    return {}


def _is_instance(value: object, module: str, name: str) -> bool:
    """Without importing the module, since nothing can be an instance of a class that was never loaded."""
    loaded = sys.modules.get(f"{__package__}.{module}")
    return loaded is not None and isinstance(value, getattr(loaded, name))


def _wrap_in_place(function: Any, around: Callable[[Evaluate, Arguments], Results]) -> None:
    """Replace the function inside lm-eval's decorator, so that names which were imported earlier get it too."""
    (cell,) = function.__closure__
    stock = cell.cell_contents
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def wrapped(*positional: object, **named: object) -> Results:
        return around(stock, dict(signature.bind(*positional, **named).arguments))

    cell.cell_contents = wrapped


def _note_cli_gen_kwargs() -> None:
    """lm-eval merges --gen_kwargs into each task's own, after which the two cannot be told apart."""
    set_config = Task.set_config

    @functools.wraps(set_config)
    def set_and_note(task: Task, key: str, value: Any, update: bool = False) -> None:
        set_config(task, key, value, update)
        if key == "generation_kwargs":
            setattr(task, CLI_GEN_KWARGS, (cli_gen_kwargs(task) if update else {}) | dict(value or {}))

    Task.set_config = set_and_note


@dataclass
class _SaveListener:
    when_all_is_saved: Callable[[], None]
    unsaved_tasks: set[str] = field(default_factory=set)

    def results_saved(self, file: Path, tasks: set[str]) -> None:
        try:
            json.loads(file.read_bytes())
        except (OSError, ValueError) as error:
            raise _not_saved(file) from error
        self._await(tasks)

    def samples_saved(self, file: Path, task: str, count: int) -> None:
        with suppress(OSError), file.open("rb") as lines:
            count -= sum(line.endswith(b"\n") for line in lines)
        if count > 0:
            raise _not_saved(file)
        self._await(self.unsaved_tasks - {task})

    def _await(self, tasks: set[str]) -> None:
        self.unsaved_tasks = tasks
        if not tasks:
            self.when_all_is_saved()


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
            for action in samples_actions:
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


_wrap_in_place(evaluator.simple_evaluate, _around_simple_evaluate)
_wrap_in_place(evaluator.evaluate, _around_evaluate)
_note_cli_gen_kwargs()
_watch_saving()
_speak_through_lm_eval()
