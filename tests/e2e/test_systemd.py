"""The installed units, under a real systemd as PID 1."""

import json
import os
import resource
import shutil
import signal
import stat

import psutil
import pytest

from tests.counters import Counter
from tests.harness import BIN, JOBS, is_alive, need_program, open_files
from tests.systemd import boot

pytestmark = pytest.mark.full

CAP_SYSLOG = 1 << 34
NO_METRICS = {"metrics_addr": "off"}
# Like the real program, it can create device nodes only as root. Its nodes lead to /dev/null.
NVIDIA_MODPROBE = """#!/bin/sh
echo "$*" >> /run/nvidia-modprobe.log
names=$(echo "$*" | sed 's/-u -c 0/nvidia-uvm/; s/-c 255/nvidiactl/; s/-c /nvidia/g')
for name in $names; do mknod -m 666 "/dev/$name" c 1 3 || exit 1; done
"""
# Prints the HTTP status and the body: PORT PATH.
HTTP_GET = """
import http.client, sys
connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]))
connection.request("GET", sys.argv[2])
answer = connection.getresponse()
print(answer.status, answer.read().decode())
"""
# Does what training jobs do, and notes the outcome of each attempt.
TRIES_THINGS = """
    import ctypes, mmap, resource, shutil, socket, tempfile

    def outcome(attempt):
        try:
            attempt()
        except (OSError, subprocess.SubprocessError) as error:
            return getattr(error, "strerror", None) or str(error)
        return "ok"

    def compile_into_the_cache():
        cache = pathlib.Path.home() / ".cache" / "kernels"
        cache.mkdir(parents=True)
        compiler = ["cc", "-shared", "-x", "c", "-o", cache / "one.so", "-"]
        subprocess.run(compiler, input=b"int one(void) { return 1; }", check=True)
        assert ctypes.CDLL(cache / "one.so").one() == 1

    attempts = {
        "copy in a group's directory": lambda: shutil.copytree("group/data", "group/copy"),
        "compile": compile_into_the_cache,
        "map executable memory": lambda: mmap.mmap(-1, 4096, prot=7),
        "turn randomization off": lambda: subprocess.run(["setarch", "-R", "true"], check=True),
        "use shared memory": lambda: tempfile.TemporaryFile(dir="/dev/shm"),
        "list interfaces": lambda: socket.socket(socket.AF_NETLINK, socket.SOCK_RAW),
        "run a program of the environment": lambda: subprocess.run(["py-spy", "-V"], check=True),
        "write to /etc": lambda: open("/etc/writable/file", "w"),
    }
    limits = {n: resource.getrlimit(getattr(resource, f"RLIMIT_{n}"))[0] for n in sys.argv[1:]}
    print("a line for the journal")
    note(outcomes={name: outcome(attempt) for name, attempt in attempts.items()}, limits=limits)
    until_file("ask")
    note(host=socket.gethostname())
    until_file("finish")
"""


@pytest.fixture(scope="module")
def systemd(tmp_path_factory):
    with boot(tmp_path_factory.mktemp("systemd")) as systemd:
        yield systemd


@pytest.fixture(scope="module")
def curious_job(systemd):
    """A service whose worker has run `TRIES_THINGS`, and what that worker has noted."""
    need_program("cc")
    with systemd.service("curious") as service:
        systemd.check("install", "-d", "-o", "elasticd", "/etc/writable")
        group = [f"{service.directory}/group", f"{service.directory}/group/data"]
        systemd.check("install", "-d", "-g", "elasticd", "-m", "2775", *group)
        systemd.check("mknod", "-m", "444", "/dev/kmsg", "c", 1, 11)
        job = {
            "script": service.launcher.script(TRIES_THINGS),
            "args": ["MEMLOCK", "NOFILE", "STACK"],
            "directory": service.directory,
            "console_ranks": [0],
        }
        node = NO_METRICS | {"self_test": "cat /proc/self/status > self-test"}
        service.configure(job=job, node=node)
        service.do("start")
        yield service, service.launcher.notes(1)[0]


def host_pid(service, pid):
    """Translates a process id of systemd's namespace."""
    (found,) = [p for p in service.processes() if process_status(p)["NSpid"][-1] == str(pid)]
    return found


def process_status(pid):
    try:
        with open(f"/proc/{pid}/status") as lines:
            return {name[:-1]: values for name, *values in map(str.split, lines)}
    except OSError:  # a short-lived helper has exited
        return {"NSpid": [""]}


def get(systemd, port, path):
    return systemd.run(BIN / "python", "-S", "-c", HTTP_GET, port, path).stdout


def test_the_hardening_allows_what_training_jobs_do(curious_job):
    _, noted = curious_job
    failures = {name: outcome for name, outcome in noted["outcomes"].items() if outcome != "ok"}
    assert failures == {"write to /etc": "Read-only file system"}


