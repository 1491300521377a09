"""Sizing jobs to a device's memory, by arithmetic on real models' shapes."""

import pytest
import tiny
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.workloads import SHAPES
from r2t_lmeval.engines import devices
from r2t_lmeval.engines.delimiters import THINK_TAGS
from r2t_lmeval.engines.paged.cache import PAGE, Unsupported, page_bytes, pages_for, read_layer_shapes
from r2t_lmeval.engines.paged.engine import MemoryPlan, Planner
from r2t_lmeval.engines.protocol import Context, Request, StopRules
from r2t_lmeval.engines.settings import Sampling

GIB = 1 << 30
CONTEXT_BYTES = 400 << 20  # What CUDA itself takes of a card.
GEMMA_31B = {
    "model_type": "gemma4_text",
    "vocab_size": 262144,
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "num_hidden_layers": 60,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "num_global_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "attention_k_eq_v": True,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
    "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 10,
}
VISION_TOWER = 570e6  # Parameters of Gemma-4 31B's, which its text config lacks.


def weightless(config, monkeypatch):
    """The model, with no memory behind its weights, and its layers' shapes."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    monkeypatch.setattr("r2t_lmeval.engines.paged.cache._check_supported", lambda model: None)
    return model, read_layer_shapes(model)


def planner_for(model, layer_shapes, contexts, budget, free=1 << 50):
    rules = StopRules(budget, (), (), THINK_TAGS, False, "none")
    requests = [Request(Context((0,) * length), rules, Sampling(0.6, 20, 0.95)) for length in contexts]
    return Planner(model, layer_shapes, requests, free)


def nf4_bytes(model):
    """Half a byte a weight, and a byte and a sixteenth for every 64. Embeddings stay as they are."""
    embeddings = model.get_input_embeddings().weight
    others = model.num_parameters() - embeddings.numel() + VISION_TOWER * (model.config.model_type == "gemma4_text")
    return embeddings.nbytes + int(others * (0.5 + 1.0625 / 64))


@pytest.mark.parametrize("source", ["shape", "published config"])
@pytest.mark.parametrize(
    ("folder", "shape", "card_mib", "nf4", "weights_gb"),
    [
        ("Qwen3-4B-Thinking-2507", SHAPES["qwen3-4b"], 15360, False, 8.0),  # The smallest "16 GB" card.
        ("gemma-4-31B-it", GEMMA_31B, 23028, True, 18.2),  # The smallest "24 GB" card.
    ],
    ids=["qwen3-4b on 16 GB", "gemma-4 31b in nf4 on 24 GB"],
)
def test_the_papers_job_is_accepted_on_a_card_that_holds_it(
    folder, shape, card_mib, nf4, weights_gb, source, request, monkeypatch
):
    """30 problems of up to 400 tokens, four samples each, with the paper's budget."""
    config = transformers.AutoConfig.for_model(**shape, tie_word_embeddings=True)
    if source == "published config":
        config = transformers.AutoConfig.from_pretrained(request.getfixturevalue("shared") / "models" / folder)
    model, layer_shapes = weightless(config.get_text_config(), monkeypatch)
    model.is_quantized = nf4
    weights = nf4_bytes(model) if nf4 else model.get_memory_footprint()
    assert weights / 1e9 == pytest.approx(weights_gb, abs=0.1)
    free = (card_mib << 20) - CONTEXT_BYTES - weights - devices.RESERVE
    planner = planner_for(model, layer_shapes, [*[150] * 116, *[400] * 4], 32768, free)
    assert set(planner.budgets) == {32768}
    plan = planner.fit(planner.largest(256, None), free)
    assert plan.prefill_tokens < 4096
    assert plan.slots >= 4
    sizes = page_bytes(layer_shapes, model.dtype)
    cache = sum(count * sizes[window] for window, count in planner.pages(plan).items())
    assert cache + plan.prefill_tokens * sum(sizes.values()) // PAGE < free
    assert max(planner_for(model, layer_shapes, [400], 32768, free - 2 * GIB).budgets) < 32768
    with pytest.raises(Unsupported, match="a smaller model would fit"):
        planner_for(model, layer_shapes, [400], 32768, GIB // 4)


@pytest.mark.parametrize("source", ["shape", "published config"])
def test_a_card_too_small_for_the_whole_budget_runs_with_the_cache_that_fits(source, request, monkeypatch):
    """Gemma-4 31B in NF4 on an A10G, where torch gets 22,300 MiB."""
    config = transformers.AutoConfig.for_model(**GEMMA_31B, tie_word_embeddings=True)
    if source == "published config":
        config = transformers.AutoConfig.from_pretrained(request.getfixturevalue("shared") / "models/gemma-4-31B-it")
    model, layer_shapes = weightless(config.get_text_config(), monkeypatch)
    model.is_quantized = True
    free = (22_300 << 20) - CONTEXT_BYTES - nf4_bytes(model) - devices.RESERVE
    planner = planner_for(model, layer_shapes, [*[150] * 116, *[400] * 4], 32768, free)
    assert 20_000 < max(planner.budgets) < 32768
    plan, sizes = planner.fit(planner.largest(256, None), free), page_bytes(layer_shapes, model.dtype)
    assert plan.slots >= 4
    assert planner.pages(plan)[None] * PAGE >= max(planner.limits)
    assert (
        sum(count * sizes[window] for window, count in planner.pages(plan).items()) + planner._workspace(plan) <= free
    )


def test_a_large_card_gives_nearly_all_its_room_to_the_cache(monkeypatch):
    model, layer_shapes = weightless(transformers.AutoConfig.for_model(**SHAPES["qwen3-4b"]), monkeypatch)
    planner = planner_for(model, layer_shapes, [150] * 300, 32768)
    plan = planner.fit(planner.largest(256, None), 70 * GIB)
    assert (plan.slots, plan.prefill_tokens) == (256, 4096)
    assert planner.pages(plan)[None] * page_bytes(layer_shapes, model.dtype)[None] > 63 * GIB


@pytest.fixture(scope="module")
def gemma():
    with pytest.MonkeyPatch.context() as patch:
        return weightless(transformers.AutoConfig.for_model(**SHAPES["gemma-4-e4b"]), patch)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 3000), min_size=1, max_size=40), st.integers(1, 40_000), st.integers(1, 40))
