"""Checks NVML's readings, the self-test and the fork server on a healthy GPU.

Nothing here resets the GPU or changes its settings. A rehearsal uses the stand-in libraries.
"""

import json
import os
import signal
import time

import pytest
import torch

from elasticd.agent.health import cuda_client
from tests.gpu import rig
from tests.hardware import Hardware, gpu_uuid
from tests.harness import ctl, open_files, run, wait_until

RECORD_NVML_CALLS = """
    import ctypes, dataclasses, pynvml
    from elasticd.agent.health import nvml

    def describe(value):
        if isinstance(value, ctypes.Array):
            return [describe(item) for item in value]
        if isinstance(value, (ctypes.Structure, ctypes.Union)):
            return {field[0]: describe(getattr(value, field[0])) for field in value._fields_}
        if hasattr(value, "_obj"):  # a structure that was passed by reference
            return describe(value._obj)
        return value if isinstance(value, (int, float, str, list, tuple, type(None))) else "handle"

    def recorded(name, function):
        def call(*args):
            began, result, error = time.perf_counter(), None, None
            try:
                result = function(*args)
                return result
            except pynvml.NVMLError as raised:
                error = raised.value
                raise
            finally:
                ms = 1000 * (time.perf_counter() - began)
                arguments = list(map(describe, args))
                calls.append(
                    dict(name=name, args=arguments, result=describe(result), error=error, ms=ms)
                )
        return call

    calls, originals = [], dict(vars(pynvml))
    for name, function in originals.items():
        if name.startswith(("nvmlDevice", "nvmlEvent", "nvmlSystem", "nvmlInit")):
            if type(function) is type(describe):
                setattr(pynvml, name, recorded(name, function))
    reader, xids = nvml.NvmlReader(os.environ), nvml.XidSubscription()
    reading_ms = []
    for _ in range(12):
        began = time.perf_counter()
        (reading,) = reader.read()
        reading_ms.append(1000 * (time.perf_counter() - began))
    xids.register(reader.job_gpus)
    events = list(xids.poll(100)) if xids else None
    driver = nvml.read_driver_version()
    vars(pynvml).update(originals)
    pathlib.Path("nvml-calls.json").write_text(json.dumps(calls, indent=1))

    # The product reads these values as fields. NVML also has a function for each.
    handle, by_function = reader.job_gpus[0].handle, {}
    for name, query in {
        "ecc_corrected": lambda: pynvml.nvmlDeviceGetTotalEccErrors(handle, 0, 0),
        "ecc_uncorrected": lambda: pynvml.nvmlDeviceGetTotalEccErrors(handle, 1, 0),
        "remap_pending": lambda: bool(pynvml.nvmlDeviceGetRemappedRows(handle)[2]),
        "remap_failed": lambda: bool(pynvml.nvmlDeviceGetRemappedRows(handle)[3]),
        "pcie_replays": lambda: pynvml.nvmlDeviceGetPcieReplayCounter(handle),
    }.items():
        try:
            by_function[name] = query()
        except pynvml.NVMLError:
            pass
    note(
        reading=dataclasses.asdict(reading),
        by_function=by_function,
        reading_ms=reading_ms,
        errors=sorted({(call["name"], call["error"]) for call in calls if call["error"]}),
        xid_events=events,
        driver=driver,
    )
"""
COMPUTES = """
    note(uuid=DEVICE == "cuda" and f"GPU-{torch.cuda.get_device_properties(0).uuid}")
    matrix = torch.randn((64, 64) if IS_REHEARSAL else (8192, 8192), device=DEVICE).bfloat16()
    while not os.path.exists("finish"):
        matrix @ matrix
        synchronize()
        time.sleep(0.05 if IS_REHEARSAL else 0)
"""
FILLS_MEMORY = """
    blocks, size = [], 1 << 33
    while DEVICE == "cuda" and size >= 1 << 21:
        try:
            blocks.append(torch.empty(size, dtype=torch.uint8, device=DEVICE))
        except torch.OutOfMemoryError:
            size //= 2
    note(free_bytes=torch.cuda.mem_get_info()[0] if blocks else 0)
    until_file("finish")
"""
# Launches the self-test's kernel in torch's context, with an address that is not mapped.
ACCESSES_ILLEGAL_MEMORY = """
    import ctypes
    from elasticd.agent.health.cuda_kernel import PTX

    torch.ones(1, device=DEVICE).item()
    note()
    if ATTEMPT == 2:
        until_file("finish")
    elif IS_REHEARSAL:
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    else:
        cuda, module, kernel = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
        assert cuda.cuModuleLoadData(ctypes.byref(module), PTX) == 0
        assert cuda.cuModuleGetFunction(ctypes.byref(kernel), module, b"square") == 0
        address = ctypes.c_uint64(4096)
        parameters = (ctypes.c_void_p * 1)(ctypes.addressof(address))
        assert cuda.cuLaunchKernel(kernel, 1, 1, 1, 32, 1, 1, 0, None, parameters, None) == 0
        synchronize()
"""
STARTS_CUDA = """
    import transformers, asks_for_cuda
    total = torch.ones(9, device=DEVICE).sum().item()
    reaper_stat = pathlib.Path(f"/proc/{os.getppid()}/stat").read_text()
    note(pid=os.getpid(), total=total, reaper_parent=int(reaper_stat.rpartition(")")[2].split()[1]))
    until_file("finish")
"""
# Some libraries, such as DeepSpeed, look for GPUs when they are imported.
ASKS_FOR_CUDA = "import torch\nHAS_CUDA = torch.cuda.is_available() and torch.cuda.device_count()\n"


