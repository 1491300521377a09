"""The Triton kernels, for CUDA. They read nothing back, so a CUDA graph can hold them.

Attention cuts each sequence's keys into slices, attends to them in parallel and merges the results. Sampling from the
whole vocabulary follows `sampling.py`, which in plain torch takes a sort or a shortcut that waits for the device.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from r2t_lmeval.engines.paged.cache import PAGE, PageTable
from r2t_lmeval.engines.sampling import BROKEN, noise_keys_for
from r2t_lmeval.engines.settings import Sampling

NO_WINDOW = 1 << 30
MAX_SLICES = 32
UNSEEN = tl.constexpr(-1e30)  # Not -inf, whose difference from itself is NaN.


@triton.jit
def store_kernel(
    keys: tl.tensor,
    values: tl.tensor,
    key_pool: tl.tensor,
    value_pool: tl.tensor,
    places: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    source, target = token * WIDTH + column, tl.load(places + token) * WIDTH + column
    tl.store(key_pool + target, tl.load(keys + source, mask=inside), mask=inside)
    tl.store(value_pool + target, tl.load(values + source, mask=inside), mask=inside)


# One binary serves every batch, step width and cache size, so the one that was checked is the one that runs.
@triton.jit(do_not_specialize=["table_width", "tokens", "slices"])
def slice_kernel(
    queries: tl.tensor,
    key_pool: tl.tensor,
    value_pool: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    partial_values: tl.tensor,
    partial_weights: tl.tensor,
    scale: tl.tensor,
    table_width: tl.tensor,
    window: tl.tensor,
    tokens: tl.tensor,
    slices: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
) -> None:
    """Attend a block of the queries that share one key head to one slice of that sequence's keys."""
    part, block = tl.program_id(0) % slices, tl.program_id(0) // slices
    key_head, sequence = tl.program_id(1), tl.program_id(2)
    pages = table + tl.load(slots + sequence) * table_width
    start = tl.load(starts + sequence).to(tl.int32)

    query = block * QUERY_BLOCK + tl.arange(0, QUERY_BLOCK)
    is_query = query < tokens * GROUP
    query_position = start + query // GROUP
    query_row = ((sequence * tokens + query // GROUP) * KEY_HEADS + key_head) * GROUP + query % GROUP
    column = tl.arange(0, SIZE_BLOCK)
    query_mask = is_query[:, None] & (column < SIZE)[None, :]
    query_block = tl.load(queries + query_row[:, None] * SIZE + column[None, :], mask=query_mask, other=0.0)

    first, end = tl.maximum(start + 1 - window, 0), start + tokens
    first_block, end_block = first // KEY_BLOCK, tl.cdiv(end, KEY_BLOCK)
    blocks_per_slice = tl.cdiv(end_block - first_block, slices)
    own_block = first_block + part * blocks_per_slice

    highest = tl.full([QUERY_BLOCK], UNSEEN, tl.float32)
    weight_sum = tl.zeros([QUERY_BLOCK], tl.float32)
    weighted = tl.zeros([QUERY_BLOCK, SIZE_BLOCK], tl.float32)
    for key_block in range(own_block, tl.minimum(own_block + blocks_per_slice, end_block)):
        key_position = key_block * KEY_BLOCK + tl.arange(0, KEY_BLOCK)
        place = tl.load(pages + key_block * KEY_BLOCK // PAGE_SIZE) * PAGE_SIZE + key_position % PAGE_SIZE
        address = ((place * KEY_HEADS + key_head) * SIZE)[:, None] + column[None, :]
        written = ((key_position >= first) & (key_position < end))[:, None] & (column < SIZE)[None, :]
        keys = tl.load(key_pool + address, mask=written, other=0.0)
        values = tl.load(value_pool + address, mask=written, other=0.0)

        distance = query_position[:, None] - key_position[None, :]
        visible = (distance >= 0) & (distance < window)
        scores = tl.where(visible, tl.dot(query_block, tl.trans(keys), input_precision="ieee") * scale, UNSEEN)
        raised = tl.maximum(highest, tl.max(scores, axis=1))
        weights = tl.where(visible, tl.exp(scores - raised[:, None]), 0.0)
        shrink = tl.exp(highest - raised)
        weight_sum = weight_sum * shrink + tl.sum(weights, axis=1)
        weighted = weighted * shrink[:, None] + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        highest = raised

    weight_sum = tl.maximum(weight_sum, 1e-30)  # A slice may be empty.
    partial = query_row * slices + part
    tl.store(partial_weights + partial, highest + tl.log(weight_sum), mask=is_query)
    target = partial_values + partial[:, None] * SIZE + column[None, :]
    tl.store(target, weighted / weight_sum[:, None], mask=query_mask)


@triton.jit
def merge_kernel(
    partial_values: tl.tensor,
    partial_weights: tl.tensor,
    output: tl.tensor,
    SIZE: tl.constexpr,
    SLICES: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    partial, column = row * SLICES + tl.arange(0, SLICES), tl.arange(0, SIZE_BLOCK)
    log_weights = tl.load(partial_weights + partial)
    weights = tl.exp(log_weights - tl.max(log_weights, axis=0))
    inside = column < SIZE
    values = tl.load(partial_values + partial[:, None] * SIZE + column[None, :], mask=inside[None, :], other=0.0)
    mean = tl.sum(values * weights[:, None], axis=0) / tl.sum(weights, axis=0)
    tl.store(output + row * SIZE + column, mean.to(output.dtype.element_ty), mask=inside)


@dataclass(frozen=True)
class Tiling:
    queries: int
    keys: int
    size: int
    programs: int  # How many to aim for, to fill an H100's 132 processors.
    stages: int
    warps: int


def choose_tiling(query_rows: int, head_size: int, dtype: torch.dtype, capability: tuple[int, int]) -> Tiling:
    """Blocks that fit the registers, and the shared memory of the smallest GPU of their generation."""
    size = max(triton.next_power_of_2(head_size), 16)
    programs = 1056 if size <= 128 else 264
    if capability < (8, 0) or dtype == torch.float32:
        # Triton uses no tensor cores here, and a plain product holds its operands in registers.
        return Tiling(queries=16, keys=16, size=size, programs=programs, stages=1, warps=8)
    rows = 16384 // (size * dtype.itemsize)
    queries = min(max(triton.next_power_of_2(query_rows), 16), max(rows, 16), 64)
    return Tiling(queries, keys=min(max(rows, 16), PAGE), size=size, programs=programs, stages=3, warps=4)


class TritonAttention:
    """One step's attention for the layers of one window."""

    def __init__(self, table: PageTable, slots: torch.Tensor, positions: torch.Tensor) -> None:
        self._table = table
        self._slots = slots
        self._starts = positions[:, 0].contiguous()
        self._width = positions.shape[1]
        self._written = table.places(slots[:, None], positions).flatten()
        self._capability = torch.cuda.get_device_capability(slots.device)

    def store(self, pool: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> None:
        width = keys.shape[1] * keys.shape[2]
        store_kernel[(len(keys),)](
            keys.contiguous(), values.contiguous(), *pool, self._written, width, triton.next_power_of_2(width)
        )

    def attend(self, pool: torch.Tensor, queries: torch.Tensor, scale: float) -> torch.Tensor:
        """`queries` and the result are [B * T, heads, head size]."""
        _, _, key_heads, size = pool.shape
        sequences, rows, group = len(self._slots), queries.shape[0] * queries.shape[1], queries.shape[1] // key_heads
        tiling = choose_tiling(self._width * group, size, pool.dtype, self._capability)
        blocks = triton.cdiv(self._width * group, tiling.queries)
        wanted = triton.next_power_of_2(tiling.programs // (sequences * key_heads * blocks) + 1)
        slices = min(max(wanted, 2), MAX_SLICES)
        partial_values = queries.new_empty((rows, slices, size), dtype=torch.float32)
        partial_weights = queries.new_empty((rows, slices), dtype=torch.float32)
        slice_kernel[(slices * blocks, key_heads, sequences)](
            queries=queries.contiguous(),
            key_pool=pool[0],
            value_pool=pool[1],
            table=self._table.pages,
            slots=self._slots,
            starts=self._starts,
            partial_values=partial_values,
            partial_weights=partial_weights,
            scale=scale,
            table_width=self._table.pages.shape[1],
            window=self._table.window or NO_WINDOW,
            tokens=self._width,
            slices=slices,
            KEY_HEADS=key_heads,
            GROUP=group,
            SIZE=size,
            PAGE_SIZE=PAGE,
            QUERY_BLOCK=tiling.queries,
            KEY_BLOCK=tiling.keys,
            SIZE_BLOCK=tiling.size,
            num_stages=tiling.stages,
            num_warps=tiling.warps,
        )
        output = queries.new_empty(queries.shape)
        merge_kernel[(rows,)](partial_values, partial_weights, output, size, slices, tiling.size)
        return output


SCAN_BLOCK, DRAW_BLOCK = 4096, 512
# How many leading bits of a float32 tell two logits of this type apart.
RANK_BITS = {torch.bfloat16: 16, torch.float16: 19, torch.float32: 32}


@triton.jit
def _load(
    row: tl.tensor, token: tl.tensor, temperature: tl.tensor, VOCABULARY: tl.constexpr, BITS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """These tokens' scores, and their ranks: whole numbers below 2 ** BITS that are ordered as the logits are."""
    logits = tl.load(row + token, mask=token < VOCABULARY, other=-float("inf")).to(tl.float32)
    bits = tl.where(logits == 0, 0.0, logits).to(tl.int32, bitcast=True)  # Zero has two signs.
    ordered = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
    return tl.div_rn(logits, temperature), (ordered.to(tl.int64) + (1 << 31)) >> (32 - BITS)


@triton.jit
def _mass_from(
    row: tl.tensor,
    lowest: tl.tensor,
    highest: tl.tensor,
    temperature: tl.tensor,
    VOCABULARY: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The weight of the tokens of rank `lowest` or more, where the `highest` score weighs 1."""
    mass = tl.zeros([BLOCK], tl.float32)
    for start in range(0, VOCABULARY, BLOCK):
        scores, ranks = _load(row, start + tl.arange(0, BLOCK), temperature, VOCABULARY, BITS)
        mass += tl.where(ranks >= lowest, tl.exp(scores - highest), 0.0)
    return tl.sum(mass, axis=0)


@triton.jit
def nucleus_kernel(
    logits: tl.tensor,
    highest_scores: tl.tensor,
    edges: tl.tensor,
    temperature: tl.tensor,
    top_p: tl.tensor,
    VOCABULARY: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Find the rank and the id of the last token that top-p keeps in a row. Among equals, lower ids come first."""
    index = tl.program_id(0).to(tl.int64)
    row, highest = logits + index * VOCABULARY, tl.load(highest_scores + index)
    edge = tl.zeros([], tl.int64)
    reached = _mass_from(row, edge, highest, temperature, VOCABULARY, BITS, BLOCK)
    wanted = top_p * reached
    ahead = tl.zeros([], tl.float32)
    bit = tl.full([], 1 << (BITS - 1), tl.int64)
    for _ in range(BITS):  # Bisect for the highest rank from which the mass reaches top-p.
        mass = _mass_from(row, edge + bit, highest, temperature, VOCABULARY, BITS, BLOCK)
        edge = tl.where(mass >= wanted, edge + bit, edge)
        ahead = tl.where(mass >= wanted, ahead, mass)
        bit = bit >> 1

    equals = tl.zeros([], tl.int32)
    last = tl.zeros([], tl.int32)
    for start in range(0, VOCABULARY, BLOCK):
        token = start + tl.arange(0, BLOCK)
        scores, ranks = _load(row, token, temperature, VOCABULARY, BITS)
        is_equal = (ranks == edge).to(tl.int32)
        earlier = equals + tl.cumsum(is_equal, axis=0) - 1
        stays = (ranks == edge) & (ahead + earlier * tl.exp(scores - highest) < wanted)
        last = tl.maximum(last, tl.max(tl.where(stays, token, 0), axis=0))
        equals += tl.sum(is_equal, axis=0)
    tl.store(edges + 2 * index, edge)
    tl.store(edges + 2 * index + 1, last.to(tl.int64))


@triton.jit
def draw_kernel(
    logits: tl.tensor,
    highest_scores: tl.tensor,
    edges: tl.tensor,
    noise_keys: tl.tensor,
    best_scores: tl.tensor,
    best_tokens: tl.tensor,
    temperature: tl.tensor,
    min_p: tl.tensor,
    VOCABULARY: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Add noise to the tokens that stay in one block of a row, and keep the best."""
    index, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token = block * BLOCK + tl.arange(0, BLOCK)
    scores, ranks = _load(logits + index * VOCABULARY, token, temperature, VOCABULARY, BITS)
    edge, last = tl.load(edges + 2 * index), tl.load(edges + 2 * index + 1)
    stays = (ranks > edge) | ((ranks == edge) & (token <= last))
    stays &= tl.exp(scores - tl.load(highest_scores + index)) >= min_p
    if tl.max(stays.to(tl.int32), axis=0) > 0:  # Most blocks have none, and float64 is slow on most GPUs.
        bits = tl.load(noise_keys + index).to(tl.uint64) + token.to(tl.uint64) * 0x9E3779B97F4A7C15
        bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
        bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
        bits = (bits ^ (bits >> 31)) >> 12
        uniform = (bits.to(tl.float64) + 0.5) * 2.0**-52
        perturbed = tl.where(stays, scores.to(tl.float64) - tl.log(-tl.log(uniform)), -float("inf"))
        place = index * tl.num_programs(1) + block
        tl.store(best_scores + place, tl.max(perturbed, axis=0))
        tl.store(best_tokens + place, (block * BLOCK + tl.argmax(perturbed, axis=0)).to(tl.int64))


def choose_from_vocabulary(
    logits: torch.Tensor, seeds: torch.Tensor, positions: torch.Tensor, sampling: Sampling
) -> torch.Tensor:
    """`choose_tokens`, for sampling without top-k."""
    shape, vocabulary = logits.shape[:-1], logits.shape[-1]
    rows = logits.reshape(-1, vocabulary).contiguous()
    noise_keys = noise_keys_for(seeds, positions).expand(shape).flatten().contiguous()
    temperature, bits = float(sampling.temperature), RANK_BITS[rows.dtype]
    # Divided by a tensor, as the kernels divide: torch multiplies by a number's reciprocal, which rounds otherwise.
    highest = rows.amax(dim=-1).float()
    highest = highest / torch.full_like(highest, temperature)
    edges = noise_keys.new_full((len(rows), 2), -1)  # Below every rank.
    if sampling.top_p < 1:
        nucleus_kernel[(len(rows),)](
            rows, highest, edges, temperature, float(sampling.top_p), vocabulary, bits, SCAN_BLOCK, num_warps=16
        )
    grid = len(rows), triton.cdiv(vocabulary, DRAW_BLOCK)
    scores, tokens = noise_keys.new_full(grid, -torch.inf, dtype=torch.float64), noise_keys.new_zeros(grid)
    draw_kernel[grid](
        rows,
        highest,
        edges,
        noise_keys,
        scores,
        tokens,
        temperature,
        float(sampling.min_p),
        vocabulary,
        bits,
        DRAW_BLOCK,
    )
    chosen = tokens.gather(-1, scores.argmax(dim=-1, keepdim=True))[:, 0]
    return torch.where(highest.isfinite(), chosen, BROKEN).view(shape)
