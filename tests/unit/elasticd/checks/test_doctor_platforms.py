"""`doctor`'s checks of the installed units, device nodes, Yama, torch's version, and pods."""

import json
import os
import resource
import shutil
import subprocess

import pytest

from elasticd.checks import doctor
from elasticd.checks.doctor import gpus, job_environment
from elasticd.cli import install_service
from elasticd.config.flags import parse_flags
from elasticd.config.job import build_config
from elasticd.ctl import parser


@pytest.fixture
def context(tmp_path):
    """Returns a context whose /etc, /proc and /dev are in `tmp_path`."""

    def create(flags="", **env):
        config = build_config(parse_flags(flags.split(), {}), env)
        directories = {f"{name}_dir": tmp_path / name for name in ("etc", "proc", "dev")}
        return doctor.CheckContext(config.job, None, daemon=config, **directories)

    return create


def describe(results):
    return [f"{result.level}: {result.text}" for result in results]


def check(name, context):
    return describe(doctor.run_checks(context, only=name))


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.mark.parametrize("name", ["service", "container", "pod", "slurm", "stacks"])
def test_a_check_of_another_platform_says_nothing(context, name):
    assert check(name, context()) == []


@pytest.mark.parametrize("name", ["elasticd.service", "elasticd@.service"])
def test_an_outdated_unit_is_found(context, tmp_path, name):
    install_service.main(["--root", str(tmp_path), "--user", "ada"])
    assert check("service", context()) == ["ok: the installed units are those of this release"]
    unit = tmp_path / "etc/systemd/system" / name
    unit.write_text(unit.read_text().replace("Wants=", "RestrictSUIDSGID=yes\n#"))
    assert check("service", context()) == [
        f"warning: {unit} differs from this release's in RestrictSUIDSGID, Wants"
    ]


def test_missing_device_nodes_are_named_if_cuda_cannot_create_them(context, tmp_path, monkeypatch):
    def problems():
        return describe(gpus._find_device_node_problems(context()))

    monkeypatch.setenv("PATH", str(tmp_path))
    assert problems() == []
    write(tmp_path / "proc/driver/nvidia/gpus/0000:3b:00.0/information")
    for node in ("nvidiactl", "nvidia3"):
        write(tmp_path / "dev" / node)
    (problem,) = problems()
    assert problem.startswith(f"warning: there is no {tmp_path}/dev/nvidia-uvm, and CUDA")
    (tmp_path / "nvidia-modprobe").touch(0o755)
    assert problems() == []
    write(tmp_path / "proc/self/status", "NoNewPrivs:\t1\n")
    assert problems() == [problem]
    write(tmp_path / "dev/nvidia-uvm")
    assert problems() == []


@pytest.mark.parametrize(
    ("scope", "capabilities", "levels"),
    [(0, 0, []), (1, 0, ["ok"]), (2, 0, ["warning"]), (2, 1 << 19, []), (3, 1 << 19, ["warning"])],
)
def test_yama(context, tmp_path, scope, capabilities, levels):
    write(tmp_path / "proc/sys/kernel/yama/ptrace_scope", f"{scope}\n")
    write(tmp_path / "proc/self/status", f"CapPrm:\tffffffff\nCapEff:\t{capabilities:016x}\n")
    assert [result.level for result in doctor.run_checks(context(), only="stacks")] == levels


@pytest.mark.parametrize(
    ("version", "levels"),
    [("2.1.2+cu121", ["error"]), ("2.7.1", ["warning"]), ("2.8.0", []), ("2.99.0a0", ["warning"])],
)
def test_a_torch_that_the_job_finds_without_naming_its_interpreter(context, version, levels):
    results = job_environment._find_version_problems(context(), version)
    assert [result.level for result in results] == levels


@pytest.mark.parametrize(
    ("command", "warns"),
    [("echo; read line", True), ("trap 'kill $!' TERM; echo; read line", False)],
)
def test_a_shell_as_pid_1_must_handle_sigterm(context, tmp_path, command, warns):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([shutil.which("sh"), "-c", command], **pipes) as shell:
        shell.stdout.readline()
        (tmp_path / "proc").mkdir()
        (tmp_path / "proc/1").symlink_to(f"/proc/{shell.pid}")
        assert ["SIGTERM" in text for text in check("container", context())] == [True] * warns
        assert check("container", context(SLURM_JOB_ID="1")) == []


def test_a_pod_without_a_token(context, tmp_path):
    env = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "ELASTICD_SERVICE_ACCOUNT_DIR": str(tmp_path)}
    grace, node, metrics = check("pod", context(**env))
    assert grace.startswith("warning: the grace period is unknown")
    assert node.startswith("warning: the pod's node is unknown")
    assert metrics.endswith("cannot reach the metrics at 127.0.0.1")
    mended = context("--grace-period 120 --metrics-addr 0.0.0.0:9617", NODE_NAME="gpu1", **env)
    assert check("pod", mended) == ["ok: a stop has 120 s to finish a step and save"]


def test_locked_memory_matters_only_with_infiniband(context, tmp_path, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1 << 20, 1 << 20))
    laptop = context(ELASTICD_SYSFS=str(tmp_path))
    assert check("limits", laptop) == ["ok: 1.0 MiB locked memory, and 1048576 open files"]
    write(tmp_path / "class/infiniband/mlx5_0/node_type")
    assert check("limits", laptop)[0].startswith("warning: locked memory is limited")


def run_doctor(monkeypatch, capsys, only, flags, **env):
    monkeypatch.setattr(doctor, "_CHECKS", {only: doctor._CHECKS[only]})
    monkeypatch.setattr(os, "environ", env)
    assert parser.main(["doctor", "--json", *flags]) == 0
    return [
        (found["level"], found["text"]) for found in json.loads(capsys.readouterr().out)["checks"]
    ]


def test_under_srun_the_step_completes_the_flags(monkeypatch, capsys):
    step = {"JOB_ID": "5", "STEP_ID": "0", "STEP_NODELIST": "localhost,b", "NODEID": "0"}
    step |= {"STEP_TASKS_PER_NODE": "1(x2)", "LOCALID": "0"}
    env = {f"SLURM_{name}": value for name, value in step.items()}
    results = run_doctor(monkeypatch, capsys, "addresses", ["--", "--nnodes", "1:2"], **env)
    assert "would reach this one" in results[0][1]


def test_without_flags_nothing_is_assumed_about_a_pods_agent(monkeypatch, capsys, tmp_path):
    env = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "ELASTICD_SERVICE_ACCOUNT_DIR": str(tmp_path)}
    results = run_doctor(monkeypatch, capsys, "pod", [], NODE_NAME="gpu1", **env)
    assert [level for level, _ in results] == ["ok"]
