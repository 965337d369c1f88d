"""Messages and store values as bytes: versioned JSON, checked on the way in, and signed."""

import contextlib
import hmac
import json
import re
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter

from elasticd.agent.cluster import network
from elasticd.agent.core import messages
from elasticd.agent.core.messages import Message, Notice
from elasticd.agent.core.record import Record

MAX_BYTES = 4 << 20
SIGNATURE_BYTES = 16
MALFORMED_VALUE = "a malformed value: choose another --rdzv-id"
_MARK = b"elasticd-1"


class Malformed(ValueError):
    pass


class WrongSecret(Malformed):
    """A well-formed store value with another signature. Anybody may have written its `notice`."""

    def __init__(self, notice: Notice) -> None:
        super().__init__("a job with another secret")
        self.notice = notice


@dataclass(frozen=True)
class Query(Message):
    """Between engines, past the core."""

    ticket: int
    topic: str
    question: dict[str, Any]


@dataclass(frozen=True)
class Reply(Message):
    ticket: int
    content: dict[str, Any]


_KINDS = (messages.Beat, messages.Lead, Notice, messages.Canvass, messages.Vote, messages.Refusal)
_ADAPTERS: dict[str, TypeAdapter[Any]] = {
    k.__name__: TypeAdapter(k) for k in (*_KINDS, messages.Order, Query, Reply)
}


def plain(value: Any) -> dict[str, Any]:
    """A `default` for `json.dumps`. pydantic's own JSON refuses a path with odd bytes in it."""
    return {name: getattr(value, name) for name in value.__dataclass_fields__}


def encode(message: Message) -> bytes:
    content = [type(message).__name__, message]
    return json.dumps(content, default=plain, separators=(",", ":")).encode()


def decode(data: bytes) -> Message:
    try:
        kind, content = json.loads(data, parse_constant=_refuse)
        message: Message = _ADAPTERS[kind].validate_python(content)
        network.split(message.sender.address)
        if isinstance(message, messages.Beat) and not 0 < (message.report.port or 1) < 65536:
            raise ValueError("no such port")
        if record := getattr(message, "record", None):
            _check(record)
    except (ValueError, KeyError, TypeError, RecursionError, OverflowError) as error:
        raise Malformed(type(error).__name__) from None
    return message


def decode_notice(data: bytes) -> Notice:
    """Decodes the contents of a store's value, which always has a record."""
    with contextlib.suppress(Malformed):
        if isinstance(notice := decode(data), Notice) and notice.record:
            return notice
    raise Malformed(MALFORMED_VALUE)


class Seal:
    """Without a secret, a signature only tells one job from another, and damage from a value."""

    def __init__(self, job_id: str, secret: bytes) -> None:
        self._key = hmac.digest(secret, job_id.encode(errors="surrogateescape"), "sha256")

    def sign(self, context: bytes, data: bytes) -> bytes:
        signature = hmac.new(self._key, context, "sha256")
        signature.update(data)
        return signature.digest()[:SIGNATURE_BYTES]

    def pack(self, notice: Notice) -> bytes:
        data = encode(notice)
        return b" ".join([_MARK, self.sign(_MARK, data).hex().encode(), data])

    def unpack(self, value: bytes) -> Notice:
        mark, _, data = _split(value)
        if mark != _MARK or len(data) > MAX_BYTES:
            raise Malformed("a value that this release cannot read: choose another --rdzv-id")
        notice = decode_notice(data)
        if not self.has_signed(value):
            raise WrongSecret(notice)
        return notice

    def has_signed(self, value: bytes) -> bool:
        _, signature, data = _split(value)
        return hmac.compare_digest(signature, self.sign(_MARK, data).hex().encode())


def _split(value: bytes) -> tuple[bytes, bytes, bytes]:
    """Returns a store value's format mark, signature and data."""
    mark, _, rest = value.partition(b" ")
    signature, _, data = rest.partition(b" ")
    return mark, signature, data


def _check(record: Record) -> None:
    job = record.job
    if not re.fullmatch(r"\d{6,12}-\w+", record.stamp.lineage) or not re.fullmatch(r"\w+", job.run):
        raise ValueError("a bad name")
    for peer in (record.leader, *(member.peer for member in record.members)):
        network.split(peer.address)
    if job.live:
        network.split(job.master)
        seats = [member.seat for member in record.members if member.active]
        if len(set(seats)) != len(seats) or not all(seat in range(job.size) for seat in seats):
            raise ValueError("bad seats")


def _refuse(constant: str) -> None:
    raise ValueError(constant)
