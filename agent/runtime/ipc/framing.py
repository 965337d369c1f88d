"""The messages between an agent and the processes that it started, and their framing.

A frame is a header (length of the body, number of descriptors) and a JSON object. The two ends
may be different releases, so a reader skips the types and fields that it does not know.
Times are readings of `time.monotonic`, which all processes on a host share.
"""

from __future__ import annotations

import json
import os
import struct
from collections.abc import Sequence
from dataclasses import MISSING, dataclass, fields
from typing import Any, ClassVar

AGENT_ADDRESS_VARIABLE = "ELASTICD_AGENT"
PROCESS_TOKEN_VARIABLE = "ELASTICD_PROCESS"

MAX_BODY_BYTES = 8 << 20
MAX_FDS = 8
TIMEOUT_S = 600.0


HEADER = struct.Struct("!IB")
_TYPES_BY_TAG: dict[str, type[IpcMessage]] = {}
_JSON_TYPES: dict[str, Any] = {
    "str": str,
    "int": int,
    "float": (int, float),
    "bool": bool,
    "list": list,
    "dict": dict,
    "None": type(None),
}


class IpcProtocolError(ConnectionError):
    """The other end sent something that is not a message."""


@dataclass(frozen=True)
class IpcMessage:
    """The base class of all messages.

    On the wire, a message's type is its class name and its keys are its field names. A subclass
    overrides them with `tag` and `rename`. The training library may be of another release than
    the agent, so the wire names of the messages between those two must not change.
    """

    wire_tag: ClassVar[str]
    wire_names: ClassVar[dict[str, str]]

    def __init_subclass__(cls, tag: str = "", rename: dict[str, str] | None = None) -> None:
        cls.wire_tag = tag or cls.__name__
        cls.wire_names = rename or {}
        _TYPES_BY_TAG[cls.wire_tag] = cls


def encode(message: IpcMessage, fd_count: int = 0) -> bytes:
    values = {message.wire_names.get(name, name): value for name, value in vars(message).items()}
    body = json.dumps({"type": message.wire_tag, **values}).encode()
    if len(body) > MAX_BODY_BYTES:
        raise IpcProtocolError(f"a {type(message).__name__} of {len(body)} bytes is over the limit")
    return HEADER.pack(len(body), fd_count) + body


def decode(body: bytes) -> IpcMessage | None:
    """Returns None for a type from a later release."""
    try:
        values = json.loads(body)
        kind = _TYPES_BY_TAG.get(values["type"])
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise IpcProtocolError(f"not a message: {error!r}") from None
    if kind is None:
        return None
    arguments = {}
    for field in fields(kind):
        key = kind.wire_names.get(field.name, field.name)
        if key not in values and field.default is not MISSING:
            continue
        type_names = [name.partition("[")[0] for name in str(field.type).split(" | ")]
        if not isinstance(values.get(key), tuple(_JSON_TYPES[name] for name in type_names)):
            raise IpcProtocolError(f"{kind.__name__}.{field.name} is not a {field.type}")
        arguments[field.name] = values.get(key)
    return kind(**arguments)


def close_fds(fds: Sequence[int]) -> None:
    for fd in fds:
        os.close(fd)
