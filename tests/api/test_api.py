"""`fit`, `generate` and `primed`, and rotations from the Hub."""

import copy
import functools
import gc
import json
import pickle
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import tiny
import torch
import transformers
from PIL import Image

import r2t_lmeval
from r2t_lmeval import R2TError, Rotation
from r2t_lmeval.api import MethodOptions
from r2t_lmeval.method.rotation import SOLVERS
from r2t_lmeval.method.spec import MethodSpec

REASONING = tiny.DEMO_ROTATIONS["reasoning"]
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]


def load(path, auto=transformers.AutoModelForCausalLM):
    return auto.from_pretrained(path), transformers.AutoTokenizer.from_pretrained(path)


def test_the_python_call_samples_afresh_and_checks_its_options():
    loaded = tiny.load(tiny.DEMO_MODEL)
    call = functools.partial(r2t_lmeval.generate, loaded.model, loaded.tokenizer, tiny.demo_prompts(1)[0])
    hot = {"rotation": tiny.DEMO_ROTATIONS["reasoning"], "temperature": 9.0, "max_new_tokens": 20, "leave_out": "sums"}
    assert call(**hot).tokens != call(**hot).tokens
    assert call(**hot, seed=1).tokens == call(**hot, seed=1).tokens
    for options, message in [({"leave_out": "sum"}, "'sums'"), ({"rotation": None, "primer": "mean"}, "name a rot")]:
        with pytest.raises(R2TError, match=message):
            call(**hot | options)


def test_a_rotation_is_solved_once_for_calls_in_a_loop(checkpoint, monkeypatch):
    solve = Mock(wraps=SOLVERS["nearest"])
    monkeypatch.setitem(SOLVERS, "nearest", solve)
    model, tokenizer = load(checkpoint("qwen3"))
    rotation = Rotation.fit(*np.random.default_rng(0).standard_normal((2, 5, model.config.hidden_size)))
    for prompt in ("Why?", "How?"):
        r2t_lmeval.generate(model, tokenizer, prompt, rotation, max_new_tokens=1)
    assert solve.call_count == 1


def test_fit_gives_the_commands_rotation_and_leaves_the_caller_as_it_was():
    model, tokenizer = load(tiny.DEMO_MODEL)
    model.train()
    states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    rotation = r2t_lmeval.fit(model, tokenizer, tiny.DEMO_PROBLEMS.values(), mode="base", max_new_tokens=128)
    committed = Rotation.load(tiny.DEMO_ROTATIONS["base"])
    assert rotation.provenance.origins == committed.provenance.origins
    np.testing.assert_allclose(rotation.inputs, committed.inputs, atol=1e-3)
    np.testing.assert_allclose(rotation.thinking, committed.thinking, atol=1e-3)
    assert states == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    assert all(module.training for module in model.modules())


def test_fit_takes_dicts_and_keeps_the_right_ones(caplog):
    rows = [json.loads(line) for line in Path(tiny.DEMO_PROBLEMS["sums"]).read_text().splitlines()[:4]]
    rows[0]["answer"] += 1
    (source,) = r2t_lmeval.fit(*load(tiny.DEMO_MODEL), rows).provenance.sources
    assert (source.tried, source.kept) == (4, 3)
    assert "pretrained" not in caplog.text
    with pytest.raises(R2TError, match="list of dicts"):
        r2t_lmeval.fit(*load(tiny.DEMO_MODEL), [("Why?", 7)])


def test_messages_and_samples_give_what_lm_eval_gives(checkpoint):
    from lm_eval.api.instance import Instance

    rotation, ours = tiny.random_rotation(), tiny.load(checkpoint("qwen3"), tiny.random_rotation())
    arguments = ours.apply_chat_template(MESSAGES), {"max_gen_toks": 9, "temperature": 1.0}
    torch.manual_seed(5)
    expected = tiny.tokens(ours, [Instance("generate_until", {}, arguments, 0, ("t", 0, 3))] * 3)
    call = functools.partial(r2t_lmeval.generate, ours.model, ours.tokenizer, max_new_tokens=9, temperature=1.0, seed=5)
    assert [each.tokens for each in call(MESSAGES, rotation, samples=3)] == expected
    assert call(MESSAGES, rotation).tokens == expected[0]
    assert [each.tokens for each in call(["Hi", MESSAGES], rotation, samples=2)][2:] == expected[:2]


