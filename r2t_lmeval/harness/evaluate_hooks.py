"""What happens before and after a run of lm-eval that has one of our models or tasks in it.

Any other run is left as it was, but for its model's identity, which `r2t compare` needs. Every run of lm-eval imports
this module, so it loads little else of the package.
"""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lm_eval import evaluator
from lm_eval.api.model import LM, CachingLM
from lm_eval.api.task import Task
from lm_eval.evaluator_utils import _handle_back_comp
from lm_eval.utils import hash_string, simple_parse_args_string

from r2t_lmeval.digest import digest
from r2t_lmeval.files import MEGABYTE, write_atomically
from r2t_lmeval.harness import patches

if TYPE_CHECKING:
    from r2t_lmeval.harness.primed_lm import PrimedLM

Arguments = dict[str, Any]
Results = dict[str, Any] | None  # None in every process but the first.
Evaluate = Callable[..., Results]

RESUME = ".resume-"
# Of `evaluate`: with the model, the method and the tasks, these determine a run's requests.
REQUEST_ARGUMENTS = ("limit", "samples", "system_instruction", "apply_chat_template", "fewshot_as_multiturn")

_outer_arguments: ContextVar[Arguments] = ContextVar("outer_arguments")  # Those of `simple_evaluate`.


def _around_simple_evaluate(simple_evaluate: Evaluate, arguments: Arguments) -> Results:
    added_config: Arguments = {}  # `evaluate` sees the model, and fills this in.
    token = _outer_arguments.set(arguments | {"added_config": added_config})
    try:
        results = simple_evaluate(**arguments)
    finally:
        _outer_arguments.reset(token)
    if results is not None:
        results["config"].update(added_config)
    return results


def _around_evaluate(evaluate: Evaluate, arguments: Arguments) -> Results:
    model = arguments["lm"].lm if isinstance(arguments["lm"], CachingLM) else arguments["lm"]
    task_dict = arguments["task_dict"]
    tasks = task_dict["tasks"] if "tasks" in task_dict else _handle_back_comp(task_dict)[1]
    if _is_instance(model, "primed_lm", "PrimedLM"):
        return _evaluate_our_model(evaluate, arguments, model, tasks)
    _outer_arguments.get({}).get("added_config", {}).update(_identify_stock_model(model))
    our_tasks = [name for name, task in tasks.items() if _is_instance(task, "task", "R2TTask")]
    return _evaluate_our_tasks(evaluate, arguments, model, our_tasks) if our_tasks else evaluate(**arguments)


def _evaluate_our_model(
    evaluate: Evaluate, arguments: Arguments, model: "PrimedLM", tasks: Mapping[str, Task]
) -> Results:
    with _resumable(arguments, model, tasks):
        model.begin_run(tasks, bool(arguments.get("apply_chat_template")), arguments.get("system_instruction"))
        results = evaluate(**arguments | {"cache_requests": False})  # Its entries would replay old prompts.
        model.end_run()
    if results is None:
        return None
    for name, samples in results.get("samples", {}).items():
        for sample in samples:
            _complete_sample(sample, tasks[name].config.repeats)
    if model.builder.spec.treatment():
        _label_unprimed(results, {name for name, task in tasks.items() if task.OUTPUT_TYPE != "generate_until"})
    return results


def _evaluate_our_tasks(evaluate: Evaluate, arguments: Arguments, model: LM, names: list[str]) -> Results:
    from r2t_lmeval.harness.answers import check_traces_stay_visible

    check_traces_stay_visible(model, bool(arguments.get("apply_chat_template")))
    _guard_output(model, lambda: None)
    results = evaluate(**arguments)
    if results is None:
        return None
    for name in names:
        # Stock models give no token counts, and the Weights & Biases logger expects every metric that is listed.
        config, reported = results["configs"][name], results["results"][name]
        config["metric_list"] = [each for each in config["metric_list"] if f"{each['metric']},none" in reported]
    return results


