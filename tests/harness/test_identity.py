"""Which models count as the same one, to the cache and to the record."""

import json
import shutil
from pathlib import Path
from unittest import mock

import peft
import pytest
import tiny
import torch
import transformers

pytestmark = pytest.mark.usefixtures("quick_harness")


def run(model, cache=None, **model_args):
    options = {"limit": 3, "gen_kwargs": {"max_gen_toks": 30}, "device": "cpu", "use_cache": cache and str(cache)}
    results = tiny.evaluate(model, model_args=model_args or None, **options)
    traces = [sample["generations"][0].get("trace") for sample in results["samples"]["r2t_custom"]]
    return results["config"], traces


def save_adapter(folder, alpha):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, lora_alpha=alpha, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.DEMO_MODEL)
    peft.get_peft_model(model, config).save_pretrained(folder)
    return str(folder)


def test_an_adapter_with_another_alpha_gets_answers_of_its_own(tmp_path):
    weak, strong = (save_adapter(tmp_path / str(alpha), alpha) for alpha in (0.001, 50))
    common, cache = {"pretrained": tiny.DEMO_MODEL, "rotation": "none"}, tmp_path / "cache"
    first, weak_traces = run("hf-r2t", cache, peft=weak, **common)
    second, strong_traces = run("hf-r2t", cache, peft=strong, **common)
    assert strong_traces == run("hf-r2t", peft=strong, **common)[1] != weak_traces
    assert first["model_identity"]["adapters"] != second["model_identity"]["adapters"]
    moved = shutil.copytree(strong, tmp_path / "moved")
    assert run("hf-r2t", cache, peft=str(moved), **common)[0]["r2t"]["cached"] == 3


@pytest.mark.parametrize("change", ["hook", "forward", "module"])
def test_a_model_with_the_users_code_in_it_uses_no_cache(tmp_path, change):
    class Negated(torch.nn.Sequential):
        def forward(self, states):
            return -super().forward(states)

    model, cache = tiny.load(tiny.DEMO_MODEL), tmp_path / "cache"
    layer = model.model.get_decoder().layers[0]
    _, plain = run(model, cache)
    saved = tiny.count_saved(tmp_path)
    if change == "hook":
        layer.mlp.register_forward_hook(lambda _module, _inputs, output: -output)
    elif change == "forward":
        layer.mlp.forward = lambda states, forward=layer.mlp.forward: -forward(states)
    else:
        layer.mlp = Negated(layer.mlp)
    config, changed = run(model, cache)
    assert changed != plain
    assert (config["r2t"]["cached"], tiny.count_saved(tmp_path)) == (0, saved)
    assert config["model_identity"]["custom_code"]


def test_the_hooks_that_transformers_leaves_behind_are_not_the_users(tmp_path):
    model = tiny.load(tiny.DEMO_MODEL)
    run(model, tmp_path / "cache")
    model.model(torch.tensor([[1, 2]]), output_hidden_states=True)
    assert run(model, tmp_path / "cache")[0]["r2t"]["cached"] == 3


def test_one_changed_weight_is_another_model(tmp_path):
    model = tiny.load(tiny.DEMO_MODEL)
    assert [run(model, tmp_path / "cache")[0]["r2t"]["cached"] for _ in range(2)] == [0, 3]
    model.model.get_input_embeddings().weight.data[0, 1] += 1e-3
    assert run(model, tmp_path / "cache")[0]["r2t"]["cached"] == 0


def test_a_changed_buffer_of_the_checkpoint_gets_answers_of_its_own(checkpoint, tmp_path):
    model = tiny.load(checkpoint("gemma-e4b"))
    assert [run(model, tmp_path / "cache")[0]["r2t"]["cached"] for _ in range(2)] == [0, 3]
    model.model.get_decoder().layers[0].get_buffer("layer_scalar").mul_(0.5)
    assert run(model, tmp_path / "cache")[0]["r2t"]["cached"] == 0


def test_a_run_in_float32_takes_no_answers_that_were_made_in_bfloat16(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    model = tiny.load(tiny.DEMO_MODEL, dtype="bfloat16")
    records = [run(each, tmp_path / "cache")[0]["r2t"] for each in (model, tiny.load(model.model, dtype="auto"))]
    assert [(each["arithmetic"], each["cached"]) for each in records] == [("bfloat16", 0), ("float32", 0)]


def test_the_identity_holds_the_config_and_the_compute_dtype_and_is_stocks(tmp_path):
    def identity(model="hf-r2t", **arguments):
        arguments |= {"rotation": "none"} if model == "hf-r2t" else {}
        return run(model, **{"pretrained": tiny.DEMO_MODEL, **arguments})[0]["model_identity"]

    plain = identity()
    assert identity("hf") == plain == identity(pretrained=str(shutil.copytree(tiny.DEMO_MODEL, tmp_path / "copy")))
    assert identity(rms_norm_eps=0.01) == plain | {"config": plain["config"] | {"rms_norm_eps": 0.01}}
    assert identity(mixed_precision_dtype="bfloat16") == plain | {"compute_dtype": "bfloat16"}
    config = json.loads((tmp_path / "copy" / "config.json").read_text())
    config["rope_parameters"] |= {"rope_type": "yarn", "factor": 4.0}
    (tmp_path / "copy" / "config.json").write_text(json.dumps(config))
    assert identity(pretrained=str(tmp_path / "copy"))["config"] != plain["config"]


def test_a_quantised_model_is_the_same_one_after_it_has_run(tmp_path):
    model = tiny.load(tiny.DEMO_MODEL, quantize="nf4")
    first, again = (run(model, tmp_path / "cache")[0] for _ in range(2))
    unused, _ = run(tiny.load(tiny.DEMO_MODEL, quantize="nf4"), tmp_path / "cache")
    assert first["model_identity"] == again["model_identity"] == unused["model_identity"]
    assert again["r2t"]["cached"] == unused["r2t"]["cached"] == 3


def test_a_quantised_checkpoint_is_opened_once_to_be_fingerprinted():
    from r2t_lmeval.method.primer import Method

    model = tiny.load(tiny.DEMO_MODEL, quantize="nf4")
    with mock.patch.object(type(model.model), "from_pretrained", wraps=type(model.model).from_pretrained) as load:
        for primer in ("rotated", "mean", "random"):
            model.configure(Method.load(tiny.DEMO_ROTATIONS["base"], primer=primer))
            model.begin_run({}, apply_chat_template=True)
    assert load.call_count == 1


def test_the_config_and_the_tokenizer_are_found_where_the_weights_are(tmp_path):
    commit = "0" * 40
    repository = tmp_path / "models--owner--private"
    shutil.copytree(tiny.DEMO_MODEL, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    Path(repository / "refs" / "main").write_text(commit)
    with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        model = tiny.load("owner/private", cache_dir=str(tmp_path), local_files_only=True, token="hf_unused")
    requests = tiny.instances(tiny.demo_prompts(1))
    assert tiny.tokens(model, requests) == tiny.tokens(tiny.load(tiny.DEMO_MODEL), requests)
