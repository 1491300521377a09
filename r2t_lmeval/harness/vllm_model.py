"""`--model vllm-r2t`: a model on vLLM under the method. It starts vLLM's processes, and ends them."""

import gc
import logging
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from typing import Any

import torch
import transformers
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM

from r2t_lmeval.harness.vllm_arguments import VLLM_VERSION, check_vllm_arguments, require_vllm

require_vllm()  # Before the imports that would fail without it.
# ruff: noqa: E402

from lm_eval.models.vllm_causallms import VLLM
from vllm import LLM, RequestOutput
from vllm.platforms import current_platform
from vllm.v1.engine.llm_engine import LLMEngine

from r2t_lmeval import legacy
from r2t_lmeval.engines.sequence import Vocabulary
from r2t_lmeval.engines.settings import MAX_TRACE_TOKENS
from r2t_lmeval.engines.vllm import watchdog
from r2t_lmeval.engines.vllm.engine import TOP_LOGPROBS, VLLMEngine
from r2t_lmeval.engines.vllm.weights import CheckpointInfo
from r2t_lmeval.errors import R2TError
from r2t_lmeval.harness.primed_lm import PrimedLM
from r2t_lmeval.method.primer import Method
from r2t_lmeval.method.prompt import load_processor, takes_images

logger = logging.getLogger(__name__)

SPARE_TOKENS = 4096  # What vLLM is given beyond the length that is known to be needed.
# Unless the user has set them. A fork can hang once torch has used its threads, as it has to read the weights.
ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}


class VLLMGenerationConfig(transformers.GenerationConfig):
    """Its fields are the generation arguments that are known, so it adds those that only vLLM has."""

    def __init__(self, **settings: Any) -> None:
        self.presence_penalty = self.frequency_penalty = None
        super().__init__(**settings)


class _StockVLLM(VLLM):
    """`vllm`, whose `max_length` is the model's context, and whose engine has only the room that is needed.

    vLLM wants memory for one sequence of `max_model_len` tokens, and most cards have none for a whole context. So it
    starts with room for the usual budget, and starts again with more before a job that would not fit.
    """

    def __init__(self, pretrained: str, context_length: int, max_model_len: int | None = None, **options: Any) -> None:
        length = max_model_len or min(MAX_TRACE_TOKENS + SPARE_TOKENS, context_length)
        self._resources = ExitStack()
        with self._starting(length):
            super().__init__(pretrained, max_model_len=length, **options | {"max_logprobs": TOP_LOGPROBS})
        self._max_length = self._room if max_model_len else context_length  # -1 leaves the choice to vLLM.

    def close(self) -> None:
        """Free the GPUs and end vLLM's processes."""
        self._room = -1
        self._resources.close()

    def engine_for(self, tokens: int) -> LLMEngine:
        """vLLM's engine, with room for a sequence of that length."""
        if tokens > self.max_length:
            raise R2TError(f"A prompt leaves no room in a context of {self.max_length} tokens. Shorten it.")
        if tokens > self._room:
            length = min(tokens + SPARE_TOKENS, self.max_length)
            logger.info("vLLM starts again, with room for %d tokens. max_model_len=%d spares that.", length, length)
            self.close()
            with self._starting(length):
                self.model = LLM(**self.model_args | {"max_model_len": length})
        return self.model.llm_engine

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        """In either mode, as with `hf-r2t`. Stock refuses them when thinking is on."""
        return TemplateLM.loglikelihood(self, requests, disable_tqdm)

    def _model_generate(self, requests: list[list[int]], **options: Any) -> list[RequestOutput]:
        self.engine_for(max(map(len, requests)) + 1)
        return super()._model_generate(requests, **options)

    @contextmanager
    def _starting(self, length: int) -> Iterator[None]:
        """Surrounds the making of `self.model`, so that no process of vLLM outlives `close` or this one."""
        with ExitStack() as resources, ExitStack() as environment:
            # In a session of its own, so that Ctrl-C does not reach it.
            command = [sys.executable, "-P", watchdog.__file__, str(os.getpid())]
            guard = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, start_new_session=True
            )
            resources.enter_context(guard)
            resources.callback(guard.kill)
            resources.callback(self._shut_down)
            for name in ENVIRONMENT.keys() - os.environ.keys():
                os.environ[name] = ENVIRONMENT[name]
                environment.callback(os.environ.pop, name)
            try:
                yield
            except (RuntimeError, ValueError) as error:
                raise R2TError(
                    f"vLLM did not start with max_model_len={length}: {error}\nIf memory is short, raise "
                    "tensor_parallel_size, or give a lower max_model_len, which bounds a prompt and its budget "
                    'together. A script must load the model under `if __name__ == "__main__":`.'
                ) from error
            self.model.collective_rpc("r2t_start")
            self._room = self.model.llm_engine.model_config.max_model_len
            self._resources = resources.pop_all()

    def _shut_down(self) -> None:
        if hasattr(self, "model"):  # A start that failed has left none.
            shut_down(self.model)
            del self.model


