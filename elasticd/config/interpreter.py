"""Questions to the job's interpreter, asked before anything starts."""

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from elasticd.agent.spec import Entrypoint, EntrypointType
from elasticd.errors import UsageError

_DEVICE_COUNT_CODE = {
    "gpu": "torch.cuda.device_count()",
    "xpu": "torch.xpu.device_count()",
    "auto": "torch.accelerator.is_available() and torch.accelerator.device_count()",
}
DEVICE_KINDS = ("cpu", *_DEVICE_COUNT_CODE)
_TIMEOUT_S = 300

# Walks down the package without importing it, which could take seconds.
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


def find_python(name: str | None, env: Mapping[str, str]) -> str:
    if name is None:
        return sys.executable
    found = shutil.which(name, path=env.get("PATH"))
    if found is None:
        raise UsageError(f"--python {name}: there is no such program")
    python = os.path.abspath(found)  # links stay: they are what selects a virtual environment
    if _run_python(python, "import sys; print(sys.version_info >= (3, 9))", env) != "True":
        raise UsageError(f"--python {name}: the job needs Python 3.9 or later")
    return python


def check_entrypoint(command: Entrypoint, env: Mapping[str, str], directory: Path | None) -> None:
    target = command.target
    path = os.path.join(directory or "", target)
    if command.kind in (EntrypointType.MODULE, EntrypointType.FUNCTION):
        target = target.partition(":")[0]
        if _run_python(command.python, _FIND_MODULE_CODE, env, target, cwd=directory) == "missing":
            raise UsageError(
                f"{command.python} finds no module {target}: install it there, or use --python"
            )
    elif command.kind is EntrypointType.PROGRAM:
        if not shutil.which(path if "/" in target else target, path=env.get("PATH")):
            raise UsageError(f"{target} is not an executable program: check its path and its mode")
    elif not os.path.exists(path):
        raise UsageError(f"there is no script {target} (looked from {directory or os.getcwd()})")
    elif not os.access(path, os.R_OK):
        raise UsageError(f"cannot read the script {target}: check its permissions")
    elif os.path.isdir(path) and not os.path.exists(os.path.join(path, "__main__.py")):
        raise UsageError(f"{target} is a folder without a __main__.py: name the script in it")


def count_devices(kind: str, python: str, env: Mapping[str, str]) -> int:
    cpus = len(os.sched_getaffinity(0))
    if kind == "cpu":
        return cpus
    devices = int(_run_python(python, f"import torch; print(int({_DEVICE_COUNT_CODE[kind]}))", env))
    if not devices and kind != "auto":
        raise UsageError(f"--nproc-per-node {kind}: torch finds no such device; give a number")
    return devices or cpus


def _run_python(
    python: str, code: str, env: Mapping[str, str], *args: str, cwd: Path | None = None
) -> str:
    try:
        answer = subprocess.run(
            [python, "-c", code, *args],
            env=env,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UsageError(f"cannot run {python}: {error}") from None
    if answer.returncode:
        last_line = answer.stderr.strip().rpartition("\n")[2] or f"status {answer.returncode}"
        raise UsageError(f"{python} cannot run the job ({last_line}): see --python")
    return answer.stdout.strip().rpartition("\n")[2]
