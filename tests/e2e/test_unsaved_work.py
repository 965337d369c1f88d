"""Unsaved steps are never dropped silently, and two jobs cannot share a checkpoint directory."""

import json
import shutil

import pytest

from tests.cluster import c10d, kill_worker
from tests.counters import Counter
from tests.harness import JOBS, ctl

ONLY_SNAPSHOTS = {"snapshot_every": 1, "checkpoint_every": 10**6}


def refused(agent, *args):
    done = ctl("--state-dir", agent.home.path, *args)
    assert done.returncode == 1, done.stdout
    return done.stderr


def unmount(directory):
    """Replaces the directory with a file, so that not even root can create it again."""
    directory.rename(directory.with_name("unmounted"))
    directory.touch()


@pytest.mark.full
def test_a_job_on_two_nodes_is_rescued_from_a_lost_directory_and_resumes(launcher, tmp_path):
    job = Counter(launcher, [*c10d(), "--nnodes", 2], **ONLY_SNAPSHOTS)
    job.start_in_order("ab")
    job.steady("a", 2)
    job["b"].ctl("checkpoint")
    unmount(tmp_path / "run")
    assert "paused instead, and step" in refused(job["b"], "stop")
    assert job["b"].status()["checkpoint"]["durable_step"] is None
    assert "only in memory" in refused(job["b"], "pause")
    assert "already has checkpoints" in refused(
        job["b"], "checkpoint", "--to", tmp_path / "unmounted"
    )
    rescued = json.loads(job["b"].ctl("checkpoint", "--to", tmp_path / "rescue", "--json"))
    assert rescued["step"] == job.last_step()
    job["b"].ctl("stop")
    for name in "ab":
        assert f"is in {tmp_path}/rescue" in job[name].wait(75).stderr.splitlines()[-1]
    assert [path.name for path in (tmp_path / "rescue").iterdir()] == [
        f"step-{job.last_step():08d}"
    ]

    (tmp_path / "run").unlink()
    (tmp_path / "unmounted").rename(tmp_path / "run")
    job.start_in_order("ab")
    job.steady("a", 2)
    job.finish(*"ab")
    assert job.repeats() == [0]


@pytest.mark.full
def test_a_job_that_ends_unsaved_waits_and_leaves_a_private_copy(launcher, tmp_path):
    job = Counter(launcher, **ONLY_SNAPSHOTS)
    agent = job.start("a")
    job.steady("a", 1)
    unmount(tmp_path / "run")
    job.tell("until", 0)
    agent.status(lambda status: "The job waits" in status["job"]["reason"])
    assert "the job is ending" in refused(agent, "stop")
    assert "the job has failed" in refused(agent, "stop", "--force")
    (copy,) = agent.wait(1).home.path.glob("rescued/*/step-*")
    assert copy.name == f"step-{job.last_step():08d}"
    assert str(copy.parent) in agent.stderr.splitlines()[-1]
    assert copy.parent.stat().st_mode & 0o077 == 0
    assert f"last step: {job.last_step()}" in refused(agent, "status")


@pytest.mark.full
def test_a_job_that_has_saved_starts_from_nothing_only_with_fresh(launcher, tmp_path):
    job = Counter(launcher, **ONLY_SNAPSHOTS)
    job.start("a")
    job.steady("a", 1)
    job["a"].ctl("stop")
    (saved,) = job.on_disk()
    shutil.rmtree(tmp_path / "run")
    for _ in range(2):
        assert f"has saved step {saved}, but" in job.start("a").wait(1).stderr.splitlines()[-1]
        assert not (tmp_path / "run").exists()
    job.tell("until", 3)
    job.start("a", "--fresh").wait()
    assert job.on_disk() == [3]


@pytest.mark.full
def test_a_second_job_is_refused_even_while_the_first_has_no_workers(launcher, tmp_path):
    job = Counter(launcher, **ONLY_SNAPSHOTS)
    agent = job.start("a")
    job.steady("a", 1)
    agent.ctl("pause")
    second = launcher.start(JOBS / "counter.py", "{}").wait(1)
    assert f"another job (process {agent.process.pid} on" in second.stderr.splitlines()[-1]
    agent.ctl("resume")
    job.steady("a", 1, after=1)
    job.steady("a", 1, kill_worker(agent))
    job.finish("a")


