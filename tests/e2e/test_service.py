"""`elasticd serve`, without systemd, and the files that `elasticd install-service` writes."""

import os
import signal
import socket
import urllib.error
import urllib.request

import pytest

from tests.hardware import Hardware
from tests.harness import (
    BIN,
    PATIENCE_S,
    Agent,
    ctl,
    free_port,
    need,
    need_program,
    run,
)
from tests.systemd import write_config


def serve(launcher, config, name="agent", **env):
    argv = [BIN / "elasticd", "serve", "--config", config]
    state_dir = launcher.folder / f"{name}.state"
    env["STATE_DIRECTORY"] = str(state_dir)
    launcher.agents.append(Agent(argv, launcher.folder, name, state_dir, env))
    return launcher.agents[-1]


def get(port, path):
    try:
        answer = urllib.request.urlopen(f"http://127.0.0.1:{port}{path}", timeout=60)
    except urllib.error.HTTPError as error:
        answer = error
    return answer.status, answer.read().decode()


def test_the_installed_units_verify_and_an_edited_config_stays(tmp_path):
    install = [BIN / "elasticd", "install-service", "--root", tmp_path, "--user", "root"]
    assert run(*install).returncode == 0
    units = tmp_path / "etc/systemd/system"
    names = [units / "elasticd.service", units / "elasticd@a.service"]
    verified = run(need_program("systemd-analyze"), "verify", *names)
    assert (verified.returncode, verified.stdout + verified.stderr) == (0, "")
    config = tmp_path / "etc/elasticd/elasticd.toml"
    assert "it has no job" in run(BIN / "elasticd", "serve", "--check", "--config", config).stdout
    config.write_text("# mine")
    secret = config.with_name("elasticd.secret").read_text()
    assert (run(*install).returncode, config.read_text()) == (0, "# mine")
    assert config.with_name("elasticd.secret").read_text() == secret


def test_an_upgrade_keeps_the_user_of_the_installed_unit(tmp_path):
    install = [BIN / "elasticd", "install-service", "--root", tmp_path]
    assert (run(*install, "--user", "ada").returncode, run(*install).returncode) == (0, 0)
    for unit in ("elasticd.service", "elasticd@.service"):
        assert "\nUser=ada\n" in (tmp_path / "etc/systemd/system" / unit).read_text()
    assert "0600 ada root" in (tmp_path / "etc/tmpfiles.d/elasticd.conf").read_text()


def test_only_the_service_user_can_read_the_installed_config_and_secret(tmp_path):
    need(os.geteuid() == 0, "root")
    assert run(BIN / "elasticd", "install-service", "--root", tmp_path).returncode == 0
    files = [tmp_path / "etc/elasticd" / name for name in ("elasticd.toml", "elasticd.secret")]
    assert [path.stat().st_mode & 0o777 for path in files] == [0o640, 0o600]
    (tmp_path / "etc/passwd").write_text("root:x:0:0::/:\nelasticd:x:901:902::/:\n")
    (tmp_path / "etc/group").write_text("root:x:0:\nelasticd:x:902:\n")
    files[0].chmod(0o644)  # as an earlier release installed it
    applied = run(need_program("systemd-tmpfiles"), "--create", f"--root={tmp_path}")
    assert (applied.returncode, applied.stderr) == (0, "")
    access = [(s.st_uid, s.st_gid, s.st_mode & 0o777) for s in map(os.stat, files)]
    assert access == [(0, 902, 0o640), (901, 0, 0o600)]


@pytest.mark.full
def test_an_idle_daemon_watches_its_gpus_and_remembers_a_quarantine(launcher, tmp_path):
    hardware, port = Hardware(tmp_path, "a"), free_port()
    node = {"metrics_addr": f"127.0.0.1:{port}", "kernel_log": hardware.flags[1]}
    config = write_config(tmp_path / "a.toml", node=node)
    agent = serve(launcher, config, **hardware.env)
    agent.status(lambda status: status["nodes"][0]["gpus"])
    hardware.xid(0, 79)
    assert agent.nth("incident", 1)["action"] == "quarantine"
    assert (get(port, "/healthz")[0], get(port, "/readyz")[0]) == (200, 503)
    assert "no job is running" in ctl("pause").stderr
    agent.process.terminate()
    agent.wait(75)

    launcher.script("def main(): note(args=sys.argv[1:])")
    write_config(config, node=node, job={"function": "job:main", "options": {"lr": 0.5}})
    agent = serve(launcher, config, **hardware.env)
    agent.status(lambda status: "quarantined" in status["job"]["reason"])
    agent.ctl("release")
    agent.status(lambda status: status["job"]["state"] == "succeeded")
    agent.ctl("stop")
    agent.wait(75)
    assert [note["args"] for note in launcher.notes()] == [["--lr=0.5"]]


def test_a_service_that_the_job_refuses_tries_again_and_joins_once_its_config_is_fixed(
    launcher, tmp_path
):
    rendezvous = {"endpoints": [f"127.0.0.1:{free_port()}"], "nnodes": 2}
    work = {"script": launcher.script("note(size=os.environ['WORLD_SIZE'])"), "name": "pair"}

    def configure(name, **job):
        node = {"name": name, "metrics_addr": "off"}
        return write_config(
            tmp_path / f"{name}.toml", job=work | job, rendezvous=rendezvous, node=node
        )

    first = serve(launcher, configure("a"), "a")
    first.status(lambda status: status["job"]["leader"])
    second = serve(launcher, configure("b", max_restarts=1), "b")
    assert "--max-restarts is 1 here" in second.nth("agent_ended", 2)["reason"]
    configure("b")
    second.process.send_signal(signal.SIGHUP)
    for agent in (first, second):
        agent.status(lambda status: "runs it again" in status["job"]["reason"])
    assert [note["size"] for note in launcher.notes()] == ["2", "2"]


def test_a_stop_of_the_service_does_not_cut_a_drain_short(launcher, tmp_path):
    script = launcher.script("""
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        note()
        note(signal=signal.sigwait([signal.SIGTERM]))
        until_file("finish")
        note(saved=True)
    """)
    config = write_config(tmp_path / "a.toml", job={"script": script}, node={"metrics_addr": "off"})
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(address := f"\0elasticd-test-{os.getpid()}")
        manager.settimeout(PATIENCE_S)
        agent = serve(launcher, config, NOTIFY_SOCKET=f"@{address[1:]}")
        launcher.notes(1)
        agent.ctl("drain", "--force", "--timeout", 0)
        launcher.notes(2)
        agent.process.terminate()
        agent.until(lambda: b"STOPPING=1" in manager.recv(4096))
    agent.status()  # once this answers, the agent has handled the signal
    launcher.touch("finish")
    agent.wait(75)
    assert len(launcher.notes(saved=True)) == 1
