"""hf-r2t against plain transcriptions of the paper, and against stock `hf`."""

import numpy as np
import pytest
import tiny
import torch
import transformers
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from PIL import Image

import r2t_lmeval
from r2t_lmeval import R2TError, Rotation
from r2t_lmeval.engines.forward import injected
from r2t_lmeval.engines.prefill import PromptReader

PROMPTS = [f"Question {index}: " + "and so on, " * index for index in range(9)]
ENGINES = ["paged", "generate"]
pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def rendered(tokenizer, prompt, **options):
    messages = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)


def ids_of(tokenizer, text):
    return torch.tensor([tokenizer.encode(text, add_special_tokens=False)], dtype=torch.long)


def algorithm_1(model, tokenizer, prompt, pairs, closer="\n</think>", budget=24):
    """Lines 4 to 14, with the literal SVD."""
    a, b = pairs
    u, _, vt = np.linalg.svd((b - b.mean(0)).T @ (a - a.mean(0)))
    ids, embed = ids_of(tokenizer, rendered(tokenizer, prompt)), model.get_input_embeddings()
    e_in = model(ids, output_hidden_states=True).hidden_states[-1][0].mean(0).double().numpy()
    e_th = torch.tensor(u @ vt @ (e_in - a.mean(0)) + b.mean(0)).float()[None, None]
    context = torch.cat([embed(ids), embed(ids_of(tokenizer, "<think>\n")), e_th, embed(ids_of(tokenizer, closer))], 1)
    return model.generate(inputs_embeds=context, max_new_tokens=budget, do_sample=False)[0].tolist()


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("batch_size", [1, 8])
@pytest.mark.parametrize(("family", "layout"), [("qwen3", "closed"), ("qwen3", "open"), ("phi3", "closed")])
def test_greedy_tokens_equal_algorithm_1(checkpoint, family, layout, batch_size, engine):
    pairs = np.random.default_rng(0).standard_normal((2, 90, tiny.WIDTH))  # Enough rows to determine W.
    path = checkpoint(family, think_tokens=family != "phi3")
    model = tiny.load(
        path, Rotation.fit(*pairs), layout=layout, engine=engine, batch_size=batch_size, max_batch_size=batch_size
    )
    closer = "\n</think>" if layout == "closed" else ""
    expected = [algorithm_1(model.model, model.tokenizer, prompt, pairs, closer) for prompt in PROMPTS]
    assert tiny.tokens(model, tiny.instances(PROMPTS)) == expected


def test_smollm_equals_algorithm_1(hub_model):
    pairs = np.random.default_rng(0).standard_normal((2, 600, 576)) * 0.1
    model = tiny.load(hub_model(tiny.SMOLLM), Rotation.fit(*pairs), layout="open")
    expected = [algorithm_1(model.model, model.tokenizer, prompt, pairs, "", 8) for prompt in PROMPTS[:3]]
    assert tiny.tokens(model, tiny.instances(PROMPTS[:3], max_gen_toks=8)) == expected


def test_the_python_call_equals_algorithm_1(checkpoint, tmp_path):
    pairs = np.random.default_rng(0).standard_normal((2, 90, tiny.WIDTH))
    Rotation.fit(*pairs).save(tmp_path / "r.st")
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint("qwen3"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint("qwen3"))
    expected = [algorithm_1(model, tokenizer, prompt, pairs) for prompt in PROMPTS[:2]]
    assert r2t_lmeval.generate(model, tokenizer, PROMPTS[0], tmp_path / "r.st", max_new_tokens=24).tokens == expected[0]
    completions = r2t_lmeval.generate(model, tokenizer, PROMPTS[:2], Rotation.fit(*pairs), max_new_tokens=24)
    assert [completion.tokens for completion in completions] == expected


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("until", [[], ["}"]])
def test_the_baseline_equals_stock_hf(engine, thinking, until):
    stock = HFLM(tiny.DEMO_MODEL, device="cpu", batch_size=4, enable_thinking=thinking, think_end_token="</think>")
    prompts = tiny.demo_prompts(8)
    templated = [stock.apply_chat_template([{"role": "user", "content": prompt}]) for prompt in prompts]
    expected = stock.generate_until(tiny.instances(templated, max_gen_toks=100, until=until))
    ours = tiny.load(tiny.DEMO_MODEL, enable_thinking=thinking, engine=engine, batch_size=4)
    assert all(answer.startswith("\\boxed{") for answer in expected)
    for texts in (prompts, templated):
        assert ours.generate_until(tiny.instances(texts, max_gen_toks=100, until=until)) == expected