@pytest.fixture
def stand_in(tmp_path):
    return Hardware(tmp_path, "a") if rig.IS_REHEARSAL else None


@pytest.fixture
def env(stand_in):
    return stand_in.env if stand_in else {"CUDA_VISIBLE_DEVICES": rig.GPUS[0]}


def run_cuda_test(env):
    """Returns the report of the self-test's CUDA helper, and the seconds that it took."""
    began = time.monotonic()
    done = run(*cuda_client.helper_argv(), env=env)
    assert done.returncode == 0, done.stderr
    return cuda_client.parse_report(done.stdout, done.returncode), time.monotonic() - began


def open_devices(pid):
    """Returns the driver's files that a process has open, or the stand-in's."""
    paths = set(open_files(pid).values())
    return sorted(
        path for path in paths if path.startswith("/dev/nvidia") or path.endswith("/device")
    )


def test_the_self_test_runs_its_kernel(env, record):
    runs = [run_cuda_test(env) for _ in range(3)]
    record(seconds=[seconds for _, seconds in runs], report=vars(runs[0][0]))
    for report, _ in runs:
        assert (report.passed_count, report.failure, report.limitation) == (1, "", "")


def test_every_nvml_call(ranks, launcher, env, record):
    ranks.run_to_success(launcher.script(RECORD_NVML_CALLS), env=env)
    (note,) = launcher.notes()
    record(**note)
    reading = note["reading"]
    assert not (reading["lost_reason"] or reading["is_unresponsive"] or reading["recovery_action"])
    assert 0 < reading["celsius"] < 110 and 0 < reading["watts"] < 2000
    assert 0 < reading["sm_mhz"] <= reading["max_sm_mhz"] and reading["clock_reasons"] is not None
    assert [name for name in note["by_function"] if reading[name] is None] == []
    assert note["by_function"].get("ecc_uncorrected") in (None, reading["ecc_uncorrected"])


