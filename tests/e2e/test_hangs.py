"""Real hangs of gloo jobs: the culprit, the saved stacks, and pauses that are not hangs."""

import json
import signal
import subprocess

import psutil
import pytest

from tests.cluster import Job, c10d, ranks, send
from tests.harness import JOBS, order_fault

# The fault, the rank that has it, and what the evidence must say.
FAULTS = [
    ("stopped", 1, "rank 1 is stopped"),
    ("blocked_loader", 2, "rank 2 is blocked at faulty.py"),
    ("late_deadlock", 0, "rank 0 is blocked at faulty.py"),
    ("held_gil", 1, "rank 1 is holding the GIL at faulty.py"),
    ("skip", 2, "rank 2 skipped a collective"),
    ("mismatch", 0, "rank 0 called broadcast"),
    ("no_send", 1, "rank 1 is blocked at faulty.py"),
    ("chain", 0, "rank 0 is blocked at faulty.py"),
    ("exit", 2, "after the end of the script"),
]
# The diagnosis does not depend on the topology, so two faults are enough across nodes.
CROSS_NODE_FAULTS = [fault for fault in FAULTS if fault[0] in ("blocked_loader", "chain")]
TRAINS = """
    import torch, torch.distributed as dist
    from elasticd.trainer import phase
    dist.init_process_group("gloo")
    def train(steps=5):
        for _ in range(steps):
            time.sleep(0.05)
            dist.all_reduce(torch.zeros(1))
    def work(seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            pass
    train()
"""