@pytest.mark.parametrize("engine", ENGINES)
def test_pooled_embeddings_equal_equations_1_and_2(engine):
    model, prompts = tiny.load(tiny.DEMO_MODEL, engine=engine, batch_size=4), tiny.demo_prompts(6)
    requests, tokenizer = tiny.instances(prompts, max_gen_toks=100), model.tokenizer
    completions = tiny.complete(model, requests, pool=True)
    for prompt, e_in, completion in zip(prompts, tiny.embed(model, requests), completions, strict=True):
        ids = ids_of(tokenizer, rendered(tokenizer, prompt))
        whole = model.model.generate(ids, max_new_tokens=100)
        hidden = model.model(whole, output_hidden_states=True).hidden_states[-1][0]
        opener, closer = (whole[0].tolist().index(tokenizer.convert_tokens_to_ids(t)) for t in ("<think>", "</think>"))
        np.testing.assert_allclose(e_in, hidden[: ids.shape[1]].mean(0), atol=1e-4)
        # A newline follows the opener and precedes the closer.
        np.testing.assert_allclose(completion.thinking_embedding, hidden[opener + 2 : closer - 1].mean(0), atol=1e-4)


def picture(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (48, 64 + 32 * seed, 3), dtype=np.uint8))


def reference_logits(model, processor, prompt, image, rotation, delimiters, **template_args):
    """Build the language model's input embeddings by hand, with no hook on the embedding layer."""
    tokenizer, decoder = processor.tokenizer, model.get_decoder()
    content = [*([{"type": "image"}] if image else []), {"type": "text", "text": prompt}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True, **template_args
    )
    inputs = dict(processor(text=[text], images=image and [[image]], add_special_tokens=False, return_tensors="pt"))
    e_in = model(**inputs, output_hidden_states=True).hidden_states[-1][0].mean(0)
    opener, closer = (ids_of(tokenizer, part) for part in delimiters)
    suffix = torch.cat([opener, torch.tensor([[tokenizer.pad_token_id]]), closer], 1)
    for name, filler in [("input_ids", suffix), ("attention_mask", suffix * 0 + 1), ("mm_token_type_ids", suffix * 0)]:
        if name in inputs:
            inputs[name] = torch.cat([inputs[name], filler], 1)

    def splice(_module, arguments, named):
        named["inputs_embeds"][0, -closer.shape[1] - 1] = torch.tensor(rotation.apply(e_in))
        return arguments, named

    with decoder.register_forward_pre_hook(splice, with_kwargs=True):
        return model(**inputs).logits[0, -1]


def assert_primed_logits_match(path, rotation, images, delimiters, **template_args):
    model, processor = tiny.load(path, rotation, **template_args), transformers.AutoProcessor.from_pretrained(path)
    prompts = PROMPTS[3 : 3 + len(images)]
    requests = tiny.instances(prompts, images=images, max_gen_toks=6)
    expected = [
        reference_logits(model.model, processor, prompt, image, rotation, delimiters, **template_args)
        for prompt, image in zip(prompts, images, strict=True)
    ]
    written = []
    for options in ({"engine": "paged"}, {"engine": "generate", "batch_size": 4}):
        model, seen = tiny.load(model.model, rotation, **options, **template_args), []
        model.model.register_forward_hook(lambda _m, _i, output, seen=seen: seen.extend(output.logits[:, -1]))
        written.append(tiny.tokens(model, requests))
        for logits in expected:
            assert min((row - logits).abs().max() for row in seen) < 2e-3
    assert written[0] == written[1]
    return model, requests, expected


