"""Running the engines, and comparing what they write."""

import numpy as np
import tiny
from torch.utils._python_dispatch import _disable_current_modes

from r2t_lmeval.engines.protocol import Listener

SAMPLED = {"do_sample": True, "temperature": 0.8, "top_k": 20, "top_p": 0.95}


def assert_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.tokens == theirs.tokens
        assert (ours.answer, ours.trace, ours.finish_reason) == (theirs.answer, theirs.trace, theirs.finish_reason)
        assert (ours.thinking_embedding is None) == (theirs.thinking_embedding is None)
        if ours.thinking_embedding is not None:
            np.testing.assert_allclose(ours.thinking_embedding, theirs.thinking_embedding, atol=2e-4)


def record(model):
    return model.get_model_info()["r2t"]


def embed_prompts(model, requests):
    """Their e_in, from the engine and never from a cache."""
    contexts = [model.builder.bare_context(prompt) for prompt in model.prompts(requests)]
    return np.stack(model.pipeline.engine.embed(contexts, [range(len(context)) for context in contexts], Listener()))


def endless(model):
    model.tokenizer.eos_token = model.model.generation_config.eos_token_id = None
    return model


def on_cpu(path, requests, pool=False, **arguments):
    with _disable_current_modes():  # Quicker.
        return tiny.complete(tiny.load(path, engine="generate", batch_size=9, **arguments), requests, pool=pool)


def tokens_on_cpu(path, requests, **arguments):
    return [completion.tokens for completion in on_cpu(path, requests, **arguments)]


def pooled_run(path, requests):
    """Arguments of a primed run whose closer is a letter that the random model writes, and its completions."""
    arguments = {"rotation": tiny.random_rotation(), "layout": "open", "enable_thinking": True}
    decode = tiny.load(path).tokenizer.decode
    late = [
        decode(token) for row in tokens_on_cpu(path, requests, **arguments) for token in row[4:] if token not in row[:4]
    ]
    arguments["think_close"] = next(text for text in late if text.isascii() and text.isalnum())
    completions = on_cpu(path, requests, pool=True, **arguments)
    assert any(completion.thinking_embedding is not None for completion in completions)
    return arguments, completions


def load_on(gpu, path, rotation=None, dtype="float32", **arguments):
    stock = tiny.load(path, dtype=dtype)
    return tiny.load(gpu.move(stock.model), rotation, tokenizer=stock.tokenizer, dtype=dtype, **arguments)
