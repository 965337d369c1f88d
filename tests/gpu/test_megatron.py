"""Runs Megatron's own training loop through a kill."""

from tests import megatron
from tests.gpu import rig


def test_megatron_resumes_from_its_checkpoint_after_a_kill(ranks, launcher, record):
    env = megatron.environment()
    flags = [*megatron.FLAGS, "--distributed-backend", rig.BACKEND, "--save", "checkpoints"]
    leader, follower = ranks.start("--profile", "megatron", megatron.SCRIPT, *flags, env=env)
    megatron.kill_after_step_8(launcher)
    record(incident=leader.nth("incident", 1))
    leader.wait()
    follower.wait()
    record(restart=leader.events("generation")[-1], notes=launcher.notes())
    megatron.check_resumed_at_step_6(launcher)
