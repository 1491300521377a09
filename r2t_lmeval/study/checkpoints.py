"""One checkpoint in memory at a time, loaded only when another is asked for."""

import filecmp
import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from transformers.utils import cached_file

from r2t_lmeval.engines.cache import Store
from r2t_lmeval.engines.delimiters import Delimiters
from r2t_lmeval.engines.protocol import Listener
from r2t_lmeval.errors import R2TError
from r2t_lmeval.harness.primed_lm import PrimedLM
from r2t_lmeval.harness.prompts import check_task
from r2t_lmeval.method.primer import Method, RotationLike
from r2t_lmeval.method.prompt import SAMPLE_QUESTION, Chat, load_tokenizer, takes_images
from r2t_lmeval.method.rotation import Rotation
from r2t_lmeval.method.spec import MethodSpec, Mode
from r2t_lmeval.study.backends import open_checkpoint
from r2t_lmeval.study.options import RunOptions
from r2t_lmeval.study.task_loading import LoadedTask

logger = logging.getLogger(__name__)


class Checkpoints:
    def __init__(self, models: Mapping[Mode, str], options: RunOptions, cache_prefix: Path) -> None:
        """`models` names each mode's checkpoint. All that can be is checked at once, without their weights."""
        self.models = models
        self.observer: Listener | None = None  # Of what they generate.
        self._options = options
        self._cache_prefix = cache_prefix
        self._loaded: dict[str, PrimedLM] = {}
        self._resources = ExitStack()  # Of the one that is loaded.
        self._checkpoints = {name: open_checkpoint(name, options) for name in dict.fromkeys(models.values())}
        self._widths = {name: each.config.get_text_config().hidden_size for name, each in self._checkpoints.items()}
        if len(set(self._widths.values())) > 1:
            raise R2TError(f"The two checkpoints differ in width: {self._widths}. Use two variants of one model.")
        arguments = options.model_args
        self._chats = {
            name: Chat(
                load_tokenizer(arguments.get("tokenizer", name), **checkpoint.location),
                template_args=arguments.get("chat_template_args"),
            )
            for name, checkpoint in self._checkpoints.items()
        }
        if "base" in models:
            self._check_has_base_mode()

    def check_can_run(self, tasks: Sequence[LoadedTask]) -> None:
        for name, checkpoint in self._checkpoints.items():
            has_vision = takes_images(checkpoint.config)
            for each in tasks:
                check_task(each.spec.label, each.task, model=name, takes_images=has_vision)

    def check_width(self, mode: Mode, rotation: Rotation) -> None:
        name = self.models[mode]
        if rotation.width != self._widths[name]:
            raise R2TError(
                f"The rotation has width {rotation.width}, but {name} has width {self._widths[name]}. "
                f"Fit one for this model: r2t fit --model {name} ..."
            )

    def check_modes_differ(self) -> None:
        """Refuse to run one prompt on one checkpoint as both Base and Reasoning."""
        base, reasoning = self.models["base"], self.models["reasoning"]
        instruction = self._options.system_instruction
        messages = [{"role": "system", "content": instruction}] if instruction else []
        messages.append({"role": "user", "content": SAMPLE_QUESTION})
        base_prompt = self._chats[base].render(messages, thinking=False)
        if base_prompt == self._chats[reasoning].render(messages, thinking=True) and self._has_one_checkpoint():
            raise R2TError(
                f"{base} gets the same prompt with thinking on and off, so Base and Reasoning would be one run. Name "
                "a variant that thinks as `reasoning_model` and one that does not as `model`. If this one always "
                "thinks, add `modes: [reasoning]`. A system instruction must not set the mode itself."
            )

    def warn_if_it_may_not_think(self) -> None:
        """A fit needs traces, and fails if it gets none. Some models write them with no sign in their template."""
        name, delimiters = self.models["reasoning"], self.delimiters("reasoning")
        if not self._chats[name].can_think(delimiters):
            logger.warning(
                "The chat template of %s has no thinking mode. Unless the model writes %s unasked, no trace will be "
                "kept: stop now, and name a variant that thinks as the reasoning model.",
                name,
                delimiters.close_marker,
            )

    def delimiters(self, mode: Mode) -> Delimiters:
        """Those of an unprimed run."""
        spec = self.method(mode).spec
        return self._chats[self.models[mode]].family.overridden(spec.think_open, spec.think_close)

    def method(self, mode: Mode, rotation: RotationLike = None, **chosen: object) -> Method:
        arguments = self._options.model_args
        shared = {name: arguments[name] for name in MethodSpec.shared_fields() if name in arguments}
        return Method.load(rotation, **shared | chosen, enable_thinking=mode == "reasoning")

    def get(self, mode: Mode, method: Method | None = None) -> PrimedLM:
        """The model for `mode`, unprimed unless `method` primes it. Do not keep it: the next may replace it."""
        name = self.models[mode]
        if name not in self._loaded:
            self.close()
            self._loaded[name] = self._resources.enter_context(self._checkpoints[name].load())
            self._loaded[name].use_store(Store.for_rank(self._cache_prefix, self._loaded[name].rank))
        model = self._loaded[name]
        model.pipeline.observer = self.observer
        model.configure(method or self.method(mode))
        return model

    def close(self) -> None:
        """Free the memory and the processes of the checkpoint that is loaded."""
        self._loaded.clear()
        self._resources.close()

    def _check_has_base_mode(self) -> None:
        name = self.models["base"]
        if self._chats[name].always_thinks(self.delimiters("base")):
            raise R2TError(
                f"{name} cannot turn thinking off, so it has no Base mode. Give its non-thinking variant as the model, "
                "and this one as the reasoning model, or run Reasoning mode alone."
            )

    def _has_one_checkpoint(self) -> bool:
        """Under one name or two. Comparing files stops at their first difference."""
        if self.models["base"] == self.models["reasoning"]:
            return True
        base, reasoning = self._weight_files(self.models["base"]), self._weight_files(self.models["reasoning"])
        if not base or len(base) != len(reasoning):
            return False
        pairs = zip(base, reasoning, strict=True)
        return all(one.samefile(other) or filecmp.cmp(one, other, shallow=False) for one, other in pairs)

    def _weight_files(self, name: str) -> list[Path]:
        """Those that are on this machine."""
        config = cached_file(name, "config.json", **self._checkpoints[name].location)
        return sorted(Path(config).parent.glob("*.safetensors")) if config else []
