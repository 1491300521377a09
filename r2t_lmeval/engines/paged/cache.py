"""Keys and values in pages, and the models that they suit. Layers with the same window share one page table."""

import heapq
import math
import mmap
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from transformers import DynamicCache, PreTrainedModel

# Dense decoders whose attention is plain softmax over rotary keys, and the image models that wrap them.
DECODERS = {"qwen3", "qwen2", "llama", "mistral", "smollm3", "phi3", "gemma4_text"}
WRAPPERS = {"gemma4", "idefics3", "smolvlm"}


class Unsupported(Exception):
    """The paged engine cannot do this job. The message says why."""


@dataclass(frozen=True)
class LayerShape:
    key_heads: int
    head_size: int
    window: int | None
    source: int  # The layer whose keys and values this one reads: itself, unless it shares an earlier one's.


def read_layer_shapes(model: PreTrainedModel) -> list[LayerShape]:
    _check_supported(model)
    decoder = model.get_decoder()
    shapes = []
    latest: dict[int | None, int] = {}
    for index, layer in enumerate(decoder.layers):
        attention = layer.self_attn
        window = getattr(attention, "sliding_window", getattr(decoder.config, "sliding_window", None))
        if not getattr(attention, "is_kv_shared_layer", False):
            latest[window] = index
        key_heads = decoder.config.num_attention_heads // attention.num_key_value_groups
        shapes.append(LayerShape(key_heads, attention.head_dim, window, latest[window]))
    return shapes


def _check_supported(model: PreTrainedModel) -> None:
    config = model.config.get_text_config()
    if config.model_type not in DECODERS or model.config.model_type not in DECODERS | WRAPPERS:
        raise Unsupported(f"it does not know the attention of {model.config.model_type} models")
    if not type(model).__module__.startswith("transformers.models."):
        raise Unsupported(f"{type(model).__name__} is an adapter or remote code")
    if getattr(config, "enable_moe_block", False):
        raise Unsupported("the model is a mixture of experts")
    if getattr(config, "use_bidirectional_attention", None) == "all" or not getattr(config, "is_causal", True):
        raise Unsupported("the model's attention is not causal")
    if any(kind in str(config.rope_parameters) for kind in ("dynamic", "longrope")):
        raise Unsupported("the model's rotary frequencies change with the sequence's length")
    if getattr(model, "is_quantized", False) and not getattr(model, "is_loaded_in_4bit", False):
        raise Unsupported("the only quantisation it runs is bitsandbytes' 4-bit")
    if len({parameter.device for parameter in model.parameters()}) > 1 or (getattr(model, "tp_size", 0) or 0) > 1:
        raise Unsupported("the model is sharded over devices")
    if model.device.type not in ("cpu", "cuda"):
        raise Unsupported(f"it has no attention for {model.device.type} devices")


PAGE = 64
WIDEST_STEP = 256  # Tokens that one sequence may add to a sliding layer at a time.


def upload(values: Sequence[int] | Sequence[Sequence[int]], device: torch.device) -> torch.Tensor:
    """Send integers to the device without waiting for its queue."""
    tensor = torch.tensor(values, dtype=torch.int64)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def pages_for(length: int, window: int | None) -> int:
    """The most pages that a sequence holds on its way to `length` tokens."""
    pages = math.ceil(length / PAGE)
    return pages if window is None else min(pages, math.ceil((window + WIDEST_STEP) / PAGE) + 1)


def page_bytes(layer_shapes: Sequence[LayerShape], dtype: torch.dtype) -> dict[int | None, int]:
    """The size of one page of each window, over all its layers."""
    sizes: dict[int | None, int] = {}
    for index, shape in enumerate(layer_shapes):
        if shape.source == index:
            size = 2 * PAGE * shape.key_heads * shape.head_size * dtype.itemsize
            sizes[shape.window] = sizes.get(shape.window, 0) + size
    return sizes