def test_a_worker_sees_a_new_host_name(systemd, curious_job):
    service, _ = curious_job
    systemd.check("hostname", "renamed")
    try:
        service.launcher.touch("ask")
        assert service.launcher.notes(2)[1]["host"] == "renamed"
    finally:
        systemd.check("hostname", "localhost")


def test_a_worker_gets_the_limits_of_the_unit_as_far_as_systemd_may_raise_them(curious_job):
    service, noted = curious_job
    for name, wanted in {"MEMLOCK": 2**64 - 1, "NOFILE": 1 << 20, "STACK": 64 << 20}.items():
        # Without CAP_SYS_RESOURCE, systemd cannot go above the hard limit of this process.
        ceiling = resource.getrlimit(getattr(resource, f"RLIMIT_{name}"))[1] % 2**64
        assert noted["limits"][name] % 2**64 in (wanted, min(wanted, ceiling)), name
    assert [service.show(name) for name in ("LimitMEMLOCK", "TasksMax")] == ["infinity"] * 2


def test_the_daemon_and_its_hooks_may_read_the_kernel_log_and_workers_may_not(systemd, curious_job):
    service, _ = curious_job
    daemon, worker = host_pid(service, service.show("MainPID")), service.running()[0]
    assert int(process_status(daemon)["CapEff"][0], 16) == CAP_SYSLOG
    assert "/dev/kmsg" in open_files(daemon).values()
    assert f"CapEff:\t{CAP_SYSLOG:016x}" in (service.launcher.folder / "self-test").read_text()
    status = process_status(host_pid(service, worker))
    assert (int(status["CapPrm"][0], 16), status["NoNewPrivs"]) == (0, ["1"])
    # The user's own py-spy has no capabilities, and can read only a process that has none.
    as_user = ["setpriv", "--reuid", "elasticd", "--regid", "elasticd", "--clear-groups"]
    systemd.check(*as_user, "cat", f"/proc/{worker}/maps")


def test_the_journal_has_the_log_and_the_chosen_ranks_output(curious_job):
    service, _ = curious_job
    service.until(lambda: "a line for the journal" in service.stderr)
    assert f"elasticd@curious[{service.show('MainPID')}]: generation 1" in service.stderr


def test_root_creates_the_nvidia_device_nodes_and_a_failure_is_ignored(systemd):
    program = systemd.path("/usr/local/sbin/nvidia-modprobe")
    program.write_text(NVIDIA_MODPROBE)
    program.chmod(0o755)
    for bus, minor in (("3b", 0), ("5e", 2)):
        gpu = systemd.path(f"/proc/driver/nvidia/gpus/0000:{bus}:00.0")
        gpu.mkdir(parents=True)
        (gpu / "information").write_text(f"Model: \t\t Stand-in\nDevice Minor: \t {minor}\n")
    # The second start finds the nodes there, at which the stand-in fails.
    for instance in (None, "second"):
        with systemd.service(instance) as service:
            service.configure(node=NO_METRICS)
            service.do("start")
            nodes = {path.name: path.stat().st_mode for path in systemd.path("/dev").glob("nv*")}
            names = ("nvidia-uvm", "nvidiactl", "nvidia0", "nvidia2")
            assert nodes == dict.fromkeys(names, stat.S_IFCHR | 0o666)
    calls = systemd.path("/run/nvidia-modprobe.log").read_text().splitlines()
    assert calls == ["-u -c 0", "-c 255 -c 0 -c 2"] * 2
    for path in (program, *systemd.path("/dev").glob("nv*")):
        path.unlink()
    shutil.rmtree(systemd.path("/proc/driver/nvidia"))


def test_no_process_of_root_gets_the_variables_of_the_unit(systemd):
    # With these variables, the dynamic linker writes a log file in each process that it starts.
    variables = "Environment=LD_DEBUG=files LD_DEBUG_OUTPUT=/srv/linked/linker"
    with systemd.service("linked", variables) as service:
        service.configure(node=NO_METRICS)
        service.do("start")
        owners = {log.stat().st_uid for log in service.launcher.folder.glob("linker.*")}
        assert owners == {service.launcher.folder.stat().st_uid}


