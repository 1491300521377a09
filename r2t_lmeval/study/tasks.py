"""lm-eval's tasks outside a run of lm-eval: loading them, fitting a rotation on them, and probing on them."""

import json
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import zip_longest

import numpy as np
import torch
from accelerate.utils import broadcast_object_list, gather_object
from lm_eval.api.instance import Instance
from lm_eval.api.metrics import mean
from lm_eval.api.task import Task
from lm_eval.evaluator_utils import get_sample_size
from lm_eval.tasks import TaskManager

from r2t_lmeval.digest import digest
from r2t_lmeval.engines.protocol import Completion, Request
from r2t_lmeval.errors import R2TError, check_choice
from r2t_lmeval.files import shipped_folder
from r2t_lmeval.harness.primed_lm import PrimedLM
from r2t_lmeval.harness.prompts import benchmark_of, questions_of
from r2t_lmeval.harness.task import R2TTask
from r2t_lmeval.method.fit import Traces, fit_pairs, keep_traces
from r2t_lmeval.method.primer import Method
from r2t_lmeval.method.probe import PROBLEMS, ProbeResult
from r2t_lmeval.method.rotation import Rotation, Source
from r2t_lmeval.study.options import RunOptions, TaskSpec

KeptTraces = tuple[Traces, list[Instance]]  # With their problems.


@dataclass(frozen=True, eq=False)
class LoadedTask:
    spec: TaskSpec
    options: RunOptions
    task: Task

    @cached_property
    def problems(self) -> int:
        """How many are within `--limit`."""
        total = len(self.task.eval_docs)
        return min(total, get_sample_size(self.task, self.options.limit) or total)

    @cached_property
    def benchmark(self) -> str:
        return benchmark_of(self.spec.task, self.task.eval_docs[0])

    def instances(self, model: PrimedLM, indices: Sequence[int] | None = None) -> list[Instance]:
        """What lm-eval would ask `model`, once for each problem: those at `indices`, or all within `--limit`."""
        self.task.set_fewshot_seed(self.options.seed[3])
        self.task.build_all_requests(
            limit=self.problems if indices is None else None,
            samples=indices,
            system_instruction=self.options.system_instruction,
            apply_chat_template=True,
            fewshot_as_multiturn=True,
            chat_template=model.apply_chat_template,
        )
        return list(self.task.instances)

    def requests(self, model: PrimedLM) -> list[Request]:
        """What a run would ask of the engine. lm-eval repeats an instance for each of its samples."""
        if model.method.rotation:
            model.builder.priming.prepare(questions_of(self.task))
        return model.compose([instance for instance in self.instances(model) for _ in range(instance.repeats)])


def begin_run(model: PrimedLM, tasks: Sequence[LoadedTask]) -> None:
    """Do what lm-eval does before it asks `model` anything of these tasks."""
    options = tasks[0].options
    torch.manual_seed(options.seed[2])
    by_label = {each.spec.label: each.task for each in tasks}
    model.begin_run(by_label, apply_chat_template=True, system_instruction=options.system_instruction)


def load_all(specs: Sequence[TaskSpec], options: RunOptions, *, groups: bool = False) -> list[LoadedTask]:
    """Return each single task that `specs` name. No two have the same label."""
    loaded: dict[str, LoadedTask] = {}
    for spec in specs:
        for name, task in _load_tasks(spec, options, groups).items():
            single = replace(spec, task=name)
            if single.label in loaded:
                raise R2TError(
                    f"{single.label} is named twice. List each task once, and give files different names. In a recipe, "
                    "a task can have a `name` of its own."
                )
            loaded[single.label] = LoadedTask(single, options, task)
    return list(loaded.values())


