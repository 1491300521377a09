"""Conditions that change the baseline, the prompt or the settings, and the repaired vector."""

import argparse
import dataclasses
import json
import random
import shlex
from unittest import mock

import numpy as np
import pytest
import tiny
import transformers
from lm_eval._cli.utils import MergeDictAction
from studies import ONE_FILE, PROBLEMS, capable_model, cells_of, no_report, output_of, probe_finds, run_study  # noqa: F401

from r2t_lmeval import Rotation
from r2t_lmeval.analysis.manifest import Manifest
from r2t_lmeval.cli import main
from r2t_lmeval.study.recipe import load_recipe
from r2t_lmeval.study.run import _as_argument

pytestmark = pytest.mark.usefixtures("quick_harness", "no_report")
REASONING = {"modes": ["reasoning"], "rotation": tiny.DEMO_ROTATIONS["reasoning"]}
DROPS_SYSTEM = tiny.HYBRID_TEMPLATE.replace("in messages", "in messages if m.role != 'system'")


def recipe_of(tmp_path, **changes):
    (tmp_path / "r.yaml").write_text(json.dumps(ONE_FILE | changes))
    return load_recipe(str(tmp_path / "r.yaml"))


def test_rotation_none_changes_the_baseline_and_takes_none_of_r2ts_arguments(tmp_path):
    entries = [{"rotation": "none", "think_budget": 8}, {"name": "wait", "rotation": "None", "waits": 1}]
    with tiny.generated() as requests:
        assert run_study(tmp_path, controls=entries, layout="open", drop_outliers=4, **REASONING) == 0
    cells = cells_of(tmp_path)
    assert {name: (cell.status, cell.control) for name, cell in cells.items()} == {
        "baseline": ("finished", False),
        "R2T": ("finished", False),
        "think_budget=8": ("finished", True),
        "wait": ("finished", True),
    }
    assert (cells["R2T"].arguments["drop_outliers"], cells["R2T"].folder) == (
        4,
        "cells/sums/reasoning-r2t-drop_outliers=4",
    )
    assert cells["think_budget=8"].arguments == {"rotation": "none", "think_budget": 8}
    primers = [request.context.primer.vectors for request in requests if request.context.primer]
    assert [np.count_nonzero(vectors == 0) for vectors in primers] == [4] * PROBLEMS
    assert output_of(tmp_path, "think_budget=8")[0]["config"]["r2t"]["tasks"]["r2t_custom"]["forced"] == 1
    assert all("Wait" in sample["generations"][0]["trace"] for sample in output_of(tmp_path, "wait")[1])


def test_a_recipe_without_r2t_fits_nothing(tmp_path):
    (tmp_path / "mine.py").write_text("def half(e_in, rotation):\n    return e_in / 2\n")
    entries = [{"primer": ["empty", "mine.py:half"]}, {"answer_text": "So"}]
    with tiny.generated() as requests:
        assert run_study(tmp_path, rotation="none", conditions=entries, layout="open", run_derailed=True) == 0
    manifest = Manifest.load(tmp_path / "out")
    assert [cell.condition for cell in manifest.cells] == [
        *["baseline", "empty, layout=open", "half, layout=open", "layout=open, answer_text='So'"]
    ]
    assert {cell.status for cell in manifest.cells} == {"finished"}
    assert list(manifest.probes["base"]) == ["empty, layout=open", "half, layout=open"]
    assert not any(request.pool for request in requests)
    assert not manifest.rotations
    assert not (tmp_path / "out" / "rotations").exists()


def test_a_cells_command_gives_its_answers_whatever_its_condition_sets(tmp_path, monkeypatch):
    from lm_eval.__main__ import cli_evaluate
    from lm_eval.tasks import TaskManager

    entries = [
        {"name": "dots", "rotation": "none", "think_text": "..."},
        {"name": "number", "answer_text": "1.50"},
        {"name": "told", "system_instruction": "Be brief.", "gen_kwargs": {"temperature": 2.0, "max_gen_toks": 9}},
    ]
    assert run_study(tmp_path, conditions=entries, system_instruction="Be right.", run_derailed=True) == 0
    create = TaskManager.__init__

    def with_our_tasks_alone(manager, metadata, **_):
        create(manager, include_path=tiny.ROOT / "tasks", include_defaults=False, metadata=metadata)

    monkeypatch.setattr(TaskManager, "__init__", with_our_tasks_alone)
    for name in ("dots", "number", "told"):
        words = shlex.split(cells_of(tmp_path)[name].command)
        monkeypatch.setattr("sys.argv", words)
        cli_evaluate()
        rerun = tiny.read_output(words[words.index("--output_path") + 1])[1]
        made = output_of(tmp_path, name)[1]
        assert [(each["context"], each["resps"]) for each in rerun] == [
            (each["context"], each["resps"]) for each in made
        ]
        assert ("Be brief." in made[0]["context"], "Be right." in made[0]["context"]) == (
            name == "told",
            name != "told",
        )
    budgets = {name: output_of(tmp_path, name)[0]["config"]["r2t"]["sampling"] for name in cells_of(tmp_path)}
    assert [each["r2t_custom"]["max_gen_toks"] for each in budgets.values()] == [100, 100, 100, 100, 9]


