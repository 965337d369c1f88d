"""No process that a job started outlives it, and no other process is signaled."""

import os
import signal
import subprocess

import psutil
import pytest

from tests.harness import BIN, is_alive, wait_until

# Each worker leaves a child, and a daemon that shares no parent, session or variable with it.
LEAVE_PROCESSES = """
    daemon = "trap '' TERM; env -i setsid sleep 600 >/dev/null 2>&1 & echo $!"
    daemon_pid = int(subprocess.check_output(["sh", "-c", daemon]))
    note(pids=[os.getpid(), subprocess.Popen(["sleep", "600"]).pid, daemon_pid])
    until_file("finish")
"""


def job_pids(launcher, attempt):
    return [pid for note in launcher.notes(2, attempt=attempt) for pid in note["pids"]]


def start(launcher, *flags):
    flags = ("--max-restarts", 3, "--shutdown-timeout", 0.3, *flags)
    return launcher.start(*flags, launcher.script(LEAVE_PROCESSES), workers=2)


def test_no_process_survives_a_restart_or_the_end_of_the_job(launcher):
    agent = start(launcher)
    for attempt in (0, 1):  # cold, then warm
        old = job_pids(launcher, attempt)
        os.kill(old[0], signal.SIGKILL)
        job_pids(launcher, attempt + 1)
        assert not any(map(is_alive, old))
    everything = agent.descendants()
    assert set(job_pids(launcher, 2)) <= set(everything)
    launcher.touch("finish")
    agent.wait()
    wait_until(lambda: not any(map(is_alive, everything)), "the reapers to exit")


@pytest.mark.parametrize("attempt", [0, 1], ids=["cold", "warm"])
def test_no_process_survives_a_killed_agent(launcher, attempt):
    agent = start(launcher)
    if attempt:
        os.kill(job_pids(launcher, 0)[0], signal.SIGKILL)
    pids = job_pids(launcher, attempt)
    os.kill(pids[0], signal.SIGSTOP)
    everything = [*pids, *agent.descendants()]
    agent.process.kill()
    wait_until(lambda: not any(map(is_alive, everything)), "the job's processes to die")


def test_killing_a_reaper_kills_its_worker(launcher):
    script = launcher.script("note(pid=subprocess.Popen(['sleep', '600']).pid); signal.pause()")
    agent = launcher.start("--max-restarts", 1, script)
    (worker,), child = agent.running(), launcher.notes(1)[0]["pid"]
    reaper = psutil.Process(worker).parent()
    agent.until(lambda: reaper.name() == "elasticd-reaper")
    reaper.kill()
    agent.running(generation=2)
    wait_until(lambda: not is_alive(worker) and not is_alive(child))


def test_a_child_that_the_agent_inherited_is_left_alone(launcher, tmp_path):
    script = launcher.script("sys.exit(ATTEMPT == 0)")
    command = f"{BIN}/elasticd run --metrics-addr off --max-restarts 1 {script}"
    shell = f"sleep 600 >/dev/null 2>&1 & echo $!; exec {command}"
    bystander = int(subprocess.check_output(["sh", "-c", shell], cwd=tmp_path, timeout=120))
    assert is_alive(bystander)
    os.kill(bystander, signal.SIGKILL)


def test_a_stop_signal_is_passed_on_once_and_then_enforced(launcher):
    script = launcher.script("""
        signal.signal(signal.SIGUSR1, lambda *_: note(got="SIGUSR1"))
        note(got="ready")
        until_file("never")
    """)
    flags = ["--signals-to-handle", "SIGUSR1,SIGINT", "--shutdown-timeout", 600]
    agent = launcher.start(*flags, script, workers=2)
    workers = agent.running()
    launcher.notes(2, got="ready")
    agent.process.send_signal(signal.SIGUSR1)
    launcher.notes(2, got="SIGUSR1")
    agent.process.send_signal(signal.SIGUSR1)
    agent.status()  # once this answers, the agent has handled the signal
    assert all(map(is_alive, workers))
    wait_until(lambda: agent.process.send_signal(signal.SIGINT) or agent.process.poll())
    agent.wait(75)
    assert not any(map(is_alive, workers))
    assert (len(launcher.notes(got="SIGUSR1")), agent.events("incident")) == (2, [])