def new_pool(shape: LayerShape, pages: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """One layer's pages and a scratch page, as [keys or values, places, key heads, head size]."""
    places = (pages + 1) * PAGE
    if device.type == "cuda":  # Not initialised: the kernel reads only what was written.
        return torch.empty((2, places, shape.key_heads, shape.head_size), dtype=dtype, device=device)
    # A CPU reads whole pages, head by head, so they must hold numbers. A mapping is zeros, and free until it is used.
    memory = mmap.mmap(-1, 2 * shape.key_heads * places * shape.head_size * dtype.itemsize, access=mmap.ACCESS_COPY)
    return torch.frombuffer(memory, dtype=dtype).view(2, shape.key_heads, places, shape.head_size).transpose(1, 2)


class PageTable:
    """Maps each slot's positions to pages. Page 0 is scratch, for the rows that pad a batch."""

    def __init__(self, window: int | None, pages: int, slots: int, longest: int, device: torch.device) -> None:
        self.window = window
        self.capacity = pages
        self.pages = torch.zeros(slots + 1, math.ceil(longest / PAGE), dtype=torch.int64, device=device)
        self._free = list(range(1, pages + 1))  # A heap: on a CPU, memory that is never touched is never taken.
        self._held: list[dict[int, int]] = [{} for _ in range(slots)]
        self._changes: dict[tuple[int, int], int] = {}

    @property
    def in_use(self) -> int:
        return self.capacity - len(self._free)

    def first_visible(self, position: int) -> int:
        """The first position that a token at `position` attends to."""
        return 0 if self.window is None else max(position + 1 - self.window, 0)

    def reserve(self, slot: int, cached: int, length: int) -> bool:
        """Hold pages up to `length`, freeing those that have left the window. Return whether there were enough."""
        held, first = self._held[slot], self.first_visible(cached) // PAGE
        while held and (oldest := next(iter(held))) < first:
            heapq.heappush(self._free, held.pop(oldest))
        for index in range(first + len(held), math.ceil(length / PAGE)):
            if not self._free:
                return False
            held[index] = self._changes[slot, index] = heapq.heappop(self._free)
        return True

    def release(self, slot: int) -> None:
        while self._held[slot]:
            heapq.heappush(self._free, self._held[slot].popitem()[1])

    def flush(self) -> None:
        """Bring the device's table up to date."""
        if self._changes:
            changes = upload([(*place, page) for place, page in self._changes.items()], self.pages.device)
            self.pages[changes[:, 0], changes[:, 1]] = changes[:, 2]
            self._changes.clear()

    def places(self, slots: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """Where these slots' positions lie in a pool."""
        return self.pages[slots, positions // PAGE] * PAGE + positions % PAGE


class PagedCache:
    def __init__(
        self,
        layer_shapes: Sequence[LayerShape],
        pages: dict[int | None, int],
        slots: int,
        longest: int,
        model: PreTrainedModel,
    ) -> None:
        self.layer_shapes = layer_shapes
        self._page_bytes = page_bytes(layer_shapes, model.dtype)
        self.tables = {
            window: PageTable(window, count, slots, longest, model.device) for window, count in pages.items()
        }
        self.pools = {
            index: new_pool(shape, pages[shape.window], model.dtype, model.device)
            for index, shape in enumerate(layer_shapes)
            if shape.source == index
        }

    def reserve(self, slot: int, cached: int, length: int) -> bool:
        return all(table.reserve(slot, cached, length) for table in self.tables.values())

    def release(self, slot: int) -> None:
        for table in self.tables.values():
            table.release(slot)

    def flush(self) -> None:
        for table in self.tables.values():
            table.flush()

    def bytes_in_use(self) -> int:
        return sum(table.in_use * self._page_bytes[window] for window, table in self.tables.items())

    def load(self, source: DynamicCache, contexts: Sequence[tuple[int, int, int]]) -> None:
        """Copy contexts, each (row, slot, length), out of a left-padded transformers cache."""
        self.flush()
        for window, table in self.tables.items():
            visible = [
                (row, slot, position, position - length)
                for row, slot, length in contexts
                for position in range(table.first_visible(length), length)
            ]
            rows, slots, positions, from_end = upload(visible, table.pages.device).reshape(-1, 4).T
            places = table.places(slots, positions)
            for index, (keys, values, *_) in enumerate(source):
                if index in self.pools and self.layer_shapes[index].window == window:
                    self.pools[index][0, places] = keys[rows, :, from_end]
                    self.pools[index][1, places] = values[rows, :, from_end]
