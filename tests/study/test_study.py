import json
import resource
import shlex
import shutil
import signal
import subprocess
import time
import weakref

import pytest
import tiny
from studies import capable_model

from r2t_lmeval import R2TError, Rotation
from r2t_lmeval.analysis.manifest import Manifest
from r2t_lmeval.cli import main
from r2t_lmeval.engines.cache import Store
from r2t_lmeval.study.recipe import SIZE_LIMIT, load_recipe

pytestmark = pytest.mark.usefixtures("quick_harness")
RECIPE = f"""\
model: {tiny.DEMO_MODEL}
tasks:
  - problems: {tiny.DEMO_PROBLEMS["sums"]}
  - problems: {tiny.DEMO_PROBLEMS["digits"]}
limit: 9
repeats: 2
seed: 3
gen_kwargs: {{max_gen_toks: 100, temperature: 0.9, until: ["\\n\\n"]}}
controls: [random]
"""
GENERATIONS = 2 * 9 * 2 * 3 * 2  # Tasks, problems, samples, conditions and modes.


def study(*arguments):
    return main(["study", *map(str, arguments), "--device", "cpu"])


def outcomes(folder):
    """Every cell's answers and grades."""
    cells = Manifest.load(folder).cells
    return {c.folder: [(s["resps"], s["generations"]) for s in tiny.read_output(folder / c.folder)[1]] for c in cells}


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    path = tmp_path_factory.mktemp("study") / "recipe.yaml"
    path.write_text(RECIPE)
    return path


@pytest.fixture(scope="module")
def finished(recipe):
    assert study(recipe, "--output", recipe.parent / "out") == 0
    return recipe, recipe.parent / "out"


@pytest.fixture
def generated():
    with tiny.generated() as requests:
        yield requests


@pytest.mark.slow
def test_nothing_is_generated_twice_and_changed_settings_reuse_nothing(finished, tmp_path, generated):
    arguments = finished[0], "--output", tmp_path
    assert study(*arguments) == 0
    assert len(generated) == GENERATIONS  # The fit's traces are the Reasoning cells' first samples.
    files = {path: path.stat().st_mtime_ns for path in tmp_path.glob("cells/*/*/*")}
    assert study(*arguments) == 0
    assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("cells/*/*/*")} == files
    assert study(*arguments, "--repeats", 3) == 0
    assert len(generated) == GENERATIONS * 3 // 2
    generated.clear()
    assert study(*arguments, "--gen_kwargs", "temperature=1.1") == 0
    assert len(generated) == GENERATIONS
    assert outcomes(tmp_path) != outcomes(finished[1])


@pytest.mark.slow
def test_a_cells_command_repeats_it(finished):
    cell = next(c for c in Manifest.load(finished[1]).cells if c.key == ("sums", "base", "R2T"))
    words = shlex.split(cell.command)
    tiny.run(*words, cwd="/")
    rerun, samples = tiny.read_output(words[words.index("--output_path") + 1])
    results, expected = tiny.read_output(finished[1] / cell.folder)
    assert rerun["results"] == results["results"]
    assert [sample["resps"] for sample in samples] == [sample["resps"] for sample in expected]


@pytest.mark.slow
def test_a_study_that_is_killed_stopped_and_starved_of_disk_ends_with_the_same_results(finished, tmp_path, generated):
    command = tiny.command("r2t", "study", finished[0], "--output", tmp_path, "--device", "cpu")

    def allow_little_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))

    def heed_ctrl_c():
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # A shell's background job ignores it, and so would its children.

    starved = subprocess.run(command, capture_output=True, text=True, preexec_fn=allow_little_disk)
    assert starved.returncode == 1
    assert "continues from what was saved" in starved.stderr.splitlines()[-1]
    for cells, stop in [(1, signal.SIGKILL), (4, signal.SIGINT), (7, signal.SIGKILL)]:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, preexec_fn=heed_ctrl_c, **quiet) as process:
            while process.poll() is None and len(list(tmp_path.glob("cells/*/*"))) < cells:
                time.sleep(0.002)
            process.send_signal(stop)
        assert process.returncode != 0
    assert study(finished[0], "--output", tmp_path) == 0
    assert len(generated) <= GENERATIONS // 2
    assert outcomes(tmp_path) == outcomes(finished[1])


