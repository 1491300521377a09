"""From lm-eval's tasks and instances to prompts. Nothing here runs the model, or changes what it is given."""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.task import Task
from transformers import GenerationConfig

from r2t_lmeval.engines.settings import Settings, budget_in, resolve_settings
from r2t_lmeval.errors import R2TError
from r2t_lmeval.harness import patches
from r2t_lmeval.harness.answers import BENCHMARK_FIELD
from r2t_lmeval.method.leave_out import Question
from r2t_lmeval.method.prompt import Prompt, RequestBuilder, open_prefill_refusal
from r2t_lmeval.method.spec import MethodSpec
from r2t_lmeval.problems import problem_text

logger = logging.getLogger(__name__)

# lm-eval's own tasks on the same data as ours, by a word of their names.
STOCK_NAMES = {"aime25": "aime25", "aime26": "aime26", "gpqa": "gpqa_diamond"}


class Conversation(str):
    """A rendered prompt that remembers its messages, so that it can be rendered again for a mode or with images."""

    messages: list[dict[str, Any]]
    add_generation_prompt: bool

    @classmethod
    def of(cls, text: str, messages: list[dict[str, Any]], add_generation_prompt: bool) -> Conversation:
        conversation = cls(text)
        conversation.messages, conversation.add_generation_prompt = messages, add_generation_prompt
        return conversation


def occurrences(instances: Sequence[Instance]) -> list[list[int]]:
    """Where each distinct instance occurs. lm-eval repeats an instance for each of its samples."""
    found: dict[tuple[object, ...], list[int]] = {}
    for index, instance in enumerate(instances):
        key = instance.task_name, instance.doc_id, instance.idx, instance.args[0], repr(instance.args[1:])
        found.setdefault(key, []).append(index)
    return list(found.values())


def prompt_of(instance: Instance, builder: RequestBuilder, settings: Settings, samples: int) -> Prompt:
    given, images = instance.args[0], instance.args[2].get("visual", []) if len(instance.args) > 2 else []
    images = list(images) if isinstance(images, list | tuple) else [images]
    render = partial(builder.chat.render, thinking=builder.thinking, images=len(images))
    prefill = None
    if isinstance(given, Conversation):
        text = render(given.messages, add_generation_prompt=given.add_generation_prompt)
        if not given.add_generation_prompt:
            prefill = render(given.messages[:-1]), given.messages[-1]["content"]
    else:
        text = given if builder.chat.is_rendered(given) else render([{"role": "user", "content": given}])
    if prefill or not builder.thinking:  # No trace is to come.
        settings = replace(settings, trace_budget=None)
    question = _question_in(instance.task_name or "an unnamed task", instance.doc or {}, given)
    return Prompt(text, question, settings, range(samples), images, prefill)


def benchmark_of(task: str, doc: dict[str, Any]) -> str:
    stock_name = next((STOCK_NAMES[word] for word in task.split("_") if word in STOCK_NAMES), task)
    return doc.get(BENCHMARK_FIELD) or stock_name


def questions_of(task: Task) -> list[Question]:
    """All of a task's problems, whatever --limit is."""
    # Not eval_docs, which some tasks shuffle afresh from the global random stream.
    return [_question_in(task.task_name, doc) for doc in getattr(task, "task_docs", [])]


def check_task(name: str, task: Task, *, model: str, takes_images: bool, spec: MethodSpec | None = None) -> None:
    """Raise the faults that a task shows before any request is made."""
    if getattr(task, "MULTIMODAL", False) and not takes_images:
        raise media_refusal(name, model)
    if task.OUTPUT_TYPE != "generate_until":
        return
    resolve_settings(task.config.generation_kwargs or {}, GenerationConfig(), default_budget=1)
    budget_in(patches.cli_gen_kwargs(task))
    if (task.config.metadata or {}).get("repeats", task.config.repeats) != task.config.repeats:
        logger.warning("%s is not an r2t task, so it ignores `repeats` and is scored on one sample.", name)
    if task.config.gen_prefix and spec and spec.has_block and spec.layout == "open":
        raise open_prefill_refusal(name)


def media_refusal(task: str, model: str) -> R2TError:
    return R2TError(
        f"{task} has images or audio, which {model} cannot be given. "
        "Images need a vision model: choose one, or drop the task."
    )


def _question_in(task: str, doc: dict[str, Any], prompt: str = "") -> Question:
    if problem_text(doc) is not None:
        return Question.of(benchmark_of(task, doc), doc)
    texts = {name.lower(): value for name, value in doc.items() if isinstance(value, str)}
    return Question.of(benchmark_of(task, doc), json.dumps(texts, sort_keys=True) if texts else prompt)
