"""Chooses the host that this node advertises to the other nodes. The choice blocks on DNS.

The first row that applies decides.

| Situation                                               | Advertised host                      |
|---------------------------------------------------------|--------------------------------------|
| The user has given --local-addr                         | That address                         |
| This node serves a loopback endpoint to other hosts     | This host's main address             |
| A c10d or static endpoint is an address of this node    | That endpoint                        |
| NAT forwards every port of a static endpoint here       | That endpoint                        |
| An endpoint is on the network                           | The address that reaches it          |
| An endpoint is this host's name, resolved to loopback   | That name                            |
| etcd is reached on loopback, and serves other hosts too | The address that reaches its members |
| An endpoint does not resolve                            | This host's main address             |
| etcd is reached on loopback, and serves only this host  | The endpoint                         |

The last three are known only once the backend has answered. The choice is provisional until then.
"""

import socket
from collections.abc import Sequence
from typing import NamedTuple

from elasticd.agent import net
from elasticd.agent.spec import RendezvousSpec

_ALL_INTERFACES = "0.0.0.0"


class HostChoice(NamedTuple):
    host: str
    is_provisional: bool = False


def choose_host(spec: RendezvousSpec, other_hosts: Sequence[str] = ()) -> HostChoice:
    """`other_hosts` are also on the job's network: etcd's members, or an earlier start's leader."""
    if spec.local_addr:
        return HostChoice(spec.local_addr)
    if serves_loopback_endpoint_to_network(spec):
        return HostChoice(net.find_main_address())
    endpoints = [host for host, _ in spec.endpoints]
    if spec.has_embedded_backend and (own := next(filter(net.is_local, endpoints), None)):
        return HostChoice(_host_for_own_endpoint(own))
    if host := _host_seen_from(endpoints):
        is_master = spec.settings.rdzv_backend == "static" and spec.is_host
        is_behind_nat = is_master and net.forwards_any_port_here(endpoints[0])
        return HostChoice(endpoints[0] if is_behind_nat else host)
    if host := _host_seen_from(other_hosts):
        return HostChoice(host)
    if not all(map(net.resolves_to_loopback, endpoints)):
        return HostChoice(net.find_main_address(), is_provisional=True)
    # A job of one node stays on loopback, wherever etcd's members are.
    return HostChoice(endpoints[0], is_provisional=spec.settings.max_nodes > 1)


def serves_loopback_endpoint_to_network(spec: RendezvousSpec) -> bool:
    """Returns whether this node was given `localhost`, while other hosts were given its name.

    That is a common way to start torchrun, whose store listens on all interfaces. Nodes that share
    a host have names of their own. So a node that is named after its host, and cannot start alone,
    waits for other hosts.
    """
    is_host = spec.has_embedded_backend and spec.is_host is not False
    if not (is_host and len(spec.endpoints) == 1 and net.is_loopback_address(spec.endpoints[0][0])):
        return False
    if spec.local_addr:
        return not net.is_loopback_address(spec.local_addr)
    waits_for_hosts = spec.settings.min_nodes > 1 and spec.node_name == socket.gethostname()
    return waits_for_hosts and not spec.insecure


def store_listening_host(spec: RendezvousSpec, endpoint_host: str) -> str:
    """Returns the host on which this node serves the c10d store of that endpoint."""
    return _ALL_INTERFACES if serves_loopback_endpoint_to_network(spec) else endpoint_host


def _host_seen_from(hosts: Sequence[str]) -> str | None:
    """Returns this node's address on the route to one of the hosts, or its own name among them."""
    source = next(filter(None, map(net.find_source_address, hosts)), None)
    return source or next(filter(_is_own_name_on_loopback, hosts), None)


def _is_own_name_on_loopback(host: str) -> bool:
    """Debian resolves a host's own name to 127.0.1.1, while other hosts resolve it properly."""
    short_name, own = (name.partition(".")[0].lower() for name in (host, socket.gethostname()))
    return short_name == own != "localhost" and net.resolves_to_loopback(host)


def _host_for_own_endpoint(endpoint: str) -> str:
    """Returns the IPv4 address of this node behind the endpoint's name, or else the endpoint.

    Other nodes may resolve the name to a proxy for one port, as when a pod and its Service have the
    same name. An IPv6 host keeps its name, because scripts write `tcp://$MASTER_ADDR:$MASTER_PORT`.
    """
    if net.is_wildcard_address(endpoint):
        return net.find_main_address()
    ipv4_addresses = [ip for ip in net.list_local_addresses(endpoint) if ":" not in ip]
    return ipv4_addresses[0] if len(ipv4_addresses) == 1 else endpoint
