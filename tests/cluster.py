"""Helpers that run a real etcd, and jobs of several agents."""

import base64
import contextlib
import json
import os
import signal
import subprocess
import urllib.request

import psutil

from tests.harness import free_port, need_program, run, wait_until

WAITS = """
    note(pid=os.getpid(), generation=int(os.environ["ELASTICD_GENERATION"]))
    until_file("finish")
"""
ALL_REDUCES = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    total = torch.tensor(RANK + 1)
    dist.all_reduce(total)
    note(total=total.item(), node_rank=int(os.environ["GROUP_RANK"]), pid=os.getpid())
    done = torch.tensor(0)
    while not done:
        time.sleep(0.05)
        done.fill_(os.path.exists("finish"))
        dist.all_reduce(done)
    dist.destroy_process_group()  # so that no gloo thread is left running at the exit
"""


def b64(data):
    return base64.b64encode(data).decode()


def make_certificates(directory, *subjects):
    """Returns a CA's certificate, and for each subject a certificate for 127.0.0.1 and its key."""

    def certify(name, subject, *more):
        key, cert = directory / f"{name}.key", directory / f"{name}.pem"
        new_key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"]
        files = ["-keyout", key, "-out", cert, "-subj", subject]
        run(need_program("openssl"), "req", "-x509", *new_key, *files, *more).check_returncode()
        return str(cert), str(key)

    ca, ca_key = certify("ca", "/CN=ca")
    signed = ["-CA", ca, "-CAkey", ca_key, "-addext", "subjectAltName=IP:127.0.0.1"]
    return ca, *(certify(number, subject, *signed) for number, subject in enumerate(subjects))


class Etcd(contextlib.AbstractContextManager):
    def __init__(self, directory, members=1, flags=(), tls=None, host="127.0.0.1", wrapper=()):
        """`tls` is the client's SSL context, if the flags turn TLS on."""
        self._tls, self._directory = tls, directory
        self.ports = [free_port() for _ in range(members)]
        self.endpoints = ",".join(f"{host}:{port}" for port in self.ports)
        self._urls = [f"http{'s' if tls else ''}://{host}:{port}" for port in self.ports]
        peers = [f"http://127.0.0.1:{free_port()}" for _ in self.ports]
        cluster = ",".join(f"m{n}={url}" for n, url in enumerate(peers))
        self._commands = [
            [
                *(
                    *wrapper,
                    need_program("etcd"),
                    f"--name=m{n}",
                    f"--data-dir={directory}/etcd{n}",
                ),
                *(f"--listen-client-urls={url}", f"--advertise-client-urls={url}"),
                *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
                *(f"--initial-cluster={cluster}", *flags),
            ]
            for n, (url, peer) in enumerate(zip(self._urls, peers, strict=True))
        ]
        self.processes = [None] * members
        self.start(*range(members))
        if not wrapper:
            wait_until(self.is_up, "etcd")

    def start(self, *members):
        for member in members:
            with (self._directory / f"etcd{member}.log").open("a") as log:
                self.processes[member] = subprocess.Popen(self._commands[member], stderr=log)

    def kill(self, *members):
        for member in members:
            self.processes[member].kill()
            self.processes[member].wait()

    def call(self, path, request, member=0):
        url, body = f"{self._urls[member]}/v3/{path}", json.dumps(request).encode()
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=self._tls)
        )
        return json.load(opener.open(url, body, timeout=5))

    def is_up(self):
        with contextlib.suppress(OSError):
            return all(self.call("kv/range", {"key": "AA=="}, n) for n in range(len(self.ports)))

    def require_login(self, user, password):
        self.call("auth/user/add", {"name": user, "password": password})
        self.call("auth/role/add", {"name": "root"})
        self.call("auth/user/grant", {"user": user, "role": "root"})
        self.call("auth/enable", {})

    def leader(self):
        states = [self.call("maintenance/status", {}, n) for n in range(len(self.ports))]
        return next(n for n, s in enumerate(states) if s["leader"] == s["header"]["member_id"])

    def __exit__(self, *_):
        self.kill(*range(len(self.ports)))


class Job:
    """A job whose nodes are agents on this machine. Their state directories survive restarts."""

    def __init__(self, launcher, flags, command):
        self._launcher, self._flags, self._command = launcher, flags, command
        self.nodes = {}

    def __getitem__(self, name):
        return self.nodes[name]

    def start(self, name, *flags, **options):
        options.setdefault("state_dir", self._launcher.folder / f"{name}.state")
        agent = self._launcher.start(
            *self._flags, "--node-name", name, *flags, *self._command, **options
        )
        agent.name = name
        self.nodes[name] = agent
        return agent

    def start_in_order(self, names, *flags):
        """Starts nodes so that the first becomes the leader and the c10d host."""
        self.start(names[0], *flags).status(lambda status: status["job"]["leader"])
        for name in names[1:]:
            self.start(name, *flags)

    def reaches(self, via, after=0, **states):
        """Waits until `via` shows a running generation above `after`, with these node states."""

        def is_reached(status):
            found = {node["name"]: node["state"] for node in status["nodes"]}
            running = status["job"]["state"] == "running" and status["job"]["generation"] > after
            return running and states.items() <= found.items()

        return self[via].status(is_reached)

    def tree(self, name):
        agent = psutil.Process(self[name].process.pid)
        return [agent, *agent.children(recursive=True)]

    def kill(self, *names):
        send([process for name in names for process in self.tree(name)], signal.SIGKILL)
        for name in names:
            self[name].process.wait()

    @contextlib.contextmanager
    def frozen(self, name):
        tree = self.tree(name)
        send(tree, signal.SIGSTOP)
        try:
            yield
        finally:
            send(tree, signal.SIGCONT)


def send(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def ranks(status):
    return {
        node["name"]: node["node_rank"] for node in status["nodes"] if node["state"] == "active"
    }


def kill_worker(agent):
    status = agent.status(lambda s: s["job"]["state"] == "running" and agent.node(s)["workers"])
    os.kill(agent.node(status)["workers"][0]["pid"], signal.SIGKILL)
    return status["job"]["generation"]


def c10d(*endpoints):
    endpoints = endpoints or [f"127.0.0.1:{free_port()}"]
    return ["--rdzv-backend", "c10d", "--rdzv-endpoint", ",".join(endpoints), "--rdzv-id", "job"]
