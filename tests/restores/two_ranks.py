"""Runs a program of this package on two ranks, and returns what each has written."""

import json

from tests.harness import ROOT, Launcher


def run_two_ranks(folder, module, arguments, **env):
    env = {"PYTHONPATH": str(ROOT), "DS_ACCELERATOR": "cpu", "PYTHONWARNINGS": "ignore"} | env
    flags = ["--max-restarts", 0, "--cold", "-m", f"tests.restores.{module}"]
    with Launcher(folder) as launcher:
        launcher.start(*flags, *arguments, workers=2, env=env).wait()
    return [json.loads((folder / f"results-{rank}.json").read_text()) for rank in range(2)]
