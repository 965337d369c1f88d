"""Jobs of several nodes. Most of the workers here only wait, which keeps the tests quick.

A test runs on both backends if the leader changes or the backend's value matters, and otherwise on
c10d alone.
"""

import json
import signal
import socket

import pytest

from tests.cluster import ALL_REDUCES, WAITS, Etcd, Job, b64, c10d, kill_worker, ranks, send
from tests.harness import ctl, free_port, is_alive, wait_until


def make_job(launcher, rendezvous, nnodes, *flags, script=WAITS):
    # These scripts have no Checkpointer, so they are restarted only with --max-restarts.
    flags = [*rendezvous, "--nnodes", nnodes, "--max-restarts", 9, *flags]
    return Job(launcher, flags, [launcher.script(script)])


def finish(launcher, *agents):
    launcher.touch("finish")
    for agent in agents:
        agent.wait()


def causes(agent):
    return [(incident["cause"], incident["node"]) for incident in agent.events("incident")]


def test_a_warm_spare_takes_over_the_lost_leaders_rank(launcher, rendezvous):
    job = make_job(launcher, rendezvous, 2, script=ALL_REDUCES)
    job.start_in_order("ab")
    launcher.notes(2)
    job.start("c")
    assert ranks(job.reaches("c", c="spare")) == {"a": 0, "b": 1}
    job["b"].warm()
    job["c"].warm()
    job.kill("a")
    status = job.reaches("b", after=1, a="lost")
    assert ranks(status) == {"c": 0, "b": 1}
    assert [note["total"] for note in launcher.notes(2, attempt=1)] == [3, 3]
    pids = {worker["pid"] for node in job["c"].status()["nodes"] for worker in node["workers"]}
    assert pids == {
        worker["pid"] for node in job["b"].status()["nodes"] for worker in node["workers"]
    }
    assert pids == {note["pid"] for note in launcher.notes(attempt=1)}
    finish(launcher, job["b"], job["c"])
    assert job["b"].events("generation")[-1]["start"] == "warm"
    assert job["b"].events("incident") == job["c"].events("incident")
    assert [(i["cause"], i["node"], i["ranks"]) for i in job["b"].events("incident")] == [
        ("node_lost", "a", [0])
    ]


@pytest.mark.full
def test_the_root_cause_is_found_across_nodes(launcher):
    script = ALL_REDUCES.replace(
        "    done = ", "    assert RANK != 3, 'the real cause'\n    done = "
    )
    job = make_job(launcher, c10d(), 2, "--max-restarts", 1, "--nproc-per-node", 2, script=script)
    job.start_in_order("ab")
    for agent in job.nodes.values():
        assert agent.wait(1).stderr.count("AssertionError: the real cause; ") == 2
        assert "by peer" not in agent.stderr
        assert [(i["node"], i["ranks"]) for i in agent.events("incident")] == [("b", [3])] * 2


def test_one_budget_and_result_for_all_through_an_agents_restart(launcher, rendezvous):
    job = make_job(launcher, rendezvous, 2, "--max-restarts", 2)
    job.start_in_order("ab")
    job.reaches("a", after=kill_worker(job["a"]))
    job.kill("a")
    job["b"].status(lambda status: status["job"]["reason"] != "the workers are running")
    job.start("a")
    job.reaches("b", after=2)
    job.start("spare")
    job.reaches("a", after=kill_worker(job["b"]), spare="spare")
    kill_worker(job["a"])
    for agent in job.nodes.values():
        assert "--max-restarts 2" in agent.wait(1).stderr
    assert causes(job["b"]) == [("crash", "a"), ("node_lost", "a"), ("crash", "b"), ("crash", "a")]
    assert job["a"].events("incident") == job["b"].events("incident")


def test_a_drained_node_exits_75_and_may_come_back(launcher, rendezvous):
    job = make_job(launcher, rendezvous, "1:2", "--max-restarts", 0)
    job.start_in_order("ab")
    for leaver, stayer in ("ba", "ab"):
        generation = job.reaches(stayer, a="active", b="active")["job"]["generation"]
        job[leaver].process.terminate()
        job[leaver].wait(75)
        assert ranks(job.reaches(stayer, after=generation)) == {stayer: 0}
        job.start(leaver)
    job.reaches("a", a="active", b="active")
    assert causes(job["a"]) == []
    for agent in job.nodes.values():
        agent.process.terminate()
    for agent in job.nodes.values():
        agent.wait(75)
    launcher.touch("finish")
    job.start_in_order("ab")  # the same id again
    finish(launcher, job["a"], job["b"])


