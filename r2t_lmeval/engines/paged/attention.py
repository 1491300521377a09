"""Puts the paged cache under an unmodified transformers model, through its attention interface."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention

from r2t_lmeval.engines.forward import attention_implementation
from r2t_lmeval.engines.paged.cache import PAGE, PagedCache, PageTable

if TYPE_CHECKING:
    from r2t_lmeval.engines.paged.kernels import TritonAttention

IMPLEMENTATION = "r2t"
GATHERED_TOKENS = 2048  # Per call: small enough to stay in the CPU's cache, and to pad little.
FUSED_FROM = 64  # Queries per key head. With fewer, torch's fused attention is slow in 16 bits.


@dataclass(frozen=True)
class _Part:
    """Some neighbouring sequences of the batch, padded to the longest."""

    rows: slice
    pages: torch.Tensor | slice  # Adjacent pages, as a lone sequence has, are read in place.
    mask: torch.Tensor  # [B, T, 1, keys], to be added to the scores.


class TorchAttention:
    """One step's attention on a CPU, for the layers of one window. What to gather is worked out once for all."""

    def __init__(
        self, table: PageTable, slots: torch.Tensor, positions: torch.Tensor, kept: torch.Tensor | None
    ) -> None:
        self._shape = positions.shape
        self._written = table.places(slots[:, None], positions).flatten()
        self._kept = None if kept is None else kept.flatten().nonzero()[:, 0]
        widths = [positions.shape[1]] * len(slots)
        if kept is not None:
            self._written, widths = self._written[self._kept], kept.sum(dim=1).tolist()
        # For all parts and layers, since page faults in new memory would take longer than the products.
        self._gathered, self._widened = torch.empty(0, dtype=torch.uint8), torch.empty(0, dtype=torch.float32)
        firsts = torch.tensor([table.first_visible(start) // PAGE for start in positions[:, 0].tolist()])[:, None]
        lasts = (positions[:, :1] + torch.tensor(widths)[:, None] - 1) // PAGE
        counts = (lasts + 1 - firsts).flatten().tolist()
        self._parts: list[_Part] = []
        row = 0
        while row < len(counts):
            rows = slice(row, row + max(GATHERED_TOKENS // PAGE // max(counts[row:]), 1))
            row, count = rows.stop, max(counts[rows])
            # Past its end a row repeats its last page, which the mask hides.
            pages = table.pages[slots[rows, None], (firsts[rows] + torch.arange(count)).minimum(lasts[rows])].flatten()
            adjacent = slice(int(pages[0]), int(pages[-1]) + 1) if (pages.diff() == 1).all() else None
            age = (positions[rows, : max(widths[rows])] - firsts[rows] * PAGE)[..., None] - torch.arange(count * PAGE)
            visible = (age >= 0) & (age < table.window) if table.window else age >= 0
            self._parts.append(_Part(rows, adjacent or pages, torch.where(visible, 0.0, -torch.inf)[:, :, None]))

    def store(self, pool: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> None:
        """Write the step's keys and values, [tokens, key heads, head size], to their pages."""
        pool.index_copy_(1, self._written, torch.stack([keys, values]))

    def attend(self, pool: torch.Tensor, queries: torch.Tensor, scale: float) -> torch.Tensor:
        """`queries` and the result are [tokens, heads, head size]."""
        _, _, key_heads, size = pool.shape
        if self._kept is not None:
            queries = queries.new_zeros(self._shape.numel(), *queries.shape[1:]).index_copy_(0, self._kept, queries)
        result = queries.new_empty(queries.shape)
        source, target = (each.view(*self._shape, key_heads, -1, size).movedim(2, 0) for each in (queries, result))
        pages = pool.transpose(1, 2).view(2, key_heads, -1, PAGE * size)
        for part in self._parts:
            place = slice(None), part.rows, slice(part.mask.shape[1])
            target[place] = self._attend_part(part, pages, source[place], scale)
        return result if self._kept is None else result[self._kept]

    def _attend_part(self, part: _Part, pages: torch.Tensor, queries: torch.Tensor, scale: float) -> torch.Tensor:
        """`queries` and the result are [key heads, B, T, group, head size]."""
        key_heads, sequences, width, group, size = queries.shape
        if isinstance(part.pages, slice):
            pages = pages[:, :, part.pages]
        else:
            self._gathered = self._gathered.to(pages.dtype).resize_(0)
            pages = torch.index_select(pages, 2, part.pages, out=self._gathered)
        keys, values = pages.view(2, key_heads, sequences, -1, size)
        rows = queries.flatten(2, 3)  # The queries that share a key head form one matrix, so keys are read once.
        if keys.dtype == torch.float32 or width * group >= FUSED_FROM:
            mask = part.mask.to(keys.dtype).expand(-1, -1, group, -1).flatten(1, 2)[None]
            return scaled_dot_product_attention(rows, keys, values, mask, scale=scale).view(queries.shape)
        # As in fused attention, the scores are kept in float32 and the weights are rounded.
        scores = rows.float() @ self._widened.resize_(keys.shape).copy_(keys).mT
        weights = part.mask.add(scores.unflatten(2, (width, group)), alpha=scale).softmax(dim=-1)
        return (weights.to(values.dtype).flatten(2, 3) @ values).view(queries.shape)


def step_attention(
    table: PageTable, slots: torch.Tensor, positions: torch.Tensor, kept: torch.Tensor | None = None
) -> TorchAttention | TritonAttention:
    """For a step that continues `slots` at `positions`, [B, T]. On a CPU, `kept` may cut rows short."""
    if not slots.is_cuda:
        return TorchAttention(table, slots, positions, kept)
    from r2t_lmeval.engines.paged.kernels import TritonAttention  # Only CUDA has Triton.

    return TritonAttention(table, slots, positions)


class Pass:
    """One pass through the layers. They call in order, so compiled layers need not know their index, or the batch."""

    def __init__(
        self, cache: PagedCache, slots: torch.Tensor, positions: torch.Tensor, kept: torch.Tensor | None = None
    ) -> None:
        self._pools = cache.pools
        self._windows = {size: step_attention(table, slots, positions, kept) for size, table in cache.tables.items()}
        self._layers = enumerate(cache.layer_shapes)

    def attend(self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float) -> torch.Tensor:
        index, shape = next(self._layers)
        window, pool = self._windows[shape.window], self._pools[shape.source]
        if shape.source == index:
            window.store(pool, keys, values)
        return window.attend(pool, queries, scale)

    @contextmanager
    def under(self, model: transformers.PreTrainedModel) -> Iterator[None]:
        """Within this block, the model takes the step's tokens as one row."""
        token = _current_pass.set(self)
        try:
            with attention_implementation(model, IMPLEMENTATION):
                yield
        finally:
            _current_pass.reset(token)


_current_pass: ContextVar[Pass] = ContextVar("current_pass")


def _attend(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float) -> torch.Tensor:
    return _current_pass.get().attend(queries, keys, values, scale)


_opaque_attend = torch.library.custom_op("r2t::attend", _attend, mutates_args=())
_opaque_attend.register_fake(lambda queries, *_: queries.new_empty(queries.shape))


def _attention_interface(
    _module: torch.nn.Module,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    _mask: None,
    scaling: float,
    **_: object,
) -> tuple[torch.Tensor, None]:
    attend = _opaque_attend if torch.compiler.is_compiling() else _attend
    return attend(queries[0].transpose(0, 1), keys[0].transpose(0, 1), values[0].transpose(0, 1), scaling)[None], None


transformers.AttentionInterface.register(IMPLEMENTATION, _attention_interface)
