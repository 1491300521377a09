"""`--model hf-r2t`: a transformers model under the method."""

import os
from functools import cached_property
from typing import Any

import torch
import transformers
from lm_eval.models.huggingface import HFLM
from transformers import GenerationConfig, PreTrainedModel

from r2t_lmeval.engines.auto import AutoEngine
from r2t_lmeval.engines.devices import default_device, is_oom, warn_of_unusable_gpu
from r2t_lmeval.errors import R2TError
from r2t_lmeval.harness.arguments import (
    BITSANDBYTES_ARGUMENTS,
    OWN_ARGUMENTS,
    engine_options,
    load_method,
    location,
    read_config,
)
from r2t_lmeval.harness.primed_lm import PrimedLM
from r2t_lmeval.method.prompt import load_tokenizer, takes_images

NF4 = {  # Appendix A.3.
    "load_in_4bit": True,
    "bnb_4bit_quant_type": "nf4",
    "bnb_4bit_use_double_quant": True,
    "bnb_4bit_compute_dtype": "bfloat16",
}


def load_processor(name: str, options: dict[str, object]) -> transformers.ProcessorMixin:
    try:
        return transformers.AutoProcessor.from_pretrained(name, **options)
    except (OSError, ValueError, ImportError) as error:
        raise R2TError(f"Cannot load the image processor of {name}: {error}") from error


class CheckpointLM(HFLM):
    """`hf`, with early errors, images, 4-bit weights and ranks that span machines."""

    tokenizer: transformers.PreTrainedTokenizerBase

    def __init__(
        self,
        pretrained: str | transformers.PreTrainedModel,
        config: transformers.PreTrainedConfig,
        *,
        quantize: str | None = None,
        **arguments: object,
    ) -> None:
        self.MULTIMODAL = takes_images(config)
        if self.MULTIMODAL:
            self.AUTO_MODEL_CLASS = transformers.AutoModelForImageTextToText
        bitsandbytes = (NF4 if quantize else {}) | {
            name: arguments.pop(name) for name in BITSANDBYTES_ARGUMENTS & arguments.keys()
        }
        self._quantization = arguments.pop("quantization_config", None)
        if bitsandbytes.get("load_in_4bit") or bitsandbytes.get("load_in_8bit"):
            self._quantization = transformers.BitsAndBytesConfig(**bitsandbytes)
        if self._quantization and not isinstance(pretrained, str):
            raise R2TError("A loaded model cannot be quantised. Give `pretrained` as a name or a folder.")
        self._location = location(arguments)
        arguments.setdefault("device", default_device())
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not torch.accelerator.is_available():
            os.environ["ACCELERATE_USE_CPU"] = "true"  # Otherwise each process would think that it ran alone.
        try:
            super().__init__(pretrained, **{**arguments, "backend": "causal"})
        except RuntimeError as error:
            if not is_oom(error):
                raise
            raise R2TError(
                "The model does not fit in the GPU's memory. Free the GPU of other programs, load it with "
                "quantize=nf4, or spread it over several GPUs with parallelize=true."
            ) from error
        if hasattr(self, "accelerator"):
            # Stock takes the local index, and only with several GPUs: machines and CPU processes would collide.
            self._rank, self._world_size = self.accelerator.process_index, self.accelerator.num_processes

    def _get_config(self, pretrained: str, **_: object) -> None:
        """Stock leaves out `cache_dir`, `token` and `local_files_only`, here and for the tokenizer."""
        self._config = transformers.AutoConfig.from_pretrained(pretrained, **self._location)

    def _create_model(self, *arguments: object, quantization_config: object = None, **options: object) -> None:
        try:
            super()._create_model(*arguments, quantization_config=self._quantization or quantization_config, **options)
        except OSError as error:
            raise R2TError(
                f"Cannot load the model's weights: {error} Check the folder, or download it again."
            ) from error

    def _create_tokenizer(
        self,
        pretrained: str | transformers.PreTrainedModel,
        tokenizer: str | transformers.PreTrainedTokenizerBase | None,
        use_fast_tokenizer: bool | None = True,
        add_bos_token: bool | None = None,
        **_: object,
    ) -> None:
        if isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
            self.tokenizer = tokenizer
            return
        options = dict(self._location)
        if tokenizer or "gguf_file" not in options:
            options.pop("gguf_file", None)
            options["use_fast"] = use_fast_tokenizer
        if add_bos_token is not None:
            options["add_bos_token"] = add_bos_token
        name = tokenizer or (pretrained if isinstance(pretrained, str) else pretrained.name_or_path)
        self.tokenizer = load_tokenizer(str(name), **options)

    def load_processor(self) -> transformers.ProcessorMixin | None:
        return load_processor(self.model.name_or_path, self._location) if self.MULTIMODAL else None

    def get_model_info(self) -> dict[str, object]:
        return dict(self._checkpoint_info)

    @cached_property
    def _checkpoint_info(self) -> dict[str, object]:
        """Asks the Hub, so once is enough."""
        return super().get_model_info()


class R2TLM(PrimedLM, CheckpointLM):
    """Takes every argument of `hf`, and those of docs/reference.md."""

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
        engine = AutoEngine(self.model, self.tokenizer, options, location(arguments))
        self.start(engine, method, arguments.get("chat_template_args") or {})

    @property
    def generation_config(self) -> GenerationConfig:
        return self.model.generation_config

    def get_model_info(self) -> dict[str, Any]:
        return super().get_model_info() | self.run_info()
