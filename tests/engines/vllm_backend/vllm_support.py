"""Short ways to run tiny checkpoints on vLLM. Importing it skips a test module where vLLM cannot run."""

import json
import os
import sys
from contextlib import closing, contextmanager
from unittest import mock

import psutil
import pytest

if "cpu_shim" not in sys.modules:
    pytest.skip("needs vLLM: run .ci/check-vllm", allow_module_level=True)

import tiny
from safetensors.torch import load_file, save_file

ON_A_CPU = {
    "dtype": "float32",
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "kv_cache_memory_bytes": 32 << 20,
    "block_size": 32,
    "max_model_len": 512,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 64,  # So that prompts are read in pieces.
}
WITH_IMAGES = {"limit_mm_per_prompt": {"image": 1, "video": 0, "audio": 0}, "max_num_batched_tokens": 128}
# A fork is quicker than our default, and safe here since torch has one thread.
IN_PROCESSES = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_WORKER_MULTIPROC_METHOD": "fork"}


@contextmanager
def loaded(model, rotation=None, *, environment=(), **arguments):
    from r2t_lmeval.harness.vllm_model import VLLMR2T

    with mock.patch.dict(os.environ, environment):
        model = VLLMR2T(model, rotation=rotation, **ON_A_CPU | arguments)
    with closing(model):
        yield model


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def processes_of_vllm(parent):
    """Its engine, its workers and our watchdog."""
    names = {child: " ".join(child.cmdline()) for child in filter(is_running, parent.children(recursive=True))}
    return [child for child, name in names.items() if "VLLM::" in name or "watchdog.py" in name]


def configure(model, rotation=None, **method):
    from r2t_lmeval.method.primer import Method

    model.configure(Method.load(rotation, **method))
    return model


def complete(model, requests):
    completions = model.pipeline.complete(model.builder, requests)
    return [completions[request] for request in requests]


def writing_only(model, pieces):
    """Generation arguments under which a random model repeats itself, and closes a trace if that is a piece."""
    allowed = model.tokenizer.convert_tokens_to_ids(list(pieces))
    return {"suppress_tokens": [token for token in range(len(model.tokenizer)) if token not in allowed]}


def save_checkpoint(folder, family):
    if family == "qwen3_moe":
        return _save_experts(folder)
    tiny.save_checkpoint(folder, family)
    if family.startswith("gemma"):
        config = json.loads((folder / "config.json").read_text())
        config["vision_config"]["default_output_length"] = 70  # vLLM reads it, and transformers does not write it.
        (folder / "config.json").write_text(json.dumps(config))
        # transformers takes a generated <|image|> for a placeholder, so keep such tokens from winning.
        weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        weights["lm_head.weight"][[config[f"{kind}_token_id"] for kind in ("image", "video", "audio")]] = 0
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def _save_experts(folder):
    import torch
    import transformers

    tokenizer = tiny.make_tokenizer()
    config = tiny.make_config("qwen3_moe", tokenizer)
    config.update({"head_dim": 16, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64})
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