@pytest.mark.parametrize(
    ("rendezvous", "frozen"),
    [("c10d", "a"), ("etcd", "a"), ("c10d", "c")],
    ids=["c10d-leader", "etcd-leader", "c10d-follower"],
    indirect=["rendezvous"],
)
def test_a_frozen_node_is_dropped_and_rejoins_when_it_wakes(launcher, rendezvous, frozen):
    job = make_job(
        launcher, rendezvous, "2:3", "--node-timeout", 3, "--rdzv-conf", "last_call_timeout=60"
    )
    job.start_in_order("abc")
    job.reaches("b", a="active", b="active", c="active")
    (stale,) = job[frozen].running()
    with job.frozen(frozen):
        assert len(ranks(job.reaches("b", after=1, **{frozen: "lost"}))) == 2
    job.reaches(frozen, after=2, a="active", b="active", c="active")
    assert not is_alive(stale)
    finish(launcher, *job.nodes.values())
    assert [causes(agent) for agent in job.nodes.values()] == [[("node_lost", frozen)]] * 3


@pytest.mark.parametrize("backend", ["etcd", "c10d"])
def test_a_node_that_missed_the_finish_adopts_the_result(launcher, tmp_path, request, backend):
    flags = [*c10d(), "--rdzv-conf", f"discovery_file={tmp_path}/job"]
    if backend == "etcd":
        endpoints = request.getfixturevalue("etcd").endpoints
        flags = ["--rdzv-backend", "etcd", "--rdzv-endpoint", endpoints]
    job = make_job(launcher, flags, "1:2")
    job.start_in_order("ab")
    generation = job.reaches("a", a="active", b="active")["job"]["generation"]
    job.kill("b")
    job.reaches("a", after=generation)
    finish(launcher, job["a"])
    runs = len(launcher.notes())
    assert "job succeeded" in job.start("b").wait().stderr
    assert len(launcher.notes()) == runs
    job.start("b").wait()
    assert len(launcher.notes()) == runs + 1


def test_training_outlasts_etcd_and_its_leader(launcher, tmp_path):
    with Etcd(tmp_path, members=3) as etcd:
        flags = ["--rdzv-backend", "etcd", "--rdzv-endpoint", etcd.endpoints]
        job = make_job(launcher, flags, 2, "--node-timeout", 2)
        job.start_in_order("ab")
        leader = etcd.leader()
        job.reaches("a")
        etcd.kill(leader)
        job.reaches("a", after=kill_worker(job["b"]))
        pids = [job[name].running(2) for name in "ab"]
        etcd.kill(*{0, 1, 2} - {leader})
        job["a"].until(lambda: job["a"].events("trouble"))  # by then, the lease is long gone
        assert etcd.endpoints.split(",")[0] in job["a"].status()["job"]["reason"]
        assert [job[name].running(2) for name in "ab"] == pids
        etcd.start(0, 1, 2)
        wait_until(etcd.is_up)
        assert job.reaches("b", after=kill_worker(job["b"]))["job"]["generation"] == 3
        finish(launcher, job["a"], job["b"])


@pytest.mark.parametrize("discovery", ["endpoints", "discovery_file"])
def test_a_late_node_finds_the_job_after_its_host_has_died(launcher, tmp_path, discovery):
    endpoints = [f"localhost:{free_port()}", f"[::1]:{free_port()}"]
    found_by = f",discovery_file={tmp_path}/job" if discovery == "discovery_file" else ""
    conf = f"last_call_timeout=60{found_by}"
    job = make_job(launcher, c10d(*endpoints[: 1 if found_by else 2]), "2:3")
    job.start_in_order("ab", "--rdzv-conf", conf + (",is_host=true" if found_by else ""))
    if found_by:  # b must not take the dead host's port over
        job.kill("b")
        job.start("b", "--rdzv-conf", f"{conf},is_host=false")
    job.start("c", "--rdzv-conf", f"{conf},is_host=false")
    generation = job.reaches("c", a="active", b="active", c="active")["job"]["generation"]
    job.kill("a")
    job.reaches("c", after=generation, a="lost")
    job.start("d", "--rdzv-conf", f"{conf},is_host=false")
    job.reaches("d", b="active", c="active", d="active")
    finish(launcher, job["b"], job["c"], job["d"])


def test_without_a_majority_the_job_waits_until_it_is_forced(launcher):
    job = make_job(launcher, c10d(), "1:2")
    job.start_in_order("ab")
    generation = job.reaches("b", a="active", b="active")["job"]["generation"]
    assert "nothing to force" in ctl("--state-dir", job["b"].home.path, "force").stderr
    job.kill("a")
    status = job["b"].status(lambda status: "no majority" in status["job"]["reason"])
    assert status["job"]["generation"] == generation
    assert "elasticctl force" in status["job"]["reason"]
    assert ctl("--state-dir", job["b"].home.path, "force").returncode == 0
    assert ranks(job.reaches("b", after=generation)) == {"b": 0}
    job.start("a")  # its stored state still names it as the leader
    job.reaches("a", after=generation + 1, a="active", b="active")
    finish(launcher, job["a"], job["b"])


