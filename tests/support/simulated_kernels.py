"""The Triton kernels' work in plain torch, for the simulated device. Their launchers stay the product's own."""

import inspect
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch

from r2t_lmeval.engines import sampling
from r2t_lmeval.engines.settings import Sampling


def store(keys, values, key_pool, value_pool, places, **_):
    key_pool[places], value_pool[places] = keys, values


def attend(queries, key_pool, value_pool, table, slots, starts, partial_values, partial_weights, scale, **sizes):
    """The first slice does all the work."""
    window, tokens, page = sizes["window"], sizes["tokens"], sizes["PAGE_SIZE"]
    results = []
    for query, slot, start in zip(queries.split(tokens), slots.tolist(), starts.tolist(), strict=True):
        positions = torch.arange(max(start + 1 - window, 0), start + tokens)
        places = table[slot, positions // page] * page + positions % page
        age = torch.arange(start, start + tokens)[:, None] - positions
        inputs = [each.float().transpose(0, 1)[None] for each in (query, key_pool[places], value_pool[places])]
        result = ATTENTION(*inputs, (age >= 0) & (age < window), scale=scale, enable_gqa=True)
        results.append(result[0].transpose(0, 1).flatten(0, 1))
    partial_values.zero_()[:, 0] = torch.cat(results)
    partial_weights.fill_(-1e30)[:, 0] = 0


def merge(partial_values, partial_weights, output, **_):
    output.copy_((partial_values * partial_weights.softmax(dim=1)[..., None]).sum(dim=1).view_as(output))


def find_nucleus(edges, top_p, **_):
    """Leaves the work to `draw`."""
    edges.view(torch.float64).fill_(top_p)


def draw(logits, edges, noise_keys, best_scores, best_tokens, temperature, min_p, **_):
    top_p = 1.0 if edges[0, 0] == -1 else edges.view(torch.float64)[0, 0].item()
    candidates, tokens = logits.sort(descending=True, stable=True)
    best_scores[:, 0] = 0
    best_tokens[:, 0] = sampling._choose_among(candidates, tokens, noise_keys, Sampling(temperature, 0, top_p, min_p))


ATTENTION = torch.nn.functional.scaled_dot_product_attention
# Each kernel's stand-in, and the arguments that it writes.
KERNELS = {
    "store_kernel": (store, ["key_pool", "value_pool"]),
    "slice_kernel": (attend, ["partial_values", "partial_weights"]),
    "merge_kernel": (merge, ["output"]),
    "nucleus_kernel": (find_nucleus, ["edges"]),
    "draw_kernel": (draw, ["best_scores", "best_tokens"]),
}


class StandIn:
    def __init__(self, gpu, kernel, function, written):
        self._gpu, self._signature, self.function, self._written = gpu, inspect.signature(kernel.fn), function, written

    def __getitem__(self, grid):
        assert all(0 < count < 1 << 16 for count in grid[1:])
        return self._launch

    def _launch(self, *args, num_warps=4, num_stages=3, **kwargs):
        arguments = dict(self._signature.bind(*args, **kwargs).arguments)
        for name, value in arguments.items():
            if isinstance(value, torch.Tensor):
                assert value.is_cuda, f"Triton cannot reach {name} on the host."
                assert value.is_contiguous(), f"The kernel would misread {name}."
        self._gpu.kernel(self.function, (), arguments, [arguments[name] for name in self._written])


@contextmanager
def installed(gpu):
    with ExitStack() as stack:
        stand_ins = {}
        for name, (function, written) in KERNELS.items():
            owner = pytest.importorskip("r2t_lmeval.engines.paged.kernels")
            stand_ins[name] = StandIn(gpu, getattr(owner, name), function, written)
            stack.enter_context(mock.patch.object(owner, name, stand_ins[name]))
        yield stand_ins
