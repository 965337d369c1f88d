"""Through the real pynvml, against a stand-in for the driver's library."""

import json
import sys

import pytest

from elasticd.agent.health.gpus import select
from tests.harness import need_program, run

STAND_IN = r"""
#include <stdio.h>
#include <stdlib.h>
int nvmlInitWithFlags(unsigned flags) { return getenv("NO_DRIVER") ? 9 : 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 3; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) { *handle = index + 1; return 0; }
int nvmlDeviceGetUUID(long handle, char *text, unsigned size) {
    snprintf(text, size, "GPU-%ld", handle);
    return 0;
}
"""
ASK = "import json; from elasticd.agent.health.gpus import *; print(json.dumps(job_gpus('2,0')))"


def test_the_jobs_gpus_are_listed_or_unknown(tmp_path):
    (tmp_path / "nvml.c").write_text(STAND_IN)
    build = ["-shared", "-fPIC", "-o", "libnvidia-ml.so.1", "nvml.c"]
    assert run(need_program("gcc"), *build, cwd=tmp_path).returncode == 0
    env = {"LD_LIBRARY_PATH": str(tmp_path)}
    assert json.loads(run(sys.executable, "-c", ASK, env=env).stdout) == ["GPU-3", "GPU-1"]
    assert json.loads(run(sys.executable, "-c", ASK, env=env | {"NO_DRIVER": "1"}).stdout) is None


@pytest.mark.parametrize(
    ("visible", "expected"),
    [(None, "ab"), ("", ""), ("1", "b"), ("GPU-b, 0", "ba"), ("0,-1,1", "a"), ("GPU-", "")],
)
def test_cuda_visible_devices_is_read_as_cuda_reads_it(visible, expected):
    assert select(["GPU-a", "GPU-b"], visible) == [f"GPU-{letter}" for letter in expected]
