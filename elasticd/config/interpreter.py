"""Finds the job's interpreter, and runs it to check the entrypoint and count the devices.

The `setting` parameters name the setting that selects the interpreter, for error messages.
"""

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


def find_python(setting: str, name: str | None, env: Mapping[str, str]) -> str:
    """Returns the absolute path of the interpreter, or of elasticd's own if `name` is None."""
    if name is None:
        return sys.executable
    found = shutil.which(name, path=env.get("PATH"))
    if found is None:
        raise UsageError(f"{setting}: there is no program {name}: give the interpreter's path")
    # Symbolic links are not resolved, because the link's location selects the virtual environment.
    python = os.path.abspath(found)
    code = "import sys; print(sys.version_info >= (3, 9))"
    if _run_python(setting, python, [code], env) != "True":
        raise UsageError(f"{setting}: {name} is not Python 3.9 or later: give another interpreter")
    return python


def check_entrypoint(
    entrypoint: Entrypoint, env: Mapping[str, str], working_dir: Path | None, setting: str
) -> None:
    """Raises UsageError if the script, module or program is missing or cannot be run."""
    target, python = entrypoint.target, entrypoint.python
    path = os.path.join(working_dir or "", target)
    if entrypoint.kind in (EntrypointType.MODULE, EntrypointType.FUNCTION):
        module = target.partition(":")[0]
        if _run_python(setting, python, [_FIND_MODULE_CODE, module], env, working_dir) == "missing":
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
    devices = int(_run_python(setting, python, [code], env))
    return cpus if kind == "auto" and not devices else devices


def _run_python(
    setting: str, python: str, args: list[str], env: Mapping[str, str], cwd: Path | None = None
) -> str:
    """Runs `python -c` with the arguments, and returns the last line that it prints."""
    try:
        result = subprocess.run(
            [python, "-c", *args],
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
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2] or f"exit status {result.returncode}"
        raise UsageError(
            f"{python} cannot run the job ({cause}): choose another interpreter with {setting}"
        )
    return result.stdout.strip().rpartition("\n")[2]
