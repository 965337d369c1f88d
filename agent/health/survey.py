"""Reads the GPUs once and prints them as JSON, for `elasticctl doctor`."""

import contextlib
import json
import os
from dataclasses import asdict
from typing import Any

import pynvml

from elasticd.agent.health import nvml
from elasticd.agent.health.monitor import has_nvml


def main() -> None:
    print(json.dumps(_survey() if has_nvml() else {"is_absent": True}), flush=True)
    os._exit(0)


def _survey() -> dict[str, Any]:
    try:
        gpus = nvml.job_gpus(os.environ.get("CUDA_VISIBLE_DEVICES"))
    except OSError as error:
        return {"problem": str(error)}
    driver = None
    with contextlib.suppress(pynvml.NVMLError):
        driver = pynvml.nvmlSystemGetDriverVersion()
    return {"driver": driver, "readings": [asdict(gpu.read()) for gpu in gpus]}
