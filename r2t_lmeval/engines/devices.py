"""The device that a run uses: its name, what would be slow on it, and how much of its memory the work takes."""

import gc
import logging
import os
from functools import cache
from pathlib import Path
from typing import cast

import torch
from transformers import PreTrainedModel

from r2t_lmeval.engines.sampling import spans_vocabulary
from r2t_lmeval.engines.settings import Sampling

logger = logging.getLogger(__name__)

GPU_NODES = Path("/dev")
AMPERE = (8, 0)
RESERVE = 1 << 29  # For what CUDA, its libraries and graphs take beside torch's tensors.
# Only torch's own allocator raises OutOfMemoryError. The driver, Triton and cuBLAS say so in words.
OOM_SIGNS = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
OOM_HINT = "Free the GPU of other programs, or use a smaller max_gen_toks or quantize=nf4."
FIXED_SIZE_LAYERS = {"linear_attention", "mamba", "conv", "mlp", "moe"}


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def describe_device(device: torch.device | str) -> str:
    device = torch.device(device)
    if device.type == "cuda" and torch.cuda.is_available():
        properties = torch.cuda.get_device_properties(device)
        return f"{device} ({properties.name}, {properties.total_memory / 2**30:.0f} GiB)"
    if device.type in ("cpu", "cuda"):  # Without a usable GPU, lm-eval's default of cuda:0 means the CPU.
        threads = torch.get_num_threads()
        return f"cpu ({threads} thread{'s' if threads > 1 else ''})"
    return str(device)


@cache
def warn_of_unusable_gpu() -> None:
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if torch.cuda.is_available() or is_hidden or not any(GPU_NODES.glob("nvidia[0-9]*")):
        return
    if torch.version.cuda:
        cause = f"torch {torch.__version__} needs a driver for CUDA {torch.version.cuda}"
    else:
        cause = f"torch {torch.__version__} was built without CUDA"
    logger.warning(
        "This machine has an NVIDIA GPU that torch cannot use, so the model will run on the CPU: %s. "
        "Install the build of torch for the CUDA version that `nvidia-smi` shows.",
        cause,
    )


def is_before_ampere(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < AMPERE


def has_tensor_cores(model: PreTrainedModel) -> bool:
    """Whether both its products and its attention run on them."""
    return model.device.type == "cuda" and model.dtype != torch.float32 and not is_before_ampere(model.device)


def warn_of_slow_dtype(model: PreTrainedModel) -> None:
    if model.dtype == torch.bfloat16 and is_before_ampere(model.device):
        logger.warning(
            "This GPU has no bfloat16 instructions, so the model runs without tensor cores and cannot be compiled. "
            "dtype=float16 is several times faster. For a model that overflows it, as Gemma may, use dtype=float32."
        )


def free_gpu_bytes(device: torch.device) -> int:
    with torch.cuda.device(device):
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info()
    return free - RESERVE


def is_oom(error: BaseException | None) -> bool:
    """Whether running out of memory caused `error`."""
    if error is None:
        return False
    says_so = isinstance(error, RuntimeError) and any(sign in str(error) for sign in OOM_SIGNS)
    return says_so or isinstance(error, torch.OutOfMemoryError) or is_oom(error.__context__)


def release_memory() -> None:
    """Call this after an `except` block, not in it: the error's traceback holds the tensors."""
    gc.collect()
    torch.cuda.empty_cache()


def activation_bytes(model: PreTrainedModel, tokens: int, keys: int) -> int:
    """An upper estimate for one layer's pass over `tokens`, each of which attends to `keys`."""
    config, itemsize = model.config.get_text_config(), model.dtype.itemsize
    width = _embeddings(model).embedding_dim
    stated = getattr(config, "intermediate_size", None)
    inner = max(stated if isinstance(stated, int) else 0, 4 * width)
    per_key = 8  # The masks.
    if not _attention_is_fused(model):
        per_key += 12 * getattr(config, "num_attention_heads", 0)
    unpacked_weights = inner * width * itemsize if getattr(model, "is_quantized", False) else 0
    return tokens * (8 * inner * itemsize + per_key * keys) + unpacked_weights


def logit_bytes(model: PreTrainedModel, rows: int, sampling: Sampling | None) -> int:
    """An upper estimate for `rows` of logits, and for plain torch to sample from them if `sampling` is given."""
    vocabulary = _embeddings(model).num_embeddings
    noise = 40 if sampling and spans_vocabulary(sampling, vocabulary) else 0
    return rows * vocabulary * (4 * model.dtype.itemsize + noise)


def stock_cache_bytes(model: PreTrainedModel, length: int) -> int:
    """An estimate of what transformers' own cache takes for one sequence, with a step's copies of one layer's."""
    config, width = model.config.get_text_config(), _embeddings(model).embedding_dim
    count = getattr(config, "num_hidden_layers", 0)
    window = getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention" if window else "full_attention"] * count
    cached = copied = 0
    for index, kind in enumerate(kinds[: count - (getattr(config, "num_kv_shared_layers", None) or 0)]):
        layer = config.per_layer_config[index]
        heads = getattr(layer, "num_attention_heads", 0)
        if not heads or kind in FIXED_SIZE_LAYERS:
            continue
        tokens = min(length, window) if window and kind in ("sliding_attention", "chunked_attention") else length
        per_head = 2 * tokens * (getattr(layer, "head_dim", None) or width // heads) * model.dtype.itemsize
        cached += per_head * (getattr(layer, "num_key_value_heads", None) or heads)
        copied = max(copied, per_head * heads)
    return cached + copied


def _embeddings(model: PreTrainedModel) -> torch.nn.Embedding:
    return cast(torch.nn.Embedding, model.get_input_embeddings())


def _attention_is_fused(model: PreTrainedModel) -> bool:
    """If not, it holds whole score matrices, as torch may do in float32 and on GPUs before Ampere."""
    if model.config.get_text_config()._attn_implementation == "eager":
        return False
    return model.device.type != "cuda" or has_tensor_cores(model)
