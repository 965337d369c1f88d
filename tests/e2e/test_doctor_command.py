"""`elasticctl doctor`, on fake hardware and against a real API server and Slurm."""

import json

import pytest

from elasticd.agent.core.model import replace
from elasticd.checks import doctor
from elasticd.config import job
from elasticd.config.flags import parse_flags
from elasticd.ctl import parser
from tests.hardware import GPU_IS_LOST, Hardware
from tests.harness import BIN, free_port, run
from tests.kubernetes import ControlPlane
from tests.kubernetes.accounts import Account, rule
from tests.slurm import KILL_WAIT_S, Slurm


def test_the_doctor_finds_each_problem_and_suggests_a_fix(tmp_path):
    hardware = Hardware(tmp_path, "a", gpus=2)
    hardware.set(1, error=GPU_IS_LOST)
    hardware.set(0, cuLaunchKernel=719)
    hardware.port("1: DOWN")
    (tmp_path / "systemd").mkdir()
    (tmp_path / "systemd" / "logind.conf").write_text("[Login]\n#RemoveIPC=yes\n")
    (tmp_path / "file").touch()
    env = hardware.env | {"TORCH_NCCL_BLOCKING_WAIT": "1", "NCCL_SOCKET_IFNAME": "none0"}
    flags = f"--nnodes 2 --rdzv-backend etcd --rdzv-endpoint 127.0.0.1:{free_port()} /dev/null"
    spec = job.build_config(parse_flags(flags.split(), {}), env).job
    spec = replace(spec, entrypoint=replace(spec.entrypoint, python="/bin/false"))
    results = doctor.run_checks(
        doctor.CheckContext(spec, tmp_path / "file" / "run", tmp_path, uid=1000)
    )
    for check, level, words in (
        ("gpus", "error", "the GPU does not answer"),
        ("cuda", "error", "cuLaunchKernel returned"),
        ("torch", "error", "/bin/false"),
        ("store", "error", "Connection refused"),
        ("addresses", "error", "NCCL_SOCKET_IFNAME=none0"),
        ("addresses", "warning", "mlx5_0:1 is down"),
        ("limits", "warning", "RemoveIPC"),
        ("checkpoints", "error", "Not a directory"),
        ("variables", "warning", "no NCCL watchdog"),
    ):
        found = [r for r in results if (r.check, r.level) == (check, level) and words in r.text]
        assert found and found[0].fix, (check, results)


def test_the_doctor_passes_a_healthy_node_and_warns_of_a_low_limit(tmp_path):
    doctor = f"ulimit -l 64; exec {BIN}/elasticctl doctor --json --checkpoint-dir {tmp_path}"
    done = run("sh", "-c", doctor, env=Hardware(tmp_path, "a").env)
    texts = [check["text"] for check in json.loads(done.stdout)["checks"]]
    assert (done.returncode, "1 GPU without a fault" in texts) == (0, True)
    assert "a kernel has run on 1 GPU" in texts
    assert any(text.startswith("locked memory is limited to 64.0 KiB") for text in texts)


def test_the_doctor_ignores_a_script_after_the_flags(monkeypatch, capsys):
    monkeypatch.setattr(doctor, "_CHECKS", {"secret": doctor._CHECKS["secret"]})
    assert parser.main(["doctor", "--", "--nproc-per-node", "2", "missing.py", "--lr", "1"]) == 0
    assert "secret" in capsys.readouterr().out


@pytest.mark.full
def test_the_doctor_reads_the_grace_period_and_the_node_of_its_pod(tmp_path):
    with ControlPlane(tmp_path) as plane:
        plane.create({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "gpu1"}})
        env = Account(plane, [rule("pods", "get")]).pod("trainer", "gpu1")
        spec = job.build_config(parse_flags([], {}), env).job
        (result,) = doctor.run_checks(doctor.CheckContext(spec, None), only="pod")
    assert (result.level, result.text) == ("warning", "a stop has 30 s to finish a step and save")


@pytest.mark.full
def test_the_doctor_says_how_long_slurm_waits_for_a_stop(tmp_path):
    with Slurm(tmp_path) as slurm:
        checks = json.loads(slurm.run("srun", "-N1", "elasticctl", "doctor", "--json"))["checks"]
    (result,) = [check for check in checks if check["check"] == "slurm"]
    assert f"has {KILL_WAIT_S} s to save" in result["text"]
