"""The identity of a checkpoint that vLLM runs, read from its files without holding it in memory."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import init_empty_weights
from safetensors import SafetensorError, safe_open
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig, PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file
from transformers.utils.hub import get_checkpoint_shard_files

from r2t_lmeval.digest import digest
from r2t_lmeval.engines.identity import ModelInfo, rounded_digests, sampled
from r2t_lmeval.errors import R2TError

AutoClass = type[AutoModelForCausalLM] | type[AutoModelForImageTextToText]
HUB_BLOB = re.compile(r"[0-9a-f]{64}")  # The Hub's cache names a large file by its SHA-256.


class CheckpointInfo(ModelInfo):
    """Its fingerprint and sample digest are those of the loaded model, unless the checkpoint is stored quantised."""

    backend = "vllm"
    context_length: int

    def __init__(self, name: str, config: PreTrainedConfig, auto_class: AutoClass, location: Mapping[str, Any]) -> None:
        """`auto_class` is the one that `hf-r2t` would load it with."""
        parts = config, config.get_text_config()
        self._is_stored_quantised = any(getattr(part, "quantization_config", None) for part in parts)
        try:
            self._files = _weight_files(name, location)
            self._stamps = _stamps(self._files)
            if self._is_stored_quantised:
                model = _embeddings_alone(self._files, config, auto_class, location.get("trust_remote_code"))
            else:
                model = _sampled_model(name, config, auto_class, location)
        except (OSError, SafetensorError) as error:
            raise R2TError(
                f"Cannot read the weights of {name} as safetensors: {error} Check the folder, or download it again."
            ) from error
        except ValueError as error:
            raise R2TError(
                f"transformers cannot build {name}, whose weights it must identify: {str(error).splitlines()[0]}"
            ) from error
        super().__init__(model, location)
        self.custom_code = ""  # vLLM runs its own code, whatever this model holds.

    @property
    def commit(self) -> str:
        """On the Hub, if that is where the files came from."""
        folder = self._files[0].parent
        return folder.name if folder.parent.name == "snapshots" else ""

    @torch.no_grad()
    def embed(self, tokens: Sequence[int]) -> np.ndarray:
        """What the model's first layer gets for `tokens`, [k, D], in float32."""
        return self.model.get_input_embeddings()(torch.tensor(tokens)).float().numpy()

    def _sample_digest(self) -> str:
        return self._stored_digests[0] if self._is_stored_quantised else super()._sample_digest()

    @cached_property
    def fingerprint(self) -> dict[str, list[str]]:
        if not self._is_stored_quantised:
            return super().fingerprint
        return {"embeddings": rounded_digests([self._embeddings]), "stored": self._stored_digests}

    @cached_property
    def _exact_digest(self) -> str:
        """Once, since the loaded weights do not change with their files."""
        with ThreadPoolExecutor() as pool:
            digests = list(pool.map(_sha256, self._files))
        if _stamps(self._files) != self._stamps:
            raise R2TError(f"The files of {self.name} have changed since it was loaded. Load it again.")
        return digest(digests)

    @cached_property
    def _stored_digests(self) -> list[str]:
        samples = {}
        for path in self._files:
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118 - It is no dict.
                    samples[key] = sampled(file.get_tensor(key).flatten().view(torch.uint8)).numpy().tobytes()
        return [digest(samples)[:16]]


def _weight_files(name: str, location: Mapping[str, object]) -> list[Path]:
    """Downloads them if need be."""
    where = {key: value for key, value in location.items() if key != "trust_remote_code"}
    index = cached_file(name, SAFE_WEIGHTS_INDEX_NAME, _raise_exceptions_for_missing_entries=False, **where)
    if index is None:
        return [Path(str(cached_file(name, SAFE_WEIGHTS_NAME, **where)))]
    shards, _ = get_checkpoint_shard_files(name, index, **where)
    return [Path(shard) for shard in shards]


def _stamps(files: Sequence[Path]) -> list[tuple[int, int]]:
    return [(status.st_size, status.st_mtime_ns) for status in map(Path.stat, files)]


def _sha256(path: Path) -> str:
    target = path.resolve()
    if target.parent.name == "blobs" and HUB_BLOB.fullmatch(target.name):
        return target.name
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _sampled_model(
    name: str, config: PreTrainedConfig, auto_class: AutoClass, location: Mapping[str, object]
) -> PreTrainedModel:
    """Load the model, but keep of each layer's weights only the samples that its digests read.

    transformers maps most weights from their files, but it builds those of experts in memory.
    """
    vocabulary = config.get_text_config().vocab_size
    samples: dict[torch.nn.Parameter, torch.Tensor] = {}

    def keep_samples(module: torch.nn.Module, _name: str, parameter: torch.nn.Parameter) -> None:
        is_table = isinstance(module, torch.nn.Embedding) or parameter.shape[:1] == (vocabulary,)
        if not parameter.is_meta and not is_table and parameter not in samples:
            samples[parameter] = sampled(parameter).clone()
            parameter.data = parameter.new_zeros(()).expand(parameter.shape)  # The rest of loading needs its shape.

    with register_module_parameter_registration_hook(keep_samples):
        model = auto_class.from_pretrained(name, dtype="auto", **location)
    for parameter, values in samples.items():
        parameter.data = values
    return model


def _embeddings_alone(
    files: Sequence[Path], config: PreTrainedConfig, auto_class: AutoClass, trust_remote_code: bool | None
) -> PreTrainedModel:
    """A model with no weights but its embeddings and output layer. transformers would dequantise all the others."""
    with init_empty_weights():
        model = auto_class.from_config(deepcopy(config), trust_remote_code=trust_remote_code)
    names = {module: name for name, module in model.named_modules()}
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    for layer in (embeddings, head):
        # Files and models differ in how they nest their modules.
        stored = _find_tensor(files, f"{names[layer].rpartition('.')[2]}.weight", layer.weight.shape)
        if stored is not None:
            layer.weight = torch.nn.Parameter(stored)
    if embeddings.weight.is_meta:
        raise R2TError(
            f"The embeddings of {config.name_or_path} are quantised. Use a checkpoint that keeps them whole."
        )
    if getattr(config, "tie_word_embeddings", False):
        head.weight = embeddings.weight
    return model


def _find_tensor(files: Sequence[Path], ending: str, shape: torch.Size) -> torch.Tensor | None:
    """The unquantised tensor of that shape with the shortest such name: a draft model's copy has a longer one."""
    found: dict[str, torch.Tensor] = {}
    for path in files:
        with safe_open(path, "pt") as file:
            found |= {key: file.get_tensor(key) for key in file.keys() if key.endswith(ending)}  # noqa: SIM118
    whole = [
        key for key, each in found.items() if each.shape == shape and each.is_floating_point() and each.itemsize > 1
    ]
    return found[min(whole, key=len)] if whole else None
