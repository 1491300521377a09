import json
from unittest import mock

import pytest
import tiny
from studies import probe_finds

from r2t_lmeval import Rotation
from r2t_lmeval.cli import main
from r2t_lmeval.method import probe as probing

NAMES = ["rotated", "soft", "mean", "input", "random", "shuffled", "empty"]


@pytest.fixture
def probe(tmp_path, monkeypatch, capsys):
    """Runs `r2t probe` on the demo model. Gives what it printed, or its error."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def run(*arguments, rotation=tiny.DEMO_ROTATIONS["base"]):
        status = main(["probe", *map(str, ["--model", tiny.DEMO_MODEL, "--rotation", rotation, *arguments])])
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return run


@pytest.mark.parametrize("mode", ["base", "reasoning"])
def test_the_demo_model_is_fluent_under_every_primer(probe, mode):
    report = json.loads(probe("--json", rotation=tiny.DEMO_ROTATIONS[mode]))
    assert (report["mode"], report["hold_out"]) == (mode, "benchmark")
    assert {name: each["derailed"] for name, each in report["primers"].items()} == dict.fromkeys(NAMES, False)
    table = probe(rotation=tiny.DEMO_ROTATIONS[mode]).splitlines()
    assert [line.split()[:2] for line in table[3:10]] == [[name, "fluent"] for name in NAMES]


def test_its_first_words_are_those_of_a_run_with_the_same_arguments(probe, tmp_path):
    (tmp_path / "mine.py").write_text("def far(e_in, rotation):\n    return 40 * rotation.apply(e_in)\n")
    primer = f"{tmp_path}/mine.py:far"
    arguments = ["--problems", tiny.DEMO_PROBLEMS["sums"], "--model_args", f"primer={primer},scale=0.5", "--json"]
    findings = json.loads(probe(*arguments))["primers"]
    assert list(findings) == [*NAMES, primer]
    assert findings[primer]["norm"] > 3 * findings["rotated"]["norm"]
    model = tiny.load(tiny.DEMO_MODEL, tiny.DEMO_ROTATIONS["base"], scale=0.5)
    samples = tiny.evaluate(model, limit=4, gen_kwargs={"max_gen_toks": 16})["samples"]["r2t_custom"]
    assert sorted(findings["rotated"]["first_words"]) == sorted(sample["resps"][0][0].strip() for sample in samples)


def test_a_rotation_of_one_benchmark_is_probed_on_it_unless_that_is_forbidden(probe, tmp_path):
    whole = Rotation.load(tiny.DEMO_ROTATIONS["base"])
    benchmark = next(source.benchmark for source in whole.provenance.sources if source.label == "balances")
    whole.select(tuple(whole.benchmarks[benchmark])).save(tmp_path / "one")
    assert json.loads(probe("--json", rotation=tmp_path / "one"))["hold_out"] == "problem"
    assert "Too few rows" in probe("--model_args", "hold_out=benchmark", rotation=tmp_path / "one")


def test_what_cannot_be_probed_is_refused_before_the_weights_load(probe, tmp_path, monkeypatch):
    monkeypatch.delattr("r2t_lmeval.harness.model.CheckpointLM.__init__")
    tiny.random_rotation(width=8).save(tmp_path / "narrow")
    assert "has width 8" in probe(rotation=tmp_path / "narrow")
    assert "fitted for base mode" in probe("--mode", "reasoning")
    assert "Did you mean 'open'" in probe("--model_args", "layout=opn")
    assert "Drop rotation" in probe("--model_args", "rotation=x")
    assert "vllm" in probe("--backend", "vllm", "--model_args", "engine=paged")


def test_each_primers_state_measures_worst_text_and_repair_are_shown(probe):
    sink = {"sink": 0.91, "drop_outliers": 32, "first_words": ["+3+3+3+3", "Fine."]}
    verdicts = {"rotated": {"derailed": True, "kl": 7.25, **sink}, "mean": {"disturbed": True, "kl": 0.31}}
    with probe_finds(lambda spec: verdicts.get(spec.primer, {})), mock.patch.object(probing, "_repair", lambda *_: 32):
        printed = probe()
    rows = {line.split()[0]: line.split()[1:] for line in printed.splitlines()[3:10]}
    assert (rows["rotated"][:4], rows["rotated"][-1]) == (["derailed", "no", "7.25", "0.91"], "+3+3+3+3")
    assert (rows["mean"][:3], rows["random"][0]) == (["disturbed", "no", "0.31"], "fluent")
    assert "The mean primer disturbs the model" in printed
    assert "drop_outliers=32 removes that" in " ".join(printed.split())


def test_drop_outliers_changes_every_vector_and_json_has_its_kl(probe):
    usual, dropped = (json.loads(probe("--json", "--model_args", f"drop_outliers={count}")) for count in (0, 100))
    changed = [name for name in NAMES if usual["primers"][name]["kl"] != dropped["primers"][name]["kl"]]
    assert set(changed) >= set(NAMES) - {"empty"}
    assert "drop_outliers must be" in probe("--model_args", "drop_outliers=9999")