@pytest.mark.full
def test_a_static_launch_keeps_its_ranks_and_survives_a_new_first_node(launcher):
    static = ["--master-addr", "localhost", "--master-port", free_port(), "--node-timeout", 2]
    job = make_job(launcher, static, 2, script=ALL_REDUCES)
    job.start("a", "--node-rank", 1)
    job.start("b", "--node-rank", 0)
    launcher.notes(2)
    assert "has this --node-rank" in job.start("c", "--node-rank", 1).wait(2).stderr
    assert ranks(job.reaches("a", after=kill_worker(job["a"]))) == {"a": 1, "b": 0}
    job.kill("b")
    job.start("z", "--node-rank", 0)
    assert ranks(job.reaches("a", after=2, z="active")) == {"a": 1, "z": 0}
    finish(launcher, job["a"], job["z"])
    assert all(
        note["rank"] == note["node_rank"] and note["total"] == 3 for note in launcher.notes()
    )


def test_too_few_nodes_wait_with_a_deadline_and_say_what_for(launcher, etcd):
    rendezvous = ["--rdzv-backend", "etcd", "--rdzv-endpoint", etcd.endpoints]
    job = make_job(
        launcher, rendezvous, "1:4", "--node-sizes", "2,4", "--rdzv-conf", "join_timeout=3"
    )
    (waiting,) = job.start("a").wait(1).events("waiting")
    assert waiting["reason"] == "has 1 of the 2 nodes that the job needs"
    assert "only 1 of the 2 nodes that the job needs after 3 s" in job["a"].stderr


@pytest.mark.parametrize("backend", ["c10d", "etcd"])
def test_an_unreachable_backend_is_named(launcher, backend):
    endpoint = f"127.0.0.1:{free_port()}"
    flags = ["--rdzv-backend", backend, "--rdzv-endpoint", endpoint]
    job = make_job(launcher, flags, 2, "--rdzv-conf", "join_timeout=1,is_host=false")
    assert f"{endpoint} (Connection refused)" in job.start("a").wait(1).stderr


def test_strangers_are_refused_and_disturb_nothing(launcher, rendezvous, tmp_path):
    for name in ("right", "wrong"):
        (tmp_path / name).touch(0o600)
        (tmp_path / name).write_text(name * 8)
    secret = ["--secret-file", "right"]
    job = make_job(launcher, rendezvous, 2)
    job.start_in_order("ab", *secret)
    before = job.reaches("a")
    members = dict(job.nodes)
    strangers = {
        "has this --node-name": ["b", *secret],
        "a at 127.0.0.1": ["a", *secret],
        "--nnodes is 2:3 here, 2:2 in the job": ["c", *secret, "--nnodes", "2:3"],
        "another secret": ["d", "--secret-file", "wrong"],
        "copy its secret": ["e"],
    }
    agents = [
        job.start(*args, state_dir=tmp_path / f"stranger{n}")
        for n, args in enumerate(strangers.values())
    ]
    port = json.loads(members["a"].home.job.read_text())["peer_port"]
    for junk in (b"GET / HTTP/1.0\r\n\r\n" * 9, b"elasticd-peer-1\n" + b"\xff" * 64):
        with socket.create_connection(("127.0.0.1", port), timeout=60) as sock:
            sock.sendall(junk)
            while sock.recv(4096):
                pass
    for agent, message in zip(agents, strangers, strict=True):
        assert message in agent.wait(2).stderr
    # The script only waits, so on a slow host the hang detector has a suspect by now.
    assert members["a"].status()["job"] | {"suspect": None} == before["job"] | {"suspect": None}
    finish(launcher, *members.values())
    assert len(launcher.notes()) == 2


def test_a_corrupt_value_in_etcd_is_replaced(launcher, etcd):
    job = make_job(launcher, ["--rdzv-backend", "etcd", "--rdzv-endpoint", etcd.endpoints], "1:2")
    job.start("a").running()
    key = {"key": b64(b"/elasticd/none/record")}
    for path, value in (("put", b"\x80junk"), ("put", bytes(1 << 20)), ("deleterange", b"")):
        etcd.call(f"kv/{path}", key | ({"value": b64(value)} if value else {}))
        wait_until(
            lambda: any(
                e["value"].startswith(b64(b"elasticd-"))
                for e in etcd.call("kv/range", key).get("kvs", [])
            )
        )
    assert job["a"].status()["job"]["generation"] == 1
    job.start("b")
    job.reaches("b", a="active", b="active")


def test_a_silent_agent_is_kept_while_its_workers_train(launcher):
    job = make_job(launcher, c10d(), 3, "--node-timeout", 3, script=ALL_REDUCES)
    job.start_in_order("abc")
    launcher.notes(3)
    agent = job.tree("a")[0]
    send([agent], signal.SIGSTOP)
    # An election takes as long as the silence after which the node would be lost.
    job["b"].status(lambda status: status["job"]["leader"] != "a")
    assert job.reaches("b", a="active")["job"]["generation"] == 1
    send([agent], signal.SIGCONT)
    job["a"].status(lambda status: status["job"]["leader"] != "a")
    finish(launcher, *job.nodes.values())
    assert (len(launcher.notes()), causes(job["a"])) == (3, [])
