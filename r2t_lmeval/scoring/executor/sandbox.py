"""The sandbox: starting a script inside bubblewrap, explaining why it cannot start, and its share of the machine."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from r2t_lmeval.errors import R2TError
from r2t_lmeval.runtime import local_ranks

NO_SANDBOX = "R2T_NO_SANDBOX"
EXIT_SECONDS = 10
CHECK_MEMORY = 4 << 30

# Within the environment's folder.
PYTHON = Path("bin/python")
COPIED_LIBRARIES = Path("copied-libraries")

_ENVIRONMENT_INSIDE = Path("/opt/executor")
_SCRIPTS_INSIDE = Path("/opt/scripts")
_SCRATCH_INSIDE = [Path("/tmp"), Path("/home/sandbox"), Path("/var/tmp"), Path("/dev/shm")]
_SYSTEM_FOLDERS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/sys/devices/system/cpu")
# Named one by one, because /etc also holds passwords and tokens.
_SYSTEM_SETTINGS = (
    "alternatives",
    "fonts",
    "group",
    "hosts",
    "ld.so.cache",
    "localtime",
    "mime.types",
    "nsswitch.conf",
    "os-release",
    "passwd",
    "protocols",
    "services",
    "ssl/certs",
)

_INSTALL = (
    "Install it with `sudo apt install bubblewrap` or, without root, with `conda install -c conda-forge bubblewrap`."
)
_APPARMOR = (
    "The usual cause is the AppArmor rule of Ubuntu 24.04 and later against user namespaces. To exempt bubblewrap "
    "alone, have an administrator run:\n"
    "  echo 'abi <abi/4.0>, profile r2t-bwrap \"{program}\" flags=(unconfined) {{ userns, }}' "
    "| sudo tee /etc/apparmor.d/r2t-bwrap\n"
    "  sudo apparmor_parser -r /etc/apparmor.d/r2t-bwrap"
)
_DOCKER = (
    "Start Docker with `--security-opt seccomp=unconfined --security-opt apparmor=unconfined "
    "--security-opt systempaths=unconfined`, or Podman with `--security-opt unmask=ALL`."
)
_MASKED_PROC = f"This container masks parts of /proc, so the sandbox cannot mount its own. {_DOCKER}"
_NO_MOUNTS = f"This container's security profile forbids mounts. {_DOCKER}"
_NO_NAMESPACES = (
    "It needs unprivileged user namespaces. An administrator allows them with "
    "`sudo sysctl user.max_user_namespaces=10000` or, on older Debian, "
    f"`sudo sysctl kernel.unprivileged_userns_clone=1`. In a container, its profile forbids them. {_DOCKER}"
)
_UNUSABLE = f"This copy of bubblewrap is too old, or does not run on its own. {_INSTALL}"
# By a phrase of bubblewrap's own message.
_CURES = {
    "setting up uid map": _APPARMOR,
    "loopback: Failed RTM_": _APPARMOR,
    "mount proc": _MASKED_PROC,
    "make / slave": _NO_MOUNTS,
    "Unknown option": _UNUSABLE,
    "shared libraries": _UNUSABLE,
}

_CONTROL_GROUPS = Path("/sys/fs/cgroup")
_OWN_GROUPS = Path("/proc/self/cgroup")


def is_sandboxed() -> bool:
    return os.environ.get(NO_SANDBOX) != "1"


def check_sandbox() -> None:
    """Refuse to go on if generated code would need a sandbox that cannot start."""
    if not is_sandboxed():
        return
    trial = subprocess.run([*_bubblewrap(), "true"], capture_output=True, text=True, env={"PATH": os.defpath})
    if trial.returncode:
        raise diagnose(trial.stderr)


@contextmanager
def launch(folder: Path, script: Path, log: IO[bytes]) -> Iterator[subprocess.Popen[bytes]]:
    """Run `script` in the environment at `folder`, with pipes for input and output and scratch folders as arguments.

    The script can read the files beside it. The sandbox dies with the thread that started it.
    """
    with tempfile.TemporaryDirectory(prefix="r2t-executor-", ignore_cleanup_errors=True) as private:
        has_copied_libraries = (folder / COPIED_LIBRARIES).is_dir()
        if is_sandboxed():
            wrapper = _bubblewrap(*_mounts(folder, script))
            folder = _ENVIRONMENT_INSIDE
            script = _SCRIPTS_INSIDE / script.name
            scratch = _SCRATCH_INSIDE
        else:
            wrapper = []
            scratch = [Path(tempfile.mkdtemp(dir=private)) for _ in ("temporary", "home")]
        if has_copied_libraries:
            # Set after bubblewrap has started, so that it keeps the system's libraries.
            wrapper += ["env", f"LD_LIBRARY_PATH={folder / COPIED_LIBRARIES}"]
        process = subprocess.Popen(
            [*wrapper, folder / PYTHON, "-s", script, *scratch],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            cwd=private,
            env=_variables(folder, temporary=scratch[0], home=scratch[1]),
            start_new_session=True,  # Ctrl-C is for the pool, which then stops its workers in order.
        )
        try:
            yield process
        finally:
            _stop(process)


def _stop(process: subprocess.Popen[bytes]) -> None:
    assert process.stdin and process.stdout
    with suppress(BrokenPipeError):
        process.stdin.close()
    process.stdout.close()
    try:
        process.wait(EXIT_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _bubblewrap(*mounts: str | Path) -> list[str | Path]:
    command: list[str | Path] = [find_bubblewrap(), "--unshare-all", "--die-with-parent", "--new-session", "--as-pid-1"]
    command += ["--cap-drop", "ALL", "--proc", "/proc", "--dev", "/dev"]
    for path in (*_SYSTEM_FOLDERS, *(f"/etc/{name}" for name in _SYSTEM_SETTINGS)):
        command += ["--ro-bind-try", path, path]
    for folder in _SCRATCH_INSIDE:
        command += ["--tmpfs", folder]
    command += [*mounts, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", _SCRATCH_INSIDE[0]]
    return [*command, "--setenv", "R2T_SANDBOXED", "1", "--"]


def _mounts(folder: Path, script: Path) -> list[str | Path]:
    mounts: list[str | Path] = ["--ro-bind", folder, _ENVIRONMENT_INSIDE, "--ro-bind", script.parent, _SCRIPTS_INSIDE]
    parts = _python_parts(folder)
    # The folders that lead to a Python under /tmp would be writable, and could not be deleted after a check.
    # They get a read-only file system of their own.
    enclosing = sorted({parent for part in parts for parent in part.parents if parent.parent in _SCRATCH_INSIDE})
    for path in enclosing:
        mounts += ["--tmpfs", path]
    for part in parts:
        mounts += ["--ro-bind-try", part, part]
    for path in enclosing:
        mounts += ["--remount-ro", path]
    return mounts


def _python_parts(folder: Path) -> list[Path]:
    """The Python behind the environment is often in the home folder: show its own parts, and nothing beside them."""
    link = folder / PYTHON
    parts = []
    for interpreter in dict.fromkeys((link.parent / link.readlink(), link.resolve())):
        if not any(interpreter.is_relative_to(system) for system in _SYSTEM_FOLDERS):
            prefix = interpreter.parents[1]
            parts += [interpreter, prefix / "lib", prefix / "lib64"]
    return parts


def _variables(folder: Path, temporary: Path, home: Path) -> dict[str, str]:
    return {
        "PATH": f"{folder / PYTHON.parent}:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin",
        "HOME": str(home),
        "TMPDIR": str(temporary),
        "LANG": "C.UTF-8",
        "TZ": "UTC",
        "MPLBACKEND": "Agg",
        "MPLCONFIGDIR": str(home / ".matplotlib"),
        "PYTHONHASHSEED": "0",  # A verdict that depends on the order of a set is then the same in every run.
        # The official check asks for one thread too late for libraries that are already loaded.
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }


def find_bubblewrap() -> Path:
    program = shutil.which("bwrap")
    if program is not None:
        return Path(program).resolve()
    if sys.platform != "linux":
        raise _refusal("bubblewrap runs only on Linux.", "Score on a Linux machine, or in a Linux container.")
    raise _refusal("bubblewrap is not installed.", _INSTALL)


def diagnose(message: str) -> R2TError:
    """Return the error, with its cure, for a bubblewrap that failed with this message."""
    cure = next((cure for phrase, cure in _CURES.items() if phrase in message), _NO_NAMESPACES)
    return _refusal(f"bubblewrap cannot start ({message.strip()}).", cure.format(program=find_bubblewrap()))


def _refusal(cause: str, cure: str) -> R2TError:
    return R2TError(
        f"BigCodeBench runs generated code, which needs a sandbox, but {cause} {cure}\n"
        f"If you are already in a disposable container, set {NO_SANDBOX}=1 to run without one."
    )


def check_memory() -> int:
    """Return the bytes that one check may hold. It does not depend on the number of workers, so verdicts do not."""
    return min(CHECK_MEMORY, _memory() // 2)


def default_workers() -> int:
    """Return this rank's share of the workers that the machine has cores and memory for."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = _limits("cpu.max") + _limits("cpu.cfs_quota_us", "cpu.cfs_period_us")
    workers = min(cores, *(quota // period for quota, period in quotas), _memory() * 3 // 4 // check_memory())
    return max(1, workers // local_ranks())


def _memory() -> int:
    limits = [size for (size,) in _limits("memory.max") + _limits("memory.limit_in_bytes")]
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *limits])


def _limits(*names: str) -> list[list[int]]:
    """Return the numbers in the named files, for each control group that sets such a limit."""
    limits = []
    for folder in _control_groups():
        with suppress(OSError):
            words = [word for name in names for word in (folder / name).read_text().split()]
            if words and all(word.isdigit() for word in words):  # No limit is "max" or "-1".
                limits.append([int(word) for word in words])
    return limits


def _control_groups() -> list[Path]:
    """Containers and cluster jobs are limited by their control group, or by one above it."""
    folders = []
    with suppress(OSError):
        for line in _OWN_GROUPS.read_text().splitlines():
            _, controller, name = line.split(":", 2)
            group = Path(name.lstrip("/"))
            folders += [_CONTROL_GROUPS / controller / level for level in (group, *group.parents)]
    return folders