def test_only_a_condition_that_changes_nothing_is_the_same_as_the_baseline(tmp_path):
    changes = [{"think_budget": 500}, {"waits": 1}, {"gen_kwargs": [{"max_gen_toks": 100}, {"max_gen_toks": 99}]}]
    changes += [{"gen_kwargs": {"top_k": 2}}, {"system_instruction": ["Be right.", "Be brief."]}]
    options = {"modes": ["reasoning"], "rotation": "none", "system_instruction": "Be right.", "limit": 2}
    assert run_study(tmp_path, conditions=changes, **options) == 0
    same = [name for name, cell in cells_of(tmp_path).items() if cell.status != "finished"]
    assert same == ["max_gen_toks=100", "system_instruction='Be right.'"]


def test_swept_texts_get_names_and_folders_of_their_own(tmp_path):
    texts = ["", "\n", "\n\n", "Wait", "wait", "../up", "." * 500, "." * 501, "思考" * 100]
    entries = [{"rotation": "none", "think_text": texts}, {"name": "said", "answer_text": ["a b", "a/b"]}]
    found = recipe_of(tmp_path, conditions=entries).conditions["base"][2:]
    assert [each.method.get("think_text") for each in found[: len(texts)]] == texts
    assert found[1].name == "think_text='\\n'"
    for each in found:
        assert each.name.isprintable()
        assert len(each.name) < 50
        (tmp_path / each.folder.lower()).mkdir()


@pytest.mark.parametrize("seed", range(5))
def test_any_swept_text_has_its_own_folder_and_survives_lm_evals_command_line(tmp_path, seed):
    draw = random.Random(seed)
    pieces = ["0", "1", ".", "e", "-", "_", "true", "None", ",", "=", " ", "'", "\n", "{", "/", "A", "a"]
    texts = list(dict.fromkeys("".join(draw.choices(pieces, k=draw.randint(0, 3))) for _ in range(60)))
    found = recipe_of(tmp_path, rotation="none", conditions=[{"think_text": texts}]).conditions["base"][1:]
    assert len({each.folder.casefold() for each in found}) == len(texts)
    parser = argparse.ArgumentParser()
    parser.add_argument("--model_args", nargs="+", action=MergeDictAction)
    for each in found:
        assert parser.parse_args(["--model_args", _as_argument(each.method)]).model_args == each.method


def test_what_goes_beyond_the_paper_is_never_plain_r2t(tmp_path):
    entries = [{"drop_outliers": [0, 8]}, {"think_budget": 9}, {"system_instruction": "Hi."}]
    found = recipe_of(tmp_path, conditions=entries).conditions["base"]
    assert [each.name for each in found] == [
        *["baseline", "R2T", "R2T (drop_outliers=8)", "R2T (think_budget=9)", "R2T (system_instruction='Hi.')"]
    ]
    found = recipe_of(tmp_path, drop_outliers=8, solvers=["nearest", "svd"], controls=["mean"]).conditions["base"]
    assert [each.name for each in found[1:]] == ["R2T (drop_outliers=8)", "R2T (solver=svd, drop_outliers=8)", "mean"]
    assert [each.method["drop_outliers"] for each in found[1:]] == [8, 8, 8]


def test_a_reused_rotation_keeps_its_own_solver_and_pairs_unless_others_are_named(tmp_path):
    usual = Rotation.load(tiny.DEMO_ROTATIONS["base"])
    dataclasses.replace(usual, solver="svd", pairs="dataset_means").save(tmp_path / "own.safetensors")
    entries = [{"solver": ["svd", "nearest"]}, {"rotation": tiny.DEMO_ROTATIONS["base"]}]
    assert run_study(tmp_path, rotation="own.safetensors", conditions=entries, run_derailed=True, limit=1) == 0
    records = {name: output_of(tmp_path, name)[0]["config"]["r2t"] for name in list(cells_of(tmp_path))[1:]}
    assert {name: (record["solver"], record["pairs"]) for name, record in records.items()} == {
        "R2T": ("svd", "dataset_means"),
        "R2T (nearest)": ("nearest", "dataset_means"),
        "rotation=demo-base": ("nearest", "examples"),
    }


