"""The longer scenarios of `TrainerSession`: several nodes, broken storage, and a busy host."""

import json
import random
import shutil
import signal
import sys

import pytest

from tests.cluster import Job, c10d, kill_worker
from tests.fuse import mounted
from tests.harness import busy_host, need_program, open_files
from tests.plain_trainers import (
    EVERY_STEP,
    PROFILE,
    SCRIPT,
    give_orders,
    launch,
    snapshot_root,
    snapshots_on_disk,
    starts,
    trained,
    wait_for_reason,
    wait_for_step,
)


def test_a_kill_on_a_busy_host_repeats_at_most_one_step(launcher):
    rng = random.Random(0)
    kills = [{"kill": rng.randint(2, 30), "step_s": 0, "width": 50_000} for _ in range(12)]
    give_orders(launcher, *kills, {"width": 50_000})
    agent = launch(launcher, *EVERY_STEP)
    with busy_host():
        wait_for_step(launcher, attempt=len(kills))
    resumed = starts(launcher, "step")
    assert resumed[1:] == [
        step + kill["kill"] - 1 for step, kill in zip(resumed, kills, strict=False)
    ]
    assert len(agent.events("incident")) == len(kills)


def test_a_lost_node_is_restored_from_its_replica_and_a_drain_loses_no_step(launcher):
    give_orders(launcher, {"step_s": 0.1})
    flags = [*c10d(), "--nnodes", "1:3", "--rdzv-conf", "last_call_timeout=60"]
    job = Job(launcher, [*flags, *PROFILE, *EVERY_STEP], [SCRIPT])
    job.start_in_order("abc")
    status = job["a"].status(lambda s: (s["checkpoint"]["replica_step"] or 0) > 3)
    assert status["job"]["world_size"] == 3
    job.kill("c")
    launcher.agents.reverse()  # the helpers wait on the last agent
    wait_for_step(launcher, attempt=1)
    assert starts(launcher)[1] >= status["checkpoint"]["replica_step"]
    assert starts(launcher, "own_step") == [0, 0]  # nothing is on disk

    job["b"].ctl("drain")
    wait_for_step(launcher, attempt=2)
    assert starts(launcher)[2] == wait_for_step(launcher, attempt=1)


def test_a_grace_period_that_is_too_short_for_the_trainers_save_loses_no_step(launcher):
    # The first launch has not timed a save, so the trainer begins one. The second skips it.
    give_orders(launcher, {"save_s": 1000}, {"save_s": 14, "save_after": 1}, {})
    for attempt in range(2):
        flags = ["--snapshot-every", 10**6, "--grace-period", 12]
        agent = launch(launcher, *flags, first_attempt=attempt)
        wait_for_step(launcher, attempt)
        agent.process.send_signal(signal.SIGTERM)
        agent.wait(75)
        assert snapshots_on_disk(launcher) == [wait_for_step(launcher, attempt)]
        assert agent.events("job_ended")[0]["lost_steps"] == 0
        assert (
            len([note for note in launcher.notes(rank=0, attempt=attempt) if "saving" in note]) == 1
        )
    assert starts(launcher) == [None, wait_for_step(launcher, 0)]


def test_a_failed_job_leaves_its_snapshot_and_a_corrupt_one_is_skipped(launcher):
    fails = {"save_every": 5, "raise": 9}
    give_orders(launcher, fails, fails | {"raise": 10}, {"skips_load": True})
    for attempt in range(2):
        flags = ["--snapshot-every", 1, "--max-restarts", 0]
        launcher.start(
            *PROFILE, *flags, SCRIPT, workers=2, env={"FIRST_ATTEMPT": str(attempt)}
        ).wait(1)
        assert snapshots_on_disk(launcher) == [8 + attempt]
    next(snapshot_root(launcher).glob("**/step-*/*.distcp")).write_bytes(b"corrupt")
    agent = launch(launcher, "--snapshot-every", 1, "--max-restarts", 0, first_attempt=2)
    wait_for_step(launcher, attempt=3)
    assert (starts(launcher), starts(launcher, "step")) == ([None, 8, None], [0, 8, 5])
    agent.status(lambda status: "step 9 could not be used: it is corrupt" in json.dumps(status))


def test_a_snapshot_that_is_corrupt_or_that_kills_its_reader_does_not_end_the_job(launcher):
    first = {"save_every": 5, "kill": [0, 8]}
    give_orders(launcher, first, {"kill": "load"}, {"kill": "load"}, {})
    agent = launch(launcher, "--snapshot-every", 1)
    wait_for_step(launcher, attempt=3)
    assert starts(launcher, "step") == [0, 5]
    agent.status(lambda status: "ended 2 times while loading" in json.dumps(status))

    agent.ctl("pause")  # returns once the trainer's own checkpoint has the last step
    agent.until(lambda: snapshots_on_disk(launcher), "the snapshot on disk")
    for link, target in open_files(agent.process.pid).items():
        if "elasticd-snapshot" in target:
            with open(link, "r+b") as buffer:
                buffer.write(b"corrupt" * 20)
    shutil.rmtree(next(snapshot_root(launcher).glob("**/step-*")))
    agent.ctl("resume")
    wait_for_step(launcher, attempt=4)
    assert (starts(launcher)[-1], starts(launcher, "step")[-1]) == (
        None,
        wait_for_step(launcher, 3),
    )
    assert agent.events("restored")[-1]["tier"] == "disk"


