"""The real executor, in its real sandbox."""

import os
import socket
import subprocess
import sys
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path

import executor_support
import pytest
from executor_support import TASK, answer, read_rows, solution, status

from r2t_lmeval.errors import R2TError
from r2t_lmeval.scoring.executor import check_ready, pool, sandbox, score
from r2t_lmeval.scoring.executor.pool import Connection, Pool, Program
from r2t_lmeval.scoring.executor.sandbox import NO_SANDBOX

environment = executor_support.environment
worker = executor_support.worker


def is_running(marker):
    for command_line in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if marker.encode() in command_line.read_bytes():
                return True
    return False


def unique_seconds():
    return f"60.{uuid.uuid4().int}"


@pytest.fixture(scope="module", autouse=True)
def small_memory_and_a_secret(environment):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("R2T_TEST_SECRET", "secret")
        patch.setattr(sandbox, "CHECK_MEMORY", 600 << 20)
        yield


@pytest.fixture
def fake_worker(monkeypatch, tmp_path):
    def use(script):
        (tmp_path / "fake.py").write_text(script)
        monkeypatch.setattr(pool, "WORKER", tmp_path / "fake.py")

    return use


@pytest.mark.slow
def test_score_keeps_order_checks_duplicates_once_and_blames_the_right_party(monkeypatch):
    checked = []
    check = Connection.check
    monkeypatch.setattr(Connection, "check", lambda *arguments: checked.append(arguments[1]) or check(*arguments))
    impossible = TASK | {"test": "import no_such_library\n" + TASK["test"]}
    right = answer(result="math.floor(42.5)")  # Calibration supplies the import.
    submissions = [(TASK, text) for text in (right, answer(result="41"), "", right, "Well? " + right)]

    verdicts = score([*submissions, (impossible, right)], workers=2)

    assert [verdict.status for verdict in verdicts] == ["pass", "fail", "fail", "pass", "pass", "fail"]
    assert [verdict.passed for verdict in verdicts] == [True, False, False, True, True, False]
    assert [verdict.environment_fault for verdict in verdicts] == [False] * 5 + [True]
    assert verdicts[0].solution == solution(result="math.floor(42.5)")
    assert len(checked) == len(set(checked))


@pytest.mark.slow
def test_real_tasks_get_their_published_verdicts(shared):
    tasks = read_rows(shared / "data/bigcodebench.jsonl.gz")
    published = read_rows(shared / "bigcodebench/qwen2.5-coder-7b-instruct_instruct.jsonl.gz")
    # Tasks that need no more than the minimal environment.
    samples = [published[f"BigCodeBench/{number}"] for number in (119, 204, 255, 306, 391, 510, 629, 714, 918, 1122)]

    verdicts = score([(tasks[sample["task_id"]], sample["raw_solution"]) for sample in samples], workers=2)

    assert [verdict.status for verdict in verdicts] == [sample["status"] for sample in samples]
    assert [verdict.solution for verdict in verdicts] == [sample["solution"] for sample in samples]
    assert {verdict.passed for verdict in verdicts} == {True, False}
    assert not any(verdict.environment_fault for verdict in verdicts)


def test_right_code_after_long_prose_passes():
    prose = "".join(f"Step {number}: let us think it over.\n" for number in range(3000))
    assert score([(TASK, prose + answer())])[0].passed


def test_nothing_to_score_and_no_workers():
    assert score([]) == []
    with pytest.raises(R2TError, match="one or more"):
        score([(TASK, answer())], workers=0)


def test_second_readiness_check_starts_no_process(monkeypatch):
    check_ready()
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("started a process"))
    check_ready()


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("while True:\n    pass", "fail"),  # Officially, the alarm is an error in the test.
        ("import signal\nsignal.signal(signal.SIGALRM, signal.SIG_IGN)\nwhile True:\n    pass", "timeout"),
    ],
)
@pytest.mark.slow
def test_endless_loop_gets_a_verdict(worker, body, expected):
    assert status(worker, body, time_limit=0.1) == expected
    assert status(worker) == "pass"


@pytest.mark.parametrize(
    "body",
    [
        "hoard = []\nwhile True:\n    hoard.append(b'x' * 10**7)",
        "while True:\n    print('x' * 10**6)",
        "with open('/tmp/hoard', 'wb') as file:\n    while True:\n        file.write(b'x' * 10**7)",
        "for _ in range(3):\n    os.fork()\nhoard = b'x' * 150 * 10**6\ntime.sleep(60)",
    ],
    ids=["allocation", "printing", "file", "spread over processes"],
)
@pytest.mark.slow
def test_unbounded_memory_is_stopped_well_before_the_time_limit(worker, body):
    worker.start()
    request = pool._checking(Program.calibrated(TASK, solution(body)), 30)
    assert worker._exchange(request) == {"outcome": "over_limit", "clean": True}
    assert status(worker) == "pass"


def test_solution_over_the_memory_limit_fails(worker):
    assert status(worker, "hoard = b'x' * 10**9\ntime.sleep(1)") == "fail"


def test_output_to_any_descriptor_does_not_reach_the_results(worker):
    body = """\
for descriptor in (1, 2):
    for _ in range(200):
        os.write(descriptor, b'{"outcome": "done", "value": "pass", "clean": true}\\n' * 10**4)"""
    assert status(worker, body, result="41") == "fail"
    assert status(worker, body) == "pass"


def test_child_is_not_left_running(worker):
    marker = unique_seconds()
    body = f"assert os.system('setsid sleep {marker} &') == 0\ntime.sleep(0.1)"
    assert status(worker, body) == "pass"
    assert not is_running(marker)


