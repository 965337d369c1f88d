"""Finds the job's interpreter, and runs it to check the entrypoint and count the devices.

The `setting` parameters name the setting that selects the interpreter, for error messages.
"""

import contextlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from elasticd.agent.spec import Entrypoint, EntrypointType, WorkerStoreServer
from elasticd.errors import UsageError

_DEVICE_COUNT_CODE = {
    "gpu": "torch.cuda.device_count()",
    "xpu": "torch.xpu.device_count()",
    "auto": "torch.accelerator.is_available() and torch.accelerator.device_count()",
}
DEVICE_KINDS = ("cpu", *_DEVICE_COUNT_CODE)
_TIMEOUT_S = 300
# Since 2.2, a TCPStore server drops a client that does not begin with a handshake, and such a
# client tries again until its timeout. 2.3 is the oldest client that has been tried.
_OLDEST_STORE_CLIENT = (2, 3)

# Prints the path of torch's `__init__.py`, without importing it.
_DESCRIBE_CODE = """
import sys
if sys.version_info >= (3, 9):
    import importlib.util
    print("torch:" + (getattr(importlib.util.find_spec("torch"), "origin", None) or ""))
"""

# Finds a module without importing its packages, which could take seconds.
_FIND_MODULE_CODE = """
import sys
name, path = "", None
for part in sys.argv[1].split("."):
    name += "." + part if name else part
    specs = (finder.find_spec(name, path) for finder in sys.meta_path)
    try:
        spec = next(filter(None, specs), None)
    except Exception:  # a nested namespace package needs its parent imported
        break
    if spec is None:
        print("missing")
        break
    path = list(spec.submodule_search_locations or [])
"""


def find(setting: str, name: str | None, env: Mapping[str, str]) -> tuple[str, WorkerStoreServer]:
    """Returns the interpreter's absolute path, and what can serve a TCPStore to its torch.

    If `name` is None, the interpreter is elasticd's own.
    """
    if name is None:
        return sys.executable, WorkerStoreServer.AGENT_TORCH
    found = shutil.which(name, path=env.get("PATH"))
    if found is None:
        raise UsageError(f"{setting}: there is no program {name}: give the interpreter's path")
    # Symbolic links are not resolved, because the link's location selects the virtual environment.
    python = os.path.abspath(found)
    description = run_python(setting, python, ["-c", _DESCRIBE_CODE], env)
    if not description.startswith("torch:"):
        raise UsageError(f"{setting}: {name} is not Python 3.9 or later: give another interpreter")
    return python, choose_store_server(_read_torch_release(description.removeprefix("torch:")))


def path_with_interpreter(python: str | None, path: str, is_program: bool) -> str:
    """Returns the value of PATH with the interpreter's directory, which systemd's PATH lacks.

    Jobs run programs of their environment, such as ninja and nvcc. The directory comes first, as
    in an activated environment. For a program that names no interpreter it comes last, because
    elasticd's own environment should not hide the system's `python3` from it.
    """
    directory = os.path.dirname(python or sys.executable)
    if not directory or directory in path.split(os.pathsep):
        return path
    return os.pathsep.join([path, directory] if is_program and not python else [directory, path])


def check_entrypoint(
    entrypoint: Entrypoint, env: Mapping[str, str], working_dir: Path | None, setting: str
) -> None:
    """Raises UsageError if the script, module or program is missing or cannot be run."""
    target, python = entrypoint.target, entrypoint.python
    path = os.path.join(working_dir or "", target)
    if entrypoint.kind in (EntrypointType.MODULE, EntrypointType.FUNCTION):
        module = target.partition(":")[0]
        args = ["-c", _FIND_MODULE_CODE, module]
        if run_python(setting, python, args, env, working_dir) == "missing":
            raise UsageError(
                f"{python} finds no module {module}: install it there, or use {setting}"
            )
    elif entrypoint.kind is EntrypointType.PROGRAM:
        if not shutil.which(path if "/" in target else target, path=env.get("PATH")):
            raise UsageError(f"{target} is not an executable program: check its path and its mode")
    elif not os.path.exists(path):
        raise UsageError(f"there is no script {target} (looked from {working_dir or os.getcwd()})")
    elif not os.access(path, os.R_OK):
        raise UsageError(f"cannot read the script {target}: check its permissions")
    elif os.path.isdir(path) and not os.path.exists(os.path.join(path, "__main__.py")):
        raise UsageError(f"{target} is a directory without a __main__.py: name the script in it")


def count_devices(kind: str, python: str, env: Mapping[str, str], setting: str) -> int:
    """Returns the number of devices of a kind. For "auto" without accelerators, counts the CPUs."""
    cpus = len(os.sched_getaffinity(0))
    if kind == "cpu":
        return cpus
    code = f"import torch; print(int({_DEVICE_COUNT_CODE[kind]}))"
    devices = int(run_python(setting, python, ["-c", code], env))
    return cpus if kind == "auto" and not devices else devices


def choose_store_server(job_release: tuple[int, int] | None) -> WorkerStoreServer:
    """Returns what can serve a TCPStore to a job that has this release of torch, or none."""
    if job_release is None:
        return WorkerStoreServer.AGENT_TORCH
    if job_release < _OLDEST_STORE_CLIENT:
        return WorkerStoreServer.RANK_0
    # Releases add requests, and a server closes the connection at one that it does not know.
    own_torch = importlib.util.find_spec("torch")
    own_release = _read_torch_release(own_torch.origin or "") if own_torch else None
    if own_release and job_release > own_release:
        return WorkerStoreServer.JOB_TORCH
    return WorkerStoreServer.AGENT_TORCH


def parse_release(version: str) -> tuple[int, int] | None:
    """Returns the major and minor number of a version such as 2.9.0a0+git1234567."""
    found = re.match(r"(\d+)\.(\d+)", version)
    return (int(found[1]), int(found[2])) if found else None


def _read_torch_release(init_file: str) -> tuple[int, int] | None:
    """Returns the release of the torch that has this `__init__.py`, without importing it."""
    with contextlib.suppress(OSError, ValueError):
        text = Path(init_file).with_name("version.py").read_text()
        if found := re.search(r"(?m)^__version__\b.*= *['\"](.*)", text):
            return parse_release(found[1])
    return None


def run_python(
    setting: str, python: str, args: list[str], env: Mapping[str, str], cwd: Path | None = None
) -> str:
    """Runs the interpreter with the arguments, and returns the last line that it prints."""
    try:
        result = subprocess.run(
            [python, *args],
            env=env,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        raise UsageError(
            f"{python} has not answered in {_TIMEOUT_S} s: check that it can import torch"
        ) from None
    except OSError as error:
        raise UsageError(f"cannot run {python}: {error}") from None
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2] or f"exit status {result.returncode}"
        raise UsageError(
            f"{python} cannot run the job ({cause}): choose another interpreter with {setting}"
        )
    return result.stdout.strip().rpartition("\n")[2]
