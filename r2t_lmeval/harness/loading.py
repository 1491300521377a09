"""Loading checkpoints as `hf` does, with early errors, images, 4-bit weights and ranks that span machines."""

import os
from functools import cached_property

import torch
import transformers
from lm_eval.models.huggingface import HFLM

from r2t_lmeval.engines.devices import default_device
from r2t_lmeval.errors import R2TError
from r2t_lmeval.harness.arguments import BITSANDBYTES_ARGUMENTS, location
from r2t_lmeval.method.chat import hides_its_template, takes_images

NF4 = {  # Appendix A.3.
    "load_in_4bit": True,
    "bnb_4bit_quant_type": "nf4",
    "bnb_4bit_use_double_quant": True,
    "bnb_4bit_compute_dtype": "bfloat16",
}


def load_tokenizer(name: str, **options: object) -> transformers.PreTrainedTokenizerBase:
    """Never through mistral-common, which would hide the chat template."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
        if not hides_its_template(tokenizer):
            return tokenizer
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, mistral_format=False, **options)
    except (OSError, ValueError) as error:
        raise R2TError(f"Cannot load the tokenizer of {name}: {error}") from error
    if not tokenizer.chat_template:
        raise R2TError(
            f"{name} has its chat format only in mistral-common, which cannot be primed. Give tokenizer=NAME, "
            "naming a copy of its tokenizer that has a chat template."
        )
    return tokenizer


def load_processor(name: str, options: dict[str, object]) -> transformers.ProcessorMixin:
    try:
        return transformers.AutoProcessor.from_pretrained(name, **options)
    except (OSError, ValueError, ImportError) as error:
        raise R2TError(f"Cannot load the image processor of {name}: {error}") from error


class CheckpointLM(HFLM):
    """`hf`, for text and image checkpoints alike."""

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
        self._processor_options = location(arguments)
        arguments.setdefault("device", default_device())
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not torch.accelerator.is_available():
            os.environ["ACCELERATE_USE_CPU"] = "true"  # Otherwise each process would think that it ran alone.
        super().__init__(pretrained, **{**arguments, "backend": "causal"})
        if hasattr(self, "accelerator"):
            # Stock takes the local index, and only with several GPUs: machines and CPU processes would collide.
            self._rank, self._world_size = self.accelerator.process_index, self.accelerator.num_processes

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
        **options: object,
    ) -> None:
        super()._create_tokenizer(pretrained, tokenizer, **options)
        # Such a tokenizer does not know its own name.
        name = tokenizer or (pretrained if isinstance(pretrained, str) else pretrained.name_or_path)
        if hides_its_template(self.tokenizer) and isinstance(name, str):
            self.tokenizer = load_tokenizer(name, **self._processor_options)

    def load_processor(self) -> transformers.ProcessorMixin | None:
        return load_processor(self.model.name_or_path, self._processor_options) if self.MULTIMODAL else None

    def get_model_info(self) -> dict[str, object]:
        return dict(self._checkpoint_info)

    @cached_property
    def _checkpoint_info(self) -> dict[str, object]:
        """Asks the Hub, so once is enough."""
        return super().get_model_info()
