"""The three tiers, under faults."""

import asyncio
import json
import os
import random
from pathlib import Path

import msgspec
import pytest

from elasticd.agent.core.model.cluster_state import Peer, PersistentState
from elasticd.agent.core.model.settings import JobSettings
from elasticd.agent.core.model.snapshots import SnapshotKey
from elasticd.agent.rendezvous.client import RendezvousClient, create_identity
from elasticd.agent.snapshots.buffer_pool import Buffer, BufferPool, SnapshotShard
from elasticd.agent.snapshots.transfer import SnapshotTransfer
from elasticd.agent.spec import RendezvousSpec
from tests.cluster import c10d, kill_worker, ranks
from tests.counters import Counter
from tests.harness import ctl, fill, small_disk


def on_etcd(etcd, nnodes):
    meet = ["--rdzv-backend", "etcd", "--rdzv-endpoint", etcd.endpoints, "--nnodes", nnodes]
    return [*meet, "--rdzv-conf", "last_call_timeout=60"]


def findings(agent):
    return {finding["kind"]: finding["text"] for finding in agent.events("finding")}


def flip(path, dice, within):
    with open(path, "r+b") as file:
        at = file.seek(dice.randrange(within))
        byte = file.read(1)[0]
        file.seek(at)
        file.write(bytes([byte ^ 1 << dice.randrange(8)]))


def flip_memory(agent, dice):
    for fd in Path(f"/proc/{agent.process.pid}/fd").iterdir():
        if fd.exists() and "elasticd-snapshot" in os.readlink(fd):
            flip(fd, dice, within=400_000)


def test_a_kill_at_any_stage_leaves_a_whole_and_right_step(launcher, etcd):
    job = Counter(launcher, on_etcd(etcd, "2:3"), snapshot_every=1, checkpoint_every=4)
    job.start_in_order("abc")
    dice, names, spares = random.Random(0), list("abc"), iter("defghi")
    status = job.steady("a", 3, tier="replica_step")

    def strike(name, order):
        job.tell(f"{name}.trip", order)
        job[names[0]].until(lambda: not (job.folder / f"{name}.trip").exists(), order)

    for stage in ("MappedBuffer.prepare after", "Stager.stage before", "Stager.stage after"):
        strike(dice.choice(names), f"{stage} die")
        status = job.steady("a", 3, status["job"]["generation"])
        assert status["checkpoint"]["restored_from"] == "memory"
    job.tell("c.trip", "LoadPlanner.load after die")
    status = job.steady("a", 3, kill_worker(job["b"]) + 1)
    assert max(job.repeats()) <= 1
    strike("b", "_write_shard after die")  # the writer alone
    job["a"].until(lambda: job.on_disk() and job.on_disk()[-1] > status["job"]["step"] + 8)
    for stage in (
        "append_checksums after",
        "_send_ranges before",
        "_receive_ranges after",
        "_write_shard after",
        "commit",
    ):
        safe = job.steady(names[0], 3, tier="replica_step")["checkpoint"]["replica_step"]
        if stage == "commit":  # whichever writer comes last does it
            stage = dice.choice(["_write_metadata after", "commit_checkpoint after"])
            for name in names:
                job.tell(f"{name}.trip", f"{stage} {job[name].process.pid}")
            job[names[0]].until(lambda: any(job[name].process.poll() for name in names))
            victim = next(name for name in names if job[name].process.poll())
            for name in names:
                (job.folder / f"{name}.trip").unlink(missing_ok=True)
            names.remove(victim)
            status = job.steady(names[0], 2)
        else:
            victim = names.pop(dice.randrange(3))
            strike(victim, f"{stage} {job[victim].process.pid}")
            status = job.steady(names[0], 2)
            names.append(next(spares))
            job.start(names[-1])
        assert status["checkpoint"]["resumed_from"] >= safe
    job.finish(*names)
    job.repeats()
    assert ctl("checkpoints", job.folder / "run", "--verify").returncode == 0
    assert not list(job.folder.glob("run/damaged*"))


def test_two_nodes_lost_at_once_cost_the_disks_steps_only_if_they_were_partners(launcher, etcd):
    job = Counter(launcher, on_etcd(etcd, "1:4"), snapshot_every=1, checkpoint_every=10**6)
    job.start_in_order("abcd")
    status = job.steady("a", 4, tier="replica_step")
    ring = sorted(ranks(status), key=ranks(status).get)
    job.kill(ring[0], ring[2])
    assert job.steady(ring[1], 2)["checkpoint"]["restored_from"] == "peer"
    for name in ring[0], ring[2]:
        job.start(name)
    job.steady(ring[1], 4, tier="replica_step")
    saved = json.loads(job[ring[1]].ctl("checkpoint", "--json"))["step"]
    status = job[ring[1]].status(lambda status: (status["checkpoint"]["replica_step"] or 0) > saved)
    ring = sorted(ranks(status), key=ranks(status).get)
    job.kill(*ring[:2])
    resumed = job.steady(ring[2], 2)["checkpoint"]
    assert (resumed["restored_from"], resumed["resumed_from"]) == ("disk", saved)
    job.finish(*ring[2:])
    job.repeats()


