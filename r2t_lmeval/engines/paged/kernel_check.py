"""Checking this GPU's kernels against plain torch, at the model's own shapes and with no model in between."""

from collections.abc import Sequence

import torch
from transformers import PreTrainedModel

from r2t_lmeval.engines import sampling as plain
from r2t_lmeval.engines.paged import backends
from r2t_lmeval.engines.paged.cache import PAGE, WIDEST_STEP, PageTable, pages_for
from r2t_lmeval.engines.paged.layers import LayerShape, Unsupported
from r2t_lmeval.engines.settings import Sampling

# Tokens cached before the step: enough to give each slice several blocks, none, and a step that crosses a page.
CACHED = (2300, 0, PAGE - 1)
# The kernel rounds its weights and its result to the model's dtype, and nothing else.
TOLERANCES = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-4}
SAMPLED_ROWS = 32


def check_kernels(model: PreTrainedModel, layer_shapes: Sequence[LayerShape], drafts: int, sampling: Sampling) -> None:
    """Raise `Unsupported` unless attention is right at each layer shape and step width, and sampling is too."""
    config = model.config.get_text_config()
    heads = config.num_attention_heads
    for shape in {(each.key_heads, each.head_size, each.window): each for each in layer_shapes}.values():
        # Recomputing takes steps of any width. The last two reach the kernel's other block sizes.
        for width in sorted({1, 1 + drafts, max(32 * shape.key_heads // heads, 1), WIDEST_STEP}):
            error = attention_error(shape, heads, width, model.dtype, model.device)
            if not error <= TOLERANCES[model.dtype]:
                raise Unsupported(
                    f"its attention was {error:.1%} off for heads of size {shape.head_size} in steps of {width} tokens"
                )
    if plain.spans_vocabulary(sampling, config.vocab_size):
        wrong = sampling_errors(sampling, config.vocab_size, model.dtype, model.device)
        if wrong > 1:  # Rounding may, rarely, move a token across the edge of top-p.
            raise Unsupported(f"its sampler chose {wrong} of {SAMPLED_ROWS} tokens wrongly")


def attention_error(shape: LayerShape, heads: int, width: int, dtype: torch.dtype, device: torch.device) -> float:
    """The largest relative error of any one token's attention, in a step of `width` tokens of three sequences."""
    generator = torch.Generator().manual_seed(0)
    lengths = [cached + width for cached in CACHED]
    table = _interleaved_table(shape.window, lengths, device)
    size = (shape.key_heads, shape.head_size)
    # What was never written must never be read.
    pool = torch.full((2, (table.capacity + 1) * PAGE, *size), torch.nan, dtype=dtype, device=device)
    histories = [torch.randn(2, length, *size, generator=generator).to(device, dtype) for length in lengths]
    for slot, (cached, history) in enumerate(zip(CACHED, histories, strict=True)):
        visible = torch.arange(table.first_visible(cached), cached, device=device)
        pool[:, table.places(torch.full_like(visible, slot), visible)] = history[:, visible]
    positions = torch.tensor(CACHED, device=device)[:, None] + torch.arange(width, device=device)
    queries = torch.randn(len(CACHED), width, heads, shape.head_size, generator=generator).to(device, dtype)
    scale = shape.head_size**-0.5

    attention = backends.step_attention(table, torch.arange(len(CACHED), device=device), positions)
    keys, values = torch.cat([history[:, -width:] for history in histories], dim=1)
    attention.store(pool, keys, values)
    result = attention.attend(pool, queries.flatten(0, 1), scale)
    exact = torch.cat([_exact(*pair, shape.window, scale) for pair in zip(queries, histories, strict=True)])
    return float(((result - exact).flatten(1).norm(dim=1) / exact.flatten(1).norm(dim=1)).max())


def sampling_errors(sampling: Sampling, vocabulary: int, dtype: torch.dtype, device: torch.device) -> int:
    """How many rows of random logits, from flat to peaked, give another token on `device` than on the CPU."""
    logits = torch.randn(SAMPLED_ROWS, vocabulary, generator=torch.Generator().manual_seed(0))
    logits = (logits * torch.linspace(0.5, 8, SAMPLED_ROWS)[:, None]).to(dtype)
    counters = torch.arange(SAMPLED_ROWS)
    chosen = backends.choose_tokens(logits.to(device), counters.to(device), counters.to(device), sampling)
    return int((chosen.cpu() != plain.choose_tokens(logits, counters, counters, sampling)).sum())


def _interleaved_table(window: int | None, lengths: Sequence[int], device: torch.device) -> PageTable:
    """The sequences take pages in turns, so that positions do not map to places in order."""
    pages = sum(pages_for(length, None) for length in lengths)
    table = PageTable(window, pages, len(lengths), max(lengths), device)
    for reach in range(PAGE, max(lengths) + PAGE, PAGE):
        for slot, length in enumerate(lengths):
            table.reserve(slot, 0, min(reach, length))
    table.flush()
    return table


def _exact(queries: torch.Tensor, history: torch.Tensor, window: int | None, scale: float) -> torch.Tensor:
    """Attention of a sequence's last tokens. In float64, since a GPU may be set to round float32 products."""
    _, length, key_heads, _ = history.shape
    positions = torch.arange(length, device=history.device)
    age = positions[-len(queries) :, None, None] - positions
    is_hidden = (age < 0) | (age >= (window or length))
    results = []
    for head, group in enumerate(queries.chunk(key_heads, dim=1)):
        keys, values = history[:, :, head].double()
        scores = group.double() @ keys.T * scale
        results.append(scores.masked_fill(is_hidden, -torch.inf).softmax(dim=-1) @ values)
    return torch.cat(results, dim=1)
