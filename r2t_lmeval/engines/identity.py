"""What the method needs of a model's weights: telling checkpoints apart, since names change, and `primer=soft`."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, cast

import numpy as np
import torch
from transformers import PreTrainedModel

from r2t_lmeval.digest import digest
from r2t_lmeval.errors import R2TError
from r2t_lmeval.method.rotation import Rotation

SAMPLES_PER_TENSOR = 8192
ROUNDINGS = (torch.bfloat16, torch.float16)
# Where a model lies, and who saved it, do not change what it computes.
INCIDENTAL_CONFIG = ("_name_or_path", "transformers_version")
MIX_ROWS = 4096


class Weights:
    def __init__(self, model: PreTrainedModel, location: Mapping[str, object] | None = None) -> None:
        """`location` holds the arguments, beside its name, with which the checkpoint's files were found."""
        self._model = model
        self._location = dict(location or {})

    @property
    def name(self) -> str:
        return str(self._model.name_or_path)

    @property
    def width(self) -> int:
        return self._embeddings.shape[1]

    def exact_identity(self) -> tuple[str, str]:
        """The weights' digest and the config. They change with any weight, with the dtype and with quantisation."""
        return exact_digest(self._model), self.config_identity()

    def config_identity(self) -> str:
        config = {name: value for name, value in self._model.config.to_dict().items() if name not in INCIDENTAL_CONFIG}
        return str(sorted(config.items()))

    def sample_digest(self) -> str:
        """A quick name for the language model's weights, the same in float32 and bfloat16, and with any wrapper."""
        tensors = [*self._model.get_decoder().parameters(), self._model.get_output_embeddings().weight]
        return rounded_digests(tensors)[0]

    def fingerprint(self) -> dict[str, list[str]]:
        """Digests of the language model's parts. For one checkpoint, each part keeps one of them in any dtype."""
        parameters = dict(self._model.get_decoder().named_parameters())
        parts: dict[str, list[torch.Tensor]] = {"embeddings": [self._embeddings]}
        altered = {name: tensor for name, tensor in parameters.items() if _is_altered(tensor)}
        if not altered and not getattr(self._model, "is_quantized", False):
            parts["layers"] = list(parameters.values())
        else:
            parts["quantised"] = list(parameters.values())
            if saved := self._saved_parameters():
                # An adapter moves the layer that it wraps.
                originals = {name: saved[name.replace(".base_layer", "")] for name in altered}
                parts["layers"] = list((parameters | originals).values())
        return {name: rounded_digests(tensors) for name, tensors in parts.items()}

    def check_fits(self, rotation: Rotation) -> None:
        """Refuse a rotation that was fitted on another model."""
        cure = f"Fit one for this model: r2t fit --model {self.name} ..."
        if rotation.width != self.width:
            raise R2TError(f"The rotation has width {rotation.width}, but {self.name} has width {self.width}. {cure}")
        if rotation.provenance is None:
            return
        fitted_name, fitted, loaded = rotation.provenance.model, rotation.provenance.weights, self.fingerprint()
        in_both = fitted.keys() & loaded.keys()
        layers = next((part for part in ("layers", "quantised", "stored") if part in in_both), None)
        if any(set(fitted[part]).isdisjoint(loaded[part]) for part in in_both & {"embeddings", layers}):
            raise R2TError(
                f"The rotation was fitted on a different model, {fitted_name}: the weights of {self.name} "
                f"are not the same. {cure}"
            )
        if layers is None and self.name != fitted_name:
            raise R2TError(
                f"The rotation was fitted on {fitted_name}, and quantisation hides whether {self.name} has the same "
                f"layers or is a fine-tune. Run {fitted_name} itself, with quantize=nf4 if you like. {cure}"
            )

    @torch.no_grad()
    def mix_tokens(self, hidden: np.ndarray) -> np.ndarray:
        """The token embeddings, weighted by the next-token distribution that a final hidden state gives."""
        head, embed = self._model.get_output_embeddings().weight, self._model.get_input_embeddings()
        if _is_altered(head) or _is_altered(self._embeddings):
            raise R2TError("primer=soft needs the model's embeddings and output layer, unquantised and not offloaded.")
        state = torch.tensor(hidden, dtype=torch.float32, device=head.device)
        logits = torch.cat([rows.float() @ state for rows in head.split(MIX_ROWS)])
        if cap := getattr(self._model.config.get_text_config(), "final_logit_softcapping", None):
            logits = cap * torch.tanh(logits / cap)
        probabilities = logits[: len(self._embeddings)].softmax(dim=0).to(self._embeddings.device)
        tokens = torch.arange(len(probabilities), device=probabilities.device)
        # Through the layer and not its table, since some families scale what it holds.
        parts = [probabilities[some] @ embed(some).float() for some in tokens.split(MIX_ROWS)]
        return torch.stack(parts).sum(dim=0).cpu().double().numpy()

    @property
    def _embeddings(self) -> torch.Tensor:
        return cast(torch.Tensor, self._model.get_input_embeddings().weight)

    def _saved_parameters(self) -> dict[str, torch.Tensor]:
        """The decoder as its files hold it, if they are there and unquantised. They are mapped, and barely read."""
        model = getattr(self._model, "get_base_model", lambda: self._model)()  # From under an adapter.
        location: dict[str, Any] = self._location | {"local_files_only": True}
        with suppress(OSError, ValueError):
            config = type(model.config).from_pretrained(self.name, **location)
            if not getattr(config, "quantization_config", None):
                saved = type(model).from_pretrained(self.name, dtype="auto", **location)
                return dict(saved.get_decoder().named_parameters())
        return {}


def exact_digest(model: PreTrainedModel) -> str:
    """Changes with any weight, with the dtype and with quantisation. Offloaded weights go by the model's name."""
    sums = [model.name_or_path if tensor.is_meta else _bit_sum(tensor) for tensor in model.parameters()]
    return digest(_digest(_samples(model.parameters())), sums)


def _is_altered(tensor: torch.Tensor) -> bool:
    """Whether a parameter is quantised or offloaded."""
    return tensor.is_meta or tensor.itemsize == 1 or not tensor.is_floating_point() or hasattr(tensor, "quant_state")


def _bit_sum(tensor: torch.Tensor) -> int:
    """In integers, so that it is the same on every device."""
    bits = tensor.data.flatten().view({1: torch.int8, 2: torch.int16}.get(tensor.itemsize, torch.int32))
    return int(sum(chunk.sum(dtype=torch.int64) for chunk in bits.split(1 << 22)))


def rounded_digests(tensors: Iterable[torch.Tensor]) -> list[str]:
    samples = _samples(tensors)
    return [_digest([sample.to(dtype) for sample in samples])[:16] for dtype in ROUNDINGS]


def sampled(tensor: torch.Tensor) -> torch.Tensor:
    """The values that the digests read. Sampling them again keeps them all."""
    values = tensor.data.flatten()
    stride = (len(values) // SAMPLES_PER_TENSOR) | 1  # Odd, so that the samples do not all fall in one column.
    return values[::stride].cpu().contiguous()


def _samples(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [sampled(tensor) for tensor in tensors if not tensor.is_meta]


def _digest(samples: list[torch.Tensor]) -> str:
    return digest([sample.view(torch.uint8).numpy().tobytes() for sample in samples])
