"""A trace is never graded as an answer, whatever the task or the model's family, and has room to end."""

import copy
from contextlib import nullcontext
from unittest import mock

import pytest
import tiny
import transformers

from r2t_lmeval import R2TError
from r2t_lmeval.engines.delimiters import HARMONY_CHANNELS, KIMI_TAGS, MISTRAL_TAGS, SEED_TAGS, Delimiters
from r2t_lmeval.harness.answers import check_traces_stay_visible, final_answer
from r2t_lmeval.harness.model import load_tokenizer

pytestmark = pytest.mark.usefixtures("quick_harness")
PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
HARMONY_TOKENS = ["<|channel|>", "<|message|>", "<|start|>", "<|end|>"]


def model_with(checkpoint, template, special_tokens=(), stock=False, **arguments):
    from lm_eval.models.huggingface import HFLM

    tokenizer = tiny.make_tokenizer(template)
    tokenizer.add_special_tokens({"extra_special_tokens": list(special_tokens)})
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint("qwen3"))
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    return (HFLM if stock else tiny.load)(model, tokenizer=tokenizer, **arguments)


def run_scripted(model, text, tmp_path, **generation):
    (tmp_path / "seven.csv").write_text("problem,answer\nSeven?,7\n")
    with tiny.scripted(lambda *_: text):
        options = {
            "metadata": {"problems": str(tmp_path / "seven.csv")},
            "gen_kwargs": {"max_gen_toks": 300} | generation,
        }
        results = tiny.evaluate(model, **options)
    return results["config"]["r2t"], results["samples"]["r2t_custom"][0]


def run_stock_task(stock_tasks, task="local_short", arguments=None, **options):
    results = tiny.evaluate(tiny.load(tiny.DEMO_MODEL, **arguments or {}), [task], include_path=stock_tasks, **options)
    return results["results"][task]["exact_match,box"], results["config"]["r2t"], results["samples"][task]


def test_a_stock_tasks_budget_bounds_the_answer_and_the_trace_gets_its_own(stock_tasks):
    score, record, samples = run_stock_task(stock_tasks)
    (generation,) = samples[0]["generations"]
    assert (score, generation["finish_reason"], generation["unclosed"]) == (1, "stop", False)
    assert generation["trace"].endswith("16")
    assert (record["sampling"]["local_short"]["max_gen_toks"], record["sampling"]["local_short"]["max_trace_toks"]) == (
        12,
        32768,
    )
    assert record["tasks"]["local_short"]["tokens"] > 12
    assert [record["tasks"]["local_short"][name] for name in ("truncated", "traced")] == [0, 1]
    assert record["budget_shrunk"] == 0


def test_base_mode_gets_no_more_than_the_tasks_budget(stock_tasks):
    _, record, _ = run_stock_task(stock_tasks, arguments={"enable_thinking": False})
    assert "max_trace_toks" not in record["sampling"]["local_short"]


@pytest.mark.parametrize("name", ["max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens"])
def test_a_typed_budget_bounds_both_under_any_name(stock_tasks, name):
    score, record, samples = run_stock_task(stock_tasks, gen_kwargs={name: 15}, limit=2)
    assert (score, record["tasks"]["local_short"]["tokens"], record["tasks"]["local_short"]["truncated"]) == (0, 15, 1)
    assert (samples[0]["resps"], samples[0]["generations"][0]["unclosed"]) == ([[""]], True)


def test_two_typed_budgets_are_refused(stock_tasks):
    with pytest.raises(R2TError, match="different budgets"):
        run_stock_task(stock_tasks, gen_kwargs={"max_tokens": 15, "max_new_tokens": 20})


@pytest.mark.parametrize("text", ["<think>" + "a" * 50 + "</think>" + "b" * 50, "b" * 50])
def test_the_answer_is_cut_at_its_own_budget_with_or_without_a_trace(checkpoint, stock_tasks, text):
    with tiny.scripted(lambda *_: text):
        results = tiny.evaluate(tiny.load(checkpoint("qwen3")), ["local_short"], include_path=stock_tasks, limit=1)
    (sample,) = results["samples"]["local_short"]
    assert (sample["resps"], sample["generations"][0]["finish_reason"]) == ([["b" * 12]], "length")


UNLISTED = [Delimiters("<thought>", "</thought>"), Delimiters("<|begin_of_thought|>", "<|end_of_thought|>")]


@pytest.mark.parametrize("family", [MISTRAL_TAGS, SEED_TAGS, KIMI_TAGS, HARMONY_CHANNELS, *UNLISTED], ids=str)
def test_a_trace_that_the_template_gave_no_sign_of_is_no_answer_and_no_base_run(checkpoint, tmp_path, family):
    model = model_with(checkpoint, PLAIN, ["[THINK]", "[/THINK]", *HARMONY_TOKENS])
    doubt = f"{family.opener}Maybe \\boxed{{7}}.\n\nNo, wait"
    record, sample = run_scripted(model, doubt + " more" * 99, tmp_path, max_gen_toks=80, until=["\n\n"])
    assert (sample["acc"], record["mode"], record["mode_asked"]) == (0, "reasoning", "base")
    _, sample = run_scripted(model, f"{doubt}{family.closer}It is \\boxed{{8}}", tmp_path, until=["\n\n"])
    assert sample["resps"] == [["It is \\boxed{8}"]]
    assert sample["generations"][0]["trace"] == "Maybe \\boxed{7}.\n\nNo, wait"
    assert (final_answer(doubt), final_answer(f"{doubt}{family.closer} 8")) == ("", "8")


