"""Paged attention in plain torch, for the CPU."""

from functools import cache

import torch

from r2t_lmeval.engines.paged.cache import PageTable

GATHERED_TOKENS = 2048  # Per call: small enough to stay in the CPU's cache, and to pad little.


class _Part:
    """Some neighbouring sequences of the batch, padded to the longest."""

    def __init__(self, table: PageTable, slots: torch.Tensor, positions: torch.Tensor, keys: torch.Tensor) -> None:
        age = positions[:, :, None] - keys[:, None]
        visible = (age >= 0) & (age < table.window) if table.window else age >= 0
        # Past its end a row repeats its last place, since unwritten memory may hold NaN.
        self._places = table.places(slots[:, None], keys.minimum(positions[:, -1:])).flatten()
        self._shape = keys.shape
        self._first = int(self._places[0]) if (self._places.diff() == 1).all() else None
        self._mask = cache(lambda group, dtype: None if visible.all() else _additive(visible, group, dtype))

    def attend(self, pool: torch.Tensor, queries: torch.Tensor, group: int, scale: float) -> torch.Tensor:
        if self._first is None:
            halves = [half.index_select(0, self._places) for half in pool]
        else:  # Adjacent pages, as a lone sequence has, are read in place.
            halves = list(pool.narrow(1, self._first, len(self._places)))
        keys, values = (half.unflatten(0, self._shape).transpose(1, 2) for half in halves)
        mask = self._mask(group, queries.dtype)
        return torch.nn.functional.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)


class TorchAttention:
    """One step's attention for the layers of one window. What to gather is worked out once, for all of them."""

    def __init__(self, table: PageTable, slots: torch.Tensor, positions: torch.Tensor) -> None:
        self._written = table.places(slots[:, None], positions).flatten()
        self._width = positions.shape[1]
        self._parts: list[tuple[slice, _Part]] = []
        starts = positions[:, 0].tolist()
        firsts = [table.first_visible(start) for start in starts]
        spans = [start + self._width - first for start, first in zip(starts, firsts, strict=True)]
        row = 0
        while row < len(spans):
            rows = slice(row, row + max(GATHERED_TOKENS // max(spans[row:]), 1))
            keys = torch.tensor(firsts[rows])[:, None] + torch.arange(max(spans[rows]))
            self._parts.append((rows, _Part(table, slots[rows], positions[rows], keys)))
            row = rows.stop

    def store(self, pool: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> None:
        pool.index_copy_(1, self._written, torch.stack([keys, values]))

    def attend(self, pool: torch.Tensor, queries: torch.Tensor, scale: float) -> torch.Tensor:
        """`queries` and the result are [B * T, heads, head size]."""
        _, _, key_heads, size = pool.shape
        group = queries.shape[1] // key_heads
        # The queries that share a key head become rows of one matrix, so that keys are read once.
        packed = queries.reshape(-1, self._width, key_heads, group, size).transpose(1, 2).flatten(2, 3)
        results = [part.attend(pool, packed[rows], group, scale) for rows, part in self._parts]
        merged = torch.cat(results) if len(results) > 1 else results[0]
        return merged.unflatten(2, (self._width, group)).transpose(1, 2).reshape(queries.shape)


def _additive(visible: torch.Tensor, group: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.where(visible, 0.0, -torch.inf).to(dtype).repeat_interleave(group, dim=1)[:, None]