def test_a_busy_gpu_has_no_finding_and_a_quarantine_closes_it(ranks, launcher, env, record):
    agent = launcher.start("--max-restarts", 1, ranks.script(COMPUTES), env=env)
    uuid = launcher.notes(1)[0]["uuid"] or gpu_uuid("a0")
    samples = []
    for _ in range(rig.sized(15, in_rehearsal=2)):  # longer than the slow readings' period
        time.sleep(1)
        samples += agent.node(agent.status())["gpus"]
    findings = [event for event in agent.events("finding") if event["gpu"] or "CUDA" in str(event)]
    record(samples=samples, findings=agent.events("finding"))
    assert {(gpu["uuid"], gpu["health"]) for gpu in samples} == {(uuid, "ok")}
    assert (findings, agent.events("incident")) == ([], [])
    assert run_cuda_test(env)[0].uuids == [uuid]

    assert any(map(open_devices, agent.descendants()))
    agent.ctl("quarantine", "--force")
    wait_until(lambda: not any(map(open_devices, agent.descendants())), "the GPU to be closed")
    assert open_devices(agent.process.pid) == []
    agent.ctl("release")
    launcher.notes(2)


@pytest.mark.parametrize("asks_for_cuda", [False, True])
def test_a_forked_worker_starts_cuda_and_the_fork_server_holds_no_gpu(
    ranks, launcher, tmp_path, env, record, asks_for_cuda
):
    pytest.importorskip("transformers")
    if rig.IS_REHEARSAL and torch.version.cuda:
        pytest.skip("this torch would try to start CUDA on the stand-in GPU")
    packages = tmp_path / "site-packages"
    packages.mkdir()
    (packages / "asks_for_cuda.py").write_text(ASKS_FOR_CUDA if asks_for_cuda else "")
    path = os.pathsep.join(filter(None, [str(packages), os.environ.get("PYTHONPATH")]))
    script = ranks.script(STARTS_CUDA)
    agent = launcher.start("--max-restarts", 1, script, env=env | {"PYTHONPATH": path})
    first = launcher.notes(1)[0]
    record(restart=agent.warm())
    os.kill(first["pid"], signal.SIGKILL)
    second, generation = launcher.notes(2)[1], agent.nth("generation", 2)
    devices, restart = open_devices(second["reaper_parent"]), agent.warm()
    record(generation=generation, fork_server_devices=devices, restart=restart)
    assert (second["total"], generation["start"], devices) == (9, "warm", [])
    assert not {"torch", "transformers"} & restart["left_out"].keys()


def test_an_illegal_memory_access_is_not_the_nodes_fault(ranks, launcher, env, record):
    agent = launcher.start("--max-restarts", 4, ranks.script(ACCESSES_ILLEGAL_MEMORY), env=env)
    launcher.notes(3)
    time.sleep(rig.sized(5, in_rehearsal=0))  # a late Xid must not restart the healthy attempt
    node, incidents = agent.node(agent.status()), agent.events("incident")
    record(incidents=incidents, findings=agent.events("finding"), node=node)
    assert [(i["blame"], i["action"]) for i in incidents] == [("user", "restart")] * 2
    assert (node["state"], node["gpus"][0]["health"]) == ("active", "ok")
    launcher.touch("finish")
    agent.wait()


def test_the_self_test_spares_a_gpu_that_it_cannot_test(ranks, launcher, env, stand_in, record):
    reports = {
        "no compiler": run_cuda_test(env | {"CUDA_DISABLE_PTX_JIT": "1"})[0],
        "no such device": run_cuda_test(env | {"CUDA_VISIBLE_DEVICES": "99"})[0],
    }
    launcher.start(ranks.script(FILLS_MEMORY), env=env)
    record(**launcher.notes(1)[0])
    if stand_in:
        stand_in.set(0, cuDevicePrimaryCtxRetain=2)
    reports["full memory"] = run_cuda_test(env)[0]
    record({name: vars(report) for name, report in reports.items()})
    assert [report.failure for report in reports.values()] == [""] * 3
    assert (reports["no compiler"].passed_count, reports["full memory"].passed_count) == (1, 0)
    assert reports["no such device"].has_no_device


def test_the_doctor_passes_the_gpu(env, monkeypatch, record):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    checks = json.loads(ctl("doctor", "--json").stdout)["checks"]
    record(checks=checks)
    levels = {(check["check"], check["level"]) for check in checks}
    assert {("driver", "ok"), ("cuda", "ok"), ("gpus", "ok")} <= levels
