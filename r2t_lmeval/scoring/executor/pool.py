"""Workers in parallel, each driven by a thread that tests it, and replaces it when it dies or is left unclean."""

import json
import os
import select
import subprocess
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from tqdm import tqdm

from r2t_lmeval.errors import R2TError
from r2t_lmeval.scoring.executor.environment import SETUP, Environment
from r2t_lmeval.scoring.executor.sandbox import check_memory, launch

TaskRow = Mapping[str, str]
# A command has an `action`, its `arguments` and its `seconds`. A reply has an `outcome` (done, overdue, over_limit or
# crashed), the `value` if it is done, and whether the worker is `clean`.
Message = dict[str, Any]

PASS = "pass"
FAIL = "fail"
TIMEOUT = "timeout"
TIME_LIMIT = 240.0  # The package adds two seconds of grace.

WORKER = Path(__file__).with_name("worker.py")
SANITIZE_SECONDS = 3600.0  # Only a guard against a hang. Reaching it is an error, never a verdict.
GRACE_SECONDS = 60.0
POLL_SECONDS = 0.2
LOG_CHARACTERS = 2000

# natsort is not preloaded, so the test also shows that the environment's files can still be read.
_GOOD_ANSWER = "Here:\n```python\nimport natsort\ndef task_func(names):\n    return natsort.natsorted(names)\n```"
_BAD_SOLUTION = "def task_func(names):\n    return sorted(names)"
_TEST = """
import unittest
class TestCases(unittest.TestCase):
    def test_order(self):
        self.assertEqual(task_func(["a10", "a9"]), ["a9", "a10"])
"""


@dataclass(frozen=True)
class Program:
    """What one official check runs."""

    code: str
    test: str
    entry_point: str

    @classmethod
    def calibrated(cls, row: TaskRow, solution: str) -> Program:
        """The solution after the task's own imports, which models often leave out."""
        return cls(f"{row['code_prompt']}\n    pass\n{solution}", row["test"], row["entry_point"])

    @classmethod
    def canonical(cls, row: TaskRow) -> Program:
        return cls(f"{row['complete_prompt']}\n{row['canonical_solution']}", row["test"], row["entry_point"])


class CancelledError(Exception):
    """The pool is stopping, for a reason that another thread reports."""


class Connection:
    """The connection to one worker. Use it from one thread."""

    def __init__(self, environment: Environment, cancelled: threading.Event) -> None:
        self._environment = environment
        self._cancelled = cancelled
        self._memory = check_memory()
        self._resources = ExitStack()
        self._process: subprocess.Popen[bytes] | None = None

    def sanitize(self, answer: str, entry_point: str) -> str:
        """Return the code that the official tool takes from an answer."""
        # The official function raises on NUL and on lone surrogates, even outside the code.
        answer = answer.replace("\0", "?").encode(errors="replace").decode()
        reply = self._send(_sanitizing(answer, entry_point))
        if reply["outcome"] == "overdue":
            raise R2TError(
                f"Extracting the code from an answer of {len(answer):,} characters did not finish in "
                f"{SANITIZE_SECONDS:.0f} s. Check that the machine is not stalled, and run the command again."
            )
        return reply.get("value", "")  # No value: the official steps fail on the code itself, as nested too deep.

    def check(self, program: Program, time_limit: float) -> str:
        """Return the official status of a program."""
        reply = self._send(_checking(program, time_limit))
        return reply.get("value", TIMEOUT if reply["outcome"] == "overdue" else FAIL)

    def start(self) -> None:
        if self._process is None:
            self._log = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            self._process = self._resources.enter_context(launch(self._environment.folder, WORKER, self._log))
            self.test()

    def test(self) -> None:
        """Raise unless the worker, if there is one, passes a right solution and fails a wrong one."""
        if self._process is None:
            return
        good = self._exchange(_sanitizing(_GOOD_ANSWER, "task_func")).get("value", "")
        for name, solution, expected in (("right", good, PASS), ("wrong", _BAD_SOLUTION, FAIL)):
            reply = self._exchange(_checking(Program(solution, _TEST, "task_func"), TIME_LIMIT))
            if reply.get("value") != expected:
                self._log.seek(0)
                log = self._log.read().decode(errors="replace")[-LOG_CHARACTERS:]
                raise R2TError(
                    f"The BigCodeBench executor is broken: a {name} solution gave "
                    f"'{reply.get('value', reply['outcome'])}', not '{expected}'. Run {SETUP}. If that does not help, "
                    f"delete {self._environment.folder} and run it again.\n{log}".strip()
                )

    def close(self) -> None:
        self._process = None
        self._resources.close()

    def _send(self, command: Message) -> Message:
        # A crash is the solution's doing only if it recurs on a new worker, and the worker after that is sound.
        for _ in range(2):
            self.start()
            reply = self._exchange(command)
            if not reply.get("clean") or reply["outcome"] == "crashed":
                self.close()
                self.start()
            if reply["outcome"] != "crashed":
                break
        return reply

    def _exchange(self, command: Message) -> Message:
        assert self._process and self._process.stdin and self._process.stdout
        deadline = time.monotonic() + command["seconds"] + GRACE_SECONDS
        output = select.poll()  # select() fails in a process with over 1,024 open files.
        output.register(self._process.stdout, select.POLLIN)
        received = b""
        with suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps({**command, "memory": self._memory}).encode() + b"\n")
            self._process.stdin.flush()
            while time.monotonic() < deadline:
                if self._cancelled.is_set():
                    raise CancelledError
                if output.poll(POLL_SECONDS * 1000):
                    if not (chunk := os.read(self._process.stdout.fileno(), 1 << 16)):
                        break
                    received += chunk
                    if received.endswith(b"\n"):
                        return json.loads(received)
        self._process.kill()
        return {"outcome": "crashed"}


def _sanitizing(answer: str, entry_point: str) -> Message:
    arguments = {"answer": answer, "entry_point": entry_point}
    return {"action": "sanitize", "arguments": arguments, "seconds": SANITIZE_SECONDS}


def _checking(program: Program, time_limit: float) -> Message:
    arguments = {**asdict(program), "time_limit": time_limit}
    return {"action": "check", "arguments": arguments, "seconds": time_limit + GRACE_SECONDS}


class Pool:
    """Use it in a `with` statement, whose end tests the workers and stops them."""

    def __init__(self, environment: Environment, workers: int) -> None:
        self._threads = ThreadPoolExecutor(workers)
        self._cancelled = threading.Event()
        self._connections: dict[int, Connection] = defaultdict(lambda: Connection(environment, self._cancelled))

    def run[Item: Hashable](
        self, work: Callable[[Connection, Item], str], items: Iterable[Item], title: str
    ) -> dict[Item, str]:
        """Return the result of each distinct item."""

        def in_own_worker(item: Item) -> str:
            return work(self._connections[threading.get_ident()], item)

        futures = {self._threads.submit(in_own_worker, item): item for item in dict.fromkeys(items)}
        with tqdm(as_completed(futures), desc=title, total=len(futures), disable=not futures) as finished:
            return {futures[future]: future.result() for future in finished}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        try:
            if not error:
                for connection in self._connections.values():
                    connection.test()  # An executor that broke on the way has failed right solutions.
        finally:
            self._cancelled.set()
            self._threads.shutdown(cancel_futures=True)
            for connection in self._connections.values():
                connection.close()
