import json

import pytest
import tiny
from lm_eval.loggers import EvaluationTracker

from r2t_lmeval import R2TError

pytestmark = pytest.mark.usefixtures("quick_harness")
CODE = {"tasks": ["r2t_bigcodebench"], "confirm_run_unsafe_code": True}


@pytest.fixture(autouse=True)
def made_up_data(tmp_path, monkeypatch):
    monkeypatch.setenv("R2T_DATA", str(tiny.write_benchmarks(tmp_path / "data")))


def test_code_is_run_and_a_draft_in_the_trace_is_not(checkpoint, executor, tmp_path):
    tracker = EvaluationTracker(output_path=str(tmp_path / "out"))
    with tiny.scripted(tiny.right_answer):
        results = tiny.evaluate(
            tiny.load(checkpoint("qwen3")), metadata={"repeats": 2}, evaluation_tracker=tracker, **CODE
        )
    scores = results["results"]["r2t_bigcodebench"]
    assert scores["acc,none"] == pytest.approx(2 / 3)
    assert (scores["environment_faults,none"], scores["environment_fault_ids,none"]) == (1, "BigCodeBench/2")
    samples = results.pop("samples")
    tracker.save_results_aggregated(results, samples)
    tracker.save_results_samples("r2t_bigcodebench", samples["r2t_bigcodebench"])
    (official,) = (tmp_path / "out").rglob("official_r2t_bigcodebench_*.jsonl")
    assert [json.loads(line) for line in official.read_text().splitlines()] == [
        {"task_id": f"BigCodeBench/{number}", "solution": "def task_func():\n    return 7"}
        for number in (0, 0, 1, 1, 2, 2)
    ]


def test_a_stock_models_draft_is_not_run_either(executor):
    from lm_eval.tasks import TaskManager

    task = TaskManager(include_path=tiny.ROOT / "tasks", include_defaults=False).load("r2t_bigcodebench")["tasks"]
    (task,), draft = task.values(), "```python\ndef task_func():\n    x = 7\n    return x\n```"
    wrong = "```python\ndef task_func():\n    return 1\n```"
    replies = [f"<think>{draft}</think>{wrong}", f"<think>{draft}", draft]
    assert [task.process_results(task.eval_docs[0], [reply])["acc"] for reply in replies] == [0, 0, 1]


def test_code_needs_consent_and_an_executor_before_any_generation(checkpoint, tmp_path, monkeypatch):
    monkeypatch.delattr("r2t_lmeval.engines.auto.AutoEngine.complete")
    with pytest.raises(ValueError, match="confirm_run_unsafe_code"):
        tiny.evaluate(tiny.load(checkpoint("qwen3")), ["r2t_bigcodebench"])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
    with pytest.raises(R2TError, match="setup-bigcodebench"):
        tiny.evaluate(tiny.load(checkpoint("qwen3")), **CODE)


def test_text_and_image_tasks_run_together_with_accuracy_by_subject_and_level(checkpoint):
    model = tiny.load(checkpoint("gemma-e4b"), tiny.random_rotation(), enable_thinking=True)
    with tiny.scripted(tiny.right_answer):
        results = tiny.evaluate(model, ["r2t_mathvision", "r2t_gpqa_diamond"], apply_chat_template=True)
    scores = results["results"]["r2t_mathvision"]
    names = ("acc", "acc_counting", "acc_metric_geometry_area", "acc_level_1", "acc_level_2")
    assert [scores[f"{name},none"] for name in names] == [0.5, 1, 0, 1, 0]
    assert results["results"]["r2t_gpqa_diamond"]["acc,none"] == 1
    prompt = results["samples"]["r2t_mathvision"][0]["arguments"][0][0]
    assert (prompt.count("<|image|>"), prompt.count("<|think|>"), prompt.count("<bos>")) == (1, 1, 1)


def test_the_baseline_equals_stock_hf_multimodal(checkpoint):
    options = {"gen_kwargs": {"do_sample": False, "max_gen_toks": 12}, "apply_chat_template": True, "device": "cpu"}
    ours, stock = (
        tiny.evaluate(model, ["r2t_mathvision"], model_args={"pretrained": checkpoint("gemma-31b"), **more}, **options)
        for model, more in [("hf-r2t", {"rotation": None}), ("hf-multimodal", {})]
    )
    for key in ("resps", "prompt_hash", "doc_hash"):
        assert [s[key] for s in ours["samples"]["r2t_mathvision"]] == [
            s[key] for s in stock["samples"]["r2t_mathvision"]
        ]


def test_an_image_task_on_a_text_model_is_an_error(checkpoint):
    with pytest.raises(R2TError, match="r2t_mathvision has images"):
        tiny.evaluate(tiny.load(checkpoint("qwen3")), ["r2t_mathvision"])


def test_the_stock_command_runs_real_mathvision_with_smolvlm(shared, smolvlm, tmp_path):
    tiny.random_rotation(576).save(tmp_path / "r.safetensors")
    arguments = f"pretrained={smolvlm},rotation={tmp_path / 'r.safetensors'},dtype=float32"
    tiny.run(
        "lm_eval", "--model", "hf-r2t", "--model_args", arguments, "--tasks", "r2t_mathvision", "--limit", 1,
        "--gen_kwargs", "max_gen_toks=4", "--device", "cpu", "--log_samples", "--output_path", tmp_path / "out",
        env={"R2T_DATA": shared / "data"},
    )  # fmt: skip
    results, (sample,) = tiny.read_output(tmp_path / "out")
    assert [results["config"]["r2t"][key] for key in ("primed", "engine")] == [1, "paged"]
    assert sample["arguments"]["gen_args_0"]["arg_0"].startswith("<|im_start|>User:<image>")
    assert "acc_counting,none" in results["results"]["r2t_mathvision"]