def test_a_directory_that_vanishes_or_cannot_be_written_does_not_end_the_job(launcher):
    give_orders(launcher, {})
    agent = launch(launcher, *EVERY_STEP)
    wait_for_step(launcher, attempt=0)
    root = snapshot_root(launcher)
    shutil.rmtree(root)
    root.write_text("a file in place of the directory")
    agent.ctl("pause")
    agent.ctl("resume")
    wait_for_reason(agent, "cannot keep snapshots in")
    wait_for_step(launcher, attempt=1)
    assert starts(launcher, "step")[1] == wait_for_step(launcher, attempt=0)

    root.unlink()
    kill_worker(agent)
    wait_for_step(launcher, attempt=2)
    shutil.rmtree(root)
    agent.ctl("stop")
    agent.wait(75)
    assert agent.events("job_ended")[0]["lost_steps"] == 0


def test_too_little_memory_turns_snapshots_off(launcher):
    give_orders(launcher, {"width": 50_000})
    agent = launch(launcher, *EVERY_STEP, "--snapshot-memory", "10M")
    wait_for_reason(agent, "host memory")
    agent.until(lambda: "elasticd-snapshot" not in str(open_files(agent.process.pid).values()))
    agent.ctl("restart")
    wait_for_step(launcher, attempt=1)
    assert starts(launcher, "step")[1] == trained(launcher, attempt=0)[-1]["trained"]


def test_a_bucket_mount_turns_snapshots_off(launcher, tmp_path):
    give_orders(launcher, {})
    with mounted("rclone-bucket", tmp_path) as bucket:
        (tmp_path / "out").mkdir()
        (tmp_path / "out" / "_elasticd").symlink_to(bucket)
        agent = launch(launcher, *EVERY_STEP)
        wait_for_reason(agent, "that can rename files")
        wait_for_step(launcher, attempt=0)


def test_a_directory_that_the_nodes_do_not_share_turns_snapshots_off(launcher, tmp_path):
    give_orders(launcher, {})
    (tmp_path / "out" / "_elasticd").mkdir(parents=True)
    job = Job(launcher, [*c10d(), "--nnodes", 2, *PROFILE], [SCRIPT])
    job.start("a").status(lambda status: status["job"]["leader"])
    hide = 'mount -t tmpfs tmpfs out/_elasticd && exec "$@"'
    job.start("b", wrapper=[need_program("unshare"), "--mount", "sh", "-c", hide, "sh"])
    wait_for_reason(job["a"], "does not see what rank 0 has written")
    wait_for_step(launcher, attempt=0)
    job["a"].ctl("checkpoint")


def test_a_snapshot_is_restored_only_into_its_own_fold(launcher):
    def folds(*numbers, **more):
        return {"folds": numbers, "steps": 6, **more}

    give_orders(
        launcher,
        folds(0, 1, kill=[1, 4]),
        folds(1, 2, kill=[1, "end"]),  # the script skips the finished fold
        folds(2, 3, kill=[3, 4]),  # fold 2 is now the first call, as fold 1 was
        folds(2, 3),  # the script repeats a finished fold
    )
    launch(launcher, *EVERY_STEP).wait()
    assert list(zip(starts(launcher, "fold"), starts(launcher), strict=True)) == [
        *[(0, None), (1, None)],
        (1, 3),
        *[(2, None), (3, None)],
        *[(2, None), (3, None)],
    ]


@pytest.mark.parametrize(("workers", "setup"), [(2, {}), (1, {"no_group": True})])
def test_fp16_resumes_exactly_even_before_the_optimizer_has_stepped(launcher, workers, setup):
    common = setup | {"fp16": True, "steps": 20, "undisturbed_steps": 20}
    give_orders(launcher, *[common | {"kill": [0, step]} for step in (3, 12)], common)
    launch(launcher, *EVERY_STEP, workers=workers).wait()
    assert starts(launcher) == [None, 2, 11]
    expected = next(note["undisturbed"] for note in launcher.notes() if "undisturbed" in note)
    assert expected[0] == expected[1] != expected[-1]  # the first steps have overflowed
    assert all(note["digest"] == expected[note["trained"] - 1] for note in trained(launcher))


def test_workers_without_a_process_group_fall_back(launcher):
    give_orders(launcher, {"no_group": True})
    wait_for_reason(launch(launcher, *EVERY_STEP), "no process group")
    wait_for_step(launcher, attempt=0)


def test_a_finished_program_of_a_shell_script_leaves_no_snapshot_to_the_next(launcher):
    give_orders(launcher, {"steps": 3})
    shell = ["--no-python", "sh", "-c", '"$@" && test $ELASTICD_GENERATION = 2', "sh"]
    launcher.start(*PROFILE, *EVERY_STEP, *shell, sys.executable, SCRIPT).wait()
    assert starts(launcher) == [None, None]
