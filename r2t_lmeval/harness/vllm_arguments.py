"""Checking the `--model_args` of `vllm-r2t` before any weights load. Importing this does not import vLLM."""

import inspect
import os
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, fields, replace
from importlib import metadata
from typing import Any

from transformers import PreTrainedConfig

from r2t_lmeval.engines.identity import ModelIdentity, comparable_config
from r2t_lmeval.errors import R2TError, check_choice, check_count
from r2t_lmeval.harness.model import ENGINE_ARGUMENTS, engine_options, load_method, location, read_config
from r2t_lmeval.method.primer import Method
from r2t_lmeval.method.spec import MethodSpec

VLLM_VERSION = "0.36.0"  # As in pyproject.toml.
INSTALL = "Install it with `pip install '.[vllm]'` in the checkout of r2t-lmeval, or use --model hf-r2t."

REQUIRED = {"enable_prompt_embeds": True, "worker_extension_cls": "r2t_lmeval.engines.vllm.worker.WorkerExtension"}
# Mistral's own formats would hide the chat template, and load other files than those that were fingerprinted.
DEFAULTS = {"tokenizer_mode": "hf", "config_format": "hf", "load_format": "hf"}
CHOICES = {
    "tokenizer_mode": ("auto", "hf", "slow"),
    "config_format": ("auto", "hf"),
    "load_format": ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer"),
    "runner": ("auto", "generate"),
}
OTHER_FILES = "rotations and caches are tied to the files of `pretrained`"
REFUSED = {
    **dict.fromkeys(("model", "spec_model", "model_weights", "hf_config_path"), OTHER_FILES),
    **dict.fromkeys(("lora_local_path", "enable_lora"), f"{OTHER_FILES}, so merge the adapter into them"),
    **dict.fromkeys(ENGINE_ARGUMENTS, "it belongs to the engines of hf-r2t"),
    "quantize": "it belongs to hf-r2t, and vLLM has quantization=METHOD",
    "kv_sharing_fast_prefill": "it leaves the hidden states of a prompt uncomputed",
    "skip_tokenizer_init": "the stop rules need the tokenizer",
}
DRAFTERS = ("ngram", "suffix")  # They read only token ids. The others would not see the primer.
# Of speculative_config. Some of its other keys change the distribution.
DRAFT_KEYS = ("method", "num_speculative_tokens", "prompt_lookup_", "suffix_decoding_")
SEVERAL_GPUS = "For several GPUs, start one process with tensor_parallel_size or pipeline_parallel_size."

# These change an answer by rounding at most, or are in its cache key already. Every other argument is added to the key.
SAME_ANSWERS = {
    *("tensor_parallel_size", "pipeline_parallel_size", "enable_expert_parallel", "distributed_executor_backend"),
    *("nnodes", "node_rank", "master_addr", "master_port", "device_ids", "disable_custom_all_reduce"),
    *("gpu_memory_utilization", "kv_cache_memory_bytes", "num_gpu_blocks_override", "block_size", "cpu_offload_gb"),
    *("max_num_seqs", "max_num_batched_tokens", "scheduling_policy", "async_scheduling", "stream_interval"),
    *("enforce_eager", "compilation_config", "enable_prefix_caching", "enable_chunked_prefill", "limit_mm_per_prompt"),
    *("download_dir", "hf_token", "revision", "load_format", "config_format", "trust_remote_code"),
    *("tokenizer", "tokenizer_mode", "tokenizer_revision", "chat_template_args", "think_end_token"),
    *("max_gen_toks", "dtype", "seed", "max_model_len", "disable_log_stats", "log_level", *REQUIRED),
    *("speculative_config", "spec_method", "spec_tokens"),  # A seed gives another sample of the same distribution.
}


