"""The executor's own Python environment: building it (`r2t setup-bigcodebench`), and opening it for use."""

import fcntl
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import uv

from r2t_lmeval.digest import digest
from r2t_lmeval.errors import R2TError
from r2t_lmeval.files import user_cache_folder, write_atomically
from r2t_lmeval.scoring.executor.sandbox import COPIED_LIBRARIES, PYTHON, check_sandbox, launch

PINS = Path(__file__).with_name("pins.txt")
PYTHON_VERSION = "3.10"
OFFICIAL_PACKAGE = "bigcodebench==0.2.5"  # Installed without its dependencies, which include vllm.
# What the official package, the worker and the self-test import.
MINIMAL_PACKAGES = (
    "appdirs",
    "datasets",
    "matplotlib",
    "natsort",
    "pqdm",
    "psutil",
    "tempdir",
    "termcolor",
    "tree-sitter",
    "tree-sitter-python",
    "wget",
)
ALLOW_MINIMAL = "R2T_ALLOW_MINIMAL_EXECUTOR"
SETUP = "`r2t setup-bigcodebench`"

# Within the environment's folder.
RECORD = Path("r2t-build.json")
NLTK_DATA = Path("nltk_data")  # NLTK looks in its interpreter's prefix.

NLTK_PACKAGES = ("averaged_perceptron_tagger", "punkt", "stopwords", "vader_lexicon", "words")

_FETCH_NLTK_DATA = """
import socket, sys, nltk
socket.setdefaulttimeout(30)
sys.exit(not all(nltk.download(name, sys.argv[1], quiet=True) for name in sys.argv[2:]))
"""

# Prints the file of each compiled module of the standard library that loads. Without one, such as ssl or sqlite3,
# Python still starts, and right solutions fail.
_LIST_MODULES = """
import contextlib, importlib, pathlib, sys
for folder in sys.path:
    if folder.endswith("lib-dynload"):
        for file in pathlib.Path(folder).glob("*.so"):
            with contextlib.suppress(ImportError):
                importlib.import_module(file.name.partition(".")[0])
                print(file)
"""
# The C library must match the system's loader, so it is never copied.
_C_LIBRARY = re.compile(r"ld-|lib(c|m|dl|rt|util|pthread|resolv)\.so")


@dataclass(frozen=True)
class Environment:
    """A finished build. Its record is written last, so an interrupted build has none."""

    recipe: str
    minimal: bool
    build_id: str

    @property
    def folder(self) -> Path:
        return environment_folder()

    @property
    def identity(self) -> str:
        """Changes when the environment is rebuilt, or gets NLTK's data or the libraries that its Python lacked."""
        copied = sorted(path.name for path in (self.folder / COPIED_LIBRARIES).glob("*"))
        return digest(self.build_id, (self.folder / NLTK_DATA).is_dir(), *copied)


@contextmanager
def open_environment() -> Iterator[Environment]:
    """Yield the built environment, which no set-up can change meanwhile."""
    with lock_environment(fcntl.LOCK_SH):
        environment = current_environment()
        if environment is None:
            raise R2TError(
                f"The BigCodeBench environment in {environment_folder()} is missing or out of date. Run {SETUP}."
            )
        if environment.minimal and os.environ.get(ALLOW_MINIMAL) != "1":
            raise R2TError(
                "The BigCodeBench environment is the minimal one, in which many right solutions fail for want of a "
                f"library. Run {SETUP} to complete it. Tests, whose scores nobody reports, set {ALLOW_MINIMAL}=1."
            )
        yield environment


def environment_folder() -> Path:
    return user_cache_folder().absolute() / "bigcodebench"


def current_recipe() -> str:
    return digest(PYTHON_VERSION, OFFICIAL_PACKAGE, MINIMAL_PACKAGES, PINS.read_text())


def current_environment() -> Environment | None:
    """Return the finished build, unless there is none or it is out of date."""
    folder = environment_folder()
    try:
        environment = Environment(**json.loads((folder / RECORD).read_bytes()))
    except OSError, ValueError, TypeError:
        return None
    # The interpreter is a link, which dangles once the Python it was made from is removed.
    return environment if environment.recipe == current_recipe() and (folder / PYTHON).exists() else None


