"""A fit on lm-eval's tasks: choosing their problems, and grading the traces on every process."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from accelerate.utils import broadcast_object_list, gather_object
from lm_eval.api.instance import Instance
from lm_eval.api.metrics import mean

from r2t_lmeval.digest import digest
from r2t_lmeval.engines.protocol import Completion
from r2t_lmeval.errors import R2TError
from r2t_lmeval.harness.primed_lm import PrimedLM
from r2t_lmeval.harness.prompts import questions_of
from r2t_lmeval.method.fit import Traces, fit_pairs, keep_traces
from r2t_lmeval.method.rotation import Rotation
from r2t_lmeval.method.rotation_file import Source
from r2t_lmeval.study.task_loading import LoadedTask, begin_run


@dataclass(frozen=True)
class KeptTraces:
    traces: Traces
    instances: list[Instance]  # Their problems.


def grading_metric(loaded: LoadedTask) -> str:
    """The task's first metric that scores each problem, higher being better."""
    for name, aggregation in loaded.task.aggregation().items():
        if aggregation is mean and loaded.task.higher_is_better().get(name):
            return name
    raise R2TError(f"{loaded.spec.label} has no metric that says whether one answer is right. Fit on a task that has.")


def collect_traces(
    model: PrimedLM, tasks: Sequence[LoadedTask], count: int | None, kind: str = "correct"
) -> KeptTraces:
    """Generate, in reasoning mode and unprimed, the first sample of `count` problems of each task."""
    begin_run(model, tasks)
    chosen = [(loaded, instance) for loaded in tasks for instance in _choose_problems(model, loaded, count)]
    completions, are_right = zip(*_try_problems(model, chosen), strict=True)
    kept = keep_traces(completions, are_right, kind, model.builder.delimiters)

    sources = []
    for loaded in tasks:
        tried = {index for index, (owner, _) in enumerate(chosen) if owner is loaded}
        wordings = sorted({question.origin.wording for question in questions_of(loaded.task)})
        sources.append(Source(loaded.spec.label, loaded.benchmark, len(tried), len(tried.intersection(kept)), wordings))
    embeddings = np.array([completions[index].thinking_embedding for index in kept])
    return KeptTraces(
        Traces(model.pipeline.model.name, kind, embeddings, sources), [chosen[index][1] for index in kept]
    )


def fit_rotation(model: PrimedLM, kept: KeptTraces, settings: str = "") -> Rotation:
    """Pair the traces with e_in of `model`, in the mode that it is set to."""
    rotation = fit_pairs(model.pipeline, model.builder, model.prompts(kept.instances), kept.traces, settings)
    return broadcast_object_list([rotation])[0]  # Other hardware would round differently.


def _choose_problems(model: PrimedLM, loaded: LoadedTask, count: int | None) -> list[Instance]:
    shuffled = sorted(range(loaded.problems), key=lambda index: digest(loaded.options.seed[2], index))
    loaded.task.set_config("repeats", 1)
    return loaded.instances(model, sorted(shuffled[:count]))


def _try_problems(model: PrimedLM, chosen: Sequence[tuple[LoadedTask, Instance]]) -> list[tuple[Completion, bool]]:
    """Each process generates and grades a share, and all get every outcome."""
    share = range(model.rank, len(chosen), model.world_size)
    instances = [chosen[index][1] for index in share]
    for instance, response in zip(instances, model.generate_until(instances, pool=True), strict=True):
        instance.resps = [response]

    outcomes = []
    for loaded in dict.fromkeys(chosen[index][0] for index in share):
        own = {index: chosen[index][1] for index in share if chosen[index][0] is loaded}
        for index, is_right in zip(own, _grade(loaded, list(own.values())), strict=True):
            outcomes.append((index, (own[index].resps[0].completion, is_right)))
    by_index = dict(gather_object(outcomes))
    return [by_index[index] for index in range(len(chosen))]


def _grade(loaded: LoadedTask, instances: Sequence[Instance]) -> list[bool]:
    """An answer is right if it gets full marks under any of the task's filters."""
    task, metric = loaded.task, grading_metric(loaded)
    task._instances = instances
    task.apply_filters()

    def is_right(instance: Instance, filtered: object) -> bool:
        scores = task.process_results(instance.doc, [filtered])
        score = scores.get(metric, next(iter(scores.values())))  # A metric function may report under other names.
        return isinstance(score, int | float | np.number | np.bool_) and bool(score >= 1)

    return [any(is_right(each, filtered) for filtered in each.filtered_resps.values()) for each in instances]