class VLLMR2T(PrimedLM, _StockVLLM):
    """Takes the arguments of `vllm`, and the method's. docs/engines.md has the exceptions."""

    def __init__(self, pretrained: str | os.PathLike[str] | None = None, **arguments: Any) -> None:
        self._arguments = checked = check_vllm_arguments(pretrained, arguments)
        self.MULTIMODAL = takes_images(checked.config)
        auto_class = transformers.AutoModelForImageTextToText if self.MULTIMODAL else transformers.AutoModelForCausalLM
        weights = CheckpointInfo(checked.pretrained, checked.config, auto_class, checked.location)
        if checked.method.rotation:
            checked.method.rotation.check_model(weights)  # vLLM takes minutes to start.
        self._commit = weights.commit
        super().__init__(checked.pretrained, checked.context_length, **checked.stock)
        try:
            self._describe(weights)
            engine = VLLMEngine(self.engine_for, Vocabulary(self.tokenizer), weights)
            engine.self_check()
            self.start(engine, checked.method, arguments.get("chat_template_args") or {})
        except BaseException:
            self.close()
            raise

    def configure(self, method: Method) -> None:
        super().configure(method)
        self.chat_template_args = dict(self.chat_template_args)  # Stock passes two of them by name.
        self.enable_thinking = self.chat_template_args.pop("enable_thinking", None)
        self.hf_chat_template = self.chat_template_args.pop("chat_template", None)

    @cached_property
    def generation_config(self) -> transformers.GenerationConfig:
        where = {name: value for name, value in self._arguments.location.items() if name != "trust_remote_code"}
        with suppress(OSError):
            return VLLMGenerationConfig.from_pretrained(self._arguments.pretrained, **where)
        return VLLMGenerationConfig.from_model_config(self._arguments.config)

    def load_processor(self) -> transformers.ProcessorMixin | None:
        return load_processor(self._arguments.pretrained, self._arguments.config, **self._arguments.location)

    def get_model_info(self) -> dict[str, object]:
        checkpoint = {
            "model_dtype": f"torch.{self.pipeline.model.compute_dtype}",
            "model_revision": self._arguments.location.get("revision", "main"),
            "model_sha": self._commit,
        }
        return checkpoint | self.run_info()

    def _describe(self, weights: CheckpointInfo) -> None:
        """Add what the arguments and vLLM have settled to what the files say."""
        config, checked = self.model.llm_engine.vllm_config, self._arguments
        workers = config.parallel_config.world_size
        weights.device = f"{current_platform.device_type} ({workers} vLLM worker{'s' if workers > 1 else ''})"
        weights.context_length = self.max_length
        weights.compute_dtype = str(config.model_config.dtype).removeprefix("torch.")
        weights.identity = checked.identity_in_force(weights.identity)
        # Only beyond the model's own context does the length change the answers, by scaling the positions.
        lengths = [self.max_length]
        if self.max_length <= checked.context_length:
            lengths = [checked.context_length, *lengths, min(legacy.ADVISED_MAX_MODEL_LEN, checked.context_length)]
        settled = weights.compute_dtype, config.model_config.quantization, config.cache_config.cache_dtype
        weights.cache_variants = tuple(
            ("vllm", VLLM_VERSION, (*settled, length), checked.affecting_answers) for length in dict.fromkeys(lengths)
        )


def shut_down(llm: LLM) -> None:
    llm.llm_engine.engine_core.shutdown()
    llm.llm_engine.renderer.shutdown()
    del llm.llm_engine  # With VLLM_ENABLE_V1_MULTIPROCESSING=0 the weights are in this process.
    gc.collect()
    torch.cuda.empty_cache()