@pytest.mark.parametrize(
    ("names", "faults"), [("a", FAULTS), ("abc", CROSS_NODE_FAULTS)], ids=["1 node", "3 nodes"]
)
def test_every_kind_of_hang_has_its_culprit(launcher, tmp_path, names, faults):
    order_fault(tmp_path, "none", 0, -1)
    flags = ["--hang-timeout", 3, "--max-restarts", 20, "--nproc-per-node", 3 // len(names)]
    rendezvous = [*c10d(), "--nnodes", 3] if names == "abc" else []
    job = Job(launcher, [*rendezvous, *flags], [JOBS / "faulty.py"])
    job.start_in_order(names)
    agent = job[names[-1]]
    for node in job.nodes.values():
        node.warm()
    for attempt, (kind, rank, words) in enumerate(faults):
        agent.until((tmp_path / f"trained-{rank}-{attempt}").exists)
        holders = {node_rank: name for name, node_rank in ranks(agent.status()).items()}
        order_fault(tmp_path, kind, rank, attempt)
        incident = agent.nth("incident", attempt + 1)
        culprit = [incident[key] for key in ("cause", "ranks", "node", "action")]
        assert culprit == ["hang", [rank], holders[rank % len(names)], "restart"], incident
        assert words in incident["evidence"]
        if kind in ("stopped", "blocked_loader", "held_gil"):
            odd, usual = json.loads(agent.ctl("stacks", "--saved", "--json"))["groups"]
            assert (odd["ranks"], len(usual["ranks"])) == ([rank], 2)
            assert kind in [frame[2] for frame in odd["threads"][0]["frames"]]
        if kind == "blocked_loader":
            assert "__getitem__" in agent.ctl("stacks", "--saved")
            logs = job[incident["node"]].home.logs
            dump = logs / f"generation-{attempt + 1}/rank-2/flight-record.json"
            assert json.loads(dump.read_text())["gloo"]["entries"]
    order_fault(tmp_path, "finish", 0, len(faults))
    for node in job.nodes.values():
        assert node.wait().events("incident") == agent.events("incident")
    assert len(agent.events("incident")) == len(faults)
    assert f"culprit   rank {faults[-1][1]} on node" in agent.ctl("why")


@pytest.mark.full
def test_a_start_that_always_hangs_shows_its_stack_and_fails_the_job(launcher):
    script = """
        def wait_for_lock_file():
            until_file("never")
        import torch.distributed as dist
        note()
        while len(open("notes.jsonl").readlines()) < 2:
            time.sleep(0.01)
        if RANK == 1:
            wait_for_lock_file()
        dist.init_process_group("gloo")
    """
    flags = ["--start-timeout", 5, "--max-restarts", 0]
    job = Job(launcher, [*c10d(), "--nnodes", 2, *flags], [launcher.script(script)])
    job.start_in_order("ab")
    (incident,) = job["a"].wait(1).events("incident")
    assert (incident["cause"], incident["ranks"], incident["action"]) == ("hang", [1], "fail")
    assert "during start-up" in incident["evidence"]
    assert "in wait_for_lock_file" in job[incident["node"]].wait(1).ctl("stacks", "--saved")


@pytest.mark.full
def test_a_pause_is_not_a_hang_but_a_missed_deadline_is(launcher):
    script = """
    if RANK == 0:
        work(5)  # as when it compiles
    train()
    with phase("saving", timeout=600):
        time.sleep(5 * RANK)
    train()
    note()
    with phase("evaluation", timeout=1):
        work(600 * RANK)
    train()
    """
    flags = ["--hang-timeout", 1, "--max-restarts", 0, launcher.script(TRAINS + script)]
    (incident,) = launcher.start(*flags, workers=2).wait(1).events("incident")
    assert len(launcher.notes()) == 2
    assert incident["ranks"] == [1]
    assert "missed the deadline of the phase 'evaluation'" in incident["evidence"]


def test_nothing_is_killed_under_a_debugger_or_for_a_suspension(launcher):
    script = """
    if RANK == 1:
        breakpoint()
    note()
    done = torch.tensor(0)
    while not done:
        train(1)
        dist.all_reduce(done.fill_(os.path.exists("finish")))
    dist.destroy_process_group()  # a gloo thread that still runs at the exit can abort the process
    """
    flags = ["--hang-timeout", 2, launcher.script(TRAINS + script)]
    agent = launcher.start(*flags, workers=2, stdin=subprocess.PIPE)

    def warned(text):
        return any(warning["text"] == text for warning in agent.events("suspect"))

    agent.until(lambda: warned("a debugger holds rank 1"))
    assert agent.status()["job"]["suspect"] == "a debugger holds rank 1"
    stacks = agent.ctl("stacks").split("== ")
    assert any(stack.startswith("rank 1") and "in interaction" in stack for stack in stacks)
    with agent.process.stdin as keyboard:
        keyboard.write(b"continue\n")
    launcher.notes(2)
    agent.status(lambda status: status["job"]["suspect"] is None)
    workers = list(map(psutil.Process, agent.running()))
    send(workers, signal.SIGSTOP)
    agent.until(lambda: warned("the workers are suspended"))
    send(workers, signal.SIGCONT)
    launcher.touch("finish")
    assert agent.wait().events("incident") == []


@pytest.mark.full
def test_a_heartbeat_thread_and_log_lines_are_not_progress(launcher):
    script = """
    import threading
    def chatter():
        while True:
            print("still alive")
            time.sleep(0.2)
    threading.Thread(target=chatter, daemon=True).start()
    if RANK == 0:
        until_file("never")
    train()
    """
    flags = ["--hang-timeout", 2, "--max-restarts", 0, launcher.script(TRAINS + script)]
    agent = launcher.start(*flags, workers=2).wait(1)
    assert [(i["cause"], i["ranks"]) for i in agent.events("incident")] == [("hang", [0])]
    assert agent.ctl("logs", "--rank", 1, "-n", 2) == "[1] still alive\n" * 2


def test_by_default_a_pause_may_last_until_the_groups_timeout_which_names_the_culprit(launcher):
    script = """
    from datetime import timedelta
    group = dist.new_group(timeout=timedelta(seconds=5))
    if RANK == 1:
        until_file("never")
    dist.all_reduce(torch.zeros(1), group=group, async_op=True).wait()
    """
    agent = launcher.start(launcher.script(TRAINS + script), workers=2).wait(1)
    (incident,) = agent.events("incident")
    assert (incident["cause"], incident["ranks"]) == ("hang", [1])
    assert "torch's own timeout" in incident["evidence"]
    assert "in until_file" in agent.ctl("stacks", "--saved")


def test_a_logged_nccl_error_ends_the_generation_at_once(launcher):
    script = """
        if (RANK, ATTEMPT) == (1, 0):
            print("[rank1]:[E101 ProcessGroupNCCL.cpp:541] [Rank 1] Collective WorkNCCL(SeqNum=9)"
                  " raised the following async exception: NCCL error: unhandled cuda error")
        if ATTEMPT == 0:
            until_file("never")
    """
    agent = launcher.start("--max-restarts", 1, launcher.script(script), workers=2)
    (incident,) = agent.wait().events("incident")
    assert (incident["cause"], incident["ranks"]) == ("crash", [1])
    assert "unhandled cuda error" in incident["evidence"]


def test_ranks_that_take_different_numbers_of_steps_get_the_hang_timeout(launcher):
    script = """
    from elasticd.trainer import Checkpointer
    with Checkpointer("run", {"model": torch.nn.Linear(2, 2)}) as checkpointer:
        for step in range(checkpointer.restore(), 4 + 2 * RANK):
            train(1)
            checkpointer.step_done(step + 1)
    """
    flags = ["--hang-timeout", 2, "--max-restarts", 0, launcher.script(TRAINS + script)]
    agent = launcher.start(*flags, workers=2).wait(1)
    (incident,) = agent.events("incident")
    assert "rank 0 left the training loop before the others" in incident["evidence"]
    shown = agent.ctl("stacks", "--saved")
    assert ("MainThread" in shown, "elasticd-barrier" in shown) == (True, False)
