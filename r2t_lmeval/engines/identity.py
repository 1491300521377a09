"""A model's identity: what a cache, a rotation and `r2t compare` know it by, since names change."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedModel

from r2t_lmeval.digest import digest
from r2t_lmeval.errors import R2TError

SAMPLES_PER_TENSOR = 8192
ROUNDINGS = (torch.bfloat16, torch.float16)
MIX_ROWS = 4096
# Where a model lies, and who saved it, do not change what it computes.
INCIDENTAL_CONFIG = ("_name_or_path", "transformers_version")
# These differ with the class and the arguments that a checkpoint is loaded with, and not with its answers.
LOADING_CONFIG = (
    *INCIDENTAL_CONFIG,
    *("architectures", "auto_map", "dtype", "torch_dtype", "quantization_config", "use_cache", "return_dict"),
    *("output_attentions", "output_hidden_states", "bos_token_id", "eos_token_id", "pad_token_id"),
)
# What their code does to a model follows from its weights, its config and its adapters' settings.
KNOWN_LIBRARIES = {
    *("torch", "transformers", "transformers_modules", "accelerate", "peft", "timm", "kernels"),
    *("bitsandbytes", "compressed_tensors", "torchao", "optimum", "hqq", "gptqmodel", "auto_gptq", "awq"),
}


@dataclass(frozen=True)
class ModelIdentity:
    """What determines a model's behaviour. Two runs are of one model if all of it agrees."""

    weights: str  # A digest, which is the same in float32 and bfloat16, and under any wrapper.
    config: dict[str, Any]  # The language model's.
    compute_dtype: str
    adapters: str = ""  # A digest of their settings, if it has any.
    custom_code: str = ""  # A hook or a module of the user's. If there is one, the rest does not identify the model.

    def record(self) -> dict[str, object]:
        """What a run's results hold of it."""
        return {"model_weights": self.weights, "model_identity": asdict(self)}


