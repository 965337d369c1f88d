"""`make gpu-check`: what a CPU cannot show. It skips without a GPU."""

import json
import os
import signal

import pytest
import torch

from tests import dpo_runs
from tests.harness import ctl

VISIBLE, GPUS = os.environ.get("CUDA_VISIBLE_DEVICES"), torch.cuda.device_count()
pytestmark = pytest.mark.skipif(not GPUS, reason="needs an NVIDIA GPU, and torch with CUDA")
two_gpus = pytest.mark.skipif(GPUS < 2, reason="needs 2 GPUs")
WAITS_IN_NCCL = """
    import torch, torch.distributed as dist
    from elasticd.trainer import restartable

    @restartable(timeout=30)
    def train():
        torch.cuda.set_device(RANK)
        dist.init_process_group("nccl")
        for step in range(10**9):
            dist.all_reduce(total := torch.ones(1, device="cuda"))
            if total.item() == 2 and step == 100:
                note(pid=os.getpid())
                while RANK == 1 and not ATTEMPT:
                    time.sleep(1)
            time.sleep(0.02)

    train()
"""


@pytest.fixture(autouse=True)
def with_gpus(private_home, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", VISIBLE or ",".join(map(str, range(GPUS))))


def test_nvml_reads_the_gpus_that_cuda_has(launcher):
    agent = launcher.start(launcher.script("signal.pause()"))
    gpus = agent.status(lambda status: status["nodes"][0]["gpus"])["nodes"][0]["gpus"]
    uuids = [f"GPU-{torch.cuda.get_device_properties(n).uuid}" for n in range(GPUS)]
    assert [(gpu["uuid"], gpu["health"]) for gpu in gpus] == [(uuid, "ok") for uuid in uuids]
    assert all(0 < gpu["celsius"] < 110 and gpu["watts"] > 0 for gpu in gpus)
    assert ctl("doctor").returncode == 0


def test_a_forked_worker_can_start_cuda(launcher):
    script = launcher.script("""
        import torch
        note(pid=os.getpid(), total=torch.ones(9, device="cuda").sum().item())
        signal.pause()
    """)
    agent = launcher.start(script)
    agent.warm()
    os.kill(launcher.notes(1)[0]["pid"], signal.SIGKILL)
    assert (launcher.notes(2)[1]["total"], agent.nth("generation", 2)["start"]) == (9, "warm")


@pytest.mark.parametrize("in_process", [False, pytest.param(True, marks=two_gpus)])
def test_the_trainer_resumes_from_a_pinned_snapshot(launcher, tmp_path, in_process):
    def start(name):
        flags = ["--snapshot_every", 1, "--in_process", in_process, "--min_step_seconds", 0.1]
        return launcher.start(*dpo_runs.flags(tmp_path / name, *flags), workers=min(GPUS, 2))

    start("plain").wait()
    agent = start("killed")
    agent.status(lambda status: (status["checkpoint"]["memory_step"] or 0) > 20)
    os.kill(agent.running()[-1], signal.SIGKILL)
    incident = json.loads(agent.wait().ctl("why", "--json"))
    assert (incident["tier"], incident["kept"]) == ("memory", [0] if in_process else None)
    dpo_runs.assert_follows(tmp_path / "killed", tmp_path / "plain", tolerance=1e-4)


@two_gpus
def test_nccls_recorder_names_the_culprit_and_an_abort_frees_the_other(launcher):
    agent = launcher.start("--hang-timeout", 5, launcher.script(WAITS_IN_NCCL), workers=2)
    incident = agent.nth("incident", 1)
    assert (incident["ranks"], "all_reduce" in incident["evidence"]) == ([1], True)
    launcher.notes(4)
    assert [len({note["pid"] for note in launcher.notes(rank=rank)}) for rank in (0, 1)] == [1, 2]
