"""`--model hf-r2t`: a transformers model under the method. Its arguments are checked before the weights load."""

import inspect
import os
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils_hf import get_dtype
from transformers import GenerationConfig, PreTrainedModel

from r2t_lmeval.engines.auto import AUTO_GENERATE_BATCH, AutoEngine, EngineOptions
from r2t_lmeval.engines.devices import default_device, is_oom, warn_of_unusable_gpu
from r2t_lmeval.errors import R2TError, check_choice, check_count, hub_error
from r2t_lmeval.harness.primed_lm import PrimedLM
from r2t_lmeval.method.primer import Method
from r2t_lmeval.method.prompt import load_processor, load_tokenizer, takes_images
from r2t_lmeval.method.spec import MethodSpec

ENGINE_ARGUMENTS = ("engine", "draft_tokens", "cache_tokens")
OWN_ARGUMENTS = {*MethodSpec.model_fields, *ENGINE_ARGUMENTS}
BITSANDBYTES_ARGUMENTS = set(inspect.signature(transformers.BitsAndBytesConfig).parameters) - {"kwargs"}
KNOWN_ARGUMENTS = {
    *inspect.signature(HFLM).parameters,
    *inspect.signature(transformers.PreTrainedModel.from_pretrained).parameters,
    *OWN_ARGUMENTS,
    *BITSANDBYTES_ARGUMENTS,
    "quantize",
    "quantization_config",
    "attn_implementation",
    "experts_implementation",
    "use_kernels",
    "variant",
    "device_map",
    "max_memory",
    "low_cpu_mem_usage",
    "offload_buffers",
    "torch_dtype",
    "code_revision",
    "proxies",
} - {"kwargs", "model_args"}
LOCATION_ARGUMENTS = (
    "revision",
    "trust_remote_code",
    "gguf_file",
    "subfolder",
    "token",
    "cache_dir",
    "local_files_only",
)
NF4 = {  # Appendix A.3.
    "load_in_4bit": True,
    "bnb_4bit_quant_type": "nf4",
    "bnb_4bit_use_double_quant": True,
    "bnb_4bit_compute_dtype": "bfloat16",
}


def location(arguments: dict[str, object]) -> dict[str, object]:
    """The arguments that say where a checkpoint's files are."""
    where = {name: arguments[name] for name in LOCATION_ARGUMENTS if arguments.get(name) is not None}
    return where | ({"revision": str(where["revision"])} if "revision" in where else {})


def load_method(arguments: dict[str, Any]) -> Method:
    """The method that a model's arguments ask for."""
    if "rotation" not in arguments:
        raise R2TError(
            "The model needs rotation=FILE (make one with `r2t fit`), or rotation=none for the unprimed baseline."
        )
    own = {name: value for name, value in arguments.items() if name in MethodSpec.model_fields}
    template_args = arguments.get("chat_template_args") or {}
    if "enable_thinking" in template_args:
        own.setdefault("enable_thinking", template_args["enable_thinking"])
    return Method.load(**own)


def read_config(pretrained: str, arguments: dict[str, Any]) -> transformers.PreTrainedConfig:
    """Read a checkpoint's config, and refuse `arguments` that would fail only after its weights had loaded."""
    try:
        config = transformers.AutoConfig.from_pretrained(pretrained, **location(arguments))
    except (OSError, ValueError) as error:
        if not Path(pretrained).exists() and error.__cause__ and "/" in pretrained.strip("./~"):
            raise hub_error(f"the model {pretrained}", error, "give its folder") from error
        raise R2TError(
            f"Cannot load the model {pretrained}: {str(error).splitlines()[0]} Check the name or folder; for a gated "
            "model, accept its terms on huggingface.co and run `hf auth login`."
        ) from error
    for name in arguments:
        if not hasattr(config, name):  # transformers lets an argument override any field of the config.
            check_choice("model argument", name, sorted(KNOWN_ARGUMENTS))
    if arguments.get("quantize") is not None:
        check_choice("quantize", arguments["quantize"], ["nf4"])
    dtype = arguments.get("dtype")
    if isinstance(dtype, str) and not isinstance(getattr(torch, dtype, None), torch.dtype):
        check_choice("dtype", dtype, ["auto", "bfloat16", "float16", "float32"])
    if config.is_encoder_decoder:
        raise R2TError(f"{pretrained} is an encoder-decoder model. Rotate2Think needs a decoder-only one.")
    folder = Path(pretrained, arguments.get("subfolder") or "")
    if folder.is_dir() and not any(
        file.suffix in (".safetensors", ".bin", ".gguf", ".pt") for file in folder.iterdir()
    ):
        raise R2TError(f"The folder {folder} holds no weights. Copy or download the whole checkpoint.")
    return config


def engine_options(arguments: dict[str, Any]) -> EngineOptions:
    """lm-eval passes batch_size=1 when the user gave none, so only a larger one is a cap."""
    size, most = arguments.get("batch_size") or 1, arguments.get("max_batch_size")
    is_auto = str(size).startswith("auto")
    if not is_auto:
        size = int(size) if str(size).isdigit() else size
        check_count("batch_size", size, 1)
    if most is not None:
        check_count("max_batch_size", most, 1)
    caps = [cap for cap in (None if is_auto or size == 1 else size, most) if cap]
    is_unspecified = not is_auto and not caps and arguments.get("engine") != "generate"
    precision = arguments.get("mixed_precision_dtype")
    return EngineOptions(
        **{name: arguments[name] for name in ENGINE_ARGUMENTS if name in arguments},
        max_sequences=min(caps, default=None),
        generate_batch=None if is_unspecified else min([AUTO_GENERATE_BATCH if is_auto else size, *caps]),
        autocast=precision and get_dtype(precision),
        keep_dtype=any(arguments.get(name) not in (None, "auto") for name in ("dtype", "torch_dtype")),
    )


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
        return load_processor(self.model.name_or_path, self.model.config, **self._location)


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
        return self._checkpoint_info | self.run_info()

    @cached_property
    def _checkpoint_info(self) -> dict[str, object]:
        """Asks the Hub, so once is enough."""
        return super().get_model_info()