def test_an_image_is_taken_in_a_message_or_beside_it(checkpoint):
    path, rotation, image = checkpoint("gemma-e4b"), tiny.random_rotation(), Image.new("RGB", (40, 30), "red")
    ours = tiny.load(path, rotation)
    (expected,) = tiny.tokens(ours, tiny.instances(["Look."], images=[image], max_gen_toks=4))
    parts = [{"type": "image", "image": image}, {"type": "text", "text": "Look."}]
    in_message = r2t_lmeval.generate(
        ours.model, ours.tokenizer, [{"role": "user", "content": parts}], rotation, max_new_tokens=4
    )
    with r2t_lmeval.primed(ours.model, ours.load_processor(), "Look.", rotation, images=[image]) as inputs:
        beside = ours.model.generate(**inputs, max_new_tokens=4)[0, inputs["input_ids"].shape[1] :]
    assert in_message.tokens == beside.tolist() == expected


def test_primed_feeds_transformers_own_loop_and_cleans_up(checkpoint):
    (model, tokenizer), rotation = load(checkpoint("qwen3")), tiny.random_rotation()
    expected = r2t_lmeval.generate(model, tokenizer, MESSAGES, rotation, max_new_tokens=9).tokens
    streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=60)
    with r2t_lmeval.primed(model, tokenizer, MESSAGES, rotation) as inputs:
        threading.Thread(target=model.generate, kwargs=inputs | {"max_new_tokens": 9, "streamer": streamer}).start()
        assert "".join(streamer) == tokenizer.decode(expected)
    unprimed = model.generate(**inputs, max_new_tokens=9)[0, inputs["input_ids"].shape[1] :]
    assert unprimed.tolist() != expected


def test_using_primeds_inputs_only_after_its_block_is_an_error(checkpoint):
    with (
        pytest.raises(R2TError, match="not injected"),
        r2t_lmeval.primed(*load(checkpoint("qwen3")), "Hi", tiny.random_rotation()),
    ):
        pass


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([{"role": "user"}], {}, "`role` and a `content`"),
        ([*MESSAGES, {"role": "assistant", "content": "So"}], {}, "nothing to answer"),
        ([{"role": "user", "content": [{"type": "audio"}]}], {}, "Only `text` and `image`"),
        ("Hi", {"images": [Image.new("RGB", (4, 4))]}, "cannot be given images"),
        ("Hi", {"images": ["cat.png"]}, "PIL"),
        ("Hi", {"samples": 2}, "copies of one answer"),
        ("Hi", {"temprature": 1}, "Did you mean 'temperature'"),
    ],
)
def test_bad_input_names_its_cure(checkpoint, prompts, options, message):
    with pytest.raises(R2TError, match=message):
        r2t_lmeval.generate(*load(checkpoint("qwen3")), prompts, None, **options)


def test_the_typed_options_are_the_specs_fields():
    assert {"rotation", *MethodOptions.__annotations__} == set(MethodSpec.model_fields)


def test_a_rotation_is_loaded_from_the_hub(monkeypatch):
    asked = []

    def download(repo, file, revision):
        asked.append((repo, file, revision))
        if repo != "owner/repo":
            raise OSError("404")
        return REASONING

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert Rotation.load("hf://owner/repo/a/b.safetensors").digest == Rotation.load(REASONING).digest
    assert tiny.load(tiny.DEMO_MODEL, "hf://owner/repo@v1/b.safetensors").method.rotation
    assert asked == [("owner/repo", "a/b.safetensors", None), ("owner/repo", "b.safetensors", "v1")]
    for name, message in [
        ("hf://owner/other/b", "from the Hugging Face Hub"),
        ("hf://owner/repo", "OWNER/REPO/FILE"),
    ]:
        with pytest.raises(R2TError, match=message):
            Rotation.load(name)


