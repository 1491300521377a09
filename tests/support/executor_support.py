"""A toy task, and the fixtures that the tests of the real executor share."""

import gzip
import json
import textwrap
import threading
from contextlib import closing

import pytest

from r2t_lmeval.errors import R2TError
from r2t_lmeval.scoring.executor.environment import ALLOW_MINIMAL, open_environment
from r2t_lmeval.scoring.executor.pool import Connection, Program
from r2t_lmeval.scoring.executor.sandbox import NO_SANDBOX, check_sandbox

TASK = {
    "task_id": "Toy/0",
    "code_prompt": "import math, os, socket, subprocess, time\ndef task_func():\n",
    "complete_prompt": 'def task_func():\n    """Return 42."""\n',
    "canonical_solution": "    return 42\n",
    "entry_point": "task_func",
    "test": (
        "import unittest\n"
        "class TestCases(unittest.TestCase):\n"
        "    def test_value(self):\n"
        "        self.assertEqual(task_func(), 42)\n"
    ),
}


def solution(body="pass", result="42"):
    return f"def task_func():\n{textwrap.indent(body, '    ')}\n    return {result}"


def answer(body="pass", result="42"):
    return f"Here it is:\n```python\n{solution(body, result)}\n```\nGood luck!"


def status(worker, body="pass", result="42", time_limit=30):
    return worker.check(Program.calibrated(TASK, solution(body, result)), time_limit)


def read_rows(path):
    with gzip.open(path) as file:
        return {row["task_id"]: row for row in map(json.loads, file)}


@pytest.fixture(scope="module")
def environment():
    """The built environment, with a sandbox that starts."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(ALLOW_MINIMAL, "1")
        patch.delenv(NO_SANDBOX, raising=False)
        try:
            check_sandbox()
            with open_environment() as built:
                pass
        except R2TError as error:
            pytest.skip(str(error))
        yield built


@pytest.fixture(scope="module")
def worker(environment):
    """One worker for many tests, as in a run."""
    with closing(Connection(environment, threading.Event())) as opened:
        yield opened
