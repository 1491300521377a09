"""The Triton kernels: run by Triton's interpreter or on a GPU, and compiled for each generation of GPU."""

import os
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch

from r2t_lmeval.engines.paged import attention, cache, selfcheck, stepper
from r2t_lmeval.engines.paged.cache import PAGE, LayerShape, PageTable
from r2t_lmeval.engines.sampling import BROKEN, choose_tokens
from r2t_lmeval.engines.settings import Sampling

triton = pytest.importorskip("triton")
kernels = pytest.importorskip("r2t_lmeval.engines.paged.kernels")

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
HALF = torch.float16 if INTERPRETED else torch.bfloat16  # The interpreter cannot multiply bfloat16.
runs_kernels = pytest.mark.skipif(
    not INTERPRETED and not torch.cuda.is_available(), reason="run by the interpreter test"
)
# Query heads, key heads, head size and window.
SHAPES = {
    "qwen3-4b": (32, 8, 128, None),
    "phi-4": (40, 10, 128, None),
    "phi-3-mini": (4, 4, 96, None),
    "gemma-e4b-sliding": (8, 2, 256, 100),
    "gemma-31b-global": (32, 4, 512, None),
}
SHARED_MEMORY = {75: 64 << 10, 86: 99 << 10, 90: 227 << 10}  # By compute capability.


@pytest.mark.slow
@pytest.mark.skipif(INTERPRETED, reason="is the interpreter's parent")
@pytest.mark.skipif(
    triton.__version__.startswith("3.6") and np.lib.NumpyVersion(np.__version__) >= "2.3.0",
    reason="Triton 3.6's interpreter fails with newer NumPy",
)
def test_kernels_under_tritons_interpreter():
    """Triton reads the switch when it is imported, so this needs a process of its own."""
    arguments = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "test_kernel_"]
    done = subprocess.run(arguments, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:]
    assert "passed" in done.stdout.splitlines()[-1]
    assert "skipped" not in done.stdout.splitlines()[-1]


@runs_kernels
@pytest.mark.parametrize(("width", "dtype"), [(1, HALF), (4, torch.float32), (19, HALF)])
@pytest.mark.parametrize("shape", SHAPES)
def test_kernel_attends_as_plain_torch_does(shape, width, dtype, monkeypatch):
    heads, key_heads, size, window = SHAPES[shape]
    if INTERPRETED:  # It takes milliseconds per program, so keep the heads, the keys and the slices few.
        heads, key_heads = heads // key_heads * 2, 2
        monkeypatch.setattr(kernels, "MAX_SLICES", 2)
        monkeypatch.setattr(selfcheck, "CACHED", (140, 0, PAGE - 1))
        monkeypatch.setattr(selfcheck, "step_attention", kernels.TritonAttention)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    error = selfcheck.attention_error(LayerShape(key_heads, size, window, 0), heads, width, dtype, DEVICE)
    assert error < selfcheck.TOLERANCES[dtype] / 2


@runs_kernels
@pytest.mark.parametrize(
    ("sampling", "dtype"),
    [
        (Sampling(0.6, 0, 0.95), torch.bfloat16),
        (Sampling(1.0, 0, 0.5, 0.05), torch.float32),
        (Sampling(1.0, 0, 1e-9), torch.float16),
        (Sampling(0.8, min_p=0.01), torch.bfloat16),
    ],
)
def test_kernel_samples_as_plain_torch_does(sampling, dtype, monkeypatch):
    """Half of the rows are whole numbers, so that top-p's edge falls among equals, and some are all negative."""
    monkeypatch.setattr(kernels, "SCAN_BLOCK", 512)
    logits = torch.randn(12, 701, generator=torch.Generator().manual_seed(0)) * torch.linspace(0.2, 5, 12)[:, None]
    logits[::2] = logits[::2].round()
    logits[::3] -= 30
    logits[9, 7], logits[10, 7], logits[11, :300] = torch.nan, torch.inf, -torch.inf
    inputs = logits.to(dtype).view(4, 3, -1), torch.arange(-2, 2)[:, None] * 10**18, torch.arange(12).view(4, 3)
    chosen = kernels.choose_from_vocabulary(*(each.to(DEVICE) for each in inputs), sampling)
    assert chosen.tolist() == choose_tokens(*inputs, sampling).tolist()
    assert (chosen == BROKEN).sum() == 2


