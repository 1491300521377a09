"""`lm_eval --model vllm-r2t` as a command, with vLLM in processes of its own."""

import json
import os
import subprocess
import sys
import time

import psutil
import pytest
import vllm_support as support

# isort: split
import tiny

GREEDY = ["--gen_kwargs", "do_sample=false,max_gen_toks=128"]
PROBLEMS = 12

pytestmark = pytest.mark.usefixtures("quick_harness")


def answers(results):
    return [sample["resps"] for sample in results["samples"]["r2t_custom"]]


def test_a_killed_run_leaves_no_worker_and_resumes(tmp_path):
    arguments = support.ON_A_CPU | {"pretrained": tiny.DEMO_MODEL, "rotation": tiny.DEMO_ROTATIONS["base"]}
    command = [sys.executable, "-m", "lm_eval", "--model", "vllm-r2t", "--tasks", "r2t_custom", *GREEDY]
    command += ["--model_args", json.dumps(arguments | {"max_num_seqs": 1}), "--limit", str(PROBLEMS)]
    command += ["--metadata", json.dumps({"problems": tiny.DEMO_PROBLEMS["sums"]}), "--use_cache", f"{tmp_path}/cache"]
    environment = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    with subprocess.Popen(command, env=environment) as run:
        try:
            while sum(tiny.count_saved(tmp_path).values()) <= PROBLEMS:  # Each problem's e_in comes first.
                assert run.poll() is None
                time.sleep(0.2)
            started = support.processes_of_vllm(psutil.Process(run.pid))
        finally:
            run.kill()
    assert len(started) == 3  # The engine, a worker and the watchdog.
    deadline = time.monotonic() + 60
    while any(map(support.is_running, started)) and time.monotonic() < deadline:
        time.sleep(0.2)
    survivors = list(filter(support.is_running, started))
    for process in survivors:
        process.kill()
    assert not survivors

    options = {"limit": PROBLEMS, "gen_kwargs": GREEDY[1]}
    with support.loaded(tiny.DEMO_MODEL, arguments["rotation"]) as model:
        resumed = tiny.evaluate(model, use_cache=f"{tmp_path}/cache", **options)
    record = resumed["config"]["r2t"]
    assert 0 < record["cached"] < record["primed"] == PROBLEMS
    assert answers(resumed) == answers(tiny.evaluate(tiny.load(tiny.DEMO_MODEL, arguments["rotation"]), **options))
