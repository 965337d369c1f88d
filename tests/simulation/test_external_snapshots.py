"""The snapshots of a trainer that has its own checkpoints are saved only if they would be lost."""

import pytest

from elasticd.agent.core import events
from elasticd.agent.core.checkpointing.planner_input import PlannerInput
from elasticd.agent.core.messages import CommandRequest
from elasticd.agent.core.model import replace
from elasticd.agent.core.model.job import ExternalCheckpoint, Job, JobResult, JobState
from elasticd.agent.core.model.snapshots import RequestResult, SnapshotKey
from elasticd.agent.runtime.ipc.worker_messages import BeginPhase, CheckpointSaved, EndPhase
from tests.simulation.jobs import logged
from tests.simulation.snapshot_jobs import CHECKPOINTER, SnapshotJob, SnapshotMachine

EXTERNAL = replace(CHECKPOINTER, revision=1, is_external=True)


def external_job(**options):
    job = SnapshotJob(step_s=1, save_s=2, **options)
    for machine in job.machines:
        machine.update(checkpointer=EXTERNAL)
    job.world.run(0.1)
    return job


def tell_all(job, *messages):
    for machine in job.machines:
        for message in messages:
            machine.tell(events.WorkerMessage(machine.workers.ranks[0], message))


@pytest.mark.parametrize(("command", "is_saved"), [("checkpoint", 0), ("restart", 0), ("pause", 1)])
def test_a_command_saves_the_snapshot_only_if_training_stops(command, is_saved):
    job = external_job()
    leader = job.machines[0]
    request = CommandRequest(leader.node.policy.me, command, leader.name, "a test", generation=1)
    leader.tell(events.MessageReceived(request))
    job.world.run(10)
    assert leader.plan.last_barrier_step == 7
    assert job.disk_step == 7 * is_saved


@pytest.mark.parametrize(("own_save_s", "is_skipped"), [(5, False), (40, True)])
def test_a_stop_skips_a_trainers_save_that_cannot_fit(own_save_s, is_skipped):
    job = external_job(snapshot_every=1000)
    tell_all(job, BeginPhase(1, "saving", 3600, "storage"))
    job.world.run(own_save_s)
    tell_all(job, EndPhase(1), CheckpointSaved(0))
    job.world.run(1)
    step, leader = job.step, job.machines[0]
    for machine in job.machines:
        machine.signal()
    job.world.run(0.3)  # the platform takes a moment to give the deadline
    for machine in job.machines:
        machine.signal(30)
    assert job.world.run(5, lambda: leader.plan.barrier and leader.plan.barrier.step)
    assert leader.plan.barrier.skips_external_save == is_skipped
    assert job.world.run(30, lambda: leader.result)
    assert (job.disk_step, leader.result.lost_steps) == (step + 1, 0)


def test_a_snapshot_that_cannot_be_saved_neither_fails_nor_delays_a_stop(monkeypatch):
    def fail(machine, save):
        machine.update(save_result=RequestResult(save.request_id, "the disk is full"))

    monkeypatch.setattr(SnapshotMachine, "write", fail)
    job = external_job()
    assert job.stop(job.machines, grace_period_s=None) < 15
    assert {machine.result.exit_status for machine in job.machines} == {75}
    assert logged(job.machines[0], "checkpoint_failed")


def test_one_node_turns_snapshots_off_for_all_and_the_last_one_stays():
    job = external_job(snapshot_every=5)
    job.machines[2].update(off_reason="no memory")
    job.world.run(2)
    plans = [machine.plan for machine in job.machines]
    assert {(plan.off_reason, plan.snapshot_every) for plan in plans} == {("no memory", 0)}
    assert job.surviving_step() == 5


@pytest.mark.parametrize(
    ("reported", "scanned", "state", "is_superseded"),
    [
        (20, 20, JobState.FAILED, True),
        (10, 10, JobState.FAILED, False),  # the snapshot is the more exact
        (20, 5, JobState.FAILED, False),  # the trainer has saved only weights
        (5, 20, JobState.FAILED, False),  # the scan has found another stage's checkpoint
        (5, 5, JobState.SUCCEEDED, True),
    ],
)
def test_only_a_later_checkpoint_or_success_supersedes_a_snapshot(
    reported, scanned, state, is_superseded
):
    checkpoint, result = ExternalCheckpoint("path", scanned, 0), JobResult(state, 0, "")
    inputs = PlannerInput(
        Job("run", external_checkpoint=checkpoint, pending_result=result), {}, (), ()
    )
    key = SnapshotKey(1, 1, 10, False, "run", 3)
    assert inputs.is_superseded(replace(EXTERNAL, external_step=reported), key) == is_superseded
    assert not inputs.is_superseded(CHECKPOINTER, key)
