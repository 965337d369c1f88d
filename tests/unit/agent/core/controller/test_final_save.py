"""What the leader does about steps that are only in memory, at a stop and at the job's end."""

import signal

import pytest

from elasticd.agent.core import events
from elasticd.agent.core.controller.final_save import MIN_OPERATOR_WAIT_S
from elasticd.agent.core.messages import CommandRequest
from elasticd.agent.core.model import replace
from elasticd.agent.core.model.job import JobState
from elasticd.agent.core.model.snapshots import (
    CheckpointerInfo,
    HeldSnapshot,
    RejectedShard,
    RequestResult,
    RescueRequest,
    SnapshotKey,
    SnapshotReport,
)
from elasticd.agent.snapshots.checksums import describe_non_finite
from tests.story import Story


class CheckpointedJob(Story):
    """One rank at step 30, with that snapshot in memory and step 10 on disk."""

    def __init__(self, disk_error="", state_dir_error="", snapshot_step=30, **options):
        super().__init__(workers=1, **options)
        self.disk_error, self.state_dir_error = disk_error, state_dir_error
        self.launch(resume=10, step=30)
        generation = self.starts[-1].generation
        self.key = SnapshotKey(generation, 1, snapshot_step, False, "run", 1)
        checkpointer = CheckpointerInfo(generation, 1, 0, "run", "run/staging", 3, None, 10, 10)
        held = (HeldSnapshot(self.key, (0,), (0,), False),)
        self.snapshot_report = SnapshotReport()
        self.report(
            checkpointer=checkpointer,
            held=held,
            is_open=True,
            last_reported_key=self.key,
            buffers_per_rank=3,
        )

    @property
    def job(self):
        return self.node.cluster_state.job

    def report(self, **changes):
        self.snapshot_report = replace(self.snapshot_report, **changes)
        self.tell(events.SnapshotsChanged(self.snapshot_report))

    def command(self, name, **details):
        me = self.node.policy.me
        self.tell(
            events.MessageReceived(
                CommandRequest(me, name, me.name, name, self.job.generation, **details)
            )
        )

    def rescue(self, directory, is_automatic=False):
        self.command("rescue", rescue=RescueRequest(directory, f"{directory}/s", 0, is_automatic))

    def worker_exits(self, code):
        self.report(is_open=False, is_ready_to_stop=False)
        self.exits(0, code)

    def stops_at_barrier(self):
        self.report(is_ready_to_stop=True)
        self.worker_exits(-15)

    def serve(self, seconds):
        """Advances the clock, and answers the leader's save and rescue requests."""
        for _ in range(int(seconds * 2)):
            self.wait(0.5)
            plan = self.node.consensus_state.snapshot_plan
            if save := plan.save:
                committed = None if self.disk_error else (save.staging_dir, save.key.step)
                self.report(
                    save_result=RequestResult(save.request_id, self.disk_error),
                    last_commit=committed,
                )
            if plan.wants_automatic_rescue:
                self.rescue("state", is_automatic=True)
            if rescue := plan.rescue:
                error = self.state_dir_error if rescue.staging_dir == "state/s" else ""
                self.report(
                    rescue_result=RequestResult(rescue.request_id, error, did_commit=not error)
                )


def test_a_job_that_succeeds_saves_its_last_snapshot_first():
    job = CheckpointedJob()
    job.worker_exits(0)
    assert job.result is None
    job.serve(5)
    assert (job.result.exit_status, job.logged("checkpoint")[-1]["step"]) == (0, 30)


def test_a_job_whose_last_save_fails_waits_and_succeeds_once_the_disk_is_back():
    job = CheckpointedJob("disk full")
    job.worker_exits(0)
    job.serve(60)
    assert job.result is None
    assert "step 30 is only in memory and in state: disk full" in job.job.reason
    job.disk_error = ""
    job.serve(5)
    assert job.result.reason.endswith("status 0; step 30 has since been saved")


