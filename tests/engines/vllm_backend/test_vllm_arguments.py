"""What `vllm-r2t` makes of its arguments, with no engine."""

import base64
import json
import shutil
from unittest import mock

import pytest
import vllm_support as support

# isort: split
import tiny
import transformers
from lm_eval.models.vllm_causallms import VLLM

from r2t_lmeval import R2TError
from r2t_lmeval.harness import vllm_model
from r2t_lmeval.harness.model import load_tokenizer
from r2t_lmeval.harness.vllm_arguments import check_vllm_arguments


def check(model=tiny.DEMO_MODEL, **arguments):
    return check_vllm_arguments(model, {"rotation": None, **arguments})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"tensor_paralel_size": 2}, "Did you mean 'tensor_parallel_size'"),
        ({"layuot": "open"}, "Did you mean 'layout'"),
        ({"tensor_parallel_size": "two"}, "whole number"),
        ({"data_parallel_size": 2}, "tensor_parallel_size or pipeline_parallel_size"),
        ({"speculative_config": {"method": "eagle3"}}, "only with the method ngram or suffix"),
        ({"speculative_config": {"model": "small", "num_speculative_tokens": 3}}, "only with the method"),
        ({"spec_method": "mtp", "spec_tokens": 3}, "only with the method"),
        ({"spec_method": "ngram", "spec_model": "small"}, "does not take spec_model"),
        ({"speculative_config": {"method": "ngram", "rejection_sample_method": "synthetic"}}, "rejection_sample"),
        ({"speculative_config": "ngram"}, "must be a dictionary"),
        ({"hf_overrides": lambda config: config}, "must be a dictionary"),
        ({"max_model_len": "long"}, "whole number"),
        ({"max_length": 40000}, "more than the context of .*, 4096 tokens. Drop it"),
        ({"think_budget": 0}, "think_budget=0 is not valid"),
        ({"waits": -1}, "waits=-1 is not valid"),
        ({"answer_text": " "}, "some text is needed"),
        ({"think_text": "Done.", "primer": "empty"}, "Keep one of them"),
        ({"drop_outliers": -1}, "drop_outliers=-1 is not valid"),
        ({"primer": "missing.py:primer"}, "missing.py"),
        ({"lora_local_path": "adapter"}, "merge the adapter"),
        ({"kv_sharing_fast_prefill": True}, "hidden states"),
        ({"enable_prompt_embeds": False}, "sets enable_prompt_embeds itself"),
        ({"load_format": "dummy"}, "Unknown load_format"),
        ({"tokenizer_mode": "mistral"}, "Unknown tokenizer_mode"),
        ({"quantize": "nf4"}, "belongs to hf-r2t"),
        ({"device": "cuda:1"}, "CUDA_VISIBLE_DEVICES"),
        ({"dtype": "flaot32"}, "Did you mean 'float32'"),
        ({"max_length": 9, "max_model_len": 9}, "Give one of them"),
        ({"model": "no/such/folder"}, "Cannot load the model"),
    ],
)
def test_bad_arguments_name_their_cause(arguments, cause):
    with pytest.raises(R2TError, match=cause):
        check(**arguments)


def test_several_processes_are_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(R2TError, match="accelerate or torchrun"):
        check()


def test_the_gemma_class_that_loses_its_per_layer_inputs_is_refused(tmp_path):
    text_only = {"hf_overrides": {"architectures": ["Gemma4ForCausalLM"]}}
    with pytest.raises(R2TError, match="without its per-layer inputs"):
        check(support.save_checkpoint(tmp_path / "e4b", "gemma-e4b"), **text_only)
    assert check(support.save_checkpoint(tmp_path / "31b", "gemma-31b"), **text_only).affecting_answers == text_only


def test_lm_evals_default_batch_size_of_one_is_no_cap():
    assert not {"batch_size", "max_num_seqs", "device"} & check(batch_size=1, device="cuda:0").stock.keys()
    assert check(batch_size="16", max_batch_size=8).stock["max_num_seqs"] == 8


def test_arguments_are_in_the_cache_key_unless_they_are_known_not_to_change_answers():
    assert check(tensor_parallel_size=2, gpu_memory_utilization=0.5, scale=2).affecting_answers == {}
    assert check(speculative_config={"method": "suffix", "num_speculative_tokens": 3}).affecting_answers == {}
    for arguments in ({"quantization": "fp8"}, {"kv_cache_dtype": "fp8"}, {"disable_sliding_window": True}):
        assert check(**arguments).affecting_answers == arguments


def test_the_identity_follows_overrides_and_quantisation_and_is_that_of_hf_for_the_same_config(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096, "rope_theta": 10000.0}
    overrides = {"rope_parameters": yarn, "max_position_embeddings": 16384}
    edited = shutil.copytree(tiny.DEMO_MODEL, tmp_path / "yarn")
    (edited / "config.json").write_text(json.dumps(json.loads((edited / "config.json").read_text()) | overrides))
    plain, with_yarn = (tiny.load(folder).pipeline.model.identity for folder in (tiny.DEMO_MODEL, edited))

    assert check(kv_cache_dtype="auto").identity_in_force(plain) == plain
    assert check(hf_overrides=overrides).identity_in_force(plain) == with_yarn != plain
    assert check(hf_overrides=overrides).context_length == 16384
    for arguments in ({"quantization": "fp8"}, {"kv_cache_dtype": "fp8"}):
        assert check(**arguments).identity_in_force(plain) != plain


def test_a_mistral_tokenizer_keeps_its_template_although_vllm_brings_mistral_common(tmp_path):
    tiny.save_checkpoint(tmp_path, "mistral")
    ranks = [{"rank": n, "token_bytes": base64.b64encode(bytes([n])).decode(), "token_str": None} for n in range(256)]
    sizes = {"num_vocab_tokens": 256, "default_vocab_size": 356, "default_num_special_tokens": 100}
    tekken = {"config": {"pattern": r"\S+|\s+", "version": "v7", **sizes}, "vocab": ranks}
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    assert type(transformers.AutoTokenizer.from_pretrained(tmp_path)).__name__ == "MistralCommonBackend"
    assert load_tokenizer(str(tmp_path)).chat_template == tiny.HYBRID_TEMPLATE
    assert tiny.load(str(tmp_path)).tokenizer.chat_template == tiny.HYBRID_TEMPLATE


@pytest.mark.parametrize(
    ("name", "context", "first", "raised"),
    [
        ("Qwen3-4B-Thinking-2507", 262144, 36864, 87016),
        ("gemma-4-31B-it", 262144, 36864, 87016),
        ("gemma-4-E4B-it", 131072, 36864, 87016),
        ("phi-4", 16384, 16384, None),
    ],
)
def test_the_real_models_get_room_for_their_budget_within_their_context(shared, tmp_path, name, context, first, raised):
    shutil.copy(shared / "models" / name / "config.json", tmp_path)
    (tmp_path / "model.safetensors").touch()
    checked = check(tmp_path)
    assert checked.context_length == context
    lengths = []

    def engine(max_model_len, **_):
        lengths.append(max_model_len)
        return mock.Mock(**{"llm_engine.model_config.max_model_len": max_model_len})

    def start(model, _name, **arguments):
        model.model_args, model.model = arguments, engine(**arguments)

    with mock.patch.object(VLLM, "__init__", start), mock.patch.object(vllm_model, "LLM", engine):
        model = vllm_model._StockVLLM(checked.pretrained, checked.context_length, **checked.stock)
        for budget in (32768, 81920, 32768):
            model.engine_for(min(1000 + budget, model.max_length))
        model.close()
    assert lengths == ([first, raised] if raised else [first])
