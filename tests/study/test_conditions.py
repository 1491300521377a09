import json
from unittest import mock

import numpy as np
import pytest
import tiny
from studies import ONE_FILE, PROBLEMS, cells_of, no_report, output_of, probe_finds, run_study  # noqa: F401

from r2t_lmeval import R2TError, Rotation
from r2t_lmeval.analysis.manifest import Manifest
from r2t_lmeval.study.recipe import load_recipe

pytestmark = pytest.mark.usefixtures("quick_harness", "no_report")


@pytest.fixture
def probed():
    """The specs that were really probed. `mean` is found derailed, which the demo model is too robust for."""
    with probe_finds(lambda spec: {"derailed": spec.primer == "mean"}) as specs:
        yield specs


def conditions(tmp_path, **changes):
    (tmp_path / "r.yaml").write_text(json.dumps(ONE_FILE | changes))
    return {each.name: each for each in load_recipe(str(tmp_path / "r.yaml")).conditions["base"]}


def test_sweeps_multiply_and_what_repeats_a_condition_is_dropped(tmp_path):
    entries = [{"scale": [0.5, 1], "layout": ["closed", "open"]}, {"name": "few", "max_pairs": [4, 8]}]
    entries += [{"primer": "random"}, {"primer": "mean"}, {"primer": "mean", "scale": 2}, {"primer": "f.py:mine"}]
    (tmp_path / "f.py").write_text("def mine(e_in, rotation):\n    return e_in\n")
    found = conditions(
        tmp_path, conditions=entries, controls=["random"], solvers=["svd", "nearest"], hold_out="problem"
    )
    assert list(found) == [
        *["baseline", "R2T", "R2T (nearest)", "random", "scale=0.5", "layout=open, scale=0.5", "layout=open"],
        *["few (max_pairs=4)", "few (max_pairs=8)", "mean", "mean, scale=2", "mine"],
    ]
    assert [name for name, each in found.items() if each.control] == ["random", "mean"]
    asked = {"primer": f"{tmp_path}/f.py:mine", "solver": "svd", "hold_out": "problem"}
    assert asked.items() <= found["mine"].method.items()
    assert [each.folder for each in found.values()] == [
        *["baseline", "r2t-svd", "r2t-nearest", "control-random", "scale=0.5", "layout=open_scale=0.5", "layout=open"],
        *["few_max_pairs=4_", "few_max_pairs=8_", "control-mean", "mean_scale=2", "mine"],
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"conditions": [{"scael": 2}]}, "Did you mean 'scale'"),
        ({"conditions": [{"scale": "big"}]}, "scale='big' is not valid"),
        ({"conditions": [{"scale": []}]}, "changes nothing"),
        ({"conditions": [{"name": "x"}]}, "changes nothing"),
        ({"conditions": ["soft"]}, "key: value"),
        ({"conditions": [{"name": "Baseline", "scale": 2}]}, "a `name` of its own"),
        ({"conditions": [{"primer": ["a.py:f", "b.py:f"]}]}, "a `name` of its own"),
        ({"drop_outliers": 4, "conditions": [{"name": "R2T", "scale": 2}]}, "a `name` of its own"),
        ({"conditions": [{"rotation": "none", "think_text": False}]}, "Put it in quotes"),
        ({"conditions": [{"rotation": None, "waits": 1}]}, "leaves a key blank"),
        ({"conditions": [{"rotation": "none", "drop_outliers": 4}]}, "cannot go with `rotation: none`"),
        ({"conditions": [{"gen_kwargs": "temperature=1"}]}, "must be a mapping"),
        ({"conditions": [{"waits": 1, "modes": ["bass"]}]}, "Did you mean 'base'"),
        ({"rotation": "none", "controls": ["mean"]}, "name a rotation"),
        ({"answer_text": ["So", "Thus"]}, "must be text"),
        ({"think_text": "Done."}, "Unknown key 'think_text'"),
        ({"rotation": "none", "conditions": [{"name": "R2T", "waits": 1}]}, "a `name` of its own"),
        ({"model": None}, "pass --model"),
        ({"conditions": [{"scale": list(range(99)), "max_pairs": list(range(2, 99))}]}, "the limit is"),
        ({"modes": ["bass"]}, "Did you mean 'base'"),
        ({"hold_out": "problems"}, "Did you mean 'problem'"),
        ({"model_args": {"scale": 2}}, "Drop scale"),
        ({"tasks": [{"task": "r2t_aime25", "eval": False}]}, "nothing to score"),
    ],
)
def test_a_bad_condition_or_key_names_its_fault(tmp_path, changes, message):
    for name in ("a.py", "b.py"):
        (tmp_path / name).write_text("def f(e_in, rotation):\n    return e_in\n")
    with pytest.raises(R2TError, match=message):
        conditions(tmp_path, **changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"modes": ["reasoning"]}, "fitted for base mode"),
        ({"rotation": None}, "hold_out: problem"),
        ({"rotation": "absent.safetensors"}, "absent.safetensors"),
        ({"conditions": [{"primer": "absent.py:f"}]}, "does not exist"),
        ({"rotation": None, "hold_out": "problem", "pairs": "dataset_means"}, "needs 2 benchmarks"),
    ],
)
def test_what_could_not_run_is_refused_before_anything_is_written(tmp_path, capsys, changes, message):
    assert run_study(tmp_path, **changes) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_condition_added_to_a_finished_study_is_the_only_one_probed_and_run(tmp_path, probed):
    with tiny.generated() as first:
        assert run_study(tmp_path) == 0
    before = cells_of(tmp_path)
    with tiny.generated() as second:
        assert run_study(tmp_path, conditions=[{"scale": [1, 2]}]) == 0
    after, manifest = cells_of(tmp_path), Manifest.load(tmp_path / "out")

    assert (len(first), len(second)) == (2 * PROBLEMS, PROBLEMS)
    assert [spec.scale for spec in probed] == [1, 2]
    assert list(manifest.probes["base"]) == ["R2T", "scale=2"]
    assert {name: after[name] for name in before} == before
    assert manifest.reused_rotations == {"base": tiny.DEMO_ROTATIONS["base"]}
    usual = {each.context.prompt: each.context.primer.vectors for each in first if each.context.primer}
    for request in second:
        np.testing.assert_allclose(request.context.primer.vectors, 2 * usual[request.context.prompt], rtol=1e-6)