@pytest.mark.slow
def test_a_cell_that_could_not_be_written_is_an_error_and_is_written_next_time(finished, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr("lm_eval.loggers.evaluation_tracker.sanitize_list", None)  # lm-eval swallows what this raises.
        assert study(finished[0], "--output", tmp_path) == 1
    assert "disk full" in capsys.readouterr().err
    assert study(finished[0], "--output", tmp_path) == 0
    assert outcomes(tmp_path) == outcomes(finished[1])


@pytest.mark.slow
def test_two_processes_give_the_results_of_one(finished, tmp_path):
    done = tiny.launch_twice("r2t_lmeval", "study", finished[0], "--output", tmp_path)
    assert outcomes(tmp_path) == outcomes(finished[1])
    assert done.stdout.count("Full report:") == 1
    shares, prompt_embeddings = tiny.count_saved(tmp_path).values(), 2 * 2 * 9  # Each process embeds every prompt.
    assert len(shares) == 2
    findings = 2 * 2  # Only the first process probes.
    assert max(shares) < GENERATIONS < sum(shares) <= GENERATIONS + 2 * prompt_embeddings + findings


@pytest.mark.parametrize(
    ("name", "family", "templates"),
    [
        ("qwen3-4b", "qwen3", ["Qwen3-4B-Instruct-2507", "Qwen3-4B-Thinking-2507"]),
        ("phi-4", "phi3", ["phi-4", "Phi-4-reasoning-plus"]),
        ("gemma-4-e4b", "gemma-e4b", ["gemma-4-E4B-it"]),
        ("gemma-4-31b", "gemma-31b", ["gemma-4-31B-it"]),
    ],
)
@pytest.mark.slow
def test_the_papers_recipes_run_end_to_end(
    name, family, templates, checkpoint, executor, tmp_path, monkeypatch, pytestconfig
):
    """With the models' real templates where the outside data has them."""
    from r2t_lmeval.harness.model import CheckpointLM

    monkeypatch.setenv("R2T_DATA", str(tiny.write_benchmarks(tmp_path / "data")))
    paths = [
        pytestconfig.getoption("--outside-data") / "models" / template / "chat_template.jinja" for template in templates
    ]
    models = [checkpoint(family, seed=n, template=p.read_text() if p.exists() else None) for n, p in enumerate(paths)]
    loaded, alive, create = [], weakref.WeakSet(), CheckpointLM._create_model

    def create_alone(lm, **named):
        assert not alive
        loaded.append(named["pretrained"])
        create(lm, **named)
        alive.add(lm.model)

    monkeypatch.setattr(CheckpointLM, "_create_model", create_alone)
    arguments = ["--model", models[0], "--reasoning-model", models[-1], "--repeats", 2, "--limit", 2]
    with capable_model():
        assert study(name, "--output", tmp_path / "out", "--confirm_run_unsafe_code", *arguments) == 0

    assert loaded == (models if len(models) == 1 else [models[1], models[0], models[1]])  # The controls come last.
    manifest, tasks = Manifest.load(tmp_path / "out"), 5 if name == "gemma-4-e4b" else 4
    assert len(manifest.cells) == tasks * 2 * 6
    for cell in manifest.cells:
        if cell.status == "same":
            continue
        results, _ = tiny.read_output(tmp_path / "out" / cell.folder)
        assert results["results"][cell.task]["acc,none"] == (0.5 if cell.task == "r2t_mathvision" else 1)
        assert results["config"]["r2t"]["solver"] == cell.arguments.get("solver")
        assert ("quantize=nf4" in cell.command) == (name == "gemma-4-31b")
    fitted = Rotation.load(tmp_path / "out" / manifest.rotations["base"]).benchmarks
    assert set(fitted) == {"aime25", "aime26", "gpqa_diamond", "bigcodebench"}
    assert "SECRET" not in (tmp_path / "out" / "report.html").read_text()


def test_the_recipes_hold_the_papers_table_2():
    table = {
        "qwen3-4b": [(0.7, 20, 0.8), (1.0, 20, 0.95)],
        "phi-4": [(None, None, None), (0.6, 20, 0.95)],
        "gemma-4-e4b": [(1.0, 64, 0.95)] * 2,
        "gemma-4-31b": [(1.0, 64, 0.95)] * 2,
    }
    for name, rows in table.items():
        settings = [load_recipe(name).options_for(mode).gen_kwargs for mode in ("base", "reasoning")]
        assert [tuple(map(each.get, ("temperature", "top_k", "top_p"))) for each in settings] == rows


def test_a_dry_run_prints_the_plan_and_writes_nothing(recipe, tmp_path, capsys, monkeypatch):
    monkeypatch.delattr("r2t_lmeval.harness.model.CheckpointLM.__init__")
    assert study(recipe, "--output", tmp_path / "out", "--dry-run") == 0
    assert f"12 cells, {GENERATIONS} answers" in capsys.readouterr().out
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_template_with_todays_date_keeps_the_studys_first_day(checkpoint, tmp_path):
    model = checkpoint("qwen3", template="{{ strftime_now('%Y') }}" + tiny.HYBRID_TEMPLATE)
    for name in "ab":
        (tmp_path / f"{name}.csv").write_text(f"problem,answer\n{name}1,7\n{name}2,7\n")
    (tmp_path / "r.yaml").write_text(
        json.dumps({"model": model, "tasks": [{"problems": "a.csv"}, {"problems": "b.csv"}]})
    )
    Store.for_rank(tmp_path / "cache", 0).setdefault("chat_date", "1999-12-31")
    with capable_model():
        assert study(tmp_path / "r.yaml", "--output", tmp_path) == 0
    for cell in Manifest.load(tmp_path).cells:
        assert tiny.read_output(tmp_path / cell.folder)[1][0]["arguments"]["gen_args_0"]["arg_0"].startswith("1999")
        assert "chat_date=1999-12-31" in cell.command


def test_recipes_as_editors_save_them(tmp_path):
    (tmp_path / "r.yaml").write_text(RECIPE)
    clean = load_recipe(str(tmp_path / "r.yaml"))
    typed = "# A title\n\n" + RECIPE.replace("model:", "Model :").replace("gen_kwargs", "Gen-Kwargs") + "note:\n\n"
    (tmp_path / "r.yaml").write_bytes(typed.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_recipe(str(tmp_path / "r.yaml")).file == clean.file


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (RECIPE.replace("repeats", "repeets"), "Did you mean 'repeats'"),
        (RECIPE.replace("- problems", "- problem", 1), "Did you mean 'problems'"),
        (RECIPE.replace("[random]", "[randum]"), "Did you mean 'random'"),
        (RECIPE.replace("repeats: 2", "repeats: two"), "whole number"),
        (RECIPE + "seed: 4\n", "twice"),
        (RECIPE.replace("toks: 100", "toks: 32,768"), "`768` in line 8 has no value"),
        (RECIPE.replace("temperature: 0.9", "temperature:0.9"), "a space after each colon"),
        (RECIPE + "note: &a x\nlayout: *a\n", "alias"),
        (RECIPE.replace("  - ", "\t- "), "line 3"),
        (RECIPE[:-4], "not valid YAML"),
        ("", "key: value"),
        (RECIPE + "#" * SIZE_LIMIT, "limit"),
    ],
    ids=lambda value: value[-12:],
)
def test_a_bad_recipe_names_its_fault(tmp_path, text, message):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(R2TError, match=message):
        load_recipe(str(tmp_path / "r.yaml"))


