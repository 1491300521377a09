"""Faults that a task shows before any request is made."""

import logging

import transformers
from lm_eval.api.task import Task

from r2t_lmeval.engines.settings import budget_in, resolve_settings
from r2t_lmeval.errors import R2TError
from r2t_lmeval.harness import patches

logger = logging.getLogger(__name__)


def check_task(name: str, task: Task, *, model: str, takes_images: bool, allows_prefix: bool) -> None:
    if getattr(task, "MULTIMODAL", False) and not takes_images:
        raise media_refusal(name, model)
    if task.OUTPUT_TYPE != "generate_until":
        return
    resolve_settings(task.config.generation_kwargs or {}, transformers.GenerationConfig(), default_budget=1)
    budget_in(patches.cli_gen_kwargs(task))
    if (task.config.metadata or {}).get("repeats", task.config.repeats) != task.config.repeats:
        logger.warning("%s is not an r2t task, so it ignores `repeats` and is scored on one sample.", name)
    if task.config.gen_prefix and not allows_prefix:
        raise R2TError(
            f"{name} begins the assistant's answer (gen_prefix). That cannot be primed, and the baseline needs "
            "--apply_chat_template for it. Use a variant of the task without gen_prefix."
        )


def media_refusal(task: str, model: str) -> R2TError:
    return R2TError(
        f"{task} has images or audio, which {model} cannot be given. "
        "Images need a vision model: choose one, or drop the task."
    )
