"""The GPU benchmark, rehearsed where there is no GPU."""

import json
import shutil
import sys

import pytest
import tiny
from simulated_gpu import simulated_gpu

from benchmarks import gpu
from benchmarks.drafting import tokens_per_step
from benchmarks.traces import made_up_traces
from r2t_lmeval.engines.paged.stepper import GraphRunner

pytestmark = pytest.mark.slow

# An offline machine has none of these.
WITHOUT_EXTRAS = """
import runpy, sys
sys.modules.update(dict.fromkeys(["bitsandbytes", "math_verify", "platformdirs", "sqlitedict", "torchvision", "uv"]))
runpy.run_module("benchmarks.gpu", run_name="__main__")
"""


def test_every_part_is_rehearsed_offline_from_a_plain_copy(tmp_path):
    for folder in ("benchmarks", "r2t_lmeval"):
        shutil.copytree(tiny.ROOT / folder, tmp_path / folder)
    offline = {"HF_HUB_OFFLINE": 1, "HF_HOME": tmp_path / "empty", "PYTHONPATH": tmp_path}
    tiny.run("python", "-c", WITHOUT_EXTRAS, "--rehearse", cwd=tmp_path, env=offline)
    results = json.loads((tmp_path / "gpu-benchmark.json").read_text())
    assert {name: part["status"] for name, part in results.items()} == dict.fromkeys(gpu.PARTS, "passed")
    for name, label in gpu.TARGETS:
        assert results[name]["figures"][label]["value"] > 0


def test_a_run_that_falls_back_fails_and_earlier_figures_stay(tmp_path, monkeypatch, caplog):
    for name in ("lm_eval", "r2t_lmeval"):
        caplog.set_level("WARNING", name)  # So that the benchmark's own levels are undone afterwards.
    output = tmp_path / "figures.json"

    def run(part):
        monkeypatch.setattr(sys, "argv", ["gpu", part, "--rehearse", "--device", "cuda", "--output", str(output)])
        gpu.main()

    with simulated_gpu() as device:
        run("drafting")
        assert device.replays > 0
        monkeypatch.setattr(GraphRunner, "_capture", None)
        with pytest.raises(SystemExit, match="failed: long"):
            run("long")
    results = json.loads(output.read_text())
    assert results["drafting"]["status"] == "passed"
    assert "meant for GraphRunner, and used EagerRunner" in results["long"]["status"]
    assert "times the floor" not in results["long"]["figures"]


def test_drafting_gains_as_much_on_made_up_traces_as_on_real_ones():
    assert tokens_per_step(made_up_traces(8, 4000), siblings=False) == pytest.approx(1.55, abs=0.05)
