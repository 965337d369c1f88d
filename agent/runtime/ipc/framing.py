"""The base class and the wire format of messages between an agent and its processes.

A frame is a header (the body's length and the number of descriptors) and a JSON object. The two
ends may be of different releases, so a reader skips the types and fields that it does not know.
Times are readings of `time.monotonic`, which all processes on a host share.
"""

from __future__ import annotations

import importlib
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

# The modules that define message types. Each process imports only those that it uses.
MESSAGE_MODULES = ("helper_messages", "snapshot_messages", "worker_messages")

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
    """The other end sent bytes that are not a valid message."""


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
        other = _TYPES_BY_TAG.get(cls.wire_tag, cls)
        # The same class is defined again if its module is imported again.
        if (other.__module__, other.__name__) != (cls.__module__, cls.__name__):
            raise TypeError(f"{cls.__name__} and {other.__name__} have the same tag: change one")
        _TYPES_BY_TAG[cls.wire_tag] = cls


def encode(message: IpcMessage, fd_count: int = 0) -> bytes:
    values = {message.wire_names.get(name, name): value for name, value in vars(message).items()}
    body = json.dumps({"type": message.wire_tag, **values}).encode()
    if len(body) > MAX_BODY_BYTES:
        raise IpcProtocolError(
            f"{type(message).__name__} has {len(body)} bytes, and the limit is {MAX_BODY_BYTES}"
        )
    return HEADER.pack(len(body), fd_count) + body


def decode(body: bytes) -> IpcMessage | None:
    """Parses a frame's body. Returns None if its type is unknown, as one of a later release is."""
    try:
        values = json.loads(body)
        message_type = _find_type(values["type"])
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise IpcProtocolError(f"received an invalid message: {error!r}") from None
    if message_type is None:
        return None
    arguments = {}
    for field in fields(message_type):
        key = message_type.wire_names.get(field.name, field.name)
        if key not in values and field.default is not MISSING:
            continue
        if not isinstance(values.get(key), _json_types(str(field.type))):
            raise IpcProtocolError(f"{message_type.__name__}.{field.name} is not a {field.type}")
        arguments[field.name] = values.get(key)
    return message_type(**arguments)


def _json_types(annotation: str) -> tuple[Any, ...]:
    """Returns the types that a field accepts. An unknown type name is taken to be a TypedDict."""
    names = [name.partition("[")[0] for name in annotation.split(" | ")]
    return tuple(_JSON_TYPES.get(name, dict) for name in names)


def _find_type(tag: str) -> type[IpcMessage] | None:
    # A type is registered when its module is imported. Import the remaining modules before
    # calling a tag unknown, or a valid message would be skipped without an error.
    if tag not in _TYPES_BY_TAG:
        for name in MESSAGE_MODULES:
            importlib.import_module(f".{name}", __package__)
    return _TYPES_BY_TAG.get(tag)


def close_fds(fds: Sequence[int]) -> None:
    for fd in fds:
        os.close(fd)