TRAINS = """
import torch, torch.distributed as dist
from elasticd.trainer import Checkpointer

dist.init_process_group("gloo")
actor, critic = ({"updates": 0} for _ in range(2))
"""


def test_two_checkpointers_resume_from_one_snapshot(launcher):
    script = launcher.script(
        TRAINS
        + """
with Checkpointer("actor", {"state": actor}, snapshot_every=1) as one:
    start = one.restore()
    with Checkpointer("critic", {"state": critic}) as two:
        note(found=[start, two.restore(), actor["updates"], critic["updates"]])
        for step in range(start + 1, 21):
            actor["updates"] += 1
            one.step_done(step)
            critic["updates"] += 1
            dist.barrier()
            assert (step, ATTEMPT) != (18, 0)
            two.step_done(step)
note(found=[actor["updates"], critic["updates"]])
"""
    )
    agent = launcher.start(script, workers=2).wait()
    for rank in (0, 1):
        _, resumed, ended = (note["found"] for note in launcher.notes(rank=rank))
        assert resumed == resumed[:1] * 4 and resumed[0] > 0 and ended == [20, 20]
    assert [event["tier"] for event in agent.events("restored")] == ["memory"]


@pytest.mark.parametrize(
    "end", ["with saver: sys.exit(0)", "dist.destroy_process_group()", "os._exit(0)"]
)
def test_any_clean_exit_saves_the_last_step(launcher, tmp_path, end):
    every = 1 if "_exit" in end else 10**6  # without exit handlers, there is only the last snapshot
    script = launcher.script(
        TRAINS
        + f"""
saver = Checkpointer("run", {{"state": actor}}, snapshot_every={every})
for step in range(saver.restore(), 3):
    saver.step_done(step + 1)
    if {every} == 1:
        until_file(f"has-{{step + 1}}")
{end}
"""
    )
    agent = launcher.start(script, workers=2)
    for step in (1, 2, 3) if every == 1 else ():
        agent.status(lambda status: status["checkpoint"]["memory_step"] == step)  # noqa: B023
        launcher.touch(f"has-{step}")
    agent.wait()
    assert [path.name for path in tmp_path.glob("run/step-*")] == ["step-00000003"]


def test_ranks_that_name_different_directories_are_refused(launcher):
    script = launcher.script(
        TRAINS + """with Checkpointer(f"run{RANK}", {"state": actor}) as one: one.restore()"""
    )
    agent = launcher.start(script, workers=2).wait(1)
    assert "give all ranks the same directory" in agent.stderr.splitlines()[-1]
    assert len(agent.events("generation")) == 1


def test_a_program_that_a_worker_starts_cannot_take_its_directory(launcher, tmp_path):
    launcher.script(
        """
        from elasticd.trainer import Checkpointer
        with Checkpointer("run", {"state": {"updates": 0}}) as evaluation:
            evaluation.restore()
        """,
        name="evaluate.py",
    )
    script = launcher.script(
        TRAINS
        + """
with Checkpointer("run", {"state": actor}) as saver:
    saver.step_done(1)
    note(output=subprocess.getoutput(f"{sys.executable} evaluate.py"))
    saver.step_done(2)
"""
    )
    assert launcher.start(script).wait().events("incident") == []
    assert "use elasticd.trainer.load()" in launcher.notes()[0]["output"]
    assert (tmp_path / "run" / "step-00000002").exists()


def test_a_script_that_cannot_be_made_to_save_needs_force(launcher):
    agent = launcher.start(launcher.script("until_file('never')"))
    pids = agent.running()
    for command in ("stop", "pause", "restart", "drain", "quarantine"):
        assert f"To {command} anyway, add --force" in refused(agent, command)
    assert agent.running() == pids
    agent.ctl("restart", "--force")
    kill_worker(agent)
    assert "not restarted" in agent.wait(1).stderr.splitlines()[-1]
    assert len(agent.events("generation")) == 2
