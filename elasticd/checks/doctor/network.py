"""Checks the address that this node advertises, and its network interfaces."""

import asyncio
import ipaddress
import socket
from collections.abc import Iterator

import psutil

from elasticd.agent import net
from elasticd.agent.rendezvous.backends.factory import create_backends
from elasticd.agent.rendezvous.own_address import choose_host
from elasticd.agent.spec import RendezvousSpec
from elasticd.checks.doctor.base import CheckContext, CheckResult


def check_addresses(context: CheckContext) -> list[CheckResult]:
    spec, names = context.spec.rendezvous, context.names
    host = "localhost" if spec.is_standalone else asyncio.run(_find_advertised_host(spec))
    if problems := list(_find_network_problems(context, host)):
        return problems
    if spec.is_standalone:
        text = f"to check a larger job, give {names['nnodes']} and {names['rdzv_endpoint']}"
        return [CheckResult.ok(f"a job of one node needs none; {text}")]
    if net.is_loopback_address(host):
        return [CheckResult.ok(f"only nodes on this host would reach this one, at {host}")]
    return [CheckResult.ok(f"other nodes would reach this one at {host}")]


async def _find_advertised_host(spec: RendezvousSpec) -> str:
    choice = choose_host(spec)
    if not choice.is_provisional:
        return choice.host
    backends = create_backends(spec)
    try:
        return choose_host(spec, await backends[0].list_server_hosts()).host
    finally:
        await asyncio.gather(*(backend.close() for backend in backends))


def _find_network_problems(context: CheckContext, host: str) -> Iterator[CheckResult]:
    spec, env, setting = context.spec.rendezvous, context.spec.env, context.names["local_addr"]
    if not net.is_local(host):
        yield CheckResult.error(
            f"{host} is not an address of this node", f"set {setting} to one that is"
        )
    has_remote_endpoint = any(not net.is_local(endpoint) for endpoint, _ in spec.endpoints)
    may_span_hosts = not spec.is_standalone and (spec.local_addr or has_remote_endpoint)
    if may_span_hosts and net.is_loopback_address(host):
        report = CheckResult.error if has_remote_endpoint else CheckResult.warning
        text = f"{host} is a loopback address, which nodes on other hosts cannot reach"
        yield report(text, f"remove {setting}, or give it an address on the cluster's network")
    interfaces = psutil.net_if_addrs()
    for variable in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        if variable not in env or env[variable].lstrip("=").startswith("^"):  # ^ excludes names
            continue
        prefixes = tuple(env[variable].lstrip("=").split(","))
        if not any(interface.startswith(prefixes) for interface in interfaces):
            text = f"{variable}={env[variable]} names no interface"
            yield CheckResult.error(text, f"choose from {', '.join(interfaces)}")
    if has_remote_endpoint and "GLOO_SOCKET_IFNAME" not in env and _host_name_is_loopback():
        text = (
            "this host's name resolves to loopback or not at all, so other hosts cannot reach a "
            "gloo group that the script creates"
        )
        yield CheckResult.warning(
            text, "if the script uses gloo, correct /etc/hosts or set GLOO_SOCKET_IFNAME"
        )
    for state in sorted((context.spec.sysfs / "class" / "infiniband").glob("*/ports/*/state")):
        if "ACTIVE" not in state.read_text():
            text = f"InfiniBand port {state.parents[2].name}:{state.parent.name} is down"
            yield CheckResult.warning(text, "check its cable, unless the port is unused")


def _host_name_is_loopback() -> bool:
    try:
        return ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback
    except (OSError, UnicodeError):
        return True
