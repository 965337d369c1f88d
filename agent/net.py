"""Addresses and TCP sockets, for host names, IPv4 and IPv6 alike."""

import asyncio
import contextlib
import errno
import ipaddress
import os
import socket

import psutil

from elasticd.agent.aio import run_in_thread
from elasticd.agent.spec import Endpoint

_BACKLOG = 65535
_ANY_PORT = 9  # a route does not depend on the port
_FORWARDING_TIMEOUT_S = 1.0
# Resolved in advance, because `listen` runs on the event loop and must not wait for DNS.
_chosen_ips: dict[str, ipaddress.IPv4Address | ipaddress.IPv6Address] = {}


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> Endpoint:
    host, _, port = address.rpartition(":")
    if not host or not 0 <= int(port) <= 65535:
        raise ValueError(f"{address!r} is not HOST:PORT")
    return host.strip("[]"), int(port)


def describe_error(error: BaseException) -> str:
    if isinstance(error, asyncio.TimeoutError | TimeoutError):
        return "no answer"
    if isinstance(error, socket.gaierror):
        return "no such host"
    number = getattr(error, "errno", None) or 0
    if number in errno.errorcode:
        return os.strerror(number)
    return str(error) or type(error).__name__


def choose_interface(host: str, for_other_hosts: bool) -> None:
    """Chooses the IP address that `listen` will bind for `host`. Blocks on DNS.

    No address is chosen if it is unclear where connections will arrive: the host is not local, as
    behind NAT, or its name has several addresses, or it resolves to loopback only on this host.
    """
    _chosen_ips.pop(host, None)
    with contextlib.suppress(OSError):
        ips = [ipaddress.ip_address(ip) for ip in _resolve(host)]
        if not _as_ip(host):
            ips = [
                ip for ip in ips if not (ip.is_link_local or (for_other_hosts and ip.is_loopback))
            ]
        if len(ips) == 1 and not ips[0].is_unspecified and is_local(str(ips[0])):
            _chosen_ips[host] = ips[0]


def listen(host: str, port: int) -> socket.socket:
    """Listens on loopback, or on the address chosen for `host`, or else on every interface."""
    ip = _loopback_ip(host) or _chosen_ips.get(host)
    try:
        if ip:
            family = socket.AF_INET6 if ip.version == 6 else socket.AF_INET
            return socket.create_server((str(ip), port), family=family, backlog=_BACKLOG)
        dual = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if dual else socket.AF_INET
        return socket.create_server(
            ("", port), family=family, backlog=_BACKLOG, dualstack_ipv6=dual
        )
    except OSError as error:
        cause = describe_error(error)
        raise OSError(f"cannot listen on port {port} ({cause}): choose another port") from None


async def connect(
    host: str, port: int, timeout_s: float
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """Tries each of the host's addresses in turn.

    If all fail, a timeout is raised in preference to a refusal, because callers take a refusal as
    evidence that the peer has exited.
    """
    ips = [host] if _as_ip(host) else await run_in_thread(lambda: _resolve(host), timeout_s, "DNS")
    errors: list[OSError] = []
    for ip in ips:
        try:
            return await asyncio.wait_for(asyncio.open_connection(ip, port), timeout_s)
        except asyncio.TimeoutError:
            errors.append(TimeoutError())
        except OSError as error:
            errors.append(error)
    timeouts = [error for error in errors if isinstance(error, TimeoutError)]
    refusals = [error for error in errors if isinstance(error, ConnectionRefusedError)]
    raise (timeouts or refusals or errors)[0]


def is_loopback_address(host: str) -> bool:
    """Returns whether `host` is `localhost` or a loopback IP address. Does not use DNS."""
    return _loopback_ip(host) is not None


def is_wildcard_address(host: str) -> bool:
    """Returns whether `host` is 0.0.0.0 or ::, which a server can bind but no peer can use."""
    ip = _as_ip(host)
    return ip is not None and ip.is_unspecified


def resolves_to_loopback(host: str) -> bool:
    """Returns whether `host` has only loopback addresses. Blocks on DNS."""
    ips = _resolve_or_empty(host)
    return bool(ips) and all(map(is_loopback_address, ips))


def is_local(host: str) -> bool:
    """Returns whether `host` resolves to an address of this machine. Blocks on DNS."""
    return any(map(_can_bind, _resolve_or_empty(host)))


def list_local_addresses(host: str) -> list[str]:
    """Returns the addresses of `host` at which other hosts can reach this one. Blocks on DNS."""
    return [ip for ip in _resolve_or_empty(host) if _is_routable(ip) and _can_bind(ip)]


def find_source_address(host: str) -> str | None:
    """Returns this machine's address on the route to `host`, if there is one. Blocks on DNS."""
    for ip in _resolve_or_empty(host):
        with contextlib.suppress(OSError), _datagram_socket(ip) as sock:
            sock.connect((ip, _ANY_PORT))  # picks a route, and sends nothing
            if not is_loopback_address(source := str(sock.getsockname()[0])):
                return source
    return None


def forwards_any_port_here(host: str) -> bool:
    """Returns whether a connection to a free port of `host` arrives here, as with NAT. Blocks."""
    with contextlib.suppress(OSError), listen(host, 0) as listener:
        listener.settimeout(_FORWARDING_TIMEOUT_S)
        with socket.create_connection((host, listener.getsockname()[1]), _FORWARDING_TIMEOUT_S):
            listener.accept()[0].close()
            return True
    return False


def find_main_address() -> str:
    """Returns the address of this host's name, or else of its first interface. Blocks on DNS.

    IPv4 is preferred. A host without a network gets `localhost`.
    """
    is_up = {name: stats.isup for name, stats in psutil.net_if_stats().items()}
    interfaces = [entries for name, entries in psutil.net_if_addrs().items() if is_up.get(name)]
    assigned = [entry.address for entries in interfaces for entry in entries]
    ips = list_local_addresses(socket.gethostname()) or list(filter(_is_routable, assigned))
    return min(ips, key=lambda ip: ":" in ip, default="localhost")


def _is_routable(address: str) -> bool:
    ip = _as_ip(address)
    return ip is not None and not (ip.is_loopback or ip.is_link_local or ip.is_unspecified)


def _can_bind(ip: str) -> bool:
    with contextlib.suppress(OSError), _datagram_socket(ip) as sock:
        sock.bind((ip, 0))
        return True
    return False


def _resolve_or_empty(host: str) -> list[str]:
    try:
        return _resolve(host)
    except OSError:
        return []


def _resolve(host: str) -> list[str]:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except UnicodeError:
        raise socket.gaierror from None
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


def _loopback_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    ip = _as_ip("127.0.0.1" if host == "localhost" else host)
    return ip if ip and ip.is_loopback else None


def _as_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _datagram_socket(ip: str) -> socket.socket:
    return socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET, socket.SOCK_DGRAM)
