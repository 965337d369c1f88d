"""Checkpoint and state directories on FUSE mounts, and in the surroundings of a pod."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from elasticd.agent.external_checkpoints.layouts import LAYOUTS
from elasticd.agent.external_checkpoints.scanner import CheckpointScanner
from elasticd.agent.spec import ResumeSpec
from elasticd.checks import doctor
from elasticd.config.flags import parse_flags
from elasticd.config.job import build_config
from elasticd.errors import UsageError
from elasticd.state import registry
from elasticd.trainer import CheckpointError
from elasticd.trainer.checkpoint.storage import staging_dirs
from tests.fuse import mounted
from tests.harness import BIN, need, need_program, run, wait_until
from tests.unit.trainer.checkpoint.helpers import Training, names

TRAINING = """
    import torch
    from elasticd.trainer import Checkpointer
    with Checkpointer(sys.argv[1], {"model": torch.nn.Linear(2, 2)}) as checkpointer:
        note(step=checkpointer.restore())
        checkpointer.step_done(1)
"""
LEASE_HOLDER = """
import pathlib, sys, threading, time
from elasticd.agent import lease
staging, reader = pathlib.Path(sys.argv[1]), threading.Thread(target=sys.stdin.read)
reader.start()
while reader.is_alive():
    lease.renew(staging)
    time.sleep(0.02)
lease.release(staging)
"""


def ask_doctor(directory):
    spec = build_config(parse_flags([], {}), {"ELASTICD_SYSFS": "/no"}).job
    (result,) = doctor.run_checks(doctor.CheckContext(spec, directory), only="checkpoints")
    return result.level, result.text


def unshare(*options):
    command = [need_program("unshare"), *options]
    need(run(*command, "true").returncode == 0, "the privilege to create namespaces")
    return command


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("rclone-bucket", "rclone renames a directory by copying"),
        ("bindfs-as-s3fs", "s3fs renames a directory by copying"),
        ("copying-rename", "its file system renames a directory by copying"),
        ("no-rename", "cannot rename a directory: Function not implemented"),
        ("rename-limit", "cannot rename a directory: Too many open files"),
    ],
)
def test_a_mount_without_atomic_renames_is_refused_before_the_first_step(tmp_path, kind, cause):
    with mounted(kind, tmp_path) as mount:
        training = Training()
        with pytest.raises(CheckpointError, match=f"cannot commit checkpoints.*{cause}.*NFS"):
            training.run(mount / "run", 2)
        assert (training.optimizer.state, names(mount / "run")) == ({}, [])
        level, text = ask_doctor(mount / "run")
        assert (level, cause in text) == ("error", True)


@pytest.mark.parametrize("kind", ["no-change-time", "rclone-disk", "bindfs-as-gcsfuse"])
def test_a_mount_with_real_renames_saves_and_resumes(tmp_path, kind, caplog):
    with mounted(kind, tmp_path) as mount:
        Training().run(mount / "run", 4, keep=2)
        assert Training().run(mount / "run", 6, keep=2).resumed_from == 4
        assert names(mount / "run") == ["step-00000004", "step-00000006"]
        is_doubted = kind.endswith("gcsfuse")
        assert ("hierarchical namespace" in caplog.text) == is_doubted
        level, text = ask_doctor(mount / "run")
        assert (level != "error", "hierarchical namespace" in text) == (True, is_doubted)


def test_a_failing_test_leaves_no_mount(tmp_path):
    with pytest.raises(ZeroDivisionError), mounted("bindfs", tmp_path):
        raise ZeroDivisionError
    assert str(tmp_path) not in Path("/proc/self/mounts").read_text()


def test_a_job_on_a_bucket_fails_at_once_with_the_cause(launcher, tmp_path):
    with mounted("rclone-bucket", tmp_path) as mount:
        agent = launcher.start(launcher.script(TRAINING), mount / "run").wait(1)
    assert "cannot commit checkpoints in" in agent.stderr
    assert (launcher.notes(), len(agent.events("generation"))) == ([], 1)


def test_another_trainer_restarts_where_its_incomplete_save_cannot_be_renamed(tmp_path):
    with mounted("rename-limit", tmp_path) as mount:
        scanner = CheckpointScanner(ResumeSpec(mount / "out", LAYOUTS["huggingface"]), [], None)
        scanner.scan("launch")
        (mount / "out/checkpoint-2").mkdir(parents=True)
        (mount / "out/checkpoint-2/config.json").write_text("{}")
        (notice,) = scanner.scan("launch").notices
        assert notice.startswith("skipped the incomplete checkpoint checkpoint-2")


def test_a_replacement_pod_waits_for_the_last_save_of_its_predecessor(tmp_path):
    """The holder is PID 1 of its own namespace, and has this host's name."""
    old = staging_dirs.new_staging_dir(tmp_path, "old", 1)
    old.mkdir()
    pod = unshare("--pid", "--fork", "--mount-proc", "--kill-child")
    argv = [*pod, sys.executable, "-c", LEASE_HOLDER, old]
    with subprocess.Popen(argv, stdin=subprocess.PIPE) as holder:
        wait_until(lambda: list(old.glob("lease-*-1-*")), "the lease")
        # The holder's input ends when this process does, which is after several renewals.
        with subprocess.Popen(["sleep", "1"], stdout=holder.stdin):
            holder.stdin.close()
            staging_dirs.take_over(staging_dirs.new_staging_dir(tmp_path, "new", 1), "new", 1, None)
        assert (holder.wait(), old.exists()) == (0, False)  # no renewal has failed


def test_a_home_without_sockets_is_passed_over_and_elasticctl_finds_the_daemon(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(registry, "_LOCAL_DIRS", [tmp_path])
    with mounted("rclone-disk", tmp_path) as mount:
        monkeypatch.setenv("XDG_STATE_HOME", str(mount))
        state_dir = registry.acquire_state_dir(None, "job", "")
        assert state_dir.path.is_relative_to(os.environ["TMPDIR"])
        assert registry.default_state_dir("job", "") == state_dir.path
        state_dir.journal.touch()
        monkeypatch.delenv("TMPDIR")  # as in another shell than the batch job's
        assert registry.list_state_dirs() == [state_dir]
        with pytest.raises(UsageError, match=r"no Unix sockets.*local disk with --state-dir"):
            registry.acquire_state_dir(mount / "state", "job", "")


@pytest.mark.parametrize("home", [[], ["HOME=/tmp/home"]], ids=["no home", "a read-only home"])
def test_a_user_with_no_account_and_a_read_only_tmp_needs_no_flags(home):
    """The user keeps only the capability to read the checkout, wherever that is."""
    user = "setpriv --reuid 54321 --regid 54321 --clear-groups"
    user += " --inh-caps +dac_read_search --ambient-caps +dac_read_search"
    user += f" env -i PATH={os.defpath} {' '.join(home)}"
    script = f"""
        set -e
        mount -t tmpfs tmpfs /dev/shm
        mount -t tmpfs -o ro tmpfs /var/tmp
        mount --rbind /tmp /tmp && mount -o remount,bind,ro /tmp
        cd /
        {user} {BIN}/elasticd run --metrics-addr off --no-python sleep 300 >&2 &
        until {user} {BIN}/elasticctl status --json; do kill -0 $!; sleep 0.2; done
        ls /dev/shm >&2
    """
    need_program("setpriv")
    done = run(*unshare("--pid", "--fork", "--mount-proc", "--kill-child"), "sh", "-c", script)
    assert done.returncode == 0, done.stderr
    assert (json.loads(done.stdout)["schema"], "elasticd-54321" in done.stderr) == (1, True)
