"""Requests that have written some tokens already, and the progress shown while tokens are read."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import tiny
import torch
import transformers
from engine_support import SAMPLED, endless, load_on
from simulated_gpu import simulated_gpu

from r2t_lmeval.engines import devices, generate, prefill
from r2t_lmeval.engines.paged import engine as paged
from r2t_lmeval.engines.protocol import Activity, Listener

PROMPTS = ["Hi", "A prompt that is longer than the window of a sliding layer.", "Why?"]
HYBRIDS = {
    "gpt_oss": {"num_local_experts": 2, "num_experts_per_tok": 1, "sliding_window": 8},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 16},
}


@pytest.fixture
def load(checkpoint, tmp_path):
    """Gives a primed model that never stops, of one of the usual families or of `HYBRIDS`."""

    def save_hybrid(family):
        tokenizer = tiny.make_tokenizer()
        sizes = {"hidden_size": tiny.WIDTH, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32}
        sizes |= {"vocab_size": len(tokenizer), "num_attention_heads": 4, "num_key_value_heads": 2}
        config = transformers.AutoConfig.for_model(family, **sizes, **HYBRIDS[family], initializer_range=0.2)
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
        tokenizer.save_pretrained(tmp_path)
        return str(tmp_path)

    def load_family(family, **arguments):
        path = save_hybrid(family) if family in HYBRIDS else checkpoint(family)
        return endless(tiny.load(path, tiny.random_rotation(), batch_size=4, **arguments))

    return load_family


def run(model, requests):
    """Each request's tokens, and the listener."""
    listener = mock.Mock(Listener)
    model.pipeline.engine.complete(requests, listener, Activity())
    completions = dict(call.args for call in listener.finish.call_args_list)
    return [completions[request].tokens for request in requests], listener


def continued(requests, tokens, counts):
    return [
        replace(each, written=tuple(row[:count])) for each, row, count in zip(requests, tokens, counts, strict=True)
    ]


def counts_of(method):
    return [call.args[0] for call in method.call_args_list]


def shapes_read(model):
    shapes = []
    model.model.get_decoder().norm.register_forward_hook(lambda _, inputs, out: shapes.append(tuple(out.shape[:2])))
    return shapes


@pytest.mark.parametrize("engine", ["paged", "generate"])
@pytest.mark.parametrize("family", ["qwen3", "gemma-e4b"])
def test_a_continued_request_gives_the_same_tokens_and_pays_only_for_the_rest(load, family, engine):
    model = load(family, engine=engine)
    requests = model.compose(tiny.instances(PROMPTS, max_gen_toks=30, **SAMPLED))
    expected, _ = run(model, requests)
    for counts in [(0, 27, 11), (30, 29, 1)]:
        tokens, listener = run(model, continued(requests, expected, counts))
        assert tokens == expected
        assert sum(counts_of(listener.advance)) == 90 - sum(counts)


def test_rows_that_have_written_unequally_share_a_batch(load):
    model = load("qwen3", engine="generate")
    requests = model.compose(tiny.instances(PROMPTS, max_gen_toks=20, **SAMPLED))
    expected, _ = run(model, requests)
    shapes = shapes_read(model)
    assert run(model, continued(requests, expected, (15, 5, 10)))[0] == expected
    assert [rows for rows, _ in shapes] == [3] * 15


@pytest.mark.parametrize(
    "family", ["qwen3", "gemma-e4b", *(pytest.param(name, marks=pytest.mark.slow) for name in HYBRIDS)]
)
def test_generate_reads_long_rows_in_chunks_and_primes_only_the_first(load, family, monkeypatch):
    model = load(family, engine="generate")
    requests = model.compose(tiny.instances(["Hi", "Why not?"], max_gen_toks=130, **SAMPLED))
    expected, _ = run(model, requests)
    monkeypatch.setattr(generate, "CHUNK", 16)
    tokens, listener = run(model, continued(requests, expected, (125, 115)))
    assert tokens == expected
    assert len(counts_of(listener.read)) > 2
    assert max(counts_of(listener.read)) <= 2 * (len(requests[0].context) + 16)


