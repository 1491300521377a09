"""Keys and values in pages. Layers with the same window share one page table."""

import heapq
import math
from collections.abc import Sequence

import torch
from transformers import DynamicCache, PreTrainedModel

from r2t_lmeval.engines.paged.layers import LayerShape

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
        # [keys or values, places, key heads, head size]. Not initialised: attention reads only what was written.
        self.pools = {
            index: torch.empty(
                (2, (pages[shape.window] + 1) * PAGE, shape.key_heads, shape.head_size),
                dtype=model.dtype,
                device=model.device,
            )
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
