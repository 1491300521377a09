"""Identifying a checkpoint from its files, against the same checkpoint loaded whole."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

from r2t_lmeval import R2TError, Rotation
from r2t_lmeval.engines.identity import SAMPLES_PER_TENSOR, ModelInfo
from r2t_lmeval.engines.vllm import weights as checkpoint_weights
from r2t_lmeval.engines.vllm.weights import CheckpointInfo

EXPERTS = {"num_experts_per_tok": 2, "head_dim": 16}
FAMILIES = {
    "qwen3": {"tie_word_embeddings": True},
    "gemma-e4b": {},
    "qwen3_moe": EXPERTS | {"num_experts": 8, "moe_intermediate_size": 96},
    "mixtral": EXPERTS | {"num_local_experts": 8},
    "gpt_oss": EXPERTS | {"num_local_experts": 8},
    "qwen3_5_text": {"head_dim": 16},
}


def auto_class(config):
    has_vision = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM


def save(folder, family, seed=0, **options):
    config = tiny.make_config(family, tiny.make_tokenizer(gemma=family.startswith("gemma")))
    config.update(FAMILIES[family])
    torch.manual_seed(seed)
    auto_class(config).from_config(config, dtype=torch.bfloat16).save_pretrained(folder, **options)
    return folder


def from_files(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    return CheckpointInfo(str(folder), config, auto_class(config), {})


def whole(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    return auto_class(config).from_pretrained(str(folder), dtype=torch.float32)


def fitted_on(weights):
    provenance = Rotation.load(tiny.DEMO_ROTATIONS["base"]).provenance
    provenance = replace(provenance, model=weights.name, weights=weights.fingerprint, origins=provenance.origins[:12])
    return replace(tiny.random_rotation(), provenance=provenance)


def edit(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    path.unlink()  # Whoever has it mapped keeps the old one.
    save_file(tensors, path, {"format": "pt"})


def quantise(folder):
    def to_float8(tensors):
        for name in [name for name in tensors if name.endswith("proj.weight")]:
            tensors[name] = tensors[name].to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = torch.ones(1, 1)

    edit(folder, to_float8)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "fp8"}}))
    return folder


@pytest.mark.parametrize("family", FAMILIES)
def test_files_give_the_digests_of_the_loaded_model_and_keep_only_samples(tmp_path, family):
    folder = save(tmp_path, family, max_shard_size="100KB")
    ours, model = from_files(folder), whole(folder)
    assert ours.fingerprint == ModelInfo(model).fingerprint
    assert ours.identity.weights == ModelInfo(model).identity.weights
    np.testing.assert_allclose(ours.embed([5, 9]), model.get_input_embeddings()(torch.tensor([5, 9])).data, rtol=0.01)
    assert max(each.numel() for each in ours.model.get_decoder().layers.parameters()) < 2 * SAMPLES_PER_TENSOR


def test_a_rotation_goes_both_ways_and_is_refused_after_one_expert_is_tuned(tmp_path):
    folder = save(tmp_path / "original", "qwen3_moe")
    tuned = shutil.copytree(folder, tmp_path / "tuned")
    edit(tuned, lambda tensors: tensors["model.layers.1.mlp.experts.3.up_proj.weight"].mul_(2))
    for fitter in (from_files(folder), ModelInfo(whole(folder))):
        for open_weights in (from_files, lambda path: ModelInfo(whole(path))):
            fitted_on(fitter).check_model(open_weights(folder))
            with pytest.raises(R2TError, match="different model"):
                fitted_on(fitter).check_model(open_weights(tuned))


def test_the_exact_identity_follows_every_value_and_reads_the_files_once(tmp_path):
    folder = save(tmp_path / "original", "qwen3_moe")
    moved, changed = (shutil.copytree(folder, tmp_path / name) for name in ("moved", "changed"))
    edit(changed, lambda tensors: tensors["model.layers.1.mlp.experts.3.up_proj.weight"][0, 1].add_(1))
    weights = from_files(folder)
    with mock.patch.object(checkpoint_weights, "_sha256", wraps=checkpoint_weights._sha256) as read:
        assert weights.cache_keys("") == weights.cache_keys("")
    assert read.call_count == 1
    assert from_files(moved).cache_keys("") == weights.cache_keys("") != from_files(changed).cache_keys("")


def test_a_file_in_the_hub_cache_is_known_by_its_name(tmp_path):
    folder = save(tmp_path / "snapshot", "qwen3")
    expected, file = from_files(folder).cache_keys(""), folder / "model.safetensors"
    (tmp_path / "blobs").mkdir()
    file.symlink_to(file.rename(tmp_path / "blobs" / checkpoint_weights._sha256(file)))
    weights = from_files(folder)
    with mock.patch.object(Path, "open", side_effect=AssertionError("It was read.")):
        assert weights.cache_keys("") == expected


def test_files_that_changed_after_loading_are_not_taken_for_the_model(tmp_path):
    weights = from_files(save(tmp_path, "qwen3"))
    os.utime(tmp_path / "model.safetensors", (0, 0))
    with pytest.raises(R2TError, match="have changed"):
        weights.cache_keys("")


@pytest.mark.parametrize("family", ["qwen3", "gemma-e4b"])
def test_a_checkpoint_that_is_stored_quantised_is_never_dequantised(tmp_path, family):
    folder = save(tmp_path / "original", family)
    original = from_files(folder)
    quantised = quantise(shutil.copytree(folder, tmp_path / "quantised"))
    moved, tuned = (shutil.copytree(quantised, tmp_path / name) for name in ("moved", "tuned"))
    edit(tuned, lambda tensors: [each.zero_() for name, each in tensors.items() if "1.mlp.up_proj" in name])
    weights, state = from_files(quantised), np.random.default_rng(0).standard_normal(tiny.WIDTH)

    assert all(each.is_meta for each in weights.model.get_decoder().layers.parameters())
    assert weights.fingerprint["embeddings"] == original.fingerprint["embeddings"]
    np.testing.assert_array_equal(weights.mix_tokens(state), original.mix_tokens(state))
    fitted_on(weights).check_model(from_files(moved))
    with pytest.raises(R2TError, match="different model"):
        fitted_on(weights).check_model(from_files(tuned))
    assert from_files(tuned).identity.weights != weights.identity.weights


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:1000])])
def test_missing_or_broken_weights_are_named(tmp_path, damage):
    damage(save(tmp_path, "qwen3") / "model.safetensors")
    with pytest.raises(R2TError, match="Cannot read the weights"):
        from_files(tmp_path)
