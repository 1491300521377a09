"""hf-r2t and the tasks, through lm-eval's command and its Python entry point."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
from scipy.stats import sem

from r2t_lmeval import R2TError, Rotation

pytestmark = pytest.mark.usefixtures("quick_harness")
REASONING, BASE = tiny.DEMO_ROTATIONS["reasoning"], tiny.DEMO_ROTATIONS["base"]
SHORT = {"max_gen_toks": 100}


def demo(rotation="none", model="hf-r2t", arguments=None, **options):
    model_args = {"pretrained": tiny.DEMO_MODEL, **({"rotation": rotation} if model == "hf-r2t" else {})}
    options = {"limit": 6, "gen_kwargs": SHORT, "device": "cpu", **options}
    return tiny.evaluate(model, model_args=model_args | (arguments or {}), **options)


def answers(results, task="r2t_custom"):
    return [sample["resps"] for sample in results["samples"][task]]


def test_the_stock_command_runs_real_aime_with_both_models(shared, hub_model, tmp_path):
    tiny.random_rotation(576).save(tmp_path / "r.safetensors")
    pretrained = f"pretrained={hub_model(tiny.SMOLLM)},dtype=float32"
    common = ["--tasks", "r2t_aime25", "--apply_chat_template", "--limit", 2, "--gen_kwargs", "max_gen_toks=8"]
    for model, arguments in [("hf-r2t", f"{pretrained},rotation={tmp_path / 'r.safetensors'}"), ("hf", pretrained)]:
        output = ["--log_samples", "--output_path", tmp_path / model, "--device", "cpu"]
        tiny.run(
            "lm_eval", "--model", model, "--model_args", arguments, *common, *output, env={"R2T_DATA": shared / "data"}
        )
    (ours, samples), (stock, _) = tiny.read_output(tmp_path / "hf-r2t"), tiny.read_output(tmp_path / "hf")
    assert ours["config"]["r2t"]["primed"] == 2
    assert ours["config"]["r2t"]["rotation_digest"] == Rotation.load(tmp_path / "r.safetensors").digest
    assert [sample["target"] for sample in samples] == ["70", "588"]
    assert "acc,none" in stock["results"]["r2t_aime25"]
    compared = json.loads(tiny.run("r2t", "compare", tmp_path / "hf", tmp_path / "hf-r2t", "--json").stdout)
    assert compared["tasks"]["r2t_aime25"]["n"] == 2
    assert compared["tasks"]["r2t_aime25"]["confounds"] == []


@pytest.mark.slow
def test_a_leaderboard_style_run(stock_tasks, tmp_path):
    options = {"num_fewshot": 2, "system_instruction": "Be brief.", "apply_chat_template": True}
    tiny.run(
        "lm_eval", "--model", "hf-r2t", "--model_args", f"pretrained={tiny.DEMO_MODEL},rotation={BASE},max_length=256",
        "--tasks", "local_gen,local_choice,local_rolling", "--include_path", stock_tasks, "--num_fewshot", 2,
        "--system_instruction", "Be brief.", "--apply_chat_template", "--batch_size", "auto", "--device", "cpu",
        "--log_samples", "--output_path", tmp_path / "out",
    )  # fmt: skip
    results, generated = tiny.read_output(tmp_path / "out", "local_gen")
    assert [results["config"]["r2t"][key] for key in ("primed", "unprimed", "engine")] == [7, 21, "paged"]
    prompt = generated[0]["arguments"]["gen_args_0"]["arg_0"]
    assert (prompt.count("Compute"), prompt.count("Be brief."), prompt.count("/no_think")) == (3, 1, 1)
    tasks = ["local_choice", "local_rolling"]
    stock = demo(
        model="hf",
        arguments={"max_length": 256, "enable_thinking": False},
        tasks=tasks,
        include_path=stock_tasks,
        limit=None,
        **options,
    )
    scored = tiny.read_output(tmp_path / "out", "local_choice")[1]
    ours, theirs = (
        [float(resp[0][0]) for s in run for resp in s["resps"]] for run in (scored, stock["samples"][tasks[0]])
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-3)
    perplexities = [run["results"]["local_rolling"]["bits_per_byte,none"] for run in (results, stock)]
    assert perplexities[0] == pytest.approx(perplexities[1], rel=1e-4)


def test_avg_at_k_scores_every_sample_with_the_error_over_problems():
    results = demo(arguments={"enable_thinking": False}, metadata={"repeats": 5}, limit=12)
    samples, scores = results["samples"]["r2t_custom"], results["results"]["r2t_custom"]
    means = [np.mean([text == f"\\boxed{{{s['target']}}}" for text in s["resps"][0]]) for s in samples]
    assert {len(sample["resps"][0]) for sample in samples} == {5}
    assert any(0 < mean < 1 for mean in means)
    assert (scores["acc,none"], scores["acc_stderr,none"]) == pytest.approx((np.mean(means), sem(means)))
    assert scores["tokens,none"] == pytest.approx(np.mean([g["tokens"] for s in samples for g in s["generations"]]))
    assert samples[0]["metrics"] == ["acc", "tokens", "truncated", "pass@5", "maj@5"]


def test_traces_are_logged_and_unfinished_ones_score_zero():
    finished, cut = demo(), demo(gen_kwargs={"max_new_tokens": 10})
    (sample, *_), scores = finished["samples"]["r2t_custom"], cut["results"]["r2t_custom"]
    assert sample["resps"] == [[f"\\boxed{{{sample['target']}}}"]]
    assert sample["generations"][0]["trace"].endswith(f"\n{sample['target']}")
    assert (scores["acc,none"], scores["truncated,none"], scores["tokens,none"]) == (0, 1, 10)
    stock = [demo(model="hf", apply_chat_template=True, gen_kwargs={"max_gen_toks": size}) for size in (100, 10)]
    assert [run["results"]["r2t_custom"]["acc,none"] for run in stock] == [1, 0]


def test_the_template_is_applied_when_the_flag_is_forgotten():
    forgotten, given = demo(REASONING), demo(REASONING, apply_chat_template=True)
    assert forgotten["config"]["r2t"]["chat_template_applied"]
    for key in ("arguments", "resps", "generations"):
        assert forgotten["samples"]["r2t_custom"][0][key] == given["samples"]["r2t_custom"][0][key]


def test_a_benchmarks_own_rows_do_not_reach_its_primer(tmp_path):
    """Wrecking them changes nothing for it, even renamed or edited, and everything for another benchmark."""
    rotation = Rotation.load(BASE)
    own = next(source.benchmark for source in rotation.provenance.sources if source.label == "sums")
    wrecked = rotation.thinking.copy()
    wrecked[rotation.benchmarks[own]] += 1e3
    Rotation.fit(rotation.inputs, wrecked, provenance=rotation.provenance).save(tmp_path / "wrecked")
    shutil.copy(tiny.DEMO_PROBLEMS["sums"], tmp_path / "renamed.jsonl")
    added = Path(tiny.DEMO_PROBLEMS["sums"]).read_text() + '{"problem": "Compute 1+1", "answer": 2}\n'
    (tmp_path / "edited.jsonl").write_text(added)
    for problems, unchanged in [
        (tmp_path / "renamed.jsonl", True),
        (tmp_path / "edited.jsonl", True),
        (tiny.DEMO_PROBLEMS["digits"], False),
    ]:
        runs = [
            demo(str(file), metadata={"problems": str(problems)}, limit=30) for file in (BASE, tmp_path / "wrecked")
        ]
        assert (answers(runs[0]) == answers(runs[1])) == unchanged


@pytest.mark.slow
def test_runs_that_share_a_cache_never_get_each_others_answers(tmp_path, checkpoint):
    greedy = {"gen_kwargs": SHORT | {"do_sample": False}, "apply_chat_template": True, "limit": 20}
    runs = [
        {"model": "hf", "arguments": {"enable_thinking": False}, **greedy},
        {"arguments": {"enable_thinking": False}, **greedy},
        {"rotation": BASE, **greedy},
        {"rotation": BASE, "arguments": {"primer": "random"}, **greedy},
        {"rotation": BASE, "arguments": {"solver": "svd"}, **greedy},
        {"rotation": BASE, "arguments": {"layout": "open"}, **greedy},
        {"rotation": BASE, "arguments": {"dtype": "bfloat16"}, **greedy},
        {"rotation": BASE},
        {"rotation": BASE, "torch_random_seed": 5},
        {"rotation": BASE, "gen_kwargs": SHORT | {"temperature": 2.0}},
        {"rotation": BASE, "gen_kwargs": {"max_gen_toks": 3}},
        *({"arguments": {"pretrained": checkpoint("qwen3", seed=seed)}, **greedy, "limit": 2} for seed in (0, 1)),
        {"model": "hf", "arguments": {"enable_thinking": False}, **greedy, "gen_kwargs": {"max_gen_toks": 3}},
    ]
    cache = str(tmp_path / "cache")
    for options in runs:
        first, again = demo(**options, use_cache=cache), demo(**options, use_cache=cache)
        assert answers(first) == answers(again) == answers(demo(**options))
        if "model" not in options:
            count, is_cut_from_cache = len(answers(first)), options.get("gen_kwargs") == {"max_gen_toks": 3}
            assert first["config"]["r2t"]["cached"] == (count if is_cut_from_cache else 0)
            assert again["config"]["r2t"]["cached"] == count
            assert again["results"] == first["results"]
    # Stock, after us, on requests that we have seen and it has not.
    ours = demo(REASONING, use_cache=cache, **greedy)
    assert answers(demo(model="hf", use_cache=cache, **greedy)) == answers(demo(model="hf", **greedy)) != answers(ours)


def test_log_likelihoods_are_cached_by_model(stock_tasks, tmp_path, checkpoint):
    options = {
        "tasks": ["local_choice", "local_rolling"],
        "include_path": stock_tasks,
        "use_cache": str(tmp_path / "c"),
    }
    demo(model="hf", arguments={"pretrained": checkpoint("qwen3")}, **options)
    demo(arguments={"pretrained": checkpoint("qwen3")}, **options)
    first, again = demo(**options), demo(**options)
    assert (first["config"]["r2t"]["cached"], again["config"]["r2t"]["cached"]) == (0, 18)
    for task in options["tasks"]:
        assert answers(again, task) == answers(demo(**options | {"use_cache": None}), task)


def test_an_interrupted_run_and_more_repeats_generate_only_what_is_missing(tmp_path, monkeypatch):
    from r2t_lmeval.method.pipeline import Progress

    options, finish, finished = {"use_cache": str(tmp_path / "cache")}, Progress.finish, []

    def finish_five(*arguments):
        finished.append(finish(*arguments))
        if len(finished) == 5:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Progress, "finish", finish_five)
        demo(BASE, metadata={"repeats": 2}, **options)
    assert demo(BASE, metadata={"repeats": 2}, **options)["config"]["r2t"]["cached"] == 5
    more = demo(BASE, metadata={"repeats": 3}, **options)
    assert more["config"]["r2t"]["cached"] == 12
    assert answers(more) == answers(demo(BASE, metadata={"repeats": 3}))


def test_cached_requests_are_not_replayed(stock_tasks, tmp_path, monkeypatch):
    monkeypatch.setattr("lm_eval.caching.cache.PATH", str(tmp_path / "requests"))
    for model, task in [("hf", "r2t_custom"), ("hf", "local_gen"), ("hf-r2t", "local_gen")]:
        budget = 3 if (model, task) == ("hf", "local_gen") else 5
        options = {"model": model, "tasks": [task], "include_path": stock_tasks, "cache_requests": True}
        demo(**options, gen_kwargs={"max_gen_toks": 3})
        assert (
            demo(**options, gen_kwargs={"max_gen_toks": 5})["samples"][task][0]["arguments"][0][1]["max_gen_toks"]
            == budget
        )


@pytest.mark.slow
def test_two_processes_take_disjoint_shares_and_give_the_results_of_one(tmp_path):
    metadata = {"problems": tiny.DEMO_PROBLEMS["sums"], "repeats": 3}
    tiny.launch_twice(
        "lm_eval", "--model", "hf-r2t", "--model_args", f"pretrained={tiny.DEMO_MODEL},rotation={BASE}", "--limit", 7,
        "--tasks", "r2t_custom", "--metadata", json.dumps(metadata), "--gen_kwargs", "max_gen_toks=100",
        "--use_cache", tmp_path / "cache", "--log_samples", "--output_path", tmp_path / "out",
    )  # fmt: skip
    results, samples = tiny.read_output(tmp_path / "out")
    assert [sample["resps"] for sample in samples] == answers(demo(BASE, metadata=metadata, limit=7))
    assert results["config"]["r2t"]["primed"] == 21
    assert tiny.count_saved(tmp_path) == {"cache_rank0.db": 4 * 4, "cache_rank1.db": 3 * 4}  # 3 samples and an e_in.
    assert demo(BASE, metadata=metadata, limit=7, use_cache=str(tmp_path / "cache"))["config"]["r2t"]["cached"] == 21


def test_predict_only_logs_answers():
    assert answers(demo(predict_only=True)) == answers(demo())


def test_a_prefilled_answer_needs_the_template_and_unprimed_is_stocks(stock_tasks):
    options = {"tasks": ["local_prefix"], "include_path": stock_tasks, "gen_kwargs": {"max_gen_toks": 1}}
    with pytest.raises(R2TError, match="Add --apply_chat_template"):
        demo(BASE, **options)
    with pytest.raises(R2TError, match="layout=closed"):
        demo(BASE, arguments={"layout": "open"}, apply_chat_template=True, **options)
    ours, stock = (demo(model=model, apply_chat_template=True, **options) for model in ("hf-r2t", "hf"))
    assert answers(ours, "local_prefix") == answers(stock, "local_prefix")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rotation": "absent.safetensors"}, "Cannot read the rotation file"),
        ({"rotation": __file__}, "not a rotation file"),
        ({"rotation": BASE, "arguments": {"enable_thinking": True}}, "fitted for base mode"),
        ({"arguments": {"primmer": "mean"}}, "Did you mean 'primer'"),
        ({"arguments": {"layout": "opne"}}, "Did you mean 'open'"),
        ({"arguments": {"primer": "mean"}}, "name a rotation"),
        ({"arguments": {"quantize": "int4"}}, "nf4"),
        ({"arguments": {"draft_tokens": -1}}, "draft_tokens"),
        ({"arguments": {"think_end_token": "[/T]"}}, "think_close"),
        ({"arguments": {"max_length": 12}}, "never cut"),
        ({"arguments": {"pretrained": "./no-such-folder"}}, "Cannot load the model"),
        ({"gen_kwargs": {"temprature": 1}}, "Did you mean 'temperature'"),
        ({"gen_kwargs": {"temperature": 0}, "metadata": {"repeats": 2}}, "copies of one answer"),
        ({"metadata": {"repeat": 2}}, "Did you mean 'repeats'"),
        ({"metadata": {"num_repeats": 2}}, "Did you mean 'repeats'"),
        ({"gen_kwargs": {"top_k": 1}, "metadata": {"repeats": 2}}, "copies of one answer"),
        ({"arguments": {"dtype": "bf16"}}, "bfloat16"),
        ({"metadata": {"repeats": 0}}, "whole number"),
    ],
)
def test_bad_input_is_named_before_any_generation(options, message, monkeypatch):
    monkeypatch.delattr("r2t_lmeval.engines.auto.AutoEngine.complete")
    with pytest.raises(R2TError, match=message):
        demo(**options)


def test_a_rotation_of_another_model_is_refused(checkpoint, tmp_path):
    with pytest.raises(R2TError, match="width 128"):
        tiny.load(checkpoint("qwen3"), BASE)
    tuned = tiny.load(tiny.DEMO_MODEL)
    tuned.model.get_decoder().layers[2].mlp.up_proj.weight.data *= 1.02
    with pytest.raises(R2TError, match="different model"):
        tiny.load(tuned.model, BASE)
    assert tiny.load(str(shutil.copytree(tiny.DEMO_MODEL, Path(tmp_path / "moved"))), BASE).method.rotation


@pytest.mark.slow
def test_the_command_ends_on_one_message_without_a_traceback():
    done = tiny.run(
        "lm_eval",
        "--model",
        "hf-r2t",
        "--model_args",
        f"pretrained={tiny.DEMO_MODEL}",
        "--tasks",
        "r2t_aime25",
        check=False,
    )
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    assert "rotation=none" in done.stderr.splitlines()[-1]


def test_a_model_trained_between_runs_does_not_get_its_earlier_answers(tmp_path):
    model, options = tiny.load(tiny.DEMO_MODEL), {"limit": 3, "gen_kwargs": SHORT}
    before = tiny.evaluate(model, use_cache=str(tmp_path / "cache"), **options)
    model.model.get_decoder().norm.weight.data *= -1
    after = tiny.evaluate(model, use_cache=str(tmp_path / "cache"), **options)
    assert after["config"]["r2t"]["cached"] == 0
    assert answers(after) != answers(before)


def test_the_log_shows_the_context_that_was_read_beside_the_baselines_prompt():
    baseline, primed = (demo(each, arguments={"enable_thinking": False}, limit=1) for each in ("none", BASE))
    (plain,), (sample,) = baseline["samples"]["r2t_custom"], primed["samples"]["r2t_custom"]
    prompt = plain["arguments"][0][0]
    assert plain["context"] == prompt == sample["arguments"][0][0]
    assert sample["context"] == prompt.replace("<think>\n\n</think>\n\n", "<think>\n<r2t:vector>\n</think>")


def test_the_record_says_what_was_really_held_out_and_fitted_on(tmp_path):
    fitted = Rotation.load(BASE)
    Rotation.fit(fitted.inputs, fitted.thinking).save(tmp_path / "bare.safetensors")
    records = [demo(each, limit=1)["config"]["r2t"] for each in (BASE, str(tmp_path / "bare.safetensors"))]
    assert [(each["hold_out"], each["traces"]) for each in records] == [("benchmark", "correct"), ("problem", None)]


@pytest.mark.parametrize(("rotation", "mode"), [(BASE, "base"), ("none", "reasoning")])
def test_only_an_untreated_run_can_be_in_the_wrong_mode(rotation, mode):
    with tiny.scripted(lambda *_: "<think>\n1+1\n</think>\\boxed{2}"):
        record = demo(rotation, arguments={"enable_thinking": False}, limit=2)["config"]["r2t"]
    assert (record["mode"], record["mode_asked"], record["tasks"]["r2t_custom"]["traced"]) == (mode, "base", 1)


@pytest.mark.parametrize("layout", ["closed", "open"])
@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("\\boxed{7}\n</think>", "\\boxed{7}"),
        ("\\boxed{7}</think>\n</think>\n", "\\boxed{7}"),
        ("\\boxed{6}\n</think>\\boxed{7}", "\\boxed{7}"),
    ],
)
def test_in_base_mode_an_answer_before_a_stray_closer_is_graded(layout, text, answer):
    with tiny.scripted(lambda *_: text):
        (sample,) = demo(BASE, arguments={"layout": layout}, limit=1)["samples"]["r2t_custom"]
    assert (sample["resps"][0][0].strip(), sample["generations"][0]["extracted"]) == (answer, "7")
    assert bool(sample["generations"][0]["trace"]) == ("6" in text)


def test_a_system_instruction_that_the_template_drops_is_refused(checkpoint):
    template = tiny.HYBRID_TEMPLATE.replace("in messages %}", "in messages if m.role != 'system' %}")
    options = {"arguments": {"pretrained": checkpoint("qwen3", template=template)}, "apply_chat_template": True}
    with pytest.raises(R2TError, match="drops system messages"):
        demo(system_instruction="Be brief.", **options)
    (sample,) = demo(system_instruction="Be brief.", apply_chat_template=True, limit=1)["samples"]["r2t_custom"]
    assert "Be brief." in sample["context"]


def test_rows_that_are_never_primed_say_so_in_lm_evals_table(stock_tasks):
    from lm_eval.utils import make_table

    metrics = [{"metric": "acc"}]
    group = {"group": "local_group", "task": ["local_choice"], "aggregate_metric_list": metrics}
    (stock_tasks / "group.yaml").write_text(json.dumps(group))
    options = {"tasks": ["local_group", "local_gen"], "include_path": stock_tasks, "limit": 2}
    primed, baseline = demo(BASE, **options), demo(**options)
    assert "not primed" not in make_table(baseline)
    assert "local_group (not primed)" in make_table(primed, "groups")
    table = make_table(primed)
    assert "local_choice (not primed)" in table
    assert "local_gen (" not in table


def test_running_out_of_memory_while_loading_names_the_cure(monkeypatch):
    import torch

    def load(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", load)
    with pytest.raises(R2TError, match="quantize=nf4"):
        demo()
