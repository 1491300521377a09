"""A script that ends vLLM's engine when the process that started it is killed, as vLLM does not.

Its argument is that process's id, and it must be started before the engine.
"""

import os
import sys
import time
from contextlib import suppress

import psutil

POLL_SECONDS = 0.5
GRACE_SECONDS = 5


def main(owner: int) -> None:
    engines: list[psutil.Process] = []
    while os.getppid() == owner:
        with suppress(psutil.Error):
            engines = engines or _engines_of(psutil.Process(owner))
        time.sleep(POLL_SECONDS)
    for engine in engines:
        _end(engine)


def _engines_of(owner: psutil.Process) -> list[psutil.Process]:
    """Those that began after this process: an earlier one has a watchdog of its own."""
    began = psutil.Process().create_time()
    return [child for child in owner.children() if child.create_time() >= began and "EngineCore" in child.name()]


def _end(engine: psutil.Process) -> None:
    """Ask first, so that it frees its shared memory and any workers on other machines."""
    with suppress(psutil.NoSuchProcess):
        processes = [engine, *engine.children(recursive=True)]
        engine.terminate()
        _, survivors = psutil.wait_procs(processes, GRACE_SECONDS)
        for process in survivors:
            with suppress(psutil.NoSuchProcess):
                process.kill()


if __name__ == "__main__":
    main(int(sys.argv[1]))
