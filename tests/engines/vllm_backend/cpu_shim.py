"""Lets vLLM's official wheel, which is built for CUDA, generate on a CPU. It is for tests alone.

The wheel has the CPU platform's Python code but not its C++ library, so this supplies the few missing operators in
plain torch. The scheduler, input handling, model runner, models and sampler are vLLM's own, and its Triton kernels run
under Triton's interpreter.

It changes torch for the whole process, so it is a pytest plugin that only `.ci/check-vllm` loads. vLLM calls `install`
in each of its processes, through an entry point.
"""

import os
import sys
import tempfile
from pathlib import Path

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "CUDA_VISIBLE_DEVICES": "",  # Empty, not unset: vLLM then keeps Triton although it has no driver.
    "TRITON_INTERPRET": "1",
    "TORCHDYNAMO_DISABLE": "1",  # vLLM compiles a few helpers even in eager mode, which takes minutes.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # For speed. The tests of processes turn it on.
}


def pytest_configure(config):
    """Before anything imports Triton or vLLM."""
    folder = tempfile.TemporaryDirectory()
    config.add_cleanup(folder.cleanup)
    distribution = Path(folder.name, "cpu_shim-0.dist-info")
    distribution.mkdir()
    (distribution / "METADATA").write_text("Metadata-Version: 2.1\nName: cpu-shim\nVersion: 0\n")
    (distribution / "entry_points.txt").write_text("[vllm.general_plugins]\ncpu_shim = cpu_shim:install\n")
    sys.path.append(folder.name)
    os.environ.update(ENVIRONMENT)
    os.environ["PYTHONPATH"] += os.pathsep + folder.name


def write_cache(key, value, key_cache, value_cache, slots, *_, **__):
    """The caches are [page, head, offset, width]. A negative slot is padding."""
    rows = (slots >= 0).nonzero()[:, 0]
    page, offset = slots[rows] // key_cache.shape[2], slots[rows] % key_cache.shape[2]
    key_cache[page, :, offset] = key[rows]
    value_cache[page, :, offset] = value[rows]


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, scale, **options):
    import torch

    unsupported = [name for name in ("alibi_slopes", "s_aux", "dynamic_causal") if options[name] is not None]
    if unsupported or options["softcap"] or not options["causal"]:
        raise NotImplementedError("The shim has plain causal attention only.")
    size, window, starts = key_cache.shape[2], options["sliding_window"], query_start_loc.tolist()
    for pages, length, start, end in zip(block_table, seq_lens.tolist(), starts, starts[1:], strict=False):
        if start == end:
            continue
        asking = torch.arange(length - (end - start), length)
        seen = torch.arange(max(0, int(asking[0]) - window + 1) if window > 0 else 0, length)
        age = asking[:, None] - seen
        keys, values = (cache[pages[seen // size].long(), :, seen % size] for cache in (key_cache, value_cache))
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            *(part.transpose(0, 1) for part in (query[start:end], keys, values)),
            attn_mask=(age >= 0) & (age < (window if window > 0 else length)),
            scale=scale,
            enable_gqa=True,
        ).transpose(0, 1)


def mix_experts(output, states, gate_up, down, gate_up_bias, down_bias, weights, chosen, activation, _isa, weighted):
    """The experts' matrices are [expert, out, in]. Each token has a row of `chosen` experts, with their `weights`."""
    import torch

    if activation != "silu" or gate_up_bias is not None or down_bias is not None or weighted:
        raise NotImplementedError("The shim has plain gated experts only.")
    gate, up = torch.einsum("tkoi,ti->tko", gate_up[chosen.long()], states).chunk(2, dim=-1)
    output[:] = torch.einsum("tkoi,tki,tk->to", down[chosen.long()], torch.nn.functional.silu(gate) * up, weights)


def keep_async_scheduling():
    """A GPU schedules one step ahead by default. The CPU platform turns that off, though it works."""
    from vllm.platforms.cpu import CpuPlatform

    update = CpuPlatform.check_and_update_config

    def update_but_keep(config):
        wanted = config.scheduler_config.async_scheduling
        update(config)
        config.scheduler_config.async_scheduling = wanted

    CpuPlatform.check_and_update_config = staticmethod(update_but_keep)


def install():
    import torch
    from vllm import _cpu_ops
    from vllm.model_executor.models import registry
    from vllm.v1.sample.ops import topk_topp_sampler as filters

    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    _cpu_ops.cpu_attn_reshape_and_cache = write_cache
    _cpu_ops.cpu_attention_with_kv_cache = attend
    _cpu_ops.cpu_prepack_moe_weight = lambda weight, _isa: weight
    _cpu_ops.cpu_fused_moe = mix_experts
    filters.apply_top_k_top_p_cpu = filters.apply_top_k_top_p_pytorch  # vLLM's own, in place of its C++.
    registry._run_in_subprocess = lambda inspect: inspect()  # It shields CUDA from imports, at 25 s a model.
    keep_async_scheduling()
