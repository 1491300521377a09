"""From lm-eval's tasks and instances to prompts. Nothing here runs the model, or changes what it is given."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.task import Task
from transformers import GenerationConfig

from r2t_lmeval.engines.settings import BUDGET_NAMES, MAX_TRACE_TOKENS, Settings, budget_in, resolve_settings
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
    def of(cls, text: str, messages: list[dict[str, Any]], add_generation_prompt: bool) -> "Conversation":
        conversation = cls(text)
        conversation.messages, conversation.add_generation_prompt = messages, add_generation_prompt
        return conversation


@dataclass(frozen=True)
class PromptMaker:
    builder: RequestBuilder
    generation_config: GenerationConfig
    default_budget: int
    is_padded: bool  # With several processes, lm-eval repeats the last instance to even out their shares.
    # For the run's stock tasks: the budget that was given in --gen_kwargs, or None where there is none.
    cli_budgets: Mapping[str, object] = field(default_factory=dict)

    def make(self, instances: Sequence[Instance]) -> list[tuple[Prompt, list[int]]]:
        """Return each distinct instance's prompt, and where it occurs. lm-eval repeats an instance for each sample."""
        occurrences: dict[tuple[object, ...], list[int]] = {}
        for index, instance in enumerate(instances):
            key = instance.task_name, instance.doc_id, instance.idx, instance.args[0], repr(instance.args[1:])
            occurrences.setdefault(key, []).append(index)
        prompts = []
        for indices in occurrences.values():
            instance = instances[indices[0]]
            samples = instance.repeats if self.is_padded else len(indices)
            prompts.append((self._prompt(instance, samples), indices))
        return prompts

    def _prompt(self, instance: Instance, samples: int) -> Prompt:
        given, images = instance.args[0], images_of(instance)
        chat, thinking = self.builder.chat, self.builder.thinking

        def render(messages: list[dict[str, Any]], **options: bool) -> str:
            return chat.render(messages, thinking=thinking, images=len(images), **options)

        prefill = None
        if isinstance(given, Conversation):
            text = render(given.messages, add_generation_prompt=given.add_generation_prompt)
            if not given.add_generation_prompt:
                prefill = render(given.messages[:-1]), given.messages[-1]["content"]
        else:
            text = given if chat.is_rendered(given) else render([{"role": "user", "content": given}])
        settings = self._settings(instance, thinking and not prefill)
        return Prompt(text, question_of(instance), settings, range(samples), images, prefill)

    def _settings(self, instance: Instance, thinking: bool) -> Settings:
        arguments = instance.args[1]
        budget = self.cli_budgets.get(instance.task_name)
        if budget is not None:
            arguments = arguments | dict.fromkeys(BUDGET_NAMES, budget)
        settings = resolve_settings(arguments, self.generation_config, self.default_budget)
        if thinking and budget is None and instance.task_name in self.cli_budgets:
            return replace(settings, trace_budget=MAX_TRACE_TOKENS)  # The task's own was meant for an answer.
        return settings


def images_of(instance: Instance) -> list[Any]:
    images = instance.args[2].get("visual", []) if len(instance.args) > 2 else []
    return list(images) if isinstance(images, list | tuple) else [images]


def benchmark_of(task: str, doc: dict[str, Any]) -> str:
    stock_name = next((STOCK_NAMES[word] for word in task.split("_") if word in STOCK_NAMES), task)
    return doc.get(BENCHMARK_FIELD) or stock_name


def question_of(instance: Instance) -> Question:
    return _question_in(instance.task_name or "an unnamed task", instance.doc or {}, instance.args[0])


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