def test_writes_outside_the_scratch_folders_go_nowhere(worker, tmp_path):
    assert status(worker, f"os.makedirs('{tmp_path}')\nopen('{tmp_path}/note', 'w')") in ("pass", "fail")
    assert not list(tmp_path.iterdir())
    for folder in ("'/'", "'/dev'", "'/usr'", "sys.prefix"):
        assert status(worker, f"assert not os.access({folder}, os.W_OK)") == "pass"
    assert status(worker, "open('/note', 'w')") == "fail"


def test_user_files_and_variables_are_hidden(worker):
    assert status(worker, f"assert not os.path.exists({__file__!r})") == "pass"
    assert status(worker, "assert 'R2T_TEST_SECRET' not in os.environ") == "pass"
    assert status(worker, "assert not os.listdir(os.path.expanduser('~'))") == "pass"


def test_loopback_port_of_the_host_is_out_of_reach(worker):
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert status(worker, f"socket.create_connection({server.getsockname()}, 2)") == "fail"
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    "body",
    [
        "for folder in ('/tmp', '/var/tmp', '/dev/shm', os.environ['HOME']):\n    os.mkdir(folder + '/mine')",
        "os.makedirs('/tmp/mine/locked')\nos.chmod('/tmp/mine', 0)",
        # Closing the server's end first keeps the port busy for a minute.
        "server = socket.socket()\nserver.bind(('127.0.0.1', 12345))\nserver.listen()\n"
        "client = socket.create_connection(('127.0.0.1', 12345))\nserver.accept()[0].close()",
        "assert not hasattr(math, 'mine')\nmath.mine = True",
    ],
    ids=["files", "locked folder", "port", "module"],
)
@pytest.mark.slow
def test_leftovers_do_not_reach_the_next_solution(worker, body):
    assert [status(worker, body), status(worker, body)] == ["pass", "pass"]


@pytest.mark.slow
def test_solution_that_kills_its_checker_fails_alone(worker):
    assert status(worker, "import posix\nposix.kill(os.getppid(), 9)") == "fail"
    assert status(worker) == "pass"


def test_sanitize_survives_characters_that_python_cannot_parse(worker):
    assert worker.sanitize("\0 \ud800\n" + answer(), "task_func") == solution()


def test_stalled_extraction_is_an_error_and_not_a_verdict(worker, monkeypatch):
    worker.start()
    monkeypatch.setattr(pool, "SANITIZE_SECONDS", 0)
    with pytest.raises(R2TError, match="did not finish"):
        worker.sanitize(answer(), "task_func")


@pytest.mark.slow
def test_dead_worker_is_replaced_and_the_solution_is_not_blamed(worker):
    worker.start()
    killer = threading.Timer(0.2, worker._process.kill)
    killer.start()
    assert status(worker, "time.sleep(0.6)") == "pass"
    killer.join()


def test_executor_that_breaks_during_a_run_is_an_error(worker, fake_worker):
    worker.start()
    fake_worker("raise ImportError('no matplotlib')")
    worker._process.kill()
    with pytest.raises(R2TError, match=r"(?s)executor is broken.*no matplotlib"):
        status(worker)
    worker.close()


def test_executor_that_passes_everything_is_an_error(fake_worker):
    fake_worker("""for _ in open(0): print('{"outcome": "done", "value": "pass", "clean": true}', flush=True)""")
    with pytest.raises(R2TError, match="a wrong solution gave 'pass'"):
        score([(TASK, answer())])


def test_executor_that_silently_starts_failing_is_an_error(environment, fake_worker):
    fake_worker(
        "import json\nvalues = iter(['code', 'pass'])\nfor _ in open(0):\n"
        "    print(json.dumps({'outcome': 'done', 'value': next(values, 'fail'), 'clean': True}), flush=True)"
    )
    results = {}
    with pytest.raises(R2TError, match="a right solution gave 'fail'"), Pool(environment, 1) as workers:
        results = workers.run(status, ["pass"], "Running")
    assert results == {"pass": "fail"}


@pytest.mark.slow
def test_killed_run_leaves_no_process():
    marker = unique_seconds()
    submission = (TASK, answer(f"os.system('sleep {marker}')"))
    script = f"from r2t_lmeval.scoring.executor import score; score([{submission!r}])"
    with subprocess.Popen([sys.executable], stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as run:
        run.stdin.write(script.encode())
        run.stdin.close()
        while not is_running(marker):
            assert run.poll() is None
            time.sleep(0.05)
        run.kill()
    deadline = time.monotonic() + 10
    while is_running(marker) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not is_running(marker)


@pytest.mark.slow
def test_opt_out_scores_and_cleans_up_without_its_own_sandbox():
    marker = unique_seconds()
    submissions = [(TASK, answer(f"os.system('setsid sleep {marker} &')")), (TASK, answer(result="41"))]
    script = (
        "import glob; from r2t_lmeval.scoring.executor import score\n"
        f"print([verdict.status for verdict in score({submissions!r}, workers=1)])\n"
        "print([name for name in glob.glob('/proc/[0-9]*/comm') if 'sleep' in open(name).read()])"
    )
    container = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"]
    variables = os.environ | {NO_SANDBOX: "1", "TMPDIR": "/dev/shm"}
    run = subprocess.run([*container, sys.executable], input=script, env=variables, capture_output=True, text=True)
    assert run.stdout == "['pass', 'fail']\n[]\n", run.stderr
