"""The models, requests and memory floor of the GPU benchmark."""

import random
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch
import transformers
from lm_eval.api.instance import Instance
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from r2t_lmeval.demo.train import FOLDER
from r2t_lmeval.engines.paged.cache import read_layer_shapes
from r2t_lmeval.engines.settings import Sampling

PROMPT_TOKENS = 150
H100_BANDWIDTH = 3.0e12
SAMPLING = Sampling(temperature=0.6, top_k=20, top_p=0.95)
# Qwen3-4B's output lengths on the 30 problems of AIME 2025, as published by AutoTTS (github.com/zhengkid/AutoTTS).
FULL = (
    *(3460, 11680, 6040, 7137, 9975, 3889, 10537, 14911, 28508, 26036, 32768, 20538, 32768, 32768, 24222),
    *(4053, 3741, 19801, 8266, 21122, 26769, 8630, 21811, 10909, 14977, 13821, 32768, 15858, 14044, 21716),
)
WORKLOADS = {
    "long": [length * 3 // 4 for length in FULL],  # Whole, they would take an H100 over 8 minutes.
    "short": [length // 16 for length in FULL],
    "many": [length // 128 for length in FULL] * 10,
}
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3-4b": {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
    },
    "gemma-4-e4b": {
        "model_type": "gemma4_text",
        "vocab_size": 262144,
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 42,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "global_head_dim": 512,
        "sliding_window": 512,
        "num_kv_shared_layers": 18,
        "final_logit_softcapping": 30.0,
        "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 7,
        "hidden_size_per_layer_input": 256,
    },
}
_NARROW = {"vocab_size": 4096, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4}
_NARROW |= {"num_key_value_heads": 2, "head_dim": 16}
# The same architectures, small enough for a CPU.
SHAPES["qwen3-4b-tiny"] = SHAPES["qwen3-4b"] | _NARROW | {"num_hidden_layers": 2}
SHAPES["gemma-4-e4b-tiny"] = {
    **SHAPES["gemma-4-e4b"],
    **_NARROW,
    "num_hidden_layers": 4,
    "global_head_dim": 32,
    "sliding_window": 100,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 4096,
}


def load_endless_model(name: str, device: str, dtype: str) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Random weights of one of `SHAPES`, which never stop by themselves: each request sets its length."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(FOLDER / "model")
    model = _random_model(name, device, getattr(torch, dtype))
    tokenizer.add_special_tokens({"eos_token": "<never>"})
    tokenizer.chat_template = model.generation_config.eos_token_id = None
    model.get_output_embeddings().weight.data[tokenizer.eos_token_id : tokenizer.eos_token_id + 1] = 0
    return model.eval(), tokenizer


def _random_model(shape: str, device: str, dtype: torch.dtype) -> PreTrainedModel:
    config = transformers.AutoConfig.for_model(**SHAPES[shape], tie_word_embeddings=True)
    config.max_position_embeddings = 1 << 17
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for layer in model.get_decoder().layers:
        # Gemma leaves the scaling of scores to this weight. At 1, rounding would swamp the engine's self-check.
        attention = layer.self_attn
        attention.q_norm.weight.data.fill_(attention.head_dim**-0.5 / attention.scaling)
    return model


def make_requests(tokenizer: PreTrainedTokenizerBase, lengths: Sequence[int]) -> list[Instance]:
    settings = {"do_sample": True, "until": [], **{name: value for name, value in asdict(SAMPLING).items() if value}}
    requests = []
    for index, length in enumerate(lengths):
        numbers = " ".join(map(str, random.Random(index).choices(range(1000), k=PROMPT_TOKENS)))
        prompt = tokenizer.decode(tokenizer.encode(numbers, add_special_tokens=False)[:PROMPT_TOKENS])
        arguments = prompt, settings | {"max_gen_toks": length}
        requests.append(Instance("generate_until", {}, arguments, 0, ("benchmark", index, 1)))
    return requests


def floor_bytes(model: PreTrainedModel, lengths: Sequence[int]) -> int:
    """What decoding one token per step must read, with every request in one batch: the weights and the cache."""
    weights = sum(tensor.nbytes for name, tensor in model.named_parameters() if "embed_tokens" not in name)
    weights += model.get_output_embeddings().weight.nbytes * model.config.tie_word_embeddings
    contexts = torch.cat([torch.arange(PROMPT_TOKENS, PROMPT_TOKENS + length) for length in lengths])
    cached = sum(
        int(contexts.clamp(max=shape.window or 1 << 30).sum()) * 2 * shape.key_heads * shape.head_size
        for shape in read_layer_shapes(model)
    )
    return weights * max(lengths) + cached * model.dtype.itemsize
