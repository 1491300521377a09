"""Chat templates, modes and stop rules."""

from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from r2t_lmeval import R2TError
from r2t_lmeval.engines.delimiters import GEMMA_CHANNEL, THINK_TAGS
from r2t_lmeval.engines.protocol import Context, Request, StopRules
from r2t_lmeval.engines.sequence import SequenceState, Vocabulary
from r2t_lmeval.engines.settings import Sampling, resolve_settings
from r2t_lmeval.harness.answers import final_answer
from r2t_lmeval.method.leave_out import Question
from r2t_lmeval.method.primer import Method
from r2t_lmeval.method.prompt import Chat, Prompt, RequestBuilder

THINKS_BY_DEFAULT = {
    "DeepSeek-R1-Distill-Qwen/chat_template.jinja",
    "Phi-4-reasoning-plus/chat_template.jinja",
    "Qwen3-4B-Thinking-2507/chat_template.jinja",
    "Qwen3-hybrid/chat_template.jinja",
    "Qwen3.5/chat_template.jinja",
    "SmolLM3-3B/chat_template.jinja",
}
SETTINGS = resolve_settings({"max_gen_toks": 32768}, transformers.GenerationConfig(), 1)
TOKENIZERS = {"whole": tiny.make_tokenizer(), "pieces": tiny.make_tokenizer(think_tokens=False)}


def builder_for(tokenizer, context_length, rotation, **options):
    model = SimpleNamespace(name="m", width=tiny.WIDTH)
    return RequestBuilder(Method.load(rotation, **options), model, Chat(tokenizer), context_length)


def compose(builder, question="Q"):
    text = builder.chat.render([{"role": "user", "content": question}], thinking=builder.thinking)
    prompt = Prompt(text, Question.of("b", question), SETTINGS)
    return text, builder.requests(prompt, builder.bare_context(prompt), np.ones(tiny.WIDTH), seed=0)[0]


def test_every_real_template_gives_exactly_one_opener(shared):
    paths = sorted((shared / "models").glob("*/*.jinja"))
    assert len(paths) == 13
    for path in paths:
        gemma = "gemma" in path.parent.name
        chat = Chat(tiny.make_tokenizer(path.read_text(), gemma=gemma))
        opener, closer = ("<|channel>thought\n", "\n<channel|>") if gemma else ("<think>\n", "\n</think>")
        assert builder_for(chat.tokenizer, 4096, None).thinking == (
            f"{path.parent.name}/{path.name}" in THINKS_BY_DEFAULT
        )
        always = path.parent.name in ("DeepSeek-R1-Distill-Qwen", "Phi-4-reasoning-plus", "Qwen3-4B-Thinking-2507")
        assert builder_for(chat.tokenizer, 4096, None, enable_thinking=False).thinking == always
        for thinking in (True, False):
            question = f"Is {opener} or {closer} text? QUESTION"
            text, primed = compose(
                builder_for(chat.tokenizer, 4096, tiny.random_rotation(), enable_thinking=thinking), question
            )
            before, _, after = chat.tokenizer.decode(primed.context.tokens).partition("QUESTION")
            assert after.endswith(f"{opener}<pad>{closer}"), path
            assert (after.count(opener.strip()), after.count(closer.strip())) == (1, 1), path
            assert text.startswith(before)
            _, plain = compose(builder_for(chat.tokenizer, 4096, None, enable_thinking=thinking), question)
            assert chat.tokenizer.decode(plain.context.tokens) == text
            assert plain.context.prompt == primed.context.prompt


def test_the_budget_shrinks_and_the_prompt_is_never_cut():
    chat = Chat(TOKENIZERS["whole"])
    _, request = compose(builder_for(chat.tokenizer, 100, tiny.random_rotation()))
    assert len(request.context) + request.rules.budget == 100
    with pytest.raises(R2TError, match="never cut"):
        compose(builder_for(chat.tokenizer, 100, None), "long " * 30)


def test_typed_delimiters_decode_their_newlines():
    builder = builder_for(TOKENIZERS["whole"], 100, None, think_open="[T]\\n", think_close="\\n[/T]")
    assert (builder.delimiters.opener, builder.delimiters.closer) == ("[T]\n", "\n[/T]")


def test_the_request_beats_the_checkpoint_and_nothing_is_hidden():
    checkpoint = transformers.GenerationConfig(do_sample=True, top_p=0.8, temperature=0.7, max_new_tokens=5)
    assert resolve_settings({"max_gen_toks": 99}, checkpoint, 1).sampling.greedy
    resolved = resolve_settings({"max_gen_toks": 99, "temperature": 0.5}, checkpoint, 1)
    assert (resolved.budget, resolved.sampling, resolved.extras) == (99, Sampling(0.5, top_k=0, top_p=0.8), {})
    for arguments, fault in [({"temprature": 1}, "'temperature'"), ({"top_p": 2}, "top_p"), ({"top_k": "x"}, "top_k")]:
        with pytest.raises(R2TError, match=fault):
            resolve_settings(arguments, checkpoint, 1)


