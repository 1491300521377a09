import json

import numpy as np
import pytest
from compared_runs import (
    all_right,
    all_wrong,
    as_stock,
    as_stock_task,
    configured,
    confounds,
    edit_results,
    identity,
    lines,
    model_args,
    r2t,
    recorded,
    requested,
    row,
    weights,
    without_top_k,
)

from benchmarks.synthetic_runs import write_run
from r2t_lmeval.analysis.compare import compare_runs
from r2t_lmeval.cli import main
from r2t_lmeval.method.spec import MethodSpec

baseline, treated = pytest.fixture(all_wrong, name="baseline"), pytest.fixture(all_right, name="treated")


def stored_in(dtype):
    return lambda results: results["config"].update(model_dtype=dtype)


@pytest.mark.parametrize(
    ("edits", "expected"),
    [
        ([], []),
        ([as_stock], []),
        (
            [
                as_stock,
                weights(None),
                lambda results: results["config"].update(model_args="pretrained=org/model/,load_in_8bit=False"),
            ],
            [],
        ),
        ([as_stock, requested(max_gen_toks=None, max_new_tokens=32768)], []),
        ([as_stock, requested(max_gen_toks=None)], ["budgets differ"]),
        ([as_stock, requested(do_sample=False)], ["sampling differs"]),
        ([requested(until=["\n"])], ["sampling differs"]),
        ([recorded(min_p=0.1)], ["sampling differs"]),
        ([recorded(repetition_penalty=1.1)], ["sampling differs"]),
        ([recorded(max_gen_toks=100)], ["budgets differ"]),
        ([recorded(max_trace_toks=32768)], ["budgets differ"]),
        ([weights("replaced")], ["models differ"]),
        ([model_args(pretrained="/a/copy")], []),
        ([weights(None)], []),
        ([weights(None), model_args(pretrained="org/other")], ["models differ"]),
        ([weights(None), model_args(peft="an/adapter")], ["models differ"]),
        ([identity(config={"rms_norm_eps": 0.01})], ["models differ"]),
        ([identity(config={"rms_norm_eps": 1e-6, "added_by_a_later_transformers": 1})], []),
        ([identity(adapters="another lora_alpha")], ["models differ"]),
        ([identity(custom_code="a forward hook")], ["models differ"]),
        ([identity(compute_dtype="float32")], ["dtypes differ"]),
        ([stored_in("torch.float32")], []),
        ([weights("0123abcd"), r2t(arithmetic="float32")], ["dtypes differ"]),
        ([weights("0123abcd"), r2t(arithmetic="bfloat16"), stored_in("torch.float32")], []),
        ([r2t(backend="vllm")], ["back ends differ"]),
        ([model_args(quantize="nf4")], ["quantisation differs"]),
        ([as_stock, weights("0123abcd"), stored_in("torch.float16")], ["dtypes differ"]),
        ([lambda results: results["config"]["r2t"].update(mode="reasoning")], ["modes differ"]),
    ],
)
def test_other_settings_take_the_verdicts_place(baseline, treated, edits, expected):
    assert confounds(edit_results(baseline, *edits), treated) == expected
    text = compare_runs(baseline, treated).to_text()
    assert "+100.0" in text
    assert ("better" in text) == (not expected)
    assert all(summary in text for summary in expected)


@pytest.mark.parametrize(("top_k", "expected"), [(0, ["sampling differs"]), (64, [])])
def test_stocks_hidden_top_k_counts_unless_the_checkpoint_names_one(baseline, treated, top_k, expected):
    edit_results(baseline, as_stock, without_top_k)
    assert confounds(baseline, edit_results(treated, without_top_k, recorded(top_k=top_k))) == expected


def test_sampling_settings_of_greedy_runs_are_ignored(baseline, treated):
    edit_results(baseline, as_stock, requested(do_sample=False, top_p=0.5))
    assert confounds(baseline, edit_results(treated, recorded(do_sample=False))) == []


@pytest.mark.parametrize(("context", "expected"), [(4096, ["context lengths differ"]), (65536, [])])
def test_a_context_length_counts_if_it_can_cut_the_budget(baseline, treated, context, expected):
    edit_results(baseline, as_stock, lambda results: results.update(max_length=context))
    edit_results(treated, lambda results: results["config"]["r2t"].update(context_length=131072))
    assert confounds(baseline, treated) == expected