@dataclass(frozen=True)
class VLLMArguments:
    pretrained: str
    config: PreTrainedConfig
    location: dict[str, Any]  # In transformers' terms.
    method: Method
    stock: dict[str, Any]  # For lm-eval's `vllm`.
    context_length: int  # The model's own, as vLLM derives it.

    @property
    def affecting_answers(self) -> dict[str, object]:
        return {name: value for name, value in self.stock.items() if name not in SAME_ANSWERS}

    def identity_in_force(self, of_files: ModelIdentity) -> ModelIdentity:
        """A checkpoint's identity under the arguments that override its config or quantise it."""
        from vllm.config import ModelConfig

        config = deepcopy(self.config)
        ModelConfig._apply_dict_overrides(config, self.stock.get("hf_overrides", {}))
        roundings = {name: self.stock.get(name, "auto") for name in ("quantization", "kv_cache_dtype")}
        arithmetic = [of_files.compute_dtype, *(f"{name}={kind}" for name, kind in roundings.items() if kind != "auto")]
        return replace(of_files, config=comparable_config(config), compute_dtype=", ".join(arithmetic))


def require_vllm() -> None:
    """Call it before importing vLLM."""
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")  # Standard output is for results, such as JSON.
    try:
        installed = metadata.version("vllm")
    except metadata.PackageNotFoundError:
        raise R2TError(f"vllm-r2t needs vLLM, which is not installed. {INSTALL}") from None
    if installed.partition("+")[0] != VLLM_VERSION:
        raise R2TError(f"vllm-r2t reaches into vLLM, and needs version {VLLM_VERSION}, not {installed}. {INSTALL}")


def check_vllm_arguments(pretrained: str | os.PathLike[str] | None, arguments: Mapping[str, object]) -> VLLMArguments:
    """Refuse what would fail, or be wrong, only after the weights had loaded. `arguments` must have `rotation`."""
    require_vllm()
    if not isinstance(pretrained, str | os.PathLike):
        raise R2TError("vllm-r2t needs a model's name or folder: --model_args pretrained=MODEL,rotation=FILE.")
    name = os.fspath(pretrained)
    method = load_method(dict(arguments))
    given = {key: value for key, value in arguments.items() if key not in MethodSpec.model_fields and value is not None}
    _refuse_unsupported(given)
    _check_drafter(given)
    _check_device(given.pop("device", "cuda"))
    _check_names(given)
    where = location(given | {"token": given.get("hf_token"), "cache_dir": given.get("download_dir")})
    config = read_config(name, where | {"dtype": given.get("dtype")})
    _refuse_lost_per_layer_inputs(config, given)
    stock = _stock_arguments(given, where)
    return VLLMArguments(name, config, where, method, stock, _context_length(name, stock))


def _refuse_unsupported(given: Mapping[str, Any]) -> None:
    for name, reason in REFUSED.items():
        if given.get(name):
            raise R2TError(f"vllm-r2t does not take {name}: {reason}. Drop that argument.")
    for name, value in REQUIRED.items():
        if given.get(name, value) != value:
            raise R2TError(f"vllm-r2t sets {name} itself. Drop that argument.")
    for name in ("data_parallel_size", "prefill_context_parallel_size"):
        if given.get(name, 1) != 1:
            raise R2TError(f"vllm-r2t does not take {name}. {SEVERAL_GPUS}")
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise R2TError(f"vllm-r2t does not run under accelerate or torchrun. {SEVERAL_GPUS}")
    for name, choices in CHOICES.items():
        check_choice(name, given.get(name, "auto"), choices)
    for name in ("tensor_parallel_size", "pipeline_parallel_size"):
        check_count(name, given.get(name, 1), 1)
    if "max_length" in given and "max_model_len" in given:
        raise R2TError("max_length and max_model_len are the same thing. Give one of them.")
    for name in ("hf_overrides", "speculative_config"):
        if not isinstance(given.get(name, {}), dict):
            raise R2TError(f"{name} must be a dictionary, which --model_args takes if it is written as JSON.")


