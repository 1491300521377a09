"""How many workers a rank starts, on a mock machine with 32 cores and 1 TiB."""

import os

import pytest

from r2t_lmeval import runtime
from r2t_lmeval.scoring.executor import sandbox

GIB = 1 << 30


@pytest.fixture(autouse=True)
def groups(tmp_path, monkeypatch):
    """The folder of the machine's control groups, none of which has a limit yet."""
    (tmp_path / "own").write_text("0::/job/step\n4:memory:/job\n3:cpu,cpuacct:/job\n")
    for folder in ("job/step", "memory/job", "cpu,cpuacct/job"):
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.setattr(sandbox, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(sandbox, "_CONTROL_GROUPS", tmp_path)
    monkeypatch.setattr(os, "sysconf", lambda _: 1 << 20)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32), raising=False)
    for name in runtime.LOCAL_RANK_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    return tmp_path


@pytest.mark.parametrize(
    ("limits", "gibibytes", "workers"),
    [
        ({}, 4, 32),
        ({"job/memory.max": 2 * GIB, "job/step/memory.max": "max"}, 1, 1),
        ({"memory/job/memory.limit_in_bytes": 16 * GIB}, 4, 3),
        ({"job/cpu.max": "400000 100000", "job/step/cpu.max": "max 100000"}, 4, 4),
        ({"job/cpu.max": "50000 100000"}, 4, 1),
        ({"cpu,cpuacct/job/cpu.cfs_quota_us": 200000, "cpu,cpuacct/job/cpu.cfs_period_us": 100000}, 4, 2),
        ({"cpu,cpuacct/job/cpu.cfs_quota_us": -1, "cpu,cpuacct/job/cpu.cfs_period_us": 100000}, 4, 32),
    ],
)
def test_workers_together_stay_within_the_limits_of_the_container(groups, limits, gibibytes, workers):
    for name, limit in limits.items():
        (groups / name).write_text(f"{limit}\n")
    assert sandbox.check_memory() == gibibytes * GIB
    assert sandbox.default_workers() == workers


@pytest.mark.parametrize(
    ("variables", "workers"),
    [
        ({"LOCAL_WORLD_SIZE": "8"}, 4),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 8),
        ({"MPI_LOCALNRANKS": "64"}, 1),
        ({"SLURM_STEP_TASKS_PER_NODE": "2(x16),4"}, 8),
        ({"SLURM_STEP_TASKS_PER_NODE": "1(x16)", "LOCAL_WORLD_SIZE": "8"}, 4),
        ({"LOCAL_WORLD_SIZE": "", "MPI_LOCALNRANKS": "0", "WORLD_SIZE": "16"}, 32),
    ],
)
def test_ranks_share_the_machine(monkeypatch, variables, workers):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert sandbox.default_workers() == workers


def test_ranks_share_the_memory_but_a_check_keeps_its_limit(groups, monkeypatch):
    (groups / "job/memory.max").write_text(str(64 * GIB))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert sandbox.default_workers() == 3
    assert sandbox.check_memory() == 4 * GIB