@pytest.mark.parametrize("text", ["[1] \\boxed{7}", "<b>Thinking</b> gives \\boxed{7}", "[Reasoning] So \\boxed{7}"])
def test_an_answer_that_only_begins_like_a_trace_is_graded(checkpoint, tmp_path, text):
    record, sample = run_scripted(model_with(checkpoint, PLAIN), text, tmp_path)
    assert (sample["acc"], record["mode"]) == (1, "base")


@pytest.mark.parametrize(
    ("name", "opener", "has_base_mode"),
    [
        ("ministral-3-reasoning.abridged", "[THINK]", False),
        ("gpt-oss", "<|channel|>analysis<|message|>", False),
        ("nemotron-super-49b.abridged", "<think>\n", False),
        ("glm-4.7.abridged", "<think>\n", True),
    ],
)
def test_other_families_templates(shared, checkpoint, name, opener, has_base_mode):
    template = (shared / "other_families" / f"{name}.jinja").read_text()
    assert model_with(checkpoint, template).builder.thinking
    model = model_with(checkpoint, template, rotation=tiny.random_rotation(), enable_thinking=False)
    assert model.builder.thinking != has_base_mode
    (request,) = model.compose(tiny.instances(["QUESTION"]))
    ending = model.tokenizer.decode(request.context.tokens).partition("QUESTION")[2]
    closer = model.builder.delimiters.closer
    assert ending.endswith(f"{opener}<pad>{closer}")
    assert ending.count(closer.strip()) == 1


def test_the_baseline_keeps_a_lone_closer_that_its_template_wrote(checkpoint):
    template = PLAIN + "{{ '<think>' if enable_thinking is not false else '</think>' }}"
    model = model_with(checkpoint, template, enable_thinking=False)
    (request,) = model.compose(tiny.instances(["Q"]))
    assert model.tokenizer.decode(request.context.tokens) == "user: Q\nassistant:</think>"
    assert model.tokenizer.decode(request.context.prompt) == "user: Q\nassistant:"


@pytest.mark.parametrize(
    ("template", "special_tokens", "arguments", "cure"),
    [
        (PLAIN + "<think>\n", [], {"think_end_token": "</think>"}, "drop think_end_token"),
        ("Think in [THINK] and [/THINK]." + PLAIN, ["[THINK]", "[/THINK]"], {}, "rotation=none"),
    ],
)
def test_a_stock_model_that_would_hide_cut_off_traces_is_refused(checkpoint, template, special_tokens, arguments, cure):
    model = model_with(checkpoint, template, special_tokens, stock=True, **arguments)
    model._model_generate = None
    with pytest.raises(R2TError, match=cure):
        tiny.evaluate(model, apply_chat_template=True, limit=1)


@pytest.mark.parametrize(
    ("template", "is_refused"), [("Think in [THINK] and [/THINK]." + PLAIN, True), (None, True), (PLAIN, False)]
)
def test_a_stock_model_is_checked_although_mistral_common_hides_its_template(checkpoint, template, is_refused):
    model = model_with(checkpoint, None, ["[THINK]", "[/THINK]"], stock=True)
    with_template = copy.deepcopy(model.tokenizer)
    with_template.chat_template = template
    model.tokenizer.__class__ = type("MistralCommonBackend", (type(model.tokenizer),), {})
    model.apply_chat_template = lambda messages: messages[0]["content"]

    def as_with_mistral_common(name, mistral_format=None):
        return with_template if mistral_format is False else model.tokenizer

    outcome = pytest.raises(R2TError, match=r"drops \[/THINK\]") if is_refused else nullcontext()
    with mock.patch.object(transformers.AutoTokenizer, "from_pretrained", as_with_mistral_common), outcome:
        check_traces_stay_visible(model, apply_chat_template=True)


def test_without_think_end_token_a_stock_models_cut_off_trace_scores_zero(checkpoint):
    model = model_with(checkpoint, PLAIN + "<think>\n", stock=True)
    model.generate_until = lambda requests: [
        f"Maybe \\boxed{{{each.doc['answer']}}}" + f"</think>\\boxed{{{each.doc['answer']}}}" * each.doc_id
        for each in requests
    ]
    samples = tiny.evaluate(model, apply_chat_template=True, limit=2)["samples"]["r2t_custom"]
    assert [sample["acc"] for sample in samples] == [0, 1]


@pytest.mark.parametrize("template", [PLAIN, None])
def test_a_tokenizer_of_mistral_commons_is_loaded_again_with_its_template(checkpoint, template):
    load = transformers.AutoTokenizer.from_pretrained

    def as_with_mistral_common(name, mistral_format=None, **options):
        tokenizer = load(name, **options)
        tokenizer.chat_template = template if mistral_format is False else None
        if mistral_format is not False:
            tokenizer.__class__ = type("MistralCommonBackend", (type(tokenizer),), {})
        return tokenizer

    with mock.patch.object(transformers.AutoTokenizer, "from_pretrained", as_with_mistral_common):
        if template is None:
            with pytest.raises(R2TError, match="tokenizer=NAME"):
                load_tokenizer(checkpoint("qwen3"))
            return
        model = tiny.load(checkpoint("qwen3"))
    (request,) = model.compose(tiny.instances(["Q"]))
    assert model.tokenizer.decode(request.context.tokens) == "user: Q\nassistant:"
