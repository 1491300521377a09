"""`--model hf-r2t`: a transformers model under the method."""

import os
from collections.abc import Mapping
from typing import Any

from lm_eval.api.task import Task
from transformers import GenerationConfig, PreTrainedModel

from r2t_lmeval.engines.auto import AutoEngine
from r2t_lmeval.engines.devices import warn_of_unusable_gpu
from r2t_lmeval.errors import R2TError
from r2t_lmeval.harness.arguments import OWN_ARGUMENTS, engine_options, load_method, location, read_config
from r2t_lmeval.harness.loading import CheckpointLM
from r2t_lmeval.harness.primed_lm import PrimedLM


class R2TLM(PrimedLM, CheckpointLM):
    """Takes every argument of `hf`, and those of docs/arguments.md."""

    def __init__(self, pretrained: str | os.PathLike[str] | PreTrainedModel | None = None, **arguments: Any) -> None:
        if pretrained is None:
            raise R2TError("hf-r2t needs a model: --model_args pretrained=MODEL,rotation=FILE.")
        checkpoint = os.fspath(pretrained) if isinstance(pretrained, os.PathLike) else pretrained
        config = read_config(checkpoint, arguments) if isinstance(checkpoint, str) else checkpoint.config
        options = engine_options(arguments)
        method = load_method(arguments)
        warn_of_unusable_gpu()

        stock_arguments = {name: value for name, value in arguments.items() if name not in OWN_ARGUMENTS}
        super().__init__(checkpoint, config, **stock_arguments)
        self._engine = AutoEngine(self.model, self.tokenizer, options, location(arguments))
        self.start(self._engine, method, arguments.get("chat_template_args") or {})

    @property
    def generation_config(self) -> GenerationConfig:
        return self.model.generation_config

    def begin_run(self, tasks: Mapping[str, Task], apply_chat_template: bool) -> None:
        self._engine.notice_changed_weights()
        super().begin_run(tasks, apply_chat_template)

    def get_model_info(self) -> dict[str, Any]:
        return super().get_model_info() | self.run_info()
