"""Float32 arithmetic over 16-bit weights, for CPUs that have no fast 16-bit product."""

import copy
import ctypes
import math
import mmap
import sys
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain

import psutil
import torch
from torch import nn
from transformers import PreTrainedModel

SIXTEEN_BITS = (torch.bfloat16, torch.float16)
CHUNK = 1 << 21  # Weights that a thread converts at a time: few enough to stay in the CPU's cache.
# Packing pays for itself within about this many products, whatever their number of rows.
CALLS_BEFORE_PACKING = 64
MANY_REQUESTS = 8
MEMORY_RESERVE = 1 << 30
MADV_PAGEOUT = 21
WORTH_PAGING_OUT = 4 << 20


class Float32Linear(nn.Module):
    """Multiplies float32 rows by a 16-bit layer's weights, which it shares and never changes."""

    def __init__(self, layer: nn.Linear, scratch: torch.Tensor) -> None:
        super().__init__()
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.bias = None if layer.bias is None else layer.bias.data.float()
        self._weight = layer.weight.data
        self._scratch = scratch
        self._calls = 0
        self._packed: torch.ScriptObject | None = None

    @property
    def weight(self) -> torch.Tensor:
        """For the few architectures that read it directly."""
        return self._weight.float()

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        self._calls += 1
        if self._calls == CALLS_BEFORE_PACKING:
            self.pack()
        if self._packed is not None:
            return torch.ops.quantized.linear_dynamic_fp16(rows, self._packed)
        output = self._convert_and_multiply(rows.reshape(-1, self.in_features))
        output = output.view(*rows.shape[:-1], self.out_features)
        return output if self.bias is None else output + self.bias

    def _convert_and_multiply(self, rows: torch.Tensor) -> torch.Tensor:
        """As a batched product, so that each thread multiplies by the share of the weights that it has converted."""
        threads, room = self._scratch.shape
        parts: list[torch.Tensor] = []
        for chunk in self._weight.split(threads * (room // self.in_features)):
            converted = self._scratch.flatten()[: chunk.numel()].view(chunk.shape).copy_(chunk)
            shares = converted.view(math.gcd(len(chunk), threads), -1, self.in_features)
            parts.extend(torch.bmm(rows.expand(len(shares), -1, -1), shares.mT))
        return torch.cat(parts, dim=-1)

    def pack(self) -> None:
        """FBGEMM keeps weights in float16, which holds any bfloat16 value in its range to within 3e-8."""
        if self._packed is not None or psutil.virtual_memory().available < 4 * self._weight.nbytes + MEMORY_RESERVE:
            return
        weight = self.weight
        lowest, highest = weight.aminmax()
        if max(-lowest, highest) < torch.finfo(torch.float16).max:
            with suppress(AttributeError, RuntimeError):  # Not every build of torch has FBGEMM.
                self._packed = torch.ops.quantized.linear_prepack_fp16(weight, self.bias)
                _page_out(self._weight)


def gains_from_float32(model: PreTrainedModel) -> bool:
    """Whether `in_float32` would make this model faster, and has the memory that it needs."""
    if model.dtype not in SIXTEEN_BITS or getattr(model, "is_quantized", False) or hasattr(model, "peft_config"):
        return False
    if any(parameter.device.type != "cpu" for parameter in model.parameters()):
        return False
    if model.dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported():
        return False
    # The total and not what is free, so that the choice does not change from run to run.
    return 2 * sum(tensor.nbytes for tensor in _other_tensors(model)) < psutil.virtual_memory().total // 2


def in_float32(model: PreTrainedModel) -> PreTrainedModel:
    """Return a second model that computes in float32. The first is left as it is."""
    # One for all products, since page faults in a new one would double their time. It is written to in any mode.
    with torch.inference_mode(False):
        scratch = torch.empty(torch.get_num_threads(), CHUNK, dtype=torch.float32, device="cpu")
    replacements: dict[int, object] = {id(layer): Float32Linear(layer, scratch) for layer in _linear_layers(model)}
    for tensor in _other_tensors(model):
        values = tensor.data.float() if tensor.dtype in SIXTEEN_BITS else tensor.data
        is_parameter = isinstance(tensor, nn.Parameter)
        replacements[id(tensor)] = nn.Parameter(values, requires_grad=False) if is_parameter else values
    return copy.deepcopy(model, replacements)


def pack_for(model: PreTrainedModel, budgets: Sequence[int]) -> None:
    """Pack at once for a job that is all but sure to gain by it. In any other, each layer waits until it would have."""
    if sum(budget >= CALLS_BEFORE_PACKING for budget in budgets) >= MANY_REQUESTS:
        for module in model.modules():
            if isinstance(module, Float32Linear):
                module.pack()


def _page_out(tensor: torch.Tensor) -> None:
    """Loaded weights are mapped from their file. Once packed they are not read, so Linux may take their memory back."""
    if sys.platform == "linux" and tensor.nbytes >= WORTH_PAGING_OUT:
        start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(tensor.nbytes), MADV_PAGEOUT)


def _linear_layers(model: PreTrainedModel) -> list[nn.Linear]:
    """Those that do nothing but multiply: a subclass or a hook may do more."""
    layers = [module for module in model.modules() if type(module) is nn.Linear]
    return [layer for layer in layers if not layer._forward_hooks and not layer._forward_pre_hooks]


def _other_tensors(model: PreTrainedModel) -> list[torch.Tensor]:
    linear = set(_linear_layers(model))
    others = [module for module in model.modules() if module not in linear]
    tensors = (chain(module.parameters(recurse=False), module.buffers(recurse=False)) for module in others)
    return list({id(tensor): tensor for tensor in chain.from_iterable(tensors)}.values())
