"""Planned changes lose no step. No snapshot is due in these jobs but the one that is agreed on."""

import json
import signal

from safetensors.torch import load_file

from tests.cluster import c10d
from tests.counters import Counter
from tests.harness import ctl

NEVER = {"snapshot_every": 10**6, "checkpoint_every": 10**6}


def stepping(job, via, size, after=0):
    def has_stepped(status):
        found, resumed = status["job"], status["checkpoint"]["resumed_from"]
        is_new = found["generation"] > after and found["world_size"] == size
        return is_new and resumed is not None and (found["step"] or 0) > resumed + 1

    return job[via].status(has_stepped)["job"]["generation"]


def test_joins_drains_pauses_restarts_and_a_stop(launcher, tmp_path):
    flags = [*c10d(), "--nnodes", "1:3", "--max-restarts", 0, "--rdzv-conf", "last_call_timeout=0"]
    job = Counter(launcher, flags, **NEVER)
    job.start("a")
    stepping(job, "a", 1)
    job.start("b")
    job.start("c")
    generation = stepping(job, "a", 3)
    job["c"].ctl("restart")
    generation = stepping(job, "a", 3, generation)
    job["c"].ctl("drain", "a")  # the leader
    job["a"].wait(75)
    generation = stepping(job, "b", 2, generation)
    job["b"].ctl("pause")
    status = job["c"].status(lambda status: status["job"]["state"] == "paused")
    assert status["checkpoint"]["durable_step"] == job.last_step()
    assert all(w["state"] != "running" for node in status["nodes"] for w in node["workers"])
    job["c"].ctl("resume")
    generation = stepping(job, "b", 2, generation)
    job["c"].process.send_signal(signal.SIGUSR1)
    job["c"].wait(75)
    stepping(job, "b", 1, generation)
    job["b"].ctl("stop")
    assert job["b"].wait(75).events("incident") == []
    assert set(job.repeats()) == {0}
    assert "disk" not in {event["tier"] for event in job["b"].events("restored")}

    last = json.loads(job["b"].ctl("checkpoints", "--verify", "--json"))["checkpoints"][-1]
    assert (last["step"], last["verified"]) == (job.last_step(), True)
    step, target = job.on_disk()[0], tmp_path / "model.safetensors"
    job["b"].ctl("checkpoints", "--step", step, "--export", target)
    weights = load_file(target)
    assert weights["sharded"].flatten().tolist() == list(range(step, step + 280_000))
    assert weights["shared"].tolist() == [step] * 3
    assert "exists" in ctl("checkpoints", tmp_path / "run", "--export", target).stderr


def test_a_signal_to_one_node_of_a_fixed_job_saves_one_step_on_all(launcher):
    job = Counter(launcher, [*c10d(), "--nnodes", 2, "--max-restarts", 0], **NEVER)
    job.start_in_order("ab")
    stepping(job, "a", 2)
    job["b"].process.terminate()
    job["b"].wait(75)
    assert job.on_disk() == [job.last_step()]
    job["a"].status(lambda status: status["job"]["state"] == "waiting")
    job.start("b")
    stepping(job, "a", 2, after=1)
    for agent in job.nodes.values():
        agent.process.terminate()
    for agent in job.nodes.values():
        assert agent.wait(75).events("incident") == []
    assert (job.on_disk()[-1], job.repeats()) == (job.last_step(), [0])


def test_the_clock_saves_and_the_cadence_sets_itself(launcher):
    job = Counter(launcher, ["--nproc-per-node", 2], checkpoint_seconds=0.5)
    agent = job.start("a")
    agent.nth("checkpoint", 3)
    agent.status(lambda status: (status["checkpoint"]["snapshot_every"] or 0) > 1)
    job.finish("a")
