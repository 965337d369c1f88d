"""A real Prometheus, the shipped rules, and the goodput statistics."""

import contextlib
import functools
import json
import os
import re
import signal
import socket
import subprocess
import time
import urllib.parse
import urllib.request

import pytest
import yaml

from tests.cluster import c10d, kill_worker
from tests.counters import Counter
from tests.hardware import Hardware
from tests.harness import BIN, ROOT, Agent, free_port, need_program, run, wait_until

MONITORING = ROOT / "monitoring"
RULES = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"][0]["rules"]
SCRAPE_JOB = "team/trainers"  # the Prometheus operator names a PodMonitor's job like this
AS_PROMETHEUS = {"X-Prometheus-Scrape-Timeout-Seconds": "10"}


def get(port, path, headers=None):
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", headers=headers or {})
    return urllib.request.urlopen(request, timeout=60).read().decode()


def probe(port, path):
    """Returns the HTTP status, or None if nothing listens."""
    try:
        get(port, path)
    except OSError as error:
        return getattr(error, "code", None)
    return 200


@contextlib.contextmanager
def prometheus(directory, targets, interval="500ms"):
    config = yaml.safe_load((MONITORING / "prometheus.yml").read_text())
    config |= {"global": {"evaluation_interval": "1s"}, "rule_files": [f"{MONITORING}/alerts.yml"]}
    config["scrape_configs"][0] |= {
        "job_name": SCRAPE_JOB,
        "scrape_interval": interval,
        "static_configs": [{"targets": [f"127.0.0.1:{port}" for port in targets]}],
    }
    (directory / "prometheus.yml").write_text(json.dumps(config))
    port = free_port()
    argv = [need_program("prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    argv.append(f"--web.listen-address=127.0.0.1:{port}")

    def query(expression):
        with contextlib.suppress(OSError):
            answer = get(port, "/api/v1/query?" + urllib.parse.urlencode({"query": expression}))
            return json.loads(answer)["data"]["result"]

    with subprocess.Popen(argv, cwd=directory, stderr=subprocess.DEVNULL) as process:
        try:
            yield query
        finally:
            process.kill()


def dashboard_queries():
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    expressions = (target["expr"] for panel in panels for target in panel["targets"])
    return [one.replace("$job", SCRAPE_JOB).replace("$instance", ".*") for one in expressions]


def has_value(query, expression):
    return any(sample["value"][1] != "NaN" for sample in query(expression) or ())


def test_each_alert_has_a_passing_case_and_a_runbook_entry():
    tested = run(need_program("promtool"), "test", "rules", "alerts_test.yml", cwd=MONITORING)
    assert tested.returncode == 0, tested.stdout + tested.stderr
    cases = yaml.safe_load((MONITORING / "alerts_test.yml").read_text())["tests"]
    fired = [one["alertname"] for c in cases for one in c["alert_rule_test"] if one["exp_alerts"]]
    entries = re.findall(r"(?m)^## (\w+)", (MONITORING / "runbook.md").read_text())
    assert list(dict.fromkeys(fired)) == entries == [rule["alert"] for rule in RULES]


def test_the_documented_command_makes_the_runbook_links_absolute(tmp_path):
    page = (ROOT / "docs" / "how-to" / "prometheus.md").read_text()
    (command,) = re.findall(r"(?m)^sed .*", page)
    (tmp_path / "monitoring").symlink_to(MONITORING)
    assert run("sh", "-c", command, cwd=tmp_path).returncode == 0
    for rule in yaml.safe_load((tmp_path / "alerts.yml").read_text())["groups"][0]["rules"]:
        link = urllib.parse.urlsplit(rule["annotations"]["runbook_url"])
        assert (link.scheme, link.fragment) == ("https", rule["alert"].lower())
        assert link.path.endswith("/monitoring/runbook.md")


def test_a_failed_job_fires_the_critical_alert_and_only_a_vanished_agent_is_down(
    launcher, tmp_path
):
    """Four jobs share a scrape job. Each ends just after a scrape, long before the next is due."""
    ports = {name: free_port() for name in ("fails", "succeeds", "stopped", "vanishes")}

    def alerts():
        found = (sample["metric"] for sample in query("ALERTS") or ())
        return {(one["alertname"], one["job_name"], one["alertstate"]) for one in found}

    expected = {
        ("ElasticdJobFailed", "fails", "firing"),
        ("ElasticdIncident", "fails", "firing"),
        ("ElasticdDown", "vanishes", "pending"),  # alerts_test.yml covers its two minutes
    }
    with prometheus(tmp_path, ports.values(), interval="5s") as query:
        agents = {}
        for name, port in ports.items():
            script = launcher.script(f"until_file({name!r}); exit({name == 'fails'})", f"{name}.py")
            agents[name] = launcher.start("--metrics-addr", f"127.0.0.1:{port}", script)
        endings = {
            "fails": lambda: launcher.touch("fails"),
            "succeeds": lambda: launcher.touch("succeeds"),
            "stopped": agents["stopped"].process.terminate,
            "vanishes": agents["vanishes"].process.kill,
        }
        just_scraped = 'elasticd_info and on (instance) elasticd_job_state{state="running"} == 1'
        just_scraped += " and on (instance) time() - timestamp(up) < 2"

        def end_scraped_jobs():
            for sample in query(just_scraped) or ():
                endings.pop(sample["metric"]["job_name"], lambda: None)()
            return not endings

        wait_until(end_scraped_jobs, "a scrape of each job")
        for name, status in zip(ports, (1, 0, 75, -signal.SIGKILL), strict=True):
            agents[name].wait(status)
        wait_until(lambda: query("max(up) == 0"), "a failed scrape of each job")
        evaluated = f"min(timestamp(ALERTS)) > {time.time()}"
        wait_until(lambda: query(evaluated), "an evaluation of the rules")
        assert alerts() == expected


def test_only_prometheus_delays_the_exit_and_a_stop_signal_ends_the_wait(launcher):
    script = launcher.script("until_file('end'); exit(1)")
    ports = [free_port(), free_port()]
    curled, scraped = (launcher.start("--metrics-addr", f"127.0.0.1:{p}", script) for p in ports)
    curled.running()
    scraped.running()
    get(ports[0], "/metrics")
    get(ports[1], "/metrics", AS_PROMETHEUS)
    launcher.touch("end")
    assert "Prometheus" not in curled.wait(1).stderr

    scraped.until(lambda: "for Prometheus to scrape" in scraped.stderr)
    assert 'elasticd_job_failed{job_name="job"} 1.0' in get(ports[1], "/metrics")
    assert (probe(ports[1], "/healthz"), scraped.status()["job"]["state"]) == (200, "failed")
    scraped.process.terminate()
    assert scraped.process.wait(45) == 1  # it would otherwise wait for a minute


def test_the_wait_for_a_scrape_ends_within_the_grace_period(launcher):
    port = free_port()
    flags = ["--metrics-addr", f"127.0.0.1:{port}", "--grace-period", 4]
    agent = launcher.start(*flags, launcher.script("signal.pause()"))
    agent.running()
    get(port, "/metrics", AS_PROMETHEUS)
    agent.process.terminate()
    assert agent.process.wait(45) == 75  # it would otherwise wait for a minute


def test_a_node_that_leaves_its_job_does_not_wait_for_a_scrape(launcher):
    """The other node needs its replacement."""
    port, script = free_port(), launcher.script("signal.pause()")
    flags = [*c10d(), "--nnodes", 2]
    stays = launcher.start(*flags, "--node-name", "a", script)
    stays.status(lambda status: status["job"]["leader"])
    flags += ["--node-name", "b", "--metrics-addr", f"127.0.0.1:{port}"]
    leaves = launcher.start(*flags, script)
    leaves.running()
    get(port, "/metrics", AS_PROMETHEUS)
    leaves.process.terminate()
    assert "Prometheus" not in leaves.wait(75).stderr


def test_a_service_stops_without_waiting_for_a_scrape(launcher, tmp_path):
    port, config, state_dir = free_port(), tmp_path / "a.toml", tmp_path / "state"
    config.write_text(f'[node]\nstate_dir = "{state_dir}"\nmetrics_addr = "127.0.0.1:{port}"\n')
    service = Agent([BIN / "elasticd", "serve", "--config", config], tmp_path, "a", state_dir, {})
    launcher.agents.append(service)
    service.status()
    assert "elasticd_exiting 0.0" in get(port, "/metrics", AS_PROMETHEUS)
    service.process.terminate()
    assert "Prometheus" not in service.wait(75).stderr


@pytest.mark.parametrize(("is_pod", "readiness"), [(False, 503), (True, 200)])
def test_the_probes_of_a_node_that_cannot_reach_the_c10d_host(launcher, is_pod, readiness):
    port, health_port = free_port(), free_port()
    env = {"TORCHELASTIC_HEALTH_CHECK_PORT": str(health_port)}
    if is_pod:
        env |= {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(free_port())}
    flags = [*c10d(), "--nnodes", 2, "--rdzv-conf", "is_host=0"]
    script = launcher.script("")
    agent = launcher.start(*flags, "--metrics-addr", f"[127.0.0.1]:{port}", script, env=env)
    assert agent.until(lambda: probe(port, "/healthz")) == 200  # the very first answer
    assert probe(port, "/readyz") == readiness
    assert (get(health_port, "/"), get(health_port, "/metrics")) == ("ok\n", "ok\n")


@pytest.mark.full
def test_prometheus_and_goodput_through_faults(launcher, tmp_path):
    """Compares the statistics with the times of the injected faults and the script's own notes."""
    job = Counter(launcher, [*c10d(), "--nnodes", 2], snapshot_every=25, checkpoint_every=10**6)
    ports, hardware = {"a": free_port(), "b": free_port()}, Hardware(tmp_path, "a")

    def start(name):
        flags = ["--metrics-addr", f"127.0.0.1:{ports[name]}", *hardware.flags]
        return job.start(name, *flags, env=hardware.env if name == "a" else {})

    def spent():
        status = job["b"].status(lambda status: status["time"])["time"]
        total = sum(status["seconds"].values())
        assert total == pytest.approx(time.time() - status["began_at"], rel=0.01, abs=0.3)
        return status["seconds"]

    def wait_for_training(after):
        job.steady("b", 2, after)
        job["b"].status(lambda status: status["time"]["doing"] == "training")

    with prometheus(tmp_path, ports.values()) as query:
        start("a").status(lambda status: status["job"]["leader"])
        start("b")
        wait_for_training(after=0)
        wait_until(lambda: len(query("elasticd_step") or ()) == 2, "a scrape of both nodes")
        job["b"].status(lambda status: 10 < status["job"]["step"] % 25 < 20)
        wait_for_training(kill_worker(job["b"]))
        step_s = job["b"].status()["job"]["step_seconds"]
        (lost,), before = job.repeats(), spent()
        assert 0.05 * lost <= before["repeated_steps"] + before["detection"] + 0.05
        assert before["repeated_steps"] < 3 * step_s * (lost + 2)
        wait_until(lambda: query('ALERTS{alertname="ElasticdIncident",alertstate="firing"}'))

        stopped_at = time.time()
        os.kill(job["b"].running()[0], signal.SIGSTOP)
        while len(job["a"].events("incident")) < 2:  # both interfaces answer during the hang
            assert "elasticd_step" in get(ports["b"], "/metrics")
            assert job["b"].status()["job"]["generation"] >= 2
        hung_s = job["a"].events("incident")[1]["time"] - stopped_at
        wait_for_training(after=2)
        assert spent()["detection"] - before["detection"] == pytest.approx(hung_s, abs=0.7)

        job["b"].ctl("checkpoint")
        scrape = get(ports["a"], "/metrics")
        checked = subprocess.run(["promtool", "check", "metrics"], input=scrape.encode())
        assert checked.returncode == 0
        assert 'collector_success{collector="gpus"} 1.0' in scrape
        assert "SIGSTOP" in job["b"].ctl("why")
        for rule in RULES:
            assert query(rule["expr"]) is not None, rule["expr"]
            for name in re.findall(r"elasticd_\w+", rule["expr"]):
                assert re.search(rf"(?m)^(# TYPE )?{name}\b", scrape), name
        hardware.set(0, celsius=89)  # for the panel of unhealthy GPUs
        for expression in dashboard_queries():
            wait_until(functools.partial(has_value, query, expression), expression)

    before, killed_at = spent(), time.time()
    job.kill("a")  # the leader, which computes the statistics
    job["b"].status(lambda status: status["job"]["state"] == "waiting")
    start("a")
    wait_for_training(after=3)
    back_at = next(e["time"] for e in job["b"].events("generation") if e["generation"] > 3)
    after = spent()
    away = ("waiting_for_nodes", "detection", "restart")
    assert sum(after[c] - before[c] for c in away) >= back_at - killed_at - 0.7
    job.finish("a", "b")
    report = json.loads(job["b"].ctl("report", "--json"))
    assert (report["job"]["state"], report["job"]["step"]) == ("succeeded", job.last_step())
    assert report["time"]["seconds"]["training"] >= 0.05 * job.last_step()
    assert report["causes"] == {"crash": 1, "hang": 1, "node_lost": 1}
    assert "rank 1" in job["b"].ctl("report", "-o", "-")


def test_slow_oversized_and_malformed_requests_affect_nothing_else(launcher):
    port = free_port()
    script = launcher.script("signal.pause()")
    agent = launcher.start("--metrics-addr", f"127.0.0.1:{port}", script)
    pids = agent.running()
    requests = [
        b"",
        b"GET /met",
        b"\x00\xff" * 999,
        b"GET /" + b"a" * 100_000,
        b"POST /orders/stop HTTP/1.1\r\nHost: a\r\nContent-Length: 9999999999\r\n\r\n{",
        b"GET /metrics HTTP/1.1\r\nHost: a\r\n\r\n" * 1000,
    ]
    with contextlib.ExitStack() as stack:
        for request in requests * 40:
            for sock in (socket.create_connection(("127.0.0.1", port)), agent.home.connect(60)):
                stack.enter_context(sock)
                with contextlib.suppress(ConnectionError):
                    sock.sendall(request if sock.family == socket.AF_INET else request[:4000])
            assert get(port, "/healthz") == "ok\n"
        assert (agent.running(), "elasticd_generation 1.0" in get(port, "/metrics")) == (pids, True)
        assert len(os.listdir(f"/proc/{agent.process.pid}/fd")) < 200
    assert "Traceback" not in agent.stderr
    assert agent.ctl("top", "--count", 2, "--interval", 0.1).count("1 worker started") == 2