@pytest.mark.parametrize("argument", ["min_new_tokens", "begin_suppress_tokens", "repetition_penalty"])
def test_arguments_that_count_tokens_count_the_written_ones_too(load, argument):
    model = load("qwen3")
    (plain,), _ = run(model, model.compose(tiny.instances(["Hi"], max_gen_toks=12)))
    settings = {
        "min_new_tokens": {"min_new_tokens": 6, "eos_token_id": [plain[8]]},
        "begin_suppress_tokens": {"begin_suppress_tokens": [plain[5]]},
        "repetition_penalty": {"repetition_penalty": 1.5},
    }
    requests = model.compose(tiny.instances(["Hi", "Why?"], max_gen_toks=12, **settings[argument]))
    expected, _ = run(model, requests)
    assert run(model, continued(requests, expected, (5, 0)))[0] == expected


@pytest.mark.parametrize(
    "family", ["qwen3", "gemma-e4b", *(pytest.param(name, marks=pytest.mark.slow) for name in HYBRIDS)]
)
def test_a_long_trace_is_pooled_in_chunks_as_in_one_pass(load, family, monkeypatch):
    model, listener = load(family), mock.Mock(Listener)
    (request,) = model.compose(tiny.instances(["Hi"]))
    context = request.context.followed_by(range(40, 140))
    spans = [range(len(request.context) + 2, len(context) - 3)]
    whole = model.pipeline.engine.embed([context], spans, Listener())
    monkeypatch.setattr(prefill, "CHUNK", 16)
    np.testing.assert_allclose(model.pipeline.engine.embed([context], spans, listener), whole, atol=2e-4)
    assert sum(counts_of(listener.read)) == len(context)
    assert max(counts_of(listener.read)[1:]) == 16


@pytest.mark.parametrize("engine", ["paged", "generate"])
def test_the_reading_of_prompts_is_reported_before_the_first_token(load, engine):
    model = load("qwen3", engine=engine)
    requests = model.compose(tiny.instances(PROMPTS, max_gen_toks=2))
    _, listener = run(model, requests)
    assert listener.method_calls[0][0] == "read"
    assert sum(counts_of(listener.read)) >= sum(len(request.context) for request in requests)


def test_a_gpu_reads_written_tokens_in_little_more_memory_than_their_cache(checkpoint, monkeypatch):
    """Read in one pass, they would take 9 MB for the mask alone."""
    monkeypatch.setattr(paged.PagedEngine, "_trial_fault", lambda *_: "")
    on_cpu = endless(tiny.load(checkpoint("gemma-31b"), engine="generate"))
    (request,) = on_cpu.compose(tiny.instances(["Hi"], max_gen_toks=3003, **SAMPLED))
    requests = [replace(request, written=tuple(np.random.default_rng(0).integers(40, 90, 3000).tolist()))]
    expected, _ = run(on_cpu, requests)
    with simulated_gpu() as gpu:
        model = load_on(gpu, checkpoint("gemma-31b"), engine="paged", draft_tokens=0)
        with gpu.limited(devices.RESERVE + 8 * 10**6):
            tokens, listener = run(model, requests)
    assert tokens == expected
    assert sum(counts_of(listener.read)) == len(request.context) + 2999
    assert max(counts_of(listener.read)) == 256


def test_a_sequence_too_long_for_the_gpu_ends_with_its_cache_on_the_host(caplog, monkeypatch):
    """Sixteen layers' keys and values take 8 MB, and one layer's work far less."""
    monkeypatch.setattr(generate, "CHUNK", 100)
    tokenizer = tiny.make_tokenizer()
    sizes = {"hidden_size": tiny.WIDTH, "intermediate_size": 64, "num_hidden_layers": 16, "head_dim": 256}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes, num_attention_heads=1, initializer_range=0.05)
    torch.manual_seed(0)
    network = transformers.LlamaForCausalLM(config).eval()
    on_cpu = endless(tiny.load(network, tiny.random_rotation(), tokenizer=tokenizer))
    (request,) = on_cpu.compose(tiny.instances(["Hi"], max_gen_toks=213, **SAMPLED))
    requests = [replace(request, written=tuple(range(40, 110)) * 3)]
    expected, _ = run(on_cpu, requests)
    with simulated_gpu() as gpu:
        model = tiny.load(gpu.move(network), tokenizer=tokenizer, engine="generate")
        with gpu.limited(4 * 10**6):
            assert run(model, requests)[0] == expected
    assert "with its cache on the host" in caplog.text