@contextmanager
def _resumable(arguments: Arguments, model: "PrimedLM", tasks: Mapping[str, Task]) -> Iterator[None]:
    """Keep the run's work in its output folder until its results are saved, unless it has a cache.

    It takes what it can from every stopped run's file there, and deletes only that of a run with the same requests.
    """
    from r2t_lmeval.engines.cache import Store

    folder, own_store = _output_folder(), model.pipeline.cache.store
    if folder is None:
        yield
        return
    prefix = folder / f"{RESUME}{_requests_digest(arguments, model, tasks)}"
    _guard_output(model, functools.partial(Store.delete, prefix))
    store = own_store if own_store.path else Store.for_rank(prefix, model.rank)
    store.lenders = sorted(folder.glob(f"{RESUME}*.db"))
    model.pipeline.use_store(store)
    try:
        yield
    finally:
        store.lenders = []
        model.pipeline.use_store(own_store)


def _requests_digest(arguments: Arguments, model: "PrimedLM", tasks: Mapping[str, Task]) -> str:
    import torch

    model_args = _outer_arguments.get({}).get("model_args") or {}
    model_args = simple_parse_args_string(model_args) if isinstance(model_args, str) else model_args
    configs = {}
    for name, task in tasks.items():
        config = task.dump_config()  # lm-eval copies the model's arguments into its metadata.
        config["metadata"] = {key: value for key, value in config.get("metadata", {}).items() if key not in model_args}
        configs[name] = re.sub(r" at 0x[0-9a-f]+", "", str(config))  # Functions show their addresses.
    rotation = model.method.rotation
    method = model.method.spec.record(), rotation and rotation.digest
    asked = [arguments.get(name) for name in REQUEST_ARGUMENTS]
    identity = asdict(model.pipeline.model.identity)
    return digest(identity, method, configs, asked, model.max_length, torch.initial_seed())[:12]


def _output_folder() -> Path | None:
    tracker = _outer_arguments.get({}).get("evaluation_tracker")
    return patches.output_folder(tracker) if tracker and tracker.output_path else None


def _guard_output(model: LM, when_all_is_saved: Callable[[], None]) -> None:
    """Find out now that the results could not be saved, and fail later if they are not."""
    folder = _output_folder()
    if folder is None or model.rank != 0:
        return
    trial = folder / ".write-test"
    write_atomically(trial, bytes(MEGABYTE))
    trial.unlink(missing_ok=True)
    patches.insist_on_saving(_outer_arguments.get()["evaluation_tracker"], when_all_is_saved)


def _complete_sample(sample: dict[str, Any], repeats: int) -> None:
    """Log the templated prompt, the context that the model really read and, on any task, what it generated."""
    from r2t_lmeval.harness.answers import Generation, Response, describe_generation

    generations: list[Generation] = []
    for index, responses in enumerate(sample["resps"]):
        if isinstance(responses[0], Response):
            sample["arguments"][index] = (responses[0].prompt, *sample["arguments"][index][1:])
            sample.setdefault("context", responses[0].context)
            generations += map(describe_generation, responses[:repeats])  # Several processes pad with more.
    if generations:
        sample.setdefault("generations", generations)
        sample["prompt_hash"] = hash_string(sample["arguments"][0][0])


def _label_unprimed(results: dict[str, Any], tasks: set[str]) -> None:
    """lm-eval's table shows every row under the model's arguments, though log-likelihoods are never primed."""

    def are_unprimed(name: str) -> list[bool]:
        members = results.get("group_subtasks", {}).get(name)
        return [flag for member in members for flag in are_unprimed(member)] if members else [name in tasks]

    for table in ("results", "groups"):
        for name, row in results.get(table, {}).items():
            if any(flags := are_unprimed(name)):
                label = "not primed" if all(flags) else "partly primed"
                results[table][name] = row | {"alias": f"{row.get('alias', name)} ({label})"}


def _identify_stock_model(model: LM) -> Arguments:
    if not hasattr(getattr(model, "model", None), "get_decoder"):
        return {}
    from r2t_lmeval.engines.identity import ModelInfo

    with suppress(AttributeError, RuntimeError, TypeError):  # Stock runs models whose weights cannot be sampled.
        identity = ModelInfo(model.model, compute_dtype=getattr(model, "mixed_precision_dtype", None)).identity
        return {"model_weights": identity.weights, "model_identity": asdict(identity)}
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


_wrap_in_place(evaluator.simple_evaluate, _around_simple_evaluate)
_wrap_in_place(evaluator.evaluate, _around_evaluate)
