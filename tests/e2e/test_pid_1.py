"""`elasticd run` and `elasticd serve` as the first process of a real PID namespace."""

import os
import signal

import psutil
import pytest

from tests.harness import BIN, Agent, need, need_program, run, wait_until


@pytest.fixture
def start_as_pid_1(launcher):
    """Returns a function that starts the command, and returns its agent and its PID 1."""
    unshare = [need_program("unshare"), "--pid", "--fork", "--mount-proc", "--kill-child"]
    need(run(*unshare, "true").returncode == 0, "the privilege to create a PID namespace")

    def start(command, script, python=BIN / "python"):
        if command == "run":
            flags = ["--python", python, "--nproc-per-node", "auto" if script is None else 1]
            agent = launcher.start(*flags, script or launcher.script(""), wrapper=unshare)
        else:
            folder = launcher.folder
            (folder / "a.toml").write_text(
                f'[node]\nstate_dir = "{folder}/state"\nmetrics_addr = "off"\n'
                f'[job]\nscript = "{script or launcher.script("")}"\npython = "{python}"\n'
                + ('nproc_per_node = "auto"\n' if script is None else "")
            )
            argv = [*unshare, BIN / "elasticd", "serve", "--config", "a.toml"]
            agent = Agent(argv, folder, "service", folder / "state", {})
            launcher.agents.append(agent)
        (init,) = agent.until(psutil.Process(agent.process.pid).children)
        return agent, init

    return start


@pytest.mark.parametrize("command", ["run", "serve"])
def test_sigterm_while_the_devices_are_counted_ends_the_agent(launcher, start_as_pid_1, command):
    python = launcher.folder / "slow-python"
    python.write_text(f"#!/bin/sh\ntouch {launcher.folder}/counting\nexec sleep 3600\n")
    python.chmod(0o755)
    agent, init = start_as_pid_1(command, script=None, python=python)
    agent.until((launcher.folder / "counting").exists)
    init.terminate()
    assert agent.wait(75).stderr == ""


@pytest.mark.parametrize("command", ["run", "serve"])
def test_orphans_are_reaped_and_sigterm_reaches_the_workers(launcher, start_as_pid_1, command):
    script = launcher.script("""
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(note(stopped=True)))
        note()
        time.sleep(3600)
    """)
    agent, init = start_as_pid_1(command, script)
    launcher.notes(1)
    before = set(init.children())
    # As under `kubectl exec`, the shell's parent is outside the namespace.
    orphan_maker = "sleep 3600 >/dev/null 2>&1 &"
    run(need_program("nsenter"), "--target", init.pid, "--pid", "sh", "-c", orphan_maker)
    (orphan,) = set(init.children()) - before
    orphan.kill()
    wait_until(lambda: not os.path.exists(f"/proc/{orphan.pid}"), "the orphan to be reaped")
    init.terminate()
    agent.wait(75)
    assert launcher.notes(stopped=True)


def test_pid_1_ends_when_the_agent_is_killed(launcher, start_as_pid_1):
    agent, init = start_as_pid_1("run", launcher.script("note(); time.sleep(3600)"))
    launcher.notes(1)
    init.children()[0].kill()
    agent.wait(128 + signal.SIGKILL)