def test_a_flipped_bit_in_any_tier_is_reported_and_passed_over(launcher):
    job, dice = Counter(launcher, [*c10d(), "--nnodes", 2], checkpoint_every=3), random.Random(0)
    job.start_in_order("ab")
    for damaged, tier in (("", "memory"), ("a", "peer"), ("ab", "disk"), ("ab+", "disk")):
        job.steady("a", 2, tier="durable_step")
        job["b"].ctl("pause")
        step = job.last_step()
        job["a"].status(lambda status: status["checkpoint"]["replica_step"] == step)  # noqa: B023
        for name in damaged.strip("+"):
            flip_memory(job[name], dice)
        if "+" in damaged:
            flip(job.folder / f"run/step-{step:08d}/__1_0.distcp", dice, within=400_000)
        job["a"].ctl("resume")
        resumed = job.steady("a", 2)["checkpoint"]
        assert resumed["restored_from"] == tier
        assert (resumed["resumed_from"] == step) != ("+" in damaged)
    job.finish(*"ab")
    job.repeats()
    assert findings(job["b"]).keys() == {"snapshot_damaged", "checkpoint_damaged"}


def test_storage_that_is_full_stuck_or_gone_stalls_nothing(launcher, tmp_path):
    def trains_on():
        step = job.last_step()
        agent.status(lambda status: (status["checkpoint"]["memory_step"] or 0) > step + 10)

    def saves_again():
        step = job.last_step()
        agent.status(lambda s: s["checkpoint"]["durable_step"] > step)
        agent.status(lambda s: s["checkpoint"]["problem"] is None)

    with small_disk(tmp_path / "disk", "16m") as disk:
        (disk / "run").mkdir()
        (tmp_path / "run").symlink_to(disk / "run")
        job = Counter(launcher, ["--nproc-per-node", 2], checkpoint_every=2)
        agent = job.start("a")
        job.steady("a", 2, tier="durable_step")
        job.tell("a.trip", "_write_shard before block")
        agent.until(lambda: not (tmp_path / "a.trip").exists())
        trains_on()
        fill(disk)
        launcher.touch("unblock")
        agent.status(lambda status: "No space left" in (status["checkpoint"]["problem"] or ""))
        assert "failed: cannot write in" in agent.ctl("status")
        trains_on()
        (disk / "filler").unlink()
        saves_again()
        (disk / "run").rename(disk / "away")
        status = job.steady("a", 2, kill_worker(agent))
        assert status["checkpoint"]["restored_from"] == "memory"
        (disk / "away").rename(disk / "run")
        saves_again()
        job.finish("a")
        assert len(job.repeats()) == 1


@pytest.mark.parametrize("poison", ["raise", "nan"])
def test_a_job_that_gives_up_saves_its_last_good_step(launcher, poison):
    job = Counter(launcher, ["--nproc-per-node", 2], snapshot_every=1, checkpoint_every=10**6)
    job.tell("poison", f"{poison} 8")
    agent = job.start("a").wait(1)
    assert job.on_disk() == [7]
    words = "without getting past step 7" if poison == "raise" else "not finite at step 8"
    assert words in agent.stderr.splitlines()[-1]
    assert set(job.repeats()) <= {0}


@pytest.mark.parametrize("memory", ["0", "2M"])
def test_with_too_little_memory_it_says_so_and_uses_the_disk(launcher, memory):
    job = Counter(launcher, ["--snapshot-memory", memory], snapshot_every=1, checkpoint_every=5)
    agent = job.start("a")
    agent.status(lambda status: (status["checkpoint"]["durable_step"] or 0) > 5)
    status = job.steady("a", 1, kill_worker(agent), tier="durable_step")
    assert status["checkpoint"]["resumed_from"] % 5 == 0
    assert status["nodes"][0]["snapshot_bytes"] <= 2 << 20
    job.finish("a")
    job.repeats()
    said = findings(agent)["snapshot_memory_short"]
    assert "need 3 x 1.1 MiB" in said and "with the disk alone" in said


def test_only_members_get_or_put_snapshots(launcher, tmp_path):
    (tmp_path / "secret").touch(0o600)
    (tmp_path / "secret").write_text("right" * 8)
    flags = [*c10d(), "--nnodes", "1:2", "--secret-file", "secret"]
    job = Counter(launcher, [*flags, "--rdzv-conf", "last_call_timeout=0"], snapshot_every=1)
    job.start("a")
    job.steady("a", 1)
    job["a"].ctl("pause")
    port = json.loads(job["a"].home.job.read_text())["peer_port"]
    holder = Peer("a", f"127.0.0.1:{port}", "")
    record = json.loads(job["a"].home.job.read_text())["memory"]["record"]
    member = msgspec.convert(record["leader"], Peer)
    key = SnapshotKey(1, 1, job.last_step(), False, str(tmp_path / "run"), 1)

    async def attempt(secret, caller):
        spec = RendezvousSpec("job", "x", JobSettings(), secret=secret)
        client, vault = (
            RendezvousClient(spec, create_identity(spec), PersistentState(), print),
            BufferPool(None, tmp_path, int),
        )
        client.me = caller or client.me
        courier, part = SnapshotTransfer(client, vault), SnapshotShard(key, 0, 100, False)
        await vault.allocate(slot := Buffer(None, 4096))
        calls = (
            courier.fetch_ranges(holder, key, 0, [(0, 64)], slot.fd),
            courier.send_replica(holder, slot, part, 1e9),
        )
        return [error is None for error in await asyncio.gather(*calls, return_exceptions=True)]

    assert asyncio.run(attempt(b"right" * 8, member)) == [True, True]
    assert asyncio.run(attempt(b"wrong" * 8, member)) == [False, False]
    assert asyncio.run(attempt(b"right" * 8, None)) == [False, False]
