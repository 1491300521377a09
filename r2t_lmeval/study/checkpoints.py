"""Each mode's checkpoint: what can be checked without its weights, and one of them in memory at a time."""

import filecmp
import gc
import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import torch
from transformers.utils import cached_file

from r2t_lmeval.engines.cache import Store
from r2t_lmeval.engines.devices import warn_of_unusable_gpu
from r2t_lmeval.engines.protocol import Listener
from r2t_lmeval.errors import R2TError, check_count
from r2t_lmeval.harness.model import R2TLM, engine_options, location, read_config
from r2t_lmeval.harness.primed_lm import PrimedLM
from r2t_lmeval.harness.prompts import check_task, questions_of
from r2t_lmeval.method.primer import Method, Priming, RotationLike
from r2t_lmeval.method.prompt import SAMPLE_QUESTION, Chat, load_tokenizer, takes_images
from r2t_lmeval.method.spec import MethodSpec, Mode
from r2t_lmeval.study.options import RunOptions
from r2t_lmeval.study.tasks import LoadedTask, grading_metric

logger = logging.getLogger(__name__)


class Checkpoint:
    """One whose arguments have been checked, and whose weights have not been read. vLLM is imported only if chosen."""

    def __init__(self, name: str, options: RunOptions, shared: MethodSpec) -> None:
        self.name = name
        self.arguments = options.model_args | options.hardware | {"rotation": None}
        if options.backend == "vllm":
            from r2t_lmeval.harness.vllm_arguments import check_vllm_arguments

            checked = check_vllm_arguments(name, self.arguments)
            config, self._location = checked.config, checked.location
        else:
            config, self._location = read_config(name, self.arguments), location(self.arguments)
            engine_options(self.arguments)
            warn_of_unusable_gpu()
        self.width, self.has_vision = config.get_text_config().hidden_size, takes_images(config)
        tokenizer = load_tokenizer(options.model_args.get("tokenizer", name), **self._location)
        self.chat = Chat(tokenizer, template_args=options.model_args.get("chat_template_args") or {})
        self.delimiters = self.chat.family.overridden(shared.think_open, shared.think_close)

    def has_weights_of(self, other: Checkpoint) -> bool:
        """Under one name or two. Comparing files stops at their first difference."""
        ours, theirs = self._weight_files(), other._weight_files()
        if self.name == other.name or not ours or len(ours) != len(theirs):
            return self.name == other.name
        return all(a.samefile(b) or filecmp.cmp(a, b, shallow=False) for a, b in zip(ours, theirs, strict=True))

    def _weight_files(self) -> list[Path]:
        """Those that are on this machine."""
        config = cached_file(self.name, "config.json", **self._location)
        return sorted(Path(config).parent.glob("*.safetensors")) if config else []


class Checkpoints:
    def __init__(self, models: Mapping[Mode, str], options: RunOptions, cache_prefix: Path) -> None:
        """`models` names each mode's checkpoint."""
        self._shared = {key: value for key, value in options.model_args.items() if key in MethodSpec.shared_fields()}
        by_name = {name: Checkpoint(name, options, MethodSpec.parse(self._shared)) for name in set(models.values())}
        self.of = {mode: by_name[name] for mode, name in models.items()}
        self.observer: Listener | None = None  # Of what they read and generate.
        self._options = options
        self._cache_prefix = cache_prefix
        self._loaded: dict[str, PrimedLM] = {}
        self._resources = ExitStack()  # Of the one that is loaded.
        widths = {name: each.width for name, each in by_name.items()}
        if len(set(widths.values())) > 1:
            raise R2TError(f"The two checkpoints differ in width: {widths}. Use two variants of one model.")
        if (base := self.of.get("base")) and base.chat.always_thinks(base.delimiters):
            raise R2TError(
                f"{base.name} cannot turn thinking off, so it has no Base mode. Give its non-thinking variant as the "
                "model, and this one as the reasoning model, or run Reasoning mode alone."
            )

    def check_can_run(self, mode: Mode, tasks: Sequence[LoadedTask], method: Method | None = None) -> None:
        """Raise what the mode's model would raise once it was loaded, and given these tasks under `method`."""
        checkpoint, method = self.of[mode], method or self.method(mode)
        name, width, rotation = checkpoint.name, checkpoint.width, method.rotation
        if rotation and rotation.width != width:
            raise R2TError(
                f"The rotation has width {rotation.width}, but {name} has width {width}. "
                f"Fit one for this model: r2t fit --model {name} ..."
            )
        check_count("drop_outliers", method.spec.drop_outliers, 0, width - 1)
        priming = Priming(method)
        for each in tasks:
            if each.options.system_instruction:
                checkpoint.chat.check_keeps_system_message()
            check_task(each.spec.label, each.task, model=name, takes_images=checkpoint.has_vision, spec=method.spec)
            priming.prepare(questions_of(each.task) if rotation else [])

    def check_can_fit(self, tasks: Sequence[LoadedTask]) -> None:
        """A fit needs traces, and fails if it gets none. Some models write them with no sign in their template."""
        reasoning = self.of["reasoning"]
        if not reasoning.chat.can_think(reasoning.delimiters):
            logger.warning(
                "The chat template of %s has no thinking mode. Unless the model writes %s unasked, no trace will be "
                "kept: stop now, and name a variant that thinks as the reasoning model.",
                reasoning.name,
                reasoning.delimiters.close_marker,
            )
        for mode in self.of:
            self.check_can_run(mode, tasks)
        for each in tasks:
            grading_metric(each)

    def check_modes_differ(self) -> None:
        """Refuse to run one prompt on one checkpoint as both Base and Reasoning."""
        base, reasoning, instruction = self.of["base"], self.of["reasoning"], self._options.system_instruction
        messages = [{"role": "system", "content": instruction}] if instruction else []
        messages.append({"role": "user", "content": SAMPLE_QUESTION})
        has_one_prompt = base.chat.render(messages, thinking=False) == reasoning.chat.render(messages, thinking=True)
        if has_one_prompt and base.has_weights_of(reasoning):
            raise R2TError(
                f"{base.name} gets the same prompt with thinking on and off, so Base and Reasoning would be one run. "
                "Name a variant that thinks as `reasoning_model` and one that does not as `model`. If this one always "
                "thinks, add `modes: [reasoning]`. A system instruction must not set the mode itself."
            )

    def method(self, mode: Mode, rotation: RotationLike = None, **chosen: object) -> Method:
        return Method.load(rotation, **self._shared | chosen, enable_thinking=mode == "reasoning")

    def get(self, mode: Mode, method: Method | None = None) -> PrimedLM:
        """The model for `mode`, unprimed unless `method` primes it. Do not keep it: the next may replace it."""
        name = self.of[mode].name
        if name not in self._loaded:
            self.close()
            self._loaded[name] = self._load(self.of[mode])
            self._loaded[name].use_store(Store.for_rank(self._cache_prefix, self._loaded[name].rank))
        model = self._loaded[name]
        model.pipeline.observer = self.observer
        model.configure(method or self.method(mode))
        return model

    def close(self) -> None:
        self._loaded.clear()
        self._resources.close()
        if torch.cuda.is_available():
            torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()

    def _load(self, checkpoint: Checkpoint) -> PrimedLM:
        if self._options.backend != "vllm":
            return R2TLM(checkpoint.name, **checkpoint.arguments)
        from r2t_lmeval.harness.vllm_model import VLLMR2T

        return self._resources.enter_context(closing(VLLMR2T(checkpoint.name, **checkpoint.arguments)))