def _load_tasks(spec: TaskSpec, options: RunOptions, groups: bool) -> dict[str, Task]:
    """Return the tasks that `spec` names (several, for a tag or group), set up and checked."""
    python_seed, numpy_seed, torch_seed, fewshot_seed = options.seed
    random.seed(python_seed)
    np.random.seed(numpy_seed)
    torch.manual_seed(torch_seed)

    metadata = json.dumps(options.metadata | spec.metadata)
    manager = _manager(options.include_path, metadata, built_in=False)
    if spec.task not in manager.all_tasks or spec.task in manager.all_groups:  # A group may hold built-in tasks.
        manager = _manager(options.include_path, metadata, built_in=True)
        check_choice("task", spec.task, manager.all_tasks)
    if spec.task in manager.all_groups and not groups:
        raise R2TError(f"{spec.task} is a group, whose settings a cell of one task would lose. List its tasks instead.")
    tasks = manager.load([spec.task])["tasks"]
    for name, task in tasks.items():
        if task.OUTPUT_TYPE != "generate_until":
            raise R2TError(f"{name} is a {task.OUTPUT_TYPE} task. Rotate2Think needs tasks that generate text.")
        if spec.repeats != 1 and not isinstance(task, R2TTask):
            raise R2TError(f"{name} cannot be repeated: only the r2t tasks score several samples. Give it repeats: 1.")
        if getattr(task, "UNSAFE_CODE", False) and not options.confirm_run_unsafe_code:
            raise R2TError(f"{name} runs code that the model writes. Pass --confirm_run_unsafe_code to allow that.")
        task.set_config("generation_kwargs", options.gen_kwargs, update=True)
        task.set_config("num_fewshot", task.config.num_fewshot or 0)
        task.set_fewshot_seed(fewshot_seed)
        if isinstance(task, R2TTask):
            task.check_runnable()
    return tasks


@cache
def _manager(include_path: str | None, metadata: str, *, built_in: bool) -> TaskManager:
    paths = [] if built_in else [str(shipped_folder("tasks"))]  # The plugin adds ours to the built-in ones.
    if include_path:
        paths.append(include_path)
    return TaskManager(include_path=paths, include_defaults=built_in, metadata=json.loads(metadata))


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
    chosen = []
    for loaded in tasks:
        shuffled = sorted((digest(loaded.options.seed[2], index), index) for index in range(loaded.problems))
        loaded.task.set_config("repeats", 1)
        chosen += [(loaded, each) for each in loaded.instances(model, sorted(index for _, index in shuffled[:count]))]
    completions, are_right = zip(*_try_problems(model, chosen), strict=True)
    kept = keep_traces(completions, are_right, kind, model.builder.delimiters)

    sources = []
    for loaded in tasks:
        tried = {index for index, (owner, _) in enumerate(chosen) if owner is loaded}
        wordings = sorted({question.origin.wording for question in questions_of(loaded.task)})
        sources.append(Source(loaded.spec.label, loaded.benchmark, len(tried), len(tried.intersection(kept)), wordings))
    embeddings = np.array([completions[index].thinking_embedding for index in kept])
    return Traces(model.pipeline.model.name, kind, embeddings, sources), [chosen[index][1] for index in kept]


def fit_rotation(model: PrimedLM, kept: KeptTraces, settings: str = "") -> Rotation:
    """Pair the traces with e_in of `model`, in the mode that it is set to."""
    traces, instances = kept
    rotation = fit_pairs(model.pipeline, model.builder, model.prompts(instances), traces, settings)
    return broadcast_object_list([rotation])[0]  # Other hardware would round differently.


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
    return [outcome for _, outcome in sorted(gather_object(outcomes), key=lambda each: each[0])]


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


def probed_tasks(tasks: Sequence[LoadedTask]) -> list[LoadedTask]:
    """Chosen by their content, so that the order in which they were listed does not change a result."""
    return sorted(tasks, key=lambda each: each.benchmark)[:PROBLEMS]


def probe(
    model: PrimedLM, tasks: Sequence[LoadedTask], methods: Mapping[str, Method], *, only_saved: bool = False
) -> dict[str, ProbeResult]:
    """Try the `methods` that have a think block on the first problems of `tasks`, whose run must have begun."""
    methods = {name: method for name, method in methods.items() if method.spec.has_block}
    if not methods:
        return {}
    by_task = [each.instances(model, list(range(min(PROBLEMS, each.problems)))) for each in probed_tasks(tasks)]
    instances = [instance for turn in zip_longest(*by_task) for instance in turn if instance]
    return model.probe([each.task for each in probed_tasks(tasks)], instances, methods, only_saved=only_saved)