def test_a_rescue_ends_the_wait_and_is_remembered_by_the_next_run():
    job = CheckpointedJob("disk full")
    job.state_dir_error = "no room"
    job.tell(events.StopRequested(signal.SIGTERM))
    job.stops_at_barrier()
    job.serve(60)
    assert job.result is None
    job.rescue("elsewhere")
    job.serve(5)
    assert (job.result.exit_status, job.result.lost_steps) == (75, 0)
    assert "step 30 is in elsewhere" in job.result.reason
    (history,) = Story(
        workers=1, persistent_state=job.persistent_state
    ).node.cluster_state.job.history.directories
    assert (history.saved_step, history.rescued.directory, history.first_step) == (
        10,
        "elsewhere",
        None,
    )


def test_a_run_that_has_succeeded_passes_no_history_on():
    job = CheckpointedJob()
    job.worker_exits(0)
    job.serve(5)
    assert job.job.history.directories[0].saved_step == 30
    assert (
        Story(
            workers=1, persistent_state=job.persistent_state
        ).node.cluster_state.job.history.directories
        == ()
    )


@pytest.mark.parametrize(
    ("state_dir_error", "words", "lost"),
    [("", "step 30 is in state", 0), ("no room", "steps 11 to 30 were lost", 20)],
)
def test_the_wait_for_an_operator_times_out_as_a_failure(state_dir_error, words, lost):
    job = CheckpointedJob("disk full", state_dir_error)
    job.worker_exits(0)
    job.serve(MIN_OPERATOR_WAIT_S - 10)
    assert job.result is None
    job.serve(30)
    assert (job.result.exit_status, job.result.lost_steps) == (1, lost)
    assert words in job.result.reason and "disk full" in job.result.reason


def test_a_signal_with_a_failing_disk_leaves_a_copy_and_is_no_clean_stop():
    job = CheckpointedJob("disk full")
    job.tell(events.StopRequested(signal.SIGTERM))
    job.stops_at_barrier()
    job.serve(20)
    assert (job.result.exit_status, job.logged("rescued")) == (
        1,
        [{"step": 30, "directory": "state"}],
    )


def test_a_stop_that_cannot_save_pauses_until_it_is_forced():
    job = CheckpointedJob("disk full", "no room")
    job.command("stop")
    job.stops_at_barrier()
    job.serve(20)
    assert (job.result, job.job.state) == (None, JobState.PAUSED)
    assert job.logged("stop_refused") == [{"step": 30, "reason": "disk full"}]
    job.command("stop", force=True)
    job.serve(20)
    assert (job.result.exit_status, job.result.lost_steps) == (75, 20)


@pytest.mark.parametrize("name", ["stop", "pause", "restart"])
def test_a_command_waits_for_a_slow_step_unless_it_is_forced(name):
    job = CheckpointedJob(snapshot_step=20, stop_grace_s=30)
    job.command(name)
    job.wait(300)
    assert job.signals == []
    job.command(name, force=True)
    job.wait(31)
    assert job.signals[0] == signal.SIGTERM


def test_a_stop_by_signal_names_the_steps_that_no_snapshot_had():
    job = CheckpointedJob(snapshot_step=20, stop_grace_s=30)
    job.tell(events.StopRequested(signal.SIGTERM))
    job.wait(31)
    job.worker_exits(-9)
    job.serve(5)
    assert (job.result.exit_status, job.result.lost_steps) == (75, 10)
    assert "steps 21 to 30 were lost" in job.result.reason


def test_weights_that_are_not_finite_end_the_job_with_the_last_good_step_saved():
    job = CheckpointedJob()
    job.report(
        non_finite_shard=RejectedShard(replace(job.key, step=31), 0, describe_non_finite(0, 31))
    )
    job.worker_exits(-15)
    job.serve(5)
    assert (job.result.exit_status, len(job.starts)) == (1, 1)
    assert "not finite at step 31" in job.result.reason
    assert job.logged("checkpoint")[-1]["step"] == 30


def test_a_command_from_every_node_of_a_large_job_stays_acknowledged():
    job = CheckpointedJob()
    ids = tuple(f"from-node-{number}" for number in range(64))
    for command_id in ids:
        job.command("release", id=command_id)
    assert job.job.applied_command_ids == ids
