"""Fast products with 16-bit checkpoints on both kinds of CPU, and prefixes that are read once."""

import numpy as np
import pytest
import tiny
import torch
import transformers
from engine_support import embed_prompts
from hypothesis import given, settings
from hypothesis import strategies as st

from r2t_lmeval import R2TError
from r2t_lmeval.engines import cpu, devices
from r2t_lmeval.engines.paged import selfcheck
from r2t_lmeval.engines.paged.attention import TorchAttention
from r2t_lmeval.engines.paged.cache import LayerShape
from r2t_lmeval.engines.prefill import shared_prefixes

SYSTEM = "A system prompt that is much longer than the window of the sliding layers. " * 2
PROMPTS = [SYSTEM + ending for ending in ("", "Hi", "What is 2+2?", "Why? " * 9, "Why not?")] + ["No prefix."]


@pytest.fixture
def rounded(checkpoint, tmp_path, monkeypatch):
    """Gives the folder of a family's checkpoint in bfloat16, on a CPU that has no bfloat16 product."""
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)

    def save(family):
        loaded = tiny.load(checkpoint(family), dtype="bfloat16")
        loaded.model.save_pretrained(tmp_path)
        loaded.tokenizer.save_pretrained(tmp_path)
        return str(tmp_path)

    return save


@pytest.mark.parametrize("family", ["qwen2", "gemma-e4b", "gpt2"])
def test_with_no_dtype_the_tokens_are_those_of_float32(rounded, family):
    path, requests = rounded(family), tiny.instances(PROMPTS[:3], max_gen_toks=cpu.CALLS_BEFORE_PACKING + 9)
    default, exact = (tiny.load(path, tiny.random_rotation(), dtype=dtype) for dtype in ("auto", "float32"))
    assert tiny.tokens(default, requests) == tiny.tokens(exact, requests)
    np.testing.assert_allclose(embed_prompts(default, requests), embed_prompts(exact, requests), atol=1e-4)
    info = default.get_model_info()
    assert (info["model_dtype"], info["r2t"]["arithmetic"]) == (torch.bfloat16, "float32")


def test_a_model_first_used_in_inference_mode_still_runs_outside_it(rounded):
    model = tiny.load(rounded("qwen3"), dtype="auto", engine="generate")
    requests = tiny.instances(["Hi"], max_gen_toks=2)
    with torch.inference_mode():
        inside = tiny.embed(model, requests)
    np.testing.assert_array_equal(tiny.embed(model, requests), inside)


def test_a_named_dtype_is_obeyed_and_never_gets_float32s_answers(rounded, tmp_path, quick_harness):
    path, options = rounded("qwen3"), {"use_cache": str(tmp_path / "c"), "gen_kwargs": {"max_gen_toks": 2}, "limit": 2}
    records = [
        tiny.evaluate(tiny.load(path, dtype=dtype), **options)["config"]["r2t"] for dtype in ("auto", "bfloat16")
    ]
    assert [(record["arithmetic"], record["cached"]) for record in records] == [("float32", 0), ("bfloat16", 0)]


@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_a_callers_model_is_left_as_it_was_and_later_training_is_seen(
    rounded, quick_harness, has_bfloat16, monkeypatch
):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bfloat16)
    monkeypatch.setattr(cpu, "CALLS_BEFORE_PACKING", 2)
    model = transformers.AutoModelForCausalLM.from_pretrained(rounded("qwen3"))
    before, modules = {name: tensor.clone() for name, tensor in model.state_dict().items()}, list(model.modules())
    ours, options = tiny.load(model, dtype="auto"), {"gen_kwargs": {"max_gen_toks": 50}, "limit": 1}
    first = tiny.evaluate(ours, **options)["samples"]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert list(model.modules()) == modules
    model.lm_head.weight.data *= -1
    assert tiny.evaluate(ours, **options)["samples"] != first


@pytest.mark.parametrize(("count", "budget", "packs"), [(1, 32, False), (9, 8, False), (1, 70, True), (9, 99, True)])
@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_only_a_long_job_packs(rounded, monkeypatch, has_bfloat16, count, budget, packs):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bfloat16)
    packed = []
    monkeypatch.setattr(cpu.PackingLinear, "pack", lambda layer: packed.append(layer))
    tiny.tokens(
        tiny.load(rounded("qwen3"), dtype="auto", draft_tokens=0, enable_thinking=False),
        tiny.instances(["Hi", *"abcdefgh"][:count], max_gen_toks=budget),
    )
    assert bool(packed) == packs


@pytest.mark.parametrize("has_onednn", [True, False])
def test_a_bfloat16_layer_gives_the_plain_product_packed_or_not(has_onednn, monkeypatch):
    if not has_onednn:
        monkeypatch.setattr(torch.ops, "mkldnn", None)
    torch.manual_seed(0)
    layer, rows = torch.nn.Linear(70, 50, dtype=torch.bfloat16), torch.randn(3, 2, 70).bfloat16().transpose(0, 1)
    exact = torch.nn.functional.linear(rows.double(), layer.weight.double(), layer.bias.double())
    stand_in = cpu.PackingLinear(layer)
    for _ in range(2):
        torch.testing.assert_close(stand_in(rows), exact.bfloat16(), atol=1e-3, rtol=1.6e-2)
        stand_in.pack()