@pytest.mark.skipif(not INTERPRETED, reason="run by the interpreter test")
def test_kernel_in_the_engine_gives_the_same_tokens(checkpoint, monkeypatch):
    requests = tiny.instances(["Hi", "A prompt that is longer than a page. " * 2], max_gen_toks=4, temperature=1.0)
    expected = tiny.tokens(tiny.load(checkpoint("gemma-e4b"), engine="generate"), requests)
    monkeypatch.setattr(attention, "step_attention", lambda *step: kernels.TritonAttention(*step[:3]))
    new_pool = cache.new_pool
    monkeypatch.setattr(cache, "new_pool", lambda *size: new_pool(*size).contiguous())  # As on a GPU.
    monkeypatch.setattr(stepper, "choose_tokens", kernels.choose_from_vocabulary)
    monkeypatch.setattr(kernels, "MAX_SLICES", 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    assert tiny.tokens(tiny.load(checkpoint("gemma-e4b"), draft_tokens=2), requests) == expected


@pytest.fixture
def compile_for(monkeypatch):
    """Makes launches compile for a GPU, from their real arguments, and not run. Gives the list of binaries."""
    from triton.backends.compiler import GPUTarget

    def start(capability):
        binaries = []
        driver = SimpleNamespace(
            get_current_device=lambda: f"sm{capability}",
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )

        def launcher(kernel, grid):
            return lambda *args, **kwargs: binaries.append(kernel.warmup(*args, grid=grid, **kwargs))

        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        monkeypatch.setattr(triton.JITFunction, "__getitem__", launcher)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: divmod(capability, 10))
        return binaries

    return start


def assert_fit(binaries, capability, folder):
    assert binaries
    for binary in binaries:
        (folder / "kernel.cubin").write_bytes(binary.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", folder / "kernel.cubin"]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        assert re.search(r"STACK:(\d+)", usage)[1] == "0", f"{binary.name} spills its registers"
        assert binary.metadata.shared <= SHARED_MEMORY[capability]


def attend(shape, sequences, width):
    heads, key_heads, size, window = SHAPES[shape]
    table = PageTable(window, 1, sequences, width, torch.device("cpu"))
    step = kernels.TritonAttention(table, torch.arange(sequences), torch.arange(width).repeat(sequences, 1))
    pool = torch.empty(2, 2 * PAGE, key_heads, size, dtype=torch.bfloat16)
    step.store(pool, *pool.new_empty(2, sequences * width, key_heads, size))
    step.attend(pool, pool.new_empty(sequences * width, heads, size), 1.0)


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize("shape", ["phi-4", "gemma-e4b-sliding", "gemma-31b-global"])
def test_attention_compiles_within_registers_and_shared_memory(compile_for, capability, shape, tmp_path):
    binaries = compile_for(capability)
    attend(shape, 4, 1)
    attend(shape, 1, 256)
    assert_fit(binaries, capability, tmp_path)


@pytest.mark.slow
def test_one_attention_binary_serves_every_batch_size(compile_for):
    binaries = compile_for(90)
    for sequences, width in [(4, 1), (32, 4), (256, 1)]:
        attend("phi-4", sequences, width)
    assert len({binary.hash for binary in binaries if binary.name == "slice_kernel"}) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "dtype"), [(75, torch.bfloat16), (86, torch.float32), (90, torch.bfloat16)])
def test_sampling_compiles_within_registers_and_shared_memory(compile_for, capability, dtype, tmp_path):
    binaries = compile_for(capability)
    counters = torch.arange(4)
    kernels.choose_from_vocabulary(torch.zeros(4, 151936, dtype=dtype), counters, counters, Sampling(1, 0, 0.9))
    assert_fit(binaries, capability, tmp_path)
