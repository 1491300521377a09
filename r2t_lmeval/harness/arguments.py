"""Checking `--model_args` before any weights load."""

import inspect
from pathlib import Path
from typing import Any

import torch
import transformers
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils_hf import get_dtype

from r2t_lmeval.engines.auto import AUTO_GENERATE_BATCH, EngineOptions
from r2t_lmeval.errors import R2TError, check_choice, check_count, hub_error
from r2t_lmeval.method.primer import Method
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