def test_a_killed_frozen_or_restarted_daemon_resumes_from_memory_and_a_stop_saves(systemd):
    with systemd.service(settings="WatchdogSec=4\nRestartSec=0") as service:
        job = Counter(service.launcher)
        job.nodes["a"] = service
        options = json.dumps({"snapshot_every": 1, "checkpoint_every": 10**6})
        work = {"script": JOBS / "counter.py", "args": [options], "directory": service.directory}
        service.configure(job=work, node=NO_METRICS)
        service.do("start")
        # `start` has waited until the daemon is ready.
        systemd.check(BIN / "elasticctl", "--state-dir", "/var/lib/elasticd/elasticd", "status")
        generation = job.steady("a", 1)["job"]["generation"]
        service.until(lambda: service.show("StatusText").startswith("running: generation 1"))
        worker = psutil.Process(host_pid(service, service.running()[0]))
        assert not {"NOTIFY_SOCKET", "WATCHDOG_USEC"} & worker.environ().keys()

        for restarts, number in enumerate((signal.SIGKILL, signal.SIGSTOP), 1):
            before, saved = service.processes(), service.status()["checkpoint"]
            os.kill(host_pid(service, service.show("MainPID")), number)
            service.until(lambda: not any(map(is_alive, before)), "the end of every process")  # noqa: B023
            status = job.steady("a", 1, after=generation)
            generation, resumed = status["job"]["generation"], status["checkpoint"]
            assert resumed["restored_from"] == "memory"
            assert service.show("NRestarts") == str(restarts)
            assert resumed["resumed_from"] >= saved["memory_step"]
            assert job.on_disk() == []

        service.do("restart")
        status = job.steady("a", 1, after=generation)
        assert (status["checkpoint"]["restored_from"], job.repeats()[-1]) == ("memory", 0)
        assert 0 < int(service.show("NFileDescriptorStore")) <= 6
        spent, began = status["time"]["seconds"], service.events("agent_started")[0]["time"]
        assert status["time"]["began_at"] == pytest.approx(began, abs=1)
        assert spent["waiting_for_nodes"] > 3  # the time until the watchdog fired

        service.do("stop")
        assert (service.show("Result"), service.processes()) == ("success", [])
        assert (job.on_disk()[-1], service.show("NFileDescriptorStore")) == (job.last_step(), "0")


def test_a_stop_may_take_longer_than_the_timeout_of_the_unit(systemd):
    with systemd.service("slow", "TimeoutStopSec=3") as service:
        script = service.launcher.script("""
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            note()
            signal.sigwait([signal.SIGTERM])
            time.sleep(4)
            note(saved=True)
        """)
        service.configure(job={"script": script, "directory": service.directory}, node=NO_METRICS)
        service.do("start")
        service.launcher.notes(1)
        service.do("stop")
        assert (service.show("Result"), len(service.launcher.notes(saved=True))) == ("success", 1)


def test_reloads_and_a_finished_job(systemd):
    with systemd.service("a") as service:
        launcher = service.launcher
        script = launcher.script("note(args=sys.argv[1:], pid=os.getpid()); until_file('finish')")
        node, work = {"metrics_addr": "127.0.0.1:9001"}, {"directory": service.directory}
        service.configure(node={"metrics": "off"})
        service.do("start", succeeds=False)
        service.until(lambda: "there is no key node.metrics: did you mean" in service.stderr)
        assert service.show("NRestarts") == "0"
        service.configure(node=node)
        service.do("start")
        assert service.status()["job"]["reason"] == "no job is configured"
        service.until(lambda: get(systemd, 9001, "/readyz").startswith("200 ok"))

        work |= {"script": script, "max_restarts": 1}
        service.configure(node=node, job=work)
        service.do("reload")
        (first,) = launcher.notes(1)
        service.configure(node=node, job=work, health={"hang_timeout": "soon"})
        service.do("reload", succeeds=False)
        refusal = service.nth("config_refused", 1)["reason"]
        assert "health.hang_timeout takes a number of seconds" in refusal
        service.until(lambda: "elasticd_config_ok 0.0" in get(systemd, 9001, "/metrics"))

        node = {"metrics_addr": "127.0.0.1:9002"}
        health = {"on_incident": f"touch {service.directory}/hooked"}
        service.configure(node=node, job=work, health=health)
        service.do("reload")
        assert not service.nth("config_reloaded", 2)["restarts"]
        assert "elasticd_config_ok 1.0" in get(systemd, 9002, "/metrics")
        os.kill(host_pid(service, first["pid"]), signal.SIGKILL)
        service.until((launcher.folder / "hooked").exists)
        launcher.notes(2)

        launcher.touch("finish")
        service.status(lambda status: "runs it again" in status["job"]["reason"])
        service.do("restart")
        service.until(lambda: get(systemd, 9002, "/readyz").startswith("200"))
        assert (service.status()["job"]["state"], len(launcher.notes())) == ("succeeded", 2)
        service.ctl("restart", "--timeout", 0)
        service.nth("job_ended", 2)
        service.configure(node=node, job=work | {"args": ["new"]})
        service.do("reload")
        assert [note["args"] for note in launcher.notes(4)].count(["new"]) == 1