@pytest.mark.parametrize("family", ["gemma-e4b", "gemma-31b"])
def test_gemma_primed_logits_equal_inputs_embeds_with_and_without_images(checkpoint, family):
    images, delimiters = [picture(0), None, picture(1), None], ("<|channel>thought\n", "\n<channel|>")
    model, requests, expected = assert_primed_logits_match(
        checkpoint(family), tiny.random_rotation(), images, delimiters, enable_thinking=True
    )
    assert all("<|think|>" in model.tokenizer.decode(request.context.prompt) for request in model.compose(requests))
    for request, logits in zip(model.compose(requests), expected, strict=True):
        read, _ = PromptReader(model.model, reuses=True).prefill([request.context])
        torch.testing.assert_close(read[0], logits, atol=1e-3, rtol=0)


def test_smolvlm_primed_logits_equal_inputs_embeds(smolvlm):
    assert_primed_logits_match(
        smolvlm, tiny.random_rotation(576), [picture(0), picture(1)], ("<think>\n", "\n</think>")
    )


def test_an_image_is_never_dropped(checkpoint):
    with pytest.raises(R2TError, match="images"):
        tiny.tokens(tiny.load(checkpoint("qwen3")), tiny.instances(["<image>Look."], images=[picture(0)]))


def test_a_hook_that_never_fires_is_an_error(checkpoint):
    model = tiny.load(checkpoint("qwen3")).model
    with pytest.raises(R2TError, match="not injected"), injected(model, 1, torch.zeros(1, 1, tiny.WIDTH)):
        model(inputs_embeds=torch.zeros(1, 3, tiny.WIDTH))


@pytest.mark.parametrize("family", ["qwen3", "gemma-e4b"])
def test_log_likelihoods_equal_stock_hf_around_a_primed_generation(checkpoint, family):
    scored = [Instance("loglikelihood", {}, (prompt, " yes"), 0) for prompt in PROMPTS]
    expected = HFLM(checkpoint(family), device="cpu").loglikelihood(scored)
    model = tiny.load(checkpoint(family), tiny.random_rotation())
    tiny.tokens(model, tiny.instances(PROMPTS[:2]))
    assert model.loglikelihood(scored) == expected
    assert [model.get_model_info()["r2t"][count] for count in ("primed", "unprimed")] == [2, 9]


def test_nf4_smollm_generates_with_a_rotation(hub_model):
    arguments = {"quantize": "nf4", "layout": "open", "dtype": "bfloat16"}
    model = tiny.load(hub_model(tiny.SMOLLM), tiny.random_rotation(576), **arguments)
    settings = model.model.config.quantization_config
    assert (settings.bnb_4bit_quant_type, settings.bnb_4bit_use_double_quant) == ("nf4", True)
    assert settings.bnb_4bit_compute_dtype == torch.bfloat16
    (answer,) = model.generate_until(tiny.instances(["What is the capital of France?"], max_gen_toks=6))
    assert answer.completion.tokens
    assert model.get_model_info()["r2t"]["engine"] == "paged"


def test_a_rotation_fitted_in_float32_serves_the_same_checkpoint_in_other_precisions():
    for arguments in ({"dtype": "bfloat16"}, {"dtype": "float16"}, {"quantize": "nf4"}):
        model = tiny.load(tiny.DEMO_MODEL, tiny.DEMO_ROTATIONS["reasoning"], **arguments)
        assert model.generate_until(tiny.instances(tiny.demo_prompts(1), max_gen_toks=100))[0].startswith("\\boxed{")