class ModelInfo:
    """A loaded model as the rest of the package may know it. Each digest is computed once, when it is first needed."""

    backend = "hf"

    def __init__(
        self,
        model: PreTrainedModel,
        location: Mapping[str, object] | None = None,
        *,
        device: str = "",
        compute_dtype: torch.dtype | None = None,
        cache_variants: tuple[object, ...] = (None,),
    ) -> None:
        """`location` holds the arguments, beside its name, with which the checkpoint's files were found."""
        self.model = model
        self.device = device  # In words, for the log.
        self.compute_dtype = str(compute_dtype or model.dtype).removeprefix("torch.")
        # Whatever else in the engine changes the answers. All but the first are sought only in older caches.
        self.cache_variants = cache_variants
        self.adapters = _adapter_digest(model)
        self.custom_code = _custom_code(model)
        self._location = dict(location or {})

    @property
    def name(self) -> str:
        return str(self.model.name_or_path)

    @property
    def width(self) -> int:
        return self._embeddings.shape[1]

    @cached_property
    def identity(self) -> ModelIdentity:
        config = comparable_config(self.model.config)
        return ModelIdentity(self._sample_digest(), config, self.compute_dtype, self.adapters, self.custom_code)

    def cache_keys(self, vocabulary: object) -> list[str]:
        """The identity to the last bit of every weight, for each variant. A model with custom code has none."""
        if self.custom_code:
            return []
        config = {name: value for name, value in self.model.config.to_dict().items() if name not in INCIDENTAL_CONFIG}
        adapters = [self.adapters] if self.adapters else []
        parts = self._exact_digest, str(sorted(config.items())), vocabulary
        keys = [digest(*parts, variant, *adapters) for variant in self.cache_variants]
        if buffers := _samples(_saved_buffers(self.model)):
            return [digest(keys[0], _digest(buffers)), *keys]  # Up to 0.2 the keys lacked them.
        return keys

    @cached_property
    def fingerprint(self) -> dict[str, list[str]]:
        """The coarse identity that a rotation stores. For one checkpoint, each part keeps a digest in any dtype."""
        parameters = dict(self.model.get_decoder().named_parameters())
        parts: dict[str, list[torch.Tensor]] = {"embeddings": [self._embeddings]}
        altered = {name: tensor for name, tensor in parameters.items() if _is_altered(tensor)}
        if not altered and not getattr(self.model, "is_quantized", False):
            parts["layers"] = list(parameters.values())
        else:
            parts["quantised"] = list(parameters.values())
            if saved := self._saved_parameters():
                # An adapter moves the layer that it wraps.
                originals = {name: saved[name.replace(".base_layer", "")] for name in altered}
                parts["layers"] = list((parameters | originals).values())
        return {name: rounded_digests(tensors) for name, tensors in parts.items()}

    @torch.no_grad()
    def mix_tokens(self, hidden: np.ndarray) -> np.ndarray:
        """The token embeddings, weighted by the next-token distribution that a final hidden state gives."""
        head, embed = self.model.get_output_embeddings().weight, self.model.get_input_embeddings()
        if _is_altered(head) or _is_altered(self._embeddings):
            raise R2TError("primer=soft needs the model's embeddings and output layer, unquantised and not offloaded.")
        state = torch.tensor(hidden, dtype=torch.float32, device=head.device)
        logits = torch.cat([rows.float() @ state for rows in head.split(MIX_ROWS)])
        if cap := getattr(self.model.config.get_text_config(), "final_logit_softcapping", None):
            logits = cap * torch.tanh(logits / cap)
        probabilities = logits[: len(self._embeddings)].softmax(dim=0).to(self._embeddings.device)
        tokens = torch.arange(len(probabilities), device=probabilities.device)
        # Through the layer and not its table, since some families scale what it holds.
        parts = [probabilities[some] @ embed(some).float() for some in tokens.split(MIX_ROWS)]
        return torch.stack(parts).sum(dim=0).cpu().double().numpy()

    @property
    def _embeddings(self) -> torch.Tensor:
        return cast(torch.Tensor, self.model.get_input_embeddings().weight)

    def _sample_digest(self) -> str:
        return rounded_digests([*self.model.get_decoder().parameters(), self.model.get_output_embeddings().weight])[0]

    @cached_property
    def _exact_digest(self) -> str:
        """Changes with any weight, with the dtype and with quantisation. Offloaded weights go by the model's name."""
        sums = [self.name if tensor.is_meta else _bit_sum(tensor) for tensor in self.model.parameters()]
        return digest(_digest(_samples(self.model.parameters())), sums)

    def _saved_parameters(self) -> dict[str, torch.Tensor]:
        """The decoder as its files hold it, if they are there and unquantised. They are mapped, and barely read."""
        model = getattr(self.model, "get_base_model", lambda: self.model)()  # From under an adapter.
        location: dict[str, Any] = self._location | {"local_files_only": True}
        with suppress(OSError, ValueError):
            config = type(model.config).from_pretrained(self.name, **location)
            if not getattr(config, "quantization_config", None):
                saved = type(model).from_pretrained(self.name, dtype="auto", **location)
                return dict(saved.get_decoder().named_parameters())
        return {}


def change_stamp(model: PreTrainedModel) -> object:
    """A value that changes when the model does. It reads each weight once, as generating one token does."""
    if _custom_code(model):
        return object()  # Its state cannot be seen.
    tensors = [tensor for tensor in (*model.parameters(), *model.buffers()) if not tensor.is_meta]
    # On some CPUs, bitsandbytes lays its weights out anew at their first use. They cannot be trained.
    sums = [id(tensor) if hasattr(tensor, "quant_state") else _bit_sum(tensor, quickly=True) for tensor in tensors]
    places = [tensor.device for tensor in tensors], model.dtype
    return sums, places, str(model.config.to_dict()), _adapter_digest(model)