@contextmanager
def lock_environment(mode: int) -> Iterator[None]:
    path = environment_folder().with_suffix(".lock")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Scoring works from a read-only image too. NFS gives an exclusive lock only to a writer.
        file = path.open("r" if mode == fcntl.LOCK_SH and path.exists() else "a+")
    except OSError as error:
        raise R2TError(f"Cannot write {path}: {error.strerror}. Set XDG_CACHE_HOME to a writable folder.") from error
    with file:
        try:
            fcntl.flock(file, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            say("Waiting for another process that is building or using the BigCodeBench environment.")
            fcntl.flock(file, mode)
        yield


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def build_environment(minimal: bool = False) -> Path:
    """Build the environment unless one that serves is there, and return its folder."""
    check_sandbox()
    folder = environment_folder()

    def is_built() -> bool:
        environment = current_environment()
        return environment is not None and (minimal or not environment.minimal)

    def lacks_nltk_data() -> bool:
        return not minimal and not (folder / NLTK_DATA).is_dir()

    with lock_environment(fcntl.LOCK_SH):
        finished = is_built() and not interpreter_fault(folder) and not lacks_nltk_data()
    if not finished:
        with lock_environment(fcntl.LOCK_EX):
            if not is_built() or _fault_after_repair(folder):
                _build(folder, minimal)
            if lacks_nltk_data():
                _fetch_nltk_data(folder)
    say(f"The BigCodeBench environment is ready in {folder}.")
    return folder


def _build(folder: Path, minimal: bool) -> None:
    _choose_python(folder)
    python = folder / PYTHON
    # The sandbox is read-only, so bytecode and the font list would otherwise be made anew for every check.
    install: list[str | Path] = [uv.find_uv_bin(), "pip", "install", "--python", python, "--compile-bytecode"]
    libraries: list[str | Path] = ["-c", PINS, *MINIMAL_PACKAGES] if minimal else ["--no-deps", "-r", PINS]
    install_cure = "It needs the package index, a C compiler and 4 GB of disk."
    _step("Installing the libraries", [*install, *libraries], install_cure)
    _step("Installing the official package", [*install, "--no-deps", OFFICIAL_PACKAGE], install_cure)
    _step(
        "Listing fonts",
        [python, "-I", "-c", "import matplotlib.font_manager"],
        "The pinned matplotlib does not load on this machine.",
        MPLCONFIGDIR=str(folder / "matplotlib"),
    )
    environment = Environment(current_recipe(), minimal, uuid.uuid4().hex)
    write_atomically(folder / RECORD, json.dumps(asdict(environment)))


def _choose_python(folder: Path) -> None:
    """Make an empty environment whose Python works in the sandbox, before the long steps."""
    download_cure = f"If uv cannot download Python {PYTHON_VERSION}, install it and put it on PATH."
    cure = (
        f"Put another Python {PYTHON_VERSION} first on PATH, such as the one that "
        f"`conda create -n python310 -c conda-forge python={PYTHON_VERSION}` installs."
    )
    if fault := _create_empty(folder, download_cure):
        say(f"{fault}\nTrying a Python that uv manages instead.")
        if fault := _create_empty(folder, cure, UV_PYTHON_PREFERENCE="only-managed"):
            raise R2TError(f"{fault}\n{cure} Run {SETUP} to try again.")


def _create_empty(folder: Path, cure: str, **variables: str) -> str | None:
    """Return what is wrong with the new environment's Python, if anything."""
    (folder / RECORD).unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
    command: list[str | Path] = [uv.find_uv_bin(), "venv", "--no-project", "--python", PYTHON_VERSION, folder]
    _step(f"Creating a Python {PYTHON_VERSION} environment", command, cure, **variables)
    return _fault_after_repair(folder)


def _fetch_nltk_data(folder: Path) -> None:
    partial = (folder / NLTK_DATA).with_suffix(".partial")
    try:
        _step(
            "Fetching NLTK's data",
            [folder / PYTHON, "-I", "-c", _FETCH_NLTK_DATA, partial, *NLTK_PACKAGES],
            "Going on without it: about 17 tasks cannot pass, and will be reported as faults of the environment.",
        )
    except R2TError as error:
        say(str(error))
    else:
        partial.rename(folder / NLTK_DATA)


def _step(title: str, command: list[str | Path], cure: str, **variables: str) -> None:
    say(f"{title}...")
    # Away from the working folder, whose project may configure uv.
    if subprocess.run(command, cwd=environment_folder().parent, env=os.environ | variables).returncode:
        raise R2TError(f"{title} failed; the reason is above. {cure} Run {SETUP} to try again.")


def interpreter_fault(folder: Path) -> str | None:
    """Return what is wrong with the environment's Python in the sandbox, if anything."""
    python = (folder / PYTHON).resolve()
    with tempfile.TemporaryDirectory() as scripts, tempfile.TemporaryFile() as log:
        script = Path(scripts, "list_modules.py")
        script.write_text(_LIST_MODULES)
        with launch(folder, script, log) as process:
            assert process.stdout
            inside = {Path(line).name for line in process.stdout.read().decode().splitlines()}
        if process.returncode:
            log.seek(0)
            return f"{python} does not start in the sandbox: {log.read().decode(errors='replace').strip()}"
    missing = sorted(file.name.partition(".")[0] for file in _modules_outside(folder) if file.name not in inside)
    return f"{python} cannot import {', '.join(missing)} in the sandbox." if missing else None


def _fault_after_repair(folder: Path) -> str | None:
    """Copy in the Python's shared libraries, unless it works in the sandbox without, and return any fault left.

    A cluster's "module" Python finds them through LD_LIBRARY_PATH. The sandbox gets neither that variable nor the
    folders in it, which may hold anything of the user's.
    """
    if not interpreter_fault(folder):
        return None
    destination = folder / COPIED_LIBRARIES
    try:
        destination.mkdir(exist_ok=True)
        for name, path in _shared_libraries([(folder / PYTHON).resolve(), *_modules_outside(folder)]).items():
            shutil.copyfile(path, destination / name)
    except OSError as error:
        raise R2TError(f"Cannot copy Python's libraries to {destination}: {error}. Fix that and try again.") from error
    return interpreter_fault(folder)


def _modules_outside(folder: Path) -> list[Path]:
    listing = subprocess.run([folder / PYTHON, "-I", "-c", _LIST_MODULES], capture_output=True, text=True)
    return [Path(line) for line in listing.stdout.splitlines()]


def _shared_libraries(binaries: list[Path]) -> dict[str, Path]:
    """Return the libraries that the binaries load in the user's shell, by the names that they ask for."""
    if shutil.which("ldd") is None:
        return {}
    listing = subprocess.run(["ldd", *binaries], capture_output=True, text=True)
    found = re.findall(r"^\s+([^\s/]+) => (.+) \(0x\w+\)$", listing.stdout, re.MULTILINE)
    return {name: Path(path) for name, path in found if not _C_LIBRARY.match(name)}
