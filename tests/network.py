"""Gives each node its own address in a network namespace, and drops packets between nodes."""

import contextlib
import os
import subprocess

from tests.harness import need, need_program, run

FABRIC = "eth0:fabric"


def on_fabric(address):
    """Returns a host's second address, which simulates a separate network for the workers."""
    return address.replace("10.0.0.", "10.0.1.")


class Network(contextlib.AbstractContextManager):
    """Hosts on a switch. The switch has a namespace too, so the machine's own is left alone."""

    def __init__(self, hosts, ipv6_only=False):
        self._made = []
        self._forwarders = []
        prefix = "fd00::" if ipv6_only else "10.0.0."
        self.addresses = {host: f"{prefix}{number}" for number, host in enumerate(hosts, 1)}
        need_program("nft")
        for name in ("switch", *hosts):
            made = run(need_program("ip"), "netns", "add", self._space(name))
            need(made.returncode == 0, "the privilege to make network namespaces")
            self._made.append(name)
        self._run("switch", "ip link add bridge0 up type bridge mcast_snooping 0")
        for host, address in self.addresses.items():
            peer = f"peer name eth0 netns {self._space(host)}"
            self._run("switch", f"ip link add to-{host} up master bridge0 type veth {peer}")
            if ipv6_only:
                need(os.path.exists("/proc/net/if_inet6"), "IPv6")
                self._run(host, f"ip address add {address}/64 dev eth0 nodad")
            else:
                self._run(host, f"ip address add {address}/24 dev eth0")
                self._run(host, f"ip address add {on_fabric(address)}/24 dev eth0 label {FABRIC}")
            self._run(host, "ip link set eth0 up")
            self._run(host, "ip link set lo up")

    def enter(self, host):
        return ["ip", "netns", "exec", self._space(host)]

    def enter_with_names(self, host, hosts_file):
        """Like `enter`, with that file as the only source of names. It may be rewritten later."""
        sources = hosts_file.with_name("nsswitch.conf")
        sources.write_text("hosts: files\n")
        mounts = 'mount --bind "$0" /etc/hosts && mount --bind "$1" /etc/nsswitch.conf'
        # `ip netns exec` has made a mount namespace.
        return [
            *self.enter(host),
            "sh",
            "-c",
            f'{mounts} && shift && exec "$@"',
            hosts_file,
            sources,
        ]

    def add_address(self, host, address):
        """Adds an address that no other host has a route to, and that is listed before eth0's."""
        self._run(host, f"ip address add {address} dev lo")

    def forward(self, host, address, target):
        """Forwards one TCP port of `host`. etcd's gateway does that for any protocol."""
        flags = [f"--listen-addr={address}", f"--endpoints={target}", "--retry-delay=50ms"]
        argv = [*self.enter(host), need_program("etcd"), "gateway", "start", *flags]
        self._forwarders.append(subprocess.Popen(argv, stderr=subprocess.DEVNULL))

    def translate(self, public, host):
        """Gives `host` a public address, with NAT on every host, as a cloud's network does."""
        for name in self.addresses:
            self._run(name, f"ip route add {public} dev eth0")
            self._run(name, "nft add table ip nat")
            self._run(name, "nft add chain ip nat out { type nat hook output priority 0; }")
            self._run(
                name, f"nft add rule ip nat out ip daddr {public} dnat {self.addresses[host]}"
            )

    def listening_ips(self, host):
        lines = run(*self.enter(host), need_program("ss"), "-Hltn").stdout.splitlines()
        return {line.split()[3].rpartition(":")[0] for line in lines}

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
        for process in self._forwarders:
            process.kill()
            process.wait()
        for name in self._made:
            run("ip", "netns", "delete", self._space(name))