@pytest.mark.skipif(not torch.cpu._is_avx512_bf16_supported(), reason="needs a CPU with bfloat16 instructions")
@pytest.mark.parametrize("engine", ["paged", "generate"])
def test_a_thinking_job_is_packed_once_and_answers_as_in_float32(engine, monkeypatch):
    packed, pack = [], cpu.PackingLinear._packed_weight
    monkeypatch.setattr(cpu.PackingLinear, "_packed_weight", lambda layer: packed.append(layer) or pack(layer))
    model, exact = (tiny.load(tiny.DEMO_MODEL, dtype=dtype, engine=engine) for dtype in ("bfloat16", "float32"))
    for prompt in tiny.demo_prompts(2):
        requests = tiny.instances([prompt], max_gen_toks=100)
        assert tiny.tokens(model, requests) == tiny.tokens(exact, requests)
        assert len(packed) == sum(isinstance(module, torch.nn.Linear) for module in model.model.modules())
    assert all(layer._packed.is_mkldnn for layer in packed)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("window", "width"), [(None, 1), (None, 4), (100, 3), (100, 40)])
def test_attention_on_a_cpu_is_that_of_float64(dtype, window, width, monkeypatch):
    def attend_in_zeros(*step):
        attention = TorchAttention(*step, None)
        attend = attention.attend
        attention.attend = lambda pool, *rest: attend(
            pool.nan_to_num().transpose(1, 2).contiguous().transpose(1, 2), *rest
        )
        return attention

    monkeypatch.setattr(selfcheck, "step_attention", attend_in_zeros)  # A CPU's pool is laid out by head, and zeroed.
    error = selfcheck.attention_error(LayerShape(2, 32, window, 0), 8, width, dtype, torch.device("cpu"))
    assert error < selfcheck.TOLERANCES[dtype] / 2


@pytest.mark.parametrize("threads", [1, 2, 7, 64])
@pytest.mark.parametrize("scale", [1e-3, 1.0, 1e6])
def test_a_layer_is_as_exact_as_float32_packed_or_not(scale, threads):
    torch.manual_seed(0)
    layer = torch.nn.Linear(70, 50, dtype=torch.bfloat16)
    layer.weight.data *= scale
    rows, wide = torch.randn(2, 3, 70), cpu.Float32Linear(layer, scratch=torch.empty(threads, 300))
    exact = torch.nn.functional.linear(rows.double(), layer.weight.double(), layer.bias.double())
    for _ in range(2):
        assert (wide(rows) - exact).norm() < 1e-5 * exact.norm()
        wide.pack()


@pytest.mark.parametrize("primed", [False, True])
@pytest.mark.parametrize("family", ["qwen3", "gemma-e4b", "gemma-31b"])
def test_a_shared_prefix_changes_nothing(checkpoint, family, primed, monkeypatch):
    """The generate engine reads every prompt whole. Generous padding puts unlike lengths in one batch."""
    monkeypatch.setattr("r2t_lmeval.engines.prefill.CPU_PADDING", 9)
    requests, rotation = tiny.instances(PROMPTS, max_gen_toks=5), tiny.random_rotation() if primed else None
    paged, plain = (tiny.load(checkpoint(family), rotation, engine=name) for name in ("paged", "generate"))
    np.testing.assert_allclose(embed_prompts(paged, requests), embed_prompts(plain, requests), atol=2e-4)
    assert tiny.tokens(paged, requests) == tiny.tokens(plain, requests)


@pytest.mark.parametrize("rotation", [None, tiny.random_rotation()])
def test_a_shared_prefix_is_read_once(checkpoint, rotation):
    model, read = tiny.load(checkpoint("qwen3"), rotation), []
    model.model.get_input_embeddings().register_forward_hook(lambda _, inputs, out: read.append(inputs[0].numel()))
    tiny.tokens(model, tiny.instances([f"{SYSTEM}{n}" for n in range(8)], max_gen_toks=1))
    assert len(SYSTEM) < sum(read) < len(SYSTEM) + 8 * 25


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12).map(tuple), max_size=20), st.integers(0, 9))
def test_prefixes_are_true_ones_that_pay_for_their_pass(prompts, pass_cost):
    prefixes = shared_prefixes(prompts, pass_cost)
    assert all(prompt[: len(prefix)] == prefix for prompt, prefix in prefixes.items())
    for prefix in set(prefixes.values()):
        users = sum(prefixes.get(prompt) == prefix for prompt in prompts)
        assert len(prefix) * (users - 1) > pass_cost


def test_each_task_of_a_run_gets_its_own_prefix():
    prompts = [(0, *[task] * 50, problem) for task in (1, 2) for problem in range(3)]
    assert set(shared_prefixes(prompts, 32).values()) == {(0, *[1] * 50), (0, *[2] * 50)}


def test_a_prompt_that_is_far_too_long_is_not_tokenised_whole(checkpoint, monkeypatch):
    model, lengths = tiny.load(checkpoint("qwen3")), []
    encode = type(model.tokenizer).encode
    monkeypatch.setattr(
        type(model.tokenizer),
        "encode",
        lambda self, text, **named: lengths.append(len(text)) or encode(self, text, **named),
    )
    with pytest.raises(R2TError, match="never cut"):
        tiny.tokens(model, tiny.instances(["word " * 400_000]))
    assert sum(lengths) < 50_000


def test_the_device_is_named_and_a_gpu_that_torch_cannot_use_is_pointed_out(tmp_path, monkeypatch, caplog):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(devices, "GPU_NODES", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    devices.warn_of_unusable_gpu.cache_clear()
    with caplog.at_level("INFO", "r2t_lmeval"):
        tiny.load(tiny.DEMO_MODEL)
    assert "GPU that torch cannot use" in caplog.text
    assert "runs on cpu (" in caplog.text
