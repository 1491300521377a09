"""Loading generation tasks as `lm_eval` would, without indexing its thousands of built-in ones unless one is needed."""

import json
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
import torch
from lm_eval.api.instance import Instance
from lm_eval.api.task import Task
from lm_eval.evaluator_utils import get_sample_size
from lm_eval.tasks import TaskManager

from r2t_lmeval.errors import R2TError, check_choice
from r2t_lmeval.files import shipped_folder
from r2t_lmeval.harness.primed_lm import PrimedLM
from r2t_lmeval.harness.prompts import benchmark_of
from r2t_lmeval.harness.task import R2TTask
from r2t_lmeval.study.options import RunOptions, TaskSpec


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


def begin_run(model: PrimedLM, tasks: Sequence[LoadedTask]) -> None:
    """Do what lm-eval does before it asks `model` anything of these tasks."""
    torch.manual_seed(tasks[0].options.seed[2])
    model.begin_run({each.spec.label: each.task for each in tasks}, apply_chat_template=True)


def load_all(specs: Sequence[TaskSpec], options: RunOptions, *, groups: bool) -> list[LoadedTask]:
    """Return each single task that `specs` name. No two have the same label."""
    loaded: dict[str, LoadedTask] = {}
    for spec in specs:
        for name, task in load_tasks(spec, options, groups=groups).items():
            single = replace(spec, task=name)
            if single.label in loaded:
                raise R2TError(
                    f"{single.label} is named twice. List each task once, and give files different names. In a recipe, "
                    "a task can have a `name` of its own."
                )
            loaded[single.label] = LoadedTask(single, options, task)
    return list(loaded.values())


def load_tasks(spec: TaskSpec, options: RunOptions, *, groups: bool = False) -> dict[str, Task]:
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
