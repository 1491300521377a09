"""The real executor on a copy of its Python that is installed as on a cluster: under /tmp, with libraries elsewhere."""

import os
import re
import shutil
import tempfile
import threading
from contextlib import closing
from pathlib import Path

import executor_support
import pytest
from executor_support import TASK, answer, status

from r2t_lmeval.cli import main
from r2t_lmeval.errors import R2TError
from r2t_lmeval.scoring.executor import score
from r2t_lmeval.scoring.executor.pool import Connection

environment = executor_support.environment
pytestmark = pytest.mark.slow


def link_or_copy(source, destination):
    try:
        os.link(source, destination)
    except OSError:
        shutil.copy2(source, destination)


def copy_tree(source, destination, *left_out):
    ignore = shutil.ignore_patterns(*left_out)
    shutil.copytree(source, destination, symlinks=True, ignore=ignore, copy_function=link_or_copy)


@pytest.fixture
def module_libraries(environment, monkeypatch):
    """Switches to a copy of the environment, and gives the folder in LD_LIBRARY_PATH."""
    if not environment.minimal:
        pytest.skip("the full environment is too large to copy")
    python = (environment.folder / "bin/python").resolve()
    with tempfile.TemporaryDirectory(dir="/tmp") as temporary:
        root = Path(temporary)
        copy_tree(python.parents[1] / "lib/python3.10", root / "python/lib/python3.10", "site-packages", "test")
        (root / "python/bin").mkdir()
        shutil.copy(python, root / "python/bin/python3.10")
        (root / "module").mkdir()
        for library in python.parents[1].glob("lib/libpython3.10.so.*"):
            shutil.copy(library, root / "module")

        folder = root / "cache/r2t-lmeval/bigcodebench"
        copy_tree(environment.folder, folder, "pyvenv.cfg", "canonical", "copied-libraries")
        settings = (environment.folder / "pyvenv.cfg").read_text()
        (folder / "pyvenv.cfg").write_text(re.sub("home = .*", f"home = {root}/python/bin", settings))
        (folder / "bin/python").unlink()
        (folder / "bin/python").symlink_to(root / "python/bin/python3.10")
        monkeypatch.setenv("XDG_CACHE_HOME", str(root / "cache"))
        monkeypatch.setenv("LD_LIBRARY_PATH", str(root / "module"))
        yield root / "module"


def test_set_up_repairs_a_module_python_without_a_rebuild(environment, module_libraries, monkeypatch):
    python = (environment.folder / "bin/python").read_bytes()
    if b"libpython3.10.so" not in python or not any(module_libraries.iterdir()):
        pytest.skip("this Python 3.10 has no shared library of its own")
    submissions = [(TASK, answer(f"import ctypes, zlib\nassert not os.path.exists('{module_libraries}')"))]
    with pytest.raises(R2TError, match=r"(?s)r2t setup-bigcodebench.*libpython"):
        score(submissions)
    record = (environment.folder / "r2t-build.json").read_text()

    assert not main(["setup-bigcodebench", "--minimal"])

    assert (environment.folder / "r2t-build.json").read_text() == record
    monkeypatch.delenv("LD_LIBRARY_PATH")  # The job that scores need not load the module.
    assert score(submissions)[0].passed


def test_worker_outlives_its_checks_with_python_under_tmp(environment, module_libraries):
    assert not main(["setup-bigcodebench", "--minimal"])
    with closing(Connection(environment, threading.Event())) as worker:
        worker.start()
        first = worker._process
        body = f"os.mkdir('/tmp/mine')\nassert not os.access('{module_libraries.parent}', os.W_OK)"
        assert [status(worker, body), status(worker, body)] == ["pass", "pass"]
        assert worker._process is first
