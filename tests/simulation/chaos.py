"""Injects random faults into a simulated job, which must then resume and finish.

python -m tests.simulation.chaos 10000                run that many seeds, on all cores
python -m tests.simulation.chaos 10000 --first 10000  run the next 10,000
python -m tests.simulation.chaos --replay 42          trace one seed
"""

import argparse
import contextlib
import gc
import multiprocessing
import random
import signal
import sys
from unittest import mock

from elasticd.agent.core import actions, events
from elasticd.agent.core.consensus import event_log, updates
from elasticd.agent.core.controller.node_tracker import NodeTracker
from elasticd.agent.core.model.job import JobResult, JobState
from elasticd.agent.core.model.settings import JobSettings
from tests.simulation.checker import Checker
from tests.simulation.world import BACKEND, World

DONE = JobResult(JobState.SUCCEEDED, 0, "every worker exited with status 0")
FAULTS = [
    "crash",
    "kill",
    "power",
    "freeze",
    "split",
    "cut",
    "leave",
    "outage",
    "slow",
    "join",
    "gpu",
    "commit",
]
FAILURE_DOMAINS = "ABC"
# Long enough for the delay before a flapping node is readmitted, and a few rounds of timeouts.
RESUME_S = 200
LARGE_JOB_NODES = 1024


def build(seed):
    rng = random.Random(seed)
    external = rng.random() < 0.4
    low = rng.randint(1, 3)
    high = max(2, low + rng.choice([0, 0, 1, 2]))
    count = high + rng.randint(0, 1 if low == high else 2)
    static = low == high and not external and rng.random() < 0.3
    sizes = (low, high) if high > low + 1 and rng.random() < 0.3 else ()
    backend = "etcd" if external else "static" if static else "c10d"
    settings = JobSettings((low, high), sizes, rng.randint(1, 2), 10**6, 5.0, backend)
    max_voters = 3 if rng.random() < 0.9 else 7  # nearly half of the jobs have over 3 nodes
    world = World(seed, settings, Checker(), external, join_timeout_s=1e6, max_voters=max_voters)
    world.codecs = {} if seed % 25 == 0 else None
    has_pods = seed % 3 == 2
    for number in range(high if static else count):
        failure_domain = rng.choice(FAILURE_DOMAINS) if has_pods else None
        world.add(f"n{number}", high - 1 - number if static else None, failure_domain)
    if rng.random() < 0.3:
        for machine in world.machines.values():
            machine.rack = rng.choice(["r1", "r2"])
    if not external:
        world.endpoints = list(world.machines.values())[: rng.randint(1, 2)]
    return world


@contextlib.contextmanager
def as_large_job(journals, is_tail_bounded):
    """Gives a few nodes the timing of a large job, and makes a few events reach the limits."""
    heartbeat_s = JobSettings(nnodes=(1, LARGE_JOB_NODES)).heartbeat_s
    journals.history_count, journals.is_tail_bounded = 2, is_tail_bounded
    limits = {"HISTORY_EVENTS": 2, "MAX_BATCH_BYTES": 400}
    if is_tail_bounded:
        limits |= {"MAX_VALUE_BYTES": 0, "MAX_LOG_BYTES": 1500}
    with (
        mock.patch.multiple(event_log, **limits),
        mock.patch.object(updates, "ATTACHED_EVENT_BYTES", 0),
        mock.patch.object(JobSettings, "heartbeat_s", heartbeat_s),
        mock.patch.object(NodeTracker, "pause_s", lambda _, each_s: each_s * LARGE_JOB_NODES),
    ):
        yield


def inject(world, fault, log):
    rng, machines = world.rng, list(world.machines.values())
    leaders = [m for m in machines if m.node and type(m.node.consensus.role).__name__ == "Leader"]
    hits_leader = fault == "commit" or rng.random() < 0.4
    victim = rng.choice(leaders if leaders and hits_leader else machines)
    lasting_s = rng.choice([0.05, 1, 4, 6, 12, 25]) * rng.uniform(0.8, 1.2)
    log(f"{fault} {victim.name} for {lasting_s:.2f} s")

    def afterwards(undo):
        world.at(lasting_s, undo)

    if fault == "crash":
        victim.end_workers(rng.choice([1, -9]))
    elif fault in ("kill", "power"):
        victim.die(powered=fault == "kill")
    elif fault == "commit":  # the leader dies as it commits the incident of a crash
        powered = rng.random() < 0.5
        victim.after_commit = lambda: victim.die(powered)
        rng.choice(machines).end_workers(1)
        afterwards(lambda: setattr(victim, "after_commit", None))
    elif fault == "gpu":
        victim.finds(rng.choice(["gpu_lost", "mmu_fault", "nvlink_down"]))
    elif fault == "leave":
        victim.tell(events.StopRequested(signal.SIGTERM))
    elif fault == "freeze" and victim.node:
        victim.frozen = True
        afterwards(victim.thaw)
    elif fault == "split":
        world.sides = {host: rng.random() < 0.5 for host in (*machines, BACKEND)}
        afterwards(world.sides.clear)
    elif fault == "cut":
        link = (victim, rng.choice([*machines, BACKEND]))
        world.cut.add(link)
        afterwards(lambda: world.cut.discard(link))
    elif fault == "outage":
        world.is_backend_up = False
        afterwards(lambda: setattr(world, "is_backend_up", True))
    elif fault == "slow":
        world.loss, world.max_delay_s = rng.choice([0, 0.1, 0.3]), rng.choice([0.002, 0.05, 1.5])
    if fault in ("kill", "power", "leave", "join", "commit"):
        afterwards(lambda: bring_back(world, victim))


