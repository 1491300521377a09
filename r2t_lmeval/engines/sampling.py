"""Gumbel-max sampling with counter-based noise.

A token is a function of its logits, its seed and its position. So it does not depend on the batch, the order of
requests or the engine, and a drafted token can be checked against it exactly.
"""

import torch

from r2t_lmeval.engines.protocol import BROKEN
from r2t_lmeval.engines.settings import Sampling

GOLDEN_RATIO = 0x9E3779B97F4A7C15 - (1 << 64)
SHORTLIST = 1024  # The likeliest tokens, among which top-p is first applied.
ROUNDING = 2e-3  # More than a float32 sum of a whole vocabulary's probabilities can be off.
SORTED_ROWS = 8  # At a time, since a sorted row takes 100 bytes a token.


def scramble(values: torch.Tensor) -> torch.Tensor:
    """SplitMix64's mixing function, on int64 that wraps."""
    for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)]:
        values = (values ^ _shift_right(values, shift)) * (factor - (1 << 64))
    return values ^ _shift_right(values, 31)


def noise_keys_for(seeds: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    return scramble(seeds + positions * GOLDEN_RATIO)


def spans_vocabulary(sampling: Sampling, vocabulary: int) -> bool:
    """Whether any token may be drawn, as opposed to one of the top k."""
    return not sampling.greedy and not 0 < sampling.top_k < vocabulary


def choose_tokens(
    logits: torch.Tensor, seeds: torch.Tensor, positions: torch.Tensor, sampling: Sampling
) -> torch.Tensor:
    """Choose one token from each row of `logits`, [..., V]. `seeds` and `positions` broadcast to [...]."""
    if sampling.greedy:
        best, chosen = logits.max(dim=-1)
        return torch.where(best.isfinite(), chosen, BROKEN)
    shape, vocabulary = logits.shape[:-1], logits.shape[-1]
    rows = logits.reshape(-1, vocabulary)
    noise_keys = noise_keys_for(seeds, positions).expand(shape).flatten()
    if not spans_vocabulary(sampling, vocabulary):
        candidates, tokens = rows.topk(sampling.top_k)
        chosen = _choose_among(candidates, tokens, noise_keys, sampling)
    elif sampling.top_p < 1:
        chosen = _choose_from_nucleus(rows, noise_keys, sampling)
    else:
        chosen = _choose_among(rows, torch.arange(vocabulary, device=rows.device).expand_as(rows), noise_keys, sampling)
    return chosen.view(shape)


def _choose_among(
    logits: torch.Tensor, tokens: torch.Tensor, noise_keys: torch.Tensor, sampling: Sampling
) -> torch.Tensor:
    """Apply temperature, top-p and min-p, in the order transformers does, and draw. Top-p needs `logits` sorted."""
    scores = logits.float() / sampling.temperature
    if sampling.top_p < 1:
        probabilities = scores.softmax(dim=-1)
        scores = scores.masked_fill(probabilities.cumsum(dim=-1) - probabilities >= sampling.top_p, -torch.inf)
    best, place = _perturb(scores, tokens, noise_keys, sampling.min_p).max(dim=-1, keepdim=True)
    return torch.where(best.isfinite(), tokens.gather(-1, place), BROKEN)[:, 0]


def _choose_from_nucleus(logits: torch.Tensor, noise_keys: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """Top-p over the whole vocabulary. A row is sorted only if its shortlist leaves the result in doubt."""
    candidates, tokens = logits.topk(min(SHORTLIST, logits.shape[-1]))
    scores = candidates.float() / sampling.temperature
    probabilities = (scores - (logits.float() / sampling.temperature).logsumexp(dim=-1, keepdim=True)).exp()
    # The shortlist's order among equal scores is arbitrary, so count none of a token's equals as ahead of it.
    first_equal = torch.searchsorted(-scores, -scores).clamp(max=scores.shape[-1] - 1)
    may_stay = (probabilities.cumsum(dim=-1) - probabilities).gather(-1, first_equal) < sampling.top_p + ROUNDING
    perturbed = _perturb(scores.masked_fill(~may_stay, -torch.inf), tokens, noise_keys, sampling.min_p)
    best, place = perturbed.max(dim=-1, keepdim=True)
    # Now count all of the winner's equals as ahead of it.
    ahead = (probabilities * (scores >= scores.gather(-1, place))).sum(dim=-1, keepdim=True) - probabilities.gather(
        -1, place
    )
    is_certain = best.isfinite() & (ahead < sampling.top_p - ROUNDING) & ~may_stay[:, -1:]
    chosen = tokens.gather(-1, place)[:, 0]
    for rows in (~is_certain).nonzero()[:, 0].split(SORTED_ROWS):
        candidates, tokens = logits[rows].sort(descending=True, stable=True)
        chosen[rows] = _choose_among(candidates, tokens, noise_keys[rows], sampling)
    return chosen


def _perturb(scores: torch.Tensor, tokens: torch.Tensor, noise_keys: torch.Tensor, min_p: float) -> torch.Tensor:
    """Apply min-p, and add each token's Gumbel noise."""
    if min_p > 0:
        scores = scores.masked_fill((scores - scores.amax(dim=-1, keepdim=True)).exp() < min_p, -torch.inf)
    bits = _shift_right(scramble(noise_keys[:, None] + tokens * GOLDEN_RATIO), 12)
    uniform = (bits.to(torch.float32 if scores.is_mps else torch.float64) + 0.5) * 2.0**-52
    return scores - (-uniform.log()).clamp(min=1e-30).log()


def _shift_right(values: torch.Tensor, shift: int) -> torch.Tensor:
    return (values >> shift) & ((1 << (64 - shift)) - 1)