def test_memory_is_never_overspent_and_shortages_shrink_the_plan_to_one_sequence(gemma, contexts, budget, gibibytes):
    model, layer_shapes = gemma
    planner, sizes = planner_for(model, layer_shapes, contexts, budget), page_bytes(layer_shapes, model.dtype)
    plans = [planner.fit(planner.largest(256, None), gibibytes * GIB)]
    while smaller := planner.after_oom(plans[-1]):
        plans.append(smaller)
    assert plans[-1] == MemoryPlan(1, max(*contexts, 256), 0)
    assert len(plans) < 30
    pages = [planner.pages(plan) for plan in plans]
    assert all(each[window] >= pages_for(max(contexts) + budget, window) for each in pages for window in sizes)
    spent = [sum(each[window] * sizes[window] for window in sizes) for each in pages]
    assert spent == sorted(spent, reverse=True)
    assert spent[0] <= gibibytes * GIB


@pytest.mark.parametrize("family", ["qwen3", "mistral", "gemma-e4b", "gemma-31b", "gpt2"])
@torch.no_grad()
def test_the_estimate_of_transformers_cache_is_a_little_over_its_size(checkpoint, family):
    model = tiny.load(checkpoint(family)).model
    cache = model(torch.ones(1, 300, dtype=torch.int64), use_cache=True).cache
    size = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers if layer.keys is not None)
    one_layer = 2 * 300 * 128 * 4  # With a key head for every query head.
    assert size <= devices.stock_cache_bytes(model, 300) <= 1.05 * size + one_layer
