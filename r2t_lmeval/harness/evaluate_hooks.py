"""What happens before and after a run of lm-eval that has one of our models or tasks in it.

Any other run is left as it was, but for a digest of its weights, by which `r2t compare` knows its model.
"""

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lm_eval.api.model import LM
from lm_eval.api.task import Task
from lm_eval.loggers import EvaluationTracker
from lm_eval.utils import hash_string

from r2t_lmeval.digest import digest
from r2t_lmeval.engines.cache import Store
from r2t_lmeval.files import MEGABYTE, write_atomically
from r2t_lmeval.harness import patches

if TYPE_CHECKING:
    from r2t_lmeval.harness.primed_lm import PrimedLM

Evaluate = Callable[..., patches.Results]  # Takes changes to the arguments of lm-eval's `evaluate`.


@dataclass(frozen=True)
class Evaluation:
    model: LM
    tasks: Mapping[str, Task]
    apply_chat_template: bool
    model_args: object
    tracker: EvaluationTracker | None

    @property
    def output_folder(self) -> Path | None:
        return patches.output_folder(self.tracker) if self.tracker and self.tracker.output_path else None


def supervise(run: Evaluation, evaluate: Evaluate) -> patches.Results:
    if _is_instance(run.model, "primed_lm", "PrimedLM"):
        return _supervise_our_model(run, run.model, evaluate)
    our_tasks = [name for name, task in run.tasks.items() if _is_instance(task, "task", "R2TTask")]
    return _supervise_our_tasks(run, our_tasks, evaluate) if our_tasks else evaluate()


def identify_stock_model(model: LM) -> dict[str, str]:
    if _is_instance(model, "primed_lm", "PrimedLM") or not hasattr(getattr(model, "model", None), "get_decoder"):
        return {}
    from r2t_lmeval.engines.identity import Weights

    with suppress(AttributeError, RuntimeError, TypeError):  # Stock runs models whose weights cannot be sampled.
        return {"model_weights": Weights(model.model).sample_digest()}
    return {}


def _is_instance(value: object, module: str, name: str) -> bool:
    """Without importing the module, since nothing can be an instance of a class that was never loaded."""
    loaded = sys.modules.get(f"{__package__}.{module}")
    return loaded is not None and isinstance(value, getattr(loaded, name))


def _supervise_our_model(run: Evaluation, model: "PrimedLM", evaluate: Evaluate) -> patches.Results:
    folder, resume_prefix = run.output_folder, None
    if folder and not model.cached.store.path:
        # Named by the run, since several may share an output folder and the first to end deletes its own.
        resume_prefix = folder / f".resume-{digest(run.model_args, sorted(run.tasks))[:12]}"
    _guard_output(run, partial(Store.delete, resume_prefix) if resume_prefix else lambda: None)
    if resume_prefix:
        model.use_store(Store.for_rank(resume_prefix, model.rank))
    try:
        model.begin_run(run.tasks, run.apply_chat_template)
        results = evaluate(cache_requests=False)  # Its entries would replay old prompts and settings.
        model.end_run()
    finally:
        if resume_prefix:
            model.use_store(Store())
    for name, samples in (results or {}).get("samples", {}).items():
        for sample in samples:
            _complete_sample(sample, run.tasks[name].config.repeats)
    return results


def _supervise_our_tasks(run: Evaluation, names: list[str], evaluate: Evaluate) -> patches.Results:
    from r2t_lmeval.harness.answers import check_traces_stay_visible

    check_traces_stay_visible(run.model, run.apply_chat_template)
    _guard_output(run, lambda: None)
    results = evaluate()
    if results is None:
        return None
    for name in names:
        # Stock models give no token counts, and the Weights & Biases logger expects every metric that is listed.
        config, reported = results["configs"][name], results["results"][name]
        config["metric_list"] = [each for each in config["metric_list"] if f"{each['metric']},none" in reported]
    return results


def _guard_output(run: Evaluation, when_all_is_saved: Callable[[], None]) -> None:
    """Find out now that the results could not be saved, and fail later if they are not."""
    if run.output_folder is None or run.model.rank != 0:
        return
    trial = run.output_folder / ".write-test"
    write_atomically(trial, bytes(MEGABYTE))
    trial.unlink(missing_ok=True)
    patches.insist_on_saving(run.tracker, when_all_is_saved)


def _complete_sample(sample: dict[str, Any], repeats: int) -> None:
    """Log the prompts as the model read them and, on any task, what it generated."""
    from r2t_lmeval.harness.answers import Generation, describe_generation
    from r2t_lmeval.harness.messages import Response

    generations: list[Generation] = []
    for index, responses in enumerate(sample["resps"]):
        if isinstance(responses[0], Response):
            sample["arguments"][index] = (responses[0].prompt, *sample["arguments"][index][1:])
            generations += map(describe_generation, responses[:repeats])  # Several processes pad with more.
    if generations:
        sample.setdefault("generations", generations)
        sample["prompt_hash"] = hash_string(sample["arguments"][0][0])
