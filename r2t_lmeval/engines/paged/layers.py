"""Which models the paged engine can run, and the shape of their keys and values."""

from dataclasses import dataclass

from transformers import PreTrainedModel

# Dense decoders whose attention is plain softmax over rotary keys, and the image models that wrap them.
DECODERS = {"qwen3", "qwen2", "llama", "mistral", "smollm3", "phi3", "gemma4_text"}
WRAPPERS = {"gemma4", "idefics3", "smolvlm"}


class Unsupported(Exception):
    """The paged engine cannot do this job. The message says why."""


@dataclass(frozen=True)
class LayerShape:
    key_heads: int
    head_size: int
    window: int | None
    source: int  # The layer whose keys and values this one reads: itself, unless it shares an earlier one's.


def read_layer_shapes(model: PreTrainedModel) -> list[LayerShape]:
    _check_supported(model)
    decoder = model.get_decoder()
    shapes = []
    latest: dict[int | None, int] = {}
    for index, layer in enumerate(decoder.layers):
        attention = layer.self_attn
        window = getattr(attention, "sliding_window", getattr(decoder.config, "sliding_window", None))
        if not getattr(attention, "is_kv_shared_layer", False):
            latest[window] = index
        key_heads = decoder.config.num_attention_heads // attention.num_key_value_groups
        shapes.append(LayerShape(key_heads, attention.head_dim, window, latest[window]))
    return shapes


def _check_supported(model: PreTrainedModel) -> None:
    config = model.config.get_text_config()
    if config.model_type not in DECODERS or model.config.model_type not in DECODERS | WRAPPERS:
        raise Unsupported(f"it does not know the attention of {model.config.model_type} models")
    if not type(model).__module__.startswith("transformers.models."):
        raise Unsupported(f"{type(model).__name__} is an adapter or remote code")
    if getattr(config, "enable_moe_block", False):
        raise Unsupported("the model is a mixture of experts")
    if getattr(config, "use_bidirectional_attention", None) == "all" or not getattr(config, "is_causal", True):
        raise Unsupported("the model's attention is not causal")
    if any(kind in str(config.rope_parameters) for kind in ("dynamic", "longrope")):
        raise Unsupported("the model's rotary frequencies change with the sequence's length")
    if getattr(model, "is_quantized", False) and not getattr(model, "is_loaded_in_4bit", False):
        raise Unsupported("the only quantisation it runs is bitsandbytes' 4-bit")
    if len({parameter.device for parameter in model.parameters()}) > 1 or (getattr(model, "tp_size", 0) or 0) > 1:
        raise Unsupported("the model is sharded over devices")
    if model.device.type not in ("cpu", "cuda"):
        raise Unsupported(f"it has no attention for {model.device.type} devices")
