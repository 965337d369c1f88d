"""Gives each node its own address in a network namespace, and drops packets between nodes."""

import contextlib
import os

from tests.harness import need, need_program, run

FABRIC = "eth0:fabric"


def on_fabric(address):
    """Returns a host's second address, which simulates a separate network for the workers."""
    return address.replace("10.0.0.", "10.0.1.")


class Network(contextlib.AbstractContextManager):
    """Hosts on a switch. The switch has a namespace too, so the machine's own is left alone."""

    def __init__(self, hosts):
        self._made = []
        self.addresses = {host: f"10.0.0.{number}" for number, host in enumerate(hosts, 1)}
        need_program("nft")
        for name in ("switch", *hosts):
            made = run(need_program("ip"), "netns", "add", self._space(name))
            need(made.returncode == 0, "the privilege to make network namespaces")
            self._made.append(name)
        self._run("switch", "ip link add bridge0 up type bridge")
        for host, address in self.addresses.items():
            peer = f"peer name eth0 netns {self._space(host)}"
            self._run("switch", f"ip link add to-{host} up master bridge0 type veth {peer}")
            self._run(host, f"ip address add {address}/24 dev eth0")
            self._run(host, f"ip address add {on_fabric(address)}/24 dev eth0 label {FABRIC}")
            self._run(host, "ip link set eth0 up")
            self._run(host, "ip link set lo up")

    def enter(self, host):
        return ["ip", "netns", "exec", self._space(host)]

    def processes(self, host):
        return run("ip", "netns", "pids", self._space(host)).stdout.split()

    @contextlib.contextmanager
    def split(self, side, on=str):
        others = [host for host in self.addresses if host not in side]
        for hosts, blocked in ((side, others), (others, side)):
            addresses = ",".join(on(self.addresses[host]) for host in blocked)
            for host in hosts:
                self._run(host, "nft add table ip split")
                self._run(host, "nft add chain ip split in { type filter hook input priority 0; }")
                self._run(host, f"nft add rule ip split in ip saddr {{ {addresses} }} drop")
        yield
        for host in self.addresses:
            self._run(host, "nft delete table ip split")

    def _space(self, name):
        return f"elasticd-{os.getpid()}-{name}"

    def _run(self, host, command):
        done = run(*self.enter(host), *command.split())
        assert done.returncode == 0, done.stderr

    def __exit__(self, *_):
        for name in self._made:
            run("ip", "netns", "delete", self._space(name))
