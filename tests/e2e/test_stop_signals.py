"""Stops by signal, as platforms send them: repeated, to every process, and with a deadline."""

import contextlib
import os
import signal

import pytest

from tests.cluster import c10d
from tests.counters import Counter
from tests.harness import BIN, Agent, is_alive, wait_until

NEVER = {"snapshot_every": 10**6, "checkpoint_every": 10**6}
# Each step lasts until the file `step` exists, and the save until the file `saved` does.
TRAINER = """
    import multiprocessing
    from elasticd.trainer import Progress
    loader = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600], daemon=True)
    loader.start()
    progress = Progress(0)
    progress.step_done(1)
    note(pid=os.getpid(), loader=loader.pid)
    until_file("step")
    step = 2
    while not progress.step_done(step):
        time.sleep(0.01)
        step += 1
    with progress.saving(step):
        note(saving=step, has_loader=loader.is_alive())
        until_file("saved")
"""


def start_trainer(launcher, *flags):
    agent = launcher.start(*flags, launcher.script(TRAINER))
    agent.status(lambda status: status["job"]["step"] == 1)
    return agent, launcher.notes(1)[0]


def signal_every_process(agent, number):
    for pid in [*agent.descendants(), agent.process.pid]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def test_sigterm_after_sigusr1_to_every_process_does_not_end_the_save(launcher):
    agent, _ = start_trainer(launcher)
    signal_every_process(agent, signal.SIGUSR1)
    launcher.touch("step")
    assert launcher.notes(2)[1]["has_loader"]
    signal_every_process(agent, signal.SIGTERM)
    agent.status()  # once this answers, the agent has handled the signal
    launcher.touch("saved")
    (ended,) = agent.wait(75).events("job_ended")
    assert (ended["reason"], ended["lost_steps"]) == ("stopped by SIGUSR1", 0)


def test_a_forked_child_that_has_outlived_sigusr1_ends_with_its_worker(launcher):
    agent, worker = start_trainer(launcher, "--shutdown-timeout", 3600)
    agent.process.send_signal(signal.SIGUSR1)
    launcher.touch("step")
    launcher.touch("saved")
    agent.wait(75)
    assert not is_alive(worker["loader"])


def test_a_stop_ends_by_itself_within_the_grace_period_and_names_its_loss(launcher):
    agent, _ = start_trainer(launcher, "--shutdown-timeout", 3600, "--grace-period", 2)
    agent.process.terminate()
    assert "step 1" in agent.wait(75).stderr.splitlines()[-1]


def test_a_repeated_sigterm_does_not_end_the_save_of_a_service(launcher, tmp_path):
    (tmp_path / "a.toml").write_text(
        '[node]\nstate_dir = "state"\nmetrics_addr = "off"\ngrace_period = 240\n'
        f'[job]\nscript = "{launcher.script(TRAINER)}"\n'
    )
    argv = [BIN / "elasticd", "serve", "--config", "a.toml"]
    launcher.agents.append(agent := Agent(argv, tmp_path, "service", tmp_path / "state", {}))
    agent.status(lambda status: status["job"]["step"] == 1)
    agent.process.terminate()
    launcher.touch("step")
    launcher.notes(2)
    agent.process.terminate()
    agent.status()
    launcher.touch("saved")
    assert agent.wait(75).events("job_ended")[0]["lost_steps"] == 0


def test_a_second_ctrl_c_ends_the_save(launcher):
    agent, _ = start_trainer(launcher)
    launcher.touch("step")
    agent.process.send_signal(signal.SIGINT)
    launcher.notes(2)
    wait_until(lambda: agent.process.send_signal(signal.SIGINT) or agent.process.poll())
    assert agent.wait(75).events("job_ended")[0]["lost_steps"] > 0


def test_sigterm_ends_a_worker_in_native_code_and_then_its_peer_that_holds_the_gil(launcher):
    script = launcher.script("""
        import ctypes
        from elasticd.trainer import Progress
        read_fd, write_fd = os.pipe()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if not os.fork():  # the SIGKILL for a worker that is late would end this child too
            os.close(write_fd)
            os.read(read_fd, 1)
            os._exit(note(outlived=True) or 0)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        progress = Progress(0)
        note(pid=os.getpid())
        mutex = ctypes.create_string_buffer(64)
        for _ in range(2):
            (ctypes.PyDLL if RANK else ctypes.CDLL)(None).pthread_mutex_lock(mutex)
    """)
    agent = launcher.start("--max-restarts", 0, script, workers=2)
    os.kill(launcher.notes(2)[0]["pid"], signal.SIGTERM)
    assert "rank 0 was killed by SIGTERM" in agent.wait(1).stderr
    assert launcher.notes(rank=1, outlived=True)


@pytest.mark.full
def test_repeated_sigterm_to_every_process_of_two_nodes_loses_no_step(launcher):
    job = Counter(launcher, [*c10d(), "--nnodes", 2, "--grace-period", 240], **NEVER)
    job.start_in_order("ab")
    agents = list(job.nodes.values())
    for agent in agents:
        agent.warm()
    job["a"].ctl("checkpoint")  # starts the writers, so that they receive the signals too
    workers = {worker["pid"] for node in job["a"].status()["nodes"] for worker in node["workers"]}
    helpers = {pid for agent in agents for pid in agent.descendants()} - workers
    for pid in helpers:
        os.kill(pid, signal.SIGTERM)
    job["a"].ctl("checkpoint")
    assert all(map(is_alive, helpers))
    for agent in agents:
        signal_every_process(agent, signal.SIGTERM)
    for agent in agents:
        agent.process.terminate()
    for agent in agents:
        assert agent.wait(75).events("incident") == agent.events("checkpoint_failed") == []
    assert job.on_disk()[-1] == job.last_step()
