"""Fast products with 16-bit weights on a CPU: in bfloat16 where it has instructions for that, or else in float32."""

import copy
import ctypes
import math
import mmap
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, count

import psutil
import torch
from torch import nn
from transformers import PreTrainedModel

from r2t_lmeval.engines.protocol import Request

SIXTEEN_BITS = (torch.bfloat16, torch.float16)
CHUNK = 1 << 19  # Weights that a thread converts at a time: few enough to stay in the CPU's cache.
# Packing pays for itself within about this many passes through the model, whatever their number of rows.
CALLS_BEFORE_PACKING = 64
MANY_REQUESTS = 4
MEMORY_RESERVE = 1 << 30
PACKING_THREADS = 8  # Each holds a layer in float32, within that reserve.
MADV_PAGEOUT = 21
WORTH_PAGING_OUT = 4 << 20


class PackingLinear(nn.Module):
    """Stands in for a 16-bit layer, whose weights it never changes. It can pack a copy of them."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.bias = None if layer.bias is None else layer.bias.data
        self._weight = layer.weight.data
        self._packed: object = None

    @property
    def weight(self) -> torch.Tensor:
        """For the few architectures that read it directly."""
        return self._weight

    def pack(self) -> None:
        if self._packed is None and psutil.virtual_memory().available > 4 * self._weight.nbytes + MEMORY_RESERVE:
            with suppress(AttributeError, RuntimeError):  # Not every build of torch has oneDNN and FBGEMM.
                self._packed = self._packed_weight()
                _page_out(self._weight)

    def _packed_weight(self) -> object:
        """oneDNN's own layout, which spares each product from rearranging the weights."""
        return torch.ops.mkldnn._reorder_linear_weight(self._weight)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        if self._packed is None:
            return nn.functional.linear(rows, self._weight, self.bias)
        return torch.ops.mkldnn._linear_pointwise.default(rows, self._packed, self.bias, "none", [], "")


class Float32Linear(PackingLinear):
    """Multiplies float32 rows by the 16-bit weights."""

    def __init__(self, layer: nn.Linear, scratch: torch.Tensor) -> None:
        super().__init__(layer)
        self.bias = None if self.bias is None else self.bias.float()
        self._scratch = scratch

    @property
    def weight(self) -> torch.Tensor:
        return self._weight.float()

    def _packed_weight(self) -> object:
        """FBGEMM keeps weights in float16, which holds any bfloat16 value in its range to within 3e-8."""
        weight = self.weight
        lowest, highest = weight.aminmax()
        is_in_range = max(-lowest, highest) < torch.finfo(torch.float16).max
        return torch.ops.quantized.linear_prepack_fp16(weight, self.bias) if is_in_range else None

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        if self._packed is not None:
            return torch.ops.quantized.linear_dynamic_fp16(rows, self._packed)
        # As a batched product, so that each thread multiplies by the share of the weights that it has converted.
        threads, room = self._scratch.shape
        matrix = rows.reshape(-1, self.in_features)
        parts: list[torch.Tensor] = []
        for chunk in self._weight.split(threads * (room // self.in_features)):
            converted = self._scratch.flatten()[: chunk.numel()].view(chunk.shape).copy_(chunk)
            shares = converted.view(math.gcd(len(chunk), threads), -1, self.in_features)
            parts.extend(torch.bmm(matrix.expand(len(shares), -1, -1), shares.mT))
        output = torch.cat(parts, dim=-1).view(*rows.shape[:-1], self.out_features)
        return output if self.bias is None else output + self.bias


def has_bfloat16_products(model: PreTrainedModel) -> bool:
    return model.dtype == torch.bfloat16 and _is_plain_on_cpu(model) and torch.cpu._is_avx512_bf16_supported()


def in_bfloat16(model: PreTrainedModel) -> PreTrainedModel:
    """Return a second model, which shares the first one's tensors and can pack its layers."""
    replacements: dict[int, object] = {id(tensor): tensor for tensor in _other_tensors(model)}
    replacements |= {id(layer): PackingLinear(layer) for layer in _linear_layers(model)}
    return _packing_copy(model, replacements)


def gains_from_float32(model: PreTrainedModel) -> bool:
    """Whether `in_float32` would make this model faster, and has the memory that it needs."""
    if model.dtype not in SIXTEEN_BITS or not _is_plain_on_cpu(model) or has_bfloat16_products(model):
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
    return _packing_copy(model, replacements)


def pack_for(model: PreTrainedModel, requests: Sequence[Request]) -> None:
    """Pack at once for a job that is all but sure to gain by it. In any other, the model waits until it would have."""
    long = [request for request in requests if request.rules.budget - len(request.written) >= CALLS_BEFORE_PACKING]
    if len(long) >= MANY_REQUESTS or any(request.rules.thinking for request in long):
        _pack(model)


def _packing_copy(model: PreTrainedModel, replacements: dict[int, object]) -> PreTrainedModel:
    """A copy with these parts replaced, which packs its layers once it is much used."""
    calls = count(1)

    def count_call(copied: nn.Module, _inputs: object) -> None:
        if next(calls) == CALLS_BEFORE_PACKING:
            _pack(copied)

    copied = copy.deepcopy(model, replacements)
    copied.register_forward_pre_hook(count_call)
    return copied


def _pack(model: nn.Module) -> None:
    layers = [module for module in model.modules() if isinstance(module, PackingLinear)]
    # FBGEMM packs a layer on one thread, where oneDNN uses them all.
    uses_fbgemm = any(isinstance(layer, Float32Linear) for layer in layers)
    with ThreadPoolExecutor(min(torch.get_num_threads(), PACKING_THREADS) if uses_fbgemm else 1) as pool:
        list(pool.map(PackingLinear.pack, layers))


def _page_out(tensor: torch.Tensor) -> None:
    """Loaded weights are mapped from their file. Once packed they are not read, so Linux may take their memory back."""
    if sys.platform == "linux" and tensor.nbytes >= WORTH_PAGING_OUT:
        start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(tensor.nbytes), MADV_PAGEOUT)


def _is_plain_on_cpu(model: PreTrainedModel) -> bool:
    is_altered = getattr(model, "is_quantized", False) or hasattr(model, "peft_config")
    return not is_altered and all(parameter.device.type == "cpu" for parameter in model.parameters())


def _linear_layers(model: PreTrainedModel) -> list[nn.Linear]:
    """Those that do nothing but multiply: a subclass, a hook or a `forward` of its own may do more."""
    layers = [module for module in model.modules() if type(module) is nn.Linear and "forward" not in vars(module)]
    return [layer for layer in layers if not layer._forward_hooks and not layer._forward_pre_hooks]


def _other_tensors(model: PreTrainedModel) -> list[torch.Tensor]:
    linear = set(_linear_layers(model))
    others = [module for module in model.modules() if module not in linear]
    tensors = (chain(module.parameters(recurse=False), module.buffers(recurse=False)) for module in others)
    return list({id(tensor): tensor for tensor in chain.from_iterable(tensors)}.values())
