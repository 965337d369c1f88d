"""The settings that come from srun's variables, and the arguments of a resumed trainer."""

import shlex

import pytest

from elasticd.agent.core.model.job import ExternalCheckpoint
from elasticd.agent.workers import arguments
from elasticd.config import job
from elasticd.config.flags import parse_flags
from elasticd.errors import UsageError
from elasticd.launchers import slurm

SRUN = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_NODEID": "1", "SLURM_LOCALID": "0"}
SRUN |= {"SLURM_STEP_NODELIST": "127.0.0.[1-3]", "SLURM_STEP_TASKS_PER_NODE": "4(x2),4"}


def spec_of(words, env=None):
    env = env or {}
    settings = parse_flags(shlex.split(words), env)
    if step := slurm.detect_step(env):
        slurm.check_task_layout(step, settings, env)
        settings = slurm.with_step_defaults(settings, step)
    return job.build_config(settings, env).job


@pytest.mark.parametrize(
    ("flags", "given", "restart"),
    [
        (
            "--profile megatron",
            "--save /a --load /base --no_load_optim --finetune x --ckpt-step 5 --tini=-1",
            "--save /a x --tini=-1 --load /a",
        ),
        (
            "--profile lightning --checkpoint-dir /a",
            "fit --ckpt_path=last.ckpt m-{step:02d} --p=",
            "fit m-{step:02d} --p= --ckpt_path /a/b",
        ),
        (
            "--profile huggingface",
            "--overwrite_output_dir --output_dir /a --resume_from_checkpoint True",
            "--output_dir /a --resume_from_checkpoint /a/b",
        ),
        (
            "--profile lightning --checkpoint-dir /a --resume-add 'ckpt=${checkpoint}' "
            "--resume-add '--at ${step}' --resume-drop '--init PATH'",
            "ckpt=null a=1 --init base x",
            "a=1 x ckpt=/a/b --at 7",
        ),
    ],
)
def test_the_restart_command(flags, given, restart):
    spec = spec_of(f"{flags} /dev/null {given}")
    assert arguments.generation_args(spec, None) == given.split()
    assert arguments.generation_args(spec, ExternalCheckpoint("/a/b", 7, 0)) == restart.split()


def test_srun_supplies_the_rendezvous_unless_flags_do():
    given = "/dev/null --master-addr a --dist_url=tcp://a:1 --init-method env://"
    spec = spec_of(given, SRUN)
    rendezvous = spec.rendezvous
    assert (rendezvous.settings.nnodes, spec.local_world_size, rendezvous.node_rank) == (
        (3, 3),
        4,
        1,
    )
    assert (rendezvous.job_id, rendezvous.endpoints[0][0], rendezvous.is_host) == (
        "slurm-7.0-0",
        "127.0.0.1",
        False,
    )
    assert " ".join(arguments.generation_args(spec, None)) == (
        "--master-addr ${master_addr} --dist_url=tcp://${master_addr}:${master_port} "
        "--init-method env://"
    )
    rendezvous = spec_of(
        "--nnodes 2:3 --rdzv-backend etcd --rdzv-endpoint e /dev/null", SRUN
    ).rendezvous
    assert (rendezvous.settings.nnodes, rendezvous.endpoints) == ((2, 3), (("e", 2379),))
    assert rendezvous.job_id == "slurm-7-0"  # the same for an srun on each node
    assert spec_of("/dev/null", SRUN | {"SLURM_PTY_PORT": "1"}).rendezvous.is_standalone
    assert slurm.first_host("rack[01-02]n[3,7],login") == "rack01n3"


@pytest.mark.parametrize(
    ("flags", "env", "message"),
    [
        ("--nproc-per-node 8", SRUN, "give srun --ntasks-per-node=1"),
        ("", SRUN | {"SLURM_STEP_TASKS_PER_NODE": "4,3"}, "more tasks on some nodes"),
        ("", SRUN | {"SLURM_GPUS_PER_TASK": "1"}, "--gpu-bind=none"),
        ("", {"SLURM_STEP_NODELIST": "a"}, "incomplete"),
        ("--requeue", {}, "under Slurm"),
        ("--profile megatron", {}, "since the script has no --save"),
        ("--resume-add --a", {}, "--profile or --checkpoint-glob"),
    ],
)
def test_what_cannot_work_is_refused_with_a_fix(flags, env, message):
    with pytest.raises(UsageError, match=message):
        spec_of(f"{flags} /dev/null", env)