def test_unequal_repeats_get_no_verdict(tmp_path, baseline):
    assert confounds(baseline, write_run(tmp_path / "more", {"t": lines(np.ones((12, 8)))})) == ["sampling differs"]


def test_other_prompts_and_a_forgotten_template_are_told_apart(tmp_path, treated):
    def reworded(line):
        line["doc"]["prompt"] = line["arguments"]["gen_args_0"]["arg_0"] = "Answer: " + line["doc"]["problem"]

    other = write_run(tmp_path / "other", {"t": lines(edit=reworded)})
    assert confounds(other, treated) == ["prompts differ"]
    edit_results(other, as_stock, lambda results: results.update(chat_template=None))
    assert confounds(other, treated) == ["chat templating differs"]


@pytest.mark.parametrize("other_name", ["link", "./weights/", "ABSOLUTE/weights", "ABSOLUTE/link"])
def test_older_runs_are_matched_by_their_real_folder(tmp_path, baseline, treated, other_name):
    for name in ("weights", "others"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").touch()
    (tmp_path / "link").symlink_to(tmp_path / "weights")
    edit_results(treated, weights(None), model_args(pretrained=other_name.replace("ABSOLUTE", str(tmp_path))))
    assert confounds(edit_results(baseline, model_args(pretrained="weights")), treated) == []
    assert "matched by name" in compare_runs(baseline, treated).to_text()
    assert confounds(edit_results(baseline, model_args(pretrained="others")), treated) == ["models differ"]


def test_every_field_of_the_method_spec_is_a_treatment_or_a_confound(baseline, treated):
    shared = MethodSpec.shared_fields()
    edit_results(treated, r2t(**dict.fromkeys(MethodSpec.model_fields, 3)))
    assert confounds(baseline, treated) == []  # The baseline predates them all.
    described = compare_runs(baseline, treated).treated.describe()
    assert [name for name in MethodSpec.model_fields if f" {name}=3" not in described] == list(shared)
    edit_results(baseline, r2t(**dict.fromkeys(shared, "a")))
    assert confounds(baseline, treated) == [f"{name} differs" for name in shared if name != "enable_thinking"]
    assert "think_close" in shared


def test_a_change_of_config_is_named(baseline, treated):
    edit_results(treated, identity(config={"rope_parameters": {"rope_type": "default"}}))
    edit_results(baseline, identity(config={"rope_parameters": {"rope_type": "yarn"}}))
    assert (
        "rope_parameters is {'rope_type': 'yarn'} in the baseline" in row(baseline, treated)["confounds"][0]["detail"]
    )


def test_what_cannot_be_told_of_two_models_is_said(baseline, treated):
    for run in (baseline, treated):
        edit_results(run, identity(custom_code="a forward hook"))
    assert "custom code" in compare_runs(baseline, treated).notes[0]
    assert "by their weights alone" in compare_runs(edit_results(baseline, weights("0123abcd")), treated).notes[0]


def test_differences_named_as_the_treatment_get_a_verdict(tmp_path, baseline, capsys):
    def instructed(line):
        line["arguments"]["gen_args_0"]["arg_0"] += "Think."

    other = write_run(tmp_path / "other", {"t": lines(edit=instructed)}, mode="reasoning")
    assert confounds(baseline, other) == ["prompts differ", "modes differ"]
    assert [each["summary"] for each in row(baseline, other, treatment=["mode"])["confounds"]] == ["prompts differ"]
    assert main(["compare", str(baseline), str(other), "--treatment", "prompts,mode", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["tasks"]["t"]["verdict"], result["notes"]) == ("better", [])
    assert result["tasks"]["t"]["notes"] == ["Part of the treatment: prompts differ, modes differ."]
    assert main(["compare", "absent", "absent", "--treatment", "prompt"]) == 1
    assert "Did you mean 'prompts'?" in capsys.readouterr().err


@pytest.mark.parametrize(("do_sample", "expected"), [(True, ["back ends differ"]), (False, [])])
def test_stock_vllm_is_another_back_end_only_when_sampling(baseline, treated, do_sample, expected):
    edit_results(
        baseline, as_stock, requested(do_sample=do_sample), lambda results: results.update(model_source="vllm")
    )
    assert confounds(baseline, edit_results(treated, recorded(do_sample=do_sample))) == expected
    assert confounds(baseline, edit_results(treated, r2t(backend="vllm"))) == []


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"dtype": "half", "revision": "main"}, []),
        ({"dtype": "auto"}, []),
        ({"dtype": "bfloat16"}, ["dtypes differ"]),
        ({"revision": "step1000"}, ["models differ"]),
        ({"lora_local_path": "an/adapter"}, ["models differ"]),
    ],
)
def test_stock_vllm_records_only_its_arguments_so_those_are_compared(baseline, treated, arguments, expected):
    for run in (baseline, treated):
        edit_results(run, as_stock, weights(None), stored_in(None), model_args(dtype="float16"))
    assert confounds(baseline, edit_results(treated, model_args(**arguments))) == expected