def test_a_task_that_begins_the_answer_is_primed(tmp_path, stock_tasks):
    changes = {"tasks": ["local_prefix"], "include_path": "tasks", "gen_kwargs": {"max_gen_toks": 4}}
    assert run_study(tmp_path, run_derailed=True, **changes) == 0
    assert output_of(tmp_path, "R2T")[1][0]["context"].endswith("<r2t:vector>\n</think>The answer is")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"conditions": [{"rotation": "none", "think_budget": 0}]}, "think_budget=0 is not valid"),
        ({"conditions": [{"waits": 1, "wait_text": "No </think>"}]}, "replaces a closer"),
        ({"conditions": [{"gen_kwargs": {"topp": 1}}]}, "Did you mean 'top_p'"),
        ({"rotation": None, "hold_out": "problem", "drop_outliers": 10_000}, "drop_outliers must be"),
        ({"tasks": ["local_prefix"], "include_path": "tasks", "conditions": [{"layout": "open"}]}, "gen_prefix"),
        ({"model": DROPS_SYSTEM, "rotation": "none", "system_instruction": "Hi."}, "drops system messages"),
        ({"model": DROPS_SYSTEM, "rotation": "none", "controls": [{"system_instruction": "Hi."}]}, "drops system"),
    ],
)
def test_what_would_fail_later_is_refused_before_the_weights_load(
    tmp_path, stock_tasks, checkpoint, capsys, monkeypatch, changes, message
):
    monkeypatch.delattr("r2t_lmeval.harness.model.CheckpointLM.__init__")
    model = checkpoint("qwen3", template=changes["model"]) if "model" in changes else tiny.DEMO_MODEL
    assert run_study(tmp_path, **changes | {"model": model}) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_disturbed_condition_runs_with_a_warning_and_a_derailed_one_names_its_repair(tmp_path, capsys):
    def verdict(spec):
        return {"derailed": True, "drop_outliers": 16} if spec.primer == "mean" else {"disturbed": True, "kl": 0.4}

    with probe_finds(verdict):
        assert run_study(tmp_path, controls=["mean"], limit=2) == 0
    assert [cell.status for cell in cells_of(tmp_path).values()] == ["finished", "finished", "derailed"]
    disturbed, derailed = (line for line in capsys.readouterr().err.splitlines() if line.startswith("Base+"))
    assert disturbed.startswith("Base+R2T disturbs the model (KL 0.40)")
    assert "drop_outliers=16" in derailed


def test_a_treatment_that_makes_base_think_stays_in_base_mode(tmp_path, checkpoint):
    def reply(prompt, delimiters):
        return tiny.right_answer(prompt, delimiters) if "Think." in prompt else "\\boxed{7}"

    cot = {"name": "cot", "system_instruction": "Think."}
    with tiny.scripted(reply):
        assert run_study(tmp_path, model=checkpoint("qwen3"), rotation="none", conditions=[cot]) == 0
    assert output_of(tmp_path, "cot")[0]["config"]["r2t"]["tasks"]["r2t_custom"]["traced"] == 1
    assert (cells_of(tmp_path)["cot"].mode, cells_of(tmp_path)["cot"].status) == ("base", "finished")


def test_a_quantised_checkpoint_is_fingerprinted_once_for_each_load(tmp_path, checkpoint):
    pytest.importorskip("bitsandbytes")
    model, opened = checkpoint("qwen3"), []
    load = transformers.Qwen3ForCausalLM.from_pretrained.__func__

    def count(cls, *arguments, **options):
        opened.append("quantised" if options.get("quantization_config") else "as saved")
        return load(cls, *arguments, **options)

    (tmp_path / "p.csv").write_text("problem,answer\n" + "".join(f"Problem {n}?,7\n" for n in range(4)))
    changes = {"tasks": [{"problems": "p.csv"}], "modes": None, "rotation": None, "hold_out": "problem"}
    with capable_model(), mock.patch.object(transformers.Qwen3ForCausalLM, "from_pretrained", classmethod(count)):
        assert run_study(tmp_path, model=model, model_args={"quantize": "nf4"}, controls=["random"], **changes) == 0
    assert [cell.status for cell in Manifest.load(tmp_path / "out").cells] == ["finished"] * 6
    assert opened == ["quantised", "as saved"]


def test_the_baselines_recipe_takes_any_model_and_keeps_each_condition_to_its_modes(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("R2T_DATA", str(tiny.write_benchmarks(tmp_path / "data")))
    command = ["study", "baselines", "--model", tiny.DEMO_MODEL, "--output", str(tmp_path / "out"), "--dry-run"]
    assert main(command) == 0
    assert [line.strip() for line in capsys.readouterr().out.splitlines() if "conditions:" in line] == [
        "conditions: baseline; R2T; random; empty; filler; cot",
        "conditions: baseline; R2T; random; empty; nothinking; filler; think_budget=2048; wait",
    ]
    assert main([*command, "--modes", "reasoning"]) == 0
    assert "24 cells" in capsys.readouterr().out


def test_the_smollm3_recipes_run_only_the_repaired_vector():
    def listed(name, mode):
        conditions = load_recipe(name).conditions[mode]
        return [(each.name, each.method.get("drop_outliers"), each.method.get("layout")) for each in conditions[1:]]

    assert listed("smollm3-3b", "base") == [("R2T (drop_outliers=32)", 32, "closed"), ("mean", 32, "closed")]
    assert listed("smollm3-3b-reasoning", "reasoning") == [
        ("R2T (drop_outliers=32)", 32, "open"),
        ("think_budget=256", None, None),
    ]
