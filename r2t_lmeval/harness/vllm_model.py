"""`--model vllm-r2t`: a model on vLLM under the method."""

import os
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import Any

import transformers
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM

from r2t_lmeval.harness.vllm_arguments import VLLM_VERSION, check_vllm_arguments, require_vllm

require_vllm()  # Before the imports that would fail without it.
# ruff: noqa: E402

from lm_eval.models.vllm_causallms import VLLM
from vllm.platforms import current_platform

from r2t_lmeval.engines.sequence import Vocabulary
from r2t_lmeval.engines.vllm import lifetime
from r2t_lmeval.engines.vllm.driver import Driver
from r2t_lmeval.engines.vllm.engine import VLLMEngine
from r2t_lmeval.engines.vllm.parameters import VLLMGenerationConfig
from r2t_lmeval.engines.vllm.selfcheck import check_engine
from r2t_lmeval.engines.vllm.weights import CheckpointInfo
from r2t_lmeval.errors import R2TError
from r2t_lmeval.harness.model import load_processor
from r2t_lmeval.harness.primed_lm import PrimedLM
from r2t_lmeval.method.primer import Method
from r2t_lmeval.method.prompt import takes_images


class _StockVLLM(VLLM):
    """`vllm`, with the template's arguments in one place, as `hf` has them."""

    chat_template_args: dict[str, object]

    @property
    def max_length(self) -> int:
        """The engine's, since max_model_len=-1 leaves the choice to it."""
        return self.model.llm_engine.model_config.max_model_len

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        """In either mode, as with `hf-r2t`. Stock refuses them when thinking is on."""
        return TemplateLM.loglikelihood(self, requests, disable_tqdm)

    def take_template_args(self, arguments: Mapping[str, object]) -> None:
        """Stock passes two of them by name."""
        self.chat_template_args = dict(arguments)
        self.enable_thinking = self.chat_template_args.pop("enable_thinking", None)
        self.hf_chat_template = self.chat_template_args.pop("chat_template", None)


class VLLMR2T(PrimedLM, _StockVLLM):
    """Takes the arguments of `vllm`, and the method's. docs/vllm.md has the exceptions."""

    def __init__(self, pretrained: str | os.PathLike[str] | None = None, **arguments: Any) -> None:
        self._arguments = checked = check_vllm_arguments(pretrained, arguments)
        self.MULTIMODAL = takes_images(checked.config)
        auto_class = transformers.AutoModelForImageTextToText if self.MULTIMODAL else transformers.AutoModelForCausalLM
        weights = CheckpointInfo(checked.pretrained, checked.config, auto_class, checked.location)
        self._commit = weights.commit
        if checked.method.rotation:
            checked.method.rotation.check_model(weights)  # vLLM takes minutes to start.

        with ExitStack() as resources:
            resources.enter_context(lifetime.watched())
            resources.callback(self._shut_down)
            self._start_vllm()
            driver = Driver(self.model.llm_engine)
            check_engine(driver, self.model.llm_engine.vllm_config, weights, self.tokenizer)
            engine = VLLMEngine(driver, Vocabulary(self.tokenizer), self._describe(weights), self.max_length)
            self.start(engine, checked.method, arguments.get("chat_template_args") or {})
            self._resources = resources.pop_all()

    def close(self) -> None:
        """Free the GPUs and end vLLM's processes."""
        self._resources.close()

    def configure(self, method: Method) -> None:
        super().configure(method)
        self.take_template_args(self.chat_template_args)

    @cached_property
    def generation_config(self) -> transformers.GenerationConfig:
        where = {name: value for name, value in self._arguments.location.items() if name != "trust_remote_code"}
        with suppress(OSError):
            return VLLMGenerationConfig.from_pretrained(self._arguments.pretrained, **where)
        return VLLMGenerationConfig.from_model_config(self._arguments.config)

    def load_processor(self) -> transformers.ProcessorMixin | None:
        return load_processor(self._arguments.pretrained, self._arguments.location) if self.MULTIMODAL else None

    def get_model_info(self) -> dict[str, object]:
        checkpoint = {
            "model_dtype": f"torch.{self.pipeline.model.compute_dtype}",
            "model_revision": self._arguments.location.get("revision", "main"),
            "model_sha": self._commit,
        }
        return checkpoint | self.run_info()

    def _start_vllm(self) -> None:
        try:
            with lifetime.start_up_environment():
                super().__init__(self._arguments.pretrained, **self._arguments.stock)
        except (RuntimeError, ValueError) as error:
            raise R2TError(
                f"vLLM did not start: {error}\nIf memory is short, lower max_model_len or raise tensor_parallel_size. "
                'A script must load the model under `if __name__ == "__main__":`.'
            ) from error

    def _shut_down(self) -> None:
        if hasattr(self, "model"):
            lifetime.shut_down(self.model)
        if hasattr(self, "pipeline"):
            del self.pipeline  # It holds the engine.

    def _describe(self, weights: CheckpointInfo) -> CheckpointInfo:
        config = self.model.llm_engine.vllm_config
        model, workers = config.model_config, config.parallel_config.world_size
        arithmetic = str(model.dtype).removeprefix("torch.")
        # Some families scale their positions by the context's length.
        settled = arithmetic, model.quantization, config.cache_config.cache_dtype, model.max_model_len
        weights.device = f"{current_platform.device_type} ({workers} vLLM worker{'s' if workers > 1 else ''})"
        weights.compute_dtype = arithmetic
        weights.cache_variants = (("vllm", VLLM_VERSION, settled, self._arguments.affecting_answers),)
        return weights
