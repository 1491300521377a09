"""Starting vLLM's processes, and ending them."""

import gc
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from vllm import LLM

from r2t_lmeval.engines.vllm import watchdog

# Unless the user has set them.
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    # A fork can hang once torch has used its threads, and we read the weights' fingerprint first.
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}


@contextmanager
def start_up_environment() -> Iterator[None]:
    added = {name: value for name, value in ENVIRONMENT.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


@contextmanager
def watched() -> Iterator[None]:
    """Leave no engine behind if this process is killed within the block."""
    command = [sys.executable, "-P", watchdog.__file__, str(os.getpid())]
    # In a session of its own, so that Ctrl-C does not reach it.
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, start_new_session=True)
    try:
        yield
    finally:
        process.kill()
        process.wait()


def shut_down(llm: LLM) -> None:
    llm.llm_engine.engine_core.shutdown()
    llm.llm_engine.renderer.shutdown()
    # With VLLM_ENABLE_V1_MULTIPROCESSING=0 the weights are in this process.
    del llm.llm_engine
    gc.collect()
    torch.cuda.empty_cache()