def test_a_derailed_condition_is_left_out_unless_it_is_asked_for(tmp_path, probed, capsys):
    with tiny.generated() as requests:
        assert run_study(tmp_path, controls=["mean", "random"]) == 0
    assert [cell.status for cell in cells_of(tmp_path).values()] == ["finished", "finished", "derailed", "finished"]
    assert len(requests) == 3 * PROBLEMS
    assert "Base+mean derails the model" in capsys.readouterr().err
    assert run_study(tmp_path, controls=["mean", "random"], run_derailed=True) == 0
    assert cells_of(tmp_path)["mean"].status == "finished"
    assert Manifest.load(tmp_path / "out").probes["base"]["mean"].derailed
    assert [spec.primer for spec in probed] == ["rotated", "mean", "random"]


def test_one_file_is_enough_and_no_problem_is_primed_with_its_own_pair(tmp_path):
    assert run_study(tmp_path, rotation=None, hold_out="problem", limit=5) == 0
    manifest, record = Manifest.load(tmp_path / "out"), output_of(tmp_path, "R2T")[0]["config"]["r2t"]
    assert len(Rotation.load(tmp_path / "out" / manifest.rotations["base"]).inputs) == 5
    assert (manifest.hold_out, record["hold_out"], record["tasks"]["r2t_custom"]["rows_used"]) == (
        "problem",
        "problem",
        4,
    )
    assert list(manifest.models) == ["base"]


def test_a_task_that_is_only_fitted_on_has_no_cells(tmp_path):
    tasks = [{"problems": tiny.DEMO_PROBLEMS["sums"], "fit": False}]
    tasks.append({"problems": tiny.DEMO_PROBLEMS["digits"], "eval": False})
    assert run_study(tmp_path, rotation=None, tasks=tasks) == 0
    manifest = Manifest.load(tmp_path / "out")
    sources = Rotation.load(tmp_path / "out" / manifest.rotations["base"]).provenance.sources
    assert ({cell.task for cell in manifest.cells}, [source.label for source in sources]) == ({"sums"}, ["digits"])


def test_editing_a_users_function_or_what_it_reads_never_serves_an_old_answer(tmp_path):
    source = "def twice(e_in, rotation):\n    return [rotation.apply(e_in)] * int(open({!r}).read())\n"
    (tmp_path / "mine.py").write_text(source.format(str(tmp_path / "count")))
    lengths = []
    for count in (2, 2, 3):
        (tmp_path / "count").write_text(str(count))
        with tiny.generated() as requests:
            assert run_study(tmp_path, conditions=[{"primer": "mine.py:twice"}], run_derailed=True) == 0
        lengths.append([len(each.context.primer.vectors) for each in requests[-PROBLEMS:]])
    assert lengths == [[2] * PROBLEMS, [], [3] * PROBLEMS]


def test_a_control_whose_context_is_the_baselines_is_not_generated(tmp_path, checkpoint):
    model = checkpoint("qwen3", template=tiny.HYBRID_TEMPLATE.replace("</think>\n\n", "</think>"))
    tiny.random_rotation().save(tmp_path / "random.safetensors")
    changes = {"model": model, "rotation": "random.safetensors", "gen_kwargs": {"max_gen_toks": 4}}
    entries = [{"primer": "empty", "layout": ["closed", "open"]}]
    with tiny.generated() as requests:
        assert run_study(tmp_path, conditions=entries, run_derailed=True, **changes) == 0
    statuses = {name: cell.status for name, cell in cells_of(tmp_path).items()}
    assert statuses == {"baseline": "finished", "R2T": "finished", "empty": "same", "empty, layout=open": "finished"}
    assert len(requests) == 3 * PROBLEMS


def test_a_condition_may_bring_its_own_rotation_and_the_system_instruction_reaches_every_prompt(tmp_path):
    whole = Rotation.load(tiny.DEMO_ROTATIONS["base"])
    part = whole.select(tuple(range(0, len(whole.inputs), 2)))
    part.save(tmp_path / "half.safetensors")
    entries = [{"rotation": "half.safetensors"}]
    assert run_study(tmp_path, conditions=entries, system_instruction="Be brief.", run_derailed=True) == 0
    for name, rotation in [("R2T", whole), ("rotation=half", part)]:
        results, samples = output_of(tmp_path, name)
        assert results["config"]["r2t"]["rotation_digest"] == rotation.digest
        assert "Be brief." in samples[0]["arguments"]["gen_args_0"]["arg_0"]
        assert "--system_instruction 'Be brief.'" in cells_of(tmp_path)[name].command


def test_baselines_and_r2t_of_every_mode_run_before_any_control(tmp_path):
    saved, save = [], Manifest.save

    def note(manifest, folder):
        saved.extend(cell.key for cell in manifest.cells if cell.status == "finished" and cell.key not in saved)
        save(manifest, folder)

    with mock.patch.object(Manifest, "save", note):
        assert run_study(tmp_path, modes=None, rotation=tiny.DEMO_ROTATIONS, controls=["random"], limit=2) == 0
    assert [condition for _, _, condition in saved] == ["baseline", "R2T", "baseline", "R2T", "random", "random"]
