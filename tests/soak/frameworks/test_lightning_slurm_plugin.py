"""Lightning with its Slurm plug-in and without snapshots, through a kill and a planned restart."""

import json

from tests.cluster import kill_worker
from tests.harness import JOBS


def test_the_job_resumes_from_its_checkpoint_and_loses_nothing_at_a_restart(launcher):
    def steps(generation):
        return [note["step"] for note in launcher.notes(2, rank=0, attempt=generation)]

    # As in a batch script that asks for 8 tasks. Lightning's plug-in would take them for ranks.
    env = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "8", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
    flags = ["--profile", "lightning", "--checkpoint-dir", "out", "--snapshot-every", 0]
    agent = launcher.start(*flags, JOBS / "lightning_slurm_plugin.py", workers=2, env=env)
    agent.status(lambda status: (status["checkpoint"]["durable_step"] or 0) >= 20)
    agent.status(lambda status: 2 <= status["job"]["step"] % 10 <= 4)
    kill_worker(agent)
    first = steps(2)[0]
    assert (first % 10, 0 <= steps(1)[-1] - first <= 10) == (1, True)
    assert agent.nth("recovered", 1)["step"] == first - 1
    agent.ctl("restart")
    assert steps(3)[0] == steps(2)[-1] + 1
    agent.ctl("stop")
    assert len(agent.wait(75).events("incident")) == 1
    assert json.loads(agent.ctl("report", "--json"))["time"]["seconds"]["checkpoint_stall"] > 0