def test_a_prompts_primer_does_not_depend_on_its_company(monkeypatch):
    model, tokenizer = load(tiny.DEMO_MODEL)
    problems = [prompt.partition("\n")[0] for prompt in tiny.demo_prompts(12)]
    fitted_on, apply = [], Rotation.apply
    monkeypatch.setattr(Rotation, "apply", lambda fit, e_in: fitted_on.append(len(fit.inputs)) or apply(fit, e_in))
    for prompts in ([[each] for each in problems], [problems]):
        for group in prompts:
            r2t_lmeval.generate(model, tokenizer, group, REASONING, max_new_tokens=1)
    assert fitted_on[:12] == fitted_on[12:]
    assert min(fitted_on) == len(Rotation.load(REASONING).inputs) - 1


def test_a_prompts_sample_does_not_depend_on_another_with_its_text_and_another_image(checkpoint):
    loaded = tiny.load(checkpoint("gemma-e4b"))
    parts = [[{"type": "image", "image": Image.new("RGB", (40, 30), colour)}] for colour in ("red", "blue")]
    red, blue = ([{"role": "user", "content": [*each, {"type": "text", "text": "Look."}]}] for each in parts)
    call = functools.partial(r2t_lmeval.generate, loaded.model, loaded.tokenizer, max_new_tokens=6, temperature=2.0)
    together = [each.tokens for each in call([red, blue, blue], None, seed=1)]
    assert together[1:] == [each.tokens for each in call(blue, None, seed=1, samples=2)]


def test_calls_from_four_threads_give_what_they_give_alone():
    model, tokenizer = load(tiny.DEMO_MODEL)

    def call(prompt):
        return r2t_lmeval.generate(
            model, tokenizer, prompt, REASONING, max_new_tokens=30, temperature=2.0, seed=1
        ).tokens

    prompts = tiny.demo_prompts(12)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(call, prompts)) == list(map(call, prompts))


def test_the_engine_is_kept_until_the_model_changes_and_goes_with_it(monkeypatch):
    from r2t_lmeval.engines.paged.engine import PagedEngine

    made, create = [], PagedEngine.__init__
    monkeypatch.setattr(PagedEngine, "__init__", lambda *args, **named: made.append(1) or create(*args, **named))
    model, tokenizer = load(tiny.DEMO_MODEL)
    model.bfloat16()

    def call(model):
        return r2t_lmeval.generate(model, tokenizer, tiny.demo_prompts(1)[0], None, max_new_tokens=80).tokens

    before = call(model)
    assert (call(model), call(model), len(made)) == (before, before, 1)
    model.get_decoder().layers[0].mlp.down_proj.weight.data.neg_()
    assert call(model) == call(copy.deepcopy(model)) != before
    assert b"r2t_lmeval.api" not in pickle.dumps(vars(model)["_r2t_lmeval"])
    remembered = weakref.ref(model)
    del model
    gc.collect()
    assert remembered() is None


def test_fit_leaves_the_callers_tokenizer_as_it_was():
    model, tokenizer = load(tiny.DEMO_MODEL)
    tokenizer.pad_token = None
    r2t_lmeval.fit(model, tokenizer, tiny.DEMO_PROBLEMS["sums"], problems_per_task=3, max_new_tokens=100)
    assert tokenizer.pad_token is None


@pytest.mark.parametrize("mode", ["base", "reasoning"])
def test_a_rotations_rows_lead_to_their_problems_and_embeddings(mode):
    model, tokenizer = load(tiny.DEMO_MODEL)
    rotation, prompts = Rotation.load(tiny.DEMO_ROTATIONS[mode]), tiny.demo_prompts(40, "digits")
    indices = r2t_lmeval.match_rows(rotation, [prompt.partition("\n")[0] for prompt in prompts])
    rows = [row for row, index in enumerate(indices) if index is not None]
    assert rows in rotation.benchmarks.values()
    e_in = r2t_lmeval.embed(model, tokenizer, [prompts[indices[row]] for row in rows], enable_thinking=mode != "base")
    np.testing.assert_allclose(e_in, rotation.inputs[rows], atol=1e-4)
    assert r2t_lmeval.embed(model, tokenizer, prompts[0]).shape == (1, rotation.width)
    with pytest.raises(R2TError, match="name no problems"):
        r2t_lmeval.match_rows(tiny.random_rotation(), prompts)
