"""Counts a process's TCP traffic, which `/proc/PID/io` leaves out. The functions here block.

The counts come from sock_diag(7), the interface that `ss` uses, which needs no privileges.
"""

import contextlib
import os
import socket
import struct
from collections.abc import Iterator, Mapping

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_DUMP_REQUEST = 0x301  # NLM_F_REQUEST | NLM_F_DUMP
_INET_DIAG_INFO = 2
_ESTABLISHED = 1 << 1
_MESSAGE = struct.Struct("IHHII")  # nlmsghdr: length, type, flags, sequence number, port
_ATTRIBUTE = struct.Struct("HH")  # rtattr: length, type
_REQUEST = struct.Struct("BBBxI48x")  # inet_diag_req_v2: family, protocol, extensions, states
_INODE = struct.Struct("68xI")  # inet_diag_msg
_BYTES = struct.Struct("120xQQ")  # tcp_info: bytes acknowledged, bytes received
_TIMEOUT_S = 1.0


def bytes_by_socket() -> dict[str, int]:
    """Returns the bytes that each connection has carried, by its link target in `/proc/PID/fd`."""
    traffic = {}
    for family in (socket.AF_INET, socket.AF_INET6):
        with contextlib.suppress(OSError, struct.error):  # a sandbox may lack the interface
            for message in _list_connections(family):
                (inode,) = _INODE.unpack_from(message)
                for kind, value in _parse_netlink(message[_INODE.size :], _ATTRIBUTE):
                    if kind == _INET_DIAG_INFO:
                        traffic[f"socket:[{inode}]"] = sum(_BYTES.unpack_from(value))
    return traffic


def bytes_for_process(pid: int, traffic: Mapping[str, int]) -> int:
    """Returns the bytes that a process's open connections have carried. Raises OSError."""
    total = 0
    for descriptor in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            total += traffic.get(os.readlink(f"/proc/{pid}/fd/{descriptor}"), 0)
    return total


def _list_connections(family: int) -> Iterator[bytes]:
    request = _REQUEST.pack(family, socket.IPPROTO_TCP, 1 << (_INET_DIAG_INFO - 1), _ESTABLISHED)
    header = _MESSAGE.pack(_MESSAGE.size + len(request), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(_TIMEOUT_S)
        kernel.send(header + request)
        while True:
            for kind, message in _parse_netlink(kernel.recv(1 << 16), _MESSAGE):
                if kind != _SOCK_DIAG_BY_FAMILY:  # the end of the list, or an error
                    return
                yield message


def _parse_netlink(data: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    """Yields the type and body of netlink messages or attributes, which are padded to 4 bytes."""
    offset = 0
    while offset + header.size <= len(data):
        length, kind = header.unpack_from(data, offset)[:2]
        yield kind, data[offset + header.size : offset + length]
        offset += max(header.size, (length + 3) // 4 * 4)