def test_stock_never_has_a_budget_for_the_trace(baseline, treated):
    edit_results(treated, recorded(max_trace_toks=32768))
    assert confounds(edit_results(baseline, as_stock), treated) == ["budgets differ"]


def filtered(*steps):
    return configured(filter_list=[{"name": "none", "filter": [*steps, {"function": "take_first"}]}])


@pytest.mark.parametrize(
    ("first", "second", "differs"),
    [
        (
            filtered({"function": "regex", "regex_pattern": "a"}),
            filtered({"function": "regex", "regex_pattern": "b"}),
            True,
        ),
        (filtered({"function": "<function f at 0x1a>"}), filtered({"function": "<function f at 0x2b>"}), False),
        (configured(), filtered(), False),
        (configured(), configured(metric_list=[{"metric": "acc", "aggregation": "mean", "ignore_case": True}]), True),
        (configured(process_results="def f(): 1"), configured(process_results="def f(): 2"), True),
        (configured(metadata={"grader": "a"}), configured(metadata={"grader": "b"}), True),
        (configured(metadata={"version": 1}), configured(metadata={"version": 1, "grader": "b"}), False),
    ],
)
def test_a_change_of_grading_takes_the_verdicts_place(tmp_path, first, second, differs):
    runs = [write_run(tmp_path / name, {"t": lines(edit=as_stock_task)}) for name in "ab"]
    assert confounds(edit_results(runs[0], first), edit_results(runs[1], second)) == ["grading differs"] * differs


def test_an_edited_filter_function_shows_by_its_output(tmp_path):
    first, second = lines(edit=as_stock_task), lines(edit=as_stock_task)
    second[3]["filtered_resps"] = ["[invalid]"]
    runs = write_run(tmp_path / "a", {"t": first}), write_run(tmp_path / "b", {"t": second})
    assert confounds(*runs) == ["grading differs"]


CUT = model_args(think_end_token="</think>")
UNFINISHED = ["traces may be unfinished"]


@pytest.mark.parametrize(
    ("our_task", "prompt", "response", "edits", "expected"),
    [
        (True, "<think>", "still going", [], []),
        (True, "", "<think>still going", [weights(None)], []),
        (True, "<think>", "still going", [CUT], []),
        (True, "<think>", "still going", [CUT, weights(None)], UNFINISHED),
        (True, "<think>", "a</think>b", [model_args(think_end_token="</other>")], ["think_close differs"]),
        (False, "", "<think>a</think>b", [], ["traces were graded"]),
        (False, "", "b", [CUT], []),
        (False, "", "<think>still going", [CUT], UNFINISHED),
        (False, "<think>", "b", [CUT], UNFINISHED),
        (False, "", "b", [model_args(think_end_token=151668)], UNFINISHED),
    ],
)
def test_a_stock_model_gets_a_verdict_where_its_traces_were_scored_like_ours(
    tmp_path, our_task, prompt, response, edits, expected
):
    def answer(text):
        def edit(line):
            line["arguments"]["gen_args_0"]["arg_0"] += prompt
            line["resps"] = [[text, text, "<think>padding from another process"]]
            if not our_task:
                as_stock_task(line)

        return {"t": lines(edit=edit)}

    stock = edit_results(write_run(tmp_path / "a", answer(response)), as_stock, *edits)
    ours = write_run(tmp_path / "b", answer("b"), mode="reasoning", think_close="\n</think>")
    assert confounds(stock, ours) == confounds(ours, stock) == expected
    assert confounds(stock, stock) == []


def test_a_stop_string_can_end_a_stock_models_trace(tmp_path, treated):
    stock = write_run(tmp_path / "a", {"t": lines(answer="<think>First,")})
    edit_results(treated, requested(until=["\n\n"]))
    assert confounds(edit_results(stock, as_stock, requested(until=["\n\n"])), treated) == UNFINISHED
