"""A stop of several nodes ends before the platform's SIGKILL, and saves as much as fits."""

import signal

import pytest

from tests.simulation.jobs import logged
from tests.simulation.snapshot_jobs import SnapshotJob

GRACE_S = 30


def outcomes(job):
    return {(machine.result.exit_status, machine.result.lost_steps) for machine in job.machines}


@pytest.mark.parametrize("backend", ["etcd", "c10d"])
@pytest.mark.parametrize(
    ("step_s", "save_s", "grace_s"), [(1, 3, GRACE_S), (22, 3, GRACE_S), (0.2, 2, 4), (45, 3, 120)]
)
def test_a_step_that_fits_is_saved(backend, step_s, save_s, grace_s):
    job = SnapshotJob(step_s, save_s, backend=backend)
    assert job.stop(job.machines, grace_s) < min(grace_s, step_s + save_s + 2)
    assert (job.disk_step, outcomes(job)) == (7, {(75, 0)})


def test_the_last_snapshot_is_saved_if_the_step_does_not_fit():
    job = SnapshotJob(step_s=40, save_s=20)
    assert job.stop(job.machines, GRACE_S) < GRACE_S
    assert (job.disk_step, outcomes(job)) == (4, {(75, 2)})
    assert job.machines[2].result.reason == "stopped by SIGTERM; steps 5 to 6 were lost"
    assert logged(job.machines[1], "incident") == []


def test_a_measured_save_begins_in_time_although_a_step_is_unexpectedly_long():
    job = SnapshotJob(step_s=2, save_s=15)
    job.measure_save()
    job.step_s = 100
    job.world.run(2)
    snapshot_step = job.step // 4 * 4
    assert job.disk_step < snapshot_step < job.step
    assert job.stop(job.machines, GRACE_S) < GRACE_S
    assert job.disk_step == snapshot_step


def test_a_save_that_cannot_fit_ends_as_a_stop_that_names_the_loss():
    job = SnapshotJob(step_s=1, save_s=100)
    assert GRACE_S - 3 < job.stop(job.machines, GRACE_S) < GRACE_S
    assert outcomes(job) == {(75, 7)}
    assert job.machines[1].result.reason.endswith(
        "steps 1 to 7 were lost; the last save did not finish within the grace period"
    )


@pytest.mark.parametrize("first", [signal.SIGUSR1, signal.SIGTERM])
def test_a_repeated_signal_does_not_cut_the_save_short(first):
    job = SnapshotJob(step_s=1, save_s=20)
    for machine in job.machines:
        machine.signal(number=first)
    job.world.run(5)
    job.stop(job.machines, GRACE_S)
    assert (job.disk_step, outcomes(job)) == (7, {(75, 0)})


@pytest.mark.parametrize("index", [0, 1], ids=["leader", "follower"])
@pytest.mark.parametrize(("step_s", "kept_step"), [(10, 7), (25, 4), (40, 4)])
def test_one_node_hands_over_a_step_in_time_and_the_job_goes_on(index, step_s, kept_step):
    job = SnapshotJob(step_s, save_s=200, transfer_s=5, min_nodes=2)
    leaving = job.machines[index]
    assert job.stop([leaving], GRACE_S) < GRACE_S - 3
    assert (leaving.result.exit_status, job.surviving_step()) == (75, kept_step)
    assert job.world.run(10, job.world.training)
    notices = [notice["text"] for notice in logged(job.machines[2], "notice")]
    assert any("falls back to step 4" in text for text in notices) == (kept_step == 4)
    assert logged(job.machines[2], "incident") == []


def test_a_node_that_can_neither_hand_over_nor_save_says_so():
    job = SnapshotJob(step_s=1, save_s=200, transfer_s=200, min_nodes=2)
    assert job.stop(job.machines[1:2], GRACE_S) < GRACE_S
    assert job.machines[1].result.reason.endswith("left at step 7, with no step on disk")
    assert "step 7 is lost: node b had to leave" in logged(job.machines[0], "notice")[-1]["text"]


def test_nodes_with_more_time_save_the_replicas_of_one_that_had_to_go():
    job = SnapshotJob(step_s=40, save_s=20)
    job.machines[0].signal(5)
    job.stop(job.machines[1:], 120)
    assert (job.disk_step, job.machines[1].result.lost_steps) == (4, 2)


@pytest.mark.parametrize("grace_s", [GRACE_S, None])
@pytest.mark.parametrize(("step_s", "save_s"), [(1, 12), (12, 1)])
def test_a_stop_saves_and_ends_without_the_rendezvous_backend(step_s, save_s, grace_s):
    job = SnapshotJob(step_s, save_s)
    job.world.is_backend_up = False
    assert job.stop(job.machines, grace_s) < 15
    assert (job.disk_step, outcomes(job)) == (7, {(75, 0)})
    assert {machine.result.reason for machine in job.machines} == {"stopped by SIGTERM"}


@pytest.mark.parametrize("grace_s", [GRACE_S, None])
def test_a_stop_without_the_backend_falls_back_to_the_last_snapshot(grace_s):
    job = SnapshotJob(step_s=40, save_s=10)
    job.world.is_backend_up = False
    assert job.stop(job.machines, grace_s) < (grace_s or 45)
    assert job.disk_step == 4
    assert job.machines[1].result.reason.endswith("left at step 6, with step 4 on disk")