def rounded_digests(tensors: Iterable[torch.Tensor]) -> list[str]:
    samples = _samples(tensors)
    return [_digest([sample.to(dtype) for sample in samples])[:16] for dtype in ROUNDINGS]


def sampled(tensor: torch.Tensor) -> torch.Tensor:
    """The values that the digests read. Sampling them again keeps them all."""
    values = tensor.data.flatten()
    stride = (len(values) // SAMPLES_PER_TENSOR) | 1  # Odd, so that the samples do not all fall in one column.
    return values[::stride].cpu().contiguous()


def _saved_buffers(model: PreTrainedModel) -> Iterator[torch.Tensor]:
    """What a checkpoint holds beside its parameters, such as Gemma's layer scales and the biases of routers."""
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if name not in module._non_persistent_buffers_set:
                yield buffer


def _samples(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [sampled(tensor) for tensor in tensors if not tensor.is_meta]


def _digest(samples: list[torch.Tensor]) -> str:
    return digest([sample.view(torch.uint8).numpy().tobytes() for sample in samples])


def _bit_sum(tensor: torch.Tensor, *, quickly: bool = False) -> int:
    """In integers, so that it is the same on every device. The quick sum takes eight bytes at a time, and wraps."""
    values = tensor.data.flatten()
    if quickly and values.nbytes and not (values.nbytes | values.storage_offset() * values.itemsize) % 8:
        return int(values.view(torch.int64).sum())
    bits = values.view({1: torch.int8, 2: torch.int16}.get(tensor.itemsize, torch.int32))
    return int(sum(chunk.sum(dtype=torch.int64) for chunk in bits.split(1 << 22)))


def _is_altered(tensor: torch.Tensor) -> bool:
    """Whether a parameter is quantised or offloaded."""
    return tensor.is_meta or tensor.itemsize == 1 or not tensor.is_floating_point() or hasattr(tensor, "quant_state")


def comparable_config(config: PreTrainedConfig) -> dict[str, Any]:
    fields = {name: value for name, value in config.get_text_config().to_dict().items() if name not in LOADING_CONFIG}
    if vision := getattr(config, "vision_config", None):
        fields["vision_config"] = comparable_config(vision)
    return json.loads(json.dumps(fields, default=str))


def _adapter_digest(model: PreTrainedModel) -> str:
    """Of the settings that adapters hold beside their tensors: their scales, and which are active or merged."""
    settings = {}
    for path, module in model.named_modules():
        if type(module).__module__.startswith("peft.tuners"):
            for name, value in vars(module).items():
                with suppress(TypeError, ValueError):  # Only plain values are settings.
                    settings[path, name] = json.dumps(value, sort_keys=True)
    kept = sorted((key, value) for key, value in settings.items() if key[1] != "training" and value != "{}")
    return digest(kept)[:16] if kept else ""


def _custom_code(model: PreTrainedModel) -> str:
    """The name of a class, hook or `forward` in the model that comes from no known library."""
    for code in _code_in(model):
        while isinstance(code, partial):
            code = code.func
        function = getattr(code, "__func__", code)
        # A decorator copies `__module__`, but not the globals of the function that it wraps.
        module = getattr(function, "__globals__", {}).get("__name__") or getattr(function, "__module__", None) or ""
        if module.partition(".")[0] not in KNOWN_LIBRARIES:
            return f"{module}.{getattr(function, '__name__', type(function).__name__)}"
    return ""


def _code_in(model: PreTrainedModel) -> Iterator[Any]:
    yield from torch.nn.modules.module._global_forward_hooks.values()
    yield from torch.nn.modules.module._global_forward_pre_hooks.values()
    for module in model.modules():
        yield type(module)
        yield from (vars(module)[name] for name in ("forward", "_old_forward") if name in vars(module))
        yield from module._forward_hooks.values()
        yield from module._forward_pre_hooks.values()
