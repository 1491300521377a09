"""From lm-eval's instances to prompts. Nothing here runs the model, or changes what it is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from lm_eval.api.instance import Instance
from transformers import GenerationConfig

from r2t_lmeval.engines.settings import BUDGET_NAMES, MAX_TRACE_TOKENS, Settings, resolve_settings
from r2t_lmeval.harness.messages import Conversation
from r2t_lmeval.harness.origins import question_of
from r2t_lmeval.harness.task_checks import media_refusal
from r2t_lmeval.method.prompt import Prompt, RequestBuilder


@dataclass(frozen=True)
class PromptBuilder:
    builder: RequestBuilder
    generation_config: GenerationConfig
    default_budget: int
    model_name: str
    takes_images: bool
    is_padded: bool  # With several processes, lm-eval repeats the last instance to even out their shares.
    # For the run's stock tasks: the budget that was typed in --gen_kwargs, or None where there is none.
    typed_budgets: Mapping[str, object] = field(default_factory=dict)

    def build(self, instances: Sequence[Instance]) -> list[tuple[Prompt, list[int]]]:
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
        text, _, *media = instance.args
        if media and (set(media[0]) != {"visual"} or not self.takes_images):
            raise media_refusal(instance.task_name, self.model_name)
        images = media[0]["visual"] if media else []
        images = list(images) if isinstance(images, list | tuple) else [images]

        chat, thinking, prefilled = self.builder.chat, self.builder.thinking, False
        if isinstance(text, Conversation):
            prefilled = not text.add_generation_prompt
            text = chat.render(
                text.messages, thinking=thinking, images=len(images), add_generation_prompt=not prefilled
            )
        elif not chat.is_rendered(text):
            text = chat.render([{"role": "user", "content": text}], thinking=thinking, images=len(images))
        settings = self._settings(instance, thinking and not prefilled)
        return Prompt(text, question_of(instance), settings, range(samples), images, prefilled)

    def _settings(self, instance: Instance, thinking: bool) -> Settings:
        arguments = instance.args[1]
        typed = self.typed_budgets.get(instance.task_name)
        if typed is not None:
            arguments = arguments | dict.fromkeys(BUDGET_NAMES, typed)
        settings = resolve_settings(arguments, self.generation_config, self.default_budget)
        if thinking and typed is None and instance.task_name in self.typed_budgets:
            return replace(settings, trace_budget=MAX_TRACE_TOKENS)  # The task's own was meant for an answer.
        return settings
