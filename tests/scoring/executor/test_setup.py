"""The parts of the executor that run no code: set-up (with a stand-in for uv), refusals, caching and formats."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import uv

from r2t_lmeval.cli import main
from r2t_lmeval.digest import digest
from r2t_lmeval.errors import R2TError
from r2t_lmeval.scoring.executor import (
    FAILURE_SECONDS,
    INSTRUCTION,
    CanonicalCache,
    Verdict,
    build_environment,
    check_ready,
    environment,
    environment_identity,
    official_samples,
    prompt,
    sandbox,
)
from r2t_lmeval.scoring.executor.environment import ALLOW_MINIMAL, Environment, open_environment
from r2t_lmeval.scoring.executor.pool import Program
from r2t_lmeval.scoring.executor.sandbox import NO_SANDBOX

# It also stands in for the environment's Python, whose fourth argument is where NLTK's data goes.
FAKE_UV = """#!/bin/sh
python() {
    if test "$UV_PYTHON_PREFERENCE" = only-managed; then echo "${MANAGED_PYTHON:-$0}"; else echo "${PYTHON:-$0}"; fi
}
case $1 in
    venv) echo >> "$XDG_CACHE_HOME/builds"; mkdir -p "$5/bin"; ln -s "$(python)" "$5/bin/python"; sleep 0.05 ;;
    -s) ;;
    pip) test -z "$NO_INDEX" ;;
    *) test -z "$4" || { test -z "$NO_NLTK" && mkdir -p "$4"; } ;;
esac
"""


def write_program(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return str(path)


@pytest.fixture(autouse=True)
def builds(tmp_path, monkeypatch):
    """An empty cache folder, and a function that counts the builds in it."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv(ALLOW_MINIMAL, raising=False)
    monkeypatch.setenv(NO_SANDBOX, "1")
    for name in ("PYTHON", "MANAGED_PYTHON", "UV_PYTHON_PREFERENCE"):
        monkeypatch.delenv(name, raising=False)
    fake_uv = write_program(tmp_path / "fake-uv", FAKE_UV)
    monkeypatch.setattr(uv, "find_uv_bin", lambda: fake_uv)
    return lambda: len((tmp_path / "builds").read_text())


def test_concurrent_and_repeated_set_ups_build_once(builds):
    with ThreadPoolExecutor(3) as threads:
        folders = set(threads.map(build_environment, [False] * 3))
    assert folders == {build_environment()}
    assert builds() == 1


def test_minimal_upgrades_to_full_which_satisfies_minimal(builds):
    for minimal, expected in [(True, 1), (True, 1), (False, 2), (True, 2)]:
        build_environment(minimal)
        assert builds() == expected
    with open_environment() as built:
        assert not built.minimal


def test_minimal_environment_scores_only_when_allowed(monkeypatch):
    build_environment(minimal=True)
    with pytest.raises(R2TError, match=f"minimal.*{ALLOW_MINIMAL}=1"):
        check_ready()
    monkeypatch.setenv(ALLOW_MINIMAL, "1")
    with open_environment() as built:
        assert built.minimal


def test_interrupted_build_is_refused_then_redone(builds, monkeypatch):
    folder = build_environment(minimal=True)
    (folder / "debris").touch()
    monkeypatch.setenv("NO_INDEX", "1")
    with pytest.raises(R2TError, match="Installing the libraries failed"):
        build_environment()
    with pytest.raises(R2TError, match=r"missing.*r2t setup-bigcodebench"):
        check_ready()
    monkeypatch.delenv("NO_INDEX")
    build_environment()
    assert builds() == 3
    assert not (folder / "debris").exists()


def test_changed_pins_or_a_lost_interpreter_rebuild(builds, tmp_path, monkeypatch):
    folder = build_environment()
    (tmp_path / "pins.txt").write_text("numpy==1.21.3\n")
    monkeypatch.setattr(environment, "PINS", tmp_path / "pins.txt")
    with pytest.raises(R2TError, match="out of date"):
        check_ready()
    build_environment()
    (folder / "bin/python").unlink()
    build_environment()
    assert builds() == 3


def test_set_up_goes_on_without_nltk_data_and_fetches_it_next_time(builds, monkeypatch, capsys):
    monkeypatch.setenv("NO_NLTK", "1")
    folder = build_environment()
    assert "Going on without it" in capsys.readouterr().err
    assert not (folder / "nltk_data").exists()
    monkeypatch.delenv("NO_NLTK")
    build_environment()
    assert (folder / "nltk_data").is_dir()
    assert builds() == 1


def test_scoring_without_a_sandbox_is_refused_with_the_opt_out(tmp_path, monkeypatch):
    build_environment()
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv(NO_SANDBOX, "0")
    write_program(tmp_path / "bwrap", "#!/bin/sh\necho No permissions >&2; exit 1")
    with pytest.raises(R2TError, match=f"(?s)No permissions.*{NO_SANDBOX}=1"):
        check_ready()


