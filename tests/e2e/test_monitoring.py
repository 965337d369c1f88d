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
from tests.harness import ROOT, free_port, need_program, run, wait_until

MONITORING = ROOT / "monitoring"
RULES = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"][0]["rules"]


def get(port, path):
    return urllib.request.urlopen(f"http://127.0.0.1:{port}{path}", timeout=60).read().decode()


@contextlib.contextmanager
def prometheus(directory, targets):
    config = yaml.safe_load((MONITORING / "prometheus.yml").read_text())
    config |= {"global": {"evaluation_interval": "1s"}, "rule_files": [f"{MONITORING}/alerts.yml"]}
    config["scrape_configs"][0] |= {
        "scrape_interval": "500ms",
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
    return [t["expr"].replace("$job", "elasticd-dpo") for p in panels for t in p["targets"]]


def has_value(query, expression):
    return any(sample["value"][1] != "NaN" for sample in query(expression) or ())


def test_each_alert_has_a_passing_case_and_a_runbook_entry():
    tested = run(need_program("promtool"), "test", "rules", "alerts_test.yml", cwd=MONITORING)
    assert tested.returncode == 0, tested.stdout + tested.stderr
    cases = yaml.safe_load((MONITORING / "alerts_test.yml").read_text())["tests"]
    fired = [one["alertname"] for c in cases for one in c["alert_rule_test"] if one["exp_alerts"]]
    entries = re.findall(r"(?m)^## (\w+)", (MONITORING / "runbook.md").read_text())
    assert fired == entries == [rule["alert"] for rule in RULES]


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
