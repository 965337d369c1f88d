"""A real job in a real memory cgroup, which is made below the test's own. That needs cgroup v1."""

import contextlib
import os
import re
import sys
import urllib.request
from pathlib import Path

import pytest

from tests.cluster import kill_worker
from tests.harness import free_port, need, run, wait_until

# The page cache is charged to the cgroup that first touches it, so the job makes its own file.
TRAIN = """
import torch
from elasticd.trainer import Checkpointer
model = torch.nn.Linear(4096, 4096)  # 64 MiB
if ATTEMPT == 0:
    with open("data", "wb") as file:
        for _ in range(800):
            file.write(bytes(1 << 20))
        os.fsync(file.fileno())
    # Making room for the file deactivates pages, so its end, which fits, is read again.
    with open("data", "r+b", buffering=0) as file:
        for first_mib in (0, 320, 320, 320):
            for mib in range(first_mib, 800):
                for _ in range(3):
                    os.pread(file.fileno(), 1 << 20, mib << 20)
        if sys.argv[1] == "dirty":
            for mib in range(320, 800):
                os.pwrite(file.fileno(), b"x" * (1 << 20), mib << 20)
    note(stat=pathlib.Path(sys.argv[2], "memory.stat").read_text())
with Checkpointer("run", {"model": model}, snapshot_every=1) as checkpointer:
    step = checkpointer.restore()
    while True:
        time.sleep(0.2)
        checkpointer.step_done(step := step + 1)
"""


@pytest.fixture
def cgroup(launcher, tmp_path):
    """A cgroup with a limit of 1 GiB."""
    need(run("stat", "-fc", "%T", tmp_path).stdout.strip() != "tmpfs", "a TMPDIR on a disk")
    own = re.search(r"(?m)^\d+:memory:(.*)", Path("/proc/self/cgroup").read_text())
    if not own:
        pytest.skip("needs the memory controller on cgroup v1")
    path = Path(f"/sys/fs/cgroup/memory{own[1]}") / f"elasticd-test-{os.getpid()}"
    with contextlib.suppress(OSError):
        path.mkdir()
    need(path.exists(), "the privilege to make a cgroup")
    try:
        (path / "memory.limit_in_bytes").write_text("1G")
        yield path
    finally:
        launcher.__exit__()
        wait_until(lambda: not (path / "cgroup.procs").read_text(), "an empty cgroup")
        (tmp_path / "data").unlink(missing_ok=True)
        path.rmdir()


def inside(cgroup):
    return ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', cgroup]


def shortages(agent):
    return [finding["text"] for finding in agent.events("finding") if "memory" in finding["kind"]]


@pytest.mark.parametrize("pages", ["clean", pytest.param("dirty", marks=pytest.mark.full)])
def test_in_1_gib_snapshots_stay_on_after_reading_800_mib(launcher, cgroup, pages):
    port = free_port()
    flags = ["--cold", "--metrics-addr", f"127.0.0.1:{port}"]
    agent = launcher.start(*flags, launcher.script(TRAIN), pages, cgroup, wrapper=inside(cgroup))
    agent.status(lambda status: shortages(agent) or (status["checkpoint"]["memory_step"] or 0) > 2)
    stat = dict(map(str.split, launcher.notes()[0]["stat"].splitlines()))
    assert int(stat["active_file"]) > 300 << 20
    assert shortages(agent) == []
    scrape = urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics", timeout=60).read().decode()
    assert float(re.search(r"(?m)^elasticd_host_memory_total_bytes (.*)", scrape)[1]) == 1 << 30
    kill_worker(agent)
    assert agent.nth("restored", 1)["tier"] == "memory"
    assert "oom_kill 0" in (cgroup / "memory.oom_control").read_text()


def test_a_memfd_that_fills_the_limit_is_reported(cgroup, tmp_path):
    """The kernel counts a memfd as page cache, but cannot reclaim it."""
    code = """if True:
        import os, pathlib
        from elasticd.agent.health.host import HostDetector
        detector = HostDetector(pathlib.Path("."), pathlib.Path("/sys"))
        before = detector.read()
        size = detector.metrics["memory_available_bytes"] - (20 << 20)
        os.posix_fallocate(os.memfd_create("full"), 0, size)
        print(before, *(finding.text for finding in detector.read()))
    """
    done = run(*inside(cgroup), sys.executable, "-c", code, cwd=tmp_path)
    expected = r"\[\] only \d+ of 1024 MiB of RAM are available within the cgroup's limit\n"
    assert re.fullmatch(expected, done.stdout), done.stderr
