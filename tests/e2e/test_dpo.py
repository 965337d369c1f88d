import contextlib
import operator
import os
import random
import signal
import sys
import time
from itertools import groupby

import pytest

from tests.cluster import Etcd, Job, kill_worker
from tests.dpo_runs import assert_follows, flags, metrics, repeats, weights
from tests.harness import JOBS, fill, free_port, read_lines, run, small_disk


def reach(agent, out_dir, step, generation=1):
    def reached():
        return any(m["step"] >= step and m["generation"] >= generation for m in metrics(out_dir))

    agent.until(reached, f"step {step}")


def test_a_run_killed_at_random_moments_ends_bit_for_bit(launcher, tmp_path, undisturbed):
    out_dir, dice = tmp_path / "run", random.Random(0)
    saves = ["--step_save_iters", 3, "--snapshot_every", 1]
    agent = launcher.start("--max-restarts", 20, *flags(out_dir, *saves), workers=2)
    moments = ["step", "step", "step", "restart", "step", "step", "restart", "step"]
    victims = []
    for generation, moment in enumerate(moments, 1):
        pids = agent.running(generation)
        if moment != "restart":
            done = max((line["step"] for line in metrics(out_dir)), default=0)
            reach(agent, out_dir, done + dice.randint(1, 6), generation)
        time.sleep(dice.random() / 20)  # to land anywhere within a step
        victims.append([dice.randrange(2)])
        os.kill(pids[victims[-1][0]], signal.SIGKILL)
    agent.wait()
    assert weights(out_dir) == weights(undisturbed)
    assert_follows(out_dir, undisturbed, tolerance=0)
    assert [incident["ranks"] for incident in agent.events("incident")] == victims
    assert max(repeats(out_dir)) <= 1
    assert {event["tier"] for event in agent.events("restored")} == {"memory"}
    assert read_lines(out_dir / "eval.jsonl")[-1]["rewards/accuracies"] >= 0.75


def test_a_run_goes_from_2_ranks_to_3_and_to_1(launcher, tmp_path, undisturbed):
    out_dir = tmp_path / "run"
    # Five pairs at once make the ranks' shares uneven passes.
    command = flags(out_dir, "--step_save_iters", 5, "--batch_size", 5)
    for workers, step in ((2, 23), (3, 53)):
        agent = launcher.start(*command, workers=workers)
        reach(agent, out_dir, step)
        agent.nth("checkpoint", 1)
        agent.process.send_signal(signal.SIGKILL if workers == 2 else signal.SIGTERM)
        agent.process.wait()
    alone = run(sys.executable, *command)
    assert alone.returncode == 0, alone.stderr
    assert_follows(out_dir, undisturbed, tolerance=1e-4)
    lines = metrics(out_dir)
    first_steps = [min(m["step"] for m in lines if m["world_size"] == size) for size in (2, 3, 1)]
    assert first_steps[0] == 1 and first_steps[1] > 15 and first_steps[2] > 45


def test_a_rank_without_a_pair_changes_nothing_under_ipo(launcher, tmp_path):
    small = ["--do_ipo", "--dpo_beta", 1, "--global_batch_size", 2, "--max_iters", 5]
    for workers in (1, 3):
        launcher.start(*flags(tmp_path / str(workers), *small), workers=workers).wait()
    alone, shared = ([m["loss"] for m in metrics(tmp_path / name)] for name in ("1", "3"))
    assert alone[0] == pytest.approx(0.25)
    assert shared == pytest.approx(alone, abs=1e-5)
    assert len(set(alone)) == 5


@pytest.mark.parametrize(
    ("more", "status", "message"),
    [
        ("--max_iter 5", 2, "did you mean --max_iters?"),
        ("--train_filename lost.jsonl", 2, "lost.jsonl (No such file or directory)"),
        ("--out_dir /proc/run", 2, "choose another --out_dir"),
        ("--global_batch_size 8", 1, "global_batch_size was 12 and is now 8"),
    ],
)
def test_a_mistake_is_one_message_and_loses_nothing(launcher, undisturbed, more, status, message):
    agent = launcher.start(*flags(undisturbed, *more.split()), workers=2).wait(status)
    assert agent.stderr.count(message) == 1
    assert "Traceback" not in agent.stderr
    assert len(agent.events("generation")) == 1
    assert [path.name for path in undisturbed.glob("checkpoints/*step*")] == ["step-00000100"]


def test_a_full_disk_is_one_message_and_loses_no_checkpoint(launcher, tmp_path, undisturbed):
    with small_disk(tmp_path / "disk", "16m") as disk:
        out_dir = disk / "run"
        agent = launcher.start(*flags(out_dir, "--step_save_iters", 5), workers=2)
        agent.nth("checkpoint", 1)
        fill(disk)
        agent.wait(1)
        assert "Traceback" not in agent.stderr
        assert agent.stderr.count("was not saved") <= 1
        assert "metrics.jsonl (No space left on device)" in agent.stderr.splitlines()[-1]
        assert len(agent.events("generation")) == 1
        last = agent.events("checkpoint")[-1]["step"]
        (disk / "filler").unlink()
        again = launcher.start(*flags(out_dir), workers=2).wait()
        assert f"resuming from step {last}\n" in again.stdout
        assert weights(out_dir) == weights(undisturbed)


@pytest.mark.parametrize("store", ["c10d", "etcd"])
def test_a_run_goes_from_3_nodes_to_2_and_back(launcher, tmp_path, undisturbed, store):
    with contextlib.ExitStack() as stack:
        etcd = stack.enter_context(Etcd(tmp_path, members=3)) if store == "etcd" else None
        endpoint = etcd.endpoints if etcd else f"127.0.0.1:{free_port()}"
        meet = ["--nnodes", "2:3", "--rdzv-backend", store, "--rdzv-endpoint", endpoint]
        meet += ["--rdzv-conf", "last_call_timeout=60"]
        out_dir = tmp_path / "run"
        saves = ["--snapshot_every", 1, "--step_save_iters", 10**6]
        trainer = [JOBS / "patient_dpo.py", *flags(out_dir, *saves)[2:]]
        job = Job(launcher, meet, trainer)
        job.start_in_order("abc")
        reach(job["b"], out_dir, 10)
        kill_worker(job["c"])
        reach(job["b"], out_dir, 20)
        if etcd:
            etcd.kill(etcd.leader())
        job.kill("a")  # the leader, and the c10d host
        reach(job["b"], out_dir, 30, generation=3)
        job.start("a")
        for agent in job.nodes.values():
            blamed = [(i["cause"], i["node"]) for i in agent.wait().events("incident")]
            assert blamed == [("crash", "c"), ("node_lost", "a")]
    assert [event["tier"] for event in job["b"].events("restored")] == ["memory", "peer", "peer"]
    assert all(map(operator.le, repeats(out_dir), (1, 2, 0)))
    assert_follows(out_dir, undisturbed, tolerance=1e-4)
    assert [size for size, _ in groupby(m["world_size"] for m in metrics(out_dir))] == [3, 2, 3]
