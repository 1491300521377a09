"""Sampling from the whole vocabulary in Triton, by the rules and with the noise of `decode/sampling.py`.

In plain torch that takes a sort and dozens of passes over 64-bit tensors, or a shortcut that a CUDA graph cannot hold.
"""

import torch
import triton
import triton.language as tl

from r2t_lmeval.engines.sampling import BROKEN, noise_seeds
from r2t_lmeval.engines.settings import Sampling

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
    seeds: tl.tensor,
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
        bits = tl.load(seeds + index).to(tl.uint64) + token.to(tl.uint64) * 0x9E3779B97F4A7C15
        bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
        bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
        bits = (bits ^ (bits >> 31)) >> 12
        uniform = (bits.to(tl.float64) + 0.5) * 2.0**-52
        perturbed = tl.where(stays, scores.to(tl.float64) - tl.log(-tl.log(uniform)), -float("inf"))
        place = index * tl.num_programs(1) + block
        tl.store(best_scores + place, tl.max(perturbed, axis=0))
        tl.store(best_tokens + place, (block * BLOCK + tl.argmax(perturbed, axis=0)).to(tl.int64))


def choose_from_vocabulary(
    logits: torch.Tensor, streams: torch.Tensor, positions: torch.Tensor, sampling: Sampling
) -> torch.Tensor:
    """`choose_tokens`, for sampling without top-k. It reads nothing back, so a CUDA graph can hold it."""
    shape, vocabulary = logits.shape[:-1], logits.shape[-1]
    rows = logits.reshape(-1, vocabulary).contiguous()
    seeds = noise_seeds(streams, positions).expand(shape).flatten().contiguous()
    temperature, bits = float(sampling.temperature), RANK_BITS[rows.dtype]
    # Divided by a tensor, as the kernels divide: torch multiplies by a number's reciprocal, which rounds otherwise.
    highest = rows.amax(dim=-1).float()
    highest = highest / torch.full_like(highest, temperature)
    edges = seeds.new_full((len(rows), 2), -1)  # Below every rank.
    if sampling.top_p < 1:
        nucleus_kernel[(len(rows),)](
            rows, highest, edges, temperature, float(sampling.top_p), vocabulary, bits, SCAN_BLOCK, num_warps=16
        )
    grid = len(rows), triton.cdiv(vocabulary, DRAW_BLOCK)
    scores, tokens = seeds.new_full(grid, -torch.inf, dtype=torch.float64), seeds.new_zeros(grid)
    draw_kernel[grid](
        rows, highest, edges, seeds, scores, tokens, temperature, float(sampling.min_p), vocabulary, bits, DRAW_BLOCK
    )
    chosen = tokens.gather(-1, scores.argmax(dim=-1, keepdim=True))[:, 0]
    return torch.where(highest.isfinite(), chosen, BROKEN).view(shape)
