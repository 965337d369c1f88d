"""Reads the GPUs once and prints them as JSON, for `elasticctl doctor`."""

import contextlib
import json
import os
from typing import Any

import msgspec
import pynvml

from elasticd.agent.health import nvml
from elasticd.agent.health.monitor import has_nvml


def main() -> None:
    print(json.dumps(_read_gpus() if has_nvml() else {"is_absent": True}), flush=True)
    os._exit(0)


def _read_gpus() -> dict[str, Any]:
    try:
        gpus = nvml.open_visible_gpus(os.environ.get("CUDA_VISIBLE_DEVICES"))
    except OSError as error:
        return {"problem": str(error)}
    driver = None
    with contextlib.suppress(pynvml.NVMLError):
        driver = pynvml.nvmlSystemGetDriverVersion()
    return {"driver": driver, "readings": [msgspec.to_builtins(gpu.read()) for gpu in gpus]}
