"""Doing algebra in a child process, which can be stopped whatever it is computing and from any thread."""

import atexit
import json
import logging
import os
import subprocess
import sys
import threading
from contextlib import suppress
from fractions import Fraction
from functools import cache, lru_cache
from pathlib import Path

from r2t_lmeval.errors import R2TError

CPU_SECONDS = 5.0  # Processor time, so that a busy machine gives the same verdicts as an idle one.
WALL_SECONDS = 120.0  # Only for a child that is stuck without computing.
WORKER = Path(__file__).with_name("symbolic_worker.py")

logger = logging.getLogger(__name__)


class _Worker:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        atexit.register(self._stop)

    def call(self, operation: str, expressions: tuple[str, ...]) -> object:
        with self._lock:
            try:
                if self._process is None or self._process.poll() is not None:
                    self._start()
                reply = self._ask(operation, expressions, CPU_SECONDS)
            except BaseException:
                self._stop()  # Or its late reply would be taken for the next answer's.
                raise
            if not reply:
                self._stop()
                logger.warning("Gave up computing %.80r: it counts as wrong.", expressions[-1])
                return None
            return json.loads(reply)

    def _start(self) -> None:
        self._stop()
        self._process = subprocess.Popen(
            [sys.executable, "-P", str(WORKER)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, "PYTHONHASHSEED": "0"},  # SymPy's path through a problem depends on set order.
            start_new_session=True,  # Ctrl-C is for the parent to handle.
        )
        # A broken installation must not look like a run of wrong answers.
        if self._ask("equal", (r"\frac{x^2-1}{2}", "0.5(x-1)(x+1)"), WALL_SECONDS) != "true":
            raise R2TError("Cannot compare expressions: math-verify failed its check. Reinstall r2t-lmeval.")

    def _ask(self, operation: str, expressions: tuple[str, ...], cpu_seconds: float) -> str:
        """Return the child's reply, which is empty if it ended without one."""
        process = self._process
        assert process and process.stdin and process.stdout
        watchdog = threading.Timer(WALL_SECONDS, process.kill)
        watchdog.start()
        try:
            print(json.dumps([operation, expressions, cpu_seconds]), file=process.stdin, flush=True)
            return process.stdout.readline().strip()
        except BrokenPipeError:
            return ""
        finally:
            watchdog.cancel()

    def _stop(self) -> None:
        if self._process is not None:
            with suppress(BrokenPipeError), self._process as process:
                process.kill()
            self._process = None


@cache
def _worker_of(process_id: int) -> _Worker:
    """One for each process, since a fork that shared its parent's pipes would take its replies."""
    return _Worker()


@lru_cache(maxsize=4096)
def _call(operation: str, *expressions: str) -> object:
    """Return the child's result, or None if it runs out of time or memory."""
    return _worker_of(os.getpid()).call(operation, expressions)


def equal(gold: str, given: str) -> bool:
    return bool(_call("equal", gold, given))


def real_value(expression: str) -> Fraction | None:
    """Return the value of a constant, real expression: exactly if it is rational, and else to 30 digits."""
    value = _call("real_value", expression)
    return Fraction(value) if isinstance(value, str) else None