def bring_back(world, victim):
    """Restarts an agent, or replaces its pod.

    With c10d, a commit is lost once all disks that hold it are, and the checker would report its
    successor. Those pods therefore keep their state directory, as a restarted container does.
    """
    if world.machines.get(victim.name) is not victim or victim.result == DONE:
        return
    rng = world.rng
    if victim.failure_domain and world.backend:
        if victim.node is None or victim.node.supervisor.leave_result:
            name = rng.choice([victim.name, f"pod{next(world.counter)}"])
            world.replace_pod(victim, name, on=rng.choice(FAILURE_DOMAINS))
    elif victim.node is None:
        victim.start()


def play(seed, trace=False):
    world = build(seed)
    with contextlib.ExitStack() as stack:
        if seed % 2:
            stack.enter_context(as_large_job(world.checker.journals, seed % 10 == 9))
        inject_faults(world, trace)
        resume_and_finish(world)
    return world


def inject_faults(world, trace):
    rng, machines = world.rng, list(world.machines.values())

    def log(text):
        if trace:
            print(f"{world.now:8.3f}  {text}")

    if trace:
        world.trace = lambda machine, event, actions_taken: show(machine, actions_taken, log)
    log(f"{world.policy['settings']}, {len(machines)} machines, {len(world.endpoints)} endpoints")

    def start(machine):
        if world.machines.get(machine.name) is machine and machine.node is None:
            machine.start()

    for machine in machines:
        if rng.random() < 0.85:
            world.at(rng.uniform(0, 2), lambda machine=machine: start(machine))
    world.run(rng.uniform(0, 8))
    weights = [rng.random() for _ in FAULTS]
    for fault in rng.choices(FAULTS, weights, k=rng.randint(1, 8)):
        inject(world, fault, log)
        world.run(rng.choice([0.003, 0.05, 1, 6, 12]) * rng.random())
    world.run(rng.choice([0, 0, 25]))

    log("no more faults")


def resume_and_finish(world):
    machines = list(world.machines.values())
    for machine in machines:
        machine.after_commit = None
    world.sides, world.cut, world.is_backend_up = {}, set(), True
    world.loss, world.max_delay_s = 0, 0.002
    full = world.policy["settings"].size_for(len(machines))

    def resumed():
        machines[:] = world.machines.values()
        for machine in machines:
            machine.thaw()
            if machine.node is None:
                machine.start()
            if machine.node.consensus_state.quarantine:
                machine.send_command("release")
        nodes = [m.node for m in machines if m.node]  # one that is leaving may have just exited
        states = [node.cluster_state for node in nodes if not node.supervisor.leave_result]
        settled = len(states) == len(machines) and all(
            r
            and r.job.state is JobState.RUNNING
            and r.find_member(m.node.policy.me)
            and r.version == states[0].version
            for m, r in zip(machines, states, strict=True)
        )
        return settled and [len(group) for group in world.training()] == [full]

    while True:
        assert world.run(RESUME_S, resumed), "the job did not resume"
        if not world.run(world.timeout_s + 2, lambda: not resumed()):
            break  # the job is stable: no earlier fault has had a late effect
        assert world.now < 3 * RESUME_S, "the job keeps restarting"
    world.checker.journals.allows_gaps = False
    for machine in world.training()[0]:
        machine.end_workers(0, world.rng.uniform(0, 1))
    assert world.run(10, lambda: all(m.result for m in machines)), "not every node has ended"
    assert {machine.result.exit_status for machine in machines} == {0}
    world.checker.journals.on_end(machines)


def show(machine, actions_taken, log):
    role = type(machine.node.consensus.role).__name__
    if role != getattr(machine, "shown_role", None):
        machine.shown_role = role
        log(f"{machine.node.policy.me.instance} is a {role}")
    for action in actions_taken:
        if (
            isinstance(action, actions.PersistState)
            and action.persistent_state.cluster_state
            and role == "Leader"
        ):
            cluster = action.persistent_state.cluster_state
            step = "commits" if action.persistent_state.committed else "proposes"
            voters = cluster.voters.names
            log(f"{machine.name} {step} {cluster.version} {voters}: {cluster.job.reason}")
        elif isinstance(action, actions.LogEvent) and action.id:
            log(f"{machine.name} writes {action.id} {action.type}")
        elif isinstance(action, actions.StartWorkers | actions.SignalWorkers):
            log(f"{machine.name} {action}")
    if machine.node.is_finished:
        log(f"{machine.name} exits: {machine.node.result}")


def failure(seed):
    try:
        play(seed)
    except AssertionError as error:
        return f"seed {seed}: {error}"
    except Exception as error:  # a crash of the core must not end the other seeds
        return f"seed {seed}: {error!r}"
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", type=int)
    parser.add_argument("--first", type=int, default=0, metavar="SEED")
    parser.add_argument("--replay", action="store_true")
    args = parser.parse_args()
    if args.replay:
        play(args.seeds, trace=True)
        return
    seeds = range(args.first, args.first + args.seeds)
    gc.freeze()  # the collector need not scan the imported modules
    failed = 0
    with multiprocessing.Pool() as pool:
        for text in filter(None, pool.imap(failure, seeds, chunksize=20)):
            print(text, flush=True)
            failed += 1
    print(f"{args.seeds - failed} seeds passed, {failed} failed")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
