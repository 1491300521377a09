"""Speculative decoding against `hf-r2t`, in float32."""

import numpy as np
import pytest
import vllm_support as support

# isort: split
import tiny

DRAFTERS = {
    "ngram": {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}},
    "suffix": {"spec_method": "suffix", "spec_tokens": 3},
}


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_drafts_are_accepted_and_change_neither_primed_tokens_nor_e_th(checkpoint, drafter):
    method = {"rotation": tiny.random_rotation(), "layout": "open", "enable_thinking": True, "think_budget": 8}
    hf = tiny.load(checkpoint("qwen3"))
    instances = tiny.instances(["Hi.", "Why?"], max_gen_toks=13, **support.writing_only(hf, "abc"))
    without_vector = tiny.tokens(support.configure(hf, **method, scale=0), instances)
    expected = tiny.complete(support.configure(hf, **method), instances, pool=True)
    with support.loaded(checkpoint("qwen3"), **DRAFTERS[drafter]) as model:
        found = tiny.complete(support.configure(model, **method), instances, pool=True)
        assert model.get_model_info()["r2t"]["tokens_per_step"] > 1
    assert [each.tokens for each in found] == [each.tokens for each in expected] != without_vector
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours.thinking_embedding, theirs.thinking_embedding, atol=1e-4)
