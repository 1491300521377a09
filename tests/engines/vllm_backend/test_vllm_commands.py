"""`r2t fit`, `r2t probe` and `r2t study` with `--backend vllm`."""

import json
import shutil

import numpy as np
import pytest
import vllm_support as support

# isort: split
import tiny
from studies import cells_of, output_of, run_study

from r2t_lmeval import Rotation
from r2t_lmeval.cli import main

pytestmark = pytest.mark.slow
GREEDY = {"max_gen_toks": 100, "do_sample": False}


@pytest.mark.usefixtures("quick_harness")
def test_a_study_gives_the_answers_that_it_gives_on_transformers(tmp_path):
    answers = {}
    for backend, model_args in [("hf", {}), ("vllm", support.ON_A_CPU)]:
        folder = tmp_path / backend
        folder.mkdir()
        assert run_study(folder, backend=backend, model_args=model_args, gen_kwargs=GREEDY, limit=3) == 0
        results, samples = output_of(folder, "R2T")
        answers[backend] = [sample["resps"] for sample in samples]
        assert results["config"]["r2t"]["backend"] == backend
        assert f"--model {backend}-r2t " in cells_of(folder)["R2T"].command
    assert answers["vllm"] == answers["hf"]


def test_a_fit_equals_that_on_transformers_and_can_be_probed(tmp_path, capsys):
    common = ["--model", tiny.DEMO_MODEL, "--problems", tiny.DEMO_PROBLEMS["sums"], "--limit", "3"]
    common += ["--gen_kwargs", json.dumps(GREEDY), "--use_cache", str(tmp_path / "cache")]
    on_vllm = ["--backend", "vllm", "--model_args", json.dumps(support.ON_A_CPU)]
    thinker = shutil.copytree(tiny.DEMO_MODEL, tmp_path / "thinker")  # So that a second checkpoint is loaded.
    fit = ["fit", *common, "--mode", "base", "--reasoning-model", str(thinker)]
    assert main([*fit, "--output", str(tmp_path / "hf")]) == 0
    assert main([*fit, "--output", str(tmp_path / "vllm"), *on_vllm]) == 0
    expected, fitted = Rotation.load(tmp_path / "hf"), Rotation.load(tmp_path / "vllm")
    np.testing.assert_allclose([fitted.inputs, fitted.thinking], [expected.inputs, expected.thinking], atol=1e-4)
    assert not np.array_equal(fitted.thinking, expected.thinking), "They came from the cache of hf."
    assert main(["probe", *common, "--rotation", str(tmp_path / "vllm")]) == 0
    capsys.readouterr()
    assert main(["probe", *common, "--rotation", str(tmp_path / "hf"), "--json", "--limit", "1", *on_vllm]) == 0
    assert json.loads(capsys.readouterr().out)["primers"]["rotated"]["derailed"] is False
