"""`make gpu-check`: installs the bundle, runs the parts in order, and writes the report.

This module uses only the standard library, because it runs on the GPU host's own Python.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from tests.gpu import bundle, report

# The most valuable part is first. Part NAME is the file test_NAME.py.
PARTS = (
    "basics",
    "hangs",
    "snapshots",
    "dpo",
    "errors",
    "in_process",
    "health",
    "state",
    "stragglers",
    "megatron",
    "lightning",
)
_PART_LIMIT_S = 450
_CHECK_LIMIT_S = 150
_HOST_LIMIT_S = 120
_REPORT_DIR = bundle.ROOT / "gpu-report"
_GPU_DEVICE_FILE = Path("/dev/nvidiactl")


def describe_host(python):
    """Returns the versions of the host's software, and its GPUs or why CUDA has none."""
    argv = [python, "-m", "tests.gpu.host"]
    done = subprocess.run(
        argv, cwd=bundle.ROOT, stdout=subprocess.PIPE, check=True, timeout=_HOST_LIMIT_S
    )
    return json.loads(done.stdout.splitlines()[-1])


def run_part(python, part, part_dir):
    """Runs the checks of one part, and writes how the part ended. Returns whether it passed."""
    shutil.rmtree(part_dir, ignore_errors=True)
    part_dir.mkdir(parents=True)
    argv = [python, "-m", "pytest", "-p", "pytest_timeout", "-v", "--tb=short"]
    argv += [f"--timeout={_CHECK_LIMIT_S}", f"tests/gpu/test_{part}.py"]
    # The host's Python may have pytest plug-ins of its own, which could fail to load.
    env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONUNBUFFERED": "1"}
    env["GPU_CHECK_PART_DIR"] = str(part_dir)
    started_at = time.monotonic()
    with subprocess.Popen(argv, cwd=bundle.ROOT, env=env, start_new_session=True) as pytest:
        try:
            outcome = "failed" if pytest.wait(_PART_LIMIT_S) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "ran out of time"
        finally:
            # The agents are in pytest's process group, and their workers end with them.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pytest.pid, signal.SIGKILL)
    report.write_part(part_dir, outcome, time.monotonic() - started_at)
    return outcome == "passed"


def main():
    parser = argparse.ArgumentParser(description="Run the GPU checks, and write a report.")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    args = parser.parse_args()
    if unknown := [part for part in args.parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}. The parts are {', '.join(PARTS)}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # ends the running part too

    python = bundle.install()
    host = describe_host(python)
    is_rehearsal = os.environ.get("REHEARSE") == "1"
    if not host["gpus"] and not (is_rehearsal and "torch" in host):
        if _GPU_DEVICE_FILE.exists():
            sys.exit(f"This host has an NVIDIA driver, but no check can run: {host['problem']}")
        print(f"The GPU checks were skipped: {host['problem']}")
        return

    report.write_host(_REPORT_DIR, host | {"rehearsal": is_rehearsal})
    failed = []
    for part in args.parts or PARTS:
        if not run_part(python, part, _REPORT_DIR / part):
            failed.append(part)
        archive = report.write_summary(_REPORT_DIR, PARTS)
    print(f"The report is {_REPORT_DIR / 'README.md'}, and all its files are in {archive}.")
    if failed:
        sys.exit(f"These parts failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