def _check_drafter(given: Mapping[str, Any]) -> None:
    config = given.get("speculative_config", {})
    if not config and not given.keys() & {"spec_method", "spec_tokens"}:
        return
    if given.get("spec_method", config.get("method")) not in DRAFTERS:
        raise R2TError(f"vllm-r2t does speculative decoding only with the method {' or '.join(DRAFTERS)}. Name one.")
    if others := [key for key in config if not key.startswith(DRAFT_KEYS)]:
        raise R2TError(f"vllm-r2t does not take {others[0]} in speculative_config. Drop that key.")


def _check_device(device: object) -> None:
    """lm-eval passes cuda:0 when the user named none."""
    from vllm.platforms import current_platform

    if not current_platform.device_type:
        raise R2TError("vLLM finds no GPU on this machine. Check `nvidia-smi`, or use --model hf-r2t.")
    if str(device) not in ("cuda", "cuda:0", current_platform.device_type):
        raise R2TError(f"vLLM cannot be sent to device={device}. Drop it, and choose GPUs with CUDA_VISIBLE_DEVICES.")


def _check_names(given: Mapping[str, object]) -> None:
    from lm_eval.models.vllm_causallms import VLLM
    from vllm import LLM, EngineArgs

    known = {*inspect.signature(VLLM).parameters, *inspect.signature(LLM).parameters, "swap_space"} - {"kwargs"}
    known |= {field.name for field in fields(EngineArgs)}
    for name in given:
        check_choice("model argument", name, sorted(known | set(MethodSpec.model_fields)))


def _refuse_lost_per_layer_inputs(config: PreTrainedConfig, given: Mapping[str, Any]) -> None:
    """With prompt embeddings on, vLLM's text-only Gemma classes drop them from every prompt, primed or not."""
    classes = given.get("hf_overrides", {}).get("architectures") or config.architectures or []
    has_per_layer_inputs = getattr(config.get_text_config(), "hidden_size_per_layer_input", 0)
    if has_per_layer_inputs and any(each.endswith("ForCausalLM") for each in classes):
        raise R2TError(
            f"As {classes[0]}, vLLM would run this model without its per-layer inputs. Use the whole checkpoint, "
            "with its vision tower and its own architecture, or --model hf-r2t."
        )


def _stock_arguments(given: Mapping[str, Any], where: Mapping[str, Any]) -> dict[str, Any]:
    stock = {name: value for name, value in given.items() if DEFAULTS.get(name) is None or value != "auto"}
    sizes = {name: stock.pop(name, None) for name in ("batch_size", "max_batch_size")}
    if cap := engine_options(sizes).max_sequences:
        stock.setdefault("max_num_seqs", cap)
    if "max_length" in stock:
        stock["max_model_len"] = stock.pop("max_length")
    if "revision" in where:
        stock["revision"] = where["revision"]
        if "tokenizer" not in stock:
            stock.setdefault("tokenizer_revision", where["revision"])
    # Stock takes `enable_thinking` out of the dictionary that it is given.
    stock["chat_template_args"] = dict(stock.get("chat_template_args", {}))
    return DEFAULTS | stock | REQUIRED


def _context_length(name: str, stock: Mapping[str, Any]) -> int:
    """Refuses a `max_model_len` that vLLM would refuse."""
    from vllm import EngineArgs

    options = {each.name: deepcopy(stock[each.name]) for each in fields(EngineArgs) if each.name in stock}
    asked = options.pop("max_model_len", -1)
    if asked != -1:
        check_count("max_model_len", asked, 4)
    try:
        config = EngineArgs(model=name, **options).create_model_config()
    except ValueError as error:
        raise R2TError(f"vLLM cannot run {name} with these arguments: {error}") from error
    try:
        config.get_and_verify_max_len(asked)
    except ValueError as error:
        raise R2TError(
            f"max_model_len={asked} is more than the context of {name}, {config.max_model_len} tokens. Drop it: the "
            "run then gets the room that it needs, within that context."
        ) from error
    return config.max_model_len
