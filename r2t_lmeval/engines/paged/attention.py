"""Puts the paged cache under an unmodified transformers model, through its attention interface."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
import transformers

from r2t_lmeval.engines.forward import attention_implementation
from r2t_lmeval.engines.paged.backends import step_attention
from r2t_lmeval.engines.paged.cache import PagedCache

IMPLEMENTATION = "r2t"


class _Pass:
    """One pass through the layers. They call in order, so compiled layers need not know their index, or the batch."""

    def __init__(self, cache: PagedCache, slots: torch.Tensor, positions: torch.Tensor) -> None:
        self._pools = cache.pools
        self._windows = {window: step_attention(table, slots, positions) for window, table in cache.tables.items()}
        self._layers = enumerate(cache.layer_shapes)

    def attend(self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float) -> torch.Tensor:
        index, shape = next(self._layers)
        window, pool = self._windows[shape.window], self._pools[shape.source]
        if shape.source == index:
            window.store(pool, keys, values)
        return window.attend(pool, queries, scale).contiguous()


_current_pass: ContextVar[_Pass] = ContextVar("current_pass")


@contextmanager
def paged_attention(
    model: transformers.PreTrainedModel, cache: PagedCache, slots: torch.Tensor, positions: torch.Tensor
) -> Iterator[None]:
    """Within this block, one pass over [1, B * T] tokens continues the sequences in `slots` at `positions`, [B, T]."""
    token = _current_pass.set(_Pass(cache, slots, positions))
    try:
        with attention_implementation(model, IMPLEMENTATION):
            yield
    finally:
        _current_pass.reset(token)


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
