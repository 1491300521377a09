"""The generate engine keeps what it has finished, and fits its batches to memory."""

import os
import signal
import time
from pathlib import Path
from unittest import mock

import pytest
import tiny
import torch
import transformers
from engine_support import assert_same, endless, load_on, pooled_run
from lm_eval.api.model import CachingLM
from simulated_gpu import simulated_gpu

from r2t_lmeval import R2TError
from r2t_lmeval.engines import devices

BUDGETS = {"Hi": 3, "Why?": 30, "How?": 6, "When?": 25}
KILLED_RUN = """
import sys, test_generate_engine as test
test.resumable(*sys.argv[1:], fail=lambda: test.die_once_two_are_saved(sys.argv[2])).generate_until(test.ragged())
"""


def ragged():
    return [tiny.instances([text], max_gen_toks=budget, temperature=1.0)[0] for text, budget in BUDGETS.items()]


def watch(model, fail=None):
    """Gives the batch size of each pass, and calls `fail` in the tenth."""
    sizes = []

    def note(_module, _inputs, states):
        sizes.append(len(states))
        if fail and len(sizes) == 10:
            fail()

    model.model.get_decoder().norm.register_forward_hook(note)
    return sizes


def resumable(path, cache, fail=None):
    torch.manual_seed(0)
    model = endless(tiny.load(path, engine="generate", batch_size=4))
    model.sizes = watch(model, fail)
    return CachingLM(model, cache)


def die_once_two_are_saved(cache):
    """A thread writes the cache, and this model's steps take less time than the disk does."""
    deadline = time.monotonic() + 60
    while sum(tiny.count_saved(Path(cache).parent).values()) < 2 and time.monotonic() < deadline:
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGKILL)


def run_out():
    raise torch.OutOfMemoryError("CUDA out of memory.")


@pytest.mark.slow
def test_a_kill_loses_only_the_unfinished_rows(checkpoint, tmp_path):
    path, cache = checkpoint("qwen3"), str(tmp_path / "cache_rank0.db")
    paths = f"{Path(__file__).parent}:{Path(tiny.__file__).parent}"
    assert tiny.run("python", "-c", KILLED_RUN, path, cache, check=False, env={"PYTHONPATH": paths}).returncode == -9
    resumed = resumable(path, cache)
    answers = resumed.generate_until(ragged())
    assert set(resumed.lm.sizes) == {2}
    assert answers == resumable(path, str(tmp_path / "other.db")).generate_until(ragged())


def test_running_out_of_memory_keeps_every_token_and_says_so(checkpoint, caplog):
    model = endless(tiny.load(checkpoint("qwen3"), tiny.random_rotation(), engine="generate", batch_size=4))
    expected = tiny.tokens(model, ragged())
    model = endless(tiny.load(checkpoint("qwen3"), tiny.random_rotation(), engine="generate", batch_size=4))
    requests = model.compose(ragged())
    sizes = watch(model, run_out)
    completions = model.pipeline.complete(model.builder, requests)
    assert [completions[request].tokens for request in requests] == expected
    assert sizes == [4] * 10 + [2] * (30 - 9)
    assert "in a batch of 4. Its 2 unfinished rows go on, in batches of 2" in caplog.text


def test_running_out_of_memory_alone_is_a_clear_error(checkpoint):
    model = endless(tiny.load(checkpoint("qwen3"), engine="generate"))
    watch(model, run_out)
    with pytest.raises(R2TError, match="even for one sequence"):
        tiny.tokens(model, ragged())


def test_no_row_is_delivered_if_the_primer_was_missed(checkpoint):
    model = tiny.load(checkpoint("qwen3"), tiny.random_rotation(), engine="generate", batch_size=4)
    requests = model.compose(ragged())
    model.model.get_input_embeddings = lambda: torch.nn.Embedding(1, tiny.WIDTH)  # One that is never called.
    listener = mock.Mock()
    with pytest.raises(R2TError, match="not injected"):
        model.pipeline.engine.complete(requests, listener, model.tally.activity)
    listener.finish.assert_not_called()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 1, "sliding_window": 8}),
        ("qwen3_5_text", {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 16}),
    ],
)
def test_pooling_while_decoding_equals_a_second_pass_over_each_row_alone(family, options, tmp_path):
    """`max_time` is an argument that has transformers run each request alone."""
    tokenizer = tiny.make_tokenizer()
    sizes = {"hidden_size": tiny.WIDTH, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": len(tokenizer)}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    config = transformers.AutoConfig.for_model(family, **sizes, **heads, **options, initializer_range=0.2)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    arguments, batched = pooled_run(str(tmp_path), tiny.instances(BUDGETS))
    alone = tiny.complete(tiny.load(str(tmp_path), **arguments), tiny.instances(BUDGETS, max_time=1000), pool=True)
    assert_same(batched, alone)
    growth = devices.stock_cache_bytes(model, 101) - devices.stock_cache_bytes(model, 100)
    assert growth == 2 * (2 + 4) * 32 * 4  # One layer's key heads, and their copy for each query head.


def test_on_a_gpu_the_batch_fits_the_whole_budget_until_rows_prove_shorter(checkpoint):
    """Each row ends at its first token, and its budget would take about 3 MB of cache."""
    requests = tiny.instances([f"Question {number}" for number in range(12)], max_gen_toks=3000)
    with simulated_gpu() as gpu:
        model = load_on(gpu, checkpoint("qwen3"), engine="generate", batch_size=8)
        model.model.generation_config.eos_token_id = list(range(len(model.tokenizer)))
        sizes = watch(model)
        with gpu.limited(devices.RESERVE + 10**7):
            tiny.tokens(model, requests)
    assert sizes == [2, 8, 2]
