"""Chooses the host that this node advertises to the other nodes. Every function blocks on DNS.

The first row that applies decides.

| Situation                                               | Advertised host                      |
|---------------------------------------------------------|--------------------------------------|
| The user has given --local-addr                         | That address                         |
| A c10d or static endpoint is an address of this node    | That endpoint                        |
| An endpoint is on the network                           | The address that reaches it          |
| etcd is reached on loopback, and serves other hosts too | The address that reaches its members |
| etcd is reached on loopback, and serves only this host  | The endpoint                         |
| No endpoint resolves                                    | This host's main address             |

The last three are known only once the backend has answered. The choice is provisional until then.
"""

from collections.abc import Sequence
from typing import NamedTuple

from elasticd.agent import net
from elasticd.agent.spec import RendezvousSpec


class HostChoice(NamedTuple):
    host: str
    is_provisional: bool = False


def choose_host(spec: RendezvousSpec, other_hosts: Sequence[str] = ()) -> HostChoice:
    """`other_hosts` are also on the job's network: etcd's members, or nodes of an earlier start."""
    if spec.local_addr:
        return HostChoice(spec.local_addr)
    endpoints = [host for host, _ in spec.endpoints]
    if spec.has_embedded_backend and (own := next(filter(net.is_local, endpoints), None)):
        return HostChoice(_host_for_own_endpoint(own))
    candidates = [*endpoints, *other_hosts]
    loopback_hosts = [host for host in candidates if net.resolves_to_loopback(host)]
    network_hosts = [host for host in candidates if host not in loopback_hosts]
    if source := next(filter(None, map(net.find_source_address, network_hosts)), None):
        return HostChoice(source)
    # Many hosts resolve their own name to loopback, while other hosts resolve it properly.
    own_names = [host for host in loopback_hosts if not net.is_loopback_address(host)]
    if network_hosts and not own_names:
        return HostChoice(net.find_main_address(), is_provisional=True)
    # A job of one node stays on loopback, wherever etcd's members are.
    return HostChoice((own_names or loopback_hosts)[0], is_provisional=spec.settings.max_nodes > 1)


def _host_for_own_endpoint(endpoint: str) -> str:
    """Returns the IPv4 address of this node behind the endpoint's name, or else the endpoint.

    Other nodes may resolve the name to a proxy for one port, as when a pod and its Service have the
    same name. An IPv6 host keeps its name, because scripts write `tcp://$MASTER_ADDR:$MASTER_PORT`.
    """
    if net.is_wildcard_address(endpoint):
        return net.find_main_address()
    ipv4_addresses = [ip for ip in net.list_local_addresses(endpoint) if ":" not in ip]
    return ipv4_addresses[0] if len(ipv4_addresses) == 1 else endpoint