def test_a_study_with_nothing_to_leave_out_is_refused_at_once(tmp_path, capsys):
    (tmp_path / "r.yaml").write_text(RECIPE.replace(f"  - problems: {tiny.DEMO_PROBLEMS['digits']}\n", ""))
    assert study(tmp_path / "r.yaml", "--output", tmp_path, "--dry-run") == 1
    assert "never primed with its own problems" in capsys.readouterr().err


@pytest.mark.slow
def test_a_dry_run_finds_what_would_fail_hours_in(recipe, checkpoint, tmp_path, capsys):
    empty = shutil.copytree(tiny.DEMO_MODEL, tmp_path / "empty", ignore=shutil.ignore_patterns("*.safetensors"))
    thinker = checkpoint("qwen3", template="{{ messages[0].content }}<think>\n")
    (tmp_path / "group.yaml").write_text("group: mine\ntask: [r2t_aime25]\n")
    (tmp_path / "grouped.yml").write_text(f"model: {tiny.DEMO_MODEL}\ninclude_path: .\ntasks: [mine]\n")
    for arguments, message in [
        ([recipe, "--model_args", "engine=pagd"], "Did you mean 'paged'"),
        ([recipe, "--model_args", "batch_size=4"], "pass --batch_size"),
        ([recipe, "--batch_size", "abc"], "whole number"),
        ([recipe, "--metadata", "repeats=4"], "--repeats"),
        ([recipe, "--gen_kwargs", "topp=1"], "Did you mean 'top_p'"),
        ([recipe, "--model", empty, "--reasoning-model", tiny.DEMO_MODEL], "no weights"),
        ([recipe, "--model", thinker], "no Base mode"),
        ([tmp_path / "grouped.yml"], "is a group"),
    ]:
        assert study(*arguments, "--output", tmp_path / "out", "--dry-run") == 1
        assert message in capsys.readouterr().err


@pytest.mark.slow
def test_changed_data_is_scored_again(tmp_path):
    for name in ("sums", "digits"):
        shutil.copy(tiny.DEMO_PROBLEMS[name], tmp_path)
    (tmp_path / "r.yaml").write_text(RECIPE.replace(f"{tiny.DEMO / 'problems'}/", "").replace("[random]", "[]"))
    scores = []
    for _ in range(2):
        assert study(tmp_path / "r.yaml", "--output", tmp_path / "out") == 0
        scores.append(tiny.read_output(tmp_path / "out/cells/sums/reasoning-baseline")[1][0]["acc"])
        path = tmp_path / "sums.jsonl"
        path.write_text(path.read_text().replace('"answer": ', '"answer": 9', 1))
    assert scores == [1, 0]