def write(tokenizer, text, *, thinking=True, block="none", stops=(), budget=None, delimiters=THINK_TAGS):
    """Feed `text` as a model's output. Each token's hidden state is its index."""
    ids = tokenizer.encode(text.replace("$", tokenizer.eos_token))
    rules = StopRules(budget or len(ids), (tokenizer.eos_token_id,), tuple(stops), delimiters, thinking, block)
    transcript = SequenceState(Request(Context((1,)), rules, Sampling(), pool=True), Vocabulary(tokenizer))
    assert any(transcript.append(token, np.array([index - 1.0])) for index, token in enumerate(ids))
    return transcript.completion()


@pytest.mark.parametrize("tokenizer", TOKENIZERS)
@pytest.mark.parametrize(
    ("text", "options", "answer", "finish", "unclosed"),
    [
        ("<think>\na\n</think>\n\nb$", {}, "b", "stop", False),
        ("a</think>b</think> c$", {}, "c", "stop", False),
        ("<think>still going", {}, "", "length", True),
        ("thinks on after the primer", {"block": "closed"}, "", "length", True),
        ("\n\ndirect$", {"block": "closed"}, "direct", "stop", False),
        ("never closed$", {"block": "open"}, "never closed", "stop", True),
        ("base, never closed$", {"block": "open", "thinking": False}, "base, never closed", "stop", False),
        ("s.strip('<think>')$", {"thinking": False}, "s.strip('<think>')", "stop", False),
        ("<think>base thinks$", {"thinking": False}, "<think>base thinks", "stop", True),
        ("\n\n    return 1$", {"thinking": False, "block": "closed"}, "    return 1", "stop", False),
        ("a</think>cut sho", {}, "cut sho", "length", False),
        (" base, cut sho", {"thinking": False}, " base, cut sho", "length", False),
        ("a\n\nb</think>\n\nc\n\nd$", {"stops": ["\n\n"]}, "c", "stop", False),
        ("\n\nc\n\nd", {"stops": ["\n\n"], "thinking": False, "block": "closed"}, "c", "stop", False),
        ("c\n\nd$", {"stops": ["\n\n"], "block": "closed"}, "c", "stop", False),
        ("café。more", {"stops": ["。"], "thinking": False}, "café", "stop", False),
    ],
)
def test_stop_rules(tokenizer, text, options, answer, finish, unclosed):
    completion = write(TOKENIZERS[tokenizer], text, **options)
    assert (completion.answer, completion.finish_reason, completion.unclosed) == (answer, finish, unclosed)


def test_special_delimiters_are_found_although_decoding_drops_them():
    completion = write(tiny.make_tokenizer(gemma=True), "<|channel>thought\nab\n<channel|>c$", delimiters=GEMMA_CHANNEL)
    assert (completion.trace, completion.answer) == ("ab", "c")
    assert completion.thinking_embedding == [9.5]  # After the marker, "thought" and its newline.


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.text("ab \n</>", max_size=30), st.sampled_from(list(TOKENIZERS)), st.booleans())
def test_e_th_covers_the_trace_less_its_blank_ends(trace, name, opener_in_prompt):
    tokenizer, opener = TOKENIZERS[name], "" if opener_in_prompt else "<think>"
    completion = write(tokenizer, f"{opener}{trace}</think> x </think>$", block="open" if opener_in_prompt else "none")
    first = len(tokenizer.encode(opener)) + len(trace) - len(trace.lstrip())
    expected = [np.mean(range(first, first + len(trace.strip())))] if trace.strip() else None
    assert completion.thinking_embedding == expected


@pytest.mark.parametrize(
    ("response", "prompt", "answer"),
    [
        ("<think>\\boxed{1}</think>\n\\boxed{2}", "", "\\boxed{2}"),
        ("<think>\\boxed{1}", "", ""),
        ("\\boxed{1}", "assistant\n<think>\n", ""),
        ("\\boxed{1}", "What is <think>? assistant\n", "\\boxed{1}"),
        ("Remove <think> tags.", "", "Remove <think> tags."),
        ("<|channel>thought\n1<channel|>2", "", "2"),
    ],
)
def test_tasks_strip_other_models_traces(response, prompt, answer):
    assert final_answer(response, prompt) == answer


def test_a_gemma_trace_without_its_delimiters_is_never_graded():
    assert final_answer("thought\nmaybe \\boxed{7}", think_end_token=101) == ""
    with pytest.raises(R2TError, match="rotation=none"):
        final_answer("thought\nmaybe \\boxed{7}", think_end_token="<channel|>")


@pytest.mark.parametrize("family", ["joined", "pieces", "whole", "special"])
def test_a_wait_replaces_the_closer_and_nothing_before_it(family):
    tokenizer = tiny.make_tokenizer(think_tokens=family == "whole")
    if family == "joined":
        tokenizer.add_tokens([")</", ">\n"])  # As in the vocabularies that spell the closer out.
    if family == "special":
        tokenizer.add_tokens(["</think>"], special_tokens=True)
    builder = builder_for(tokenizer, 4096, None, waits=1)
    _, request = compose(builder)
    state = SequenceState(request, Vocabulary(tokenizer))
    state.extend(tokenizer.encode("<think>\nf(2)</think>\n4"))
    assert tokenizer.decode(builder.resumed(request, state.completion(), 1).written) == "<think>\nf(2)Wait"