@pytest.mark.parametrize(
    ("system", "message", "cure"),
    [
        ("linux", None, "conda install -c conda-forge bubblewrap"),
        ("darwin", None, "only on Linux"),
        ("linux", "setting up uid map: Permission denied", 'profile r2t-bwrap "{bwrap}" flags=(unconfined)'),
        ("linux", "loopback: Failed RTM_NEWADDR: Operation not permitted", "AppArmor rule of Ubuntu 24.04"),
        ("linux", "Can't mount proc on /newroot/proc: Operation not permitted", "masks parts of /proc"),
        ("linux", "Failed to make / slave: Permission denied", "forbids mounts"),
        ("linux", "No permissions to create a new namespace", "user.max_user_namespaces"),
        ("linux", "Unknown option --as-pid-1", "too old"),
        ("linux", "something new", "something new"),
    ],
)
def test_set_up_names_the_cure_before_it_builds_anything(tmp_path, monkeypatch, capsys, system, message, cure):
    monkeypatch.delenv(NO_SANDBOX)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sandbox, "sys", SimpleNamespace(platform=system))
    if message:
        write_program(tmp_path / "bwrap", f'#!/bin/sh\necho "bwrap: {message}" >&2; exit 1')
    assert main(["setup-bigcodebench"])
    said = capsys.readouterr().err
    assert cure.format(bwrap=tmp_path / "bwrap") in said
    assert f"{NO_SANDBOX}=1" in said
    assert not (tmp_path / "builds").exists()


@pytest.mark.parametrize(
    ("script", "fault"),
    [
        ('test "$1" = -I || { echo no libpython >&2; exit 127; }', "does not start in the sandbox: no libpython"),
        ('test "$1" = -s || echo /lib-dynload/_sqlite3.cpython-310.so', "cannot import _sqlite3"),
    ],
)
def test_python_that_fails_in_the_sandbox_is_not_picked_again(builds, tmp_path, monkeypatch, script, fault):
    broken = write_program(tmp_path / "broken-python", f"#!/bin/sh\n{script}")
    monkeypatch.setenv("PYTHON", broken)
    monkeypatch.setenv("MANAGED_PYTHON", broken)
    monkeypatch.setenv("NO_INDEX", "1")  # The refusal comes before the libraries.
    with pytest.raises(R2TError, match=f"(?s){fault}.*another Python 3.10"):
        build_environment()

    monkeypatch.delenv("MANAGED_PYTHON")
    monkeypatch.delenv("NO_INDEX")
    python = build_environment() / "bin/python"
    assert python.resolve() == tmp_path / "fake-uv"

    python.unlink()
    python.symlink_to(broken)
    build_environment()
    assert python.resolve() == tmp_path / "fake-uv"


def test_environment_of_the_first_release_is_still_current(builds):
    record = {
        "recipe": "a242ad4569b8b169bac20c951e50ee61721adbc625961a5f4801e67017f3c8be",
        "minimal": False,
        "build_id": "first",
    }
    (build_environment() / "r2t-build.json").write_text(json.dumps(record))
    build_environment()
    assert builds() == 1
    assert environment_identity() == digest("first", True)


def test_canonical_passes_are_kept_and_failures_expire(monkeypatch):
    cache = CanonicalCache(Environment("recipe", False, "first"), 240)
    good, flaky = Program("good", "test", "f"), Program("flaky", "test", "f")
    cache.put(good, "pass")
    cache.put(flaky, "timeout")
    assert [cache.get(good), cache.get(flaky)] == ["pass", "timeout"]
    later = time.time() + FAILURE_SECONDS + 1
    monkeypatch.setattr(time, "time", lambda: later)
    assert [cache.get(good), cache.get(flaky)] == ["pass", None]
    assert CanonicalCache(Environment("recipe", False, "second"), 240).get(good) is None
    assert CanonicalCache(Environment("recipe", False, "first"), 1).get(good) is None


def test_prompts():
    row = {"instruct_prompt": "\nAdd.\n", "complete_prompt": "def add():\n"}
    assert prompt(row, "instruct") == f"{INSTRUCTION}\nAdd.\n"
    assert prompt(row, "complete") == f"{INSTRUCTION}\n```\ndef add():\n```\n"
    with pytest.raises(R2TError, match="'hard'"):
        prompt(row, "hard")


def test_official_samples_hold_one_line_for_each_sample():
    verdicts = [Verdict(True, "pass", "a = '\u2028'\nb = 2", False), Verdict(False, "fail", "", False)]
    lines = official_samples(["T/1", "T/1"], verdicts).splitlines()
    assert list(map(json.loads, lines)) == [{"task_id": "T/1", "solution": v.solution} for v in verdicts]


def test_import_is_light():
    script = "import sys, r2t_lmeval.scoring.executor; print({'torch', 'lm_eval', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
