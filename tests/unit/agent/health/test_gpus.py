"""The GPU detector, reading a fake NVML library through the real pynvml."""

import json
import subprocess
import sys

import pytest

from elasticd.agent.health.gpus import GpuDetector, GpuReading, select_visible
from tests.hardware import GPU_IS_LOST, Hardware

READER = """
import dataclasses, json, sys
from elasticd.agent.health import nvml
gpus = nvml.open_visible_gpus(None)
for _ in sys.stdin:
    print(json.dumps([dataclasses.asdict(gpu.read()) for gpu in gpus]), flush=True)
"""


def reader(hardware):
    """Starts a subprocess, because LD_LIBRARY_PATH takes effect only at a process's start."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", READER], env=hardware.env, text=True, **pipes)


def read(process):
    print(file=process.stdin, flush=True)
    return [GpuReading(**values) for values in json.loads(process.stdout.readline())]


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    hardware = Hardware(tmp_path_factory.mktemp("gpus"), "a", gpus=3)
    with reader(hardware) as process:
        yield hardware, process


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ({"error": GPU_IS_LOST}, "gpu_lost"),
        ({"error": 999}, "gpu_lost"),
        ({"recovery_action": 1}, "gpu_reset_required"),
        ({"recovery_action": 2}, "node_reboot_required"),
        ({"ecc_uncorrected": 8}, "ecc_uncorrectable"),
        ({"ecc_corrected": 500}, "ecc_corrected"),
        ({"remap_pending": 1}, "row_remap_pending"),
        ({"remap_failed": 1}, "row_remap_failure"),
        ({"nvlinks_up": 3}, "nvlink_down"),
        ({"nvlink_errors": 500}, "nvlink_errors"),
        ({"pcie_replays": 50}, "pcie_replays"),
        ({"pcie_width": 8}, "pcie_narrow"),
        ({"clock_reasons": 0x48}, "hardware_slowdown"),
        ({"clock_reasons": 0x88}, "power_brake"),
        ({"clock_reasons": 0x20, "mhz": 1700}, "thermal_slowdown"),
        ({"mhz": 1200}, "clock_low"),
        ({"celsius": 88}, "hot"),
        ({"limit_milliwatts": 400_000}, "power_limit_low"),
        ({"used_gib": 80}, "gpu_memory_full"),
        ({"clock_reasons": 0x20}, None),
        ({"ecc_uncorrected": 0}, None),  # the driver was reloaded
        ({"mhz": 345, "utilization": 0}, None),
        ({"error": 10}, None),
    ],
)
def test_each_fault_is_found_on_its_gpu_alone(node, values, kind):
    hardware, process = node
    hardware.repair()
    for gpu in range(3):
        hardware.set(gpu, utilization=100, ecc_uncorrected=7)  # old errors are not findings
    detector = GpuDetector(workers=3)
    assert detector.update(read(process)) == []
    hardware.set(1, **values)
    found = {
        (f.kind, f.gpu, f.local_rank) for _ in range(3) for f in detector.update(read(process))
    }
    assert found == ({(kind, "GPU-a1", 1)} if kind else set())


def test_a_slowdown_that_flickers_is_no_finding():
    detector = GpuDetector(workers=1)
    for reasons in (8, 8, 0, 8, 8, 0):
        assert detector.update([GpuReading("GPU-a", clock_reasons=reasons)]) == []


def test_a_gpu_that_drops_off_the_list_is_lost():
    detector = GpuDetector(workers=2)
    detector.update([GpuReading("GPU-a"), GpuReading("GPU-b")])
    for _ in range(2):
        assert [(f.kind, f.gpu) for f in detector.update([GpuReading("GPU-a")])] == [
            ("gpu_lost", "GPU-b")
        ]


def test_what_a_gpu_does_not_report_is_unknown_rather_than_0(node, tmp_path):
    hardware, process = node
    hardware.repair()
    hardware.set(0, recovery_action=-1)
    assert [reading.recovery_action for reading in read(process)] == [None, 0, 0]
    with reader(Hardware(tmp_path, "old", old_driver=True)) as old:
        (reading,) = read(old)
    assert reading == GpuReading("GPU-old0") and not reading.has_fault_data


@pytest.mark.parametrize(
    ("visible", "expected"),
    [(None, "ab"), ("", ""), ("1", "b"), ("GPU-b, 0", "ba"), ("0,-1,1", "a"), ("GPU-", "")],
)
def test_cuda_visible_devices_is_read_as_cuda_reads_it(visible, expected):
    assert select_visible(["GPU-a", "GPU-b"], visible) == [f"GPU-{letter}" for letter in expected]
